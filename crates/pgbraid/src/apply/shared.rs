//! What the threads of one daemon tell each other. Nothing that has to survive the daemon is kept here.
//!
//! Each part has its own lock. No thread holds two of them at once.

use std::sync::Arc;
use std::time::{Duration, Instant};

use hashbrown::HashMap;
use parking_lot::{Mutex, MutexGuard};
use pgbraid_core::Lsn;
use pgbraid_core::Problem;
use pgbraid_core::apply::{Counters, Engine, Gauges, Lag};
use pgbraid_core::protocol::POSTGRES_EPOCH;
use pgbraid_pq::Interrupt;

use crate::pg::{Db, Error, Kind, Result, sqlstate};
use crate::source::server;
use crate::state::control::Control;
use crate::state::status::{Condition, Drift, Report, SourceSample};
use crate::state::{SlotKind, Subscription};

/// A transient error is reported once it has kept coming for this long.
const TROUBLE_AFTER: Duration = Duration::from_secs(3);
/// It is then reported until it has stayed away for this long.
const TROUBLE_OVER_AFTER: Duration = Duration::from_secs(15);

/// All clones share the same state.
#[derive(Clone, Default)]
pub struct SharedState(Arc<Parts>);

#[derive(Default)]
struct Parts {
    role: Mutex<Role>,
    requests: Mutex<Requests>,
    source: Mutex<SourceState>,
    stats: Mutex<Stats>,
    suspects: Mutex<Suspects>,
}

/// Whether this daemon runs the subscription.
#[derive(Clone, Default)]
pub enum Role {
    #[default]
    Starting,
    /// Another daemon runs it.
    Standby,
    /// This daemon runs it. The subscription is as it was at the takeover, or after the last pause.
    Active(Arc<Subscription>),
}

/// The operator's requests. The lease fetches them, and the stream acknowledges them.
#[derive(Default)]
pub struct Requests {
    pub latest: Control,
    pub acked_version: i64,
}

/// What the source monitor knows.
#[derive(Clone, Copy, Default)]
pub struct SourceState {
    pub is_synchronous: bool,
    pub is_shutting_down: bool,
    /// The process id of the apply slot's walsender. The stream sets it, and the monitor clears it if that has gone.
    pub walsender: Option<i32>,
}

impl SourceState {
    /// Forgets the walsender, and returns false, if a query has found that another `reader` or none has the slot. `before`
    /// is the walsender from before that query. A stream that has started since has another one, which stays.
    pub fn keep_walsender(&mut self, before: Option<i32>, reader: Option<i32>) -> bool {
        self.walsender.take_if(|pid| Some(*pid) == before && reader != before).is_none()
    }
}

/// What the drift monitor and the other threads tell each other.
#[derive(Default)]
pub struct Suspects {
    /// A table waits for a comparison.
    pub is_comparison_due: bool,
    /// Raised when a suspicion has ended, or has been found to need the user. Each stream has its own.
    pub decided: Interrupt,
    /// The last TRUNCATE that was applied to each target table.
    truncates: HashMap<u32, AppliedTruncate>,
}

struct AppliedTruncate {
    commit: Lsn,
    /// When it was applied, and when the one before it was.
    times: [Option<Instant>; 2],
}

impl Suspects {
    pub(super) fn note_truncate(&mut self, table: u32, commit: Lsn) {
        let previous = self.truncates.get(&table).and_then(|it| it.times[0]);
        self.truncates.insert(table, AppliedTruncate { commit, times: [Some(Instant::now()), previous] });
    }

    /// Whether the target table was truncated twice within this time before now.
    pub fn is_often_truncated(&self, table: u32, within: Duration) -> bool {
        self.truncates.get(&table).and_then(|it| it.times[1]).is_some_and(|at| at.elapsed() < within)
    }

    /// Whether the target table was truncated by a transaction that committed at or after `lsn`.
    pub fn is_truncated_since(&self, table: u32, lsn: Lsn) -> bool {
        self.truncates.get(&table).is_some_and(|it| it.commit >= lsn)
    }
}

