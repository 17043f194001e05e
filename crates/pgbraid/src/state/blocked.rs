//! The rows of `pgbraid.blocked`: for each slot, the error that a person must fix before apply can go on.

use pgbraid_core::Lsn;
use serde::Deserialize;

use super::SlotKind;
use crate::pg::{Db, Error, Result};

#[derive(Debug, Deserialize)]
pub struct Blocked {
    #[serde(rename = "lane")]
    pub slot: SlotKind,
    pub commit_lsn: Option<Lsn>,
    pub error: String,
}

pub fn blocked(db: &mut Db, name: &str) -> Result<Vec<Blocked>> {
    let sql =
        "SELECT lane, commit_lsn, error FROM pgbraid.blocked WHERE subscription = $1 ORDER BY lane DESC";
    db.rows(sql, &[name])
}

pub(super) fn block(db: &mut Db, name: &str, slot: SlotKind, error: &Error) -> Result<()> {
    let sql = "INSERT INTO pgbraid.blocked (subscription, lane, commit_lsn, error) VALUES ($1, $2, nullif($3, '')::pg_lsn, $4)
               ON CONFLICT (subscription, lane) DO UPDATE SET commit_lsn = excluded.commit_lsn, error = excluded.error";
    let commit = error.commit.map(|commit| commit.to_string()).unwrap_or_default();
    db.query(sql, &[name, slot.word(), &commit, &error.problem.to_string()]).map(drop)
}

/// Returns whether the slot was blocked.
pub fn unblock(db: &mut Db, name: &str, slot: SlotKind) -> Result<bool> {
    let sql = "DELETE FROM pgbraid.blocked WHERE subscription = $1 AND lane = $2";
    Ok(db.query(sql, &[name, slot.word()])?.affected() != Some(0))
}
