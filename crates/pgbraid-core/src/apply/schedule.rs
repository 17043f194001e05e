//! Decides which rows of a batch may be applied before earlier batches commit.
//!
//! Dependencies are tracked per row, by a hash of table and key: a hash collision only makes a row wait. Dependencies
//! that the stream does not show, through a second unique index, are not tracked. They show up as failures. The table
//! is then *demoted*: for a while, all its rows wait for their batch's turn.

use std::sync::Arc;
use std::time::Duration;

use hashbrown::{HashMap, HashTable};

use super::change::{Change, Effect, Step, Work};
use super::collapse::{Collapsed, collapse};
use crate::relation::Table;
use crate::text::TableName;

const FIRST_DEMOTION: Duration = Duration::from_secs(1);
const LONGEST_DEMOTION: Duration = Duration::from_secs(64);
/// Fewer changes than this between two barriers are not worth collapsing.
const SHORT_RUN: usize = 4;

/// The number of a batch. Numbers rise and are never reused, not even after a rollback.
pub type BatchId = u64;

/// The hashes of the keys of some rows.
pub type Keys = Vec<u64>;

#[derive(Debug)]
struct Demotion {
    name: TableName,
    until: Duration,
    length: Duration,
}

/// What the uncommitted batches touch.
#[derive(Debug, Default)]
pub struct Scheduler {
    /// The last batch to touch each key.
    keys: HashTable<(u64, BatchId)>,
    prune_at: usize,
    /// The last batch that touched each table without recording its keys in `keys`.
    whole_tables: HashMap<u32, BatchId>,
    demotions: HashMap<u32, Demotion>,
}

impl Scheduler {
    /// Divides the changes of batch `batch_id`, given the oldest batch that has not committed.
    ///
    /// The changes must hold no barrier.
    pub fn divide(&mut self, changes: &[Change], batch_id: BatchId, oldest: BatchId, now: Duration) -> Work {
        if self.keys.len() > self.prune_at {
            self.keys.retain(|(_, last)| *last >= oldest);
            self.prune_at = 2 * self.keys.len() + 1024;
        }
        let mut work = Work::default();
        for (table, changes) in by_table(changes) {
            let demoted = self.is_demoted(table.oid, now);
            let waits = demoted || self.whole_tables.get(&table.oid).is_some_and(|&last| last >= oldest);
            let touch = |hash| self.touch(hash, batch_id) >= oldest || waits;
            if collapse(table, &changes, demoted, touch, &mut work) == Collapsed::Not {
                self.whole_tables.insert(table.oid, batch_id);
            }
        }
        work
    }

    /// Notes that the batch touches the key, and returns the last one that did.
    pub(super) fn touch(&mut self, hash: u64, batch_id: BatchId) -> BatchId {
        let entry = self.keys.entry(hash, |(known, _)| *known == hash, |(known, _)| *known);
        std::mem::replace(&mut entry.or_insert((hash, 0)).get_mut().1, batch_id)
    }

    /// The steps for changes that run while no other batch does: collapsed between barriers, never across.
    pub fn in_turn(&self, changes: &[Change], now: Duration) -> Vec<Step> {
        let mut steps = Vec::new();
        for run in changes.chunk_by(|left, right| !left.barrier && !right.barrier) {
            if run.len() < SHORT_RUN {
                match steps.last_mut() {
                    Some(Step::InOrder(ordered)) => ordered.extend_from_slice(run),
                    _ => steps.push(Step::InOrder(run.to_vec())),
                }
                continue;
            }
            let mut work = Work::default();
            for (table, changes) in by_table(run) {
                collapse(table, &changes, self.is_demoted(table.oid, now), |_| false, &mut work);
            }
            steps.extend(work.early.into_iter().chain(work.tail));
        }
        steps
    }

    pub fn demoted(&self, now: Duration) -> impl Iterator<Item = &TableName> {
        self.demotions.values().filter(move |demotion| now < demotion.until).map(|demotion| &demotion.name)
    }

    fn is_demoted(&self, oid: u32, now: Duration) -> bool {
        self.demotions.get(&oid).is_some_and(|demotion| now < demotion.until)
    }

    /// Demotes a table that has hidden dependencies, for twice as long if it was demoted just before.
    ///
    /// Returns whether the table was newly demoted.
    pub fn demote(&mut self, table: &Table, now: Duration) -> bool {
        if !table.hidden_dependencies || self.is_demoted(table.oid, now) {
            return false;
        }
        let length = match self.demotions.get(&table.oid) {
            Some(last) if now < last.until + last.length => (2 * last.length).min(LONGEST_DEMOTION),
            _ => FIRST_DEMOTION,
        };
        self.demotions.insert(table.oid, Demotion { name: table.name.clone(), until: now + length, length });
        true
    }
}

/// The keys that the changes touch, unless they depend on a whole table.
pub(super) fn keys_of(changes: &[Change]) -> Option<Keys> {
    let mut keys = Keys::new();
    let is_known = by_table(changes).into_iter().all(|(table, changes)| {
        let touch = |hash| {
            keys.push(hash);
            false
        };
        collapse(table, &changes, false, touch, &mut Work::default()) != Collapsed::Not
    });
    is_known.then_some(keys)
}

/// The row changes of each table, in the order of the tables' bindings, so that all writers take locks in the same
/// order.
pub fn by_table(changes: &[Change]) -> Vec<(&Arc<Table>, Vec<&Change>)> {
    let mut tables: HashMap<u32, (&Arc<Table>, Vec<&Change>)> = HashMap::new();
    for change in changes {
        if let Effect::Row(table, _) = &change.effect {
            tables.entry(table.id).or_insert_with(|| (table, Vec::new())).1.push(change);
        }
    }
    let mut tables: Vec<_> = tables.into_values().collect();
    tables.sort_by_key(|(table, _)| table.id);
    tables
}
