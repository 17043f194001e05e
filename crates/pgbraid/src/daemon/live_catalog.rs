//! Both servers' catalogs, as the engine sees them.
//!
//! A query for one table takes as long as dozens of tables more, so a backlog that keeps naming new
//! ones has the rest described ahead. DDL comes to the target before the writes that need it, so such
//! a description serves only transactions that had committed when it was read.

use hashbrown::{HashMap, HashSet};
use pgbraid_core::Lsn;
use pgbraid_core::assemble::{Catalog, Description, Unavailable};
use pgbraid_core::bind::needs_details;
use pgbraid_core::catalog::{SourceDetails, TargetTable};
use pgbraid_core::membership::Member;
use pgbraid_core::pgoutput::{Relation, Xid};

use super::surveyor::Bound;
use crate::context::Both;
use crate::db::PATIENCE;
use crate::error::{Error, Result};
use crate::source::{layout, server};
use crate::target::catalog::{self, Wanted};

/// This many tables in one query cost about as much as another query.
const TABLES_PER_QUERY: usize = 40;
/// Reading ahead is considered after this many queries, and as many more as it would cost.
const FEWEST_QUERIES: usize = 4;
/// In less WAL than this, few of the tables would turn up.
const BACKLOG: u64 = 256 << 10;

/// Its maps and sets go by a table's OID on the source.
pub struct LiveCatalog<'a> {
    pub both: Both<'a>,
    pub error: Option<Error>,
    bound: &'a Bound,
    publications: &'a [String],
    members: HashMap<u32, Wanted<'a>>,
    /// The tables that the stream has not asked for.
    unasked: HashSet<u32>,
    /// Queries for one table since reading ahead was last considered.
    queries: usize,
    ahead: HashMap<u32, TargetTable>,
    /// The source's position before those were read.
    ahead_of: Lsn,
}

impl<'a> LiveCatalog<'a> {
    pub fn new(both: Both<'a>, bound: &'a Bound, members: &'a [Member], publications: &'a [String]) -> Self {
        let members: HashMap<u32, Wanted<'a>> = members
            .iter()
            .map(|member| (member.table.oid, Wanted { oid: member.target, name: &member.table.name }))
            .collect();
        let (unasked, ahead, ahead_of) = (members.keys().copied().collect(), HashMap::new(), Lsn::default());
        Self { both, error: None, bound, publications, members, unasked, queries: 0, ahead, ahead_of }
    }

    fn find(&mut self, relation: &Relation, commit: Option<Lsn>) -> Result<Description> {
        let wanted =
            self.members.get(&relation.oid).copied().unwrap_or(Wanted { oid: None, name: &relation.name });
        let target = self.find_target(relation.oid, wanted, commit)?;
        let mut details = SourceDetails::default();
        if target.as_ref().is_some_and(|target| needs_details(relation, target)) {
            details = layout::details(self.both.source, &[relation.oid], self.publications)?
                .remove(&relation.oid)
                .unwrap_or_default();
            self.bound.remember_details(relation.oid, details.clone());
        }
        Ok(Description { target, details, name: wanted.name.clone() })
    }

    fn find_target(
        &mut self,
        oid: u32,
        wanted: Wanted<'_>,
        commit: Option<Lsn>,
    ) -> Result<Option<TargetTable>> {
        self.unasked.remove(&oid);
        let early = self.ahead.remove(&oid).filter(|_| commit.is_some_and(|commit| commit < self.ahead_of));
        if early.is_some() {
            return Ok(early);
        }
        self.queries += 1;
        let is_due = self.queries >= FEWEST_QUERIES + self.unasked.len() / TABLES_PER_QUERY;
        if let Some(commit) = commit.filter(|_| is_due && self.unasked.len() > 1) {
            self.queries = 0;
            self.read_ahead(commit)?;
        }
        Ok(self.read(&[wanted])?.pop().flatten())
    }

    fn read_ahead(&mut self, commit: Lsn) -> Result<()> {
        let position = server::position(self.both.source)?;
        if position.0 >= commit.0 + BACKLOG {
            let (oids, wanted): (Vec<u32>, Vec<_>) =
                self.unasked.iter().map(|oid| (*oid, self.members[oid])).unzip();
            let tables = self.read(&wanted)?;
            self.ahead =
                oids.into_iter().zip(tables).filter_map(|(oid, table)| Some((oid, table?))).collect();
            self.ahead_of = position;
        }
        Ok(())
    }

    /// Describes tables, and has the surveyor watch them from now on.
    fn read(&mut self, wanted: &[Wanted<'_>]) -> Result<Vec<Option<TargetTable>>> {
        // Nothing else is attended to meanwhile, not even a source that waits to shut down.
        self.both.target.connection.set_patience(PATIENCE);
        let described = catalog::describe(self.both.target, wanted);
        self.both.target.connection.set_patience(std::time::Duration::MAX);
        let tables = described?;
        tables.iter().flatten().for_each(|table| self.bound.remember(table.clone()));
        Ok(tables)
    }

    fn keep_error<T>(&mut self, outcome: Result<T>) -> Result<T, Unavailable> {
        outcome.map_err(|error| self.error = Some(error)).map_err(|()| Unavailable)
    }
}

impl Catalog for LiveCatalog<'_> {
    fn describe(&mut self, relation: &Relation, commit: Option<Lsn>) -> Result<Description, Unavailable> {
        let outcome = self.find(relation, commit);
        self.keep_error(outcome)
    }

    fn rolled_back(&mut self, parts: &[Xid]) -> Result<Option<Vec<Xid>>, Unavailable> {
        let outcome = server::rolled_back(self.both.source, parts);
        self.keep_error(outcome)
    }
}
