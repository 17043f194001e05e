//! Checks everything that would prevent a cutover, and makes its plan.

use std::time::Duration;

use pgbraid_core::Problem;
use pgbraid_core::tablesync::Published;
use pgbraid_core::text::{TableName, list};
use pgbraid_pq::Interrupt;

use super::carry::waiver_for;
use super::fence::{self, FencedTable};
use super::omissions::{self, Partial};
use super::sequences::Sequences;
use super::{Request, Waiver, drain, obstacles, reverse};
use crate::catalog::fingerprint::of_definitions;
use crate::catalog::{publication, unreplicated};
use crate::check::{self, CheckedDb, Findings};
use crate::drift::Survey;
use crate::pg::{Connections, Db, Kind, Result, Side, wait};
use crate::schema::{roles, steps};
use crate::source::server;
use crate::state::{Phase, Subscription};
use crate::unsent::large_objects;
use crate::unsent::tables::{self as unsent, Pair};
use crate::verify;

const SURVEY_PAUSE: Duration = Duration::from_millis(20);

pub struct Plan {
    pub tables: Vec<Published>,
    pub fenced: Vec<FencedTable>,
    /// Whether no table is left behind, so that the fence is for later tables too.
    pub is_whole: bool,
    /// The tables whose rows the cutover copies.
    pub unsent: Vec<Pair>,
    pub sequences: Sequences,
    /// What the target will not have, with one line for each kind of object.
    pub omissions: Vec<String>,
    /// A hash of each side's catalog, taken before the checks.
    pub fingerprint: [String; 2],
}

pub fn fingerprint(both: &mut Connections<'_>, subscription: &Subscription) -> Result<[String; 2]> {
    Ok([of_definitions(both.source, &subscription.publications)?, of_definitions(both.target, &[])?])
}

/// Adds an error with the way past it, or only a warning if the user has taken that way.
fn refuse_unless_waived(
    request: &Request,
    waiver: Waiver,
    problem: Option<Problem>,
    findings: &mut Findings,
) {
    match request.waives(waiver) {
        true => findings.warn(problem),
        false => findings.refuse(problem.map(|problem| waiver.offer(problem))),
    }
}

/// The plan can be carried out only if no finding is an error.
pub fn examine(
    request: &Request,
    subscription: &Subscription,
    both: &mut Connections<'_>,
    interrupt: &Interrupt,
) -> Result<(Plan, Findings)> {
    let (fingerprint, mut findings) = (fingerprint(both, subscription)?, Findings::default());
    let name = &subscription.name;
    findings.refuse(drain::obstacle(both.target, name)?);
    findings.record_error(require_whole(request, both, subscription, interrupt));
    let is_applying = findings.errors.is_empty();
    findings.record_error(obstacles::require_no_prepared(both.source, interrupt));
    findings.require(|findings| obstacles::check_slot(both.source, subscription, findings));
    findings.refuse(fence::other_on_target(both.target, subscription)?);
    match obstacles::synchronous(both.source, name)? {
        Some(problem) if obstacles::would_hang(both.source, name)? => {
            refuse_unless_waived(request, Waiver::SynchronousStandby, Some(problem), &mut findings)
        }
        problem => findings.warn(problem),
    }
    findings.warn(obstacles::other_readers(both.source, subscription)?);
    findings.warn(obstacles::database_extras(both)?);
    if !request.waives(Waiver::LargeObjects) {
        obstacles::check_large_objects(both, &mut findings)?;
    }
    findings.warn(steps::reminder(both.target, name)?);

    let tables = publication::tables(both.source, &subscription.publications)?;
    let oids: Vec<u32> = tables.iter().map(|table| table.oid).collect();
    findings.warn(roles::differences(both, &oids)?);
    let (pairs, mut lacking) = unsent::find(both, &oids)?;
    lacking.retain(|table| table.script.is_none());
    let (waived, unsent): (Vec<Pair>, Vec<Pair>) =
        pairs.into_iter().partition(|pair| request.waives(waiver_for(pair)));
    let unpublished = unreplicated::unpublished(both.source, &oids)?;
    let absent: Vec<u32> = lacking.iter().map(|it| it.relation.oid).collect();
    // While commands are stuck in the stream, the schemas would differ for that reason alone. A remedy that the user
    // runs by hand would make the command fail when it arrives.
    let is_schema_settled = is_applying || !subscription.follows_schema;
    if is_schema_settled {
        let differences =
            findings.record_error(verify::schema::compare(both, subscription, &absent, interrupt));
        refuse_unless_waived(
            request,
            Waiver::Schema,
            verify::schema::problem(&differences.unwrap_or_default()),
            &mut findings,
        );
    }

    let fenced = fenced_tables(both.source, &oids, &unsent)?;
    let (source, target) = (&mut CheckedDb::of(both.source)?, &mut CheckedDb::of(both.target)?);
    findings.require(|findings| obstacles::check_fence(source, &fenced, findings));
    let of_schema = if is_schema_settled { &mut findings } else { &mut Findings::default() };
    let relations = of_schema
        .require(|findings| {
            check::matching_tables(&request.forward, subscription, &oids, source, target, findings)
        })
        .unwrap_or_default();
    let sequences = of_schema
        .require(|findings| {
            Sequences::examine(source, target, &fenced, subscription.follows_schema, findings)
        })
        .unwrap_or_default();
    let partial = Partial::find(&tables, &relations, &fenced);
    let mut omissions = omissions::left_behind(&unpublished, &partial, &lacking);
    if !omissions.is_empty() && !request.waives(Waiver::LeftBehind) {
        let problem = omissions
            .iter()
            .fold(Problem::new("the cutover would leave data behind on the source"), |problem, line| {
                problem.detail(format!("Not replicated: {line}."))
            });
        findings.refuse(
            Waiver::LeftBehind
                .offer(problem.hint("Add this data to the publication, and wait until it is copied.")),
        );
    }
    omissions.extend(omissions::waived(source.db, request, &waived)?);
    omissions.extend(omissions::of_server(source.db, &subscription.publications)?);
    omissions.extend(omissions::lines([("sequences that the target lacks", list(&sequences.missing))]));
    if !request.waives(Waiver::LargeObjects) {
        findings.warn(slow_large_objects(source)?);
    }
    findings.locate(Side::Source, &source.db.address());
    findings.locate(Side::Target, &target.db.address());
    if let Some(options) = request.reverse.as_ref().filter(|_| is_schema_settled) {
        let both = &mut Connections { source: source.db, target: target.db };
        let names: Vec<&TableName> = tables.iter().map(|table| &table.name).collect();
        findings.require(|findings| {
            reverse::check_possible(subscription, &partial, both, findings)?;
            reverse::check_as_subscription(options, subscription, &names, both.target, findings, interrupt)
        });
    }
    let is_whole = unpublished.is_empty() && absent.is_empty();
    Ok((Plan { tables, fenced, is_whole, unsent, sequences, omissions, fingerprint }, findings))
}

