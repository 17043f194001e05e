//! Replication origins, which mark pgbraid's writes so that `origin = none` leaves them out.
//!
//! They are not used to track progress, because a rollback advances an origin's LSN too. An origin serves one session
//! at a time, so each session takes the first free origin of its subscription.

use pgbraid_core::statement::PEER_SETTING;

use super::Subscription;
use super::settings::MAX_CONNECTIONS;
use crate::pg::{Db, Lock, Result, sqlstate};

const MAX_ORIGINS: usize = 4 * MAX_CONNECTIONS;

/// Marks this session's later writes with their node, in a group, and with an origin, under `--origin none`.
pub fn mark_session(db: &mut Db, subscription: &Subscription) -> Result<()> {
    if let Some(peer) = &subscription.peer {
        db.set(&[(PEER_SETTING, peer)])?;
    }
    if subscription.is_local_only {
        take_free(db, &subscription.token)
            .map_err(|error| error.context("cannot take a replication origin"))?;
    }
    Ok(())
}

fn take_free(db: &mut Db, token: &str) -> Result<()> {
    let mut number = 0;
    loop {
        let name = format!("pgbraid_{token}_{number}");
        create(db, &name)?;
        match db.query("SELECT pg_replication_origin_session_setup($1)", &[&name]) {
            Err(error) if error.has_code(sqlstate::OBJECT_IN_USE) && number < MAX_ORIGINS => number += 1,
            outcome => return outcome.map(drop),
        }
    }
}

/// The lock needs its own statement, because PostgreSQL evaluates a constant `WHERE` condition before the `FROM` list.
fn create(db: &mut Db, name: &str) -> Result<()> {
    db.transaction(|db| {
        Lock::Origins.take_for_transaction(db)?;
        let sql = "SELECT pg_replication_origin_create($1) WHERE pg_replication_origin_oid($1) IS NULL";
        db.query(sql, &[name]).map(drop)
    })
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
