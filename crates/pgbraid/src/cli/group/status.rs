//! `pgbraid group status`.

use pgbraid_core::text::format_size;
use pgbraid_pq::Interrupt;
use serde::Serialize;

use super::{Nodes, as_subscription};
use crate::cli::common::say;
use crate::cli::status::{self, Status};
use crate::group::links;
use crate::pg::{Kind, Result};

#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    nodes: Nodes,
    /// Print one JSON object on one line
    #[arg(long)]
    json: bool,
}

#[derive(Serialize)]
struct NodeStatus<'a> {
    name: &'a str,
    state: &'static str,
    error: Option<String>,
}

#[derive(Serialize)]
struct Link<'a> {
    from: &'a str,
    to: &'a str,
    #[serde(flatten)]
    status: Status,
}

pub fn run(args: &Args) -> Result<()> {
    let (group, mut nodes, mut all) = (args.nodes.group()?, Vec::new(), Vec::new());
    for node in &group.nodes {
        let (state, error) = match group.visit(node, &Interrupt::default()) {
            Ok((_, None)) => ("absent", None),
            Ok((mut db, Some(record))) => {
                let linked = links::all(&mut db)?;
                for from in group
                    .peers(node)
                    .filter(|from| linked.iter().any(|link| link.peer.as_ref() == Some(&from.name)))
                {
                    let status = status::gather(
                        &as_subscription(&group, from, node),
                        (&mut None, &mut None),
                        &Interrupt::default(),
                    )?;
                    all.push(Link { from: &from.name, to: &node.name, status });
                }
                (record.standing.word(), None)
            }
            Err(error) if error.kind == Kind::Transient => ("unreachable", Some(error.problem.message)),
            Err(error) => return Err(error),
        };
        nodes.push(NodeStatus { name: &node.name, state, error });
    }
    if args.json {
        say(pgbraid_core::text::printable_json(
            &serde_json::json!({ "name": group.name, "nodes": nodes, "links": all }),
        ));
        return Ok(());
    }
    for NodeStatus { name, state, error } in &nodes {
        say(format!("Node {name}: {state}"));
        error.iter().for_each(|error| say(format!("    {error}")));
    }
    for Link { from, to, status } in &all {
        let lag = status
            .lag_bytes
            .zip(status.lag_seconds)
            .map(|(bytes, seconds)| format!("{}, {seconds:.1} s", format_size(bytes)));
        let conflicts = status.counters.get("conflicts").copied().unwrap_or_default();
        say(format!(
            "Link {from} to {to}: {}, {} writer(s), lag {}, {conflicts} conflict(s)",
            status.state,
            status.writers,
            lag.as_deref().unwrap_or("unknown"),
        ));
        status.error.iter().flat_map(|error| error.lines()).for_each(|line| say(format!("    {line}")));
    }
    Ok(())
}
