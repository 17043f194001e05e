//! What one contender's turn at a workload measured.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use crate::contenders::Contender;

/// A figure that a lap may have beside its time.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Measure {
    TransactionsPerSecond,
    /// The initial copy of the data that the lap verified.
    CopySeconds,
    /// Of pgbraid's process, or of the apply worker. The backends that pgbraid writes through are left out.
    CpuSeconds,
    /// Of the whole machine: both servers, the subscriber, and whatever else runs there.
    MachineCpuSeconds,
    /// The most that pgbraid's process had resident, in units of 2^20 bytes.
    PeakMegabytes,
    /// `pgoutput` messages from the walsender, for each source transaction.
    MessagesPerTransaction,
    /// Their size with framing.
    BytesPerTransaction,
    KeepalivesPerTransaction,
    /// Transaction ids that the target used up.
    TargetTransactions,
    /// Reads that the simulated disk held up.
    DelayedReads,
    /// Flushes that it held up.
    DelayedFlushes,
    /// From the start of `pgbraid cutover` to its exit.
    CommandSeconds,
    /// The longest that a write took during a cutover, of those that the source accepted.
    LongestWriteSeconds,
    /// The rate at which the load committed on the source.
    SourceTransactionsPerSecond,
    /// Of a trivial query through the delaying proxy, as measured.
    RoundTripMilliseconds,
    /// From a commit's acknowledgement by the source to its being seen on the target.
    MedianLatencyMilliseconds,
    P99LatencyMilliseconds,
    /// The mean time between two looks at the target.
    ResolutionMilliseconds,
    /// pgbench's connections, where a family of workloads varies them.
    Clients,
    /// pgbraid's `--writers`, where a workload varies them.
    Writers,
}

#[derive(Debug, Clone, Serialize)]
pub struct Lap {
    pub contender: Contender,
    pub seconds: f64,
    pub measures: BTreeMap<Measure, f64>,
}

impl Lap {
    pub fn new(contender: Contender, seconds: f64) -> Self {
        Self { contender, seconds, measures: BTreeMap::new() }
    }

    pub fn with(mut self, measures: impl IntoIterator<Item = (Measure, f64)>) -> Self {
        self.measures.extend(measures);
        self
    }

    /// Adds the rate of this many transactions.
    pub fn with_throughput(self, transactions: u64) -> Self {
        let rate = transactions as f64 / self.seconds;
        self.with([(Measure::TransactionsPerSecond, rate)])
    }
}
