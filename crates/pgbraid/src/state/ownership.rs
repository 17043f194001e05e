//! Makes sure that only one daemon, and one set of writers, changes a subscription's tables.
//!
//! An advisory lock elects the daemon. It is only a courtesy: a daemon can lose it without knowing.
//! The guarantee is the epoch, which each writing transaction checks before it commits. Writers
//! also hold a shared lock, by which a successor finds and ends them.

use pgbraid_core::{Lsn, Problem};
use serde::Deserialize;

use super::{SlotKind, Subscription, prepared};
use crate::pg::sqlstate;
use crate::pg::{Db, Error, Kind, Result};

/// What stands for a subscription's name in the lock of whoever sets up a node of a group.
pub const NODE: &str = "the node";

fn crew(name: &str, lane: SlotKind) -> String {
    format!("pgbraid {} crew {name}", lane.word())
}

fn staff(name: &str) -> String {
    format!("pgbraid staff {name}")
}

/// Takes the subscription's lock for this session, unless another has it.
pub fn try_lock(db: &mut Db, name: &str) -> Result<bool> {
    db.value("SELECT pg_try_advisory_lock(hashtextextended('pgbraid owner ' || $1, 0))", &[name])
}

/// The same until the transaction ends.
pub fn try_lock_briefly(db: &mut Db, name: &str) -> Result<bool> {
    db.value("SELECT pg_try_advisory_xact_lock(hashtextextended('pgbraid owner ' || $1, 0))", &[name])
}

/// The sessions that hold the advisory lock whose name is `$1`.
const HOLDERS: &str =
    "FROM pg_locks WHERE locktype = 'advisory' AND objsubid = 1 AND granted AND pid <> pg_backend_pid()
                 AND database = (SELECT oid FROM pg_database WHERE datname = current_database())
                 AND (classid::int8 << 32 | objid::int8) = hashtextextended($1, 0)";

/// Whether another session has the subscription's lock.
pub fn is_locked(db: &mut Db, name: &str) -> Result<bool> {
    db.value(&format!("SELECT EXISTS (SELECT {HOLDERS})"), &[&format!("pgbraid owner {name}")])
}

/// Marks this session as one that changes the state for the daemon. If that freezes, it may hold row locks.
pub fn mark_control_session(db: &mut Db, name: &str) -> Result<()> {
    join(db, &staff(name))
}

/// Marks this session as one that writes for a lane. Copy workers count as the helper's.
pub fn mark_writer_session(db: &mut Db, name: &str, lane: SlotKind) -> Result<()> {
    join(db, &crew(name, lane))
}

fn join(db: &mut Db, lock: &str) -> Result<()> {
    db.query("SELECT pg_advisory_lock_shared(hashtextextended($1, 0))", &[lock]).map(drop)
}

/// Ends the sessions that write for a lane, so that their locks and unfinished work go.
pub fn terminate_writers(db: &mut Db, name: &str, lane: SlotKind) -> Result<()> {
    dismiss(db, &crew(name, lane))
}

fn dismiss(db: &mut Db, lock: &str) -> Result<()> {
    match db.query(&format!("SELECT pg_terminate_backend(pid) {HOLDERS}"), &[lock]) {
        // Another role's sessions cannot be ended. The epoch still keeps them from committing.
        Err(error) if error.has_code(sqlstate::INSUFFICIENT_PRIVILEGE) => Ok(()),
        outcome => outcome.map(drop),
    }
}

/// Waits until the main lane's earlier writers are gone. Raise the epoch first, so that none can come back.
///
/// The epoch alone is not enough for PREPARE TRANSACTION, which must not lock the progress row.
pub fn wait_for_writers_to_exit(db: &mut Db, name: &str) -> Result<()> {
    terminate_writers(db, name, SlotKind::Apply)?;
    db.query("SELECT pg_advisory_xact_lock(hashtextextended($1, 0))", &[&crew(name, SlotKind::Apply)])
        .map(drop)
}

