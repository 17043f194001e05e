//! What the engine is told, and what it asks for.

use std::ops::Range;
use std::sync::Arc;
use std::time::Duration;

use crate::assemble::Obstacle;
use crate::change::{Close, Step};
use crate::progress::{Advance, DurableLsn};
use crate::schedule::Serial;
use crate::sql::TableName;
use crate::table::Table;
use crate::{Lsn, Problem};

/// The largest batch that is ever cut. Beyond it, nothing is gained and caches are lost.
const MAX_BATCH_BYTES: usize = 8 << 20;
/// Each byte of a batch can also exist in a statement's parameters and, twice over, in libpq's buffer.
const COPIES: usize = 4;

/// The bounds of one stream.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Limits {
    /// The number of writers.
    pub writers: usize,
    /// The most memory that a batch or a piece holds, give or take one row.
    pub batch_bytes: usize,
    /// The most that the spool holds.
    pub spool_bytes: u64,
    /// Whether a streamed transaction is applied before its commit.
    pub speculates: bool,
    /// Whether a batch may commit before earlier ones that it does not depend on.
    pub is_relaxed: bool,
}

impl Limits {
    /// The limits that keep `writers` within `memory` bytes, with no spool.
    pub fn within(memory: usize, writers: usize) -> Self {
        let batch_bytes = (memory / COPIES / Self::batches_held(writers)).min(MAX_BATCH_BYTES);
        Self { writers, batch_bytes, spool_bytes: 0, speculates: false, is_relaxed: false }
    }

    /// One batch for each writer (a large transaction has two pieces out), two in the backlog, and one
    /// for streamed transactions.
    pub fn batches_held(writers: usize) -> usize {
        writers.max(2) + 3
    }
}

/// Work for one writer, within one target transaction.
#[derive(Debug, Default)]
pub struct Job {
    /// The batch that it belongs to.
    pub serial: Serial,
    /// Whether it starts the transaction. If not, and the transaction has failed, it must not run.
    pub begins: bool,
    /// Whether everything before it has committed and it is in source order, so conflict policies act.
    pub resolves: bool,
    /// The savepoint to roll back to first.
    pub returns_to: Option<usize>,
    /// The savepoint to set next.
    pub savepoint: Option<usize>,
    /// The steps.
    pub steps: Vec<Step>,
    /// If present, the job ends by moving the progress row and committing.
    pub advance: Option<Advance>,
    /// How it does that.
    pub close: Close,
    /// That move passes a stretch which was committed out of turn, so its record can go.
    pub passes_overtaken: bool,
    /// If present, the job ends by recording this stretch of the stream and committing, out of turn.
    pub overtakes: Option<Range<Lsn>>,
    /// It is a whole transaction of a synchronous client that has the source to itself. Nothing else can
    /// happen until it is done, so it may run on the caller's thread as long as it waits for no lock.
    pub is_lone: bool,
}

/// Why the target refused a job. The writer has rolled its transaction back.
#[derive(Debug, Clone, Default)]
pub struct Failure {
    /// The commit LSN of the change that failed, if the statement held only one.
    pub commit: Option<Lsn>,
    /// The table, if a unique or exclusion index refused a row.
    pub clash: Option<Arc<Table>>,
    /// Whether it may pass with nobody's help, like a deadlock.
    pub transient: bool,
    /// Whether it is only PREPARE TRANSACTION that was refused.
    pub is_unpreparable: bool,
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
    /// A writer has committed the records of this many conflicts.
    Recorded(u64),
    /// The answer to [`Action::Probe`].
    Probed {
        /// The batch that was asked about.
        serial: Serial,
        /// Whom it waits for, directly or through other sessions.
        blockers: Vec<Blocker>,
    },
}

/// The holder of a lock on the target.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Blocker {
    /// One of this stream's writers.
    Writer(usize),
    /// A prepared transaction.
    Prepared,
    /// Any other session.
    Stranger,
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
    /// Connect the writers that are missing below this number, and disconnect the others, which are idle.
    Staff(usize),
    /// Ask the target whether the oldest batch waits for work of ours that cannot end before it.
    Probe {
        /// The oldest batch.
        serial: Serial,
        /// Its writer.
        writer: usize,
    },
    /// Tell the source that it may discard WAL before this position.
    Confirm(DurableLsn),
    /// Have the source write WAL past this position, at which an allowance ends.
    Pad(Lsn),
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
    /// A transaction has to be read again, whole and at its commit.
    Reread {
        /// The transaction's commit LSN.
        commit: Lsn,
        /// Why, for people.
        cause: String,
        /// Whether two-phase decoding is in the way too, and not only streaming.
        without_two_phase: bool,
    },
    /// The target refused to move the progress row.
    Stuck(Box<Failure>),
}

/// Where a stream stands, for those who watch it.
#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub struct Gauges {
    /// The target has every change that commits before this.
    pub reached: Lsn,
    /// When the first transaction that it lacks committed, in microseconds since 2000, if that has arrived.
    pub first_waiting: Option<i64>,
    /// The memory that received changes hold.
    pub held_bytes: usize,
    /// The bytes in the spool.
    pub spooled_bytes: u64,
    /// Streamed transactions that are running or wait for their turn.
    pub open_streams: usize,
    /// Transactions that are prepared on the target.
    pub prepared: usize,
    /// Tables that are demoted.
    pub demoted: Vec<TableName>,
}
