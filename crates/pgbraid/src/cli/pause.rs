//! `pgbraid pause` and `pgbraid resume`.

use std::time::Duration;

use pgbraid_core::Problem;
use pgbraid_core::text::parse_duration;

use super::common::{Common, say};
use crate::pg::{Kind, Result, Side};
use crate::state::{self, control};

#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    common: Common,
    /// Stop waiting for the daemon after this long, with exit status 5; the order stands [default: never]
    #[arg(long, value_name = "DURATION", value_parser = parse_duration)]
    timeout: Option<Duration>,
}

pub fn pause(args: &Args) -> Result<()> {
    let name = &args.common.name;
    let target = &mut args.common.connect(Side::Target, "pause")?;
    state::require(target, name)?;
    let number = control::set_paused(target, name, true)?;
    match control::wait_for_ack(target, name, number, &super::after(args.timeout)) {
        Ok(true) => {
            let position = state::require(target, name)?.progress.unwrap_or_default();
            say(format!(
                "Subscription \"{name}\" is paused at {position}. The source keeps WAL until pgbraid resume."
            ))
        }
        Ok(false) => say(format!("No daemon runs subscription \"{name}\". One that starts will be paused.")),
        Err(error) if error.kind == Kind::Interrupted => {
            let problem = Problem::new(format!("timed out waiting for subscription \"{name}\" to pause"))
                .detail(
                    "It first applies what it has received, and finishes a first copy. It will pause then.",
                );
            return Err(Kind::TimedOut.because(problem.hint("To take the order back, run pgbraid resume.")));
        }
        Err(error) => return Err(error),
    }
    Ok(())
}

pub fn resume(common: &Common) -> Result<()> {
    let (name, target) = (&common.name, &mut common.connect(Side::Target, "resume")?);
    let was_paused = state::require(target, name)?.paused;
    control::set_paused(target, name, false)?;
    say(format!(
        "Subscription \"{name}\" {}.",
        if was_paused { "is no longer paused" } else { "was not paused" }
    ));
    Ok(())
}
