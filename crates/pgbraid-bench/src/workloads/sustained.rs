//! TPC-B at full speed while the subscriber runs: transactions, divided by the time from the start of
//! the load until the target has caught up.
//!
//! Commits on the source wait for no disk, which would otherwise set the pace for every contender.

use std::time::Instant;

use pgbraid_sandbox::Result;

use super::Workload;
use super::backlog::TPC_B;
use crate::contenders::Contender::{self, Builtin, Pgbraid, Writers};
use crate::contenders::Setup;
use crate::lap::{Lap, Measure};
use crate::pgbench::{Load, Script};
use crate::race::Race;
use crate::servers::{Disk, warm};

struct Family {
    disk: Disk,
    transactions: u64,
    /// The writers of the contender that the ratio is reported for.
    writers: u32,
    /// The contenders with 16 clients.
    every_count: &'static [Contender],
    /// The contenders with other numbers of clients.
    some_counts: &'static [Contender],
}

const CACHED: Family = Family {
    disk: Disk::Cached,
    transactions: 24_000,
    writers: 4,
    every_count: &[Pgbraid, Builtin, Writers(1), Writers(6), Writers(8), Writers(16)],
    some_counts: &[Pgbraid, Builtin, Writers(16)],
};

const SLOW: Family = Family {
    disk: Disk::Slow,
    transactions: 16_000,
    writers: 16,
    every_count: &[Pgbraid, Builtin, Writers(1), Writers(4), Writers(6), Writers(8)],
    some_counts: &[Pgbraid, Builtin, Writers(4)],
};

pub fn workloads() -> Vec<Workload> {
    let workload = |family: &'static Family, clients: u64| {
        let Family { disk, transactions, .. } = *family;
        let (suffix, onto) =
            if disk == Disk::Slow { ("-slow-disk", ", onto a simulated disk") } else { ("", "") };
        let name = format!("sustained-{clients}{suffix}");
        let summary = format!(
            "{transactions} TPC-B transactions from {clients} clients, until they have arrived{onto}"
        );
        let contenders = if clients == 16 { family.every_count } else { family.some_counts };
        Workload {
            contenders,
            disk,
            ..Workload::new(&name, &summary, move |race| run(race, family, clients))
        }
    };
    let each_load = |family| [4, 16, 64].map(|clients| workload(family, clients));
    [&CACHED, &SLOW].into_iter().flat_map(each_load).collect()
}

fn run(race: &Race<'_>, family: &Family, clients: u64) -> Result {
    let load = Load::new(Script::Builtin("tpcb-like"), clients, race.options.scaled(family.transactions));
    let setup = Setup { writers: Some(family.writers), ..Setup::default() };
    let pair = || TPC_B.pair(race);
    race.live_laps(setup, pair, |subscription, source, target| {
        warm(source)?;
        let ((loading, trailing), delays) = race.servers.on_disk(target, || {
            // pgbench's own time leaves out its connecting, which grows with the clients.
            let loading = load.run(race, source, || subscription.check())?;
            let loaded = Instant::now();
            // A commit that waits for the disk releases the WAL before it to the walsender at once.
            Ok((loading, (subscription.flush()? - loaded).as_secs_f64()))
        })?;
        let contender = subscription.contender;
        let lap = Lap::new(contender, loading + trailing).with_throughput(load.total()).with(delays).with([
            (Measure::SourceTransactionsPerSecond, load.total() as f64 / loading),
            (Measure::Clients, clients as f64),
        ]);
        let lap = lap.with(setup.writers_of(contender).map(|writers| (Measure::Writers, writers.into())));
        Ok(lap.with(subscription.peak_memory()?))
    })
}
