//! Finds the session on the target that keeps a daemon waiting for a lock.

use pgbraid_core::Problem;
use pgbraid_core::ddl::without_strings;
use pgbraid_core::text::{excerpt, ident};
use serde::{Deserialize, Serialize};

use crate::pg::{Db, Result};

/// A shorter wait for a lock is normal, and is not reported.
const REPORTED_AFTER_SECONDS: &str = "5";

/// The fields are the keys of `lock_wait` in `status --json`. The server hides the state, the query and the age of
/// another role's session, unless the reader is a member of `pg_read_all_stats`.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct LockWait {
    pub seconds: u64,
    pub table: Option<String>,
    /// The blocker has a process id if it is a session, and a GID if it is a prepared transaction.
    pub blocker_pid: Option<i32>,
    pub blocker_gid: Option<String>,
    pub blocker_role: Option<String>,
    pub blocker_application: Option<String>,
    pub blocker_state: Option<String>,
    pub blocker_query: Option<String>,
    /// The age of its transaction.
    pub blocker_seconds: Option<u64>,
}

pub fn find(target: &mut Db, name: &str) -> Result<Option<LockWait>> {
    // The daemon asks every second, and this is far cheaper to plan than the full query.
    let sql = "SELECT EXISTS (SELECT FROM pg_stat_get_activity(NULL)
                              WHERE starts_with(application_name, 'pgbraid ') AND (wait_event_type = 'Lock' OR state IS NULL))";
    if !target.value::<bool>(sql, &[])? {
        return Ok(None);
    }
    let found: Option<LockWait> =
        target.row(include_str!("lock_wait.sql"), &[name, REPORTED_AFTER_SECONDS])?;
    Ok(found.map(LockWait::without_values))
}

/// The session that keeps readers from pgbraid's own tables, for a reader that has given up after `seconds`.
pub fn on_state(target: &mut Db, seconds: u64) -> Result<Option<LockWait>> {
    let sql = "SELECT relation::regclass::text AS table, pid AS blocker_pid, usename AS blocker_role,
                      nullif(application_name, '') AS blocker_application, state AS blocker_state, query AS blocker_query,
                      round(extract(epoch FROM now() - xact_start))::int8 AS blocker_seconds
               FROM pg_locks JOIN pg_stat_activity USING (pid) JOIN pg_class c ON c.oid = relation
               WHERE datname = current_database() AND relnamespace = 'pgbraid'::regnamespace AND mode = 'AccessExclusiveLock'
               ORDER BY granted DESC, xact_start LIMIT 1";
    Ok(target.row::<LockWait>(sql, &[])?.map(|wait| LockWait { seconds, ..wait.without_values() }))
}

impl LockWait {
    fn without_values(self) -> Self {
        let query = self.blocker_query.as_deref().filter(|_| self.blocker_state.is_some());
        Self { blocker_query: query.map(|it| excerpt(&without_strings(it))), ..self }
    }

    /// One line, which stays the same for as long as the wait does.
    pub fn summary(&self) -> String {
        let place = self.table.as_ref().map(|table| format!(" on {table}")).unwrap_or_default();
        let blocker = match (self.blocker_pid, &self.blocker_gid) {
            (Some(pid), _) => format!("process {pid}"),
            (None, gid) => format!("prepared transaction '{}'", gid.as_deref().unwrap_or_default()),
        };
        format!("waiting for a lock{place}, which {blocker} on the target holds")
    }

    pub fn problem(&self) -> Problem {
        let facts = [
            self.blocker_role.as_ref().map(|role| format!("role {}", ident(role))),
            self.blocker_application.as_ref().map(|name| format!("application {}", ident(name))),
            self.blocker_state.clone(),
            self.blocker_seconds.map(|seconds| format!("{seconds} s old")),
        ];
        let facts = facts.into_iter().flatten().collect::<Vec<_>>().join(", ");
        let problem = Problem::new(self.summary())
            .detail(format!("pgbraid has waited for {} s. The holder: {facts}.", self.seconds));
        let Some(pid) = self.blocker_pid else {
            return problem.hint("pgbraid continues when that transaction is committed or rolled back.");
        };
        problem
            .detail(match &self.blocker_query {
                Some(query) => format!("Its last query: {query}"),
                None => "Its query and age are shown only to a member of pg_read_all_stats.".into(),
            })
            .hint(
                "pgbraid continues when that transaction ends. To roll it back now, have a superuser run this on the target:",
            )
            .run(format!("SELECT pg_terminate_backend({pid});"))
    }
}
