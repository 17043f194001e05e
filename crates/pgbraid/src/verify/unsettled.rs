//! Lets a link of a group compare a table while the nodes write to it.
//!
//! The target may have writes that have not reached the source. Each has a stamp, which is deleted only when every node
//! has the write. A write brings the whole row, so a row that is written after a change of the schema ends up equal, and
//! can be left out. A row that was written before it cannot, so the comparison waits until those stamps are gone.

use std::time::Duration;

use pgbraid_core::statement::{STAMP_TIME, stamp_table};
use pgbraid_pq::Interrupt;

use super::tables::TablePair;
use crate::pg::{Db, Kind, Result, wait};

const POLL: Duration = Duration::from_millis(200);
/// Stamps stay for longer only while a node is down, or has a transaction open.
const PATIENCE: Duration = Duration::from_secs(60);

/// Waits until the target's tables with these OIDs have no stamp from before now. Returns false if that takes too long.
pub fn await_earlier_writes(db: &mut Db, tables: &[u32], stop: &Interrupt) -> Result<bool> {
    let (now, mut tables) = (db.value::<String>("SELECT now()", &[])?, tables.to_vec());
    let outcome = wait::until(&stop.with_timeout(PATIENCE), POLL, || {
        while let Some(&oid) = tables.last() {
            let sql = format!("SELECT FROM {} s WHERE {STAMP_TIME} < $1 LIMIT 1", stamp_table(oid));
            if !db.query(&sql, &[&now])?.is_empty() {
                return Ok(None);
            }
            tables.pop();
        }
        Ok(Some(true))
    });
    outcome.or_else(
        |error| if error.kind == Kind::Interrupted && !stop.is_raised() { Ok(false) } else { Err(error) },
    )
}

/// Leaves out the rows that have a stamp under the target's snapshot.
pub fn leave_out(target: &mut Db, pair: &mut TablePair) -> Result<()> {
    let sql = "SELECT attname FROM pgbraid.stamped, unnest(key) WITH ORDINALITY k(attnum, place)
               JOIN pg_attribute USING (attnum) WHERE relation = $1::int8 AND attrelid = relation::oid ORDER BY place";
    let names: Vec<String> = target.column(sql, &[&pair.target.oid.to_string()])?;
    let sql = pair.comparison.stamped_keys(&stamp_table(pair.target.oid), names.iter().map(String::as_str));
    pair.comparison.leave_out(&target.column(&sql, &[])?);
    Ok(())
}
