//! Counts that explain speed, and show which paths ran.

macro_rules! counters {
    ($(#[doc = $meaning:literal] $name:ident,)*) => {
        /// What has happened so far.
        #[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
        pub struct Counters {
            $(#[doc = $meaning] pub $name: u64,)*
        }

        impl Counters {
            /// Each counter's name, meaning and value.
            pub fn all(&self) -> Vec<(&'static str, &'static str, u64)> {
                vec![$((stringify!($name), $meaning.trim(), self.$name),)*]
            }
        }

        impl std::ops::AddAssign for Counters {
            fn add_assign(&mut self, more: Self) {
                $(self.$name += more.$name;)*
            }
        }
    };
}

counters! {
    // Each comment is also the metric's help text.
    /// Source transactions committed on the target.
    transactions,
    /// Target transactions that held source transactions.
    batches,
    /// Changes in the batches that have committed.
    changes,
    /// Rows that collapsing saved the target from writing.
    collapsed,
    /// Rows that waited for an earlier batch which touches them too.
    row_waits,
    /// Batches that finished their early work and waited for their turn to commit.
    order_waits,
    /// Batches started while an earlier one had not committed.
    overlapped,
/// Batches that committed before an earlier one, under relaxed commit order.
    overtakes,
    /// Source transactions applied in segments.
    large,
    /// Batches applied row by row after a failure.
    replays,
    /// Times the oldest batch waited for a later one, or for a streamed transaction.
    obstructions,
    /// Times a table was demoted.
    demotions,
/// Changes that met a conflict or were skipped, as pgbraid.conflict lists them.
    conflicts,
    /// Transactions that the source began to stream.
    streams,
    /// Times a streamed transaction was started on the target before its turn.
    speculations,
    /// Times a streamed transaction that was started early had to wait for its turn after all.
    failed_speculations,
    /// Savepoints set in streamed transactions.
    savepoints,
    /// Rolled-back sub-transactions for which the source sent no abort.
    unsent_aborts,
    /// Transactions prepared on the target.
    prepared,
    /// Those of them that were prepared before their turn, beside other work.
    prepared_early,
    /// Prepared transactions that the source had finished before their turn, and that were not prepared on the target.
    folded,
    /// Transactions that the source sent with nothing for the target.
    empty,
    /// Target transactions that only moved the progress row.
    idle_writes,
    /// Times pgbraid waited for the target's disk.
    flushes,
    /// Messages from the source, keepalives included.
    messages,
/// Bytes received from the source.
    bytes,
    /// Messages that were decoded in bulk.
    bulk_messages,
    /// Rows that idle writers read into the target's cache, ahead of a large transaction.
    read_ahead,
    /// Schema changes followed under --follow-schema.
    ddl_commands,
}
