//! Chooses the next stream's options from the reason why the last one stopped.
//!
//! A failure is real only when a new stream meets it again in a replay, in text format and with new bindings. Any other
//! failure may come from applying early, or from a table that was altered after it was bound.
//!
//! A fallback, such as streaming switched off, lasts only until the transaction that needed it has passed. The stream
//! then ends, and the next one has the fast options again.

use std::ops::Range;
use std::sync::Arc;

use crate::apply::{DecodeStop, Failure, StopReason};
use crate::protocol::{DecodeError, Format, Relation};
use crate::relation::SchemaMismatch;
use crate::text::TableName;
use crate::{Lsn, Problem};

/// The first version of PostgreSQL whose pgoutput can leave out the changes that have a replication origin.
pub const ORIGIN_FILTER: u32 = 160_000;

/// A failure that may pass by itself counts as a block once it has ended this many streams at one transaction.
const MOST_REPEATS: u32 = 3;

/// What the user and the subscription's state ask of a stream.
#[derive(Debug, Clone, Default)]
pub struct StreamRequest<'a> {
    /// The LSN in the progress row.
    pub start: Lsn,
    pub stop_at: Option<Lsn>,
    /// The LSN from which the stream applies to every table, because all copies were made before it.
    pub consistent_at: Lsn,
    pub out_of_order: &'a [Range<Lsn>],
    /// The commit LSN of a transaction that the user has said to skip.
    pub skip: Option<Lsn>,
    pub wants_streaming: bool,
    pub wants_two_phase: bool,
    /// Whether the subscription has `--origin none`.
    pub is_local_only: bool,
    /// Whether it links two nodes of a group.
    pub is_group_link: bool,
    pub source_version: u32,
}

/// The options of `START_REPLICATION`.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct PgoutputOptions {
    pub format: Format,
    /// Whether large transactions are sent while they run.
    pub streaming: bool,
    /// Whether prepared transactions are sent at their PREPARE. The slot keeps this setting for good.
    pub two_phase: bool,
    /// Whether the source leaves out the changes that have a replication origin.
    pub is_local_only: bool,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct StreamPlan {
    pub pgoutput: PgoutputOptions,
    /// The commit LSN of a transaction to record in `pgbraid.conflict`, and not to apply.
    pub skip: Option<Lsn>,
    pub replay_through: Option<Lsn>,
    /// Where the stream ends, because its work is done or a fallback is no longer needed.
    pub stop_at: Option<Lsn>,
}

/// What the caller does after a stream has stopped.
#[derive(Debug)]
pub enum Next {
    /// Start the next stream at once.
    Restart,
    /// Start it at once in text format, which this table's types need.
    RestartInText(TableName),
    /// Call [`RestartState::resend_until`], and then start it at once.
    Resend { commit: Lsn, cause: String, without_two_phase: bool },
    /// Start the next stream after a pause.
    Retry(Problem),
    /// Look at the partitions of `root` again, and then start it at once.
    Look { root: u32, partition: u32 },
    /// Have this source table copied again, and then start it at once.
    Copy(u32),
    /// A person has to fix something. Without a commit LSN, the cause is not in one transaction.
    Block { commit: Option<Lsn>, cause: BlockCause },
}

#[derive(Debug)]
pub enum BlockCause {
    Problem(Problem),
    Refused(Box<Failure>),
    /// A failure that may pass by itself, such as a lock timeout, keeps coming.
    Repeated(Box<Failure>),
    Mismatch(Arc<Relation>, SchemaMismatch),
    /// A change is for a table that the subscription does not have. That blocks only if the table cannot be added.
    NewTable(Arc<Relation>),
    Malformed(DecodeError),
}

/// What the earlier streams of one slot mean for the next one. Losing it costs only time.
#[derive(Debug, Default)]
pub struct RestartState {
    needs_text: bool,
    /// The commit LSN of a transaction that has failed, and is to be replayed.
    suspect: Option<Lsn>,
    /// The subscription is recorded as blocked until it has passed this commit LSN, which is 0 if no transaction is the
    /// cause.
    pub blocked_at: Option<Lsn>,
    /// The commit LSN of the last transaction with a transient failure, and how many streams that has ended.
    repeats: (Lsn, u32),
    /// The LSN of a prepared transaction that is skipped, because the source has rolled it back.
    aborted_prepare: Option<Lsn>,
    no_streaming_until: Lsn,
    no_two_phase_until: Lsn,
    no_tablesync_until: Lsn,
}

