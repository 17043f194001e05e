//! Applies streamed transactions before their turn, each on a writer of its own.
//!
//! A change is applied only when every transaction that was received before it has committed on the target, so it finds
//! the rows that it depends on. In the other direction, locks protect the order: a transaction that commits earlier and
//! needs one of the rows has to wait, and `recovery` then rolls the streamed transaction back.

use std::time::Duration;

use super::commit::SEGMENTS_PER_WRITER;
use super::local_xact::Mode;
use super::{Action, Engine, Job, JobStart};
use crate::apply::schedule::BatchId;
use crate::apply::streamed::{Assignment, SpoolSegment};

impl Engine {
    /// Rolls back the work on a streamed transaction that has aborted, or that is deferred to its turn.
    pub(super) fn roll_back_abandoned(&mut self) -> Option<Action> {
        self.receiver.streams.take_abandoned().map(|(writer, batch_id)| Action::RollBack { writer, batch_id })
    }

    pub(super) fn speculate(&mut self, now: Duration) -> Option<Action> {
        if !self.limits.speculates {
            return None;
        }
        let streams = &mut self.receiver.streams;
        let candidate = streams.next_candidate(self.receiver.last_change_end, self.progress.applied(), now);
        // One writer is kept free for committed transactions. During a replay nothing is applied early.
        let has_room =
            streams.assignments().count() + 1 < self.limits.writers && self.replay.through.is_none();
        if has_room && let (Some(xid), Some(writer)) = (candidate, self.free_writer()) {
            let batch_id = self.next_batch_id();
            self.receiver.streams.assign(xid, writer, batch_id);
            self.counters.speculations += 1;
        }

        let mut assignments: Vec<_> = self.receiver.streams.assignments().collect();
        assignments.retain(|it| {
            self.writers[it.writer].unanswered < SEGMENTS_PER_WRITER && !self.is_in_queue(it.writer)
        });
        assignments.sort_unstable_by_key(|it| it.xid);
        for Assignment { xid, writer, batch_id } in assignments {
            match self.receiver.streams.segment(xid, false, self.writers[writer].unanswered > 0) {
                Ok(Some(segment)) => {
                    return Some(Action::Run {
                        writer,
                        job: Job { batch_id, ..self.spooled_job(segment, Mode::Parallel, now) },
                    });
                }
                Ok(None) => {}
                // The spool has failed, so the transaction has lost its writer, which other work may be waiting for.
                Err(_) => {
                    if let Some(action) = self.roll_back_abandoned().or_else(|| self.dispatch(now)) {
                        return Some(action);
                    }
                }
            }
        }
        None
    }

    pub(super) fn spooled_job(&mut self, segment: SpoolSegment, mode: Mode, now: Duration) -> Job {
        let SpoolSegment { begins, returns_to, savepoint, changes, .. } = segment;
        self.counters.savepoints += u64::from(savepoint.is_some());
        let start = if begins {
            JobStart::Begin
        } else {
            returns_to.map_or(JobStart::Continue, JobStart::RollBackTo)
        };
        Job {
            start,
            savepoint,
            steps: self.segment_steps(changes, mode, now),
            reads_ahead: true,
            ..Job::default()
        }
    }

    /// A job has failed that belongs to no queued transaction. Its streamed transaction may have aborted meanwhile.
    pub(super) fn on_speculation_failure(&mut self, batch_id: BatchId) {
        let failed = self.receiver.streams.assignments().find(|it| it.batch_id == batch_id);
        if let Some(Assignment { xid, .. }) = failed {
            self.receiver.streams.release(xid);
            self.counters.failed_speculations += 1;
        }
    }
}
