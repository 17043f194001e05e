//! Creates a subscription.
//!
//! Everything is checked before anything is changed. The state is written first, so that after a kill the next daemon
//! can recognize what this one created on the source: the publication by a token in its comment, and the slot by the
//! LSN that was recorded just before the slot was created.

use std::time::Duration;

use pgbraid_core::Lsn;
use pgbraid_core::restart::SourceIdentity;
use pgbraid_core::tablesync::{Admission, CopyMode, Published};
use pgbraid_pq::Interrupt;

use super::{adopt, teardown};
use crate::catalog::candidates::Candidate;
use crate::catalog::{database, publication};
use crate::check::{self, CheckedPlan};
use crate::ddl::capture::{self, Triggers};
use crate::ddl::switch;
use crate::drift::Baseline;
use crate::options::Options;
use crate::pg::{Connections, Result, Servers, wait};
use crate::schema::SchemaPlan;
use crate::source::own_publication;
use crate::source::slot;
use crate::source::snapshot::Snapshot;
use crate::state::settings::Settings;
use crate::state::{self, Phase, SlotKind, Subscription, ownership, rels};
use crate::tablesync::CopyStart;

/// The subscription that these options ask for, before anything is created.
pub fn blank(options: &Options, source: SourceIdentity) -> Subscription {
    let (tables, excluded_tables) = options.create.selection.texts();
    let Options { name, create, .. } = options;
    let own_publication = create.publications.is_empty();
    Subscription {
        name: name.clone(),
        token: format!("{:016x}", fastrand::u64(..)),
        phase: Phase::Creating,
        slot: create.slot.clone().unwrap_or_else(|| name.clone()),
        publications: if own_publication { vec![name.clone()] } else { create.publications.clone() },
        own_publication,
        tables,
        excluded_tables,
        keyless: create.selection.keyless.map(|keyless| keyless.word().into()),
        append: create.append,
        is_local_only: create.is_local_only.unwrap_or_default(),
        peer: None,
        source,
        epoch: 0,
        skip_lsn: None,
        two_phase_at: None,
        settings: Settings::new(),
        paused: false,
        accepted: Vec::new(),
        control_version: 0,
        progress: None,
        tablesync_progress: None,
        out_of_order_end: None,
        schema_pending: false,
        follows_schema: options.follows_schema(),
    }
}

pub fn create(
    options: &Options,
    servers: &Servers,
    both: &mut Connections<'_>,
    interrupt: &Interrupt,
) -> Result<(Subscription, Option<CopyStart>)> {
    let CheckedPlan { now, additions, matched, adoption, is_local_only } =
        check::before_creating(options, &servers.target, both, interrupt)?;
    let subscription = Subscription { is_local_only, ..blank(options, now.identity) };
    if let Some(adoption) = adoption {
        let mut subscription = Subscription { follows_schema: false, ..subscription };
        adopt::adopt(&subscription, both, adoption)?;
        if options.follows_schema() {
            switch::on(both, &mut subscription)?;
        }
        return Ok((subscription, None));
    }
    both.target.transaction(|db| state::insert(db, &subscription))?;
    match build(options, servers, &subscription, both, &additions, interrupt) {
        Ok(snapshot) => {
            Ok((subscription, (!options.create.no_copy).then_some(CopyStart { snapshot, matched })))
        }
        Err(error) => {
            // What cannot be undone now is undone at the next start, or by `pgbraid drop`.
            if let Ok(Some(half_made)) = state::load(both.target, &subscription.name)
                && half_made.phase == Phase::Creating
            {
                undo(&half_made, both, interrupt).ok();
            }
            Err(error)
        }
    }
}

