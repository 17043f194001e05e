//! Checks everything that would prevent a cutover, and makes its plan.

use std::time::{Duration, Instant};

use pgbraid_core::Problem;
use pgbraid_core::tablesync::Published;
use pgbraid_core::text::{TableName, array, ident, list};
use pgbraid_pq::Interrupt;

use super::fence::{self, FencedTable};
use super::omissions::{self, Partial};
use super::sequences::Sequences;
use super::{Request, drain, reverse};
use crate::catalog::fingerprint::of_definitions;
use crate::catalog::publication;
use crate::check::{self, CheckedDb, Findings, with_fix, with_statements};
use crate::drift::Survey;
use crate::pg::{Connections, Db, Kind, Result, Side, sqlstate, wait};
use crate::schema::steps;
use crate::source::{continuity, server, slot};
use crate::state::{Phase, Subscription};

/// A prepared transaction that is about to be committed is gone within this time.
const PREPARED_TIME: Duration = Duration::from_secs(1);

const SURVEY_PAUSE: Duration = Duration::from_millis(20);

pub struct Plan {
    pub tables: Vec<Published>,
    pub fenced: Vec<FencedTable>,
    pub sequences: Sequences,
    /// What the target will not have, with one line for each kind of object.
    pub omissions: Vec<String>,
    /// A hash of each side's catalog, taken before the checks.
    pub fingerprint: [String; 2],
}

pub fn fingerprint(both: &mut Connections<'_>, subscription: &Subscription) -> Result<[String; 2]> {
    Ok([of_definitions(both.source, &subscription.publications)?, of_definitions(both.target, &[])?])
}

/// Logs every finding, and fails if one is an error.
pub fn examine(
    request: &Request,
    subscription: &Subscription,
    both: &mut Connections<'_>,
    interrupt: &Interrupt,
) -> Result<Plan> {
    let (fingerprint, mut findings) = (fingerprint(both, subscription)?, Findings::default());
    let name = &subscription.name;
    findings.refuse(drain::obstacle(both.target, name)?);
    findings.record_error(require_whole(both, subscription, interrupt));
    findings.record_error(require_no_prepared(both.source, interrupt));
    findings.require(|findings| check_slot(both.source, subscription, findings));
    findings.refuse(fence::other_on_target(both.target, subscription)?);
    findings.warn(synchronous(both.source, name)?);
    findings.warn(steps::reminder(both.target, name)?);

    let tables = publication::tables(both.source, &subscription.publications)?;
    let oids: Vec<u32> = tables.iter().map(|table| table.oid).collect();
    let fenced = fence::tables(both.source, &oids)?;
    let (source, target) = (&mut CheckedDb::of(both.source)?, &mut CheckedDb::of(both.target)?);
    findings.require(|findings| check_fence(source, &fenced, findings));
    let relations = findings
        .require(|findings| {
            check::matching_tables(&request.forward, subscription, &oids, source, target, findings)
        })
        .unwrap_or_default();
    let sequences = findings
        .require(|findings| {
            Sequences::examine(source, target, &fenced, subscription.follows_schema, findings)
        })
        .unwrap_or_default();
    let partial = Partial::find(&tables, &relations, &fenced);
    if let Some(options) = &request.reverse {
        let both = &mut Connections { source: source.db, target: target.db };
        findings.require(|findings| {
            reverse::check_possible(subscription, &partial, both, findings)?;
            reverse::check_as_subscription(options, subscription, &tables, both.target, findings, interrupt)
        });
    }
    findings.enforce()?;
    let omissions = omissions::describe(source.db, &fenced, &partial, &sequences.missing)?;
    Ok(Plan { tables, fenced, sequences, omissions, fingerprint })
}

/// Refuses a target that lacks tables or has drifted. It waits for the daemon to compare the tables that were altered.
pub fn require_whole(
    both: &mut Connections<'_>,
    subscription: &Subscription,
    interrupt: &Interrupt,
) -> Result<()> {
    let refusal = |problem: Problem| match problem.hint[..] {
        [] => Kind::Refused
            .because(problem.hint("Run pgbraid wait. If it does not return, pgbraid check says why.")),
        _ => Kind::Refused.because(problem),
    };
    if subscription.phase != Phase::Following || subscription.schema_pending {
        return Err(refusal(Problem::new("the initial copy has not finished")));
    }
    let (lsn, mut notice) = (server::mark(both.source)?, wait::WaitNotice::start());
    wait::until(interrupt, wait::proportional(1, SURVEY_PAUSE, Duration::MAX), || {
        let survey = Survey::take(both, subscription)?;
        let Some(problem) = survey.obstacle(lsn) else { return Ok(Some(())) };
        if !survey.awaits_only_comparison() || drain::obstacle(both.target, &subscription.name)?.is_some() {
            return Err(refusal(problem));
        }
        notice.waiting_for(format_args!("the daemon: {}", problem.message));
        Ok(None)
    })
}

