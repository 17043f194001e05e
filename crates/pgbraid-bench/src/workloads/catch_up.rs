//! Backlogs of application workloads, and one backlog at two sizes to show how costs grow.

use super::Workload;
use super::backlog::{Backlog, Generator, LOOPED_TPC_B, TPC_B};
use crate::pgbench::{self, Script};
use crate::servers::Disk;

/// A type that is not built in takes pgbraid's whole stream out of binary mode.
const ENUM_COLUMN: &str = "
    CREATE TYPE shift AS ENUM ('early', 'late');
    ALTER TABLE pgbench_tellers ADD COLUMN shift shift NOT NULL DEFAULT 'early'";

const ORDER_ENTRY: Backlog = Backlog {
    template: "order entry",
    schema: Some(include_str!("order_entry/schema.sql")),
    sizes: &[("customers", 100_000), ("products", 10_000), ("orders", 100_000)],
    generator: Generator::Pgbench(Script::Custom(include_str!("order_entry/transaction.sql"))),
    transactions: 60_000,
    ..TPC_B
};

const UNIQUE_HANDOVER: Backlog = Backlog {
    template: "unique handover",
    schema: Some(include_str!("unique_handover/schema.sql")),
    sizes: &[("batons_each", 1_250)],
    generator: Generator::Pgbench(Script::Custom(include_str!("unique_handover/transaction.sql"))),
    transactions: 100_000,
    ..TPC_B
};

/// Its prepared transactions overlap, as those of several clients do.
const PREPARED: Backlog = Backlog {
    sizes: &[("branches", pgbench::SCALE)],
    generator: Generator::Pgbench(Script::Unprepared(include_str!("prepared.sql"))),
    transactions: 16_000,
    two_phase: true,
    ..TPC_B
};

const SCATTERED_UPDATE: Backlog = Backlog {
    generator: Generator::Loop(include_str!("loops/scattered_update.sql")),
    transactions: 1,
    disk: Disk::Slow,
    ..LOOPED_TPC_B
};

pub fn workloads() -> Vec<Workload> {
    let text = Backlog { extra_sql: Some(ENUM_COLUMN), ..TPC_B };
    let sized = |name, transactions| Workload {
        builtin_on_request: true,
        ..Backlog { transactions, ..LOOPED_TPC_B }.workload(name, "TPC-B transactions, for pgbraid alone")
    };
    vec![
        TPC_B.workload("catch-up", "TPC-B transactions, into a cached target"),
        TPC_B.on_slow_disk().workload("catch-up-slow-disk", "TPC-B transactions"),
        Workload {
            since: 15,
            ..PREPARED.workload("catch-up-prepared", "prepared transactions, with two-phase decoding")
        },
        SCATTERED_UPDATE.workload("large-update-slow-disk", "transaction that updates 30,000 scattered rows"),
        text.workload("catch-up-text", "TPC-B transactions, with an enum column"),
        ORDER_ENTRY.workload("order-entry", "transactions on uuid keys, jsonb, indexes and foreign keys"),
        UNIQUE_HANDOVER.workload("unique-handover", "transactions that each move a unique value"),
        sized("catch-up-x1", 100_000),
        sized("catch-up-x10", 1_000_000),
    ]
}
