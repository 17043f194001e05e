//! Reads tables under an old snapshot.
//!
//! The planner sees the catalogs as they are now, and a query under the snapshot does not. So a second
//! connection checks, once the table is locked, that no code has been attached since.

use std::sync::{Mutex, PoisonError};

use pgbraid_core::relation::{Access, Exposure, Use};
use pgbraid_core::text::TableName;
use pgbraid_pq::Interrupt;

use crate::pg::{Db, Kind, Result, Server, db};

/// A table or partition to read.
#[derive(Clone, Copy)]
pub struct Scanned<'a> {
    pub oid: u32,
    pub name: &'a TableName,
    pub is_partitioned: bool,
    /// As the snapshot shows it.
    pub exposure: &'a Exposure,
}

impl Scanned<'_> {
    /// Locks the table and its partitions as a query would. It needs only a column's privileges, and runs no code.
    pub fn lock(&self, db: &mut Db) -> Result<()> {
        let Self { oid, name, .. } = self;
        let sql = format!(
            "PREPARE locking AS SELECT FROM ONLY {name}; DEALLOCATE locking; SELECT FROM pg_partition_tree({oid})"
        );
        db.execute(&sql).map(drop)
    }
}

/// What the readers of one server share.
pub struct Scanner {
    server: Server,
    purpose: String,
    trusts_owners: bool,
    usage: Use<'static>,
    interrupt: Interrupt,
    catalog: Mutex<Option<Db>>,
}

impl Scanner {
    pub fn new(server: &Server, purpose: String, trusts_owners: bool, interrupt: &Interrupt) -> Self {
        Self {
            server: server.clone(),
            purpose,
            trusts_owners,
            usage: Use::Scan,
            interrupt: interrupt.clone(),
            catalog: Mutex::default(),
        }
    }

    /// The same for queries that find rows by key.
    pub fn for_look_ups(self) -> Self {
        Self { usage: Use::LookUp, ..self }
    }

    /// Readies a connection for these tables. Call it before it imports the snapshot.
    pub fn prepare<'a>(&self, db: &mut Db, tables: impl Iterator<Item = Scanned<'a>>) -> Result<()> {
        // Under `partition`, the planner would evaluate parts of check constraints.
        db.set(&[("constraint_exclusion", "off")])?;
        let accesses: Vec<Access> =
            tables.filter_map(|table| table.exposure.access(self.usage, self.trusts_owners).ok()).collect();
        super::enable(db, &accesses)
    }

    /// How to query a table that `db` has just locked, or `None` if that takes a new snapshot.
    pub fn access(&self, db: &mut Db, table: Scanned<'_>) -> Result<Option<Access>> {
        let access = match table.exposure.access(self.usage, self.trusts_owners) {
            Ok(access) => access,
            Err(denial) => {
                let (doing, role) = (format!("cannot read {} on the {}", table.name, db.side()), db.role()?);
                return Err(Kind::Blocked.because(denial.explain(doing, db.side(), &role)));
            }
        };
        if access == Access::Guarded && !self.is_still_harmless(table.oid)? {
            return Ok(None);
        }
        if table.exposure.code_for(Use::Scan).next().is_some() {
            load_expressions(db, &access, &table.name.own_rows(table.is_partitioned))?;
        }
        Ok(Some(access))
    }

    fn is_still_harmless(&self, oid: u32) -> Result<bool> {
        let mut catalog = self.catalog.lock().unwrap_or_else(PoisonError::into_inner);
        let mut db =
            catalog.take().map_or_else(|| self.server.connect(&self.purpose, &self.interrupt), Ok)?;
        let now = super::exposures(&mut db, &[oid])?.remove(&oid);
        *catalog = Some(db);
        Ok(now.is_some_and(|now| now.code_for(self.usage).next().is_none()))
    }
}

/// Has the session load a table's index expressions under the database's own `search_path`.
///
/// The planner inlines the SQL functions in them once, and keeps the result. A function that calls another without
/// naming its schema would otherwise fail every query. pgbraid's own queries never run under that path.
pub(super) fn load_expressions(db: &mut Db, access: &Access, rows: &str) -> Result<()> {
    let path = db::SEARCH_PATH;
    let sql = format!(
        "SET LOCAL search_path TO DEFAULT; EXPLAIN SELECT FROM {rows}; SET LOCAL search_path = {path}"
    );
    super::execute(db, access, &sql)
}
