//! `pgbraid group drop`: takes one node or all nodes out of a group, and leaves their rows.

use std::time::Duration;

use pgbraid_core::Problem;
use pgbraid_core::group::{NodeRecord, link_name};
use pgbraid_core::text::printable;
use pgbraid_pq::Interrupt;

use super::{Group, Node, links, prepared, record, stamps, survivors};
use crate::apply::clash;
use crate::pg::{Db, Error, Kind, Result, sqlstate, wait};
use crate::source::slot;
use crate::state::{Subscription, ownership, stamped};
use crate::subscription::drop::lock;
use crate::subscription::teardown;
use crate::tablesync::indexes;

/// The pause in which the statements that have queued behind a lock request can run.
const LOCK_PAUSE: Duration = Duration::from_millis(500);

/// What is to be removed from one node. The connection holds the locks that keep `group run` out.
pub struct Removal<'a> {
    pub node: &'a Node,
    db: Db,
    record: NodeRecord,
    /// For a node that stays, the peer that leaves. `None` if this node leaves.
    peer: Option<&'a str>,
}

/// Connects to every node and locks it. With `force`, a node that leaves is skipped if it cannot be reached.
pub fn prepare<'a>(group: &'a Group, only: Option<&'a str>, force: bool) -> Result<Vec<Removal<'a>>> {
    let mut removals = Vec::new();
    for node in &group.nodes {
        let peer = only.filter(|only| *only != node.name);
        match group.connect(node, &Interrupt::default()) {
            Ok((mut db, Some(record))) => {
                let mut lock_all = || {
                    lock(&mut db, ownership::NODE)?;
                    links::all(&mut db)?.iter().try_for_each(|link| lock(&mut db, &link.name))
                };
                let is_running =
                    |_| Problem::new("the group is running").hint("Stop every pgbraid group run first.");
                lock_all().map_err(|error| {
                    node.context(if error.kind == Kind::Refused { error.map(is_running) } else { error })
                })?;
                prepared::finish_all(group, &mut db).map_err(|error| node.context(error))?;
                for link in links::all(&mut db)?
                    .iter()
                    .filter(|it| only.is_none() || peer.is_some() && it.peer.as_deref() == peer)
                {
                    clash::require_none_removed(&mut db, link).map_err(|error| node.context(error))?;
                }
                removals.push(Removal { node, db, record, peer });
            }
            Ok((_, None)) => {}
            Err(error) if error.kind != Kind::Transient || peer.is_some() => return Err(error),
            Err(error) if force => {
                let hint = "If the node comes back, run this command again. Otherwise the node's slots keep WAL forever.";
                tracing::warn!("{}", Problem::new(error.problem.message).hint(hint));
            }
            Err(error) => {
                return Err(error.map(|it| it.hint("If the node is permanently lost, pass --force.")));
            }
        }
    }
    if removals.is_empty() {
        let problem = Problem::new(format!("no node is in group \"{}\"", group.name));
        return Err(Kind::Refused.because(problem.hint("Check --node and --name.")));
    }
    Ok(removals)
}

/// Makes sure that the nodes which stay have the same writes of the node that leaves.
pub fn even_out(group: &Group, removals: &mut [Removal<'_>], trusts_owners: bool) -> Result<()> {
    let mut staying = Vec::new();
    for Removal { node, db, peer, .. } in removals {
        if let Some(leaving) = peer {
            staying.extend(survivors::reach(db, leaving)?.map(|reach| (*node, reach)));
        }
    }
    survivors::even_out(group, &staying, trusts_owners)
}

/// Removes a link's state from its target.
pub(super) fn link(db: &mut Db, link: &Subscription) -> Result<()> {
    ownership::take_over(db, &link.name)?;
    indexes::restore(db, link)?;
    teardown::clear_target(db, &link.name)
}

pub fn from_node(Removal { db, record: own, peer, .. }: &mut Removal<'_>) -> Result<()> {
    db.connection.set_timeout(Duration::MAX);
    let is_meant = |name: &str| peer.is_none_or(|peer| peer == name);
    for each in links::all(db)?.iter().filter(|each| each.peer.as_deref().is_some_and(is_meant)) {
        link(db, each)?;
    }
    for reader in own.readers.iter().filter(|reader| is_meant(reader)) {
        slot::remove(db, &link_name(&own.group, &own.name, reader), &Interrupt::default())?;
    }
    if let Some(peer) = peer {
        return record::forget(db, peer);
    }
    stamped::all(db)?.into_keys().try_for_each(|oid| unstamp(db, oid))?;
    db.transaction(record::remove)
}

/// Dropping a trigger needs a lock that blocks even readers, and they queue behind the request. So each request is
/// short.
fn unstamp(db: &mut Db, oid: u32) -> Result<()> {
    let is_locked = |error: &Error| error.has_code(sqlstate::LOCK_NOT_AVAILABLE);
    let mut attempts = 0;
    wait::retry(&Interrupt::default(), std::iter::repeat(LOCK_PAUSE), is_locked, || {
        attempts += 1;
        if attempts == 2 {
            let name: String = db.value("SELECT $1::oid::regclass::text", &[&oid.to_string()])?;
            tracing::info!("waiting for the transactions that use {}", printable(&name));
        }
        db.transaction(|db| db.execute("SET LOCAL lock_timeout = 200").and_then(|_| stamps::stop(db, oid)))
    })
}
