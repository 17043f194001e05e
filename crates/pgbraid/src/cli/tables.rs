//! The arguments and output of `pgbraid tables`, which changes the tables of a subscription.

use std::time::Duration;

use pgbraid_core::Problem;
use pgbraid_core::text::{list, parse_duration};
use pgbraid_pq::Interrupt;

use super::common::{Common, Consent, say};
use super::run::Tables;
use crate::options::Options;
use crate::pg::{Connections, Result, Servers, Side, SourceConnection, Target};
use crate::subscription::tables::TableChange;

#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    common: Common,
    #[command(flatten)]
    tables: Tables,
    /// Clear the stored patterns of --table and --exclude-table. Without --reset, a flag that you leave out
    /// keeps its stored patterns
    #[arg(long, conflicts_with = "publication")]
    reset: bool,
    /// Allow tables that do not exist on the target. The daemon must run with --copy-schema, so that it
    /// creates them
    #[arg(long)]
    copy_schema: bool,
    /// Give up waiting for the daemon after this long, with exit status 5
    #[arg(long, value_name = "DURATION", default_value = "1min", value_parser = parse_duration)]
    timeout: Duration,
    #[command(flatten)]
    consent: Consent,
}

pub fn run(
    Args { common, tables, reset, copy_schema, timeout, consent }: &Args,
    stop: &Interrupt,
) -> Result<()> {
    let mut options = Options::new(&common.name, common.server(Side::Source)?, common.server(Side::Target)?);
    (options.create.selection, options.create.publications) =
        (tables.selection(), tables.publication.clone());
    // Only the daemon's own options decide whether it trusts the table owners, so that is not checked here.
    (options.copy_schema, options.trusts_owners) = (*copy_schema, true);
    let source = &mut common.connect(Side::Source, "tables")?;
    let (purpose, other) =
        (format!("tables {}", common.name), SourceConnection { server: &options.source, db: source });
    let (target, mut db) = Target::open(&options.target, Some(other), &purpose, &Interrupt::default())?;
    let (servers, both) =
        (Servers { source: options.source.clone(), target }, &mut Connections { source, target: &mut db });

    let change = TableChange::plan(&options, *reset, &servers, both)?;
    let steps = [("copy and follow", &change.added), ("stop following", &change.removed)];
    let steps = steps
        .iter()
        .filter(|(_, tables)| !tables.is_empty())
        .map(|(verb, tables)| format!("{verb} {}", list(*tables)));
    let steps = steps.collect::<Vec<_>>().join(", and ");
    if let Some(problem) = &change.occupied {
        let detail = "Once pgbraid run has added such a table, it logs this too, and the commands below work. Until \
                      you run one of them, that table is not replicated.";
        tracing::warn!("{}", problem.clone().detail(detail));
    }
    if !steps.is_empty() {
        consent.obtain_unless(&steps, stop)?;
    }
    let is_paused = change.carry_out(both, &stop.with_timeout(*timeout))?;
    say(match &*steps {
        "" => "The subscription has the same tables as before.".into(),
        steps => format!("pgbraid run will {steps}. No rows are deleted on the target."),
    });
    say(
        "Before the next start of pgbraid run, make the same change in its flags or its configuration file, or \
         remove publication, table and exclude-table from them.",
    );
    if is_paused {
        tracing::warn!(
            "{}",
            Problem::new("the subscription is paused").hint("To resume it:").command("resume")
        );
    }
    Ok(())
}
