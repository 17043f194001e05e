//! Takes locks that the application competes for, and the one that keeps cutovers apart.
//!
//! While a request waits, the application's statements queue behind it. So it waits briefly, and if
//! that fails it steps out of the queue until the transactions that were in the way have ended: one
//! that sits idle for an hour delays the others once. No lock is held while another is waited for,
//! so none can be part of a deadlock.

use std::time::{Duration, Instant};

use pgbraid_core::text::{TableName, list, literal, printable};
use pgbraid_pq::Interrupt;
use serde::Deserialize;

use crate::pg::sqlstate;
use crate::pg::{Db, Error, Result};

/// The first wait in the queue, and the longest. Each is twice the one before.
const QUEUE_TIME: (Duration, Duration) = (Duration::from_millis(100), Duration::from_secs(2));
const POLL: Duration = Duration::from_millis(25);
/// Only a longer wait is worth a line.
const QUIET_WAIT: Duration = Duration::from_secs(1);

/// Who is in the way of a statement.
#[derive(Clone, Copy)]
pub enum LockHolders<'a> {
    /// The transactions that have written to the table with this OID.
    Writers(u32, &'a TableName),
    /// All that use the relation with this OID.
    Users(u32, &'a TableName),
    /// The holders of the advisory lock with this name.
    Holders(&'a str),
}

impl LockHolders<'_> {
    /// Their rows in `pg_locks`.
    fn rows(self) -> String {
        let lock = match self {
            Self::Writers(oid, _) => {
                format!("relation = {oid} AND mode NOT IN ('AccessShareLock', 'RowShareLock')")
            }
            Self::Users(oid, _) => format!("relation = {oid}"),
            Self::Holders(name) => format!(
                "locktype = 'advisory' AND objsubid = 1 AND (classid::int8 << 32 | objid::int8) = {}",
                key(name)
            ),
        };
        format!(
            "FROM pg_locks WHERE granted AND {lock}
             AND database = (SELECT oid FROM pg_database WHERE datname = current_database())"
        )
    }

    fn deed(self) -> String {
        match self {
            Self::Writers(_, name) => format!("has written to {name}"),
            Self::Users(_, name) => format!("uses {name}"),
            Self::Holders(_) => "has written to a published table".into(),
        }
    }
}

/// The key of the advisory lock with this name, as SQL.
pub fn key(name: &str) -> String {
    format!("hashtextextended({}, 0)", literal(name))
}

/// Runs statements as one transaction until they get their lock, and says when the last attempt began.
pub fn patiently(db: &mut Db, sql: &str, rivals: LockHolders<'_>, give_up: &Interrupt) -> Result<Instant> {
    let (mut queue_time, mut waiting_for) = (QUEUE_TIME.0, String::new());
    loop {
        let started = Instant::now();
        let outcome = match db.execute(&format!("SET LOCAL lock_timeout = {}; {sql}", queue_time.as_millis()))
        {
            Ok(_) => return Ok(started),
            Err(error) if error.has_code(sqlstate::LOCK_NOT_AVAILABLE) => {
                outlast(db, rivals, &mut waiting_for, give_up)
            }
            Err(error) => Err(error),
        };
        // The queue that has built up gets as long to clear.
        outcome
            .and_then(|()| sleep(queue_time, give_up))
            .map_err(|error| error.map(|problem| problem.detail(&waiting_for)))?;
        queue_time = (2 * queue_time).min(QUEUE_TIME.1);
    }
}

/// Waits, outside the queue, for the transactions that hold the lock now.
fn outlast(
    db: &mut Db,
    rivals: LockHolders<'_>,
    waiting_for: &mut String,
    give_up: &Interrupt,
) -> Result<()> {
    #[derive(PartialEq, Deserialize)]
    struct Holder {
        transaction: String,
        who: String,
        may_be_vacuum: bool,
    }
    let sql = format!(
        "SELECT virtualtransaction AS transaction, coalesce('process ' || pid, 'a prepared transaction') AS who,
                bool_and(mode = 'ShareUpdateExclusiveLock') AS may_be_vacuum {} GROUP BY 1, 2",
        rivals.rows()
    );
    let (mut holders, started, mut has_told) = (db.rows::<Holder>(&sql, &[])?, Instant::now(), false);
    while !holders.is_empty() {
        let who = list(holders.iter().map(|holder| &holder.who));
        let what = format!("the end of each transaction that {}: {who}", rivals.deed());
        *waiting_for = format!("It was waiting for {what}.");
        if started.elapsed() > QUIET_WAIT && !std::mem::replace(&mut has_told, true) {
            tracing::info!("waiting for {}", printable(&what));
        }
        sleep(POLL, give_up)?;
        if let LockHolders::Writers(_, table) | LockHolders::Users(_, table) = rivals
            && holders.iter().any(|holder| holder.may_be_vacuum)
        {
            displace_autovacuum(db, table)?;
        }
        let now: Vec<Holder> = db.rows(&sql, &[])?;
        holders.retain(|holder| now.contains(holder));
    }
    Ok(())
}

/// Autovacuum yields only to a request that has waited for `deadlock_timeout`. This one holds up no reads or writes.
fn displace_autovacuum(db: &mut Db, table: &TableName) -> Result<()> {
    let sql = format!(
        "SELECT set_config('lock_timeout', (setting::int8 + 500)::text, true) FROM pg_settings WHERE name = 'deadlock_timeout';
         LOCK ONLY {table} IN SHARE UPDATE EXCLUSIVE MODE"
    );
    match db.execute(&sql) {
        Err(error) if error.has_code(sqlstate::LOCK_NOT_AVAILABLE) => Ok(()),
        outcome => outcome.map(drop),
    }
}

pub fn sleep(time: Duration, interrupt: &Interrupt) -> Result<()> {
    interrupt.sleep(time).map_err(|_| Error::interrupted())
}

fn turn(name: &str) -> String {
    format!("pgbraid cutover {name}")
}

/// Makes this session the only one in its database that works on a cutover of this name, if it can.
pub fn try_turn(db: &mut Db, name: &str) -> Result<bool> {
    db.value(&format!("SELECT pg_try_advisory_lock({})", key(&turn(name))), &[])
}

/// Waits for that. From then on nothing that an earlier cutover has sent can still take effect.
///
/// `former` is a backend of this process's own, which may not have noticed that it was abandoned.
pub fn await_turn(db: &mut Db, name: &str, former: Option<i32>, interrupt: &Interrupt) -> Result<()> {
    if let Some(pid) = former {
        let rows = LockHolders::Holders(&turn(name)).rows();
        db.execute(&format!("SELECT pg_terminate_backend(pid) {rows} AND pid = {pid}"))?;
    }
    let (started, mut has_told) = (Instant::now(), false);
    let mut wait = || {
        while !try_turn(db, name)? {
            if started.elapsed() > QUIET_WAIT && !std::mem::replace(&mut has_told, true) {
                tracing::info!("waiting for another cutover of subscription \"{name}\" to end");
            }
            sleep(POLL / 5, interrupt)?;
        }
        Ok(())
    };
    wait().map_err(|error: Error| {
        error.map(|problem| problem.detail("It was waiting for another cutover to end."))
    })
}
