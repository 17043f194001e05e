//! The arguments and output of `pgbraid skip`, which skips the transaction that blocks replication.

use pgbraid_core::Lsn;

use super::common::{Common, say};
use crate::pg::{Result, Side};
use crate::subscription::requests;

#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    common: Common,
    /// The transaction's commit LSN, as the error prints it
    #[arg(long)]
    lsn: Lsn,
    /// Accepted for scripts; naming the LSN is the confirmation
    #[arg(long, short, hide = true)]
    yes: bool,
}

pub fn run(Args { common, lsn, .. }: &Args) -> Result<()> {
    requests::skip(&mut common.connect(Side::Target, "skip")?, &common.name, *lsn)?;
    say(format!(
        "pgbraid run will skip the transaction committed at {lsn}, and list its changes in pgbraid.conflict."
    ));
    Ok(())
}
