//! Finds, copies, peeks at, advances and drops replication slots.

use std::ops::Range;
use std::time::{Duration, Instant};

use pgbraid_core::restart::{ORIGIN_FILTER, Resent, Slot};
use pgbraid_core::text::{ident, join, literal};
use pgbraid_core::{Lsn, Problem};
use pgbraid_pq::Interrupt;

use crate::catalog::publication;
use crate::pg::{Db, Error, Kind, Result, sqlstate, wait};
use crate::state::Subscription;

/// How long a walsender gets to notice that its client has gone.
const RELEASE_TIME: Duration = Duration::from_secs(5);

pub fn find(db: &mut Db, name: &str) -> Result<Option<Slot>> {
    // The columns that report invalidation differ by version.
    let sql =
        "SELECT coalesce(plugin = 'pgoutput' AND database = current_database(), false) AS fits, two_phase,
                      coalesce(wal_status = 'lost' OR to_jsonb(s) ->> 'invalidation_reason' IS NOT NULL
                               OR to_jsonb(s) ->> 'conflicting' = 'true', false) AS invalidated,
                      active_pid, confirmed_flush_lsn AS confirmed
               FROM pg_replication_slots s WHERE slot_name = $1";
    db.row(sql, &[name])
}

/// Makes a permanent copy of a slot. The copy does not decode two-phase commits.
pub fn copy(db: &mut Db, original: &str, name: &str) -> Result<()> {
    let sql = "SELECT pg_copy_logical_replication_slot($1, $2, false)";
    db.query(sql, &[original, name]).map(drop).map_err(creation_failed)
}

/// Makes a slot send each prepared transaction whole at its commit, even one that it has already sent as prepared.
///
/// No command does that before PostgreSQL 18, so the slot is replaced by a copy. If an earlier call was interrupted,
/// the copy is found under the name `spare`.
pub fn end_two_phase(db: &mut Db, name: &str, spare: &str, interrupt: &Interrupt) -> Result<()> {
    if find(db, name)?.is_some_and(|slot| slot.fits && slot.two_phase && !slot.invalidated) {
        remove(db, spare, interrupt)?;
        copy(db, name, spare)?;
        remove(db, name, interrupt)?;
    }
    if find(db, spare)?.is_some() {
        if find(db, name)?.is_none() {
            copy(db, spare, name)?;
        }
        remove(db, spare, interrupt)?;
    }
    Ok(())
}

/// Terminates the walsender `pid` if it still reads the slot for `application_name`, and waits until the slot is free.
///
/// The signal is repeated, because a walsender blocks while it sends the FATAL message to a client that does not read.
pub fn terminate_reader(
    db: &mut Db,
    name: &str,
    pid: i32,
    application_name: &str,
    interrupt: &Interrupt,
) -> Result<()> {
    let sql =
        "SELECT pg_terminate_backend(pid) FROM pg_replication_slots JOIN pg_stat_activity ON pid = active_pid
               WHERE slot_name = $1 AND pid = $2::int AND application_name = left($3, 63)";
    retry_while_in_use(interrupt, || match db.query(sql, &[name, &pid.to_string(), application_name]) {
        Ok(rows) if !rows.is_empty() => {
            let problem =
                Problem::new(format!("process {pid} on the source has not released slot \"{name}\""));
            Err(Kind::Transient.because(problem).with_code(sqlstate::OBJECT_IN_USE))
        }
        // Another role's walsender cannot be terminated, but it exits at `wal_sender_timeout`.
        Err(error) if error.has_code(sqlstate::INSUFFICIENT_PRIVILEGE) => Ok(()),
        outcome => outcome.map(drop),
    })
}

/// Lets the source's standbys synchronize the slot, from PostgreSQL 17 on. It needs a replication connection.
pub fn enable_failover(replication: &mut Db, name: &str, interrupt: &Interrupt) -> Result<()> {
    let lacks = format!(
        "SELECT FROM pg_replication_slots WHERE slot_name = {} AND NOT failover AND NOT pg_is_in_recovery()",
        literal(name)
    );
    if replication.version() >= 170_000 && !replication.execute(&lacks)?.is_empty() {
        retry_while_in_use(interrupt, || {
            replication.execute(&format!("ALTER_REPLICATION_SLOT {} (FAILOVER true)", ident(name)))
        })?;
    }
    Ok(())
}

pub(super) fn creation_failed(error: Error) -> Error {
    let hint = "pgbraid needs two free slots to start a copy, and one to end two-phase decoding.";
    error.context("cannot create a replication slot").hint_for(sqlstate::CONFIGURATION_LIMIT_EXCEEDED, hint)
}

/// Drops the slot if it exists.
pub fn remove(db: &mut Db, name: &str, interrupt: &Interrupt) -> Result<()> {
    let sql = "SELECT pg_drop_replication_slot(slot_name) FROM pg_replication_slots WHERE slot_name = $1";
    retry_while_in_use(interrupt, || db.query(sql, &[name]).map(drop))
}

/// Advances the slot to `lsn`, unless it is there already.
pub fn advance(db: &mut Db, name: &str, lsn: Lsn, interrupt: &Interrupt) -> Result<()> {
    let sql = "SELECT pg_replication_slot_advance(slot_name, $2) FROM pg_replication_slots \
               WHERE slot_name = $1 AND confirmed_flush_lsn < $2";
    retry_while_in_use(interrupt, || db.query(sql, &[name, &lsn.to_string()]).map(drop))
}

/// Repeats a call for a while, as long as it fails because the slot is in use.
pub fn retry_while_in_use<T>(interrupt: &Interrupt, call: impl FnMut() -> Result<T>) -> Result<T> {
    let started = Instant::now();
    let is_retried =
        |error: &Error| error.has_code(sqlstate::OBJECT_IN_USE) && started.elapsed() < RELEASE_TIME;
    let pauses = wait::backoff(Duration::from_millis(5), Duration::from_millis(500));
    wait::retry(interrupt, pauses, is_retried, call)
}

/// Reads these commits from the subscription's slot again, without advancing it.
pub(super) fn resent(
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
            .map_err(creation_failed)?;
    }
    let publications = join(subscription.publications.iter().map(|name| ident(name)));
    let (from, to) = (commits.start.to_string(), commits.end.to_string());
    // The commit of a group's link has no origin, so only the server can tell that its changes have one.
    let options =
        if subscription.is_local_only && db.version() >= ORIGIN_FILTER { "{origin, none}" } else { "{}" };
    let values = [copy.as_deref().unwrap_or(&subscription.slot), &publications, &from, &to, options];
    match retry_while_in_use(interrupt, || db.rows(include_str!("history.sql"), &values)) {
        Ok(resent) => copy.map_or(Ok(()), |copy| remove(db, &copy, interrupt)).map(|()| resent),
        Err(error) if error.has_code(sqlstate::UNDEFINED_OBJECT) => {
            Err(publication::missing_in_stream(error))
        }
        Err(error) => Err(error),
    }
}
