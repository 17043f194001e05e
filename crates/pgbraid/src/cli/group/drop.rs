//! `pgbraid group drop`.

use pgbraid_core::Problem;
use pgbraid_pq::Interrupt;

use super::{Nodes, named};
use crate::cli::common::{Consent, say};
use crate::cli::drop::lock;
use crate::group::{links, remove};
use crate::pg::{Kind, Result};
use crate::state::ownership;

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
    #[command(flatten)]
    consent: Consent,
}

pub fn run(args: &Args) -> Result<()> {
    let (group, interrupt) = (args.nodes.group()?, Interrupt::default());
    let only =
        args.only.as_ref().map(|name| named(&group, "--only", name)).transpose()?.map(|node| &*node.name);
    let mut visits = Vec::new();
    for node in &group.nodes {
        // A node that stays loses only what it has for the one that leaves.
        let peer = only.filter(|only| *only != node.name);
        match group.visit(node, &interrupt) {
            Ok((mut db, Some(record))) => {
                let mut lock_all = || {
                    lock(&mut db, ownership::NODE)?;
                    links::all(&mut db)?.iter().try_for_each(|link| lock(&mut db, &link.name))
                };
                let is_running =
                    |_| Problem::new("the group is running").hint("Stop every pgbraid group run first.");
                lock_all().map_err(|error| {
                    node.blame(if error.kind == Kind::Refused { error.map(is_running) } else { error })
                })?;
                visits.push((node, db, record, peer));
            }
            Ok((_, None)) => {}
            Err(error) if error.kind == Kind::Transient && peer.is_none() => {
                if !args.force {
                    return Err(error.map(|problem| problem.hint("If it is gone for good, pass --force.")));
                }
                let left = "If it comes back, run this again: its slots keep WAL for ever.";
                tracing::warn!("{}", Problem::new(error.problem.message).hint(left));
            }
            Err(error) => return Err(error),
        }
    }
    if visits.is_empty() {
        let problem = Problem::new(format!("no node is in group \"{}\"", group.name));
        return Err(Kind::Refused.because(problem.hint("Check --node and --name.")));
    }
    let what = match only {
        Some(name) => format!("node {name} from group \"{}\"", group.name),
        None => format!("group \"{}\"", group.name),
    };
    args.consent.obtain(&format!("remove {what}, and lose any of its writes that are still on their way"))?;
    for (node, db, record, peer) in &mut visits {
        remove::from_node(db, record, *peer, &interrupt).map_err(|error| node.blame(error))?;
    }
    say(format!("Removed {what}. The rows are as they were."));
    Ok(())
}
