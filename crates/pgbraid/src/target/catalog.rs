//! The target's tables, read from its catalog in bulk.

use pgbraid_core::catalog::TargetTable;
use pgbraid_core::sql::{TableName, array};
use pgbraid_core::table::Table;
use serde::Deserialize;

use crate::db::Db;
use crate::error::Result;

/// Each table, if it exists, in the order asked.
pub fn describe(db: &mut Db, names: &[&TableName]) -> Result<Vec<Option<TargetTable>>> {
    #[derive(Deserialize)]
    struct Found {
        place: usize,
        description: TargetTable,
    }
    let mut tables = vec![None; names.len()];
    if !names.is_empty() {
        let (schemas, relations) =
            (names.iter().map(|name| &name.schema), names.iter().map(|name| &name.table));
        for found in db.rows::<Found>(include_str!("describe.sql"), &[&array(schemas), &array(relations)])? {
            tables[found.place - 1] = Some(found.description);
        }
    }
    Ok(tables)
}

/// The OIDs of those of the tables that hold a row.
pub fn occupied(db: &mut Db, tables: &[&Table]) -> Result<Vec<u32>> {
    let sql = "SELECT oid::int8 FROM pg_class WHERE oid = ANY ($1::oid[]) AND (relkind = 'p' OR pg_relation_size(oid) > 0)";
    let with_pages: hashbrown::HashSet<u32> =
        db.column(sql, &[&array(tables.iter().map(|table| table.oid))])?.into_iter().collect();
    let mut occupied = Vec::new();
    for table in tables.iter().filter(|table| with_pages.contains(&table.oid)) {
        let has_rows = db.value(&format!("SELECT EXISTS (SELECT FROM {})", table.own_rows()), &[]);
        if has_rows.map_err(|error| error.context(format!("cannot read {}", table.name)))? {
            occupied.push(table.oid);
        }
    }
    Ok(occupied)
}
