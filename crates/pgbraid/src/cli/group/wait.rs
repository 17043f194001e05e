//! The arguments of `pgbraid group wait`.

use std::time::Duration;

use pgbraid_core::text::parse_duration;
use pgbraid_pq::Interrupt;

use super::{Nodes, as_subscription};
use crate::cli::wait;
use crate::group::status::wait_until_ready;
use crate::pg::Result;

#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    nodes: Nodes,
    /// Give up after this long, with exit status 5 [default: never]
    #[arg(long, value_name = "DURATION", value_parser = parse_duration)]
    timeout: Option<Duration>,
}

pub fn run(args: &Args) -> Result<()> {
    let (group, deadline) = (args.nodes.group()?, Interrupt::default().with_timeout(args.timeout));
    wait_until_ready(&group, &deadline)?;
    group.pairs().try_for_each(|(from, to)| wait::until(&as_subscription(&group, from, to), &deadline))
}
