//! Rolls back work that was done too early, and replays it.
//!
//! Batches run in parallel when their replica identity keys differ. They can still clash on another unique index, whose
//! old values pgoutput does not send. That shows as an error, as a wrong row count, or as the oldest batch waiting for
//! a lock of a later one. The later batches are then rolled back. A batch that has failed is replayed row by row. If
//! that fails too, its source transactions are replayed one at a time, and only a failure there is real.

use std::time::Duration;

use super::local_xact::{Contents, Mode, Phase};
use super::{Action, Blocker, Engine, Failure, StopReason};
use crate::Lsn;
use crate::apply::change::{PreparedOutcome, XactEnd};
use crate::apply::schedule::{BatchId, by_table};

/// The blockers of the oldest batch are first looked for after this long, and then at doubling intervals.
const FIRST_CHECK: Duration = Duration::from_millis(4);
const LONGEST_CHECK_INTERVAL: Duration = Duration::from_millis(128);
/// How long to wait for a lock that its holder may be about to release.
const SHORT_WAIT: Duration = Duration::from_millis(200);
/// After this long, all early work is rolled back, whoever holds the lock. The holder may be another subscription's
/// writer, which in turn waits for one of ours in a way that no server can see.
const LONG_WAIT: Duration = Duration::from_secs(1);

/// Which source transactions are applied row by row.
#[derive(Debug, Clone, Copy, Default)]
pub(super) struct Replay {
    /// The transactions that commit at or before this LSN are replayed.
    pub(super) through: Option<Lsn>,
    /// A change of this transaction failed in a replayed batch, so it gets a target transaction of its own.
    suspect: Option<Lsn>,
    /// A replayed batch failed at its commit, so every transaction gets one of its own.
    is_one_by_one: bool,
    /// A failed batch has been tried again without a replay, after a demotion or a transient error. That is done once.
    has_retried: bool,
}

impl Replay {
    pub(super) fn through(through: Option<Lsn>) -> Self {
        Self { through, ..Self::default() }
    }

    /// Whether the transaction at `next` may join a replayed batch that starts with the one at `first`.
    pub(super) fn may_join(&self, first: Option<Lsn>, next: Lsn) -> bool {
        !self.is_one_by_one
            && Some(next) <= self.through
            && self.suspect != first
            && self.suspect != Some(next)
    }
}

/// When to look for the blockers of a transaction, and since when it has been seen to wait.
#[derive(Debug, Clone, Copy)]
pub(super) struct LockWait {
    check_at: Duration,
    interval: Duration,
    since: Option<Duration>,
}

impl LockWait {
    /// The writer gets a new job. It may still be waiting in the one before.
    pub(super) fn restart(earlier: Option<Self>, now: Duration) -> Self {
        Self { check_at: now + FIRST_CHECK, interval: FIRST_CHECK, since: earlier.and_then(|it| it.since) }
    }

    /// Takes the result of a check, and returns for how long the transaction has waited.
    fn observe(&mut self, is_waiting: bool, now: Duration) -> Duration {
        self.interval = (2 * self.interval).min(LONGEST_CHECK_INTERVAL);
        self.check_at = now + self.interval;
        self.since = is_waiting.then(|| self.since.unwrap_or(now));
        now - self.since.unwrap_or(now)
    }
}

impl Engine {
    /// Rolls back the queued transactions from `at` on, and returns their source transactions to the received queue.
    fn roll_back_from(&mut self, at: usize) {
        for xact in self.xacts.split_off(at).into_iter().rev() {
            if xact.has_begun() {
                self.actions.push_back(Action::RollBack { writer: xact.writer, batch_id: xact.batch_id });
            }
            if let Contents::Spooled { xid, .. } = xact.contents {
                self.receiver.streams.release(xid);
            }
            if let Contents::Batch(batch) | Contents::Spooled { batch, .. } = xact.contents {
                self.receiver.queue.restore(batch);
            }
        }
    }

