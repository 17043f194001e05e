//! Creates the roles that a copied schema needs on the target, and checks that tables can be given to their owners.

use std::collections::{BTreeMap, BTreeSet};

use pgbraid_core::Problem;
use pgbraid_core::ddl::Ddl;
use pgbraid_core::relation::Restriction;
use pgbraid_core::schema::{RoleDetails, RolePlan, SchemaStep, SourceRole, name_users, plan_roles};
use pgbraid_core::text::{array, ident, list, printable};

use crate::catalog::{database, roles};
use crate::pg::{Connections, Db, Error, Kind, Result, sqlstate};
use crate::privilege;

/// Fails, with the SQL to run, if pgbraid's role may not create the roles. `tables` are OIDs on the source.
pub fn plan(both: &mut Connections<'_>, tables: &[u32]) -> Result<RolePlan> {
    allowed_plan(&roles::of_source(both.source, tables)?, both.target, "--copy-schema")
}

/// Like [`plan`], for the role that ran a command and for any that its error names.
pub fn plan_for(both: &mut Connections<'_>, ddl: &Ddl, error: &str) -> Result<RolePlan> {
    let mut source = roles::of_source(both.source, &[])?;
    source.values_mut().for_each(|role| role.is_named = false);
    // The source may have dropped a role since. An error in English still says that the name is a role's.
    let is_role = |name: &&String| {
        error.contains(&format!("role \"{name}\" does not exist"))
            || (source.contains_key(*name) && error.contains(*name))
    };
    for name in ddl.names.iter().filter(is_role).chain([&ddl.role]).cloned().collect::<Vec<_>>() {
        let role = source.entry(name).or_insert(SourceRole { inherits: true, ..SourceRole::default() });
        (role.is_named, role.is_owner) = (true, true);
    }
    allowed_plan(&source, both.target, "it")
}

/// Like [`plan`], for every role that uses the source's database. It also returns the details of all the source's roles.
pub fn plan_for_clone(
    both: &mut Connections<'_>,
    tables: &[u32],
) -> Result<(RolePlan, BTreeMap<String, RoleDetails>)> {
    let (mut wanted, details) = (roles::of_source(both.source, tables)?, roles::details(both.source)?);
    name_users(&mut wanted, &details, &database::properties(both.source)?.owner);
    let target = roles::of_target(both.target)?;
    let plan = plan_roles(&wanted, &target);
    if plan.is_allowed {
        return Ok((plan, details));
    }
    let logins: Vec<&String> = plan.created.iter().filter(|name| details[*name].can_log_in()).collect();
    Err(Kind::Refused.because(with_logins(not_allowed(&plan, &target.own, "pgbraid clone"), &logins)))
}

/// Adds the remedy for roles that can log in on the source, and cannot on the target.
fn with_logins(problem: Problem, names: &[&String]) -> Problem {
    if names.is_empty() {
        return problem;
    }
    let hint =
        "These roles must be able to log in before the cutover. Have a superuser run this on the target:";
    let problem = names
        .iter()
        .fold(problem.hint(hint), |it, name| it.run(format!("ALTER ROLE {} LOGIN;", ident(name))));
    problem.hint("Then set the password of each on the target, with \\password in psql.")
}

/// `what` is the subject of the error's first sentence.
fn allowed_plan(source: &BTreeMap<String, SourceRole>, db: &mut Db, what: &str) -> Result<RolePlan> {
    let target = roles::of_target(db)?;
    let plan = plan_roles(source, &target);
    if plan.is_allowed {
        return Ok(plan);
    }
    Err(Kind::Refused.because(not_allowed(&plan, &target.own, what)))
}

fn not_allowed(plan: &RolePlan, own: &str, what: &str) -> Problem {
    let problem = Problem::new(format!(
        "{what} needs role {} on the target, and role {} may not create that with its memberships",
        names(plan),
        ident(own)
    ))
    .detail("Without that role, owners, grants and policies would differ from the source's.")
    .hint("Have a superuser run this on the target:");
    plan.statements.iter().fold(problem, Problem::run)
}

/// The warning for the roles that have a part in either database, and that the target lacks or has otherwise.
/// `tables` are the OIDs of the published tables. pgbraid's own roles are left out.
pub fn differences(both: &mut Connections<'_>, tables: &[u32]) -> Result<Option<Problem>> {
    let (mut wanted, ours) = (roles::of_source(both.source, tables)?, roles::details(both.source)?);
    name_users(&mut wanted, &ours, &database::properties(both.source)?.owner);
    let (mut found, theirs) = (roles::of_source(both.target, &[])?, roles::details(both.target)?);
    name_users(&mut found, &theirs, &database::properties(both.target)?.owner);
    let has_part =
        |name: &String| [&wanted, &found].iter().any(|it| it.get(name).is_some_and(|it| it.is_named));
    let (own, reads_passwords) =
        ([both.source.role()?, both.target.role()?], roles::reads_passwords(both.target)?);
    let (mut problem, mut locked_out) =
        (Problem::new("some roles differ between the source and the target"), Vec::new());
    for (name, role) in
        wanted.iter().filter(|(name, _)| has_part(name) && !own.contains(name) && !name.starts_with("pg_"))
    {
        let all = match (ours.get(name), theirs.get(name).zip(found.get(name))) {
            (Some(ours), Some((theirs, found))) => {
                locked_out.extend((ours.can_log_in() && !theirs.can_log_in()).then_some(name));
                let only = |one: &SourceRole, other: &SourceRole, verb: &str| -> Vec<String> {
                    let groups = one
                        .member_of
                        .keys()
                        .filter(|it| !other.member_of.contains_key(*it) && wanted.contains_key(*it));
                    groups.map(|group| format!("{verb} member of {}", ident(group))).collect()
                };
                [
                    ours.differences(theirs, reads_passwords),
                    only(role, found, "is no"),
                    only(found, role, "is also a"),
                ]
                .concat()
            }
            _ => vec!["is missing".into()],
        };
        problem
            .detail
            .extend((!all.is_empty()).then(|| format!("On the target, {} {}.", ident(name), all.join("; "))));
    }
    let problem = problem
        .hint("Changes to roles are not replicated. Repeat on the target the role changes that the application needs.");
    Ok(Some(with_logins(problem, &locked_out)).filter(|problem| !problem.detail.is_empty()))
}

