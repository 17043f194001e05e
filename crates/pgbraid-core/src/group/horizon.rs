//! Decides when a stamp can be deleted, which is once no older write can still arrive.
//!
//! The time of the last applied commit does not tell that. A transaction takes its commit time before it writes its
//! commit record, so one with an earlier time may still follow. But it has its transaction ID by then. So the horizon
//! moves in three steps: note the peer's clock and a new transaction ID, wait until all lower IDs have ended, and wait
//! until the link has passed the peer's LSN of that moment.
//!
//! A stamp also shows which rows another node may still lack. So a node takes the same three steps for itself, with the
//! LSN that all its slots have confirmed.

use serde::Deserialize;

use crate::Lsn;

/// One sample of a peer. The peer must evaluate the fields in this order.
#[derive(Debug, Clone, Copy, Deserialize)]
pub struct PeerSample {
    /// The lowest transaction ID that may still be running.
    pub xmin: u64,
    /// The peer's clock, in microseconds since 2000.
    pub time: i64,
    pub new_xid: u64,
    pub insert_lsn: Lsn,
}

/// The time before which all of one peer's writes have been applied.
#[derive(Debug, Default)]
pub struct PruneHorizon {
    /// A time, and the transaction ID below which all transactions must end first.
    awaiting_xid: Option<(i64, u64)>,
    /// A time, and the LSN that the link must pass first.
    awaiting_lsn: Option<(i64, Lsn)>,
    passed: Option<i64>,
}

impl PruneHorizon {
    /// Takes a new sample and the link's progress, and returns the horizon if there is one yet.
    pub fn advance(&mut self, sample: PeerSample, progress: Lsn) -> Option<i64> {
        if let Some((time, _)) = self.awaiting_lsn.take_if(|(_, lsn)| progress >= *lsn) {
            self.passed = Some(time);
        }
        if self.awaiting_lsn.is_none() {
            let ended = self.awaiting_xid.take_if(|(_, xid)| sample.xmin >= *xid);
            self.awaiting_lsn = ended.map(|(time, _)| (time, sample.insert_lsn));
        }
        self.awaiting_xid.get_or_insert((sample.time, sample.new_xid));
        self.passed
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn it_waits_for_open_transactions_and_then_for_the_link() {
        let mut horizon = PruneHorizon::default();
        let mut advance = |step: u64, xmin, progress| {
            let sample =
                PeerSample { xmin, time: step as i64, new_xid: 100 + step, insert_lsn: Lsn(10 * step) };
            horizon.advance(sample, Lsn(progress))
        };
        assert_eq!([advance(1, 90, 10), advance(2, 90, 20), advance(3, 90, 30)], [None; 3]);
        assert_eq!([advance(4, 104, 39), advance(5, 105, 39)], [None; 2]);
        assert_eq!(
            [advance(6, 106, 40), advance(7, 107, 59), advance(8, 108, 60)],
            [Some(1), Some(1), Some(4)]
        );
    }
}
