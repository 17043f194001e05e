//! Keeps a hold behind the position of a snapshot that is still being taken.
//!
//! Taking it waits for the source's open transactions. A hold that stood still meanwhile would stop
//! replication, and as a synchronous standby the very commits that are waited for. One that ran
//! ahead of the snapshot would let the target pass it.

use std::collections::VecDeque;
use std::time::Duration;

use crate::Lsn;

/// How long the source may need to answer once it has found the position. It doubles with each failed attempt.
const FIRST_DELAY: Duration = Duration::from_millis(250);

/// The source's positions since the snapshot was asked for.
#[derive(Debug)]
pub struct LsnHistory {
    delay: Duration,
    seen: VecDeque<(Duration, Lsn)>,
}

impl LsnHistory {
    /// `failures` counts the attempts in which the target passed the snapshot.
    pub fn new(failures: u32) -> Self {
        Self { delay: FIRST_DELAY * 2u32.pow(failures), seen: VecDeque::new() }
    }

    /// Takes in a position, and returns one that the hold may move to.
    ///
    /// If the snapshot was then seen waiting for a transaction, it is sure to lie beyond the position.
    /// A standby shows no such wait, so a position also counts once it is old enough.
    pub fn observe(&mut self, now: Duration, position: Lsn, is_waiting: bool) -> Option<Lsn> {
        self.seen.push_back((now, position));
        let passed = self.seen.partition_point(|&(at, _)| is_waiting || at + self.delay <= now);
        self.seen.drain(..passed).next_back().map(|(_, position)| position)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_hold_follows_at_once_only_while_the_snapshot_is_seen_waiting() {
        let (mut trail, at) = (LsnHistory::new(1), Duration::from_millis);
        assert_eq!(trail.observe(at(0), Lsn(1), false), None);
        assert_eq!(trail.observe(at(10), Lsn(2), true), Some(Lsn(2)));
        assert_eq!(trail.observe(at(20), Lsn(3), false), None);
        assert_eq!(trail.observe(at(400), Lsn(4), false), None);
        assert_eq!(trail.observe(at(600), Lsn(5), false), Some(Lsn(3)));
    }
}
