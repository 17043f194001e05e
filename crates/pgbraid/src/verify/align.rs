//! Takes a snapshot of each side at one LSN of the stream.
//!
//! Only the creation of a slot gives a source snapshot whose LSN is known, and only afterwards. So apply is first held
//! at an LSN that trails the source, and then exactly at the snapshot's LSN. Correctness does not depend on the hold:
//! the progress row is read in the target's snapshot, and the attempt is repeated if the row has another LSN.

use std::cmp::Ordering;
use std::sync::mpsc::{self, RecvTimeoutError};
use std::time::{Duration, Instant};

use hashbrown::HashSet;
use pgbraid_core::verify::LsnHistory;
use pgbraid_core::{Lsn, Problem};
use pgbraid_pq::Interrupt;
use serde::Deserialize;

use super::session::Session;
use super::unapplied;
use crate::pg::wait::WaitNotice;
use crate::pg::{Db, Kind, Lock, Result, Side, sqlstate, wait};
use crate::source::server;
use crate::source::snapshot::{Exporter, Snapshot};
use crate::state::{self, SlotKind, StartHint, Subscription, control};

const POLL: Duration = Duration::from_millis(2);
const MOVE_HOLD_EVERY: Duration = Duration::from_millis(5);
const SLOW_POLL: Duration = Duration::from_millis(50);
const MOST_ATTEMPTS: u32 = 5;
/// Apply is near enough to be held once it has come within this much WAL of the source, in less than [`NEAR_TIME`].
const NEAR_BYTES: u64 = 16 << 20;
const NEAR_TIME: Duration = Duration::from_secs(1);
/// If `verify` is frozen or cut off for this long, the target ends its session, and with that the hold.
const HOLD_LEASE: &str = "15s";
const RENEW_LEASE_EVERY: Duration = Duration::from_secs(1);

/// Why apply makes no progress.
pub enum Stall {
    Stopped(StartHint),
    Paused,
    Blocked(String),
}

/// An open transaction that keeps a snapshot for other sessions to import.
pub struct ExportedSnapshot {
    pub db: Db,
    pub snapshot: String,
}

/// A snapshot of each side.
pub struct SyncPoint {
    /// The source's snapshot has every transaction that commits before this LSN, and no other.
    pub source_lsn: Lsn,
    /// Likewise for the target's snapshot. It is less than `source_lsn` only if there is a `stall`.
    pub target_lsn: Lsn,
    pub stall: Option<Stall>,
    /// The source OIDs of the tables that have changes between the two LSNs. `None` if that is unknown.
    pending: Option<HashSet<u32>>,
    pub source: ExportedSnapshot,
    pub target: ExportedSnapshot,
}

impl SyncPoint {
    /// Whether the target may lack changes to this table.
    pub fn is_behind(&self, oid: u32) -> bool {
        self.pending.as_ref().is_none_or(|pending| pending.contains(&oid))
    }
}

#[derive(Deserialize)]
struct ApplyStatus {
    progress: Lsn,
    /// A prepared transaction may have committed ahead of the progress row.
    is_finishing: bool,
    /// A batch has committed ahead of the progress row, under relaxed commit order.
    is_overtaken: bool,
    paused: bool,
    error: Option<String>,
    /// The number of the last request that the daemon has acknowledged.
    #[serde(rename = "obeyed")]
    acked: i64,
}

fn apply_status(db: &mut Db, Subscription { name, token, .. }: &Subscription) -> Result<ApplyStatus> {
    let sql = "SELECT p.lsn AS progress, paused, s.report ->> 'trouble' AS error,
                      coalesce((s.report ->> 'obeyed')::int8, 0) AS obeyed,
                      EXISTS (SELECT FROM pgbraid.prepared JOIN pgbraid.witness USING (subscription, xid)
                              WHERE subscription = name) AS is_finishing,
                      EXISTS (SELECT FROM pgbraid.overtaken WHERE subscription = name AND end_lsn > p.lsn) AS is_overtaken
               FROM pgbraid.subscription JOIN pgbraid.progress p ON p.subscription = name AND p.lane = 'main'
               LEFT JOIN pgbraid.status s ON s.subscription = name
               WHERE name = $1 AND token = $2 AND phase = 'following'";
    db.row(sql, &[name, token])?.ok_or_else(|| {
        let problem = Problem::new(format!("subscription \"{name}\" no longer follows its source"))
            .detail("The subscription was dropped or cut over, so differences on the target may be correct.");
        Kind::Refused.because(problem.hint("After cutover --reverse, verify the reverse subscription."))
    })
}

