//! Runs several batches at once and commits them in source order.
//!
//! A batch first applies the rows that no uncommitted earlier batch touches. When its predecessor
//! has committed, it applies the rest, moves the progress row and commits. Only that tail is serial.
//!
//! The early work is a guess, since the stream hides some dependencies. A wrong guess shows as an
//! error, a wrong row count, or the oldest batch waiting for a lock of a later one, which the server
//! cannot recognize as a deadlock. Later batches are then rolled back. A batch that failed is
//! replayed row by row, and narrowed to one source transaction if it fails again. Only that last
//! failure is real.
//!
//! Times are offsets from the start of the stream.

mod flight;
mod intake;
mod protocol;

use std::collections::VecDeque;
use std::time::Duration;

pub use protocol::{Action, Counters, Event, Failure, Halt, Job, Limits};

use crate::Lsn;
use crate::assemble::{Catalog, Rules};
use crate::batch::{Backlog, Batch, Pace, SMALL_BATCH};
use crate::change::Step;
use crate::progress::{DurableLsn, Progress};
use crate::schedule::{Scheduler, Serial, by_table};
use flight::{Cargo, Flight};
use intake::Intake;

/// While only unpublished WAL passes, the progress row is written this often.
const IDLE_WRITE: Duration = Duration::from_secs(1);
/// The source hears from us this often, whether or not we are reading.
const HEARTBEAT: Duration = Duration::from_secs(1);
/// A source that is shutting down asks again as soon as it is answered.
const FASTEST_REPLY: Duration = Duration::from_millis(20);

/// Which transactions are applied row by row.
#[derive(Debug, Default)]
struct Replay {
    /// Those that commit at or before this.
    through: Option<Lsn>,
    /// This one failed among others, and goes alone.
    suspect: Option<Lsn>,
    /// A batch failed at its commit, so each transaction goes alone.
    singly: bool,
    /// Since the last commit, a failed batch was given another try with a table demoted.
    retried: bool,
}

/// The state of one stream.
#[derive(Debug)]
pub struct Engine {
    limits: Limits,
    intake: Intake,
    pace: Pace,
    scheduler: Scheduler,
    progress: Progress,
    /// Oldest first. Only the first may commit.
    flights: VecDeque<Flight>,
    /// For each writer, the jobs and rollbacks that it has not answered.
    unanswered: Vec<usize>,
    last_serial: Serial,
    replay: Replay,
    is_probing: bool,
    confirmed: Option<(DurableLsn, Duration)>,
    actions: VecDeque<Action>,
    is_stopped: bool,
    counters: Counters,
}

impl Engine {
    /// Starts at `position`, which the caller has just made durable in the progress row.
    pub fn new(limits: Limits, rules: Rules, position: Lsn) -> Self {
        Self {
            limits,
            intake: Intake::new(rules, position),
            pace: Pace::default(),
            scheduler: Scheduler::default(),
            progress: Progress::claimed(position),
            flights: VecDeque::new(),
            unanswered: vec![0; limits.writers],
            last_serial: 0,
            replay: Replay::default(),
            is_probing: false,
            confirmed: None,
            actions: VecDeque::new(),
            is_stopped: false,
            counters: Counters::default(),
        }
    }

    /// Applies row by row up to and including the transaction with this commit LSN.
    pub fn replay_through(&mut self, commit: Lsn) {
        self.replay.through = self.replay.through.max(Some(commit));
    }

    /// Ends the stream at the first transaction boundary at or after `position`.
    pub fn stop_at(&mut self, position: Lsn) {
        self.intake.stop_at(position);
    }

    /// Whether there is room for another frame.
    pub fn wants_input(&self) -> bool {
        self.intake.ending.is_none() && self.intake.backlog.bytes() < 2 * self.limits.batch_bytes
    }

    /// Whether the source is sending old commits, so that reading in bulk delays nobody.
    pub fn is_behind(&self) -> bool {
        self.intake.is_behind
    }

    /// Whether a batch is in flight, so that new input would have to wait for it anyway.
    pub fn is_busy(&self) -> bool {
        !self.flights.is_empty()
    }

    /// Takes the payload of one CopyData message. Call it only while [`Self::wants_input`].
    pub fn receive(&mut self, frame: &[u8], catalog: &mut dyn Catalog) {
        self.intake.receive(frame, catalog);
    }

