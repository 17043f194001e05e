//! The statements that end a target transaction and move the progress row.

use std::ops::Range;

use pgbraid_core::apply::{PreparedOutcome, ProgressUpdate, XactEnd};
use pgbraid_core::protocol::Xid;
use pgbraid_core::statement::Value;
use pgbraid_core::text::{literal, printable};
use pgbraid_core::{Lsn, Problem};

use super::pipeline::{Key, Pipeline, Purpose, Stop};
use super::writer::WriterContext;
use crate::state::prepared;

pub struct Closing<'a> {
    pub context: &'a WriterContext<'a>,
    pub advance: ProgressUpdate,
    pub close: &'a XactEnd,
}

/// A statement that raises unless `change`, which is to return its rows, finds `wanted` of them.
fn counted(change: &str, wanted: &str) -> String {
    format!(
        "WITH c AS ({change}) SELECT pgbraid.miscount(count(*), {wanted}) FROM c HAVING count(*) <> {wanted}"
    )
}

pub fn command(
    pipeline: &mut Pipeline<'_, '_>,
    sql: &'static str,
    purpose: Purpose<'static>,
) -> Result<(), Stop> {
    pipeline.prepared(&Key::Fixed(sql), || sql.into(), Vec::new(), purpose)
}

/// Commits ahead of the progress row. The lock on that row lets it move, and makes a successor's claim wait.
pub fn overtake(
    pipeline: &mut Pipeline<'_, '_>,
    context: &WriterContext<'_>,
    stretch: &Range<Lsn>,
) -> Result<(), Stop> {
    let sql = || {
        let row = format!(
            "SELECT subscription, $1::pg_lsn, $2::pg_lsn FROM pgbraid.progress
             WHERE subscription = {} AND lane = 'main' AND epoch = {} FOR KEY SHARE",
            literal(&context.subscription.name),
            context.epoch.epoch,
        );
        counted(&format!("INSERT INTO pgbraid.overtaken {row} RETURNING 1"), "1")
    };
    let values = vec![Value::text(stretch.start), Value::text(stretch.end)];
    pipeline.prepared(&Key::Fixed("overtake"), sql, values, Purpose::Advance)?;
    command(pipeline, "COMMIT", Purpose::Commit)
}

