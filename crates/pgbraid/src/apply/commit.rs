//! The statements that end a target transaction and advance the progress row.
//!
//! state/prepared.rs explains the steps of a two-phase commit, and how an interrupted one is recovered.

use std::ops::Range;

use pgbraid_core::apply::{Finish, Job, JobEnd, PreparedOutcome, ProgressUpdate, XactEnd};
use pgbraid_core::protocol::Xid;
use pgbraid_core::statement::Value;
use pgbraid_core::text::{literal, printable};
use pgbraid_core::{Lsn, Problem};

use super::pipeline::{JobError, Pipeline, Purpose, StatementKey};
use super::writer::WriterContext;
use crate::state::prepared;

/// What a stream's writers know about its progress row.
#[derive(Default)]
pub struct ProgressRow {
    /// The ctid that the last commit has left. Through the index, each commit would visit all the old versions of the
    /// row that a long snapshot keeps.
    pub ctid: Option<String>,
    /// A walsender that has replaced the stream's first. The next commit stores its PID.
    pub walsender: Option<i32>,
}

/// The end of a job that commits in the source's order.
pub struct Commit<'a> {
    context: &'a WriterContext<'a>,
    update: ProgressUpdate,
    records: &'a [XactEnd],
    finish: Option<Finish>,
}

/// Returns the ctid in the CTE `c`, and raises an error unless that has exactly one row.
const CTID_OF_C: &str = "SELECT coalesce((SELECT ctid FROM c)::text, pgbraid.miscount(0, 1)::text)";

/// Wraps `change`, which needs a RETURNING clause, so that it raises an error unless it changes exactly one row.
fn exactly_one(change: &str) -> String {
    format!("WITH c AS ({change}) SELECT pgbraid.miscount(count(*), 1) FROM c HAVING count(*) <> 1")
}

/// Records a commit that is ahead of the progress row. FOR KEY SHARE lets other writers update that row, but makes
/// [`crate::state::ownership::claim`] wait.
pub fn record_out_of_order(
    pipeline: &mut Pipeline<'_, '_>,
    context: &WriterContext<'_>,
    range: &Range<Lsn>,
) -> Result<(), JobError> {
    let sql = || {
        let (name, epoch) = (literal(&context.subscription.name), context.epoch.epoch);
        exactly_one(&format!(
            "INSERT INTO pgbraid.overtaken SELECT subscription, $1::pg_lsn, $2::pg_lsn FROM pgbraid.progress
             WHERE subscription = {name} AND lane = 'main' AND epoch = {epoch} FOR KEY SHARE RETURNING 1"
        ))
    };
    let values = vec![Value::text(range.start), Value::text(range.end)];
    pipeline.cached(&StatementKey::Fixed("record range"), sql, values, Purpose::Advance)
}

/// Prepares the open transaction, with its witness row. It must not lock the progress row, so it only reads the epoch.
pub fn prepare(
    pipeline: &mut Pipeline<'_, '_>,
    context: &WriterContext<'_>,
    xid: Xid,
) -> Result<(), JobError> {
    let sql = || {
        let (name, epoch) = (literal(&context.subscription.name), context.epoch.epoch);
        exactly_one(&format!(
            "INSERT INTO pgbraid.witness SELECT subscription, $1::int8 FROM pgbraid.progress
             WHERE subscription = {name} AND lane = 'main' AND epoch = {epoch} RETURNING 1"
        ))
    };
    pipeline.cached(&StatementKey::Fixed("witness"), sql, vec![Value::text(xid)], Purpose::Advance)?;
    let gid = literal(&prepared::gid(context.subscription, xid));
    pipeline.plain(&format!("PREPARE TRANSACTION {gid}"), Purpose::Prepare)
}

/// Queues a statement whose commit waits for the disk. Its row lock writes WAL, without which a commit would not wait.
pub fn flush(pipeline: &mut Pipeline<'_, '_>, context: &WriterContext<'_>) -> Result<(), JobError> {
    let sql = || {
        let (level, name) = (literal(&context.target.durable), literal(&context.subscription.name));
        exactly_one(&format!(
            "SELECT set_config('synchronous_commit', {level}, true) FROM pgbraid.subscription WHERE name = {name} FOR KEY SHARE"
        ))
    };
    pipeline.cached(&StatementKey::Fixed("flush"), sql, Vec::new(), Purpose::Advance)
}

