//! `pgbraid clone`, which is `run` with the choices for moving a whole database.

use clap::ArgMatches;
use pgbraid_pq::Interrupt;

use super::run;
use crate::options::Options;
use crate::pg::{Kind, Result};
use crate::source::own_publication::Keyless;
use crate::subscription::clone;

/// Makes the choices that the user has not made.
pub(super) fn choose(options: &mut Options) {
    (options.is_clone, options.copy_schema) = (true, true);
    let selection = &mut options.create.selection;
    selection.keyless = selection.keyless.or(options.create.publications.is_empty().then_some(Keyless::Full));
}

pub fn run(args: run::Args, matches: &ArgMatches, stop: &Interrupt) -> Result<()> {
    let address = args.daemon.metrics;
    let mut options = args.options(matches)?;
    let given = options.create.selection.keyless;
    choose(&mut options);
    match clone::prepare(&mut options, stop) {
        Err(error) if error.kind == Kind::Interrupted => Ok(()),
        outcome => {
            // A subscription that exists keeps its stored choice, which `pgbraid tables` may have changed.
            if !outcome? {
                options.create.selection.keyless = given;
            }
            run::serve(&options, address, stop)
        }
    }
}
