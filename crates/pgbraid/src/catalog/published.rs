//! The columns, rows and files of source tables, read from the catalog in bulk.

use hashbrown::HashMap;
use pgbraid_core::Problem;
use pgbraid_core::protocol::Relation;
use pgbraid_core::relation::{
    Coverage, Exposure, Policy, SchemaMismatch, SourceDetails, SourceTable, Table, TargetTable, bind,
};
use pgbraid_core::tablesync::Extent;
use pgbraid_core::text::{TableName, array, list};
use serde::Deserialize;

use super::publication::for_version;
use super::target::leaves_sql;
use crate::pg::{Db, Result};
use crate::privilege;
use crate::privilege::scan::Scanned;

/// What the publications send of a table.
#[derive(Debug, Deserialize)]
pub struct Layout {
    pub relation: Relation,
    /// Each column's type as SQL.
    pub types: Vec<String>,
    /// Each domain among them, with its base type.
    bases: Vec<(u32, u32)>,
    /// The row filter as SQL.
    pub filter: Option<String>,
    pub sends_inserts: bool,
    pub sends_updates: bool,
    /// Whether inserts and updates are sent for every published row, and the same for deletes.
    pub sends_every_write: bool,
    pub sends_every_delete: bool,
    #[serde(skip)]
    pub details: SourceDetails,
    /// Whether updates or deletes are sent.
    pub finds_rows: bool,
    lists_differ: bool,
    key_is_unsent: bool,
    /// Partitions whose changes would lack columns of the table's replica identity.
    odd_partitions: Vec<String>,
}

impl Layout {
    pub fn base_type(&self, oid: u32) -> u32 {
        self.bases.iter().find(|(domain, _)| *domain == oid).map_or(oid, |&(_, base)| base)
    }

    /// Binds it as the stream would.
    pub fn bind(&self, target: Option<&TargetTable>, policy: Policy) -> Result<Table, SchemaMismatch> {
        let Self { relation, details, .. } = self;
        let base_type = &|oid| self.base_type(oid);
        bind(
            0,
            &SourceTable { relation, base_type, details, name: &relation.name, coverage: Coverage::Whole },
            target,
            policy,
        )
    }

    /// Why the source's changes to this table could not be applied exactly, whatever the target.
    pub fn fault(&self) -> Option<Problem> {
        let problem = |cause: &str| Problem::new(format!("cannot replicate {}: {cause}", self.relation.name));
        if self.lists_differ {
            return Some(
                problem("its publications send different columns")
                    .hint("Give it the same column list in each."),
            );
        }
        if self.key_is_unsent {
            return Some(problem("a column of its replica identity is not published").hint(
                "Add the column to the column list, or choose a replica identity without generated columns.",
            ));
        }
        (!self.odd_partitions.is_empty()).then(|| {
            let problem = problem("its replica identity differs from that of its partitions")
                .detail(format!(
                    "Changes to {} would not say which row they mean.",
                    list(&self.odd_partitions)
                ))
                .hint("Give the table and all its partitions the same replica identity, or run this on the source:");
            let partitions = self.odd_partitions.iter().take(20);
            partitions.map(|name| format!("ALTER TABLE {name} REPLICA IDENTITY FULL;")).fold(problem, Problem::run)
        })
    }
}

/// The layouts of those of the tables that exist.
///
/// With `generated`, a table that is not published yet is described with its stored generated columns.
pub fn layouts(db: &mut Db, oids: &[u32], publications: &[String], generated: bool) -> Result<Vec<Layout>> {
    let sql = for_version(include_str!("layout.sql"), db);
    let mut layouts: Vec<Layout> =
        db.rows(&sql, &[&array(oids), &array(publications), &generated.to_string()])?;
    let mut details = details(db, oids, publications)?;
    layouts
        .iter_mut()
        .for_each(|layout| layout.details = details.remove(&layout.relation.oid).unwrap_or_default());
    Ok(layouts)
}

/// What the stream does not say about those of the tables that exist, by OID.
pub fn details(db: &mut Db, oids: &[u32], publications: &[String]) -> Result<HashMap<u32, SourceDetails>> {
    #[derive(Deserialize)]
    struct Found {
        oid: u32,
        #[serde(flatten)]
        details: SourceDetails,
    }
    let sql = include_str!("details.sql").replace("{leaves}", &leaves_sql("a.atttypid", "a.atttypmod"));
    let found: Vec<Found> = db.rows(&for_version(&sql, db), &[&array(oids), &array(publications)])?;
    Ok(found.into_iter().map(|found| (found.oid, found.details)).collect())
}

/// The types of a layout's columns as SQL, as far as they still exist.
pub fn type_names(db: &mut Db, relation: &Relation) -> Result<Vec<String>> {
    let types = array(relation.columns.iter().map(|column| column.type_oid));
    let typmods = array(relation.columns.iter().map(|column| column.typmod));
    db.column("SELECT format_type(t, m) FROM unnest($1::oid[], $2::int[]) c(t, m)", &[&types, &typmods])
}

/// A table or partition that holds rows.
#[derive(Debug, Deserialize)]
pub struct Leaf {
    /// The published table that it belongs to.
    pub root: u32,
    pub oid: u32,
    pub name: TableName,
    pub extent: Extent,
    /// Whether it was rewritten, truncated or dropped after the snapshot, and so reads as empty.
    pub rewritten: bool,
    /// It is blank unless the leaf has pages.
    #[serde(skip)]
    pub exposure: Exposure,
}

impl Leaf {
    pub fn scanned(&self) -> Scanned<'_> {
        Scanned { oid: self.oid, name: &self.name, is_partitioned: false, exposure: &self.exposure }
    }
}

/// The leaves of these tables. Call it under the snapshot: `pg_class` then shows each one's file at that time.
pub fn leaves(db: &mut Db, oids: &[u32]) -> Result<Vec<Leaf>> {
    let sql = "WITH RECURSIVE tree(root, oid) AS (
                   SELECT oid, oid FROM unnest($1::oid[]) oid
                   UNION ALL
                   SELECT t.root, c.oid FROM tree t JOIN pg_inherits i ON i.inhparent = t.oid
                   JOIN pg_class c ON c.oid = i.inhrelid AND c.relispartition
               ), sized AS MATERIALIZED (
                   SELECT t.root, c.oid, n.nspname, c.relname, c.relfilenode, coalesce(pg_relation_size(c.oid), 0) AS heap,
                          coalesce(pg_relation_size(nullif(c.reltoastrelid, 0)), 0) AS toast
                   FROM tree t JOIN pg_class c USING (oid) JOIN pg_namespace n ON n.oid = c.relnamespace
                   WHERE c.relkind = 'r' AND c.relpersistence = 'p'
               )
               SELECT root::int8, oid::int8, json_build_object('schema', nspname, 'table', relname) AS name,
                      json_build_object('pages', heap / current_setting('block_size')::int, 'bytes', heap + toast) AS extent,
                      relfilenode IS DISTINCT FROM pg_relation_filenode(oid) AS rewritten
               FROM sized";
    let mut leaves: Vec<Leaf> = db.rows(sql, &[&array(oids)])?;
    let with_pages: Vec<u32> =
        leaves.iter().filter(|leaf| leaf.extent.pages > 0).map(|leaf| leaf.oid).collect();
    let exposures =
        if with_pages.is_empty() { HashMap::new() } else { privilege::exposures(db, &with_pages)? };
    leaves.iter_mut().for_each(|leaf| leaf.exposure = exposures.get(&leaf.oid).cloned().unwrap_or_default());
    Ok(leaves)
}
