//! Backlogs of application workloads, and one backlog at two sizes to show how costs grow.

use super::Workload;
use super::backlog::{Backlog, Generator, LOOPED_TPC_B, TPC_B};
use crate::pgbench::Script;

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

pub fn workloads() -> Vec<Workload> {
    let text = Backlog { extra_sql: Some(ENUM_COLUMN), ..TPC_B };
    let sized = |name, transactions| Workload {
        builtin_on_request: true,
        ..Backlog { transactions, ..LOOPED_TPC_B }.workload(name, "TPC-B transactions, for pgbraid alone")
    };
    vec![
        TPC_B.workload("catch-up", "TPC-B transactions, into a cached target"),
        TPC_B.on_slow_disk().workload("catch-up-slow-disk", "TPC-B transactions"),
        text.workload("catch-up-text", "TPC-B transactions, with an enum column"),
        ORDER_ENTRY.workload("order-entry", "transactions on uuid keys, jsonb, indexes and foreign keys"),
        UNIQUE_HANDOVER.workload("unique-handover", "transactions that each move a unique value"),
        sized("catch-up-x1", 100_000),
        sized("catch-up-x10", 1_000_000),
    ]
}
