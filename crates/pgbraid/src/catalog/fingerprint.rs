//! Cheap tests of whether a server's catalogs may have changed.

use pgbraid_core::text::{array, join};

use super::expand;
use crate::pg::{Db, Result};

/// The catalogs that publications and table descriptions are read from, with the column that is indexed and holds an
/// OID.
const CATALOGS: [(&str, &str); 8] = [
    ("pg_namespace", "oid"),
    ("pg_index", "indexrelid"),
    ("pg_constraint", "oid"),
    ("pg_trigger", "oid"),
    ("pg_attrdef", "oid"),
    ("pg_statistic_ext", "oid"),
    ("pg_proc", "oid"),
    ("pg_type", "oid"),
];
/// Likewise for the catalogs in which every change of a table's shape shows.
const SHAPE_CATALOGS: [(&str, &str); 6] = [
    ("pg_class", "oid"),
    ("pg_attribute", "attrelid"),
    ("pg_inherits", "inhrelid"),
    ("pg_enum", "oid"),
    ("pg_publication", "oid"),
    ("pg_publication_rel", "oid"),
];

/// An expression that changes when a row of one of the tables does.
fn sums(tables: impl Iterator<Item = String>) -> String {
    // This turns `xmin` into a number that can be summed. The difference of two `age()` values does not change with
    // time, and is far cheaper than a cast through text.
    let each = |table| format!("(SELECT (count(*), sum(age(xmin)::int8 - age('3'::xid))) FROM {table})");
    format!("ROW({})::text", join(tables.map(each)))
}

fn users_rows((catalog, oid): &(&str, &str)) -> String {
    format!("{catalog} WHERE {oid} >= 16384")
}

/// A query that is prepared on one connection. Its result changes when a row of a user's object does.
pub struct Fingerprint;

impl Fingerprint {
    /// `more` has further tables to watch, each with an optional `WHERE` clause.
    pub fn prepare(db: &mut Db, more: &[&str]) -> Result<Self> {
        let catalogs = SHAPE_CATALOGS.iter().chain(&CATALOGS).map(users_rows);
        let newer = (db.version() >= 150_000).then_some("pg_publication_namespace");
        let tables = catalogs.chain(
            more.iter()
                .copied()
                .chain(newer)
                .chain(["pg_auth_members WHERE member >= 16384"])
                .map(String::from),
        );
        db.execute(&format!("PREPARE fingerprint AS SELECT {}", sums(tables))).map(|_| Self)
    }

    pub fn read(&self, db: &mut Db) -> Result<Vec<u8>> {
        Ok(db.execute("EXECUTE fingerprint")?.get(0, 0).unwrap_or_default().to_vec())
    }
}

/// A hash that changes when the shape of any table does. It is far cheaper than reading the shapes.
pub fn of_shapes(db: &mut Db) -> Result<i64> {
    db.value(
        &format!(
            r#"SELECT hashtextextended({} COLLATE "C", 0)"#,
            sums(SHAPE_CATALOGS.iter().map(users_rows))
        ),
        &[],
    )
}

/// A hash of the definitions of tables, sequences and these publications. Unlike a [`Fingerprint`], it stays the same
/// when a cutover adds its triggers.
pub fn of_definitions(db: &mut Db, publications: &[String]) -> Result<String> {
    db.value(&expand(include_str!("definitions.sql"), db), &[&array(publications)])
}
