//! Plays the daemon's part: carries out the engine's actions in a random order, with faults, and checks the promises.

use std::collections::VecDeque;
use std::ops::Range;
use std::sync::Arc;
use std::time::Duration;

use fastrand::Rng;
use pgbraid_core::Lsn;
use pgbraid_core::apply::{
    ALLOWANCE, Action, BatchId, Blocker, Counters, Engine, Event, Failure, Job, Limits, PreparedOutcome,
    ProgressUpdate, Step, StopReason, XactEnd,
};

use crate::schema::{self, PLAIN, POISON, Schema, State};
use crate::source::{History, Kind};
use crate::spool::Memory;
use crate::target::{Operation, PREPARED, Snag, Target, operations};
use crate::wire::{self, PgoutputOptions};

/// No run needs a tenth of this many steps.
const STEP_LIMIT: usize = 2_000_000;
/// More than the largest change takes, with what a prepared transaction adds.
const ONE_ROW: usize = 512;
const MOST_WRITERS: usize = 8;
const START: Lsn = Lsn(100);

#[allow(clippy::large_enum_variant)]
enum Order {
    Run(Job, VecDeque<Operation>),
    RollBack(BatchId),
}

#[derive(Default)]
struct Writer {
    orders: VecDeque<Order>,
    is_open: bool,
    waits_for: Option<usize>,
    /// Answers that the engine has not seen yet.
    answers: VecDeque<Event>,
}

/// What a crash of the daemon loses.
struct Session {
    engine: Engine,
    frames: VecDeque<Vec<u8>>,
    writers: Vec<Writer>,
    most_writers: usize,
    probe: Option<(BatchId, usize)>,
    now: Duration,
}

/// The target after one commit.
struct Commit {
    position: Lsn,
    allowed: Lsn,
    /// What is committed beyond that position.
    overtaken: Vec<Range<Lsn>>,
    target: Target,
}

/// How often a run took the paths that the engine does not count.
#[derive(Debug, Default)]
pub struct Tally {
    pub engine: Counters,
    pub blocks: u64,
    pub rereads: u64,
    pub stuck_on_prepared: u64,
    pub returns_to_savepoint: u64,
    pub confirmations_ahead: u64,
    pub paddings: u64,
    pub holds: u64,
    pub restarts_behind_commits: u64,
}

pub struct World<'a> {
    rng: Rng,
    history: History,
    schema: Schema,
    limits: Limits,
    wants_streaming: bool,
    wants_two_phase: bool,
    is_synchronous: bool,
    /// The source sends a frame only when the target is idle, as for one synchronous client.
    is_paced: bool,
    /// For each commit with changes, its position and what the row before it allowed.
    restorable: Vec<(Lsn, Lsn)>,
    has_bad_disk: bool,
    target: Target,
    /// What the target would or might have after a crash. The first is durable.
    commits: Vec<Commit>,
    confirmed: Lsn,
    two_phase_at: Option<Lsn>,
    whole_until: Lsn,
    plain_until: Lsn,
    holds_poison: bool,
    suspect: Option<Lsn>,
    crashes_left: u32,
    /// The position before which the engine must stop.
    hold: Option<Lsn>,
    tally: &'a mut Tally,
}

impl<'a> World<'a> {
    pub fn new(seed: u64, tally: &'a mut Tally) -> Self {
        let mut rng = Rng::with_seed(seed);
        let (length, is_poisoned, is_varied) = (rng.usize(1..150), rng.u8(..5) == 0, rng.u8(..4) > 0);
        let is_paced = rng.u8(..4) == 0;
        let history = History::generate(&mut rng, length, is_poisoned, is_varied, is_paced);
        let wants_two_phase = rng.bool();
        let limits = Limits {
            writers: [1, 2, 4, 8][rng.usize(..4)],
            batch_bytes: [600, 3000, 30_000][rng.usize(..3)],
            spool_bytes: if rng.u8(..8) == 0 { 2000 } else { 1 << 30 },
            speculates: rng.u8(..4) > 0,
            is_relaxed: !wants_two_phase && rng.u8(..3) > 0,
        };
        let mut state = history.initial.clone();
        state[PLAIN].extend(is_poisoned.then_some(POISON));
        let target = Target::new(&state, MOST_WRITERS);
        Self {
            schema: Schema(history.rolled_back.clone()),
            history,
            limits,
            wants_streaming: rng.u8(..3) > 0,
            wants_two_phase,
            is_synchronous: is_paced || rng.u8(..3) == 0,
            is_paced,
            restorable: Vec::new(),
            has_bad_disk: rng.u8(..8) == 0,
            commits: vec![Commit {
                position: START,
                allowed: START,
                overtaken: Vec::new(),
                target: target.clone(),
            }],
            target,
            confirmed: START,
            two_phase_at: None,
            whole_until: START,
            plain_until: START,
            holds_poison: is_poisoned,
            suspect: None,
            crashes_left: rng.u32(..4),
            hold: None,
            rng,
            tally,
        }
    }

