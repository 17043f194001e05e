//! Plays the daemon's part: carries out the engine's actions in a random order, with faults, and checks the promises.

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::Duration;

use fastrand::Rng;
use pgbraid_core::change::Step;
use pgbraid_core::engine::{Action, Counters, Engine, Event, Failure, Halt, Job, Limits};
use pgbraid_core::schedule::Serial;
use pgbraid_core::{Lsn, Problem};

use crate::source::{self, History, PLAIN, POISON, Schema, State};
use crate::target::{Operation, Snag, Target, operations};

/// No run needs a tenth of this many steps.
const STEP_LIMIT: usize = 2_000_000;
/// More than the largest change takes.
const ONE_ROW: usize = 256;

enum Order {
    Run(Job, VecDeque<Operation>),
    RollBack(Serial),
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
    probe: Option<(Serial, usize, Vec<usize>)>,
    now: Duration,
}

pub struct World {
    rng: Rng,
    history: History,
    limits: Limits,
    target: Target,
    /// The commits that the target would or might have after a crash. The first is durable.
    commits: Vec<Lsn>,
    confirmed: Lsn,
    holds_poison: bool,
    was_blocked: bool,
    suspect: Option<Lsn>,
    crashes_left: u32,
    totals: Counters,
}

impl World {
    pub fn new(seed: u64) -> Self {
        let mut rng = Rng::with_seed(seed);
        let (length, is_poisoned) = (rng.usize(1..150), rng.u8(..5) == 0);
        let history = History::generate(&mut rng, length, is_poisoned);
        let limits = Limits {
            writers: [1, 2, 4, 8][rng.usize(..4)],
            batch_bytes: [600, 3000, 30_000][rng.usize(..3)],
        };
        let (target, crashes_left) = (Target::new(&history.initial, 0), rng.u32(..4));
        let (commits, confirmed, totals) = (vec![Lsn(100)], Lsn(100), Counters::default());
        Self {
            rng,
            history,
            limits,
            target,
            commits,
            confirmed,
            holds_poison: is_poisoned,
            was_blocked: false,
            suspect: None,
            crashes_left,
            totals,
        }
    }

