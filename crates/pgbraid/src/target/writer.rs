//! A connection that runs jobs, on a thread of its own.

use std::time::{Duration, Instant};

use pgbraid_core::Problem;
use pgbraid_core::assemble::MAX_RECORDED;
use pgbraid_core::encode::encode;
use pgbraid_core::engine::{Failure, Job};
use pgbraid_core::sql::literal;
use pgbraid_pq::Interrupt;

use super::closing::{Closing, command};
use super::ownership::{self, Claim};
use super::pipeline::{Pipeline, Prepared, Purpose, Stop};
use super::session::Target;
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
        ownership::join_crew(&mut db, name, crew.lane)?;
        db.connection.cancel_on(cancel);
        Ok(Self { crew, db, prepared: Prepared::default(), is_open: false, recorded: 0 })
    }

    pub fn pid(&self) -> i32 {
        self.db.pid
    }

    /// Runs a job. If the target refuses it, the transaction is rolled back.
    pub fn run(&mut self, job: &Job) -> Result<Result<Duration, Box<Failure>>> {
        if !job.begins && !self.is_open {
            return Ok(Err(failure(Problem::new("an earlier part of the transaction failed"), true)));
        }
        let started = Instant::now();
        self.is_open = true;
        let crew = self.crew;
        let closing = job.advance.map(|advance| Closing { crew: &crew, advance, close: &job.close });
        match self.send(job, closing.as_ref()) {
            Ok(()) => {
                self.is_open = job.advance.is_none();
                if !self.is_open && self.recorded > 0 {
                    let count = std::mem::take(&mut self.recorded);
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
            self.db.execute("ROLLBACK")?;
        }
        Ok(())
    }

    fn send(&mut self, job: &Job, closing: Option<&Closing<'_>>) -> Result<(), Stop> {
        let mut pipeline = Pipeline::new(&mut self.db, &mut self.prepared);
        if job.begins {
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
        }
        if let Some(number) = job.savepoint {
            pipeline.plain(&format!("SAVEPOINT s{number}"), Purpose::Control)?;
        }
        for step in &job.steps {
            encode(step, job.resolves, &mut |statement, subject| pipeline.apply(statement, subject))?;
        }
        if job.resolves {
            pipeline.sync()?;
            if pipeline.recorded > 0 {
                pipeline.plain(&forget_old_conflicts(&self.crew), Purpose::Control)?;
            }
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
