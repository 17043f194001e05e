//! `pgbraid group wait`.

use std::time::Duration;

use pgbraid_core::Problem;
use pgbraid_core::group::Standing;
use pgbraid_core::text::{list, parse_duration};
use pgbraid_pq::Interrupt;

use super::{Nodes, as_subscription};
use crate::catalog::publication;
use crate::cli::{after, wait};
use crate::group::Group;
use crate::pg::{Kind, Result};
use crate::state::stamped;

const POLL: Duration = Duration::from_millis(100);

#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    nodes: Nodes,
    /// Give up after this long, with exit status 5 [default: never]
    #[arg(long, value_name = "DURATION", value_parser = parse_duration)]
    timeout: Option<Duration>,
}

pub fn run(args: &Args) -> Result<()> {
    let (group, expired) = (args.nodes.group()?, after(args.timeout));
    let mut pending = "No node has answered.".to_owned();
    while !expired.is_raised() {
        match unready(&group, &expired) {
            Ok(None) => {
                return group
                    .pairs()
                    .try_for_each(|(from, to)| wait::until(&as_subscription(&group, from, to), &expired));
            }
            Ok(Some(what)) => pending = what,
            Err(error) if wait::may_pass(&error) => pending = error.problem.message,
            Err(error) if error.kind == Kind::Interrupted => {}
            Err(error) => return Err(error),
        }
        expired.sleep(POLL).ok();
    }
    let problem = Problem::new(format!("timed out waiting for group \"{}\"", group.name)).detail(pending);
    Err(Kind::TimedOut
        .because(problem.hint("Check that pgbraid group run is running, and run pgbraid group check.")))
}

/// What a node still lacks before it may take writes to all its tables.
fn unready(group: &Group, expired: &Interrupt) -> Result<Option<String>> {
    for node in &group.nodes {
        let (mut db, record) = group.visit(node, expired)?;
        let Some(record) = record.filter(|record| record.standing == Standing::Member) else {
            return Ok(Some(format!("Node {} is not a member yet.", node.name)));
        };
        let (mut tables, stamped) =
            (publication::tables(&mut db, &record.publications)?, stamped::all(&mut db)?);
        tables.retain(|table| !stamped.get(&table.oid).is_some_and(|stamped| stamped.covers(table)));
        if !tables.is_empty() {
            return Ok(Some(format!(
                "Node {} has not taken in {}.",
                node.name,
                list(tables.iter().map(|table| &table.name))
            )));
        }
    }
    Ok(None)
}
