//! Statements that take no parameters: COPY, TRUNCATE, and the record of a skipped change.

use std::sync::Arc;

use crate::Lsn;
use crate::change::{Skipped, Truncate};
use crate::escape::printable;
use crate::pgoutput::Format;
use crate::sql::{ident, join, literal};
use crate::table::Table;

/// Starts a COPY into every column that the target does not compute.
pub fn copy_in(table: &Table) -> String {
    let columns =
        join(table.columns.iter().filter(|column| !column.generated).map(|column| ident(&column.name)));
    let format = if table.format == Format::Binary { "binary" } else { "text" };
    format!("COPY {} ({columns}) FROM STDIN (FORMAT {format})", table.name)
}

/// Raises if a column's type has changed since the table was bound. Run it after a binary COPY,
/// which holds the lock: that carries no types, and would read an `int4` as a `float4` without a word.
pub fn copy_guard(table: &Table) -> String {
    let types = join(table.columns.iter().map(|column| format!("pg_typeof(t.{})::oid", ident(&column.name))));
    let expected = join(table.columns.iter().map(|column| column.type_oid.to_string()));
    format!(
        "SELECT pgbraid.miscount(0, 1) FROM (SELECT) one LEFT JOIN {} AS t ON false WHERE ARRAY[{types}] <> '{{{expected}}}'",
        table.own_rows()
    )
}

/// Empties exactly these tables.
///
/// TRUNCATE refuses a table that another refers to, and CASCADE would empty that other one too,
/// although the source did not. Such a table's rows are deleted.
pub fn truncate(truncate: &Truncate) -> Vec<String> {
    let mut together: Vec<&Arc<Table>> = truncate.tables.iter().collect();
    let mut statements = Vec::new();
    let is_outside = |oid: &u32, together: &[&Arc<Table>]| !together.iter().any(|table| table.oid == *oid);
    while let Some(at) =
        together.iter().position(|table| table.referenced_by.iter().any(|oid| is_outside(oid, &together)))
    {
        statements.push(format!("DELETE FROM {}", together.remove(at).own_rows()));
    }
    if !together.is_empty() {
        let restart = truncate.restart_identity && together.iter().all(|table| table.owned);
        let tables = join(together.iter().map(|table| table.own_rows()));
        statements.push(format!("TRUNCATE {tables}{}", if restart { " RESTART IDENTITY" } else { "" }));
    }
    statements
}

/// Records a change of a transaction that the user skipped.
pub fn record_skipped(commit: Lsn, skipped: &Skipped) -> String {
    let (table, key) = (literal(&skipped.table.to_string()), literal(&printable(&skipped.key)));
    format!(
        "SELECT pgbraid.record('{commit}', {table}, '{}', 'transaction-skipped', {key})",
        skipped.operation
    )
}