fn poll_apply(session: &mut Session) -> Result<(ApplyStatus, Option<Stall>)> {
    let Session { target_db, subscription, .. } = session;
    let mut status = apply_status(target_db, subscription)?;
    let blocked =
        state::blocked(target_db, &subscription.name)?.into_iter().find(|it| it.slot == SlotKind::Apply);
    let stall = match (Lock::Owner(&subscription.name).is_held_by_another(target_db)?, status.paused) {
        (false, _) => Some(Stall::Stopped(StartHint::read(target_db, &subscription.name, None)?)),
        (true, true) => Some(Stall::Paused),
        (true, false) => blocked.map(|it| it.error).or(status.error.take()).map(Stall::Blocked),
    };
    Ok((status, stall))
}

/// Waits until apply has reached `goal`, or has stalled.
fn wait_for_lsn(session: &mut Session, goal: Lsn, shortest_pause: Duration) -> Result<Option<Stall>> {
    let mut notice = WaitNotice::start();
    wait::until(&session.connector.stop.clone(), wait::growing(shortest_pause), || {
        Ok(match poll_apply(session)? {
            (status, _) if status.progress >= goal => Some(None),
            (_, Some(stall)) => Some(Some(stall)),
            (ApplyStatus { progress, .. }, None) => {
                notice.waiting_for(format_args!("the target, which is at {progress}, to reach {goal}"));
                None
            }
        })
    })
}

/// Waits until the lag is small or stops shrinking. A backlog is applied faster without a hold, and the source need not
/// keep a snapshot meanwhile.
fn wait_for_small_lag(session: &mut Session) -> Result<()> {
    let mut previous = Duration::MAX;
    loop {
        let (started, lsn) = (Instant::now(), server::current_lsn(&mut session.source_db)?);
        wait_for_lsn(session, Lsn(lsn.0.saturating_sub(NEAR_BYTES)), SLOW_POLL)?;
        let took = started.elapsed();
        if took < NEAR_TIME || took >= std::mem::replace(&mut previous, took) {
            return Ok(());
        }
    }
}

/// Takes the snapshots. Apply is held at their LSN until [`release`].
pub fn take(session: &mut Session) -> Result<SyncPoint> {
    let stop = session.connector.stop.clone();
    session.connector.stop = stop.with_timeout(session.connector.options.patience);
    let point = take_before_stop(session);
    session.connector.stop = stop.clone();
    let mut point = point?;
    [&mut point.source, &mut point.target]
        .into_iter()
        .for_each(|it| it.db.connection.interrupt_on(stop.clone()));
    Ok(point)
}

fn take_before_stop(session: &mut Session) -> Result<SyncPoint> {
    let (mut failures, mut notice) = (0, WaitNotice::start());
    let point = wait::until(&session.connector.stop.clone(), SLOW_POLL, || {
        wait_for_small_lag(session)?;
        match attempt(session, failures) {
            Ok(Some(point)) => return Ok(Some(Some(point))),
            Ok(None) => failures += 1,
            // The hold could not be moved, so it is released below.
            Err(error) if error.has_code(sqlstate::LOCK_NOT_AVAILABLE) => {}
            Err(error) => return Err(error),
        }
        release(session)?;
        notice.waiting_for("a moment at which both sides can be read");
        Ok((failures >= MOST_ATTEMPTS).then_some(None))
    })?;
    let problem = Problem::new("cannot read both sides at one LSN of the stream")
        .detail(format!("The target was past the source's snapshot {MOST_ATTEMPTS} times."))
        .hint(format!(
            "Give {} the server that pgbraid run reads from, and not a standby of it.",
            Side::Source.flag()
        ));
    point.ok_or_else(|| Kind::Refused.because(problem))
}

/// Takes a snapshot of the source, and then one of the target that has at least the same changes. Returns `None` if
/// apply has stalled.
pub fn take_unaligned(session: &mut Session) -> Result<Option<SyncPoint>> {
    // The source would have to keep its snapshot for as long as the backlog lasts.
    wait_for_small_lag(session)?;
    let export = |session: &Session, side| {
        let mut db = session.connector.connect(side, &session.connector.stop)?;
        db.execute("BEGIN ISOLATION LEVEL REPEATABLE READ READ ONLY")?;
        export_snapshot(db)
    };
    let (source, lsn) = (export(session, Side::Source)?, server::mark(&mut session.source_db)?);
    if wait_for_lsn(session, lsn, POLL)?.is_some() {
        return Ok(None);
    }
    let target = export(session, Side::Target)?;
    Ok(Some(SyncPoint { source_lsn: lsn, target_lsn: lsn, stall: None, pending: None, source, target }))
}

pub fn release(session: &mut Session) -> Result<()> {
    control::release_hold(&mut session.target_db, &session.subscription.name)?;
    set_lease(&mut session.target_db, "0")
}

/// Keeps the hold's session from timing out while `work` runs on a thread of its own.
pub fn keeping_hold<T: Send>(session: &mut Session, work: impl FnOnce() -> Result<T> + Send) -> Result<T> {
    let (sender, done) = mpsc::channel();
    std::thread::scope(|scope| {
        scope.spawn(move || sender.send(work()).ok());
        loop {
            match done.recv_timeout(RENEW_LEASE_EVERY) {
                Err(RecvTimeoutError::Timeout) => session.target_db.execute("SELECT").map(drop)?,
                outcome => return outcome.expect("a panic ends the process"),
            }
        }
    })
}