impl<'a> Commit<'a> {
    pub fn of(job: &'a Job, context: &'a WriterContext<'a>) -> Option<Self> {
        let JobEnd::Commit { update, records, finish, .. } = &job.end else { return None };
        Some(Self { context, update: *update, records, finish: *finish })
    }

    /// Deletes the records of the out-of-order LSN ranges that progress is about to pass.
    pub fn forget_passed_ranges(&self, pipeline: &mut Pipeline<'_, '_>) -> Result<(), JobError> {
        let sql = || {
            let name = self.name();
            format!("DELETE FROM pgbraid.overtaken WHERE subscription = {name} AND end_lsn <= $1::pg_lsn")
        };
        let values = vec![Value::text(self.update.to)];
        pipeline.cached(&StatementKey::Fixed("forget ranges"), sql, values, Purpose::Control)
    }

    fn name(&self) -> String {
        literal(&self.context.subscription.name)
    }

    fn gid(&self, xid: Xid) -> String {
        prepared::gid(self.context.subscription, xid)
    }

    /// A condition for the progress row, if it is at the LSN `$1` and still has this stream's epoch.
    fn is_ours(&self) -> String {
        let (name, slot, epoch) = (self.name(), self.context.slot.word(), self.context.epoch.epoch);
        format!("subscription = {name} AND lane = '{slot}' AND epoch = {epoch} AND lsn = $1::pg_lsn")
    }

    /// Runs ROLLBACK PREPARED, if the job has one. It cannot run after BEGIN.
    pub fn roll_back_prepared(&self, pipeline: &mut Pipeline<'_, '_>) -> Result<(), JobError> {
        let Some(Finish::RollBackFirst(xid)) = self.finish else { return Ok(()) };
        pipeline.plain(&format!("ROLLBACK PREPARED {}", literal(&self.gid(xid))), Purpose::FinishPrepared)?;
        pipeline.sync()
    }

    /// Queues all that comes between the changes and COMMIT.
    pub fn send(&self, pipeline: &mut Pipeline<'_, '_>) -> Result<(), JobError> {
        for end in self.records {
            match end {
                XactEnd::Commit => {}
                XactEnd::Prepare(xid, _) if self.finish == Some(Finish::RollBackFirst(*xid)) => {}
                XactEnd::Prepare(xid, source_gid) => self.record_prepared(pipeline, *xid, source_gid)?,
                XactEnd::Finish(xid, outcome) => self.forget_prepared(pipeline, *xid, *outcome)?,
            }
        }
        if let Some(Finish::CommitAfter { xid, end }) = self.finish {
            let sql = || {
                let row = format!("subscription = {} AND xid = $1::int8", self.name());
                exactly_one(&format!(
                    "UPDATE pgbraid.prepared SET commit_end = $2::pg_lsn WHERE {row} RETURNING 1"
                ))
            };
            let values = vec![Value::text(xid), Value::text(end)];
            pipeline.cached(&StatementKey::Fixed("set commit_end"), sql, values, Purpose::Advance)?;
        }
        self.advance(pipeline)
    }

    /// Runs COMMIT PREPARED after the job's own COMMIT, if it has one.
    pub fn commit_prepared(&self, pipeline: &mut Pipeline<'_, '_>) -> Result<(), JobError> {
        let Some(Finish::CommitAfter { xid, .. }) = self.finish else { return Ok(()) };
        pipeline.plain(&format!("COMMIT PREPARED {}", literal(&self.gid(xid))), Purpose::FinishPrepared)?;
        pipeline.sync()?;
        if !pipeline.was_finished_before {
            return Ok(());
        }
        let witness =
            format!("SELECT FROM pgbraid.witness WHERE subscription = {} AND xid = {xid}", self.name());
        pipeline.plain(&exactly_one(&witness), Purpose::CheckOutcome)
    }

