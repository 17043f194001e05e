//! A writer: one connection to the target, which runs the engine's jobs.

use std::os::fd::OwnedFd;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::{Duration, Instant};

use crossbeam_channel::Sender;
use parking_lot::Mutex;
use pgbraid_core::apply::read_ahead::{ReadTask, is_worth_reading_ahead};
use pgbraid_core::apply::{Description, Failure, Job, JobEnd, JobStart, MANY_STEPS, MAX_RECORDED, Step};
use pgbraid_core::ddl::Ddl;
use pgbraid_core::protocol::Relation;
use pgbraid_core::statement::{Method, Statement, Subject, encode, encode_as_arrays};
use pgbraid_core::text::literal;
use pgbraid_core::{Lsn, Problem};
use pgbraid_pq::Interrupt;

use super::commit::{self, Commit, ProgressRow};
use super::link::LinkWriter;
use super::pipeline::{InFlight, JobError, Pipeline, Purpose, SessionState};
use super::read_ahead;
use crate::ddl::{self, Replay};
use crate::pg::{Db, Error, Result, Span, Target, use_own_formats};
use crate::state::ownership::{self, ProgressEpoch};
use crate::state::peers::Link;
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

/// DDL needs the usual plans, to check a foreign key or to fill a materialized view.
fn with_usual_plans<T, E: From<Error>>(
    db: &mut Db,
    work: impl FnOnce(&mut Db) -> Result<T, E>,
) -> Result<T, E> {
    db.with_settings(&PLANNER_SETTINGS.map(|(name, _)| (name, None)), work)
}

/// What all the writers of one stream share.
#[derive(Clone, Copy)]
pub struct WriterContext<'a> {
    pub target: &'a Target,
    pub subscription: &'a Subscription,
    pub slot: SlotKind,
    pub epoch: ProgressEpoch,
    pub progress_row: &'a Mutex<ProgressRow>,
    /// The queue from which idle writers take rows to read ahead.
    pub reads: &'a Sender<ReadTask>,
    /// Set if the stream follows the schema.
    pub replay: Option<&'a Replay<'a>>,
    /// Raised after each transaction with DDL.
    pub schema_version: &'a AtomicU64,
    /// Set if the stream links two nodes of a group.
    pub link: Option<Link>,
}

/// What has become of a job that was sent inline.
pub enum Inline {
    Running,
    Done,
    /// The job has to be run again, after a rollback.
    Failed,
}

