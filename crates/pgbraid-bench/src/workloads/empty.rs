//! Small transactions of which a share touch no published table, and so are empty to a subscriber.
//!
//! A lap runs from the start of one client to the arrival of a milestone behind its last transaction,
//! and its counts include that milestone. Every contender reads through the counting proxy.

use std::time::Instant;

use pgbraid_sandbox::{Database, Error, Result};

use super::Workload;
use crate::contenders::Setup;
use crate::lap::{Lap, Measure};
use crate::pgbench::{Load, Script};
use crate::proxy::Proxy;
use crate::race::Race;

const TRANSACTIONS: u64 = 3_000;

const TABLES: &str = "
    CREATE TABLE event (id int PRIMARY KEY, label text);
    CREATE SCHEMA unpublished;
    CREATE TABLE unpublished.event (LIKE event INCLUDING ALL)";

/// The share is exact and evenly spread: a transaction is empty when it raises `n * percent / 100`.
const INSERT: &str = r"
\set n :n + 1
BEGIN;
\if :n * :percent / 100 > (:n - 1) * :percent / 100
INSERT INTO unpublished.event VALUES (:n, 'an event');
\else
INSERT INTO public.event VALUES (:n, 'an event');
\endif
";

pub fn workloads() -> Vec<Workload> {
    let mut workloads = Vec::new();
    for percent in [0, 25, 50, 75, 100] {
        for (commit, two_phase) in [("plain", false), ("prepared", true)] {
            for (mode, synchronous) in [("sync", true), ("async", false)] {
                let name = format!("empty-{percent}-{commit}-{mode}");
                let summary =
                    format!("{TRANSACTIONS} {commit} {mode}hronous commits, {percent}% unpublished");
                let setup = Setup { synchronous, two_phase, ..Setup::default() };
                let workload = Workload::new(&name, &summary, move |race| run(race, percent, setup));
                workloads.push(if two_phase { Workload { since: 15, ..workload } } else { workload });
            }
        }
    }
    workloads
}

fn run(race: &Race<'_>, percent: u64, setup: Setup) -> Result {
    let end =
        if setup.two_phase { "PREPARE TRANSACTION 'event';\nCOMMIT PREPARED 'event';" } else { "COMMIT;" };
    let script = format!("{INSERT}{end}\n");
    let load = Load {
        variables: vec![("n", 0), ("percent", percent)],
        is_durable: true,
        ..Load::new(Script::Custom(&script), 1, race.options.scaled(TRANSACTIONS))
    };
    let proxy = Proxy::start(race.servers.source.cluster.port(), None)?;
    let setup = Setup { proxy: Some(proxy.port), ..setup };
    let pair = || race.servers.pair("events", &|database| database.run(TABLES));
    race.live_laps(setup, pair, |subscription, source, target| {
        let first_xid = take_xid(target)?;
        proxy.take();
        let started = Instant::now();
        load.run(race, source, || subscription.check())?;
        let time = subscription.flush()? - started;
        let traffic = proxy.take();
        let target_transactions = take_xid(target)? - first_xid - 1;
        if traffic.messages == 0 {
            return Err(Error("the milestone arrived, yet the proxy saw no message in the stream".into()));
        }

        let each = |count: u64| count as f64 / load.total() as f64;
        Ok(Lap::new(subscription.contender, time.as_secs_f64()).with_throughput(load.total()).with([
            (Measure::MessagesPerTransaction, each(traffic.messages)),
            (Measure::BytesPerTransaction, each(traffic.bytes)),
            (Measure::KeepalivesPerTransaction, each(traffic.keepalives)),
            (Measure::TargetTransactions, target_transactions as f64),
        ]))
    })
}

/// Uses up one transaction id, and returns it.
fn take_xid(database: &Database) -> Result<u64> {
    database.value("SELECT pg_current_xact_id()")
}
