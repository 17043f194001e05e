//! Finds the value that a column has in the rows which a node wrote before it added that column.
//!
//! Such a write does not name the column, so a link has to supply the value. PostgreSQL keeps it in `attmissingval`,
//! but only for each partition, and only until the table is rewritten, as by `VACUUM FULL`. After a rewrite it is read
//! from the row of the oldest write that still has a stamp. If even that write is newer than the column, every write
//! without the column has a later one behind it in the stream, which replaces the value.

use pgbraid_core::Problem;
use pgbraid_core::protocol::Relation;
use pgbraid_core::relation::{SourceDetails, TargetTable};
use pgbraid_core::statement::oldest_stamped_value;
use pgbraid_core::text::{TableName, array};
use serde::Deserialize;

use crate::catalog::expand;
use crate::pg::{Db, Error, Result, sqlstate};

/// What the source's catalog says about one column.
#[derive(Deserialize)]
struct History {
    table: TableName,
    key: Vec<String>,
    missing: Option<String>,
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
    let Some(History { table, key, missing, rewritten_by }) = source.row(&sql, &[&array([oid]), column])?
    else {
        return Ok(None);
    };
    let (None, Some(rewritten_by)) = (&missing, rewritten_by) else { return Ok(missing) };
    let key: Vec<(&str, &str)> = key.iter().map(String::as_str).zip(operators.iter().copied()).collect();
    let sql = oldest_stamped_value(oid, &table, &key, column);
    let rows = source.transaction(|db| {
        db.execute("SET LOCAL lock_timeout = '1s'")?;
        db.query(&sql, &[&rewritten_by])
    });
    let rows = rows.map_err(|error: Error| match error.has_code(sqlstate::LOCK_NOT_AVAILABLE) {
        true => error.map(|_| Problem::new(format!("cannot read {table}, which is locked on the source"))),
        false => error,
    })?;
    Ok((!rows.is_empty()).then(|| rows.get(0, 0)).flatten().map(|value| source.charset.decode(value)))
}
