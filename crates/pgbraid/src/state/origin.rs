//! Replication origins, which mark pgbraid's writes so that `origin = none` leaves them out.
//!
//! They are labels only: a rollback moves an origin's position too. An origin serves one session at a
//! time, so each session takes the first of its subscription's that is free.

use pgbraid_core::statement::PEER_SETTING;

use super::Subscription;
use super::settings::MOST_CONNECTIONS;
use crate::pg::sqlstate;
use crate::pg::{Db, Result};

/// Marks all that this session writes from now on, as far as the subscription needs that.
pub fn assume(db: &mut Db, subscription: &Subscription) -> Result<()> {
    if let Some(peer) = &subscription.peer {
        db.set(&[(PEER_SETTING, peer)])?;
    }
    if subscription.is_local_only { label(db, &subscription.token) } else { Ok(()) }
}

fn label(db: &mut Db, token: &str) -> Result<()> {
    let mut number = 0;
    loop {
        let name = format!("pgbraid_{token}_{number}");
        let taken = create(db, &name)
            .and_then(|_| db.query("SELECT pg_replication_origin_session_setup($1)", &[&name]));
        match taken {
            Err(error) if error.has_code(sqlstate::OBJECT_IN_USE) && number < 4 * MOST_CONNECTIONS => {
                number += 1
            }
            outcome => {
                return outcome.map(drop).map_err(|error| error.context("cannot take a replication origin"));
            }
        }
    }
}

/// The lock has a statement of its own, since the server tests a constant condition before it reads the `FROM` list.
fn create(db: &mut Db, name: &str) -> Result<()> {
    db.transaction(|db| {
        db.execute("SELECT pg_advisory_xact_lock(hashtextextended('pgbraid origins', 0))")?;
        let sql = "SELECT pg_replication_origin_create($1) WHERE pg_replication_origin_oid($1) IS NULL";
        db.query(sql, &[name]).map(drop)
    })
}

/// Drops a subscription's origins. It fails with SQLSTATE 55006 while a session has one.
pub fn remove_all(db: &mut Db, name: &str) -> Result<()> {
    let sql = "SELECT roname FROM pg_replication_origin, pgbraid.subscription
               WHERE name = $1 AND starts_with(roname, 'pgbraid_' || token || '_')";
    for origin in db.column::<String>(sql, &[name])? {
        db.query("SELECT pg_replication_origin_drop($1)", &[&origin])?;
    }
    Ok(())
}
