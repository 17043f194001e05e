//! A connection that runs jobs, on a thread of its own.

use std::time::{Duration, Instant};

use pgbraid_core::Problem;
use pgbraid_core::apply::{Failure, Job, JobEnd, JobStart, MAX_RECORDED, Step};
use pgbraid_core::statement::encode;
use pgbraid_core::text::literal;
use pgbraid_pq::Interrupt;

use super::commit::{Closing, command, overtake};
use super::pipeline::{Pipeline, Prepared, Purpose, Stop};
use crate::pg::{Db, Result, Span, Target, use_own_formats};
use crate::state::ownership::{self, ProgressEpoch};
use crate::state::{SlotKind, Subscription, origin};

/// Statements are planned once, perhaps while a table is empty, and must still use its index later.
const PLANNING: [(&str, &str); 7] = [
    ("plan_cache_mode", "force_generic_plan"),
    ("enable_seqscan", "off"),
    ("enable_bitmapscan", "off"),
    ("enable_hashjoin", "off"),
    ("enable_mergejoin", "off"),
    ("enable_memoize", "off"),
    ("max_parallel_workers_per_gather", "0"),
];

/// In a group the application writes the same rows. Of a deadlock with it, the writer must be the one to give up.
const YIELDING: &str = "SELECT set_config('lock_timeout', (setting::int / 4 + 1)::text, false) FROM pg_settings WHERE name = 'deadlock_timeout'";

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
    prepared: Prepared,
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
        db.set(&[&PLANNING[..], &[("synchronous_commit", "off"), ("pgbraid.subscription", name)]].concat())?;
        use_own_formats(&mut db, Span::Session)?;
        ownership::mark_writer_session(&mut db, name, context.slot)?;
        origin::assume(&mut db, context.subscription)?;
        if context.subscription.peer.is_some() {
            db.execute(YIELDING)?;
        }
        db.connection.cancel_on(cancel.clone());
        Ok(Self { context, db, cancel, prepared: Prepared::default(), is_open: false, recorded: 0 })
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

    /// The conflicts and skipped changes that it has committed since the last call.
    pub fn take_recorded(&mut self) -> u64 {
        if self.is_open { 0 } else { std::mem::take(&mut self.recorded) as u64 }
    }

    fn attempt(&mut self, job: &Job) -> Result<Result<Duration, Box<Failure>>> {
        if !job.start.begins() && !self.is_open {
            return Ok(Err(failure(Problem::new("an earlier part of the transaction failed"), true)));
        }
        // That would bring back deferred triggers which have been fired as their owner.
        if matches!(job.start, JobStart::RollBackTo(_)) && self.prepared.transaction.owner.is_some() {
            return self.roll_back().map(|()| {
                Err(failure(Problem::new("a table owner's code has run in the transaction"), true))
            });
        }
        let started = Instant::now();
        self.is_open = true;
        let context = self.context;
        let closing = match &job.end {
            JobEnd::Commit { update, end, .. } => {
                Some(Closing { context: &context, advance: *update, close: end })
            }
            JobEnd::StayOpen | JobEnd::CommitOutOfOrder(_) => None,
        };
        match self.send(job, closing.as_ref()) {
            Ok(()) => {
                self.is_open = job.end == JobEnd::StayOpen;
                if !self.is_open {
                    self.prepared.committed();
                }
                // In a group conflicts are routine.
                if !self.is_open && self.recorded > 0 && context.subscription.peer.is_none() {
                    let count = self.recorded;
                    tracing::warn!(
                        "resolved or skipped {count} change(s); the table pgbraid.conflict on the target lists them"
                    );
                }
                Ok(Ok(started.elapsed()))
            }
            Err(Stop::Refused(failure)) => self.roll_back().map(|()| Err(failure)),
            Err(Stop::Meddled) => {
                let problem = closing.as_ref().map(Closing::meddled).unwrap_or_default();
                self.roll_back().map(|()| Err(failure(problem, false)))
            }
            Err(Stop::Broken(error)) => Err(error),
        }
    }

    pub fn roll_back(&mut self) -> Result<()> {
        self.recorded = 0;
        if std::mem::take(&mut self.is_open) {
            self.db.execute(if self.prepared.rolled_back() {
                "ROLLBACK; DEALLOCATE ALL"
            } else {
                "ROLLBACK"
            })?;
        }
        Ok(())
    }

    fn send(&mut self, job: &Job, closing: Option<&Closing<'_>>) -> Result<(), Stop> {
        let mut pipeline = Pipeline::new(&mut self.db, &mut self.prepared);
        if job.start.begins() {
            pipeline.enable_before_begin(
                job.steps.iter().flat_map(Step::tables).filter_map(|table| table.access.role()),
            )?;
            closing.map_or(Ok(()), |closing| closing.finish_prepared(&mut pipeline))?;
            command(&mut pipeline, "BEGIN", Purpose::Control)?;
            if job.start == JobStart::BeginInline {
                command(&mut pipeline, "SET LOCAL lock_timeout = 10", Purpose::Control)?;
            }
            // Under the role `replica` deferrable keys are not checked at all. Without it, a source
            // statement that shifts such a key is legal only as a whole.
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
            pipeline.settle()?;
        }
        if let JobEnd::CommitOutOfOrder(stretch) = &job.end {
            overtake(&mut pipeline, &self.context, stretch)?;
        }
        if let Some(closing) =
            closing.filter(|_| matches!(job.end, JobEnd::Commit { passes_out_of_order: true, .. }))
        {
            closing.forget_overtaken(&mut pipeline)?;
        }
        closing.map_or(Ok(()), |closing| closing.end(&mut pipeline))?;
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
