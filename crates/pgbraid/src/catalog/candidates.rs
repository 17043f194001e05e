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
    with_persistence(db, publication, "p")
}

/// The tables that could be published if they were logged.
pub fn unlogged(db: &mut Db) -> Result<Vec<Candidate>> {
    with_persistence(db, "", "u")
}

fn with_persistence(db: &mut Db, publication: &str, persistence: &str) -> Result<Vec<Candidate>> {
    let path: Vec<String> = db.transaction(|db| {
        db.execute("SET LOCAL search_path TO DEFAULT")?;
        db.column("SELECT pg_catalog.unnest(pg_catalog.current_schemas(false))", &[])
    })?;
    db.rows(&expand(include_str!("candidates.sql"), db), &[publication, &array(path), persistence])
}

/// A published table on which the source refuses UPDATE and DELETE.
#[derive(Deserialize)]
pub struct WithoutIdentity {
    pub name: TableName,
    pub has_virtual_column: bool,
}

/// The tables that this publication lists, and that have no usable replica identity.
pub fn without_identity(db: &mut Db, publication: &str) -> Result<Vec<WithoutIdentity>> {
    let sql = "SELECT json_build_object('schema', n.nspname, 'table', c.relname) AS name, has_virtual_column
               FROM pg_publication p JOIN pg_publication_rel r ON r.prpubid = p.oid JOIN pg_class c ON c.oid = r.prrelid
               JOIN pg_namespace n ON n.oid = c.relnamespace,
               LATERAL (SELECT EXISTS (SELECT FROM pg_attribute WHERE attrelid = c.oid AND attgenerated = 'v' AND NOT attisdropped)
                        AS has_virtual_column) columns
               WHERE p.pubname = $1 AND (p.pubupdate OR p.pubdelete) AND c.relkind = 'r'
                 AND CASE c.relreplident WHEN 'f' THEN has_virtual_column ELSE NOT {has_identity_index} END";
    db.rows(&expand(sql, db), &[publication])
}

/// The tables that have `REPLICA IDENTITY FULL` only because pgbraid has published them. A type marks each.
pub fn with_added_identity(db: &mut Db) -> Result<Vec<TableName>> {
    let sql = "SELECT n.nspname AS schema, relname AS table FROM pg_class c JOIN pg_namespace n ON n.oid = relnamespace
               JOIN pg_type ON (typname, typnamespace) = (('keyless_' || c.oid)::name, to_regnamespace('pgbraid'))
               WHERE relreplident = 'f'";
    db.rows(sql, &[])
}
