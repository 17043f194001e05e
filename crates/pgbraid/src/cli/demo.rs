//! `pgbraid demo`.
use crate::error::Result;
use pgbraid_pq::Interrupt;
#[derive(clap::Args)]
pub struct Args {}
pub fn run(_: &Args, _: &Interrupt) -> Result<()> {
    Ok(())
}
