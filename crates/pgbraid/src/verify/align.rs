//! Takes a snapshot of each side at one position of the stream.
//!
//! Only the creation of a slot gives a source snapshot whose position is known, and only afterwards.
//! So the daemon is held first, at a position that trails the source, and then exactly at the
//! snapshot's. Nothing rests on the hold having worked: the target's snapshot shows the progress row.

use std::cmp::Ordering;
use std::sync::mpsc::{self, RecvTimeoutError};
use std::time::{Duration, Instant};

use hashbrown::HashSet;
use pgbraid_core::verify::LsnHistory;
use pgbraid_core::{Lsn, Problem};
use pgbraid_pq::Interrupt;
use serde::Deserialize;

use super::backlog;
use super::session::{Session, Wait};
use crate::pg::sqlstate;
use crate::pg::{Db, Kind, Result, Side};
use crate::source::server;
use crate::source::snapshot::{Exporter, Snapshot};
use crate::state::{Subscription, control, ownership};

const POLL: Duration = Duration::from_millis(2);
const TRAIL_POLL: Duration = Duration::from_millis(5);
const SLOW_POLL: Duration = Duration::from_millis(50);
const MOST_ATTEMPTS: u32 = 5;
/// The daemon is near enough to be held when it lacks this much WAL at most, or came this near in this time.
const NEAR: (u64, Duration) = (16 << 20, Duration::from_secs(1));
/// The target ends the hold of a verify that is frozen or cut off for this long.
const HOLD_LEASE: &str = "15s";
const RENEWAL: Duration = Duration::from_secs(1);

/// Why the target does not move.
#[derive(Debug, Clone)]
pub enum Stall {
    Stopped,
    Paused,
    Blocked(String),
}

/// A transaction that keeps a snapshot for others to import.
pub struct ExportedSnapshot {
    pub db: Db,
    pub snapshot: String,
}

/// Both sides at one moment.
pub struct Point {
    /// The source's snapshot has every transaction that commits before this, and no other.
    pub position: Lsn,
    /// The same for the target's. It is less only if there is a `stall`.
    pub applied: Lsn,
    pub stall: Option<Stall>,
    /// The source OIDs of the tables that have changes in between, unless that is unknown.
    pending: Option<HashSet<u32>>,
    pub source: ExportedSnapshot,
    pub target: ExportedSnapshot,
}

impl Point {
    /// Whether the target may lack changes to this table.
    pub fn is_behind(&self, oid: u32) -> bool {
        self.pending.as_ref().is_none_or(|pending| pending.contains(&oid))
    }
}

#[derive(Deserialize)]
struct Standing {
    progress: Lsn,
    /// A prepared transaction may have committed ahead of the progress row.
    is_finishing: bool,
    /// So has a batch, under relaxed commit order.
    is_overtaken: bool,
    paused: bool,
    error: Option<String>,
    obeyed: i64,
}

fn standing(db: &mut Db, Subscription { name, token, .. }: &Subscription) -> Result<Standing> {
    let sql = "SELECT p.lsn AS progress, paused, coalesce(b.error, s.report ->> 'trouble') AS error,
                      coalesce((s.report ->> 'obeyed')::int8, 0) AS obeyed,
                      EXISTS (SELECT FROM pgbraid.prepared JOIN pgbraid.witness USING (subscription, xid)
                              WHERE subscription = name) AS is_finishing,
                      EXISTS (SELECT FROM pgbraid.overtaken WHERE subscription = name AND end_lsn > p.lsn) AS is_overtaken
               FROM pgbraid.subscription JOIN pgbraid.progress p ON p.subscription = name AND p.lane = 'main'
               LEFT JOIN pgbraid.blocked b ON b.subscription = name AND b.lane = 'main'
               LEFT JOIN pgbraid.status s ON s.subscription = name
               WHERE name = $1 AND token = $2 AND phase = 'following'";
    db.row(sql, &[name, token])?.ok_or_else(|| {
        let problem = Problem::new(format!("subscription \"{name}\" no longer follows its source"))
            .detail("It was dropped or cut over, so the target may rightly differ.");
        Kind::Refused
            .because(problem.hint("After cutover --reverse, verify the subscription that leads back."))
    })
}

