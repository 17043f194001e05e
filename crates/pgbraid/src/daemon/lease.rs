//! Holds the subscription's advisory lock. On the same connection it fetches the operator's requests, and stores the
//! daemon's report for `status`.
//!
//! The target ends this session if it is idle for too long, so a daemon that is frozen or cut off loses the lock. The
//! thread never talks to the source, so a source that hangs cannot cost the daemon its lock.

use std::cell::Cell;
use std::time::{Duration, Instant};

use pgbraid_core::Problem;
use pgbraid_pq::Interrupt;

use crate::apply::{Role, SharedState};
use crate::catalog::lock_wait;
use crate::pg::wait::{self, LogOnce, QUIET_WAIT};
use crate::pg::{Db, Kind, Lock, READ_TIMEOUT, Result, Target, sqlstate};
use crate::state::status::{self, Condition, Report};
use crate::state::{control, ownership};

/// How long the daemon may be silent before a standby daemon can take over.
const LEASE: &str = "5s";
const POLL: Duration = Duration::from_millis(200);
/// The pause between polls while someone waits for a request to be acknowledged.
const ACK_POLL: Duration = Duration::from_millis(20);
/// The pause between polls while `verify` holds apply at an LSN. Each pause then delays replication.
const HOLD_POLL: Duration = Duration::from_millis(5);
/// The report is stored this often if it has changed.
const REPORT_INTERVAL: Duration = Duration::from_secs(1);
const UNCHANGED_REPORT_INTERVAL: Duration = Duration::from_secs(10);

pub struct Lease<'a> {
    target: Target,
    name: &'a str,
    shared: &'a SharedState,
    db: Db,
    /// The last report that was stored, and when.
    stored: Option<(Report, Instant)>,
    reported_at: Instant,
    lock_waits: LogOnce,
}

fn connect(target: &Target, name: &str, interrupt: &Interrupt) -> Result<Db> {
    let mut db = target.connect(&format!("lease {name}"), interrupt)?;
    db.connection.set_timeout(READ_TIMEOUT);
    db.set(&[("idle_session_timeout", LEASE), ("lock_timeout", "1s"), ("synchronous_commit", "off")])?;
    Ok(db)
}

impl<'a> Lease<'a> {
    /// Waits for the lock. If that takes long, another daemon has it, and `on_standby` is called.
    pub fn acquire(
        target: &Target,
        name: &'a str,
        shared: &'a SharedState,
        interrupt: &Interrupt,
        on_standby: impl FnOnce(),
    ) -> Result<Self> {
        let mut db = connect(target, name, interrupt)?;
        let mut try_lock = || Ok(Lock::Owner(name).try_take(&mut db)?.then_some(()));
        // The lock of a daemon that was just killed goes within moments.
        match wait::until(&interrupt.with_timeout(QUIET_WAIT), ACK_POLL, &mut try_lock) {
            Err(error) if error.kind == Kind::Interrupted && !interrupt.is_raised() => {
                tracing::info!("another pgbraid runs subscription \"{name}\"; waiting to take over");
                shared.set_role(Role::Standby);
                on_standby();
                let outcome = wait::until(interrupt, POLL, try_lock);
                shared.set_role(Role::Starting);
                outcome?;
                tracing::info!("taking over subscription \"{name}\"");
            }
            outcome => outcome?,
        }
        Ok(Self {
            target: target.clone(),
            name,
            shared,
            db,
            stored: None,
            reported_at: Instant::now(),
            lock_waits: LogOnce::default(),
        })
    }

