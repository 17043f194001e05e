//! A connection that runs jobs, on a thread of its own.

use std::time::{Duration, Instant};

use pgbraid_core::Problem;
use pgbraid_core::assemble::MAX_RECORDED;
use pgbraid_core::change::Step;
use pgbraid_core::encode::encode;
use pgbraid_core::engine::{Failure, Job};
use pgbraid_core::sql::literal;
use pgbraid_pq::Interrupt;

use super::closing::{Closing, command, overtake};
use super::origin;
use super::ownership::{self, Claim};
use super::pipeline::{Pipeline, Prepared, Purpose, Stop};
use super::session::{Span, Target, use_own_formats};
use super::state::{Lane, Subscription};
use crate::db::Db;
use crate::error::Result;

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
pub struct Crew<'a> {
    pub target: &'a Target,
    pub subscription: &'a Subscription,
    pub lane: Lane,
    pub claim: Claim,
}

pub struct Writer<'a> {
    crew: Crew<'a>,
    db: Db,
    cancel: Interrupt,
    prepared: Prepared,
    is_open: bool,
    /// Conflicts and skipped changes recorded by the open transaction.
    recorded: usize,
}

impl<'a> Writer<'a> {
    /// Connects. While `cancel` is raised, a statement that takes long is cancelled.
    pub fn connect(crew: Crew<'a>, number: usize, interrupt: &Interrupt, cancel: Interrupt) -> Result<Self> {
        let name = &crew.subscription.name;
        let kind = if crew.lane == Lane::Main { "writer" } else { "helper" };
        let mut db = crew.target.connect(&format!("{kind} {} {name}", number + 1), interrupt)?;
        db.set(&[&PLANNING[..], &[("synchronous_commit", "off"), ("pgbraid.subscription", name)]].concat())?;
        use_own_formats(&mut db, Span::Session)?;
        ownership::join_crew(&mut db, name, crew.lane)?;
        origin::assume(&mut db, crew.subscription)?;
        if crew.subscription.peer.is_some() {
            db.execute(YIELDING)?;
        }
        db.connection.cancel_on(cancel.clone());
        Ok(Self { crew, db, cancel, prepared: Prepared::default(), is_open: false, recorded: 0 })
    }

    pub fn pid(&self) -> i32 {
        self.db.pid
    }

    /// Runs a job. If the target refuses it, the transaction is rolled back.
    pub fn run(&mut self, job: &Job) -> Result<Result<Duration, Box<Failure>>> {
        let may_repeat = self.crew.subscription.peer.is_some() && job.begins && !job.is_lone;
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
        if !job.begins && !self.is_open {
            return Ok(Err(failure(Problem::new("an earlier part of the transaction failed"), true)));
        }
        // That would bring back deferred triggers which have been fired as their owner.
        if job.returns_to.is_some() && self.prepared.transaction.owner.is_some() {
            return self.roll_back().map(|()| {
                Err(failure(Problem::new("a table owner's code has run in the transaction"), true))
            });
        }
        let started = Instant::now();
        self.is_open = true;
        let crew = self.crew;
        let closing = job.advance.map(|advance| Closing { crew: &crew, advance, close: &job.close });
        match self.send(job, closing.as_ref()) {
            Ok(()) => {
                self.is_open = job.advance.is_none() && job.overtakes.is_none();
                if !self.is_open {
                    self.prepared.committed();
                }
                // In a group conflicts are routine.
                if !self.is_open && self.recorded > 0 && crew.subscription.peer.is_none() {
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
        if job.begins {
            pipeline.enable_before_begin(
                job.steps.iter().flat_map(Step::tables).filter_map(|table| table.access.role()),
            )?;
            closing.map_or(Ok(()), |closing| closing.finish_prepared(&mut pipeline))?;
            command(&mut pipeline, "BEGIN", Purpose::Control)?;
            if job.is_lone {
                command(&mut pipeline, "SET LOCAL lock_timeout = 10", Purpose::Control)?;
            }
            // Under the role `replica` deferrable keys are not checked at all. Without it, a source
            // statement that shifts such a key is legal only as a whole.
            if !self.crew.target.is_replica {
                pipeline.plain("SET CONSTRAINTS ALL DEFERRED", Purpose::Control)?;
            }
        }
        if let Some(number) = job.returns_to {
            pipeline.plain(&format!("ROLLBACK TO s{number}"), Purpose::Control)?;
            pipeline.forget_locks();
        }
        if let Some(number) = job.savepoint {
            pipeline.plain(&format!("SAVEPOINT s{number}"), Purpose::Control)?;
        }
        for step in &job.steps {
            encode(step, job.resolves, &mut |statement, subject| pipeline.apply(statement, subject))?;
        }
        if job.resolves && self.crew.subscription.peer.is_none() {
            pipeline.sync()?;
            if pipeline.recorded > 0 {
                pipeline.plain(&forget_old_conflicts(&self.crew), Purpose::Control)?;
            }
        }
        if job.overtakes.is_some() || closing.is_some() {
            pipeline.settle()?;
        }
        if let Some(stretch) = &job.overtakes {
            overtake(&mut pipeline, &self.crew, stretch)?;
        }
        if let Some(closing) = closing.filter(|_| job.passes_overtaken) {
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

fn forget_old_conflicts(crew: &Crew<'_>) -> String {
    let ours = format!("FROM pgbraid.conflict WHERE subscription = {}", literal(&crew.subscription.name));
    format!("DELETE {ours} AND id <= (SELECT id {ours} ORDER BY id DESC OFFSET {MAX_RECORDED} LIMIT 1)")
}
