//! Statements that copy rows through a temporary table of text values.
//!
//! They are needed because COPY cannot run as another role, check a value, or find a row that exists already.

use super::builder::Builder;
use super::find::{NUMBER_EQUAL_ROWS, image_of, stored_image};
use super::{Shape, value_check};
use crate::apply::Verb;
use crate::relation::Table;
use crate::text::{ident, join};

const STAGED: &str = "pg_temp.pgbraid_staged";

/// Starts a COPY of [`as_arrays`] into the temporary table.
pub const COPY_STAGED: &str = "COPY pg_temp.pgbraid_staged FROM STDIN";

/// Drops the temporary table, whose name would hide a user's table from a later command in the transaction.
pub const DROP_STAGED: &str = "DROP TABLE pg_temp.pgbraid_staged";

/// Creates the temporary table for one transaction. Fill it before any code of the table's owner runs.
///
/// Each row is one array, because a row of several hundred text columns does not fit a page.
pub fn create_staging(table: &Table) -> String {
    let grant = table.access.role().map(|role| format!("GRANT SELECT ON {STAGED} TO {};", ident(&role.name)));
    // An owner's code in an earlier transaction may have left a table of this name.
    format!(
        "DROP TABLE IF EXISTS {STAGED}; CREATE TEMPORARY TABLE {STAGED} (v text[]) ON COMMIT DROP;
         ALTER TABLE {STAGED} ALTER v SET STATISTICS 0; {}",
        grant.unwrap_or_default()
    )
}

/// Fills the temporary table with the table's own rows. `query` turns a query for text values into one that may run.
pub fn stage_own_rows(table: &Table, query: impl FnOnce(&str, usize) -> String) -> String {
    let values: Vec<String> = table.stored().map(|at| ident(&table.columns[at].name)).collect();
    let outputs = values.iter().map(|name| format!("CASE num_nulls({name}) WHEN 0 THEN concat({name}) END"));
    let rows = query(&format!("SELECT {} FROM {}", join(outputs), table.own_rows()), values.len());
    format!("INSERT INTO {STAGED} SELECT ARRAY[{}] FROM ({rows}) own({0})", join(&values))
}

