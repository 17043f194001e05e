//! Compares both catalogs with the stored shapes, and records the changes as suspicions.

use hashbrown::HashMap;
use pgbraid_core::drift::{SchemaChange, Shape, Suspicion, source_changes, target_changes};
use pgbraid_core::tablesync::{Published, SubscriptionRel};

use crate::catalog::fingerprint;
use crate::catalog::shapes::{self as catalog, HashedShape};
use crate::pg::{Connections, Db, Result, Side};
use crate::state::{Subscription, ownership, shapes, suspicions};

/// The shapes of source tables that are about to be subscribed. They have to be read before the snapshot of the copy.
#[derive(Default)]
pub struct Baseline(Vec<(u32, HashedShape)>);

impl Baseline {
    pub fn read<'a>(
        source: &mut Db,
        subscription: &Subscription,
        tables: impl IntoIterator<Item = &'a Published>,
    ) -> Result<Self> {
        let shapes =
            catalog::all(source, tables.into_iter().map(|table| table.oid), &subscription.publications)?;
        Ok(Self(shapes.into_iter().map(|it| (it.shape.oid, it)).collect()))
    }

    /// Like [`Self::read`], for all the tables of a new subscription.
    pub fn read_all(source: &mut Db, subscription: &Subscription, tables: &[Published]) -> Result<Self> {
        let fingerprint = shapes::as_fingerprint(fingerprint::of_shapes(source)?);
        Self::read(source, subscription, tables)
            .map(|Self(shapes)| Self([shapes, vec![fingerprint]].concat()))
    }

    /// Call it in the transaction that has added the tables.
    pub fn store(&self, target: &mut Db, subscription: &str) -> Result<()> {
        shapes::store(target, subscription, Side::Source, &self.0)
    }
}

/// What has changed on one side. Tables go by their OID on the source.
#[derive(Default)]
struct SideLook {
    shapes: Vec<(u32, HashedShape)>,
    changes: HashMap<u32, Vec<SchemaChange>>,
    new_partitions: Vec<u32>,
}

#[derive(Default)]
pub struct Look {
    source: SideLook,
    target: SideLook,
}

/// A table to look at on one side.
struct Watched {
    source_oid: u32,
    oid: u32,
    hash: Option<i64>,
}

impl SideLook {
    fn take(
        both: &mut Connections<'_>,
        subscription: &Subscription,
        side: Side,
        stored: Option<i64>,
        tables: &[Watched],
    ) -> Result<Self> {
        let now = fingerprint::of_shapes(if side == Side::Source { both.source } else { both.target })?;
        let is_unchanged = stored == Some(now);
        let due = tables.iter().filter(|it| !is_unchanged || it.hash.is_none());
        let known: Vec<(u32, i64)> = due.map(|it| (it.oid, it.hash.unwrap_or_default())).collect();
        let changed = match side {
            Side::Source => catalog::changed(both.source, &known, &subscription.publications)?,
            Side::Target => catalog::changed(both.target, &known, &[])?,
        };
        let by_oid: HashMap<u32, &Watched> = tables.iter().map(|it| (it.oid, it)).collect();
        let stored = changed.iter().map(|it| by_oid[&it.shape.oid]).filter(|it| it.hash.is_some());
        let before = shapes::load(
            both.target,
            &subscription.name,
            side,
            &stored.map(|it| it.source_oid).collect::<Vec<_>>(),
        )?;
        let compare: fn(&Shape, &Shape) -> _ =
            if side == Side::Source { source_changes } else { target_changes };
        let mut look = Self::default();
        look.shapes.extend((!is_unchanged).then(|| shapes::as_fingerprint(now)));
        for HashedShape { hash, mut shape } in changed {
            let oid = by_oid[&shape.oid].source_oid;
            // A target that was restored from a dump has new OIDs, and its shapes start afresh.
            if let Some(before) = before.get(&oid).filter(|before| before.oid == shape.oid) {
                look.changes.insert(oid, compare(before, &shape));
                look.new_partitions.extend(
                    shape.partition_oids().filter(|&oid| before.partition_oids().all(|old| old != oid)),
                );
                shape = shape.following(before);
            }
            look.shapes.push((oid, HashedShape { hash, shape }));
        }
        Ok(look)
    }
}

impl Look {
    /// With `adds_tables`, it also reads the shapes that the state does not have yet.
    pub fn take(both: &mut Connections<'_>, subscription: &Subscription, adds_tables: bool) -> Result<Self> {
        // The daemon may record a look meanwhile, so these are read before the hashes that they vouch for.
        let of_source = shapes::fingerprint(both.target, &subscription.name, Side::Source)?;
        let of_target = shapes::fingerprint(both.target, &subscription.name, Side::Target)?;
        let known = shapes::known(both.target, &subscription.name)?;
        let watched = |source_oid, oid: Option<u32>, hash: Option<i64>| {
            Some(Watched { source_oid, oid: oid.filter(|_| adds_tables || hash.is_some())?, hash })
        };
        let sources: Vec<_> =
            known.iter().filter_map(|it| watched(it.source, Some(it.source), it.source_hash)).collect();
        let targets: Vec<_> =
            known.iter().filter_map(|it| watched(it.source, it.target, it.target_hash)).collect();
        let source = SideLook::take(both, subscription, Side::Source, of_source, &sources)?;
        Ok(Self { source, target: SideLook::take(both, subscription, Side::Target, of_target, &targets)? })
    }

    /// The source's new partitions of the tables that are published as their root.
    pub fn new_partitions(&self) -> &[u32] {
        &self.source.new_partitions
    }

    /// A table's suspicion after this look. Any change of a shape may have removed a difference that was found.
    fn suspicion(&self, oid: u32, known: Option<Suspicion>) -> Option<Suspicion> {
        let [source, target] = [&self.source, &self.target].map(|side| side.changes.get(&oid).cloned());
        if source.is_none() && target.is_none() {
            return known;
        }
        let (source, target) = (source.unwrap_or_default(), target.unwrap_or_default());
        let known = if source.is_empty() && target.is_empty() { known? } else { known.unwrap_or_default() };
        Some(known.with(source, target))
    }

    /// Adds the changes to tables that were loaded from the state after this look.
    pub fn add_to(&self, rels: &mut [SubscriptionRel]) {
        rels.iter_mut().for_each(|rel| rel.suspicion = self.suspicion(rel.table.oid, rel.suspicion.take()));
    }

    /// Stores the new shapes together with the suspicions. Returns whether a table has changed.
    pub fn record(&self, target: &mut Db, subscription: &Subscription) -> Result<bool> {
        if !self.source.shapes.is_empty() || !self.target.shapes.is_empty() {
            target.transaction(|db| self.store(db, subscription))?;
        }
        Ok(!self.source.changes.is_empty() || !self.target.changes.is_empty())
    }

    /// The same look, for changes that are known to have left the sides equal.
    pub fn without_suspicions(mut self) -> Self {
        [&mut self.source, &mut self.target].into_iter().for_each(|side| side.changes.clear());
        self
    }

    /// Like [`Self::record`], in the caller's transaction.
    pub fn store(&self, db: &mut Db, subscription: &Subscription) -> Result<()> {
        let changed: Vec<u32> =
            self.source.changes.keys().chain(self.target.changes.keys()).copied().collect();
        ownership::assert_owner(db, subscription)?;
        shapes::store(db, &subscription.name, Side::Source, &self.source.shapes)?;
        shapes::store(db, &subscription.name, Side::Target, &self.target.shapes)?;
        suspicions::update(db, &subscription.name, &changed, |oid, known| self.suspicion(oid, known))
    }
}
