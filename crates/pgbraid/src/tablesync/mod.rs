//! Copies tables: all of them for a new subscription, and later each one that is newly published or resynced.

mod checks;
mod copy;
mod copy_worker;
pub mod in_stream;
pub mod indexes;
pub mod load;
pub mod matching;
mod plan;
pub mod refresh;
pub mod worker;

pub use copy::{CopyOptions, CopyStart, TableCopy, copy, prepare_copy};
