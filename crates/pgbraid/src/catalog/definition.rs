//! Reads the definitions of tables for hints, on either server.

use pgbraid_core::schema::{Definition, Enum, Prerequisite};
use pgbraid_core::text::{TableName, array};

use super::expand;
use crate::pg::{Db, Result};

/// Those of the tables that exist. Printing a definition locks the table, and this does not wait long for that.
pub fn of(db: &mut Db, oids: &[u32]) -> Result<Vec<Definition>> {
    db.transaction(|db| {
        db.execute("SET LOCAL lock_timeout = '500ms'")?;
        db.rows(&expand(include_str!("definition.sql"), db), &[&array(oids)])
    })
}

/// For each of the names, the OID of the relation that has it, and whether that is a partitioned table.
pub fn find(db: &mut Db, names: &[&TableName]) -> Result<Vec<Option<(u32, bool)>>> {
    let sql = "SELECT (SELECT json_build_array(c.oid::int8, relkind = 'p') FROM pg_class c JOIN pg_namespace n ON n.oid = relnamespace
                       WHERE (nspname, relname) = (wanted.schema, wanted.name))
               FROM unnest($1::name[], $2::name[]) wanted(schema, name)";
    db.column(sql, &[&array(names.iter().map(|it| &it.schema)), &array(names.iter().map(|it| &it.table))])
}

/// This database's enums that have the name of one of the table's types.
pub fn enums(db: &mut Db, table: &Definition) -> Result<Vec<Enum>> {
    let sql = "SELECT json_build_array(name, array_agg(enumlabel)) FROM (SELECT DISTINCT unnest($1::text[])) wanted(name)
               JOIN pg_enum ON enumtypid = to_regtype(name) GROUP BY name";
    db.column(sql, &[&array(table.types().map(|it| &it.name))])
}

/// Those prerequisites of the tables that this database lacks.
pub fn lacking(db: &mut Db, tables: &[Definition]) -> Result<Vec<Prerequisite>> {
    let needed: Vec<Prerequisite> = tables.iter().flat_map(Definition::prerequisites).collect();
    let sql = "SELECT DISTINCT kind, name FROM json_to_recordset($1::json) needed(kind text, name text)
               WHERE CASE kind WHEN 'role' THEN to_regrole(name)::oid WHEN 'schema' THEN to_regnamespace(name)::oid
                               ELSE to_regtype(name)::oid END IS NULL";
    db.rows(sql, &[&serde_json::json!(needed).to_string()])
}
