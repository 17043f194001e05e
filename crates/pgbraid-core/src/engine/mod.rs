//! Runs several batches at once and commits them in source order.
//!
//! A batch first applies the rows that no uncommitted earlier batch touches. When its predecessor
//! has committed, it applies the rest, moves the progress row and commits. Only that tail is serial.
//! All work before a batch's turn is a guess, which `recovery` takes back when it proves wrong.
//!
//! Times are offsets from the start of the stream.

mod counters;
mod feedback;
mod flight;
mod intake;
mod launch;
mod overtake;
mod protocol;
mod recovery;
mod speculate;
mod steering;

use std::collections::VecDeque;
use std::time::Duration;

pub use counters::Counters;
pub use protocol::{Action, Blocker, Event, Failure, Gauges, Halt, Job, Limits};

use crate::Lsn;
use crate::assemble::{Catalog, Rules};
use crate::batch::Transaction;
use crate::bulk::Item;
use crate::change::{Change, Close, Step, Verdict};
use crate::pace::{Aim, Pace};
use crate::pgoutput::Xid;
use crate::progress::{DurableLsn, Passed, Progress, Successor};
use crate::schedule::{Scheduler, Serial};
use crate::streamed::Spool;
use flight::{Cargo, Flight};
use intake::Intake;
use recovery::Replay;

/// After this many batches of one transaction each, the source is taken to have one client.
const LONE_BATCHES: u32 = 8;

/// The state of one stream.
#[derive(Debug)]
pub struct Engine {
    limits: Limits,
    intake: Intake,
    pace: Pace,
    scheduler: Scheduler,
    progress: Progress,
    /// Oldest first. Only the first may move the progress row.
    flights: VecDeque<Flight>,
    /// Flights whose commit has been sent out of turn.
    overtaking: Vec<Flight>,
    /// The ends of the stretches that are committed, and that progress has not passed.
    overtaken: Vec<Lsn>,
    /// For each writer, the jobs and rollbacks that it has not answered.
    unanswered: Vec<usize>,
    last_serial: Serial,
    replay: Replay,
    hold: Option<Lsn>,
    /// How many batches in a row have been one transaction with no other in sight.
    lone_batches: u32,
    is_probing: bool,
    /// How many transactions are prepared on the target.
    prepared: usize,
    confirmed: Option<(DurableLsn, Duration)>,
    actions: VecDeque<Action>,
    is_stopped: bool,
    counters: Counters,
}

impl Engine {
    /// Starts at `position`, which the caller has just made durable in the progress row.
    pub fn new(limits: Limits, rules: Rules, position: Lsn, spool: Box<dyn Spool>) -> Self {
        Self {
            limits,
            intake: Intake::new(limits, rules, position, spool),
            pace: Pace::default(),
            scheduler: Scheduler::default(),
            progress: Progress::claimed(position),
            flights: VecDeque::new(),
            overtaking: Vec::new(),
            overtaken: Vec::new(),
            unanswered: vec![0; limits.writers],
            last_serial: 0,
            replay: Replay::default(),
            hold: None,
            lone_batches: 0,
            is_probing: false,
            prepared: 0,
            confirmed: None,
            actions: VecDeque::new(),
            is_stopped: false,
            counters: Counters::default(),
        }
    }

    /// Tells it, before any input, which transactions earlier streams have prepared on the target.
    pub fn inherit_prepared(&mut self, prepared: &[Xid]) {
        self.intake.prepared.extend(prepared);
        self.prepared = self.intake.prepared.len();
    }

    /// Tells it, before any input, how far the progress row lets the slot be confirmed.
    pub fn inherit_allowance(&mut self, allowed: Lsn) {
        self.progress.inherit_allowance(allowed);
    }

    /// Applies row by row up to and including the transaction with this commit LSN.
    pub fn replay_through(&mut self, commit: Lsn) {
        self.replay.through = self.replay.through.max(Some(commit));
    }

    /// Ends the stream at the first transaction boundary at or after `position`.
    pub fn stop_at(&mut self, position: Lsn) {
        self.intake.stop_at(position);
    }