    pub fn run(mut self) {
        let mut session = self.connect();
        for _ in 0..STEP_LIMIT {
            if self.confirmed == self.history.end {
                assert_eq!(self.target.state(), *self.history.state_at(self.confirmed));
                return self.tally.engine += session.engine.counters();
            }
            let halt = self.step(&mut session);
            let odds = if self.newest().overtaken.is_empty() { 1500 } else { 40 };
            let crashes = self.crashes_left > 0 && self.rng.u16(..odds) == 0;
            if halt.is_some() || crashes {
                halt.into_iter().for_each(|halt| self.halted(halt));
                if crashes {
                    self.crashes_left -= 1;
                    let kept = if self.rng.bool() {
                        self.rng.usize(1..=self.commits.len())
                    } else {
                        self.commits.len()
                    };
                    self.commits.truncate(kept);
                    self.wants_two_phase ^= self.rng.u8(..4) == 0;
                    self.limits.is_relaxed = !self.wants_two_phase && self.rng.bool();
                }
                self.tally.engine += session.engine.counters();
                session = self.connect();
            }
        }
        panic!("the run does not finish");
    }

    fn newest(&self) -> &Commit {
        &self.commits[self.commits.len() - 1]
    }

    fn expected(&self, position: Lsn) -> State {
        let mut state = self.history.state_at(position).clone();
        state[PLAIN].extend(self.holds_poison.then_some(POISON));
        state
    }

    fn connect(&mut self) -> Session {
        let mut last = self.commits.pop().unwrap();
        assert!(self.confirmed <= last.allowed, "the slot is past what the target allows");
        let position = last.position.max(self.confirmed);
        self.target = last.target.disconnected();
        if !self.holds_poison {
            self.target.remove(POISON);
        }
        last.overtaken.retain(|stretch| stretch.end > position);
        let overtaken = last.overtaken.clone();
        self.plain_until = overtaken.iter().fold(self.plain_until, |until, stretch| until.max(stretch.end));
        if self.wants_two_phase && position >= self.plain_until {
            self.two_phase_at.get_or_insert(position);
        } else {
            self.two_phase_at = None;
            self.target
                .prepared
                .clone()
                .into_iter()
                .for_each(|xid| self.target.end(PREPARED + xid as usize, false));
        }
        if overtaken.is_empty() {
            assert_eq!(self.target.state(), self.expected(position), "a restart skips or repeats changes");
        }
        self.tally.restarts_behind_commits += u64::from(!overtaken.is_empty());
        let allowed = last.allowed;
        self.restorable.retain(|&(end, _)| end <= position);
        (last.position, last.target) = (position, self.target.clone());
        self.commits = vec![last];

        let spool = Memory::new(self.limits.spool_bytes, self.has_bad_disk.then(|| self.rng.fork()));
        let mut engine = Engine::new(self.limits, schema::rules(), position, spool);
        engine.inherit_prepared(&self.target.prepared);
        engine.inherit_overtaken(&overtaken);
        engine.inherit_allowance(allowed);
        engine.set_synchronous(self.is_synchronous);
        // A stream may be unable to end before a hold does.
        self.hold = None;
        let suspect = self.suspect.filter(|&commit| commit >= position);
        suspect.into_iter().for_each(|commit| engine.replay_through(commit));
        let ends = suspect.map(Lsn::next).into_iter().chain([self.whole_until, self.plain_until]);
        ends.filter(|&end| end > position).for_each(|end| engine.stop_at(end));
        let streaming = self.wants_streaming && suspect.is_none() && position >= self.whole_until;
        let frames = wire::frames(
            &self.history,
            position,
            PgoutputOptions { streaming, two_phase_at: self.two_phase_at },
            &mut self.rng,
        );
        let writers = (0..self.limits.writers).map(|_| Writer::default()).collect();
        Session { engine, frames, writers, most_writers: 0, probe: None, now: Duration::ZERO }
    }

