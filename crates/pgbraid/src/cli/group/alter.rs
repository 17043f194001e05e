//! The arguments and output of `pgbraid group alter`.

use std::path::{Path, PathBuf};
use std::time::Duration;

use pgbraid_core::Problem;
use pgbraid_core::group::Alteration;
use pgbraid_core::text::parse_duration;
use pgbraid_pq::Interrupt;

use super::Nodes;
use crate::cli::common::{read_text, say};
use crate::group::alter;
use crate::pg::{Kind, Result};

const LARGEST_FILE: u64 = 16 << 20;

#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    nodes: Nodes,
    /// The statements to run, separated by semicolons
    #[arg(
        long,
        value_name = "SQL",
        required_unless_present = "file",
        conflicts_with = "file",
        allow_hyphen_values = true
    )]
    sql: Option<String>,
    /// Read the statements from this file, or from standard input if it is -
    #[arg(long, value_name = "FILE")]
    file: Option<PathBuf>,
    /// Give up waiting for the links and the locks after this long, with exit status 5
    #[arg(long, value_name = "DURATION", default_value = "60s", value_parser = parse_duration)]
    timeout: Duration,
    /// Run table code, such as triggers and index expressions, as pgbraid's role instead of the table's
    /// owner. Use this only if every table owner may have that role's privileges
    #[arg(long)]
    trust_table_owners: bool,
}

fn read(path: &Path) -> Result<String, Problem> {
    read_text("--file", if path == Path::new("-") { Path::new("/dev/stdin") } else { path }, LARGEST_FILE)
}

pub fn run(args: &Args) -> Result<()> {
    let text = args.file.as_deref().map_or_else(|| Ok(args.sql.clone().unwrap_or_default()), read);
    let alteration = text.and_then(|text| Alteration::parse(&text)).map_err(|it| Kind::Usage.because(it))?;
    let (group, deadline) = (args.nodes.group()?, Interrupt::default().with_timeout(args.timeout));
    let held = alter::run(&group, &alteration, args.trust_table_owners, &deadline)?;
    let (statements, nodes) = (alteration.statements.len(), group.nodes.len());
    say(format!(
        "Ran {statements} statement(s) on {nodes} nodes. Writes were held for {:.2} s.",
        held.as_secs_f64()
    ));
    Ok(())
}
