//! Tracks the applied and flushed LSNs, and decides which LSN is safe to confirm to the source.
//!
//! Most batches commit without waiting for the target's disk. Each moves the progress row from the LSN at which the
//! batch before left it. So a commit that does wait proves that all earlier ones survived, and flushes them too.
//!
//! The slot is never confirmed past the LSN that the row allows, so a slot that is further on proves a gap.
//!
//! A synchronous standby delays every commit in the source's cluster, published or not. To write the row for each of
//! them would be slow. So after several commits with nothing for the target, the row gets an *allowance*: some WAL past
//! its LSN that may be confirmed with no further write, as long as it has no changes for the target.
//!
//! A target that is restored from a disk snapshot has an old row with an old allowance, which could hide a gap. So
//! changes are confirmed only with an LSN that is past every earlier allowance. If the source's WAL is not that far
//! yet, the source is asked to write *padding*.

use std::time::Duration;

use crate::Lsn;

/// Under load, a commit waits for the disk once in this interval.
const FLUSH_EVERY: Duration = Duration::from_millis(200);
/// The interval that replaces `FLUSH_EVERY` while the source's clients wait for our confirmation.
const AWAITED_FLUSH_EVERY: Duration = Duration::from_millis(2);
/// The largest allowance, in bytes of WAL.
pub const ALLOWANCE: u64 = 4 << 20;
/// An allowance is this many times the WAL since the last write, so padding stays in proportion to real WAL.
const ALLOWANCE_GROWTH: u64 = 8;
/// Padding delays a commit by more than a write does, so an allowance needs this many writes in a row with no changes.
const IDLE_WRITES_BEFORE_ALLOWANCE: u32 = 4;

/// An LSN before which the target can lose nothing. Only this module can make one.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub struct DurableLsn(Lsn);

impl DurableLsn {
    pub fn get(self) -> Lsn {
        self.0
    }
}

/// A move of the progress row, made in the same transaction as the changes that it covers.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct ProgressUpdate {
    /// The LSN that the row must have before the update.
    pub from: Lsn,
    pub to: Lsn,
    /// How far the slot may be confirmed once the update is flushed. The row keeps the highest such LSN.
    pub allowed: Lsn,
    /// Whether the commit waits for the disk.
    pub durable: bool,
    pub passed: Passed,
}

/// What a progress update has passed. This is stored, to detect later that the source was restored from a snapshot.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub struct Passed {
    /// If there were changes for the target, an LSN that none of them commits at or after.
    pub changes_before: Option<Lsn>,
    /// The last commit that the source is sure to send again if it is asked.
    pub last_commit: Option<Commit>,
}

/// Whether another target transaction follows the one that commits.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum Successor {
    None,
    /// The next transaction has work to do first.
    Later,
    /// The next transaction waits only for its turn, so one flush can serve both.
    Ready,
}

/// The progress row, as far as its commits are acknowledged.
#[derive(Debug, Default)]
pub struct Progress {
    applied: Lsn,
    flushed: Lsn,
    /// How far the flushed row lets the slot be confirmed.
    allowed: Lsn,
    /// How far the newest row, which may not be flushed, lets the slot be confirmed.
    granted: Lsn,
    last_grant: u64,
    /// The end of the allowances that were given before the last changes. Only a higher LSN may be confirmed.
    floor: Lsn,
    /// The source has been asked to pad its WAL past this.
    padded: Lsn,
    /// The number of progress updates since the last one with changes.
    idle_writes: u32,
    confirmable: Lsn,
    applied_at: Duration,
    flushed_at: Duration,
    /// Whether the source's commits wait for our confirmation.
    pub(crate) is_synchronous: bool,
}

impl Progress {
    /// Starts from a row that was just rewritten by a commit that waited for the disk.
    pub(crate) fn starting_at(lsn: Lsn, allowed: Lsn) -> Self {
        let mut row = Self { applied: lsn, flushed: lsn, allowed: lsn, granted: lsn, ..Self::default() };
        // Changes that were never confirmed may have followed the row's allowance, so nothing within it is confirmed.
        if allowed > lsn {
            (row.granted, row.floor) = (allowed, allowed);
        } else {
            row.confirmable = lsn;
        }
        row
    }

