//! How far the target has come, and how much of that is safe to tell the source.
//!
//! Most batches commit without waiting for the target's disk. Each moves the progress row from its
//! predecessor's position, so a commit that does wait proves that all before it survived, and
//! makes them durable with it.
//!
//! The slot is never confirmed past what the row allows, so a slot that is further on proves a gap.
//! A synchronous standby holds up every commit of the source's cluster, published or not. So that
//! those with nothing for the target cost it no write, the row then allows a stretch of WAL ahead.

use std::time::Duration;

use crate::Lsn;

/// Under load, one commit in this long waits for the disk.
const FLUSH_EVERY: Duration = Duration::from_millis(200);

/// The same, while the source's clients wait for it.
const AWAITED_FLUSH_EVERY: Duration = Duration::from_millis(2);
/// How much WAL past the row a synchronous standby may confirm, if it holds nothing for the target.
pub const ALLOWANCE: u64 = 4 << 20;

/// A position before which the target can lose nothing. Only this module can make one.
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
    /// How far the slot may be confirmed once this is durable. The row keeps the greatest.
    pub allowed: Lsn,
    /// Whether the commit waits for the disk.
    pub durable: bool,
}

/// What is known to come after a commit.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum Successor {
    None,
    /// It has work to do first.
    Later,
    /// It waits only for its turn, so one flush can serve both.
    Ready,
}

/// The progress row, as far as its commits are acknowledged.
#[derive(Debug)]
pub struct Progress {
    committed: Lsn,
    durable: Lsn,
    allowed: Lsn,
    confirmable: DurableLsn,
    committed_at: Duration,
    flushed_at: Duration,
    /// Whether the source's commits wait for our confirmation.
    pub(crate) is_synchronous: bool,
}

impl Progress {
    /// Starts from a row that was just rewritten by a commit that waited for the disk.
    pub(crate) fn claimed(position: Lsn) -> Self {
        Self {
            committed: position,
            durable: position,
            allowed: position,
            confirmable: DurableLsn(position),
            committed_at: Duration::ZERO,
            flushed_at: Duration::ZERO,
            is_synchronous: false,
        }
    }

    /// The position that readers of the target see.
    pub fn committed(&self) -> Lsn {
        self.committed
    }

    /// The position that survives a crash of the target.
    pub fn durable(&self) -> Lsn {
        self.durable
    }

    /// What the source may be told.
    pub fn confirmable(&self) -> DurableLsn {
        self.confirmable
    }

    /// When the row last moved.
    pub(crate) fn committed_at(&self) -> Duration {
        self.committed_at
    }

    /// The stream has reached `position`, and nothing after `last_work` is for the target.
    pub(crate) fn pass_empty(&mut self, last_work: Lsn, position: Lsn) {
        if self.durable >= last_work {
            self.confirmable = self.confirmable.max(DurableLsn(position.min(self.allowed)));
        }
    }

    /// Whether the allowance should be renewed before it holds up a commit.
    pub(crate) fn runs_short(&self, position: Lsn) -> bool {
        self.is_synchronous && self.allowed.0.saturating_sub(position.0) < ALLOWANCE / 2
    }

    /// The move to `to`.
    pub(crate) fn advance(&self, to: Lsn, successor: Successor, now: Duration) -> Advance {
        assert!(to >= self.committed, "progress would move back from {} to {to}", self.committed);
        let durable = match (successor, self.is_synchronous) {
            (Successor::None, _) | (Successor::Later, true) => true,
            (Successor::Ready, true) => now >= self.flushed_at + AWAITED_FLUSH_EVERY,
            (_, false) => now >= self.flushed_at + FLUSH_EVERY,
        };
        let allowed = Lsn(to.0.saturating_add(if self.is_synchronous { ALLOWANCE } else { 0 }));
        Advance { from: self.committed, to, allowed, durable }
    }

    /// The target acknowledged the commit that made this move.
    pub(crate) fn acknowledge(&mut self, advance: Advance, now: Duration) {
        assert_eq!(advance.from, self.committed, "commits are acknowledged in order");
        (self.committed, self.committed_at) = (advance.to, now);
        if advance.durable {
            (self.durable, self.flushed_at) = (advance.to, now);
            self.allowed = self.allowed.max(advance.allowed);
            self.confirmable = self.confirmable.max(DurableLsn(advance.to));
        }
    }
}
