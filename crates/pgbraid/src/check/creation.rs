//! Checks that the target can create the source's database, extensions and schema.

use pgbraid_core::Problem;
use pgbraid_core::text::{array, ident, list};
use pgbraid_pq::Interrupt;

use super::findings::{SHOWN, with_fix};
use super::{Case, Findings};
use crate::catalog::database;
use crate::pg::{Connections, Db, Result, Side};
use crate::schema::trial;

pub fn check_database(target: &mut Db, name: &str, findings: &mut Findings) -> Result<()> {
    let role = ident(&target.role()?);
    if !target
        .value::<bool>("SELECT rolsuper OR rolcreatedb FROM pg_roles WHERE rolname = current_user", &[])?
    {
        let problem =
            Problem::new(format!("the target has no database \"{name}\", and role {role} may not create it"));
        findings.refuse(with_fix(problem, Side::Target, [format!("ALTER ROLE {role} CREATEDB;")]));
    }
    Ok(())
}

/// `tables` are the OIDs of the published tables.
pub fn check_extensions(
    case: &Case<'_>,
    tables: &[u32],
    both: &mut Connections<'_>,
    findings: &mut Findings,
) -> Result<()> {
    // A provider's admin role can create extensions that are not marked as trusted.
    let sql = "SELECT json_build_array(quote_ident(wanted), v.name IS NOT NULL)
               FROM unnest($1::name[]) wanted LEFT JOIN pg_available_extensions e ON e.name = wanted
               LEFT JOIN pg_available_extension_versions v ON (v.name, version) = (e.name, default_version)
               WHERE (installed_version IS NULL OR ($3 AND wanted <> 'plpgsql')) AND (v.name IS NULL OR superuser AND NOT trusted
                 AND NOT EXISTS (SELECT FROM pg_roles WHERE rolname = current_user AND rolsuper OR rolname = ANY ($2::name[]) AND pg_has_role(oid, 'MEMBER')))";
    let (wanted, is_new) =
        (array(database::extensions(both.source)?), case.missing_database.is_some().to_string());
    let found: Vec<(String, bool)> =
        both.target.column(sql, &[&wanted, &super::managed::admin_roles(), &is_new])?;
    let those = |is_available| found.iter().filter(move |it| it.1 == is_available).map(|it| &it.0);
    findings.refuse(those(false).next().map(|_| {
        Problem::new(format!("the target's server does not have extension {}", list(those(false))))
            .hint("Install its package on the target. If that version of PostgreSQL has none, drop the extension on the source.")
    }));
    findings.refuse(those(true).next().map(|_| {
        let problem = Problem::new(format!(
            "only a superuser may create extension {} on the target",
            list(those(true))
        ))
        .hint(if case.missing_database.is_some() {
            "Connect as a superuser, or have a superuser create the database first."
        } else {
            ""
        });
        with_fix(problem, Side::Target, those(true).map(|name| format!("CREATE EXTENSION {name} CASCADE;")))
    }));

    let filled = array(database::filled_by_extensions(both.source, both.target, tables)?);
    let filled = list(both.source.column::<String>("SELECT unnest($1::oid[])::regclass::text", &[&filled])?);
    findings.warn((!filled.is_empty()).then(|| {
        Problem::new(format!("an extension fills these published tables, and the copy replaces its rows on the target: {filled}"))
            .hint("If the target has a newer version of the extension, leave these tables out of the \
                 publication. Rows that users added to them are then still copied.")
    }));
    Ok(())
}

/// Tries the schema on an empty target of another major version.
pub fn try_schema(
    case: &Case<'_>,
    tables: &[u32],
    both: &mut Connections<'_>,
    findings: &mut Findings,
    interrupt: &Interrupt,
) -> Result<()> {
    let (options, version) = (case.options, both.target.version() / 10_000);
    if both.source.version() / 10_000 == version || !database::is_empty(both.target)? {
        return Ok(());
    }
    // Without that, the trial would fail in the server's other database, although not in the one that clone creates.
    if !both.target.value::<bool>("SELECT has_database_privilege(current_database(), 'CREATE')", &[])? {
        return Ok(());
    }
    let selection = case.has_own_publication().then(|| options.create.selection.clone());
    let trial = trial::run(&options.source, both, tables, selection, options.trusts_owners, interrupt)?;
    let kinds = [
        (true, &trial.refused, "so the copy would block"),
        (false, &trial.left_out, "so they would be left out"),
    ];
    for (is_certain, objects, outcome) in kinds.into_iter().filter(|(_, objects, _)| !objects.is_empty()) {
        let problem = Problem::new(format!(
            "PostgreSQL {version} on the target does not accept {} object(s), {outcome}",
            objects.len()
        ));
        let explain = |problem: Problem, (object, cause): &(String, Problem)| {
            problem.detail(format!("For {object}, {}.", cause.message))
        };
        let problem = objects.iter().take(SHOWN).fold(problem, explain);
        findings.add(
            is_certain,
            problem.hint("Change or drop them on the source, or create what they need on the target."),
        );
    }
    findings.warn((trial.untried > 0).then(|| {
        Problem::new(format!(
            "{} object(s) were not tried on the target, because its lock table is too small",
            trial.untried
        ))
        .hint("To try them all, raise max_locks_per_transaction on the target.")
    }));
    Ok(())
}
