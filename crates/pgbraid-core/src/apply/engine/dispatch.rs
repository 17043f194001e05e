//! Opens a target transaction when a writer is free and enough work has arrived.

use std::time::Duration;

use super::local_xact::{Contents, LocalXact, Mode, Phase};
use super::out_of_order::is_independent;
use super::recovery::LockWait;
use super::{Action, Engine, Job};
use crate::Lsn;
use crate::apply::batch::{Batch, Transaction};
use crate::apply::batch_size::{BatchGoal, SMALL_BATCH};
use crate::apply::change::{Step, XactEnd};
use crate::apply::schedule::{BatchId, keys_of};
use crate::protocol::Xid;

/// While the target is idle, a received transaction waits at most this long for its batch to fill.
const OLDEST_BATCH: Duration = Duration::from_millis(50);

/// The kind of work that is next in commit order.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Next {
    Batch,
    Replay,
    Spooled(Xid),
    Large(Lsn),
    /// A large transaction takes long, and a replay may block, so the two-phase commands before them are recorded
    /// first.
    Record,
    /// No transaction waits, but the progress row may have to move.
    Idle,
}

impl Engine {
    pub(super) fn dispatch(&mut self, now: Duration) -> Option<Action> {
        self.queued_since = self.next_due().map(|_| self.queued_since.unwrap_or(now));
        if self.xacts.is_empty() && !self.is_behind() {
            self.idle_at = now;
        }
        // A transaction with no early steps has no job until its turn, so the next one may be opened too.
        loop {
            let (mut xact, early) = self.open_next(now)?;
            self.counters.overlapped += u64::from(!self.xacts.is_empty());
            self.queued_since = self.next_due().map(|_| now);
            // Other writers can take no part of a single source transaction, except by reading ahead.
            let reads_ahead = xact.contents.commits().is_some_and(|commits| commits.start() == commits.end());
            let action = (!early.is_empty())
                .then(|| xact.run(Job { steps: early, reads_ahead, ..Job::default() }, now));
            self.xacts.push_back(xact);
            if let Some(action) = action.or_else(|| self.continue_oldest(now)) {
                return Some(action);
            }
        }
    }

    /// The next target transaction, and its early steps.
    fn open_next(&mut self, now: Duration) -> Option<(LocalXact, Vec<Step>)> {
        if self.xacts.back().is_some_and(|newest| newest.mode >= Mode::Exclusive) {
            return None;
        }
        let first_commit = self.large_due().or(self.next_due().map(|first| first.commit));
        let is_replayed = first_commit.is_some() && first_commit <= self.replay.through;
        let next = match (self.next_due().and_then(|first| first.spooled), self.large_due()) {
            (spooled, large)
                if (is_replayed || spooled.is_some() || large.is_some()) && self.recordable().is_some() =>
            {
                Next::Record
            }
            (Some(xid), _) => Next::Spooled(xid),
            (None, Some(commit)) => Next::Large(commit),
            (None, None) if is_replayed => Next::Replay,
            (None, None) if first_commit.is_some() => Next::Batch,
            (None, None) => Next::Idle,
        };
        let is_ready = match next {
            Next::Batch => self.is_worth_a_batch(now) && self.is_worth_another_writer(now),
            Next::Idle => self.idle_write_at().is_some_and(|at| now >= at),
            Next::Record | Next::Replay | Next::Spooled(_) | Next::Large(_) => self.is_quiet(),
        };
        if !is_ready {
            return None;
        }
        let mode = if is_replayed { Mode::Replay } else { Mode::Exclusive };
        if let Next::Spooled(xid) = next {
            return Some((self.open_spooled(xid, mode, now)?, Vec::new()));
        }
        let writer = self.free_writer()?;
        let xact = match next {
            Next::Batch => return Some(self.open_batch(writer, now)),
            Next::Replay => self.open_replay(writer),
            Next::Large(commit) => {
                let xact = LocalXact::new(self.next_batch_id(), writer, Contents::Large(commit), mode);
                LocalXact { commit_time: self.receiver.first_commit_time(), ..xact }
            }
            _ => LocalXact::new(
                self.next_batch_id(),
                writer,
                Contents::Batch(Batch::default()),
                Mode::Parallel,
            ),
        };
        Some((xact, Vec::new()))
    }

