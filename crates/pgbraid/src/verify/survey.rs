//! Decides, under the two snapshots, what there is to compare.

use std::sync::OnceLock;

use hashbrown::{HashMap, HashSet};
use pgbraid_core::relation::{Policy, Table, TargetTable};
use pgbraid_core::tablesync::{SubscriptionRel, SyncState, compare};
use pgbraid_core::text::TableName;
use pgbraid_core::verify::{Comparison, Dialect, Expectation, Reading, Verdict};
use pgbraid_core::{Lsn, Problem};

use super::Tables;
use super::align::Point;
use super::reader::{ReadError, patiently};
use super::report::Finding;
use super::session::Session;
use crate::catalog::publication;
use crate::catalog::published::{self, Layout, Leaf};
use crate::catalog::target::{self, Wanted};
use crate::pg::{Db, Result, Side};
use crate::source::own_publication;
use crate::state::rels;

/// The tables that cannot be compared, by their OID on the source.
type Unfit = Vec<(u32, Finding)>;

/// A table that both sides have.
pub struct Subject {
    pub layout: Layout,
    pub table: Table,
    pub is_source_partitioned: bool,
    /// It changes when the table is copied again.
    pub start: Lsn,
    pub promise: Expectation,
    pub comparison: Comparison,
    /// The source's and the target's leaves that have pages.
    leaves: [Vec<Leaf>; 2],
    /// Why it is not read any further.
    pub setback: OnceLock<ReadError>,
}

impl Subject {
    pub fn oid(&self) -> u32 {
        self.layout.relation.oid
    }

    pub fn name(&self) -> &TableName {
        &self.table.name
    }

    /// Its size on both sides together.
    pub fn bytes(&self) -> u64 {
        self.leaves.iter().flatten().map(|leaf| leaf.extent.bytes).sum()
    }

    pub fn on(&self, side: Side) -> (&Reading, &[Leaf]) {
        match side {
            Side::Source => (&self.comparison.source, &self.leaves[0]),
            Side::Target => (&self.comparison.target, &self.leaves[1]),
        }
    }
}

/// The tables to compare, and a finding for each of the others.
pub fn tables(
    session: &Session,
    point: &mut Point,
    chosen: Option<&Tables>,
) -> Result<(Vec<Subject>, Unfit)> {
    let (subscription, stop) = (&session.subscription, &session.stop);
    let (source, target) = (&mut point.source.db, &mut point.target.db);
    let mut unfit = Vec::new();
    let ready = ready_members(session, (source, target), point.position, chosen, &mut unfit)?;
    let oids: Vec<u32> = ready.keys().copied().collect();
    let generated = subscription.own_publication && own_publication::sends_generated(source);
    let (layouts, source_leaves) = patiently(source, stop, "a table of the source", |db| {
        Ok((
            published::layouts(db, &oids, &subscription.publications, generated)?,
            published::leaves(db, &oids)?,
        ))
    })?;
    let describe = |db: &mut Db, oid: &dyn Fn(u32) -> Option<u32>| {
        let wanted = layouts.iter().map(|it| Wanted { oid: oid(it.relation.oid), name: &it.relation.name });
        target::describe(db, &wanted.collect::<Vec<_>>())
    };
    let (sources, targets) = (describe(source, &Some)?, describe(target, &|oid| ready[&oid].target)?);
    let oids: Vec<u32> = targets.iter().flatten().map(|table| table.oid).collect();
    let target_leaves = patiently(target, stop, "a table of the target", |db| published::leaves(db, &oids))?;
    let mut leaves = [source_leaves, target_leaves].map(by_root);
    let shared: HashSet<u32> =
        target.column(include_str!("shared.sql"), &[session.name()])?.into_iter().collect();
    let dialect = dialect(source, target)?;

    let mut subjects = Vec::new();
    for ((layout, source), target) in layouts.into_iter().zip(sources).zip(targets) {
        let (oid, name) = (layout.relation.oid, &layout.relation.name);
        // What stands in the way of writing does not matter to a reader.
        let target =
            target.map(|table| TargetTable { rules: Vec::new(), needs_replica_role: Vec::new(), ..table });
        let table = match layout
            .bind(target.as_ref(), Policy { trust_table_owners: true, ..Policy::default() })
        {
            Ok(table) => table,
            Err(mismatch) => {
                let problem = Some(mismatch.explain(&layout.relation, &layout.types, &session.target.role));
                unfit.push((oid, Finding { problem, ..Finding::new(name, Verdict::Differs) }));
                continue;
            }
        };
        let (is_shared, member) = (subscription.append || shared.contains(&table.oid), &ready[&oid]);
        let promise = Expectation::of(is_shared, member.table.is_partial(), layout.sends_every_write);
        let comparison = (source.as_ref().zip(target.as_ref()))
            .and_then(|sides| Comparison::new(&table, sides, layout.filter.as_deref(), promise, dialect))
            .expect("one snapshot shows the same columns to every query");
        let mut leaves =
            [leaves[0].remove(&oid), leaves[1].remove(&table.oid)].map(Option::unwrap_or_default);
        let setback = OnceLock::new();
        if leaves.iter().flatten().any(|leaf| leaf.rewritten) {
            setback.set(ReadError::Outdated).ok();
        }
        leaves.iter_mut().for_each(|leaves| leaves.retain(|leaf| leaf.extent.pages > 0));
        let is_source_partitioned = source.is_some_and(|source| source.is_partitioned());
        subjects.push(Subject {
            layout,
            table,
            is_source_partitioned,
            start: member.start,
            promise,
            comparison,
            leaves,
            setback,
        });
    }
    Ok((subjects, unfit))
}

