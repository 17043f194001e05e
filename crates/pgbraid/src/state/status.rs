//! The daemon's report in `pgbraid.status`, and a summary of the subscription's state.

use std::collections::BTreeMap;

use pgbraid_core::text::{TableName, printable};
use pgbraid_core::{Lsn, Problem};
use serde::{Deserialize, Serialize};

use super::blocked::Blocked;
use crate::catalog::lock_wait::{self, LockWait};
use crate::pg::{Db, Result};

/// What only a running daemon knows. Times are seconds since 1970 on the source's clock.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Report {
    /// The version of the last request that the daemon has carried out.
    #[serde(rename = "obeyed")]
    pub acked_version: i64,
    pub writers: usize,
    pub writers_reason: String,
    pub synchronous: bool,
    /// A transient error that has lasted for a while.
    pub trouble: Option<String>,
    pub source: Option<SourceSample>,
    /// Since when the target has been behind the source.
    pub behind_since: Option<f64>,
    /// How fast the lag shrinks, in bytes per second.
    pub gain: Option<f64>,
    pub held_bytes: usize,
    pub spooled_bytes: u64,
    pub open_streams: usize,
    pub prepared_transactions: usize,
    pub demoted_tables: Vec<String>,
    pub counters: BTreeMap<String, u64>,
    pub drift: Vec<Drift>,
    /// For a link of a group, the third node whose writes have to arrive first.
    pub awaited_node: Option<String>,
    /// The daemon's command line, without passwords. It is empty under `--until-caught-up`.
    pub command: Vec<String>,
}

/// A table that differs because of a change which the stream does not carry.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Drift {
    pub table: TableName,
    pub cause: String,
    /// Each statement or command has a line of its own, which is indented.
    pub remedy: String,
    /// Whether pgbraid needs no help.
    pub repairing: bool,
    /// Whether the catalogs show it, so that any command can find out if it still holds.
    pub is_in_catalogs: bool,
}

impl Drift {
    /// Takes the cause from the problem's message and details, and the remedy from its hints.
    pub fn new(table: &TableName, problem: &Problem) -> Self {
        let lines =
            |lines: &[String]| lines.iter().map(|line| printable(line)).collect::<Vec<_>>().join("\n");
        let cause = lines(&[std::slice::from_ref(&problem.message), &problem.detail].concat());
        Self {
            table: table.clone(),
            cause,
            remedy: lines(&problem.hint),
            repairing: false,
            is_in_catalogs: false,
        }
    }

    pub fn problem(&self) -> Problem {
        let problem =
            self.cause.lines().fold(Problem::new(format!("{} has drifted", self.table)), Problem::detail);
        self.remedy.lines().fold(problem, Problem::hint)
    }
}

/// The source at one moment.
#[derive(Debug, Clone, Copy, PartialEq, Serialize, Deserialize)]
pub struct SourceSample {
    pub time: f64,
    #[serde(rename = "position")]
    pub lsn: Lsn,
    /// The bytes of WAL that the subscription's slot keeps, if the slot exists.
    pub retained: Option<u64>,
}

#[derive(Debug, Default, Deserialize)]
pub struct Stored {
    /// The age of the report, in seconds.
    pub age: f64,
    pub report: Report,
}

pub fn store(db: &mut Db, name: &str, report: &Report) -> Result<()> {
    let sql = "INSERT INTO pgbraid.status SELECT name, now(), $2 FROM pgbraid.subscription WHERE name = $1
               ON CONFLICT (subscription) DO UPDATE SET reported_at = now(), report = excluded.report";
    db.query(sql, &[name, &serde_json::json!(report).to_string()]).map(drop)
}

pub fn load(db: &mut Db, name: &str) -> Result<Option<Stored>> {
    db.row("SELECT extract(epoch FROM now() - reported_at) AS age, report FROM pgbraid.status WHERE subscription = $1", &[name])
}

/// The last report, which is empty if no daemon has run yet.
pub fn last_report(db: &mut Db, name: &str) -> Result<Report> {
    Ok(load(db, name)?.unwrap_or_default().report)
}

/// What the target says, with or without a running daemon.
#[derive(Debug, Clone, Default, PartialEq, Eq, Deserialize)]
pub struct Condition {
    pub applied: Option<Lsn>,
    pub is_paused: bool,
    pub is_starting: bool,
    #[serde(skip)]
    pub blocked: Option<Blocked>,
    #[serde(skip)]
    pub lock_wait: Option<LockWait>,
    pub tables: u64,
    pub unready_tables: u64,
}

pub fn condition(db: &mut Db, name: &str) -> Result<Condition> {
    let sql = "SELECT (SELECT lsn FROM pgbraid.progress WHERE subscription = name AND lane = 'main') AS applied,
                      paused AS is_paused,
                      phase IN ('creating', 'copying')
                        OR EXISTS (SELECT FROM pgbraid.schema_step WHERE subscription = name AND left_out IS NULL) AS is_starting,
                      m.*
               FROM pgbraid.subscription,
                    LATERAL (SELECT count(*) AS tables, count(*) FILTER (WHERE stage <> 'ready') AS unready_tables
                             FROM pgbraid.member WHERE subscription = name) m
               WHERE name = $1";
    let (blocked, lock_wait) = (super::blocked(db, name)?.into_iter().next(), lock_wait::find(db, name)?);
    Ok(Condition { blocked, lock_wait, ..db.row(sql, &[name])?.unwrap_or_default() })
}

pub const STATES: [&str; 5] = ["copying", "streaming", "blocked", "paused", "stopped"];

impl Condition {
    /// The text of what keeps the subscription from going on.
    pub fn error(&self) -> Option<String> {
        let lock_wait = || self.lock_wait.as_ref().map(|wait| wait.problem().to_string());
        self.blocked.as_ref().map(|blocked| blocked.error.clone()).or_else(lock_wait)
    }

    /// One of [`STATES`], given the report of the daemon if one is running.
    pub fn state(&self, running: Option<&Report>) -> &'static str {
        match running {
            None => "stopped",
            Some(_) if self.is_paused && !self.is_starting => "paused",
            Some(report) if self.error().is_some() || report.trouble.is_some() => "blocked",
            Some(_) if self.is_starting || self.unready_tables > 0 => "copying",
            Some(_) => "streaming",
        }
    }
}
