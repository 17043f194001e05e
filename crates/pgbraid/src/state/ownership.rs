//! Makes sure that only one daemon, and one set of writers, changes a subscription's tables.
//!
//! An advisory lock elects the daemon, but a daemon can lose that lock without noticing. The guarantee comes from
//! the epoch, which each writing transaction checks before it commits. Writers also share an advisory lock, by
//! which the next daemon finds and terminates them.

use std::time::Duration;

use pgbraid_core::apply::Resume;
use pgbraid_core::{Lsn, Problem};
use pgbraid_pq::Interrupt;
use serde::Deserialize;

use super::{SlotKind, Subscription, prepared};
use crate::pg::{Db, Error, Kind, Lock, Result, sqlstate, wait};

/// The process that sets up a node of a group holds [`Lock::Owner`] under this name.
pub const NODE: &str = "the node";

fn writer_sessions(subscription: &str, slot: SlotKind) -> Lock<'_> {
    Lock::WriterSessions { subscription, lane: slot.word() }
}

/// Marks a session that changes the state. If its daemon freezes, the next one must end it to free its row locks.
pub fn mark_control_session(db: &mut Db, name: &str) -> Result<()> {
    Lock::ControlSessions(name).share(db)
}

/// Marks a session that writes rows. Copy workers count as writers of the tablesync slot.
pub fn mark_writer_session(db: &mut Db, name: &str, slot: SlotKind) -> Result<()> {
    writer_sessions(name, slot).share(db)
}

/// Terminates a slot's writers, which releases their locks and rolls back their work.
pub fn terminate_writers(db: &mut Db, name: &str, slot: SlotKind) -> Result<()> {
    terminate_holders(db, writer_sessions(name, slot))
}

fn terminate_holders(db: &mut Db, lock: Lock<'_>) -> Result<()> {
    match db.execute(&format!("SELECT pg_terminate_backend(pid) {}", lock.holders())) {
        // Another role's sessions cannot be terminated. The epoch still keeps them from committing.
        Err(error) if error.has_code(sqlstate::INSUFFICIENT_PRIVILEGE) => Ok(()),
        outcome => outcome.map(drop),
    }
}

/// Waits until the apply slot's earlier writers are gone. Raise the epoch first, so that none can come back.
///
/// The epoch alone does not stop a PREPARE TRANSACTION, because that must not lock the progress row.
pub fn wait_for_writers_to_exit(db: &mut Db, name: &str) -> Result<()> {
    terminate_writers(db, name, SlotKind::Apply)?;
    writer_sessions(name, SlotKind::Apply).take_for_transaction(db)
}

/// Like [`wait_for_writers_to_exit`], for a session that is not the daemon's. It must not take the writers' lock, because
/// the daemon terminates whoever holds that.
pub fn evict_writers(db: &mut Db, name: &str) -> Result<()> {
    wait::until(&Interrupt::default(), wait::growing(Duration::from_millis(1)), || {
        terminate_writers(db, name, SlotKind::Apply)?;
        Ok((!writer_sessions(name, SlotKind::Apply).is_held_by_another(db)?).then_some(()))
    })
}

/// Takes the subscription from any earlier daemon, and returns the new epoch.
pub fn take_over(db: &mut Db, name: &str) -> Result<i64> {
    terminate_holders(db, Lock::ControlSessions(name))?;
    terminate_writers(db, name, SlotKind::Apply)?;
    terminate_writers(db, name, SlotKind::TableSync)?;
    db.transaction(|db| {
        let sql = "UPDATE pgbraid.subscription SET epoch = epoch + 1 WHERE name = $1 RETURNING epoch";
        let epoch = db.value(sql, &[name])?;
        db.query("UPDATE pgbraid.progress SET epoch = epoch + 1 WHERE subscription = $1", &[name])?;
        Ok(epoch)
    })
}

/// Fails if another daemon has taken over. Otherwise a takeover has to wait until the transaction ends.
pub fn assert_owner(db: &mut Db, Subscription { name, token, epoch, .. }: &Subscription) -> Result<()> {
    let sql = "SELECT FROM pgbraid.subscription WHERE name = $1 AND token = $2 AND epoch = $3 FOR SHARE";
    if db.query(sql, &[name, token, &epoch.to_string()])?.is_empty() { Err(superseded()) } else { Ok(()) }
}

