//! Both servers' catalogs, as the engine sees them.
//!
//! A query for one table takes as long as dozens of tables more, so a backlog that keeps naming new
//! ones has the rest described ahead. DDL comes to the target before the writes that need it, so such
//! a description serves only transactions that had committed when it was read.

use hashbrown::{HashMap, HashSet};
use pgbraid_core::Lsn;
use pgbraid_core::assemble::{Catalog, Unavailable};
use pgbraid_core::catalog::TargetTable;
use pgbraid_core::membership::Member;
use pgbraid_core::pgoutput::Xid;
use pgbraid_core::sql::TableName;

use super::surveyor::Bound;
use crate::context::Both;
use crate::db::PATIENCE;
use crate::error::{Error, Result};
use crate::source::server;
use crate::target::catalog;

/// This many tables in one query cost about as much as another query.
const TABLES_PER_QUERY: usize = 40;
/// Reading ahead is considered after this many queries, and as many more as it would cost.
const FEWEST_QUERIES: usize = 4;
/// In less WAL than this, few of the tables would turn up.
const BACKLOG: u64 = 256 << 10;

pub struct LiveCatalog<'a> {
    pub both: Both<'a>,
    pub error: Option<Error>,
    bound: &'a Bound,
    /// The tables that the stream has not asked for.
    unasked: HashSet<&'a TableName>,
    /// Queries for one table since reading ahead was last considered.
    queries: usize,
    ahead: HashMap<&'a TableName, TargetTable>,
    /// The source's position before those were read.
    ahead_of: Lsn,
}

impl<'a> LiveCatalog<'a> {
    pub fn new(both: Both<'a>, bound: &'a Bound, members: &'a [Member]) -> Self {
        let unasked = members.iter().map(|member| &member.table.name).collect();
        Self {
            both,
            error: None,
            bound,
            unasked,
            queries: 0,
            ahead: HashMap::new(),
            ahead_of: Lsn::default(),
        }
    }

    fn find(&mut self, name: &TableName, commit: Option<Lsn>) -> Result<Option<TargetTable>> {
        self.unasked.remove(name);
        let early = self.ahead.remove(name).filter(|_| commit.is_some_and(|commit| commit < self.ahead_of));
        if early.is_some() {
            return Ok(early);
        }
        self.queries += 1;
        let is_due = self.queries >= FEWEST_QUERIES + self.unasked.len() / TABLES_PER_QUERY;
        if let Some(commit) = commit.filter(|_| is_due && self.unasked.len() > 1) {
            self.queries = 0;
            self.read_ahead(commit)?;
        }
        Ok(self.read(&[name])?.pop().flatten())
    }

    fn read_ahead(&mut self, commit: Lsn) -> Result<()> {
        let position = server::position(self.both.source)?;
        if position.0 >= commit.0 + BACKLOG {
            let names: Vec<_> = self.unasked.iter().copied().collect();
            let tables = self.read(&names)?;
            self.ahead =
                names.into_iter().zip(tables).filter_map(|(name, table)| Some((name, table?))).collect();
            self.ahead_of = position;
        }
        Ok(())
    }

    /// Describes tables, and has the surveyor watch them from now on.
    fn read(&mut self, names: &[&TableName]) -> Result<Vec<Option<TargetTable>>> {
        // Nothing else is attended to meanwhile, not even a source that waits to shut down.
        self.both.target.connection.set_patience(PATIENCE);
        let described = catalog::describe(self.both.target, names);
        self.both.target.connection.set_patience(std::time::Duration::MAX);
        let tables = described?;
        for (name, table) in names.iter().zip(&tables) {
            table.iter().for_each(|table| self.bound.remember((*name).clone(), table.clone()));
        }
        Ok(tables)
    }

    fn keep_error<T>(&mut self, outcome: Result<T>) -> Result<T, Unavailable> {
        outcome.map_err(|error| self.error = Some(error)).map_err(|()| Unavailable)
    }
}

impl Catalog for LiveCatalog<'_> {
    fn describe(
        &mut self,
        name: &TableName,
        commit: Option<Lsn>,
    ) -> Result<Option<TargetTable>, Unavailable> {
        let outcome = self.find(name, commit);
        self.keep_error(outcome)
    }

    fn rolled_back(&mut self, parts: &[Xid]) -> Result<Option<Vec<Xid>>, Unavailable> {
        let outcome = server::rolled_back(self.both.source, parts);
        self.keep_error(outcome)
    }
}
