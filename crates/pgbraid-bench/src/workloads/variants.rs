//! pgbraid's defaults against pgbraid with one flag changed, on the same backlog.

use super::Workload;
use super::backlog::{Backlog, Generator, LOOPED_TPC_B};
use crate::contenders::Contender::{Builtin, Flag, Pgbraid};

const COUNTED: Backlog = Backlog { counted_table: Some("pgbench_history"), ..LOOPED_TPC_B };

/// Without the shared tellers and branches, batches hardly depend on one another.
const SIMPLE_UPDATE: Backlog =
    Backlog { generator: Generator::Loop(include_str!("loops/simple_update.sql")), ..COUNTED };

const APPLICATION_OWNS: &str = "
    DO $$ BEGIN CREATE ROLE app; EXCEPTION WHEN duplicate_object THEN END $$;
    ALTER TABLE pgbench_accounts OWNER TO app; ALTER TABLE pgbench_branches OWNER TO app;
    ALTER TABLE pgbench_tellers OWNER TO app; ALTER TABLE pgbench_history OWNER TO app";

/// `--follow-schema` needs a publication of all tables. Only the source has one to replace.
const PUBLISH_ALL: &str = "
    DO $$ BEGIN DROP PUBLICATION bench; CREATE PUBLICATION bench FOR ALL TABLES; EXCEPTION WHEN undefined_object THEN END $$";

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
            ..Backlog { extra_sql: Some(APPLICATION_OWNS), ..LOOPED_TPC_B }
                .workload("catch-up-owned", "TPC-B transactions, on tables of an application's role")
        },
        Workload {
            contenders: &[Pgbraid, Flag("--follow-schema")],
            ..Backlog { extra_sql: Some(PUBLISH_ALL), ..LOOPED_TPC_B }
                .workload("catch-up-follow-schema", "TPC-B transactions, with and without --follow-schema")
        },
        order("order-cached", "TPC-B", COUNTED),
        order("order-slow-disk", "simple-update", SIMPLE_UPDATE.on_slow_disk()),
        order("order-independent", "simple-update", Backlog { transactions: 250_000, ..SIMPLE_UPDATE }),
    ]
}
