//! Placeholder.
#[derive(clap::Args)]
pub struct Args {}
pub fn run(_: &Args, _: &pgbraid_pq::Interrupt) -> crate::error::Result<()> {
    unimplemented!()
}