    /// The source has nothing more to send for now.
    pub fn input_ran_dry(&mut self) {
        self.intake.is_dry = true;
    }

    /// How far the target has come.
    pub fn progress(&self) -> &Progress {
        &self.progress
    }

    /// What has happened so far.
    pub fn counters(&self) -> Counters {
        self.counters
    }

    /// The memory that received changes hold, apart from the pieces that a writer has been given.
    pub fn held_bytes(&self) -> usize {
        let held = |flight: &Flight| if let Cargo::Batch(batch) = &flight.cargo { batch.bytes } else { 0 };
        self.intake.backlog.bytes() + self.flights.iter().map(held).sum::<usize>()
    }

    /// Takes an event from the target.
    pub fn handle(&mut self, event: Event, now: Duration) {
        match event {
            Event::Finished { writer, serial, outcome } => {
                self.unanswered[writer] -= 1;
                match (self.flights.iter().position(|flight| flight.serial == serial), outcome) {
                    (Some(at), Ok(time)) => self.succeeded(at, time, now),
                    (Some(at), Err(failure)) => self.failed(at, failure, now),
                    (None, _) => {}
                }
            }
            Event::Probed { serial, obstructed } => {
                self.is_probing = false;
                match self.flights.front_mut().filter(|oldest| oldest.serial == serial) {
                    Some(_) if obstructed => self.obstructed(now),
                    Some(oldest) => oldest.postpone_probe(now),
                    None => {}
                }
            }
        }
    }

    /// The next thing to do. Call it until it returns `None` after any input, event or deadline.
    pub fn poll(&mut self, now: Duration) -> Option<Action> {
        let action = match self.actions.pop_front() {
            Some(action) => action,
            None if self.is_stopped => return None,
            None => (self.continue_oldest(now).or_else(|| self.confirm(now)))
                .or_else(|| self.launch(now))
                .or_else(|| self.probe(now))
                .or_else(|| self.end())?,
        };
        if let Action::Run { writer, .. } | Action::RollBack { writer, .. } = action {
            self.unanswered[writer] += 1;
        }
        Some(action)
    }

    /// When [`Self::poll`] has something to do even if nothing happens.
    pub fn deadline(&self) -> Duration {
        let idle_write = self.idle_write_at().filter(|_| self.unanswered.iter().all(|&jobs| jobs == 0));
        [idle_write, self.probe_at()].into_iter().flatten().fold(self.confirm_at(), Duration::min)
    }

    fn backlog(&mut self) -> &mut Backlog {
        &mut self.intake.backlog
    }

    fn stop(&mut self, halt: Halt) {
        if !std::mem::replace(&mut self.is_stopped, true) {
            self.flights.clear();
            self.actions.extend([Action::Confirm(self.progress.durable()), Action::Stop(halt)]);
        }
    }

    fn end(&mut self) -> Option<Action> {
        let halt = self.intake.ending.as_ref()?;
        let is_over = match (self.flights.front().map(|flight| &flight.cargo), halt) {
            (Some(Cargo::Large(large)), Halt::Obstacle { commit, .. }) => large == commit,
            (Some(_), _) => false,
            (None, _) => self.intake.backlog.first().is_none() && self.idle_write_at().is_none(),
        };
        if is_over {
            self.stop(halt.clone());
        }
        self.actions.pop_front()
    }

    fn confirm_at(&self) -> Duration {
        match self.confirmed {
            Some((position, at)) if position == self.progress.durable() => {
                at + if self.intake.wants_reply { FASTEST_REPLY } else { HEARTBEAT }
            }
            _ => Duration::ZERO,
        }
    }

    fn confirm(&mut self, now: Duration) -> Option<Action> {
        (now >= self.confirm_at()).then(|| {
            self.confirmed = Some((self.progress.durable(), now));
            self.intake.wants_reply = false;
            Action::Confirm(self.progress.durable())
        })
    }

