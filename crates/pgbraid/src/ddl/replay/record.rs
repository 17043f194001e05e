//! Brings the state in line with a command that has run.

use pgbraid_core::Lsn;
use pgbraid_core::ddl::Refill;
use pgbraid_core::drift::SchemaChange;
use pgbraid_core::tablesync::Published;
use pgbraid_core::text::{list, printable};

use super::{Altered, Run};
use crate::catalog::shapes::HashedShape;
use crate::ddl::tables::Columns;
use crate::pg::{Db, Result, Side};
use crate::state::identity;
use crate::state::{rels, shapes, suspicions};

fn oids<'a>(tables: impl IntoIterator<Item = &'a &'a Altered<'a>>) -> Vec<u32> {
    tables.into_iter().map(|table| table.facts.oid).collect()
}

impl Run<'_> {
    /// `after` has the target's table for each of the command's tables.
    pub(super) fn record(&self, db: &mut Db, after: &[Option<Columns>], is_skipped: bool) -> Result<()> {
        for (table, change) in self.ddl.identities.iter().filter(|_| !is_skipped) {
            identity::follow(db, table, *change)?;
        }
        let unlogged = self.tables.iter().filter(|table| !table.facts.is_logged).map(|table| table.facts.oid);
        rels::remove(db, self.name, &unlogged.chain(self.ddl.dropped.iter().copied()).collect::<Vec<_>>())?;
        let is_replicated = |it: &Altered<'_>| {
            it.facts.is_published()
                && (it.rel.is_some() || it.facts.is_created || self.ddl.has_filled(it.facts))
        };
        let tables = self.tables.iter().zip(after).filter(|(table, _)| is_replicated(table));
        let (tables, targets): (Vec<&Altered<'_>>, Vec<u32>) =
            tables.filter_map(|(table, after)| Some((table, after.as_ref()?.oid))).unzip();
        if self.ddl.tag == "ALTER SCHEMA" {
            rels::take_target_names(db, self.name)?;
        }
        if tables.is_empty() {
            return Ok(());
        }
        self.record_names(db, &tables)?;
        rels::bind(db, self.name, &oids(&tables), &targets)?;
        self.record_shapes(db, &tables, is_skipped)?;
        self.record_refills(db, &tables)
    }

    fn record_names(&self, db: &mut Db, tables: &[&Altered<'_>]) -> Result<()> {
        let published = |it: &&Altered<'_>| Published {
            oid: it.facts.oid,
            name: it.facts.name.clone(),
            ..it.rel.map_or(&self.replay.published, |rel| &rel.table).clone()
        };
        let new = tables.iter().filter(|it| it.rel.is_none());
        rels::admit_ready(db, self.name, &new.map(published).collect::<Vec<_>>(), Lsn::default())?;
        let renamed = tables.iter().filter(|it| it.rel.is_some_and(|rel| rel.table.name != it.facts.name));
        rels::refresh(db, self.name, &renamed.map(published).collect::<Vec<_>>())
    }

    /// Tells drift detection what the command has changed, unless the target has not followed that.
    fn record_shapes(&self, db: &mut Db, tables: &[&Altered<'_>], is_skipped: bool) -> Result<()> {
        let all = oids(tables);
        let mut stored = shapes::load(db, self.name, Side::Source, &all)?;
        let followed = tables.iter().filter(|table| !is_skipped || table.rel.is_none()).map(|table| {
            let shape = stored.remove(&table.facts.oid).unwrap_or_default().after_ddl(table.facts);
            (table.facts.oid, HashedShape { hash: 0, shape })
        });
        shapes::store(db, self.name, Side::Source, &followed.collect::<Vec<_>>())?;
        shapes::forget_targets(db, self.name, &all)
    }

    /// Has the tables copied or compared whose rows did not come with the command.
    fn record_refills(&self, db: &mut Db, tables: &[&Altered<'_>]) -> Result<()> {
        let with = |refill| tables.iter().filter(move |table| table.refill == refill);
        if with(Refill::Copy).next().is_some() {
            rels::mark_emptied(db, self.name, &oids(with(Refill::Copy)))?;
            self.replay.needs_copy.raise();
            let (tag, names) = (&self.ddl.tag, list(with(Refill::Copy).map(|table| &table.facts.name)));
            tracing::info!(
                "these tables are too large to send with the {tag} statement, so they will be copied: {}",
                printable(&names)
            );
        }
        for table in with(Refill::Compare) {
            let columns = table.facts.columns.iter().filter(|column| column.is_recent && table.rel.is_some());
            let changes = columns.map(|column| SchemaChange::ColumnRewritten(column.name.clone()));
            for change in changes.chain(table.rel.is_none().then_some(SchemaChange::Joined)) {
                suspicions::add(db, self.name, &[table.facts.oid], &change)?;
            }
        }
        Ok(())
    }
}
