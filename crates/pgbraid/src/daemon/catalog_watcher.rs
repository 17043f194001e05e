//! Watches both servers' catalogs while a stream runs, because the stream announces no DDL, or not all of it.

use std::time::{Duration, Instant};

use parking_lot::Mutex;
use pgbraid_core::Lsn;
use pgbraid_core::tablesync::{Published, SubscriptionRel, SyncState};
use pgbraid_pq::Interrupt;

use super::drift_report;
use crate::apply::{RelationCache, SharedState};
use crate::catalog::fingerprint::Fingerprint;
use crate::catalog::publication;
use crate::ddl::capture;
use crate::ddl::level::{Reading, Standing};
use crate::drift::{self, Look};
use crate::pg::wait;
use crate::pg::{Connections, Error, Kind, Result, Servers};
use crate::state::status::Drift;
use crate::state::{self, Subscription, rels};
use crate::tablesync::refresh::{PublicationRefresh, extend_publication};
use crate::tablesync::{CopyOptions, TableCopy};

const SHORTEST_PAUSE: Duration = Duration::from_secs(1);
const LONGEST_PAUSE: Duration = Duration::from_secs(30);
/// The pauses are this many times as long as the checks, which bounds the load with thousands of tables.
const PAUSE_FACTOR: u32 = 50;
/// The catalogs are read in full this often even if their fingerprints have not changed, because a fingerprint does not
/// cover everything. It leaves out roles, for example.
const FULL_CHECK_EVERY: Duration = Duration::from_secs(30);
/// How long a check waits for the target to reach a reading. After that, the next check goes on with it.
const PATIENCE: Duration = Duration::from_millis(20);

/// Under `--follow-schema`, the published tables at the last reading that was level with the target.
pub struct LevelTables {
    pub published: Vec<Published>,
    /// These two are as in [`Reading`].
    pub last_ddl: Lsn,
    pub lsn: Lsn,
}

pub struct CatalogWatcher<'a> {
    pub servers: &'a Servers,
    pub subscription: &'a Subscription,
    pub shared: &'a SharedState,
    pub options: CopyOptions,
    /// The source OIDs of the published tables that did not fit the target when the stream started.
    pub mismatched: Vec<u32>,
    pub level: &'a Mutex<Option<LevelTables>>,
    /// Whether the stream has to end after the first level reading.
    pub is_level_awaited: bool,
}

/// What a check has found.
enum Outcome {
    NeedsStream,
    /// Nothing is left to do until a fingerprint changes.
    Settled,
    Unsettled,
}

struct Catalogs {
    look: Look,
    published: Vec<Published>,
    drift: Vec<Drift>,
}

