//! `pgbraid status`: combines the state, the daemon's last report, and a sample of the source if it can be reached.

use std::collections::BTreeMap;

use pgbraid_core::cutover::Gate;
use pgbraid_core::{Lsn, Problem};
use pgbraid_pq::Interrupt;
use serde::{Deserialize, Serialize};

use crate::catalog::fences;
use crate::catalog::lock_wait::{self, LockWait};
use crate::drift::Survey;
use crate::pg::{Connections, Db, Kind, Lock, READ_TIMEOUT, Result, Server, sqlstate};
use crate::report::hints;
use crate::schema::steps::{self, LeftOut};
use crate::source::server;
use crate::state::settings::Settings;
use crate::state::status::{self, Drift, SourceSample, Stored};
use crate::state::{self, Phase, Subscription, rels};

/// Shorter than [`READ_TIMEOUT`], so that a lock is not taken for a server that does not answer.
const LOCK_TIMEOUT_SECONDS: u64 = 3;

/// The fields are the keys of `status --json`.
#[derive(Serialize)]
pub struct Status {
    pub name: String,
    pub state: &'static str,
    pub cutover: Option<CutoverStage>,
    pub running: bool,
    pub paused: bool,
    pub synchronous: bool,
    pub writers: usize,
    /// Why a running daemon has this number of writers.
    pub writers_reason: Option<String>,
    pub applied_lsn: Option<Lsn>,
    pub source_lsn: Option<Lsn>,
    pub lag_bytes: Option<u64>,
    pub lag_seconds: Option<f64>,
    pub catch_up_seconds: Option<f64>,
    pub retained_wal_bytes: Option<u64>,
    pub error: Option<String>,
    /// The commit LSN of the source's transaction that blocks.
    pub error_lsn: Option<Lsn>,
    pub error_table: Option<String>,
    pub error_sqlstate: Option<String>,
    pub lock_wait: Option<LockWait>,
    /// Why the source could not be read. Its figures then come from the daemon's last report.
    pub source_error: Option<String>,
    /// For a link of a group, the third node whose writes have to arrive before the link can go on.
    pub waiting_for_node: Option<String>,
    pub tables: Vec<TableStatus>,
    pub drift: Vec<DriftStatus>,
    pub demoted_tables: Vec<String>,
    pub left_out: Vec<LeftOut>,
    pub follows_schema: bool,
    /// The index that a schema change is building on the target.
    pub index_build: Option<IndexBuild>,
    pub open_streams: usize,
    pub spooled_bytes: u64,
    pub prepared_transactions: usize,
    pub settings: Settings,
    pub counters: BTreeMap<String, u64>,
    /// The lines that tell how to start the daemon.
    #[serde(skip)]
    pub start_hint: Vec<String>,
}

#[derive(Serialize)]
pub struct DriftStatus {
    pub table: String,
    pub cause: String,
    pub remedy: String,
    pub repairing: bool,
}

/// A row of `pg_stat_progress_create_index`.
#[derive(Serialize, Deserialize)]
pub struct IndexBuild {
    /// The table's name, or its OID if the same transaction has created it.
    pub table: String,
    pub phase: String,
    /// How much of that phase is done, if the server counts it.
    pub percent: Option<u8>,
    pub seconds: f64,
}

fn index_build(target: &mut Db, name: &str) -> Result<Option<IndexBuild>> {
    let sql = "SELECT relid::regclass::text AS table, phase, round(extract(epoch FROM now() - query_start), 1) AS seconds,
                      CASE WHEN tuples_total > 0 THEN least(100, 100 * tuples_done / tuples_total)
                           WHEN blocks_total > 0 THEN least(100, 100 * blocks_done / blocks_total) END AS percent
               FROM pg_stat_progress_create_index JOIN pg_stat_activity a USING (pid)
               WHERE a.datname = current_database() AND relid IS NOT NULL
                 AND application_name = left('pgbraid writer ' || split_part(application_name, ' ', 3) || ' ' || $1, 63)";
    target.row(sql, &[name])
}

