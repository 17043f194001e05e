//! Copies the waiting tables, each under one snapshot whose position it records.
//!
//! A table that is one load commits together with its new stage. One that is split records each load's
//! transaction and is advanced last, so exactly the rows of a copy that was cut short can be deleted.

pub mod fit;
mod plan;
pub mod pool;
pub mod roles;
pub mod schema;
mod worker;

use pgbraid_core::Problem;
use pgbraid_core::membership::{CopyMode, Stage};
use pgbraid_pq::Interrupt;

use crate::context::{Both, Context, Options};
use crate::db::Db;
use crate::error::{Kind, Result};
use crate::privilege::scan::Scanner;
use crate::report::meter::{Meter, Work};
use crate::source::server;
use crate::source::snapshot::Snapshot;
use crate::target::{indexes, load, members, ownership};
use fit::Fitting;
use plan::Plan;

/// For a smaller table, dropping and creating an index costs about as much as it saves.
const WORTH_A_BUILD: u64 = 4 << 20;

/// The source OIDs of the tables with a copy due, without the rows of an unfinished one. Fails if none of them can be copied.
///
/// Call it before taking the snapshot: a table admitted later may not have been published by then.
pub fn vet(context: &Context, both: &mut Both<'_>, interrupt: &Interrupt) -> Result<Vec<u32>> {
    ownership::settle_copies(both.target, &context.subscription)?;
    let members = members::load(both.target, context.name())?;
    let unfinished =
        members.iter().filter(|member| member.copy == Some(CopyMode::Fresh) && !member.loads.is_empty());
    for fit in Fitting::of(context, both, &unfinished.map(|member| member.table.oid).collect::<Vec<_>>())?.fit
    {
        let mut db = worker::connect_to_target(context, interrupt)?;
        db.transaction(|db| {
            load::undo(db, &fit.table, &fit.loads)?;
            members::forget_loads(db, context.name(), fit.source_oid())?;
            ownership::assert_owner(db, &context.subscription)
        })?;
    }
    let waiting: Vec<u32> =
        members.iter().filter(|member| member.copy.is_some()).map(|member| member.table.oid).collect();
    let fitting = plan::fit_waiting(context, both, &waiting)?;
    fitting.error(Kind::Blocked).filter(|_| fitting.fit.is_empty()).map_or(Ok(waiting), Err)
}

/// Copies the waiting tables and moves them to `stage`. One that fails does not stop the others.
pub fn copy(
    context: &Context,
    both: &mut Both<'_>,
    (snapshot, waiting): (&Snapshot, &[u32]),
    stage: Stage,
    interrupt: &Interrupt,
) -> Result<()> {
    snapshot.import(both.source)?;
    let plan = Plan::make(context, both, waiting);
    let ended = both.source.execute("ROLLBACK");
    let plan = plan.and_then(|plan| ended.map(|_| plan))?;

    let meter = Meter::start(
        Work::Copy,
        plan.loads.iter().map(|load| load.bytes).sum(),
        plan.tables.len() + plan.empty.len(),
    );
    both.target.transaction(|db| {
        ownership::assert_owner(db, &context.subscription)?;
        let fits = plan.tables.iter().map(|table| &table.fit).chain(&plan.empty);
        let (sources, targets): (Vec<u32>, Vec<u32>) =
            fits.map(|fit| (fit.source_oid(), fit.table.oid)).unzip();
        members::bind(db, context.name(), &sources, &targets)?;
        members::advance(db, context.name(), &sources[plan.tables.len()..], stage, snapshot.position)
    })?;
    meter.finish_tables(plan.empty.len());
    let Options { source, policy, .. } = &context.options;
    let scanner =
        &Scanner::new(source, format!("copy {}", context.name()), policy.trust_table_owners, interrupt);
    let job = worker::Job { context, plan: &plan, snapshot, stage, meter: &meter, scanner };
    job.clear_split(interrupt)?;
    if stage == Stage::Ready {
        set_indexes_aside(context, both.target, &plan)?;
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
fn set_indexes_aside(context: &Context, target: &mut Db, plan: &Plan) -> Result<()> {
    let Context { options, subscription, .. } = context;
    // A dump's index must not take the name of one of the target's own.
    if options.keep_indexes || options.copy_schema || subscription.append || subscription.schema_pending {
        return Ok(());
    }
    let mut count = 0;
    for table in plan.tables.iter().filter(|table| table.bytes() >= WORTH_A_BUILD && !table.fit.mode.merges())
    {
        count += target.transaction(|db| {
            db.execute("SET LOCAL synchronous_commit = off")?;
            ownership::assert_owner(db, subscription)?;
            indexes::set_aside(db, context.name(), &table.fit.table)
        })?;
    }
    if count > 0 {
        tracing::info!(
            "set {count} index(es) aside on the target; they are built again after the rows, or by pgbraid drop"
        );
    }
    Ok(())
}
