//! Finds the tables that have unapplied changes, when apply has stalled.
//!
//! A temporary copy of the subscription's slot is decoded, so the slot itself stays free for a daemon. pgoutput sends a
//! Relation message before the first change to each table, and for no other table.

use std::ops::Range;

use hashbrown::HashSet;
use pgbraid_core::Lsn;
use pgbraid_core::text::{ident, printable};

use super::session::Session;
use crate::pg::{Db, Kind, Result, Side};
use crate::state::Subscription;

/// The source keeps what it decodes in a temporary file, so no more WAL than this is decoded.
const MOST_WAL_BYTES: u64 = 1 << 30;
/// All statements together must end before the hold's session times out.
const STATEMENT_TIMEOUT: &str = "5s";

/// The source OIDs of the tables that are changed by the transactions that commit in `range`. `None` if that is
/// unknown.
pub fn tables(session: &Session, range: Range<Lsn>) -> Result<Option<HashSet<u32>>> {
    if range.end.0 - range.start.0 > MOST_WAL_BYTES {
        return Ok(None);
    }
    let db = &mut session.connector.connect(Side::Source, &session.connector.stop)?;
    match decode(db, &session.subscription, range) {
        Err(error) if error.kind != Kind::Interrupted => {
            let cause = printable(&error.problem.message);
            tracing::warn!("cannot tell which changes the target lacks: {cause}");
            Ok(None)
        }
        outcome => outcome.map(Some),
    }
}

fn decode(db: &mut Db, subscription: &Subscription, range: Range<Lsn>) -> Result<HashSet<u32>> {
    let copy = format!("pgbraid_verify_{:016x}", fastrand::u64(..));
    let publications: Vec<String> = subscription.publications.iter().map(|name| ident(name)).collect();
    db.set(&[("statement_timeout", STATEMENT_TIMEOUT), ("lock_timeout", "0")])?;
    db.query("SELECT pg_copy_logical_replication_slot($1, $2, true)", &[&subscription.slot, &copy])?;
    let sql = "SELECT pg_replication_slot_advance(slot_name, $2) FROM pg_replication_slots
               WHERE slot_name = $1 AND confirmed_flush_lsn < $2";
    db.query(sql, &[&copy, &range.start.to_string()])?;
    let sql = "SELECT DISTINCT ('x' || encode(substr(data, 2, 4), 'hex'))::bit(32)::int8
               FROM pg_logical_slot_peek_binary_changes($1, $2, NULL, 'proto_version', '1', 'publication_names', $3)
               WHERE get_byte(data, 0) = ascii('R')";
    Ok(db.column(sql, &[&copy, &range.end.to_string(), &publications.join(",")])?.into_iter().collect())
}
