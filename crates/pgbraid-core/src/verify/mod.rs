//! The decisions of `pgbraid verify`: how rows are hashed, which differences are faults, and what a repair writes.
//!
//! Each server adds up the hashes of its rows, so neither the order of the rows nor their partitions matter. If the
//! sums differ, they are taken again by buckets of keys, and only the rows of the buckets that differ are listed and
//! merged.

mod diff;
mod drift;
mod hash;
mod lsn_history;
mod queries;
mod repair;
mod verdict;

pub use diff::{BucketSums, Difference, ListedRow, merge};
pub use drift::{ends_suspicion, repairs_unasked};
pub use hash::{HashMode, output};
pub use lsn_history::LsnHistory;
pub use queries::{Comparison, TableQueries};
pub use repair::{FetchedRow, Query, checks, updates_and_inserts, write};
pub use verdict::{Counts, Expectation, Verdict};
