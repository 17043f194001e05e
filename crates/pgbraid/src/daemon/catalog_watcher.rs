//! Watches both servers' catalogs while a stream runs, because the stream announces no DDL.

use std::cell::Cell;
use std::time::{Duration, Instant};

use pgbraid_core::tablesync::{SubscriptionRel, SyncState};
use pgbraid_pq::Interrupt;

use crate::apply::RelationCache;
use crate::catalog::fingerprint::Fingerprint;
use crate::pg::wait::{self, LogOnce};
use crate::pg::{Connections, Kind, Result, Servers};
use crate::state::Subscription;
use crate::tablesync::refresh::{PublicationRefresh, extend_publication};
use crate::tablesync::{CopyOptions, TableCopy};

const SHORTEST_PAUSE: Duration = Duration::from_secs(1);
const LONGEST_PAUSE: Duration = Duration::from_secs(30);
/// Each pause is this many times as long as the check before it, which bounds the load with thousands of tables.
const PAUSE_FACTOR: u32 = 50;
/// The catalogs are read in full this often even if their fingerprints have not changed, because a fingerprint does not
/// cover everything. It leaves out roles, for example.
const FULL_CHECK_EVERY: Duration = Duration::from_secs(30);

pub struct CatalogWatcher<'a> {
    pub servers: &'a Servers,
    pub subscription: &'a Subscription,
    pub options: CopyOptions,
    /// The source OIDs of the published tables that did not fit the target when the stream started.
    pub mismatched: Vec<u32>,
}

impl CatalogWatcher<'_> {
    /// Invalidates each table that is altered. Returns when the set of tables changes, which needs a new stream.
    pub fn watch(&self, cache: &RelationCache<'_>, interrupt: &Interrupt) -> Result<()> {
        loop {
            match self.watch_while_connected(cache, interrupt) {
                // The stream and the lease notice a lost server. A source that is shutting down still sends what it
                // has.
                Err(error) if error.kind == Kind::Transient => {}
                outcome => return outcome,
            }
        }
    }

    fn watch_while_connected(&self, cache: &RelationCache<'_>, interrupt: &Interrupt) -> Result<()> {
        interrupt.sleep(SHORTEST_PAUSE)?;
        let (mut subscription, mut warnings) = (self.subscription.clone(), LogOnce::default());
        let purpose = format!("catalog watcher {}", subscription.name);
        let source = &mut self.servers.source.connect(&purpose, interrupt)?;
        let mut both = Connections { source, target: &mut self.servers.target.connect(&purpose, interrupt)? };
        let of_source = Fingerprint::prepare(both.source, &[])?;
        let of_target = Fingerprint::prepare(both.target, &["pgbraid.subscription", "pgbraid.member"])?;
        loop {
            let started = Instant::now();
            let fingerprints = [of_source.read(both.source)?, of_target.read(both.target)?];
            subscription.refresh(both.target)?;
            let left_out = extend_publication(&subscription, both.source)?;
            if let Some(problem) = left_out.as_ref().filter(|it| warnings.is_due(it)) {
                tracing::warn!("{problem}");
            }
            let refresh = PublicationRefresh::compute(
                &TableCopy::new(self.servers, &subscription, self.options),
                &mut both,
            )?;
            if refresh.has_changes()
                || (refresh.deferred.is_empty() && refresh.mismatched_oids() != self.mismatched)
            {
                return Ok(());
            }
            cache.invalidate_changed(&mut both, &subscription.publications)?;
            interrupt.sleep(pause_after(started))?;
            // Tables that are being added or removed wait for time to pass or for a lock, which no fingerprint shows.
            let is_pending = |rel: &SubscriptionRel| rel.left.is_some() || rel.stage != SyncState::Ready;
            if left_out.is_some()
                || !refresh.deferred.is_empty()
                || !self.mismatched.is_empty()
                || refresh.rels.iter().any(is_pending)
            {
                continue;
            }
            let pause = Cell::new(SHORTEST_PAUSE);
            wait::until(
                interrupt,
                |_| pause.get(),
                || {
                    let polled_at = Instant::now();
                    let now = [of_source.read(both.source)?, of_target.read(both.target)?];
                    pause.set(pause_after(polled_at));
                    Ok((now != fingerprints || started.elapsed() > FULL_CHECK_EVERY).then_some(()))
                },
            )?;
        }
    }
}

fn pause_after(started: Instant) -> Duration {
    (PAUSE_FACTOR * started.elapsed()).clamp(SHORTEST_PAUSE, LONGEST_PAUSE)
}
