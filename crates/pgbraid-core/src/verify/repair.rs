//! Builds the statements of a repair, which are the same that apply uses.

use hashbrown::HashMap;

use crate::apply::Verb;
use crate::protocol::Format;
use crate::relation::{Strategy, Table};
use crate::statement::{Field, Shape, statement, value_check};
use crate::text::join;

/// A statement, and its parameters as text.
pub struct Query {
    pub sql: String,
    pub values: Vec<String>,
}

/// A row that was looked up.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct FetchedRow {
    /// The hash of its key.
    pub key: i64,
    /// The hash of the whole row.
    pub row: i64,
    /// The text of each column that is sent.
    pub values: Vec<Option<String>>,
}

pub(super) fn text_array<'a>(values: impl Iterator<Item = &'a Option<String>>) -> String {
    let element = |value: &Option<String>| match value {
        Some(text) => format!("\"{}\"", text.replace('\\', "\\\\").replace('"', "\\\"")),
        None => "NULL".into(),
    };
    format!("{{{}}}", join(values.map(element)))
}

/// Divides the source's rows into those to update and those to insert. `target` has the target's rows with those keys.
///
/// A row that apply has made equal meanwhile is left out. So is a row whose key the source has twice, because the
/// target can hold only one of the two.
pub fn updates_and_inserts<'a>(
    source: &'a [FetchedRow],
    target: &[FetchedRow],
) -> (Vec<&'a FetchedRow>, Vec<&'a FetchedRow>) {
    let mut keys: HashMap<i64, (usize, Vec<i64>)> = HashMap::new();
    source.iter().for_each(|row| keys.entry(row.key).or_default().0 += 1);
    target.iter().for_each(|row| keys.entry(row.key).or_default().1.push(row.row));
    let is_wrong = |row: &&FetchedRow| matches!(&keys[&row.key], (1, held) if !held.contains(&row.row));
    source.iter().filter(is_wrong).partition(|row| !keys[&row.key].1.is_empty())
}

/// The statements that raise an error if the target would round or cut one of the rows' values.
pub fn checks(table: &Table, rows: &[FetchedRow]) -> Vec<Query> {
    let check = |&(at, _): &(usize, _)| Query {
        sql: value_check(table, at, "unnest($1::text[])"),
        values: vec![text_array(rows.iter().map(|row| &row.values[at]))],
    };
    table.checks.iter().map(check).collect()
}

/// Inserts, updates or rewrites rows, as [`statement`] does. `None` if there are none.
pub fn write(table: &Table, verb: Verb, rows: &[&FetchedRow]) -> Option<Query> {
    let is_set = |&at: &usize| !table.columns[at].generated && (verb != Verb::Update || !table.is_key(at));
    let shape = Shape {
        verb,
        many: true,
        sets: (0..table.columns.len()).filter(is_set).map(|at| at as u16).collect(),
        keeps: Default::default(),
        probes: true,
        resolution: None,
    };
    let column = |(Field::Old(at) | Field::New(at) | Field::Keeps(at)): Field| {
        text_array(rows.iter().map(|row| &row.values[at]))
    };
    let mut values: Vec<String> = shape.fields(table).map(column).collect();
    let sql = match values[..] {
        [] => format!(
            "WITH c AS (INSERT INTO {} SELECT FROM generate_series(1, $1::int8)) SELECT NULL::text[] WHERE false",
            table.name
        ),
        _ => statement(&Table { format: Format::Text, ..table.clone() }, &shape),
    };
    // A trigger may cancel an insert, so on a table with triggers the number of inserted rows is not checked.
    if values.is_empty() || verb != Verb::Insert || table.strategy != Strategy::HasTriggers {
        values.push(rows.len().to_string());
    }
    (!rows.is_empty()).then_some(Query { sql, values })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_rows_that_are_still_wrong_are_written() {
        let rows = |rows: &[(i64, i64)]| -> Vec<FetchedRow> {
            rows.iter().map(|&(key, row)| FetchedRow { key, row, values: Vec::new() }).collect()
        };
        let source = rows(&[(1, 10), (2, 20), (3, 30), (4, 40), (4, 41)]);
        let (updates, inserts) = updates_and_inserts(&source, &rows(&[(1, 10), (2, 21), (4, 40), (5, 50)]));
        assert_eq!((updates, inserts), (vec![&source[1]], vec![&source[2]]));
    }
}
