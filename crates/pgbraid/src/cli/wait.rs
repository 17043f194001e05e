//! The arguments and output of `pgbraid wait`, which waits until the target has caught up.

use std::time::Duration;

use pgbraid_core::text::parse_duration;
use pgbraid_pq::Interrupt;

use super::common::{Common, say};
use crate::pg::{Result, Side};
use crate::subscription::wait::until_caught_up;

#[derive(clap::Args)]
pub struct Args<Subject: clap::Args = Common> {
    #[command(flatten)]
    pub subject: Subject,
    /// Give up after this long, with exit status 5 [default: never]
    #[arg(long, value_name = "DURATION", value_parser = parse_duration)]
    pub timeout: Option<Duration>,
}

pub fn run(args: &Args) -> Result<()> {
    until(&args.subject, &Interrupt::default().with_timeout(args.timeout))
}

pub(super) fn until(common: &Common, deadline: &Interrupt) -> Result<()> {
    let (source, target) = (common.server(Side::Source)?, common.server(Side::Target)?);
    if until_caught_up(&common.name, &source, &target, deadline)?.phase.is_cut_over() {
        say(format!("Subscription \"{}\" is cut over: no more changes will arrive.", common.name));
    }
    Ok(())
}
