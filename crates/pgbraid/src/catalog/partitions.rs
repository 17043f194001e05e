//! Walks partition trees to find the tables that hold rows, and reads their sizes.

use hashbrown::{HashMap, HashSet};
use pgbraid_core::relation::Exposure;
use pgbraid_core::tablesync::Extent;
use pgbraid_core::text::{TableName, array};
use serde::Deserialize;

use super::expand;
use crate::pg::{Db, Result};
use crate::privilege::{self, scan::Scanned};

/// A table or partition that holds rows, with its size.
#[derive(Debug, Deserialize)]
pub struct LeafTable {
    /// The OID of the published table that the leaf belongs to.
    pub root: u32,
    pub oid: u32,
    pub name: TableName,
    pub extent: Extent,
    /// Whether the leaf was rewritten, truncated or dropped after the snapshot, and so reads as empty.
    pub rewritten: bool,
    /// The code that is attached to the leaf. It is looked up only if the leaf has pages.
    #[serde(skip)]
    pub exposure: Exposure,
}

impl LeafTable {
    pub fn scanned(&self) -> Scanned<'_> {
        Scanned { oid: self.oid, name: &self.name, is_partitioned: false, exposure: &self.exposure }
    }
}

/// The leaves of these tables. Call it under the snapshot: `pg_class` then shows each leaf's file at that time.
pub fn leaves(db: &mut Db, oids: &[u32]) -> Result<Vec<LeafTable>> {
    let sql = "WITH RECURSIVE {tree}, sized AS MATERIALIZED (
             SELECT t.root, c.oid, n.nspname, c.relname, c.relfilenode, coalesce(pg_relation_size(c.oid), 0) AS heap,
                    coalesce(pg_relation_size(nullif(c.reltoastrelid, 0)), 0) AS toast
             FROM tree t JOIN pg_class c USING (oid) JOIN pg_namespace n ON n.oid = c.relnamespace
             WHERE c.relkind = 'r' AND c.relpersistence = 'p'
         )
         SELECT root::int8, oid::int8, json_build_object('schema', nspname, 'table', relname) AS name,
                json_build_object('pages', heap / current_setting('block_size')::int, 'bytes', heap + toast) AS extent,
                relfilenode IS DISTINCT FROM pg_relation_filenode(oid) AS rewritten
         FROM sized";
    let mut leaves: Vec<LeafTable> = db.rows(&expand(sql, db), &[&array(oids)])?;
    let with_pages: Vec<u32> =
        leaves.iter().filter(|leaf| leaf.extent.pages > 0).map(|leaf| leaf.oid).collect();
    if !with_pages.is_empty() {
        let exposures = privilege::exposures(db, &with_pages)?;
        for leaf in &mut leaves {
            leaf.exposure = exposures.get(&leaf.oid).cloned().unwrap_or_default();
        }
    }
    Ok(leaves)
}

/// The same as [`leaves`], by the OID of the table that each belongs to.
pub fn leaves_by_root(db: &mut Db, oids: &[u32]) -> Result<HashMap<u32, Vec<LeafTable>>> {
    let mut by_root: HashMap<u32, Vec<LeafTable>> = HashMap::new();
    leaves(db, oids)?.into_iter().for_each(|leaf| by_root.entry(leaf.root).or_default().push(leaf));
    Ok(by_root)
}

/// What can be read about a leaf without locking it.
#[derive(Deserialize)]
pub struct LeafDefinition {
    pub root: u32,
    pub oid: u32,
    pub name: TableName,
    pub is_owned: bool,
    pub has_triggers: bool,
    pub has_identity: bool,
}

pub fn leaf_definitions(db: &mut Db, oids: impl Iterator<Item = u32>) -> Result<Vec<LeafDefinition>> {
    let sql = r"WITH RECURSIVE {tree}
          SELECT t.root::int8, c.oid::int8, json_build_object('schema', n.nspname, 'table', c.relname) AS name,
                 pg_has_role(c.relowner, 'USAGE') AS is_owned,
                 EXISTS (SELECT FROM pg_trigger WHERE tgrelid = c.oid AND tgname NOT LIKE 'pgbraid\_fence\_%') AS has_triggers,
                 c.relreplident = 'f' OR {has_identity_index} AS has_identity
          FROM tree t JOIN pg_class c ON c.oid = t.oid JOIN pg_namespace n ON n.oid = c.relnamespace
          WHERE c.relkind = 'r' AND c.relpersistence = 'p' ORDER BY c.oid";
    db.rows(&expand(sql, db), &[&array(oids)])
}

/// Those of the tables that have pages, themselves or in a partition. This locks them.
pub fn with_pages(db: &mut Db, oids: impl Iterator<Item = u32>) -> Result<HashSet<u32>> {
    let sql = "SELECT oid::int8 FROM unnest($1::oid[]) oid
               WHERE pg_relation_size(oid) > 0 OR EXISTS (SELECT FROM pg_partition_tree(oid) WHERE pg_relation_size(relid) > 0)";
    Ok(db.column(sql, &[&array(oids)])?.into_iter().collect())
}

/// A query for the OIDs of the tables in `$1`, their parents and their partitions.
pub(super) const RELATED: &str = "
    WITH RECURSIVE {tree}, up(oid) AS (
        SELECT unnest($1::oid[]) UNION SELECT inhparent FROM up JOIN pg_inherits ON inhrelid = up.oid)
    SELECT oid FROM up UNION SELECT oid FROM tree";

/// The names of the tables, and of their partitions at every level.
pub fn with_partitions(db: &mut Db, oids: &[u32]) -> Result<Vec<TableName>> {
    let sql = "WITH RECURSIVE {tree}
               SELECT nspname AS schema, relname AS table FROM tree JOIN pg_class USING (oid) JOIN pg_namespace n ON n.oid = relnamespace";
    db.rows(&expand(sql, db), &[&array(oids)])
}

/// The tables that could be published and are not, nor related by inheritance to one that is.
pub fn unrelated_tables(db: &mut Db, published: &[u32]) -> Result<Vec<TableName>> {
    let sql = format!(
        "SELECT n.nspname AS schema, c.relname AS table FROM pg_class c JOIN pg_namespace n ON n.oid = c.relnamespace
         WHERE c.oid IN (SELECT oid FROM pg_class WHERE oid >= 16384 AND relkind = 'r' AND relpersistence = 'p' EXCEPT ({RELATED}))"
    );
    db.rows(&expand(&sql, db), &[&array(published)])
}
