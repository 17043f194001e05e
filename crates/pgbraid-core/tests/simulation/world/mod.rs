//! Plays the daemon's part: it starts streams as the restart rules say, and carries out the engine's actions in a random
//! order, with faults. It checks the promises at every commit and confirmation.

mod input;
mod promises;
mod writers;

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::ops::Range;
use std::time::Duration;

use fastrand::Rng;
use input::Input;
use pgbraid_core::Lsn;
use pgbraid_core::apply::{
    Action, Activity, BatchId, Counters, Engine, Event, JobStart, Limits, Lookup, Resume, Start, Step,
    StopReason,
};
use pgbraid_core::protocol::Xid;
use pgbraid_core::restart::{Next, RestartState, StreamRequest};
use writers::{Command, Writer};

use crate::schema::{self, PLAIN, POISON, TABLES};
use crate::source::{History, Profile};
use crate::spool::Memory;
use crate::target::{PREPARED, Target, operations};
use crate::wire;

/// No run needs a tenth of this many steps.
const STEP_LIMIT: usize = 2_000_000;
/// More than the largest change takes, with what a prepared transaction adds.
const ONE_ROW: usize = 512;
const MOST_WRITERS: usize = 8;
const START: Lsn = Lsn(100);

/// The paths that the seeds must take, beside those that the engine counts.
pub const PATHS: [&str; 24] = [
    "description by a writer",
    "restart before the record of a PREPARE",
    "restart before the record of a COMMIT PREPARED",
    "huge message",
    "commit inside a folded transaction",
    "restart inside a folded transaction",
    "walsender replaced",
    "writer added",
    "writer refused",
    "block",
    "resend",
    "wait for a prepared transaction",
    "rollback to a savepoint",
    "confirmation ahead",
    "padding",
    "hold",
    "restart behind commits",
    "invalidation",
    "group merge",
    "inline job",
    "nap",
    "bulk cancelled",
    "bulk lost",
    "source shutdown",
];

#[derive(Debug, Default)]
pub struct Tally {
    pub engine: Counters,
    pub paths: BTreeMap<&'static str, u64>,
}

impl Tally {
    pub fn merged_with(mut self, other: Self) -> Self {
        self.engine += other.engine;
        other.paths.into_iter().for_each(|(path, count)| *self.paths.entry(path).or_default() += count);
        self
    }
    fn count(&mut self, path: &'static str, is_taken: bool) {
        assert!(PATHS.contains(&path));
        *self.paths.entry(path).or_default() += u64::from(is_taken);
    }
}

/// One stream.
struct Session {
    engine: Engine,
    limits: Limits,
    input: Input,
    writers: Vec<Writer>,
    most_writers: usize,
    is_streaming: bool,
    awaits_sample: bool,
    deadlock_check: Option<(BatchId, usize)>,
    lookups: VecDeque<Lookup>,
    now: Duration,
}

impl Session {
    fn handle(&mut self, event: Event) {
        self.engine.handle(event, self.now);
        self.input.wake();
    }
}

/// The target after one commit.
#[derive(Clone)]
struct Commit {
    lsn: Lsn,
    allowed: Lsn,
    resume: Option<Resume>,
    /// What is committed beyond that LSN.
    out_of_order: Vec<Range<Lsn>>,
    /// The rows of `pgbraid.prepared`.
    recorded: BTreeSet<Xid>,
    /// One of them that has been committed since, and its `commit_end`.
    committed: Option<(Xid, Lsn)>,
    target: Target,
}

pub struct World<'a> {
    rng: Rng,
    history: History,
    is_group: bool,
    limits: Limits,
    wants_streaming: bool,
    wants_two_phase: bool,
    is_synchronous: bool,
    /// The source sends a frame only when the target is idle, as for one synchronous client.
    is_paced: bool,
    /// The daemon reads only when the engine's wait is over. Otherwise it reads at random moments.
    obeys_waits: bool,
    has_bad_disk: bool,
    target: Target,
    /// What the target would or might have after a crash. The first is durable.
    commits: Vec<Commit>,
    /// For each commit with changes, its LSN and what the row before it allowed.
    restorable: Vec<(Lsn, Lsn)>,
    confirmed: Lsn,
    two_phase_at: Option<Lsn>,
    restart: RestartState,
    holds_poison: bool,
    crashes_left: u32,
    /// The LSN before which the engine must stop.
    hold: Option<Lsn>,
    tally: &'a mut Tally,
}