/// An extension's table often belongs to a superuser. It is then copied without being fenced.
fn fenced_tables(source: &mut Db, published: &[u32], unsent: &[Pair]) -> Result<Vec<FencedTable>> {
    let mut fenced = fence::tables(source, published)?;
    let of_extension =
        |oid| unsent.iter().any(|pair| pair.source.relation.oid == oid && pair.source.script.is_some());
    for mut table in
        fence::tables(source, &unsent.iter().map(|pair| pair.source.relation.oid).collect::<Vec<_>>())?
    {
        if fenced.iter().all(|known| known.oid != table.oid) && (table.is_owned || !of_extension(table.oid)) {
            table.is_published = false;
            fenced.push(table);
        }
    }
    Ok(fenced)
}

fn slow_large_objects(source: &mut CheckedDb<'_>) -> Result<Option<Problem>> {
    let is_slow =
        unreplicated::find(source.db)?.has_large_objects && !large_objects::finds_changes(source.db)?;
    let problem = Problem::new("every large object has to be read again while writes are stopped")
        .detail("To find out which large objects have changed, pgbraid needs to read pg_largeobject.");
    Ok(is_slow.then(|| {
        check::with_fix(problem, Side::Source, [source.account.grant("SELECT", "pg_catalog.pg_largeobject")])
    }))
}

/// Refuses a target that lacks tables or has drifted. It waits for the daemon to compare the tables that were altered.
pub fn require_whole(
    request: &Request,
    both: &mut Connections<'_>,
    subscription: &Subscription,
    interrupt: &Interrupt,
) -> Result<()> {
    let refusal = |problem: Problem| match problem.hint[..] {
        [] => Kind::Refused.because(
            problem.hint("Wait until this command returns, and then run the cutover again:").command("wait"),
        ),
        _ => Kind::Refused.because(problem),
    };
    if subscription.phase != Phase::Following || subscription.schema_pending {
        return Err(refusal(Problem::new("the initial copy has not finished")));
    }
    let (lsn, mut notice) = (server::mark(both.source)?, wait::WaitNotice::start());
    wait::until(interrupt, wait::proportional(1, SURVEY_PAUSE, Duration::MAX), || {
        let mut survey = Survey::take(both, subscription)?;
        if request.waives(Waiver::Drift) {
            survey.drift.clear();
            survey.rels.iter_mut().for_each(|rel| rel.suspicion = None);
        }
        let Some(problem) = survey.obstacle(lsn) else { return Ok(Some(())) };
        if !survey.awaits_only_comparison() || drain::obstacle(both.target, &subscription.name)?.is_some() {
            let has_drift = survey.drift.iter().any(|drift| !drift.repairing);
            return Err(refusal(if has_drift { Waiver::Drift.offer(problem) } else { problem }));
        }
        notice.waiting_for(format_args!("the daemon: {}", problem.message));
        Ok(None)
    })
}