/// Rewrites whole rows in COPY's text format, so that each is one array of its values.
pub fn as_arrays(rows: &[u8]) -> Vec<u8> {
    let mut out = Vec::with_capacity(rows.len() + rows.len() / 2);
    for row in rows.split_inclusive(|&byte| byte == b'\n') {
        for (at, value) in row[..row.len() - 1].split(|&byte| byte == b'\t').enumerate() {
            out.push(if at == 0 { b'{' } else { b',' });
            if value == b"\\N" {
                out.extend_from_slice(b"NULL");
                continue;
            }
            out.push(b'"');
            let mut bytes = value.iter().copied();
            while let Some(byte) = bytes.next() {
                match (byte, if byte == b'\\' { bytes.next() } else { None }) {
                    (b'"', _) => out.extend_from_slice(br#"\\""#),
                    (_, Some(b'\\')) => out.extend_from_slice(br"\\\\"),
                    (_, Some(escaped)) => out.extend_from_slice(&[byte, escaped]),
                    (_, None) => out.push(byte),
                }
            }
            out.push(b'"');
        }
        out.extend_from_slice(b"}\n");
    }
    out
}

/// Raises an error if the target would change a staged value.
pub fn check_staged(table: &Table) -> String {
    let checks = table.checks.iter().map(|(at, _)| {
        let number =
            1 + table.stored().position(|stored| stored == *at).expect("only stored columns have checks");
        value_check(table, *at, &format!("(SELECT v[{number}] FROM {STAGED})")) + ";"
    });
    format!("ANALYZE {STAGED}; {}", checks.collect::<String>())
}

pub fn insert_staged(table: &Table) -> String {
    let shape = shape(Verb::Insert, table.stored());
    format!("WITH {} {}", given(table), Builder::new(table, &shape).insert_from("given"))
}

/// A query that counts the rows that only the target has, the rows that it lacks, the rows that differ, and those of
/// the last that are outside `filter`.
pub fn count_differences(table: &Table, filter: &str) -> String {
    format!(
        "WITH {}, {} SELECT * FROM (SELECT count(*) FILTER (WHERE is_given IS NULL), count(*) FILTER (WHERE at IS NULL) FROM u) unpaired,
         (SELECT count(*), count(*) FILTER (WHERE ({filter}) IS NOT TRUE) FROM (SELECT t.* FROM u, {} AS t WHERE {}) t) changed",
        given(table),
        paired(table),
        table.own_rows(),
        is_changed(table)
    )
}

/// The condition that the target's row `t` is paired with the staged row `u`, and has other values.
fn is_changed(table: &Table) -> String {
    let all: Vec<usize> = table.stored().collect();
    let (ours, theirs) = (stored_image(table, &all), image_of(table, &all, |at| format!("u.n{at}")));
    format!("u.is_given AND t.ctid = u.at AND t.tableoid = u.rel AND {ours} <> {theirs}")
}

/// Inserts the staged rows that the target lacks, and with `overwrites` updates those that differ. It deletes none.
pub fn merge_staged(table: &Table, overwrites: bool) -> String {
    let key = table.merge_key();
    let updates = shape(Verb::Update, table.stored().filter(|at| !key.contains(at)));
    let mut builder = Builder::new(table, &updates);
    builder.ctes = vec![given(table), paired(table)];
    if overwrites && !updates.sets.is_empty() {
        builder.condition = is_changed(table);
        let update = builder.update();
        builder.define("changed", update);
    }
    let inserts = shape(Verb::Insert, table.stored());
    // Counting the updates makes them come first, so a new row can take a unique value that they give up.
    let after = if builder.ctes.len() > 2 { " AND (SELECT count(*) FROM changed) >= 0" } else { "" };
    let insert = Builder::new(table, &inserts).insert_from(&format!("u WHERE at IS NULL{after}"));
    format!("WITH {} {insert}", builder.ctes.join(",\n"))
}

fn shape(verb: Verb, sets: impl Iterator<Item = usize>) -> Shape {
    Shape { many: true, sets: sets.map(|at| at as u16).collect(), ..Shape::new(verb) }
}

fn given(table: &Table) -> String {
    let column =
        |(at, number): (usize, usize)| format!("v[{number}]::{} AS n{at}", table.columns[at].base_type);
    // The slice decompresses each array once, and not once for each column.
    let arrays = format!("(SELECT v[:] AS v FROM {STAGED} OFFSET 0) staged");
    format!("given AS (SELECT {} FROM {arrays})", join(table.stored().zip(1..).map(column)))
}

/// The CTE `u`: a full join of the staged rows with the target's rows on the key. `rel` and `at` are the target row's
/// table and ctid.
fn paired(table: &Table) -> String {
    let key = table.merge_key();
    let (theirs, ours) = (image_of(table, &key, |at| format!("n{at}")), stored_image(table, &key));
    format!(
        "u AS MATERIALIZED (SELECT * FROM \
     ({NUMBER_EQUAL_ROWS} (SELECT true AS is_given, {theirs} AS image, * FROM given) s) w FULL JOIN \
     ({NUMBER_EQUAL_ROWS} (SELECT t.tableoid AS rel, t.ctid AS at, {ours} AS image FROM {} AS t) s) m \
     USING (image, twin))",
        table.own_rows()
    )
}

#[cfg(test)]
mod tests {
    #[test]
    fn a_row_becomes_an_array_with_the_same_values() {
        let rows = super::as_arrays(b"1\t\\N\tNULL\ta\\\\N \"b\"\\n\n\n");
        assert_eq!(
            str::from_utf8(&rows).unwrap(),
            concat!(r#"{"1",NULL,"NULL","a\\\\N \\"b\\"\n"}"#, "\n{\"\"}\n")
        );
    }
}
