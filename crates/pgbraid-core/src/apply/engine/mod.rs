//! The engine's state, and its two entry points: `handle` takes an event, and `poll` returns the next action.
//!
//! Times are offsets from the start of the stream.

mod commit;
mod control;
mod counters;
mod dispatch;
mod feedback;
mod flush;
mod input;
mod interface;
mod local_xact;
mod lookup;
mod out_of_order;
mod pool;
mod receiver;
mod recovery;
mod shutdown;
mod speculation;
mod two_phase;

use std::collections::VecDeque;
use std::time::Duration;

pub use counters::Counters;
use flush::Flusher;
use hashbrown::HashMap;
use input::{BulkState, InputRate, LastRead};
pub use input::{ReadEnd, Wait};
pub use interface::{
    Action, Blocker, Event, Failure, Finish, Gauges, Job, JobEnd, JobStart, Limits, Start, StopReason,
};
use local_xact::{LocalXact, Mode};
use pool::WriterState;
use receiver::Receiver;
use recovery::Replay;
use shutdown::Shutdown;
use two_phase::PreparedXacts;

use super::batch_size::{BatchGoal, BatchSizer};
use super::bulk::BulkTrigger;
use super::pool_size::PoolSizer;
use super::progress::{DurableLsn, Progress};
use super::read_ahead::is_worth_reading_ahead;
use super::schedule::{BatchId, Scheduler};
use super::streamed::Spool;
use crate::Lsn;

/// The state of one stream.
#[derive(Debug)]
pub struct Engine {
    /// The limits that the caller has set, and those for the present number of writers.
    given_limits: Limits,
    limits: Limits,
    receiver: Receiver,
    last_read: LastRead,
    input_rate: InputRate,
    /// Since when the first transaction of the received queue has waited for a batch.
    queued_since: Option<Duration>,
    /// When the target last had nothing to do, and the source no backlog.
    idle_at: Duration,
    /// The memory of the open transactions at the last `poll`.
    batched_bytes: usize,
    flusher: Flusher,
    pool: PoolSizer,
    writers: Vec<WriterState>,
    awaits_sample: bool,
    /// Whether another writer would have had work when the last sample was asked for.
    had_backlog: bool,
    bulk: BulkState,
    bulk_trigger: BulkTrigger,
    sizer: BatchSizer,
    scheduler: Scheduler,
    progress: Progress,
    /// The open target transactions, oldest first.
    xacts: VecDeque<LocalXact>,
    /// The transactions that have left that queue to commit out of order.
    committing_out_of_order: Vec<LocalXact>,
    /// The ends of the ranges that are committed out of order, and that the progress row has not passed.
    out_of_order_ends: Vec<Lsn>,

    last_batch_id: BatchId,
    replay: Replay,
    /// Nothing that commits at or after this LSN is applied for now.
    hold: Option<Lsn>,
    /// Whether the stream ends rather than waits for another node.
    stops_at_dependency: bool,
    /// How many batches in a row were one transaction, with no other open.
    lone_batches: u32,
    awaits_blockers: bool,
    prepared: PreparedXacts,
    /// The target tables that were emptied by a TRUNCATE, each with its commit LSN, until the caller has taken them.
    truncated: HashMap<u32, Lsn>,
    /// The last LSN that was confirmed to the source, and when.
    confirmed: Option<(DurableLsn, Duration)>,
    shutdown: Option<Shutdown>,
    /// Actions that are decided, and that `poll` has yet to return.
    actions: VecDeque<Action>,
    is_stopped: bool,
    counters: Counters,
}

