//! Tracks the applied and flushed LSNs, and decides which LSN is safe to confirm to the source.
//!
//! Batches commit without waiting for the target's disk, so no batch waits for the flush of the one before. Each moves
//! the progress row from the LSN at which the batch before left it. So the last of them proves that all earlier ones
//! survived, and a later *flush* on its connection makes them all durable.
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

use std::ops::Range;
use std::time::Duration;

use crate::Lsn;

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
    pub resume: Option<Resume>,
}

/// The progress row has passed the PREPARE of a transaction that is applied only at its COMMIT PREPARED. The source
/// sends the changes at the PREPARE, so the next stream has to start there, and the slot must not pass it.
#[derive(Debug, Clone, Copy, PartialEq, Eq, serde::Deserialize)]
pub struct Resume {
    /// The first such PREPARE.
    pub from: Lsn,
    /// The end of the last such COMMIT PREPARED.
    pub until: Lsn,
}

impl Resume {
    /// For a row at `lsn`, given the span from PREPARE to COMMIT PREPARED of each such transaction.
    pub(crate) fn at<'a>(lsn: Lsn, spans: impl Iterator<Item = &'a Range<Lsn>>) -> Option<Self> {
        spans
            .filter(|span| span.start < lsn && lsn < span.end)
            .map(|span| Self { from: span.start, until: span.end })
            .reduce(|left, right| Self {
                from: left.from.min(right.from),
                until: left.until.max(right.until),
            })
    }
}

/// What a progress update has passed. This is stored, to detect later that the source was restored from a snapshot.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub struct Passed {
    /// If there were changes for the target, an LSN that none of them commits at or after.
    pub changes_before: Option<Lsn>,
    /// The last commit that the source is sure to send again if it is asked.
    pub last_commit: Option<Commit>,
}

/// The progress row after one commit.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub(crate) struct RowVersion {
    lsn: Lsn,
    /// How far the row lets the slot be confirmed, once it is flushed.
    allowed: Lsn,
    /// The end of the allowances that were given before the last changes. Only a higher LSN may be confirmed.
    floor: Lsn,
    resume: Option<Resume>,
}

/// The progress row, as far as its commits are acknowledged.
#[derive(Debug, Default)]
pub struct Progress {
    applied: RowVersion,
    flushed: RowVersion,
    last_grant: u64,
    /// The source has been asked to pad its WAL past this.
    padded: Lsn,
    /// The number of progress updates since the last one with changes.
    idle_writes: u32,
    confirmable: Lsn,
    applied_at: Duration,
    /// Whether the source's commits wait for our confirmation.
    pub(crate) is_synchronous: bool,
}

impl Progress {
    /// Starts from a row that was just rewritten by a commit that waited for the disk.
    pub(crate) fn starting_at(lsn: Lsn, allowed: Lsn, resume: Option<Resume>) -> Self {
        // Changes that were never confirmed may have followed the row's allowance, so nothing within it is confirmed.
        let floor = if allowed > lsn || resume.is_some() { allowed.max(lsn) } else { Lsn::default() };
        let row = RowVersion { lsn, allowed: allowed.max(lsn), floor, resume };
        let mut progress = Self { applied: row, flushed: row, ..Self::default() };
        progress.allow_confirming(lsn);
        progress
    }

    pub(crate) fn assert_invariants(&self) {
        assert!(self.flushed.lsn <= self.applied.lsn, "more is flushed than is applied");
        assert!(
            self.confirmable <= self.flushed.allowed,
            "the source could be told more than the flushed row allows"
        );
    }

    /// Readers of the target see every transaction that commits before this.
    pub fn applied(&self) -> Lsn {
        self.applied.lsn
    }

    /// Every transaction that commits before this survives a crash of the target.
    pub fn flushed(&self) -> Lsn {
        self.flushed.lsn
    }

    /// The newest version of the row, unless it is flushed.
    pub(crate) fn unflushed(&self) -> Option<RowVersion> {
        Some(self.applied).filter(|row| row.lsn > self.flushed.lsn)
    }

    pub fn confirmable(&self) -> DurableLsn {
        DurableLsn(self.confirmable)
    }

    pub(crate) fn applied_at(&self) -> Duration {
        self.applied_at
    }

    fn allow_confirming(&mut self, lsn: Lsn) {
        let lsn = self.flushed.resume.map_or(lsn, |resume| lsn.min(resume.from));
        if lsn > self.flushed.floor {
            self.confirmable = self.confirmable.max(lsn);
        }
    }

    /// The stream has reached `received`, and nothing after `last_change_end` is for the target.
    pub(crate) fn pass_empty(&mut self, last_change_end: Lsn, received: Lsn) {
        if self.flushed.lsn >= last_change_end {
            self.allow_confirming(received.min(self.flushed.allowed));
        }
    }

    /// The LSN that the source's WAL has to pass before changes can be confirmed. Each LSN is returned only once.
    pub(crate) fn take_padding(&mut self, last_change_end: Lsn, received: Lsn) -> Option<Lsn> {
        let floor =
            if last_change_end > self.applied.lsn { self.applied.allowed } else { self.applied.floor };
        if floor < received || floor <= self.padded {
            return None;
        }
        self.padded = floor;
        Some(floor)
    }

    /// Whether the row should be written now, because a confirmation waits for that or soon will.
    pub(crate) fn needs_write(&self, received: Lsn) -> bool {
        if self.applied.lsn <= self.applied.floor {
            return received > self.applied.floor;
        }
        self.is_synchronous && received.0 + self.last_grant / 2 > self.applied.allowed.0
    }

    /// The update that moves the row to `to`, and does not wait for the disk.
    pub(crate) fn advance(&self, to: Lsn, passed: Passed, resume: Option<Resume>) -> ProgressUpdate {
        let from = self.applied.lsn;
        assert!(to >= from, "progress would move back from {from} to {to}");
        let is_idle = passed.changes_before.is_none() && self.idle_writes >= IDLE_WRITES_BEFORE_ALLOWANCE;
        // No WAL record ends at an odd LSN, so no commit ends exactly where an allowance does.
        let allowed = match self.is_synchronous && is_idle && to > self.applied.floor && resume.is_none() {
            true => Lsn((to.0 + (ALLOWANCE_GROWTH * (to.0 - from.0)).min(ALLOWANCE - 1)) | 1),
            false => to,
        };
        ProgressUpdate { from, to, allowed, durable: false, passed, resume }
    }

    /// The target acknowledged the commit that made this update.
    pub(crate) fn acknowledge(&mut self, update: ProgressUpdate, now: Duration) {
        let row = &mut self.applied;
        assert_eq!(update.from, row.lsn, "commits are acknowledged in order");
        (row.lsn, row.resume, self.applied_at) = (update.to, update.resume, now);
        self.idle_writes = self.idle_writes.saturating_add(1);
        if update.passed.changes_before.is_some() {
            (row.floor, self.idle_writes) = (row.allowed, 0);
        }
        (row.allowed, self.last_grant) = (row.allowed.max(update.allowed), update.allowed.0 - update.to.0);
        if update.durable {
            self.acknowledge_flush(self.applied);
        }
    }

    /// This version of the row is durable.
    pub(crate) fn acknowledge_flush(&mut self, row: RowVersion) {
        if row.lsn >= self.flushed.lsn {
            self.flushed = row;
            self.allow_confirming(row.lsn);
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