pub fn names(plan: &RolePlan) -> String {
    list(plan.created.iter().map(|name| ident(name)))
}

/// Refuses tables that have code attached and cannot be given to their owner. That code would run as pgbraid's role.
pub fn require_owners(both: &mut Connections<'_>, tables: &[u32]) -> Result<()> {
    let exposures = privilege::exposures(both.source, tables)?;
    let owners: BTreeSet<&String> =
        exposures.values().filter(|it| !it.code.is_empty()).map(|it| &it.owner.name).collect();
    let mut foreign = Vec::new();
    for owner in owners {
        let role = privilege::role_access(both.target, owner)?;
        if role.is_some_and(|role| !role.is_trusted && role.obstacle == Some(Restriction::NotMember)) {
            foreign.push(ident(owner));
        }
    }
    if foreign.is_empty() {
        return require_schema_grants(both, tables);
    }
    let role = ident(&both.target.role()?);
    let problem = Problem::new(format!("--copy-schema cannot give tables to their owner {}, whose code would then run as {role}", list(&foreign)))
        .hint("If you trust the owner with those privileges, pass --trust-table-owners. Otherwise run this on the target:");
    let grants = foreign.iter().map(|owner| format!("GRANT {owner} TO {role};"));
    Err(Kind::Refused.because(grants.fold(problem, Problem::run)))
}

/// Refuses tables that could not be given to their owner: PostgreSQL wants the new owner to have `CREATE` on the
/// schema.
fn require_schema_grants(both: &mut Connections<'_>, tables: &[u32]) -> Result<()> {
    let sql = "SELECT coalesce(json_agg(DISTINCT jsonb_build_object('schema', nspname, 'owner', pg_get_userbyid(relowner))), '[]')::text
               FROM pg_class c JOIN pg_namespace n ON n.oid = relnamespace WHERE c.oid = ANY ($1::oid[])";
    let owners: String = both.source.value(sql, &[&array(tables)])?;
    let sql = "SELECT DISTINCT quote_ident(nspname) FROM json_to_recordset($1::json) given(schema name, owner name)
               JOIN pg_namespace n ON nspname = given.schema LEFT JOIN pg_roles r ON rolname = given.owner
               WHERE given.owner <> current_user AND NOT has_schema_privilege(n.oid, 'CREATE WITH GRANT OPTION')
                 AND coalesce(pg_has_role(r.oid, 'MEMBER') AND NOT has_schema_privilege(r.oid, n.oid, 'CREATE'),
                              NOT has_schema_privilege('public', n.oid, 'CREATE'))";
    let schemas: Vec<String> = both.target.column(sql, &[&owners])?;
    if schemas.is_empty() {
        return Ok(());
    }
    let role = ident(&both.target.role()?);
    let message =
        format!("--copy-schema cannot give the tables in schema {} to their owners", list(&schemas));
    let problem = Problem::new(message)
        .detail(
            "To receive a table, the new owner needs CREATE on the schema for a moment, and pgbraid's \
             role may not grant that privilege.",
        )
        .hint("Run this on the target:")
        .run(format!("GRANT USAGE, CREATE ON SCHEMA {} TO {role} WITH GRANT OPTION;", schemas.join(", ")));
    Err(Kind::Refused.because(problem))
}

/// Creates the roles, and marks in `steps` what the user has to confirm. Call it in a transaction.
pub fn create(db: &mut Db, plan: &RolePlan, steps: &mut Vec<SchemaStep>) -> Result<()> {
    plan.withhold(steps);
    for step in steps.iter().filter(|step| !step.is_trusted) {
        let cause = step.left_out.as_deref().unwrap_or_default();
        let problem = Problem::new(format!("left out {}: {cause}", step.object));
        tracing::warn!("{}", problem.hint("To allow it:").command("schema --confirm --retry"));
    }
    if plan.created.is_empty() {
        return Ok(());
    }
    db.execute(&plan.statements.concat()).map_err(|error| {
        // Another subscription has created one of them meanwhile.
        let exists = error.has_code(sqlstate::DUPLICATE_OBJECT) || error.has_code(sqlstate::UNIQUE_VIOLATION);
        let kind = if exists { Kind::Transient } else { error.kind };
        Error { kind, ..error }.context("cannot create roles")
    })?;
    let names = names(plan);
    let names = printable(&names);
    tracing::info!("created role {names} on the target, as NOLOGIN and with the source's memberships");
    Ok(())
}
