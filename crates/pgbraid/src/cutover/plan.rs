//! Finds everything that stands in the way of a cutover, and what it will leave behind.

use std::time::{Duration, Instant};

use hashbrown::HashMap;
use pgbraid_core::Problem;
use pgbraid_core::tablesync::Published;
use pgbraid_core::text::{TableName, array, ident, list};
use pgbraid_pq::Interrupt;

use super::fence::{self, Relative};
use super::sequences::Sequences;
use super::{Request, drain, locks, reverse};
use crate::catalog::publication;
use crate::catalog::published::Layout;
use crate::check::{self, Findings, Peer, with_fix, with_statements};
use crate::pg::sqlstate;
use crate::pg::{Connections, Db, Result, Side};
use crate::schema::steps;
use crate::source::{continuity, server, slot};
use crate::state::{Phase, Subscription};

/// A prepared transaction that is on its way to its commit is gone within this.
const PREPARED_TIME: Duration = Duration::from_secs(1);

pub struct Plan {
    pub tables: Vec<Published>,
    /// The tables for the fence.
    pub family: Vec<Relative>,
    pub sequences: Sequences,
    /// What the target will not have, each kind on a line.
    pub omissions: Vec<String>,
    /// Both catalogs, from before they were checked.
    pub fingerprint: [String; 2],
}

/// The published tables of which the target gets only a part.
#[derive(Default)]
pub struct Partial<'a> {
    pub rows: Vec<&'a TableName>,
    pub columns: Vec<&'a TableName>,
    pub changes: Vec<&'a TableName>,
}

pub fn fingerprint(both: &mut Connections<'_>, subscription: &Subscription) -> Result<[String; 2]> {
    let of = |db: &mut Db, publications: &[String]| {
        db.value(&publication::for_version(include_str!("fingerprint.sql"), db), &[&array(publications)])
    };
    Ok([of(both.source, &subscription.publications)?, of(both.target, &[])?])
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
    findings.attempt(|findings| check_copies(both, subscription, findings));
    findings.attempt(|findings| check_prepared(both.source, findings, interrupt));
    findings.attempt(|findings| check_slot(both.source, subscription, findings));
    findings.refuse(fence::in_the_way(both.target, subscription)?);
    findings.warn(synchronous(both.source, name)?);
    findings.warn(steps::reminder(both.target, name)?);

    let tables = publication::tables(both.source, &subscription.publications)?;
    let oids: Vec<u32> = tables.iter().map(|table| table.oid).collect();
    let family = fence::family(both.source, &oids)?;
    let (source, target) = (&mut Peer::of(both.source)?, &mut Peer::of(both.target)?);
    findings.attempt(|findings| check_fence(source, &family, findings));
    let layouts = findings
        .attempt(|findings| check::drift(&request.forward, subscription, &oids, (source, target), findings))
        .unwrap_or_default();
    let sequences = findings
        .attempt(|findings| Sequences::examine(source, target, &family, findings))
        .unwrap_or_default();
    let partial = partial(&tables, &layouts, &family);
    if let Some(options) = &request.backward {
        let both = &mut Connections { source: source.db, target: target.db };
        findings.attempt(|findings| {
            reverse::examine(options, subscription, (&tables, &partial), both, findings, interrupt)
        });
    }
    findings.enforce()?;
    let omissions = omissions(source.db, &family, &partial, &sequences)?;
    Ok(Plan { tables, family, sequences, omissions, fingerprint })
}

fn check_copies(
    both: &mut Connections<'_>,
    subscription: &Subscription,
    findings: &mut Findings,
) -> Result<()> {
    let problem = if subscription.phase != Phase::Following || subscription.schema_pending {
        Problem::new("the initial copy has not finished")
    } else {
        match check::uncopied(both, subscription)?[..] {
            [] => return Ok(()),
            ref tables => Problem::new(format!("these tables are not copied yet: {}", list(tables))),
        }
    };
    findings.refuse(problem.hint("Run pgbraid wait. If it does not return, pgbraid check says why."));
    Ok(())
}

/// The fence would wait for one that has written, and its coordinator would not find it on the target.
fn check_prepared(source: &mut Db, findings: &mut Findings, interrupt: &Interrupt) -> Result<()> {
    let sql = "SELECT quote_literal(gid) FROM pg_prepared_xacts WHERE database = current_database() ORDER BY prepared";
    let (mut names, started) = (source.column::<String>(sql, &[])?, Instant::now());
    while !names.is_empty() && started.elapsed() < PREPARED_TIME {
        locks::sleep(PREPARED_TIME / 20, interrupt)?;
        let now: Vec<String> = source.column(sql, &[])?;
        names.retain(|name| now.contains(name));
    }
    findings.refuse((!names.is_empty()).then(|| {
        Problem::new(format!("the source has prepared transactions: {}", list(&names)))
            .hint("End each with COMMIT PREPARED or ROLLBACK PREPARED, as its coordinator decides.")
    }));
    Ok(())
}

