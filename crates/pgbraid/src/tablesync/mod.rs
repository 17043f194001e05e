//! Copies the waiting tables, each under one snapshot whose position it records.
//!
//! A table that is one load commits together with its new stage. One that is split records each load's
//! transaction and is advanced last, so exactly the rows of a copy that was cut short can be deleted.

mod copy_worker;
pub mod indexes;
pub mod load;
pub mod matching;
mod plan;
pub mod refresh;
pub mod worker;

use pgbraid_core::Problem;
use pgbraid_core::relation::Policy;
use pgbraid_core::tablesync::{CopyMode, SyncState};
use pgbraid_pq::Interrupt;

use crate::pg::Servers;
use crate::state::Subscription;
use crate::state::settings::Tuning;

use crate::pg::{Connections, Db, Kind, Result};
use crate::privilege::scan::Scanner;
use crate::report::meter::{Meter, Work};
use crate::source::server;
use crate::source::snapshot::Snapshot;
use crate::state::{ownership, rels};
use matching::Matches;
use plan::Plan;

/// For a smaller table, dropping and creating an index costs about as much as it saves.
const WORTH_A_BUILD: u64 = 4 << 20;

/// The command line's options for copying tables.
#[derive(Clone, Copy)]
pub struct CopyOptions {
    pub tuning: Tuning,
    pub trusts_owners: bool,
    pub keeps_indexes: bool,
}

/// What a copy of a subscription's tables needs.
pub struct TableCopy<'a> {
    servers: &'a Servers,
    subscription: &'a Subscription,
    policy: Policy,
    workers: usize,
    keeps_indexes: bool,
}

impl<'a> TableCopy<'a> {
    pub fn new(servers: &'a Servers, subscription: &'a Subscription, options: CopyOptions) -> Self {
        Self {
            servers,
            subscription,
            policy: subscription.policy(options.tuning, options.trusts_owners),
            workers: options.tuning.with(&subscription.settings).copy_workers,
            keeps_indexes: options.keeps_indexes,
        }
    }

    fn name(&self) -> &'a str {
        &self.subscription.name
    }
}

/// The source OIDs of the tables with a copy due, without the rows of an unfinished one. Fails if none of them can be copied.
///
/// Call it before taking the snapshot: a table admitted later may not have been published by then.
pub fn vet(copy: &TableCopy<'_>, both: &mut Connections<'_>, interrupt: &Interrupt) -> Result<Vec<u32>> {
    ownership::settle_copies(both.target, copy.subscription)?;
    let members = rels::load(both.target, copy.name())?;
    let unfinished =
        members.iter().filter(|member| member.copy == Some(CopyMode::Fresh) && !member.loads.is_empty());
    for fit in Matches::of(copy, both, &unfinished.map(|member| member.table.oid).collect::<Vec<_>>())?.fit {
        let mut db = copy_worker::connect_to_target(copy, interrupt)?;
        db.transaction(|db| {
            load::undo(db, &fit.table, &fit.loads)?;
            rels::forget_loads(db, copy.name(), fit.source_oid())?;
            ownership::assert_owner(db, copy.subscription)
        })?;
    }
    let waiting: Vec<u32> =
        members.iter().filter(|member| member.copy.is_some()).map(|member| member.table.oid).collect();
    let fitting = plan::fit_waiting(copy, both, &waiting)?;
    fitting.error(Kind::Blocked).filter(|_| fitting.fit.is_empty()).map_or(Ok(waiting), Err)
}

/// Copies the waiting tables and moves them to `stage`. One that fails does not stop the others.
pub fn copy(
    copy: &TableCopy<'_>,
    both: &mut Connections<'_>,
    snapshot: &Snapshot,
    waiting: &[u32],
    stage: SyncState,
    interrupt: &Interrupt,
) -> Result<()> {
    snapshot.import(both.source)?;
    let plan = Plan::make(copy, both, waiting);
    let ended = both.source.execute("ROLLBACK");
    let plan = plan.and_then(|plan| ended.map(|_| plan))?;

    let meter = Meter::start(
        Work::Copy,
        plan.loads.iter().map(|load| load.bytes).sum(),
        plan.tables.len() + plan.empty.len(),
    );
    both.target.transaction(|db| {
        ownership::assert_owner(db, copy.subscription)?;
        let fits = plan.tables.iter().map(|table| &table.fit).chain(&plan.empty);
        let (sources, targets): (Vec<u32>, Vec<u32>) =
            fits.map(|fit| (fit.source_oid(), fit.table.oid)).unzip();
        rels::bind(db, copy.name(), &sources, &targets)?;
        rels::advance(db, copy.name(), &sources[plan.tables.len()..], stage, snapshot.position)
    })?;
    meter.finish_tables(plan.empty.len());
    let (source, policy) = (&copy.servers.source, copy.policy);
    let scanner =
        &Scanner::new(source, format!("copy {}", copy.name()), policy.trust_table_owners, interrupt);
    let job = copy_worker::Job { copy, plan: &plan, snapshot, stage, meter: &meter, scanner };
    job.clear_split(interrupt)?;
    if stage == SyncState::Ready {
        set_indexes_aside(copy, both.target, &plan)?;
    }
    let changed = job.run(interrupt)?;
    meter.finish();
    // A source that is restored to before the snapshot is known by the lack of this commit.
    server::mark(both.source)?;
    match (plan.refusal, changed.iter().chain(&plan.changed).next()) {
        (Some(refusal), _) => Err(refusal),
        (None, Some(name)) => Err(Kind::Transient.because(Problem::new(format!(
            "{name} was rewritten, truncated or altered on the source during the copy, so it needs a new snapshot"
        )))),
        (None, None) => Ok(()),
    }
}

/// Only the first copy does this: nothing is applied to any table until its indexes are back.
fn set_indexes_aside(copy: &TableCopy<'_>, target: &mut Db, plan: &Plan) -> Result<()> {
    let subscription = copy.subscription;
    if copy.keeps_indexes || subscription.append || subscription.schema_pending {
        return Ok(());
    }
    let mut count = 0;
    for table in plan.tables.iter().filter(|table| table.bytes() >= WORTH_A_BUILD && !table.fit.mode.merges())
    {
        count += target.transaction(|db| {
            db.execute("SET LOCAL synchronous_commit = off")?;
            ownership::assert_owner(db, subscription)?;
            indexes::set_aside(db, copy.name(), &table.fit.table)
        })?;
    }
    if count > 0 {
        tracing::info!(
            "set {count} index(es) aside on the target; they are built again after the rows, or by pgbraid drop"
        );
    }
    Ok(())
}
