//! Runs one command in a writer's open transaction, and brings the rows and the state in line with it.
//!
//! A table that is being copied is not at the command's place in the stream. If the command involves such a table, its
//! copy starts again afterwards. So a finished copy has never overlapped with a command for its table.

mod drops;
mod record;

use drops::Endangered;
use hashbrown::HashMap;
use pgbraid_core::ddl::{
    AlteredType, Ddl, LabelRename, Refill, Statements, TableFacts, TargetRows, TypeChange,
};
use pgbraid_core::relation::{Policy, TargetTable};
use pgbraid_core::tablesync::{Published, SubscriptionRel, SyncState};
use pgbraid_core::text::{ident, literal, printable};
use pgbraid_core::{Lsn, Problem};
use pgbraid_pq::Interrupt;

use super::execute::Executor;
use super::tables::{self, Columns};
use crate::catalog::target::{self, Wanted};
use crate::load;
use crate::pg::{Db, Error, Kind, Result, sqlstate};
use crate::schema::steps;
use crate::state::{self, Subscription, rels};

/// What the commands of one stream share.
pub struct Replay<'a> {
    pub subscription: &'a Subscription,
    pub policy: Policy,
    /// How the publications hold a new table.
    pub published: Published,
    /// Whether a tablesync runs beside the stream.
    pub has_tablesync: bool,
    /// Raised when a table waits for a copy or a view for its rows, which needs a new stream.
    pub needs_copy: Interrupt,
}

/// Why a command has not run.
pub enum Stopped {
    /// It changes which tables are being copied, so the tablesync has to end first.
    AwaitsTablesync,
    Failed(Error),
}

impl From<Error> for Stopped {
    fn from(error: Error) -> Self {
        Self::Failed(error)
    }
}

/// A table that the command has created or altered.
struct Altered<'a> {
    facts: &'a TableFacts,
    rel: Option<&'a SubscriptionRel>,
    /// The target's table before the command.
    before: Option<Columns>,
    refill: Refill,
}

/// When the tables that get other rows are emptied.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Emptying {
    /// That saves the target the rewrite, and a default or a conversion cannot fail or have an effect.
    Before,
    /// The command checks a foreign key to one of them.
    After,
}

struct Run<'a> {
    replay: &'a Replay<'a>,
    ddl: &'a Ddl,
    commit: Lsn,
    name: &'a str,
    tables: Vec<Altered<'a>>,
}

impl Replay<'_> {
    pub fn run(&self, db: &mut Db, ddl: &Ddl, commit: Lsn) -> Result<(), Stopped> {
        let name = &self.subscription.name;
        let is_skipped = state::ddl::note_command(db, name, ddl, commit)?;
        let oids =
            ddl.tables.iter().map(|table| table.oid).chain(ddl.involved.iter().chain(&ddl.dropped).copied());
        let rels = rels::load_some(db, name, &oids.collect::<Vec<_>>())?;
        let is_copying = |rel: &&SubscriptionRel| rel.stage != SyncState::Ready || rel.start > commit;
        if self.has_tablesync && rels.iter().any(|rel| is_copying(&rel)) {
            return Err(Stopped::AwaitsTablesync);
        }
        let mut run = Run { replay: self, ddl, commit, name, tables: Vec::new() };
        run.examine(db, &rels)?;
        for rel in rels.iter().filter(is_copying) {
            run.copy_again(db, rel)?;
        }
        if self.has_tablesync && run.tables.iter().any(|table| table.refill == Refill::Copy) {
            return Err(Stopped::AwaitsTablesync);
        }
        let after = if is_skipped { run.skip(db)? } else { run.follow(db)? };
        Ok(run.record(db, &after, is_skipped)?)
    }
}

