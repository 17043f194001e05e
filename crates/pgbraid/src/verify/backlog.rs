//! Finds the tables that have changes on their way, when no daemon is applying them.
//!
//! A temporary copy of the subscription's slot is decoded on the source, so the slot itself stays
//! free for a daemon. The stream describes each table before its first change, and no other.

use std::ops::Range;

use hashbrown::HashSet;
use pgbraid_core::Lsn;
use pgbraid_core::text::{ident, printable};

use super::session::Session;
use crate::pg::{Db, Kind, Result, Side};
use crate::state::Subscription;

/// The source keeps what it decodes in a temporary file, so these bound the WAL, and the time of each
/// statement. All of them must end before the hold's lease does.
const LONGEST: (u64, &str) = (1 << 30, "5s");

/// The source OIDs of the tables that transactions committed in this stretch change, if that can be told.
pub fn tables(session: &Session, stretch: Range<Lsn>) -> Result<Option<HashSet<u32>>> {
    if stretch.end.0 - stretch.start.0 > LONGEST.0 {
        return Ok(None);
    }
    let db = &mut session.servers().connect(Side::Source, &session.stop)?;
    match decode(db, &session.subscription, stretch) {
        Err(error) if error.kind != Kind::Interrupted => {
            tracing::warn!(
                "cannot tell which changes the target lacks: {}",
                printable(&error.problem.message)
            );
            Ok(None)
        }
        outcome => outcome.map(Some),
    }
}

fn decode(db: &mut Db, subscription: &Subscription, stretch: Range<Lsn>) -> Result<HashSet<u32>> {
    let copy = format!("pgbraid_verify_{:016x}", fastrand::u64(..));
    let publications: Vec<String> = subscription.publications.iter().map(|name| ident(name)).collect();
    db.set(&[("statement_timeout", LONGEST.1), ("lock_timeout", "0")])?;
    db.query("SELECT pg_copy_logical_replication_slot($1, $2, true)", &[&subscription.slot, &copy])?;
    let sql = "SELECT pg_replication_slot_advance(slot_name, $2) FROM pg_replication_slots
               WHERE slot_name = $1 AND confirmed_flush_lsn < $2";
    db.query(sql, &[&copy, &stretch.start.to_string()])?;
    let sql = "SELECT DISTINCT ('x' || encode(substr(data, 2, 4), 'hex'))::bit(32)::int8
               FROM pg_logical_slot_peek_binary_changes($1, $2, NULL, 'proto_version', '1', 'publication_names', $3)
               WHERE get_byte(data, 0) = ascii('R')";
    Ok(db.column(sql, &[&copy, &stretch.end.to_string(), &publications.join(",")])?.into_iter().collect())
}
