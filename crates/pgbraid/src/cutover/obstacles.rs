//! The checks of the two servers before a cutover: what would stop it, and who would be harmed by it.

use std::time::{Duration, Instant};

use pgbraid_core::Problem;
use pgbraid_core::protocol::standby;
use pgbraid_core::schema::differences;
use pgbraid_core::text::{TableName, array, ident, list};
use pgbraid_pq::Interrupt;

use super::Waiver;
use super::fence::FencedTable;
use crate::catalog::database;
use crate::check::{self, CheckedDb, Findings, with_fix, with_statements};
use crate::pg::{Connections, Db, Kind, Result, Side, sqlstate, wait};
use crate::source::{continuity, server, slot};
use crate::state::Subscription;

/// A prepared transaction that is about to be committed is gone within this time.
const PREPARED_TIME: Duration = Duration::from_secs(1);

/// The fence would wait for a prepared transaction that has written, and its coordinator would not find it on the
/// target.
pub fn require_no_prepared(source: &mut Db, interrupt: &Interrupt) -> Result<()> {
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

pub fn check_slot(source: &mut Db, subscription: &Subscription, findings: &mut Findings) -> Result<()> {
    let name = &subscription.slot;
    if slot::find(source, name)?.is_none() && server::has_standbys(source)? {
        let message =
            format!("slot \"{name}\" is not on this server, so pgbraid must be reading from a standby");
        findings.warn(
            Problem::new(message)
                .hint("Drop the slot on the standby after the cutover. Otherwise it keeps WAL forever."),
        );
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
            .detail("After the cutover, commits in every database of that server hang unless another")
            .detail("standby confirms them. The commits of the reverse subscription hang too.")
            .hint("Remove the subscription from synchronous_standby_names. The cutover does not need that setting to keep every commit.")
    }))
}

pub fn check_fence(
    source: &mut CheckedDb<'_>,
    fenced: &[FencedTable],
    findings: &mut Findings,
) -> Result<()> {
    let (account, role) = (&source.account, ident(&source.account.role));
    if account.is_on_standby {
        let problem = Problem::new("the source is a standby, where writes cannot be stopped");
        findings.refuse(problem.hint(format!("Point {} at its primary.", Side::Source.flag())));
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
        [] if !account.may_create => {
            Some(format!("CREATE SCHEMA IF NOT EXISTS pgbraid AUTHORIZATION {role};"))
        }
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

/// Whether too few other standbys are there to confirm the source's commits.
pub fn would_hang(source: &mut Db, name: &str) -> Result<bool> {
    let setting: String = source.value("SELECT current_setting('synchronous_standby_names')", &[])?;
    let sql =
        "SELECT count(*) FROM pg_stat_replication WHERE sync_state <> 'async' AND application_name <> $1";
    Ok(source.value::<usize>(sql, &[name])? < standby::required(&setting))
}

/// The warning for the other subscribers of the source's database.
pub fn other_readers(source: &mut Db, subscription: &Subscription) -> Result<Option<Problem>> {
    let sql = "SELECT concat(slot_name, ' (read by ' || nullif(concat_ws(' at ', application_name, host(client_addr)), '') || ')')
               FROM pg_replication_slots LEFT JOIN pg_stat_replication ON pid = active_pid
               WHERE database = current_database() AND NOT temporary AND slot_name <> $1 AND strpos(slot_name, $2) = 0 ORDER BY 1";
    let readers: Vec<String> = source.column(sql, &[&subscription.slot, &subscription.token])?;
    Ok((!readers.is_empty()).then(|| {
        Problem::new(format!(
            "the source has other slots, which will stop getting the application's changes: {}",
            list(&readers)
        ))
        .hint(
            "Give each subscriber a slot on the target before the cutover. With --reverse, the \
                 subscribers keep getting the changes from their current slots.",
        )
    }))
}

/// The warning for what only the target's database has, and for its owner. `ALTER DATABASE` is not replicated, so the
/// source may have had those when it was cloned.
pub fn database_extras(both: &mut Connections<'_>) -> Result<Option<Problem>> {
    let (ours, theirs) = (database::properties(both.source)?, database::properties(both.target)?);
    let extras = differences(&theirs.facts(""), &ours.facts(""))
        .into_iter()
        .filter(|it| it.found.is_none() && !it.fact.is_optional);
    let owner = (ours.owner != theirs.owner).then(|| format!("owner {}", ident(&theirs.owner)));
    let extras =
        list(owner.into_iter().chain(extras.map(|it| it.fact.subject.replace(" of the database", ""))));
    Ok((!extras.is_empty()).then(|| {
        Problem::new(format!("only the target's database has these: {extras}")).hint(
            "Changes to the database object itself are not replicated. If these were changed or \
                 removed on the source after the copy, do the same on the target.",
        )
    }))
}

/// Checks that the role can read each large object, and give its copy to the owner.
pub fn check_large_objects(both: &mut Connections<'_>, findings: &mut Findings) -> Result<()> {
    let sql = "SELECT json_build_array(pg_get_userbyid(lomowner), pg_has_role(lomowner, 'USAGE') OR bool_and(lomacl IS NOT NULL))
               FROM pg_largeobject_metadata GROUP BY lomowner";
    let owners: Vec<(String, bool)> = both.source.column(sql, &[])?;
    let unreadable: Vec<String> =
        owners.iter().filter(|(_, may_read)| !may_read).map(|(name, _)| ident(name)).collect();
    let sql = "SELECT quote_ident(rolname) FROM pg_roles WHERE rolname = ANY ($1::name[]) AND NOT pg_has_role(oid, 'USAGE') ORDER BY 1";
    let foreign: Vec<String> = both.target.column(sql, &[&array(owners.iter().map(|it| &it.0))])?;
    for (side, db, owners) in
        [(Side::Source, &mut *both.source, unreadable), (Side::Target, &mut *both.target, foreign)]
    {
        let role = ident(&db.role()?);
        let problem = Problem::new(format!(
            "role {role} cannot act on the {side} as {}, who owns large objects",
            list(&owners)
        ));
        let problem = with_fix(problem, side, owners.iter().map(|owner| format!("GRANT {owner} TO {role};")));
        findings.refuse((!owners.is_empty()).then(|| Waiver::LargeObjects.offer(problem)));
    }
    Ok(())
}
