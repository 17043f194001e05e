//! Adds and removes writers, as the operator or the [`PoolSizer`] asks.
//!
//! An added writer gets work only once it has connected, so the stream does not depend on a connection that it can do
//! without.

use std::time::Duration;

use super::{Action, Engine, Limits};
use crate::apply::pool_size::{Activity, PoolSizer};

/// Batches over many tables use this many writers, until the target has been busy for `LONG_BACKLOG`.
const FEW_WRITERS: usize = 2;
const LONG_BACKLOG: Duration = Duration::from_secs(10);

/// What the engine knows about one writer.
#[derive(Debug, Clone, Copy, Default)]
pub(super) struct WriterState {
    pub(super) is_connected: bool,
    /// The number of jobs and rollbacks that it has not answered.
    pub(super) unanswered: usize,
    /// Whether its last job lets other writers read ahead.
    pub(super) reads_ahead: bool,
}

impl Engine {
    /// Changes the limits. Work that is under way keeps its size and its writer.
    pub fn set_limits(&mut self, limits: Limits) {
        if (limits.writers, limits.max_writers) != (self.given_limits.writers, self.given_limits.max_writers)
        {
            self.pool = PoolSizer::new(limits.writers, limits.max_writers);
        }
        self.given_limits = limits;
        self.follow_pool_size();
    }

    /// Connects the writers that the pool lacks, and works with as many as have connected.
    fn follow_pool_size(&mut self) {
        let (least, wanted) = (self.given_limits.writers, self.pool.writers);
        if wanted > self.writers.len() {
            self.writers.resize(wanted, WriterState::default());
            self.actions.push_back(Action::ResizePool { count: wanted, required: least });
        }
        let usable = least + self.writers[least..wanted].iter().take_while(|it| it.is_connected).count();
        self.limits = self.given_limits.with_writers(usable);
        self.receiver.set_limits(self.limits);
        // The last writer is kept free for committed transactions.
        let assignments = self.receiver.streams.assignments();
        let surplus: Vec<_> =
            assignments.filter(|it| !self.is_in_queue(it.writer) && it.writer + 1 >= usable).collect();
        surplus.into_iter().for_each(|it| self.receiver.streams.defer(it.xid));
    }

    pub(super) fn on_connected(&mut self, writer: usize, is_refused: bool, now: Duration) {
        match self.writers.get_mut(writer) {
            Some(_) if is_refused => self.pool.refuse(writer, now),
            Some(state) => state.is_connected = true,
            None => {}
        }
        self.follow_pool_size();
    }

    /// Whether to give a batch to the next free writer. A writer must first plan a statement for each table, so batches
    /// over many tables go to more than `FEW_WRITERS` only in a long backlog.
    pub(super) fn is_worth_another_writer(&self, now: Duration) -> bool {
        let is_sparing = self.sizer.has_many_steps() && !self.pool.is_fixed() && !self.pool.waits_for_disk();
        let is_warm = |writer| writer < FEW_WRITERS + self.receiver.streams.assignments().count();
        !is_sparing || self.free_writer().is_some_and(is_warm) || now >= self.idle_at + LONG_BACKLOG
    }

    /// When to ask what the writers are doing. That is of use only while one of them has a job.
    pub(super) fn sample_at(&self) -> Option<Duration> {
        let is_due = !self.pool.is_fixed()
            && !self.awaits_sample
            && (self.has_backlog() || self.pool.writers > self.given_limits.writers);
        is_due.then_some(self.pool.sample_at)
    }

    /// Whether another writer would have something to do.
    fn has_backlog(&self) -> bool {
        let mut busy = (0..self.writers.len()).filter(|&writer| self.writers[writer].unanswered > 0);
        let is_queued = self.next_due().is_some()
            && (self.free_writer().is_none() || (self.sizer.has_many_steps() && self.xacts.len() > 1));
        is_queued || busy.any(|writer| self.writers[writer].reads_ahead)
    }

    pub(super) fn sample_writers(&mut self, now: Duration) -> Option<Action> {
        self.sample_at().filter(|&at| now >= at)?;
        self.awaits_sample = true;
        self.had_backlog = self.has_backlog();
        Some(Action::SampleWriters)
    }

    pub(super) fn on_sample(&mut self, activity: Option<Activity>, now: Duration) {
        self.awaits_sample = false;
        let before = self.pool.writers;
        self.pool.observe(activity, self.had_backlog, now);
        self.pool.shrink_if_idle(now);
        if self.pool.writers != before {
            self.follow_pool_size();
        }
    }

    /// Disconnects the writers beyond the pool's size once they are all idle.
    pub(super) fn shrink_pool(&mut self) -> Option<Action> {
        let surplus = self.pool.writers..self.writers.len();
        let may_go = |writer| self.is_idle(writer) && self.flushing_writer() != Some(writer);
        (!surplus.is_empty() && surplus.clone().all(may_go)).then(|| {
            self.writers.truncate(surplus.start);
            Action::ResizePool { count: surplus.start, required: self.given_limits.writers }
        })
    }
}
