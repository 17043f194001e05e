//! The stretches of the stream that were committed ahead of the progress row, under relaxed commit order.

use std::ops::Range;

use pgbraid_core::Lsn;

use crate::pg::{Db, Result};

/// They are final once the main lane has been claimed.
pub fn load(db: &mut Db, name: &str) -> Result<Vec<Range<Lsn>>> {
    let sql = "SELECT start_lsn AS start, end_lsn AS end FROM pgbraid.overtaken JOIN pgbraid.progress USING (subscription)
               WHERE subscription = $1 AND lane = 'main' AND end_lsn > lsn";
    db.rows(sql, &[name])
}

/// The position from which the progress row alone describes the target again.
pub fn end(stretches: &[Range<Lsn>]) -> Lsn {
    stretches.iter().map(|stretch| stretch.end).max().unwrap_or_default()
}
