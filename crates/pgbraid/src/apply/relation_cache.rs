//! The descriptions that a stream has read from the catalogs, and their invalidation.
//!
//! The stream announces no DDL on the target, and not all DDL on the source. So the catalog watcher reads the same
//! descriptions again from time to time, and the engine is told about each table that differs.

use hashbrown::HashMap;
use parking_lot::Mutex;
use pgbraid_core::apply::{Description, Event};
use pgbraid_core::relation::{SourceDetails, TargetTable};
use pgbraid_core::text::printable;

use super::events::EventQueue;
use crate::catalog::published;
use crate::catalog::target::{self, Wanted};
use crate::pg::{Connections, Result};

/// The entries go by the OID of the source table.
pub struct RelationCache<'a> {
    entries: Mutex<HashMap<u32, Entry>>,
    events: &'a EventQueue,
}

#[derive(Clone)]
struct Entry {
    target: TargetTable,
    /// What the source's catalog says about the table. It is read only for the few tables whose binding needs it.
    details: Option<SourceDetails>,
}

impl<'a> RelationCache<'a> {
    pub(super) fn new(events: &'a EventQueue) -> Self {
        Self { entries: Mutex::default(), events }
    }

    /// Gives the engine a description. That happens under the lock, so its invalidation cannot reach the engine first.
    ///
    /// `details` is what the source's catalog has said, if it was read. It is watched too.
    pub(super) fn answer(&self, oid: u32, description: Description, details: Option<SourceDetails>) {
        let target = &description.target;
        let mut entries = self.entries.lock();
        // The watcher compares only the newest description, so a change that this lookup has found is reported here.
        if entries.remove(&oid).is_some_and(|earlier| Some(&earlier.target) != target.as_ref()) {
            self.events.post_event(Event::Invalidated(oid));
        }
        entries.extend(target.clone().map(|target| (oid, Entry { target, details })));
        self.events.post_event(Event::Described(oid, Box::new(description)));
    }

    pub(super) fn clear(&self) {
        self.entries.lock().clear();
    }

    /// Watches a table that was described before the engine asked for it. `None` means that the target has no such
    /// table.
    pub(super) fn set_unasked(&self, oid: u32, target: Option<TargetTable>) {
        match target {
            Some(target) => self.entries.lock().insert(oid, Entry { target, details: None }),
            None => self.entries.lock().remove(&oid),
        };
    }

    pub(super) fn target(&self, oid: u32) -> Option<TargetTable> {
        self.entries.lock().get(&oid).map(|entry| entry.target.clone())
    }

    /// Reads both catalogs, and invalidates each table that has changed, for example by a new trigger or index.
    pub fn invalidate_changed(&self, both: &mut Connections<'_>, publications: &[String]) -> Result<()> {
        let cached: Vec<(u32, Entry)> = self.entries.lock().clone().into_iter().collect();
        let wanted: Vec<_> =
            cached.iter().map(|(_, it)| Wanted { oid: Some(it.target.oid), name: &it.target.name }).collect();
        let targets = target::describe(both.target, &wanted)?;
        let oids: Vec<u32> =
            cached.iter().filter(|(_, it)| it.details.is_some()).map(|(oid, _)| *oid).collect();
        let details = if oids.is_empty() {
            HashMap::new()
        } else {
            published::details(both.source, &oids, publications)?
        };

        for ((oid, entry), target) in cached.iter().zip(targets) {
            let side = match details.get(oid) {
                _ if target.as_ref() != Some(&entry.target) => "target",
                Some(now) if entry.details.as_ref() != Some(now) => "source",
                _ => continue,
            };
            let mut entries = self.entries.lock();
            // DDL of the source's has changed the table, and has emptied the cache.
            if entries.remove(oid).is_none() {
                continue;
            }
            self.events.post_event(Event::Invalidated(*oid));
            tracing::info!("{} has changed on the {side}", printable(&entry.target.name.to_string()));
        }
        Ok(())
    }
}
