//! Takes the locks that the application competes for, and the lock that allows only one cutover at a time.
//!
//! While a lock request waits, the application's statements queue behind it. So a request waits only briefly. If it
//! times out, it is not repeated until the transactions that blocked it have ended, so a transaction that is idle for
//! an hour delays the application only once. No lock is held while another is requested, so no request is part of a
//! deadlock.

use std::time::{Duration, Instant};

use pgbraid_core::text::{TableName, list};
use pgbraid_pq::Interrupt;
use serde::Deserialize;

use crate::pg::wait::WaitNotice;
use crate::pg::{Db, Error, Lock, Result, sqlstate, wait};

const FIRST_LOCK_TIMEOUT: Duration = Duration::from_millis(100);
const LONGEST_LOCK_TIMEOUT: Duration = Duration::from_secs(2);
const POLL: Duration = Duration::from_millis(25);

/// The transactions that can block a statement.
#[derive(Clone, Copy)]
pub enum LockHolders<'a> {
    /// The transactions that have written to the table with this OID.
    Writers(u32, &'a TableName),
    /// The transactions that have any lock on the relation with this OID.
    Users(u32, &'a TableName),
    /// The transactions that share the fence's advisory lock.
    Fence(Lock<'a>),
    /// The transactions that have opened a large object, and have written something.
    LargeObjects,
}

impl LockHolders<'_> {
    /// A `FROM` clause for their rows in `pg_locks`. Unlike [`Lock::holders`], it includes prepared transactions.
    fn rows(self) -> String {
        let lock = match self {
            Self::Writers(oid, _) => {
                format!("relation = {oid} AND mode NOT IN ('AccessShareLock', 'RowShareLock')")
            }
            Self::Users(oid, _) => format!("relation = {oid}"),
            Self::Fence(lock) => lock.condition(),
            Self::LargeObjects => "relation = 'pg_largeobject'::regclass AND mode = 'RowExclusiveLock'
                 AND virtualtransaction IN (SELECT virtualtransaction FROM pg_locks WHERE locktype = 'transactionid' AND granted)"
                .into(),
        };
        format!(
            "FROM pg_locks WHERE granted AND {lock}
             AND database = (SELECT oid FROM pg_database WHERE datname = current_database())"
        )
    }

    fn description(self) -> String {
        match self {
            Self::Writers(_, name) => format!("has written to {name}"),
            Self::Users(_, name) => format!("uses {name}"),
            Self::LargeObjects => "may have written a large object".into(),
            Self::Fence(_) => "has written to a published table".into(),
        }
    }
}

/// Runs `sql` as one transaction, and repeats it until it gets its lock. Returns when the last attempt began.
pub fn execute(db: &mut Db, sql: &str, blockers: LockHolders<'_>, give_up: &Interrupt) -> Result<Instant> {
    let (mut timeouts, mut waiting_for) =
        (wait::backoff(FIRST_LOCK_TIMEOUT, LONGEST_LOCK_TIMEOUT), String::new());
    // The pause between attempts lets the statements finish that have queued behind the request.
    let pauses = wait::backoff(FIRST_LOCK_TIMEOUT, LONGEST_LOCK_TIMEOUT);
    let is_locked = |error: &Error| error.has_code(sqlstate::LOCK_NOT_AVAILABLE);
    wait::retry(give_up, pauses, is_locked, || {
        let (started, timeout) = (Instant::now(), timeouts.next().unwrap_or(LONGEST_LOCK_TIMEOUT));
        let outcome = db.execute(&format!("SET LOCAL lock_timeout = {}; {sql}", timeout.as_millis()));
        if outcome.as_ref().is_err_and(is_locked) {
            wait_for_end(db, blockers, &mut waiting_for, give_up)?;
        }
        outcome.map(|_| started)
    })
    .map_err(|error| error.map(|problem| problem.detail(&waiting_for)))
}

/// Waits for the end of the transactions that hold the lock now.
pub fn wait(db: &mut Db, holders: LockHolders<'_>, give_up: &Interrupt) -> Result<()> {
    let mut waiting_for = String::new();
    wait_for_end(db, holders, &mut waiting_for, give_up)
        .map_err(|error| error.map(|problem| problem.detail(&waiting_for)))
}

/// Waits for the end of the transactions that hold the lock now, without requesting it. Names them in `detail`.
fn wait_for_end(
    db: &mut Db,
    blockers: LockHolders<'_>,
    detail: &mut String,
    give_up: &Interrupt,
) -> Result<()> {
    #[derive(Clone, PartialEq, Deserialize)]
    struct Holder {
        transaction: String,
        who: String,
        may_be_vacuum: bool,
    }
    let sql = format!(
        "SELECT virtualtransaction AS transaction, coalesce('process ' || pid, 'a prepared transaction') AS who,
                bool_and(mode = 'ShareUpdateExclusiveLock') AS may_be_vacuum {} GROUP BY 1, 2",
        blockers.rows()
    );
    let (mut remaining, mut notice) = (wait::Remaining::new(), WaitNotice::start());
    wait::until(give_up, POLL, || {
        let holders: &[Holder] = remaining.among(&db.rows(&sql, &[])?);
        if holders.is_empty() {
            return Ok(Some(()));
        }
        let who = list(holders.iter().map(|holder| &holder.who));
        let what = format!("the end of each transaction that {}: {who}", blockers.description());
        *detail = format!("It was waiting for {what}.");
        notice.waiting_for(what);
        if let LockHolders::Writers(_, table) | LockHolders::Users(_, table) = blockers
            && holders.iter().any(|holder| holder.may_be_vacuum)
        {
            cancel_autovacuum(db, table)?;
        }
        Ok(None)
    })
}

/// The server cancels autovacuum only for a lock request that has waited for `deadlock_timeout`. A request in this lock
/// mode can wait that long, because it blocks neither reads nor writes.
fn cancel_autovacuum(db: &mut Db, table: &TableName) -> Result<()> {
    let sql = format!(
        "SELECT set_config('lock_timeout', (setting::int8 + 500)::text, true) FROM pg_settings WHERE name = 'deadlock_timeout';
         LOCK ONLY {table} IN SHARE UPDATE EXCLUSIVE MODE"
    );
    match db.execute(&sql) {
        Err(error) if error.has_code(sqlstate::LOCK_NOT_AVAILABLE) => Ok(()),
        outcome => outcome.map(drop),
    }
}

/// Takes [`Lock::Cutover`]. From then on, no statement that an earlier cutover has sent can still take effect.
///
/// `former` is a backend of this process that is terminated first, since it may not have noticed that its client is
/// gone.
pub fn lock_cutover(db: &mut Db, name: &str, former: Option<i32>, interrupt: &Interrupt) -> Result<()> {
    let (lock, mut notice) = (Lock::Cutover(name), WaitNotice::start());
    if let Some(pid) = former {
        db.execute(&format!("SELECT pg_terminate_backend(pid) {} AND pid = {pid}", lock.holders()))?;
    }
    wait::until(interrupt, POLL / 5, || {
        notice.waiting_for(format_args!("another cutover of subscription \"{name}\" to end"));
        Ok(lock.try_take(db)?.then_some(()))
    })
    .map_err(|error| error.map(|problem| problem.detail("It was waiting for another cutover to end.")))
}
