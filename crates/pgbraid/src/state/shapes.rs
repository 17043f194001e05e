//! The rows of `pgbraid.shape`: what each side's catalog said about a table at the last look.

use hashbrown::{HashMap, HashSet};
use pgbraid_core::drift::Shape;
use pgbraid_core::text::array;
use serde::Deserialize;

use crate::catalog::shapes::HashedShape;
use crate::pg::{Db, Result, Side};

/// A table that is published, with the hashes of its stored shapes.
#[derive(Deserialize)]
pub struct Known {
    pub source: u32,
    /// The target table, once it has been copied.
    pub target: Option<u32>,
    pub source_hash: Option<i64>,
    pub target_hash: Option<i64>,
}

pub fn known(db: &mut Db, subscription: &str) -> Result<Vec<Known>> {
    let sql = "SELECT json_build_array(source_oid, max(target), max(source_hash), max(target_hash))
               FROM (SELECT source_oid, CASE stage WHEN 'ready' THEN target::oid::int8 END, NULL::int8, NULL::int8, true
                     FROM pgbraid.member WHERE subscription = $1 AND left_lsn IS NULL
                     UNION ALL
                     SELECT source_oid, NULL, CASE side WHEN 'source' THEN hash END, CASE side WHEN 'target' THEN hash END, false
                     FROM pgbraid.shape WHERE subscription = $1) each_row(source_oid, target, source_hash, target_hash, is_published)
               GROUP BY source_oid HAVING bool_or(is_published)";
    db.column(sql, &[subscription])
}

/// By the OIDs of the source's tables.
pub fn load(db: &mut Db, subscription: &str, side: Side, oids: &[u32]) -> Result<HashMap<u32, Shape>> {
    if oids.is_empty() {
        return Ok(HashMap::new());
    }
    let sql = "SELECT json_build_array(source_oid, shape) FROM pgbraid.shape
               WHERE subscription = $1 AND side = $2 AND source_oid = ANY ($3::int8[])";
    Ok(db.column(sql, &[subscription, &side.to_string(), &array(oids)])?.into_iter().collect())
}

/// Each shape comes with the OID of the source's table.
pub fn store(db: &mut Db, subscription: &str, side: Side, shapes: &[(u32, HashedShape)]) -> Result<()> {
    if shapes.is_empty() {
        return Ok(());
    }
    let sql = "INSERT INTO pgbraid.shape
               SELECT $1, oid, $2, hash, partitions::int8[], shape
               FROM ROWS FROM (unnest($3::int8[]), unnest($4::int8[]), unnest($5::text[]), json_array_elements($6::json))
                    g(oid, hash, partitions, shape)
               ON CONFLICT (subscription, source_oid, side)
               DO UPDATE SET hash = excluded.hash, partitions = excluded.partitions, shape = excluded.shape";
    let values = [
        subscription,
        &side.to_string(),
        &array(shapes.iter().map(|(oid, _)| oid)),
        &array(shapes.iter().map(|(_, it)| it.hash)),
        &array(shapes.iter().map(|(_, it)| array(it.shape.partition_oids()))),
        &serde_json::to_string(&shapes.iter().map(|(_, it)| &it.shape).collect::<Vec<_>>())
            .expect("a shape has no map"),
    ];
    db.query(sql, &values).map(drop)
}

/// Deletes the target's shapes of these tables, and both fingerprints. The next look reads them afresh.
pub fn forget_targets(db: &mut Db, subscription: &str, oids: &[u32]) -> Result<()> {
    let sql = "DELETE FROM pgbraid.shape WHERE subscription = $1 AND source_oid = ANY (0::int8 || $2::int8[]) AND (source_oid = 0 OR side = 'target')";
    db.query(sql, &[subscription, &array(oids)]).map(drop)
}

/// The fingerprint that the side's catalog had before its stored shapes were last found to be up to date.
pub fn fingerprint(db: &mut Db, subscription: &str, side: Side) -> Result<Option<i64>> {
    let sql = "SELECT max(hash) FROM pgbraid.shape WHERE subscription = $1 AND source_oid = 0 AND side = $2";
    db.value(sql, &[subscription, &side.to_string()])
}

/// The entry for [`store`] that sets the fingerprint.
pub fn as_fingerprint(hash: i64) -> (u32, HashedShape) {
    (0, HashedShape { hash, shape: Shape::default() })
}

/// The source's partitions of the tables that are published as their root.
pub fn partitions(db: &mut Db, subscription: &str) -> Result<HashSet<u32>> {
    let sql = "SELECT unnest(partitions) FROM pgbraid.shape WHERE subscription = $1 AND side = 'source'";
    Ok(db.column(sql, &[subscription])?.into_iter().collect())
}
