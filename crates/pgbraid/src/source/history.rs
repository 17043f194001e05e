//! Reads again the commits between the slot's confirmed LSN and the target's applied LSN, without advancing the slot.

use std::ops::Range;

use pgbraid_core::Lsn;
use pgbraid_core::restart::{Resent, Slot};
use pgbraid_core::text::{ident, join};
use pgbraid_pq::Interrupt;

use super::slot;
use crate::catalog::publication;
use crate::pg::{Db, Result, sqlstate};
use crate::state::Subscription;

pub fn resent(
    db: &mut Db,
    subscription: &Subscription,
    slot: &Slot,
    commits: Range<Lsn>,
    interrupt: &Interrupt,
) -> Result<Vec<Resent>> {
    // A copy of a slot sends a prepared transaction like any other, at its commit.
    let copy = slot.two_phase.then(|| format!("pgbraid_history_{:016x}", fastrand::u64(..)));
    if let Some(copy) = &copy {
        db.query("SELECT pg_copy_logical_replication_slot($1, $2, true)", &[&subscription.slot, copy])
            .map_err(slot::creation_failed)?;
    }
    let publications = join(subscription.publications.iter().map(|name| ident(name)));
    let (from, to) = (commits.start.to_string(), commits.end.to_string());
    let values = [copy.as_deref().unwrap_or(&subscription.slot), &publications, &from, &to];
    match slot::retry_while_in_use(interrupt, || db.rows(include_str!("history.sql"), &values)) {
        Ok(resent) => copy.map_or(Ok(()), |copy| slot::remove(db, &copy, interrupt)).map(|()| resent),
        Err(error) if error.has_code(sqlstate::UNDEFINED_OBJECT) => {
            Err(publication::missing_in_stream(error))
        }
        Err(error) => Err(error),
    }
}
