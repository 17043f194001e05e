//! `pgbraid demo`: clones pgbench's database between two temporary servers under load, migrates it, and cuts over.

use std::time::{Duration, Instant};

use pgbraid_core::Problem;
use pgbraid_core::text::{format_size, parse_duration};
use pgbraid_pq::Interrupt;
use pgbraid_sandbox::{Cluster, Daemon, Database, Installation, Subscriber, digests};

use super::common::say;
use crate::pg::{Kind, Result};

const DATABASE: &str = "shop";
const MIGRATION: &str = "ALTER TABLE pgbench_tellers ADD badge uuid DEFAULT gen_random_uuid()";

#[derive(clap::Args)]
pub struct Args {
    /// How long pgbench runs
    #[arg(long, default_value = "10s", value_parser = parse_duration)]
    duration: Duration,
}

pub fn run(args: &Args, stop: &Interrupt) -> Result<()> {
    let outcome = show(args, stop);
    say(if stop.is_raised() { "Interrupted. Nothing is left behind." } else { "Nothing is left behind." });
    // Ctrl-C also ends the demo's child processes, so their errors are ignored after it.
    outcome.or_else(
        |error| if stop.is_raised() { Ok(()) } else { Err(Kind::Refused.because(Problem::new(error.0))) },
    )
}

fn show(args: &Args, stop: &Interrupt) -> pgbraid_sandbox::Result {
    let go_on = |pause| stop.sleep(pause).map_err(|error| pgbraid_sandbox::Error(error.to_string()));
    let installation = Installation::find(None)?;
    say(format!("Starting two throwaway PostgreSQL {} servers on loopback.", installation.version));
    let servers = [Cluster::new(&installation, &[])?, Cluster::new(&installation, &[])?];
    go_on(Duration::ZERO)?;
    servers[0].admin().run(&format!("CREATE DATABASE {DATABASE}"))?;
    let [source, target] = servers.each_ref().map(|server| server.database(DATABASE));
    say("Filling the source with pgbench's tables.");
    pgbraid_sandbox::run(&mut source.client("pgbench", &["--initialize", "--scale=5", "--quiet"]))?;
    go_on(Duration::ZERO)?;

    say("Running: pgbraid clone --source SOURCE --target TARGET");
    let subscriber = Subscriber { program: std::env::current_exe()?, source, target, name: "demo".into() };
    let mut daemon = Daemon::spawn(subscriber.command(&["clone"]))?;
    let mut catch_up = || {
        let mut wait = Daemon::spawn(subscriber.command(&["wait", "--timeout", "5min"]))?;
        while !wait.has_exited()? && !daemon.has_exited()? {
            go_on(Duration::from_millis(20))?;
        }
        match !daemon.has_exited()? && wait.finish()?.status == Some(0) {
            true => Ok(()),
            false => Err(pgbraid_sandbox::Error(format!("replication failed: {}", daemon.log()))),
        }
    };
    catch_up()?;

    let seconds = args.duration.as_secs().max(1).to_string();
    say(format!("The copy is done. Running pgbench with 8 clients for {seconds} s."));
    let mut pgbench = Daemon::spawn(
        subscriber.source.client("pgbench", &["-n", "-M", "prepared", "-c", "8", "-T", &seconds]),
    )?;
    say(format!("{:>12} {:>12} {:>12} {:>10}", "source tx/s", "target tx/s", "lag in tx", "lag in WAL"));
    let mut before = Reading::take(&subscriber.source, &subscriber.target)?;
    let mut is_migrated = false;
    while !pgbench.has_exited()? {
        go_on(Duration::from_secs(1))?;
        let now = Reading::take(&subscriber.source, &subscriber.target)?;
        say(now.since(&before));
        before = now;
        if !std::mem::replace(&mut is_migrated, true) {
            subscriber.source.run(MIGRATION)?;
            say(format!("Ran on the source: {MIGRATION}"));
        }
    }
    let pgbench = pgbench.finish()?;
    if pgbench.status != Some(0) {
        return Err(pgbraid_sandbox::Error(format!("pgbench failed: {}", pgbench.text)));
    }
    catch_up()?;
    say("Running: pgbraid cutover --source SOURCE --target TARGET --yes");
    let said = subscriber.succeed(&["cutover", "--yes"])?;
    said.lines().filter(|line| line.starts_with("The target") || line.starts_with("It has")).for_each(say);
    for digest in digests(&subscriber.source, &subscriber.target, &[])? {
        if !digest.is_equal {
            return Err(pgbraid_sandbox::Error(format!("{} differs between the servers", digest.table)));
        }
        say(format!("{:<18} {:>7} rows, equal on both servers", digest.table, digest.rows[0]));
    }
    daemon.finish().map(drop)
}

struct Reading {
    at: Instant,
    /// On the source and on the target.
    transactions: [u64; 2],
    lag_bytes: u64,
}

impl Reading {
    /// The source is read first, so that what it commits in between does not count as lag.
    fn take(source: &Database, target: &Database) -> pgbraid_sandbox::Result<Self> {
        let count = "SELECT count(*) FROM pgbench_history";
        let (committed, wal): (u64, String) =
            (source.value(count)?, source.value("SELECT pg_current_wal_flush_lsn()")?);
        let lag_bytes = target.value(&format!("SELECT greatest('{wal}' - lsn, 0) FROM pgbraid.progress"))?;
        Ok(Self { at: Instant::now(), transactions: [committed, target.value(count)?], lag_bytes })
    }

    fn since(&self, before: &Self) -> String {
        let rate = |side: usize| {
            (self.transactions[side] - before.transactions[side]) as f64 / (self.at - before.at).as_secs_f64()
        };
        let behind = self.transactions[0].saturating_sub(self.transactions[1]);
        format!("{:>12.0} {:>12.0} {behind:>12} {:>10}", rate(0), rate(1), format_size(self.lag_bytes))
    }
}
