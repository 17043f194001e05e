//! A session whose statements must succeed.

use std::ops::Deref;
use std::str::FromStr;

use pgbraid_sandbox::Database;

use super::until;

/// A clone is another session. For a statement that may fail, use [`Db::attempt`].
#[derive(Clone)]
pub struct Db(Database);

impl From<Database> for Db {
    fn from(database: Database) -> Self {
        Self(database)
    }
}

impl Deref for Db {
    type Target = Database;

    fn deref(&self) -> &Database {
        &self.0
    }
}

impl Db {
    /// The server's major version. To skip something on an old server, use [`Db::supports`].
    pub fn version(&self) -> u32 {
        self.0.installation.version
    }

    pub fn attempt(&self, sql: &str) -> pgbraid_sandbox::Result<Vec<String>> {
        self.0.rows(sql)
    }

    /// Runs statements as one transaction.
    #[track_caller]
    pub fn run(&self, sql: &str) {
        self.0.run(sql).unwrap();
    }

    /// Runs a text through `psql`, so that each statement is a transaction of its own.
    #[track_caller]
    pub fn script(&self, text: &str) {
        self.0.script(text).unwrap();
    }

    /// The rows of a query, each with its values joined by `|`.
    #[track_caller]
    pub fn rows(&self, sql: &str) -> Vec<String> {
        self.0.rows(sql).unwrap()
    }

    #[track_caller]
    pub fn value<T: FromStr>(&self, sql: &str) -> T {
        self.0.value(sql).unwrap()
    }

    /// The number of rows in whatever follows `FROM`.
    #[track_caller]
    pub fn count(&self, from: &str) -> u64 {
        self.value(&format!("SELECT count(*) FROM {from}"))
    }

    #[track_caller]
    pub fn holds(&self, sql: &str) -> bool {
        self.0.holds(sql).unwrap()
    }

    /// Waits until a query gives true. An error, such as a table that is still to come, counts as false.
    #[track_caller]
    pub fn until(&self, sql: &str) {
        until(sql, || self.0.holds(sql).unwrap_or(false));
    }

    /// Another session, in a transaction that has run `sql`. Dropping it rolls back.
    #[track_caller]
    pub fn begin(&self, sql: &str) -> Self {
        let session = self.clone();
        session.run(&format!("BEGIN; {sql}"));
        session
    }

    /// Makes whoever writes a row that meets the condition wait, until the result is dropped.
    ///
    /// Unlike a trigger, this does not change how pgbraid applies changes to the table.
    #[track_caller]
    pub fn gate(&self, table: &str, condition: &str) -> Self {
        let wait = "pg_advisory_xact_lock_shared(1) IS NOT NULL";
        self.run(&format!("ALTER TABLE {table} ADD CHECK (CASE WHEN {condition} THEN {wait} END)"));
        self.begin("SELECT pg_advisory_xact_lock(1)")
    }

    /// Waits until a session whose `application_name` starts like this is waiting for a lock.
    #[track_caller]
    pub fn await_lock_wait(&self, application: &str) {
        self.until(&format!(
            "SELECT count(*) > 0 FROM pg_stat_activity
             WHERE application_name LIKE '{application}%' AND wait_event_type = 'Lock'"
        ));
    }
}
