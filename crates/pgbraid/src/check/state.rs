//! Checks that the role can keep pgbraid's state on the target, and reads what that state says about the subscription.

use pgbraid_core::Problem;
use pgbraid_core::text::ident;
use serde::Deserialize;

use super::findings::with_fix;
use super::{CheckedDb, Existing, Findings, Stored};
use crate::options::Options;
use crate::pg::{Result, Side};
use crate::source::continuity;
use crate::state::{self, Phase, downstream, install, rels};

#[derive(Deserialize)]
struct Schema {
    may_use: bool,
    may_create: bool,
    /// Whether the role may read and change the tables that every subscription needs, if they exist.
    may_write: Option<bool>,
}

/// Returns whether the state can be read.
pub fn check_access(options: &Options, target: &mut CheckedDb<'_>, findings: &mut Findings) -> Result<bool> {
    let sql = "SELECT has_schema_privilege(n.oid, 'USAGE') AS may_use, has_schema_privilege(n.oid, 'CREATE') AS may_create,
                      (SELECT bool_and(has_table_privilege(c.oid, privilege))
                       FROM pg_class c, unnest(ARRAY['SELECT', 'INSERT', 'UPDATE']) privilege
                       WHERE c.relnamespace = n.oid AND c.relname IN ('subscription', 'progress', 'member')) AS may_write
               FROM pg_namespace n WHERE nspname = 'pgbraid'";
    let (account, role) = (&target.account, ident(&target.account.role));
    let cannot_create = |what: &str| {
        Problem::new(format!("cannot create the schema pgbraid on the target: role {role} lacks {what}"))
    };
    let schema = target.db.row::<Schema>(sql, &[])?;
    if !options.create.publishes_state && schema.as_ref().is_none_or(|schema| schema.may_write.is_none()) {
        match downstream::find_reader(target.db, &options.create.known_slots)? {
            Some(problem) => findings.refuse(problem),
            None => findings.warn(downstream::find_publication(target.db)?),
        }
    }
    match schema {
        None if !account.may_create => findings.refuse(
            cannot_create("CREATE on the database")
                .hint("Grant that privilege to the role, or run this on the target:")
                .run(format!("CREATE SCHEMA IF NOT EXISTS pgbraid AUTHORIZATION {role};")),
        ),
        Some(Schema { may_write: None, may_use, may_create }) if !(may_use && may_create) => {
            let problem = cannot_create("USAGE and CREATE on the existing empty schema");
            let grant = account.grant("USAGE, CREATE", "SCHEMA pgbraid");
            findings.refuse(with_fix(problem, Side::Target, [grant]));
        }
        Some(Schema { may_write: Some(may_write), may_use, .. }) if !(may_use && may_write) => {
            let problem =
                Problem::new(format!("role {role} cannot use the state in the target's schema pgbraid"));
            let grants = [
                account.grant("USAGE", "SCHEMA pgbraid"),
                account.grant("SELECT, INSERT, UPDATE, DELETE", "ALL TABLES IN SCHEMA pgbraid"),
            ];
            findings.refuse(with_fix(problem, Side::Target, grants));
            return Ok(false);
        }
        _ => {}
    }
    Ok(true)
}

pub fn read(options: &Options, target: &mut CheckedDb<'_>, findings: &mut Findings) -> Result<Stored> {
    let is_trusted =
        options.trusts_owners || findings.record_error(install::require_trusted_owner(target.db)).is_some();
    if !(check_access(options, target, findings)? && is_trusted) {
        return Ok(Stored::Unknown);
    }
    if install::version(target.db)?.is_some_and(|version| version < install::VERSION) {
        let problem = Problem::new(
            "the state in the target is that of an earlier pgbraid, so its subscriptions were not checked",
        );
        let hint = "Stop every earlier daemon that writes to this database. pgbraid run then migrates it.";
        findings.warn(problem.hint(hint));
        return Ok(Stored::Outdated);
    }
    Ok(match state::load(target.db, &options.name)? {
        None => Stored::New,
        Some(subscription) if subscription.phase == Phase::Creating => Stored::Unknown,
        Some(subscription) if findings.record_error(continuity::require_live(&subscription)).is_none() => {
            Stored::Unknown
        }
        Some(subscription) => {
            findings.record_error(super::require_same_choices(options, &subscription));
            let rels = rels::load(target.db, &options.name)?;
            Stored::Exists(Box::new(Existing::new(subscription, rels)))
        }
    })
}
