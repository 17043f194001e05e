//! Words the error for a transaction that cannot be applied, with the remedies that can work for it.

use pgbraid_core::apply::Failure;
use pgbraid_core::ddl::Ddl;
use pgbraid_core::relation::SchemaMismatch;
use pgbraid_core::restart::BlockCause;
use pgbraid_core::text::{ident, table_command};
use pgbraid_core::{Lsn, Problem};

use super::StreamScope;
use super::clash::Clash;
use crate::catalog::published;
use crate::drift;
use crate::pg::{Connections, Error, Kind, Result};
use crate::schema;
use crate::schema::hints::{self, Mismatched};
use crate::state::Subscription;

/// How much of a statement an error shows.
const SHOWN_CHARACTERS: usize = 4000;

/// Returns `None` if the next stream can get past it: a new table joins at the next refresh, and a role is created
/// here.
pub fn explain(
    both: &mut Connections<'_>,
    subscription: &Subscription,
    scope: &StreamScope<'_>,
    commit: Option<Lsn>,
    cause: BlockCause,
) -> Result<Option<Error>> {
    let (table, code) = match &cause {
        BlockCause::Refused(failure) | BlockCause::Repeated(failure) => {
            let rel = scope.rels.iter().find(|rel| rel.target.is_some() && rel.target == failure.table);
            (rel.map(|rel| &rel.table.name), failure.sqlstate.clone())
        }
        BlockCause::Mismatch(relation, _) | BlockCause::NewTable(relation) => (Some(&relation.name), None),
        BlockCause::Problem(_) | BlockCause::Malformed(_) => (None, None),
    };
    let table = table.map(|name| name.to_string().into());
    let problem = problem(both, subscription, scope, commit, cause)?;
    Ok(problem.map(|problem| Error { commit, table, code, ..Kind::Blocked.because(problem) }))
}

fn problem(
    both: &mut Connections<'_>,
    subscription: &Subscription,
    scope: &StreamScope<'_>,
    commit: Option<Lsn>,
    cause: BlockCause,
) -> Result<Option<Problem>> {
    // Skipping is no use against a difference of the schemas, which blocks the table's next change too.
    let (problem, may_skip) = match cause {
        BlockCause::Problem(problem) => (problem, true),
        BlockCause::Refused(failure) => match failure.ddl.clone() {
            None => match (failure.clashing.as_ref().and_then(Clash::of), &subscription.peer) {
                (Some(clash), Some(peer)) => {
                    (clash.explain(both.target, peer, failure.problem.clone())?, false)
                }
                _ => refusal(both, subscription, scope, *failure),
            },
            Some(ddl) => match schema::add_roles(both, subscription, &ddl, &failure.problem.message) {
                Ok(true) => return Ok(None),
                Ok(false) => (refused_ddl(subscription, &ddl, failure.problem), false),
                Err(error) if error.kind == Kind::Transient || error.kind == Kind::Interrupted => {
                    return Err(error);
                }
                Err(error) => (refused_ddl(subscription, &ddl, *error.problem), false),
            },
        },
        BlockCause::Repeated(failure) => {
            let hint = "If the change waits for a lock, end the transaction on the target that holds the lock. \
                 pg_locks shows which transaction that is.";
            (
                Problem { hint: Vec::new(), ..failure.problem }.detail("This keeps happening.").hint(hint),
                false,
            )
        }
        BlockCause::Mismatch(relation, mismatch) => {
            let types = published::type_names(both.source, &relation)?;
            let mut problem = mismatch.explain(&relation, &types, &both.target.role()?);
            if matches!(mismatch, SchemaMismatch::Renamed(_)) {
                // Tables may have traded names.
                let renames =
                    Some(drift::all_renames(both, subscription, scope.rels)?).filter(|it| it.len() > 1);
                problem = hints::with_statements(problem, renames.unwrap_or_default());
                problem = hints::for_namesake(both.target, problem, &relation.name, scope.rels)?;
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
    let problem = problem.of_subscription(&subscription.name);
    let Some(commit) = commit else { return Ok(Some(problem)) };
    let problem = problem
        .detail(format!(
            "The source sent this change in the transaction committed at {commit}. Everything before that"
        ))
        .detail("transaction is applied, and the slot is keeping the rest.");
    let skip = format!("skip --name {} --lsn {commit}", subscription.name);
    Ok(Some(if may_skip {
        problem.hint("To leave the whole transaction out:").command(skip)
    } else {
        problem
    }))
}

fn refused_ddl(subscription: &Subscription, ddl: &Ddl, cause: Problem) -> Problem {
    let problem = Problem { message: format!("cannot follow {}: {}", ddl.tag, cause.message), ..cause }
        .detail(format!("Role {} ran this on the source:", ident(&ddl.role)));
    let statement: String = ddl.shown.chars().take(SHOWN_CHARACTERS).collect();
    let problem = statement
        .lines()
        .fold(problem, |problem, line| problem.detail(format!("  {}", line.replace('\t', " "))));
    let fix = if ddl.statements.is_ok() {
        "Fix the target so that the statement can run. pgbraid tries again by itself."
    } else {
        ""
    };
    problem
        .hint(fix)
        .hint("To skip only this statement and apply the rest of its transaction (make the change by hand first, if you need it):")
        .command(format!("skip --name {} --command {}", subscription.name, ddl.lsn))
}

/// Also returns whether the cause lies in this one transaction.
fn refusal(
    both: &mut Connections<'_>,
    subscription: &Subscription,
    scope: &StreamScope<'_>,
    failure: Failure,
) -> (Problem, bool) {
    let Some(rel) = scope.rels.iter().find(|rel| rel.target.is_some() && rel.target == failure.table) else {
        return (failure.problem, true);
    };
    let fixes = failure.misfit.map(|misfit| hints::for_misfit(both, rel, &misfit)).unwrap_or_default();
    match &rel.suspicion {
        _ if !fixes.is_empty() => (hints::with_statements(failure.problem, fixes), false),
        Some(suspicion) if subscription.peer.is_none() => {
            // A policy would only hide the difference, so the row's own remedies come last.
            let mut problem = Problem { hint: Vec::new(), ..failure.problem }
                .detail(format!(
                    "The table may differ between the source and the target: {}.",
                    suspicion.cause()
                ))
                .hint("To empty the table and copy it again:")
                .command(table_command(&subscription.name, "resync", [&rel.table.name]));
            problem.hint.extend(failure.problem.hint);
            (problem, false)
        }
        _ => (failure.problem, true),
    }
}
