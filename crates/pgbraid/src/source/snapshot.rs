//! A snapshot of the source that matches a position in the stream.
//!
//! Only the creation of a slot gives one. The slot is temporary, so that no failure can leave it behind.

use std::sync::Mutex;
use std::sync::mpsc::{self, Receiver, RecvTimeoutError};
use std::time::Duration;

use pgbraid_core::restart::SourceNow;
use pgbraid_core::text::{literal, printable};
use pgbraid_core::{Lsn, Problem};
use pgbraid_pq::Interrupt;

use super::{server, slot};
use crate::pg::{Db, Result, Server};

const FIRST_REPORT: Duration = Duration::from_secs(2);
const REPORT_EVERY: Duration = Duration::from_secs(30);

/// It can be imported for as long as this value lives.
pub struct Snapshot {
    /// Every transaction that commits before this is in the snapshot, and no other.
    pub position: Lsn,
    /// The name of the temporary slot at that position.
    pub slot: String,
    /// The server that it was taken on.
    pub source: SourceNow,
    name: String,
    /// It is never used again; the mutex lets threads share the snapshot.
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

    /// Waits for the source's open transactions to end, saying which.
    pub fn export(self, source: &Server, interrupt: &Interrupt) -> Result<Snapshot> {
        let Self { mut db, mut now } = self;
        let slot = format!("pgbraid_snapshot_{:016x}", fastrand::u64(..));
        let (waiter, created) = ((db.pid, now.is_standby), &interrupt.child());
        let rows = std::thread::scope(|scope| {
            let (_creating, over) = mpsc::channel();
            scope.spawn(move || report_waits(source, waiter, &over, created));
            let rows = db.execute(&format!(
                "CREATE_REPLICATION_SLOT {slot} TEMPORARY LOGICAL pgoutput EXPORT_SNAPSHOT"
            ));
            created.raise();
            rows.map_err(slot::creation_failed)
        })?;
        let position = db.field(&rows, 1)?;
        now.wal_end = now.wal_end.max(position);
        Ok(Snapshot { position, name: db.field(&rows, 2)?, slot, source: now, _exporter: Mutex::new(db) })
    }
}

impl Snapshot {
    /// Waits for the source's open transactions to end, saying which.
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

/// Ends as soon as `over` is closed, since replication may be held until it has.
fn report_waits(source: &Server, (pid, is_standby): (i32, bool), over: &Receiver<()>, created: &Interrupt) {
    let sql = "SELECT format('transaction %s (%s)', l.transactionid, coalesce(
                   (SELECT format('prepared as %L in database %I', gid, database)
                    FROM pg_prepared_xacts WHERE transaction = l.transactionid),
                   (SELECT format('process %s of role %s in database %s, open since %s', pid, usename, datname,
                                  coalesce(date_trunc('second', xact_start)::text, 'a time this role may not see'))
                    FROM pg_stat_activity WHERE backend_xid = l.transactionid LIMIT 1),
                   'on the primary'))
               FROM pg_locks l WHERE pid = $1::int AND NOT granted AND locktype = 'transactionid'";
    let mut pause = FIRST_REPORT;
    while over.recv_timeout(pause) == Err(RecvTimeoutError::Timeout) {
        let blockers = source
            .connect("lookout", created)
            .and_then(|mut db| db.column::<String>(sql, &[&pid.to_string()]));
        match blockers.as_deref() {
            Ok([blocker, ..]) => {
                tracing::info!("creating a replication slot waits for the end of {}", printable(blocker))
            }
            Ok([]) if is_standby => {
                let problem = Problem::new(
                    "creating a replication slot waits for the source's primary to log its running transactions",
                )
                .hint("An idle primary does not. Run this there:")
                .run("SELECT pg_log_standby_snapshot();");
                tracing::info!("{problem}")
            }
            Ok([]) => tracing::info!(
                "creating a replication slot waits for the source to log its running transactions"
            ),
            Err(_) => {}
        }
        pause = (2 * pause).min(REPORT_EVERY);
    }
}