    fn halted(&mut self, halt: StopReason) {
        match halt {
            StopReason::Reached => {
                assert_eq!(self.commits.len(), 1, "the stream ended before its last commit was durable")
            }
            StopReason::Reread { commit, cause, without_two_phase } => {
                self.whole_until = commit.next();
                self.plain_until = if without_two_phase { commit.next() } else { self.plain_until };
                self.tally.rereads += 1;
                self.tally.stuck_on_prepared += u64::from(cause.contains("prepared"));
            }
            StopReason::Refused { failure, .. } if failure.transient => {}
            StopReason::Refused { commit, in_order, .. } => {
                self.suspect = Some(commit);
                if in_order {
                    assert!(
                        self.holds_poison && self.history.poisoned == Some(commit),
                        "a false conflict at {commit}"
                    );
                    if self.newest().overtaken.is_empty() {
                        assert_eq!(self.target.state(), self.expected(commit), "earlier work is missing");
                    }
                    self.holds_poison = false;
                    self.tally.blocks += 1;
                }
            }
            other => panic!("unexpected {other:?}"),
        }
    }

    fn step(&mut self, session: &mut Session) -> Option<StopReason> {
        session.now += Duration::from_micros(self.rng.u64(..400));
        let writer = self.rng.usize(..session.writers.len());
        match self.rng.u16(..2001) / 100 {
            0..4 => self.feed(session),
            4..15 => (0..self.rng.usize(1..30)).for_each(|_| self.work(session, writer)),
            15..19 => session.writers[writer]
                .answers
                .pop_front()
                .into_iter()
                .for_each(|event| session.engine.handle(event, session.now)),
            19 => {
                if let Some((serial, writer)) = session.probe.take() {
                    let blocker =
                        |holder| if holder >= PREPARED { Blocker::Prepared } else { Blocker::Writer(holder) };
                    let blockers = blockers(&session.writers, writer).map(blocker).collect();
                    session.engine.handle(Event::Probed { serial, blockers }, session.now);
                }
            }
            _ => self.steer(session),
        }
        if self.hold.is_some_and(|hold| session.engine.progress().durable() == hold) {
            self.hold = None;
            self.tally.holds += 1;
            session.engine.hold_at(None);
        }
        // Batches that were recalled from a writer stay when it goes.
        session.most_writers = session.most_writers.max(session.writers.len());
        let bound = Limits::batches_held(session.most_writers) * self.limits.batch_bytes + ONE_ROW;
        assert!(session.engine.held_bytes() <= bound, "memory is past its bound");
        while let Some(action) = session.engine.poll(session.now) {
            match action {
                Action::Run { writer, job } => {
                    assert!(session.writers[writer].orders.len() < 2, "jobs pile up");
                    let ordered = job.steps.iter().filter_map(|step| {
                        if let Step::InOrder(changes) = step { Some(changes) } else { None }
                    });
                    assert!(
                        ordered.flatten().map(|change| change.size()).sum::<usize>()
                            <= self.limits.batch_bytes + ONE_ROW
                    );
                    let operations = operations(&job.steps, &mut self.rng);
                    session.writers[writer].orders.push_back(Order::Run(job, operations));
                }
                Action::RollBack { writer, serial } => {
                    session.writers[writer].orders.push_back(Order::RollBack(serial))
                }
                Action::Probe { serial, writer } => session.probe = Some((serial, writer)),
                Action::Staff(count) => {
                    let mut leaving = session.writers.iter().skip(count);
                    assert!(
                        leaving.all(|it| !it.is_open && it.orders.is_empty() && it.answers.is_empty()),
                        "a busy writer goes"
                    );
                    session.writers.resize_with(count, Writer::default);
                }
                Action::Confirm(position) => self.confirm(position.get()),
                Action::Pad(position) => {
                    self.tally.paddings += 1;
                    self.history.end = self.history.end.max(position.next());
                    session.frames.push_back(wire::keepalive(self.history.end, false));
                }
                Action::Stop(halt) => return Some(halt),
            }
        }
        assert!(session.engine.deadline() > session.now, "the daemon would spin");
        None
    }

