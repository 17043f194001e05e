//! The fence, which stops all writes to a set of tables at one moment, and needs only the privileges of their owner.
//!
//! Each table gets a statement trigger, one by one and while the fence is still open. The trigger takes a shared
//! advisory lock until its transaction ends, and then reads the *gate*, which says whether writes are allowed. Closing
//! the fence takes that one lock exclusively, so it waits for every transaction that has written, however many tables
//! there are. The gate is a sequence, because a transaction with an old snapshot would not see a changed row.

use std::time::Instant;

use hashbrown::HashSet;
use pgbraid_core::Problem;
use pgbraid_core::cutover::{Gate, predecessor};
use pgbraid_core::schema::FENCE_PREFIX;
use pgbraid_core::text::{TableName, array, ident, literal};
use pgbraid_pq::Interrupt;
use serde::Deserialize;

use super::locks::{self, LockHolders};
use crate::catalog::expand;
use crate::catalog::fences::{Fence, LABEL, find};
use crate::pg::{Db, Lock, Result, sqlstate};
use crate::state::Subscription;
use crate::state::install::{self, Objects};

/// The commit that closes the fence flushes these commits too.
const NO_FLUSH: &str = "SET LOCAL synchronous_commit = off";

/// A table that needs a trigger.
#[derive(Debug, Deserialize)]
pub struct FencedTable {
    pub oid: u32,
    pub name: TableName,
    is_foreign: bool,
    pub is_partitioned: bool,
    /// False if the table is only an ancestor of a published table.
    pub is_published: bool,
    pub is_owned: bool,
    /// Whether the role has USAGE on the table's schema.
    pub may_reach: bool,
    /// The columns that are not generated.
    pub columns: Vec<String>,
}

pub fn tables(db: &mut Db, published: &[u32]) -> Result<Vec<FencedTable>> {
    db.rows(&expand(include_str!("fenced_tables.sql"), db), &[&array(published)])
}

/// A text that tells the database from all others except its standbys. It is stored as the fence function's comment.
pub fn database_identity(db: &mut Db) -> Result<String> {
    let sql = "SELECT format('Hands over to database %s of cluster %s', oid, system_identifier)
               FROM pg_database, pg_control_system() WHERE datname = current_database()";
    db.value(sql, &[])
}

/// The error if the subscription's tables on the target have a closed fence that this cutover would not open.
pub fn other_on_target(target: &mut Db, subscription: &Subscription) -> Result<Option<Problem>> {
    let sql = "WITH gate AS MATERIALIZED (
                   SELECT DISTINCT g.oid FROM pgbraid.member JOIN pg_namespace n ON nspname = schema_name
                   JOIN pg_class c ON (c.relnamespace, c.relname) = (n.oid, table_name)
                   JOIN pg_trigger ON tgrelid = c.oid AND starts_with(tgname, $2) AND tgenabled = 'A' AND tgname <> $2 || $3
                   JOIN pg_class g ON g.relname = ('gate_' || substr(tgname, length($2) + 1))::name
                        AND g.relnamespace = 'pgbraid'::regnamespace AND g.relkind = 'S'
                   WHERE subscription = $1)
               SELECT substr(obj_description(oid, 'pg_class'), length($4) + 1) FROM gate
               WHERE pg_sequence_last_value(oid) IS DISTINCT FROM 1";
    let (prefix, own) = (format!("pgbraid_{FENCE_PREFIX}"), predecessor(&subscription.token));
    let names: Vec<String> = target.column(sql, &[&subscription.name, &prefix, &own, LABEL])?;
    Ok(names.first().map(|name| {
        Problem::new(format!(
            "the target refuses writes: another cutover, of subscription \"{name}\", has fenced it"
        ))
        .hint("If that cutover was interrupted, run it again, or run it with --abort.")
        .hint(
            "If that cutover has finished, remove its fence: run pgbraid drop and then pgbraid cutover \
             --abort, both with the --source and --target of that cutover.",
        )
    }))
}

