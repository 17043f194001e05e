//! Copies the waiting tables, each under one snapshot whose position it records.
//!
//! A table that is one load commits together with its new stage. One that is split is marked dirty
//! first and advanced last, so a copy that was cut short is cleared and made again.

pub mod fit;
mod plan;
pub mod pool;
pub mod schema;
mod worker;

use pgbraid_core::Problem;
use pgbraid_core::membership::Stage;
use pgbraid_pq::Interrupt;

use crate::context::{Both, Context};
use crate::db::Db;
use crate::error::{Kind, Result};
use crate::report::meter::{Meter, Work};
use crate::source::snapshot::Snapshot;
use crate::target::{indexes, members, ownership};
use plan::Plan;

/// For a smaller table, dropping and creating an index costs about as much as it saves.
const WORTH_A_BUILD: u64 = 4 << 20;

/// The source OIDs of the waiting tables. Fails if none of them can be copied.
///
/// Call it before taking the snapshot: a table admitted later may not have been published by then.
pub fn vet(context: &Context, both: &mut Both<'_>) -> Result<Vec<u32>> {
    ownership::settle_copies(both.target, &context.subscription)?;
    let waiting = members::at_stage(&members::load(both.target, context.name())?, Stage::Waiting);
    let (fitting, _) = plan::fit_waiting(context, both, &waiting)?;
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
        members::advance(db, context.name(), &plan.empty, stage, snapshot.position)?;
        members::mark_dirty(
            db,
            context.name(),
            &plan.split().map(|table| table.fit.source_oid()).collect::<Vec<_>>(),
        )
    })?;
    meter.finish_tables(plan.empty.len());
    let job = worker::Job { context, plan: &plan, snapshot, stage, meter: &meter };
    job.clear_split(interrupt)?;
    if stage == Stage::Ready {
        set_indexes_aside(context, both.target, &plan)?;
    }
    let changed = job.run(interrupt)?;
    meter.finish();
    match (plan.refusal, changed.iter().chain(&plan.changed).next()) {
        (Some(refusal), _) => Err(refusal),
        (None, Some(name)) => Err(Kind::Transient.because(Problem::new(format!(
            "{name} was rewritten, truncated or renamed on the source during the copy, so it needs a new snapshot"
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
    for table in plan.tables.iter().filter(|table| table.bytes() >= WORTH_A_BUILD) {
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
