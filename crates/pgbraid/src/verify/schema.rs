//! Compares the two schemas, for `verify --schema` and before a cutover.

use std::time::Duration;

use hashbrown::HashSet;
use pgbraid_core::Problem;
use pgbraid_core::schema::{Difference, Fact, differences};
use pgbraid_core::text::TableName;
use pgbraid_pq::Interrupt;

use crate::catalog::{candidates, database, partitions, publication, unreplicated};
use crate::check::{SHOWN, with_fix};
use crate::ddl::capture;
use crate::pg::{Connections, Db, Error, Lock, Result, Side, sqlstate, wait};
use crate::source::own_publication::selection_of;
use crate::source::server;
use crate::state::{Subscription, status};

/// How often the comparison is made while the source's schema keeps changing under it.
const ATTEMPTS: usize = 5;

/// What the target lacks or has otherwise. It may lack the unpublished tables, the source's tables in `absent`, and what
/// depends on those. A table that is published as a whole may have other partitions.
pub fn compare(
    both: &mut Connections<'_>,
    subscription: &Subscription,
    absent: &[u32],
    interrupt: &Interrupt,
) -> Result<Vec<Difference>> {
    let published = publication::tables(both.source, &subscription.publications)?;
    let oids: Vec<u32> = published.iter().map(|table| table.oid).collect();
    let mut partitions = partitions::with_partitions(both.source, &oids)?;
    let on_target = database::oids(both.target, &partitions)?;
    let shared = partitions::with_partitions(both.target, &on_target)?;
    let shared: HashSet<&TableName> =
        shared.iter().chain(published.iter().map(|table| &table.name)).collect();
    partitions.retain(|name| !shared.contains(name));
    let unpublished = unreplicated::unpublished(both.source, &oids)?.into_iter().map(|(oid, _)| oid);
    let mut without =
        [absent, &database::oids(both.source, &partitions)?, &unpublished.collect::<Vec<_>>()].concat();
    if let Some(selection) = selection_of(subscription) {
        without.extend(
            candidates::unlogged(both.source)?.iter().filter(|it| !selection.has(it)).map(|it| it.oid),
        );
    }
    let without = &without;
    let name = database::properties(both.target)?.name;
    let read = |db: &mut Db, without: &[u32]| -> Result<Vec<Fact>> {
        // An object that is dropped meanwhile fails the query.
        let is_race = |error: &Error| {
            error.has_code(sqlstate::INTERNAL_ERROR) || error.has_code(sqlstate::UNDEFINED_TABLE)
        };
        let pauses = std::iter::repeat_n(Duration::ZERO, ATTEMPTS);
        let objects = wait::retry(interrupt, pauses, is_race, || database::facts(db, without))?;
        Ok([database::properties(db)?.facts(&name), objects].concat())
    };
    let position =
        |source: &mut Db| subscription.follows_schema.then(|| capture::position(source)).transpose();
    let mut found = Vec::new();
    for _ in 0..ATTEMPTS {
        let (before, wanted) = (position(both.source)?, read(both.source, without)?);
        if subscription.follows_schema {
            wait_for_commands(both, subscription, interrupt)?;
        }
        found = differences(&wanted, &read(both.target, &[])?);
        found.retain(|difference| !difference.fact.is_optional);
        if found.is_empty() || (position(both.source)? == before && read(both.source, without)? == wanted) {
            break;
        }
    }
    Ok(found)
}

/// Waits until the target has the commands that the source has committed so far, unless apply stands still.
fn wait_for_commands(
    both: &mut Connections<'_>,
    subscription: &Subscription,
    interrupt: &Interrupt,
) -> Result<()> {
    let (lsn, name) = (server::mark(both.source)?, &subscription.name);
    wait::until(interrupt, wait::growing(Duration::from_millis(2)), || {
        let condition = status::condition(both.target, name)?;
        let is_stalled = condition.is_paused
            || condition.blocked.is_some()
            || !Lock::Owner(name).is_held_by_another(both.target)?;
        Ok((is_stalled || condition.applied >= Some(lsn)).then_some(()))
    })
}

/// One problem for all the differences, with the statements that are known to fix them.
pub fn problem(differences: &[Difference]) -> Option<Problem> {
    let problem = Problem::new(format!(
        "the target's schema differs from the source's in {} place(s)",
        differences.len()
    ));
    let shown = &differences[..differences.len().min(SHOWN)];
    let problem = shown.iter().fold(problem, |problem, it| problem.detail(format!("On the target, {it}.")));
    let fixes: Vec<String> = shown.iter().filter_map(Difference::fix).collect();
    let rest =
        if fixes.len() < shown.len() { "pg_dump --schema-only shows the source's definitions." } else { "" };
    let problem = if fixes.is_empty() { problem } else { with_fix(problem, Side::Target, fixes) };
    let problem = match differences.len() > SHOWN {
        true => problem.hint(rest).hint("To list all differences:").command("verify --schema"),
        false => problem.hint(rest),
    };
    (!differences.is_empty()).then_some(problem)
}
