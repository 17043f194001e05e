//! Finds, under the two snapshots, which tables can be compared and how.

use std::sync::OnceLock;

use hashbrown::{HashMap, HashSet};
use pgbraid_core::relation::{Policy, Table, TargetTable};
use pgbraid_core::tablesync::{SubscriptionRel, SyncState, compare};
use pgbraid_core::text::TableName;
use pgbraid_core::verify::{Comparison, Expectation, HashMode, TableQueries, Verdict};
use pgbraid_core::{Lsn, Problem};

use super::Tables;
use super::align::SyncPoint;
use super::reader::{ReadError, in_savepoint, retry_while_locked};
use super::report::TableResult;
use super::session::Session;
use crate::catalog::partitions::{self, LeafTable};
use crate::catalog::publication;
use crate::catalog::published::{self, PublishedRelation};
use crate::catalog::target::{self, Wanted};
use crate::pg::{Db, Result, Side};
use crate::source::own_publication;
use crate::state::{Subscription, rels};

/// The results for the tables that cannot be compared, by their OID on the source.
type Uncompared = Vec<(u32, TableResult)>;

/// A table that both sides have.
pub struct TablePair {
    pub source: PublishedRelation,
    pub target: Table,
    pub is_source_partitioned: bool,
    /// The LSN of the table's copy. It changes when the table is copied again.
    pub start: Lsn,
    pub expectation: Expectation,
    pub comparison: Comparison,
    /// The leaf tables that have pages, on the source and on the target.
    leaves: [Vec<LeafTable>; 2],
    /// Once this is set, the table is not read any further.
    pub read_error: OnceLock<ReadError>,
}

impl TablePair {
    pub fn oid(&self) -> u32 {
        self.source.relation.oid
    }

    pub fn name(&self) -> &TableName {
        &self.target.name
    }

    /// The table's size on both sides together.
    pub fn bytes(&self) -> u64 {
        self.leaves.iter().flatten().map(|leaf| leaf.extent.bytes).sum()
    }

    pub fn on(&self, side: Side) -> (&TableQueries, &[LeafTable]) {
        match side {
            Side::Source => (&self.comparison.source, &self.leaves[0]),
            Side::Target => (&self.comparison.target, &self.leaves[1]),
        }
    }
}

/// The tables to compare, and a result for each of the others.
pub fn find(
    session: &Session,
    point: &mut SyncPoint,
    chosen: Option<&Tables>,
) -> Result<(Vec<TablePair>, Uncompared)> {
    let (subscription, stop, mut uncompared) = (&session.subscription, &session.connector.stop, Vec::new());
    let ready = ready_rels(subscription, point, chosen, &mut uncompared)?;
    let (source, target) = (&mut point.source.db, &mut point.target.db);
    let oids: Vec<u32> = ready.keys().copied().collect();
    let generated = subscription.own_publication && own_publication::sends_generated(source);
    let read_source = |db: &mut Db| {
        let relations = published::relations(db, &oids, &subscription.publications, generated)?;
        Ok((relations, partitions::leaves_by_root(db, &oids)?))
    };
    let (relations, source_leaves) =
        retry_while_locked(stop, "a table of the source", || in_savepoint(source, read_source))?;
    let describe = |db: &mut Db, oid: &dyn Fn(u32) -> Option<u32>| {
        let wanted = relations.iter().map(|it| Wanted { oid: oid(it.relation.oid), name: &it.relation.name });
        target::describe(db, &wanted.collect::<Vec<_>>())
    };
    let (sources, targets) = (describe(source, &Some)?, describe(target, &|oid| ready[&oid].target)?);
    let oids: Vec<u32> = targets.iter().flatten().map(|table| table.oid).collect();
    let read_target = |db: &mut Db| partitions::leaves_by_root(db, &oids);
    let target_leaves =
        retry_while_locked(stop, "a table of the target", || in_savepoint(target, read_target))?;
    let mut leaves = [source_leaves, target_leaves];
    let shared: HashSet<u32> =
        target.column(include_str!("shared.sql"), &[&subscription.name])?.into_iter().collect();
    let hash_mode = hash_mode(source, target)?;

    let mut pairs = Vec::new();
    let policy = Policy { trust_table_owners: true, ..Policy::default() };
    for ((sent, source), target) in relations.into_iter().zip(sources).zip(targets) {
        let (oid, name) = (sent.relation.oid, &sent.relation.name);
        // Rules and triggers can prevent writing to a table, but not reading it.
        let target =
            target.map(|table| TargetTable { rules: Vec::new(), needs_replica_role: Vec::new(), ..table });
        let table = match sent.bind(target.as_ref(), policy) {
            Ok(table) => table,
            // A remedy that the user runs by hand would make the command fail when it arrives.
            Err(_) if subscription.follows_schema && point.stall.is_some() => {
                let problem =
                    Problem::new("its definition differs, and schema changes may still be in the stream")
                        .hint("To wait until they are applied:")
                        .command("wait");
                let result = TableResult::new(name, Verdict::Behind);
                uncompared.push((oid, TableResult { problem: Some(problem), ..result }));
                continue;
            }
            Err(mismatch) => {
                let problem =
                    Some(mismatch.explain(&sent.relation, &sent.types, &session.connector.target.role));
                uncompared.push((oid, TableResult { problem, ..TableResult::new(name, Verdict::Differs) }));
                continue;
            }
        };
        let (is_shared, rel) = (subscription.append || shared.contains(&table.oid), &ready[&oid]);
        let expectation = Expectation::of(is_shared, rel.table.is_partial(), sent.sends_every_write);
        let expectation = if subscription.has_accepted(name) { expectation.accepting() } else { expectation };
        let comparison = (source.as_ref().zip(target.as_ref()))
            .and_then(|(source, target)| {
                Comparison::new(&table, source, target, sent.filter.as_deref(), expectation, hash_mode)
            })
            .expect("one snapshot shows the same columns to every query");
        let mut leaves =
            [leaves[0].remove(&oid), leaves[1].remove(&table.oid)].map(Option::unwrap_or_default);
        let read_error = OnceLock::new();
        if leaves.iter().flatten().any(|leaf| leaf.rewritten) {
            read_error.set(ReadError::Outdated).ok();
        }
        leaves.iter_mut().for_each(|leaves| leaves.retain(|leaf| leaf.extent.pages > 0));
        pairs.push(TablePair {
            source: sent,
            target: table,
            is_source_partitioned: source.is_some_and(|source| source.is_partitioned()),
            start: rel.start,
            expectation,
            comparison,
            leaves,
            read_error,
        });
    }
    Ok((pairs, uncompared))
}

