//! How far the target has come, and how much of that is safe to tell the source.
//!
//! Most batches commit without waiting for the target's disk. Each moves the progress row from its
//! predecessor's position, so a commit that does wait proves that all before it survived, and
//! makes them durable with it.

use std::time::Duration;

use crate::Lsn;

/// Under load, one commit in this long waits for the disk.
const FLUSH_EVERY: Duration = Duration::from_millis(200);

/// A position that the target will not lose. Only this module can make one.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub struct DurableLsn(Lsn);

impl DurableLsn {
    /// The position.
    pub fn get(self) -> Lsn {
        self.0
    }
}

/// A move of the progress row, made in the same transaction as the changes that it covers.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Advance {
    /// What the row must hold before.
    pub from: Lsn,
    /// What it holds after.
    pub to: Lsn,
    /// Whether the commit waits for the disk.
    pub durable: bool,
}

/// The progress row, as far as its commits are acknowledged.
#[derive(Debug)]
pub struct Progress {
    committed: Lsn,
    durable: DurableLsn,
    committed_at: Duration,
    flushed_at: Duration,
}

impl Progress {
    /// Starts from a row that was just rewritten by a commit that waited for the disk.
    pub(crate) fn claimed(position: Lsn) -> Self {
        let start = Duration::ZERO;
        Self { committed: position, durable: DurableLsn(position), committed_at: start, flushed_at: start }
    }

    /// The position that readers of the target see.
    pub fn committed(&self) -> Lsn {
        self.committed
    }

    /// The position that survives a crash of the target.
    pub fn durable(&self) -> DurableLsn {
        self.durable
    }

    /// When the row last moved.
    pub(crate) fn committed_at(&self) -> Duration {
        self.committed_at
    }

    /// The move to `to`. If no other commit is known to follow, this one waits for the disk.
    pub(crate) fn advance(&self, to: Lsn, is_last: bool, now: Duration) -> Advance {
        assert!(to >= self.committed, "progress would move back from {} to {to}", self.committed);
        Advance { from: self.committed, to, durable: is_last || now >= self.flushed_at + FLUSH_EVERY }
    }

    /// The target acknowledged the commit that made this move.
    pub(crate) fn acknowledge(&mut self, advance: Advance, now: Duration) {
        assert_eq!(advance.from, self.committed, "commits are acknowledged in order");
        (self.committed, self.committed_at) = (advance.to, now);
        if advance.durable {
            (self.durable, self.flushed_at) = (DurableLsn(advance.to), now);
        }
    }
}
