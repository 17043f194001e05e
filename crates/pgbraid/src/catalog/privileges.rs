//! Reads what the connected role may do with tables and schemas, on either server. It locks no table.

use std::fmt::Display;

use hashbrown::HashMap;
use pgbraid_core::text::array;
use serde::Deserialize;

use crate::pg::{Db, Result};

#[derive(Deserialize)]
pub struct TablePrivileges {
    oid: u32,
    /// Whether the role has USAGE on the table's schema.
    pub may_reach: bool,
    pub may_delete: bool,
    pub may_truncate: bool,
    pub has_row_security: bool,
    pub columns: Vec<ColumnPrivileges>,
}

#[derive(Deserialize)]
pub struct ColumnPrivileges {
    pub name: String,
    /// The declared type as SQL.
    pub declared: String,
    /// Whether the column refuses NULL and has no default.
    pub is_required: bool,
    pub may_select: bool,
    pub may_insert: bool,
    pub may_update: bool,
}

impl TablePrivileges {
    pub fn column(&self, name: &str) -> Option<&ColumnPrivileges> {
        self.columns.iter().find(|column| column.name == name)
    }
}

/// By the table's OID. For an object that is dropped meanwhile the server gives NULL, and the privilege counts as held.
pub fn on_tables(db: &mut Db, oids: impl Iterator<Item = u32>) -> Result<HashMap<u32, TablePrivileges>> {
    let sql = "SELECT c.oid::int8, has_schema_privilege(c.relnamespace, 'USAGE') IS NOT FALSE AS may_reach,
                      has_table_privilege(c.oid, 'DELETE') IS NOT FALSE AS may_delete,
                      has_table_privilege(c.oid, 'TRUNCATE') IS NOT FALSE AS may_truncate,
                      row_security_active(c.oid) AS has_row_security,
                      ARRAY(SELECT to_json(a) FROM (
                          SELECT attname AS name, format_type(atttypid, atttypmod) AS declared,
                                 NOT atthasdef AND attidentity = ''
                                     AND (SELECT (attnotnull OR typnotnull) AND typdefault IS NULL FROM pg_type t WHERE t.oid = atttypid)
                                     AS is_required,
                                 has_column_privilege(c.oid, attnum, 'SELECT') IS NOT FALSE AS may_select,
                                 has_column_privilege(c.oid, attnum, 'INSERT') IS NOT FALSE AS may_insert,
                                 has_column_privilege(c.oid, attnum, 'UPDATE') IS NOT FALSE AS may_update
                          FROM pg_attribute WHERE attrelid = c.oid AND attnum > 0 AND NOT attisdropped) a) AS columns
               FROM pg_class c WHERE c.oid = ANY ($1::oid[])";
    let tables: Vec<TablePrivileges> = db.rows(sql, &[&array(oids)])?;
    Ok(tables.into_iter().map(|table| (table.oid, table)).collect())
}

/// For each of the schemas that exists, whether the role has both USAGE and CREATE on it.
pub fn on_schemas(db: &mut Db, names: impl IntoIterator<Item: Display>) -> Result<HashMap<String, bool>> {
    let sql = "SELECT json_build_array(nspname, has_schema_privilege(oid, 'USAGE') AND has_schema_privilege(oid, 'CREATE'))
               FROM pg_namespace WHERE nspname = ANY ($1::name[])";
    Ok(db.column(sql, &[&array(names)])?.into_iter().collect())
}
