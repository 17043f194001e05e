//! Watches both servers' catalogs while a stream runs, because the stream announces no DDL.

use std::time::{Duration, Instant};

use pgbraid_core::tablesync::{SubscriptionRel, SyncState};
use pgbraid_pq::Interrupt;

use super::drift_report;
use crate::apply::{RelationCache, SharedState};
use crate::catalog::fingerprint::Fingerprint;
use crate::drift::Look;
use crate::pg::wait;
use crate::pg::{Connections, Error, Kind, Result, Servers};
use crate::state::Subscription;
use crate::tablesync::refresh::{PublicationRefresh, extend_publication};
use crate::tablesync::{CopyOptions, TableCopy};

const SHORTEST_PAUSE: Duration = Duration::from_secs(1);
const LONGEST_PAUSE: Duration = Duration::from_secs(30);
/// The pauses are this many times as long as the checks, which bounds the load with thousands of tables.
const PAUSE_FACTOR: u32 = 50;
/// The catalogs are read in full this often even if their fingerprints have not changed, because a fingerprint does not
/// cover everything. It leaves out roles, for example.
const FULL_CHECK_EVERY: Duration = Duration::from_secs(30);

pub struct CatalogWatcher<'a> {
    pub servers: &'a Servers,
    pub subscription: &'a Subscription,
    pub shared: &'a SharedState,
    pub options: CopyOptions,
    /// The source OIDs of the published tables that did not fit the target when the stream started.
    pub mismatched: Vec<u32>,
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
        let mut both = Connections { source, target: &mut self.servers.target.connect(&purpose, interrupt)? };
        let of_source = Fingerprint::prepare(both.source, &[])?;
        let of_target = Fingerprint::prepare(both.target, &["pgbraid.subscription", "pgbraid.member"])?;
        // The fingerprints at the last full check, unless it has left something pending.
        let mut settled: Option<([Vec<u8>; 2], Instant)> = None;
        wait::until(interrupt, wait::proportional(PAUSE_FACTOR, SHORTEST_PAUSE, LONGEST_PAUSE), || {
            let (started, fingerprints) =
                (Instant::now(), [of_source.read(both.source)?, of_target.read(both.target)?]);
            if settled
                .as_ref()
                .is_some_and(|(known, at)| *known == fingerprints && at.elapsed() < FULL_CHECK_EVERY)
            {
                return Ok(None);
            }
            subscription.refresh(both.target)?;
            let left_out = extend_publication(&subscription, both.source)?;
            let look = Look::take(&mut both, &subscription, true)?;
            if !look.new_partitions().is_empty() {
                return Ok(Some(()));
            }
            look.record(both.target, &subscription)?;
            let (copy, is_synchronous) = (
                TableCopy::new(self.servers, &subscription, self.options),
                self.shared.source().is_synchronous,
            );
            let refresh = PublicationRefresh::compute(&copy, &mut both, is_synchronous)?;
            if refresh.has_changes()
                || (refresh.deferred.is_empty() && refresh.mismatched_oids() != self.mismatched)
            {
                return Ok(Some(()));
            }
            cache.invalidate_changed(&mut both, &subscription.publications)?;

            let is_retried = left_out.iter().any(|table| table.repairing) || !refresh.deferred.is_empty();
            drift_report::publish(self.shared, &mut both, &subscription, &refresh, left_out)?;
            // Some tables wait for time to pass, for a lock or for a role's attribute, which no fingerprint shows.
            let is_pending =
                |rel: &SubscriptionRel| rel.left > subscription.progress || rel.stage != SyncState::Ready;
            let is_settled =
                !is_retried && self.mismatched.is_empty() && !refresh.rels.iter().any(is_pending);
            settled = is_settled.then_some((fingerprints, started));
            Ok(None)
        })
    }
}
