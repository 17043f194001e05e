//! Reads again the commits between the slot's position and the target's, without moving the slot.

use pgbraid_core::Lsn;
use pgbraid_core::restart::{Resent, Slot};
use pgbraid_core::text::{ident, join};
use pgbraid_pq::Interrupt;

use super::slot;
use crate::catalog::publication;
use crate::pg::sqlstate;
use crate::pg::{Db, Result};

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
    let resent = slot::retry_while_in_use(interrupt, || db.rows(include_str!("history.sql"), &values))
        .map_err(|error| {
            if error.has_code(sqlstate::UNDEFINED_OBJECT) {
                publication::missing_in_stream(error)
            } else {
                error
            }
        })?;
    copy.map_or(Ok(()), |copy| slot::remove(db, &copy, interrupt)).map(|()| resent)
}
