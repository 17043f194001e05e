//! Before a node is taken out, gives every other node the last writes of it that any of them has.
//!
//! The node's last writes may have reached only some of the others. Those have gone on writing, and their links to the
//! rest wait for writes that will never come. So each node that is behind takes all that the node which is furthest ahead
//! has, in one transaction. Taking only the lost node's writes would not do, since they may need that other node's.

use std::time::Duration;

use pgbraid_core::Lsn;
use pgbraid_core::text::literal;
use pgbraid_pq::Interrupt;
use serde::Deserialize;

use super::session::{FIRST_LOCK_TIMEOUT, LONGEST_LOCK_TIMEOUT, NodeSession, is_locked};
use super::transfer::{self, Donor};
use super::{Group, Node, held_places, links};
use crate::pg::wait::{self, LogOnce};
use crate::pg::{Db, Error, Result, sqlstate};
use crate::privilege::scan::Scanner;
use crate::source::snapshot::Snapshot;
use crate::state::peers;

/// The pause in which the statements that have queued behind a lock request can run.
const LOCK_PAUSE: Duration = Duration::from_millis(500);

/// How much of the leaving node's WAL another node has.
#[derive(Deserialize)]
pub struct Reach {
    applied: Lsn,
    /// No change that it has applied commits at or after this.
    changes_before: Lsn,
}

/// `None` for a node that is not a member yet, which is going to copy again.
pub fn reach(db: &mut Db, leaving: &str) -> Result<Option<Reach>> {
    let sql = "SELECT coalesce(lsn, copied) AS applied, coalesce(quiet_from, copied) AS changes_before
               FROM pgbraid.node n CROSS JOIN coalesce((inherited ->> $1::text)::pg_lsn, '0/0') copied
               LEFT JOIN (pgbraid.progress JOIN pgbraid.subscription s ON s.name = subscription)
                 ON peer = $1 AND lane = 'main' AND phase = 'following'
               WHERE standing = 'member'";
    db.row(sql, &[leaving])
}

/// No link may be running.
pub fn even_out(group: &Group, survivors: &[(&Node, Reach)], trusts_owners: bool) -> Result<()> {
    let Some((ahead, most)) =
        survivors.iter().max_by_key(|(_, reach)| reach.changes_before).filter(|_| survivors.len() > 1)
    else {
        return Ok(());
    };
    held_places::require_settled(group, survivors.iter().map(|(node, _)| *node), trusts_owners)?;
    for (behind, _) in survivors.iter().filter(|(_, reach)| reach.applied < most.changes_before) {
        tracing::info!("giving node {} the writes that only node {} has", behind.name, ahead.name);
        let (mut timeouts, mut log) =
            (wait::backoff(FIRST_LOCK_TIMEOUT, LONGEST_LOCK_TIMEOUT), LogOnce::default());
        let is_retried = |error: &Error| {
            if is_locked(error) && log.is_due(&error.problem) {
                tracing::info!("waiting for a lock on {}", error.problem);
            }
            is_locked(error)
        };
        wait::retry(&Interrupt::default(), std::iter::repeat(LOCK_PAUSE), is_retried, || {
            catch_up(group, ahead, behind, timeouts.next().unwrap_or(LONGEST_LOCK_TIMEOUT), trusts_owners)
        })
        .map_err(|error| {
            let hint = "Give one of the two rows another value with UPDATE, on the node that has it, and run this again.";
            let error = error.map(|problem| problem.detail(format!("Node {} is unchanged.", behind.name)));
            error.hint_for(sqlstate::UNIQUE_VIOLATION, hint).hint_for(sqlstate::EXCLUSION_VIOLATION, hint)
        })?;
    }
    Ok(())
}

fn catch_up(
    group: &Group,
    ahead: &Node,
    behind: &Node,
    lock_timeout: Duration,
    trusts_owners: bool,
) -> Result<()> {
    let (from, to) = (
        &mut NodeSession::open(group, ahead, trusts_owners)?,
        &mut NodeSession::open(group, behind, trusts_owners)?,
    );
    let (server, stop) = (ahead.server(), &Interrupt::default());
    let scanner =
        Scanner::new(&server, format!("group command {}", group.name), trusts_owners, stop).for_look_ups();
    scanner.set_up(&mut from.db, from.tables.values().map(transfer::scanned))?;
    let snapshot = Snapshot::take(&server, stop).map_err(|error| ahead.context(error))?;
    snapshot.import(&mut from.db)?;
    let mut applied = links::applied(&mut from.db)?;

    let locked =
        to.begin().and_then(|()| to.lock_tables(lock_timeout, |_| false)).and_then(|()| to.take_over_links());
    locked.map_err(|error| behind.context(error))?;
    let condition = format!("s.node <> {}", literal(&behind.name));
    transfer::run(&mut [Donor { session: from, condition, lsn: snapshot.lsn, scanner: Some(&scanner) }], to)?;
    applied.iter().try_for_each(|(peer, &lsn)| links::advance(&mut to.db, peer, lsn))?;
    applied.insert(ahead.name.clone(), snapshot.lsn);
    to.finish_writing()?;
    peers::announce(&mut to.db, &applied)?;
    to.db.commit().map_err(|error| behind.context(error))
}