/// The chosen tables that are copied, and were applied without a gap up to the source's snapshot. The other chosen
/// tables are added to `uncompared`.
fn ready_rels(
    subscription: &Subscription,
    point: &mut SyncPoint,
    chosen: Option<&Tables>,
    uncompared: &mut Uncompared,
) -> Result<HashMap<u32, SubscriptionRel>> {
    let published = publication::tables(&mut point.source.db, &subscription.publications)?;
    let (rels, lsn) = (rels::load(&mut point.target.db, &subscription.name)?, point.source_lsn);
    let broken: HashSet<u32> = compare(&rels, &published, lsn).again.iter().map(|it| it.table.oid).collect();
    let mut followed: HashMap<u32, SubscriptionRel> = (rels.into_iter())
        .filter(|it| it.stage == SyncState::Ready && it.start <= lsn && !broken.contains(&it.table.oid))
        .map(|rel| (rel.table.oid, rel))
        .collect();
    let (mut unpublished, mut ready) = (chosen.cloned().unwrap_or_default(), HashMap::new());
    for table in published.into_iter().filter(|table| chosen.is_none_or(|it| it.contains_key(&table.oid))) {
        unpublished.remove(&table.oid);
        match followed.remove(&table.oid) {
            Some(rel) => drop(ready.insert(table.oid, SubscriptionRel { table, ..rel })),
            None => {
                let problem = Problem::new("it is not copied yet")
                    .hint("To wait until the table is copied:")
                    .command("wait");
                uncompared.push((table.oid, TableResult::unknown(&table.name, problem)));
            }
        }
    }
    let gone = |(oid, name)| (oid, TableResult::unknown(&name, Problem::new("it is no longer published")));
    uncompared.extend(unpublished.into_iter().map(gone));
    Ok(ready)
}

/// Whether text is converted between the two servers' encodings. To or from `SQL_ASCII`, bytes pass unchanged.
pub fn recodes(source: &Db, target: &Db) -> bool {
    let encodings = [source, target].map(|db| db.connection.reported(c"server_encoding"));
    encodings[0] != encodings[1] && !encodings.iter().any(|encoding| encoding == "SQL_ASCII")
}

fn hash_mode(source: &mut Db, target: &mut Db) -> Result<HashMode> {
    let sample = r#"SELECT concat_ws(' ', hashtextextended('more than twelve bytes' COLLATE "C", 1),
                                     hashfloat8extended(0.1, 2), hash_array_extended(ARRAY['\x0102030405'::bytea], 3))"#;
    let hashes_differ = source.value::<String>(sample, &[])? != target.value::<String>(sample, &[])?;
    Ok(HashMode { recodes: recodes(source, target), hashes_differ, seed: fastrand::u64(..) })
}
