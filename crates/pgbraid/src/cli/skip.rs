//! `pgbraid skip`.

use pgbraid_core::{Lsn, Problem};

use super::common::{Common, say};
use crate::pg::{Kind, Result, Side};
use crate::state;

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

pub fn run(args: &Args) -> Result<()> {
    let (name, lsn) = (&args.common.name, args.lsn);
    let target = &mut args.common.connect(Side::Target, "skip")?;
    state::require(target, name)?;
    let blocking: Vec<Lsn> =
        state::blocked(target, name)?.iter().filter_map(|blocked| blocked.commit_lsn).collect();
    if !blocking.contains(&lsn) {
        let problem = Problem::new(format!(
            "cannot skip {lsn}: no transaction with that commit LSN blocks subscription \"{name}\""
        ));
        return Err(Kind::Refused.because(match blocking.first() {
            Some(commit) => problem.hint(format!("The one that blocks committed at {commit}.")),
            None => problem.detail("No transaction blocks it."),
        }));
    }
    state::set_skip(target, name, lsn)?;
    say(format!(
        "pgbraid run will skip the transaction committed at {lsn}, and list its changes in pgbraid.conflict."
    ));
    Ok(())
}
