//! Keeps `pgbraid.carried`: what pgbraid has copied outside the stream, and so may overwrite.

use hashbrown::HashMap;
use pgbraid_core::text::{TableName, array};

use crate::pg::{Db, Result};

/// The proof of each large object by its OID, and of each table by its quoted name. One without a proof is replaceable
/// whatever it holds.
pub type Carried = HashMap<String, Option<String>>;

pub fn load(db: &mut Db, subscription: &str) -> Result<Carried> {
    let sql =
        "SELECT coalesce(json_object_agg(object, proof), '{}') FROM pgbraid.carried WHERE subscription = $1";
    let all: std::collections::HashMap<String, Option<String>> = db.value(sql, &[subscription])?;
    Ok(all.into_iter().collect())
}

/// Each is given by its OID and the hash of its contents.
pub fn add_large_objects(db: &mut Db, subscription: &str, objects: &[(u32, &str)]) -> Result<()> {
    let sql = "INSERT INTO pgbraid.carried AS it SELECT $1, unnest($2::text[]), unnest($3::text[])
               ON CONFLICT (subscription, object) DO UPDATE SET proof = excluded.proof WHERE it.proof <> excluded.proof";
    db.query(
        sql,
        &[subscription, &array(objects.iter().map(|it| it.0)), &array(objects.iter().map(|it| it.1))],
    )
    .map(drop)
}

/// Notes that the rows which this transaction writes to the table are copies.
pub fn add_table(db: &mut Db, subscription: &str, table: &TableName) -> Result<()> {
    let sql = "INSERT INTO pgbraid.carried AS it VALUES ($1, $2, xid(pg_current_xact_id())::text)
               ON CONFLICT (subscription, object) DO UPDATE SET proof = it.proof || ',' || excluded.proof";
    db.query(sql, &[subscription, &table.to_string()]).map(drop)
}

/// For a database behind a fence, where nobody else writes to them.
pub fn add_fenced(db: &mut Db, subscription: &str, objects: &Carried) -> Result<()> {
    db.query(
        "INSERT INTO pgbraid.carried SELECT $1, unnest($2::text[])",
        &[subscription, &array(objects.keys())],
    )
    .map(drop)
}

pub fn remove(db: &mut Db, subscription: &str, objects: &[u32]) -> Result<()> {
    let sql = "DELETE FROM pgbraid.carried WHERE subscription = $1 AND object = ANY ($2::text[])";
    db.query(sql, &[subscription, &array(objects)]).map(drop)
}