/// What `status` and the metrics show.
#[derive(Default)]
pub struct Stats {
    pub condition: Condition,
    pub writers: usize,
    pub writers_reason: &'static str,
    pub source: Option<SourceSample>,
    pub lag: Lag,
    pub gauges: Gauges,
    pub drift: Vec<Drift>,
    /// The counters of the apply slot's current stream.
    pub stream_counters: Counters,
    /// The counters of all streams that have ended.
    ended_counters: Counters,
    trouble: Option<Trouble>,
}

/// Transient errors that keep coming.
struct Trouble {
    text: String,
    began: Instant,
    last_seen: Instant,
    /// The last error was a failure to connect. The next attempt may take any time, so the error counts as present
    /// until a server answers.
    is_cut_off: bool,
    /// The last error was a query's lock timeout at this LSN. A stream starts in spite of that lock, so the error is
    /// over only once the stream has passed the LSN.
    locked_at: Option<Lsn>,
}

impl SharedState {
    pub fn role(&self) -> Role {
        self.0.role.lock().clone()
    }

    pub fn set_role(&self, role: Role) {
        match &role {
            Role::Starting => {}
            Role::Standby => {
                *self.source() = SourceState::default();
                let mut stats = self.stats();
                *stats = Stats { ended_counters: stats.ended_counters, ..Stats::default() };
            }
            Role::Active(subscription) => {
                *self.requests() = Requests::default();
                self.stats().gauges.reached = subscription.progress.unwrap_or_default();
            }
        }
        *self.0.role.lock() = role;
    }

    /// Replaces the subscription after a pause, in which its tables may have been changed.
    pub fn renew_owned(&self, subscription: Subscription) {
        *self.0.role.lock() = Role::Active(Arc::new(subscription));
    }

    /// The subscription, while this daemon runs it.
    pub fn owned(&self) -> Option<Arc<Subscription>> {
        if let Role::Active(subscription) = self.role() { Some(subscription) } else { None }
    }

    pub fn requests(&self) -> MutexGuard<'_, Requests> {
        self.0.requests.lock()
    }

    pub fn source(&self) -> MutexGuard<'_, SourceState> {
        self.0.source.lock()
    }

    pub fn stats(&self) -> MutexGuard<'_, Stats> {
        self.0.stats.lock()
    }

    pub fn suspects(&self) -> MutexGuard<'_, Suspects> {
        self.0.suspects.lock()
    }

    /// Asks the source whether its commits wait for the subscription of this name.
    pub fn update_synchronous(&self, source: &mut Db, name: &str) -> Result<()> {
        let is_synchronous = server::waits_for(source, name)?;
        if std::mem::replace(&mut self.source().is_synchronous, is_synchronous) != is_synchronous {
            tracing::info!(
                "{} a synchronous standby of the source",
                if is_synchronous { "now" } else { "no longer" }
            );
        }
        Ok(())
    }

    /// Keeps those of a stream's statistics that still hold after its end.
    pub(super) fn end_stream(&self, slot: SlotKind, engine: &Engine) {
        if slot == SlotKind::Apply {
            self.source().walsender = None;
        }
        let mut stats = self.stats();
        stats.ended_counters += engine.counters();
        if slot == SlotKind::Apply {
            let Gauges { reached, first_waiting, prepared, .. } = engine.gauges(Duration::MAX);
            stats.gauges = Gauges { reached, first_waiting, prepared, ..Gauges::default() };
            stats.stream_counters = Counters::default();
        }
    }

    pub fn report(&self) -> Report {
        let acked_version = self.requests().acked_version;
        let synchronous = self.source().is_synchronous;
        let stats = self.stats();
        let gauges = &stats.gauges;
        let first_waiting = gauges.first_waiting.map(|micros| micros as f64 / 1e6 + POSTGRES_EPOCH as f64);
        Report {
            acked_version,
            writers: stats.writers,
            writers_reason: stats.writers_reason.into(),
            synchronous,
            trouble: stats
                .trouble
                .as_ref()
                .filter(|it| it.is_reported() && !it.is_passed(stats.reached()))
                .map(|it| it.text.clone()),
            source: stats.source,
            behind_since: stats.lag.behind_since(stats.reached(), first_waiting),
            gain: stats.lag.gain(),
            drift: stats.drift.clone(),
            awaited_node: gauges.awaited_node.clone(),
            command: crate::report::hints::daemon_command(),
            held_bytes: gauges.held_bytes,
            spooled_bytes: gauges.spooled_bytes,
            open_streams: gauges.open_streams,
            prepared_transactions: gauges.prepared,
            demoted_tables: gauges.demoted.iter().map(ToString::to_string).collect(),
            counters: stats
                .counters()
                .all()
                .into_iter()
                .map(|(name, _, count)| (name.into(), count))
                .collect(),
        }
    }
}

