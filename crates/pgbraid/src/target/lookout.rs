//! Looks for the deadlock that the server cannot see.

use crate::db::Db;
use crate::error::Result;

/// In place of a process id: a prepared transaction.
pub const PREPARED: i32 = 0;

/// The backends that the backend `pid` waits for, directly or through others.
pub fn blockers(db: &mut Db, pid: i32) -> Result<Vec<i32>> {
    // Most probes find no wait at all, and this asks that cheaply.
    if db.execute(&format!("SELECT WHERE pg_blocking_pids({pid}) <> '{{}}'"))?.is_empty() {
        return Ok(Vec::new());
    }
    // Writers take turns at making a table longer, and keep that lock only for a moment.
    let sql = "WITH RECURSIVE blocker(pid) AS (
                   SELECT unnest(pg_blocking_pids($1::int))
                   WHERE NOT EXISTS (SELECT FROM pg_stat_get_activity($1::int) WHERE wait_event = 'extend')
                   UNION SELECT unnest(pg_blocking_pids(pid)) FROM blocker WHERE pid <> 0)
               SELECT pid FROM blocker";
    db.column(sql, &[&pid.to_string()])
}
