//! Watches the source for what the stream does not say.
//!
//! It never talks to the target, so it works while the target hangs. That is when it matters most:
//! a source that is shutting down waits for its walsenders, and they wait for our confirmation.

use std::time::{Duration, Instant};

use pgbraid_core::Problem;
use pgbraid_pq::Interrupt;

use super::crew::{Inbox, Report};
use crate::db::{Db, Server, UNREACHABLE};
use crate::error::{Error, Kind, Result};
use crate::source::server;

const PAUSE: Duration = Duration::from_millis(200);
/// A smart shutdown lets open connections be, so only a new one notices it.
const RECONNECT_EVERY: Duration = Duration::from_secs(30);
/// The walsender's locks are looked at once in this many pauses.
const LOCK_CHECK_EVERY: u32 = 10;
const ADMIN_SHUTDOWN: &str = "57P01";

pub struct Sentry<'a> {
    pub source: &'a Server,
    /// The replication connection's `application_name`.
    pub label: &'a str,
    pub walsender: i32,
    pub is_synchronous: bool,
    pub inbox: &'a Inbox,
    pub interrupt: &'a Interrupt,
}

impl Sentry<'_> {
    /// Returns when the source is shutting down.
    pub fn run(mut self) -> Result<()> {
        let (mut was_ended, mut has_warned) = (false, false);
        loop {
            self.pause(PAUSE)?;
            match self.source.connect("sentry", self.interrupt) {
                Ok(mut db) => {
                    let watched = self.watch(&mut db, &mut has_warned);
                    was_ended =
                        watched.is_err_and(|error| error.code.is_none() || error.has_code(ADMIN_SHUTDOWN));
                }
                Err(error) if error.kind == Kind::Interrupted => return Err(error),
                // The words are in the server's language, so a connection that was just ended counts too.
                Err(error) if (was_ended && error.code.is_some()) || is_shutting_down(&error) => {
                    self.inbox.post(Report::SourceLeaving);
                    return Ok(());
                }
                Err(_) => self.pause(5 * PAUSE)?,
            }
        }
    }

    fn pause(&self, time: Duration) -> Result<()> {
        self.interrupt.sleep(time).map_err(|_| Error::interrupted())
    }

    fn watch(&mut self, db: &mut Db, has_warned: &mut bool) -> Result<()> {
        let started = Instant::now();
        for round in (1..).take_while(|_| started.elapsed() < RECONNECT_EVERY) {
            let is_synchronous = server::waits_for(db, self.label)?;
            if std::mem::replace(&mut self.is_synchronous, is_synchronous) != is_synchronous {
                tracing::info!(
                    "{} a synchronous standby of the source",
                    if is_synchronous { "now" } else { "no longer" }
                );
                self.inbox.post(Report::Synchronous(is_synchronous));
            }
            if round % LOCK_CHECK_EVERY == 0 {
                let is_held = server::is_held_by_prepared(db, self.walsender)?;
                if !std::mem::replace(has_warned, is_held) && is_held {
                    let problem = Problem::new(
                        "the source cannot decode: a prepared transaction has locked one of its catalogs",
                    )
                    .hint("Commit it or roll it back on the source; pg_prepared_xacts lists it.");
                    tracing::warn!("{problem}");
                }
            }
            self.pause(PAUSE)?;
        }
        Ok(())
    }
}

fn is_shutting_down(error: &Error) -> bool {
    error.has_code(UNREACHABLE) && error.problem.message.contains("shutting down")
}
