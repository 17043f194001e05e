//! The part of a statement that finds the target's rows.
//!
//! This part defines the CTE `u`, which has the changes, and a condition that joins `u` with the table `t`. A plan may
//! be cached while the table is still empty, so the SQL is written to leave the planner no way to scan the table once
//! for each change.

use super::Shape;
use crate::relation::{IndexKey, Locator, Table, TargetColumn};
use crate::text::{ident, join};

/// Starts a query that numbers the rows with equal images, so that a join on `image` and `twin` pairs them one to one.
pub(super) const NUMBER_EQUAL_ROWS: &str = "SELECT *, row_number() OVER (PARTITION BY image) AS twin FROM";

/// A column of `t` as its base type, since operators on enums do not accept their domains.
pub(super) fn value(column: &TargetColumn) -> String {
    match column.type_oid == column.base_oid {
        true => format!("t.{}", ident(&column.name)),
        false => format!("t.{}::{}", ident(&column.name), column.base_type),
    }
}

/// Compares a column with the index's own operator and collation, so that the index applies.
///
/// With a plain `=` in a join, the planner may read a table that it thinks is empty through the
/// whole index and loop over the changes for each row. `ANY` leaves it only the lookup.
fn equals(column: &TargetColumn, key: &IndexKey, other: &str, in_join: bool) -> String {
    let collate = collate(key);
    match in_join && column.scalar {
        true => format!("{} {} ANY (ARRAY[{other}]{collate})", value(column), key.operator),
        false => format!("{} {} {other}{collate}", value(column), key.operator),
    }
}

fn collate(key: &IndexKey) -> String {
    key.collation.as_ref().map(|collation| format!(" COLLATE {collation}")).unwrap_or_default()
}

/// A condition on `t` alone that finds all the rows in one pass over the index, if the key allows one.
///
/// A partitioned table gets none, because each partition would be searched for every key.
pub(super) fn any_key(table: &Table, shape: &Shape) -> Option<String> {
    let (Locator::Unique(index_keys), &[at]) = (&table.locator, &table.key[..]) else { return None };
    let (column, key) = (&table.columns[at], &index_keys[0]);
    (shape.many && column.scalar && !table.partitioned).then(|| {
        format!("{} {} ANY (ARRAY(SELECT o{at} FROM u){})", value(column), key.operator, collate(key))
    })
}

/// Appends the CTEs that follow `given` and end with `u`. Returns the condition that joins `t` with `u`.
pub(super) fn find_rows(table: &Table, shape: &Shape, ctes: &mut Vec<String>) -> String {
    match &table.locator {
        Locator::Unique(index_keys) => {
            ctes.push("u AS NOT MATERIALIZED (SELECT * FROM given)".into());
            same_key(table, index_keys, shape.many)
        }
        Locator::FullRow { probe } => {
            ctes.extend(by_image(table, if shape.probes { probe } else { &[] }, shape.many));
            "u.wanted AND t.ctid = u.at AND t.tableoid = u.rel".into()
        }
        Locator::Nothing => unreachable!("a table without a key gets only inserts"),
    }
}

/// The condition that `t` has the key of `u`, as its unique index compares keys.
pub(crate) fn same_key(table: &Table, index_keys: &[IndexKey], in_join: bool) -> String {
    let each = |(&at, key)| equals(&table.columns[at], key, &format!("u.o{at}"), in_join);
    table.key.iter().zip(index_keys).map(each).collect::<Vec<_>>().join(" AND ")
}

/// The image that these columns would have in the table, given each column's value as its base type.
pub(super) fn image_of(table: &Table, columns: &[usize], value: impl Fn(usize) -> String) -> String {
    image(columns.iter().map(|&at| format!("{}::{}", value(at), table.columns[at].stored_type)))
}

/// The image of these columns of `t`.
pub(super) fn stored_image(table: &Table, columns: &[usize]) -> String {
    image(columns.iter().map(|&at| format!("t.{}", ident(&table.columns[at].name))))
}

fn image(values: impl Iterator<Item = String>) -> String {
    format!("ROW({})::text COLLATE \"C\"", join(values))
}

/// Finds rows by their *image*, which is their text. Every type has a text form, in which 1.0 differs from 1.00 and
/// NULL equals NULL. Among equal rows, exactly as many are found as there are changes.
fn by_image(table: &Table, probe: &[(usize, IndexKey)], many: bool) -> Vec<String> {
    let stored = |at: usize| format!("g.o{at}::{}", table.columns[at].stored_type);
    let ours = stored_image(table, &table.key);
    let narrowed = |other: &dyn Fn(usize) -> String| -> String {
        let each = probe.iter().map(|(at, key)| equals(&table.columns[*at], key, &other(*at), false));
        each.map(|condition| format!(" AND {condition}")).collect()
    };
    let rows =
        format!("SELECT t.tableoid AS rel, t.ctid AS at, {ours} AS image FROM {} AS t", table.own_rows());
    if !many {
        let first = format!("{rows} WHERE {ours} = g.image{} LIMIT 1", narrowed(&stored));
        return vec![format!(
            "u AS MATERIALIZED (SELECT true AS wanted, * FROM given g, LATERAL ({first}) m)"
        )];
    }
    let candidates = match probe {
        [] => rows,
        _ => format!(
            "SELECT DISTINCT m.* FROM (SELECT DISTINCT {} FROM given g) p, LATERAL ({rows} WHERE true{} OFFSET 0) m",
            join(probe.iter().map(|(at, _)| format!("{} AS p{at}", stored(*at)))),
            narrowed(&|at| format!("p.p{at}")),
        ),
    };
    // IS TRUE keeps the subquery a hash lookup, and a FULL JOIN can only be hashed or merged.
    vec![
        format!("w AS ({NUMBER_EQUAL_ROWS} (SELECT true AS wanted, * FROM given) s)"),
        format!("m AS ({NUMBER_EQUAL_ROWS} ({candidates}) s WHERE (image IN (SELECT image FROM w)) IS TRUE)"),
        "u AS MATERIALIZED (SELECT * FROM w FULL JOIN m USING (image, twin))".into(),
    ]
}
