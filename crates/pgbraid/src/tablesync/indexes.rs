//! Sets an empty table's indexes aside: drops them for the copy, and builds them again afterwards. Building an index
//! takes less than half the work of filling it row by row.
//!
//! An index is dropped in the transaction that stores the step which builds it again, so no failure can lose it.

use pgbraid_core::relation::Table;
use pgbraid_core::schema::Section;

use crate::catalog::target::{DroppableIndex, droppable_indexes};
use crate::pg::{Db, Result, sqlstate};
use crate::schema::steps;
use crate::state::Subscription;

/// Returns the number of indexes dropped. A table that is in use keeps all its indexes. Call it in a transaction.
pub fn set_aside(db: &mut Db, subscription: &str, table: &Table) -> Result<usize> {
    if droppable_indexes(db, subscription, table.oid)?.is_empty() {
        return Ok(0);
    }
    match db.execute(&format!("SAVEPOINT unused; SET LOCAL lock_timeout = 100; LOCK ONLY {}", table.name)) {
        Err(error) if error.has_code(sqlstate::LOCK_NOT_AVAILABLE) => {
            return db.execute("ROLLBACK TO unused").map(|_| 0);
        }
        outcome => outcome?,
    };
    db.execute("SET LOCAL lock_timeout = 0")?;
    let list = "INSERT INTO pgbraid.schema_step (subscription, id, wave, object, sql, owner_sql, optional)
                SELECT $1, coalesce(max(id), 0) + 1, 'set_aside', $2, $3, '', false
                FROM pgbraid.schema_step WHERE subscription = $1";
    // The indexes may have changed before the table was locked.
    let indexes = droppable_indexes(db, subscription, table.oid)?;
    for DroppableIndex { name, removal, creation } in &indexes {
        let creation = format!("SET LOCAL default_tablespace = ''; {creation};");
        db.query(list, &[subscription, &format!("index {name}"), &creation])?;
        db.execute(removal)?;
    }
    Ok(indexes.len())
}

/// Builds the indexes that are still set aside, for a subscription that is dropped during its copy.
pub fn restore(db: &mut Db, subscription: &Subscription) -> Result<()> {
    let pending = steps::pending(db, &subscription.name)?;
    for step in pending.iter().filter(|step| step.section == Section::SetAside) {
        tracing::info!("building {} again", pgbraid_core::text::printable(&step.object));
        db.transaction(|db| steps::run(db, &subscription.name, step, false))?;
    }
    Ok(())
}