    /// The commit LSN of the next transaction to apply, if it cannot be in a batch. It may still be arriving.
    pub(super) fn large_due(&self) -> Option<Lsn> {
        self.receiver.queue.needs_segments(self.limits.batch_bytes).filter(|&commit| self.is_due(commit))
    }

    /// Whether all batches have ended. Locks that a rollback has yet to release could make a replay fail for no reason.
    fn is_quiet(&self) -> bool {
        let is_rolling_back =
            |writer: usize| self.writers[writer].unanswered > 0 && !self.receiver.streams.holds(writer);
        self.xacts.is_empty() && !(0..self.writers.len()).any(is_rolling_back)
    }

    /// A batch is cut when it is full, or when the source has sent all it has, or when it has waited too long.
    pub(super) fn is_worth_a_batch(&self, now: Duration) -> bool {
        let ((changes, bytes), goal) = (self.receiver.queue.ready(), self.batch_goal());
        // A prepared transaction whose COMMIT PREPARED arrives in time joins a batch like any other. On a synchronous
        // standby that cannot happen, because the source waits for the PREPARE.
        let is_alone = |first: &Transaction| {
            first.alone && (goal == BatchGoal::Latency || !matches!(first.close, XactEnd::Prepare(..)))
        };
        let cannot_grow =
            self.next_due().is_some_and(is_alone) || !self.has_room() || self.apply_limit().is_some();
        let is_old =
            self.xacts.is_empty() && self.queued_since.is_some_and(|since| now >= since + OLDEST_BATCH);
        let is_full = changes >= self.sizer.full_batch(goal)
            || bytes >= self.limits.batch_bytes
            || cannot_grow
            || is_old;
        is_full
            || (self.receiver.is_drained
                && (self.xacts.is_empty() || changes >= self.sizer.worth_a_writer(goal)))
    }

    /// A streamed transaction stays on the writer that has started on it, if there is one.
    fn open_spooled(&mut self, xid: Xid, mode: Mode, now: Duration) -> Option<LocalXact> {
        let started = self.receiver.streams.assignments().find(|it| it.xid == xid);
        let (writer, batch_id) = match started {
            Some(it) => (it.writer, it.batch_id),
            None => {
                let (writer, batch_id) = (self.free_writer()?, self.next_batch_id());
                self.receiver.streams.assign(xid, writer, batch_id);
                (writer, batch_id)
            }
        };
        let (batch, was_speculative) = (self.receiver.queue.cut(0, 0, |_| false), started.is_some());
        let xact = LocalXact::new(batch_id, writer, Contents::Spooled { batch, xid, was_speculative }, mode);
        let phase = if was_speculative { Phase::Open } else { Phase::NotBegun };
        Some(LocalXact { phase, lock_wait: Some(LockWait::restart(None, now)), ..xact })
    }

