//! `pgbraid verify` beside the initial copy of the same table, at two sizes so that its memory can be compared.
//!
//! Each lap copies the table and then verifies it, with the daemon running.

use std::time::Instant;

use pgbraid_sandbox::{Daemon, Error, Result};

use super::{Workload, copy};
use crate::accounting::Usage;
use crate::contenders::Contender;
use crate::lap::{Lap, Measure};
use crate::race::Race;

pub fn workloads() -> Vec<Workload> {
    let workload = |name, rows: u64, is_wrong: bool| {
        let verdict = if is_wrong { "all differ" } else { "are equal" };
        let summary = format!("pgbraid verify of {rows} rows that {verdict}");
        let workload =
            Workload::new(name, &summary, move |race| run(race, race.options.scaled(rows), is_wrong));
        Workload { contenders: &[Contender::Pgbraid], ..workload }
    };
    vec![
        workload("verify", 1_000_000, false),
        workload("verify-x10", 10_000_000, false),
        workload("verify-wrong", 200_000, true),
        workload("verify-wrong-x10", 2_000_000, true),
    ]
}

fn run(race: &Race<'_>, rows: u64, is_wrong: bool) -> Result {
    let (status, phrase) =
        if is_wrong { (3, format!("; {rows} changed")) } else { (0, format!("with {rows} row(s)")) };
    copy::laps(race, 1, rows, |subscription, copied| {
        if is_wrong {
            subscription.target.run("UPDATE part0 SET label = label || '!'")?;
        }
        let started = Instant::now();
        let (mut verify, mut peak) = (Daemon::spawn(subscription.subscriber.command(&["verify"]))?, 0.0);
        subscription.until("pgbraid verify to end", |_| {
            // The peak can be read only while the process is alive.
            peak = Usage::of(verify.pid()).map_or(peak, |usage| usage.peak_megabytes);
            verify.has_exited()
        })?;
        let outcome = verify.finish()?;
        if outcome.status != Some(status) || !outcome.text.contains(&phrase) {
            return Err(Error(format!("pgbraid verify ended with {:?}:\n{}", outcome.status, outcome.text)));
        }
        let lap = Lap::new(subscription.contender, started.elapsed().as_secs_f64());
        subscription.remove()?;
        Ok(lap.with([(Measure::CopySeconds, copied), (Measure::PeakMegabytes, peak)]))
    })
}