pub struct Writer<'a> {
    context: WriterContext<'a>,
    db: Db,
    cancel: Interrupt,
    session: SessionState,
    is_open: bool,
    /// Conflicts and skipped changes recorded by the open transaction.
    recorded: usize,
    in_flight: Option<InFlight>,
    /// When the writer last found that the target has to read rows from its disk.
    slow_at: Option<Instant>,
    link: Option<LinkWriter>,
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
        let origin = origin::mark_session(&mut db, context.subscription)?;
        let link =
            context.link.zip(origin).map(|(link, origin)| LinkWriter::start(&mut db, name, link, origin));
        let link = link.transpose()?;
        db.connection.cancel_on(cancel.clone());
        Ok(Self {
            context,
            db,
            cancel,
            session: SessionState::default(),
            is_open: false,
            recorded: 0,
            in_flight: None,
            slow_at: None,
            link,
        })
    }

    pub fn pid(&self) -> i32 {
        self.db.pid
    }

    pub fn is_pooled(&self) -> bool {
        self.db.pid != self.db.connection.backend_pid()
    }

    /// Whether the writer is in a transaction.
    pub fn is_open(&self) -> bool {
        self.is_open
    }

    /// A second handle of the socket, on which the leader can wait without holding the writer.
    pub fn socket(&self) -> Result<OwnedFd> {
        Ok(self.db.connection.socket().map_err(|error| self.db.error(error))?.try_clone_to_owned()?)
    }

    /// Sends a job that starts with [`JobStart::BeginInline`], and does not wait. Call [`Self::poll_inline`] next.
    pub fn send_inline(&mut self, job: &Job) -> Result<()> {
        self.is_open = true;
        let method = self.link.as_ref().map_or(Method::Usual, LinkWriter::optimistic);
        match self.queue(job, method, true).and_then(Pipeline::send_off) {
            Ok(in_flight) => self.in_flight = Some(in_flight),
            Err(JobError::Broken(error)) => return Err(error),
            Err(_) => unreachable!("an inline job reads no answer before it is sent"),
        }
        Ok(())
    }

    pub fn poll_inline(&mut self) -> Result<Inline> {
        let in_flight = self.in_flight.as_mut().expect("a job was sent inline");
        if !in_flight.poll(&mut self.db, &mut self.session)? {
            return Ok(Inline::Running);
        }
        let Some(done) = self.in_flight.take().filter(|it| !it.has_failed) else {
            self.link.iter_mut().for_each(LinkWriter::note_failure);
            return Ok(Inline::Failed);
        };
        (self.is_open, self.context.progress_row.lock().ctid) = (false, done.progress_ctid);
        self.session.committed();
        Ok(Inline::Done)
    }

    /// Returns whether the rows were read. The writer must not be in a transaction.
    pub fn read_ahead(&mut self, task: &ReadTask) -> Result<bool> {
        match read_ahead::read(&mut Pipeline::new(&mut self.db, &mut self.session), task) {
            Err(JobError::Broken(error)) => Err(error),
            outcome => Ok(outcome.is_ok()),
        }
    }

    /// Runs a job. If the target refuses it, the transaction is rolled back.
    pub fn run(&mut self, job: &Job) -> Result<Result<Duration, Box<Failure>>> {
        if let Some(method) =
            self.link.as_ref().filter(|it| it.tries_optimistic(job)).map(LinkWriter::optimistic)
        {
            match self.attempt(job, method)? {
                Err(_) if !self.cancel.is_raised() => self.link.iter_mut().for_each(LinkWriter::note_failure),
                outcome => return Ok(outcome),
            }
        }
        let may_repeat = self.link.is_some() && job.start.begins();
        let mut pauses = may_repeat.then(LinkWriter::pauses).into_iter().flatten();
        loop {
            match self.attempt(job, if job.resolves { Method::Replay } else { Method::Usual })? {
                Err(failure)
                    if failure.transient && pauses.next().is_some_and(|it| self.cancel.sleep(it).is_ok()) => {
                }
                outcome => return Ok(outcome),
            }
        }
    }

    /// Describes a table as the open transaction sees it.
    pub fn describe(&mut self, relation: &Relation) -> Result<Description> {
        with_usual_plans(&mut self.db, |db| ddl::describe(db, &self.context.subscription.name, relation))
    }

    /// The number of conflicts and skipped changes that the writer has committed since the last call.
    pub fn take_recorded(&mut self) -> u64 {
        if self.is_open { 0 } else { std::mem::take(&mut self.recorded) as u64 }
    }

    fn attempt(&mut self, job: &Job, method: Method) -> Result<Result<Duration, Box<Failure>>> {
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
        let answered = self
            .queue(job, method, false)
            .and_then(|mut pipeline| pipeline.sync().map(|()| (pipeline.recorded, pipeline.progress_ctid)));
        match answered {
            Ok((recorded, ctid)) => {
                self.recorded += recorded;
                if ctid.is_some() {
                    context.progress_row.lock().ctid = ctid;
                }
                self.is_open = job.end == JobEnd::StayOpen;
                if !self.is_open {
                    self.session.committed();
                }
                // In a group conflicts are normal, and are not logged.
                if !self.is_open && self.recorded > 0 && context.link.is_none() {
                    let count = self.recorded;
                    tracing::warn!(
                        "resolved or skipped {count} change(s); the table pgbraid.conflict on the target lists them"
                    );
                }
                Ok(Ok(started.elapsed()))
            }
            Err(JobError::Refused(failure)) => self.roll_back().map(|()| Err(failure)),
            Err(JobError::FinishedExternally) => {
                let problem =
                    Commit::of(job, &context).map(|it| it.finished_externally()).unwrap_or_default();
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

    /// Queues the job's statements. Some jobs need answers on the way.
    fn queue<'job>(
        &mut self,
        job: &'job Job,
        method: Method,
        is_inline: bool,
    ) -> Result<Pipeline<'_, 'job>, JobError> {
        let (mut pipeline, commit) =
            (Pipeline::new(&mut self.db, &mut self.session), Commit::of(job, &self.context));
        pipeline.is_inline = is_inline;
        // One pipeline is one transaction even without BEGIN, but SET CONSTRAINTS and LOCK need a transaction block.
        let has_partitions = || job.steps.iter().flat_map(Step::tables).any(|table| table.partitioned);
        let is_implicit =
            job.end == JobEnd::Flush || (is_inline && self.context.target.is_replica && !has_partitions());
        if job.start.begins() && !is_implicit {
            let tables = job.steps.iter().flat_map(Step::tables);
            pipeline.enable_before_begin(tables.filter_map(|table| table.access.role()))?;
            if let Some(commit) = &commit {
                commit.roll_back_prepared(&mut pipeline)?;
            }
            pipeline.command("BEGIN", Purpose::Control)?;
            // With `session_replication_role = replica`, deferrable keys are not checked at all. Otherwise they must be
            // deferred, because a source statement that shifts such a key is valid only after its last row.
            if !self.context.target.is_replica {
                pipeline.plain("SET CONSTRAINTS ALL DEFERRED", Purpose::Control)?;
            }
        }
        if let Some(link) = self.link.as_ref().filter(|_| job.start.begins() && job.end != JobEnd::Flush) {
            link.begin(&mut pipeline)?;
        }
        if let JobStart::RollBackTo(number) = job.start {
            pipeline.plain(&format!("ROLLBACK TO s{number}"), Purpose::Control)?;
            pipeline.forget_locks();
        }
        if let Some(number) = job.savepoint {
            pipeline.plain(&format!("SAVEPOINT s{number}"), Purpose::Control)?;
        }
        if !job.steps.is_empty() {
            pipeline.follow_schema_version(self.context.schema_version.load(Ordering::Relaxed))?;
        }
        for step in &job.steps {
            let emit = &mut |statement: Statement<'_>, subject| match (statement, subject) {
                (Statement::Ddl(ddl), Subject::Change(change)) => {
                    run_ddl(&mut pipeline, &self.context, ddl, change.commit)
                }
                (statement, subject) => pipeline.apply(statement, subject),
            };
            if job.steps.len() >= MANY_STEPS && !job.resolves {
                encode_as_arrays(step, method, emit)?;
            } else if job.reads_ahead && is_worth_reading_ahead(step) {
                read_ahead::send(&mut pipeline, step, self.context.reads, &mut self.slow_at)?;
            } else {
                encode(step, method, emit)?;
            }
        }
        if job.resolves && self.context.link.is_none() {
            pipeline.sync()?;
            if pipeline.recorded > 0 {
                pipeline.plain(&forget_old_conflicts(&self.context), Purpose::Control)?;
            }
        }
        if job.end != JobEnd::StayOpen {
            pipeline.fire_deferred_triggers()?;
        }
        match (&job.end, &commit) {
            (JobEnd::Prepare(xid), _) => {
                return commit::prepare(&mut pipeline, &self.context, *xid).map(|()| pipeline);
            }
            (JobEnd::Flush, _) => commit::flush(&mut pipeline, &self.context)?,
            (JobEnd::CommitOutOfOrder(range), _) => {
                commit::record_out_of_order(&mut pipeline, &self.context, range)?
            }
            (JobEnd::Commit { update, passes_out_of_order, .. }, Some(commit)) => {
                if *passes_out_of_order {
                    commit.forget_passed_ranges(&mut pipeline)?;
                }
                commit.send(&mut pipeline)?;
                if let Some((link, lsn)) = self.link.as_ref().zip(update.passed.changes_before) {
                    link.announce(&mut pipeline, lsn, !is_implicit)?;
                }
            }
            _ => return Ok(pipeline),
        }
        if !is_implicit {
            pipeline.command("COMMIT", Purpose::Commit)?;
        }
        commit.iter().try_for_each(|commit| commit.commit_prepared(&mut pipeline))?;
        Ok(pipeline)
    }
}

fn run_ddl(
    pipeline: &mut Pipeline<'_, '_>,
    context: &WriterContext<'_>,
    ddl: &Arc<Ddl>,
    commit: Lsn,
) -> Result<(), JobError> {
    let replay = context.replay.expect("only a stream that follows the schema has DDL");
    let outcome = with_usual_plans(pipeline.connection()?, |db| replay.run(db, ddl, commit));
    outcome.map_err(|stopped| super::failure::of_ddl(ddl, commit, stopped))
}

fn failure(problem: Problem, transient: bool) -> Box<Failure> {
    Box::new(Failure { transient, problem, ..Failure::default() })
}

fn forget_old_conflicts(context: &WriterContext<'_>) -> String {
    let ours = format!("FROM pgbraid.conflict WHERE subscription = {}", literal(&context.subscription.name));
    format!("DELETE {ours} AND id <= (SELECT id {ours} ORDER BY id DESC OFFSET {MAX_RECORDED} LIMIT 1)")
}
