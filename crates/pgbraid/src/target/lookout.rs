//! Watches the target while writers work: for hidden deadlocks, and for changes to its tables.

use pgbraid_core::catalog::TargetTable;
use pgbraid_core::sql::{TableName, array};

use super::catalog;
use crate::db::Db;
use crate::error::Result;

pub struct Lookout {
    pub db: Db,
    watched: hashbrown::HashMap<TableName, TargetTable>,
}

impl Lookout {
    pub fn new(db: Db) -> Self {
        Self { db, watched: hashbrown::HashMap::new() }
    }

    /// Whether the backend `pid` waits for one of `others`, directly or through sessions that are not ours.
    pub fn waits_for(&mut self, pid: i32, others: &[i32]) -> Result<bool> {
        let sql = "WITH RECURSIVE blocker(pid) AS (
                       SELECT unnest(pg_blocking_pids($1::int)) UNION SELECT unnest(pg_blocking_pids(pid)) FROM blocker)
                   SELECT FROM blocker WHERE pid = ANY ($2::int[]) LIMIT 1";
        Ok(!self.db.query(sql, &[&pid.to_string(), &array(others)])?.is_empty())
    }

    /// Remembers the description that a table was bound with.
    pub fn watch(&mut self, name: TableName, table: TargetTable) {
        self.watched.insert(name, table);
    }

    /// A table that no longer is as it was bound: it has a new trigger or index, say.
    pub fn changed_table(&mut self) -> Result<Option<TableName>> {
        let names: Vec<&TableName> = self.watched.keys().collect();
        let now = catalog::describe(&mut self.db, &names)?;
        Ok(names.into_iter().zip(now).find(|(name, now)| now.as_ref() != self.watched.get(*name)).map(|(name, _)| name.clone()))
    }
}
