//! Passes what is on the board to a running engine, and what the engine does to the board.

use std::time::Duration;

use pgbraid_core::engine::{Engine, Gauges, Limits};
use pgbraid_core::{Lsn, Problem};

use crate::context::{Context, Options, Streaming};
use crate::error::{Kind, Result};
use crate::target::orders::Orders;
use crate::target::state::Lane;

/// The helper lane has few tables, and gets this share of `--memory` and at most this many writers.
const HELPER_SHARE: usize = 4;
const HELPER_WRITERS: usize = 2;
/// A source that is shutting down is given what it has sent, unless the target stalls for the first
/// of these times or needs more than the second. A synchronous standby stays as long as it keeps up:
/// a smart shutdown waits for sessions whose commits wait for it.
const FAREWELL: (Duration, Duration) = (Duration::from_secs(2), Duration::from_secs(10));
/// The board is looked at this often at most.
const INTERVAL: Duration = Duration::from_millis(4);

pub fn limits(options: &Options, lane: Lane) -> Limits {
    let Options { memory, writers, spool_limit, streaming, .. } = *options;
    match lane {
        Lane::Main => Limits {
            spool_bytes: spool_limit,
            speculates: streaming == Streaming::Parallel,
            is_relaxed: options.is_relaxed,
            ..Limits::within(memory - memory / HELPER_SHARE, writers)
        },
        Lane::Helper => Limits::within(memory / HELPER_SHARE, writers.min(HELPER_WRITERS)),
    }
}

/// Tells the other threads that the daemon has the subscription.
pub fn take(context: &Context) {
    let mut notes = context.board.notes();
    (notes.owned, notes.orders) = (Some(context.subscription.clone()), Orders::default());
    (notes.writers, notes.obeyed) = (context.options.writers, 0);
    notes.gauges.reached = context.subscription.progress.unwrap_or_default();
}

pub struct Helm<'a> {
    context: &'a Context,
    options: Options,
    pub lane: Lane,
    walsender: i32,
    /// The number of the orders that the stream follows.
    orders: i64,
    /// They hold only from the next stream on.
    is_outdated: bool,
    pub is_holding: bool,
    /// The source has long been shutting down, and may be waiting for our ordinary connections.
    pub is_lingering: bool,
    looked_at: Option<Duration>,
    leaving_since: Option<Duration>,
    /// When a writer last finished a job.
    pub worked_at: Duration,
}

impl<'a> Helm<'a> {
    pub fn new(context: &'a Context, lane: Lane, walsender: i32) -> Self {
        if lane == Lane::Main {
            let mut notes = context.board.notes();
            (notes.walsender, notes.writers) = (Some(walsender), context.options.writers);
            notes.clear_trouble();
        }
        Self {
            context,
            options: context.options.clone(),
            lane,
            walsender,
            orders: context.subscription.orders,
            is_outdated: context.subscription.paused,
            is_holding: false,
            is_lingering: false,
            looked_at: None,
            leaving_since: None,
            worked_at: Duration::ZERO,
        }
    }

    /// Fails if the stream has to be dropped.
    pub fn attend(&mut self, engine: &mut Engine, now: Duration) -> Result<()> {
        if self.looked_at.is_some_and(|then| now < then + INTERVAL) {
            return Ok(());
        }
        self.looked_at = Some(now);
        let lost = |message: &str| Err(Kind::Transient.because(Problem::new(message)));
        let mut notes = self.context.board.notes();
        self.leaving_since =
            self.leaving_since.or(notes.is_source_leaving.then_some(now)).filter(|_| notes.is_source_leaving);
        if !engine.is_busy() {
            self.worked_at = now;
        }
        self.is_lingering = self.leaving_since.is_some_and(|since| now > since + FAREWELL.1);
        let has_stalled =
            self.leaving_since.is_some_and(|since| now > self.worked_at.max(since) + FAREWELL.0);
        if has_stalled || (self.is_lingering && !(notes.is_synchronous && self.lane == Lane::Main)) {
            return lost("the source is shutting down, so pgbraid let go of it");
        }
        if self.lane == Lane::Helper {
            return Ok(());
        }
        if notes.walsender != Some(self.walsender) {
            return lost("lost the connection to the source: its walsender has ended");
        }
        if notes.orders.number > self.orders {
            self.obey(&notes.orders, engine);
            notes.writers = self.options.writers;
        }
        // Orders that the lease has yet to fetch may include a hold.
        let hold = if notes.orders.number < self.orders { Some(Lsn::default()) } else { notes.orders.hold };
        self.is_holding = hold.is_some();
        engine.hold_at(hold);
        engine.set_synchronous(notes.is_synchronous);
        if self.is_outdated {
            engine.stop_at(Lsn::default());
        } else if notes.orders.number >= self.orders {
            notes.obeyed = self.orders;
        }
        (notes.gauges, notes.counters) = (engine.gauges(now), engine.counters());
        Ok(())
    }

    fn obey(&mut self, orders: &Orders, engine: &mut Engine) {
        let fixed =
            |options: &Options| (options.streaming, options.policy.on_conflict, options.policy.on_missing);
        let (before, old_limits) = (fixed(&self.options), limits(&self.options, self.lane));
        self.options.tune(&orders.settings);
        self.orders = orders.number;
        self.is_outdated |= orders.paused || fixed(&self.options) != before;
        let new_limits = limits(&self.options, self.lane);
        if new_limits != old_limits {
            engine.set_limits(new_limits);
        }
        if new_limits.writers != old_limits.writers {
            tracing::info!("going on with {} writer(s)", new_limits.writers);
        }
    }

    /// Leaves on the board what still holds when the stream has ended.
    pub fn leave(&self, engine: &Engine) {
        let mut notes = self.context.board.notes();
        notes.totals += engine.counters();
        if self.lane == Lane::Main {
            let Gauges { reached, first_waiting, prepared, .. } = engine.gauges(Duration::MAX);
            notes.gauges = Gauges { reached, first_waiting, prepared, ..Gauges::default() };
            (notes.counters, notes.walsender) = Default::default();
        }
    }
}
