//! Backlogs of unusual shapes, and with network latency. The default options must suit all of them.

use std::time::{Duration, Instant};

use pgbraid_sandbox::{Database, Result};

use super::Workload;
use super::backlog::{Backlog, Generator, LOOPED_TPC_B, TPC_B};
use crate::contenders::{Contender, Setup};
use crate::lap::Measure;
use crate::proxy::Proxy;
use crate::race::Race;
use crate::statistics::percentile;

const ROUND_TRIP: Duration = Duration::from_millis(2);

const FAR: Backlog = Backlog { transactions: 120_000, ..LOOPED_TPC_B };

const HOT_ROWS: Backlog = Backlog {
    template: "hot rows",
    schema: Some(include_str!("hot_rows/schema.sql")),
    generator: Generator::Loop(include_str!("hot_rows/transaction.sql")),
    transactions: 250_000,
    ..TPC_B
};

const WIDE_ROWS: Backlog = Backlog {
    template: "wide rows",
    schema: Some(include_str!("wide_rows/schema.sql")),
    sizes: &[("documents", 10_000)],
    generator: Generator::Loop(include_str!("wide_rows/transaction.sql")),
    transactions: 80_000,
    ..TPC_B
};

const MANY_TABLES: Backlog = Backlog {
    template: "many tables",
    schema: Some(include_str!("many_tables/schema.sql")),
    sizes: &[("rows_each", 1_000)],
    generator: Generator::Loop(include_str!("many_tables/transaction.sql")),
    transactions: 100_000,
    ..TPC_B
};

pub fn workloads() -> Vec<Workload> {
    let far = |side: &'static str| {
        let what = format!(
            "TPC-B transactions, with at least {ROUND_TRIP:?} added to each round trip to the {side}"
        );
        FAR.workload_with(&format!("catch-up-far-{side}"), &what, move |backlog, race| {
            run_far(backlog, race, side == "target")
        })
    };
    vec![
        far("source"),
        far("target"),
        HOT_ROWS.workload("hot-rows", "transactions on the same 11 rows"),
        WIDE_ROWS.workload("wide-rows", "transactions on rows of 54 columns and 10 kB"),
        MANY_TABLES.workload("many-tables", "transactions of three changes, spread over 500 tables"),
    ]
}

/// The built-in subscriber lives in the target, so its only link is the one to the source.
fn run_far(backlog: &Backlog, race: &Race<'_>, is_target_far: bool) -> Result {
    let source = &race.servers.source.cluster;
    let to_source = Proxy::start(source.port(), Some(ROUND_TRIP))?;
    let to_target = Proxy::start(race.servers.target.cluster.port(), Some(ROUND_TRIP))?;
    let whose = match is_target_far {
        true => "from pgbraid to the target, and from the built-in subscriber to the source",
        false => "to the source",
    };
    race.note(format!("simulated delay: {ROUND_TRIP:?} a round trip {whose}"));
    let measured = round_trip_milliseconds(&source.admin().through(to_source.port))?;
    let adjust = |contender: Contender, setup| match is_target_far && contender.is_pgbraid() {
        true => Setup { target_proxy: Some(to_target.port), ..setup },
        false => Setup { proxy: Some(to_source.port), ..setup },
    };
    backlog.run(race, adjust, measured.map(|time| (Measure::RoundTripMilliseconds, time)))
}

fn round_trip_milliseconds(database: &Database) -> Result<Option<f64>> {
    let once = |_| {
        let started = Instant::now();
        database.run("SELECT").map(|()| 1000.0 * started.elapsed().as_secs_f64())
    };
    Ok(percentile(&(0..21).map(once).collect::<Result<Vec<_>>>()?, 50))
}