    pub(crate) fn assert_invariants(&self) {
        assert!(self.flushed <= self.applied, "more is flushed than is applied");
        assert!(
            self.confirmable <= self.allowed,
            "the source could be told more than the flushed row allows"
        );
    }

    /// Readers of the target see every transaction that commits before this.
    pub fn applied(&self) -> Lsn {
        self.applied
    }

    /// Every transaction that commits before this survives a crash of the target.
    pub fn flushed(&self) -> Lsn {
        self.flushed
    }

    pub fn confirmable(&self) -> DurableLsn {
        DurableLsn(self.confirmable)
    }

    pub(crate) fn applied_at(&self) -> Duration {
        self.applied_at
    }

    fn allow_confirming(&mut self, lsn: Lsn) {
        if lsn > self.floor {
            self.confirmable = self.confirmable.max(lsn);
        }
    }

    /// The stream has reached `received`, and nothing after `last_change_end` is for the target.
    pub(crate) fn pass_empty(&mut self, last_change_end: Lsn, received: Lsn) {
        if self.flushed >= last_change_end {
            self.allow_confirming(received.min(self.allowed));
        }
    }

    /// The LSN that the source's WAL has to pass before changes can be confirmed. Each LSN is returned only once.
    pub(crate) fn take_padding(&mut self, last_change_end: Lsn, received: Lsn) -> Option<Lsn> {
        let floor = if last_change_end > self.applied { self.granted } else { self.floor };
        if floor < received || floor <= self.padded {
            return None;
        }
        self.padded = floor;
        Some(floor)
    }

    /// Whether the row should be written now, because a confirmation waits for that or soon will.
    pub(crate) fn needs_write(&self, received: Lsn) -> bool {
        if self.flushed <= self.floor {
            return received > self.floor;
        }
        self.is_synchronous && received.0 + self.last_grant / 2 > self.allowed.0
    }

    pub(crate) fn advance(
        &self,
        to: Lsn,
        passed: Passed,
        successor: Successor,
        now: Duration,
    ) -> ProgressUpdate {
        assert!(to >= self.applied, "progress would move back from {} to {to}", self.applied);
        let durable = match (successor, self.is_synchronous) {
            (Successor::None, _) | (Successor::Later, true) => true,
            (Successor::Ready, true) => now >= self.flushed_at + AWAITED_FLUSH_EVERY,
            (_, false) => now >= self.flushed_at + FLUSH_EVERY,
        };
        let is_idle = passed.changes_before.is_none() && self.idle_writes >= IDLE_WRITES_BEFORE_ALLOWANCE;
        // No WAL record ends at an odd LSN, so no commit ends exactly where an allowance does.
        let allowed = match self.is_synchronous && is_idle && to > self.floor {
            true => Lsn((to.0 + (ALLOWANCE_GROWTH * (to.0 - self.applied.0)).min(ALLOWANCE - 1)) | 1),
            false => to,
        };
        ProgressUpdate { from: self.applied, to, allowed, durable, passed }
    }

    /// The target acknowledged the commit that made this update.
    pub(crate) fn acknowledge(&mut self, update: ProgressUpdate, now: Duration) {
        assert_eq!(update.from, self.applied, "commits are acknowledged in order");
        (self.applied, self.applied_at) = (update.to, now);
        self.idle_writes = self.idle_writes.saturating_add(1);
        if update.passed.changes_before.is_some() {
            (self.floor, self.idle_writes) = (self.granted, 0);
        }
        (self.granted, self.last_grant) = (self.granted.max(update.allowed), update.allowed.0 - update.to.0);
        if update.durable {
            (self.flushed, self.allowed, self.flushed_at) = (update.to, self.granted, now);
            self.allow_confirming(update.to);
        }
    }
}

/// A commit on the source. No other history has one at the same LSN and time.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, serde::Deserialize)]
pub struct Commit {
    /// Where the commit record starts.
    pub lsn: Lsn,
    /// The commit time, in microseconds since 2000.
    pub time: i64,
}
