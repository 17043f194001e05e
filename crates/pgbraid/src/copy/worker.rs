//! Pipes loads from the source to the target.
//!
//! Commits do not wait for the target's disk. A crash ends every worker's connection, and takes a
//! table's new stage with it whenever it takes any of its rows.

use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering};

use pgbraid_core::membership::Stage;
use pgbraid_core::split::Load;
use pgbraid_core::sql::{TableName, ident, join};
use pgbraid_pq::Interrupt;

use super::plan::{Plan, Planned};
use super::pool;
use crate::context::Context;
use crate::db::Db;
use crate::error::Result;
use crate::report::meter::{Gauge, Meter};
use crate::source::rows::{self, Selection};
use crate::source::snapshot::Snapshot;
use crate::target::state::Lane;
use crate::target::{load, members, origin, ownership};

pub struct Job<'a> {
    pub context: &'a Context,
    pub plan: &'a Plan,
    pub snapshot: &'a Snapshot,
    pub stage: Stage,
    pub meter: &'a Meter,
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
            copied.map(drop).map_err(|error| error.context(format!("cannot copy {}", table.fit.table.name)))
        };
        pool::run(
            &self.plan.loads,
            self.context.options.copy_workers,
            interrupt,
            |abort| self.connect(abort),
            work,
        )?;
        let abandoned = self
            .plan
            .tables
            .iter()
            .zip(tallies)
            .filter(|(_, tally)| tally.is_abandoned.load(Ordering::Relaxed));
        Ok(abandoned.map(|(table, _)| table.fit.table.name.clone()).collect())
    }

    /// Empties the tables that an earlier copy has left rows in, and that take more than one transaction.
    pub fn clear_split(&self, interrupt: &Interrupt) -> Result<()> {
        let dirty: Vec<&Planned> = self.plan.split().filter(|table| table.is_dirty).collect();
        pool::run(
            &dirty,
            1,
            interrupt,
            |abort| self.connect(abort),
            |worker, table| {
                worker.target.transaction(|db| {
                    load::clear(db, &table.fit.table)?;
                    ownership::assert_owner(db, &self.context.subscription)
                })
            },
        )
    }

    fn connect(&self, interrupt: &Interrupt) -> Result<Worker> {
        let purpose = format!("copy {}", self.context.name());
        let mut source = self.context.options.source.connect(&purpose, interrupt)?;
        source.set(&[("max_parallel_workers_per_gather", "0"), ("enable_tidscan", "on")])?;
        self.snapshot.import(&mut source)?;
        let mut target = self.context.target.connect(&purpose, interrupt)?;
        target.set(&[("synchronous_commit", "off")])?;
        ownership::join_crew(&mut target, self.context.name(), Lane::Helper)?;
        origin::assume(&mut target, &self.context.subscription)?;
        Ok(Worker { source, target })
    }

    /// Says whether the snapshot could still read the table.
    fn load(&self, worker: &mut Worker, table: &Planned, load: &Load, tally: &Tally) -> Result<bool> {
        let mut gauge = self.meter.begin(&table.fit.table.name, load.bytes);
        let is_whole = table.loads == 1;
        worker.target.execute("BEGIN")?;
        if is_whole && table.is_dirty {
            load::clear(&mut worker.target, &table.fit.table)?;
        }
        for part in &load.parts {
            let leaf = &table.leaves[part.extent];
            if !rows::lock(&mut worker.source, leaf)? {
                return worker.target.execute("ROLLBACK").map(|_| false);
            }
            let selection =
                Selection { leaf, pages: part.pages.clone(), filter: table.fit.layout.filter.as_deref() };
            pipe(worker, table, &selection, &mut gauge)?;
            rows::release(&mut worker.source)?;
        }
        if !is_whole {
            ownership::assert_owner(&mut worker.target, &self.context.subscription)?;
            worker.target.commit()?;
            if tally.committed.fetch_add(1, Ordering::SeqCst) + 1 < table.loads {
                return Ok(true);
            }
            worker.target.execute("BEGIN")?;
        }
        ownership::assert_owner(&mut worker.target, &self.context.subscription)?;
        members::advance(
            &mut worker.target,
            self.context.name(),
            &[table.fit.source_oid()],
            self.stage,
            self.snapshot.position,
        )?;
        worker.target.commit()?;
        self.meter.finish_tables(1);
        Ok(true)
    }
}

fn pipe(
    worker: &mut Worker,
    table: &Planned,
    selection: &Selection<'_>,
    gauge: &mut Gauge<'_>,
) -> Result<()> {
    let (Worker { source, target }, table) = (worker, &table.fit.table);
    let columns =
        join(table.columns.iter().filter(|column| !column.generated).map(|column| ident(&column.name)));
    if columns.is_empty() {
        return load::add_blank_rows(target, table, rows::count(source, selection)?);
    }
    load::copy(target, table, |write| {
        rows::read(source, selection, &columns, table.format, |chunk| {
            gauge.add(chunk.len() as u64);
            write(chunk)
        })
    })
}
