//! Replication origins, which mark pgbraid's writes so that `origin = none` leaves them out.
//!
//! They are not used to track progress, because a rollback advances an origin's LSN too. An origin serves one session
//! at a time, so each session takes the first free origin of its subscription.

use pgbraid_core::Problem;
use pgbraid_core::statement::PEER_SETTING;
use pgbraid_core::text::literal;

use super::settings::MAX_CONNECTIONS;
use super::{Subscription, install};
use crate::pg::{Db, Kind, Lock, Result, sqlstate};

const MAX_ORIGINS: usize = 4 * MAX_CONNECTIONS;

/// Gives a writer its origin again, which it has given up to tell other nodes of its last commit.
pub const TAKE_AGAIN: &str =
    "SELECT pg_replication_origin_session_setup($1) WHERE NOT pg_replication_origin_session_is_setup()";

/// Marks this session's later writes with their node, in a group, and with an origin, under `--origin none`. Returns the
/// origin's name.
pub fn mark_session(db: &mut Db, subscription: &Subscription) -> Result<Option<String>> {
    if let Some(peer) = &subscription.peer {
        db.set(&[(PEER_SETTING, peer)])?;
    }
    let origin = subscription.is_local_only.then(|| take_free(db, &subscription.token)).transpose();
    origin.map_err(|error| error.context("cannot take a replication origin"))
}

/// An advisory lock keeps the origin for this session, also while the session has given it up.
fn take_free(db: &mut Db, token: &str) -> Result<String> {
    for name in (0..MAX_ORIGINS).map(|number| format!("pgbraid_{token}_{number}")) {
        if !Lock::Origin(&name).try_take(db)? {
            continue;
        }
        create(db, &name)?;
        match db.query("SELECT pg_replication_origin_session_setup($1)", &[&name]) {
            // A session that is exiting releases its locks before its origin.
            Err(error) if error.has_code(sqlstate::OBJECT_IN_USE) && !db.connection.is_in_transaction() => {
                Lock::Origin(&name).release(db)?
            }
            outcome => return outcome.map(|_| name),
        }
    }
    Err(Kind::Transient.because(Problem::new("all of them are in use by other sessions")))
}

/// Frees the origin for another session. What this session writes from now on counts as its node's own.
pub fn release(db: &mut Db, name: &str) -> Result<()> {
    db.execute("SELECT pg_replication_origin_session_reset()")?;
    Lock::Origin(name).release(db)
}

/// The lock needs its own statement, because PostgreSQL evaluates a constant `WHERE` condition before the `FROM` list.
fn create(db: &mut Db, name: &str) -> Result<()> {
    let (lock, name) = (Lock::Origins.key(), literal(name));
    db.execute(&format!(
        "SELECT pg_advisory_xact_lock({lock});
         SELECT pg_replication_origin_create({name}) WHERE pg_replication_origin_oid({name}) IS NULL"
    ))
    .map(drop)
}

/// How many origins the server can keep.
pub struct Capacity {
    /// The setting that limits them.
    pub setting: &'static str,
    pub limit: usize,
    /// The origins that are not those of this database's subscriptions.
    pub taken: usize,
}

pub fn capacity(db: &mut Db) -> Result<Capacity> {
    let setting =
        if db.version() >= 180_000 { "max_active_replication_origins" } else { "max_replication_slots" };
    let others = match install::version(db)?.is_some() {
        true => "WHERE split_part(roname, '_', 2) NOT IN (SELECT token FROM pgbraid.subscription)",
        false => "",
    };
    let taken = db.value(&format!("SELECT count(*) FROM pg_replication_origin {others}"), &[])?;
    Ok(Capacity { setting, limit: db.value("SELECT current_setting($1)::int", &[setting])?, taken })
}

/// How many writers a subscription may add to its first `writers`.
///
/// An origin that was used stays taken. So this database's subscriptions share half of the spare ones, and leave the
/// other half to whatever the user sets up next.
pub fn spare(db: &mut Db, writers: usize) -> Result<usize> {
    let Capacity { limit, taken, .. } = capacity(db)?;
    let users: usize =
        db.value("SELECT greatest(count(*), 1) FROM pgbraid.subscription WHERE is_local_only", &[])?;
    Ok(limit.saturating_sub(taken + users * writers) / 2 / users)
}

/// Drops a subscription's origins. Fails with [`sqlstate::OBJECT_IN_USE`] while a session has one of them.
pub fn remove_all(db: &mut Db, name: &str) -> Result<()> {
    let sql = "SELECT roname FROM pg_replication_origin, pgbraid.subscription
               WHERE name = $1 AND starts_with(roname, 'pgbraid_' || token || '_')";
    for origin in db.column::<String>(sql, &[name])? {
        db.query("SELECT pg_replication_origin_drop($1)", &[&origin])?;
    }
    Ok(())
}
