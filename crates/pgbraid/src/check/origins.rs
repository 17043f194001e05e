//! Checks that pgbraid's sessions can use replication origins on a server.

use pgbraid_core::Problem;
use pgbraid_core::text::{array, ident, join};
use pgbraid_pq::Interrupt;

use crate::pg::{Db, Kind, Result, Server};
use crate::state::install;

const FUNCTIONS: [&str; 4] = ["create", "oid", "session_setup", "drop"];

/// The problems that keep this many sessions from having an origin each.
pub fn shortfalls(db: &mut Db, sessions: usize) -> Result<Vec<Problem>> {
    let mut problems = Vec::new();
    let functions = FUNCTIONS.map(|name| format!("pg_replication_origin_{name}"));
    let sql = "SELECT bool_and(has_function_privilege(oid, 'EXECUTE')) FROM pg_proc WHERE proname = ANY ($1::name[])";
    if !db.value::<bool>(sql, &[&array(&functions)])? {
        let role = ident(&db.role()?);
        problems.push(
            Problem::new(
                "pgbraid may not use replication origins, which keep changes from being sent back in a loop",
            )
            .hint("Run this as a superuser in the database that it writes to:")
            .run(format!("GRANT EXECUTE ON FUNCTION {} TO {role};", join(functions))),
        );
    }
    let setting =
        if db.version() >= 180_000 { "max_active_replication_origins" } else { "max_replication_slots" };
    let limit: usize = db.value("SELECT current_setting($1)::int", &[setting])?;
    // Do not count the origins of this database's subscriptions: the sessions may be going to use exactly those.
    let others = match install::version(db)?.is_some() {
        true => "WHERE split_part(roname, '_', 2) NOT IN (SELECT token FROM pgbraid.subscription)",
        false => "",
    };
    let taken: usize = db.value(&format!("SELECT count(*) FROM pg_replication_origin {others}"), &[])?;
    if limit < taken + sessions {
        let free = limit.saturating_sub(taken);
        problems.push(
            Problem::new(format!(
                "pgbraid needs {sessions} replication origins, and {setting} leaves {free}"
            ))
            .hint("Use fewer writers, or run this on the server that it writes to, and restart that:")
            .run(format!("ALTER SYSTEM SET {setting} = {};", taken + 2 * sessions)),
        );
    }
    Ok(problems)
}

/// Refuses a pooler, on whose sessions a replication origin would stay after pgbraid has gone.
///
/// A pooler's reset does not remove the origin, so the next client's writes would count as replicated.
pub fn require_own_backends(server: &Server, db: &mut Db, interrupt: &Interrupt) -> Result<()> {
    if !server.reuses_backends(db, interrupt)? {
        return Ok(());
    }
    let problem = Problem::new(format!("the {} is behind a pooler, where pgbraid cannot use replication origins", db.side()))
        .detail("An origin would stay on the pooled session, and the application's writes there would never be replicated.")
        .hint("Under --origin none and in a group, connect to the server directly.");
    Err(Kind::Refused.because(problem))
}
