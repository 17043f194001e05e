//! Asks the source about its identity, its timeline, its WAL and its standbys, and writes markers to its WAL.

use pgbraid_core::apply::MARKER_PREFIX;
use pgbraid_core::protocol::{Xid, standby};
use pgbraid_core::restart::{SourceIdentity, SourceNow, parse_history};
use pgbraid_core::text::array;
use pgbraid_core::{Lsn, Problem};

use crate::pg::{Db, Kind, READ_TIMEOUT, Result, Side};
use crate::state::status::SourceSample;

const DATABASE: &str = "SELECT oid::int8 FROM pg_database WHERE datname = current_database()";

const CURRENT_LSN: &str =
    "SELECT CASE WHEN pg_is_in_recovery() THEN pg_last_wal_replay_lsn() ELSE pg_current_wal_flush_lsn() END";

pub fn identify(replication: &mut Db) -> Result<SourceNow> {
    let system = replication.execute("IDENTIFY_SYSTEM")?;
    let timeline = replication.field(&system, 1)?;
    let mut history = Vec::new();
    if timeline > 1 {
        let file = replication.execute(&format!("TIMELINE_HISTORY {timeline}"))?;
        history = parse_history(&replication.field::<String>(&file, 1)?);
    }
    let identity = SourceIdentity {
        system: replication.field(&system, 0)?,
        database: replication.value(DATABASE, &[])?,
        timeline,
    };
    let is_standby = replication.connection.reported(c"in_hot_standby") == "on";
    Ok(SourceNow { identity, wal_end: replication.field(&system, 2)?, history, is_standby })
}

/// Ends a stream from a standby when the standby changes its timeline.
///
/// When a standby is promoted, or follows a promotion, its walsender goes on without telling the client. Progress would
/// pass the fork under the old timeline's number, and the next stream would mistake that for a gap.
pub struct TimelineGuard {
    replication: Db,
    timeline: u32,
    /// The WAL up to here is known to be on that timeline.
    known: Lsn,
}

impl TimelineGuard {
    /// The guard needs its own replication connection, because SQL cannot tell a standby's timeline.
    pub fn new(mut replication: Db, timeline: u32) -> Self {
        replication.connection.set_timeout(READ_TIMEOUT);
        Self { replication, timeline, known: Lsn::default() }
    }

    /// Fails if an LSN that the standby has sent may be on another timeline.
    pub(super) fn check(&mut self, sent: Lsn) -> Result<()> {
        if sent > self.known {
            let replayed = current_lsn(&mut self.replication)?;
            let system = self.replication.execute("IDENTIFY_SYSTEM")?;
            if self.replication.field::<u32>(&system, 1)? != self.timeline {
                return Err(Kind::Transient.because(Problem::new("the source has started a new timeline")));
            }
            self.known = replayed;
        }
        Ok(())
    }
}

/// Whether an ordinary connection leads to this cluster and database.
pub fn is_same(db: &mut Db, identity: &SourceIdentity) -> Result<bool> {
    let sql =
        format!("SELECT system_identifier::text = $1 AND ({DATABASE}) = $2::int8 FROM pg_control_system()");
    db.value(&sql, &[&identity.system, &identity.database.to_string()])
}

/// Refuses a `--source` that is not the one of the subscription with this name.
pub fn require_same(db: &mut Db, identity: &SourceIdentity, name: &str) -> Result<()> {
    if is_same(db, identity)? {
        return Ok(());
    }
    let problem = Problem::new(format!(
        "{} is not the database that subscription \"{name}\" follows",
        Side::Source.flag()
    ));
    Err(Kind::Refused.because(problem.hint(format!("Correct {}.", Side::Source.flag()))))
}

pub fn system_identifier(db: &mut Db) -> Result<String> {
    db.value("SELECT system_identifier::text FROM pg_control_system()", &[])
}

/// The end of the WAL that the stream can have sent.
pub fn current_lsn(db: &mut Db) -> Result<Lsn> {
    db.value(CURRENT_LSN, &[])
}

/// Refuses a source that cannot decode its WAL.
pub fn require_logical(db: &mut Db) -> Result<()> {
    match db.value::<String>("SELECT current_setting('wal_level')", &[])?.as_str() {
        "logical" => Ok(()),
        level => Err(Kind::Blocked.because(
            Problem::new(format!("the source has wal_level = {level}, and replication needs logical"))
                .hint("Run this on the source, then restart it:")
                .run("ALTER SYSTEM SET wal_level = logical;"),
        )),
    }
}

