//! The settings under which pgbraid writes to the target.

use pgbraid_pq::Interrupt;

use crate::db::{Db, Server};
use crate::error::Result;

/// The target, with what was learned about it at the first connection.
#[derive(Clone)]
pub struct Target {
    server: Server,
    /// The `synchronous_commit` of a commit that must be durable.
    pub durable: String,
    /// Whether triggers and foreign keys can be switched off, as they are for a subscription.
    pub is_replica: bool,
    pub role: String,
}

impl Target {
    /// Connects for the first time. `source_system` is the source's system identifier, if known.
    pub fn open(
        server: Server,
        source_system: Option<&str>,
        purpose: &str,
        interrupt: &Interrupt,
    ) -> Result<(Self, Db)> {
        let mut db = server.connect(purpose, interrupt)?;
        // The target's own standbys are waited for if it is set up that way. In the source's own
        // cluster the synchronous standby may be pgbraid, which must not wait for itself.
        let sql = "SELECT CASE WHEN reset_val = 'off' OR system_identifier::text = $1 THEN 'local' ELSE reset_val END \
                   FROM pg_settings, pg_control_system() WHERE name = 'synchronous_commit'";
        let durable = db.value(sql, &[source_system.unwrap_or_default()])?;
        let is_replica = match db.set(&[("session_replication_role", "replica")]) {
            Ok(()) => true,
            Err(error) if error.has_code("42501") => {
                db.value("SELECT current_setting('session_replication_role') = 'replica'", &[])?
            }
            Err(error) => return Err(error),
        };
        let target = Self { server, durable, is_replica, role: db.value("SELECT current_user", &[])? };
        target.prepare(&mut db)?;
        Ok((target, db))
    }

    /// Opens another connection, whose commits are durable.
    pub fn connect(&self, purpose: &str, interrupt: &Interrupt) -> Result<Db> {
        let mut db = self.server.connect(purpose, interrupt)?;
        self.prepare(&mut db)?;
        Ok(db)
    }

    fn prepare(&self, db: &mut Db) -> Result<()> {
        db.set(&[("synchronous_commit", &self.durable)])?;
        if self.is_replica {
            db.execute(
                "SELECT set_config('session_replication_role', 'replica', false) \
                 WHERE current_setting('session_replication_role') <> 'replica'",
            )?;
        }
        // Lets a backend that waits for a lock notice that pgbraid is gone. Not every platform has it.
        match db.set(&[("client_connection_check_interval", "1s")]) {
            Err(error) if error.has_code("22023") => Ok(()),
            outcome => outcome,
        }
    }
}
