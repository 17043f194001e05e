//! The command line: arguments and printing. There is one file for each command.

mod accept;
mod check;
mod clone;
mod common;
mod config;
mod cutover;
mod demo;
mod drop;
mod generate;
mod group;
mod invocation;
mod pause;
mod resync;
mod run;
mod schema;
mod set;
mod skip;
mod status;
mod tables;
mod values;
mod verify;
mod wait;

use std::process::ExitCode;

use clap::{ArgMatches, CommandFactory, FromArgMatches, Parser, Subcommand};
use pgbraid_core::text::printable;
use pgbraid_pq::{Interrupt, SECRET_OPTIONS};
use signal_hook::consts::{SIGHUP, SIGINT, SIGTERM};

use crate::pg::{Kind, Result};
use crate::report::{hints, log};

/// Replicates one PostgreSQL database into another: in parallel, in commit order, exactly once.
#[derive(Parser)]
#[command(version, max_term_width = 110, after_help = EXIT_STATUS)]
struct Cli {
    #[command(subcommand)]
    command: Command,
    /// Read options from this TOML file, whose keys are the flag names. Flags and environment variables
    /// override the file
    #[arg(long, short, global = true, value_name = "FILE")]
    config: Option<std::path::PathBuf>,
}

const EXIT_STATUS: &str = "Exit status: 0 done; 1 failed; 2 wrong usage; 3 check, verify or a dry run found faults; 4 no retry can fix it; 5 timed out.";

#[derive(Subcommand)]
enum Command {
    /// Create the target's database and roles, copy the schema and the rows, then replicate changes to both
    Clone(Box<run::Args>),
    /// Create the subscription if it is new, copy the tables, then replicate the source's changes
    Run(Box<run::Args>),
    /// List every problem on either server that would stop pgbraid run, and change nothing
    Check(Box<check::Args>),
    /// Wait until everything that the source has committed is visible on the target
    Wait(wait::Args),
    /// Show the state, the lag, the tables and performance counters
    Status(status::Args),
    /// Change options of a running subscription
    Set(set::Args),
    /// Change the publications or the table patterns of a subscription, and copy only the new tables
    Tables(tables::Args),
    /// Pause replication between two transactions
    Pause(pause::Args),
    /// Continue after a pause
    Resume(common::Common),
    /// Skip the one transaction that blocks replication
    Skip(skip::Args),
    /// Copy some tables again while replication of the other tables continues
    Resync(resync::Args),
    /// Stop reporting rows or partitions that exist only on the target
    Accept(accept::Args),
    /// List, retry or skip the steps that were left out when the schema was copied
    Schema(schema::Args),
    /// Compare the rows on the source and the target, while both are in use
    Verify(verify::Args),
    /// Compare both sides, stop writes on the source, apply the last changes, and switch to the target
    Cutover(Box<cutover::Args>),
    /// Remove the subscription's slot, its state and the publication that pgbraid created; keep the data
    Drop(drop::Args),
    /// Replicate between several nodes that all accept writes
    #[command(subcommand)]
    Group(group::Command),
    /// Show a clone, a schema change and a cutover, with pgbench on two temporary servers
    Demo(demo::Args),
    /// Write shell completions, man pages or the command reference
    #[command(subcommand)]
    Generate(generate::What),
}

