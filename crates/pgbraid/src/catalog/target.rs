//! Reads the target's tables: their definitions, their indexes, and whether they hold rows.

use hashbrown::HashSet;
use pgbraid_core::relation::{Access, Table, TargetTable};
use pgbraid_core::text::{TableName, array};
use serde::Deserialize;

use super::partitions;
use crate::pg::{Db, Result};
use crate::privilege;

/// A table to describe.
#[derive(Debug, Clone, Copy)]
pub struct Wanted<'a> {
    /// The table's OID, if a subscription is bound to it. Otherwise the table is found by its name.
    pub oid: Option<u32>,
    pub name: &'a TableName,
}

/// An SQL expression for what a type is made of: a JSON object for each of its scalar types.
pub(super) fn leaves_sql(type_oid: &str, typmod: &str) -> String {
    include_str!("type_leaves.sql").replace("{type}", type_oid).replace("{typmod}", typmod)
}

/// Each table, if it exists, in the order asked.
pub fn describe(db: &mut Db, wanted: &[Wanted<'_>]) -> Result<Vec<Option<TargetTable>>> {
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
        for (place, table) in
            db.column::<(usize, TargetTable)>(&sql, &values.each_ref().map(String::as_str))?
        {
            tables[place - 1] = Some(table);
        }
    }
    Ok(tables)
}

/// Like [`describe`], for the tables that have these names.
pub fn describe_named(db: &mut Db, names: &[&TableName]) -> Result<Vec<Option<TargetTable>>> {
    describe(db, &names.iter().map(|&name| Wanted { oid: None, name }).collect::<Vec<_>>())
}

/// The OIDs of those of the tables that hold a row.
pub fn occupied(db: &mut Db, tables: &[&Table]) -> Result<HashSet<u32>> {
    let with_pages = partitions::with_pages(db, tables.iter().map(|table| table.oid))?;
    let mut occupied = HashSet::new();
    for table in tables.iter().filter(|table| with_pages.contains(&table.oid)) {
        let has_rows = privilege::has_rows(db, table.oid, &table.own_rows(), table.access == Access::Trusted);
        if has_rows.map_err(|error| error.context(format!("cannot read {}", table.name)))? {
            occupied.insert(table.oid);
        }
    }
    Ok(occupied)
}

/// Whether the table or one of its partitions may hold a row. It counts as holding one if it cannot be read.
pub fn may_have_rows(db: &mut Db, oid: u32, name: &TableName, is_partitioned: bool) -> Result<bool> {
    let outcome = db.transaction(|db| {
        db.execute("SET LOCAL lock_timeout = '500ms'")?;
        let has_pages = !partitions::with_pages(db, std::iter::once(oid))?.is_empty();
        Ok(has_pages && privilege::has_rows(db, oid, &name.own_rows(is_partitioned), false)?)
    });
    outcome.or_else(|error| if error.code.is_some() { Ok(true) } else { Err(error) })
}

/// An index that its definition describes completely, with the SQL that drops it and that creates it.
#[derive(Deserialize)]
pub struct DroppableIndex {
    pub name: String,
    pub removal: String,
    pub creation: String,
}

pub fn droppable_indexes(db: &mut Db, subscription: &str, table: u32) -> Result<Vec<DroppableIndex>> {
    db.rows(include_str!("droppable_indexes.sql"), &[subscription, &table.to_string()])
}
