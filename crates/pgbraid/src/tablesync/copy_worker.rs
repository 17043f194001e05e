//! The copy's workers. Each pipes one load at a time from the source to the target.
//!
//! Commits do not wait for the target's disk. That is safe because a crash ends every worker's connection, and a
//! table's new state commits last: if the crash loses any of the rows, it loses the new state too.

use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering};

use pgbraid_core::protocol::Format;
use pgbraid_core::relation::Table;
use pgbraid_core::statement::staging;
use pgbraid_core::tablesync::{CopyMode, Load, SyncState};
use pgbraid_core::text::{TableName, ident, join, printable, table_command};
use pgbraid_core::verify::output;
use pgbraid_pq::Interrupt;

use super::TableCopy;
use super::matching::MatchedTable;
use super::plan::{CopyPlan, PlannedTable, extra_rows_problem};
use crate::catalog::partitions::LeafTable;
use crate::load;
use crate::pg::{Db, Kind, Result, Span, sqlstate, thread_pool, use_own_formats};
use crate::privilege;
use crate::privilege::scan::Scanner;
use crate::report::meter::{Gauge, Meter};
use crate::source::rows::{self, LeafRows};
use crate::source::snapshot::Snapshot;
use crate::state::{SlotKind, origin, ownership, rels};

pub struct CopyJob<'a> {
    pub copy: &'a TableCopy<'a>,
    pub plan: &'a CopyPlan,
    pub snapshot: &'a Snapshot,
    pub stage: SyncState,
    pub meter: &'a Meter,
    pub scanner: &'a Scanner,
}

struct CopyWorker {
    source: Db,
    target: Db,
}

#[derive(Default)]
struct TableProgress {
    committed: AtomicUsize,
    is_abandoned: AtomicBool,
}

