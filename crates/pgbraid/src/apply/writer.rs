//! A writer: one connection to the target, which runs the engine's jobs.

use std::time::{Duration, Instant};

use pgbraid_core::Problem;
use pgbraid_core::apply::{Failure, Job, JobEnd, JobStart, MAX_RECORDED, Step};
use pgbraid_core::statement::encode;
use pgbraid_core::text::literal;
use pgbraid_pq::Interrupt;

use super::commit::{Commit, commit_out_of_order};
use super::pipeline::{JobError, Pipeline, Purpose, SessionState};
use crate::pg::{Db, Result, Span, Target, use_own_formats};
use crate::state::ownership::{self, ProgressEpoch};
use crate::state::{SlotKind, Subscription, origin};

/// Statements are planned once, perhaps while a table is empty, and must still use its index later.
const PLANNER_SETTINGS: [(&str, &str); 7] = [
    ("plan_cache_mode", "force_generic_plan"),
    ("enable_seqscan", "off"),
    ("enable_bitmapscan", "off"),
    ("enable_hashjoin", "off"),
    ("enable_mergejoin", "off"),
    ("enable_memoize", "off"),
    ("max_parallel_workers_per_gather", "0"),
];

/// In a group the application writes the same rows. In a deadlock with it, the writer must be the one that fails.
const SHORT_LOCK_TIMEOUT: &str = "SELECT set_config('lock_timeout', (setting::int / 4 + 1)::text, false) FROM pg_settings WHERE name = 'deadlock_timeout'";

/// What all the writers of one stream share.
#[derive(Clone, Copy)]
pub struct WriterContext<'a> {
    pub target: &'a Target,
    pub subscription: &'a Subscription,
    pub slot: SlotKind,
    pub epoch: ProgressEpoch,
}

pub struct Writer<'a> {
    context: WriterContext<'a>,
    db: Db,
    cancel: Interrupt,
    session: SessionState,
    is_open: bool,
    /// Conflicts and skipped changes recorded by the open transaction.
    recorded: usize,
}

impl<'a> Writer<'a> {
    /// Connects. While `cancel` is raised, a statement that takes long is cancelled.
    pub fn connect(
        context: WriterContext<'a>,
        number: usize,
        interrupt: &Interrupt,
        cancel: Interrupt,
    ) -> Result<Self> {
        let name = &context.subscription.name;
        let kind = if context.slot == SlotKind::Apply { "writer" } else { "tablesync writer" };
        let mut db = context.target.connect(&format!("{kind} {} {name}", number + 1), interrupt)?;
        let settings = [("synchronous_commit", "off"), ("pgbraid.subscription", name)];
        db.set(&[&PLANNER_SETTINGS[..], &settings].concat())?;
        use_own_formats(&mut db, Span::Session)?;
        ownership::mark_writer_session(&mut db, name, context.slot)?;
        origin::mark_session(&mut db, context.subscription)?;
        if context.subscription.peer.is_some() {
            db.execute(SHORT_LOCK_TIMEOUT)?;
        }
        db.connection.cancel_on(cancel.clone());
        Ok(Self { context, db, cancel, session: SessionState::default(), is_open: false, recorded: 0 })
    }

    pub fn pid(&self) -> i32 {
        self.db.pid
    }

    /// Runs a job. If the target refuses it, the transaction is rolled back.
    pub fn run(&mut self, job: &Job) -> Result<Result<Duration, Box<Failure>>> {
        let may_repeat = self.context.subscription.peer.is_some() && job.start == JobStart::Begin;
        loop {
            match self.attempt(job)? {
                Err(failure) if failure.transient && may_repeat && !self.cancel.is_raised() => {}
                outcome => return Ok(outcome),
            }
        }
    }

    /// The number of conflicts and skipped changes that the writer has committed since the last call.
    pub fn take_recorded(&mut self) -> u64 {
        if self.is_open { 0 } else { std::mem::take(&mut self.recorded) as u64 }
    }

