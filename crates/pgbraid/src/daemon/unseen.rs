//! Deals with the tables and partitions that the stream names, and that the source's catalog does not show.
//!
//! Either they are gone again, or the commit that creates or publishes them is not visible yet, because it waits for
//! pgbraid as its synchronous standby.

use hashbrown::HashSet;
use pgbraid_core::Lsn;
use pgbraid_core::drift::SchemaChange;
use pgbraid_core::relation::{Coverage, SchemaMismatch};
use pgbraid_core::tablesync::Published;

use crate::apply::Unknown;
use crate::catalog::{definition, places, published};
use crate::pg::{Connections, Db, Error, Kind, Result};
use crate::state::{Subscription, ownership, rels, shapes, suspicions};
use crate::tablesync::in_stream;
use crate::tablesync::refresh::PublicationRefresh;

/// What becomes of a change to a table that the catalog does not show as published.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum NewTables {
    /// No commit waits for pgbraid, so the table is gone.
    Skip,
    /// `--copy-schema` can create the table only after its commit, so that is confirmed if the target lacks it.
    JoinIfPresent,
    JoinOrBlock,
}

/// Losing this costs only another stream.
#[derive(Default)]
pub struct Unseen {
    /// The partitions whose root has been given a suspicion.
    partitions: HashSet<u32>,
    /// The tables that the target could not take.
    tables: HashSet<u32>,
    /// The changes to those are skipped before this LSN.
    skipped_before: Lsn,
}

impl Unseen {
    /// Call it after the refresh that follows the stream which has met `unknown`. Returns whether it has changed the
    /// subscription's tables.
    pub fn note(
        &mut self,
        Connections { source, target }: &mut Connections<'_>,
        subscription: &Subscription,
        refresh: &PublicationRefresh,
        unknown: Unknown,
        new_tables: NewTables,
    ) -> Result<bool> {
        let name = &subscription.name;
        match unknown {
            Unknown::Partition { partition, .. }
                if shapes::partitions(target, name)?.contains(&partition) =>
            {
                Ok(false)
            }
            Unknown::Partition { root, partition } => {
                target.transaction(|db| {
                    ownership::assert_owner(db, subscription)?;
                    suspicions::add(db, name, &[root], &SchemaChange::PartitionUnseen)
                })?;
                self.partitions.insert(partition);
                Ok(true)
            }
            Unknown::Definition(table) => {
                tracing::warn!(
                    "a type was altered while a transaction wrote values of that type, so the affected table is copied again"
                );
                ownership::terminate_copy_workers(target, subscription)?;
                rels::mark_outdated(target, name, &[table]).map(|()| true)
            }
            Unknown::Table { relation, .. }
                if new_tables == NewTables::Skip || refresh.knows(relation.oid) =>
            {
                Ok(false)
            }
            Unknown::Table { relation, commit } => {
                let is_missing = definition::find(target, &[&relation.name])?[0].is_none();
                if is_missing
                    && new_tables == NewTables::JoinOrBlock
                    && places::is_locked(source, relation.oid)?
                {
                    let problem = SchemaMismatch::MissingTable
                        .explain(&relation, &published::type_names(source, &relation)?, "")
                        .detail(
                            "The transaction that published the table on the source is waiting for this \
                             subscription, which is its synchronous standby.",
                        );
                    return Err(Error { commit: Some(commit), ..Kind::Blocked.because(problem) });
                }
                if !in_stream::is_possible(target, subscription, &refresh.rels, &relation.name)? {
                    // A table that is still unseen at its second transaction is gone, and may have many more.
                    self.skipped_before =
                        if self.tables.insert(relation.oid) { commit.next() } else { refresh.refreshed_at };
                    return Ok(false);
                }
                let (entries, sends) = Default::default();
                let table = Published {
                    oid: relation.oid,
                    name: relation.name.clone(),
                    entries,
                    sends,
                    coverage: Coverage::Whole,
                };
                target.transaction(|db| {
                    ownership::assert_owner(db, subscription)?;
                    in_stream::admit(db, subscription, &[table]).map(|()| true)
                })
            }
        }
    }

    /// The LSN before which a stream skips the changes to unknown tables. Normally that is where the publications were
    /// read, but a synchronous commit from before that LSN may not have been visible.
    pub fn skipped_before(&self, is_synchronous: bool, refreshed_at: Lsn) -> Lsn {
        if is_synchronous { self.skipped_before } else { refreshed_at }
    }

    pub fn known_partitions(&self, target: &mut Db, subscription: &Subscription) -> Result<HashSet<u32>> {
        Ok(&shapes::partitions(target, &subscription.name)? | &self.partitions)
    }
}