fn check_slot(source: &mut Db, subscription: &Subscription, findings: &mut Findings) -> Result<()> {
    let name = &subscription.slot;
    if slot::find(source, name)?.is_none() && server::has_standbys(source)? {
        findings.warn(
            Problem::new(format!(
                "slot \"{name}\" is not on this server, so pgbraid must be reading from a standby"
            ))
            .hint("Drop it there after the cutover, or it keeps WAL for ever."),
        );
        return Ok(());
    }
    continuity::require_usable(source, subscription)?;
    // It fails, with nothing changed, unless the role may drop the slot later.
    match source.execute("SELECT pg_drop_replication_slot('')") {
        Err(error) if error.has_code(sqlstate::INSUFFICIENT_PRIVILEGE) => {
            let role: String = source.value("SELECT current_user", &[])?;
            let problem = Problem::new(format!("role {} may not drop slot \"{name}\"", ident(&role)));
            findings.refuse(with_fix(
                problem,
                Side::Source,
                [format!("ALTER ROLE {} REPLICATION;", ident(&role))],
            ));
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
            .detail(
                "Once it is cut over, commits in every database of that server hang unless another standby",
            )
            .detail("confirms them. So do those of the way back.")
            .hint("Take it out of that setting. The cutover loses no commit without it.")
    }))
}

fn check_fence(source: &mut Peer<'_>, family: &[Relative], findings: &mut Findings) -> Result<()> {
    let (account, role) = (&source.account, ident(&source.account.role));
    if account.is_on_standby {
        let problem = Problem::new("the source is a standby, where writes cannot be stopped");
        findings.refuse(problem.hint("Point --source at its primary."));
    }
    let those = |holds: fn(&Relative) -> bool| -> Vec<&TableName> {
        family.iter().filter(|table| holds(table)).map(|table| &table.name).collect()
    };
    findings.refuse(account.lacks_on_schemas(Side::Source, "USAGE", &those(|table| !table.may_reach)));
    let unowned = those(|table| !table.is_owned);
    let statements = check::ownership_statements(source.db, &unowned)?;
    findings.refuse((!unowned.is_empty()).then(|| {
        with_statements(
            Problem::new(format!(
                "role {role} must own the tables to stop writes to them: {}",
                list(&unowned)
            ))
            .hint("Run this on the source:"),
            statements,
        )
    }));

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
    let feeders: Vec<String> = source.db.column(sql, &[&array(family.iter().map(|table| table.oid))])?;
    findings.refuse((!feeders.is_empty()).then(|| {
        let names = || feeders.iter().map(|name| ident(name));
        let problem =
            Problem::new(format!("built-in subscriptions write to the source's tables: {}", list(names())))
                .detail("Their workers fire no statement triggers, so the fence would not stop them.");
        with_fix(problem, Side::Source, names().map(|name| format!("ALTER SUBSCRIPTION {name} DISABLE;")))
    }));
    Ok(())
}

fn partial<'a>(tables: &'a [Published], layouts: &'a [Layout], family: &[Relative]) -> Partial<'a> {
    let columns_of: HashMap<u32, &[String]> =
        family.iter().map(|table| (table.oid, &table.columns[..])).collect();
    let lacks_columns = |layout: &&Layout| {
        let is_sent = |name: &String| layout.relation.columns.iter().any(|column| column.name == *name);
        columns_of.get(&layout.relation.oid).is_some_and(|columns| !columns.iter().all(is_sent))
    };
    Partial {
        rows: layouts
            .iter()
            .filter(|layout| layout.filter.is_some())
            .map(|layout| &layout.relation.name)
            .collect(),
        columns: layouts.iter().filter(lacks_columns).map(|layout| &layout.relation.name).collect(),
        changes: tables.iter().filter(|table| table.is_partial()).map(|table| &table.name).collect(),
    }
}

fn omissions(
    source: &mut Db,
    family: &[Relative],
    partial: &Partial<'_>,
    sequences: &Sequences,
) -> Result<Vec<String>> {
    let sql = "SELECT n.nspname AS schema, c.relname AS table FROM pg_class c JOIN pg_namespace n ON n.oid = c.relnamespace
               WHERE c.oid IN (SELECT oid FROM pg_class WHERE oid >= 16384 AND relkind = 'r' AND relpersistence = 'p'
                               EXCEPT SELECT unnest($1::oid[])
                               EXCEPT SELECT objid FROM pg_depend WHERE classid = 'pg_class'::regclass AND deptype = 'e')
                 AND n.nspname NOT IN ('pgbraid', 'information_schema')
               ORDER BY c.oid";
    let published = array(family.iter().filter(|table| table.is_published).map(|table| table.oid));
    let (unpublished, omitted) = (source.rows::<TableName>(sql, &[&published])?, check::omitted(source)?);
    let kinds = [
        ("unpublished tables", list(&unpublished)),
        ("rows outside the row filter of", list(&partial.rows)),
        ("columns outside the column list of", list(&partial.columns)),
        ("kinds of change outside the publish list of", list(&partial.changes)),
        ("unlogged tables", list(&omitted.unlogged)),
        ("materialized views, which need a refresh", list(&omitted.materialized)),
        ("sequences that the target lacks", list(&sequences.missing)),
    ];
    let lines = kinds
        .into_iter()
        .filter(|(_, names)| !names.is_empty())
        .map(|(kind, names)| format!("{kind}: {names}"));
    Ok(lines.chain(omitted.has_large_objects.then(|| "large objects".into())).collect())
}
