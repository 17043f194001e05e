//! The types in which the engine and its caller talk: limits, events, actions and jobs.

use std::ops::Range;
use std::sync::Arc;
use std::time::Duration;

use crate::apply::assembler::{DecodeOptions, DecodeStop, Description, Lookup};
use crate::apply::causal::{PeerKey, PeerProgress};
use crate::apply::change::{Change, Step, XactEnd};
use crate::apply::pool_size::{Activity, SizeReason};
use crate::apply::progress::{DurableLsn, ProgressUpdate, Resume};
use crate::apply::schedule::BatchId;
use crate::ddl::Ddl;
use crate::protocol::{Relation, Xid};
use crate::relation::{Misfit, Table};
use crate::text::TableName;
use crate::{Lsn, Problem};

/// A larger batch is no faster, and no longer fits the processor's caches.
const MAX_BATCH_BYTES: usize = 8 << 20;
/// Each byte of a batch can also exist in a statement's parameters, and twice in libpq's buffer.
const COPIES_OF_A_BATCH: usize = 4;
/// The tablesync slot has few tables. It gets `--memory` divided by this share, and few writers.
const TABLESYNC_MEMORY_SHARE: usize = 4;
const TABLESYNC_WRITERS: usize = 2;
/// After this many late transactions in a row, the backlog may be long enough for bulk decoding.
const LATE_TRANSACTIONS_FOR_BULK: usize = 200;
/// Giving memory back takes a new stream, which is not worth it for a shorter message.
const LEAST_HUGE_BYTES: usize = 16 << 20;
/// Writers are added only while `--memory` leaves each batch this much.
const LEAST_BATCH_BYTES: usize = 256 << 10;

/// What one stream may use, and which ways of applying are allowed.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Limits {
    pub writers: usize,
    /// Up to this many writers are used if the work needs them.
    pub max_writers: usize,
    /// The most memory that a batch holds. One row may exceed it.
    pub batch_bytes: usize,
    /// A longer message is not copied, and the memory that it took is given back.
    pub huge_bytes: usize,
    pub spool_bytes: u64,
    /// Whether a streamed transaction is applied before its commit.
    pub speculates: bool,
    /// Whether a batch may commit before earlier batches that it does not depend on.
    pub is_relaxed: bool,
    /// The number of late transactions in a row after which bulk decoding starts. `None` switches it off.
    pub bulk_after: Option<usize>,
}

impl Limits {
    /// The limits for the subscription's own slot, without a spool.
    pub fn for_apply(memory: usize, writers: usize, decodes_in_bulk: bool) -> Self {
        let bulk_after = decodes_in_bulk.then_some(LATE_TRANSACTIONS_FOR_BULK);
        Self { bulk_after, ..Self::within(memory - memory / TABLESYNC_MEMORY_SHARE, writers) }
    }

    /// The limits for the tablesync slot, given the same totals as [`Self::for_apply`].
    pub fn for_tablesync(memory: usize, writers: usize) -> Self {
        Self::within(memory / TABLESYNC_MEMORY_SHARE, writers.min(TABLESYNC_WRITERS))
    }

    fn within(memory: usize, writers: usize) -> Self {
        let batch_bytes = (memory / COPIES_OF_A_BATCH / Self::batches_held(writers)).min(MAX_BATCH_BYTES);
        Self {
            writers,
            max_writers: writers,
            batch_bytes,
            huge_bytes: (memory / COPIES_OF_A_BATCH).max(LEAST_HUGE_BYTES),
            spool_bytes: 0,
            speculates: false,
            is_relaxed: false,
            bulk_after: None,
        }
    }

    /// The same limits, with up to `max_writers` as far as the memory allows.
    #[must_use]
    pub fn growing_to(self, max_writers: usize) -> Self {
        let fits = |&writers: &usize| self.with_writers(writers).batch_bytes >= LEAST_BATCH_BYTES;
        Self { max_writers: (self.writers..=max_writers).rfind(fits).unwrap_or(self.writers), ..self }
    }

    /// The same memory, shared by another number of writers.
    pub(super) fn with_writers(self, writers: usize) -> Self {
        Self { writers, batch_bytes: self.held_bytes() / Self::batches_held(writers), ..self }
    }

    /// The most memory that all batches hold together.
    pub fn held_bytes(self) -> usize {
        Self::batches_held(self.writers) * self.batch_bytes
    }

    /// How many batches are in memory at most: one for each writer, two in the received queue, and one for streamed
    /// transactions. A large transaction has two segments out even with one writer.
    pub fn batches_held(writers: usize) -> usize {
        writers.max(2) + 3
    }
}

