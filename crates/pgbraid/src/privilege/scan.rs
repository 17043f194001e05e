//! Decides how to read a table under an old snapshot without running its owner's code as pgbraid's role.
//!
//! The planner uses the current catalogs, but a query under the snapshot sees the old ones. So, once the table is
//! locked, a second connection checks that no code has been attached since the snapshot.

use parking_lot::Mutex;
use pgbraid_core::relation::{Access, Exposure, Use};
use pgbraid_core::text::TableName;
use pgbraid_pq::Interrupt;

use crate::pg::{Db, Kind, Result, SEARCH_PATH, Server};

/// A table or partition to read.
#[derive(Clone, Copy)]
pub struct Scanned<'a> {
    pub oid: u32,
    pub name: &'a TableName,
    pub is_partitioned: bool,
    /// The exposure under the snapshot.
    pub exposure: &'a Exposure,
}

impl Scanned<'_> {
    /// Locks the table and its partitions as a query would. Unlike LOCK TABLE, this needs only a privilege on one
    /// column. Nothing is planned, so no code runs.
    pub fn lock(&self, db: &mut Db) -> Result<()> {
        let Self { oid, name, .. } = self;
        let sql = format!(
            "PREPARE locking AS SELECT FROM ONLY {name}; DEALLOCATE locking; SELECT FROM pg_partition_tree({oid})"
        );
        db.execute(&sql).map(drop)
    }
}

/// Shared by all connections that read from one server.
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
        let (server, interrupt) = (server.clone(), interrupt.clone());
        Self { server, purpose, trusts_owners, usage: Use::Scan, interrupt, catalog: Mutex::default() }
    }

    /// A scanner for queries that find rows by key.
    pub fn for_look_ups(self) -> Self {
        Self { usage: Use::LookUp, ..self }
    }

    /// Sets a connection up for reading these tables. Call it before the connection imports the snapshot.
    pub fn set_up<'a>(&self, db: &mut Db, tables: impl Iterator<Item = Scanned<'a>>) -> Result<()> {
        // With the default, `partition`, the planner would evaluate parts of check constraints.
        db.set(&[("constraint_exclusion", "off")])?;
        let accesses: Vec<Access> =
            tables.filter_map(|table| table.exposure.access(self.usage, self.trusts_owners).ok()).collect();
        super::enable(db, &accesses)
    }

    /// How to query a table that `db` has just locked, or `None` if a new snapshot is needed.
    pub fn access(&self, db: &mut Db, table: Scanned<'_>) -> Result<Option<Access>> {
        let access = match table.exposure.access(self.usage, self.trusts_owners) {
            Ok(access) => access,
            Err(denial) => {
                let (doing, role) = (format!("cannot read {} on the {}", table.name, db.side()), db.role()?);
                return Err(Kind::Blocked.because(denial.explain(doing, db.side(), &role)));
            }
        };
        if access == Access::Guarded && !self.still_has_no_code(table.oid)? {
            return Ok(None);
        }
        if table.exposure.code_for(Use::Scan).next().is_some() {
            load_expressions(db, &access, &table.name.own_rows(table.is_partitioned))?;
        }
        Ok(Some(access))
    }

    fn still_has_no_code(&self, oid: u32) -> Result<bool> {
        let mut catalog = self.catalog.lock();
        let mut db =
            catalog.take().map_or_else(|| self.server.connect(&self.purpose, &self.interrupt), Ok)?;
        let now = super::exposures(&mut db, &[oid])?.remove(&oid);
        *catalog = Some(db);
        Ok(now.is_some_and(|now| now.code_for(self.usage).next().is_none()))
    }
}

/// Makes the session cache a table's index expressions under the database's own `search_path`.
///
/// The planner inlines the SQL functions in these expressions once, and keeps the result. Under pgbraid's path, a
/// function that calls another without naming its schema would fail every query.
pub fn load_expressions(db: &mut Db, access: &Access, rows: &str) -> Result<()> {
    let sql = format!(
        "SET LOCAL search_path TO DEFAULT; EXPLAIN SELECT FROM {rows}; SET LOCAL search_path = {SEARCH_PATH}"
    );
    super::execute(db, access, &sql)
}
