//! Reads the source's tables that pgbraid's own publication could hold.

use pgbraid_core::text::{Pattern, TableName, array};
use serde::Deserialize;

use super::expand;
use crate::pg::{Db, Result};

#[derive(Debug, Deserialize)]
struct Alias {
    name: TableName,
    on_search_path: bool,
}

/// A table that could be published.
#[derive(Debug, Deserialize)]
pub struct Candidate {
    pub oid: u32,
    pub name: TableName,
    /// The table and the partitioned tables above it. A pattern may name any of them.
    aliases: Vec<Alias>,
    pub has_identity: bool,
    pub is_full: bool,
    /// With REPLICA IDENTITY FULL, the source refuses to update a published table that has a virtual column.
    pub has_virtual_column: bool,
    pub is_published: bool,
}

impl Candidate {
    pub fn matches(&self, pattern: &Pattern) -> bool {
        self.aliases.iter().any(|alias| pattern.matches(&alias.name, alias.on_search_path))
    }
}

pub fn all(db: &mut Db, publication: &str) -> Result<Vec<Candidate>> {
    let path: Vec<String> = db.transaction(|db| {
        db.execute("SET LOCAL search_path TO DEFAULT")?;
        db.column("SELECT pg_catalog.unnest(pg_catalog.current_schemas(false))", &[])
    })?;
    db.rows(&expand(include_str!("candidates.sql"), db), &[publication, &array(path)])
}