impl<'a> Run<'a> {
    /// Decides how each table gets its rows.
    fn examine(&mut self, db: &mut Db, rels: &'a [SubscriptionRel]) -> Result<()> {
        let by_oid: HashMap<u32, &SubscriptionRel> = rels.iter().map(|rel| (rel.table.oid, rel)).collect();
        let wanted = |facts: &'a TableFacts| {
            by_oid.get(&facts.oid).map_or(Wanted { oid: None, name: &facts.name }, |rel| Wanted {
                oid: rel.target,
                name: &rel.table.name,
            })
        };
        let before = tables::columns(db, &self.ddl.tables.iter().map(wanted).collect::<Vec<_>>())?;
        for (facts, before) in self.ddl.tables.iter().zip(before) {
            let mut table =
                Altered { facts, rel: by_oid.get(&facts.oid).copied(), before, refill: Refill::None };
            let is_copying =
                table.rel.is_some_and(|rel| rel.stage != SyncState::Ready || rel.start > self.commit);
            if !is_copying {
                table.refill = self.ddl.refill(facts, self.target_rows(db, &table)?);
            }
            self.tables.push(table);
        }
        Ok(())
    }

    fn target_rows(&self, db: &mut Db, table: &Altered<'_>) -> Result<TargetRows> {
        let Some(before) = table.before.as_ref().filter(|_| self.ddl.may_empty(table.facts)) else {
            return Ok(TargetRows::default());
        };
        let target = target::describe(db, &[Wanted { oid: Some(before.oid), name: &table.facts.name }])?
            .pop()
            .flatten();
        let Some(target) = target else { return Ok(TargetRows::default()) };
        let (is_unlogged, target) = (target.unlogged, TargetTable { unlogged: false, ..target });
        let count = load::count(db, &*tables::bind_whole(&target, self.replay.policy)?)?;
        Ok(TargetRows {
            // An unlogged table gets no rows from the source.
            has_own_data: !target.triggers.is_empty()
                || (is_unlogged && count > 0)
                || self.has_own_data(table.facts.oid, Some(table)),
            count: (!is_unlogged).then_some(count),
            has_unvalidated_check: tables::has_unvalidated_check(db, target.oid)?,
        })
    }

    /// A column that the source lacks after the command counts as the target's own, unless the command has dropped it.
    fn has_own_data(&self, rel: u32, table: Option<&Altered<'_>>) -> bool {
        let Some(Altered { facts, before, .. }) = table.or(self.tables.iter().find(|it| it.facts.oid == rel))
        else {
            return false;
        };
        let is_own = |name: &String| {
            facts.column(name).is_none() && !self.ddl.has_dropped(&format!("{}.{name}", facts.name))
        };
        self.replay.subscription.has_accepted(&facts.name)
            || before.iter().flat_map(|it| &it.columns).any(|it| is_own(&it.name))
    }

    fn copy_again(&self, db: &mut Db, rel: &SubscriptionRel) -> Result<()> {
        let Replay { subscription, policy, needs_copy, .. } = self.replay;
        let has_own_data =
            subscription.has_accepted(&rel.table.name) || self.has_own_data(rel.table.oid, None);
        needs_copy.raise();
        tables::empty_for_copy(db, subscription, *policy, rel, has_own_data)
    }

    fn refilled(&self) -> impl Iterator<Item = &Altered<'a>> {
        self.tables.iter().filter(|table| matches!(table.refill, Refill::Load | Refill::Copy | Refill::Empty))
    }

    /// Runs the command, and returns the target's tables after it.
    fn follow(&self, db: &mut Db) -> Result<Vec<Option<Columns>>, Stopped> {
        let statements =
            self.ddl.statements.as_ref().map_err(|cause| Kind::Blocked.because(Problem::new(cause)))?;
        let executor = &Executor::new(db, self.ddl, self.replay.policy.trust_table_owners)?;
        if let Some(sql) = self.ddl.without_data.clone()
            && !(rels::are_all_at(db, self.name, self.commit)? && steps::pending(db, self.name)?.is_empty())
        {
            executor.run(db, &Statements { original: Some(sql), generated: Vec::new() })?;
            tables::fill_view_later(db, self.name)?;
            self.replay.needs_copy.raise();
            return Ok(self.columns_after(db)?);
        }
        if self.ddl.enables_for_replicas {
            let problem = Problem::new(format!(
                "this makes a trigger fire for replicated rows too: {}",
                self.ddl.shown
            ))
            .hint(
                "If the trigger changes rows, each row is changed twice: on the source and on the \
                     target. In that case, disable the trigger on the target until the cutover.",
            );
            tracing::warn!("{problem}");
        }
        let empties = self.refilled().any(|table| !table.facts.is_created);
        let may_lack_rows = !self.tables.is_empty() && !rels::are_all_at(db, self.name, self.commit)?;
        if !empties && !may_lack_rows {
            return Ok(self.execute(db, executor, statements, Emptying::Before)?);
        }
        let is_violation = |outcome: &Result<_>| {
            outcome.as_ref().is_err_and(|error| error.has_code(sqlstate::FOREIGN_KEY_VIOLATION))
        };
        let mut outcome = db.attempt(|db| self.execute(db, executor, statements, Emptying::Before))?;
        if is_violation(&outcome) && empties {
            outcome = db.attempt(|db| self.execute(db, executor, statements, Emptying::After))?;
        }
        if !is_violation(&outcome) || !may_lack_rows {
            return Ok(outcome?);
        }
        Ok(self.without_rows(db, |db| self.execute(db, executor, statements, Emptying::Before))?)
    }

    /// Runs `work` while the tables that the command checks are empty, and then puts their rows back. That adds a foreign
    /// key to a table which waits for its copy.
    fn without_rows<T>(&self, db: &mut Db, work: impl FnOnce(&mut Db) -> Result<T>) -> Result<T> {
        let oids: Vec<u32> =
            self.ddl.involved.iter().copied().chain(self.tables.iter().map(|it| it.facts.oid)).collect();
        let mut rels = rels::load_some(db, self.name, &oids)?;
        rels.retain(|rel| self.refilled().all(|table| table.facts.oid != rel.table.oid));
        let wanted: Vec<_> =
            rels.iter().map(|rel| Wanted { oid: rel.target, name: &rel.table.name }).collect();
        let mut aside = Vec::new();
        for (number, target) in target::describe(db, &wanted)?.iter().enumerate() {
            let target = target.as_ref().filter(|it| it.triggers.is_empty());
            aside.push(
                target.map(|it| tables::set_rows_aside(db, it, self.replay.policy, number)).transpose()?,
            );
        }
        let value = work(db)?;
        for (number, pair) in target::describe(db, &wanted)?.iter().zip(&aside).enumerate() {
            if let (Some(target), Some(columns)) = pair {
                tables::put_rows_back(db, target, columns, self.replay.policy, number)?;
            }
        }
        Ok(value)
    }

    fn execute(
        &self,
        db: &mut Db,
        executor: &Executor<'_>,
        statements: &Statements,
        emptying: Emptying,
    ) -> Result<Vec<Option<Columns>>> {
        let enum_name =
            if let Some(TypeChange::Label(name)) = &self.ddl.type_change { Some(name) } else { None };
        let labels = enum_name.map(|name| tables::labels(db, name)).transpose()?;
        if emptying == Emptying::Before {
            self.empty(db)?;
        }
        let written = tables::rows_written(db, self.name)?;
        let endangered = Endangered::read(db, self.ddl)?;
        executor.run(db, statements)?;
        endangered.require_kept(db, self.ddl)?;
        if tables::rows_written(db, self.name)?
            .iter()
            .any(|(table, count)| *count > written.get(table).copied().unwrap_or(0))
        {
            let problem = Problem::new(
                "the statement has written rows on the target, and the rows that it wrote on the source are replicated too",
            )
            .detail(
                "A function in a default, a materialized view or an extension's script may write to a table.",
            );
            return Err(Kind::Blocked.because(problem));
        }
        let after = self.columns_after(db)?;
        for (table, after) in self.tables.iter().zip(&after) {
            self.check_columns(db, executor, table, after.as_ref())?;
        }
        if emptying == Emptying::After {
            self.empty(db)?;
        }
        self.load(db, &after)?;
        if self.ddl.type_change.is_some() {
            let now = enum_name.map(|name| tables::labels(db, name)).transpose()?;
            let renamed =
                labels.into_iter().flatten().zip(now.into_iter().flatten()).find(|(old, new)| old != new);
            let rename = renamed.map(|((type_oid, from), (_, to))| LabelRename { type_oid, from, to });
            let tables = self.ddl.tables.iter().map(|table| table.oid).collect();
            state::ddl::add_altered_type(
                db,
                self.name,
                &AlteredType { commit: self.commit, tables, rename },
            )?;
        }
        Ok(after)
    }

    /// The user may have run the command by hand, so the tables that it has filled are compared.
    fn skip(&mut self, db: &mut Db) -> Result<Vec<Option<Columns>>> {
        let sql = "SELECT pgbraid.record($1, $2, 'ddl', 'command-skipped', $3)";
        let table = self.ddl.tables.first().map(|table| table.name.to_string()).unwrap_or_default();
        db.query(sql, &[&self.commit.to_string(), &table, &printable(&self.ddl.shown)])?;
        tracing::warn!("skipped the command at {}: {}", self.ddl.lsn, self.ddl.tag);
        for table in
            self.tables.iter_mut().filter(|table| table.refill != Refill::None || table.facts.is_created)
        {
            table.refill = Refill::Compare;
        }
        self.columns_after(db)
    }

    fn columns_after(&self, db: &mut Db) -> Result<Vec<Option<Columns>>> {
        let wanted = self
            .tables
            .iter()
            .map(|it| Wanted { oid: it.rel.and_then(|rel| rel.target), name: &it.facts.name });
        tables::columns(db, &wanted.collect::<Vec<_>>())
    }

    fn empty(&self, db: &mut Db) -> Result<()> {
        let existing = self.refilled().filter(|table| !table.facts.is_created);
        let wanted: Vec<_> = existing
            .filter_map(|it| Some(Wanted { oid: Some(it.before.as_ref()?.oid), name: &it.facts.name }))
            .collect();
        for mut target in target::describe(db, &wanted)?.into_iter().flatten() {
            target.unlogged = false;
            load::clear(db, &tables::bind_whole(&target, self.replay.policy)?)?;
        }
        Ok(())
    }

    fn load(&self, db: &mut Db, after: &[Option<Columns>]) -> Result<()> {
        let loaded = self.tables.iter().zip(after).filter(|(table, _)| table.refill == Refill::Load);
        let loaded: Vec<_> =
            loaded.filter(|(table, _)| self.ddl.contents[&table.facts.oid].count > 0).collect();
        let wanted = loaded
            .iter()
            .map(|(table, after)| Wanted { oid: after.as_ref().map(|it| it.oid), name: &table.facts.name });
        for (target, (table, _)) in
            target::describe(db, &wanted.collect::<Vec<_>>())?.iter().flatten().zip(&loaded)
        {
            tables::load(db, target, table.facts, &self.ddl.contents[&table.facts.oid], self.replay.policy)?;
        }
        Ok(())
    }

    /// Fails if the command has had another result on the target, and gives a new column the source's value.
    fn check_columns(
        &self,
        db: &mut Db,
        executor: &Executor<'_>,
        table: &Altered<'_>,
        after: Option<&Columns>,
    ) -> Result<()> {
        let Altered { facts, rel, before, .. } = table;
        let differs = |what: String| Err(Kind::Blocked.because(Problem::new(format!("after it, {what}"))));
        let Some(after) = after else {
            let is_needed = rel.is_some() || facts.is_created;
            return if is_needed {
                differs(format!("the target has no table {}", facts.name))
            } else {
                Ok(())
            };
        };
        for theirs in facts.columns.iter().filter(|column| column.is_recent) {
            let name = ident(&theirs.name);
            let Some(ours) = after.columns.iter().find(|ours| ours.name == theirs.name) else {
                return differs(format!("{} has no column {name} on the target", facts.name));
            };
            let old = before.iter().flat_map(|it| &it.columns).find(|old| old.number == ours.number);
            // The target may have had another type on purpose.
            if ours.type_name != theirs.type_name && old.is_none_or(|old| old.type_name != ours.type_name) {
                return differs(format!(
                    "column {name} of {} is {} on the target, and not {}",
                    facts.name, ours.type_name, theirs.type_name
                ));
            }
            let is_new =
                rel.is_some() && before.as_ref().is_some_and(|before| ours.number > before.last_number);
            if is_new && !theirs.is_generated && !self.ddl.has_filled(facts) && ours.missing != theirs.missing
            {
                let value = theirs.missing.as_deref().map_or("NULL".into(), literal);
                executor.run_under(
                    db,
                    &format!("UPDATE ONLY {} SET {name} = {value}", facts.name),
                    &[("lc_monetary", "C")],
                )?;
            }
        }
        Ok(())
    }
}
