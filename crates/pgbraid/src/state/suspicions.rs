//! The column `suspicion` of `pgbraid.member`. Only a comparison that began after its last change can end it.

use hashbrown::HashMap;
use pgbraid_core::Lsn;
use pgbraid_core::drift::{Finding, SchemaChange, Suspicion};
use pgbraid_core::text::array;
use serde_json::json;

use crate::pg::{Db, Result};

/// Replaces the suspicion of each of these tables by what `change` makes of it, with a new id. Call it in a transaction.
pub fn update(
    db: &mut Db,
    subscription: &str,
    oids: &[u32],
    mut change: impl FnMut(u32, Option<Suspicion>) -> Option<Suspicion>,
) -> Result<()> {
    if oids.is_empty() {
        return Ok(());
    }
    let sql = "SELECT json_build_array(source_oid, suspicion) FROM pgbraid.member
               WHERE subscription = $1 AND source_oid = ANY ($2::int8[]) FOR UPDATE";
    let stored: Vec<(u32, Option<Suspicion>)> = db.column(sql, &[subscription, &array(oids)])?;
    let changed: HashMap<u32, Suspicion> = stored
        .into_iter()
        .filter_map(|(oid, it)| Some((oid, Suspicion { id: fastrand::u32(..), ..change(oid, it)? })))
        .collect();
    let sql = "UPDATE pgbraid.member SET suspicion = g.suspicion FROM unnest($2::int8[], $3::jsonb[]) g(oid, suspicion)
               WHERE subscription = $1 AND source_oid = g.oid";
    db.query(sql, &[subscription, &array(changed.keys()), &array(changed.values().map(|it| json!(it)))])
        .map(drop)
}

/// Adds a change on the source to the suspicion of each of these tables. Call it in a transaction.
pub fn add(db: &mut Db, subscription: &str, oids: &[u32], change: &SchemaChange) -> Result<()> {
    update(db, subscription, oids, |_, known| {
        Some(known.unwrap_or_default().with(vec![change.clone()], Vec::new()))
    })
}

/// Records that the tables were equal at `lsn`. Each comes with the id of the suspicion that this ends.
pub fn end(db: &mut Db, subscription: &str, tables: &[(u32, u32)], lsn: Lsn) -> Result<()> {
    if tables.is_empty() {
        return Ok(());
    }
    let sql = "UPDATE pgbraid.member SET compared_lsn = greatest(compared_lsn, $4),
                   suspicion = CASE WHEN (suspicion ->> 'id')::int8 <> g.id THEN suspicion END
               FROM unnest($2::int8[], $3::int8[]) g(oid, id) WHERE subscription = $1 AND source_oid = g.oid";
    let (oids, ids) = (array(tables.iter().map(|it| it.0)), array(tables.iter().map(|it| it.1)));
    db.query(sql, &[subscription, &oids, &ids, &lsn.to_string()]).map(drop)
}

/// Stores what a comparison has found, unless the table's suspicion no longer has this id.
pub fn set_finding(
    db: &mut Db,
    subscription: &str,
    oid: u32,
    id: u32,
    finding: Option<&Finding>,
) -> Result<()> {
    let sql = "UPDATE pgbraid.member SET suspicion = jsonb_set(suspicion, '{finding}', $4)
               WHERE subscription = $1 AND source_oid = $2 AND suspicion ->> 'id' = $3 AND suspicion -> 'finding' <> $4";
    db.query(sql, &[subscription, &oid.to_string(), &id.to_string(), &json!(finding).to_string()]).map(drop)
}

pub fn exist(db: &mut Db, subscription: &str) -> Result<bool> {
    let sql = "SELECT EXISTS (SELECT FROM pgbraid.member WHERE subscription = $1 AND suspicion IS NOT NULL AND left_lsn IS NULL)";
    db.value(sql, &[subscription])
}

/// Has every suspected table compared again. The user may have repaired it while no daemon was running.
pub fn forget_findings(db: &mut Db, subscription: &str) -> Result<()> {
    let sql = "UPDATE pgbraid.member SET suspicion = jsonb_set(suspicion, '{finding}', 'null')
               WHERE subscription = $1 AND suspicion IS NOT NULL";
    db.query(sql, &[subscription]).map(drop)
}