    /// Returns what the engine counted, and whether a real conflict blocked it.
    pub fn run(mut self) -> (Counters, bool) {
        let mut session = self.connect();
        for _ in 0..STEP_LIMIT {
            if self.confirmed == self.history.end {
                assert_eq!(self.target.state(), *self.history.state_at(self.confirmed));
                self.totals += session.engine.counters();
                return (self.totals, self.was_blocked);
            }
            let halt = self.step(&mut session);
            let crashes = self.crashes_left > 0 && self.rng.u16(..1500) == 0;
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
                }
                self.totals += session.engine.counters();
                session = self.connect();
            }
        }
        panic!("the run does not finish");
    }

    fn progress(&self) -> Lsn {
        self.commits[self.commits.len() - 1]
    }

    /// Every commit was checked against this, so it also is what a restarted target holds.
    fn expected(&self) -> State {
        let mut state = self.history.state_at(self.progress()).clone();
        state[PLAIN].extend(self.holds_poison.then_some(POISON));
        state
    }

    fn connect(&mut self) -> Session {
        let position = self.progress();
        assert!(self.confirmed <= position, "the slot is past the target");
        self.commits = vec![position];
        self.target = Target::new(&self.expected(), self.limits.writers);
        let mut engine = Engine::new(self.limits, source::rules(), position);
        if let Some(commit) = self.suspect.filter(|&commit| commit >= position) {
            engine.replay_through(commit);
            engine.stop_at(commit.next());
        }
        let writers = (0..self.limits.writers).map(|_| Writer::default()).collect();
        Session {
            engine,
            frames: self.history.frames_from(position, &mut self.rng),
            writers,
            probe: None,
            now: Duration::ZERO,
        }
    }

    fn halted(&mut self, halt: Halt) {
        match halt {
            Halt::Reached => {
                assert_eq!(self.commits.len(), 1, "the stream ended before its last commit was durable")
            }
            Halt::Refused { commit, in_order, .. } => {
                self.suspect = Some(commit);
                if in_order {
                    assert!(
                        self.holds_poison && self.history.poisoned == Some(commit),
                        "a false conflict at {commit}"
                    );
                    assert_eq!(
                        self.history.state_at(self.progress()),
                        self.history.state_at(commit),
                        "earlier work is missing"
                    );
                    (self.holds_poison, self.was_blocked) = (false, true);
                }
            }
            other => panic!("unexpected {other:?}"),
        }
    }

    fn step(&mut self, session: &mut Session) -> Option<Halt> {
        session.now += Duration::from_micros(self.rng.u64(..400));
        let writer = self.rng.usize(..session.writers.len());
        match self.rng.u8(..20) {
            0..4 => self.feed(session),
            4..15 => (0..self.rng.usize(1..30)).for_each(|_| self.work(session, writer)),
            15..19 => session.writers[writer]
                .answers
                .pop_front()
                .into_iter()
                .for_each(|event| session.engine.handle(event, session.now)),
            _ => {
                if let Some((serial, writer, later)) = session.probe.take() {
                    let obstructed = blockers(&session.writers, writer).any(|holder| later.contains(&holder));
                    session.engine.handle(Event::Probed { serial, obstructed }, session.now);
                }
            }
        }
        let bound = Limits::batches_held(self.limits.writers) * self.limits.batch_bytes + ONE_ROW;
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
                Action::Probe { serial, writer, later } => session.probe = Some((serial, writer, later)),
                Action::Confirm(position) => {
                    assert!(
                        position.get() <= self.commits[0],
                        "a position was confirmed before it was durable"
                    );
                    self.confirmed = self.confirmed.max(position.get());
                }
                Action::Stop(halt) => return Some(halt),
            }
        }
        assert!(session.engine.deadline() > session.now, "the daemon would spin");
        None
    }

    fn feed(&mut self, session: &mut Session) {
        for _ in 0..self.rng.usize(..40) {
            if let Some(frame) = session.frames.pop_front_if(|_| session.engine.wants_input()) {
                session.engine.receive(&frame, &mut Schema);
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
        let failure = |operation: Option<&Operation>, clashes: bool| {
            let clash = operation.filter(|_| clashes).map(|operation| Arc::clone(&operation.table));
            Err(Box::new(Failure {
                commit: operation.and_then(|it| it.commit),
                clash,
                transient: false,
                problem: Problem::default(),
            }))
        };
        let (serial, outcome, commits) = match writer.orders.front_mut() {
            None => return,
            Some(Order::RollBack(serial)) => (*serial, Ok(Duration::ZERO), Some(false)),
            Some(Order::Run(job, _)) if !job.begins && !writer.is_open => {
                (job.serial, failure(None, false), None)
            }
            Some(Order::Run(job, operations)) => {
                writer.is_open = true;
                match operations.front().map(|operation| (self.target.perform(number, operation), operation))
                {
                    Some((Ok(()), _)) => return drop(operations.pop_front()),
                    Some((Err(Snag::WaitsFor(holder)), _)) if !is_deadlocked && !is_cancelled => {
                        return writer.waits_for = Some(holder);
                    }
                    Some((Err(snag), operation)) => {
                        (job.serial, failure(Some(operation), matches!(snag, Snag::Clash)), Some(false))
                    }
                    None => (
                        job.serial,
                        Ok(Duration::from_micros(self.rng.u64(..100_000))),
                        job.advance.map(|_| true),
                    ),
                }
            }
        };
        let order = writer.orders.pop_front();
        writer.answers.push_back(Event::Finished { writer: number, serial, outcome });
        let Some(commits) = commits else { return };
        writer.is_open = false;
        self.target.end(number, commits);
        session
            .writers
            .iter_mut()
            .filter(|other| other.waits_for == Some(number))
            .for_each(|other| other.waits_for = None);
        if let (true, Some(Order::Run(Job { advance: Some(advance), .. }, _))) = (commits, order) {
            assert_eq!(advance.from, self.progress(), "a batch committed out of turn");
            assert!(
                !self.history.transactions.iter().any(|it| it.commit < advance.to && advance.to < it.end)
            );
            assert!(
                !self.holds_poison || self.history.poisoned >= Some(advance.to),
                "a conflict passed in silence"
            );
            self.commits.drain(..if advance.durable { self.commits.len() } else { 0 });
            self.commits.push(advance.to);
            assert_eq!(
                self.target.state(),
                self.expected(),
                "the target is not the source at {}",
                advance.to
            );
        }
    }
}

/// The writers that one waits for, directly or not.
fn blockers(writers: &[Writer], writer: usize) -> impl Iterator<Item = usize> {
    std::iter::successors(writers[writer].waits_for, |&holder| writers[holder].waits_for).take(writers.len())
}