    /// Cuts a batch and divides it. Returns its transaction and its early steps.
    fn open_batch(&mut self, writer: usize, now: Duration) -> (LocalXact, Vec<Step>) {
        let (batch_id, goal) = (self.next_batch_id(), self.batch_goal());
        self.sizer.set_writers(self.limits.writers);
        let batch = self.cut(self.batch_size(goal), |_| true);
        let is_lone = batch.transactions.len() == 1 && self.xacts.is_empty();
        self.lone_batches = if is_lone { self.lone_batches.saturating_add(1) } else { 0 };

        let has_barrier = batch.changes.iter().any(|change| change.barrier);
        let (mut early, mut tail, mut row_waits) = (Vec::new(), Vec::new(), 0);
        if has_barrier {
            tail.extend(self.scheduler.in_turn(&batch.changes, now));
        } else {
            let uncommitted = self.xacts.front().into_iter().chain(&self.committing_out_of_order);
            let oldest = uncommitted.fold(batch_id, |oldest, other| oldest.min(other.batch_id));
            let work = self.scheduler.divide(&batch.changes, batch_id, oldest, now);
            row_waits = rows(work.tail.iter().filter(|step| !matches!(step, Step::InOrder(_))));
            (early, tail) = (work.early, work.tail);
        }
        self.sizer.observe_steps(early.len());
        let (changes, written) = (batch.changes.len(), rows(early.iter().chain(&tail)));

        // A small batch goes in one round trip. A larger one has a job for its early steps, which measures the target.
        let is_small = match goal {
            BatchGoal::Throughput => changes < SMALL_BATCH,
            BatchGoal::Latency => batch.transactions.len() == 1,
        };
        if self.xacts.is_empty() && is_small {
            tail.splice(..0, early.drain(..));
        } else if early.is_empty() {
            self.sizer.observe(changes, Duration::ZERO, goal);
        }
        let is_prepare = matches!(batch.transactions[0].close, XactEnd::Prepare(..));
        let keys =
            (is_prepare && !has_barrier && changes < SMALL_BATCH).then(|| keys_of(&batch.changes)).flatten();
        let is_all_early = tail.is_empty() && !early.is_empty();
        let mode = if !self.touch_prepared_rows(&batch, batch_id) || has_barrier {
            Mode::Exclusive
        } else if (self.limits.is_relaxed || is_prepare) && is_all_early && is_independent(&batch) {
            Mode::OutOfOrder
        } else {
            Mode::Parallel
        };
        let mut xact =
            LocalXact { tail, keys, ..LocalXact::new(batch_id, writer, Contents::Batch(batch), mode) };
        (xact.counts.changes, xact.counts.row_waits) = (changes as u64, row_waits);
        xact.counts.collapsed = xact.counts.changes.saturating_sub(written);
        (xact, early)
    }

    /// The most changes for the next batch.
    fn batch_size(&self, goal: BatchGoal) -> usize {
        let ready = self.receiver.queue.ready().0;
        // When the writers cannot keep up with small batches, larger ones give the shortest wait.
        let share = (ready / self.limits.writers).min(self.sizer.full_batch(BatchGoal::Throughput));
        let full = self.sizer.full_batch(goal).max(share);
        // If the source has sent all it has, the received changes are divided evenly among the free writers.
        let free = (0..self.limits.writers).filter(|&writer| self.is_idle(writer)).count();
        let even = ready.div_ceil(free).max(self.sizer.worth_a_writer(goal));
        if self.receiver.is_drained { full.min(even) } else { full }
    }

    /// If the batch ends a prepared transaction, makes later changes to its rows wait. Returns false if those rows are
    /// not known.
    fn touch_prepared_rows(&mut self, batch: &Batch, batch_id: BatchId) -> bool {
        let XactEnd::Finish(xid, _) = batch.transactions[0].close else { return true };
        let keys = self.prepared.keys(xid);
        keys.into_iter().flatten().for_each(|&hash| _ = self.scheduler.touch(hash, batch_id));
        keys.is_some()
    }

    fn open_replay(&mut self, writer: usize) -> LocalXact {
        let (replay, first) = (self.replay, self.receiver.queue.first().map(|first| first.commit));
        let batch = self
            .cut(self.sizer.full_batch(BatchGoal::Throughput), |next| replay.may_join(first, next.commit));
        self.counters.replays += 1;
        let (changes, tail) = (batch.changes.len() as u64, vec![Step::InOrder(batch.changes.clone())]);
        let mut xact = LocalXact::new(self.next_batch_id(), writer, Contents::Batch(batch), Mode::Replay);
        (xact.counts.changes, xact.tail) = (changes, tail);
        xact
    }

    fn cut(&mut self, max_changes: usize, joins: impl Fn(&Transaction) -> bool) -> Batch {
        let limit = self.apply_limit().unwrap_or(Lsn(u64::MAX));
        self.receiver
            .queue
            .cut(max_changes, self.limits.batch_bytes, |next| next.commit < limit && joins(next))
    }
}

fn rows<'a>(steps: impl Iterator<Item = &'a Step>) -> u64 {
    steps.map(Step::rows).sum::<usize>() as u64
}
