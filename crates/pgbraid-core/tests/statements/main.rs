//! Tests the path from a table's description to the statements that are sent to the target.
//!
//! The SQL is compared with the files in `snapshots/`. After an intended change, run the tests with
//! `INSTA_UPDATE=always` and read the difference in those files.

mod binding;
mod encoding;
mod planning;
mod sql;
mod support;
