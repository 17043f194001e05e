//! pgbench's `simple-update`, with every commit waiting until the subscriber has flushed it.
//!
//! The time is pgbench's own: here the subscriber sets the pace of the source.

use pgbraid_sandbox::{Database, Result};

use super::Workload;
use crate::contenders::{Setup, Subscription};
use crate::lap::Lap;
use crate::pgbench::{self, Load, Script};
use crate::race::Race;
use crate::servers::{Disk, warm};

pub fn workloads() -> Vec<Workload> {
    let workload = |name: &str, who: &str, clients, transactions, writers| {
        let summary = format!("{transactions} synchronous simple-update transactions from {who}");
        Workload::new(name, summary, move |race| run(race, clients, transactions, writers))
    };
    vec![
        workload("sync", "40 clients", 40, 20_000, None),
        Workload {
            disk: Disk::Slow,
            ..workload("sync-slow-disk", "40 clients, onto a simulated disk; 16 writers", 40, 8_000, Some(16))
        },
        workload("sync-one-client", "one client", 1, 4_000, None),
    ]
}

fn run(race: &Race<'_>, clients: u64, transactions: u64, writers: Option<u32>) -> Result {
    let Race { servers, options, .. } = *race;
    let script = Script::Builtin("simple-update");
    let load = Load { is_durable: true, ..Load::new(script, clients, options.scaled(transactions)) };
    for &contender in &race.order {
        let (source, target) =
            servers.pair("pgbench", &|database: &Database| pgbench::tables(database, options))?;
        let setup = Setup { synchronous: true, writers, ..Setup::default() };
        let mut subscription = Subscription::new(race, contender, &source, &target, setup)?.establish()?;
        warm(&source)?;

        let (seconds, delays) =
            servers.on_disk(&target, || load.run(race, &source, || subscription.check()))?;
        subscription.flush()?;
        subscription.finish_and_discard()?;
        race.record(Lap::new(contender, seconds).with_throughput(load.total()).with(delays));
    }
    Ok(())
}