#[derive(Serialize)]
pub struct TableStatus {
    pub name: String,
    pub state: &'static str,
}

#[derive(Clone, Copy, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum CutoverStage {
    Preparing,
    Fenced,
    Switched,
    Finished,
}

/// Reads a subscription's status. Between reads it keeps each connection that has not failed.
pub struct StatusReader {
    name: String,
    /// An error here, such as a missing `--source`, counts as a source that cannot be reached.
    source: Result<Server>,
    target: Server,
    source_db: Option<Db>,
    target_db: Option<Db>,
}

impl StatusReader {
    pub fn new(name: &str, source: Result<Server>, target: Server) -> Self {
        Self { name: name.into(), source, target, source_db: None, target_db: None }
    }

    pub fn read(&mut self, stop: &Interrupt) -> Result<Status> {
        let mut target = self.target_db.take().map_or_else(|| self.connect(&self.target, stop), Ok)?;
        let status = self.read_from(&mut target, stop).map_err(|error| {
            if !error.has_code(sqlstate::LOCK_NOT_AVAILABLE) {
                return error;
            }
            let wait = lock_wait::on_state(&mut target, LOCK_TIMEOUT_SECONDS).ok().flatten();
            let unknown =
                || Problem::new("another session has locked it").hint("pg_locks on the target shows which.");
            error
                .map(|_| wait.map_or_else(unknown, |wait| wait.problem()))
                .context("cannot read pgbraid's state")
        })?;
        self.target_db = Some(target);
        Ok(status)
    }

    fn connect(&self, server: &Server, stop: &Interrupt) -> Result<Db> {
        let mut db = server.connect(&format!("status {}", self.name), stop)?;
        db.connection.set_timeout(READ_TIMEOUT);
        db.set(&[("lock_timeout", &format!("{LOCK_TIMEOUT_SECONDS}s"))])?;
        Ok(db)
    }

    fn read_source(
        &mut self,
        subscription: &Subscription,
        stop: &Interrupt,
    ) -> Result<(SourceSample, Option<Gate>)> {
        let mut db = self.source_db.take().map_or_else(|| self.connect(&self.source.clone()?, stop), Ok)?;
        server::require_same(&mut db, &subscription.source, &subscription.name)?;
        let fence = fences::find(&mut db, &subscription.name, &subscription.token)?;
        let sample = server::status(&mut db, &subscription.slot)?.into();
        self.source_db = Some(db);
        Ok((sample, fence.map(|fence| fence.gate)))
    }

    /// A running daemon's word that all is well is taken, because a survey of thousands of tables takes long.
    fn drift(
        &mut self,
        target: &mut Db,
        subscription: &Subscription,
        is_running: bool,
        reported: Vec<Drift>,
    ) -> Vec<Drift> {
        // Under `--follow-schema` a survey may write a marker, and wait for it.
        let needs_survey = subscription.phase == Phase::Following
            && !subscription.follows_schema
            && (!is_running || subscription.paused || !reported.is_empty());
        let source = self.source_db.as_mut().filter(|_| needs_survey);
        let survey =
            source.and_then(|source| Survey::take(&mut Connections { source, target }, subscription).ok());
        survey.map_or(reported, |survey| survey.drift)
    }

