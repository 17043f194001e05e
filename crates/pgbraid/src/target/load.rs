//! Fills and empties tables for the initial copy.

use std::sync::Arc;

use pgbraid_core::change::Truncate;
use pgbraid_core::pgoutput::Format;
use pgbraid_core::plan;
use pgbraid_core::table::Table;

use crate::db::Db;
use crate::error::Result;

pub fn clear(db: &mut Db, table: &Arc<Table>) -> Result<()> {
    // Where it takes a DELETE, that would miss the rows of a transaction that is prepared here.
    db.execute(&format!("LOCK {} IN SHARE ROW EXCLUSIVE MODE", table.own_rows()))?;
    let statements = plan::truncate(&Truncate { tables: vec![Arc::clone(table)], restart_identity: false });
    statements.iter().try_for_each(|sql| db.execute(sql).map(drop))
}

/// Runs a COPY whose input `produce` passes to the function that it is given.
pub fn copy(
    db: &mut Db,
    table: &Table,
    produce: impl FnOnce(&mut dyn FnMut(&[u8]) -> Result<()>) -> Result<()>,
) -> Result<()> {
    db.execute(&plan::copy_in(table))?;
    produce(&mut |chunk| {
        // When the target has refused a row, the write fails in general terms and the end of the COPY says why.
        let written =
            db.connection.write_copy(chunk).map_err(|error| db.connection.end_copy().err().unwrap_or(error));
        written.map_err(|error| db.error(error))
    })?;
    db.connection.end_copy().map_err(|error| db.error(error))?;
    if table.format == Format::Binary {
        db.execute(&plan::copy_guard(table))?;
    }
    Ok(())
}

/// Adds rows of which the source sends no column. COPY has no syntax for that.
pub fn add_blank_rows(db: &mut Db, table: &Table, count: u64) -> Result<()> {
    db.execute(&format!("INSERT INTO {} SELECT FROM generate_series(1, {count})", table.name)).map(drop)
}
