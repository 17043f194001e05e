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
    /// CPU time of pgbraid's process, or of the apply worker. The backends of pgbraid's writers are not included.
    CpuSeconds,
    /// CPU time of the whole machine: both servers, the subscriber, and anything else.
    MachineCpuSeconds,
    /// The peak resident set size of pgbraid's process, in MiB.
    PeakMegabytes,
    /// `pgoutput` messages from the walsender, for each source transaction.
    MessagesPerTransaction,
    /// The size of those messages, with framing.
    BytesPerTransaction,
    KeepalivesPerTransaction,
    /// Transaction ids that the target used up.
    TargetTransactions,
    /// Reads that the simulated disk delayed.
    DelayedReads,
    DelayedFlushes,
    /// From the start of `pgbraid cutover` to its exit.
    CommandSeconds,
    /// The longest that a write took during a cutover, of those that the source accepted.
    LongestWriteSeconds,
    /// The rate at which the load committed on the source.
    SourceTransactionsPerSecond,
    /// The measured time of a trivial query through the delaying proxy.
    RoundTripMilliseconds,
    /// From a commit's acknowledgement by the source to its being seen on the target.
    MedianLatencyMilliseconds,
    P99LatencyMilliseconds,
    /// The mean time between two polls of the target.
    ResolutionMilliseconds,
    /// pgbench's connections, where a family of workloads varies them.
    Clients,
    /// pgbraid's `--writers`, where a workload varies them.
    Writers,
}

/// In a lap that is read back from a file, the contender is only a name.
#[derive(Debug, Serialize, Deserialize)]
pub struct Lap<C = Contender> {
    pub contender: C,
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
