//! The start of `pgbraid clone`: the target's roles and database. All the rest is `pgbraid run`.
//!
//! A role or a database that the target has already is never changed. The roles are created in one transaction, and the
//! database under another name until it is complete, so whatever exists under its name was not left half made.

use std::collections::BTreeMap;
use std::time::Duration;

use pgbraid_core::Problem;
use pgbraid_core::schema::{Completion, Database, RoleDetails, RolePlan, SchemaStep, differences};
use pgbraid_core::text::{ident, list, printable};
use pgbraid_pq::Interrupt;

use crate::catalog::{database, roles};
use crate::check::{self, with_fix};
use crate::options::Options;
use crate::pg::{Connections, Db, Kind, Lock, MissingDatabase, Result, Side, wait};
use crate::schema::roles::{differences as role_differences, plan_for_clone};
use crate::state::{self, Phase};

const LOCK_POLL: Duration = Duration::from_millis(50);

/// Does nothing if the subscription exists. Otherwise it also makes the choices that the user has left to `clone`.
pub fn prepare(options: &mut Options, interrupt: &Interrupt) -> Result<()> {
    let purpose = format!("clone {}", options.name);
    let (mut target, missing) = match options.target.connect_if_exists(&purpose, interrupt)? {
        Ok(db) => (db, None),
        Err(MissingDatabase { name, db, .. }) => (db, Some(name)),
    };
    if missing.is_none()
        && state::load(&mut target, &options.name)?.is_some_and(|it| it.phase != Phase::Creating)
    {
        return Ok(());
    }
    let source = &mut options.source.connect(&purpose, interrupt)?;
    if let Some(problem) = check::choose_for_clone(options, source)? {
        tracing::warn!("{problem}");
    }
    check::before_cloning(options)?;
    wait::until(interrupt, LOCK_POLL, || Ok(Lock::Clone.try_take(&mut target)?.then_some(())))?;
    let wanted = database::properties(source)?;
    create_roles(options, source, &mut target, interrupt)?;
    match missing {
        Some(name) => create_database(options, &mut target, &wanted, &name, interrupt)?,
        None => report_database(&wanted, &database::properties(&mut target)?)?,
    }
    Ok(())
}

fn create_roles(options: &Options, source: &mut Db, target: &mut Db, interrupt: &Interrupt) -> Result<()> {
    let oids: Vec<u32> = check::chosen_tables(options, source)?.iter().map(|it| it.0).collect();
    let (plan, details) = plan_for_clone(&mut Connections { source, target }, &oids)?;
    let present = roles::details(target)?;
    if !plan.created.is_empty() {
        let is_unshared = is_unshared(options, target, interrupt)?;
        target
            .transaction(|db| complete_roles(db, &plan, &details, is_unshared))
            .map_err(|error| error.context("cannot create roles"))?;
    }

    if let Some(problem) = role_differences(&mut Connections { source, target }, &oids)? {
        tracing::warn!("{}", problem.detail("A role that the target has already is left as it is."));
    }
    let is_left = |(name, it): &(&String, &RoleDetails)| {
        it.can_log_in() && !present.contains_key(*name) && !plan.created.contains(*name)
    };
    let others = list(details.iter().filter(is_left).map(|(name, _)| ident(name)));
    if !others.is_empty() {
        tracing::info!("not creating these roles, which the database does not use: {}", printable(&others));
    }
    Ok(())
}

/// Whether the target's server has no other database and no table.
fn is_unshared(options: &Options, db: &mut Db, interrupt: &Interrupt) -> Result<bool> {
    let sql = "SELECT datname FROM pg_database WHERE NOT datistemplate AND datname <> current_database()";
    let is_empty = |name: &String| {
        let other = options.target.in_database(name).connect(&format!("clone {}", options.name), interrupt);
        other.and_then(|mut db| database::is_empty(&mut db)).unwrap_or(false)
    };
    Ok(database::is_empty(db)?
        && db.column::<String>(sql, &[])?.iter().all(|name| name == "postgres" && is_empty(name)))
}

