//! The roles that a copied schema needs on the target.

use std::collections::{BTreeMap, BTreeSet};

use pgbraid_core::Problem;
use pgbraid_core::access::Obstacle;
use pgbraid_core::dump::{RolePlan, SchemaStep, Wave, plan_roles};
use pgbraid_core::escape::printable;
use pgbraid_core::problem::list;
use pgbraid_core::sql::{array, ident};

use crate::context::Both;
use crate::db::Db;
use crate::error::{Error, Kind, Result};
use crate::privilege;
use crate::source::dump::RELATED_TABLES;

/// How much of the source's schema is copied, given some tables.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Extent {
    /// All but the other tables.
    Database,
    Tables,
}

/// Fails, with the SQL to run, if pgbraid's role may not create the roles. `tables` are OIDs on the source.
pub fn plan(both: &mut Both<'_>, tables: &[u32], extent: Extent) -> Result<RolePlan> {
    let sql = include_str!("source_roles.sql").replace("{related}", RELATED_TABLES);
    let source: BTreeMap<_, _> =
        both.source.value(&sql, &[&array(tables), &(extent == Extent::Tables).to_string()])?;
    let target = both
        .target
        .row(include_str!("target_roles.sql"), &[])?
        .ok_or_else(|| both.target.unexpected("no row"))?;
    let plan = plan_roles(&source, &target);
    if plan.is_allowed {
        return Ok(plan);
    }
    let problem = Problem::new(format!(
        "--copy-schema needs role {} on the target, and role {} may not create that with its memberships",
        names(&plan),
        ident(&target.own)
    ))
    .detail("Without it, owners, grants and policies would differ from the source's.")
    .hint("Have a superuser run this on the target:");
    Err(Kind::Refused.because(plan.statements.iter().fold(problem, Problem::run)))
}

pub fn names(plan: &RolePlan) -> String {
    list(plan.created.iter().map(|name| ident(name)))
}

/// Refuses to create tables with code on them that would have to stay pgbraid's, since the code would then run as its role.
pub fn require_owners(both: &mut Both<'_>, tables: &[u32]) -> Result<()> {
    let exposures = privilege::exposures(both.source, tables)?;
    let owners: BTreeSet<&String> =
        exposures.values().filter(|it| !it.code.is_empty()).map(|it| &it.owner.name).collect();
    let mut foreign = Vec::new();
    for owner in owners {
        let standing = privilege::standing(both.target, owner)?;
        foreign.extend(
            standing
                .filter(|it| !it.is_trusted && it.obstacle == Some(Obstacle::NotMember))
                .map(|_| ident(owner)),
        );
    }
    if foreign.is_empty() {
        return Ok(());
    }
    let role = ident(&both.target.role()?);
    let problem = Problem::new(format!("--copy-schema cannot give tables to their owner {}, whose code would then run as {role}", list(&foreign)))
        .hint("If you trust the owner with those privileges, pass --trust-table-owners. Otherwise run this on the target:");
    Err(Kind::Refused.because(
        foreign.iter().fold(problem, |problem, owner| problem.run(format!("GRANT {owner} TO {role};"))),
    ))
}

/// Creates the roles, and adds the memberships that the user has to confirm to `steps`. Call it in a transaction.
pub fn create(db: &mut Db, plan: &RolePlan, steps: &mut Vec<SchemaStep>) -> Result<()> {
    if plan.created.is_empty() {
        return Ok(());
    }
    db.execute(&plan.statements.concat()).map_err(|error| {
        // Another subscription has created one of them meanwhile.
        let kind =
            if error.has_code("42710") || error.has_code("23505") { Kind::Transient } else { error.kind };
        Error { kind, ..error }.context("cannot create roles")
    })?;
    tracing::info!(
        "created role {} on the target, as NOLOGIN and with the source's memberships",
        printable(&names(plan))
    );
    for (object, sql) in plan.withheld.iter().cloned() {
        let cause = "that role can take over the target, or has pgbraid's own privileges";
        tracing::warn!(
            "{}",
            Problem::new(format!("left out {object}: {cause}"))
                .hint("pgbraid schema --confirm --retry grants it.")
        );
        let (id, left_out) = (steps.len() as u32 + 1, Some(cause.into()));
        steps.push(SchemaStep {
            id,
            wave: Wave::Rest,
            object,
            sql,
            optional: true,
            left_out,
            is_trusted: false,
            ..SchemaStep::default()
        });
    }
    Ok(())
}
