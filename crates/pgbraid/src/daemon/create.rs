//! Creates a subscription.
//!
//! Everything is checked before anything is changed. The state is written first, so whatever a
//! killed daemon made on the source is found again, and is known to be its own: the publication by
//! a token in its comment, and the slot by the position that was recorded just before it was made.

use pgbraid_core::Problem;
use pgbraid_core::dump::SchemaStep;
use pgbraid_core::membership::{Published, Stage};
use pgbraid_core::pattern::Pattern;
use pgbraid_pq::Interrupt;

use super::adopt;
use crate::board::Board;
use crate::context::{Both, Context, Options};
use crate::copy::fit::Fitting;
use crate::copy::schema;
use crate::error::{Kind, Result};
use crate::setting::Settings;
use crate::source::own_publication::{self, Candidate};
use crate::source::snapshot::Snapshot;
use crate::source::{dump, publication, server, slot};
use crate::target::session::Target;
use crate::target::state::{self, Lane, Phase, Subscription};
use crate::target::{members, ownership, schema_steps};

pub fn create(
    options: &Options,
    (target, board): (Target, Board),
    both: &mut Both<'_>,
    interrupt: &Interrupt,
) -> Result<(Context, Option<Snapshot>)> {
    server::require_logical(both.source)?;
    require_two_databases(both)?;
    let now = server::identify(&mut options.source.connect_for_replication("pgbraid snapshot", interrupt)?)?;
    let texts = |patterns: &[Pattern]| patterns.iter().map(|pattern| pattern.as_str().to_owned()).collect();
    let own_publication = options.publications.is_empty();
    let subscription = Subscription {
        name: options.name.clone(),
        token: format!("{:016x}", fastrand::u64(..)),
        phase: Phase::Creating,
        slot: options.slot.clone().unwrap_or_else(|| options.name.clone()),
        publications: if own_publication { vec![options.name.clone()] } else { options.publications.clone() },
        own_publication,
        tables: texts(&options.selection.tables),
        excluded_tables: texts(&options.selection.excluded),
        keyless: options.selection.keyless.map(|keyless| keyless.word().into()),
        append: options.policy.append,
        source: now.identity.clone(),
        epoch: 0,
        skip_lsn: None,
        two_phase_at: None,
        settings: Settings::new(),
        paused: false,
        orders: 0,
        progress: None,
        helper_progress: None,
        schema_pending: false,
    };
    let context = Context { options: options.clone(), target, subscription, board };
    let existing = slot::find(both.source, &context.subscription.slot)?;
    adopt::require_choice(&context, existing.is_some())?;
    let additions = vet(&context, both)?;
    if let Some(existing) = existing {
        return adopt::adopt(&context, both, &existing, &now).map(|()| (context, None));
    }
    both.target.transaction(|db| state::insert(db, &context.subscription))?;
    match build(&context, both, &additions, interrupt) {
        Ok(snapshot) => Ok((context, Some(snapshot).filter(|_| !options.no_copy))),
        Err(error) => {
            // What cannot be undone now is undone at the next start, or by `pgbraid drop`.
            if let Ok(Some(half_made)) = state::load(both.target, context.name())
                && half_made.phase == Phase::Creating
            {
                undo(&half_made, both, interrupt).ok();
            }
            Err(error)
        }
    }
}

/// A clone has its original's identifiers, so only a lock can tell that both connections lead to one database.
fn require_two_databases(both: &mut Both<'_>) -> Result<()> {
    let sql = format!("SELECT pg_try_advisory_xact_lock({})", fastrand::i64(0..));
    let source = &mut *both.source;
    if both.target.transaction(|target| target.execute(&sql).and_then(|_| source.value(&sql, &[])))? {
        return Ok(());
    }
    Err(Kind::Refused
        .because(Problem::new("--source and --target are the same database").hint("Correct one of them.")))
}

/// Refuses tables that cannot be replicated, and returns those for the subscription's own publication.
fn vet(context: &Context, both: &mut Both<'_>) -> Result<Vec<Candidate>> {
    let Context { options, subscription, .. } = context;
    let (mut oids, mut additions) = (Vec::new(), Vec::new());
    if subscription.own_publication {
        if publication::exists(both.source, &subscription.name)? {
            let problem =
                Problem::new(format!("the source already has a publication \"{}\"", subscription.name))
                    .hint("Pass it as --publication to use it, or choose another --name.");
            return Err(Kind::Refused.because(problem));
        }
        let selected = own_publication::additions(both.source, &subscription.name, &options.selection)?;
        selected.require_sound()?;
        additions = selected.tables;
        oids.extend(additions.iter().map(|table| table.oid));
    } else if let Some(problem) = publication::find_missing(both.source, &subscription.publications)? {
        let problem =
            problem.hint("Create it first, or leave --publication out to have pgbraid make its own.");
        return Err(Kind::Unmendable.because(problem));
    } else {
        oids.extend(
            publication::tables(both.source, &subscription.publications)?.iter().map(|table| table.oid),
        );
    }
    if options.copy_schema {
        dump::require_program(both.source)?;
    }
    let mut fitting = Fitting::of(context, both, &oids)?;
    fitting.unfit.retain(|table| !(table.is_missing && options.copy_schema));
    let is_missing = fitting.unfit.first().is_some_and(|table| table.is_missing);
    if !options.no_copy && !subscription.append {
        fitting.reject_occupied(both.target, |_| true)?;
    }
    let hint = if is_missing { "Or pass --copy-schema to have all missing tables created." } else { "" };
    fitting.error(Kind::Refused).map_or(Ok(additions), |error| Err(error.map(|problem| problem.hint(hint))))
}

/// The publication comes before the slot, since a slot cannot decode changes that are older than it.
fn build(
    context: &Context,
    both: &mut Both<'_>,
    additions: &[Candidate],
    interrupt: &Interrupt,
) -> Result<Snapshot> {
    let Context { options, subscription, .. } = context;
    let name = &subscription.name;
    if subscription.own_publication {
        own_publication::create(both.source, name, &subscription.token)?;
        own_publication::add(both.source, name, additions)?;
    }
    let tables: Vec<Published> = publication::tables(both.source, &subscription.publications)?;
    let steps: Vec<SchemaStep> = if options.copy_schema {
        schema::plan(context, both.source, &tables, interrupt)?
    } else {
        Vec::new()
    };
    let snapshot = Snapshot::take(&options.source, interrupt)?;
    state::open_lane(both.target, name, Lane::Main, snapshot.position)?;
    slot::keep(both.source, &snapshot.slot, &subscription.slot)?;
    both.target.transaction(|db| {
        ownership::assert_owner(db, subscription)?;
        members::admit(
            db,
            name,
            &tables,
            if options.no_copy { Stage::Ready } else { Stage::Waiting },
            false,
        )?;
        schema_steps::store(db, name, &steps)?;
        state::set_phase(db, name, Phase::Copying)
    })?;
    tracing::info!("created subscription \"{name}\" with {} table(s) at {}", tables.len(), snapshot.position);
    Ok(snapshot)
}

/// Removes a subscription whose creation did not finish.
pub fn undo(subscription: &Subscription, both: &mut Both<'_>, interrupt: &Interrupt) -> Result<()> {
    crate::teardown::clear_source(both.source, subscription, interrupt)?;
    crate::teardown::clear_target(both.target, &subscription.name)
}