    /// The target has refused a job of the queued transaction at `at`.
    pub(super) fn on_failure(&mut self, at: usize, failure: Box<Failure>, now: Duration) {
        let xact = &mut self.xacts[at];
        let phase = std::mem::replace(&mut xact.phase, Phase::NotBegun);
        // The progress row may have moved before a COMMIT PREPARED, so only a new stream can repeat that.
        if let Phase::Committing { last, .. } = phase
            && matches!(last.close, XactEnd::Finish(_, PreparedOutcome::Commit))
        {
            return self.stop(StopReason::Refused { commit: last.commit, was_replayed: true, failure });
        }
        let was_replayed = xact.mode == Mode::Replay;
        let Some(commits) = xact.contents.commits() else {
            return self.stop(StopReason::ProgressRefused(failure));
        };
        let (first, last) = (*commits.start(), *commits.end());
        // Waiting does not help: the COMMIT PREPARED that would make room may be queued behind this transaction.
        if failure.is_unpreparable {
            return self.ask_for_resend(last, failure.problem.message, true);
        }
        if xact.contents.is_large(first) || (was_replayed && first == last) {
            return self.stop(StopReason::Refused { commit: first, was_replayed, failure });
        }
        let was_speculative = matches!(xact.contents, Contents::Spooled { was_speculative: true, .. });
        self.roll_back_from(at);
        if was_speculative {
            self.counters.failed_speculations += 1;
        } else if was_replayed {
            self.replay.suspect = failure.commit.filter(|commit| commits.contains(commit));
            self.replay.is_one_by_one |= self.replay.suspect.is_none();
        } else {
            let is_demoted = failure.clash.is_some_and(|table| self.scheduler.demote(&table, now));
            self.counters.demotions += u64::from(is_demoted);
            if (is_demoted || failure.transient) && !self.replay.has_retried {
                self.replay.has_retried = true;
            } else {
                self.replay.through = self.replay.through.max(Some(last));
            }
        }
    }

    pub(super) fn ask_for_resend(&mut self, commit: Lsn, cause: String, without_two_phase: bool) {
        self.stop(StopReason::NeedsResend { commit, cause, without_two_phase });
    }

    /// When to look for the oldest transaction's blockers. That is needed only while other work of ours holds locks.
    pub(super) fn find_blockers_at(&self) -> Option<Duration> {
        let oldest = self.xacts.front().filter(|oldest| self.writers[oldest.writer].unanswered > 0)?;
        let others_hold_locks = self.prepared.count() > 0
            || self.xacts.iter().skip(1).any(|xact| xact.has_begun())
            || self.receiver.streams.assignments().any(|it| it.writer != oldest.writer);
        oldest.lock_wait.filter(|_| others_hold_locks && !self.awaits_blockers).map(|wait| wait.check_at)
    }

    pub(super) fn find_blockers(&mut self, now: Duration) -> Option<Action> {
        (now >= self.find_blockers_at()?).then(|| {
            self.awaits_blockers = true;
            Action::FindBlockers { writer: self.xacts[0].writer, batch_id: self.xacts[0].batch_id }
        })
    }

    pub(super) fn on_blockers(&mut self, batch_id: BatchId, blockers: &[Blocker], now: Duration) {
        self.awaits_blockers = false;
        let Some(oldest) = self.xacts.front_mut().filter(|oldest| oldest.batch_id == batch_id) else {
            return;
        };
        let waited =
            oldest.lock_wait.as_mut().map_or(Duration::ZERO, |wait| wait.observe(!blockers.is_empty(), now));
        // The end of that prepared transaction is queued behind the batch that waits for it.
        if blockers.contains(&Blocker::PreparedTransaction)
            && self.prepared.count() > 0
            && waited >= SHORT_WAIT
            && let Some(commits) = oldest.contents.commits()
        {
            let cause = "it waits for a lock of a transaction that is prepared on the target";
            return self.ask_for_resend(*commits.end(), cause.into(), true);
        }
        let (own_writer, streams) = (oldest.writer, &mut self.receiver.streams);
        let is_blocker = |writer| blockers.contains(&Blocker::Writer(writer));
        for other in streams.assignments().filter(|it| it.writer != own_writer).collect::<Vec<_>>() {
            // A streamed transaction that rolls back to a savepoint releases locks by itself, unless it is held up too.
            let is_releasing = waited < SHORT_WAIT && streams.is_rewinding(other.xid);
            if (is_blocker(other.writer) && !is_releasing) || waited >= LONG_WAIT {
                streams.defer(other.xid);
                self.counters.obstructions += 1;
                self.counters.failed_speculations += 1;
            }
        }
        let is_deadlocked = self.xacts.iter().skip(1).any(|later| is_blocker(later.writer));
        if is_deadlocked || waited >= LONG_WAIT {
            self.roll_back_from(1);
            self.xacts[0].mode = self.xacts[0].mode.max(Mode::Exclusive);
        }
        self.counters.obstructions += u64::from(is_deadlocked);
        if is_deadlocked && let Contents::Batch(batch) = &self.xacts[0].contents {
            for (table, _) in by_table(&batch.changes) {
                self.counters.demotions += u64::from(self.scheduler.demote(table, now));
            }
        }
    }
}
