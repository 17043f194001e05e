//! What an operator can change and see while a stream runs.

use std::time::Duration;

use crate::Lsn;
use crate::batch::Transaction;

use super::{Action, Engine, Gauges, Limits};

impl Engine {
    /// Changes the bounds. Work that is under way keeps its size, and its writer until it is done.
    pub fn set_limits(&mut self, limits: Limits) {
        self.limits = limits;
        self.intake.set_limits(limits);
        let is_in_turn = |writer| self.flights.iter().any(|flight| flight.writer == writer);
        let runs: Vec<_> = self.intake.streams.runs().filter(|&(_, writer, _)| !is_in_turn(writer)).collect();
        // The last writer is left for committed work.
        for (xid, ..) in runs.into_iter().filter(|&(_, writer, _)| writer + 1 >= limits.writers) {
            self.intake.streams.park(xid);
        }
        if limits.writers > self.unanswered.len() {
            self.unanswered.resize(limits.writers, 0);
            self.actions.push_back(Action::Staff(limits.writers));
        }
    }

    /// Lets go of the writers beyond the limit once they are all idle.
    pub(super) fn dismiss(&mut self) -> Option<Action> {
        let surplus = self.limits.writers..self.unanswered.len();
        (!surplus.is_empty() && surplus.clone().all(|writer| self.is_free(writer))).then(|| {
            self.unanswered.truncate(surplus.start);
            Action::Staff(surplus.start)
        })
    }

    /// Applies nothing that commits at or after `position`, and moves progress exactly there if it is not past it.
    pub fn hold_at(&mut self, position: Option<Lsn>) {
        self.hold = position;
    }

    pub(super) fn is_due(&self, commit: Lsn) -> bool {
        self.hold.is_none_or(|hold| commit < hold)
    }

    /// The next transaction to apply.
    pub(super) fn next_due(&self) -> Option<&Transaction> {
        self.intake.backlog.first().filter(|first| self.is_due(first.commit))
    }

    /// How far progress can move once all that is due has been applied.
    pub(super) fn reachable(&self) -> Lsn {
        let begun = self.intake.receiving().map(|(commit, _)| commit).filter(|&commit| !self.is_due(commit));
        let sent = begun.unwrap_or_default().max(self.intake.position);
        self.hold.map_or(sent, |hold| hold.min(sent))
    }

    /// Where the stream stands.
    pub fn gauges(&self, now: Duration) -> Gauges {
        let (intake, committed) = (&self.intake, self.progress.committed());
        let in_flight = self.flights.iter().find_map(|flight| flight.time);
        let received =
            intake.backlog.first().map(|first| first.time).or(intake.receiving().map(|(_, time)| time));
        Gauges {
            reached: if committed >= intake.last_work { intake.position } else { committed },
            first_waiting: in_flight.or(received),
            held_bytes: self.held_bytes(),
            spooled_bytes: intake.streams.spooled_bytes(),
            open_streams: intake.streams.count(),
            prepared: self.prepared,
            demoted: self.scheduler.demoted(now).cloned().collect(),
        }
    }
}