    /// Does what an operator might.
    fn steer(&mut self, session: &mut Session) {
        match self.rng.u8(..3) {
            0 => {
                self.is_synchronous ^= true;
                session.engine.set_synchronous(self.is_synchronous);
            }
            1 => {
                self.limits.writers = self.rng.usize(1..=MOST_WRITERS);
                session.engine.set_limits(self.limits);
            }
            _ => {
                // The engine has seen nothing beyond the frames that are left.
                let unsent = self
                    .history
                    .transactions
                    .iter()
                    .rev()
                    .take(wire::commits_in(&session.frames).saturating_sub(1));
                self.hold = self.hold.or(self.rng.choice(unsent.map(|it| it.commit).collect::<Vec<_>>()));
                session.engine.hold_at(self.hold);
            }
        }
    }

    fn confirm(&mut self, position: Lsn) {
        let durable = &self.commits[0];
        assert!(position <= durable.allowed, "a position was confirmed that the target does not allow");
        let passed =
            self.history.transactions.iter().filter(|it| (durable.position..position).contains(&it.commit));
        for transaction in passed {
            let is_work = match transaction.kind {
                Kind::Commit => self.history.kept(transaction).next().is_some(),
                Kind::Prepare => self.two_phase_at.is_some() && !transaction.entries.is_empty(),
                Kind::Finish(commits, place) => {
                    commits && !self.history.transactions[place].entries.is_empty()
                }
                Kind::Abort => false,
            };
            let is_durable = durable.overtaken.iter().any(|stretch| stretch.contains(&transaction.commit));
            assert!(!is_work || is_durable, "a transaction was confirmed before it was durable");
        }
        assert!(
            self.restorable.iter().all(|&(end, allowed)| position < end || position > allowed),
            "a restored target would not notice that it lacks confirmed changes"
        );
        self.tally.confirmations_ahead += u64::from(position > durable.position.max(self.confirmed));
        self.confirmed = self.confirmed.max(position);
    }

    fn feed(&mut self, session: &mut Session) {
        let is_waiting = self.is_paced && session.engine.is_busy() && self.rng.u8(..8) > 0;
        for _ in 0..if self.is_paced { usize::from(!is_waiting) } else { self.rng.usize(..40) } {
            if let Some(frame) = session.engine.wants_input().then(|| session.frames.pop_front()).flatten() {
                session.engine.receive(&frame, &mut self.schema);
            }
        }
        if session.engine.wants_input() && (session.frames.is_empty() || self.rng.u8(..4) == 0) {
            session.engine.input_ran_dry();
        }
    }

    /// Lets a writer take one small step.
    fn work(&mut self, session: &mut Session, number: usize) {
        let is_deadlocked = blockers(&session.writers, number).any(|holder| holder == number);
        let writer = &mut session.writers[number];
        let is_cancelled = writer.orders.iter().any(|order| matches!(order, Order::RollBack(_)));
        writer.waits_for = None;
        let failure = |operation: Option<&Operation>, snag: Snag| {
            let clash = operation
                .filter(|_| matches!(snag, Snag::Clash))
                .map(|operation| Arc::clone(&operation.table));
            let (commit, transient) = (operation.and_then(|it| it.commit), matches!(snag, Snag::WaitsFor(_)));
            Err(Box::new(Failure { commit, clash, transient, ..Failure::default() }))
        };
        let (serial, outcome, commits) = match writer.orders.front_mut() {
            None => return,
            Some(Order::RollBack(serial)) => (*serial, Ok(Duration::ZERO), Some(false)),
            Some(Order::Run(job, _)) if !job.begins && !writer.is_open => {
                (job.serial, failure(None, Snag::Missing), None)
            }
            Some(Order::Run(job, operations)) => {
                assert!(
                    !(std::mem::take(&mut job.begins) && writer.is_open),
                    "a transaction begins inside another"
                );
                writer.is_open = true;
                if let Some(savepoint) = job.returns_to.take() {
                    self.target.return_to(number, savepoint);
                    self.tally.returns_to_savepoint += 1;
                }
                job.savepoint
                    .take()
                    .into_iter()
                    .for_each(|savepoint| self.target.set_savepoint(number, savepoint));
                match operations.front().map(|operation| (self.target.perform(number, operation), operation))
                {
                    Some((Ok(()), _)) => return drop(operations.pop_front()),
                    Some((Err(Snag::WaitsFor(holder)), _)) if !is_deadlocked && !is_cancelled => {
                        return writer.waits_for = Some(holder);
                    }
                    Some((Err(snag), operation)) => (job.serial, failure(Some(operation), snag), Some(false)),
                    None => (
                        job.serial,
                        Ok(Duration::from_micros(self.rng.u64(..100_000))),
                        (job.advance.is_some() || job.overtakes.is_some()).then_some(true),
                    ),
                }
            }
        };
        let order = writer.orders.pop_front();
        writer.answers.push_back(Event::Finished { writer: number, serial, outcome });
        let Some(commits) = commits else { return };
        writer.is_open = false;
        match order {
            Some(Order::Run(Job { advance: Some(advance), close, .. }, _)) if commits => {
                self.commit(number, advance, &close)
            }
            Some(Order::Run(Job { overtakes: Some(stretch), .. }, _)) if commits => {
                self.overtake(number, stretch, &session.writers)
            }
            _ => self.target.end(number, false),
        }
        session
            .writers
            .iter_mut()
            .filter(|other| other.waits_for == Some(number))
            .for_each(|other| other.waits_for = None);
    }

