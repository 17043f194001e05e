//! When a stamp is no longer needed: once no write that is older can still arrive.
//!
//! The time of the last commit that has arrived does not say that. A transaction takes its commit time
//! before it writes its commit record, so one with an earlier time may yet follow. But it has its
//! number by then, so the horizon moves in three steps: note the peer's clock and a fresh number, wait
//! until all lower numbers have ended, and wait until the link has passed the WAL of that moment.

use serde::Deserialize;

use crate::Lsn;

/// One look at a peer. Its fields are read in this order.
#[derive(Debug, Clone, Copy, Deserialize)]
pub struct Look {
    /// The lowest transaction number that may still be running.
    pub oldest: u64,
    /// Its clock, in microseconds since 2000.
    pub time: i64,
    /// A new transaction number.
    pub fresh: u64,
    /// The end of its WAL.
    pub position: Lsn,
}

/// How far one peer's writes have all arrived.
#[derive(Debug, Default)]
pub struct PruneHorizon {
    /// A time, and the number below which transactions have to end.
    running: Option<(i64, u64)>,
    /// A time, and the position that the link has to pass.
    travelling: Option<(i64, Lsn)>,
    passed: Option<i64>,
}

impl PruneHorizon {
    /// Takes in a look and the link's progress. Returns a time before which every write has arrived.
    pub fn advance(&mut self, look: Look, progress: Lsn) -> Option<i64> {
        if let Some((time, _)) = self.travelling.take_if(|(_, position)| progress >= *position) {
            self.passed = Some(time);
        }
        if self.travelling.is_none() {
            let ended = self.running.take_if(|(_, fresh)| look.oldest >= *fresh);
            self.travelling = ended.map(|(time, _)| (time, look.position));
        }
        self.running.get_or_insert((look.time, look.fresh));
        self.passed
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn it_waits_for_open_transactions_and_then_for_the_link() {
        let mut horizon = PruneHorizon::default();
        let mut advance = |step: u64, oldest, progress| {
            let look = Look { oldest, time: step as i64, fresh: 100 + step, position: Lsn(10 * step) };
            horizon.advance(look, Lsn(progress))
        };
        assert_eq!([advance(1, 90, 10), advance(2, 90, 20), advance(3, 90, 30)], [None; 3]);
        assert_eq!([advance(4, 104, 39), advance(5, 105, 39)], [None; 2]);
        assert_eq!(
            [advance(6, 106, 40), advance(7, 107, 59), advance(8, 108, 60)],
            [Some(1), Some(1), Some(4)]
        );
    }
}
