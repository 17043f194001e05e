//! The SQL for each kind of change.
//!
//! Every statement starts from `given`, one row for each change, whose fields are named after
//! their position in the stream: `o3` identifies the row, `n3` is the new value, and `k3` says
//! that the target keeps its value. They have the column's base type with no length, because an
//! explicit cast truncates in silence and an assignment raises an error.
//!
//! Matching no row is not an error to the server, and COMMIT may be pipelined behind the
//! statement, so each one checks its own count and raises through `pgbraid.miscount`. One that runs
//! as the table's owner may not call that, and returns the call's arguments instead.

mod builder;
mod encode;
mod find;
mod guard;
mod shape;
pub mod staging;
mod stamps;
mod whole_table;

pub use encode::{Statement, Subject, Value, encode, text_array};

pub use builder::{AFTER_OWNER, statement};
pub use guard::{ALTERED, LOSSY_VALUE, guard, lock, value_check};
pub use shape::{Field, Resolution, Shape};
pub use stamps::{CLOCK_AHEAD, ConflictQuery, PEER_SETTING, STAMP_TIME, stamp_table};
pub use whole_table::{Command, RECORD_SKIPPED, copy_in, truncate};

/// The SQLSTATE that `pgbraid.miscount` raises.
pub const MISCOUNT: &str = "PB001";
