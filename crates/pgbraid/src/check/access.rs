//! What the role may do with the target's tables, and what their columns demand.

use hashbrown::HashMap;
use pgbraid_core::text::array;
use serde::Deserialize;

use super::fit::Pair;
use crate::pg::{Db, Result};

#[derive(Deserialize)]
pub struct Access {
    oid: u32,
    /// Whether the role has USAGE on its schema.
    pub may_reach: bool,
    pub may_delete: bool,
    pub may_truncate: bool,
    pub has_row_security: bool,
    pub columns: Vec<Column>,
}

#[derive(Deserialize)]
pub struct Column {
    pub name: String,
    /// Its declared type as SQL.
    pub declared: String,
    /// Whether it refuses NULL and has no default.
    pub is_required: bool,
    pub may_select: bool,
    pub may_insert: bool,
    pub may_update: bool,
}

impl Access {
    pub fn column(&self, name: &str) -> Option<&Column> {
        self.columns.iter().find(|column| column.name == name)
    }
}

/// By the OID on the target.
pub type Accesses = HashMap<u32, Access>;

/// A privilege on something that is dropped meanwhile is NULL, and counts as held.
pub fn load(target: &mut Db, pairs: &[Pair<'_>]) -> Result<Accesses> {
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
    let tables: Vec<Access> = target.rows(sql, &[&array(pairs.iter().map(|pair| pair.table.oid))])?;
    Ok(tables.into_iter().map(|table| (table.oid, table)).collect())
}
