//! Stops all writes to a set of tables at one moment, with no more than their owner's privileges.
//!
//! Each table gets a statement trigger, one by one and while the fence is still open. The trigger takes
//! a shared lock until its transaction ends, and then reads the gate. Closing takes that one lock
//! exclusively, so it waits for every transaction that has written, however many tables there are.
//! The gate is a sequence, because a transaction with an old snapshot would not see a changed row.

use std::time::Instant;

use hashbrown::HashSet;
use pgbraid_core::Problem;
use pgbraid_core::cutover::{Gate, predecessor};
use pgbraid_core::schema::FENCE_PREFIX;
use pgbraid_core::text::{TableName, array, ident, literal};
use pgbraid_pq::Interrupt;
use serde::Deserialize;

use super::locks::{self, LockHolders};
use crate::catalog::fences::{Fence, LABEL, find};
use crate::pg::{Db, Result};
use crate::state::Subscription;
use crate::state::install::{self, Objects};

/// Closing the gate flushes what came before it.
const NO_FLUSH: &str = "SET LOCAL synchronous_commit = off";

/// A table that needs a trigger.
#[derive(Debug, Deserialize)]
pub struct Relative {
    pub oid: u32,
    pub name: TableName,
    is_foreign: bool,
    pub is_partitioned: bool,
    /// Whether it is one of the given tables or a partition of one, and not just above one.
    pub is_published: bool,
    pub is_owned: bool,
    pub may_reach: bool,
    /// Those that are not generated.
    pub columns: Vec<String>,
}

pub fn family(db: &mut Db, tables: &[u32]) -> Result<Vec<Relative>> {
    db.rows(include_str!("family.sql"), &[&array(tables)])
}

/// What tells a database from all others but its standbys.
pub fn whereabouts(db: &mut Db) -> Result<String> {
    let sql = "SELECT format('Hands over to database %s of cluster %s', oid, system_identifier)
               FROM pg_database, pg_control_system() WHERE datname = current_database()";
    db.value(sql, &[])
}

/// The fault if a subscription's tables on the target are behind a fence that its cutover would not open.
pub fn in_the_way(target: &mut Db, subscription: &Subscription) -> Result<Option<Problem>> {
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
        .hint("If that cutover was cut short, run it again, or with --abort.")
        .hint("If it has finished, pgbraid drop and then cutover --abort in its direction remove the fence.")
    }))
}

