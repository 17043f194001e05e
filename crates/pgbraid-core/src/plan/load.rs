//! Statements that copy rows by way of a temporary table of texts.
//!
//! COPY cannot run as another role, check a value, or find the row that is there already.

use super::find::{image_of, stored_image};
use super::statement::Builder;
use super::{Shape, value_check};
use crate::change::Verb;
use crate::sql::{ident, join};
use crate::table::Table;

const STAGED: &str = "pg_temp.pgbraid_staged";

/// Creates the temporary table for one transaction, and starts a COPY into it.
pub fn staging(table: &Table) -> String {
    let columns = join(table.stored().map(|at| format!("n{at} text")));
    let grant = table.access.role().map(|role| format!("GRANT SELECT ON {STAGED} TO {};", ident(&role.name)));
    format!(
        "CREATE TEMPORARY TABLE IF NOT EXISTS {STAGED} ({columns}) ON COMMIT DROP; {} COPY {STAGED} FROM STDIN",
        grant.unwrap_or_default()
    )
}

/// Raises if the target would change a staged value.
pub fn check_staged(table: &Table) -> String {
    let checks = table
        .checks
        .iter()
        .map(|(at, _)| value_check(table, *at, &format!("(SELECT n{at} FROM {STAGED})")) + ";");
    format!("ANALYZE {STAGED}; {}", checks.collect::<String>())
}

/// Inserts the staged rows.
pub fn insert_staged(table: &Table) -> String {
    let shape = shape(Verb::Insert, table.stored());
    format!("WITH {} {}", given(table), Builder::new(table, &shape).insert(""))
}

/// A query for two numbers: the rows that only the target has, and those that only the source has.
pub fn count_differences(table: &Table) -> String {
    let counts = "count(*) FILTER (WHERE is_given IS NULL), count(*) FILTER (WHERE at IS NULL)";
    format!("WITH {}, u AS ({}) SELECT {counts} FROM u", given(table), paired(table))
}

/// Inserts the staged rows that the target lacks, and with `overwrites` updates those that differ. It deletes none.
pub fn merge_staged(table: &Table, overwrites: bool) -> String {
    let key = table.merge_key();
    let updates = shape(Verb::Update, table.stored().filter(|at| !key.contains(at)));
    let mut builder = Builder::new(table, &updates);
    builder.ctes = vec![given(table), format!("u AS MATERIALIZED ({})", paired(table))];
    if overwrites && !updates.sets.is_empty() {
        let all: Vec<usize> = table.stored().collect();
        let differs =
            format!("{} <> {}", stored_image(table, &all), image_of(table, &all, |at| format!("u.n{at}")));
        builder.condition = format!("u.is_given AND t.ctid = u.at AND t.tableoid = u.rel AND {differs}");
        let update = builder.update();
        builder.define("changed", update);
    }
    let inserts = shape(Verb::Insert, table.stored());
    // Counting the updates makes them come first, so a new row can take a unique value that they give up.
    let after = if builder.ctes.len() > 2 { " AND (SELECT count(*) FROM changed) >= 0" } else { "" };
    format!(
        "WITH {} {}",
        builder.ctes.join(",\n"),
        Builder::new(table, &inserts).insert_from(&format!("u WHERE at IS NULL{after}"))
    )
}

fn shape(verb: Verb, sets: impl Iterator<Item = usize>) -> Shape {
    let sets = sets.map(|at| at as u16).collect();
    Shape { verb, many: true, sets, keeps: Default::default(), probes: false, resolution: None }
}

fn given(table: &Table) -> String {
    let columns = join(table.stored().map(|at| format!("n{at}::{} AS n{at}", table.columns[at].base_type)));
    format!("given AS (SELECT {columns} FROM {STAGED})")
}

/// Each staged row with the place of the target's row that has its key, and the target's other rows.
fn paired(table: &Table) -> String {
    let key = table.merge_key();
    let numbered =
        |rows: String| format!("(SELECT *, row_number() OVER (PARTITION BY image) AS twin FROM ({rows}) s)");
    let theirs = format!(
        "SELECT true AS is_given, {} AS image, * FROM given",
        image_of(table, &key, |at| format!("n{at}"))
    );
    let ours = format!(
        "SELECT t.tableoid AS rel, t.ctid AS at, {} AS image FROM {} AS t",
        stored_image(table, &key),
        table.own_rows()
    );
    format!("SELECT * FROM {} w FULL JOIN {} m USING (image, twin)", numbered(theirs), numbered(ours))
}
