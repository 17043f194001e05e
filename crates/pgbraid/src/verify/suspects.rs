//! Compares the tables that are suspected of drift, for the daemon. Unlike `verify --repair`, it deletes no row that
//! may be the target's own.

use std::time::Instant;

use hashbrown::HashMap;
use pgbraid_core::Problem;
use pgbraid_core::drift::{Finding, Suspicion};
use pgbraid_core::relation::{Misfit, OnConflict, Table};
use pgbraid_core::tablesync::SubscriptionRel;
use pgbraid_core::text::table_command;
use pgbraid_core::verify::{Counts, Difference, Expectation, Verdict, ends_suspicion, repairs_unasked};

use super::report::TableResult;
use super::tables::TablePair;
use super::{Session, Tables, align, sums_are_equal, tables, unsettled};
use crate::pg::{Connections, Db, Kind, Result};
use crate::schema::hints;
use crate::source::server;
use crate::state::{Subscription, suspicions};

/// A larger table is not read before the snapshots are aligned, because it would mostly have to be read again.
const QUICK_BYTES: u64 = 256 << 20;

pub fn examine(session: &mut Session, suspects: &[&SubscriptionRel], on_conflict: OnConflict) -> Result<()> {
    let mut suspects: HashMap<u32, (&SubscriptionRel, &Suspicion)> =
        suspects.iter().filter_map(|&rel| Some((rel.table.oid, (rel, rel.suspicion.as_ref()?)))).collect();
    let chosen = |suspects: &HashMap<u32, (&SubscriptionRel, _)>| -> Tables {
        suspects.iter().map(|(&oid, (rel, _))| (oid, rel.table.name.clone())).collect()
    };
    let (name, lsn) = (session.subscription.name.clone(), server::current_lsn(&mut session.source_db)?);
    let equal = equal_at_rest(session, &chosen(&suspects))?;
    let ended: Vec<(u32, u32)> =
        equal.iter().filter_map(|oid| Some((*oid, suspects.remove(oid)?.1.id))).collect();
    suspicions::end(&mut session.target_db, &name, &ended, lsn)?;
    if suspects.is_empty() {
        return Ok(());
    }

    if session.subscription.peer.is_some() {
        let tables: Vec<u32> = suspects.values().filter_map(|(rel, _)| rel.target).collect();
        let started = Instant::now();
        let are_settled =
            unsettled::await_earlier_writes(&mut session.target_db, &tables, &session.connector.stop)?;
        (session.waited, session.leaves_out_stamped) = (started.elapsed(), true);
        if !are_settled {
            return Ok(());
        }
    }
    let may_write = match session.begin_repair() {
        Err(error) if error.kind == Kind::Refused => false,
        outcome => outcome.map(|()| true)?,
    };
    let may_repair = |db: &mut Db, pair: &TablePair, counts: Counts| {
        let suspicion = suspects[&pair.oid()].1;
        let table = Table { on_conflict, ..pair.target.clone() };
        if !may_write || !repairs_unasked(suspicion, &table, pair.expectation, counts) {
            return Ok(false);
        }
        tracing::warn!("{}", Problem::new(format!("repairing {}: {}", pair.name(), suspicion.cause())));
        let finding = Finding { difference: describe(counts), ..Finding::default() };
        suspicions::set_finding(db, &name, pair.oid(), suspicion.id, Some(&finding)).map(|()| true)
    };
    let results = match super::compare_and_repair(session, Some(chosen(&suspects)), &may_repair) {
        Ok(report) => report.results,
        // The source may lack a free slot, for example.
        Err(error) if matches!(error.kind, Kind::Blocked | Kind::Refused) => {
            let unknown =
                |(oid, name)| TableResult { oid, ..TableResult::unknown(&name, (*error.problem).clone()) };
            chosen(&suspects).into_iter().map(unknown).collect()
        }
        Err(error) => return Err(error),
    };
    for result in results {
        let (rel, suspicion) = suspects[&result.oid];
        let both = &mut Connections { source: &mut session.source_db, target: &mut session.target_db };
        if ends_suspicion(suspicion, result.verdict, result.expectation) {
            suspicions::end(both.target, &name, &[(result.oid, suspicion.id)], lsn)?;
        } else if result.verdict != Verdict::Behind && !result.is_outdated {
            let finding = finding(both, &session.subscription, rel, &result, may_write);
            suspicions::set_finding(both.target, &name, result.oid, suspicion.id, Some(&finding))?;
        }
        if result.verdict == Verdict::Repaired {
            tracing::info!("{}", Problem::new(format!("repaired {}: {}", result.name, result.repaired)));
        }
    }
    Ok(())
}

