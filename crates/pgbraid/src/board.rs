//! What the threads of one daemon tell each other. Nothing that must survive it is kept here.

use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};

use pgbraid_core::engine::{Counters, Gauges};
use pgbraid_core::lag::Lag;

use crate::error::Error;
use crate::source::server::Glance;
use crate::target::orders::Orders;
use crate::target::state::Subscription;
use crate::target::status::{Condition, Report, Sighting};

/// PostgreSQL counts time from 2000, this many seconds after 1970.
pub const POSTGRES_EPOCH: i64 = 946_684_800;
/// An error that may pass by itself is reported once it has kept coming for the first of these
/// times, and until it has stayed away for the second, which outlasts an attempt to connect.
const TROUBLE: (Duration, Duration) = (Duration::from_secs(3), Duration::from_secs(15));

/// Clones are the same board.
#[derive(Clone, Default)]
pub struct Board(Arc<Mutex<Notes>>);

#[derive(Default)]
pub struct Notes {
    /// Another daemon has the subscription.
    pub is_standby: bool,
    /// The subscription as it was when this daemon took it over, for as long as it has it.
    pub owned: Option<Subscription>,
    /// Why the tenure was ended from the side.
    pub ended_by: Option<Error>,
    pub orders: Orders,
    pub obeyed: i64,
    pub condition: Condition,
    pub writers: usize,
    pub is_synchronous: bool,
    /// The source is shutting down, and waits for the streams to be confirmed or to end.
    pub is_source_leaving: bool,
    /// The process that sends the main lane's stream. The sentry takes it away if the source has lost it.
    pub walsender: Option<i32>,
    pub source: Option<Sighting>,
    pub lag: Lag,
    pub gauges: Gauges,
    /// Those of the streams that have ended.
    pub totals: Counters,
    /// Those of the main lane's stream.
    pub counters: Counters,
    /// The last error that may pass by itself, when such errors began, and when it came.
    trouble: Option<(String, Instant, Instant)>,
}

impl From<Glance> for Sighting {
    fn from(Glance { time, position, retained, .. }: Glance) -> Self {
        Self { time, position, retained }
    }
}

impl Board {
    pub fn notes(&self) -> MutexGuard<'_, Notes> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

impl Notes {
    pub fn note_trouble(&mut self, error: &Error) {
        let began =
            self.trouble.take().filter(|(.., last)| last.elapsed() < TROUBLE.1).map(|(_, began, _)| began);
        self.trouble = Some((error.problem.to_string(), began.unwrap_or_else(Instant::now), Instant::now()));
    }

    pub fn clear_trouble(&mut self) {
        self.trouble = None;
    }

    pub fn all_counters(&self) -> Counters {
        let mut all = self.totals;
        all += self.counters;
        all
    }

    /// The target has every change that commits before this.
    pub fn reached(&self) -> pgbraid_core::Lsn {
        self.gauges.reached.max(self.condition.applied.unwrap_or_default())
    }

    pub fn report(&self) -> Report {
        let gauges = &self.gauges;
        let first_waiting = gauges.first_waiting.map(|micros| micros as f64 / 1e6 + POSTGRES_EPOCH as f64);
        let trouble = self
            .trouble
            .as_ref()
            .filter(|(_, began, last)| *last - *began >= TROUBLE.0 && last.elapsed() < TROUBLE.1);
        Report {
            obeyed: self.obeyed,
            writers: self.writers,
            synchronous: self.is_synchronous,
            trouble: trouble.map(|(text, ..)| text.clone()),
            source: self.source,
            behind_since: self.lag.behind_since(self.reached(), first_waiting),
            gain: self.lag.gain(),
            held_bytes: gauges.held_bytes,
            spooled_bytes: gauges.spooled_bytes,
            open_streams: gauges.open_streams,
            prepared_transactions: gauges.prepared,
            demoted_tables: gauges.demoted.iter().map(ToString::to_string).collect(),
            counters: self
                .all_counters()
                .all()
                .into_iter()
                .map(|(name, _, count)| (name.into(), count))
                .collect(),
        }
    }
}
