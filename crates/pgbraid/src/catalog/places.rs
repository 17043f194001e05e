//! Reads the name and the parent of every table, on either server. It locks no table.

use pgbraid_core::drift::Place;
use pgbraid_core::text::array;

use crate::pg::{Db, Result};

/// No table counts as subscribed.
pub fn all(db: &mut Db) -> Result<Vec<Place>> {
    let sql = "SELECT json_build_array(c.oid::int8, ARRAY[nspname, relname],
                          CASE WHEN relispartition THEN (SELECT inhparent::int8 FROM pg_inherits WHERE inhrelid = c.oid) END,
                          relkind = 'p', relkind = 'r' AND relpersistence = 'u', false)
               FROM pg_class c JOIN pg_namespace n ON n.oid = relnamespace
               WHERE c.oid >= 16384 AND relkind IN ('r', 'p') AND relpersistence <> 't' AND nspname <> 'pgbraid'
               ORDER BY c.oid";
    db.column(sql, &[])
}

/// Those of the source's unpublished tables that are likely to be published again. That is so for an unlogged table,
/// for any table that exists and is among `awaited`, and for one of those that an open transaction is creating.
pub fn expected_back(db: &mut Db, unpublished: &[u32], awaited: &[u32]) -> Result<Vec<u32>> {
    let sql = "SELECT oid::int8 FROM pg_class WHERE oid = ANY ($1::oid[]) AND (relpersistence = 'u' OR oid = ANY ($2::oid[]))
               UNION SELECT relation::int8 FROM pg_locks WHERE relation = ANY ($2::oid[])
                     AND database = (SELECT oid FROM pg_database WHERE datname = current_database())";
    db.column(sql, &[&array(unpublished), &array(awaited)])
}

/// Whether a transaction has a lock on the table, as one does that has written to it and is not visible yet.
pub fn is_locked(db: &mut Db, oid: u32) -> Result<bool> {
    Ok(!expected_back(db, &[], &[oid])?.is_empty())
}
