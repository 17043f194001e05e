//! Checks that a table is still as it was bound, and that it can hold a value.
//!
//! A statement names its table, and the server plans it again after any DDL. Without a check it would then write
//! to another table of that name, round into a column that was narrowed, or run code that was just attached.

use crate::relation::{Access, Table};
use crate::text::{ident, join, literal};

/// The SQLSTATE for a table that was altered after it was bound.
pub const ALTERED: &str = "PB003";
/// The SQLSTATE for a value that the target would round or cut.
pub const LOSSY_VALUE: &str = "PB004";

/// A statement that raises an error if the table was altered. It costs nothing while its plan is cached.
///
/// The guard takes no lock. Run it after a statement that has locked the table, in the same transaction.
pub fn guard(table: &Table) -> String {
    // The server plans the guard again when any table that it names is altered.
    let partitions = table.family.iter().filter(|&&oid| table.access == Access::Guarded && oid != table.oid);
    let tables = join([&table.oid].into_iter().chain(partitions).map(|oid| format!("'{oid}'::regclass")));
    format!("SELECT WHERE NOT pgbraid.require_unchanged('{}'::int8, {tables})", table.fingerprint)
}

/// The [`guard`] as the first CTEs of a statement. The server plans those first, once it has the statement's locks.
///
/// The server does not plan a CTE that nothing refers to. If only an unused CTE refers to it, it is planned but not
/// run.
pub(super) fn guard_ctes(table: &Table) -> Vec<String> {
    match table.access {
        // The owner may not use the schema `pgbraid`, so the check follows the statement.
        Access::AsOwner(_) => Vec::new(),
        _ => vec![format!("guard AS MATERIALIZED ({})", guard(table)), "unused AS (TABLE guard)".into()],
    }
}

/// Takes a writer's lock on the table and its partitions. No constraint or trigger can be added while it is held.
pub fn lock(table: &Table) -> String {
    format!("LOCK {} IN ROW EXCLUSIVE MODE", table.own_rows())
}

/// A statement that raises an error if the column at `at` would change one of `values`, a `FROM` item with one text
/// column.
pub fn value_check(table: &Table, at: usize, values: &str) -> String {
    let (_, check) = table.checks.iter().find(|(checked, _)| *checked == at).expect("the column has a check");
    let (name, stored_type) =
        (literal(&ident(&table.columns[at].name)), literal(&table.columns[at].stored_type));
    format!(
        "SELECT pgbraid.refuse_value({name}, {stored_type}, v) FROM {values} given(v) WHERE NOT ({})",
        check.holds_for("v")
    )
}
