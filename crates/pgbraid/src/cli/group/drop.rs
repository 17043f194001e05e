//! The arguments and output of `pgbraid group drop`.

use super::{Nodes, named};
use crate::cli::common::{Consent, say};
use crate::group::remove;
use crate::pg::Result;

#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    nodes: Nodes,
    /// Remove only this node; the other nodes stay in the group
    #[arg(long, value_name = "NAME")]
    only: Option<String>,
    /// Continue even if a node that is being removed cannot be reached
    #[arg(long)]
    force: bool,
    /// Run table code, such as triggers and index expressions, as pgbraid's role instead of the table's
    /// owner. Use this only if every table owner may have that role's privileges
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
    let lost = if only.is_some() {
        "that have reached no other node"
    } else {
        "that other nodes have not applied yet"
    };
    args.consent.obtain(&format!("remove {what}, and lose any of its writes {lost}"))?;
    remove::even_out(&group, &mut removals, args.trust_table_owners)?;
    removals.iter_mut().try_for_each(|it| remove::from_node(it).map_err(|error| it.node.context(error)))?;
    say(format!("Removed {what}. The tables stay."));
    Ok(())
}
