//! Pipes loads from the source to the target.
//!
//! Commits do not wait for the target's disk. A crash ends every worker's connection, and takes a
//! table's new stage with it whenever it takes any of its rows.

use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering};

use pgbraid_core::Problem;
use pgbraid_core::protocol::Format;
use pgbraid_core::relation::Table;
use pgbraid_core::tablesync::{CopyMode, Load, SyncState};
use pgbraid_core::text::{TableName, ident, join};
use pgbraid_core::verify::output;
use pgbraid_pq::Interrupt;

use super::TableCopy;
use super::load;
use super::matching::{MatchedTable, resync_command};
use super::plan::{Plan, Planned, extra_rows_problem};
use crate::catalog::published::Leaf;
use crate::pg::{Db, Error, Kind, Result, Span, pool, use_own_formats};
use crate::privilege;
use crate::privilege::scan::Scanner;
use crate::report::meter::{Gauge, Meter};
use crate::source::rows::{self, Selection};
use crate::source::snapshot::Snapshot;
use crate::state::{SlotKind, origin, ownership, rels};

pub struct Job<'a> {
    pub copy: &'a TableCopy<'a>,
    pub plan: &'a Plan,
    pub snapshot: &'a Snapshot,
    pub stage: SyncState,
    pub meter: &'a Meter,
    pub scanner: &'a Scanner,
}

struct Worker {
    source: Db,
    target: Db,
}

/// How far the loads of one table have come.
#[derive(Default)]
struct Tally {
    committed: AtomicUsize,
    is_abandoned: AtomicBool,
}

