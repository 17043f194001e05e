//! Lists the drift of a subscription's tables, each with its cause and its remedy.

use hashbrown::HashSet;
use pgbraid_core::Problem;
use pgbraid_core::apply::STATE_SCHEMA;
use pgbraid_core::drift::{Fed, Finding, Misplaced, Place, misplaced, renames};
use pgbraid_core::tablesync::SubscriptionRel;
use pgbraid_core::text::{TableName, table_command};

use crate::catalog::{places, target};
use crate::ddl::{capture, switch};
use crate::pg::{Connections, Result};
use crate::schema::hints;
use crate::source::own_publication::{Additions, Keyless, selection_of};
use crate::state::status::Drift;
use crate::state::{Subscription, rels};

fn or_accept(problem: Problem, subscription: &Subscription, table: &TableName) -> Problem {
    accept_hint(problem, subscription, "If the difference is intended:", table)
}

/// The nodes of a group are never meant to differ.
fn accept_hint(problem: Problem, subscription: &Subscription, when: &str, table: &TableName) -> Problem {
    match subscription.peer {
        Some(_) => problem,
        None => problem.hint(when).command(table_command(&subscription.name, "accept", [table])),
    }
}

/// The tables that the subscription's own publication lacks, because they have no replica identity.
pub fn unpublished(subscription: &Subscription, additions: &Additions) -> Vec<Drift> {
    let each = |name: &TableName| {
        let problem = Problem::new("it is not replicated, because it has no usable replica identity");
        let problem = match additions.could_be_full.contains(name) {
            true => problem
                .hint("Give it a primary key, or run this on the source:")
                .run(format!("ALTER TABLE {name} REPLICA IDENTITY FULL;")),
            false => problem.hint("Give it a primary key on the source."),
        };
        Drift::new(name, &or_accept(problem, subscription, name))
    };
    additions.keyless.iter().filter(|name| !subscription.has_accepted(name)).map(each).collect()
}

/// Adds the drift of the tables' rows to that [`of_structure`].
pub fn with_rows(subscription: &Subscription, rels: &[SubscriptionRel], mut drift: Vec<Drift>) -> Vec<Drift> {
    if subscription.schema_pending {
        return drift;
    }
    let listed: HashSet<TableName> = drift.iter().map(|it| it.table.clone()).collect();
    let of_rows = rels.iter().filter(|rel| rel.left.is_none()).filter_map(|rel| of_rows(subscription, rel));
    drift.extend(of_rows.filter(|it| !listed.contains(&it.table)));
    drift
}

/// A change that is often harmless is not listed until a comparison has found a difference.
fn of_rows(subscription: &Subscription, rel: &SubscriptionRel) -> Option<Drift> {
    let name = &rel.table.name;
    if let Some(count) = rel.extra_rows {
        let problem = Problem::new(format!(
            "it has missed changes, and the target has {count} row(s) that may exist nowhere else"
        ))
        .hint("To delete every row, and copy the source's:")
        .command(table_command(&subscription.name, "resync", [name]))
        .hint("To keep those rows:")
        .command(table_command(&subscription.name, "resync --keep", [name]));
        return Some(Drift::new(name, &problem));
    }
    let suspicion = rel.suspicion.as_ref().filter(|it| it.finding.is_some() || it.is_certain())?;
    let Finding { difference, remedy, .. } = suspicion.finding.clone().unwrap_or_default();
    let drift =
        Drift::new(name, &Problem { hint: remedy, ..Problem::new(suspicion.cause()).detail(difference) });
    let by_itself = match subscription.peer {
        None => {
            "No action is needed for this: pgbraid run compares the rows and repairs them, once nothing blocks it."
        }
        Some(_) => "No action is needed yet: pgbraid compares the rows, and reports any difference here.",
    };
    Some(if suspicion.needs_user() {
        drift
    } else {
        Drift { remedy: by_itself.into(), repairing: true, ..drift }
    })
}

/// The tables that were replicated until `--keyless exclude` took them out of the subscription's own publication.
fn excluded(subscription: &Subscription, rels: &[SubscriptionRel], source: &[Place]) -> Vec<Drift> {
    let excludes = selection_of(subscription).is_some_and(|it| it.keyless == Some(Keyless::Exclude));
    let left: HashSet<u32> =
        rels.iter().filter(|rel| excludes && rel.left.is_some()).map(|rel| rel.table.oid).collect();
    let existing = source.iter().filter(|place| left.contains(&place.oid));
    let keyless: Vec<TableName> = existing.map(|place| place.name.clone()).collect();
    unpublished(subscription, &Additions { keyless, ..Additions::default() })
}

/// All tables of both sides, and which of them feed which.
struct Places {
    source: Vec<Place>,
    target: Vec<Place>,
    fed: Vec<Fed>,
}

