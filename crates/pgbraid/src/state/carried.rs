//! Keeps `pgbraid.carried`: what pgbraid has copied outside the stream, and so may overwrite.

use std::fmt::Display;

use hashbrown::HashSet;
use pgbraid_core::text::array;

use crate::pg::{Db, Result};

/// The OID of each large object, and the quoted name of each table.
pub fn load(db: &mut Db, subscription: &str) -> Result<HashSet<String>> {
    let sql = "SELECT ARRAY(SELECT object FROM pgbraid.carried WHERE subscription = $1)";
    Ok(db.value::<Vec<String>>(sql, &[subscription])?.into_iter().collect())
}

pub fn add(db: &mut Db, subscription: &str, objects: impl IntoIterator<Item = impl Display>) -> Result<()> {
    let sql = "INSERT INTO pgbraid.carried SELECT $1, unnest($2::text[]) ON CONFLICT DO NOTHING";
    db.query(sql, &[subscription, &array(objects)]).map(drop)
}

pub fn remove(db: &mut Db, subscription: &str, objects: &[u32]) -> Result<()> {
    let sql = "DELETE FROM pgbraid.carried WHERE subscription = $1 AND object = ANY ($2::text[])";
    db.query(sql, &[subscription, &array(objects)]).map(drop)
}
