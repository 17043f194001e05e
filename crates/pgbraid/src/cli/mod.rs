//! The command line.

mod common;
mod demo;
mod drop;
mod resync;
mod run;
mod skip;
mod wait;

use std::process::ExitCode;

use clap::{Parser, Subcommand};
use pgbraid_pq::Interrupt;
use signal_hook::consts::{SIGINT, SIGTERM};

use crate::error::Result;
use crate::report::log::{self, LogFormat};

/// Replicates one PostgreSQL database into another: in parallel, in commit order, exactly once.
#[derive(Parser)]
#[command(version, max_term_width = 110, after_help = EXIT_STATUS)]
struct Cli {
    #[command(subcommand)]
    command: Command,
}

const EXIT_STATUS: &str =
    "Exit status: 0 done; 1 failed; 2 wrong usage; 4 no retry can mend it; 5 timed out.";

#[derive(Subcommand)]
enum Command {
    /// Create the subscription if it is new, copy the tables, and follow the source
    Run(Box<run::Args>),
    /// Wait until all that the source has committed is visible on the target
    Wait(wait::Args),
    /// Leave out the one transaction that blocks replication
    Skip(skip::Args),
    /// Copy tables again while the others keep flowing
    Resync(resync::Args),
    /// Remove the subscription's slot, own publication and state, and leave the data
    Drop(drop::Args),
    /// Replicate pgbench between two throwaway servers
    Demo(demo::Args),
}

pub fn main() -> ExitCode {
    let command = Cli::parse().command;
    match &command {
        Command::Run(args) => log::start(args.log_format, true),
        _ => log::start(LogFormat::Text, false),
    }
    // A thread that panicked would leave the others waiting for it. All state is in the target, so exiting is safe.
    let report_panic = std::panic::take_hook();
    std::panic::set_hook(Box::new(move |panic| {
        report_panic(panic);
        std::process::exit(1);
    }));
    match dispatch(command) {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            tracing::error!("{}", error.problem);
            error.kind.exit_status().into()
        }
    }
}

fn dispatch(command: Command) -> Result<()> {
    match command {
        Command::Run(args) => run::run(*args, &on_signal()?),
        Command::Wait(args) => wait::run(&args),
        Command::Skip(args) => skip::run(&args),
        Command::Resync(args) => resync::run(&args),
        Command::Drop(args) => drop::run(&args),
        Command::Demo(args) => demo::run(&args, &on_signal()?),
    }
}

/// A flag that SIGINT and SIGTERM raise, in place of ending the process.
fn on_signal() -> Result<Interrupt> {
    let stop = Interrupt::default();
    for signal in [SIGINT, SIGTERM] {
        signal_hook::flag::register(signal, stop.flag())?;
    }
    Ok(stop)
}
