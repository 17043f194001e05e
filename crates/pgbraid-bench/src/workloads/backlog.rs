//! Draining a backlog of small transactions, from resuming a subscription to the last one's arrival.
//!
//! Every lap's subscription is made and paused first, each with a target database of its own. The
//! backlog is then written once, so all laps decode the very same WAL.

use std::time::Instant;

use pgbraid_sandbox::{Database, Result};

use super::Workload;
use crate::accounting::machine_cpu_seconds;
use crate::contenders::{Contender, MILESTONE, Subscription, Terms};
use crate::lap::{Lap, Measure};
use crate::options::Options;
use crate::pgbench::{self, Load, Script};
use crate::race::Race;
use crate::servers::Disk;

const CLIENTS: u64 = 8;

/// What writes the backlog.
#[derive(Clone, Copy)]
pub enum Author {
    /// Eight clients.
    Pgbench(Script<'static>),
    /// One session, which runs this PL/pgSQL block for each `n` and commits. It is several times as fast.
    Loop(&'static str),
}

#[derive(Clone, Copy)]
pub struct Backlog {
    pub template: &'static str,
    /// Its SQL, or nothing for pgbench's tables.
    pub schema: Option<&'static str>,
    /// Run in each copy of the template.
    pub amendment: Option<&'static str>,
    /// Variables of the schema and the author, at scale 1.
    pub sizes: &'static [(&'static str, u64)],
    pub author: Author,
    pub transactions: u64,
    /// A table that gains a row in each transaction. Where commits may overtake one another, the
    /// milestone proves nothing, so a lap lasts until this table is complete too.
    pub tally: Option<&'static str>,
    pub writers: Option<u32>,
    pub disk: Disk,
}

pub const TPC_B: Backlog = Backlog {
    template: "pgbench",
    schema: None,
    amendment: None,
    sizes: &[],
    author: Author::Pgbench(Script::Builtin("tpcb-like")),
    transactions: 200_000,
    tally: None,
    writers: None,
    disk: Disk::Cached,
};

/// The same changes as pgbench's.
pub const LOOPED_TPC_B: Backlog = Backlog {
    sizes: &[("branches", pgbench::SCALE)],
    author: Author::Loop(include_str!("loops/tpc_b.sql")),
    ..TPC_B
};

impl Backlog {
    /// A fifth of it, onto the simulated disk with 16 writers.
    pub const fn on_slow_disk(self) -> Self {
        Self { transactions: self.transactions / 5, writers: Some(16), disk: Disk::Slow, ..self }
    }

    /// The workload that gives each contender this backlog.
    pub fn workload(self, name: &str, what: &str) -> Workload {
        self.workload_with(name, what, Self::run)
    }

    /// A workload that has its own way with this backlog.
    pub fn workload_with(
        self,
        name: &str,
        what: &str,
        run: impl Fn(&Self, &Race<'_>) -> Result + 'static,
    ) -> Workload {
        let disk = if self.disk == Disk::Slow { ", onto a simulated disk; 16 writers" } else { "" };
        let author = if matches!(self.author, Author::Loop(_)) { "; written by one session" } else { "" };
        let summary = format!("A backlog of {} {what}{disk}{author}", self.transactions);
        Workload { disk: self.disk, ..Workload::new(name, summary, move |race| run(&self, race)) }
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

    fn run(&self, race: &Race<'_>) -> Result {
        self.run_with(race, |_, terms| terms, &[])
    }

    /// Runs every lap on the terms that `adjust` gives its contender, and adds `measures` to each.
    pub fn run_with(
        &self,
        race: &Race<'_>,
        adjust: impl Fn(Contender, Terms) -> Terms,
        measures: &[(Measure, f64)],
    ) -> Result {
        let (source, subscriptions) = self.subscribe(race, adjust)?;
        let (transactions, _) = self.write(race, &source)?;
        for subscription in subscriptions {
            race.record(self.drain(subscription, transactions)?.with(measures.iter().copied()));
        }
        race.servers.source.discard(&source)
    }

    /// A new source and a target that is equal to it.
    pub fn pair(&self, race: &Race<'_>) -> Result<(Database, Database)> {
        let (source, target) =
            race.servers.pair(self.template, &|database| self.fill(database, race.options))?;
        self.amend(&source).and_then(|()| self.amend(&target)).map(|()| (source, target))
    }

    fn amend(&self, database: &Database) -> Result {
        self.amendment.map_or(Ok(()), |sql| database.run(sql))
    }

    /// A new source, and a paused subscription to it for each lap.
    pub fn subscribe<'a>(
        &self,
        race: &'a Race<'a>,
        adjust: impl Fn(Contender, Terms) -> Terms,
    ) -> Result<(Database, Vec<Subscription<'a>>)> {
        let (source, first_target) = self.pair(race)?;
        let new_target = || {
            let target =
                race.servers.target.copy_of(self.template, &|database| self.fill(database, race.options))?;
            self.amend(&target).map(|()| target)
        };
        let (mut spare, mut subscriptions) = (Some(first_target), Vec::new());
        for &contender in &race.order {
            let target = spare.take().map_or_else(new_target, Ok)?;
            let terms = adjust(contender, Terms { writers: self.writers, ..Terms::default() });
            let mut subscription = Subscription::new(race, contender, (&source, &target), terms)?;
            subscription.establish()?;
            subscription.pause()?;
            subscriptions.push(subscription);
        }
        Ok((source, subscriptions))
    }

    /// Writes it, with a milestone behind. Returns its transactions, and the seconds that they took.
    pub fn write(&self, race: &Race<'_>, source: &Database) -> Result<(u64, f64)> {
        let (transactions, variables) =
            (race.options.scaled(self.transactions), self.variables(race.options));
        let written = match self.author {
            Author::Pgbench(script) => {
                let load =
                    Load { script, clients: CLIENTS, transactions, variables, is_durable: false, rate: None };
                (load.total(), load.run(race, source, || Ok(()))?)
            }
            Author::Loop(block) => {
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
        let (servers, target) = (subscription.servers(), subscription.target.clone());
        let ((time, machine_cpu), delays) = servers.on_disk(&target, || {
            let (cpu_before, started) = (machine_cpu_seconds()?, Instant::now());
            subscription.start()?;
            let mut ended = subscription.await_milestone()?;
            if let Some(table) = self.tally {
                let is_complete = format!("SELECT count(*) >= {transactions} FROM {table}");
                ended = subscription.await_target("transactions that were overtaken", &is_complete)?;
            }
            Ok((ended - started, machine_cpu_seconds()? - cpu_before))
        })?;
        let lap =
            Lap::new(subscription.contender, time.as_secs_f64()).with_throughput(transactions).with(delays);
        let lap = lap.with([subscription.cpu()?, (Measure::MachineCpuSeconds, machine_cpu)]);
        let lap = lap.with(subscription.peak_memory()?);
        // DROP DATABASE can wait for ever beside pglogical's workers. Their servers go with the workload.
        let stays = subscription.contender == Contender::Pglogical;
        subscription.finish()?;
        if !stays {
            servers.target.discard(&target)?;
        }
        Ok(lap)
    }
}
