//! The arguments and output of `pgbraid accept`, which records that some tables are meant to differ.

use pgbraid_core::text::{Patterns, list};
use pgbraid_pq::Interrupt;

use super::common::{Common, say, suggest};
use crate::pg::{Connections, Result, Side};
use crate::subscription::accept;

#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    common: Common,
    /// The tables, as names or pg_dump patterns. A partitioned table includes its current and future
    /// partitions
    #[arg(required = true, value_name = "TABLE")]
    tables: Vec<Patterns>,
    /// Report the tables' differences again
    #[arg(long)]
    undo: bool,
}

pub fn run(Args { common, tables, undo }: &Args) -> Result<()> {
    let source = &mut common.connect(Side::Source, "accept")?;
    let target = common.server(Side::Target)?.with_encoding_of(source);
    let target = &mut target.connect(&format!("accept {}", common.name), &Interrupt::default())?;
    let tables = list(accept::set(
        &mut Connections { source, target },
        &common.name,
        &Patterns::flatten(tables),
        !undo,
    )?);
    match undo {
        true => suggest(format!("The differences of {tables} are reported again. To list them:"), "verify"),
        false => say(format!("The target may keep rows and partitions of {tables} that the source lacks.")),
    }
    Ok(())
}