/// Returns an LSN that is past every commit so far, and that the stream reaches without delay.
///
/// It writes a logical message, which is transactional so that it is flushed, and which makes the daemon store its
/// progress. A standby cannot write one, so there the daemon advances by keepalives.
pub fn mark(db: &mut Db) -> Result<Lsn> {
    let sql = "SELECT CASE WHEN pg_is_in_recovery() THEN pg_last_wal_replay_lsn() \
               ELSE pg_logical_emit_message(true, $1, '') END";
    db.value(sql, &[MARKER_PREFIX])
}

/// Writes a marker that is long enough to take the WAL past `lsn`. On a standby it does nothing: replay gets there.
pub fn pad(db: &mut Db, lsn: Lsn) -> Result<()> {
    let sql = "SELECT pg_logical_emit_message(true, $1, repeat(' ', greatest($2::pg_lsn - pg_current_wal_insert_lsn(), 0)::int))
               WHERE NOT pg_is_in_recovery()";
    db.query(sql, &[MARKER_PREFIX, &lsn.to_string()]).map(drop)
}

/// When the server was started. A server that is restored from a disk snapshot always has a new start time.
pub(super) fn start_time(db: &mut Db) -> Result<String> {
    db.value("SELECT extract(epoch FROM pg_postmaster_start_time())::text", &[])
}

/// Returns the subtransactions that were rolled back, or `None` if the source no longer knows the status of one.
pub fn rolled_back(db: &mut Db, subxids: &[Xid]) -> Result<Option<Vec<Xid>>> {
    // The stream has only the low 32 bits of each XID. Take the full XID that is nearest to the newest one.
    let sql = "SELECT CASE WHEN status = 'aborted' THEN part END
               FROM (SELECT pg_snapshot_xmax(pg_current_snapshot())::text::int8 AS newest) now, unnest($1::int8[]) part,
                    pg_xact_status((newest + ((part - newest + 2147483648) & 4294967295) - 2147483648)::text::xid8) status
               WHERE status IS NULL OR status = 'aborted'";
    Ok(db.column::<Option<Xid>>(sql, &[&array(subxids)])?.into_iter().collect())
}

/// Whether commits on the source may wait for the replication connection of this name.
pub fn waits_for(db: &mut Db, name: &str) -> Result<bool> {
    let setting = db.execute("SHOW synchronous_standby_names")?;
    Ok(standby::is_named(&db.field::<String>(&setting, 0)?, name))
}

/// The source at one moment, and the subscription's slot there.
#[derive(Debug, Clone, Copy, serde::Deserialize)]
pub struct SourceStatus {
    /// The source's clock, in seconds since 1970.
    pub time: f64,
    #[serde(rename = "position")]
    pub lsn: Lsn,
    /// The bytes of WAL that the slot keeps.
    pub retained: Option<u64>,
    /// The process that reads the slot.
    pub reader: Option<i32>,
    /// Whether `reader` waits for a lock that a prepared transaction holds.
    pub is_held_by_prepared: bool,
}

impl From<SourceStatus> for SourceSample {
    fn from(SourceStatus { time, lsn, retained, .. }: SourceStatus) -> Self {
        Self { time, lsn, retained }
    }
}

pub fn status(db: &mut Db, slot: &str) -> Result<SourceStatus> {
    let sql = format!(
        "SELECT extract(epoch FROM clock_timestamp()) AS time, position, active_pid AS reader,
                CASE WHEN restart_lsn IS NOT NULL THEN greatest(position - restart_lsn, 0)::int8 END AS retained,
                coalesce((SELECT 0 = ANY (pg_blocking_pids(pid)) FROM pg_stat_get_activity(coalesce(active_pid, 0))
                          WHERE wait_event_type = 'Lock'), false) AS is_held_by_prepared
         FROM ({CURRENT_LSN}) now(position) LEFT JOIN pg_replication_slots ON slot_name = $1"
    );
    db.row(&sql, &[slot])?.ok_or_else(|| db.unexpected("no row"))
}

/// Whether a physical standby is connected.
pub fn has_standbys(db: &mut Db) -> Result<bool> {
    db.value(include_str!("has_standbys.sql"), &[])
}
