//! Draining a backlog of small transactions, from resuming a subscription to the last one's arrival.
//!
//! Every lap's subscription is made and paused first, each with a target database of its own. The
//! backlog is then written once, so all laps decode the very same WAL.

use std::time::Instant;

use pgbraid_sandbox::{Database, Result};

use super::Workload;
use crate::contenders::{MILESTONE, Subscription, Terms};
use crate::lap::Lap;
use crate::options::Options;
use crate::pgbench::{self, Load, Script};
use crate::race::Race;
use crate::servers::Disk;

const CLIENTS: u64 = 8;

/// A type that is not built in takes pgbraid's whole stream out of binary mode.
const ENUM_COLUMN: &str = "
    CREATE TYPE shift AS ENUM ('early', 'late');
    ALTER TABLE pgbench_tellers ADD COLUMN shift shift NOT NULL DEFAULT 'early'";

#[derive(Clone, Copy)]
struct Backlog {
    template: &'static str,
    /// Its SQL, or nothing for pgbench's tables.
    schema: Option<&'static str>,
    /// Run in each copy of the template.
    amendment: Option<&'static str>,
    /// Variables of the schema and the script, at scale 1.
    sizes: &'static [(&'static str, u64)],
    script: Script<'static>,
    transactions: u64,
    writers: Option<u32>,
}

const TPC_B: Backlog = Backlog {
    template: "pgbench",
    schema: None,
    amendment: None,
    sizes: &[],
    script: Script::Builtin("tpcb-like"),
    transactions: 200_000,
    writers: None,
};

const ORDER_ENTRY: Backlog = Backlog {
    template: "order entry",
    schema: Some(include_str!("order_entry/schema.sql")),
    sizes: &[("customers", 100_000), ("products", 10_000), ("orders", 100_000)],
    script: Script::Custom(include_str!("order_entry/transaction.sql")),
    transactions: 60_000,
    ..TPC_B
};

const UNIQUE_HANDOVER: Backlog = Backlog {
    template: "unique handover",
    schema: Some(include_str!("unique_handover/schema.sql")),
    sizes: &[("batons_each", 1_250)],
    script: Script::Custom(include_str!("unique_handover/transaction.sql")),
    transactions: 100_000,
    ..TPC_B
};

pub fn workloads() -> Vec<Workload> {
    let workload = |name: &str, what: &str, backlog: Backlog| {
        let summary = format!("A backlog of {} {what}", backlog.transactions);
        Workload::new(name, summary, move |race| backlog.run(race))
    };
    let slow = Backlog { transactions: 40_000, writers: Some(16), ..TPC_B };
    let text = Backlog { amendment: Some(ENUM_COLUMN), ..TPC_B };
    vec![
        workload("catch-up", "TPC-B transactions, into a cached target", TPC_B),
        Workload {
            disk: Disk::Slow,
            ..workload("catch-up-slow-disk", "TPC-B transactions, onto a simulated disk; 16 writers", slow)
        },
        workload("catch-up-text", "TPC-B transactions, with an enum column", text),
        workload("order-entry", "transactions on uuid keys, jsonb, indexes and foreign keys", ORDER_ENTRY),
        workload("unique-handover", "transactions that each move a unique value", UNIQUE_HANDOVER),
    ]
}

impl Backlog {
    fn variables(&self, options: &Options) -> Vec<(&'static str, u64)> {
        self.sizes.iter().map(|&(name, size)| (name, options.scaled(size))).collect()
    }

    fn fill(&self, database: &Database, options: &Options) -> Result {
        let Some(schema) = self.schema else { return pgbench::tables(database, options) };
        let variables = self.variables(options).into_iter().chain([("clients", CLIENTS)]);
        let definitions: String = variables.map(|(name, value)| format!("\\set {name} {value}\n")).collect();
        database.script(&(definitions + schema))
    }

    fn run(&self, race: &Race<'_>) -> Result {
        let Race { servers, options, .. } = *race;
        let fill = |database: &Database| self.fill(database, options);
        let amend = |database: &Database| self.amendment.map_or(Ok(()), |sql| database.run(sql));
        let (source, first_target) = servers.pair(self.template, &fill)?;
        amend(&source)?;

        let (mut spare, mut subscriptions) = (Some(first_target), Vec::new());
        for &contender in &race.order {
            let target = spare.take().map_or_else(|| servers.target.copy_of(self.template, &fill), Ok)?;
            amend(&target)?;
            let terms = Terms { writers: self.writers, ..Terms::default() };
            let mut subscription = Subscription::new(race, contender, (&source, &target), terms)?;
            subscription.establish()?;
            subscription.pause()?;
            subscriptions.push(subscription);
        }

        let load = Load {
            script: self.script,
            clients: CLIENTS,
            transactions: options.scaled(self.transactions),
            variables: self.variables(options),
            is_durable: false,
        };
        load.run(race, &source, || Ok(()))?;
        source.run(MILESTONE)?;
        // Otherwise the first lap would share the disk with the source's leftover writes.
        source.run("CHECKPOINT")?;

        for mut subscription in subscriptions {
            let target = subscription.target.clone();
            let (time, delays) = servers.on_disk(&target, || {
                let started = Instant::now();
                subscription.start()?;
                Ok(subscription.await_milestone()? - started)
            })?;
            let lap = Lap::new(subscription.contender, time.as_secs_f64()).with_throughput(load.total());
            let lap = lap.with(delays).with([subscription.cpu()?]).with(subscription.peak_memory()?);
            subscription.finish()?;
            servers.target.discard(&target)?;
            race.record(lap);
        }
        servers.source.discard(&source)
    }
}