/// Where a stream starts, and what earlier streams have left on the target.
#[derive(Debug)]
pub struct Start {
    pub options: DecodeOptions,
    /// The LSN in the progress row. The caller has just made that row durable.
    pub lsn: Lsn,
    /// How far that row allows the slot to be confirmed.
    pub allowed: Lsn,
    /// If this is set, the source sends from `resume.from` on.
    pub resume: Option<Resume>,
    /// The source's transactions that are prepared on the target.
    pub prepared: Vec<Xid>,
    /// The transactions that commit in these ranges were applied ahead of the progress row.
    pub out_of_order: Vec<Range<Lsn>>,
    /// Everything up to and including the transaction with this commit LSN is applied row by row.
    pub replay_through: Option<Lsn>,
}

/// Work for one writer, within one target transaction.
#[derive(Debug, Default)]
pub struct Job {
    pub batch_id: BatchId,
    pub start: JobStart,
    /// The number of a savepoint to set before the steps.
    pub savepoint: Option<usize>,
    pub steps: Vec<Step>,
    /// Whether the job is a replay. Only then is a conflict real, so only then do the conflict policies act.
    pub resolves: bool,
    /// Whether idle writers should read the rows into the target's cache, if the steps are large and wait for its disk.
    pub reads_ahead: bool,
    /// A table to describe after the steps, because only this transaction sees its own DDL. The answer is
    /// [`Event::Described`].
    pub describes: Option<Arc<Relation>>,
    pub end: JobEnd,
}

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub enum JobStart {
    Begin,
    /// Begins a small transaction that commits in the same round trip. The caller may send it from its own thread,
    /// which saves waking another.
    BeginInline,
    /// Continues the open transaction. If that has failed, the job fails too.
    #[default]
    Continue,
    /// Continues it after a rollback to the savepoint with this number.
    RollBackTo(usize),
}

impl JobStart {
    pub fn begins(self) -> bool {
        matches!(self, Self::Begin | Self::BeginInline)
    }
}

#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub enum JobEnd {
    #[default]
    StayOpen,
    /// Moves the progress row, and commits.
    Commit {
        update: ProgressUpdate,
        /// Whether the update passes a range that was committed out of order, whose record is then deleted.
        passes_out_of_order: bool,
        /// The two-phase commands that the update passes. The same transaction records them.
        records: Vec<XactEnd>,
        finish: Option<Finish>,
    },
    /// Prepares the transaction, and leaves the progress row to a later commit.
    Prepare(Xid),
    /// Records this range of commit LSNs as applied, and commits without moving the progress row.
    CommitOutOfOrder(Range<Lsn>),
    /// Commits with no changes, and waits until that commit and all before it are durable.
    Flush,
}

/// The end of a prepared transaction. It cannot be part of the transaction that moves the progress row.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Finish {
    /// ROLLBACK PREPARED comes first, and can be repeated.
    RollBackFirst(Xid),
    /// COMMIT PREPARED follows. The transaction before it stores `end`, to which a restart moves the progress row if it
    /// finds the prepared transaction committed.
    CommitAfter { xid: Xid, end: Lsn },
}

/// Why the target refused a job. The writer has rolled its transaction back.
#[derive(Debug, Clone, Default)]
pub struct Failure {
    /// The commit LSN of the change that failed, if the statement had only one change.
    pub commit: Option<Lsn>,
    /// The table, if a unique or exclusion index refused a row.
    pub clash: Option<Arc<Table>>,
    /// The change and the name of that index, if the statement had only one change.
    pub clashing: Option<(Change, String)>,
    /// The OID of the target table that has refused the change.
    pub table: Option<u32>,
    /// How that table is at fault, if its definition may lag behind the source's.
    pub misfit: Option<Misfit>,
    /// Whether the failure may pass without anyone's help, like a deadlock.
    pub transient: bool,
    /// Whether only `PREPARE TRANSACTION` was refused.
    pub is_unpreparable: bool,
    /// The command, if DDL has failed.
    pub ddl: Option<Arc<Ddl>>,
    /// Whether that command can run only while no table is being copied.
    pub awaits_tablesync: bool,
    pub sqlstate: Option<Box<str>>,
    pub problem: Problem,
}