impl<'a> World<'a> {
    pub fn new(seed: u64, tally: &'a mut Tally) -> Self {
        let mut rng = Rng::with_seed(seed);
        let (length, is_group, is_paced) = (rng.usize(1..150), rng.u8(..8) == 0, rng.u8(..4) == 0);
        let (is_poisoned, is_varied) = (!is_group && rng.u8(..5) == 0, !is_group && rng.u8(..4) > 0);
        let history = History::generate(
            &mut rng,
            length,
            Profile {
                is_poisoned,
                is_varied,
                has_quiet_runs: is_paced,
                is_group,
                has_ddl: !is_group && seed.is_multiple_of(4),
            },
        );
        let wants_two_phase = rng.bool();
        let writers = [1, 2, 4, 8][rng.usize(..4)];
        let limits = Limits {
            writers,
            max_writers: if rng.bool() { writers } else { MOST_WRITERS },
            batch_bytes: [600, 3000, 30_000][rng.usize(..3)],
            // Only the updates of a table with FULL identity are this long.
            huge_bytes: if rng.u8(..8) == 0 { 72 } else { usize::MAX },
            spool_bytes: if rng.u8(..8) == 0 { 2000 } else { 1 << 30 },
            speculates: rng.u8(..4) > 0,
            is_relaxed: !wants_two_phase && rng.u8(..3) > 0,
            bulk_after: Some(rng.usize(1..10)),
        };
        let mut state = promises::expected(&history, START, is_group);
        state[PLAIN].extend(is_poisoned.then_some(POISON));
        let target = Target::new(&state, MOST_WRITERS);
        Self {
            history,
            is_group,
            limits,
            wants_streaming: rng.u8(..3) > 0,
            wants_two_phase,
            is_synchronous: is_paced || rng.u8(..3) == 0,
            is_paced,
            obeys_waits: rng.u8(..4) == 0,
            has_bad_disk: rng.u8(..8) == 0,
            commits: vec![Commit {
                lsn: START,
                allowed: START,
                resume: None,
                out_of_order: Vec::new(),
                recorded: BTreeSet::new(),
                committed: None,
                target: target.clone(),
            }],
            target,
            restorable: Vec::new(),
            confirmed: START,
            two_phase_at: None,
            restart: RestartState::default(),
            holds_poison: is_poisoned,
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
                assert_eq!(
                    self.target.state(),
                    promises::expected(&self.history, self.confirmed, self.is_group)
                );
                return self.tally.engine += session.engine.counters();
            }
            let reason = self.step(&mut session);
            let odds = if self.newest().out_of_order.is_empty() { 1500 } else { 40 };
            let crashes = self.crashes_left > 0 && self.rng.u16(..odds) == 0;
            if reason.is_some() || crashes {
                reason.into_iter().for_each(|reason| self.after_stop(reason));
                if crashes {
                    self.crash();
                }
                self.tally.engine += session.engine.counters();
                session = self.connect();
            }
        }
        panic!("the run does not finish");
    }

    /// The daemon dies, perhaps with the target, and comes back with other options.
    fn crash(&mut self) {
        self.crashes_left -= 1;
        if self.rng.bool() {
            self.commits.truncate(self.rng.usize(1..=self.commits.len()));
        }
        self.restart = RestartState::default();
        self.wants_two_phase ^= self.rng.u8(..4) == 0;
        self.limits.is_relaxed = !self.wants_two_phase && self.rng.bool();
    }

    fn newest(&self) -> &Commit {
        &self.commits[self.commits.len() - 1]
    }

    /// Does what the daemon's `prepared::recover` does.
    fn recover_prepared(&mut self, last: &mut Commit) {
        for xid in last.target.prepared.clone().into_iter().filter(|xid| !last.recorded.contains(xid)) {
            last.target.end(PREPARED + xid as usize, false);
            self.tally.count("restart before the record of a PREPARE", true);
        }
        if let Some((xid, end)) = last.committed.take() {
            last.recorded.remove(&xid);
            (last.lsn, last.allowed) = (end, last.allowed.max(end));
            self.tally.count("restart before the record of a COMMIT PREPARED", true);
        }
    }

    fn connect(&mut self) -> Session {
        let mut last = self.commits.pop().unwrap();
        self.recover_prepared(&mut last);
        assert!(self.confirmed <= last.allowed, "the slot is past what the target allows");
        let (lsn, allowed) = (last.lsn.max(self.confirmed), last.allowed);
        self.target = last.target.disconnected();
        if !self.holds_poison {
            self.target.remove(POISON);
        }
        last.out_of_order.retain(|range| range.end > lsn);
        let out_of_order = last.out_of_order.clone();
        let plan = self.restart.plan(&StreamRequest {
            start: lsn,
            out_of_order: &out_of_order,
            wants_streaming: self.wants_streaming,
            wants_two_phase: self.wants_two_phase,
            is_group_link: self.is_group,
            ..StreamRequest::default()
        });
        let resume = last.resume.filter(|_| plan.pgoutput.two_phase);
        assert!(
            resume.is_none_or(|resume| self.confirmed <= resume.from),
            "the slot has passed a folded transaction"
        );
        self.tally.count("restart inside a folded transaction", resume.is_some());
        last.resume = resume;
        self.two_phase_at = plan.pgoutput.two_phase.then(|| self.two_phase_at.unwrap_or(lsn));
        for xid in self.target.prepared.clone().into_iter().filter(|_| !plan.pgoutput.two_phase) {
            self.target.end(PREPARED + xid as usize, false);
        }
        last.recorded.retain(|_| plan.pgoutput.two_phase);
        let prepared = last.recorded.iter().copied().collect();
        if out_of_order.is_empty() {
            assert_eq!(self.target.state(), self.expected(lsn), "a restart skips or repeats changes");
        }
        self.tally.count("restart behind commits", !out_of_order.is_empty());
        self.restorable.retain(|&(end, _)| end <= lsn);
        (last.lsn, last.target) = (lsn, self.target.clone());
        self.commits = vec![last];
        self.hold = None;

        let limits =
            Limits { bulk_after: self.limits.bulk_after.filter(|_| !plan.pgoutput.two_phase), ..self.limits };

        let mut start = Start {
            allowed,
            resume,
            prepared,
            out_of_order,
            replay_through: plan.replay_through,
            ..schema::start(lsn)
        };
        start.options.policy.merges = self.is_group;
        let mut engine = Engine::new(
            limits,
            start,
            Memory::new(limits.spool_bytes, self.has_bad_disk.then(|| self.rng.fork())),
        );
        engine.set_synchronous(self.is_synchronous);
        plan.stop_at.into_iter().for_each(|lsn| engine.stop_at(lsn));

        let late_before = Lsn(if self.rng.bool() { self.rng.u64(..2 * self.history.end.0) } else { 0 });
        let options = wire::Options {
            late_before,
            streaming: plan.pgoutput.streaming,
            two_phase_at: self.two_phase_at,
        };
        Session {
            engine,
            limits,
            input: Input::new(wire::frames(
                &self.history,
                resume.map_or(lsn, |it| it.from),
                options,
                &mut self.rng,
            )),
            writers: (0..limits.writers).map(|_| Writer::default()).collect(),
            most_writers: 0,
            is_streaming: plan.pgoutput.streaming,
            awaits_sample: false,
            deadlock_check: None,
            lookups: VecDeque::new(),
            now: Duration::ZERO,
        }
    }

    fn after_stop(&mut self, reason: StopReason) {
        assert!(
            !matches!(reason, StopReason::Reached) || self.commits.len() == 1,
            "the stream ended before its last flush"
        );
        self.tally.count("bulk lost", matches!(reason, StopReason::BulkInputLost));
        self.tally.count("source shutdown", matches!(reason, StopReason::SourceShutdown));
        match self.restart.after(reason) {
            Next::Restart | Next::Retry(_) => {}
            Next::Resend { commit, cause, without_two_phase } => {
                self.restart.resend_until(
                    Lsn(commit.0 + self.rng.u64(1..200)).min(self.history.end),
                    without_two_phase,
                );
                self.tally.count("resend", true);
                self.tally.count("wait for a prepared transaction", cause.contains("prepared"));
            }
            // The user deletes the row that is in the way.
            Next::Block { commit: Some(commit), .. } => {
                assert!(
                    self.holds_poison && self.history.poisoned == Some(commit),
                    "a false conflict at {commit}"
                );
                if self.newest().out_of_order.is_empty() {
                    assert_eq!(self.target.state(), self.expected(commit), "earlier work is missing");
                }
                self.holds_poison = false;
                self.tally.count("block", true);
            }
            other => panic!("unexpected {other:?}"),
        }
    }

    fn step(&mut self, session: &mut Session) -> Option<StopReason> {
        session.now += Duration::from_micros(self.rng.u64(..400));
        let writer = self.rng.usize(..session.writers.len());
        match self.rng.u16(..2002) / 100 {
            0..4 => self.read(session),
            4..15 => (0..self.rng.usize(1..30)).for_each(|_| self.work(session, writer)),
            15..19 => session.writers[writer]
                .answers
                .pop_front()
                .into_iter()
                .for_each(|event| session.handle(event)),
            19 => self.answer_queries(session),
            _ => self.disturb(session),
        }
        if self.hold == Some(session.engine.flushed()) {
            self.hold = None;
            self.tally.count("hold", true);
            session.engine.hold_at(None);
        }
        // Batches that were rolled back stay in memory when their writer goes.
        session.most_writers = session.most_writers.max(session.writers.len());
        let bound = Limits::batches_held(session.most_writers) * self.limits.batch_bytes + ONE_ROW;
        assert!(session.engine.held_bytes() <= bound, "memory is past its bound");

        while let Some(action) = session.engine.poll(session.now) {
            if let Some(reason) = self.perform(session, action) {
                return Some(reason);
            }
        }
        assert!(session.engine.deadline() > session.now, "the daemon would spin");
        self.start_waiting(session);
        None
    }

    fn perform(&mut self, session: &mut Session, action: Action) -> Option<StopReason> {
        match action {
            Action::Run { writer, job } => {
                assert!(session.writers[writer].commands.len() < 2, "jobs pile up");
                let replayed = job
                    .steps
                    .iter()
                    .filter_map(|step| if let Step::InOrder(changes) = step { Some(changes) } else { None });
                assert!(
                    replayed.flatten().map(|change| change.size()).sum::<usize>()
                        <= self.limits.batch_bytes + ONE_ROW
                );
                assert!(!session.writers[writer].is_refused, "a job for a writer that has no connection");
                self.tally.count("inline job", job.start == JobStart::BeginInline);
                self.tally
                    .count("group merge", job.steps.iter().any(|step| matches!(step, Step::Merge { .. })));
                let operations = operations(&job.steps, &mut self.rng);
                session.writers[writer].commands.push_back(Command::Run(job, operations));
            }
            Action::RollBack { writer, batch_id } => {
                session.writers[writer].commands.push_back(Command::RollBack(batch_id))
            }
            Action::FindBlockers { writer, batch_id } => session.deadlock_check = Some((batch_id, writer)),
            Action::LookUp(lookup) => session.lookups.push_back(lookup),
            Action::ResizePool { count, required } => {
                assert!(session.writers.iter().skip(count).all(Writer::is_idle), "a busy writer goes");
                session.writers.truncate(count);
                for number in session.writers.len()..count {
                    let mut writer = Writer::default();
                    writer.is_refused = number >= required && self.rng.u8(..8) == 0;
                    writer
                        .answers
                        .push_back(Event::Connected { writer: number, is_refused: writer.is_refused });
                    self.tally.count(
                        if writer.is_refused { "writer refused" } else { "writer added" },
                        number >= required,
                    );
                    session.writers.push(writer);
                }
            }
            Action::SampleWriters => session.awaits_sample = true,
            Action::ReplaceWalsender(from) => self.replace_walsender(session, from),
            Action::Confirm(lsn) => self.confirm(lsn.get()),
            Action::Pad(lsn) => {
                self.tally.count("padding", true);
                self.history.end = self.history.end.max(lsn.next());
                let frames = session.input.replacement.as_mut().unwrap_or(&mut session.input.frames);
                frames.push_back(wire::keepalive(self.history.end, false));
            }
            Action::StartBulk { received, .. } => self.start_bulk(session, received),
            Action::CancelBulk => {
                session.input.bulk = None;
                self.tally.count("bulk cancelled", true);
            }
            Action::CloseWalsender => self.tally.count("huge message", true),
            Action::CloseSourceConnections | Action::ForgetSchema => {}
            Action::ReadPeer(_) => unreachable!("the history has no dependencies"),
            Action::Stop(reason) => return Some(reason),
        }
        None
    }

    fn answer_queries(&mut self, session: &mut Session) {
        if let Some((batch_id, writer)) = session.deadlock_check.take() {
            session
                .handle(Event::Blockers { batch_id, blockers: writers::blockers(&session.writers, writer) });
        }
        if std::mem::take(&mut session.awaits_sample) {
            let activity =
                Activity { active: 8, reading: self.rng.usize(..=8), free_connections: self.rng.usize(..40) };
            session.handle(Event::Sampled(Some(activity)));
        }
        if let Some(frames) = session.input.replacement.take() {
            session.input.frames = frames;
            session.handle(Event::WalsenderReplaced);
            self.tally.count("walsender replaced", true);
        }
        match session.lookups.pop_front() {
            Some(_) if self.rng.u8(..100) == 0 => session.handle(Event::QueryFailed),
            Some(Lookup::Relation { relation, .. }) => {
                session.handle(schema::describe(&relation, self.is_group, self.target.schema_version(None)))
            }
            Some(Lookup::RolledBack(mut subxids)) => {
                subxids.retain(|subxid| self.history.rolled_back.contains(subxid));
                session.handle(Event::RolledBack(Some(subxids).filter(|_| self.rng.u8(..50) > 0)));
            }
            None => {}
        }
    }

    /// Does what an operator might.
    fn disturb(&mut self, session: &mut Session) {
        match self.rng.u8(..13) {
            0..2 => {
                self.is_synchronous ^= true;
                session.engine.set_synchronous(self.is_synchronous);
            }
            // Asking for a writer that the target has refused would end the stream.
            2..4 if !session.writers.iter().any(|writer| writer.is_refused) => {
                self.limits.writers = self.rng.usize(1..=MOST_WRITERS);
                session.limits.writers = self.limits.writers;
                session.engine.set_limits(session.limits);
            }
            4..7 if session.input.bulk.is_none() && !session.engine.reads_only_bulk() => {
                // The engine has seen nothing beyond the frames that are left.
                let unsent = self
                    .history
                    .transactions
                    .iter()
                    .rev()
                    .take(wire::commits_in(&session.input.frames).saturating_sub(1));
                self.hold = self.hold.or(self.rng.choice(unsent.map(|it| it.commit).collect::<Vec<_>>()));
                session.engine.hold_at(self.hold);
            }
            2..12 => {
                session.handle(Event::Invalidated(self.rng.u32(..TABLES as u32)));
                self.tally.count("invalidation", true);
            }
            // The source begins to shut down, and the target stalls.
            _ => {
                session.engine.set_source_shutting_down(true, session.now);
                session.now += Duration::from_secs(3);
            }
        }
    }
}