    /// Keeps the lock until `interrupt` is raised, and fails if it cannot.
    pub fn keep(&mut self, interrupt: &Interrupt) -> Result<()> {
        let (shared, reported_version) = (self.shared, Cell::new(None));
        let pause = |_| match &*shared.requests() {
            requests if requests.latest.hold.is_some() => HOLD_POLL,
            requests if reported_version.get() >= Some(requests.latest.version) => POLL,
            _ => ACK_POLL,
        };
        wait::until(interrupt, pause, || {
            let started = Instant::now();
            match self.renew() {
                Ok(true) => {}
                Ok(false) => return Err(ownership::superseded()),
                Err(error) if error.kind == Kind::Interrupted || started.elapsed() >= READ_TIMEOUT => {
                    return Err(error);
                }
                // The lock is on the state itself, which the writers need too.
                Err(error) if error.has_code(sqlstate::LOCK_NOT_AVAILABLE) => {
                    if let Ok(lock_wait) = lock_wait::find(&mut self.db, self.name) {
                        let condition = Condition { lock_wait, ..shared.stats().condition.clone() };
                        self.observe(condition);
                    }
                }
                // A report that the target refuses is no reason to stop replicating.
                Err(_) if self.db.execute("SELECT").is_ok() => {}
                // If only this connection is lost, connect again. Stopping could undo hours of copying.
                Err(_) => self.reconnect(interrupt)?,
            }
            reported_version.set(self.stored.as_ref().map(|(report, _)| report.acked_version));
            Ok(None)
        })
    }

    fn reconnect(&mut self, interrupt: &Interrupt) -> Result<()> {
        self.db = connect(&self.target, self.name, interrupt)?;
        match Lock::Owner(self.name).try_take(&mut self.db)? {
            true => Ok(()),
            false => {
                Err(Kind::Transient.because(Problem::new("another pgbraid has taken the subscription over")))
            }
        }
    }

    /// Returns whether the subscription is still this daemon's.
    fn renew(&mut self) -> Result<bool> {
        let Some(owned) = self.shared.owned() else { return self.db.execute("SELECT").map(|_| true) };
        let Some(latest) = control::read(&mut self.db, &owned)? else { return Ok(false) };
        self.shared.requests().latest = latest;
        let acked_version = self.shared.requests().acked_version;
        let has_new_ack =
            self.stored.as_ref().is_none_or(|(report, _)| report.acked_version != acked_version);
        if has_new_ack || self.reported_at.elapsed() >= REPORT_INTERVAL {
            self.report()?;
        }
        Ok(true)
    }

    /// Passes the condition on to the metrics, and logs the start and the end of a wait for a lock.
    fn observe(&mut self, condition: Condition) {
        let earlier = std::mem::replace(&mut self.shared.stats().condition, condition.clone());
        match &condition.lock_wait {
            Some(wait) if self.lock_waits.is_due(&Problem::new(wait.summary())) => {
                tracing::warn!("{}", wait.problem())
            }
            None if earlier.lock_wait.is_some() => {
                tracing::info!("no longer waiting for a lock");
                self.lock_waits = LogOnce::default();
            }
            _ => {}
        }
    }

    fn report(&mut self) -> Result<()> {
        self.reported_at = Instant::now();
        let condition = status::condition(&mut self.db, self.name)?;
        self.observe(condition);
        let report = self.shared.report();
        if self
            .stored
            .as_ref()
            .is_none_or(|(last, at)| at.elapsed() >= UNCHANGED_REPORT_INTERVAL || has_changed(last, &report))
        {
            status::store(&mut self.db, self.name, &report)?;
            self.stored = Some((report, Instant::now()));
        }
        Ok(())
    }

    /// Stores the last report, unless the target is slow to take it, and gives up the lock.
    pub fn release(mut self) {
        self.db.connection.interrupt_on(Interrupt::default());
        self.db.connection.set_timeout(Duration::from_secs(1));
        if self.shared.owned().is_some_and(|owned| matches!(control::read(&mut self.db, &owned), Ok(Some(_))))
        {
            status::store(&mut self.db, self.name, &self.shared.report()).ok();
        }
    }
}

/// WAL that has nothing for the target does not count as a change, so that it causes few writes there.
fn has_changed(last: &Report, now: &Report) -> bool {
    let essentials = |report: &Report| {
        let mut report = Report { source: None, gain: None, ..report.clone() };
        report
            .counters
            .retain(|name, _| ["changes", "transactions", "speculations"].contains(&name.as_str()));
        report
    };
    essentials(last) != essentials(now)
}
