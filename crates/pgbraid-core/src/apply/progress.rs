//! How far the target has come, and how much of that is safe to tell the source.
//!
//! Most batches commit without waiting for the target's disk. Each moves the progress row from its
//! predecessor's position, so a commit that does wait proves that all before it survived, and
//! makes them durable with it.
//!
//! The slot is never confirmed past what the row allows, so a slot that is further on proves a gap.
//! A synchronous standby holds up every commit of the source's cluster, published or not. So that a run
//! of commits with nothing for the target costs it few writes, the row then allows some WAL ahead.
//!
//! A restored disk snapshot brings back an old row with its old allowance. So changes are confirmed only
//! together with a position past every earlier allowance, and the source's WAL is padded to get there.

use std::time::Duration;

use crate::Lsn;

/// Under load, one commit in this long waits for the disk.
const FLUSH_EVERY: Duration = Duration::from_millis(200);
/// The same, while the source's clients wait for it.
const AWAITED_FLUSH_EVERY: Duration = Duration::from_millis(2);
/// The most WAL past the row that a synchronous standby may confirm, if it holds nothing for the target.
pub const ALLOWANCE: u64 = 4 << 20;
/// An allowance is this many times the WAL since the last write, so padding stays in proportion to real WAL.
const ALLOWANCE_GROWTH: u64 = 8;
/// Padding delays a commit by more than a write does, so only this many writes in a row with no changes earn an allowance.
const IDLE_WRITES_BEFORE_ALLOWANCE: u32 = 4;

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
pub struct ProgressUpdate {
    /// What the row must hold before.
    pub from: Lsn,
    /// What it holds after.
    pub to: Lsn,
    /// How far the slot may be confirmed once this is durable. The row keeps the greatest.
    pub allowed: Lsn,
    /// Whether the commit waits for the disk.
    pub durable: bool,
    /// What it passes.
    pub passed: Passed,
}

/// What a move of the progress row passes. A source that was restored is recognized by it.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub struct Passed {
    /// If there were changes for the target, a position that none of them commits at or after.
    pub changes_before: Option<Lsn>,
    /// The last commit that the source is sure to send again if it is asked.
    pub last_commit: Option<Commit>,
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
#[derive(Debug, Default)]
pub struct Progress {
    applied: Lsn,
    flushed: Lsn,
    /// How far the durable row lets the slot be confirmed.
    allowed: Lsn,
    /// The same for the newest row, which may not be durable.
    granted: Lsn,
    /// The size of the last allowance.
    last_grant: u64,
    /// What the rows before the last changes allowed. Only a position past it may be confirmed.
    floor: Lsn,
    /// The source has been asked to pad its WAL past this.
    padded: Lsn,
    /// The writes with no changes since the last changes.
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
        let row = Self {
            applied: lsn,
            flushed: lsn,
            allowed: lsn,
            granted: lsn,
            confirmable: lsn,
            ..Self::default()
        };
        // Changes that were never confirmed may have followed the row's allowance, so nothing within it is confirmed.
        if allowed > lsn {
            Self { granted: allowed, floor: allowed, confirmable: Lsn::default(), ..row }
        } else {
            row
        }
    }

    pub(crate) fn assert_invariants(&self) {
        assert!(self.flushed <= self.applied, "more is flushed than is applied");
        assert!(
            self.confirmable <= self.allowed,
            "the source could be told more than the flushed row allows"
        );
    }

    /// The position that readers of the target see.
    pub fn applied(&self) -> Lsn {
        self.applied
    }

    /// The position that survives a crash of the target.
    pub fn flushed(&self) -> Lsn {
        self.flushed
    }

    /// What the source may be told.
    pub fn confirmable(&self) -> DurableLsn {
        DurableLsn(self.confirmable)
    }

    /// When the row last moved.
    pub(crate) fn applied_at(&self) -> Duration {
        self.applied_at
    }

    fn allow_confirming(&mut self, position: Lsn) {
        if position > self.floor {
            self.confirmable = self.confirmable.max(position);
        }
    }

    /// The stream has reached `position`, and nothing after `last_change_end` is for the target.
    pub(crate) fn pass_empty(&mut self, last_change_end: Lsn, position: Lsn) {
        if self.flushed >= last_change_end {
            self.allow_confirming(position.min(self.allowed));
        }
    }

    /// The position that the source's WAL has to pass before changes can be confirmed. Each is given once.
    pub(crate) fn take_padding(&mut self, last_change_end: Lsn, position: Lsn) -> Option<Lsn> {
        let floor = if last_change_end > self.applied { self.granted } else { self.floor };
        let is_needed = floor >= position && floor > self.padded;
        is_needed.then(|| self.padded = floor).map(|()| floor)
    }

    /// Whether the row should be written now, because a confirmation waits for that or soon will.
    pub(crate) fn runs_short(&self, position: Lsn) -> bool {
        if self.flushed <= self.floor {
            return position > self.floor;
        }
        self.is_synchronous && position.0 + self.last_grant / 2 > self.allowed.0
    }

    /// The move to `to`.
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
        // An odd position is no record's end, so no commit ends exactly where an allowance does.
        let allowed = match self.is_synchronous && is_idle && to > self.floor {
            true => Lsn((to.0 + (ALLOWANCE_GROWTH * (to.0 - self.applied.0)).min(ALLOWANCE - 1)) | 1),
            false => to,
        };
        ProgressUpdate { from: self.applied, to, allowed, durable, passed }
    }

    /// The target acknowledged the commit that made this move.
    pub(crate) fn acknowledge(&mut self, advance: ProgressUpdate, now: Duration) {
        assert_eq!(advance.from, self.applied, "commits are acknowledged in order");
        (self.applied, self.applied_at) = (advance.to, now);
        self.idle_writes = self.idle_writes.saturating_add(1);
        if advance.passed.changes_before.is_some() {
            (self.floor, self.idle_writes) = (self.granted, 0);
        }
        (self.granted, self.last_grant) =
            (self.granted.max(advance.allowed), advance.allowed.0 - advance.to.0);
        if advance.durable {
            (self.flushed, self.allowed, self.flushed_at) = (advance.to, self.granted, now);
            self.allow_confirming(advance.to);
        }
    }
}

/// A commit on the source. No other history has one at the same position and time.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, serde::Deserialize)]
pub struct Commit {
    /// Where its record starts.
    pub lsn: Lsn,
    /// When it was written, in microseconds since 2000.
    pub time: i64,
}