impl Places {
    fn read(
        both: &mut Connections<'_>,
        subscription: &Subscription,
        rels: &[SubscriptionRel],
    ) -> Result<Self> {
        let (source, mut target) = (places::all(both.source)?, places::all(both.target)?);
        let unlogged: HashSet<u32> =
            source.iter().filter(|place| place.is_unlogged).map(|place| place.oid).collect();
        let followed = rels.iter().filter(|rel| {
            !rel.is_target_replaced && (rel.left.is_none() || unlogged.contains(&rel.table.oid))
        });
        let keeps_removed = |rel: &SubscriptionRel| subscription.append || rel.table.is_partial();
        let fed: Vec<Fed> = followed
            .filter_map(|rel| {
                Some(Fed { source: rel.table.oid, target: rel.target?, keeps_removed: keeps_removed(rel) })
            })
            .collect();
        let others = rels::written_by_others(both.target, &subscription.name)?;
        let written: HashSet<u32> = fed.iter().map(|fed| fed.target).chain(others).collect();
        target.iter_mut().for_each(|place| place.is_subscribed = written.contains(&place.oid));
        Ok(Self { source, target, fed })
    }

    fn misplaced(&self, subscription: &Subscription) -> Vec<Misplaced<'_>> {
        misplaced(&self.source, &self.target, &self.fed, |name| subscription.has_accepted(name))
    }
}

/// The statements that give all the target's tables the source's names.
pub fn all_renames(
    both: &mut Connections<'_>,
    subscription: &Subscription,
    rels: &[SubscriptionRel],
) -> Result<Vec<String>> {
    let places = Places::read(both, subscription, rels)?;
    let renamed: Vec<_> = places.misplaced(subscription).iter().filter_map(Misplaced::renaming).collect();
    Ok(renames(&renamed, &places.target))
}

/// The drift that the catalogs show. A table that is no longer published must have `left` set.
pub fn of_structure(
    both: &mut Connections<'_>,
    subscription: &Subscription,
    rels: &[SubscriptionRel],
) -> Result<Vec<Drift>> {
    if subscription.schema_pending {
        return Ok(Vec::new());
    }
    let places = Places::read(both, subscription, rels)?;
    let found = places.misplaced(subscription);
    let renamed: Vec<_> = found.iter().filter_map(Misplaced::renaming).collect();
    let mut drift = excluded(subscription, rels, &places.source);
    if subscription.follows_schema
        && let Some(problem) =
            capture::check_triggers(both.source)?.or(switch::check_key(both, subscription)?)
    {
        drift.push(Drift::new(&TableName::new(STATE_SCHEMA, "ddl"), &problem));
    }
    for found in found {
        let (name, problem) = match found {
            Misplaced::Missing { source } => {
                let problem = Problem::new("its table on the target was dropped")
                    .hint("Create the table on the target again.");
                (&source.name, hints::for_missing_table(both, problem, source.oid))
            }
            Misplaced::Renamed { source, target: ours } => {
                let problem = Problem::new(format!("its table on the target is named {}", ours.name));
                // Tables that trade names have to be renamed together.
                (
                    &source.name,
                    match renamed[0] {
                        (first, _) if first == ours => {
                            hints::with_statements(problem, renames(&renamed, &places.target))
                        }
                        (_, first) => {
                            problem.hint(format!("The statements for {first} rename this table too."))
                        }
                    },
                )
            }
            Misplaced::Unlogged { source: Place { name, .. } } => {
                let problem = Problem::new("it is unlogged on the source, so its changes are not sent")
                    .hint("Run this on the source:")
                    .run(format!("ALTER TABLE {name} SET LOGGED;"));
                (name, or_accept(problem, subscription, name))
            }
            Misplaced::Unattached { source, target: Place { name, .. }, parent } => {
                let problem = Problem::new(format!("it is a partition of {parent} only on the source"))
                    .hint("Attach it on the target.");
                let statement = hints::attachment(both.source, source.oid, name);
                (
                    name,
                    or_accept(
                        hints::with_statements(problem, statement.into_iter().collect()),
                        subscription,
                        name,
                    ),
                )
            }
            Misplaced::Undetached { target: Place { name, .. }, parent } => {
                let problem = Problem::new(format!("it is a partition of {parent} only on the target"))
                    .hint("Run this on the target:")
                    .run(format!("ALTER TABLE {parent} DETACH PARTITION {name};"));
                (name, or_accept(problem, subscription, name))
            }
            Misplaced::Leftover { target: Place { oid, name, .. }, parent } => {
                if !target::may_have_rows(both.target, *oid, name, false)? {
                    continue;
                }
                let problem =
                    Problem::new(format!("{parent} has this partition and its rows only on the target"))
                        .detail("The source may have detached or dropped it.")
                        .hint("Run this on the target, and then drop the table if you do not need its rows:")
                        .run(format!("ALTER TABLE {parent} DETACH PARTITION {name};"));
                let when = "If the target should keep old partitions, now and in the future:";
                (name, accept_hint(problem, subscription, when, parent))
            }
        };
        drift.push(Drift { is_in_catalogs: true, ..Drift::new(name, &problem) });
    }
    Ok(drift)
}
