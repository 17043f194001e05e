//! Finds the fences that cutovers have put on a database.

use pgbraid_core::cutover::Gate;
use pgbraid_core::schema::FENCE_PREFIX;
use serde::Deserialize;

use crate::pg::{Db, Result};

/// The comment on a fence's gate, which is a sequence, is this text followed by the subscription's name.
pub const LABEL: &str = "The gate of pgbraid cutover for subscription ";

/// The fence of the subscription with this token, as it was when it was looked up.
#[derive(Debug, Deserialize)]
pub struct Fence {
    pub token: String,
    pub gate: Gate,
    /// The OID of the gate.
    pub oid: u32,
    /// Identifies the database that the cutover hands over to. It is stored as the comment on the fence's function.
    pub target: Option<String>,
}

/// The fences that subscriptions of this name have in the database.
pub fn all(db: &mut Db, name: &str) -> Result<Vec<Fence>> {
    let sql = r"WITH gate AS MATERIALIZED (
                    SELECT c.oid, c.relname FROM pg_class c JOIN pg_namespace n ON n.oid = c.relnamespace
                    WHERE n.nspname = 'pgbraid' AND c.relkind = 'S' AND c.relname LIKE 'gate\_%'
                      AND obj_description(c.oid, 'pg_class') = $1)
                SELECT substr(relname, 6) AS token, coalesce(pg_sequence_last_value(oid), 0) AS gate, oid::int8,
                       (SELECT obj_description(p.oid, 'pg_proc') FROM pg_proc p JOIN pg_namespace n ON n.oid = pronamespace
                        WHERE nspname = 'pgbraid' AND proname = ($2 || substr(relname, 6))::name) AS target
                FROM gate";
    db.rows(sql, &[&format!("{LABEL}{name}"), FENCE_PREFIX])
}

pub fn find(db: &mut Db, name: &str, token: &str) -> Result<Option<Fence>> {
    Ok(all(db, name)?.into_iter().find(|fence| fence.token == token))
}