    /// Gives the oldest flight its tail, or its next piece.
    fn continue_oldest(&mut self, now: Duration) -> Option<Action> {
        let is_only = self.flights.len() == 1;
        let oldest = self.flights.front_mut().filter(|oldest| oldest.advance.is_none())?;
        let unanswered = self.unanswered[oldest.writer];
        let (steps, end) = match oldest.cargo {
            Cargo::Batch(_) if unanswered == 0 => {
                oldest.tail.take().map(|(steps, end)| (steps, Some(end)))?
            }
            // One piece waits behind the running one, so that the writer never idles.
            Cargo::Large(_) if unanswered < 2 => {
                let piece = self.intake.backlog.piece(self.limits.batch_bytes / 2)?;
                let steps = match oldest.in_order {
                    true => vec![Step::InOrder(piece.changes)],
                    false => self.scheduler.in_turn(&piece.changes, now),
                };
                (steps, piece.end)
            }
            _ => return None,
        };
        let is_last = is_only && self.intake.backlog.first().is_none();
        Some(oldest.job(steps, end.map(|end| self.progress.advance(end, is_last, now)), now))
    }

    fn free_writer(&self) -> Option<usize> {
        let is_free = |writer: &usize| !self.flights.iter().any(|flight| flight.writer == *writer);
        (0..self.limits.writers).filter(|&writer| self.unanswered[writer] == 0).find(is_free)
    }

    /// When to move the progress row with no changes, because it is behind or not durable.
    fn idle_write_at(&self) -> Option<Duration> {
        let Intake { backlog, position, awaited, ending, .. } = &self.intake;
        let (committed, durable) = (self.progress.committed(), self.progress.durable().get());
        if !self.flights.is_empty() || backlog.first().is_some() || durable >= *position {
            return None;
        }
        let is_urgent = ending.is_some() || durable < committed.max(*awaited);
        Some(if is_urgent { Duration::ZERO } else { self.progress.committed_at() + IDLE_WRITE })
    }

    /// Starts a flight, if there is a writer and work that is worth it.
    fn launch(&mut self, now: Duration) -> Option<Action> {
        if self.flights.back().is_some_and(|newest| newest.exclusive) {
            return None;
        }
        let mut flight =
            Flight::new(self.last_serial + 1, self.free_writer()?, Cargo::Batch(Batch::default()));
        let is_alone = self.flights.is_empty();
        let large = self.intake.backlog.oversized(self.limits.batch_bytes);
        let first = large.or(self.intake.backlog.first().map(|first| first.commit));
        flight.in_order = first.is_some() && first <= self.replay.through;
        flight.exclusive = flight.in_order || large.is_some();
        // Locks that are still being released could make a replay fail for no real reason.
        if flight.exclusive && (!is_alone || self.unanswered.iter().any(|&jobs| jobs > 0)) {
            return None;
        }
        let mut early = Vec::new();
        if let Some(commit) = large {
            flight.cargo = Cargo::Large(commit);
        } else if first.is_none() {
            self.idle_write_at().filter(|&at| now >= at)?;
            flight.tail = Some((Vec::new(), self.intake.position));
        } else if flight.in_order {
            self.load_replay(&mut flight);
        } else if self.is_worth_a_batch(is_alone) {
            early = self.load(&mut flight, now);
        } else {
            return None;
        }
        self.last_serial = flight.serial;
        self.counters.overlapped += u64::from(!is_alone);
        let action = (!early.is_empty()).then(|| flight.job(early, None, now));
        self.flights.push_back(flight);
        action.or_else(|| self.continue_oldest(now)).or_else(|| self.launch(now))
    }

    fn is_worth_a_batch(&self, is_alone: bool) -> bool {
        let (changes, bytes) = self.intake.backlog.ready();
        let is_full =
            changes >= self.pace.full_batch() || bytes >= self.limits.batch_bytes || !self.wants_input();
        is_full || (self.intake.is_dry && (is_alone || changes >= self.pace.worth_a_writer()))
    }

    /// Cuts a batch for the fast path, and returns its early steps.
    fn load(&mut self, flight: &mut Flight, now: Duration) -> Vec<Step> {
        let batch = self.intake.backlog.cut(self.pace.full_batch(), self.limits.batch_bytes, |_| true);
        let oldest = self.flights.front().map_or(flight.serial, |oldest| oldest.serial);
        flight.exclusive = batch.changes.iter().any(|change| change.barrier);
        let (mut early, mut tail) = if flight.exclusive {
            (Vec::new(), self.scheduler.in_turn(&batch.changes, now))
        } else {
            let work = self.scheduler.divide(&batch.changes, flight.serial, oldest, now);
            (work.early, work.tail)
        };
        if self.flights.is_empty() && batch.changes.len() < SMALL_BATCH {
            tail.splice(..0, early.drain(..));
        } else if early.is_empty() {
            self.pace.observe(batch.changes.len(), Duration::ZERO);
        }
        Self::stow(flight, batch, tail);
        early
    }