    fn attempt(&mut self, job: &Job) -> Result<Result<Duration, Box<Failure>>> {
        if !job.start.begins() && !self.is_open {
            return Ok(Err(failure(Problem::new("an earlier part of the transaction failed"), true)));
        }
        // A rollback to a savepoint would queue again the deferred triggers that have been fired as their owner.
        if matches!(job.start, JobStart::RollBackTo(_)) && self.session.transaction.owner.is_some() {
            self.roll_back()?;
            return Ok(Err(failure(Problem::new("a table owner's code has run in the transaction"), true)));
        }
        let started = Instant::now();
        self.is_open = true;
        let context = self.context;
        let commit = match &job.end {
            JobEnd::Commit { update, end, .. } => Some(Commit { context: &context, update: *update, end }),
            JobEnd::StayOpen | JobEnd::CommitOutOfOrder(_) => None,
        };
        match self.send(job, commit.as_ref()) {
            Ok(()) => {
                self.is_open = job.end == JobEnd::StayOpen;
                if !self.is_open {
                    self.session.committed();
                }
                // In a group conflicts are normal, and are not logged.
                if !self.is_open && self.recorded > 0 && context.subscription.peer.is_none() {
                    let count = self.recorded;
                    tracing::warn!(
                        "resolved or skipped {count} change(s); the table pgbraid.conflict on the target lists them"
                    );
                }
                Ok(Ok(started.elapsed()))
            }
            Err(JobError::Refused(failure)) => self.roll_back().map(|()| Err(failure)),
            Err(JobError::FinishedExternally) => {
                let problem = commit.as_ref().map(Commit::finished_externally).unwrap_or_default();
                self.roll_back().map(|()| Err(failure(problem, false)))
            }
            Err(JobError::Broken(error)) => Err(error),
        }
    }

    pub fn roll_back(&mut self) -> Result<()> {
        self.recorded = 0;
        if std::mem::take(&mut self.is_open) {
            let sql = if self.session.rolled_back() { "ROLLBACK; DEALLOCATE ALL" } else { "ROLLBACK" };
            self.db.execute(sql)?;
        }
        Ok(())
    }

    fn send(&mut self, job: &Job, commit: Option<&Commit<'_>>) -> Result<(), JobError> {
        let mut pipeline = Pipeline::new(&mut self.db, &mut self.session);
        if job.start.begins() {
            let tables = job.steps.iter().flat_map(Step::tables);
            pipeline.enable_before_begin(tables.filter_map(|table| table.access.role()))?;
            if let Some(commit) = commit {
                commit.finish_prepared(&mut pipeline)?;
            }
            pipeline.command("BEGIN", Purpose::Control)?;
            if job.start == JobStart::BeginInline {
                pipeline.command("SET LOCAL lock_timeout = 10", Purpose::Control)?;
            }
            // With `session_replication_role = replica`, deferrable keys are not checked at all. Otherwise they must be
            // deferred, because a source statement that shifts such a key is valid only after its last row.
            if !self.context.target.is_replica {
                pipeline.plain("SET CONSTRAINTS ALL DEFERRED", Purpose::Control)?;
            }
        }
        if let JobStart::RollBackTo(number) = job.start {
            pipeline.plain(&format!("ROLLBACK TO s{number}"), Purpose::Control)?;
            pipeline.forget_locks();
        }
        if let Some(number) = job.savepoint {
            pipeline.plain(&format!("SAVEPOINT s{number}"), Purpose::Control)?;
        }
        for step in &job.steps {
            encode(step, job.resolves, &mut |statement, subject| pipeline.apply(statement, subject))?;
        }
        if job.resolves && self.context.subscription.peer.is_none() {
            pipeline.sync()?;
            if pipeline.recorded > 0 {
                pipeline.plain(&forget_old_conflicts(&self.context), Purpose::Control)?;
            }
        }
        if job.end != JobEnd::StayOpen {
            pipeline.fire_deferred_triggers()?;
        }
        if let JobEnd::CommitOutOfOrder(range) = &job.end {
            commit_out_of_order(&mut pipeline, &self.context, range)?;
        }
        if let Some(commit) = commit {
            if matches!(job.end, JobEnd::Commit { passes_out_of_order: true, .. }) {
                commit.forget_passed_ranges(&mut pipeline)?;
            }
            commit.send(&mut pipeline)?;
        }
        pipeline.sync()?;
        self.recorded += pipeline.recorded;
        Ok(())
    }
}

fn failure(problem: Problem, transient: bool) -> Box<Failure> {
    Box::new(Failure { transient, problem, ..Failure::default() })
}

fn forget_old_conflicts(context: &WriterContext<'_>) -> String {
    let ours = format!("FROM pgbraid.conflict WHERE subscription = {}", literal(&context.subscription.name));
    format!("DELETE {ours} AND id <= (SELECT id {ours} ORDER BY id DESC OFFSET {MAX_RECORDED} LIMIT 1)")
}