/// The fence would wait for a prepared transaction that has written, and its coordinator would not find it on the
/// target.
fn require_no_prepared(source: &mut Db, interrupt: &Interrupt) -> Result<()> {
    let sql = "SELECT quote_literal(gid) FROM pg_prepared_xacts WHERE database = current_database() ORDER BY prepared";
    let (mut remaining, started) = (wait::Remaining::new(), Instant::now());
    let names = wait::until(interrupt, PREPARED_TIME / 20, || {
        let names: &[String] = remaining.among(&source.column(sql, &[])?);
        Ok((names.is_empty() || started.elapsed() >= PREPARED_TIME).then(|| names.to_vec()))
    })?;
    let problem = Problem::new(format!("the source has prepared transactions: {}", list(&names)))
        .hint("End each with COMMIT PREPARED or ROLLBACK PREPARED, as its coordinator decides.");
    if names.is_empty() { Ok(()) } else { Err(Kind::Refused.because(problem)) }
}

fn check_slot(source: &mut Db, subscription: &Subscription, findings: &mut Findings) -> Result<()> {
    let name = &subscription.slot;
    if slot::find(source, name)?.is_none() && server::has_standbys(source)? {
        let message =
            format!("slot \"{name}\" is not on this server, so pgbraid must be reading from a standby");
        findings
            .warn(Problem::new(message).hint("Drop it there after the cutover, or it keeps WAL for ever."));
        return Ok(());
    }
    continuity::require_usable(source, subscription)?;
    // No slot has this name. The error tells whether the role may drop slots, which the cutover does at its end.
    match source.execute("SELECT pg_drop_replication_slot('')") {
        Err(error) if error.has_code(sqlstate::INSUFFICIENT_PRIVILEGE) => {
            let role = ident(&source.role()?);
            let problem = Problem::new(format!("role {role} may not drop slot \"{name}\""));
            findings.refuse(with_fix(problem, Side::Source, [format!("ALTER ROLE {role} REPLICATION;")]));
        }
        Err(error) if error.has_code(sqlstate::UNDEFINED_OBJECT) => {}
        outcome => drop(outcome?),
    }
    Ok(())
}

/// The warning for a source whose commits wait for the subscription.
pub fn synchronous(source: &mut Db, name: &str) -> Result<Option<Problem>> {
    Ok(server::waits_for(source, name)?.then(|| {
        Problem::new(format!("synchronous_standby_names on the source names subscription \"{name}\""))
            .detail("Once it is cut over, commits in every database of that server hang unless another")
            .detail("standby confirms them. So do those of the reverse subscription.")
            .hint("Take it out of that setting. The cutover loses no commit without it.")
    }))
}

fn check_fence(source: &mut CheckedDb<'_>, fenced: &[FencedTable], findings: &mut Findings) -> Result<()> {
    let (account, role) = (&source.account, ident(&source.account.role));
    if account.is_on_standby {
        let problem = Problem::new("the source is a standby, where writes cannot be stopped");
        findings.refuse(problem.hint("Point --source at its primary."));
    }
    let those = |holds: fn(&FencedTable) -> bool| -> Vec<&TableName> {
        fenced.iter().filter(|table| holds(table)).map(|table| &table.name).collect()
    };
    findings.refuse(account.lacks_on_schemas(Side::Source, "USAGE", &those(|table| !table.may_reach)));
    let unowned = those(|table| !table.is_owned);
    let statements = check::ownership_statements(source.db, &unowned)?;
    if !unowned.is_empty() {
        let message = format!("role {role} must own the tables to stop writes to them: {}", list(&unowned));
        findings.refuse(with_statements(Problem::new(message).hint("Run this on the source:"), statements));
    }

    let sql = "SELECT has_schema_privilege(oid, 'USAGE') AND has_schema_privilege(oid, 'CREATE')
               FROM pg_namespace WHERE nspname = 'pgbraid'";
    let fix = match source.db.column::<bool>(sql, &[])?[..] {
        [] if !account.may_create => Some(format!("CREATE SCHEMA pgbraid AUTHORIZATION {role};")),
        [false] => Some(account.grant("USAGE, CREATE", "SCHEMA pgbraid")),
        _ => None,
    };
    let problem = Problem::new(format!("role {role} cannot create the fence in the source's schema pgbraid"));
    findings.refuse(fix.map(|fix| with_fix(problem, Side::Source, [fix])));

    let sql = "SELECT DISTINCT subname FROM pg_subscription s JOIN pg_subscription_rel ON srsubid = s.oid
               WHERE subenabled AND srrelid = ANY ($1::oid[])";
    let feeders: Vec<String> = source.db.column(sql, &[&array(fenced.iter().map(|table| table.oid))])?;
    findings.refuse((!feeders.is_empty()).then(|| {
        let names = || feeders.iter().map(|name| ident(name));
        let problem =
            Problem::new(format!("built-in subscriptions write to the source's tables: {}", list(names())))
                .detail("Their workers fire no statement triggers, so the fence would not stop them.");
        with_fix(problem, Side::Source, names().map(|name| format!("ALTER SUBSCRIPTION {name} DISABLE;")))
    }));
    Ok(())
}