/// The chosen tables that the stream has followed up to `position` without a gap. The others are added to `unfit`.
fn ready_members(
    session: &Session,
    (source, target): (&mut Db, &mut Db),
    position: Lsn,
    chosen: Option<&Tables>,
    unfit: &mut Unfit,
) -> Result<HashMap<u32, SubscriptionRel>> {
    let published = publication::tables(source, &session.subscription.publications)?;
    let members = rels::load(target, session.name())?;
    let broken: HashSet<u32> =
        compare(&members, &published, position).again.iter().map(|it| it.table.oid).collect();
    let mut followed: HashMap<u32, SubscriptionRel> = (members.into_iter())
        .filter(|it| it.stage == SyncState::Ready && it.start <= position && !broken.contains(&it.table.oid))
        .map(|member| (member.table.oid, member))
        .collect();
    let (mut unpublished, mut ready) = (chosen.cloned().unwrap_or_default(), HashMap::new());
    for table in published.into_iter().filter(|table| chosen.is_none_or(|it| it.contains_key(&table.oid))) {
        unpublished.remove(&table.oid);
        match followed.remove(&table.oid) {
            Some(member) => drop(ready.insert(table.oid, SubscriptionRel { table, ..member })),
            None => {
                let problem = Problem::new("it is not copied yet").hint("pgbraid wait returns when it is.");
                unfit.push((table.oid, Finding::unknown(&table.name, problem)));
            }
        }
    }
    let gone = |(oid, name)| (oid, Finding::unknown(&name, Problem::new("it is no longer published")));
    unfit.extend(unpublished.into_iter().map(gone));
    Ok(ready)
}

fn by_root(leaves: Vec<Leaf>) -> HashMap<u32, Vec<Leaf>> {
    let mut by_root: HashMap<u32, Vec<Leaf>> = HashMap::new();
    leaves.into_iter().for_each(|leaf| by_root.entry(leaf.root).or_default().push(leaf));
    by_root
}

/// Whether text is converted on its way. To or from `SQL_ASCII` its bytes pass unchanged.
pub fn recodes(source: &Db, target: &Db) -> bool {
    let encodings = [source, target].map(|db| db.connection.reported(c"server_encoding"));
    encodings[0] != encodings[1] && !encodings.iter().any(|encoding| encoding == "SQL_ASCII")
}

fn dialect(source: &mut Db, target: &mut Db) -> Result<Dialect> {
    let sample = r#"SELECT concat_ws(' ', hashtextextended('more than twelve bytes' COLLATE "C", 1),
                                     hashfloat8extended(0.1, 2), hash_array_extended(ARRAY['\x0102030405'::bytea], 3))"#;
    let hashes_differ = source.value::<String>(sample, &[])? != target.value::<String>(sample, &[])?;
    Ok(Dialect { recodes: recodes(source, target), hashes_differ, seed: fastrand::u64(..) })
}
