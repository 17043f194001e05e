//! Every advisory lock that pgbraid takes. Versions of pgbraid find each other by these keys, so they never change.

use pgbraid_core::text::literal;

use super::{Db, Result};

/// Comes before DDL on a user's table. While a request for a lock waits, the application's statements queue behind it.
pub const SHORT_LOCK_WAIT: &str = "SET LOCAL lock_timeout = '1s'";

/// An advisory lock. A `&str` is the name of a subscription.
#[derive(Debug, Clone, Copy)]
pub enum Lock<'a> {
    /// Held by the daemon that runs the subscription.
    Owner(&'a str),
    /// Shared by that daemon's sessions that change the state, so that a successor can end them.
    ControlSessions(&'a str),
    /// Shared by that daemon's sessions that write rows. `lane` is the value of that column in `pgbraid.progress`.
    WriterSessions { subscription: &'a str, lane: &'a str },
    /// Held by a `verify` while it holds apply at an LSN. Without this lock, the daemon ignores the hold.
    Hold(&'a str),
    /// Held by a `verify --repair`.
    Repair(&'a str),
    /// Held on both sides by a `cutover`, and on the target by a `drop`.
    Cutover(&'a str),
    /// Shared by the transactions that have written to a fenced table. The `&str` is the subscription's token.
    Fence(&'a str),
    /// Held while the schema `pgbraid` is created, migrated or dropped.
    StateSchema,
    /// Held while a replication origin is created.
    Origins,
    /// Held by the session that uses the replication origin with this name.
    Origin(&'a str),
    /// Held while a schema's privileges are changed, which two transactions cannot do at once.
    SchemaGrant,
    /// Held while `clone` creates roles and a database.
    Clone,
}

impl Lock<'_> {
    /// The lock's key, as a SQL expression.
    pub fn key(self) -> String {
        let name = match self {
            Self::Owner(subscription) => format!("owner {subscription}"),
            Self::ControlSessions(subscription) => format!("staff {subscription}"),
            Self::WriterSessions { subscription, lane } => format!("{lane} crew {subscription}"),
            Self::Hold(subscription) => format!("hold {subscription}"),
            Self::Repair(subscription) => format!("repair {subscription}"),
            Self::Cutover(subscription) => format!("cutover {subscription}"),
            Self::Fence(token) => format!("fence {token}"),
            Self::StateSchema => "schema".into(),
            Self::Origins => "origins".into(),
            Self::Origin(name) => format!("origin {name}"),
            Self::SchemaGrant => "grant".into(),
            Self::Clone => "clone".into(),
        };
        format!("hashtextextended({}, 0)", literal(&format!("pgbraid {name}")))
    }

    /// The condition for the lock's rows in `pg_locks`, in any database.
    pub fn condition(self) -> String {
        let key = self.key();
        format!("locktype = 'advisory' AND objsubid = 1 AND (classid::int8 << 32 | objid::int8) = {key}")
    }

    /// A `FROM` clause for the rows of `pg_locks` of the other sessions that hold the lock.
    pub fn holders(self) -> String {
        format!(
            "FROM pg_locks WHERE {} AND granted AND pid <> pg_backend_pid()
               AND database = (SELECT oid FROM pg_database WHERE datname = current_database())",
            self.condition()
        )
    }

    pub fn is_held_by_another(self, db: &mut Db) -> Result<bool> {
        db.value(&format!("SELECT EXISTS (SELECT {})", self.holders()), &[])
    }

    /// Takes the lock for the session, unless another session has it.
    pub fn try_take(self, db: &mut Db) -> Result<bool> {
        db.value(&format!("SELECT pg_try_advisory_lock({})", self.key()), &[])
    }

    /// Takes the lock for the transaction, unless another session has it.
    pub fn try_take_for_transaction(self, db: &mut Db) -> Result<bool> {
        db.value(&format!("SELECT pg_try_advisory_xact_lock({})", self.key()), &[])
    }

    /// Waits for the lock, and keeps it until the transaction ends.
    pub fn take_for_transaction(self, db: &mut Db) -> Result<()> {
        self.call(db, "pg_advisory_xact_lock")
    }

    /// Waits for a share of the lock, and keeps it until the session ends.
    pub fn share(self, db: &mut Db) -> Result<()> {
        self.call(db, "pg_advisory_lock_shared")
    }

    pub fn release(self, db: &mut Db) -> Result<()> {
        self.call(db, "pg_advisory_unlock")
    }

    fn call(self, db: &mut Db, function: &str) -> Result<()> {
        db.execute(&format!("SELECT {function}({})", self.key())).map(drop)
    }
}