    /// Ends a stream of whole transactions just before the first that commits at or after `position`.
    pub fn stop_before(&mut self, position: Lsn) {
        self.intake.limit = Some(position);
        self.intake.stop_at(position);
    }

    /// Says whether the source's commits wait for our confirmation.
    pub fn set_synchronous(&mut self, is_synchronous: bool) {
        self.progress.is_synchronous = is_synchronous;
    }

    /// Whether there is room for another frame.
    pub fn wants_input(&self) -> bool {
        let Intake { ending, backlog, streams, .. } = &self.intake;
        ending.is_none() && backlog.bytes() < 2 * self.limits.batch_bytes && !streams.is_backed_up()
    }

    /// Whether the source is sending old commits or a long stream, so that reading in bulk delays nobody.
    pub fn is_behind(&self) -> bool {
        self.intake.is_behind
    }

    /// Whether a batch is in flight or a chunk under way, so that new input would have to wait anyway.
    pub fn is_busy(&self) -> bool {
        !self.flights.is_empty() || self.intake.is_in_chunk()
    }

    /// Takes the payload of one CopyData message. Call it only while [`Self::wants_input`].
    pub fn receive(&mut self, frame: &[u8], catalog: &mut dyn Catalog) {
        self.intake.receive(frame, catalog);
    }

    /// Whether input may now come from elsewhere: no transaction is partly received.
    pub fn is_between_transactions(&self) -> bool {
        self.intake.is_between_transactions()
    }

    /// Every transaction that commits before this has been received.
    pub fn received(&self) -> Lsn {
        self.intake.position
    }

    /// How many transactions in a row the source has sent long after their commit, with no streamed one open.
    pub fn late_transactions(&self) -> usize {
        self.intake.late
    }

    /// Takes a message that was decoded in bulk. Call it only while [`Self::wants_input`].
    pub fn receive_bulk(&mut self, item: Item<'_>, catalog: &mut dyn Catalog) {
        self.intake.receive_bulk(item, catalog);
    }

    /// The source has nothing more to send for now.
    pub fn input_ran_dry(&mut self) {
        self.intake.is_dry = true;
    }

    /// How far the target has come.
    pub fn progress(&self) -> &Progress {
        &self.progress
    }

    /// The transaction that the source prepared at this position, if it is one that is still to be applied.
    pub fn prepared_at(&self, position: Lsn) -> Option<Xid> {
        self.intake.preparing.iter().find(|&&(at, _)| at == position).map(|&(_, xid)| xid)
    }

    /// What has happened so far.
    pub fn counters(&self) -> Counters {
        let mut counters = self.counters;
        counters += self.intake.counters;
        counters
    }

    /// The memory that received changes hold, apart from the pieces that a writer has been given.
    pub fn held_bytes(&self) -> usize {
        let held = self
            .flights
            .iter()
            .chain(&self.overtaking)
            .filter_map(|flight| flight.cargo.batch())
            .map(|batch| batch.bytes);
        self.intake.backlog.bytes() + held.sum::<usize>()
    }

    /// Takes an event from the target.
    pub fn handle(&mut self, event: Event, now: Duration) {
        match event {
            Event::Recorded(count) => self.counters.conflicts += count,
            // Commits that were sent before the stop may still land, but nothing more is decided.
            _ if self.is_stopped => {}
            Event::Finished { writer, serial, outcome } => {
                self.unanswered[writer] -= 1;
                let Some(outcome) = self.overtook(serial, outcome) else { return };
                match (self.flights.iter().position(|flight| flight.serial == serial), outcome) {
                    (Some(at), Ok(time)) => self.succeeded(at, time, now),
                    (Some(at), Err(failure)) => self.failed(at, failure, now),
                    (None, Err(_)) => self.speculation_failed(serial),
                    (None, Ok(_)) => {}
                }
            }
            Event::Probed { serial, blockers } => self.probed(serial, &blockers, now),
        }
    }