fn set_lease(db: &mut Db, time: &str) -> Result<()> {
    db.set(&[("idle_session_timeout", time), ("idle_in_transaction_session_timeout", time)])
}

/// Returns `None` if the target's snapshot cannot be compared with the source's.
fn attempt(session: &mut Session, failures: u32) -> Result<Option<SyncPoint>> {
    let (connector, creating) = (&session.connector, session.connector.stop.child());
    let mut source = connector.connect(Side::Source, &connector.stop)?;
    let mut target = connector.connect(Side::Target, &connector.stop)?;
    let exporter = Exporter::connect(&connector.source, &creating)?;
    hold(session)?;
    let snapshot = create_snapshot(session, exporter, LsnHistory::new(failures), &creating)?;
    let source_lsn = snapshot.lsn;
    control::move_hold(&mut session.target_db, &session.subscription.name, source_lsn)?;
    // Exported again, the snapshot outlives its slot. The slot would keep WAL for as long as the scan takes.
    snapshot.import(&mut source)?;
    let source = export_snapshot(source)?;
    drop(snapshot);

    let stall = wait_for_lsn(session, source_lsn, POLL)?;
    target.execute("BEGIN ISOLATION LEVEL REPEATABLE READ READ ONLY")?;
    let mut target = export_snapshot(target)?;
    let status = apply_status(&mut target.db, &session.subscription)?;
    let target_lsn = status.progress;
    let (pending, stall) = match target_lsn.cmp(&source_lsn) {
        Ordering::Equal if !status.is_finishing && !status.is_overtaken => (Some(HashSet::new()), None),
        Ordering::Less if stall.is_some() => {
            let pending = unapplied::tables(session, target_lsn..source_lsn)?;
            // If a daemon has applied changes meanwhile, the slot no longer had them, and `pending` may lack tables.
            if poll_apply(session)?.0.progress != target_lsn {
                return Ok(None);
            }
            (pending, stall)
        }
        _ => return Ok(None),
    };
    Ok(Some(SyncPoint { source_lsn, target_lsn, stall, pending, source, target }))
}

fn export_snapshot(mut db: Db) -> Result<ExportedSnapshot> {
    Ok(ExportedSnapshot { snapshot: db.value("SELECT pg_export_snapshot()", &[])?, db })
}

/// Takes the hold, and waits until the daemon acknowledges it. All that the daemon has begun to apply then lies before
/// any new snapshot of the source.
fn hold(session: &mut Session) -> Result<()> {
    let (name, stop) = (session.subscription.name.clone(), session.connector.stop.clone());
    let mut notice = WaitNotice::start();
    set_lease(&mut session.target_db, HOLD_LEASE)?;
    let request = wait::until(&stop, SLOW_POLL, || {
        notice.waiting_for("another command to finish using the daemon");
        control::try_hold(&mut session.target_db, &name, server::current_lsn(&mut session.source_db)?)
    })?;
    let mut notice = WaitNotice::start();
    wait::until(&stop, MOVE_HOLD_EVERY, || {
        if !matches!(poll_apply(session)?, (status, None) if status.acked < request) {
            return Ok(Some(()));
        }
        notice.waiting_for("the daemon to answer");
        control::move_hold(&mut session.target_db, &name, server::current_lsn(&mut session.source_db)?)
            .map(|_| None)
    })
}

/// Creates the source's snapshot on another thread, and moves the hold forward meanwhile. `creating` ends that thread.
fn create_snapshot(
    session: &mut Session,
    exporter: Exporter,
    mut history: LsnHistory,
    creating: &Interrupt,
) -> Result<Snapshot> {
    let Session { connector, source_db, target_db, subscription, .. } = session;
    let sql = "SELECT EXISTS (SELECT FROM pg_stat_get_activity($1::int) WHERE wait_event = 'transactionid')";
    let (pid, started, (sender, created)) = (exporter.pid().to_string(), Instant::now(), mpsc::channel());
    let mut follow = || loop {
        match created.recv_timeout(MOVE_HOLD_EVERY) {
            Err(RecvTimeoutError::Timeout) => {}
            snapshot => return snapshot.expect("a panic ends the process"),
        }
        let lsn = server::current_lsn(source_db)?;
        match history.observe(started.elapsed(), lsn, source_db.value(sql, &[&pid])?) {
            Some(lsn) => control::move_hold(target_db, &subscription.name, lsn)?,
            // Keep the session that has the hold from timing out.
            None => target_db.execute("SELECT").map(drop)?,
        }
    };
    std::thread::scope(|scope| {
        scope.spawn(|| sender.send(exporter.export(&connector.source, creating)).ok());
        follow().inspect_err(|_| creating.raise())
    })
}
