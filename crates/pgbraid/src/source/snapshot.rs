//! Exports a snapshot of the source that matches an LSN in the stream.
//!
//! Only the creation of a slot gives such a snapshot. The slot is temporary, so that no failure can leave it behind.

use std::sync::mpsc::{self, Receiver, RecvTimeoutError};
use std::time::Duration;

use parking_lot::Mutex;
use pgbraid_core::restart::SourceNow;
use pgbraid_core::text::{literal, printable};
use pgbraid_core::{Lsn, Problem};
use pgbraid_pq::Interrupt;

use super::{server, slot};
use crate::pg::{Db, Result, Server, wait};

const FIRST_REPORT: Duration = Duration::from_secs(2);
const REPORT_EVERY: Duration = Duration::from_secs(30);

/// An exported snapshot, which can be imported for as long as this value lives.
pub struct Snapshot {
    /// Every transaction that commits before this is in the snapshot, and no other.
    pub lsn: Lsn,
    /// The name of the temporary slot at that LSN.
    pub slot: String,
    pub source: SourceNow,
    name: String,
    /// The connection that exported the snapshot, which has to stay open. The mutex lets threads share the snapshot.
    _exporter: Mutex<Db>,
}

/// A connection that is ready to take a snapshot.
pub struct Exporter {
    db: Db,
    now: SourceNow,
}

impl Exporter {
    pub fn connect(source: &Server, interrupt: &Interrupt) -> Result<Self> {
        let mut db = source.connect_for_replication("pgbraid snapshot", interrupt)?;
        Ok(Self { now: server::identify(&mut db)?, db })
    }

    pub fn pid(&self) -> i32 {
        self.db.pid
    }

    /// Waits for the source's open transactions to end, and logs which they are.
    pub fn export(self, source: &Server, interrupt: &Interrupt) -> Result<Snapshot> {
        let Self { mut db, mut now } = self;
        let slot = format!("pgbraid_snapshot_{:016x}", fastrand::u64(..));
        let (pid, is_standby, created) = (db.pid, now.is_standby, &interrupt.child());
        let rows = std::thread::scope(|scope| {
            let (_creating, over) = mpsc::channel();
            scope.spawn(move || report_waits(source, pid, is_standby, &over, created));
            let create = format!("CREATE_REPLICATION_SLOT {slot} TEMPORARY LOGICAL pgoutput EXPORT_SNAPSHOT");
            let rows = db.execute(&create);
            created.raise();
            rows.map_err(slot::creation_failed)
        })?;
        let lsn = db.field(&rows, 1)?;
        now.wal_end = now.wal_end.max(lsn);
        Ok(Snapshot { lsn, name: db.field(&rows, 2)?, slot, source: now, _exporter: Mutex::new(db) })
    }
}

impl Snapshot {
    /// Waits for the source's open transactions to end, and logs which they are.
    pub fn take(source: &Server, interrupt: &Interrupt) -> Result<Self> {
        Exporter::connect(source, interrupt)?.export(source, interrupt)
    }

    /// Starts a transaction that sees the snapshot.
    pub fn import(&self, db: &mut Db) -> Result<()> {
        import(db, &self.name)
    }
}

/// Starts a transaction that sees the exported snapshot of this name.
pub fn import(db: &mut Db, name: &str) -> Result<()> {
    let begin = "BEGIN ISOLATION LEVEL REPEATABLE READ READ ONLY";
    db.execute(&format!("{begin}; SET TRANSACTION SNAPSHOT {}", literal(name))).map(drop)
}

/// Logs what the backend `pid` waits for. Returns as soon as `over` is closed, since apply may be held until then.
fn report_waits(source: &Server, pid: i32, is_standby: bool, over: &Receiver<()>, created: &Interrupt) {
    let sql = "SELECT format('transaction %s (%s)', l.transactionid, coalesce(
                   (SELECT format('prepared as %L in database %I', gid, database)
                    FROM pg_prepared_xacts WHERE transaction = l.transactionid),
                   (SELECT format('process %s of role %s in database %s, open since %s', pid, usename, datname,
                                  coalesce(date_trunc('second', xact_start)::text, 'a time this role may not see'))
                    FROM pg_stat_activity WHERE backend_xid = l.transactionid LIMIT 1),
                   'on the primary'))
               FROM pg_locks l WHERE pid = $1::int AND NOT granted AND locktype = 'transactionid'";
    let waits = "creating a replication slot waits for";
    let mut pauses = wait::backoff(FIRST_REPORT, REPORT_EVERY);
    while over.recv_timeout(pauses.next().unwrap_or(REPORT_EVERY)) == Err(RecvTimeoutError::Timeout) {
        let db = source.connect("lock check", created);
        match db.and_then(|mut db| db.column::<String>(sql, &[&pid.to_string()])).as_deref() {
            Ok([blocker, ..]) => tracing::info!("{waits} the end of {}", printable(blocker)),
            Ok([]) if is_standby => {
                let problem =
                    Problem::new(format!("{waits} the source's primary to log its running transactions"))
                        .hint("An idle primary does not log them. Run this on the primary:")
                        .run("SELECT pg_log_standby_snapshot();");
                tracing::info!("{problem}")
            }
            Ok([]) => tracing::info!("{waits} the source to log its running transactions"),
            Err(_) => {}
        }
    }
}
