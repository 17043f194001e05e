//! Takes nodes out of a group, and leaves their rows.

use std::time::Duration;

use pgbraid_core::group::admission::Record;
use pgbraid_core::group::link_name;
use pgbraid_pq::Interrupt;

use super::{links, record, stamps};
use crate::db::Db;
use crate::error::Result;
use crate::source::slot;
use crate::target::state::Subscription;
use crate::target::{indexes, ownership};
use crate::teardown;

/// Removes a link's state from its target.
pub(super) fn link(db: &mut Db, link: &Subscription) -> Result<()> {
    ownership::take_over(db, &link.name)?;
    indexes::restore(db, link)?;
    teardown::clear_target(db, &link.name)
}

/// Removes what a node has for one peer, or with none all that it has of the group.
pub fn from_node(db: &mut Db, own: &Record, peer: Option<&str>, interrupt: &Interrupt) -> Result<()> {
    db.connection.set_patience(Duration::MAX);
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
    stamps::all(db)?.into_keys().try_for_each(|oid| stamps::stop(db, oid))?;
    db.transaction(record::remove)
}
