//! The target's tables, read from its catalog in bulk.

use pgbraid_core::relation::{Access, Table, TargetTable};
use pgbraid_core::text::{TableName, array};
use serde::Deserialize;

use crate::pg::{Db, Result};
use crate::privilege;

/// A table to describe.
#[derive(Debug, Clone, Copy)]
pub struct Wanted<'a> {
    /// Its OID, if a subscription is bound to it.
    pub oid: Option<u32>,
    /// The name by which it is found otherwise.
    pub name: &'a TableName,
}

/// An expression for what a type is made of, as an array of [`Leaf`](pgbraid_core::relation::Leaf).
pub fn leaves_sql(type_oid: &str, typmod: &str) -> String {
    include_str!("type_leaves.sql").replace("{type}", type_oid).replace("{typmod}", typmod)
}

/// Each table, if it exists, in the order asked.
pub fn describe(db: &mut Db, wanted: &[Wanted<'_>]) -> Result<Vec<Option<TargetTable>>> {
    #[derive(Deserialize)]
    struct Found {
        place: usize,
        description: TargetTable,
    }
    let mut tables = vec![None; wanted.len()];
    if !wanted.is_empty() {
        let sql = (include_str!("describe.sql").replace("{leaves}", &leaves_sql("base.oid", "base.typmod")))
            .replace("{exposure_json}", &privilege::exposure_json())
            .replace("{exposure}", &privilege::exposure_sql(false));
        let values = [
            array(wanted.iter().map(|table| &table.name.schema)),
            array(wanted.iter().map(|table| &table.name.table)),
            array(wanted.iter().map(|table| table.oid.unwrap_or_default())),
        ];
        for found in db.rows::<Found>(&sql, &values.each_ref().map(String::as_str))? {
            tables[found.place - 1] = Some(found.description);
        }
    }
    Ok(tables)
}

/// The same for the tables that have these names.
pub fn describe_named(db: &mut Db, names: &[&TableName]) -> Result<Vec<Option<TargetTable>>> {
    describe(db, &names.iter().map(|&name| Wanted { oid: None, name }).collect::<Vec<_>>())
}

/// The OIDs of those of the tables that hold a row.
pub fn occupied(db: &mut Db, tables: &[&Table]) -> Result<Vec<u32>> {
    let sql = "SELECT oid::int8 FROM unnest($1::oid[]) oid
               WHERE pg_relation_size(oid) > 0 OR EXISTS (SELECT FROM pg_partition_tree(oid) WHERE pg_relation_size(relid) > 0)";
    let with_pages: hashbrown::HashSet<u32> =
        db.column(sql, &[&array(tables.iter().map(|table| table.oid))])?.into_iter().collect();
    let mut occupied = Vec::new();
    for table in tables.iter().filter(|table| with_pages.contains(&table.oid)) {
        let has_rows = privilege::has_rows(db, table.oid, &table.own_rows(), table.access == Access::Trusted);
        if has_rows.map_err(|error| error.context(format!("cannot read {}", table.name)))? {
            occupied.push(table.oid);
        }
    }
    Ok(occupied)
}
