//! What the engine is told, and what it asks for.

use std::sync::Arc;
use std::time::Duration;

use crate::assemble::Obstacle;
use crate::change::Step;
use crate::progress::{Advance, DurableLsn};
use crate::schedule::Serial;
use crate::table::Table;
use crate::{Lsn, Problem};

/// The largest batch that is ever cut. Beyond it, nothing is gained and caches are lost.
const MAX_BATCH_BYTES: usize = 8 << 20;
/// Each byte of a batch can also exist in a statement's parameters and, twice over, in libpq's buffer.
const COPIES: usize = 4;

/// The bounds of one stream.
#[derive(Debug, Clone, Copy)]
pub struct Limits {
    /// The number of writers.
    pub writers: usize,
    /// The most memory that a batch or a piece holds, give or take one row.
    pub batch_bytes: usize,
}

impl Limits {
    /// The limits that keep `writers` within `memory` bytes.
    pub fn within(memory: usize, writers: usize) -> Self {
        Self { writers, batch_bytes: (memory / COPIES / Self::batches_held(writers)).min(MAX_BATCH_BYTES) }
    }

    /// One batch for each writer (a large transaction has two pieces out), and two in the backlog.
    pub fn batches_held(writers: usize) -> usize {
        writers.max(2) + 2
    }
}

/// Work for one writer, within one target transaction.
#[derive(Debug)]
pub struct Job {
    /// The batch that it belongs to.
    pub serial: Serial,
    /// Whether it starts the transaction. If not, and the transaction has failed, it must not run.
    pub begins: bool,
    /// Whether everything before it has committed and it is in source order, so conflict policies act.
    pub resolves: bool,
    /// The steps.
    pub steps: Vec<Step>,
    /// If present, the job ends by moving the progress row and committing.
    pub advance: Option<Advance>,
}

/// Why the target refused a job. The writer has rolled its transaction back.
#[derive(Debug, Clone)]
pub struct Failure {
    /// The commit LSN of the change that failed, if the statement held only one.
    pub commit: Option<Lsn>,
    /// The table, if a unique or exclusion index refused a row.
    pub clash: Option<Arc<Table>>,
    /// Whether it may pass with nobody's help, like a deadlock.
    pub transient: bool,
    /// The error for a person.
    pub problem: Problem,
}

/// Something that happened on the target.
#[derive(Debug)]
pub enum Event {
    /// A writer finished a job or a rollback. Each is answered once, in order.
    Finished {
        /// The writer.
        writer: usize,
        /// The batch.
        serial: Serial,
        /// How long it took, or why it failed.
        outcome: Result<Duration, Box<Failure>>,
    },
    /// The answer to [`Action::Probe`].
    Probed {
        /// The batch that was asked about.
        serial: Serial,
        /// Whether it waits, directly or through other sessions, for a later writer.
        obstructed: bool,
    },
}

/// Something for the daemon to do.
#[derive(Debug)]
pub enum Action {
    /// Give a writer a job.
    Run {
        /// The writer.
        writer: usize,
        /// The job.
        job: Job,
    },
    /// Cancel what a writer is running and roll its transaction back.
    RollBack {
        /// The writer.
        writer: usize,
        /// Its batch.
        serial: Serial,
    },
    /// Ask the target whether the oldest batch waits for a later one, which waits for its turn.
    Probe {
        /// The oldest batch.
        serial: Serial,
        /// Its writer.
        writer: usize,
        /// The writers of later batches.
        later: Vec<usize>,
    },
    /// Tell the source that it may discard WAL before this position.
    Confirm(DurableLsn),
    /// End the stream. No action follows.
    Stop(Halt),
}

/// Why a stream ends.
#[derive(Debug, Clone)]
pub enum Halt {
    /// Everything up to the position asked for is durable.
    Reached,
    /// A transaction cannot be assembled. Everything before it is applied.
    Obstacle {
        /// The transaction's commit LSN.
        commit: Lsn,
        /// What is in the way.
        obstacle: Obstacle,
    },
    /// The target refused a transaction. Everything before it is applied.
    Refused {
        /// The transaction's commit LSN.
        commit: Lsn,
        /// Whether it was applied in source order. If not, the failure may be the fast path's own.
        in_order: bool,
        /// What the target said.
        failure: Box<Failure>,
    },
    /// The target refused to move the progress row.
    Stuck(Box<Failure>),
}

/// Counts that explain speed, and show which paths ran.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub struct Counters {
    /// Source transactions committed on the target.
    pub transactions: u64,
    /// Target transactions that held them.
    pub batches: u64,
    /// Batches started while an earlier one had not committed.
    pub overlapped: u64,
    /// Source transactions applied in pieces.
    pub large: u64,
    /// Batches applied row by row after a failure.
    pub replays: u64,
    /// Times the oldest batch waited for a later one.
    pub obstructions: u64,
    /// Times a table was demoted.
    pub demotions: u64,
}

impl std::ops::AddAssign for Counters {
    fn add_assign(&mut self, more: Self) {
        self.transactions += more.transactions;
        self.batches += more.batches;
        self.overlapped += more.overlapped;
        self.large += more.large;
        self.replays += more.replays;
        self.obstructions += more.obstructions;
        self.demotions += more.demotions;
    }
}
