//! The arguments and output of `pgbraid pause` and `pgbraid resume`.

use std::time::Duration;

use pgbraid_core::text::parse_duration;
use pgbraid_pq::Interrupt;

use super::common::{Common, say, suggest};
use crate::pg::{Result, Side};
use crate::subscription::requests;

#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    common: Common,
    /// Stop waiting for the daemon after this long, with exit status 5. The daemon will still pause later
    /// [default: never]
    #[arg(long, value_name = "DURATION", value_parser = parse_duration)]
    timeout: Option<Duration>,
}

pub fn pause(args: &Args) -> Result<()> {
    let name = &args.common.name;
    let deadline = Interrupt::default().with_timeout(args.timeout);
    let outcome = match requests::pause(&mut args.common.connect(Side::Target, "pause")?, name, &deadline)? {
        Some(lsn) => format!("Subscription \"{name}\" is paused at {lsn}."),
        None => format!("No daemon runs subscription \"{name}\". One that starts will be paused."),
    };
    suggest(format!("{outcome} The source keeps WAL until you run:"), "resume");
    Ok(())
}

pub fn resume(common: &Common) -> Result<()> {
    let was_paused = requests::resume(&mut common.connect(Side::Target, "resume")?, &common.name)?;
    let outcome = if was_paused { "is no longer paused" } else { "was not paused" };
    say(format!("Subscription \"{}\" {outcome}.", common.name));
    Ok(())
}
