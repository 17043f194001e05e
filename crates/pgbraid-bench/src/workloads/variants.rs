//! pgbraid's defaults against pgbraid with one flag changed, on the same backlog.

use super::Workload;
use super::backlog::{Author, Backlog, LOOPED_TPC_B};
use crate::contenders::Contender::{Builtin, Flag, Pgbraid};

const TALLIED: Backlog = Backlog { tally: Some("pgbench_history"), ..LOOPED_TPC_B };

/// With no tellers and branches to share, batches hardly depend on one another.
const SIMPLE_UPDATE: Backlog =
    Backlog { author: Author::Loop(include_str!("loops/simple_update.sql")), ..TALLIED };

const APPLICATION_OWNS: &str = "
    DO $$ BEGIN CREATE ROLE app; EXCEPTION WHEN duplicate_object THEN END $$;
    ALTER TABLE pgbench_accounts OWNER TO app; ALTER TABLE pgbench_branches OWNER TO app;
    ALTER TABLE pgbench_tellers OWNER TO app; ALTER TABLE pgbench_history OWNER TO app";

pub fn workloads() -> Vec<Workload> {
    let order = |name, script, backlog: Backlog| Workload {
        contenders: &[Pgbraid, Flag("--commit-order=relaxed")],
        ..backlog.workload(name, &format!("{script} transactions, in strict and in relaxed order"))
    };
    vec![
        Workload {
            contenders: &[Pgbraid, Flag("--bulk-decoding=off"), Builtin],
            ..LOOPED_TPC_B.workload("catch-up-bulk", "TPC-B transactions, with and without bulk decoding")
        },
        Workload {
            contenders: &[Pgbraid, Flag("--trust-table-owners")],
            ..Backlog { amendment: Some(APPLICATION_OWNS), ..LOOPED_TPC_B }
                .workload("catch-up-owned", "TPC-B transactions, on tables of an application's role")
        },
        order("order-cached", "TPC-B", TALLIED),
        order("order-slow-disk", "simple-update", SIMPLE_UPDATE.on_slow_disk()),
        order("order-independent", "simple-update", Backlog { transactions: 250_000, ..SIMPLE_UPDATE }),
    ]
}