impl CopyJob<'_> {
    /// Returns the tables that changed under the snapshot and were not copied.
    pub fn run(&self, interrupt: &Interrupt) -> Result<Vec<TableName>> {
        let progresses: Vec<_> = self.plan.tables.iter().map(|_| TableProgress::default()).collect();
        let work = |worker: &mut CopyWorker, load: &Load| {
            let (table, progress) = (&self.plan.tables[load.table], &progresses[load.table]);
            if progress.is_abandoned.load(Ordering::Relaxed) {
                return Ok(());
            }
            let copied = self.load(worker, table, load, progress);
            progress.is_abandoned.fetch_or(!matches!(copied, Ok(true)), Ordering::Relaxed);
            // pgbraid's own errors name the table already.
            let name = &table.matched.table.name;
            copied.map(drop).map_err(|error| {
                if error.code.is_some() {
                    error.context(format!("cannot copy {name}")).with_table(name)
                } else {
                    error
                }
            })
        };
        thread_pool::run(&self.plan.loads, self.copy.workers, interrupt, |abort| self.connect(abort), work)?;
        let tables = self.plan.tables.iter().zip(progresses);
        let abandoned = tables.filter(|(_, progress)| progress.is_abandoned.load(Ordering::Relaxed));
        Ok(abandoned.map(|(table, _)| table.matched.table.name.clone()).collect())
    }

    /// Empties the tables that the user has asked to replace, and that take more than one transaction.
    pub fn clear_split(&self, interrupt: &Interrupt) -> Result<()> {
        let split = self.plan.tables.iter().filter(|table| table.load_count > 1);
        for table in split.filter(|table| table.matched.mode == CopyMode::Replace) {
            connect_to_target(self.copy, interrupt)?.transaction(|db| {
                load::clear(db, &table.matched.table)?;
                ownership::assert_owner(db, self.copy.subscription)
            })?;
        }
        Ok(())
    }

    fn connect(&self, interrupt: &Interrupt) -> Result<CopyWorker> {
        let mut source =
            self.copy.servers.source.connect(&format!("copy {}", self.copy.name()), interrupt)?;
        source.set(&[("max_parallel_workers_per_gather", "0"), ("enable_tidscan", "on")])?;
        let needs_query = |table: &&PlannedTable| {
            !table.is_published_whole() || table.matched.table.stored().next().is_none()
        };
        let queried = self.plan.tables.iter().filter(needs_query);
        self.scanner.set_up(&mut source, queried.flat_map(|table| &table.leaves).map(LeafTable::scanned))?;
        self.snapshot.import(&mut source)?;
        Ok(CopyWorker { source, target: connect_to_target(self.copy, interrupt)? })
    }

    /// Copies one load. Returns false if the table has changed so that the snapshot can no longer read it.
    fn load(
        &self,
        worker: &mut CopyWorker,
        table: &PlannedTable,
        load: &Load,
        progress: &TableProgress,
    ) -> Result<bool> {
        let mut gauge = self.meter.begin(&table.matched.table.name, load.bytes);
        let is_whole = table.load_count == 1;
        worker.target.execute("BEGIN")?;
        let (matched, name) = (&table.matched, self.copy.name());
        let clears = is_whole && matched.mode == CopyMode::Replace;
        if is_staged(matched) {
            worker.target.execute(&staging::create_staging(&matched.table))?;
        } else if clears {
            load::clear(&mut worker.target, &matched.table)?;
        }
        for range in &load.ranges {
            let selection = LeafRows {
                leaf: &table.leaves[range.extent],
                pages: range.pages.clone(),
                filter: matched.published.filter.as_deref(),
            };
            if !rows::lock(&mut worker.source, selection.leaf)? {
                return worker.target.execute("ROLLBACK").map(|_| false);
            }
            let is_piped = self.pipe(worker, table, &selection, &mut gauge)?;
            rows::release(&mut worker.source)?;
            if !is_piped {
                return worker.target.execute("ROLLBACK").map(|_| false);
            }
        }
        // Clearing can run the owner's triggers, so it waits until the rows are staged.
        if clears && is_staged(matched) {
            load::clear(&mut worker.target, &matched.table)?;
        }
        if matched.mode.merges() {
            self.merge(&mut worker.target, matched)?;
        } else if is_staged(matched) && !load.ranges.is_empty() {
            load::insert_staged(&mut worker.target, &matched.table)?;
        }
        if !is_whole {
            ownership::assert_owner(&mut worker.target, self.copy.subscription)?;
            rels::note_load(&mut worker.target, name, matched.source_oid())?;
            worker.target.commit()?;
            if progress.committed.fetch_add(1, Ordering::SeqCst) + 1 < table.load_count {
                return Ok(true);
            }
            worker.target.execute("BEGIN")?;
        }
        ownership::assert_owner(&mut worker.target, self.copy.subscription)?;
        rels::advance(&mut worker.target, name, &[matched.source_oid()], self.stage, self.snapshot.lsn)?;
        rels::set_filters(
            &mut worker.target,
            name,
            &[(matched.source_oid(), matched.published.filter.as_deref())],
        )?;
        worker.target.commit()?;
        self.meter.finish_tables(1);
        Ok(true)
    }

    /// Copies some rows of a locked leaf. Returns false if that would run code that was attached after the snapshot.
    fn pipe(
        &self,
        worker: &mut CopyWorker,
        planned: &PlannedTable,
        selection: &LeafRows<'_>,
        gauge: &mut Gauge<'_>,
    ) -> Result<bool> {
        let (CopyWorker { source, target }, table) = (worker, &*planned.matched.table);
        let names: Vec<String> = table.stored().map(|at| ident(&table.columns[at].name)).collect();
        let mut format = if is_staged(&planned.matched) { Format::Text } else { table.format };
        let rows = if planned.is_published_whole() && selection.pages.is_none() && !names.is_empty() {
            format!("{} ({})", selection.leaf.name, join(&names))
        } else {
            let Some(access) = self.scanner.access(source, selection.leaf.scanned())? else {
                return Ok(false);
            };
            if names.is_empty() {
                let count: u64 = source
                    .value(&privilege::select(&access, &selection.query("count(*)"), &["int8"]), &[])?;
                return load::insert_blank(target, table, count).map(|()| true);
            }
            let mut columns = names;
            if access.role().is_some() {
                (columns, format) = (columns.iter().map(|name| output(name)).collect(), Format::Text);
            }
            let (query, types) = (selection.query(&join(&columns)), vec!["text"; columns.len()]);
            format!("({})", privilege::select(&access, &query, &types))
        };
        let mut produce = |write: &mut dyn FnMut(&[u8]) -> Result<()>| {
            rows::read(source, &rows, format, &mut |data| {
                gauge.add(data.len() as u64);
                write(data)
            })
        };
        match is_staged(&planned.matched) {
            true => load::stage(target, &mut produce),
            false => load::copy(target, &Table { format, ..table.clone() }, &mut produce),
        }
        .map(|()| true)
    }

    /// Merges the staged rows. If the user has to decide first, commits only the number of extra rows, and fails.
    fn merge(&self, db: &mut Db, matched: &MatchedTable) -> Result<()> {
        let (MatchedTable { published, table, mode, .. }, name) = (matched, self.copy.name());
        let command = |words| table_command(name, words, [&table.name]);
        let filter = match published.sends_updates && *mode == CopyMode::Merge {
            true => rels::filter(db, name, matched.source_oid())?,
            false => "true".to_owned(),
        };
        // The filter may name a column that is gone.
        let differences = load::compare_staged(db, table, &filter).map_err(|error| {
            let hint = "To merge without the table's earlier row filter:";
            match error.has_code(sqlstate::UNDEFINED_COLUMN) {
                true => error.map(|problem| problem.hint(hint).command(command("resync --keep"))),
                false => error,
            }
        })?;
        let undecided =
            mode.undecided_rows(differences, !published.sends_every_delete, table.has_merge_key());
        if undecided > 0 {
            ownership::assert_owner(db, self.copy.subscription)?;
            rels::mark_extra_rows(db, name, matched.source_oid(), undecided)?;
            db.commit()?;
            return Err(Kind::Blocked.because(extra_rows_problem(name, &table.name, undecided)));
        }
        if published.sends_updates && differences.changed > 0 {
            let rows = format!("{} row(s) of {}", differences.changed, table.name);
            tracing::warn!("overwriting {} with the source's rows of the same key", printable(&rows));
        }
        // Where updates are not published, the target is meant to keep each row as it was inserted.
        let hint = "To delete every row, and copy the source's:";
        let merged = load::execute(db, table, &staging::merge_staged(table, published.sends_updates));
        merged.map_err(|error| error.map(|problem| problem.hint(hint).command(command("resync"))))
    }
}

/// Whether COPY cannot write the table's rows by itself.
fn is_staged(MatchedTable { table, mode, .. }: &MatchedTable) -> bool {
    (mode.merges() || !load::takes_copy(table)) && table.stored().next().is_some()
}

/// A connection that writes rows for the copy.
pub fn connect_to_target(copy: &TableCopy<'_>, interrupt: &Interrupt) -> Result<Db> {
    let mut target = copy.servers.target.connect(&format!("copy {}", copy.name()), interrupt)?;
    target.set(&[("synchronous_commit", "off")])?;
    use_own_formats(&mut target, Span::Session)?;
    ownership::mark_writer_session(&mut target, copy.name(), SlotKind::TableSync)?;
    origin::mark_session(&mut target, copy.subscription).map(|_| target)
}
