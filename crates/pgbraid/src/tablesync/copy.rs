//! Copies the waiting tables under one snapshot, and records the snapshot's LSN for each.
//!
//! A table that takes one load commits together with its new state. A table that is split into several loads records
//! the XID of each, and changes its state last. So exactly the rows of an unfinished copy can be deleted.

use hashbrown::HashMap;
use pgbraid_core::Problem;
use pgbraid_core::relation::Policy;
use pgbraid_core::tablesync::{CopyMode, SyncState};
use pgbraid_pq::Interrupt;

use super::copy_worker::{self, CopyJob};
use super::matching::Matches;
use super::plan::{self, CopyPlan, PlannedTable};
use super::{checks, indexes};
use crate::load;
use crate::pg::{Connections, Db, Kind, Result, Servers};
use crate::privilege::scan::Scanner;
use crate::report::meter::{Meter, Work};
use crate::source::server;
use crate::source::snapshot::Snapshot;
use crate::state::settings::Tuning;
use crate::state::{Subscription, ownership, rels};

/// For a smaller table, dropping and creating an index costs about as much as it saves.
const MIN_BYTES_TO_SET_ASIDE: u64 = 4 << 20;

/// The command line's options for copying tables.
#[derive(Clone, Copy)]
pub struct CopyOptions {
    pub tuning: Tuning,
    pub trusts_owners: bool,
    pub keeps_indexes: bool,
}

/// The snapshot for a copy, and what the checks just before it have found.
pub struct CopyStart {
    pub snapshot: Snapshot,
    /// The target tables that are known to match, by their source OIDs. If such a source table is empty, neither needs
    /// to be described again.
    pub matched: HashMap<u32, u32>,
}

impl CopyStart {
    pub fn at(snapshot: Snapshot) -> Self {
        Self { snapshot, matched: HashMap::new() }
    }
}

pub struct TableCopy<'a> {
    pub(super) servers: &'a Servers,
    pub(super) subscription: &'a Subscription,
    pub(super) policy: Policy,
    pub(super) workers: usize,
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

    pub(super) fn name(&self) -> &'a str {
        &self.subscription.name
    }
}

/// Deletes the rows of unfinished copies, and returns the source OIDs of the tables that wait for a copy. Fails if none
/// of these tables can be copied.
///
/// Call it before taking the snapshot: a table that is subscribed later may not be published as of the snapshot.
pub fn prepare_copy(
    copy: &TableCopy<'_>,
    both: &mut Connections<'_>,
    interrupt: &Interrupt,
) -> Result<Vec<u32>> {
    ownership::terminate_copy_workers(both.target, copy.subscription)?;
    let rels = rels::load(both.target, copy.name())?;
    let unfinished = rels.iter().filter(|rel| rel.copy == Some(CopyMode::Fresh) && !rel.loads.is_empty());
    let unfinished: Vec<u32> = unfinished.map(|rel| rel.table.oid).collect();
    for matched in Matches::of(copy, both, &unfinished, &[])?.matched {
        let mut db = copy_worker::connect_to_target(copy, interrupt)?;
        db.transaction(|db| {
            load::undo(db, &matched.table, &matched.loads)?;
            rels::forget_loads(db, copy.name(), matched.source_oid())?;
            ownership::assert_owner(db, copy.subscription)
        })?;
    }
    let waiting: Vec<u32> = rels.iter().filter(|rel| rel.copy.is_some()).map(|rel| rel.table.oid).collect();
    let mut matches = plan::match_waiting(copy, both, &waiting)?;
    if let Some(first) = matches.mismatched.first_mut() {
        first.improve_hint(both, rels.iter().find(|rel| rel.table.oid == first.source_oid));
    }
    match matches.error() {
        Some(error) if matches.matched.is_empty() => Err(error),
        _ => {
            let targets: Vec<u32> = matches.matched.iter().map(|matched| matched.table.oid).collect();
            checks::set_aside(both, copy.subscription, &targets).map(|()| waiting)
        }
    }
}

