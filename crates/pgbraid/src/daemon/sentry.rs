//! Watches the source for what the stream does not say.
//!
//! It never talks to the target, so it works while the target hangs. That is when it matters most:
//! a source that is shutting down waits for its walsenders, and they wait for our confirmation.

use std::time::{Duration, Instant};

use pgbraid_core::Problem;
use pgbraid_pq::Interrupt;

use crate::board::Board;
use crate::context::Options;
use crate::db::{Db, PATIENCE, UNREACHABLE};
use crate::error::{Error, Kind, Result};
use crate::source::server;
use crate::target::status::Sighting;

const PAUSE: Duration = Duration::from_millis(200);
/// The source's position and the slot are looked at once in this many pauses.
const GLANCE_EVERY: u32 = 5;
/// A smart shutdown lets open connections be, so only a new one notices it.
const RECONNECT_EVERY: Duration = Duration::from_secs(30);
const ADMIN_SHUTDOWN: &str = "57P01";

struct Sentry<'a> {
    name: &'a str,
    board: &'a Board,
    tenure: &'a Interrupt,
    /// When it last began to ask.
    asked_at: Instant,
    has_warned: bool,
}

/// Watches until `tenure` is raised, and fails if the link to the source is dead.
pub fn watch(options: &Options, board: &Board, tenure: &Interrupt) -> Result<()> {
    let mut sentry =
        Sentry { name: &options.name, board, tenure, asked_at: Instant::now(), has_warned: false };
    let (mut was_ended, mut kept) = (false, None);
    loop {
        sentry.pause(PAUSE)?;
        let says_leaving =
            |error: &Error| error.has_code(UNREACHABLE) && error.problem.message.contains("shutting down");
        let mut db = match (options.source.connect(&format!("sentry {}", options.name), tenure), kept.take())
        {
            (Ok(db), _) => db,
            (Err(error), _) if error.kind == Kind::Interrupted => return Err(error),
            // Only the old connection can tell a dead link from a server that takes no new ones.
            (Err(error), Some(db)) if !says_leaving(&error) => db,
            (Err(error), kept) => {
                drop(kept);
                // The words are in the server's language, so a connection that was just ended counts too.
                board.notes().is_source_leaving = says_leaving(&error) || std::mem::take(&mut was_ended);
                sentry.pause(4 * PAUSE)?;
                continue;
            }
        };
        board.notes().is_source_leaving = false;
        db.connection.set_patience(PATIENCE);
        (was_ended, kept) = match sentry.watch(&mut db) {
            Ok(()) => (false, Some(db)),
            Err(error) if sentry.asked_at.elapsed() >= PATIENCE && error.code.is_none() => return Err(error),
            Err(error) => (error.code.is_none() || error.has_code(ADMIN_SHUTDOWN), None),
        };
    }
}

impl Sentry<'_> {
    fn pause(&self, time: Duration) -> Result<()> {
        self.tenure.sleep(time).map_err(|_| Error::interrupted())
    }

    fn watch(&mut self, db: &mut Db) -> Result<()> {
        let started = Instant::now();
        for round in (0..).take_while(|_| started.elapsed() < RECONNECT_EVERY) {
            self.asked_at = Instant::now();
            note_synchrony(db, self.name, self.board)?;
            self.board.notes().is_cut_off = false;
            if round % GLANCE_EVERY == 0 && !self.glance(db)? {
                break;
            }
            self.pause(PAUSE)?;
        }
        Ok(())
    }

    /// Says whether this server has the walsender that the stream is waiting for, if it waits for one.
    fn glance(&mut self, db: &mut Db) -> Result<bool> {
        let (slot, walsender) = {
            let notes = self.board.notes();
            (notes.owned.as_ref().map(|owned| owned.slot.clone()), notes.walsender)
        };
        let Some(slot) = slot else { return Ok(true) };
        let glance = server::glance(db, &slot)?;
        if !std::mem::replace(&mut self.has_warned, glance.is_held_by_prepared) && self.has_warned {
            let problem = Problem::new(
                "the source cannot decode: a prepared transaction has locked one of its catalogs",
            )
            .hint("Commit it or roll it back on the source; pg_prepared_xacts lists it.");
            tracing::warn!("{problem}");
        }
        let mut notes = self.board.notes();
        let reached = notes.reached();
        notes.lag.observe(glance.time, glance.position, reached);
        notes.source = Some(Sighting::from(glance));
        Ok(notes.walsender.take_if(|pid| Some(*pid) == walsender && glance.reader != walsender).is_none())
    }
}

/// Asks whether the source's commits wait for this subscription.
pub fn note_synchrony(source: &mut Db, name: &str, board: &Board) -> Result<()> {
    let is_synchronous = server::waits_for(source, name)?;
    if std::mem::replace(&mut board.notes().is_synchronous, is_synchronous) != is_synchronous {
        tracing::info!(
            "{} a synchronous standby of the source",
            if is_synchronous { "now" } else { "no longer" }
        );
    }
    Ok(())
}