    /// The next thing to do. Call it until it returns `None` after any input, event or deadline.
    pub fn poll(&mut self, now: Duration) -> Option<Action> {
        self.progress.pass_empty(self.intake.last_work, self.intake.position);
        let action = match self.actions.pop_front() {
            Some(action) => action,
            None if self.is_stopped => return None,
            None => (self.confirm(now).or_else(|| self.abandon()))
                .or_else(|| self.continue_oldest(now))
                .or_else(|| self.overtake())
                .or_else(|| self.launch(now))
                .or_else(|| self.pad())
                .or_else(|| self.speculate(now))
                .or_else(|| self.probe(now))
                .or_else(|| self.dismiss())
                .or_else(|| self.end())?,
        };
        if let Action::Run { writer, .. } | Action::RollBack { writer, .. } = action {
            self.unanswered[writer] += 1;
        }
        Some(action)
    }

    /// When [`Self::poll`] has something to do even if nothing happens.
    pub fn deadline(&self) -> Duration {
        let idle_write = self.idle_write_at().filter(|_| self.free_writer().is_some());
        [idle_write, self.probe_at()].into_iter().flatten().fold(self.confirm_at(), Duration::min)
    }

    fn aim(&self) -> Aim {
        if self.progress.is_synchronous && !self.intake.is_behind { Aim::Latency } else { Aim::Throughput }
    }

    fn stop(&mut self, halt: Halt) {
        if !std::mem::replace(&mut self.is_stopped, true) {
            self.actions.extend([Action::Confirm(self.progress.confirmable()), Action::Stop(halt)]);
        }
    }

    fn end(&mut self) -> Option<Action> {
        let is_over = match (self.flights.front().map(|flight| &flight.cargo), &self.intake.ending) {
            (_, None) => false,
            (Some(Cargo::Large(large)), Some(Halt::Obstacle { commit, .. })) => large == commit,
            (Some(_), _) => false,
            (None, _) => {
                self.intake.backlog.first().is_none()
                    && self.overtaking.is_empty()
                    && self.idle_write_at().is_none()
            }
        };
        if let Some(halt) = self.intake.ending.clone().filter(|_| is_over) {
            self.stop(halt);
        }
        self.actions.pop_front()
    }

    /// Gives the oldest flight its tail, or its next piece.
    fn continue_oldest(&mut self, now: Duration) -> Option<Action> {
        if self.flights.front()?.cargo.commits().is_some_and(|(_, last)| self.is_overtaking_before(last)) {
            return None;
        }
        let oldest = self.flights.front_mut().filter(|oldest| oldest.closing.is_none())?;
        let (unanswered, in_order) = (self.unanswered[oldest.writer], oldest.in_order);
        // One piece waits behind the running one, so that the writer never idles.
        let (mut job, last) = match &oldest.cargo {
            Cargo::Batch(batch) if unanswered == 0 => {
                let last = batch.transactions.last().cloned().unwrap_or_default();
                (Job { steps: std::mem::take(&mut oldest.tail), ..Job::default() }, Some(last))
            }
            Cargo::Large(_) if unanswered < 2 => {
                let piece = self.intake.backlog.piece(self.limits.batch_bytes / 2)?;
                oldest.counts.changes += piece.changes.len() as u64;
                (Job { steps: self.steps_for(piece.changes, in_order, now), ..Job::default() }, piece.last_of)
            }
            Cargo::Spooled { batch, xid, .. } if unanswered < 2 => {
                let transaction = batch.transactions[0].clone();
                match self.intake.streams.portion(*xid, true, false) {
                    Ok(portion) => {
                        let portion = portion.expect("a transaction in its turn has a writer");
                        oldest.counts.changes = portion.changes_so_far;
                        let last = portion.is_last.then_some(transaction);
                        (self.job_for(portion, in_order, now), last)
                    }
                    Err(cause) => {
                        self.reread(transaction.commit, cause, false);
                        return self.actions.pop_front();
                    }
                }
            }
            _ => return None,
        };
        if let Some(last) = last {
            let successor = self.successor();
            // What the source has passed since holds nothing for the target.
            let to = if successor == Successor::None { self.reachable().max(last.end) } else { last.end };
            let to = to.max(self.progress.committed());
            job.passes_overtaken = self.overtaken.iter().any(|&end| end <= to);
            // A flight that only moves the progress row has no transaction.
            let own = Some(&last).filter(|last| last.end > Lsn::default());
            let marker = self.intake.last_marker.filter(|marker| marker.lsn < to);
            let passed = Passed {
                changes_before: if job.passes_overtaken { Some(to) } else { own.map(|last| last.end) },
                last_commit: own.and_then(Transaction::certain_commit).max(marker),
            };
            (job.advance, job.close) = (Some(self.progress.advance(to, passed, successor, now)), last.close);
        }
        let oldest = &self.flights[0];
        let is_whole = !oldest.begun && !oldest.exclusive && job.advance.is_some() && !job.steps.is_empty();
        let is_all = self.successor() == Successor::None && self.prepared + self.intake.streams.count() == 0;
        job.is_lone = is_whole && is_all && self.aim() == Aim::Latency && self.lone_batches >= LONE_BATCHES;
        Some(self.flights[0].job(job, now))
    }

