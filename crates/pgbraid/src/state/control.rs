//! What the user requests of the daemon: settings, a pause, or a hold.
//!
//! Requests are stored on the target, so they work from any machine. Each one raises a version (the column `orders`),
//! and the daemon acknowledges it by reporting that version in its status.

use std::time::Duration;

use pgbraid_core::Lsn;
use pgbraid_core::text::array;
use pgbraid_pq::Interrupt;
use serde::Deserialize;

use super::settings::Settings;
use super::{Subscription, status};
use crate::pg::{Db, Lock, Result, wait};

const ACK_POLL: Duration = Duration::from_millis(10);

#[derive(Debug, Clone, Default, PartialEq, Eq, Deserialize)]
pub struct Control {
    #[serde(rename = "orders")]
    pub version: i64,
    pub settings: Settings,
    pub paused: bool,
    pub hold: Option<Lsn>,
}

/// The current requests, or `None` if another daemon has taken the subscription over.
pub fn read(db: &mut Db, Subscription { name, token, epoch, .. }: &Subscription) -> Result<Option<Control>> {
    let sql = format!(
        "SELECT orders, settings, paused,
                CASE WHEN hold_lsn IS NULL THEN NULL WHEN NOT pg_try_advisory_xact_lock_shared({}) THEN hold_lsn END AS hold
         FROM pgbraid.subscription WHERE name = $1 AND token = $2 AND epoch = $3",
        Lock::Hold(name).key()
    );
    db.row(&sql, &[name, token, &epoch.to_string()])
}

/// Runs `SET assignment`, in which `$2` is the value, and returns the new version.
fn request(db: &mut Db, name: &str, assignment: &str, value: &str) -> Result<i64> {
    let sql = format!(
        "UPDATE pgbraid.subscription SET {assignment}, orders = orders + 1 WHERE name = $1 RETURNING orders"
    );
    db.value(&sql, &[name, value])
}

pub fn set(db: &mut Db, name: &str, settings: &Settings) -> Result<i64> {
    request(db, name, "settings = settings || $2::jsonb", &serde_json::json!(settings).to_string())
}

pub fn set_paused(db: &mut Db, name: &str, paused: bool) -> Result<i64> {
    request(db, name, "paused = $2", &paused.to_string())
}

/// Holds apply at `lsn` for as long as this session lasts. Returns the new version, or `None` if another session has a
/// hold.
pub fn try_hold(db: &mut Db, name: &str, lsn: Lsn) -> Result<Option<i64>> {
    let is_ours = Lock::Hold(name).try_take(db)?;
    if is_ours { request(db, name, "hold_lsn = $2", &lsn.to_string()).map(Some) } else { Ok(None) }
}

pub fn move_hold(db: &mut Db, name: &str, lsn: Lsn) -> Result<()> {
    let sql = "UPDATE pgbraid.subscription SET hold_lsn = $2 WHERE name = $1 AND hold_lsn <> $2";
    db.query(sql, &[name, &lsn.to_string()]).map(drop)
}

/// Ends this session's hold. It does not wait to clear `hold_lsn`, which has no effect without the advisory lock.
pub fn release_hold(db: &mut Db, name: &str) -> Result<()> {
    let sql = "UPDATE pgbraid.subscription SET hold_lsn = NULL
               WHERE name = (SELECT name FROM pgbraid.subscription WHERE name = $1 FOR NO KEY UPDATE SKIP LOCKED)";
    db.query(sql, &[name])?;
    Lock::Hold(name).release(db)
}

pub fn max_writers(db: &mut Db, name: &str) -> Result<usize> {
    db.value("SELECT max_writers FROM pgbraid.subscription WHERE name = $1", &[name])
}

/// Stores a daemon's `--max-writers`, and deletes the stored settings that its command line gives explicitly.
pub fn store_command_line(db: &mut Db, name: &str, max_writers: usize, explicit: &[&str]) -> Result<()> {
    let sql =
        "UPDATE pgbraid.subscription SET max_writers = $2, settings = settings - $3::text[] WHERE name = $1";
    db.query(sql, &[name, &max_writers.to_string(), &array(explicit)]).map(drop)
}

/// Waits until the daemon has acknowledged `version`. Returns false if no daemon is running.
pub fn wait_for_ack(db: &mut Db, name: &str, version: i64, interrupt: &Interrupt) -> Result<bool> {
    wait::until(interrupt, ACK_POLL, || {
        if !Lock::Owner(name).is_held_by_another(db)? {
            return Ok(Some(false));
        }
        Ok(status::load(db, name)?
            .is_some_and(|status| status.report.acked_version >= version)
            .then_some(true))
    })
}
