//! Reads the shapes of tables, on either server.

use pgbraid_core::drift::Shape;
use pgbraid_core::text::array;
use serde::Deserialize;

use super::expand;
use crate::pg::{Db, Result};

#[derive(Debug, Clone, Deserialize)]
pub struct HashedShape {
    pub hash: i64,
    pub shape: Shape,
}

/// The shapes of those of the tables that exist. On the target there are no `publications`.
pub fn all(
    db: &mut Db,
    oids: impl Iterator<Item = u32>,
    publications: &[String],
) -> Result<Vec<HashedShape>> {
    changed(db, &oids.map(|oid| (oid, 0)).collect::<Vec<_>>(), publications)
}

/// Like [`all`], without the tables whose shape still has the hash that is given with their OID.
pub fn changed(db: &mut Db, known: &[(u32, i64)], publications: &[String]) -> Result<Vec<HashedShape>> {
    if known.is_empty() {
        return Ok(Vec::new());
    }
    let (oids, hashes) = (array(known.iter().map(|it| it.0)), array(known.iter().map(|it| it.1)));
    db.rows(&expand(include_str!("shapes.sql"), db), &[&oids, &hashes, &array(publications)])
}
