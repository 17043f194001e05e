//! The rows of `pgbraid.blocked`: for each slot, the error that a person must fix before apply can go on.

use pgbraid_core::Lsn;
use pgbraid_core::text::literal;
use serde::Deserialize;

use super::SlotKind;
use crate::pg::{Db, Error, Result};

const HIDDEN: &str = "a change cannot be applied\ndetail: The cause may quote row values, and this role may not read every subscribed table.\nhint: The daemon's log has the cause. pgbraid status also shows it, when run as the daemon's role.";

#[derive(Debug, Clone, PartialEq, Eq, Deserialize)]
pub struct Blocked {
    #[serde(rename = "lane")]
    pub slot: SlotKind,
    pub commit_lsn: Option<Lsn>,
    pub relation: Option<String>,
    pub sqlstate: Option<String>,
    pub error: String,
}

pub fn blocked(db: &mut Db, name: &str) -> Result<Vec<Blocked>> {
    let sql = "SELECT has_column_privilege('pgbraid.blocked', 'error', 'SELECT') FROM pgbraid.blocked WHERE subscription = $1";
    let Some(&may_read) = db.column::<bool>(sql, &[name])?.first() else { return Ok(Vec::new()) };
    let error = if may_read { "error".to_owned() } else { literal(HIDDEN) };
    let sql = format!(
        "SELECT lane, commit_lsn, relation, sqlstate, {error} AS error FROM pgbraid.blocked WHERE subscription = $1 ORDER BY lane DESC"
    );
    db.rows(&sql, &[name])
}

pub(super) fn block(db: &mut Db, name: &str, slot: SlotKind, error: &Error) -> Result<()> {
    let sql = "INSERT INTO pgbraid.blocked (subscription, lane, commit_lsn, error, relation, sqlstate)
               VALUES ($1, $2, nullif($3, '')::pg_lsn, $4, nullif($5, ''), nullif($6, ''))
               ON CONFLICT (subscription, lane) DO UPDATE
               SET (commit_lsn, error, relation, sqlstate) = (excluded.commit_lsn, $4, excluded.relation, excluded.sqlstate)";
    let commit = error.commit.map(|commit| commit.to_string()).unwrap_or_default();
    let [table, code] = [&error.table, &error.code].map(|text| text.as_deref().unwrap_or_default());
    db.query(sql, &[name, slot.word(), &commit, &error.problem.to_string(), table, code]).map(drop)
}

/// Returns whether the slot was blocked.
pub fn unblock(db: &mut Db, name: &str, slot: SlotKind) -> Result<bool> {
    let sql = "DELETE FROM pgbraid.blocked WHERE subscription = $1 AND lane = $2";
    Ok(db.query(sql, &[name, slot.word()])?.affected() != Some(0))
}