/// Copies the waiting tables and moves them to `stage`. One that fails does not stop the others.
pub fn copy(
    copy: &TableCopy<'_>,
    both: &mut Connections<'_>,
    CopyStart { snapshot, matched }: &CopyStart,
    waiting: &[u32],
    stage: SyncState,
    interrupt: &Interrupt,
) -> Result<()> {
    if !matched.is_empty() {
        checks::set_aside(both, copy.subscription, &matched.values().copied().collect::<Vec<_>>())?;
    }
    snapshot.import(both.source)?;
    let plan = CopyPlan::make(copy, both, waiting, matched);
    let ended = both.source.execute("ROLLBACK");
    let plan = plan.and_then(|plan| ended.map(|_| plan))?;

    let bytes = plan.loads.iter().map(|load| load.bytes).sum();
    let meter = Meter::start(Work::Copy, bytes, plan.tables.len() + plan.empty.len());
    both.target.transaction(|db| {
        ownership::assert_owner(db, copy.subscription)?;
        let loaded = plan.tables.iter().map(|table| (table.matched.source_oid(), table.matched.table.oid));
        let (sources, targets): (Vec<u32>, Vec<u32>) =
            loaded.chain(plan.empty.iter().map(|it| (it.source, it.target))).unzip();
        rels::bind(db, copy.name(), &sources, &targets)?;
        let filters: Vec<_> = plan.empty.iter().map(|it| (it.source, it.filter.as_deref())).collect();
        rels::set_filters(db, copy.name(), &filters)?;
        rels::advance(db, copy.name(), &sources[plan.tables.len()..], stage, snapshot.lsn)
    })?;
    meter.finish_tables(plan.empty.len());
    let purpose = format!("copy {}", copy.name());
    let scanner = &Scanner::new(&copy.servers.source, purpose, copy.policy.trust_table_owners, interrupt);
    let job = CopyJob { copy, plan: &plan, snapshot, stage, meter: &meter, scanner };
    job.clear_split(interrupt)?;
    if stage == SyncState::Ready {
        set_indexes_aside(copy, both.target, &plan)?;
    }
    let changed = job.run(interrupt)?;
    meter.finish();
    // Commit on the source. If the source is later restored to before the snapshot, the missing commit shows that.
    server::mark(both.source)?;
    match (plan.refusal, changed.iter().chain(&plan.changed).next()) {
        (Some(refusal), _) => Err(refusal),
        (None, Some(name)) => Err(Kind::Transient.because(Problem::new(format!(
            "{name} was rewritten, truncated or altered on the source during the copy, so it needs a new snapshot"
        )))),
        (None, None) => Ok(()),
    }
}

/// Drops the target's indexes, so that the rows load faster. Only the first copy may do this, because no change is
/// applied to any table until the indexes are built again.
fn set_indexes_aside(copy: &TableCopy<'_>, target: &mut Db, plan: &CopyPlan) -> Result<()> {
    let subscription = copy.subscription;
    if copy.keeps_indexes || subscription.append || subscription.schema_pending {
        return Ok(());
    }
    let mut count = 0;
    let size = |table: &PlannedTable| table.leaves.iter().map(|leaf| leaf.extent.bytes).sum::<u64>();
    let large = plan.tables.iter().filter(|table| size(table) >= MIN_BYTES_TO_SET_ASIDE);
    for table in large.filter(|table| !table.matched.mode.merges()) {
        count += target.transaction(|db| {
            db.execute("SET LOCAL synchronous_commit = off")?;
            ownership::assert_owner(db, subscription)?;
            indexes::set_aside(db, copy.name(), &table.matched.table)
        })?;
    }
    if count > 0 {
        tracing::info!(
            "set {count} index(es) aside on the target; they are built again after the rows, or by pgbraid drop"
        );
    }
    Ok(())
}
