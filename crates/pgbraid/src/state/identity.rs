//! Gives `REPLICA IDENTITY FULL` to published tables that have no key, and puts their identity back afterwards.
//!
//! An empty type `pgbraid.keyless_OID` marks each such table. It is created in the same transaction, and any role can
//! see it. Under `--follow-schema` the source's event triggers make the same marks, and the target repeats them.

use pgbraid_core::Problem;
use pgbraid_core::ddl::IdentityChange;
use pgbraid_core::text::{TableName, literal};
use serde::Deserialize;

use super::install;
use crate::catalog::publication;
use crate::pg::{Db, Result, SHORT_LOCK_WAIT};

/// A role that may not create the mark still sets the identity, which then stays.
pub fn set_full(db: &mut Db, table: &TableName) -> Result<()> {
    db.execute(&format!("{SHORT_LOCK_WAIT}; {}", full(table))).map(drop)
}

/// Repeats on the target what the source's event trigger has done, which keeps the two schemas equal.
pub fn follow(db: &mut Db, table: &TableName, change: IdentityChange) -> Result<()> {
    let name = literal(&table.to_string());
    let unmark = format!(
        "BEGIN EXECUTE coalesce('DROP TYPE ' || to_regtype('pgbraid.keyless_' || {name}::regclass::oid), ''); END"
    );
    let unmark = format!("DO {}", literal(&unmark));
    let sql = match change {
        IdentityChange::Full => full(table),
        IdentityChange::Default => format!("{unmark}; ALTER TABLE ONLY {table} REPLICA IDENTITY DEFAULT"),
        IdentityChange::Chosen => unmark,
    };
    // Apply does not need the identity, so an error is no reason to block.
    db.attempt(|db| db.execute(&sql)).map(drop)
}

fn full(table: &TableName) -> String {
    let block = format!(
        "BEGIN
           CREATE SCHEMA IF NOT EXISTS pgbraid;
           EXECUTE coalesce((SELECT format('CREATE TYPE pgbraid.keyless_%s AS ENUM ()', oid) FROM pg_class
                             WHERE oid = {}::regclass AND relreplident IN ('d', 'i')), '');
         EXCEPTION WHEN insufficient_privilege OR duplicate_object OR unique_violation THEN NULL;
         END",
        literal(&table.to_string())
    );
    format!("DO {}; ALTER TABLE ONLY {table} REPLICA IDENTITY FULL", literal(&block))
}

#[derive(Deserialize)]
struct Mark {
    name: String,
    /// The table, if its identity is to be put back. One that the user has published since needs it for good.
    table: Option<TableName>,
}

/// Puts back the identities that no publication of pgbraid needs any more. A failure is only logged.
pub fn restore(db: &mut Db) -> Result<()> {
    let sql = "SELECT t.oid::regtype::text AS name, CASE WHEN relreplident = 'f' AND published IS NULL THEN ARRAY[nspname, relname] END AS table
               FROM pg_type t LEFT JOIN pg_class c ON c.oid = substring(typname FROM '^keyless_(\\d+)$')::oid LEFT JOIN pg_namespace n ON n.oid = relnamespace
               LEFT JOIN (SELECT schemaname, tablename, bool_or(starts_with(obj_description(oid, 'pg_publication'), $1) IS TRUE)
                          FROM pg_publication_tables JOIN pg_publication USING (pubname) GROUP BY 1, 2) published(schema, name, is_ours)
                 ON (schema, published.name) = (nspname, relname)
               WHERE typnamespace = to_regnamespace('pgbraid') AND typname ~ '^keyless_\\d+$' AND is_ours IS NOT TRUE
                 AND NOT pg_is_in_recovery() AND NOT EXISTS (SELECT FROM pg_event_trigger WHERE starts_with(evtname, '!pgbraid'))";
    let marks: Vec<Mark> = db.rows(sql, &[&publication::own_comment("")])?;
    for Mark { name, table } in &marks {
        let reset = table.as_ref().map(|table| format!("ALTER TABLE ONLY {table} REPLICA IDENTITY DEFAULT;"));
        match db
            .execute(&format!("{SHORT_LOCK_WAIT}; {} DROP TYPE {name}", reset.as_deref().unwrap_or_default()))
        {
            Err(error) if error.code.is_some() => {
                let problem = Problem {
                    hint: Vec::new(),
                    ..*error.context("cannot restore a replica identity").problem
                };
                let problem = problem.hint(format!("Run this on the {}:", db.side()));
                tracing::warn!(
                    "{}",
                    reset.into_iter().chain([format!("DROP TYPE {name};")]).fold(problem, Problem::run)
                );
            }
            outcome => drop(outcome?),
        }
    }
    if marks.is_empty() { Ok(()) } else { db.transaction(install::remove_if_empty) }
}
