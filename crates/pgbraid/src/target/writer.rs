//! A connection that runs jobs, on a thread of its own.

use std::time::{Duration, Instant};

use pgbraid_core::assemble::MAX_RECORDED;
use pgbraid_core::encode::{Value, encode};
use pgbraid_core::engine::{Failure, Job};
use pgbraid_core::progress::Advance;
use pgbraid_core::sql::literal;
use pgbraid_pq::Interrupt;

use super::ownership::{self, Claim};
use super::pipeline::{Key, Pipeline, Prepared, Purpose, Stop};
use super::session::Target;
use super::state::Lane;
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
pub struct Crew<'a> {
    pub target: &'a Target,
    pub subscription: &'a str,
    pub lane: Lane,
    pub claim: Claim,
}

pub struct Writer<'a> {
    crew: &'a Crew<'a>,
    db: Db,
    prepared: Prepared,
    is_open: bool,
    /// Conflicts and skipped changes recorded by the open transaction.
    recorded: usize,
}

impl<'a> Writer<'a> {
    /// Connects. While `cancel` is raised, a statement that takes long is cancelled.
    pub fn connect(
        crew: &'a Crew<'a>,
        number: usize,
        interrupt: &Interrupt,
        cancel: Interrupt,
    ) -> Result<Self> {
        let kind = if crew.lane == Lane::Main { "writer" } else { "helper" };
        let mut db =
            crew.target.connect(&format!("{kind} {} {}", number + 1, crew.subscription), interrupt)?;
        db.set(
            &[&PLANNING[..], &[("synchronous_commit", "off"), ("pgbraid.subscription", crew.subscription)]]
                .concat(),
        )?;
        ownership::join_crew(&mut db, crew.subscription, crew.lane)?;
        db.connection.cancel_on(cancel);
        Ok(Self { crew, db, prepared: Prepared::default(), is_open: false, recorded: 0 })
    }

    pub fn pid(&self) -> i32 {
        self.db.connection.backend_pid()
    }

    /// Runs a job. If the target refuses it, the transaction is rolled back.
    pub fn run(&mut self, job: &Job) -> Result<Result<Duration, Box<Failure>>> {
        if !job.begins && !self.is_open {
            let problem = pgbraid_core::Problem::new("an earlier part of the transaction failed");
            return Ok(Err(Box::new(Failure { commit: None, clash: None, transient: true, problem })));
        }
        let started = Instant::now();
        self.is_open = true;
        match self.send(job) {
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

    fn send(&mut self, job: &Job) -> Result<(), Stop> {
        let mut pipeline = Pipeline::new(&mut self.db, &mut self.prepared);
        if job.begins {
            pipeline.prepared(&Key::Fixed("begin"), || "BEGIN".into(), Vec::new(), Purpose::Control)?;
            // Under the role `replica` deferrable keys are not checked at all. Without it, a source
            // statement that shifts such a key is legal only as a whole.
            if !self.crew.target.is_replica {
                pipeline.plain("SET CONSTRAINTS ALL DEFERRED", Purpose::Control)?;
            }
        }
        for step in &job.steps {
            encode(step, job.resolves, &mut |statement, subject| pipeline.apply(statement, subject))?;
        }
        if job.resolves {
            pipeline.sync()?;
            if pipeline.recorded > 0 {
                pipeline.plain(&forget_old_conflicts(self.crew), Purpose::Control)?;
            }
        }
        if let Some(Advance { from, to, durable }) = job.advance {
            let level = if durable { &self.crew.target.durable } else { "off" };
            let values = vec![Value::text(from), Value::text(to), Value::text(level)];
            pipeline.prepared(&Key::Fixed("advance"), || advance(self.crew), values, Purpose::Advance)?;
            pipeline.prepared(&Key::Fixed("commit"), || "COMMIT".into(), Vec::new(), Purpose::Commit)?;
        }
        pipeline.sync()?;
        self.recorded += pipeline.recorded;
        Ok(())
    }
}

/// Moves the progress row from `$1` to `$2` or raises, and sets how the commit waits to `$3`.
fn advance(crew: &Crew<'_>) -> String {
    format!(
        "WITH c AS (UPDATE pgbraid.progress SET lsn = $2::pg_lsn
                    WHERE subscription = {} AND lane = '{}' AND epoch = {} AND lsn = $1::pg_lsn
                    RETURNING set_config('synchronous_commit', $3, true))
         SELECT pgbraid.miscount(count(*), 1) FROM c HAVING count(*) <> 1",
        literal(crew.subscription),
        crew.lane.word(),
        crew.claim.epoch,
    )
}

fn forget_old_conflicts(crew: &Crew<'_>) -> String {
    let ours = format!("FROM pgbraid.conflict WHERE subscription = {}", literal(crew.subscription));
    format!("DELETE {ours} AND id <= (SELECT id {ours} ORDER BY id DESC OFFSET {MAX_RECORDED} LIMIT 1)")
}