/// Where the daemon stands now, and why it will not move, if it will not.
fn look(session: &mut Session) -> Result<(Standing, Option<Stall>)> {
    let Session { target_db, subscription, .. } = session;
    let mut standing = standing(target_db, subscription)?;
    let stall = match (ownership::is_locked(target_db, &subscription.name)?, standing.paused) {
        (false, _) => Some(Stall::Stopped),
        (true, true) => Some(Stall::Paused),
        (true, false) => standing.error.take().map(Stall::Blocked),
    };
    Ok((standing, stall))
}

/// Waits until progress has reached `goal`, or the daemon has stalled.
fn await_progress(session: &mut Session, goal: Lsn, first_pause: Duration) -> Result<Option<Stall>> {
    let (mut wait, started) = (Wait::begin(&session.stop), Instant::now());
    loop {
        match look(session)? {
            (standing, _) if standing.progress >= goal => return Ok(None),
            (_, Some(stall)) => return Ok(Some(stall)),
            (Standing { progress, .. }, None) => wait
                .pause((started.elapsed() / 20).clamp(first_pause, SLOW_POLL), || {
                    format!("the target, which is at {progress}, to reach {goal}")
                })?,
        }
    }
}

/// A daemon works off a backlog faster without a hold, and the source needs no snapshot meanwhile.
fn await_nearness(session: &mut Session) -> Result<()> {
    let mut previous = Duration::MAX;
    loop {
        let (started, position) = (Instant::now(), server::position(&mut session.source_db)?);
        await_progress(session, Lsn(position.0.saturating_sub(NEAR.0)), SLOW_POLL)?;
        let took = started.elapsed();
        if took < NEAR.1 || took >= std::mem::replace(&mut previous, took) {
            return Ok(());
        }
    }
}

/// Takes the snapshots. The daemon is held at them until [`release`].
pub fn take(session: &mut Session) -> Result<Point> {
    let (mut failures, mut wait) = (0, Wait::begin(&session.stop));
    while failures < MOST_ATTEMPTS {
        await_nearness(session)?;
        match attempt(session, failures) {
            Ok(Some(point)) => return Ok(point),
            Ok(None) => failures += 1,
            // A hold that cannot be moved must not stay.
            Err(error) if error.has_code(sqlstate::LOCK_NOT_AVAILABLE) => {}
            Err(error) => return Err(error),
        }
        release(session)?;
        wait.pause(SLOW_POLL, || "a moment at which both sides can be read".into())?;
    }
    let problem = Problem::new("cannot read both sides at one position of the stream")
        .detail(format!("The target was past the source's snapshot {MOST_ATTEMPTS} times."))
        .hint("Give --source the server that pgbraid run reads from, and not a standby of it.");
    Err(Kind::Refused.because(problem))
}

/// Lets the daemon go on.
pub fn release(session: &mut Session) -> Result<()> {
    control::release_hold(&mut session.target_db, &session.subscription.name)?;
    set_lease(&mut session.target_db, "0")
}

/// Renews the hold's lease while `work` runs on a thread of its own.
pub fn keeping_hold<T: Send>(session: &mut Session, work: impl FnOnce() -> Result<T> + Send) -> Result<T> {
    let (sender, done) = mpsc::channel();
    std::thread::scope(|scope| {
        scope.spawn(move || sender.send(work()).ok());
        loop {
            match done.recv_timeout(RENEWAL) {
                Err(RecvTimeoutError::Timeout) => session.target_db.execute("SELECT").map(drop)?,
                outcome => return outcome.expect("a panic ends the process"),
            }
        }
    })
}

fn set_lease(db: &mut Db, time: &str) -> Result<()> {
    db.set(&[("idle_session_timeout", time), ("idle_in_transaction_session_timeout", time)])
}

