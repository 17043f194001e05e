//! Watches both servers' catalogs while a stream runs, because the stream announces no DDL.

use std::time::{Duration, Instant};

use pgbraid_pq::Interrupt;

use crate::apply::RelationCache;
use crate::pg::wait::LogOnce;
use crate::pg::{Connections, Kind, Result, Servers};
use crate::state::Subscription;
use crate::tablesync::refresh::{PublicationRefresh, extend_publication};
use crate::tablesync::{CopyOptions, TableCopy};

const SHORTEST_PAUSE: Duration = Duration::from_secs(1);
const LONGEST_PAUSE: Duration = Duration::from_secs(30);
/// Each pause is this many times as long as the check before it, which bounds the load with thousands of tables.
const PAUSE_FACTOR: u32 = 50;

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
                // The stream and the lease notice a lost server. A source that is shutting down still sends what it has.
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
        loop {
            let started = Instant::now();
            subscription.refresh(both.target)?;
            if let Some(problem) =
                extend_publication(&subscription, both.source)?.filter(|it| warnings.is_due(it))
            {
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
            interrupt.sleep((PAUSE_FACTOR * started.elapsed()).clamp(SHORTEST_PAUSE, LONGEST_PAUSE))?;
        }
    }
}