impl Fence {
    /// Finds the fence, or creates it. A new fence is open, and is on no table yet.
    pub fn ensure(db: &mut Db, name: &str, token: &str, target: &str) -> Result<Self> {
        if let Some(fence) = find(db, name, token)? {
            return Ok(fence);
        }
        let fence = Self { token: token.into(), gate: Gate::Open, oid: 0, target: None };
        let (gate, function) = (fence.sequence(), fence.function());
        let body = include_str!("fence.sql")
            .replace("{name}", &literal(name))
            .replace("{lock}", &Lock::Fence(token).key())
            .replace("{gate}", &literal(&gate.to_string()));
        db.transaction(|db| {
            install::ensure_namespace(db)?;
            // SECURITY DEFINER: the application needs no grants, and the function never runs with the application's
            // role.
            db.execute(&format!(
                "CREATE SEQUENCE {gate}; {}; COMMENT ON SEQUENCE {gate} IS {}; GRANT SELECT ON SEQUENCE {gate} TO PUBLIC;
                 CREATE FUNCTION {function}() RETURNS trigger LANGUAGE plpgsql
                 SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS {};
                 COMMENT ON FUNCTION {function}() IS {}",
                fence.setting(Gate::Open),
                literal(&format!("{LABEL}{name}")),
                literal(&body),
                literal(target),
            ))?;
            install::revoke_default_privileges(db, Objects::New)
        })?;
        find(db, name, token)?.ok_or_else(|| db.unexpected("no fence"))
    }

    /// Has the fence put on the tables that are made later: on all of them if `is_whole`, and otherwise on new
    /// partitions. It does nothing if the role may not create the event trigger for that.
    pub fn guard_later_tables(&self, db: &mut Db, is_whole: bool) -> Result<()> {
        let body = include_str!("fence_later.sql")
            .replace("{is_whole}", &is_whole.to_string())
            .replace("{lock}", &Lock::Fence(&self.token).key())
            .replace("{gate}", &literal(&self.sequence().to_string()))
            .replace("{function}", &literal(&self.function().to_string()))
            .replace("{trigger}", &literal(&self.trigger()));
        let (function, trigger) = (self.later_function(), ident(&self.trigger()));
        let sql = format!(
            "{NO_FLUSH}; DROP FUNCTION IF EXISTS {function} CASCADE;
             CREATE FUNCTION {function}() RETURNS event_trigger LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS {};
             CREATE EVENT TRIGGER {trigger} ON ddl_command_end
             WHEN TAG IN ('CREATE TABLE', 'CREATE TABLE AS', 'SELECT INTO', 'CREATE SCHEMA', 'ALTER TABLE') EXECUTE FUNCTION {function}();
             ALTER EVENT TRIGGER {trigger} ENABLE ALWAYS",
            literal(&body)
        );
        match db.execute(&sql) {
            Err(error) if error.has_code(sqlstate::INSUFFICIENT_PRIVILEGE) => Ok(()),
            outcome => outcome.map(drop),
        }
    }

    /// Without the event trigger, a row trigger on each partitioned table does that for later partitions, which inherit
    /// it. It locks all partitions at once, so call it only when the fence is closed.
    pub fn guard_later_partitions(&self, db: &mut Db, give_up: &Interrupt) -> Result<()> {
        let sql = "SELECT json_build_array(c.oid::int8, ARRAY[nspname, relname]) FROM pg_trigger JOIN pg_class c ON c.oid = tgrelid
                   JOIN pg_namespace n ON n.oid = relnamespace WHERE tgname = $1 AND relkind = 'p' AND NOT relispartition
                     AND NOT EXISTS (SELECT FROM pg_event_trigger WHERE evtname = $1)
                     AND NOT EXISTS (SELECT FROM pg_trigger WHERE (tgrelid, tgname) = (c.oid, ($1 || '_rows')::name))
                     -- A partition that is left behind has to keep taking writes.
                     AND NOT EXISTS (SELECT FROM pg_partition_tree(c.oid) WHERE relid NOT IN (SELECT tgrelid FROM pg_trigger WHERE tgname = $1))";
        let (trigger, function) = (ident(&format!("{}_rows", self.trigger())), self.function());
        for (oid, name) in db.column::<(u32, TableName)>(sql, &[&self.trigger()])? {
            let sql = format!(
                "CREATE TRIGGER {trigger} AFTER INSERT OR UPDATE OR DELETE ON {name} FOR EACH ROW EXECUTE FUNCTION {function}();
                 ALTER TABLE {name} ENABLE ALWAYS TRIGGER {trigger}"
            );
            locks::execute(db, &sql, LockHolders::Writers(oid, &name), give_up)?;
        }
        Ok(())
    }

    fn later_function(&self) -> TableName {
        TableName::new("pgbraid", format!("{FENCE_PREFIX}{}_later", self.token))
    }

    fn sequence(&self) -> TableName {
        TableName::new("pgbraid", format!("gate_{}", self.token))
    }

    fn function(&self) -> TableName {
        TableName::new("pgbraid", format!("{FENCE_PREFIX}{}", self.token))
    }

    fn trigger(&self) -> String {
        format!("pgbraid_{FENCE_PREFIX}{}", self.token)
    }

    /// The statement that sets the gate.
    pub fn setting(&self, gate: Gate) -> String {
        format!("SELECT setval('{}', {})", self.sequence().to_string().replace('\'', "''"), gate as i64)
    }