    fn commit(&mut self, writer: usize, advance: ProgressUpdate, close: &XactEnd) {
        match *close {
            XactEnd::Commit => {}
            XactEnd::Prepare(xid, _) => self.target.prepare(writer, xid),
            XactEnd::Finish(xid, verdict) => {
                assert!(
                    self.target.prepared.contains(&xid),
                    "a transaction is finished that is not prepared"
                );
                self.target.end(PREPARED + xid as usize, verdict == PreparedOutcome::Commit);
            }
        }
        self.target.end(writer, true);
        assert!(self.hold.is_none_or(|hold| advance.to <= hold), "a hold was passed");
        assert_eq!(advance.from, self.newest().position, "a batch committed out of turn");
        assert!(!self.history.transactions.iter().any(|it| it.commit < advance.to && advance.to < it.end));
        assert!(
            !self.holds_poison || self.history.poisoned >= Some(advance.to),
            "a conflict passed in silence"
        );
        assert!((advance.to.0..=advance.to.0 + ALLOWANCE).contains(&advance.allowed.0));
        let mut overtaken = self.newest().overtaken.clone();
        overtaken.retain(|stretch| stretch.end > advance.to);
        if overtaken.is_empty() {
            assert_eq!(
                self.target.state(),
                self.expected(advance.to),
                "the target is not the source at {}",
                advance.to
            );
        }
        if self.expected(advance.from) != self.expected(advance.to) {
            self.restorable.push((advance.to, self.newest().allowed));
        }
        let allowed = self.newest().allowed.max(advance.allowed);
        self.commits.drain(..if advance.durable { self.commits.len() } else { 0 });
        self.commits.push(Commit { position: advance.to, allowed, overtaken, target: self.target.clone() });
    }

    fn overtake(&mut self, writer: usize, stretch: Range<Lsn>, others: &[Writer]) {
        let &Commit { position, allowed, ref overtaken, .. } = self.newest();
        assert!(
            self.limits.is_relaxed && position <= stretch.start,
            "progress passed a batch before its commit"
        );
        let is_covered = |order: &Order| matches!(order, Order::Run(Job { overtakes: Some(other), .. }, _) if stretch.contains(&other.start));
        assert!(
            !others.iter().flat_map(|other| &other.orders).any(is_covered),
            "a stretch covers an uncommitted batch"
        );
        let overtaken = [&overtaken[..], &[stretch]].concat();
        self.target.end(writer, true);
        self.commits.push(Commit { position, allowed, overtaken, target: self.target.clone() });
    }
}

/// The transactions that a writer waits for, directly or not.
fn blockers(writers: &[Writer], writer: usize) -> impl Iterator<Item = usize> {
    std::iter::successors(writers.get(writer).and_then(|it| it.waits_for), |&holder| {
        writers.get(holder)?.waits_for
    })
    .take(writers.len())
}
