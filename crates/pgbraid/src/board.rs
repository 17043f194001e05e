//! What the threads of one daemon tell each other. Nothing that must survive it is kept here.

use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};

use pgbraid_core::engine::{Counters, Gauges};
use pgbraid_core::lag::Lag;

use crate::db::{REJECTED, UNREACHABLE};
use crate::error::Error;
use crate::source::server::Glance;
use crate::target::orders::Orders;
use crate::target::state::Subscription;
use crate::target::status::{Condition, Report, Sighting};

/// PostgreSQL counts time from 2000, this many seconds after 1970.
pub const POSTGRES_EPOCH: i64 = 946_684_800;
/// An error that may pass by itself is reported once it has kept coming for the first of these
/// times, and until it has stayed away for the second.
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
    /// The last error was a failure to connect. The next attempt may take any time, so it lasts until a server answers.
    pub is_cut_off: bool,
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
        let began = self.current_trouble().map_or_else(Instant::now, |(_, began, _)| began);
        self.trouble = Some((error.problem.to_string(), began, Instant::now()));
        self.is_cut_off = error.has_code(UNREACHABLE) || error.has_code(REJECTED);
    }

    fn current_trouble(&self) -> Option<(&str, Instant, Instant)> {
        let (text, began, last) = self.trouble.as_ref()?;
        let last = if self.is_cut_off { Instant::now() } else { *last };
        (last.elapsed() < TROUBLE.1).then_some((text, *began, last))
    }

    /// Another daemon has the subscription, so all that was known of it goes out of date.
    pub fn stand_by(&mut self) {
        *self = Self { is_standby: true, totals: self.totals, ..Self::default() };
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
        let trouble = self.current_trouble().filter(|&(_, began, last)| last - began >= TROUBLE.0);
        Report {
            obeyed: self.obeyed,
            writers: self.writers,
            synchronous: self.is_synchronous,
            trouble: trouble.map(|(text, ..)| text.into()),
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

#[cfg(test)]
mod tests {
    use pgbraid_core::Problem;

    use super::*;
    use crate::error::Kind;

    #[test]
    fn only_a_failure_to_connect_is_still_reported_long_after_it_came() {
        for (code, lasts) in [(UNREACHABLE, true), ("40001", false)] {
            let mut notes = Notes::default();
            notes.note_trouble(&Error {
                code: Some(code.into()),
                ..Kind::Transient.because(Problem::new("no"))
            });
            assert_eq!(notes.report().trouble, None);
            let (_, began, last) = notes.trouble.as_mut().unwrap();
            (*began, *last) = (*began - TROUBLE.0 - TROUBLE.1, *last - TROUBLE.1);
            assert_eq!(notes.report().trouble.is_some(), lasts);
        }
    }
}
