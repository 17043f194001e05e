//! Draining a backlog of small transactions, from resuming a subscription until a commit arrives that was made after the
//! backlog had arrived.
//!
//! Every lap's subscription is made and paused first, each with a target database of its own. The
//! backlog is then written once, so all laps decode the very same WAL.

use std::time::Instant;

use pgbraid_sandbox::{Database, Result};

use super::Workload;
use crate::accounting::machine_cpu_seconds;
use crate::contenders::{Contender, MILESTONE, Setup, Subscription};
use crate::lap::{Lap, Measure};
use crate::options::Options;
use crate::pgbench::{self, Load, Script};
use crate::race::Race;
use crate::servers::Disk;

const CLIENTS: u64 = 8;

#[derive(Clone, Copy)]
pub enum Generator {
    /// Eight clients.
    Pgbench(Script<'static>),
    /// One session, which runs this PL/pgSQL block for each `n` and commits. It is several times as fast.
    Loop(&'static str),
}

#[derive(Clone, Copy)]
pub struct Backlog {
    pub template: &'static str,
    /// SQL that creates the tables, or `None` for pgbench's tables.
    pub schema: Option<&'static str>,
    /// SQL to run in each copy of the template.
    pub extra_sql: Option<&'static str>,
    /// Variables of the schema and the generator, at scale 1.
    pub sizes: &'static [(&'static str, u64)],
    pub generator: Generator,
    pub transactions: u64,
    /// A table that gains a row in each transaction. With relaxed commit order the milestone can arrive before earlier
    /// transactions, so a lap lasts until this table is complete too.
    pub counted_table: Option<&'static str>,
    pub two_phase: bool,
    pub disk: Disk,
}

pub const TPC_B: Backlog = Backlog {
    template: "pgbench",
    schema: None,
    extra_sql: None,
    sizes: &[],
    generator: Generator::Pgbench(Script::Builtin("tpcb-like")),
    transactions: 200_000,
    counted_table: None,
    two_phase: false,
    disk: Disk::Cached,
};

/// The same changes as pgbench's.
pub const LOOPED_TPC_B: Backlog = Backlog {
    sizes: &[("branches", pgbench::SCALE)],
    generator: Generator::Loop(include_str!("loops/tpc_b.sql")),
    ..TPC_B
};

impl Backlog {
    /// A fifth of the backlog, onto the simulated disk.
    pub const fn on_slow_disk(self) -> Self {
        Self { transactions: self.transactions / 5, disk: Disk::Slow, ..self }
    }

    /// The workload that gives each contender this backlog.
    pub fn workload(self, name: &str, what: &str) -> Workload {
        self.workload_with(name, what, |backlog, race| backlog.run(race, |_, setup| setup, None))
    }

    /// Like [`Self::workload`], with a custom `run`.
    pub fn workload_with(
        self,
        name: &str,
        what: &str,
        run: impl Fn(&Self, &Race<'_>) -> Result + 'static,
    ) -> Workload {
        let disk = if self.disk == Disk::Slow { ", onto a simulated disk" } else { "" };
        let generator =
            if matches!(self.generator, Generator::Loop(_)) { "; written by one session" } else { "" };
        let summary = format!("A backlog of {} {what}{disk}{generator}", self.transactions);
        Workload { disk: self.disk, ..Workload::new(name, &summary, move |race| run(&self, race)) }
    }

    fn variables(&self, options: &Options) -> Vec<(&'static str, u64)> {
        self.sizes.iter().map(|&(name, size)| (name, options.scaled(size))).collect()
    }

    pub fn fill(&self, database: &Database, options: &Options) -> Result {
        let Some(schema) = self.schema else { return pgbench::tables(database, options) };
        let variables = self.variables(options).into_iter().chain([("clients", CLIENTS)]);
        let definitions: String = variables.map(|(name, value)| format!("\\set {name} {value}\n")).collect();
        database.script(&(definitions + schema))
    }

    /// Runs every lap with the setup that `adjust` gives its contender, and adds `measure` to each.
    pub fn run(
        &self,
        race: &Race<'_>,
        adjust: impl Fn(Contender, Setup) -> Setup,
        measure: Option<(Measure, f64)>,
    ) -> Result {
        // The first lap finds the machine's memory cold and takes up to a third longer, so it only warms up.
        let order = Vec::from_iter(race.order.first().into_iter().chain(&race.order).copied());
        let (source, subscriptions) = self.subscribe(race, &order, adjust)?;
        let (transactions, _) = self.write(race, &source)?;
        for (number, subscription) in subscriptions.into_iter().enumerate() {
            let lap = self.drain(subscription, transactions)?;
            if number > 0 {
                race.record(lap.with(measure));
            }
        }
        race.servers.source.discard(&source)
    }

    /// A new source and a target that is equal to it.
    pub fn pair(&self, race: &Race<'_>) -> Result<(Database, Database)> {
        let (source, target) =
            race.servers.pair(self.template, &|database| self.fill(database, race.options))?;
        self.run_extra_sql(&source).and_then(|()| self.run_extra_sql(&target)).map(|()| (source, target))
    }

    fn run_extra_sql(&self, database: &Database) -> Result {
        self.extra_sql.map_or(Ok(()), |sql| database.run(sql))
    }

    /// A new source, and a paused subscription to it for each lap.
    pub fn subscribe<'a>(
        &self,
        race: &'a Race<'a>,
        order: &[Contender],
        adjust: impl Fn(Contender, Setup) -> Setup,
    ) -> Result<(Database, Vec<Subscription<'a>>)> {
        let (source, first_target) = self.pair(race)?;
        let new_target = || {
            let target =
                race.servers.target.copy_of(self.template, &|database| self.fill(database, race.options))?;
            self.run_extra_sql(&target).map(|()| target)
        };
        let (mut spare, mut subscriptions) = (Some(first_target), Vec::new());
        for &contender in order {
            let target = spare.take().map_or_else(new_target, Ok)?;
            let setup = adjust(contender, Setup { two_phase: self.two_phase, ..Setup::default() });
            let mut subscription =
                Subscription::new(race, contender, &source, &target, setup)?.establish()?;
            subscription.pause()?;
            subscriptions.push(subscription);
        }
        Ok((source, subscriptions))
    }

