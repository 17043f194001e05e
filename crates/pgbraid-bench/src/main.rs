//! Races pgbraid against PostgreSQL's built-in subscriber.
//!
//! A *workload* is one kind of work, a *contender* is something that replicates it, a *lap* is one contender doing that
//! work once, and a *race* is all laps of a workload. The laps run on the same two servers (except pglogical's), in
//! alternating order, and each ends with a comparison of the tables. Only an error or a difference fails the run, never
//! the speed.

mod accounting;
mod charts;
mod compare;
mod contenders;
mod delay;
mod lap;
mod options;
mod pgbench;
mod proxy;
mod race;
mod report;
mod results;
mod servers;
mod statistics;
mod watchdog;
mod workloads;

use std::io::Write;
use std::process::ExitCode;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use clap::error::ErrorKind;
use clap::{CommandFactory, Parser};
use pgbraid_sandbox::{Error, Installation, Result};
use signal_hook::consts::{SIGHUP, SIGINT, SIGTERM};

use crate::options::Options;
use crate::results::{Outcome, Results};
use crate::servers::Servers;
use crate::workloads::Workload;

fn main() -> ExitCode {
    let options = Options::parse();
    let workloads = workloads::select(workloads::all(), &options.patterns)
        .unwrap_or_else(|error| Options::command().error(ErrorKind::InvalidValue, error).exit());
    let done = match &options.out {
        _ if options.list => say(&report::catalog(&workloads)),
        Some(folder) if !options.chart.is_empty() => charts::redraw(&options.chart, folder),
        _ => run(&workloads, &options),
    };
    match done {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            eprintln!("error: {error}");
            ExitCode::FAILURE
        }
    }
}

fn run(workloads: &[Workload], options: &Options) -> Result {
    // Catch signals, so that the run returns and drops the programs and servers that it started.
    let interrupted = Arc::new(AtomicBool::new(false));
    for signal in [SIGINT, SIGTERM, SIGHUP] {
        signal_hook::flag::register(signal, Arc::clone(&interrupted))?;
    }
    let find = |side: usize| Installation::find(options.versions.map(|versions| versions[side]));
    let installations = [find(0)?, find(1)?];
    let mut results = Results::new(options, &installations)?;
    results.save(options)?;
    say(&report::heading(&results))?;

    let (mut servers, mut failed) = (None, Vec::new());
    for workload in workloads {
        let mut outcome = Outcome::new(workload);
        if installations.iter().any(|installation| installation.version < workload.since) {
            outcome.notes.push(format!("skipped: needs PostgreSQL {} on both sides", workload.since));
        } else {
            // After a failure the servers may hold leftover objects, so new ones are started.
            let pair = servers.take().map_or_else(|| Servers::start(&installations, &[]), Ok);
            let raced = pair.and_then(|mut pair| {
                pair.use_disk(workload.disk)?;
                race::run(workload, &pair, options, &interrupted, &mut outcome).map(|()| pair)
            });
            match raced {
                Ok(pair) => servers = Some(pair),
                Err(error) => outcome.error = Some(error.0),
            }
        }
        if interrupted.load(Ordering::SeqCst) {
            return Err(Error("interrupted".into()));
        }
        outcome.notes.extend(report::growth(&outcome, &results.workloads));
        say(&report::row(&outcome))?;
        if let Some(error) = &outcome.error {
            eprintln!("error: {}: {error}", workload.name);
            failed.push(workload.name.as_str());
        }
        results.workloads.push(outcome);
        results.save(options)?;
    }
    if let Some(folder) = &options.out {
        charts::draw(&[folder.join(results::FILE)], folder)?;
    }
    if failed.is_empty() { Ok(()) } else { Err(Error(format!("these failed: {}", failed.join(", ")))) }
}

fn say(text: &str) -> Result {
    Ok(writeln!(std::io::stdout(), "{text}")?)
}