/// Terminates the copy workers of an earlier attempt, and waits for any commit that they have begun.
pub fn terminate_copy_workers(db: &mut Db, subscription: &Subscription) -> Result<()> {
    assert_owner(db, subscription)?;
    terminate_writers(db, &subscription.name, SlotKind::TableSync)?;
    let sql = "SELECT FROM pgbraid.subscription WHERE name = $1 FOR NO KEY UPDATE";
    db.query(sql, &[&subscription.name]).map(drop)
}

pub fn superseded() -> Error {
    let problem = Problem::new("the subscription's state on the target was changed by someone else");
    Kind::Transient.because(problem)
}

/// A slot's progress row as [`claim`] found it. Only writers that have this `epoch` can update the row.
#[derive(Debug, Clone, Copy, Deserialize)]
pub struct ProgressEpoch {
    pub lsn: Lsn,
    /// The slot may have been confirmed up to here, because the WAL from `lsn` to here has nothing for the target.
    pub allowed: Lsn,
    pub epoch: i64,
    /// The walsender of the last stream, unless the target's cluster, timeline or database has changed since.
    pub walsender: Option<i32>,
    pub resume: Option<Resume>,
}

/// Raises the epoch of a slot's progress row, so that its earlier writers cannot commit.
///
/// The update waits for a commit that has already begun, and its own commit waits for the disk.
/// So the LSN that it returns is final and durable.
pub fn claim(db: &mut Db, subscription: &Subscription, slot: SlotKind) -> Result<ProgressEpoch> {
    assert_owner(db, subscription)?;
    terminate_writers(db, &subscription.name, slot)?;
    let sql = "UPDATE pgbraid.progress
               SET epoch = epoch + 1, target = here, allowed = greatest(allowed, lsn), walsender = CASE WHEN target = here THEN walsender END
               FROM (SELECT concat_ws('/', system_identifier, left(pg_walfile_name(pg_current_wal_lsn()), 8), oid) AS here
                     FROM pg_control_system(), pg_database WHERE datname = current_database()) now
               WHERE subscription = $1 AND lane = $2 RETURNING lsn, allowed, epoch, walsender,
                 CASE WHEN lsn < resume_until THEN json_build_object('from', resume_from, 'until', resume_until) END AS resume";
    let mut epoch: ProgressEpoch = db.transaction(|db| {
        assert_owner(db, subscription)?;
        // An out-of-order commit holds only FOR KEY SHARE, which the update alone would not wait for.
        let lock = "SELECT FROM pgbraid.progress WHERE subscription = $1 AND lane = $2 FOR UPDATE";
        db.query(lock, &[&subscription.name, slot.word()])?;
        db.row(sql, &[&subscription.name, slot.word()])?.ok_or_else(superseded)
    })?;
    if slot == SlotKind::Apply && subscription.two_phase_at.is_some() {
        wait_for_writers_to_exit(db, &subscription.name)?;
        prepared::recover(db, subscription, &mut epoch)?;
    }
    Ok(epoch)
}

impl ProgressEpoch {
    pub fn note_walsender(&self, db: &mut Db, name: &str, slot: SlotKind, pid: i32) -> Result<()> {
        let sql =
            "UPDATE pgbraid.progress SET walsender = $4 WHERE subscription = $1 AND lane = $2 AND epoch = $3";
        db.query(sql, &[name, slot.word(), &self.epoch.to_string(), &pid.to_string()]).map(drop)
    }

    /// Advances the row to `lsn`. The target must already have every change that commits before it.
    pub fn move_to(&mut self, db: &mut Db, name: &str, slot: SlotKind, lsn: Lsn) -> Result<()> {
        if lsn > self.lsn {
            let sql = "UPDATE pgbraid.progress SET lsn = $4, quiet_from = $4 WHERE subscription = $1 AND lane = $2 AND epoch = $3";
            let updated = db.query(sql, &[name, slot.word(), &self.epoch.to_string(), &lsn.to_string()])?;
            if updated.affected() != Some(1) {
                return Err(superseded());
            }
            (self.lsn, self.allowed) = (lsn, self.allowed.max(lsn));
        }
        Ok(())
    }
}
