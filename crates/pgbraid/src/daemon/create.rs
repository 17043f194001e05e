//! Creates a subscription.
//!
//! Everything is checked before anything is changed. The state is written first, so whatever a
//! killed daemon made on the source is found again, and is known to be its own: the publication by
//! a token in its comment, and the slot by the position that was recorded just before it was made.

use pgbraid_core::Lsn;
use pgbraid_core::continuity::SourceIdentity;

use pgbraid_core::membership::{Admission, Published};
use pgbraid_core::pattern::Pattern;
use pgbraid_pq::Interrupt;

use super::adopt;
use crate::board::Board;
use crate::check::{self, Clearance};
use crate::context::{Both, Context, Options};
use crate::copy::schema;
use crate::error::Result;
use crate::setting::Settings;
use crate::source::own_publication::{self, Candidate};
use crate::source::snapshot::Snapshot;
use crate::source::{publication, slot};
use crate::target::session::Target;
use crate::target::state::{self, Lane, Phase, Subscription};
use crate::target::{members, ownership};

/// The subscription that these options ask for, before anything is made.
pub fn blank(options: &Options, source: SourceIdentity) -> Subscription {
    let texts = |patterns: &[Pattern]| patterns.iter().map(|pattern| pattern.as_str().to_owned()).collect();
    let own_publication = options.publications.is_empty();
    Subscription {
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
        is_local_only: options.is_local_only.unwrap_or_default(),
        peer: None,
        source,
        epoch: 0,
        skip_lsn: None,
        two_phase_at: None,
        settings: Settings::new(),
        paused: false,
        orders: 0,
        progress: None,
        helper_progress: None,
        overtaken_to: None,
        schema_pending: false,
    }
}

pub fn create(
    options: &Options,
    (target, board): (Target, Board),
    both: &mut Both<'_>,
    interrupt: &Interrupt,
) -> Result<(Context, Option<Snapshot>)> {
    let Clearance { now, additions, adoption, is_local_only } =
        check::before_creating(options, &target, both, interrupt)?;
    let mut subscription = blank(options, now.identity);
    subscription.is_local_only = is_local_only;
    let context = Context { options: options.clone(), target, subscription, board };
    if let Some(adoption) = adoption {
        return adopt::adopt(&context, both, adoption).map(|()| (context, None));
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
    let schema = match options.copy_schema {
        true => schema::Plan::of_database(context, both, &tables, interrupt)?,
        false => schema::Plan::default(),
    };
    let snapshot = Snapshot::take(&options.source, interrupt)?;
    state::open_lane(both.target, name, Lane::Main, snapshot.position)?;
    slot::keep(both.source, &snapshot.slot, &subscription.slot)?;
    both.target.transaction(|db| {
        ownership::assert_owner(db, subscription)?;
        match options.no_copy {
            true => members::admit_copied(db, name, &tables, Lsn::default())?,
            false => {
                members::admit(db, name, &tables.iter().cloned().map(Admission::fresh).collect::<Vec<_>>())?
            }
        }
        schema.store(db, name)?;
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