impl CatalogWatcher<'_> {
    /// Invalidates each table that is altered, and looks for drift. Returns when the set of tables or partitions changes,
    /// which needs a new stream.
    pub fn watch(&self, cache: &RelationCache<'_>, interrupt: &Interrupt) -> Result<()> {
        // The stream and the lease notice a lost server. A source that is shutting down still sends what it has.
        let is_lost = |error: &Error| error.kind == Kind::Transient;
        wait::retry(interrupt, std::iter::repeat(Duration::ZERO), is_lost, || {
            self.watch_while_connected(cache, interrupt)
        })
    }

    fn watch_while_connected(&self, cache: &RelationCache<'_>, interrupt: &Interrupt) -> Result<()> {
        interrupt.sleep(SHORTEST_PAUSE)?;
        let mut subscription = self.subscription.clone();
        let purpose = format!("catalog watcher {}", subscription.name);
        let source = &mut self.servers.source.connect(&purpose, interrupt)?;
        let both =
            &mut Connections { source, target: &mut self.servers.target.connect(&purpose, interrupt)? };
        let of_source = Fingerprint::prepare(both.source, &["pg_event_trigger"])?;
        let of_target = Fingerprint::prepare(both.target, &["pgbraid.subscription", "pgbraid.member"])?;
        // The fingerprints at the last full check, unless it has left something pending.
        let mut settled: Option<([Vec<u8>; 2], Instant)> = None;
        // A reading that the target has yet to reach, and the fingerprints before it.
        let (mut reading, mut fingerprints) = (None, [Vec::new(), Vec::new()]);
        wait::until(interrupt, wait::proportional(PAUSE_FACTOR, SHORTEST_PAUSE, LONGEST_PAUSE), || {
            let started = Instant::now();
            if reading.is_none() {
                fingerprints = [of_source.read(both.source)?, of_target.read(both.target)?];
            }
            let since =
                settled.as_ref().filter(|(known, _)| *known == fingerprints).map(|(_, at)| at.elapsed());
            if since.is_some_and(|since| since < FULL_CHECK_EVERY) {
                return Ok(None);
            }
            subscription.refresh(both.target)?;
            let outcome = match subscription.follows_schema {
                false => self.check(both, &subscription)?,
                // A reading writes a marker, which an idle source is spared.
                true if since.is_some() => Outcome::Settled,
                true => self.check_when_level(both, &subscription, &mut reading)?,
            };
            match outcome {
                Outcome::NeedsStream => return Ok(Some(())),
                Outcome::Settled => settled = Some((fingerprints.clone(), started)),
                Outcome::Unsettled => settled = None,
            }
            cache.invalidate_changed(both, &subscription.publications).map(|()| None)
        })
    }

    fn check(&self, both: &mut Connections<'_>, subscription: &Subscription) -> Result<Outcome> {
        let left_out = extend_publication(subscription, both.source)?;
        let look = Look::take(both, subscription, true)?;
        if !look.new_partitions().is_empty() {
            return Ok(Outcome::NeedsStream);
        }
        look.record(both.target, subscription)?;
        let refresh = PublicationRefresh::compute(&self.copy(subscription), both, self.is_synchronous())?;
        if self.needs_stream(&refresh) {
            return Ok(Outcome::NeedsStream);
        }
        let is_retried = left_out.iter().any(|table| table.repairing);
        let found = [drift::of_structure(both, subscription, &refresh.rels)?, left_out].concat();
        drift_report::publish(self.shared, subscription, &refresh, found);
        Ok(if is_retried { Outcome::Unsettled } else { self.standing(subscription, &refresh) })
    }

    /// Like [`Self::check`], for a source whose catalog may be ahead of the stream. `pending` is a reading that the target
    /// had not reached at the last check.
    fn check_when_level(
        &self,
        both: &mut Connections<'_>,
        subscription: &Subscription,
        pending: &mut Option<Reading<Catalogs>>,
    ) -> Result<Outcome> {
        let reading = pending
            .take()
            .map_or_else(|| Reading::take(both, subscription, |both| read(both, subscription)), Ok)?;
        match reading.standing(both.target, subscription, PATIENCE)? {
            Standing::Level => {}
            Standing::Outdated => return Ok(Outcome::Unsettled),
            Standing::Ahead => {
                *pending = Some(reading);
                return Ok(Outcome::Unsettled);
            }
        }
        let Reading { value: Catalogs { look, published, drift }, last_ddl, lsn, .. } = reading;
        let is_stored =
            both.target.transaction(|db| match state::ddl::hold_at(db, &subscription.name, last_ddl)? {
                true => look.store(db, subscription).map(|()| true),
                false => Ok(false),
            })?;
        if !is_stored {
            return Ok(Outcome::Unsettled);
        }
        let refresh =
            PublicationRefresh::of(&self.copy(subscription), both, &published, self.is_synchronous())?;
        *self.level.lock() = Some(LevelTables { published, last_ddl, lsn });
        drift_report::publish(self.shared, subscription, &refresh, drift);
        let needs_stream = self.needs_stream(&refresh) || self.is_level_awaited;
        Ok(if needs_stream { Outcome::NeedsStream } else { self.standing(subscription, &refresh) })
    }

    fn copy<'a>(&'a self, subscription: &'a Subscription) -> TableCopy<'a> {
        TableCopy::new(self.servers, subscription, self.options)
    }

    fn is_synchronous(&self) -> bool {
        self.shared.source().is_synchronous
    }

    fn needs_stream(&self, refresh: &PublicationRefresh) -> bool {
        refresh.has_changes() || (refresh.deferred.is_empty() && refresh.mismatched_oids() != self.mismatched)
    }

    /// Some tables wait for time to pass, for a lock or for a role's attribute, which no fingerprint shows.
    fn standing(&self, subscription: &Subscription, refresh: &PublicationRefresh) -> Outcome {
        let is_pending =
            |rel: &SubscriptionRel| rel.left > subscription.progress || rel.stage != SyncState::Ready;
        let waits = !refresh.deferred.is_empty()
            || !self.mismatched.is_empty()
            || refresh.rels.iter().any(is_pending);
        if waits { Outcome::Unsettled } else { Outcome::Settled }
    }
}

fn read(both: &mut Connections<'_>, subscription: &Subscription) -> Result<Catalogs> {
    if subscription.own_publication
        && let Err(error) = capture::restore_updates(both.source)
    {
        if error.code.is_none() {
            return Err(error);
        }
        tracing::warn!("{}", error.context("cannot give a table with no key its replica identity").problem);
    }
    let rels = rels::load(both.target, &subscription.name)?;
    Ok(Catalogs {
        look: Look::take(both, subscription, true)?,
        published: publication::tables(both.source, &subscription.publications)?,
        drift: drift::of_structure(both, subscription, &rels)?,
    })
}