    /// Writes the backlog and then a milestone. Returns the number of transactions, and the seconds that they took.
    pub fn write(&self, race: &Race<'_>, source: &Database) -> Result<(u64, f64)> {
        let (transactions, variables) =
            (race.options.scaled(self.transactions), self.variables(race.options));
        let written = match self.generator {
            Generator::Pgbench(script) => {
                let load = Load { variables, ..Load::new(script, CLIENTS, transactions) };
                (load.total(), load.run(race, source, || Ok(()))?)
            }
            Generator::Loop(block) => {
                let constants: String = variables
                    .iter()
                    .map(|(name, value)| format!("{name} CONSTANT int := {value}; "))
                    .collect();
                let (session, started) = (source.clone(), Instant::now());
                session.run("SET synchronous_commit = off; SELECT setseed(0)")?;
                session.run(&format!(
                    "DO $$ DECLARE {constants} BEGIN FOR n IN 1..{transactions} LOOP\n{block}\nCOMMIT; END LOOP; END $$"
                ))?;
                (transactions, started.elapsed().as_secs_f64())
            }
        };
        source.run(MILESTONE)?;
        // Otherwise the first lap would share the disk with the source's leftover writes.
        source.run("CHECKPOINT").map(|()| written)
    }

    /// Times one lap, compares the tables, and removes the subscription with its target.
    pub fn drain(&self, mut subscription: Subscription<'_>, transactions: u64) -> Result<Lap> {
        let (servers, target) = (subscription.race.servers, subscription.target.clone());
        let ((time, machine_cpu), delays) = servers.on_disk(&target, || {
            let (cpu_before, started) = (machine_cpu_seconds()?, Instant::now());
            subscription.start()?;
            subscription.await_milestone()?;
            let mut ended = subscription.flush()?;
            if let Some(table) = self.counted_table {
                let is_complete = format!("SELECT count(*) >= {transactions} FROM {table}");
                subscription.until("transactions that were overtaken", |subscription| {
                    // The count takes a while, so the lap ends when the last query is sent.
                    ended = Instant::now();
                    subscription.target.holds(&is_complete)
                })?;
            }
            Ok((ended - started, machine_cpu_seconds()? - cpu_before))
        })?;
        let lap =
            Lap::new(subscription.contender, time.as_secs_f64()).with_throughput(transactions).with(delays);
        let lap = lap.with([subscription.cpu()?, (Measure::MachineCpuSeconds, machine_cpu)]);
        let lap = lap.with(subscription.peak_memory()?);
        subscription.finish()?;
        // DROP DATABASE can hang while pglogical's workers run. Its servers are removed after the workload anyway.
        if subscription.contender != Contender::Pglogical {
            servers.target.discard(&target)?;
        }
        Ok(lap)
    }
}
