//! Checks that pgbraid's sessions can use replication origins on a server.

use pgbraid_core::Problem;
use pgbraid_core::text::{array, ident, join};
use pgbraid_pq::Interrupt;

use crate::pg::{Db, Kind, Result, Server};
use crate::state::origin::{self, Capacity};

const FUNCTIONS: [&str; 4] = ["create", "oid", "session_setup", "drop"];
/// A node also writes to its WAL what its links have applied, and that must not have an origin.
const GROUP_FUNCTIONS: [&str; 2] = ["session_reset", "session_is_setup"];

/// What the hints for a group call the node that a problem is about.
pub const NODE: &str = "that node";

/// The problems that keep this many sessions from having an origin each. `server` is what their hints call the server.
pub fn shortfalls(db: &mut Db, sessions: usize, server: &str) -> Result<Vec<Problem>> {
    let mut problems = Vec::from_iter(lacks_functions(db, &FUNCTIONS, server)?);
    let Capacity { setting, limit, taken } = origin::capacity(db)?;
    if limit < taken + sessions {
        let free = limit.saturating_sub(taken);
        problems.push(
            Problem::new(format!(
                "pgbraid needs {sessions} replication origins, and {setting} leaves {free}"
            ))
            .hint("Use fewer writers, or raise the setting.")
            .hint(format!("Run this on {server}, then restart it:"))
            .run(format!("ALTER SYSTEM SET {setting} = {};", taken + 2 * sessions)),
        );
    }
    Ok(problems)
}

/// The privilege that a group of three or more nodes needs, and `group alter`, if the role lacks it.
pub fn lacks_group_functions(db: &mut Db) -> Result<Option<Problem>> {
    lacks_functions(db, &GROUP_FUNCTIONS, NODE)
}

fn lacks_functions(db: &mut Db, names: &[&str], server: &str) -> Result<Option<Problem>> {
    let functions: Vec<String> = names.iter().map(|name| format!("pg_replication_origin_{name}")).collect();
    let sql = "SELECT bool_and(has_function_privilege(oid, 'EXECUTE')) FROM pg_proc WHERE proname = ANY ($1::name[])";
    if db.value(sql, &[&array(&functions)])? {
        return Ok(None);
    }
    let problem = Problem::new(
        "pgbraid may not use replication origins, which keep changes from being sent back in a loop",
    )
    .hint(format!("Have a superuser run this on {server}, in the database that pgbraid writes to:"))
    .run(format!("GRANT EXECUTE ON FUNCTION {} TO {};", join(functions), ident(&db.role()?)));
    Ok(Some(problem))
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