/// The small tables that are equal under two snapshots which are not aligned. That needs no slot, waits for no open
/// transaction and does not hold apply, and it succeeds if the table is not being written.
fn equal_at_rest(session: &mut Session, chosen: &Tables) -> Result<Vec<u32>> {
    let point = if chosen.is_empty() { None } else { align::take_unaligned(session)? };
    let Some(mut point) = point else { return Ok(Vec::new()) };
    let (mut pairs, _) = tables::find(session, &mut point, Some(chosen))?;
    pairs.retain(|pair| pair.bytes() <= QUICK_BYTES);
    // Without a key, a row that is inserted between the snapshots could stand in for an equal one that is missing.
    let is_proof = |pair: &TablePair, rows| !pair.comparison.key.is_empty() || rows == 0;
    let equal = pairs.iter().zip(sums_are_equal(session, &point, &pairs)?);
    Ok(equal
        .filter(|(pair, rows)| rows.is_some_and(|rows| is_proof(pair, rows)))
        .map(|(pair, _)| pair.oid())
        .collect())
}

fn describe(counts: Counts) -> String {
    format!("The target's rows differ: {counts}.")
}

/// The state shows this to roles that may not read the table, so an error that may quote a row goes only to the log.
fn finding(
    both: &mut Connections<'_>,
    subscription: &Subscription,
    rel: &SubscriptionRel,
    result: &TableResult,
    may_write: bool,
) -> Finding {
    let command = |words| table_command(&subscription.name, words, [&rel.table.name]);
    let or_resync = |problem: Problem| match subscription.peer {
        Some(_) => problem,
        None => problem.hint("To empty the table and copy it again:").command(command("resync")),
    };
    let has_only_extra = [Difference::Changed, Difference::Missing].map(|kind| result.counts[kind]) == [0, 0];
    let problem = match (result.verdict, &result.problem) {
        _ if subscription.peer.is_some() && result.problem.is_none() => Problem::new(describe(result.counts))
            .hint("If a statement has run on only some nodes, run it on the others.")
            .hint("Or write the rows again on a node where they are correct, or delete them. Either change is replicated to all nodes.")
            .hint("To list the rows, run this while no node writes to the table:")
            .command(command("verify --table")),
        (Verdict::Excused, _) => {
            Problem::new("Its rows cannot be compared, because inserts or updates are not published.")
                .hint("To add the rows that the target lacks, and delete none:")
                .command(command("resync --keep"))
                .hint("If the target's rows are as they should be:")
                .command(command("accept"))
        }
        (_, Some(cause)) => {
            tracing::warn!(
                "{}",
                Problem { message: format!("{}: {}", result.name, cause.message), ..cause.clone() }
            );
            let problem = Problem::new(match result.rows {
                None => "Its rows cannot be compared.".into(),
                Some(_) => format!("{} The target has refused the repair of these rows.", describe(result.counts)),
            });
            let fixes = [Misfit::NoPartition, Misfit::Value, Misfit::Null]
                .iter()
                .flat_map(|it| hints::for_misfit(both, rel, it));
            hints::with_statements(
                or_resync(problem.hint("The daemon's log has the cause.")),
                fixes.collect(),
            )
        }
        _ if !may_write => Problem::new(describe(result.counts))
            .hint("Fix the rows by hand. To list them:")
            .command(command("verify --table")),
        _ if result.expectation != Some(Expectation::Equal) => Problem::new(describe(result.counts))
            .hint("If extra rows are earlier versions of missing ones, first alter or delete them on the target.")
            .hint("To add and update the source's rows, and keep every extra one:")
            .command(command("verify --repair --table"))
            .hint("If the changed rows are intended:")
            .command(command("accept")),
        _ => Problem::new(describe(result.counts))
            .hint("To make the rows equal, which deletes the extra ones:")
            .command(command("verify --repair --table"))
            .hint(if has_only_extra {
                "To keep extra rows, now and later:"
            } else {
                "If the differences are intended:"
            })
            .command(command("accept")),
    };
    Finding { difference: problem.message, remedy: problem.hint, is_of_definition: false }
}
