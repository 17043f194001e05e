//! One transaction on the target, from its first job to its commit.

use std::ops::RangeInclusive;
use std::time::Duration;

use super::recovery::LockWait;
use super::{Action, Counters, Job, JobStart};
use crate::Lsn;
use crate::apply::batch::{Batch, Transaction};
use crate::apply::change::{Step, XactEnd};
use crate::apply::progress::ProgressUpdate;
use crate::apply::schedule::{BatchId, Keys};
use crate::protocol::Xid;

/// The source transactions in a target transaction.
#[derive(Debug)]
pub(super) enum Contents {
    /// Whole transactions, which are kept in memory for a replay. With none, only the progress row moves.
    Batch(Batch),
    /// One streamed transaction, whose changes are in the spool. `batch` has only its commit.
    Spooled {
        batch: Batch,
        xid: Xid,
        /// Some of it was applied before its turn, which may be the cause of a failure.
        was_speculative: bool,
    },
    /// The transaction with this commit LSN, which fits neither memory nor the spool, or changes the schema. Its
    /// segments are not kept.
    Large(Lsn),
}

impl Contents {
    pub(super) fn batch(&self) -> Option<&Batch> {
        match self {
            Self::Batch(batch) | Self::Spooled { batch, .. } => Some(batch),
            Self::Large(_) => None,
        }
    }

    pub(super) fn is_large(&self, commit: Lsn) -> bool {
        matches!(*self, Self::Large(large) if large == commit)
    }

    /// The commit LSNs of the first and the last source transaction.
    pub(super) fn commits(&self) -> Option<RangeInclusive<Lsn>> {
        if let &Self::Large(commit) = self {
            return Some(commit..=commit);
        }
        let transactions = &self.batch()?.transactions;
        Some(transactions.first()?.commit..=transactions.last()?.commit)
    }
}

/// How a target transaction is ordered against the others, from the loosest to the strictest.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Mode {
    /// It may commit, or be prepared, as soon as its early steps are done.
    OutOfOrder,
    /// It runs beside the others, and commits in its turn.
    Parallel,
    /// No later transaction starts before it has committed.
    Exclusive,
    /// It runs alone and row by row, so its failure is real.
    Replay,
}

#[derive(Debug)]
pub(super) enum Phase {
    /// The writer has no open transaction for it: it has had no job yet, or one has failed.
    NotBegun,
    Open,
    /// The writer has its last job, which ends with the source transaction `last`. A PREPARE has no update.
    Committing {
        last: Transaction,
        update: Option<ProgressUpdate>,
    },
}

#[derive(Debug)]
pub(super) struct LocalXact {
    pub(super) batch_id: BatchId,
    pub(super) writer: usize,
    pub(super) contents: Contents,
    pub(super) mode: Mode,
    pub(super) phase: Phase,
    /// The steps that wait for its turn.
    pub(super) tail: Vec<Step>,
    /// The commit time of its first source transaction.
    pub(super) commit_time: Option<i64>,
    /// What to add to the counters when it has committed.
    pub(super) counts: Counters,
    pub(super) lock_wait: Option<LockWait>,
    /// The keys of its rows, if it is a small transaction that will be prepared.
    pub(super) keys: Option<Keys>,
}

impl LocalXact {
    pub(super) fn new(batch_id: BatchId, writer: usize, contents: Contents, mode: Mode) -> Self {
        let commit_time =
            contents.batch().and_then(|batch| batch.transactions.first()).map(|first| first.time);
        let (phase, tail, counts) = (Phase::NotBegun, Vec::new(), Counters::default());
        Self {
            batch_id,
            writer,
            contents,
            mode,
            phase,
            tail,
            commit_time,
            counts,
            lock_wait: None,
            keys: None,
        }
    }

    /// The source's ID of the transaction, if it is in memory and will be prepared.
    pub(super) fn prepares(&self) -> Option<Xid> {
        let XactEnd::Prepare(xid, _) = self.contents.batch()?.transactions.first()?.close else {
            return None;
        };
        Some(xid)
    }

    pub(super) fn has_begun(&self) -> bool {
        !matches!(self.phase, Phase::NotBegun)
    }

    pub(super) fn is_committing(&self) -> bool {
        matches!(self.phase, Phase::Committing { .. })
    }

    /// The action that gives `job` to this transaction's writer. The first job begins the transaction.
    pub(super) fn run(&mut self, job: Job, now: Duration) -> Action {
        let start = if self.has_begun() || job.start.begins() { job.start } else { JobStart::Begin };
        self.phase = Phase::Open;
        self.lock_wait = Some(LockWait::restart(self.lock_wait, now));
        let job = Job { batch_id: self.batch_id, start, resolves: self.mode == Mode::Replay, ..job };
        Action::Run { writer: self.writer, job }
    }
}
