//! The arguments and output of `pgbraid resync`, which has tables copied again.

use pgbraid_core::text::Patterns;

use super::common::{Common, Consent, suggest};
use crate::pg::{Result, Side};
use crate::subscription::resync::{self, ExistingRows};

#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    common: Common,
    /// The tables to copy again, as names or pg_dump patterns
    #[arg(required = true, value_name = "TABLE")]
    tables: Vec<Patterns>,
    /// Add the source's rows again without emptying the tables. Only for a subscription made with --append,
    /// after you have deleted this source's rows on the target
    #[arg(long)]
    append: bool,
    /// Update and add the source's rows, and keep the rows that only the target has
    #[arg(long, conflicts_with = "append")]
    keep: bool,
    #[command(flatten)]
    consent: Consent,
}

pub fn run(args: &Args) -> Result<()> {
    let existing = match args {
        Args { keep: true, .. } => ExistingRows::Keep,
        Args { append: true, .. } => ExistingRows::AppendTo,
        _ => ExistingRows::Delete,
    };
    let target = &mut args.common.connect(Side::Target, "resync")?;
    let tables = resync::request(
        target,
        &args.common.name,
        &Patterns::flatten(&args.tables),
        existing,
        |tables| {
            args.consent.obtain(&match existing {
            ExistingRows::Keep => format!("overwrite rows of {tables} with the source's rows of the same key"),
            ExistingRows::AppendTo => format!("add the source's rows to {tables} once more"),
            ExistingRows::Delete => format!(
                "empty {tables} on the target, with any columns that only the target has, and copy the source's rows again"
            ),
        })
        },
    )?;
    suggest(format!("pgbraid run will copy {tables} again. To wait until it has:"), "wait");
    Ok(())
}
