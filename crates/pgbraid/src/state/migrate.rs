//! Migrates the state of an earlier pgbraid to [`VERSION`], in one transaction.

use pgbraid_core::Problem;
use pgbraid_core::text::{ident, list};

use super::install::{self, Objects, VERSION};
use super::{downstream, ownership};
use crate::pg::{Db, Kind, Lock, Result, sqlstate};

/// The statements that lead from version 1 to 2, and so on. They may read only the target.
const MIGRATIONS: [&str; VERSION as usize - 1] = [include_str!("migrations/2.sql")];

pub fn run(db: &mut Db) -> Result<()> {
    let migrated = if db.connection.is_in_transaction() { migrate(db) } else { db.transaction(migrate) };
    migrated.map_err(|error| match error.code.as_deref() {
        Some(sqlstate::READ_ONLY_SQL_TRANSACTION) => {
            let problem = Problem::new("the state in the target is that of an earlier pgbraid");
            Kind::Refused.because(problem.hint("pgbraid run migrates it. This session is read-only."))
        }
        Some(sqlstate::INSUFFICIENT_PRIVILEGE) => error.context("cannot migrate the state").map(|problem| {
            problem
                .detail("Nothing was changed.")
                .hint("Run pgbraid status once as the owner of the tables in the schema pgbraid.")
        }),
        _ => error.context("cannot migrate the state"),
    })
}

fn migrate(db: &mut Db) -> Result<()> {
    db.execute("SET LOCAL lock_timeout = '5s'")?;
    Lock::StateSchema.take_for_transaction(db)?;
    // Another process may have migrated the state while this one waited for the lock.
    let Some(found @ ..VERSION) = install::version(db)? else { return Ok(()) };
    db.query("UPDATE pgbraid.version SET version = $1", &[&VERSION.to_string()])?;
    require_idle(db)?;
    downstream::require_no_builtin_reader(db)?;
    // New functions must have the same owner as the state's tables, whichever role runs the migration.
    let sql = "SELECT pg_get_userbyid(relowner) FROM pg_class WHERE oid = 'pgbraid.version'::regclass";
    let owner: String = db.value(sql, &[])?;
    let role: String = db.value("SELECT current_setting('role')", &[])?;
    db.execute(&format!("SET LOCAL ROLE {}", ident(&owner)))?;
    // A daemon that has lost its lock without noticing must not commit any more.
    db.execute(
        "UPDATE pgbraid.subscription SET epoch = epoch + 1; UPDATE pgbraid.progress SET epoch = epoch + 1",
    )?;
    MIGRATIONS[found as usize - 1..].iter().try_for_each(|sql| db.execute(sql).map(drop))?;
    install::complete(db)?;
    install::revoke_default_privileges(db, Objects::All)?;
    db.query("SELECT set_config('role', $1, true)", &[&role])?;
    tracing::info!("migrating the state from version {found} to {VERSION}");
    Ok(())
}

/// Only an earlier pgbraid can hold a subscription's lock at this point, and the migration would break that daemon.
fn require_idle(db: &mut Db) -> Result<()> {
    let mut running = Vec::new();
    let names: Vec<String> = db.column("SELECT name FROM pgbraid.subscription ORDER BY 1", &[])?;
    for name in names.iter().map(String::as_str).chain([ownership::NODE]) {
        if !Lock::Owner(name).try_take_for_transaction(db)? {
            running.push(name);
        }
    }
    if running.is_empty() {
        return Ok(());
    }
    let problem = Problem::new(format!("an earlier pgbraid is still running {}", list(running))).hint(
        "Stop every earlier daemon that writes to this database. Until then, use that version's commands.",
    );
    Err(Kind::Transient.because(problem))
}
