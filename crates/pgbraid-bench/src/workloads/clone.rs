//! `pgbraid clone` against the programs that copy a database without following it, each with four connections.
//!
//! The time runs until the target has the schema, the rows and the indexes. pgbraid and pgcopydb also analyze the tables.

use std::process::Command;
use std::time::Instant;

use pgbraid_sandbox::{Daemon, Database, Error, Result, run};

use super::Workload;
use crate::compare::require_equal;
use crate::contenders::Contender::{self, Pgbraid, Program};
use crate::lap::Lap;
use crate::race::Race;

const TABLES: u64 = 100;
/// A row takes about 100 bytes of its page.
const ROWS: u64 = 100_000;
const DUMP: Contender = Program("pg_dump and pg_restore");
const PGCOPYDB: Contender = Program("pgcopydb");

pub fn workloads() -> Vec<Workload> {
    let summary =
        |other| format!("The clone of 1 GB in {TABLES} tables with two indexes each, against {other}");
    vec![
        Workload {
            contenders: &[Pgbraid, DUMP],
            ..Workload::new("clone", &summary("pg_dump and pg_restore"), race)
        },
        Workload {
            contenders: &[Pgbraid, PGCOPYDB],
            ..Workload::new(
                "clone-pgcopydb",
                &summary("the pgcopydb on PATH, which must support the servers"),
                race,
            )
        },
    ]
}

fn fill(database: &Database, rows: u64) -> Result {
    (0..TABLES).try_for_each(|number| {
        let rows = match number {
            0 => format!("SELECT n, n * 7919 % 10007, now(), md5(n::text) || left(md5((-n)::text), 22) FROM generate_series(1, {rows}) n"),
            _ => "TABLE part0".into(),
        };
        database.run(&format!(
            "CREATE TABLE part{number} (id int, customer int, at timestamptz, label text); INSERT INTO part{number} {rows};
             ALTER TABLE part{number} ADD PRIMARY KEY (id); CREATE INDEX ON part{number} (customer)"
        ))
    })
}

fn race(race: &Race<'_>) -> Result {
    let servers = race.servers;
    let source = servers.source.build(&|database| fill(database, race.options.scaled(ROWS)))?;
    for &contender in &race.order {
        let target = servers.target.cluster.database(&source.name);
        source.run("CHECKPOINT").and_then(|()| servers.target.cluster.admin().run("CHECKPOINT"))?;
        let seconds = match contender {
            Pgbraid => clone(race, &source, &target)?,
            _ => copy(race, contender, &source, &target)?,
        };
        require_equal(&source, &target)?;
        servers.target.discard(&target)?;
        race.record(Lap::new(contender, seconds));
    }
    servers.source.discard(&source)
}

fn clone(race: &Race<'_>, source: &Database, target: &Database) -> Result<f64> {
    let (subscriber, started) = (race.subscriber(source.clone(), target.clone())?, Instant::now());
    let daemon = Daemon::spawn(subscriber.command(&["clone", "--exit-on-error"]))?;
    subscriber
        .succeed(&["wait", "--timeout=10min"])
        .map_err(|error| Error(format!("{error}\n{}", daemon.log())))?;
    let seconds = started.elapsed().as_secs_f64();
    daemon.stop()?;
    subscriber.succeed(&["drop", "--yes"]).map(|_| seconds)
}

fn copy(race: &Race<'_>, contender: Contender, source: &Database, target: &Database) -> Result<f64> {
    let (folder, started) = (tempfile::tempdir()?, Instant::now());
    let files = folder.path().join("files").display().to_string();
    race.servers.target.cluster.admin().run(&format!("CREATE DATABASE {}", target.name))?;
    if contender == DUMP {
        run(&mut source.client(
            "pg_dump",
            &["--format=directory", "--jobs=4", "--compress=0", "--no-sync", "--file", &files],
        ))?;
        run(&mut target.client("pg_restore", &["--jobs=4", &files, "--dbname"]))?;
    } else {
        let path = std::env::var("PATH").unwrap_or_default();
        let mut command = Command::new("pgcopydb");
        command.args(["clone", "--table-jobs=4", "--index-jobs=4", "--dir", &files]);
        command
            .env("PGCOPYDB_SOURCE_PGURI", source.conninfo())
            .env("PGCOPYDB_TARGET_PGURI", target.conninfo());
        run(command.env("PATH", format!("{}:{path}", target.installation.bin.display())))?;
    }
    Ok(started.elapsed().as_secs_f64())
}