pub fn main() -> ExitCode {
    let parsed = config::arguments(&Cli::command(), std::env::args_os().collect())
        .and_then(|arguments| Cli::command().try_get_matches_from(arguments))
        .and_then(|matches| Ok((Cli::from_arg_matches(&matches)?.command, matches)));
    let (command, matches) = match parsed {
        Ok(parsed) => parsed,
        Err(error) if error.use_stderr() => {
            without_secrets(&error.to_string()).lines().for_each(|line| eprintln!("{}", printable(line)));
            return Kind::Usage.exit_status().into();
        }
        Err(help) => help.exit(),
    };
    if let Ok(typed) = Cli::command().ignore_errors(true).try_get_matches() {
        hints::use_invocation(invocation::read(&Cli::command(), &typed, &matches));
    }
    log::start(match &command {
        Command::Run(args) | Command::Clone(args) => Some(args.daemon.log_format),
        Command::Group(group::Command::Run(args)) => Some(args.daemon.log_format),
        _ => None,
    });
    // A thread that panicked would leave the others waiting for it. All state is in the target, so exiting is safe.
    let report_panic = std::panic::take_hook();
    std::panic::set_hook(Box::new(move |panic| {
        report_panic(panic);
        std::process::exit(1);
    }));
    match dispatch(command, matches.subcommand().map_or(&matches, |(_, matches)| matches)) {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            tracing::error!("{}", error.problem);
            error.kind.exit_status().into()
        }
    }
}

/// Clap's errors quote an argument that it does not understand, and that may be part of a connection string.
fn without_secrets(text: &str) -> String {
    let pattern = format!(r"(?i)((?:{})\s*=|://[^:/@\s]*:)[^\n]*", SECRET_OPTIONS.join("|"));
    regex_lite::Regex::new(&pattern).expect("the pattern is valid").replace_all(text, "${1}...").into_owned()
}

fn dispatch(command: Command, matches: &ArgMatches) -> Result<()> {
    match command {
        Command::Run(args) => run::run(*args, matches, &on_signal()?),
        Command::Clone(args) => clone::run(*args, matches, &on_signal()?),
        Command::Check(args) => check::run(*args, matches),
        Command::Status(args) => status::run(&args, &on_signal()?),
        Command::Set(args) => set::run(&args),
        Command::Tables(args) => {
            // A lost terminal must not end the process while it has the subscription paused.
            let stop = on_signal()?;
            signal_hook::flag::register(SIGHUP, stop.flag())?;
            tables::run(&args, &stop)
        }
        Command::Pause(args) => pause::pause(&args),
        Command::Resume(args) => pause::resume(&args),
        Command::Wait(args) => wait::run(&args),
        Command::Skip(args) => skip::run(&args),
        Command::Resync(args) => resync::run(&args),
        Command::Accept(args) => accept::run(&args),
        Command::Schema(args) => schema::run(&args),
        Command::Verify(args) => verify::run(&args, &on_signal()?),
        Command::Cutover(args) => {
            // A lost terminal must not end the process while the source refuses writes.
            signal_hook::flag::register(SIGHUP, Interrupt::default().flag())?;
            cutover::run(*args, &on_signal()?)
        }
        Command::Drop(args) => drop::run(&args),
        Command::Group(command) => group::dispatch(command, matches),
        Command::Demo(args) => demo::run(&args, &on_signal()?),
        Command::Generate(what) => generate::run(&what, Cli::command()),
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

#[cfg(test)]
mod tests {
    use super::*;
    use crate::options::Options;

    /// Cutovers and groups build their options with `Options::new`, and must get the defaults of `run`.
    #[test]
    fn the_defaults_of_run_are_those_of_options_new() {
        let matches =
            Cli::command().get_matches_from(["pgbraid", "run", "--source=port=1", "--target=port=2"]);
        let Command::Run(args) = Cli::from_arg_matches(&matches).unwrap().command else { unreachable!() };
        let parsed = args.options(matches.subcommand().unwrap().1).unwrap();
        let built = Options::new(&parsed.name, parsed.source.clone(), parsed.target.clone());
        let [parsed, built] = [parsed, built].map(|it| {
            let copy = [it.copy_schema, it.keep_indexes, it.create.no_copy, it.create.append];
            let apply = [it.trusts_owners, it.two_phase, it.is_relaxed, it.decodes_in_bulk];
            format!("{:?}", (it.tuning, it.spool_dir, copy, apply, it.until_caught_up, it.exit_on_error))
        });
        assert_eq!(parsed, built);
    }
}