impl RestartState {
    pub fn plan(&mut self, request: &StreamRequest<'_>) -> StreamPlan {
        let start = request.start;
        self.suspect.take_if(|commit| *commit < start);
        // Out-of-order ranges record commit LSNs only, so two-phase decoding stays off until they are passed.
        self.no_two_phase_until =
            request.out_of_order.iter().fold(self.no_two_phase_until, |until, range| until.max(range.end));

        let skip = request.skip.into_iter().chain(self.aborted_prepare).filter(|&skip| skip >= start).min();
        // A group needs each change's commit time. An older source may send a streamed transaction's origin too late.
        let filters_here = request.is_local_only && request.source_version < ORIGIN_FILTER;
        let needs_commit_first = request.is_group_link || filters_here;
        let wants_two_phase = request.wants_two_phase && !needs_commit_first;
        // A row that is reported or recorded has to be readable, and its transaction has to be known by its commit LSN.
        let is_careful = self.suspect.or(skip).is_some();

        let ahead = |lsn: Lsn| Some(lsn).filter(|&lsn| lsn > start);
        let streaming_from = ahead(self.no_streaming_until);
        let two_phase_from =
            ahead(self.no_two_phase_until.max(request.consistent_at)).filter(|_| wants_two_phase);
        let past_trouble = [self.suspect, skip, self.blocked_at].into_iter().flatten().map(Lsn::next);
        StreamPlan {
            pgoutput: PgoutputOptions {
                format: if self.needs_text || is_careful { Format::Text } else { Format::Binary },
                streaming: request.wants_streaming
                    && !is_careful
                    && !needs_commit_first
                    && streaming_from.is_none(),
                two_phase: wants_two_phase && two_phase_from.is_none(),
                is_local_only: request.is_local_only && !filters_here,
            },
            skip,
            replay_through: self.suspect,
            stop_at: past_trouble
                .chain(request.stop_at)
                .chain(streaming_from)
                .chain(two_phase_from)
                .chain(ahead(self.no_tablesync_until))
                .min(),
        }
    }

    pub fn after(&mut self, reason: StopReason) -> Next {
        let block = |commit, cause| Next::Block { commit: Some(commit), cause };
        match reason {
            StopReason::Reached => Next::Restart,
            StopReason::SourceShutdown => {
                Next::Retry(Problem::new("the source is shutting down, so pgbraid disconnected from it"))
            }
            StopReason::BulkInputLost => {
                Next::Retry(Problem::new("bulk decoding ended inside a transaction"))
            }
            StopReason::Refused { commit, failure, .. } if failure.transient => {
                self.repeats = (commit, if self.repeats.0 == commit { self.repeats.1 + 1 } else { 1 });
                match self.repeats.1 >= MOST_REPEATS {
                    true => block(commit, BlockCause::Repeated(failure)),
                    false => Next::Retry(failure.problem),
                }
            }
            StopReason::ProgressRefused(failure) if failure.transient => Next::Retry(failure.problem),
            StopReason::Refused { commit, failure, .. } if failure.awaits_tablesync => {
                self.no_tablesync_until = commit.next();
                Next::Restart
            }
            StopReason::ProgressRefused(failure) => {
                Next::Block { commit: None, cause: BlockCause::Problem(failure.problem) }
            }
            StopReason::Refused { commit, was_replayed, failure } => match self.suspect.replace(commit) {
                Some(suspect) if suspect == commit && was_replayed => {
                    block(commit, BlockCause::Refused(failure))
                }
                _ => Next::Restart,
            },
            StopReason::NeedsResend { commit, cause, without_two_phase } => {
                Next::Resend { commit, cause, without_two_phase }
            }
            StopReason::Undecodable { commit, cause } => match cause {
                DecodeStop::NeedsText(table) => {
                    self.use_text();
                    Next::RestartInText(table)
                }
                DecodeStop::NewPartition { root, partition } => Next::Look { root, partition },
                DecodeStop::UncommittedDdl => Next::Resend {
                    commit,
                    cause: "it is prepared, and changes the schema".into(),
                    without_two_phase: true,
                },
                DecodeStop::Outdated(table) => Next::Copy(table),
                DecodeStop::QueryFailed => Next::Restart,
                DecodeStop::NewTable(relation) => block(commit, BlockCause::NewTable(relation)),
                DecodeStop::SchemaMismatch(relation, mismatch) => {
                    block(commit, BlockCause::Mismatch(relation, mismatch))
                }
                DecodeStop::Incomplete(problem) => block(commit, BlockCause::Problem(problem)),
                DecodeStop::Malformed(error) => block(commit, BlockCause::Malformed(error)),
            },
        }
    }

    /// Has transactions sent whole up to `lsn`. Pass the end of the source's WAL: other transactions in the backlog may
    /// need that too, and each new stream makes the source decode again.
    pub fn resend_until(&mut self, lsn: Lsn, without_two_phase: bool) {
        self.no_streaming_until = lsn;
        if without_two_phase {
            self.no_two_phase_until = lsn;
        }
    }

    /// Whether tables may be copied beside a stream that starts at this LSN.
    pub fn allows_tablesync(&self, start: Lsn) -> bool {
        start >= self.no_tablesync_until
    }

    pub fn has_refusal(&self) -> bool {
        self.suspect.is_some()
    }

    pub fn use_text(&mut self) {
        self.needs_text = true;
    }

    /// Skips the transaction that was prepared at `lsn`. If the source rolls a prepared transaction back before it has
    /// decoded it, any of its changes may be missing, and the rest can then fail for no real reason.
    pub fn skip_aborted_prepare(&mut self, lsn: Lsn) {
        self.aborted_prepare = Some(lsn);
    }
}
