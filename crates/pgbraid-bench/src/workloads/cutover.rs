//! How long writes stop in `pgbraid cutover --reverse`, under pgbench's full load.
//!
//! A client writes to the source until it is refused. Once the command has exited it writes to the
//! target, as a script would have it do. The time is that between its two acknowledged commits.

use std::time::{Duration, Instant};

use pgbraid_sandbox::{Daemon, Database, Error, Result, Subscriber};

use super::Workload;
use crate::compare::require_equal;
use crate::contenders::{Contender, MILESTONE};
use crate::lap::{Lap, Measure};
use crate::options::Options;
use crate::pgbench;
use crate::race::Race;
use crate::servers::{PUBLICATION, create_tables, in_parallel, warm};

const CLIENTS: &str = "--client=8";
/// The transactions that arrive before the cutover starts.
const WARM_UP: u64 = 10_000;
const FIRST_OID: u32 = 10_000_000;
const REFUSAL: &str = "pgbraid cutover has stopped writes";

pub fn workloads() -> Vec<Workload> {
    let workload = |name, more: &str, tables, large_objects| {
        let summary = format!("The pause in writes of a cutover under TPC-B from 8 clients{more}");
        let run = move |race: &Race<'_>| race.order.iter().try_for_each(|_| lap(race, tables, large_objects));
        Workload { contenders: &[Contender::Pgbraid], ..Workload::new(name, &summary, run) }
    };
    vec![
        workload("cutover", "", 0, 0),
        workload("cutover-1000", ", with 1000 more tables and sequences", 1000, 0),
        workload(
            "cutover-large-objects",
            ", with 100,000 large objects of which some keep changing",
            0,
            100_000,
        ),
    ]
}

fn fill(options: &Options, database: &Database, tables: u64) -> Result {
    pgbench::tables(database, options)?;
    database.run("ALTER TABLE pgbench_history REPLICA IDENTITY FULL")?;
    create_tables(database, (0..tables).map(|n| format!("CREATE TABLE part{n} (id serial PRIMARY KEY);")))
}

fn lap(race: &Race<'_>, tables: u64, large_objects: u64) -> Result {
    let Race { servers, options, watchdog, .. } = *race;
    let tables = if tables == 0 { 0 } else { options.scaled(tables) };
    let template = format!("cutover with {tables} tables");
    let (source, target) = servers.pair(&template, &|database| fill(options, database, tables))?;
    source.run("SELECT nextval(oid) FROM pg_class WHERE relkind = 'S'")?;
    let large_objects = if large_objects == 0 { 0 } else { options.scaled(large_objects) };
    source.run(&format!(
        "SELECT lo_from_bytea({FIRST_OID} + n, repeat(md5(n::text), 30)::bytea) FROM generate_series(1, {large_objects}) n"
    ))?;
    // The client's writes change one of them each.
    let write = match large_objects {
        0 => MILESTONE.to_owned(),
        _ => format!(
            "{MILESTONE}; SELECT lo_put({FIRST_OID} + 1 + reached % 100, 0, reached::text::bytea) FROM milestone"
        ),
    };
    in_parallel(|| warm(&source), || warm(&target))?;
    let forward = race.subscriber(source.clone(), target.clone())?;
    let daemon = forward.start(&[&format!("--publication={PUBLICATION}"), "--no-copy", "--exit-on-error"])?;
    forward.succeed(&["wait", "--timeout=1min"])?;
    let arguments = ["--no-vacuum", "--protocol=prepared", "--jobs=2", CLIENTS, "--time=3600"];
    let load = Daemon::spawn(source.client("pgbench", &arguments))?;
    let is_warm = format!("SELECT count(*) >= {} FROM pgbench_history", options.scaled(WARM_UP));
    watchdog.until("the load", || target.holds(&is_warm))?;

    let started = Instant::now();
    let switch = || {
        forward.succeed(&["cutover", "--reverse", "--yes"])?;
        let ended = Instant::now();
        let arrived: u64 = target.value("UPDATE milestone SET reached = reached RETURNING reached")?;
        Ok((ended, Instant::now(), arrived))
    };
    // If the cutover fails, only stopping the servers ends the client.
    let ((ended, resumed, arrived), writes) =
        in_parallel(|| switch().inspect_err(|_| servers.halt()), || write_until_refused(&source, &write))?;
    if arrived != writes.count {
        return Err(Error(format!("the source acknowledged {} writes, and {arrived} arrived", writes.count)));
    }
    load.finish().and_then(|_| daemon.finish())?;
    require_equal(&source, &target)?;
    let digest = "SELECT md5(coalesce(string_agg(md5(lo_get(oid)), '' ORDER BY oid), '')) FROM pg_largeobject_metadata";
    if source.rows(digest)? != target.rows(digest)? {
        return Err(Error("the large objects differ".into()));
    }

    forward.succeed(&["drop", "--yes"])?;
    Subscriber { source: target.clone(), target: source.clone(), ..forward }.succeed(&["drop", "--yes"])?;
    servers.discard_pair(&source, &target)?;
    race.record(Lap::new(Contender::Pgbraid, (resumed - writes.last).as_secs_f64()).with([
        (Measure::CommandSeconds, (ended - started).as_secs_f64()),
        (Measure::LongestWriteSeconds, writes.longest.as_secs_f64()),
    ]));
    Ok(())
}

/// The writes that the source acknowledged.
struct Writes {
    count: u64,
    last: Instant,
    longest: Duration,
}

fn write_until_refused(source: &Database, sql: &str) -> Result<Writes> {
    let mut writes = Writes { count: 0, last: Instant::now(), longest: Duration::ZERO };
    loop {
        match source.run(sql) {
            Ok(()) => {
                let longest = writes.longest.max(writes.last.elapsed());
                writes = Writes { count: writes.count + 1, last: Instant::now(), longest };
            }
            Err(error) if error.0.contains(REFUSAL) => return Ok(writes),
            Err(error) => return Err(error),
        }
    }
}
