//! `pgbraid schema`: skips, confirms and retries the steps of a copied schema that were left out.

use pgbraid_core::Problem;
use pgbraid_core::schema::SchemaStep;
use pgbraid_core::text::list;

use crate::pg::{Db, Kind, Result};
use crate::schema::steps;
use crate::state::install;

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum StepChoice {
    AllLeftOut,
    Id(u32),
}

/// The steps that were left out, or that need the user's confirmation.
pub fn waiting(db: &mut Db, name: &str) -> Result<Vec<SchemaStep>> {
    Ok(steps::all(db, name)?.into_iter().filter(|step| step.left_out.is_some() || !step.is_trusted).collect())
}

/// Removes the chosen steps. If other steps depend on them, `consent` is first asked to accept the consequence.
pub fn skip(
    db: &mut Db,
    name: &str,
    choices: &[StepChoice],
    consent: impl FnOnce(&str) -> Result<()>,
) -> Result<()> {
    let steps = steps::all(db, name)?;
    for choice in choices {
        if let StepChoice::Id(id) = choice
            && steps.iter().all(|step| step.id != *id)
        {
            let problem = Problem::new(format!("there is no step {id}"))
                .hint("To list the steps that were left out:")
                .command("schema");
            return Err(Kind::Refused.because(problem));
        }
    }
    let (chosen, mut dependents): (Vec<_>, Vec<_>) = steps.iter().partition(|step| {
        choices.contains(&StepChoice::Id(step.id))
            || (choices.contains(&StepChoice::AllLeftOut) && step.left_out.is_some())
    });
    let ids: Vec<u32> = chosen.iter().map(|step| step.id).collect();
    dependents.retain(|step| step.needs.iter().any(|id| ids.contains(id)));
    if !dependents.is_empty() {
        let [created, skipped] =
            [dependents, chosen].map(|steps| list(steps.iter().map(|step| &step.object)));
        consent(&format!("let {created} be created without {skipped}, which may widen access"))?;
    }
    steps::remove(db, name, &ids)
}

/// Marks the steps that need confirmation as trusted, if `review` accepts them.
pub fn confirm(db: &mut Db, name: &str, review: impl FnOnce(&[SchemaStep]) -> Result<()>) -> Result<()> {
    let mut steps = steps::all(db, name)?;
    steps.retain(|step| !step.is_trusted);
    if !steps.is_empty() {
        review(&steps)?;
    }
    steps.iter().try_for_each(|step| steps::confirm(db, name, step))
}

/// Runs the trusted steps that were left out. One that fails again is logged, and stays left out.
pub fn retry(db: &mut Db, name: &str, trusts_owners: bool) -> Result<()> {
    if !trusts_owners {
        install::require_trusted_owner(db)?;
    }
    for step in steps::all(db, name)?.iter().filter(|step| step.left_out.is_some() && step.is_trusted) {
        match db.transaction(|db| steps::run(db, name, step, trusts_owners)) {
            Ok(_) => {}
            Err(error) if error.kind == Kind::Blocked => tracing::warn!("{}", error.problem),
            Err(error) => return Err(error),
        }
    }
    Ok(())
}
