//! Starts a flight when there is a writer, and work that is worth it.

use std::time::Duration;

use crate::Lsn;
use crate::batch::{Batch, Transaction};
use crate::change::{Close, Step};
use crate::pace::{Aim, SMALL_BATCH};
use crate::pgoutput::Xid;

use super::flight::{Cargo, Flight};
use super::overtake::is_self_contained;
use super::recovery::Replay;
use super::{Action, Engine, Job};

impl Engine {
    pub(super) fn launch(&mut self, now: Duration) -> Option<Action> {
        if self.flights.back().is_some_and(|newest| newest.exclusive) {
            return None;
        }
        let is_alone = self.flights.is_empty();
        let spooled = self.next_due().and_then(|first| first.spooled);
        let large = self.large_due();
        let first = large.or(self.next_due().map(|first| first.commit));
        let time = self.next_due().map(|first| first.time).or(self.intake.receiving().map(|(_, time)| time));
        let in_order = first.is_some() && first <= self.replay.through;
        let exclusive = in_order || large.is_some() || spooled.is_some();
        // Locks that are still being released could make a replay fail for no real reason.
        let is_releasing = |writer| self.unanswered[writer] > 0 && !self.intake.streams.holds(writer);
        if exclusive && (!is_alone || (0..self.unanswered.len()).any(is_releasing)) {
            return None;
        }
        let mut flight = match spooled {
            Some(xid) => self.board_spooled(xid, now)?,
            None => Flight::new(self.last_serial + 1, self.free_writer()?, Cargo::Batch(Batch::default())),
        };
        (flight.in_order, flight.exclusive, flight.time) =
            (in_order, exclusive, time.filter(|_| first.is_some()));
        let mut early = Vec::new();
        match (large, first) {
            _ if spooled.is_some() => {}
            (Some(commit), _) => flight.cargo = Cargo::Large(commit),
            (None, None) => self.idle_write_at().filter(|&at| now >= at).map(drop)?,
            _ if in_order => self.load_replay(&mut flight),
            _ if self.is_worth_a_batch(is_alone) => early = self.load(&mut flight, now),
            _ => return None,
        }
        self.last_serial = self.last_serial.max(flight.serial);
        self.counters.overlapped += u64::from(!is_alone);
        let action = (!early.is_empty()).then(|| flight.job(Job { steps: early, ..Job::default() }, now));
        self.flights.push_back(flight);
        action.or_else(|| self.continue_oldest(now)).or_else(|| self.launch(now))
    }

    /// The commit LSN of the next transaction to apply, if it is too large for a batch. It may still be arriving.
    pub(super) fn large_due(&self) -> Option<Lsn> {
        self.intake.backlog.oversized(self.limits.batch_bytes).filter(|&commit| self.is_due(commit))
    }

    /// The flight for the first transaction, on the writer that has started on it if there is one.
    fn board_spooled(&mut self, xid: Xid, now: Duration) -> Option<Flight> {
        let started = self.intake.streams.runs().find(|&(running, ..)| running == xid);
        let (writer, serial) = match started {
            Some((_, writer, serial)) => (writer, serial),
            None => {
                let (writer, serial) = (self.free_writer()?, self.next_serial());
                self.intake.streams.assign(xid, writer, serial);
                (writer, serial)
            }
        };
        let (batch, has_head_start) = (self.intake.backlog.cut(0, 0, |_| false), started.is_some());
        let mut flight = Flight::new(serial, writer, Cargo::Spooled { batch, xid, has_head_start });
        flight.begun = has_head_start;
        flight.start_probing(now);
        Some(flight)
    }

    fn is_worth_a_batch(&self, is_alone: bool) -> bool {
        let ((changes, bytes), aim) = (self.intake.backlog.ready(), self.aim());
        let cannot_grow =
            self.next_due().is_some_and(|first| first.alone) || !self.wants_input() || self.hold.is_some();
        let is_full = changes >= self.pace.full_batch(aim) || bytes >= self.limits.batch_bytes || cannot_grow;
        is_full || (self.intake.is_dry && (is_alone || changes >= self.pace.worth_a_writer(aim)))
    }

    /// Cuts a batch for the fast path, and returns its early steps.
    fn load(&mut self, flight: &mut Flight, now: Duration) -> Vec<Step> {
        let aim = self.aim();
        // When the writers cannot keep up with small batches, waiting is shortest with larger ones.
        let share =
            (self.intake.backlog.ready().0 / self.limits.writers).min(self.pace.full_batch(Aim::Throughput));
        let batch = self.cut(self.pace.full_batch(aim).max(share), |_| true);
        let is_lone = batch.transactions.len() == 1 && self.flights.is_empty();
        self.lone_batches = if is_lone { self.lone_batches.saturating_add(1) } else { 0 };
        let uncommitted = self.flights.front().into_iter().chain(&self.overtaking);
        let oldest = uncommitted.fold(flight.serial, |oldest, other| oldest.min(other.serial));
        let has_barrier = batch.changes.iter().any(|change| change.barrier);
        // The scheduler does not know which rows a prepared transaction holds.
        flight.exclusive = has_barrier || batch.transactions[0].close != Close::Commit;
        let (mut early, mut tail) = if has_barrier {
            (Vec::new(), self.scheduler.in_turn(&batch.changes, now))
        } else {
            let work = self.scheduler.divide(&batch.changes, flight.serial, oldest, now);
            flight.counts.row_waits = rows(work.tail.iter().filter(|step| !matches!(step, Step::InOrder(_))));
            (work.early, work.tail)
        };
        self.pace.observe_steps(early.len());
        flight.counts.changes = batch.changes.len() as u64;
        flight.counts.collapsed = flight.counts.changes.saturating_sub(rows(early.iter().chain(&tail)));
        // A job of its own for the early steps is what measures the target.
        let is_one_trip = match aim {
            Aim::Throughput => batch.changes.len() < SMALL_BATCH,
            Aim::Latency => batch.transactions.len() == 1,
        };
        if self.flights.is_empty() && is_one_trip {
            tail.splice(..0, early.drain(..));
        } else if early.is_empty() {
            self.pace.observe(batch.changes.len(), Duration::ZERO, aim);
        }
        flight.may_overtake = self.limits.is_relaxed
            && !flight.exclusive
            && tail.is_empty()
            && !early.is_empty()
            && is_self_contained(&batch);
        (flight.cargo, flight.tail) = (Cargo::Batch(batch), tail);
        early
    }

    fn cut(&mut self, max_changes: usize, joins: impl Fn(&Transaction) -> bool) -> Batch {
        let hold = self.hold.unwrap_or(Lsn(u64::MAX));
        self.intake
            .backlog
            .cut(max_changes, self.limits.batch_bytes, |next| next.commit < hold && joins(next))
    }

    fn load_replay(&mut self, flight: &mut Flight) {
        let Replay { through, suspect, singly, .. } = self.replay;
        let first = self.intake.backlog.first().map(|first| first.commit);
        let batch = self.cut(self.pace.full_batch(Aim::Throughput), |next| {
            !singly && Some(next.commit) <= through && suspect != first && suspect != Some(next.commit)
        });
        self.counters.replays += 1;
        flight.counts.changes = batch.changes.len() as u64;
        flight.tail = vec![Step::InOrder(batch.changes.clone())];
        flight.cargo = Cargo::Batch(batch);
    }
}

fn rows<'a>(steps: impl Iterator<Item = &'a Step>) -> u64 {
    steps.map(Step::rows).sum::<usize>() as u64
}