impl Closing<'_> {
    /// Deletes the records of the stretches that progress is about to pass.
    pub fn forget_overtaken(&self, pipeline: &mut Pipeline<'_, '_>) -> Result<(), Stop> {
        let sql = || {
            format!(
                "DELETE FROM pgbraid.overtaken WHERE subscription = {} AND end_lsn <= $1::pg_lsn",
                self.name()
            )
        };
        pipeline.prepared(
            &Key::Fixed("forget overtaken"),
            sql,
            vec![Value::text(self.advance.to)],
            Purpose::Control,
        )
    }

    fn name(&self) -> String {
        literal(&self.context.subscription.name)
    }

    fn gid(&self, xid: Xid) -> String {
        prepared::gid(self.context.subscription, xid)
    }

    /// Selects the progress row if it is at `$1` and still this crew's.
    fn is_ours(&self) -> String {
        let (name, slot, epoch) = (self.name(), self.context.slot.word(), self.context.epoch.epoch);
        format!("subscription = {name} AND lane = '{slot}' AND epoch = {epoch} AND lsn = $1::pg_lsn")
    }

    /// Commits or rolls back a prepared transaction. That has to come before BEGIN.
    pub fn finish_prepared(&self, pipeline: &mut Pipeline<'_, '_>) -> Result<(), Stop> {
        let &XactEnd::Finish(xid, verdict) = self.close else { return Ok(()) };
        if verdict == PreparedOutcome::Commit {
            let intent = || {
                let is_ours = format!("EXISTS (SELECT FROM pgbraid.progress WHERE {})", self.is_ours());
                let rows = format!("subscription = {} AND xid = $3::int8 AND {is_ours}", self.name());
                counted(
                    &format!("UPDATE pgbraid.prepared SET commit_end = $2::pg_lsn WHERE {rows} RETURNING 1"),
                    "1",
                )
            };
            let values = vec![Value::text(self.advance.from), Value::text(self.advance.to), Value::text(xid)];
            command(pipeline, "BEGIN", Purpose::Control)?;
            pipeline.prepared(&Key::Fixed("intent"), intent, values, Purpose::Advance)?;
            command(pipeline, "COMMIT", Purpose::Control)?;
        }
        let verb = if verdict == PreparedOutcome::Commit { "COMMIT" } else { "ROLLBACK" };
        pipeline.plain(&format!("{verb} PREPARED {}", literal(&self.gid(xid))), Purpose::Finish)?;
        pipeline.sync()
    }

    /// Ends the open transaction.
    pub fn end(&self, pipeline: &mut Pipeline<'_, '_>) -> Result<(), Stop> {
        match self.close {
            XactEnd::Commit => return self.commit(pipeline, Purpose::Commit),
            XactEnd::Prepare(xid, source_gid) => self.prepare(pipeline, *xid, source_gid)?,
            XactEnd::Finish(xid, verdict) => self.forget(pipeline, *xid, *verdict)?,
        }
        // The prepared transaction is out of this connection's hands, so only a new stream can mend a failure.
        self.commit(pipeline, Purpose::Control)
    }

    fn commit(&self, pipeline: &mut Pipeline<'_, '_>, purpose: Purpose<'static>) -> Result<(), Stop> {
        let ProgressUpdate { from, to, allowed, durable, passed } = self.advance;
        let sql = || {
            let update = "UPDATE pgbraid.progress SET lsn = $2::pg_lsn, allowed = greatest(allowed, $3::pg_lsn),
                            quiet_from = coalesce($5::pg_lsn, quiet_from), last_commit_lsn = coalesce($6::pg_lsn, last_commit_lsn),
                            last_commit_time = coalesce($7::int8, last_commit_time)";
            counted(
                &format!(
                    "{update} WHERE {} RETURNING set_config('synchronous_commit', $4, true)",
                    self.is_ours()
                ),
                "1",
            )
        };
        let level = if durable { &self.context.target.durable } else { "off" };
        let values = vec![
            Value::text(from),
            Value::text(to),
            Value::text(allowed),
            Value::text(level),
            Value::optional(passed.changes_before),
            Value::optional(passed.last_commit.map(|commit| commit.lsn)),
            Value::optional(passed.last_commit.map(|commit| commit.time)),
        ];
        pipeline.prepared(&Key::Fixed("advance"), sql, values, Purpose::Advance)?;
        command(pipeline, "COMMIT", purpose)
    }

    fn prepare(&self, pipeline: &mut Pipeline<'_, '_>, xid: Xid, source_gid: &str) -> Result<(), Stop> {
        let witness = || {
            let row = format!("SELECT subscription, $2::int8 FROM pgbraid.progress WHERE {}", self.is_ours());
            counted(&format!("INSERT INTO pgbraid.witness {row} RETURNING 1"), "1")
        };
        let values = vec![Value::text(self.advance.from), Value::text(xid)];
        pipeline.prepared(&Key::Fixed("witness"), witness, values, Purpose::Advance)?;
        pipeline.plain(&format!("PREPARE TRANSACTION {}", literal(&self.gid(xid))), Purpose::Prepare)?;
        command(pipeline, "BEGIN", Purpose::Control)?;
        let record =
            || format!("INSERT INTO pgbraid.prepared VALUES ({}, $1::int8, $2::text, $3::text)", self.name());
        // Nothing checks a name's encoding, and the target's may lack its characters.
        let source_gid: String =
            printable(source_gid).chars().map(|c| if c.is_ascii() { c } else { '?' }).collect();
        let values = vec![Value::text(xid), Value::text(source_gid), Value::text(self.gid(xid))];
        pipeline.prepared(&Key::Fixed("record"), record, values, Purpose::Control)
    }

    fn forget(
        &self,
        pipeline: &mut Pipeline<'_, '_>,
        xid: Xid,
        verdict: PreparedOutcome,
    ) -> Result<(), Stop> {
        let sql = || {
            let row = format!("subscription = {} AND xid = $1::int8", self.name());
            let forget = format!(
                "DELETE FROM pgbraid.prepared WHERE {row}), seen AS (DELETE FROM pgbraid.witness WHERE {row} RETURNING 1"
            );
            format!(
                "WITH forgotten AS ({forget}) SELECT pgbraid.miscount(count(*), $2::int8) FROM seen HAVING count(*) <> $2::int8"
            )
        };
        let witnesses = match verdict {
            PreparedOutcome::Commit => Some(1),
            PreparedOutcome::Rollback => Some(0),
            PreparedOutcome::Skip => None,
        };
        pipeline.prepared(
            &Key::Fixed("forget"),
            sql,
            vec![Value::text(xid), Value::optional(witnesses)],
            Purpose::Witness,
        )
    }

    /// Explains [`Stop::Meddled`].
    pub fn meddled(&self) -> Problem {
        let &XactEnd::Finish(xid, verdict) = self.close else { unreachable!("only a finish has a witness") };
        let gid = literal(&self.gid(xid));
        match verdict {
            PreparedOutcome::Commit => Problem::new(format!(
                "cannot commit prepared transaction {gid}: it was rolled back on the target"
            ))
            .detail("The source has committed it.")
            .hint(
                "Run pgbraid without --two-phase until it has passed: it then reads the transaction again.",
            ),
            _ => Problem::new(format!(
                "cannot roll back prepared transaction {gid}: it was committed on the target"
            ))
            .detail("The source has rolled it back.")
            .hint("Skip it, and then undo its changes on the target or run pgbraid resync for its tables."),
        }
    }
}
