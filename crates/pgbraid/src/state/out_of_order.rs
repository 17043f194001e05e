//! The LSN ranges that were committed ahead of the progress row under relaxed commit order (`pgbraid.overtaken`).

use std::ops::Range;

use pgbraid_core::Lsn;

use crate::pg::{Db, Result};

/// The ranges are final once the apply slot's progress row has been claimed.
pub fn load(db: &mut Db, name: &str) -> Result<Vec<Range<Lsn>>> {
    let sql = "SELECT start_lsn AS start, end_lsn AS end FROM pgbraid.overtaken JOIN pgbraid.progress USING (subscription)
               WHERE subscription = $1 AND lane = 'main' AND end_lsn > lsn";
    db.rows(sql, &[name])
}

/// The LSN from which the progress row alone describes the target again.
pub fn end(ranges: &[Range<Lsn>]) -> Lsn {
    ranges.iter().map(|range| range.end).max().unwrap_or_default()
}
