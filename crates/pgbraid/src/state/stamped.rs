//! The rows of `pgbraid.stamped`: the tables in which a group records the time of each write.

use hashbrown::HashMap;
use pgbraid_core::tablesync::Published;
use pgbraid_core::text::TableName;
use pgbraid_core::{Lsn, Problem};
use serde::Deserialize;

use crate::pg::{Db, Result};

#[derive(Deserialize)]
pub struct Stamped {
    pub relation: u32,
    pub entries: Vec<u32>,
    /// The group replicates the table's writes from this LSN on.
    pub since: Lsn,
    /// A link into this node still subscribes to a table of this name.
    pub is_linked: bool,
}

impl Stamped {
    /// Whether the table has been published without a break since it was stamped.
    pub fn covers(&self, table: &Published) -> bool {
        table.entries.iter().any(|entry| self.entries.contains(entry))
    }
}

/// Every stamped table, by its OID.
pub fn all(db: &mut Db) -> Result<HashMap<u32, Stamped>> {
    let sql = "SELECT s.*, (relation IN (SELECT c.oid::int8 FROM pgbraid.member m
                                         JOIN pgbraid.subscription u ON u.name = m.subscription AND u.peer IS NOT NULL
                                         JOIN pg_namespace n ON n.nspname = m.schema_name::name
                                         JOIN pg_class c ON (c.relnamespace, c.relname) = (n.oid, m.table_name::name))) AS is_linked
               FROM pgbraid.stamped s";
    Ok(db.rows::<Stamped>(sql, &[])?.into_iter().map(|stamped| (stamped.relation, stamped)).collect())
}

/// The tables whose primary key is no longer the one that their triggers stamp.
pub fn rekeyed(db: &mut Db) -> Result<Vec<TableName>> {
    let sql = "SELECT nspname AS schema, relname AS table
               FROM pgbraid.stamped s JOIN pg_constraint ON (conrelid, contype) = (relation::oid, 'p') AND conkey <> s.key
               JOIN pg_class c ON c.oid = conrelid JOIN pg_namespace n ON n.oid = relnamespace";
    db.rows(sql, &[])
}

pub fn rekeyed_problem(place: &str, name: &TableName) -> Problem {
    Problem::new(format!("{name} on {place} has another primary key than when it was added to the group"))
        .detail("pgbraid records the time of each write under the former key, so an older write could overwrite a newer one.")
        .hint("Restore the former key. Or save the table's rows, drop and create the table on every node, and")
        .hint("insert the rows on one node after pgbraid group wait has returned.")
}
