//! `pgbraid clone`, which is `run` with the choices for moving a whole database.

use clap::ArgMatches;
use pgbraid_pq::Interrupt;

use super::run;
use crate::options::Options;
use crate::pg::{Kind, Result};
use crate::subscription::clone;

/// Turns the options of `run` into those of `clone`.
pub(super) fn choose(options: &mut Options) {
    (options.is_clone, options.copy_schema) = (true, true);
}

pub fn run(args: run::Args, matches: &ArgMatches, stop: &Interrupt) -> Result<()> {
    let address = args.daemon.metrics;
    let mut options = args.options(matches)?;
    choose(&mut options);
    match clone::prepare(&mut options, stop) {
        Err(error) if error.kind == Kind::Interrupted => Ok(()),
        outcome => outcome.and_then(|()| run::serve(&options, address, stop)),
    }
}