/// Something that the engine has to know.
#[derive(Debug)]
pub enum Event {
    /// A writer has finished a job or a rollback, in the time given. It answers each once, in order.
    Finished { writer: usize, batch_id: BatchId, outcome: Result<Duration, Box<Failure>> },
    /// A writer has committed this many rows of `pgbraid.conflict`.
    ConflictsRecorded(u64),
    /// An idle writer has read this many rows ahead.
    RowsReadAhead(u64),
    /// A writer has connected, or the target has refused one that was added beyond [`Limits::writers`].
    Connected { writer: usize, is_refused: bool },
    /// The answer to [`Action::SampleWriters`]. It is `None` if the target could not be asked.
    Sampled(Option<Activity>),
    /// The answer to [`Action::ReplaceWalsender`]: the new walsender has come to the LSN that was asked for.
    WalsenderReplaced,
    /// The answer to [`Action::FindBlockers`].
    Blockers { batch_id: BatchId, blockers: Vec<Blocker> },
    /// The answer to [`Lookup::Relation`], for the source table with this OID.
    Described(u32, Box<Description>),
    /// The answer to [`Lookup::RolledBack`]. It is `None` if the source no longer knows.
    RolledBack(Option<Vec<Xid>>),
    /// The answer to [`Action::ReadPeer`]. It is `None` if the key names the target itself, or no node of its group.
    PeerRead(PeerKey, Option<PeerProgress>),
    /// The query for a lookup or for padding has failed. What has been received is still applied, and the stream ends.
    QueryFailed,
    /// The description of the source table with this OID is out of date. Its next change looks it up again.
    Invalidated(u32),
}

/// The holder of a lock on the target.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Blocker {
    /// One of this stream's writers.
    Writer(usize),
    PreparedTransaction,
    OtherSession,
}

/// Something for the caller to do.
#[derive(Debug)]
pub enum Action {
    Run {
        writer: usize,
        job: Job,
    },
    /// Cancel the writer's statement, and roll its transaction back.
    RollBack {
        writer: usize,
        batch_id: BatchId,
    },
    /// Connect or disconnect writers until there are `count`. Those that go are idle. The stream fails if one of the
    /// first `required` cannot connect.
    ResizePool {
        count: usize,
        required: usize,
    },
    /// Find out what the writers' backends are doing.
    SampleWriters,
    /// Find the sessions that the writer waits for, directly or through others.
    FindBlockers {
        writer: usize,
        batch_id: BatchId,
    },
    /// Ask a server for something that the stream does not say. Input waits for the answer.
    LookUp(Lookup),
    /// Find out how far the target has applied the writes of the node that the source names by this key.
    ReadPeer(PeerKey),
    /// DDL has committed, so forget all prepared statements and descriptions.
    ForgetSchema,
    /// Tell the source that it may discard the WAL before this LSN.
    Confirm(DurableLsn),
    /// Have the source write WAL past this LSN, where an allowance ends.
    Pad(Lsn),
    /// Decode the backlog after `received` through SQL, into files of at most `disk_bytes`.
    StartBulk {
        received: Lsn,
        disk_bytes: u64,
    },
    /// Disconnect the walsender, and start another at this LSN. Bulk decoding goes on meanwhile.
    ReplaceWalsender(Lsn),
    /// Disconnect the walsender. The input has ended, and the next stream confirms what this one has applied.
    CloseWalsender,
    /// End the bulk decoding, because the walsender's input is used.
    CancelBulk,
    /// Close every connection to the source but the stream, because a smart shutdown waits for them.
    CloseSourceConnections,
    /// End the stream. No action follows.
    Stop(StopReason),
}

/// Why a stream ends. Everything before a `commit` that is named here has been applied.
#[derive(Debug, Clone)]
pub enum StopReason {
    /// The stream has reached the LSN that was asked for, and all before it is flushed.
    Reached,
    /// A change of the transaction cannot be bound to a target table.
    Undecodable { commit: Lsn, cause: DecodeStop },
    /// The target refused the transaction. Unless it was replayed, the failure may come from applying it early.
    Refused { commit: Lsn, was_replayed: bool, failure: Box<Failure> },
    /// The source has to send the transaction again, whole and at its commit.
    NeedsResend { commit: Lsn, cause: String, without_two_phase: bool },
    /// The target refused to move the progress row.
    ProgressRefused(Box<Failure>),
    /// The source is shutting down, and the stream must not hold that up.
    SourceShutdown,
    /// The input from bulk decoding ended inside a transaction.
    BulkInputLost,
}

/// Where a stream stands, for `status` and the metrics.
#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub struct Gauges {
    /// The target has every change that commits before this. It includes WAL that has nothing for the target.
    pub reached: Lsn,
    /// The commit time of the first received transaction that the target lacks, in microseconds since 2000.
    pub first_waiting: Option<i64>,
    /// The memory that received changes hold.
    pub held_bytes: usize,
    pub spooled_bytes: u64,
    /// The streamed transactions that are running or wait for their turn.
    pub open_streams: usize,
    /// The transactions that are prepared on the target.
    pub prepared: usize,
    pub demoted: Vec<TableName>,
    pub writers: usize,
    pub writers_reason: SizeReason,
    /// The node of the group whose writes have to arrive before the stream can go on.
    pub awaited_node: Option<String>,
}