/// The publication is created before the slot, because pgoutput fails on changes that are older than the publication.
fn build(
    options: &Options,
    servers: &Servers,
    subscription: &Subscription,
    both: &mut Connections<'_>,
    additions: &[Candidate],
    interrupt: &Interrupt,
) -> Result<Snapshot> {
    let name = &subscription.name;
    let plan_schema = |both: &mut Connections<'_>, tables: &[Published]| match options.copy_schema {
        true => SchemaPlan::of_database(&options.schema_copy(servers, subscription), both, tables, interrupt),
        false => Ok(SchemaPlan::default()),
    };
    let Start { snapshot, tables, baseline, mut schema } = if subscription.follows_schema {
        capture::subscribe(both.source, subscription)?;
        start_between_commands(options, subscription, both, plan_schema, interrupt)?
    } else {
        if subscription.own_publication {
            own_publication::create(both.source, name, &subscription.token)?;
            own_publication::add(both.source, name, additions)?;
        }
        let tables = publication::tables(both.source, &subscription.publications)?;
        let (baseline, schema) =
            (Baseline::read_all(both.source, subscription, &tables)?, plan_schema(both, &tables)?);
        Start { snapshot: Snapshot::take(&options.source, interrupt)?, tables, baseline, schema }
    };
    state::insert_progress(both.target, name, SlotKind::Apply, snapshot.lsn)?;
    slot::copy(both.source, &snapshot.slot, &subscription.slot)?;
    let oids: Vec<u32> = tables.iter().filter(|_| options.copy_schema).map(|table| table.oid).collect();
    let prefilled = database::filled_by_extensions(both.source, both.target, &oids)?;
    let admission = |table: &Published| match prefilled.contains(&table.oid) {
        true => Admission { mode: CopyMode::Replace, ..Admission::fresh(table.clone()) },
        false => Admission::fresh(table.clone()),
    };
    both.target.transaction(|db| {
        ownership::assert_owner(db, subscription)?;
        match options.create.no_copy {
            true => rels::admit_copied(db, name, &tables, Lsn::default())?,
            false => rels::admit(db, name, &tables.iter().map(admission).collect::<Vec<_>>())?,
        }
        baseline.store(db, name)?;
        schema.store(db, name)?;
        state::set_phase(db, name, Phase::Copying)
    })?;
    tracing::info!("created subscription \"{name}\" with {} table(s) at {}", tables.len(), snapshot.lsn);
    Ok(snapshot)
}

/// The source where a subscription starts.
struct Start {
    snapshot: Snapshot,
    tables: Vec<Published>,
    baseline: Baseline,
    schema: SchemaPlan,
}

/// The stream brings exactly the commands after the snapshot, so the schema has to be the snapshot's. `pg_dump` reads
/// parts of it from the newest catalog, and is run again if a command has come meanwhile.
fn start_between_commands(
    options: &Options,
    subscription: &Subscription,
    both: &mut Connections<'_>,
    plan_schema: impl Fn(&mut Connections<'_>, &[Published]) -> Result<SchemaPlan>,
    interrupt: &Interrupt,
) -> Result<Start> {
    let mut notice = wait::WaitNotice::start();
    wait::until(interrupt, wait::growing(Duration::ZERO), || {
        let state = switch::initial_state(both.source, Lsn::default())?;
        let snapshot = Snapshot::take(&options.source, interrupt)?;
        snapshot.import(both.source)?;
        let tables = publication::tables(both.source, &subscription.publications)?;
        let baseline = Baseline::read_all(both.source, subscription, &tables)?;
        both.source.execute("ROLLBACK")?;
        let schema = plan_schema(both, &tables);
        if options.copy_schema && capture::position(both.source)? != state.position {
            notice.waiting_for("the source's schema to stay unchanged for as long as pg_dump takes");
            return Ok(None);
        }
        state::ddl::store(both.target, &subscription.name, &state)?;
        Ok(Some(Start { snapshot, tables, baseline, schema: schema? }))
    })
}

/// Removes a subscription whose creation did not finish.
pub fn undo(subscription: &Subscription, both: &mut Connections<'_>, interrupt: &Interrupt) -> Result<()> {
    teardown::clear_source(both.source, subscription, Triggers::KeepForRetry, interrupt)?;
    teardown::clear_target(both.target, &subscription.name)
}
