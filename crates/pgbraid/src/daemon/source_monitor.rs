//! Polls the source for what the stream does not say: whether its commits wait for us, whether it is shutting down, its
//! current LSN, and whether the link to it is dead. It also acts when a table of pgbraid's own publication has lost its
//! replica identity, which cannot wait for a copy or a pause to end.
//!
//! The monitor never talks to the target, so it works while the target hangs. That is when it matters most: a source
//! that is shutting down waits for its walsenders, and they wait for our confirmation.

use std::time::{Duration, Instant};

use pgbraid_core::Problem;
use pgbraid_pq::Interrupt;

use crate::apply::SharedState;
use crate::pg::wait::{self, LogOnce};
use crate::pg::{Db, Error, Kind, READ_TIMEOUT, Result, Server, sqlstate};
use crate::source::own_publication;
use crate::source::server::{self, SourceStatus};

const POLL: Duration = Duration::from_millis(200);
/// The source's LSN and the slot are read once in this many polls.
const POLLS_PER_SAMPLE: u32 = 5;
/// A smart shutdown leaves open connections alone, so only a new connection notices it.
const RECONNECT_INTERVAL: Duration = Duration::from_secs(30);
const PAUSE_AFTER_REFUSAL: Duration = Duration::from_millis(800);

/// The replica identities are checked after a pause that is this many times as long as the check.
const IDENTITY_PAUSE_FACTOR: u32 = 50;

struct SourceMonitor<'a> {
    name: &'a str,
    shared: &'a SharedState,
    interrupt: &'a Interrupt,
    /// When the last poll began.
    polled_at: Instant,
    warnings: LogOnce,
    identities_due: Instant,
    identity_warnings: LogOnce,
}

/// Polls until `interrupt` is raised. Fails if the link to the source is dead.
pub fn watch(source: &Server, name: &str, shared: &SharedState, interrupt: &Interrupt) -> Result<()> {
    let mut monitor = SourceMonitor {
        name,
        shared,
        interrupt,
        polled_at: Instant::now(),
        warnings: LogOnce::default(),
        identities_due: Instant::now(),
        identity_warnings: LogOnce::default(),
    };
    let (mut was_terminated, mut last_connection) = (false, None);
    let says_shutdown = |error: &Error| {
        error.has_code(sqlstate::CONNECTION_FAILURE) && error.problem.message.contains("shutting down")
    };
    loop {
        interrupt.sleep(POLL)?;
        let mut db =
            match (source.connect(&format!("source monitor {name}"), interrupt), last_connection.take()) {
                (Ok(db), _) => db,
                (Err(error), _) if error.kind == Kind::Interrupted => return Err(error),
                // Only the old connection can tell a dead link from a server that takes no new connections.
                (Err(error), Some(db)) if !says_shutdown(&error) => db,
                (Err(error), db) => {
                    drop(db);
                    // The message may be in another language, so a refusal just after a terminated session counts too.
                    shared.source().is_shutting_down =
                        says_shutdown(&error) || std::mem::take(&mut was_terminated);
                    interrupt.sleep(PAUSE_AFTER_REFUSAL)?;
                    continue;
                }
            };
        shared.source().is_shutting_down = false;
        db.connection.set_timeout(READ_TIMEOUT);
        (was_terminated, last_connection) = match monitor.poll_until_reconnect(&mut db) {
            Ok(()) => (false, Some(db)),
            Err(error) if monitor.polled_at.elapsed() >= READ_TIMEOUT && error.code.is_none() => {
                return Err(error);
            }
            Err(error) => (error.code.is_none() || error.has_code(sqlstate::ADMIN_SHUTDOWN), None),
        };
    }
}

impl SourceMonitor<'_> {
    fn poll_until_reconnect(&mut self, db: &mut Db) -> Result<()> {
        let (connected_at, mut polls) = (Instant::now(), 0);
        wait::until(self.interrupt, POLL, || {
            self.polled_at = Instant::now();
            self.shared.update_synchronous(db, self.name)?;
            self.shared.stats().note_source_answered();
            let has_lost_walsender = polls % POLLS_PER_SAMPLE == 0 && !self.sample(db)?;
            self.restore_updates(db)?;
            polls += 1;
            Ok((has_lost_walsender || connected_at.elapsed() >= RECONNECT_INTERVAL).then_some(()))
        })
    }

    fn restore_updates(&mut self, db: &mut Db) -> Result<()> {
        let started = Instant::now();
        let Some(subscription) = self.shared.owned().filter(|_| started >= self.identities_due) else {
            return Ok(());
        };
        match own_publication::restore_updates(db, &subscription) {
            Ok(()) => {
                self.identities_due =
                    started + (IDENTITY_PAUSE_FACTOR * started.elapsed()).clamp(2 * POLL, 10 * POLL)
            }
            Err(error) if error.code.is_none() => return Err(error),
            Err(error) => {
                self.identities_due = Instant::now() + POLLS_PER_SAMPLE * POLL;
                if self.identity_warnings.is_due(&error.problem) {
                    tracing::warn!("{}", error.problem);
                }
            }
        }
        Ok(())
    }

    /// Returns false if the stream waits for a walsender that this server does not have.
    fn sample(&mut self, db: &mut Db) -> Result<bool> {
        let (Some(subscription), walsender) = (self.shared.owned(), self.shared.source().walsender) else {
            return Ok(true);
        };
        let status @ SourceStatus { time, lsn, reader, is_held_by_prepared, .. } =
            server::status(db, &subscription.slot)?;
        let problem =
            Problem::new("the source cannot decode: a prepared transaction has locked one of its catalogs")
                .hint("Commit it or roll it back on the source; pg_prepared_xacts lists it.");
        if !is_held_by_prepared {
            self.warnings = LogOnce::default();
        } else if self.warnings.is_due(&problem) {
            tracing::warn!("{problem}");
        }
        let mut stats = self.shared.stats();
        let reached = stats.reached();
        stats.lag.observe(time, lsn, reached);
        stats.source = Some(status.into());
        drop(stats);
        Ok(self.shared.source().keep_walsender(walsender, reader))
    }
}
