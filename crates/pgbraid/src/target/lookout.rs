//! Looks for the deadlock that the server cannot see.

use pgbraid_core::sql::array;

use crate::db::Db;
use crate::error::Result;

/// Whether the backend `pid` waits for one of `others`, directly or through sessions that are not ours.
pub fn waits_for(db: &mut Db, pid: i32, others: &[i32]) -> Result<bool> {
    // Most probes find no wait at all, and this asks that cheaply.
    if db.execute(&format!("SELECT WHERE pg_blocking_pids({pid}) <> '{{}}'"))?.is_empty() {
        return Ok(false);
    }
    let sql = "WITH RECURSIVE blocker(pid) AS (
                   SELECT unnest(pg_blocking_pids($1::int)) UNION SELECT unnest(pg_blocking_pids(pid)) FROM blocker)
               SELECT FROM blocker WHERE pid = ANY ($2::int[]) LIMIT 1";
    Ok(!db.query(sql, &[&pid.to_string(), &array(others)])?.is_empty())
}
