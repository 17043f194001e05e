//! Fills, merges into and empties tables outside the stream. Call each function in a transaction.

use std::sync::Arc;

use pgbraid_core::Problem;
use pgbraid_core::apply::Truncate;
use pgbraid_core::relation::{Access, Table};
use pgbraid_core::statement::{self, Command, staging};
use pgbraid_core::tablesync::Differences;
use pgbraid_core::text::{array, literal};

use crate::pg::{Db, Result};
use crate::privilege;

/// Adds the remedy for a value that the target's column would round or cut.
pub fn with_widen_hint(problem: Problem) -> Problem {
    problem.hint("Give the column the source's type on the target. To see the SQL:").command("check")
}

/// Passes a COPY's input, a buffer at a time, to the function that it is given.
pub type Producer<'a> = &'a mut dyn FnMut(&mut dyn FnMut(&[u8]) -> Result<()>) -> Result<()>;

/// Runs statements on a table, and fails if the table's definition has changed since it was bound.
pub fn guarded<T>(db: &mut Db, table: &Table, work: impl FnOnce(&mut Db) -> Result<T>) -> Result<T> {
    if table.access == Access::Guarded {
        db.execute(&format!("{}; {}", statement::lock(table), statement::guard(table)))?;
    }
    privilege::enable(db, [&table.access])?;
    let value = work(db)?;
    privilege::fire_deferred_triggers(db, &table.access)?;
    db.execute(&statement::guard(table)).map(|_| value)
}

/// Runs a [`guarded`] statement as the role that the table requires.
pub fn execute(db: &mut Db, table: &Table, sql: &str) -> Result<()> {
    guarded(db, table, |db| privilege::execute(db, &table.access, sql))
}

/// Whether COPY can write the table's rows by itself.
pub fn takes_copy(table: &Table) -> bool {
    table.access.role().is_none() && table.checks.is_empty()
}

/// Inserts rows of which the source sends no column. COPY has no syntax for those.
pub fn insert_blank(db: &mut Db, table: &Table, count: u64) -> Result<()> {
    execute(db, table, &format!("INSERT INTO {} SELECT FROM generate_series(1, {count})", table.name))
}

pub fn count(db: &mut Db, table: &Table) -> Result<u64> {
    let sql =
        privilege::select(&table.access, &format!("SELECT count(*) FROM {}", table.own_rows()), &["int8"]);
    guarded(db, table, |db| db.value(&sql, &[]))
}

/// Blocks all other writers of the table, and waits for prepared transactions that have written to it.
fn lock_out_writers(db: &mut Db, table: &Table) -> Result<()> {
    db.execute(&format!("LOCK {} IN SHARE ROW EXCLUSIVE MODE", table.own_rows())).map(drop)
}

pub fn clear(db: &mut Db, table: &Arc<Table>) -> Result<()> {
    lock_out_writers(db, table)?;
    let commands =
        statement::truncate(&Truncate { tables: vec![Arc::clone(table)], restart_identity: false });
    guarded(db, table, |db| {
        let access = |role: Option<_>| role.map_or(Access::Trusted, Access::AsOwner);
        commands.into_iter().try_for_each(|Command { sql, role }| privilege::execute(db, &access(role), &sql))
    })
}

/// Deletes the rows that these transactions have written, and that nobody has changed since.
pub fn undo(db: &mut Db, table: &Arc<Table>, transactions: &[u32]) -> Result<()> {
    let rows = table.own_rows();
    let is_ours = format!("xmin::text::int8 = ANY ({}::int8[])", literal(&array(transactions)));
    lock_out_writers(db, table)?;
    guarded(db, table, |db| {
        let others = format!("SELECT true FROM {rows} WHERE NOT {is_ours} LIMIT 1");
        match db.execute(&privilege::select(&table.access, &others, &["bool"]))?.is_empty() {
            true => clear(db, table),
            false => privilege::execute(db, &table.access, &format!("DELETE FROM {rows} WHERE {is_ours}")),
        }
    })
}

pub fn copy(db: &mut Db, table: &Table, produce: Producer<'_>) -> Result<()> {
    guarded(db, table, |db| run_copy(db, &statement::copy_in(table), produce))
}

/// Fills the [`staging`] table with rows in text format. Each buffer must hold whole rows.
pub fn stage(db: &mut Db, produce: Producer<'_>) -> Result<()> {
    run_copy(db, staging::COPY_STAGED, &mut |write| produce(&mut |rows| write(&staging::as_arrays(rows))))
}

fn check_staged(db: &mut Db, table: &Table) -> Result<()> {
    let checked = db.execute(&staging::check_staged(table));
    checked.map(drop).map_err(|error| {
        if error.has_code(statement::LOSSY_VALUE) { error.map(with_widen_hint) } else { error }
    })
}

pub fn insert_staged(db: &mut Db, table: &Table) -> Result<()> {
    check_staged(db, table)?;
    execute(db, table, &staging::insert_staged(table))
}

/// Compares the staged rows with the table's. Other writers are blocked from here until the transaction ends.
pub fn compare_staged(db: &mut Db, table: &Table, filter: &str) -> Result<Differences> {
    check_staged(db, table)?;
    lock_out_writers(db, table)?;
    let sql = privilege::select(&table.access, &staging::count_differences(table, filter), &["int8"; 4]);
    let counts = guarded(db, table, |db| db.execute(&sql))?;
    let count = |column| db.field(&counts, column);
    Ok(Differences { extra: count(0)?, missing: count(1)?, changed: count(2)?, foreign: count(3)? })
}

fn run_copy(db: &mut Db, sql: &str, produce: Producer<'_>) -> Result<()> {
    db.execute(sql)?;
    produce(&mut |data| {
        // When the target has refused a row, the write fails with a general error. Ending the COPY gives the cause.
        let written =
            db.connection.write_copy(data).map_err(|error| db.connection.end_copy().err().unwrap_or(error));
        written.map_err(|error| db.error(error))
    })?;
    db.connection.end_copy().map(drop).map_err(|error| db.error(error))
}
