//! The decisions of `pgbraid verify`: how rows are hashed, narrowed down, judged and mended.
//!
//! Each server adds up the hashes of its rows, so neither their order nor their partitions matter.
//! Where the sums differ they are taken again by buckets of keys, and only the rows of the buckets
//! that differ are listed and merged.

mod diff;
mod hash;
mod lsn_history;
mod reading;
mod repair;
mod verdict;

pub use diff::{Difference, Entry, Tally, merge};
pub use hash::{Dialect, output};
pub use lsn_history::LsnHistory;
pub use reading::{Comparison, Reading};
pub use repair::{Query, Row, checks, sort_out, write};
pub use verdict::{Counts, Expectation, Verdict};
