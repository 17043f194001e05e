//! Applies streamed transactions before their turn, each on a writer of its own.
//!
//! A change is applied only once every transaction that was received before it has committed on the
//! target, so it finds the rows that it depends on. In the other direction locks stand guard: if an
//! earlier commit needs a row that a stream has taken, it waits, and `recovery` rolls the stream back.

use std::time::Duration;

use crate::schedule::Serial;
use crate::streamed::Portion;

use super::{Action, Engine, Job};

impl Engine {
    /// Tells a writer that its streamed transaction is no longer wanted.
    pub(super) fn abandon(&mut self) -> Option<Action> {
        self.intake.streams.take_abandoned().map(|(writer, serial)| Action::RollBack { writer, serial })
    }

    pub(super) fn speculate(&mut self, now: Duration) -> Option<Action> {
        if !self.limits.speculates {
            return None;
        }
        let streams = &mut self.intake.streams;
        let waiting = streams.survey(self.intake.last_work, self.progress.committed(), now);
        // One writer is always left for committed work. A transaction that is to be replayed gets no head start.
        let has_room = streams.runs().count() + 1 < self.limits.writers && self.replay.through.is_none();

        if let Some((xid, writer)) =
            waiting.filter(|_| has_room).and_then(|xid| Some((xid, self.free_writer()?)))
        {
            let serial = self.next_serial();
            self.intake.streams.assign(xid, writer, serial);
            self.counters.speculations += 1;
        }
        let mut runs: Vec<_> = self.intake.streams.runs().collect();
        runs.retain(|&(_, writer, _)| {
            self.unanswered[writer] < 2 && self.flights.iter().all(|flight| flight.writer != writer)
        });
        runs.sort_unstable();
        for (xid, writer, serial) in runs {
            match self.intake.streams.portion(xid, false, self.unanswered[writer] > 0) {
                Ok(Some(portion)) => {
                    return Some(Action::Run {
                        writer,
                        job: Job { serial, ..self.job_for(portion, false, now) },
                    });
                }
                Ok(None) => {}
                Err(_) => return self.abandon().or_else(|| self.launch(now)).or_else(|| self.speculate(now)),
            }
        }
        None
    }

    pub(super) fn job_for(&mut self, portion: Portion, in_order: bool, now: Duration) -> Job {
        let Portion { begins, returns_to, savepoint, changes, .. } = portion;
        self.counters.savepoints += u64::from(savepoint.is_some());
        Job { begins, returns_to, savepoint, steps: self.steps_for(changes, in_order, now), ..Job::default() }
    }

    /// A job failed that belongs to no flight. It may be one whose transaction is forgotten already.
    pub(super) fn speculation_failed(&mut self, serial: Serial) {
        let failed = self.intake.streams.runs().find(|&(.., running)| running == serial);
        if let Some((xid, ..)) = failed {
            self.intake.streams.release(xid);
            self.counters.failed_speculations += 1;
        }
    }
}
