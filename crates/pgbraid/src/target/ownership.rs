//! Makes sure that only one daemon, and one set of writers, changes a subscription's tables.
//!
//! An advisory lock elects the daemon. It is only a courtesy: a daemon can lose it without knowing.
//! The guarantee is the epoch, which each writing transaction checks before it commits. Writers
//! also hold a shared lock, by which a successor finds and ends them.

use pgbraid_core::{Lsn, Problem};
use serde::Deserialize;

use super::state::{Lane, Subscription};
use crate::db::Db;
use crate::error::{Error, Kind, Result};

fn crew(name: &str, lane: Lane) -> String {
    format!("pgbraid {} crew {name}", lane.word())
}

/// Takes the subscription's lock for this session, unless another has it.
pub fn try_lock(db: &mut Db, name: &str) -> Result<bool> {
    db.value("SELECT pg_try_advisory_lock(hashtextextended('pgbraid owner ' || $1, 0))", &[name])
}

/// Marks this session as one that writes for a lane. Copy workers count as the helper's.
pub fn join_crew(db: &mut Db, name: &str, lane: Lane) -> Result<()> {
    db.query("SELECT pg_advisory_lock_shared(hashtextextended($1, 0))", &[&crew(name, lane)]).map(drop)
}

/// Ends the sessions that write for a lane, so that their locks and unfinished work go.
pub fn dismiss_crew(db: &mut Db, name: &str, lane: Lane) -> Result<()> {
    let sql = "SELECT pg_terminate_backend(pid) FROM pg_locks
               WHERE locktype = 'advisory' AND objsubid = 1 AND pid <> pg_backend_pid()
                 AND database = (SELECT oid FROM pg_database WHERE datname = current_database())
                 AND (classid::int8 << 32 | objid::int8) = hashtextextended($1, 0)";
    match db.query(sql, &[&crew(name, lane)]) {
        // Another role's sessions cannot be ended. The epoch still keeps them from committing.
        Err(error) if error.has_code("42501") => Ok(()),
        outcome => outcome.map(drop),
    }
}

/// Takes the subscription from any earlier daemon, and returns the new epoch.
pub fn take_over(db: &mut Db, name: &str) -> Result<i64> {
    for lane in [Lane::Main, Lane::Helper] {
        dismiss_crew(db, name, lane)?;
    }
    db.transaction(|db| {
        let epoch = db.value(
            "UPDATE pgbraid.subscription SET epoch = epoch + 1 WHERE name = $1 RETURNING epoch",
            &[name],
        )?;
        db.query("UPDATE pgbraid.progress SET epoch = epoch + 1 WHERE subscription = $1", &[name])?;
        Ok(epoch)
    })
}

/// Fails if another daemon has taken over, and holds off a takeover until the transaction ends.
pub fn assert_owner(db: &mut Db, subscription: &Subscription) -> Result<()> {
    let sql = "SELECT FROM pgbraid.subscription WHERE name = $1 AND token = $2 AND epoch = $3 FOR SHARE";
    match db
        .query(sql, &[&subscription.name, &subscription.token, &subscription.epoch.to_string()])?
        .is_empty()
    {
        true => Err(superseded()),
        false => Ok(()),
    }
}

/// Ends the copy workers of an earlier attempt, and waits for a commit of theirs that is in flight.
pub fn settle_copies(db: &mut Db, subscription: &Subscription) -> Result<()> {
    assert_owner(db, subscription)?;
    dismiss_crew(db, &subscription.name, Lane::Helper)?;
    db.query("SELECT FROM pgbraid.subscription WHERE name = $1 FOR NO KEY UPDATE", &[&subscription.name])
        .map(drop)
}

pub fn superseded() -> Error {
    Kind::Transient
        .because(Problem::new("the subscription's state on the target was changed by someone else"))
}

/// The right to move a lane's progress row.
#[derive(Debug, Clone, Copy, Deserialize)]
pub struct Claim {
    pub lsn: Lsn,
    pub epoch: i64,
}

/// Fences off the lane's earlier writers.
///
/// The update waits for a commit that is still in flight, and its own commit waits for the disk,
/// so the position that it returns is final and durable.
pub fn claim(db: &mut Db, subscription: &Subscription, lane: Lane) -> Result<Claim> {
    assert_owner(db, subscription)?;
    dismiss_crew(db, &subscription.name, lane)?;
    let sql = "UPDATE pgbraid.progress SET epoch = epoch + 1 WHERE subscription = $1 AND lane = $2 RETURNING lsn, epoch";
    db.transaction(|db| {
        assert_owner(db, subscription)?;
        db.row(sql, &[&subscription.name, lane.word()])?.ok_or_else(superseded)
    })
}
