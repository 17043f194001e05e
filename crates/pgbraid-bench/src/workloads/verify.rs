//! `pgbraid verify` beside the initial copy of the same table, at two sizes so that its memory can be compared.
//!
//! Each lap copies the table and then verifies it, with the daemon running.

use std::time::Instant;

use pgbraid_sandbox::{Daemon, Error, Result, Subscriber};

use super::Workload;
use super::copy::{create, without_milestone};
use crate::accounting::Usage;
use crate::contenders::Contender;
use crate::lap::{Lap, Measure};
use crate::race::Race;
use crate::servers::{PUBLICATION, publish};

pub fn workloads() -> Vec<Workload> {
    let workload = |name: &str, rows: u64, is_wrong: bool| {
        let summary = format!(
            "pgbraid verify of {rows} rows that {}",
            if is_wrong { "all differ" } else { "are equal" }
        );
        Workload {
            contenders: &[Contender::Pgbraid],
            ..Workload::new(name, summary, move |race| run(race, race.options.scaled(rows), is_wrong))
        }
    };
    vec![
        workload("verify", 1_000_000, false),
        workload("verify-x10", 10_000_000, false),
        workload("verify-wrong", 200_000, true),
        workload("verify-wrong-x10", 2_000_000, true),
    ]
}

fn run(race: &Race<'_>, rows: u64, is_wrong: bool) -> Result {
    let servers = race.servers;
    let source = without_milestone(servers.source.build(&|database| create(database, 1, rows))?)?;
    publish(&source)?;
    source.run("CHECKPOINT")?;
    for &contender in &race.order {
        let target = without_milestone(servers.target.build(&|database| create(database, 1, 0))?)?;
        let (program, name) = (race.options.pgbraid()?, race.subscription_name());
        let subscriber = Subscriber { program, source: source.clone(), target: target.clone(), name };
        let started = Instant::now();
        let mut daemon = subscriber.start(&[&format!("--publication={PUBLICATION}"), "--exit-on-error"])?;
        run_and_measure(race, &subscriber, &mut daemon, "wait", 0, "")?;
        let copied = started.elapsed().as_secs_f64();

        let (status, phrase) = match is_wrong {
            true => target
                .run("UPDATE part0 SET label = label || '!'")
                .map(|()| (3, format!("; {rows} changed")))?,
            false => (0, format!("with {rows} row(s)")),
        };
        let started = Instant::now();
        let peak = run_and_measure(race, &subscriber, &mut daemon, "verify", status, &phrase)?;
        let lap = Lap::new(contender, started.elapsed().as_secs_f64());
        daemon.stop()?;
        subscriber.succeed(&["drop", "--yes"])?;
        servers.target.discard(&target)?;
        race.record(lap.with([(Measure::CopySeconds, copied), (Measure::PeakMegabytes, peak)]));
    }
    servers.source.discard(&source)
}

/// Runs a command that must end with this status and phrase. Returns its peak memory when it was last seen alive.
fn run_and_measure(
    race: &Race<'_>,
    subscriber: &Subscriber,
    daemon: &mut Daemon,
    verb: &str,
    status: i32,
    phrase: &str,
) -> Result<f64> {
    let (mut command, mut peak) = (Daemon::spawn(subscriber.command(&[verb]))?, 0.0);
    race.watchdog.until(&format!("pgbraid {verb} to end"), || {
        peak = Usage::of(command.pid()).map_or(peak, |usage| usage.peak_megabytes);
        match daemon.has_exited()? {
            true => Err(Error(format!("pgbraid run has ended:\n{}", daemon.log()))),
            false => command.has_exited(),
        }
    })?;
    let outcome = command.finish()?;
    match outcome.status == Some(status) && outcome.text.contains(phrase) {
        true => Ok(peak),
        false => Err(Error(format!("pgbraid {verb} ended with {:?}:\n{}", outcome.status, outcome.text))),
    }
}
