//! A subscription's row in `pgbraid.ddl`, which it has while it follows the schema.

use pgbraid_core::Lsn;
use pgbraid_core::ddl::{AlteredType, Ddl};
use serde::Deserialize;
use serde_json::json;

use super::ownership;
use crate::pg::{Db, Result};

/// schema.sql explains the fields.
#[derive(Debug, Default, Deserialize)]
pub struct DdlState {
    pub since: Lsn,
    pub key: i64,
    pub position: i64,
    pub last_commit: Lsn,
    pub last_xid: Option<u64>,
    pub altered_types: Vec<AlteredType>,
}

pub fn load(db: &mut Db, subscription: &str) -> Result<DdlState> {
    db.row("SELECT * FROM pgbraid.ddl WHERE subscription = $1", &[subscription])?
        .ok_or_else(ownership::superseded)
}

pub fn store(
    db: &mut Db,
    subscription: &str,
    DdlState { since, key, position, .. }: &DdlState,
) -> Result<()> {
    let sql = "INSERT INTO pgbraid.ddl (subscription, since, key, position) VALUES ($1, $2, $3, $4)
               ON CONFLICT (subscription) DO UPDATE SET since = $2, key = $3, position = $4";
    db.query(sql, &[subscription, &since.to_string(), &key.to_string(), &position.to_string()]).map(drop)
}

pub fn remove(db: &mut Db, subscription: &str) -> Result<()> {
    db.query("DELETE FROM pgbraid.ddl WHERE subscription = $1", &[subscription]).map(drop)
}

/// Records a command in the transaction that runs it. Returns whether the user has said to skip it.
pub fn note_command(db: &mut Db, subscription: &str, ddl: &Ddl, commit: Lsn) -> Result<bool> {
    let sql = "UPDATE pgbraid.ddl d SET last_commit = $2, last_xid = $3, skipped = array_remove(d.skipped, $4)
               FROM pgbraid.ddl before WHERE d.subscription = $1 AND before.subscription = $1 RETURNING $4 = ANY (before.skipped)";
    db.value(sql, &[subscription, &commit.to_string(), &ddl.xid.to_string(), &ddl.lsn.to_string()])
}

/// Whether no DDL has run since the transaction `last_commit`. None can then begin until this transaction ends.
pub fn hold_at(db: &mut Db, subscription: &str, last_commit: Lsn) -> Result<bool> {
    let sql = "SELECT FROM pgbraid.ddl WHERE subscription = $1 AND last_commit = $2 FOR SHARE SKIP LOCKED";
    Ok(!db.query(sql, &[subscription, &last_commit.to_string()])?.is_empty())
}

pub fn skip(db: &mut Db, subscription: &str, command: Lsn) -> Result<()> {
    let sql = "UPDATE pgbraid.ddl SET skipped = skipped || $2::pg_lsn WHERE subscription = $1";
    db.query(sql, &[subscription, &command.to_string()]).map(drop)
}

pub fn add_altered_type(db: &mut Db, subscription: &str, altered: &AlteredType) -> Result<()> {
    let sql = "UPDATE pgbraid.ddl SET altered_types = altered_types || $2::jsonb WHERE subscription = $1";
    db.query(sql, &[subscription, &json!([altered]).to_string()]).map(drop)
}

pub fn set_altered_types(db: &mut Db, subscription: &str, all: &[AlteredType]) -> Result<()> {
    db.query(
        "UPDATE pgbraid.ddl SET altered_types = $2 WHERE subscription = $1",
        &[subscription, &json!(all).to_string()],
    )
    .map(drop)
}
