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
struct AllTablesPublication {
    name: String,
    /// The options, as written in `WITH (...)`.
    options: String,
}

#[derive(Deserialize)]
struct SlotReader {
    slot: String,
    /// The reader's START_REPLICATION command, if it is connected and this role may see the command.
    command: Option<String>,
}

impl SlotReader {
    /// `None` if the command is unknown. A built-in subscription never asks for logical messages. pgbraid always does,
    /// and it ignores changes to the state.
    fn is_builtin_reader_of(&self, publications: &[AllTablesPublication]) -> Option<bool> {
        let command = self.command.as_ref()?;
        let reads = |it: &AllTablesPublication| command.contains(&ident(&it.name).replace('\'', "''"));
        Some(!command.contains(", messages 'true'") && publications.iter().any(reads))
    }
}

/// A problem, if a slot that is not among `own_slots` may send the state's tables to a built-in subscription.
pub fn find_reader(db: &mut Db, own_slots: &[String]) -> Result<Option<Problem>> {
    let hint =
        "If those subscribers have the tables of the schema pgbraid, or ignore them, pass --publish-state.";
    let found = find(db, |reader, is_builtin| is_builtin.unwrap_or(!own_slots.contains(&reader.slot)))?;
    Ok(found.map(|problem| problem.hint(hint)))
}

/// A warning, if a built-in subscription that is created later would receive the state's tables.
pub fn find_publication(db: &mut Db) -> Result<Option<Problem>> {
    let sql = "SELECT quote_ident(pubname) FROM pg_publication
               WHERE puballtables AND starts_with(obj_description(oid, 'pg_publication'), 'Kept by pgbraid ') IS NOT TRUE ORDER BY 1";
    let names: Vec<String> = db.column(sql, &[])?;
    if names.is_empty() {
        return Ok(None);
    }
    let names = list(names);
    let message =
        format!("the target's publication {names} is FOR ALL TABLES, and so holds pgbraid's own tables");
    let hint =
        "Give a built-in subscription a publication FOR TABLES IN SCHEMA, or one that lists the tables.";
    Ok(Some(Problem::new(message).hint(hint)))
}

/// The check before a migration. The tables are published already, so only a subscription that is streaming counts.
pub fn require_no_builtin_reader(db: &mut Db) -> Result<()> {
    let hint = "Or disable that subscription. After the migration, add the new columns to the subscriber's tables in the schema pgbraid.";
    let found = find(db, |_, is_builtin| is_builtin == Some(true))?;
    found.map_or(Ok(()), |problem| Err(Kind::Refused.because(problem.hint(hint))))
}

fn find(db: &mut Db, is_at_risk: impl Fn(&SlotReader, Option<bool>) -> bool) -> Result<Option<Problem>> {
    let sql = "SELECT pubname AS name, concat_ws(', ',
                        format('publish = %L', concat_ws(', ', CASE WHEN pubinsert THEN 'insert' END, CASE WHEN pubupdate THEN 'update' END,
                                               CASE WHEN pubdelete THEN 'delete' END, CASE WHEN pubtruncate THEN 'truncate' END)),
                        'publish_via_partition_root = ' || pubviaroot,
                        CASE WHEN to_jsonb(p) ->> 'pubgencols' = 's' THEN 'publish_generated_columns = stored' END) AS options
               FROM pg_publication p WHERE puballtables ORDER BY 1";
    let publications: Vec<AllTablesPublication> = db.rows(sql, &[])?;
    let sql = "SELECT slot_name AS slot, CASE WHEN query LIKE 'START_REPLICATION%)' THEN query END AS command
               FROM pg_replication_slots LEFT JOIN pg_stat_activity ON pid = active_pid
               WHERE database = current_database() AND plugin = 'pgoutput' AND NOT temporary AND slot_name !~ '^pgbraid($|_)' ORDER BY 1";
    let mut readers: Vec<SlotReader> = if publications.is_empty() { Vec::new() } else { db.rows(sql, &[])? };
    readers.retain(|reader| is_at_risk(reader, reader.is_builtin_reader_of(&publications)));
    if readers.is_empty() {
        return Ok(None);
    }
    let mut problem = Problem::new(format!(
        "the target's publication {} would send pgbraid's own tables to slot {}",
        list(publications.iter().map(|it| ident(&it.name))),
        list(readers.iter().map(|reader| ident(&reader.slot))),
    ))
    .detail(
        "The publication is FOR ALL TABLES, and a built-in subscription stops when it receives a table \
         that the subscriber does not have.",
    )
    .hint("To publish all but those tables, run this on the target:");
    let objects = publication_objects(db)?;
    for AllTablesPublication { name, options } in &publications {
        let name = ident(name);
        problem = problem.run(format!(
            "BEGIN; DROP PUBLICATION {name}; CREATE PUBLICATION {name} {objects} WITH ({options}); COMMIT;"
        ));
    }
    Ok(Some(problem))
}

/// The clause of `CREATE PUBLICATION` for everything outside the schema `pgbraid`. PostgreSQL 14 can only list tables.
fn publication_objects(db: &mut Db) -> Result<String> {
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
