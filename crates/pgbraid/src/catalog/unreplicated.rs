//! Finds the source's data that logical decoding never sends.

use pgbraid_core::text::{TableName, array};
use serde::Deserialize;

use super::expand;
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

/// The user's logged tables that are neither among these nor their partitions, each with its OID.
pub fn unpublished(source: &mut Db, published: &[u32]) -> Result<Vec<(u32, TableName)>> {
    let sql = "WITH RECURSIVE {tree}
               SELECT json_build_array(c.oid::int8, ARRAY[nspname, relname]) FROM pg_class c JOIN pg_namespace n ON n.oid = relnamespace
               WHERE c.oid IN (SELECT oid FROM pg_class WHERE oid >= 16384 AND relkind = 'r' AND relpersistence = 'p'
                               EXCEPT SELECT oid FROM tree
                               EXCEPT SELECT objid FROM pg_depend WHERE classid = 'pg_class'::regclass AND deptype = 'e')
                 AND nspname NOT IN ('pgbraid', 'information_schema')
               ORDER BY c.oid";
    source.column(&expand(sql, source), &[&array(published)])
}