impl Engine {
    pub fn new(limits: Limits, start: Start, spool: Box<dyn Spool>) -> Self {
        Self {
            given_limits: limits,
            limits,
            last_read: LastRead::default(),
            input_rate: InputRate::default(),
            queued_since: None,
            idle_at: Duration::ZERO,
            batched_bytes: 0,
            flusher: Flusher::default(),
            pool: PoolSizer::new(limits.writers, limits.max_writers),
            writers: vec![WriterState::default(); limits.writers],
            awaits_sample: false,
            had_backlog: false,
            bulk: BulkState::Off,
            bulk_trigger: BulkTrigger::default(),
            sizer: BatchSizer::default(),
            scheduler: Scheduler::default(),
            progress: Progress::starting_at(start.lsn, start.allowed, start.resume),
            xacts: VecDeque::new(),
            committing_out_of_order: Vec::new(),
            out_of_order_ends: start.out_of_order.iter().map(|range| range.end).collect(),

            last_batch_id: 0,
            replay: Replay::through(start.replay_through),
            hold: None,
            stops_at_dependency: false,
            lone_batches: 0,
            awaits_blockers: false,
            prepared: PreparedXacts::new(&start.prepared),
            truncated: HashMap::new(),
            confirmed: None,
            shutdown: None,
            actions: VecDeque::new(),
            is_stopped: false,
            counters: Counters::default(),
            receiver: Receiver::new(limits, start, spool),
        }
    }

    pub fn handle(&mut self, event: Event, now: Duration) {
        match event {
            Event::ConflictsRecorded(count) => self.counters.conflicts += count,
            Event::RowsReadAhead(count) => self.counters.read_ahead += count,
            // A commit that was sent before the stop may still succeed. The next stream learns that from the progress
            // row.
            _ if self.is_stopped => {}
            Event::Finished { writer, batch_id, outcome } => {
                self.writers[writer].unanswered -= 1;
                self.note_work(now);
                if let Some(row) = self.take_flush(batch_id) {
                    self.counters.flushes += 1;
                    return match outcome {
                        Ok(_) => self.progress.acknowledge_flush(row),
                        Err(failure) => self.stop(StopReason::ProgressRefused(failure)),
                    };
                }
                if let Some(at) =
                    self.committing_out_of_order.iter().position(|xact| xact.batch_id == batch_id)
                {
                    return self.on_out_of_order_commit(at, outcome.err());
                }
                match (self.xacts.iter().position(|xact| xact.batch_id == batch_id), outcome) {
                    (Some(at), Ok(time)) => self.on_success(at, time, now),
                    (Some(at), Err(failure)) => self.on_failure(at, failure, now),
                    (None, Err(_)) => self.on_speculation_failure(batch_id),
                    (None, Ok(_)) => {}
                }
            }
            Event::Connected { writer, is_refused } => self.on_connected(writer, is_refused, now),
            Event::Sampled(activity) => self.on_sample(activity, now),
            Event::WalsenderReplaced => self.on_walsender_replaced(),
            Event::Blockers { batch_id, blockers } => self.on_blockers(batch_id, &blockers, now),
            Event::Described(oid, description) => self.receiver.on_description(oid, *description),
            Event::RolledBack(subxids) => self.receiver.on_rolled_back(subxids),
            Event::PeerRead(key, progress) => self.receiver.dependencies.observe(key, progress, now),
            Event::QueryFailed => {
                self.stops_at_dependency = true;
                self.receiver.on_query_failure()
            }
            Event::Invalidated(oid) => self.receiver.invalidate(oid),
        }
    }

    /// The next thing to do. After any input, event or wait, call it until it returns `None`.
    pub fn poll(&mut self, now: Duration) -> Option<Action> {
        self.input_rate.observe(self.receiver.counters.bytes, now);
        let passed = self.receiver.dependencies.hold().unwrap_or(self.receiver.received);
        self.progress.pass_empty(self.receiver.last_change_end, passed);
        let action =
            self.actions.pop_front().or_else(|| if self.is_stopped { None } else { self.decide(now) });
        match &action {
            Some(Action::Run { writer, job }) => {
                self.writers[*writer].unanswered += 1;
                self.writers[*writer].reads_ahead =
                    job.reads_ahead && job.steps.iter().any(is_worth_reading_ahead);
            }
            Some(Action::RollBack { writer, .. }) => self.writers[*writer].unanswered += 1,
            Some(_) => {}
            None => {
                self.batched_bytes = self.bytes_in_batches();
                self.assert_invariants()
            }
        }
        action
    }