impl Fence {
    /// Finds it, or makes it: open, and on no table yet.
    pub fn ensure(db: &mut Db, name: &str, token: &str, target: &str) -> Result<Self> {
        if let Some(fence) = find(db, name, token)? {
            return Ok(fence);
        }
        let fence = Self { token: token.into(), gate: Gate::Open, oid: 0, target: None };
        let (gate, function) = (fence.sequence(), fence.function());
        let body = include_str!("fence.sql")
            .replace("{name}", &literal(name))
            .replace("{lock}", &locks::key(&fence.lock()))
            .replace("{gate}", &literal(&gate.to_string()));
        db.transaction(|db| {
            install::ensure_namespace(db)?;
            // As its owner, the function needs no grant to the application and gains nothing from it.
            db.execute(&format!(
                "CREATE SEQUENCE {gate}; {}; COMMENT ON SEQUENCE {gate} IS {}; GRANT SELECT ON SEQUENCE {gate} TO PUBLIC;
                 CREATE FUNCTION {function}() RETURNS trigger LANGUAGE plpgsql
                 SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS {};
                 COMMENT ON FUNCTION {function}() IS {}",
                fence.setting(Gate::Open),
                literal(&format!("{LABEL}{name}")),
                literal(&body), literal(target),
))?;
    install::revoke_default_privileges(db, Objects::New)
        })?;
        find(db, name, token)?.ok_or_else(|| db.unexpected("no fence"))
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

    fn lock(&self) -> String {
        format!("pgbraid fence {}", self.token)
    }

    /// The statement that moves the gate.
    pub fn setting(&self, gate: Gate) -> String {
        format!("SELECT setval('{}', {})", self.sequence().to_string().replace('\'', "''"), gate as i64)
    }

    /// Those of the tables that it does not guard.
    pub fn gaps<'a>(&self, db: &mut Db, tables: &'a [Relative]) -> Result<Vec<&'a Relative>> {
        let sql = "SELECT tgrelid::int8 FROM pg_trigger WHERE tgname = $1 AND tgenabled = 'A'";
        let guarded: HashSet<u32> = db.column(sql, &[&self.trigger()])?.into_iter().collect();
        Ok(tables.iter().filter(|table| !guarded.contains(&table.oid)).collect())
    }

    /// Puts it on the tables. Each waits for its writers so far, so every later one holds the lock.
    pub fn extend(&self, db: &mut Db, tables: &[Relative], interrupt: &Interrupt) -> Result<()> {
        let (trigger, function) = (ident(&self.trigger()), self.function());
        for Relative { oid, name, is_foreign, .. } in self.gaps(db, tables)? {
            // Before 16 a foreign parent takes no trigger for TRUNCATE, which fires those of its children.
            let truncate = if *is_foreign { "" } else { "OR TRUNCATE" };
            let sql = format!(
                "{NO_FLUSH};
                 CREATE OR REPLACE TRIGGER {trigger} BEFORE INSERT OR UPDATE OR DELETE {truncate} ON {name}
                 FOR EACH STATEMENT EXECUTE FUNCTION {function}();
                 ALTER TABLE ONLY {name} ENABLE ALWAYS TRIGGER {trigger}"
            );
            locks::patiently(db, &sql, LockHolders::Writers(*oid, name), interrupt)?;
        }
        Ok(())
    }

    /// Waits for the writers and stops all others. Returns when they began to be held up, unless it was closed before.
    pub fn close(&mut self, db: &mut Db, interrupt: &Interrupt) -> Result<Option<Instant>> {
        if self.gate != Gate::Open {
            // The caller knows that the target has not taken over.
            return self.shift(db, self.gate, Gate::Closed).map(|()| None);
        }
        let lock = self.lock();
        let sql =
            format!("SELECT pg_advisory_xact_lock({}); {}", locks::key(&lock), self.setting(Gate::Closed));
        let since = locks::patiently(db, &sql, LockHolders::Holders(&lock), interrupt)?;
        self.gate = Gate::Closed;
        Ok(Some(since))
    }

    /// Moves the gate, and fails if someone has moved it from where it should be.
    pub fn shift(&mut self, db: &mut Db, from: Gate, to: Gate) -> Result<()> {
        let sql =
            format!("{} WHERE pg_sequence_last_value({}) = {}", self.setting(to), self.oid, from as i64);
        if db.execute(&sql)?.is_empty() {
            return Err(db.unexpected("the fence's gate was moved by someone else"));
        }
        self.gate = to;
        Ok(())
    }

    /// Lets writes through again. It waits for nobody.
    pub fn open(&mut self, db: &mut Db) -> Result<()> {
        db.execute(&self.setting(Gate::Open))?;
        self.gate = Gate::Open;
        Ok(())
    }

    /// Removes an open fence. Each trigger needs its table to itself for a moment, so readers can hold that up.
    pub fn remove(&self, db: &mut Db, give_up: &Interrupt) -> Result<()> {
        assert_eq!(self.gate, Gate::Open, "a fence is opened at once, and not table by table");
        let sql = "SELECT c.oid::int8, n.nspname AS schema, c.relname AS table
                   FROM pg_trigger JOIN pg_class c ON c.oid = tgrelid JOIN pg_namespace n ON n.oid = c.relnamespace
                   WHERE tgname = $1 ORDER BY 1";
        #[derive(Deserialize)]
        struct Guarded {
            oid: u32,
            #[serde(flatten)]
            name: TableName,
        }
        for Guarded { oid, name } in db.rows(sql, &[&self.trigger()])? {
            let sql = format!("{NO_FLUSH}; DROP TRIGGER IF EXISTS {} ON {name}", ident(&self.trigger()));
            locks::patiently(db, &sql, LockHolders::Users(oid, &name), give_up)?;
        }
        let gate = self.sequence();
        let sql = format!("DROP FUNCTION IF EXISTS {}; DROP SEQUENCE {gate}", self.function());
        locks::patiently(db, &sql, LockHolders::Users(self.oid, &gate), give_up)?;
        db.transaction(install::remove_if_empty)
    }
}