fn attempt(session: &mut Session, failures: u32) -> Result<Option<Point>> {
    let (servers, creating) = (session.servers(), session.stop.child());
    let mut source = servers.connect(Side::Source, &session.stop)?;
    let mut target = servers.connect(Side::Target, &session.stop)?;
    let exporter = Exporter::connect(&session.source, &creating)?;
    hold(session)?;
    let snapshot = export(session, exporter, LsnHistory::new(failures), &creating)?;
    let position = snapshot.position;
    control::move_hold(&mut session.target_db, &session.subscription.name, position)?;
    // Under a name of its own the snapshot outlives the slot, which would keep WAL for the length of the scan.
    snapshot.import(&mut source)?;
    let source = keep(source)?;
    drop(snapshot);

    let stall = await_progress(session, position, POLL)?;
    target.execute("BEGIN ISOLATION LEVEL REPEATABLE READ READ ONLY")?;
    let mut target = keep(target)?;
    let Standing { progress: applied, is_finishing, is_overtaken, .. } =
        standing(&mut target.db, &session.subscription)?;
    let pending = match (applied.cmp(&position), &stall) {
        (Ordering::Equal, _) if !is_finishing && !is_overtaken => Some(HashSet::new()),
        (Ordering::Less, Some(_)) => {
            let pending = backlog::tables(session, applied..position)?;
            // The slot no longer has what a daemon has applied meanwhile.
            if look(session)?.0.progress != applied {
                return Ok(None);
            }
            pending
        }
        _ => return Ok(None),
    };
    Ok(Some(Point {
        position,
        applied,
        stall: stall.filter(|_| applied < position),
        pending,
        source,
        target,
    }))
}

fn keep(mut db: Db) -> Result<ExportedSnapshot> {
    Ok(ExportedSnapshot { snapshot: db.value("SELECT pg_export_snapshot()", &[])?, db })
}

/// Takes the hold, and waits until the daemon knows of it. All that it has started then lies before a new snapshot.
fn hold(session: &mut Session) -> Result<()> {
    let (name, mut wait) = (session.name().to_owned(), Wait::begin(&session.stop));
    set_lease(&mut session.target_db, HOLD_LEASE)?;
    let number = loop {
        match control::try_hold(&mut session.target_db, &name, server::position(&mut session.source_db)?)? {
            Some(number) => break number,
            None => wait.pause(SLOW_POLL, || "another command to let go of the daemon".into())?,
        }
    };
    let mut wait = Wait::begin(&session.stop);
    while matches!(look(session)?, (standing, None) if standing.obeyed < number) {
        wait.pause(TRAIL_POLL, || "the daemon to answer".into())?;
        control::move_hold(&mut session.target_db, &name, server::position(&mut session.source_db)?)?;
    }
    Ok(())
}

/// Creates the snapshot on a thread of its own, which `creating` ends, and moves the hold along meanwhile.
fn export(
    session: &mut Session,
    exporter: Exporter,
    mut trail: LsnHistory,
    creating: &Interrupt,
) -> Result<Snapshot> {
    let Session { source, source_db, target_db, subscription, .. } = session;
    let sql = "SELECT EXISTS (SELECT FROM pg_stat_get_activity($1::int) WHERE wait_event = 'transactionid')";
    let (pid, started, (sender, created)) = (exporter.pid().to_string(), Instant::now(), mpsc::channel());
    let mut follow = || loop {
        match created.recv_timeout(TRAIL_POLL) {
            Err(RecvTimeoutError::Timeout) => {}
            snapshot => return snapshot.expect("a panic ends the process"),
        }
        let position = server::position(source_db)?;
        match trail.observe(started.elapsed(), position, source_db.value(sql, &[&pid])?) {
            Some(position) => control::move_hold(target_db, &subscription.name, position)?,
            None => target_db.execute("SELECT").map(drop)?,
        }
    };
    std::thread::scope(|scope| {
        scope.spawn(|| sender.send(exporter.export(source, creating)).ok());
        follow().inspect_err(|_| creating.raise())
    })
}
