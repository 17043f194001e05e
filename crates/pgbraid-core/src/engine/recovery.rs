//! Takes back work that was done too early.
//!
//! The stream hides some dependencies. A wrong guess shows as an error, a wrong row count, or the
//! oldest batch waiting for a lock of later work, which the server cannot recognize as a deadlock.
//! The later work is then rolled back. A batch that failed is replayed row by row, and narrowed to
//! one source transaction if it fails again. Only that last failure is real.

use std::time::Duration;

use crate::Lsn;
use crate::schedule::{Serial, by_table};

use super::flight::Cargo;
use super::{Action, Blocker, Engine, Failure, Halt};

/// A lock that is about to be given up has gone after this long.
const SHORT_WAIT: Duration = Duration::from_millis(200);
/// After this long all early work is taken back, whoever holds the lock. It may be another
/// subscription's early work, which in turn waits for ours where no server can see it.
const LONG_WAIT: Duration = Duration::from_secs(1);

/// Which transactions are applied row by row.
#[derive(Debug, Default)]
pub(super) struct Replay {
    /// Those that commit at or before this.
    pub(super) through: Option<Lsn>,
    /// This one failed among others, and goes alone.
    pub(super) suspect: Option<Lsn>,
    /// A batch failed at its commit, so each transaction goes alone.
    pub(super) singly: bool,
    /// Since the last commit, a failed batch was given another try: with a table demoted, or after a lock wait.
    retried: bool,
}

impl Engine {
    /// Rolls back the flights from `at` on, and returns their transactions to the backlog.
    fn recall(&mut self, at: usize) {
        for flight in self.flights.split_off(at).into_iter().rev() {
            if flight.begun {
                self.actions.push_back(Action::RollBack { writer: flight.writer, serial: flight.serial });
            }
            if let Cargo::Spooled { xid, .. } = flight.cargo {
                self.intake.streams.release(xid);
            }
            if let Cargo::Batch(batch) | Cargo::Spooled { batch, .. } = flight.cargo {
                self.intake.backlog.restore(batch);
            }
        }
    }

    pub(super) fn failed(&mut self, at: usize, failure: Box<Failure>, now: Duration) {
        let flight = &mut self.flights[at];
        flight.begun = false;
        let in_order = flight.in_order;
        let Some((first, last)) = flight.cargo.commits() else { return self.stop(Halt::Stuck(failure)) };
        // The commit that would free a place among the prepared transactions may be queued behind this one.
        if failure.is_unpreparable {
            return self.reread(last, failure.problem.message, true);
        }
        if matches!(flight.cargo, Cargo::Large(_)) || (in_order && first == last) {
            return self.stop(Halt::Refused { commit: first, in_order, failure });
        }
        let was_speculative = matches!(flight.cargo, Cargo::Spooled { has_head_start: true, .. });
        self.recall(at);
        if was_speculative {
            self.counters.failed_speculations += 1;
        } else if in_order {
            self.replay.suspect = failure.commit.filter(|commit| (first..=last).contains(commit));
            self.replay.singly |= self.replay.suspect.is_none();
        } else {
            let demoted = failure.clash.is_some_and(|table| self.scheduler.demote(&table, now));
            self.counters.demotions += u64::from(demoted);
            if !(demoted || failure.transient) || std::mem::replace(&mut self.replay.retried, true) {
                self.replay_through(last);
            }
        }
    }

    pub(super) fn reread(&mut self, commit: Lsn, cause: String, without_two_phase: bool) {
        self.stop(Halt::Reread { commit, cause, without_two_phase });
    }

    pub(super) fn probed(&mut self, serial: Serial, blockers: &[Blocker], now: Duration) {
        self.is_probing = false;
        let Some(oldest) = self.flights.front_mut().filter(|oldest| oldest.serial == serial) else { return };
        let (waited, own) = (oldest.postpone_probe(!blockers.is_empty(), now), oldest.writer);
        // The end of that prepared transaction is queued behind the batch that waits for it.
        if blockers.contains(&Blocker::Prepared)
            && self.prepared > 0
            && waited >= SHORT_WAIT
            && let Some((_, last)) = oldest.cargo.commits()
        {
            return self.reread(
                last,
                "it waits for a lock of a transaction that is prepared on the target".into(),
                true,
            );
        }
        let blocks = |writer| blockers.contains(&Blocker::Writer(writer));
        let streams = &mut self.intake.streams;
        // A stream that returns to a savepoint gives up locks by itself, unless it is held up too.
        let is_in_the_way = |&(xid, writer, _): &(_, usize, _)| {
            let is_leaving = waited < SHORT_WAIT && streams.is_rewinding(xid);
            writer != own && ((blocks(writer) && !is_leaving) || waited >= LONG_WAIT)
        };
        for (xid, ..) in streams.runs().filter(is_in_the_way).collect::<Vec<_>>() {
            streams.park(xid);
            self.counters.obstructions += 1;
            self.counters.failed_speculations += 1;
        }
        if self.flights.iter().skip(1).any(|later| blocks(later.writer)) {
            self.obstructed(now);
        } else if waited >= LONG_WAIT {
            self.recall(1);
            self.flights[0].exclusive = true;
        }
    }

    fn obstructed(&mut self, now: Duration) {
        self.counters.obstructions += 1;
        self.recall(1);
        let oldest = &mut self.flights[0];
        oldest.exclusive = true;
        if let Cargo::Batch(batch) = &oldest.cargo {
            for (table, _) in by_table(&batch.changes) {
                self.counters.demotions += u64::from(self.scheduler.demote(table, now));
            }
        }
    }

    pub(super) fn probe_at(&self) -> Option<Duration> {
        let oldest = self.flights.front().filter(|oldest| self.unanswered[oldest.writer] > 0)?;
        let others_hold_locks = self.prepared > 0
            || self.flights.iter().skip(1).any(|flight| flight.begun)
            || self.intake.streams.runs().any(|(_, writer, _)| writer != oldest.writer);
        oldest.probe.filter(|_| others_hold_locks && !self.is_probing).map(|(at, _)| at)
    }

    pub(super) fn probe(&mut self, now: Duration) -> Option<Action> {
        self.probe_at().filter(|&at| now >= at)?;
        self.is_probing = true;
        Some(Action::Probe { serial: self.flights[0].serial, writer: self.flights[0].writer })
    }
}
