//! Reads what the publications send of each source table: its columns, row filter and kinds of change.

use hashbrown::HashMap;
use pgbraid_core::Problem;
use pgbraid_core::protocol::Relation;
use pgbraid_core::relation::{
    Coverage, Policy, SchemaMismatch, SourceDetails, SourceTable, Table, TargetTable, bind,
};
use pgbraid_core::text::{array, list};
use serde::Deserialize;

use super::expand;
use super::target::leaves_sql;
use crate::pg::{Db, Result};

/// What the publications send of a table: the `Relation` message that pgoutput would send, and more.
#[derive(Debug, Deserialize)]
pub struct PublishedRelation {
    pub relation: Relation,
    /// Each column's type as SQL.
    pub types: Vec<String>,
    /// The OID of each domain among the columns' types, with the OID of its base type.
    bases: Vec<(u32, u32)>,
    /// The row filter as SQL.
    pub filter: Option<String>,
    pub sends_inserts: bool,
    pub sends_updates: bool,
    /// Whether inserts and updates are sent for every published row.
    pub sends_every_write: bool,
    /// Whether deletes are sent for every published row.
    pub sends_every_delete: bool,
    #[serde(skip)]
    pub details: SourceDetails,
    /// Whether updates or deletes are sent, for which the target has to find rows.
    pub finds_rows: bool,
    lists_differ: bool,
    pub key_is_unsent: bool,
    /// Partitions whose changes would lack columns of the table's replica identity.
    odd_partitions: Vec<String>,
}

impl PublishedRelation {
    pub fn base_type(&self, oid: u32) -> u32 {
        self.bases.iter().find(|(domain, _)| *domain == oid).map_or(oid, |&(_, base)| base)
    }

    /// Binds the table to its target table, as the stream would.
    pub fn bind(&self, target: Option<&TargetTable>, policy: Policy) -> Result<Table, SchemaMismatch> {
        let Self { relation, details, .. } = self;
        let base_type = &|oid| self.base_type(oid);
        let source =
            SourceTable { relation, base_type, details, name: &relation.name, coverage: Coverage::Whole };
        bind(0, &source, target, policy)
    }

    /// Why the source's changes to this table could not be applied exactly, whatever the target.
    pub fn fault(&self) -> Option<Problem> {
        let problem = |cause: &str| Problem::new(format!("cannot replicate {}: {cause}", self.relation.name));
        if self.lists_differ {
            let hint = "Give the table the same column list in each publication.";
            return Some(problem("its publications send different columns").hint(hint));
        }
        if self.key_is_unsent {
            return Some(problem("a column of its replica identity is not published").hint(
                "Add the column to the column list, or choose a replica identity without generated columns.",
            ));
        }
        (!self.odd_partitions.is_empty()).then(|| {
            let problem = problem("its replica identity differs from that of its partitions")
                .detail(format!("For changes to {}, the source would not send the columns that identify the row.", list(&self.odd_partitions)))
                .hint("Give the table and all its partitions the same replica identity, or run this on the source:");
            let partitions = self.odd_partitions.iter().take(20);
            partitions.map(|name| format!("ALTER TABLE {name} REPLICA IDENTITY FULL;")).fold(problem, Problem::run)
        })
    }
}

/// Describes those of the tables that exist.
///
/// With `generated`, a table that is not published yet is described with its stored generated columns.
pub fn relations(
    db: &mut Db,
    oids: &[u32],
    publications: &[String],
    generated: bool,
) -> Result<Vec<PublishedRelation>> {
    let sql = expand(include_str!("published_relations.sql"), db);
    let mut relations: Vec<PublishedRelation> =
        db.rows(&sql, &[&array(oids), &array(publications), &generated.to_string()])?;
    let mut details = details(db, oids, publications)?;
    for table in &mut relations {
        table.details = details.remove(&table.relation.oid).unwrap_or_default();
    }
    Ok(relations)
}

/// What the stream does not say about those of the tables that exist, by OID.
pub fn details(db: &mut Db, oids: &[u32], publications: &[String]) -> Result<HashMap<u32, SourceDetails>> {
    let sql = include_str!("details.sql").replace("{leaves}", &leaves_sql("a.atttypid", "a.atttypmod"));
    Ok(db.column(&expand(&sql, db), &[&array(oids), &array(publications)])?.into_iter().collect())
}

/// The types of a relation's columns as SQL, as far as they still exist.
pub fn type_names(db: &mut Db, relation: &Relation) -> Result<Vec<String>> {
    let types = array(relation.columns.iter().map(|column| column.type_oid));
    let typmods = array(relation.columns.iter().map(|column| column.typmod));
    db.column("SELECT format_type(t, m) FROM unnest($1::oid[], $2::int[]) c(t, m)", &[&types, &typmods])
}