/// Takes the subscription from any earlier daemon, and returns the new epoch.
pub fn take_over(db: &mut Db, name: &str) -> Result<i64> {
    for lock in [staff(name), crew(name, SlotKind::Apply), crew(name, SlotKind::TableSync)] {
        dismiss(db, &lock)?;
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
    terminate_writers(db, &subscription.name, SlotKind::TableSync)?;
    db.query("SELECT FROM pgbraid.subscription WHERE name = $1 FOR NO KEY UPDATE", &[&subscription.name])
        .map(drop)
}

pub fn superseded() -> Error {
    Kind::Transient
        .because(Problem::new("the subscription's state on the target was changed by someone else"))
}

/// The right to move a lane's progress row.
#[derive(Debug, Clone, Copy, Deserialize)]
pub struct ProgressEpoch {
    pub lsn: Lsn,
    /// The slot may have been confirmed up to here, since nothing in between is for the target.
    pub allowed: Lsn,
    pub epoch: i64,
    /// The process that sent the last stream to this very target.
    pub walsender: Option<i32>,
}

/// Fences off the lane's earlier writers.
///
/// The update waits for a commit that is still in flight, and its own commit waits for the disk,
/// so the position that it returns is final and durable.
pub fn claim(db: &mut Db, subscription: &Subscription, lane: SlotKind) -> Result<ProgressEpoch> {
    assert_owner(db, subscription)?;
    terminate_writers(db, &subscription.name, lane)?;
    let sql = "UPDATE pgbraid.progress
               SET epoch = epoch + 1, target = here, allowed = greatest(allowed, lsn), walsender = CASE WHEN target = here THEN walsender END
               FROM (SELECT concat_ws('/', system_identifier, left(pg_walfile_name(pg_current_wal_lsn()), 8), oid) AS here
                     FROM pg_control_system(), pg_database WHERE datname = current_database()) now
               WHERE subscription = $1 AND lane = $2 RETURNING lsn, allowed, epoch, walsender";
    let mut claim: ProgressEpoch = db.transaction(|db| {
        assert_owner(db, subscription)?;
        // A commit out of turn has only a lock that an update does not wait for.
        let lock = "SELECT FROM pgbraid.progress WHERE subscription = $1 AND lane = $2 FOR UPDATE";
        db.query(lock, &[&subscription.name, lane.word()])?;
        db.row(sql, &[&subscription.name, lane.word()])?.ok_or_else(superseded)
    })?;
    if lane == SlotKind::Apply && subscription.two_phase_at.is_some() {
        wait_for_writers_to_exit(db, &subscription.name)?;
        prepared::recover(db, subscription, &mut claim)?;
    }
    Ok(claim)
}

impl ProgressEpoch {
    pub fn note_walsender(&self, db: &mut Db, name: &str, lane: SlotKind, pid: i32) -> Result<()> {
        let sql =
            "UPDATE pgbraid.progress SET walsender = $4 WHERE subscription = $1 AND lane = $2 AND epoch = $3";
        db.query(sql, &[name, lane.word(), &self.epoch.to_string(), &pid.to_string()]).map(drop)
    }

    /// Moves the row on to a position before which the target is known to lack nothing.
    pub fn move_to(&mut self, db: &mut Db, name: &str, lane: SlotKind, position: Lsn) -> Result<()> {
        if position > self.lsn {
            let sql = "UPDATE pgbraid.progress SET lsn = $4, quiet_from = $4 WHERE subscription = $1 AND lane = $2 AND epoch = $3";
            let moved =
                db.query(sql, &[name, lane.word(), &self.epoch.to_string(), &position.to_string()])?;
            moved.affected().filter(|&rows| rows == 1).ok_or_else(superseded)?;
            (self.lsn, self.allowed) = (position, self.allowed.max(position));
        }
        Ok(())
    }
}
