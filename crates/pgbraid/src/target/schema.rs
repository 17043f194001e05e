//! The versioned schema that holds every subscription's state.

use pgbraid_core::Problem;

use crate::db::Db;
use crate::error::{Kind, Result};

/// The version that this binary reads and writes.
const VERSION: u32 = 1;
/// Keeps two commands from creating or dropping the schema at once.
const LOCK: &str = "SELECT pg_advisory_xact_lock(hashtextextended('pgbraid schema', 0))";

/// Whether the schema exists. A version that this binary does not know is refused.
pub fn exists(db: &mut Db) -> Result<bool> {
    let sql = "SELECT EXISTS (SELECT FROM pg_class c JOIN pg_namespace n ON n.oid = c.relnamespace \
               WHERE n.nspname = 'pgbraid' AND c.relname = 'version')";
    if !db.value::<bool>(sql, &[])? {
        return Ok(false);
    }
    match db.value("SELECT coalesce(max(version), 0) FROM pgbraid.version", &[])? {
        VERSION => Ok(true),
        other => Err(Kind::Refused.because(
            Problem::new(format!(
                "the state in the target has version {other}, and this pgbraid knows only version {VERSION}"
            ))
            .detail("Nothing was changed.")
            .hint("Use the newer pgbraid that wrote it."),
        )),
    }
}

/// Refuses a schema whose owner would gain the connected role's privileges through the functions in it.
pub fn require_peer_owner(db: &mut Db) -> Result<()> {
    let sql = "SELECT nspowner::regrole::text FROM pg_namespace
               WHERE nspname = 'pgbraid' AND NOT pg_has_role(nspowner, current_user, 'MEMBER')";
    db.column::<String>(sql, &[])?.first().map_or(Ok(()), |owner| {
        let problem = Problem::new(format!(
            "the schema pgbraid on the target belongs to {owner}, who would gain this role's privileges"
        ))
        .hint(format!("Connect to the target as {owner}, or pass --trust-table-owners."));
        Err(Kind::Refused.because(problem))
    })
}

/// Creates the schema unless it exists. Call it in a transaction.
pub fn ensure(db: &mut Db) -> Result<()> {
    db.execute(LOCK)?;
    if exists(db)? {
        return Ok(());
    }
    ensure_namespace(db).and_then(|()| db.execute(include_str!("schema.sql")).map(drop)).map_err(|error| {
        let hint = "Grant the role CREATE on the target database, or create a schema pgbraid that it owns.";
        error.context("cannot create the schema pgbraid").map(|problem| problem.hint(hint))
    })
}

/// The same without the state's tables, for a cutover's fence.
pub fn ensure_namespace(db: &mut Db) -> Result<()> {
    db.execute(LOCK)?;
    // IF NOT EXISTS would need CREATE on the database even where an administrator has made the schema.
    if db.value("SELECT to_regnamespace('pgbraid') IS NULL", &[])? {
        db.execute("CREATE SCHEMA pgbraid")?;
    }
    Ok(())
}

/// Drops the schema if a fence was its last use, unless the role could not create it again. Call it in a transaction.
pub fn remove_if_empty(db: &mut Db) -> Result<()> {
    db.execute(LOCK)?;
    let sql = "SELECT has_database_privilege(current_database(), 'CREATE') AND pg_has_role(nspowner, 'USAGE')
               FROM pg_namespace WHERE nspname = 'pgbraid'";
    if !db.value::<bool>(sql, &[])? {
        return Ok(());
    }
    if exists(db)? { remove_if_unused(db) } else { drop_unless_needed(db, "DROP SCHEMA pgbraid") }
}

/// Drops the schema once no subscription is left, unless it holds objects of the user's. Call it in a transaction.
pub fn remove_if_unused(db: &mut Db) -> Result<()> {
    db.execute(LOCK)?;
    if db.value("SELECT EXISTS (SELECT FROM pgbraid.subscription)", &[])? {
        return Ok(());
    }
    let drop_all =
        "DROP TABLE pgbraid.version, pgbraid.subscription, pgbraid.progress, pgbraid.blocked, pgbraid.member,
                               pgbraid.schema_step, pgbraid.conflict, pgbraid.prepared, pgbraid.witness,
                               pgbraid.status, pgbraid.overtaken;
                    DROP FUNCTION pgbraid.miscount, pgbraid.record;
                    DROP SCHEMA pgbraid";
    drop_unless_needed(db, drop_all)
}

fn drop_unless_needed(db: &mut Db, sql: &str) -> Result<()> {
    match db.execute(&format!("SAVEPOINT unused; {sql}")) {
        Err(error) if error.has_code("2BP01") || error.has_code("42501") => {
            db.execute("ROLLBACK TO unused").map(drop)
        }
        outcome => outcome.map(drop),
    }
}