impl Stats {
    pub(super) fn start_stream(&mut self, writers: usize) {
        self.writers = writers;
        self.trouble.take_if(|it| it.locked_at.is_none());
    }

    pub fn note_trouble(&mut self, error: &Error) {
        let now = Instant::now();
        let reached = self.reached();
        let earlier = self.trouble.take().filter(|it| it.is_current() && !it.is_passed(reached));
        let began = earlier.map_or(now, |earlier| earlier.began);
        let is_cut_off =
            error.has_code(sqlstate::CONNECTION_FAILURE) || error.has_code(sqlstate::CONNECTION_REJECTED);
        // Any reader of the state sees this text, so leave out what may quote a row. The log has all of it.
        let text = match error.kind {
            Kind::Transient if is_cut_off || (error.commit.is_none() && error.code.is_none()) => {
                error.problem.to_string()
            }
            Kind::Transient => Problem { detail: Vec::new(), ..(*error.problem).clone() }.to_string(),
            _ => "the daemon had an error; see its log for the cause".to_owned(),
        };
        let locked_at =
            (error.commit.is_none() && error.has_code(sqlstate::LOCK_NOT_AVAILABLE)).then_some(reached);
        self.trouble = Some(Trouble { text, began, last_seen: now, is_cut_off, locked_at });
    }

    pub fn note_source_answered(&mut self) {
        if let Some(trouble) = &mut self.trouble {
            trouble.is_cut_off = false;
        }
    }

    pub fn counters(&self) -> Counters {
        let mut all = self.ended_counters;
        all += self.stream_counters;
        all
    }

    /// The target has every change that commits before this.
    pub fn reached(&self) -> Lsn {
        self.gauges.reached.max(self.condition.applied.unwrap_or_default())
    }
}

impl Trouble {
    fn is_passed(&self, reached: Lsn) -> bool {
        self.locked_at.is_some_and(|lsn| reached > lsn)
    }

    fn last_seen(&self) -> Instant {
        if self.is_cut_off { Instant::now() } else { self.last_seen }
    }

    fn is_current(&self) -> bool {
        self.last_seen().elapsed() < TROUBLE_OVER_AFTER
    }

    fn is_reported(&self) -> bool {
        self.is_current() && self.last_seen() - self.began >= TROUBLE_AFTER
    }
}

#[cfg(test)]
mod tests {
    use pgbraid_core::Problem;

    use super::*;
    use crate::pg::Kind;

    #[test]
    fn only_the_walsender_that_a_query_has_missed_is_forgotten() {
        for (before, reader, stays) in
            [(Some(7), Some(7), true), (Some(7), None, false), (Some(6), None, true), (None, None, true)]
        {
            let mut state = SourceState { walsender: Some(7), ..SourceState::default() };
            assert_eq!((state.keep_walsender(before, reader), state.walsender.is_some()), (stays, stays));
        }
    }

    #[test]
    fn only_a_failure_to_connect_is_still_reported_long_after_it_came() {
        for (code, lasts) in [(sqlstate::CONNECTION_FAILURE, true), (sqlstate::DEADLOCK_DETECTED, false)] {
            let shared = SharedState::default();
            shared.stats().note_trouble(&Error {
                code: Some(code.into()),
                ..Kind::Transient.because(Problem::new("no"))
            });
            assert_eq!(shared.report().trouble, None);
            if let Some(trouble) = &mut shared.stats().trouble {
                trouble.began -= TROUBLE_AFTER + TROUBLE_OVER_AFTER;
                trouble.last_seen -= TROUBLE_OVER_AFTER;
            }
            assert_eq!(shared.report().trouble.is_some(), lasts);
        }
    }
}