    fn successor(&self) -> Successor {
        match self.flights.get(1) {
            Some(next) if self.unanswered[next.writer] == 0 => Successor::Ready,
            None if self.next_due().is_none() && self.overtaking.is_empty() => Successor::None,
            _ => Successor::Later,
        }
    }

    /// The steps for a piece of one transaction.
    fn steps_for(&self, changes: Vec<Change>, in_order: bool, now: Duration) -> Vec<Step> {
        if in_order { vec![Step::InOrder(changes)] } else { self.scheduler.in_turn(&changes, now) }
    }

    fn is_free(&self, writer: usize) -> bool {
        let is_flying = self.flights.iter().any(|flight| flight.writer == writer);
        self.unanswered[writer] == 0 && !is_flying && !self.intake.streams.holds(writer)
    }

    fn free_writer(&self) -> Option<usize> {
        (0..self.limits.writers).find(|&writer| self.is_free(writer))
    }

    fn next_serial(&mut self) -> Serial {
        self.last_serial += 1;
        self.last_serial
    }

    fn succeeded(&mut self, at: usize, time: Duration, now: Duration) {
        let flight = &self.flights[at];
        match (&flight.closing, &flight.cargo) {
            (Some(_), _) if self.unanswered[flight.writer] == 0 => {
                assert_eq!(at, 0, "only the oldest batch commits");
                self.land(now);
            }
            (None, Cargo::Batch(batch)) => {
                self.pace.observe(batch.changes.len(), time, self.aim());
                self.counters.order_waits += u64::from(at > 0);
            }
            _ => {}
        }
    }

    /// The oldest flight has committed.
    fn land(&mut self, now: Duration) {
        let Some(Flight { cargo, counts, closing: Some((advance, close)), .. }) = self.flights.pop_front()
        else {
            return;
        };
        self.progress.acknowledge(advance, now);
        self.overtaken.retain(|&end| end > advance.to);
        let preparing = &mut self.intake.preparing;
        preparing.drain(..preparing.partition_point(|&(at, _)| at < advance.to));
        let held = cargo.batch().map_or(1, |batch| batch.transactions.len() as u64);
        let committed =
            if matches!(close, Close::Commit | Close::Finish(_, Verdict::Commit)) { held } else { 0 };
        self.counters += Counters {
            transactions: committed,
            batches: committed.min(1),
            large: u64::from(!matches!(cargo, Cargo::Batch(_))),
            prepared: u64::from(matches!(close, Close::Prepare(..))),
            idle_writes: u64::from(held == 0),
            flushes: u64::from(advance.durable),
            ..counts
        };
        match close {
            Close::Commit => {}
            Close::Prepare(..) => self.prepared += 1,
            Close::Finish(..) => self.prepared -= 1,
        }
        if let Cargo::Spooled { xid, .. } = cargo {
            self.intake.streams.release(xid);
            self.intake.streams.remove(xid);
        }
        if self.replay.through < Some(advance.to) {
            self.replay = Replay::default();
        }
    }
}
