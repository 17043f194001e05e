//! Reads again the commits between the slot's position and the target's, without moving the slot.

use pgbraid_core::Lsn;
use pgbraid_core::continuity::{Resent, Slot};
use pgbraid_core::sql::{ident, join};
use pgbraid_pq::Interrupt;

use super::{publication, slot};
use crate::db::Db;
use crate::error::Result;

/// Which commits to read.
pub struct Request<'a> {
    pub slot_name: &'a str,
    pub slot: &'a Slot,
    pub publications: &'a [String],
    pub commits: std::ops::Range<Lsn>,
}

pub fn resent(db: &mut Db, request: &Request<'_>, interrupt: &Interrupt) -> Result<Vec<Resent>> {
    // A copy of a slot sends a prepared transaction like any other, at its commit.
    let copy = request.slot.two_phase.then(|| format!("pgbraid_history_{:016x}", fastrand::u64(..)));
    if let Some(copy) = &copy {
        db.query("SELECT pg_copy_logical_replication_slot($1, $2, true)", &[request.slot_name, copy])
            .map_err(slot::creation_failed)?;
    }
    let publications = join(request.publications.iter().map(|name| ident(name)));
    let (from, to) = (request.commits.start.to_string(), request.commits.end.to_string());
    let values = [copy.as_deref().unwrap_or(request.slot_name), &publications, &from, &to];
    let resent = slot::once_released(interrupt, || db.rows(include_str!("history.sql"), &values)).map_err(
        |error| if error.has_code("42704") { publication::missing_in_stream(error) } else { error },
    )?;
    copy.map_or(Ok(()), |copy| slot::remove(db, &copy, interrupt)).map(|()| resent)
}
