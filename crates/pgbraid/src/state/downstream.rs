//! Keeps the state's tables from stopping a built-in subscription to the target.
//!
//! A publication `FOR ALL TABLES` sends every logged table, and a built-in subscription stops at the first
//! change to a table or column that it lacks. PostgreSQL has no way to leave a table out, so pgbraid does not
//! create or alter its tables while such a subscription may read them.

use pgbraid_core::Problem;
use pgbraid_core::text::{ident, join, list};
use serde::Deserialize;

use crate::pg::{Db, Kind, Result};

#[derive(Deserialize)]
struct Publication {
    name: String,
    /// Its options, as for `WITH`.
    options: String,
}

#[derive(Deserialize)]
struct Reader {
    slot: String,
    /// The command that it streams with, if it is connected and this role may see that.
    command: Option<String>,
}

impl Reader {
    /// A built-in subscription never asks for logical messages. pgbraid always does, and passes over the state.
    fn is_builtin_reader_of(&self, publications: &[Publication]) -> Option<bool> {
        let command = self.command.as_ref()?;
        let reads = |it: &Publication| command.contains(&ident(&it.name).replace('\'', "''"));
        Some(!command.contains(", messages 'true'") && publications.iter().any(reads))
    }
}

/// The fault, if a slot that is not among `own_slots` may feed a built-in subscription with the state's tables.
pub fn find_reader(db: &mut Db, own_slots: &[String]) -> Result<Option<Problem>> {
    let hint =
        "If those subscribers have the tables of the schema pgbraid, or ignore them, pass --publish-state.";
    let found = find(db, |reader, is_builtin| is_builtin.unwrap_or(!own_slots.contains(&reader.slot)))?;
    Ok(found.map(|problem| problem.hint(hint)))
}

/// The warning, if a subscription to the target that is created later would get the state's tables.
pub fn find_publication(db: &mut Db) -> Result<Option<Problem>> {
    let names: Vec<String> =
        db.column("SELECT quote_ident(pubname) FROM pg_publication WHERE puballtables ORDER BY 1", &[])?;
    Ok((!names.is_empty()).then(|| {
        Problem::new(format!(
            "the target's publication {} is FOR ALL TABLES, and so holds pgbraid's own tables",
            list(&names)
        ))
        .hint(
            "Give a built-in subscription a publication FOR TABLES IN SCHEMA, or one that lists the tables.",
        )
    }))
}

/// Before a migration. The tables have been published all along, so only a subscription that is seen counts.
pub fn require_no_builtin_reader(db: &mut Db) -> Result<()> {
    let hint = "Or disable that subscription, and give its tables in the schema pgbraid the new columns after the migration.";
    find(db, |_, is_builtin| is_builtin == Some(true))?
        .map_or(Ok(()), |problem| Err(Kind::Refused.because(problem.hint(hint))))
}

fn find(db: &mut Db, is_at_risk: impl Fn(&Reader, Option<bool>) -> bool) -> Result<Option<Problem>> {
    let sql = "SELECT pubname AS name, concat_ws(', ',
                        format('publish = %L', concat_ws(', ', CASE WHEN pubinsert THEN 'insert' END, CASE WHEN pubupdate THEN 'update' END,
                                               CASE WHEN pubdelete THEN 'delete' END, CASE WHEN pubtruncate THEN 'truncate' END)),
                        'publish_via_partition_root = ' || pubviaroot,
                        CASE WHEN to_jsonb(p) ->> 'pubgencols' = 's' THEN 'publish_generated_columns = stored' END) AS options
               FROM pg_publication p WHERE puballtables ORDER BY 1";
    let publications: Vec<Publication> = db.rows(sql, &[])?;
    let sql = "SELECT slot_name AS slot, CASE WHEN query LIKE 'START_REPLICATION%)' THEN query END AS command
               FROM pg_replication_slots LEFT JOIN pg_stat_activity ON pid = active_pid
               WHERE database = current_database() AND plugin = 'pgoutput' AND NOT temporary AND slot_name !~ '^pgbraid($|_)' ORDER BY 1";
    let mut readers: Vec<Reader> = if publications.is_empty() { Vec::new() } else { db.rows(sql, &[])? };
    readers.retain(|reader| is_at_risk(reader, reader.is_builtin_reader_of(&publications)));
    if readers.is_empty() {
        return Ok(None);
    }
    let problem = Problem::new(format!(
        "the target's publication {} would send pgbraid's own tables to slot {}",
        list(publications.iter().map(|it| ident(&it.name))),
        list(readers.iter().map(|reader| ident(&reader.slot))),
    ))
    .detail("It is FOR ALL TABLES, and a built-in subscription stops at a table that it does not have.")
    .hint("To publish all but those tables, run this on the target:");
    let objects = contents(db)?;
    Ok(Some(publications.iter().fold(problem, |problem, Publication { name, options }| {
        let name = ident(name);
        problem.run(format!(
            "BEGIN; DROP PUBLICATION {name}; CREATE PUBLICATION {name} {objects} WITH ({options}); COMMIT;"
        ))
    })))
}

/// The clause of `CREATE PUBLICATION` for all but the schema `pgbraid`. PostgreSQL 14 can only list tables.
fn contents(db: &mut Db) -> Result<String> {
    let ours = r"nspname NOT IN ('pgbraid', 'information_schema') AND nspname NOT LIKE 'pg\_%'";
    let (keyword, sql) = match db.version() >= 150_000 {
        true => ("FOR TABLES IN SCHEMA", format!("SELECT quote_ident(nspname) FROM pg_namespace WHERE {ours} ORDER BY 1")),
        false => (
            "FOR TABLE",
            format!(
                "SELECT c.oid::regclass::text FROM pg_class c JOIN pg_namespace n ON n.oid = relnamespace
                 WHERE {ours} AND relkind IN ('r', 'p') AND relpersistence = 'p' AND NOT relispartition ORDER BY 1"
            ),
        ),
    };
    let names: Vec<String> = db.column(&sql, &[])?;
    Ok(if names.is_empty() { String::new() } else { format!("{keyword} {}", join(names)) })
}
