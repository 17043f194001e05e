//! Sets an empty table's indexes aside, since building one takes less than half the work of filling it row by row.
//!
//! An index is dropped in the transaction that lists the step which builds it again, so no failure
//! loses one. Only an index that its definition describes completely is touched.

use pgbraid_core::relation::Table;
use pgbraid_core::schema::Section;

use crate::pg::sqlstate;
use crate::pg::{Db, Result};
use crate::schema::steps;
use crate::state::Subscription;

const PLAIN: &str = include_str!("indexes.sql");

#[derive(serde::Deserialize)]
struct Plain {
    name: String,
    removal: String,
    creation: String,
}

/// Returns how many it has dropped. A table that someone is using keeps them all. Call it in a transaction.
pub fn set_aside(db: &mut Db, subscription: &str, table: &Table) -> Result<usize> {
    let plain = |db: &mut Db| db.rows::<Plain>(PLAIN, &[subscription, &table.oid.to_string()]);
    if plain(db)?.is_empty() {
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
    let indexes = plain(db)?;
    for Plain { name, removal, creation } in &indexes {
        let creation = format!("SET LOCAL default_tablespace = ''; {creation};");
        db.query(list, &[subscription, &format!("index {name}"), &creation])?;
        db.execute(removal)?;
    }
    Ok(indexes.len())
}

/// Builds those that are still set aside, for a subscription that is given up during its copy.
pub fn restore(db: &mut Db, subscription: &Subscription) -> Result<()> {
    let pending = steps::pending(db, &subscription.name)?;
    for step in pending.iter().filter(|step| step.wave == Section::SetAside) {
        tracing::info!("building {} again", pgbraid_core::text::printable(&step.object));
        db.transaction(|db| steps::run(db, &subscription.name, step, false))?;
    }
    Ok(())
}