/// Creates the roles. A privilege over the whole server is given only if there is nothing else for it to reach.
fn complete_roles(
    db: &mut Db,
    plan: &RolePlan,
    details: &BTreeMap<String, RoleDetails>,
    is_unshared: bool,
) -> Result<()> {
    db.execute(&plan.statements.concat())?;
    let membership =
        |step: &SchemaStep| Completion { is_server_wide: true, ..Completion::new(step.sql.clone()) };
    let completions = plan.created.iter().flat_map(|name| details[name].completions(name));
    let mut undone = Vec::new();
    for Completion { sql, shown, is_server_wide } in completions.chain(plan.withheld.iter().map(membership)) {
        if (is_server_wide && !is_unshared) || db.attempt(|db| db.execute(&sql))?.is_err() {
            undone.push(shown);
        }
    }
    tracing::info!(
        "created role {} on the target",
        printable(&list(plan.created.iter().map(|name| ident(name))))
    );
    if !undone.is_empty() {
        let problem = Problem::new(
            "the new roles lack some attributes, settings or memberships that they have on the source",
        )
        .detail("The target refused them, or they would also affect the target's other databases.");
        tracing::warn!(
            "{}",
            with_fix(problem.hint("If the roles need them, a superuser can add them."), Side::Target, undone)
        );
    }
    let is_locked_out = |name: &&String| details[*name].lacks_password();
    let names = list(plan.created.iter().filter(is_locked_out).map(|name| ident(name)));
    if !names.is_empty() {
        let problem = Problem::new(format!("these new roles may have no password: {names}")).detail(
            "These roles have no password on the source, or pgbraid's role may not read their passwords.",
        );
        tracing::warn!("{}", problem.hint("Before the cutover, connect to the target with psql as pgbraid's role or as a superuser, and set each with \\password ROLE."));
    }
    Ok(())
}

/// `db` is connected to another database of the target's server.
fn create_database(
    options: &Options,
    db: &mut Db,
    wanted: &Database,
    name: &str,
    interrupt: &Interrupt,
) -> Result<()> {
    let sql = "SELECT 'pgbraid_clone_' || to_hex(hashtextextended($1, 0)) WHERE NOT EXISTS (SELECT FROM pg_database WHERE datname = $1::name)";
    let Some(unfinished) = db.column::<String>(sql, &[name])?.pop() else { return Ok(()) };
    db.execute(&format!("DROP DATABASE IF EXISTS {unfinished}"))?;
    db.execute(&wanted.creation(&unfinished)).map_err(|error| {
        let hint = "Fix that, or create the database yourself and run pgbraid clone again.";
        let error = error
            .context(format!("cannot create database \"{name}\" with locale {}", wanted.locale.describe()));
        if error.kind == Kind::Blocked { Kind::Refused.because(error.problem.hint(hint)) } else { error }
    })?;
    // A setting is stored in the encoding of the session's database.
    let mut inside =
        options.target.in_database(&unfinished).connect(&format!("clone {}", options.name), interrupt)?;
    for fact in wanted.completion(&unfinished) {
        match inside.execute_grants(&fact.fix) {
            Err(error) if error.kind == Kind::Blocked => {
                tracing::warn!("{}", error.context(format!("left out the {}", fact.subject)).problem)
            }
            outcome => outcome?,
        }
    }
    drop(inside);
    db.execute(&format!("ALTER DATABASE {unfinished} RENAME TO {}", ident(name)))?;
    tracing::info!("created database \"{}\" on the target", printable(name));
    Ok(())
}

fn report_database(wanted: &Database, found: &Database) -> Result<()> {
    let differences = differences(&wanted.facts(&found.name), &found.facts(&found.name));
    if !differences.is_empty() {
        let problem = Problem::new("the target's database differs from the source's, and is left as it is");
        let problem =
            differences.iter().fold(problem, |problem, it| problem.detail(format!("On the target, {it}.")));
        let fixes: Vec<String> = differences.iter().filter_map(|it| it.fix()).collect();
        tracing::warn!("{}", if fixes.is_empty() { problem } else { with_fix(problem, Side::Target, fixes) });
    }
    Ok(())
}