    fn load_replay(&mut self, flight: &mut Flight) {
        let Replay { through, suspect, singly, .. } = self.replay;
        let first = self.intake.backlog.first().map(|first| first.commit);
        let batch = self.intake.backlog.cut(self.pace.full_batch(), self.limits.batch_bytes, |next| {
            !singly && Some(next.commit) <= through && suspect != first && suspect != Some(next.commit)
        });
        self.counters.replays += 1;
        let steps = vec![Step::InOrder(batch.changes.clone())];
        Self::stow(flight, batch, steps);
    }

    fn stow(flight: &mut Flight, batch: Batch, tail: Vec<Step>) {
        let end = batch.transactions.last().expect("a batch holds a transaction").end;
        (flight.cargo, flight.tail) = (Cargo::Batch(batch), Some((tail, end)));
    }

    fn succeeded(&mut self, at: usize, time: Duration, now: Duration) {
        let flight = &self.flights[at];
        match (flight.advance, &flight.cargo) {
            (Some(advance), cargo) if self.unanswered[flight.writer] == 0 => {
                assert_eq!(at, 0, "only the oldest batch commits");
                self.progress.acknowledge(advance, now);
                let transactions = match cargo {
                    Cargo::Batch(batch) => batch.transactions.len() as u64,
                    Cargo::Large(_) => 1,
                };
                self.counters.transactions += transactions;
                self.counters.batches += transactions.min(1);
                self.counters.large += u64::from(matches!(cargo, Cargo::Large(_)));
                self.flights.pop_front();
                if self.replay.through < Some(advance.to) {
                    self.replay = Replay::default();
                }
            }
            (None, Cargo::Batch(batch)) => self.pace.observe(batch.changes.len(), time),
            _ => {}
        }
    }

    /// Rolls back the flights from `at` on, and returns their transactions to the backlog.
    fn recall(&mut self, at: usize) {
        for flight in self.flights.split_off(at).into_iter().rev() {
            if flight.begun {
                self.actions.push_back(Action::RollBack { writer: flight.writer, serial: flight.serial });
            }
            if let Cargo::Batch(batch) = flight.cargo {
                self.backlog().restore(batch);
            }
        }
    }

    fn failed(&mut self, at: usize, failure: Box<Failure>, now: Duration) {
        let flight = &mut self.flights[at];
        flight.begun = false;
        let in_order = flight.in_order;
        let (first, last) = match &flight.cargo {
            &Cargo::Large(commit) => return self.stop(Halt::Refused { commit, in_order, failure }),
            Cargo::Batch(batch) => match batch.transactions[..] {
                [] => return self.stop(Halt::Stuck(failure)),
                [only] if in_order => {
                    return self.stop(Halt::Refused { commit: only.commit, in_order, failure });
                }
                [only] => (only.commit, only.commit),
                [first, .., last] => (first.commit, last.commit),
            },
        };
        self.recall(at);
        if in_order {
            self.replay.suspect = failure.commit.filter(|commit| (first..=last).contains(commit));
            self.replay.singly |= self.replay.suspect.is_none();
            return;
        }
        let demoted = failure.clash.is_some_and(|table| self.scheduler.demote(&table, now));
        self.counters.demotions += u64::from(demoted);
        if !demoted || std::mem::replace(&mut self.replay.retried, true) {
            self.replay_through(last);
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

    fn probe_at(&self) -> Option<Duration> {
        let oldest = self.flights.front().filter(|oldest| self.unanswered[oldest.writer] > 0)?;
        let later_holds_locks = self.flights.iter().skip(1).any(|flight| flight.begun);
        oldest.probe.filter(|_| later_holds_locks && !self.is_probing).map(|(at, _)| at)
    }

    fn probe(&mut self, now: Duration) -> Option<Action> {
        self.probe_at().filter(|&at| now >= at)?;
        self.is_probing = true;
        let later = self.flights.iter().skip(1).map(|flight| flight.writer).collect();
        Some(Action::Probe { serial: self.flights[0].serial, writer: self.flights[0].writer, later })
    }
}
