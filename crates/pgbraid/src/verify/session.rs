//! The two servers of a verification, and the connections that last through it.

use std::time::{Duration, Instant};

use pgbraid_core::Problem;
use pgbraid_core::text::printable;
use pgbraid_pq::Interrupt;

use super::Options;
use crate::pg::sqlstate;
use crate::pg::{Db, Error, Kind, Result, Server, Side, SourceConnection, Target};
use crate::privilege::scan::Scanner;
use crate::state::{self, Phase, Subscription, install};

/// A reader gives way at once and tries again, so that it is never part of a deadlock with apply.
const READING: [(&str, &str); 3] =
    [("lock_timeout", "20ms"), ("max_parallel_workers_per_gather", "0"), ("enable_tidscan", "on")];
/// A shorter wait is not worth a line.
const QUIET_WAIT: Duration = Duration::from_secs(1);
const LOCK_POLL: Duration = Duration::from_millis(50);

pub struct Session {
    pub options: Options,
    pub subscription: Subscription,
    pub source: Server,
    pub target: Target,
    pub stop: Interrupt,
    pub source_db: Db,
    /// It has the hold, and makes the repairs, so that neither outlasts the other.
    pub target_db: Db,
}

/// What the threads of a session share.
#[derive(Clone, Copy)]
pub struct Servers<'a> {
    pub options: Options,
    pub stop: &'a Interrupt,
    name: &'a str,
    source: &'a Server,
    target: &'a Target,
}

impl Session {
    pub fn open(
        (source, target): (Server, Server),
        name: &str,
        options: Options,
        stop: Interrupt,
    ) -> Result<Self> {
        let purpose = format!("verify {name}");
        let mut source_db = source.connect(&purpose, &stop)?;
        let other = SourceConnection { server: &source, db: &mut source_db };
        let (target, mut target_db) = Target::open(&target, Some(other), &purpose, &stop)?;
        let subscription = state::require(&mut target_db, name)?;
        if matches!(subscription.phase, Phase::Creating | Phase::Copying) {
            let problem = Problem::new(format!("subscription \"{name}\" has not finished its initial copy"));
            return Err(Kind::Refused.because(problem.hint("pgbraid wait returns when it has.")));
        }
        target_db.set(&[("synchronous_commit", "off"), ("lock_timeout", "200ms")])?;
        Ok(Self { options, subscription, source, target, stop, source_db, target_db })
    }

    pub fn name(&self) -> &str {
        &self.subscription.name
    }

    pub fn servers(&self) -> Servers<'_> {
        let Self { options, source, target, stop, .. } = self;
        Servers { options: *options, stop, name: self.name(), source, target }
    }

    /// Waits until no other repair runs. Two would each insert a missing row that has no key.
    pub fn begin_repair(&mut self) -> Result<()> {
        self.subscription.require_unlinked("repair")?;
        if self.subscription.is_local_only {
            let problem = Problem::new(format!(
                "cannot repair subscription \"{}\": it has --origin none",
                self.name()
            ))
            .detail("The target may rightly have writes that the source lacks, and lack some that it has.")
            .hint("Stop the writes to both, run verify without --repair, and mend the rows by hand.");
            return Err(Kind::Refused.because(problem));
        }
        if !self.options.trust_table_owners {
            install::require_peer_owner(&mut self.target_db)?;
        }
        let sql = "SELECT pg_try_advisory_lock(hashtextextended('pgbraid repair ' || $1, 0))";
        let mut wait = Wait::begin(&self.stop);
        while !self.target_db.value::<bool>(sql, &[&self.subscription.name])? {
            wait.pause(LOCK_POLL, || "another repair of this subscription to end".into())?;
        }
        Ok(())
    }
}

impl Servers<'_> {
    pub fn scanner(&self, side: Side) -> Scanner {
        let server = if side == Side::Source { self.source } else { self.target.server() };
        Scanner::new(server, format!("verify {}", self.name), self.options.trust_table_owners, self.stop)
    }

    /// Opens a connection that reads tables.
    pub fn connect(&self, side: Side, interrupt: &Interrupt) -> Result<Db> {
        let purpose = format!("verify {}", self.name);
        let mut db = match side {
            Side::Source => self.source.connect(&purpose, interrupt)?,
            Side::Target => self.target.connect(&purpose, interrupt)?,
        };
        db.set(&READING)?;
        // Ends a scan whose client is gone. Not every platform has it.
        match db.set(&[("client_connection_check_interval", "1s")]) {
            Err(error) if !error.has_code(sqlstate::INVALID_PARAMETER_VALUE) => Err(error),
            _ => Ok(db),
        }
    }
}

/// A wait that says what it is for once it has lasted.
pub struct Wait {
    stop: Interrupt,
    since: Option<Instant>,
}

impl Wait {
    pub fn begin(stop: &Interrupt) -> Self {
        Self { stop: stop.clone(), since: Some(Instant::now()) }
    }

    /// `what` completes "waiting for".
    pub fn pause(&mut self, time: Duration, what: impl FnOnce() -> String) -> Result<()> {
        if self.since.take_if(|since| since.elapsed() > QUIET_WAIT).is_some() {
            tracing::info!("waiting for {}", printable(&what()));
        }
        self.stop.sleep(time).map_err(|_| Error::interrupted())
    }
}