impl Job<'_> {
    /// Returns the tables that changed under the snapshot and were not copied.
    pub fn run(&self, interrupt: &Interrupt) -> Result<Vec<TableName>> {
        let tallies: Vec<Tally> = self.plan.tables.iter().map(|_| Tally::default()).collect();
        let work = |worker: &mut Worker, load: &Load| {
            let (table, tally) = (&self.plan.tables[load.table], &tallies[load.table]);
            if tally.is_abandoned.load(Ordering::Relaxed) {
                return Ok(());
            }
            let copied = self.load(worker, table, load, tally);
            tally.is_abandoned.fetch_or(!matches!(copied, Ok(true)), Ordering::Relaxed);
            // Only the server's errors do not name the table.
            let name = &table.fit.table.name;
            copied.map(drop).map_err(|error| {
                if error.code.is_some() { error.context(format!("cannot copy {name}")) } else { error }
            })
        };
        pool::run(&self.plan.loads, self.copy.workers, interrupt, |abort| self.connect(abort), work)?;
        let abandoned = self
            .plan
            .tables
            .iter()
            .zip(tallies)
            .filter(|(_, tally)| tally.is_abandoned.load(Ordering::Relaxed));
        Ok(abandoned.map(|(table, _)| table.fit.table.name.clone()).collect())
    }

    /// Empties the tables that the user has asked to replace, and that take more than one transaction.
    pub fn clear_split(&self, interrupt: &Interrupt) -> Result<()> {
        for table in self.plan.split().filter(|table| table.fit.mode == CopyMode::Replace) {
            connect_to_target(self.copy, interrupt)?.transaction(|db| {
                load::clear(db, &table.fit.table)?;
                ownership::assert_owner(db, self.copy.subscription)
            })?;
        }
        Ok(())
    }

    fn connect(&self, interrupt: &Interrupt) -> Result<Worker> {
        let mut source =
            self.copy.servers.source.connect(&format!("copy {}", self.copy.name()), interrupt)?;
        source.set(&[("max_parallel_workers_per_gather", "0"), ("enable_tidscan", "on")])?;
        let queried = self
            .plan
            .tables
            .iter()
            .filter(|table| !table.is_published_whole() || table.fit.table.stored().next().is_none());
        self.scanner.prepare(&mut source, queried.flat_map(|table| &table.leaves).map(Leaf::scanned))?;
        self.snapshot.import(&mut source)?;
        Ok(Worker { source, target: connect_to_target(self.copy, interrupt)? })
    }

    /// Says whether the snapshot could still read the table.
    fn load(&self, worker: &mut Worker, table: &Planned, load: &Load, tally: &Tally) -> Result<bool> {
        let mut gauge = self.meter.begin(&table.fit.table.name, load.bytes);
        let is_whole = table.loads == 1;
        worker.target.execute("BEGIN")?;
        let (fit, name) = (&table.fit, self.copy.name());
        let clears = is_whole && fit.mode == CopyMode::Replace;
        if is_staged(fit) {
            load::create_staging(&mut worker.target, &fit.table)?;
        } else if clears {
            load::clear(&mut worker.target, &fit.table)?;
        }
        for part in &load.parts {
            let selection = Selection {
                leaf: &table.leaves[part.extent],
                pages: part.pages.clone(),
                filter: fit.layout.filter.as_deref(),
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
        if clears && is_staged(fit) {
            load::clear(&mut worker.target, &fit.table)?;
        }
        if fit.mode.merges() {
            self.merge(&mut worker.target, fit)?;
        } else if is_staged(fit) && !load.parts.is_empty() {
            load::insert_staged(&mut worker.target, &fit.table)?;
        }
        if !is_whole {
            ownership::assert_owner(&mut worker.target, self.copy.subscription)?;
            rels::note_load(&mut worker.target, name, fit.source_oid())?;
            worker.target.commit()?;
            if tally.committed.fetch_add(1, Ordering::SeqCst) + 1 < table.loads {
                return Ok(true);
            }
            worker.target.execute("BEGIN")?;
        }
        ownership::assert_owner(&mut worker.target, self.copy.subscription)?;
        rels::advance(&mut worker.target, name, &[fit.source_oid()], self.stage, self.snapshot.position)?;
        worker.target.commit()?;
        self.meter.finish_tables(1);
        Ok(true)
    }

    /// Passes on some rows of a locked leaf. Says whether it could, without running code that was attached after the snapshot.
    fn pipe(
        &self,
        worker: &mut Worker,
        planned: &Planned,
        selection: &Selection<'_>,
        gauge: &mut Gauge<'_>,
    ) -> Result<bool> {
        let (Worker { source, target }, table) = (worker, &*planned.fit.table);
        let names: Vec<String> = table.stored().map(|at| ident(&table.columns[at].name)).collect();
        let mut format = if is_staged(&planned.fit) { Format::Text } else { table.format };
        let rows = if planned.is_published_whole() && selection.pages.is_none() && !names.is_empty() {
            format!("{} ({})", selection.leaf.name, join(&names))
        } else {
            let Some(access) = self.scanner.access(source, selection.leaf.scanned())? else {
                return Ok(false);
            };
            if names.is_empty() {
                let count = source
                    .value(&privilege::select(&access, &selection.query("count(*)"), &["int8"]), &[])?;
                return load::add_blank_rows(target, table, count).map(|()| true);
            }
            let mut columns = names;
            if access.role().is_some() {
                (columns, format) = (columns.iter().map(|name| output(name)).collect(), Format::Text);
            }
            format!(
                "({})",
                privilege::select(&access, &selection.query(&join(&columns)), &vec!["text"; columns.len()])
            )
        };
        let mut produce = |write: &mut dyn FnMut(&[u8]) -> Result<()>| {
            rows::read(source, &rows, format, &mut |chunk| {
                gauge.add(chunk.len() as u64);
                write(chunk)
            })
        };
        match is_staged(&planned.fit) {
            true => load::stage(target, &mut produce),
            false => load::copy(target, &Table { format, ..table.clone() }, &mut produce),
        }
        .map(|()| true)
    }

    /// Merges the staged rows. If the user has to decide first, it commits only that fact and fails.
    fn merge(&self, db: &mut Db, fit: &MatchedTable) -> Result<()> {
        let (MatchedTable { layout, table, mode, .. }, name) = (fit, self.copy.name());

        let differences = load::compare_staged(db, table)?;
        if !mode.may_merge(differences, !layout.sends_every_delete, table.has_merge_key()) {
            ownership::assert_owner(db, self.copy.subscription)?;
            rels::mark_extra_rows(db, name, fit.source_oid(), differences.extra)?;
            return db.commit().and(Err(Kind::Blocked.because(extra_rows_problem(
                name,
                &table.name,
                differences.extra,
            ))));
        }
        if layout.sends_updates && differences.changed > 0 {
            let count = differences.changed;
            tracing::warn!(
                "{}",
                Problem::new(format!(
                    "overwriting {count} row(s) of {} with the source's rows of the same key",
                    table.name
                ))
            );
        }
        // Where updates are not published, the target is meant to keep each row as it was inserted.
        load::merge_staged(db, table, layout.sends_updates).map_err(|error: Error| {
            let command = resync_command(name, "", std::slice::from_ref(&table.name));
            error
                .map(|problem| problem.hint(format!("To delete every row, and copy the source's: {command}")))
        })
    }
}

fn is_staged(fit: &MatchedTable) -> bool {
    (fit.mode.merges() || load::needs_staging(&fit.table)) && fit.table.stored().next().is_some()
}

/// A connection that writes rows for the copy.
pub fn connect_to_target(copy: &TableCopy<'_>, interrupt: &Interrupt) -> Result<Db> {
    let mut target = copy.servers.target.connect(&format!("copy {}", copy.name()), interrupt)?;
    target.set(&[("synchronous_commit", "off")])?;
    use_own_formats(&mut target, Span::Session)?;
    ownership::mark_writer_session(&mut target, copy.name(), SlotKind::TableSync)?;
    origin::assume(&mut target, copy.subscription).map(|()| target)
}