    /// The most urgent action comes first.
    fn decide(&mut self, now: Duration) -> Option<Action> {
        self.confirm(now)
            .or_else(|| self.follow_shutdown(now))
            .or_else(|| self.look_up())
            .or_else(|| self.receiver.dependencies.take_read(now).map(Action::ReadPeer))
            .or_else(|| self.close_walsender())
            .or_else(|| self.roll_back_abandoned())
            .or_else(|| self.continue_oldest(now))
            .or_else(|| self.commit_out_of_order())
            .or_else(|| self.flush(now))
            .or_else(|| self.dispatch(now))
            .or_else(|| self.pad())
            .or_else(|| self.speculate(now))
            .or_else(|| self.find_blockers(now))
            .or_else(|| self.switch_bulk(now))
            .or_else(|| self.sample_writers(now))
            .or_else(|| self.shrink_pool())
            .or_else(|| self.stop_if_done())
    }

    fn look_up(&mut self) -> Option<Action> {
        let lookup = self.receiver.lookup.take(self.progress.applied());
        lookup.filter(|_| self.receiver.end.is_none()).map(Action::LookUp)
    }

    fn assert_invariants(&self) {
        self.progress.assert_invariants();
        assert!(
            self.receiver.dependencies.hold().is_none_or(|hold| self.progress.applied() <= hold),
            "the progress row has passed an unmet dependency"
        );
        let mut last_commit = None;
        for (at, xact) in self.xacts.iter().enumerate() {
            assert!(
                at == 0 || !xact.is_committing(),
                "only the oldest transaction may move the progress row"
            );
            assert!(
                xact.mode < Mode::Exclusive || at + 1 == self.xacts.len(),
                "work is queued behind an exclusive transaction"
            );
            assert!(
                self.xacts.range(..at).all(|other| other.writer != xact.writer),
                "two transactions share a writer"
            );
            if let Some(commits) = xact.contents.commits() {
                assert!(
                    last_commit <= Some(*commits.start()),
                    "the transactions are not queued in commit order"
                );
                last_commit = Some(*commits.end());
            }
        }
    }

    /// Batches are sized for latency while the source's clients wait for each confirmation.
    fn batch_goal(&self) -> BatchGoal {
        if self.progress.is_synchronous && !self.is_behind() {
            BatchGoal::Latency
        } else {
            BatchGoal::Throughput
        }
    }

    fn is_idle(&self, writer: usize) -> bool {
        self.writers[writer].unanswered == 0
            && !self.is_in_queue(writer)
            && !self.receiver.streams.holds(writer)
    }

    /// Whether the writer has one of the queued transactions.
    fn is_in_queue(&self, writer: usize) -> bool {
        self.xacts.iter().any(|xact| xact.writer == writer)
    }

    fn free_writer(&self) -> Option<usize> {
        let kept = self.flushing_writer().filter(|_| self.is_flush_awaited());
        (0..self.limits.writers).find(|&writer| self.is_idle(writer) && kept != Some(writer))
    }

    fn next_batch_id(&mut self) -> BatchId {
        self.last_batch_id += 1;
        self.last_batch_id
    }

    fn stop(&mut self, reason: StopReason) {
        if !self.is_stopped {
            self.is_stopped = true;
            self.actions.extend([Action::Confirm(self.progress.confirmable()), Action::Stop(reason)]);
        }
    }

    /// Stops the stream once the input has ended, and all that came before is flushed.
    fn stop_if_done(&mut self) -> Option<Action> {
        let awaits_node = self.receiver.dependencies.hold().is_some();
        let reason = match awaits_node {
            true => self.stops_at_dependency.then_some(&StopReason::Reached)?,
            false => self.receiver.end.as_ref()?,
        };
        let is_done = match (self.xacts.front(), reason) {
            // A large transaction is applied while it arrives, so the rest of this one will never come.
            (Some(oldest), StopReason::Undecodable { commit, .. }) => oldest.contents.is_large(*commit),
            (Some(_), _) => false,
            (None, _) => {
                (if awaits_node { self.next_due() } else { self.receiver.queue.first() }).is_none()
                    && self.committing_out_of_order.is_empty()
                    && self.idle_write_at().is_none()
                    && self.progress.unflushed().is_none()
            }
        };
        if is_done {
            self.stop(reason.clone());
        }
        self.actions.pop_front()
    }
}