    /// Those of `tables` that lack the fence's trigger, or on which it is not always enabled.
    pub fn gaps<'a>(&self, db: &mut Db, tables: &'a [FencedTable]) -> Result<Vec<&'a FencedTable>> {
        let sql = "SELECT tgrelid::int8 FROM pg_trigger WHERE tgname = $1 AND tgenabled = 'A'";
        let guarded: HashSet<u32> = db.column(sql, &[&self.trigger()])?.into_iter().collect();
        Ok(tables.iter().filter(|table| !guarded.contains(&table.oid)).collect())
    }

    /// Adds the trigger to the tables. Creating a trigger waits for the application's transactions that write the
    /// table, so every transaction that is still writing afterwards holds the fence's lock.
    pub fn extend(&self, db: &mut Db, tables: &[FencedTable], interrupt: &Interrupt) -> Result<()> {
        let (trigger, function) = (ident(&self.trigger()), self.function());
        for FencedTable { oid, name, is_foreign, .. } in self.gaps(db, tables)? {
            // Before PostgreSQL 16, a foreign table takes no TRUNCATE trigger. Truncating it fires those of its
            // children.
            let truncate = if *is_foreign { "" } else { "OR TRUNCATE" };
            let sql = format!(
                "{NO_FLUSH};
                 CREATE OR REPLACE TRIGGER {trigger} BEFORE INSERT OR UPDATE OR DELETE {truncate} ON {name}
                 FOR EACH STATEMENT EXECUTE FUNCTION {function}();
                 ALTER TABLE ONLY {name} ENABLE ALWAYS TRIGGER {trigger}"
            );
            locks::execute(db, &sql, LockHolders::Writers(*oid, name), interrupt)?;
        }
        Ok(())
    }

    /// Waits for the transactions that are writing, and refuses all later ones. Returns the time from which writes had
    /// to wait, or `None` if the fence was already closed.
    pub fn close(&mut self, db: &mut Db, interrupt: &Interrupt) -> Result<Option<Instant>> {
        if self.gate != Gate::Open {
            // The caller knows that the target has not taken over.
            return self.shift(db, Gate::Closed).map(|()| None);
        }
        let (lock, closing) = (Lock::Fence(&self.token), self.setting(Gate::Closed));
        let sql = format!("SELECT pg_advisory_xact_lock({}); {closing}", lock.key());
        let since = locks::execute(db, &sql, LockHolders::Fence(lock), interrupt)?;
        self.gate = Gate::Closed;
        Ok(Some(since))
    }

    /// Changes the gate, and fails if another session has changed it.
    pub fn shift(&mut self, db: &mut Db, to: Gate) -> Result<()> {
        let (oid, from) = (self.oid, self.gate as i64);
        let sql = format!("{} WHERE pg_sequence_last_value({oid}) = {from}", self.setting(to));
        if db.execute(&sql)?.is_empty() {
            return Err(db.unexpected("another session changed the state of the fence"));
        }
        self.gate = to;
        Ok(())
    }

    /// Allows writes again. This waits for no lock.
    pub fn open(&mut self, db: &mut Db) -> Result<()> {
        db.execute(&self.setting(Gate::Open))?;
        self.gate = Gate::Open;
        Ok(())
    }

    /// Removes an open fence. Dropping a trigger needs an exclusive lock on its table, so readers can delay this.
    pub fn remove(&self, db: &mut Db, give_up: &Interrupt) -> Result<()> {
        assert_eq!(self.gate, Gate::Open, "a fence is opened at once, and not table by table");
        db.execute(&format!("{NO_FLUSH}; DROP FUNCTION IF EXISTS {} CASCADE", self.later_function()))?;
        let sql = "SELECT json_build_array(c.oid::int8, ARRAY[n.nspname, c.relname], tgname)
                   FROM pg_trigger JOIN pg_class c ON c.oid = tgrelid JOIN pg_namespace n ON n.oid = c.relnamespace
                   WHERE starts_with(tgname, $1) AND tgparentid = 0 ORDER BY c.oid";
        for (oid, name, trigger) in db.column::<(u32, TableName, String)>(sql, &[&self.trigger()])? {
            let sql = format!("{NO_FLUSH}; DROP TRIGGER IF EXISTS {} ON {name}", ident(&trigger));
            locks::execute(db, &sql, LockHolders::Users(oid, &name), give_up)?;
        }
        let gate = self.sequence();
        let sql = format!("DROP FUNCTION IF EXISTS {}; DROP SEQUENCE {gate}", self.function());
        locks::execute(db, &sql, LockHolders::Users(self.oid, &gate), give_up)?;
        db.transaction(install::remove_if_empty)
    }
}
