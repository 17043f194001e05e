//! Takes a stream through a long backlog on input that is decoded in bulk.
//!
//! The stream goes on until the first chunk is there, and the engine passes over what it gets twice.
//! From then on the walsender only takes confirmations, and when the chunks end, so does the stream.
//! The copy of the slot starts at a confirmed position, which the engine has passed, so there is no gap.

use std::thread::Scope;
use std::time::Duration;

use crossbeam_channel::{Receiver, TryRecvError, unbounded};
use pgbraid_core::Lsn;
use pgbraid_core::Problem;
use pgbraid_core::assemble::Catalog;
use pgbraid_core::bulk::{LATE_TRANSACTIONS, suits};
use pgbraid_core::engine::{Counters, Engine};
use pgbraid_core::escape::printable;
use pgbraid_pq::Interrupt;

use crate::context::Context;
use crate::error::{Kind, Result};
use crate::source::bulk::{self, Outlet, Request, SEGMENT, Segment};
use crate::source::stream::Manner;

/// After a look that led to nothing, the next comes this much later. The pause doubles up to the second time.
const LOOK_AGAIN: (Duration, Duration) = (Duration::from_secs(2), Duration::from_secs(60));
/// If the engine was full this recently, it is the target that is slow.
const HUNGER: Duration = Duration::from_millis(250);
/// The files take at most half of `--spool-limit`, within these bounds.
const ROOM: (u64, u64) = (3 * SEGMENT, 64 * SEGMENT);

pub struct Scout<'scope, 'env> {
    scope: &'scope Scope<'scope, 'env>,
    context: &'env Context,
    /// `None` if this stream is never read in bulk.
    manner: Option<Manner>,
    walsender: i32,
    over: &'env Interrupt,
    /// When to look at the backlog next, and the pause after that.
    look: (Duration, Duration),
    /// The messages and bytes that came before the backlog.
    before: (u64, u64),
    run: Option<Run>,
}

struct Run {
    segments: Receiver<Segment>,
    /// The engine has had input from it, so the walsender is out of step.
    current: Option<Segment>,
    abort: Interrupt,
}

impl Drop for Run {
    fn drop(&mut self) {
        self.abort.raise();
    }
}

/// What became of a call for input.
#[derive(PartialEq, Eq)]
pub enum Fed {
    /// The walsender is the one to read.
    No,
    /// As much as was asked for, or as the engine has room for.
    Fully,
    /// The source is still decoding.
    Partly,
}

impl<'scope, 'env> Scout<'scope, 'env> {
    pub fn new(
        scope: &'scope Scope<'scope, 'env>,
        context: &'env Context,
        manner: Option<Manner>,
        walsender: i32,
        over: &'env Interrupt,
    ) -> Self {
        Self {
            scope,
            context,
            manner,
            walsender,
            over,
            look: (Duration::ZERO, LOOK_AGAIN.0),
            before: (0, 0),
            run: None,
        }
    }

    /// Whether a chunk is waiting for the transaction that the walsender is sending to end.
    pub fn is_ready(&self) -> bool {
        self.run.as_ref().is_some_and(|run| !run.segments.is_empty())
    }

    /// Starts to decode if the engine is far behind and waits for the source, and gives up a start that is of no use.
    pub fn consider(&mut self, engine: &Engine, now: Duration) {
        if !engine.wants_input() {
            self.look.0 = self.look.0.max(now + HUNGER);
        }
        let is_late = engine.late_transactions() > 0;
        self.run.take_if(|run| run.current.is_none() && !is_late);
        let Counters { messages, bytes, .. } = engine.counters();
        if !is_late {
            self.before = (messages, bytes);
        }
        let room = (self.context.options.spool_limit / 2).min(ROOM.1);
        let is_due =
            self.run.is_none() && now >= self.look.0 && engine.late_transactions() >= LATE_TRANSACTIONS;
        let Some(Manner { format, is_local_only, .. }) = self.manner.filter(|_| is_due && room >= ROOM.0)
        else {
            return;
        };
        if self.context.board.notes().is_synchronous
            || !suits(messages - self.before.0, bytes - self.before.1)
        {
            return;
        }
        self.look = (now + self.look.1, (2 * self.look.1).min(LOOK_AGAIN.1));
        let ((sender, segments), abort) = (unbounded(), self.over.child());
        let (Context { options, subscription, .. }, received, interrupt) =
            (self.context, engine.received(), abort.clone());
        let walsender = self.walsender;
        self.scope.spawn(move || {
            let (slot, publications, folder) =
                (&subscription.slot, &subscription.publications, &options.spool_dir);
            let request =
                Request { slot, publications, format, is_local_only, received, walsender, folder, room };
            let db = options.source.connect(&format!("bulk {}", subscription.name), &interrupt);
            match db.and_then(|mut db| bulk::decode(&mut db, &request, &Outlet::new(sender, interrupt))) {
                Err(error) if error.kind != Kind::Interrupted => {
                    tracing::info!("going on without decoding in bulk: {}", printable(&error.problem.message))
                }
                _ => {}
            }
        });
        self.run = Some(Run { segments, current: None, abort });
    }

    /// Gives the engine up to `most` messages.
    pub fn feed(&mut self, engine: &mut Engine, catalog: &mut dyn Catalog, most: usize) -> Result<Fed> {
        let Some(run) = &mut self.run else { return Ok(Fed::No) };
        if run.current.is_none() && !engine.is_between_transactions() {
            return Ok(Fed::No);
        }
        if self.context.board.notes().is_synchronous {
            engine.stop_at(Lsn::default());
        }
        for _ in 0..most {
            if !engine.wants_input() {
                break;
            }
            if let Some(item) = run.current.as_mut().map(Segment::next).transpose().map_err(lost)?.flatten() {
                engine.receive_bulk(item, catalog);
                continue;
            }
            match (run.segments.try_recv(), run.current.is_some()) {
                (Ok(segment), _) => run.current = Some(segment),
                (Err(TryRecvError::Empty), true) => {
                    engine.input_ran_dry();
                    return Ok(Fed::Partly);
                }
                (Err(TryRecvError::Empty), false) => return Ok(Fed::No),
                (Err(TryRecvError::Disconnected), true) if engine.is_between_transactions() => {
                    engine.stop_at(Lsn::default())
                }
                (Err(TryRecvError::Disconnected), true) => return Err(lost("it ended inside a transaction")),
                (Err(TryRecvError::Disconnected), false) => {
                    self.run = None;
                    return Ok(Fed::No);
                }
            }
        }
        Ok(if run.current.is_some() { Fed::Fully } else { Fed::No })
    }
}

fn lost(cause: impl std::fmt::Display) -> crate::error::Error {
    Kind::Transient.because(Problem::new(format!("lost the backlog that was decoded in bulk: {cause}")))
}
