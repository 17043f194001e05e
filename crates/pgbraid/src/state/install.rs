//! Creates and drops the schema `pgbraid`, and checks its version and its owners.

use pgbraid_core::Problem;
use serde::Deserialize;

use super::migrate;
use crate::pg::{Db, Kind, Lock, Result, sqlstate};
use crate::privilege;

/// The version that this binary reads and writes.
pub const VERSION: u32 = 2;
const FUNCTIONS: &str = include_str!("functions.sql");

/// A role that owns something in the schema, and lacks the connected role's privileges.
#[derive(Deserialize)]
struct OtherOwner {
    owner: String,
    /// An object that pgbraid did not make, and that could run the role's code.
    code: Option<String>,
}

fn other_owners(db: &mut Db) -> Result<Vec<OtherOwner>> {
    // Usually there is no other owner. This query finds that out, and is far cheaper to plan than the full one.
    let owners = include_str!("other_owners.sql");
    if db.execute(owners)?.is_empty() {
        return Ok(Vec::new());
    }
    let code = include_str!("foreign_code.sql").replace("{exposure}", &privilege::exposure_sql(false));
    db.rows(&format!("SELECT owner, ({code}) AS code FROM ({owners}) owners"), &[FUNCTIONS])
}

fn would_gain(owner: &str) -> Problem {
    Problem::new(format!("{owner} owns objects of the schema pgbraid, and would gain this role's privileges"))
}

/// The stored version, if there is a state. Refuses a state that would run another role's code when it is read.
pub fn version(db: &mut Db) -> Result<Option<u32>> {
    if let Some(OtherOwner { owner, code: Some(code) }) = other_owners(db)?.first() {
        let problem = would_gain(owner).detail(format!("pgbraid did not make {code}."));
        return Err(Kind::Refused.because(problem.hint(format!("Drop that object, or connect as {owner}."))));
    }
    let sql = "SELECT EXISTS (SELECT FROM pg_class c JOIN pg_namespace n ON n.oid = c.relnamespace \
               WHERE n.nspname = 'pgbraid' AND c.relname = 'version')";
    if !db.value::<bool>(sql, &[])? {
        return Ok(None);
    }
    match db.value("SELECT coalesce(max(version), 0) FROM pgbraid.version", &[])? {
        known @ 1..=VERSION => Ok(Some(known)),
        other => Err(Kind::Refused.because(
            Problem::new(format!(
                "the state in the target has version {other}, and this pgbraid knows only versions 1 to {VERSION}"
            ))
            .detail("Nothing was changed.")
            .hint("Use the newer version of pgbraid that wrote this state."),
        )),
    }
}

/// Whether the state exists. A state of an earlier version is migrated first.
pub fn exists(db: &mut Db) -> Result<bool> {
    match version(db)? {
        None => Ok(false),
        Some(VERSION) => Ok(true),
        Some(_) => migrate::run(db).map(|()| true),
    }
}

/// Refuses a schema whose owner would gain the connected role's privileges through its functions or its stored SQL.
pub fn require_trusted_owner(db: &mut Db) -> Result<()> {
    let Some(OtherOwner { owner, .. }) = other_owners(db)?.into_iter().next() else { return Ok(()) };
    let hint = format!("Connect to the target as {owner}, or pass --trust-table-owners.");
    Err(Kind::Refused.because(would_gain(&owner).hint(hint)))
}

/// Creates the schema unless it exists. Call it in a transaction.
pub fn ensure(db: &mut Db) -> Result<()> {
    Lock::StateSchema.take_for_transaction(db)?;
    if exists(db)? {
        return Ok(());
    }
    let tables = format!("{} INSERT INTO pgbraid.version VALUES ({VERSION})", include_str!("schema.sql"));
    let created = ensure_namespace(db).and_then(|()| db.execute(&tables)).and_then(|_| complete(db));
    created.map_err(|error| {
        let hint = "Grant the role CREATE on the target database, or create a schema pgbraid that it owns.";
        error.context("cannot create the schema pgbraid").map(|problem| problem.hint(hint))
    })
}

/// Adds the functions, triggers and privileges to the tables that this transaction has created or migrated.
pub fn complete(db: &mut Db) -> Result<()> {
    let functions = FUNCTIONS.replace("{exposure}", &privilege::exposure_sql(false));
    db.execute(&functions.replace("{trusted_exposure}", &privilege::trusted_exposure_sql()))?;
    revoke_default_privileges(db, Objects::New)
}

#[derive(PartialEq, Eq)]
pub enum Objects {
    /// The objects that this transaction has created.
    New,
    All,
}

/// The state holds row values and decides what pgbraid runs, so only an explicit grant may give access to it.
pub fn revoke_default_privileges(db: &mut Db, objects: Objects) -> Result<()> {
    let sql = include_str!("revoke_defaults.sql").replace("{all}", &(objects == Objects::All).to_string());
    db.execute(&sql).map(drop)
}

/// Creates the schema without the state's tables, for a cutover's fence.
pub fn ensure_namespace(db: &mut Db) -> Result<()> {
    Lock::StateSchema.take_for_transaction(db)?;
    // IF NOT EXISTS would need CREATE on the database even where an administrator has made the schema.
    if db.value("SELECT to_regnamespace('pgbraid') IS NULL", &[])? {
        db.execute("CREATE SCHEMA pgbraid")?;
    }
    Ok(())
}

/// Drops the schema if a fence was its last use, unless the role could not create it again. Call it in a transaction.
pub fn remove_if_empty(db: &mut Db) -> Result<()> {
    Lock::StateSchema.take_for_transaction(db)?;
    let sql = "SELECT has_database_privilege(current_database(), 'CREATE') AND pg_has_role(nspowner, 'USAGE')
               FROM pg_namespace WHERE nspname = 'pgbraid'";
    if !db.value::<bool>(sql, &[])? {
        return Ok(());
    }
    if exists(db)? { remove_if_unused(db) } else { drop_unless_needed(db, "DROP SCHEMA pgbraid") }
}

/// Drops the schema once no subscription is left, unless it holds objects of the user's. Call it in a transaction.
pub fn remove_if_unused(db: &mut Db) -> Result<()> {
    Lock::StateSchema.take_for_transaction(db)?;
    if db.value("SELECT EXISTS (SELECT FROM pgbraid.subscription)", &[])? {
        return Ok(());
    }
    let drop_all =
        "DROP TABLE pgbraid.version, pgbraid.subscription, pgbraid.progress, pgbraid.blocked, pgbraid.member,
                               pgbraid.schema_step, pgbraid.conflict, pgbraid.prepared, pgbraid.witness,
                               pgbraid.status, pgbraid.overtaken,
                               pgbraid.shape, pgbraid.ddl, pgbraid.carried;
                    DROP FUNCTION pgbraid.miscount, pgbraid.record, pgbraid.refuse_value, pgbraid.fingerprint,
                                  pgbraid.require_unchanged, pgbraid.refuse_writer, pgbraid.refuse_filter, pgbraid.hide_values;
                    DROP SCHEMA pgbraid";
    drop_unless_needed(db, drop_all)
}

fn drop_unless_needed(db: &mut Db, sql: &str) -> Result<()> {
    let needed = [sqlstate::DEPENDENT_OBJECTS_STILL_EXIST, sqlstate::INSUFFICIENT_PRIVILEGE];
    match db.execute(&format!("SAVEPOINT unused; {sql}")) {
        Err(error) if needed.iter().any(|code| error.has_code(code)) => {
            db.execute("ROLLBACK TO unused").map(drop)
        }
        outcome => outcome.map(drop),
    }
}
