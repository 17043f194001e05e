//! Finds the value that a column has in the rows which a node wrote before it added that column.
//!
//! Such a write does not name the column, so a link has to supply the value. PostgreSQL keeps it in `attmissingval`,
//! but only for each partition, and only until the table is rewritten, as by `VACUUM FULL`. After a rewrite it is read
//! from the row of the oldest write that still has a stamp. If even that write is newer than the column, every write
//! without the column has a later one behind it in the stream, which replaces the value.

use pgbraid_core::Problem;
use pgbraid_core::protocol::Relation;
use pgbraid_core::relation::{SourceDetails, TargetTable};
use pgbraid_core::statement::{STAMP_TIME, stamp_table};
use pgbraid_core::text::{TableName, array, ident};
use serde::Deserialize;

use crate::catalog::expand;
use crate::pg::{Db, Error, Kind, Result, sqlstate};

/// What the source's catalog says about one column.
#[derive(Deserialize)]
struct History {
    table: TableName,
    key: Vec<String>,
    missing: Option<String>,
    /// Whether the column has a default or is NOT NULL.
    expects_value: bool,
    /// No rewrite after this time can have cleared `attmissingval`. `None` if the time is too long ago to be known.
    rewritten_by: Option<String>,
}

/// Fills in the value of each column that both nodes have now, and `relation` did not have.
pub fn fill(
    source: &mut Db,
    relation: &Relation,
    target: &TargetTable,
    details: &mut SourceDetails,
) -> Result<()> {
    let Some(key) = target.indexes.iter().find(|index| index.primary) else { return Ok(()) };
    let operators: Vec<&str> = key.keys.iter().map(|it| it.operator.as_str()).collect();
    for column in &mut details.columns {
        let is_sent = relation.columns.iter().any(|sent| sent.name == column.name);
        if !is_sent && target.columns.iter().any(|ours| ours.name == column.name && !ours.generated) {
            column.older_value = find(source, relation.oid, &column.name, &operators)?;
        }
    }
    Ok(())
}

fn find(source: &mut Db, oid: u32, column: &str, operators: &[&str]) -> Result<Option<String>> {
    let sql = expand(include_str!("column_history.sql"), source);
    let Some(History { table, key, missing, expects_value, rewritten_by }) =
        source.row(&sql, &[&array([oid]), column])?
    else {
        return Ok(None);
    };
    let (None, Some(rewritten_by)) = (&missing, rewritten_by) else { return Ok(missing) };
    let same = key.iter().zip(operators).enumerate();
    let same: Vec<String> = same.map(|(at, (name, is))| format!("t.{} {is} s.k{at}", ident(name))).collect();
    // A link of a pair leaves the stamp alone when it overwrites a row. It does write under an origin. A change of
    // a column's type hides both signs, so such a row is used only where NULL is unlikely to be right.
    let sql = format!(
        "SELECT t.{} FROM {} s JOIN {table} t ON {}
         WHERE s.is_local AND {STAMP_TIME} <= $1::timestamptz
           AND (t.xmin = s.xmin OR {expects_value} AND coalesce((pg_xact_commit_timestamp_origin(t.xmin)).roident, 0) = 0)
         ORDER BY {STAMP_TIME} LIMIT 1",
        ident(column),
        stamp_table(oid),
        same.join(" AND "),
    );
    let rows = source.with_settings(&[("lock_timeout", Some("1s"))], |db| db.query(&sql, &[&rewritten_by]));
    let rows = rows.map_err(|error: Error| match error.has_code(sqlstate::LOCK_NOT_AVAILABLE) {
        true => Kind::Transient
            .because(Problem::new(format!("cannot read {table}, which is locked on the source"))),
        false => error,
    })?;
    Ok((!rows.is_empty()).then(|| rows.get(0, 0)).flatten().map(|value| source.charset.decode(value)))
}
