//! Holds the subscription's lock, fetches the operator's orders, and files the daemon's report.
//!
//! The target ends this session if it sits idle, so the lock of a daemon that is frozen or cut off
//! goes by itself. The thread talks to nothing but the target, so only that can hold it up.

use std::time::{Duration, Instant};

use pgbraid_core::Problem;
use pgbraid_pq::Interrupt;

use crate::board::Board;
use crate::db::{Db, PATIENCE};
use crate::error::{Error, Kind, Result};
use crate::target::session::Target;
use crate::target::state::Subscription;
use crate::target::status::{self, Report};
use crate::target::{orders, ownership};

/// How long the daemon may be silent before a standby can take over.
const LEASE: &str = "5s";
const PAUSE: Duration = Duration::from_millis(200);
/// During a hold every pause delays replication.
const HOLD_PAUSE: Duration = Duration::from_millis(5);
/// The report is filed this often if it has news, and at the second interval if not.
const REPORT_EVERY: (Duration, Duration) = (Duration::from_secs(1), Duration::from_secs(10));
/// The lock of a daemon that was just killed goes within moments; only a longer wait is worth a line.
const QUIET_WAIT: Duration = Duration::from_secs(1);

pub struct Lease<'a> {
    target: Target,
    name: &'a str,
    board: &'a Board,
    db: Db,
    /// The last report, and when it was filed.
    filed: Option<(Report, Instant)>,
    looked_at: Instant,
}

fn connect(target: &Target, name: &str, interrupt: &Interrupt) -> Result<Db> {
    let mut db = target.connect(&format!("lease {name}"), interrupt)?;
    db.connection.set_patience(PATIENCE);
    db.set(&[("idle_session_timeout", LEASE), ("lock_timeout", "1s"), ("synchronous_commit", "off")])?;
    Ok(db)
}

impl<'a> Lease<'a> {
    /// Waits for the lock. It calls `on_standby` if that takes long.
    pub fn acquire(
        target: &Target,
        name: &'a str,
        board: &'a Board,
        interrupt: &Interrupt,
        mut on_standby: impl FnMut(),
    ) -> Result<Self> {
        let (mut db, started, mut is_standby) = (connect(target, name, interrupt)?, Instant::now(), false);
        while !ownership::try_lock(&mut db, name).inspect_err(|_| board.notes().is_standby = false)? {
            if started.elapsed() > QUIET_WAIT && !std::mem::replace(&mut is_standby, true) {
                tracing::info!("another pgbraid runs subscription \"{name}\"; waiting to take over");
                board.notes().stand_by();
                on_standby();
            }
            let pause = if is_standby { PAUSE } else { Duration::from_millis(10) };
            interrupt.sleep(pause).map_err(|_| Error::interrupted())?;
        }
        if std::mem::take(&mut board.notes().is_standby) {
            tracing::info!("taking over subscription \"{name}\"");
        }
        Ok(Self { target: target.clone(), name, board, db, filed: None, looked_at: started })
    }

    /// Keeps the lock until `tenure` is raised, and fails if it cannot.
    pub fn keep(&mut self, tenure: &Interrupt) -> Result<()> {
        loop {
            let (started, owned) = (Instant::now(), self.board.notes().owned.clone());
            match self.attend(owned.as_ref()) {
                Ok(true) => {}
                Ok(false) => return Err(ownership::superseded()),
                Err(error) if error.kind == Kind::Interrupted || started.elapsed() >= PATIENCE => {
                    return Err(error);
                }
                // A report that is refused is no reason to stop replicating.
                Err(_) if self.db.execute("SELECT").is_ok() => {}
                // Nor is the loss of this one connection, least of all hours into a copy.
                Err(_) => self.retake(tenure)?,
            }
            let (is_holding, is_obeying) = {
                let notes = self.board.notes();
                (
                    notes.orders.hold.is_some(),
                    self.filed.as_ref().is_none_or(|(last, _)| last.obeyed < notes.orders.number),
                )
            };
            let pause = if is_holding {
                HOLD_PAUSE
            } else if is_obeying {
                PAUSE / 10
            } else {
                PAUSE
            };
            tenure.sleep(pause).map_err(|_| Error::interrupted())?;
        }
    }

    fn retake(&mut self, tenure: &Interrupt) -> Result<()> {
        self.db = connect(&self.target, self.name, tenure)?;
        match ownership::try_lock(&mut self.db, self.name)? {
            true => Ok(()),
            false => {
                Err(Kind::Transient.because(Problem::new("another pgbraid has taken the subscription over")))
            }
        }
    }

    /// Says whether the subscription is still this daemon's.
    fn attend(&mut self, owned: Option<&Subscription>) -> Result<bool> {
        let Some(owned) = owned else { return self.db.execute("SELECT").map(|_| true) };
        let Some(orders) = orders::read(&mut self.db, self.name, (&owned.token, owned.epoch))? else {
            return Ok(false);
        };
        let obeyed = {
            let mut notes = self.board.notes();
            notes.orders = orders;
            notes.obeyed
        };
        if self.looked_at.elapsed() < REPORT_EVERY.0
            && self.filed.as_ref().is_some_and(|(last, _)| last.obeyed == obeyed)
        {
            return Ok(true);
        }
        self.looked_at = Instant::now();
        let condition = status::condition(&mut self.db, self.name)?;
        let report = {
            let mut notes = self.board.notes();
            notes.condition = condition;
            notes.report()
        };
        if self
            .filed
            .as_ref()
            .is_none_or(|(last, at)| at.elapsed() >= REPORT_EVERY.1 || is_news(last, &report))
        {
            status::store(&mut self.db, self.name, &report)?;
            self.filed = Some((report, Instant::now()));
        }
        Ok(true)
    }

    /// Files the last report, unless the target is slow to take it.
    pub fn take_leave(mut self) {
        self.db.connection.interrupt_on(Interrupt::default());
        self.db.connection.set_patience(Duration::from_secs(1));
        let (owned, report) = {
            let notes = self.board.notes();
            (notes.owned.clone(), notes.report())
        };
        let is_ours =
            |owned: Subscription| orders::read(&mut self.db, self.name, (&owned.token, owned.epoch));
        if owned.map(is_ours).is_some_and(|orders| matches!(orders, Ok(Some(_)))) {
            status::store(&mut self.db, self.name, &report).ok();
        }
    }
}

/// WAL that holds nothing for the target is no news, so that it costs the target next to nothing.
fn is_news(last: &Report, now: &Report) -> bool {
    let essence = |report: &Report| {
        let mut report = Report { source: None, gain: None, ..report.clone() };
        report
            .counters
            .retain(|name, _| ["changes", "transactions", "speculations"].contains(&name.as_str()));
        report
    };
    essence(last) != essence(now)
}