    fn advance(&self, pipeline: &mut Pipeline<'_, '_>) -> Result<(), JobError> {
        let ProgressUpdate { from, to, allowed, durable, passed, resume } = self.update;
        let mut row = self.context.progress_row.lock();
        let (ctid, walsender) = (pipeline.progress_ctid.take().or(row.ctid.take()), row.walsender);
        drop(row);
        let sql = || {
            // IS TRUE keeps the planner from using the index.
            let row = if ctid.is_some() {
                format!("ctid = $11::tid AND ({}) IS TRUE", self.is_ours())
            } else {
                self.is_ours()
            };
            format!(
                "WITH c AS (UPDATE pgbraid.progress SET lsn = $2::pg_lsn, allowed = greatest(allowed, $3::pg_lsn),
                   quiet_from = coalesce($5::pg_lsn, quiet_from), last_commit_lsn = coalesce($6::pg_lsn, last_commit_lsn),
                   last_commit_time = coalesce($7::int8, last_commit_time), resume_from = $8::pg_lsn, resume_until = $9::pg_lsn,
                   walsender = coalesce($10::int, walsender)
                 WHERE {row} RETURNING ctid, set_config('synchronous_commit', $4, true)) {CTID_OF_C}"
            )
        };
        let level = if durable { &self.context.target.durable } else { "off" };
        let mut values = vec![
            Value::text(from),
            Value::text(to),
            Value::text(allowed),
            Value::text(level),
            Value::optional(passed.changes_before),
            Value::optional(passed.last_commit.map(|commit| commit.lsn)),
            Value::optional(passed.last_commit.map(|commit| commit.time)),
            Value::optional(resume.map(|resume| resume.from)),
            Value::optional(resume.map(|resume| resume.until)),
            Value::optional(walsender),
        ];
        values.extend(ctid.iter().map(Value::text));
        let key = StatementKey::Fixed(if ctid.is_some() { "advance by ctid" } else { "advance" });
        pipeline.cached(&key, sql, values, Purpose::Advance)
    }

    /// Another connection has prepared the transaction, so this checks that a failover has not lost it since.
    fn record_prepared(
        &self,
        pipeline: &mut Pipeline<'_, '_>,
        xid: Xid,
        source_gid: &str,
    ) -> Result<(), JobError> {
        let record = || {
            exactly_one(&format!(
                "INSERT INTO pgbraid.prepared SELECT {}, $1::int8, $2::text, gid FROM pg_prepared_xact()
                 WHERE gid = $3::text RETURNING 1",
                self.name()
            ))
        };
        // PostgreSQL does not check a GID's encoding, and the target's encoding may lack its characters.
        let source_gid = printable(source_gid).replace(|c: char| !c.is_ascii(), "?");
        let values = vec![Value::text(xid), Value::text(source_gid), Value::text(self.gid(xid))];
        pipeline.cached(&StatementKey::Fixed("record prepared"), record, values, Purpose::Advance)
    }

    /// Deletes a finished transaction's record, and checks by its witness row that it has ended as on the source.
    fn forget_prepared(
        &self,
        pipeline: &mut Pipeline<'_, '_>,
        xid: Xid,
        outcome: PreparedOutcome,
    ) -> Result<(), JobError> {
        let sql = || {
            let row = format!("subscription = {} AND xid = $1::int8", self.name());
            format!(
                "WITH forgotten AS (DELETE FROM pgbraid.prepared WHERE {row}), seen AS (DELETE FROM pgbraid.witness WHERE {row} RETURNING 1)
                 SELECT pgbraid.miscount(count(*), $2::int8) FROM seen HAVING count(*) <> $2::int8"
            )
        };
        let witness_rows = match outcome {
            PreparedOutcome::Commit => Some(1),
            PreparedOutcome::Rollback => Some(0),
            PreparedOutcome::Skip => None,
        };
        let values = vec![Value::text(xid), Value::optional(witness_rows)];
        // An earlier job has checked the outcome of a COMMIT PREPARED, so only a failover can have changed that.
        let purpose =
            if outcome == PreparedOutcome::Commit { Purpose::Advance } else { Purpose::CheckOutcome };
        pipeline.cached(&StatementKey::Fixed("forget prepared"), sql, values, purpose)
    }

    /// Explains [`JobError::FinishedExternally`].
    pub fn finished_externally(&self) -> Problem {
        let Some(finish @ (Finish::RollBackFirst(xid) | Finish::CommitAfter { xid, .. })) = self.finish
        else {
            unreachable!("no outcome was checked")
        };
        let what = format!("prepared transaction {}", literal(&self.gid(xid)));
        if matches!(finish, Finish::CommitAfter { .. }) {
            Problem::new(format!("cannot commit {what}: it was rolled back on the target"))
                .detail("The source has committed it.")
                .hint("Restart the daemon without --two-phase, so that it reads the transaction again. Once it has applied the transaction, you can add --two-phase again.")
        } else {
            Problem::new(format!("cannot roll back {what}: it was committed on the target"))
                .detail("The source has rolled it back.")
                .hint("Skip the transaction. Then undo its changes on the target. To find the rows that differ:")
                .command("verify")
        }
    }
}
