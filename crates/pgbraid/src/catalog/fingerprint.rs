//! Cheap tests of whether a server's catalogs may have changed.

use pgbraid_core::text::array;

use super::expand;
use crate::pg::{Db, Result};

/// The catalogs that publications and table descriptions are read from, with the column that is indexed and holds an
/// OID.
const CATALOGS: [(&str, &str); 14] = [
    ("pg_class", "oid"),
    ("pg_attribute", "attrelid"),
    ("pg_namespace", "oid"),
    ("pg_inherits", "inhrelid"),
    ("pg_index", "indexrelid"),
    ("pg_constraint", "oid"),
    ("pg_trigger", "oid"),
    ("pg_attrdef", "oid"),
    ("pg_statistic_ext", "oid"),
    ("pg_proc", "oid"),
    ("pg_type", "oid"),
    ("pg_enum", "oid"),
    ("pg_publication", "oid"),
    ("pg_publication_rel", "oid"),
];

/// A query that is prepared on one connection. Its result changes when a row of a user's object does.
pub struct Fingerprint;

impl Fingerprint {
    /// `more` has further tables to watch, each with an optional `WHERE` clause.
    pub fn prepare(db: &mut Db, more: &[&str]) -> Result<Self> {
        let catalogs = CATALOGS.iter().map(|(name, oid)| format!("{name} WHERE {oid} >= 16384"));
        let newer = (db.version() >= 150_000).then_some("pg_publication_namespace");
        let tables = catalogs.chain(
            more.iter()
                .copied()
                .chain(newer)
                .chain(["pg_auth_members WHERE member >= 16384"])
                .map(String::from),
        );
        // This turns `xmin` into a number that can be summed. The difference of two `age()` values does not change with
        // time, and is far cheaper than a cast through text.
        let sums: Vec<_> = tables
            .map(|table| format!("(SELECT (count(*), sum(age(xmin)::int8 - age('3'::xid))) FROM {table})"))
            .collect();
        db.execute(&format!("PREPARE fingerprint AS SELECT ROW({})::text", sums.join(", "))).map(|_| Self)
    }

    pub fn read(&self, db: &mut Db) -> Result<Vec<u8>> {
        Ok(db.execute("EXECUTE fingerprint")?.get(0, 0).unwrap_or_default().to_vec())
    }
}

/// A hash of the definitions of tables, sequences and these publications. Unlike a [`Fingerprint`], it stays the same
/// when a cutover adds its triggers.
pub fn of_definitions(db: &mut Db, publications: &[String]) -> Result<String> {
    db.value(&expand(include_str!("definitions.sql"), db), &[&array(publications)])
}
