//! Takes nodes out of a group, and leaves their rows.

use std::time::Duration;

use pgbraid_core::group::{Record, link_name};
use pgbraid_core::text::printable;
use pgbraid_pq::Interrupt;

use super::{links, record, stamps};
use crate::pg::sqlstate;
use crate::pg::{Db, Result};
use crate::source::slot;
use crate::state::stamped;
use crate::state::{Subscription, ownership};
use crate::subscription::teardown;
use crate::tablesync::indexes;

/// The pause in which the statements that have queued behind a request for a lock get their turn.
const LOCK_PAUSE: Duration = Duration::from_millis(500);

/// Removes a link's state from its target.
pub(super) fn link(db: &mut Db, link: &Subscription) -> Result<()> {
    ownership::take_over(db, &link.name)?;
    indexes::restore(db, link)?;
    teardown::clear_target(db, &link.name)
}

/// Removes what a node has for one peer, or with none all that it has of the group.
pub fn from_node(db: &mut Db, own: &Record, peer: Option<&str>, interrupt: &Interrupt) -> Result<()> {
    db.connection.set_timeout(Duration::MAX);
    let is_meant = |name: &str| peer.is_none_or(|peer| peer == name);
    for each in links::all(db)?.iter().filter(|each| each.peer.as_deref().is_some_and(is_meant)) {
        link(db, each)?;
    }
    for reader in own.readers.iter().filter(|reader| is_meant(reader)) {
        slot::remove(db, &link_name(&own.group, &own.name, reader), interrupt)?;
    }
    if let Some(peer) = peer {
        return record::forget(db, peer);
    }
    stamped::all(db)?.into_keys().try_for_each(|oid| unstamp(db, oid, interrupt))?;
    db.transaction(record::remove)
}

/// Dropping a trigger locks out even readers, and they queue behind the request. So it never waits for long.
fn unstamp(db: &mut Db, oid: u32, interrupt: &Interrupt) -> Result<()> {
    let mut has_told = false;
    loop {
        let attempt =
            |db: &mut Db| db.execute("SET LOCAL lock_timeout = 200").and_then(|_| stamps::stop(db, oid));
        match db.transaction(attempt) {
            Err(error) if error.has_code(sqlstate::LOCK_NOT_AVAILABLE) => {}
            outcome => return outcome,
        }
        if !std::mem::replace(&mut has_told, true) {
            let name: String = db.value("SELECT $1::oid::regclass::text", &[&oid.to_string()])?;
            tracing::info!("waiting for the transactions that use {}", printable(&name));
        }
        interrupt.sleep(LOCK_PAUSE)?;
    }
}
