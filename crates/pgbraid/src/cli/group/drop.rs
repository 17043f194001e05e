//! The arguments and output of `pgbraid group drop`.

use super::{Nodes, named};
use crate::cli::common::{Consent, say};
use crate::group::remove;
use crate::pg::Result;

#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    nodes: Nodes,
    /// Take out this node, and leave the others a group
    #[arg(long, value_name = "NAME")]
    only: Option<String>,
    /// Go on without the nodes that are to leave and cannot be reached
    #[arg(long)]
    force: bool,
    /// Run the code on each table as pgbraid's role, and not as the table's owner
    #[arg(long)]
    trust_table_owners: bool,
    #[command(flatten)]
    consent: Consent,
}

pub fn run(args: &Args) -> Result<()> {
    let group = args.nodes.group()?;
    let only =
        args.only.as_ref().map(|name| named(&group, "--only", name)).transpose()?.map(|node| &*node.name);
    let mut removals = remove::prepare(&group, only, args.force)?;
    let what = match only {
        Some(name) => format!("node {name} from group \"{}\"", group.name),
        None => format!("group \"{}\"", group.name),
    };
    let lost = if only.is_some() { "that have reached no other node" } else { "that are still on their way" };
    args.consent.obtain(&format!("remove {what}, and lose any of its writes {lost}"))?;
    remove::even_out(&group, &mut removals, args.trust_table_owners)?;
    removals.iter_mut().try_for_each(|it| remove::from_node(it).map_err(|error| it.node.context(error)))?;
    say(format!("Removed {what}. The tables stay."));
    Ok(())
}
