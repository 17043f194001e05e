//! The initial copy, from no subscription to every table ready.
//!
//! The source is built once. Each lap gets a new target whose tables exist, with their primary keys.

use std::time::Instant;

use pgbraid_sandbox::{Database, Result};

use super::Workload;
use crate::contenders::{Setup, Subscription};
use crate::lap::Lap;
use crate::race::Race;
use crate::servers::{create_tables, in_parallel, publish};

/// A row takes 100 bytes of its page.
const ROWS_PER_MEGABYTE: u64 = 10_000;

pub fn workloads() -> Vec<Workload> {
    let empty = [10, 100, 1_000, 10_000].map(|tables| {
        let (name, summary) = (format!("copy-empty-{tables}"), format!("The copy of {tables} empty tables"));
        let workload = Workload::new(&name, &summary, move |race| run(race, race.options.scaled(tables), 0));
        Workload { single_builtin_lap: tables >= 10_000, ..workload }
    });
    let filled = [(10, 10), (100, 10), (10, 100)].map(|(tables, megabytes)| {
        let summary = format!("The copy of {tables} tables of {megabytes} MB");
        Workload::new(&format!("copy-{tables}x{megabytes}mb"), &summary, move |race| {
            run(race, tables, race.options.scaled(megabytes * ROWS_PER_MEGABYTE))
        })
    });
    empty.into_iter().chain(filled).collect()
}

fn create(database: &Database, tables: u64, rows: u64) -> Result {
    let table = |number| {
        let rows = match number {
            0 => format!("SELECT n, md5(n::text) || md5((-n)::text) FROM generate_series(1, {rows}) n"),
            _ => "TABLE part0".into(),
        };
        format!(
            "CREATE TABLE part{number} (id int NOT NULL, label varchar(100));
             INSERT INTO part{number} {rows};
             ALTER TABLE part{number} ADD PRIMARY KEY (id);"
        )
    };
    create_tables(database, (0..tables).map(table))
}

/// The milestone table would be one more table to copy, and the end of a copy is detected without it.
fn without_milestone(database: Database) -> Result<Database> {
    database.run("DROP TABLE milestone").map(|()| database)
}

fn run(race: &Race<'_>, tables: u64, rows: u64) -> Result {
    laps(race, tables, rows, |subscription, seconds| {
        let lap = Lap::new(subscription.contender, seconds).with(subscription.peak_memory()?);
        subscription.finish().map(|()| lap)
    })
}

/// Copies the tables once for each lap. `finish` is given the copy's time in seconds, and removes the subscription.
pub fn laps(
    race: &Race<'_>,
    tables: u64,
    rows: u64,
    finish: impl Fn(&mut Subscription<'_>, f64) -> Result<Lap>,
) -> Result {
    let servers = race.servers;
    let template = format!("{tables} empty tables");
    let new_target =
        || without_milestone(servers.target.copy_of(&template, &|database| create(database, tables, 0))?);
    let new_source = || without_milestone(servers.source.build(&|database| create(database, tables, rows))?);
    let (source, first_target) = in_parallel(new_source, new_target)?;
    publish(&source)?;
    source.run("ANALYZE pg_publication_rel")?;
    source.run("CHECKPOINT")?;

    let mut spare = Some(first_target);
    for &contender in &race.order {
        let target = spare.take().map_or_else(new_target, Ok)?;
        let setup = Setup { copy: true, ..Setup::default() };
        let mut subscription = Subscription::new(race, contender, &source, &target, setup)?;
        let started = Instant::now();
        subscription.start()?;
        subscription.await_ready()?;
        let lap = finish(&mut subscription, started.elapsed().as_secs_f64())?;
        servers.target.discard(&target)?;
        race.record(lap);
    }
    servers.source.discard(&source)
}
