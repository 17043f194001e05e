//! While the source creates a snapshot, chooses how far apply may advance without passing that snapshot.
//!
//! Creating the snapshot waits for the source's open transactions. A hold that did not move meanwhile would stop
//! replication. If pgbraid is a synchronous standby, it would also stop the commits that the snapshot waits for. But a
//! hold that moved too far would let the target pass the snapshot.

use std::collections::VecDeque;
use std::time::Duration;

use crate::Lsn;

/// How long the source may take to answer once it has found the snapshot's LSN. It doubles with each failed attempt.
const FIRST_DELAY: Duration = Duration::from_millis(250);

/// The source's LSNs since the snapshot was requested.
pub struct LsnHistory {
    delay: Duration,
    seen: VecDeque<(Duration, Lsn)>,
}

impl LsnHistory {
    /// `failures` counts the attempts in which the target passed the snapshot.
    pub fn new(failures: u32) -> Self {
        Self { delay: FIRST_DELAY * 2u32.pow(failures), seen: VecDeque::new() }
    }

    /// Records the source's current LSN, and returns an LSN that the hold may move to.
    ///
    /// `is_waiting` says that the snapshot was still waiting for a transaction after `lsn` was read, so the snapshot
    /// must lie beyond `lsn`. A standby shows no such wait, so an LSN also counts as safe once it is old enough.
    pub fn observe(&mut self, now: Duration, lsn: Lsn, is_waiting: bool) -> Option<Lsn> {
        self.seen.push_back((now, lsn));
        let passed = self.seen.partition_point(|&(at, _)| is_waiting || at + self.delay <= now);
        self.seen.drain(..passed).next_back().map(|(_, lsn)| lsn)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_hold_follows_at_once_only_while_the_snapshot_is_seen_waiting() {
        let (mut history, at) = (LsnHistory::new(1), Duration::from_millis);
        assert_eq!(history.observe(at(0), Lsn(1), false), None);
        assert_eq!(history.observe(at(10), Lsn(2), true), Some(Lsn(2)));
        assert_eq!(history.observe(at(20), Lsn(3), false), None);
        assert_eq!(history.observe(at(400), Lsn(4), false), None);
        assert_eq!(history.observe(at(600), Lsn(5), false), Some(Lsn(3)));
    }
}
