//! Copies tables: all of them for a new subscription, and later each one that is newly published or resynced.

mod checks;
mod copy;
mod copy_worker;
pub mod in_stream;
pub mod indexes;
pub mod matching;
mod plan;
pub mod refresh;
mod unfinished;
pub mod worker;

pub use copy::{CopyOptions, CopyStart, TableCopy, copy, prepare_copy};
pub use unfinished::{allow_foreign_keys, undo_loads};
