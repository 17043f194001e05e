//! pgbench's `simple-update`, with every commit waiting until the subscriber has flushed it.
//!
//! The time is pgbench's own: here the subscriber sets the pace of the source.

use pgbraid_sandbox::Result;

use super::Workload;
use super::backlog::TPC_B;
use crate::contenders::Setup;
use crate::lap::Lap;
use crate::pgbench::{Load, Script};
use crate::race::Race;
use crate::servers::{Disk, warm};

pub fn workloads() -> Vec<Workload> {
    let workload = |name: &str, who: &str, clients, transactions| {
        let summary = format!("{transactions} synchronous simple-update transactions from {who}");
        Workload::new(name, &summary, move |race| run(race, clients, transactions))
    };
    vec![
        workload("sync", "40 clients", 40, 20_000),
        Workload {
            disk: Disk::Slow,
            ..workload("sync-slow-disk", "40 clients, onto a simulated disk", 40, 8_000)
        },
        workload("sync-one-client", "one client", 1, 4_000),
    ]
}

fn run(race: &Race<'_>, clients: u64, transactions: u64) -> Result {
    let script = Script::Builtin("simple-update");
    let load = Load { is_durable: true, ..Load::new(script, clients, race.options.scaled(transactions)) };
    let setup = Setup { synchronous: true, ..Setup::default() };
    let pair = || TPC_B.pair(race);
    race.live_laps(setup, pair, |subscription, source, target| {
        warm(source)?;
        let (seconds, delays) =
            race.servers.on_disk(target, || load.run(race, source, || subscription.check()))?;
        subscription.flush()?;
        Ok(Lap::new(subscription.contender, seconds).with_throughput(load.total()).with(delays))
    })
}
