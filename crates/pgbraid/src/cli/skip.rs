//! The arguments and output of `pgbraid skip`, which skips the transaction or the command that blocks replication.

use pgbraid_core::Lsn;

use super::common::{Common, say, suggest};
use crate::pg::{Result, Side};
use crate::state;
use crate::subscription::requests;

#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    common: Common,
    /// The transaction's commit LSN, as the error prints it
    #[arg(long, required_unless_present = "command")]
    lsn: Option<Lsn>,
    /// Skip only the schema change with this LSN, and keep the rest of its transaction
    #[arg(long, value_name = "LSN", conflicts_with = "lsn")]
    command: Option<Lsn>,
    /// Has no effect, because this command never asks for confirmation
    #[arg(long, short, hide = true)]
    yes: bool,
}

pub fn run(Args { common, lsn, command, .. }: &Args) -> Result<()> {
    let target = &mut common.connect(Side::Target, "skip")?;
    if let Some(lsn) = *lsn {
        requests::skip(target, &common.name, lsn)?;
        say(format!(
            "pgbraid run will skip the transaction committed at {lsn}, and list its changes in pgbraid.conflict."
        ));
        match state::require(target, &common.name)?.peer {
            None => {
                suggest("The target will lack those changes. To see which rows differ afterwards:", "verify")
            }
            Some(_) => say("The nodes will differ until you write those rows again."),
        }
    }
    if let Some(lsn) = *command {
        requests::skip_command(target, &common.name, lsn)?;
        say(format!("pgbraid run will skip the command at {lsn}, and list it in pgbraid.conflict."));
    }
    Ok(())
}
