//! Writes the SQL and the parameters for each kind of change.
//!
//! [`encode`] turns a step into [`Statement`]s, and [`statement`] writes the SQL for each [`Shape`]. The folder
//! `tests/statements/snapshots` of this crate has examples of all the SQL.
//!
//! Every statement starts from `given`, which has one row for each change. Its columns are named after their position
//! in the Relation message: `o3` identifies the row, `n3` is the new value, and `k3` says that the target keeps its
//! value. They have the column's base type with no length, because an explicit cast would truncate silently, whereas
//! the assignment raises an error.
//!
//! To the server it is no error if a statement finds no row, and COMMIT may follow in the same pipeline. So each
//! statement checks its own row count, and raises an error through `pgbraid.miscount`. A statement that runs as the
//! table's owner may not call that function, and returns the arguments for it instead.

mod builder;
pub mod cache;
mod encode;
mod find;
mod guard;
mod shape;
pub mod staging;
mod stamps;
mod whole_table;

pub use builder::{AFTER_OWNER, pages_read, read_ahead, statement};
pub use encode::{Method, Statement, Subject, Value, encode, encode_as_arrays, keys, text_array};
pub(crate) use find::same_key;
pub use guard::{ALTERED, LOSSY_VALUE, guard, lock, value_check};
pub use shape::{Field, Resolution, Shape};
pub use stamps::{
    AWAIT_CLOCK, CLOCK_AHEAD, ConflictQuery, PEER_SETTING, STAMP_TIME, oldest_stamped_value, stamp_table,
};
pub use whole_table::{Command, RECORD_SKIPPED, copy_in, truncate};

/// The SQLSTATE that `pgbraid.miscount` raises.
pub const MISCOUNT: &str = "PB001";
