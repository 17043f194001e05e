//! The SQL for each kind of change.
//!
//! Every statement starts from `given`, one row for each change, whose fields are named after
//! their position in the stream: `o3` identifies the row, `n3` is the new value, and `k3` says
//! that the target keeps its value. They have the column's base type with no length, because an
//! explicit cast truncates in silence and an assignment raises an error.
//!
//! Matching no row is not an error to the server, and COMMIT may be pipelined behind the
//! statement, so each one checks its own count and raises through `pgbraid.miscount`.

mod find;
mod shape;
mod stamps;
mod statement;
mod whole_table;

pub use shape::{Field, Resolution, Shape};
pub use stamps::{CLOCK_AHEAD, Contest, PEER_SETTING, STAMP_TIME, stamp_table};
pub use statement::statement;
pub use whole_table::{copy_guard, copy_in, record_skipped, truncate};

/// The SQLSTATE that `pgbraid.miscount` raises.
pub const MISCOUNT: &str = "PB001";
