//! The rows of `pgbraid.progress`: for each slot, the LSN up to which its changes are applied.

use pgbraid_core::Lsn;
use pgbraid_core::restart::RecentHistory;
use serde::Deserialize;

use super::{Subscription, unblock};
use crate::pg::{Db, Result};

/// Which of a subscription's two slots is meant. In the state, this is the column `lane`.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Deserialize)]
pub enum SlotKind {
    /// The subscription's own slot.
    #[serde(rename = "main")]
    Apply,
    /// The slot that keeps the changes to tables that are added later, until they have caught up.
    #[serde(rename = "helper")]
    TableSync,
}

impl SlotKind {
    pub fn word(self) -> &'static str {
        if self == Self::Apply { "main" } else { "helper" }
    }
}

/// The applied LSN of the apply slot, or `None` if the subscription has been dropped or cut over.
pub fn progress(db: &mut Db, subscription: &Subscription) -> Result<Option<Lsn>> {
    let sql = "SELECT max(lsn) FROM pgbraid.progress JOIN pgbraid.subscription ON name = subscription
               WHERE name = $1 AND token = $2 AND lane = 'main' AND phase NOT IN ('switched', 'retired')";
    db.value(sql, &[&subscription.name, &subscription.token])
}

pub fn insert_progress(db: &mut Db, name: &str, slot: SlotKind, lsn: Lsn) -> Result<()> {
    // The table has no unique index. So if the slot has a row already, this inserts a NULL `lsn`, which the table
    // refuses.
    let sql = "INSERT INTO pgbraid.progress (subscription, lane, lsn, quiet_from)
               SELECT $1, $2, CASE WHEN count(*) = 0 THEN $3::pg_lsn END, $3::pg_lsn FROM pgbraid.progress WHERE subscription = $1 AND lane = $2";
    db.query(sql, &[name, slot.word(), &lsn.to_string()]).map(drop)
}

/// What the apply slot last passed, or `None` if it has been checked against the WAL since the source's last start.
pub fn unchecked_history(db: &mut Db, name: &str, source_started: &str) -> Result<Option<RecentHistory>> {
    let sql = "SELECT quiet_from, CASE WHEN last_commit_lsn IS NOT NULL
                                       THEN json_build_object('lsn', last_commit_lsn, 'time', last_commit_time) END AS last_commit
               FROM pgbraid.progress WHERE subscription = $1 AND lane = 'main' AND source_started <> $2";
    db.row(sql, &[name, source_started])
}

pub fn set_history_checked(db: &mut Db, name: &str, source_started: &str) -> Result<()> {
    let sql = "UPDATE pgbraid.progress SET source_started = $2 WHERE subscription = $1 AND lane = 'main'";
    db.query(sql, &[name, source_started]).map(drop)
}

pub fn forget_resume(db: &mut Db, name: &str) -> Result<()> {
    let sql = "UPDATE pgbraid.progress SET resume_from = NULL, resume_until = NULL WHERE subscription = $1 AND resume_from IS NOT NULL";
    db.query(sql, &[name]).map(drop)
}

pub fn delete_progress(db: &mut Db, name: &str, slot: SlotKind) -> Result<()> {
    unblock(db, name, slot)?;
    let sql = "DELETE FROM pgbraid.progress WHERE subscription = $1 AND lane = $2";
    db.query(sql, &[name, slot.word()]).map(drop)
}
