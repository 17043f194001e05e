//! The arguments and output of `pgbraid group status`.

use pgbraid_core::text::{format_size, printable_json};
use pgbraid_pq::Interrupt;
use serde::Serialize;

use super::{Nodes, as_subscription};
use crate::cli::common::say;
use crate::cli::status;
use crate::group::status::{NodeStatus, read};
use crate::pg::Result;
use crate::subscription::status::Status;

#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    nodes: Nodes,
    /// Print one JSON object on one line
    #[arg(long)]
    json: bool,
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
        let (node_status, sources) = read(&group, node)?;
        nodes.push(node_status);
        for from in sources {
            let link = as_subscription(&group, from, node);
            let status = status::reader(&link)?.read(&Interrupt::default())?;
            all.push(Link { from: &from.name, to: &node.name, status });
        }
    }
    if args.json {
        say(printable_json(&serde_json::json!({ "name": group.name, "nodes": nodes, "links": all })));
        return Ok(());
    }
    for NodeStatus { name, state, error } in &nodes {
        say(format!("Node {name}: {state}"));
        error.iter().for_each(|error| say(format!("    {error}")));
    }
    let mut start_hints = Vec::new();
    for Link { from, to, status } in &all {
        let lag = match (status.lag_bytes, status.lag_seconds) {
            (Some(bytes), Some(seconds)) => format!("{}, {seconds:.1} s", format_size(bytes)),
            _ => "unknown".into(),
        };
        let conflicts = status.counters.get("conflicts").copied().unwrap_or_default();
        let Status { state, writers, .. } = status;
        say(format!("Link {from} to {to}: {state}, {writers} writer(s), lag {lag}, {conflicts} conflict(s)"));
        // One process usually runs many links.
        if !status.running && !start_hints.contains(&&status.start_hint) {
            status.start_hint.iter().for_each(|line| say(format!("    {line}")));
            start_hints.push(&status.start_hint);
        }
        if let Some(node) = &status.waiting_for_node {
            say(format!(
                "    It is waiting for writes of node {node}, which node {from} has and node {to} lacks."
            ));
        }
        for drift in &status.drift {
            say(format!("    {} has drifted:", drift.table));
            drift.cause.lines().chain(drift.remedy.lines()).for_each(|line| say(format!("      {line}")));
        }
        status.error.iter().flat_map(|error| error.lines()).for_each(|line| say(format!("    {line}")));
    }
    Ok(())
}
