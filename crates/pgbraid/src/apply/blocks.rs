//! Words the error for a transaction that cannot be applied, with the remedies that can work for it.

use pgbraid_core::drift::{Fed, Misplaced, misplaced, renames};
use pgbraid_core::relation::SchemaMismatch;
use pgbraid_core::restart::BlockCause;
use pgbraid_core::tablesync::SubscriptionRel;
use pgbraid_core::text::shell_word;
use pgbraid_core::{Lsn, Problem};

use super::StreamScope;
use crate::catalog::{places, published};
use crate::pg::{Connections, Result};
use crate::schema::hints::{self, Mismatched};

/// Returns `None` for a new table, which the next refresh takes in.
pub fn explain(
    both: &mut Connections<'_>,
    name: &str,
    scope: &StreamScope<'_>,
    commit: Option<Lsn>,
    cause: BlockCause,
) -> Result<Option<Problem>> {
    // Skipping is no use against a difference of the schemas, which blocks the table's next change too.
    let (mut problem, may_skip) = match cause {
        BlockCause::Problem(problem) => (problem, true),
        BlockCause::Refused(failure) => {
            let rel = |target| scope.rels.iter().find(|rel| rel.target == Some(target));
            let fixes = failure
                .misfit
                .and_then(|(target, misfit)| Some(hints::for_misfit(both, rel(target)?, &misfit)));
            let fixes = fixes.unwrap_or_default();
            let may_skip = fixes.is_empty();
            (hints::with_statements(failure.problem, fixes), may_skip)
        }
        BlockCause::Mismatch(relation, mismatch) => {
            let types = published::type_names(both.source, &relation)?;
            let mut problem = mismatch.explain(&relation, &types, &both.target.role()?);
            if matches!(mismatch, SchemaMismatch::Renamed(_)) {
                problem = hints::with_statements(problem, joint_renames(both, scope.rels)?);
            }
            let rel = scope.rels.iter().find(|rel| rel.table.oid == relation.oid);
            let table = Mismatched { mismatch, relation: (*relation).clone(), types };
            (hints::for_mismatch(both, problem, &table, rel), false)
        }
        BlockCause::NewTable(relation) => match scope.mismatched.get(&relation.oid) {
            Some(problem) => (problem.clone(), false),
            None => return Ok(None),
        },
        BlockCause::Malformed(error) => return Err(both.source.unexpected(error)),
    };
    let is_named = |rel: &&SubscriptionRel| may_skip && problem.message.contains(&rel.table.name.to_string());
    let drifted =
        scope.rels.iter().filter(is_named).find_map(|rel| Some((&rel.table.name, rel.suspicion.as_ref()?)));
    if let Some((table, suspicion)) = drifted {
        let table = shell_word(&table.to_string());
        problem = problem
            .detail(format!("The table may have drifted: {}.", suspicion.cause()))
            .hint(format!("To empty the table and copy it again: pgbraid resync --name {name} {table}"));
    }
    let Some(commit) = commit else { return Ok(Some(problem)) };
    let skip = format!("To leave the whole transaction out: pgbraid skip --name {name} --lsn {commit}");
    Ok(Some(
        problem
            .detail(format!(
                "The source sent it in the transaction committed at {commit}. Everything before that"
            ))
            .detail("transaction is applied, and the slot is keeping the rest.")
            .hint(if may_skip && drifted.is_none() { skip } else { String::new() }),
    ))
}

/// The statements that rename the target's tables, if that takes several. Tables may have traded names.
fn joint_renames(both: &mut Connections<'_>, rels: &[SubscriptionRel]) -> Result<Vec<String>> {
    let (source, target) = (places::all(both.source)?, places::all(both.target)?);
    let fed = rels
        .iter()
        .filter_map(|rel| Some(Fed { source: rel.table.oid, target: rel.target?, keeps_removed: true }));
    let found = misplaced(&source, &target, &fed.collect::<Vec<_>>(), |_| true);
    let renamed: Vec<_> = found.iter().filter_map(Misplaced::renaming).collect();
    let statements = renames(&renamed, &target);
    Ok(if statements.len() > 1 { statements } else { Vec::new() })
}
