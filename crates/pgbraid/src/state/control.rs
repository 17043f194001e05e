//! What an operator asks of the daemon. Orders go through the target, so they work from any machine.

use std::time::Duration;

use pgbraid_core::Lsn;
use pgbraid_core::text::array;
use pgbraid_pq::Interrupt;
use serde::Deserialize;

use super::settings::Settings;
use super::{Subscription, ownership, status};
use crate::pg::{Db, Result};

const POLL: Duration = Duration::from_millis(10);
/// The advisory lock that makes the hold on subscription `$1` count.
const HOLD_LOCK: &str = "hashtextextended('pgbraid hold ' || $1, 0)";

#[derive(Debug, Clone, Default, PartialEq, Eq, Deserialize)]
pub struct Control {
    pub number: i64,
    pub settings: Settings,
    pub paused: bool,
    pub hold: Option<Lsn>,
}

/// The orders for the daemon that has this token and epoch, if the subscription is still its own.
pub fn read(db: &mut Db, Subscription { name, token, epoch, .. }: &Subscription) -> Result<Option<Control>> {
    let sql = "SELECT orders AS number, settings, paused,
                      CASE WHEN hold_lsn IS NULL THEN NULL
                           WHEN NOT pg_try_advisory_xact_lock_shared(hashtextextended('pgbraid hold ' || name, 0)) THEN hold_lsn
                      END AS hold
               FROM pgbraid.subscription WHERE name = $1 AND token = $2 AND epoch = $3";
    db.row(sql, &[name, token, &epoch.to_string()])
}

/// Makes the assignment, in which `$2` is the value, and returns the order's number.
fn give(db: &mut Db, name: &str, assignment: &str, value: &str) -> Result<i64> {
    let sql = format!(
        "UPDATE pgbraid.subscription SET {assignment}, orders = orders + 1 WHERE name = $1 RETURNING orders"
    );
    db.value(&sql, &[name, value])
}

pub fn set(db: &mut Db, name: &str, settings: &Settings) -> Result<i64> {
    give(db, name, "settings = settings || $2::jsonb", &serde_json::json!(settings).to_string())
}

pub fn set_paused(db: &mut Db, name: &str, paused: bool) -> Result<i64> {
    give(db, name, "paused = $2", &paused.to_string())
}

/// Holds apply at `position` for as long as this session lasts, and returns the order's number.
///
/// It returns `None` while another session has a hold.
pub fn try_hold(db: &mut Db, name: &str, position: Lsn) -> Result<Option<i64>> {
    let is_ours = db.value(&format!("SELECT pg_try_advisory_lock({HOLD_LOCK})"), &[name])?;
    if is_ours { give(db, name, "hold_lsn = $2", &position.to_string()).map(Some) } else { Ok(None) }
}

pub fn move_hold(db: &mut Db, name: &str, position: Lsn) -> Result<()> {
    let sql = "UPDATE pgbraid.subscription SET hold_lsn = $2 WHERE name = $1 AND hold_lsn <> $2";
    db.query(sql, &[name, &position.to_string()]).map(drop)
}

/// Ends this session's hold. A position that cannot be cleared at once is void without the lock.
pub fn release_hold(db: &mut Db, name: &str) -> Result<()> {
    let sql = "UPDATE pgbraid.subscription SET hold_lsn = NULL
               WHERE name = (SELECT name FROM pgbraid.subscription WHERE name = $1 FOR NO KEY UPDATE SKIP LOCKED)";
    db.query(sql, &[name])?;
    db.query(&format!("SELECT pg_advisory_unlock({HOLD_LOCK})"), &[name]).map(drop)
}

pub fn max_writers(db: &mut Db, name: &str) -> Result<usize> {
    db.value("SELECT max_writers FROM pgbraid.subscription WHERE name = $1", &[name])
}

/// Records a daemon's cap on writers, and forgets the settings that its command line gives.
pub fn take_command_line(db: &mut Db, name: &str, max_writers: usize, explicit: &[&str]) -> Result<()> {
    let sql =
        "UPDATE pgbraid.subscription SET max_writers = $2, settings = settings - $3::text[] WHERE name = $1";
    db.query(sql, &[name, &max_writers.to_string(), &array(explicit)]).map(drop)
}

/// Waits until the daemon has carried an order out, and says whether there is a daemon.
pub fn wait_for_ack(db: &mut Db, name: &str, number: i64, interrupt: &Interrupt) -> Result<bool> {
    while ownership::is_locked(db, name)? {
        if status::load(db, name)?.is_some_and(|status| status.report.obeyed >= number) {
            return Ok(true);
        }
        interrupt.sleep(POLL)?;
    }
    Ok(false)
}