    fn read_from(&mut self, target: &mut Db, stop: &Interrupt) -> Result<Status> {
        let subscription = state::require(target, &self.name)?;
        let (name, is_cut_over) = (&subscription.name, subscription.phase.is_cut_over());
        // The source is read before the target's LSN, so that what it commits in between does not count as lag.
        let fresh = self.read_source(&subscription, stop);
        let (running, condition) =
            (Lock::Owner(name).is_held_by_another(target)?, status::condition(target, name)?);
        let Stored { age, report } = status::load(target, name)?.unwrap_or_default();
        let cutover = match (&subscription.phase, &fresh) {
            (Phase::Switched, _) => Some(CutoverStage::Switched),
            (Phase::Retired, _) => Some(CutoverStage::Finished),
            (_, Ok((_, Some(Gate::Open)))) => Some(CutoverStage::Preparing),
            (_, Ok((_, Some(_)))) => Some(CutoverStage::Fenced),
            _ => None,
        };
        let (sample, source_error) = match fresh {
            Ok((sample, _)) => (Some(sample), None),
            Err(error) if matches!(error.kind, Kind::Interrupted | Kind::Refused) => return Err(error),
            // After a cutover the source may be gone, which is not an error.
            Err(_) if subscription.phase == Phase::Retired => (None, None),
            Err(error) => {
                let last = report.source.map(|last| SourceSample { time: last.time + age, ..last });
                (last, Some(error.problem.message))
            }
        };
        let (lag_bytes, lag_seconds) = match sample.zip(condition.applied) {
            _ if is_cut_over => (Some(0), Some(0.0)),
            None => (None, None),
            Some((source, applied)) => {
                let bytes = source.lsn.0.saturating_sub(applied.0);
                // Without a daemon, the oldest missing change may be as old as the last report.
                let since =
                    report.behind_since.unwrap_or(if running { source.time } else { source.time - age });
                let seconds =
                    if bytes > 0 || condition.is_starting { (source.time - since).max(0.0) } else { 0.0 };
                (Some(bytes), Some((seconds * 1000.0).round() / 1000.0))
            }
        };
        let state = condition.state((running && !is_cut_over).then_some(&report));
        let catch_up_seconds = match lag_bytes.zip(report.gain) {
            _ if lag_seconds == Some(0.0) => Some(0.0),
            Some((bytes, gain)) if state == "streaming" => Some((bytes as f64 / gain).ceil()),
            _ => None,
        };
        let state::StartHint(start_hint) = state::StartHint::new(report.command, Some(&subscription), None);
        let drift = match is_cut_over {
            true => Vec::new(),
            false => self.drift(target, &subscription, running, report.drift),
        };
        let stored_writers = subscription.settings.get("writers").and_then(|count| count.parse().ok());
        let blocked = condition.blocked.as_ref();
        Ok(Status {
            name: name.clone(),
            state,
            cutover,
            running,
            paused: condition.is_paused,
            synchronous: report.synchronous,
            writers: if running { report.writers } else { stored_writers.unwrap_or(report.writers) },
            writers_reason: Some(report.writers_reason).filter(|reason| running && !reason.is_empty()),
            applied_lsn: condition.applied,
            source_lsn: sample.map(|source| source.lsn),
            lag_bytes,
            lag_seconds,
            catch_up_seconds,
            retained_wal_bytes: sample.and_then(|source| source.retained),
            error: condition
                .error()
                .or(report.trouble.filter(|_| running))
                .map(|text| hints::complete(&text)),
            error_lsn: blocked.and_then(|it| it.commit_lsn),
            error_table: blocked.and_then(|it| it.relation.clone()),
            error_sqlstate: blocked.and_then(|it| it.sqlstate.clone()),
            lock_wait: condition.lock_wait.clone(),
            source_error,
            waiting_for_node: report.awaited_node.filter(|_| running),
            tables: rels::load(target, name)?
                .iter()
                .map(|rel| TableStatus { name: rel.table.name.to_string(), state: rel.stage.word() })
                .collect(),
            drift: drift
                .into_iter()
                .map(|Drift { table, cause, remedy, repairing, .. }| DriftStatus {
                    table: table.to_string(),
                    cause,
                    remedy: hints::complete(&remedy),
                    repairing,
                })
                .collect(),
            demoted_tables: report.demoted_tables,
            left_out: steps::left_out(target, name)?,
            follows_schema: subscription.follows_schema,
            index_build: subscription
                .follows_schema
                .then(|| index_build(target, name))
                .transpose()?
                .flatten(),
            open_streams: report.open_streams,
            spooled_bytes: report.spooled_bytes,
            prepared_transactions: report.prepared_transactions,
            settings: subscription.settings,
            counters: report.counters,
            start_hint: start_hint.iter().map(|line| hints::complete(line)).collect(),
        })
    }
}
