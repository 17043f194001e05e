//! Reads the state of a group's nodes, for `pgbraid group status` and `pgbraid group wait`.

use std::time::Duration;

use pgbraid_core::Problem;
use pgbraid_core::group::NodeState;
use pgbraid_core::text::list;
use pgbraid_pq::Interrupt;
use serde::Serialize;

use super::{Group, Node, links, prepared};
use crate::catalog::publication;
use crate::pg::{Kind, Result, wait};
use crate::state::stamped;
use crate::subscription::wait::may_pass;

const POLL: Duration = Duration::from_millis(100);

/// The fields are keys of `group status --json`.
#[derive(Serialize)]
pub struct NodeStatus<'a> {
    pub name: &'a str,
    pub state: &'static str,
    pub error: Option<String>,
}

/// Returns the node's status, and the peers from which it has a link.
pub fn read<'a>(group: &'a Group, node: &'a Node) -> Result<(NodeStatus<'a>, Vec<&'a Node>)> {
    let (state, error, links) = match group.connect(node, &Interrupt::default()) {
        Ok((_, None)) => ("absent", None, Vec::new()),
        Ok((mut db, Some(record))) => {
            let unfinished = prepared::older_than(&mut db, prepared::ABANDONED_AFTER)?.pop().map(|id| {
                let node = id.coordinator;
                format!("an interrupted group alter keeps the tables locked; pgbraid group run finishes it once it reaches node {node}")
            });
            (record.standing.word(), unfinished, links::all(&mut db)?)
        }
        Err(error) if error.kind == Kind::Transient => {
            ("unreachable", Some(error.problem.message), Vec::new())
        }
        Err(error) => return Err(error),
    };
    let is_linked = |peer: &&Node| links.iter().any(|link| link.peer.as_ref() == Some(&peer.name));
    Ok((NodeStatus { name: &node.name, state, error }, group.peers(node).filter(is_linked).collect()))
}

/// Waits until every node accepts writes to all its published tables. Times out when `deadline` is raised.
pub fn wait_until_ready(group: &Group, deadline: &Interrupt) -> Result<()> {
    let mut pending = "No node has answered.".to_owned();
    let outcome = wait::until(deadline, POLL, || {
        pending = match unready(group, deadline) {
            Ok(None) => return Ok(Some(())),
            Ok(Some(what)) => what,
            Err(error) if may_pass(&error) => error.problem.message,
            Err(error) => return Err(error),
        };
        Ok(None)
    });
    let problem = Problem::new(format!("timed out waiting for group \"{}\"", group.name))
        .detail(pending)
        .hint("Check that pgbraid group run is running. To see the state of each link:")
        .command("group status")
        .hint("To see what keeps a node or a table from joining:")
        .command("group check");
    outcome.map_err(|it| if it.kind == Kind::Interrupted { Kind::TimedOut.because(problem) } else { it })
}

/// Says why some node is not ready, if one is not.
fn unready(group: &Group, interrupt: &Interrupt) -> Result<Option<String>> {
    for node in &group.nodes {
        let (mut db, record) = group.connect(node, interrupt)?;
        let Some(record) = record.filter(|record| record.standing == NodeState::Member) else {
            return Ok(Some(format!("Node {} is not a member yet.", node.name)));
        };
        let mut tables = publication::tables(&mut db, &record.publications)?;
        let stamped = stamped::all(&mut db)?;
        tables.retain(|table| !stamped.get(&table.oid).is_some_and(|stamped| stamped.covers(table)));
        if !tables.is_empty() {
            let names = list(tables.iter().map(|table| &table.name));
            return Ok(Some(format!("Node {} has not added {names} to the group.", node.name)));
        }
    }
    Ok(None)
}
