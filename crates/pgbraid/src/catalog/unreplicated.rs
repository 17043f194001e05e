//! Finds the source's data that logical decoding never sends.

use pgbraid_core::text::TableName;
use serde::Deserialize;

use crate::pg::{Db, Result};

#[derive(Deserialize)]
pub struct Unreplicated {
    pub unlogged: Vec<TableName>,
    pub materialized: Vec<TableName>,
    pub has_large_objects: bool,
}

pub fn find(source: &mut Db) -> Result<Unreplicated> {
    let sql = "WITH unsent AS (
                   SELECT c.oid, c.relkind, json_build_object('schema', n.nspname, 'table', c.relname) AS name
                   FROM pg_class c JOIN pg_namespace n ON n.oid = c.relnamespace
                   WHERE n.nspname <> 'pgbraid' AND (c.relkind = 'm' OR (c.relkind = 'r' AND c.relpersistence = 'u'))
               )
               SELECT ARRAY(SELECT name FROM unsent WHERE relkind = 'r' ORDER BY oid) AS unlogged,
                      ARRAY(SELECT name FROM unsent WHERE relkind = 'm' ORDER BY oid) AS materialized,
                      EXISTS (SELECT FROM pg_largeobject_metadata) AS has_large_objects";
    source.row(sql, &[])?.ok_or_else(|| source.unexpected("no row"))
}
