//! Copies what logical decoding never sends: large objects, the rows of unlogged tables and of extensions' tables, the
//! contents of materialized views, and planner statistics.
//!
//! Each copy writes only what differs. So a cutover runs it once while the source takes writes, and again inside the
//! fence. Nothing that the target had by itself is overwritten.

pub mod large_objects;
mod sums;
pub mod tables;
pub mod views;
