//! Matches source tables with their target tables, in bulk.

use std::sync::Arc;

use hashbrown::{HashMap, HashSet};
use pgbraid_core::Problem;
use pgbraid_core::relation::{SchemaMismatch, Table};
use pgbraid_core::tablesync::{CopyMode, SubscriptionRel};
use pgbraid_core::text::{NAMED, TableName, join, list, table_command};

use super::TableCopy;
use crate::catalog::published::{self, PublishedRelation};
use crate::catalog::target::{self, Wanted};
use crate::pg::{Connections, Db, Error, Kind, Result};
use crate::schema::hints::{self, Mismatched};
use crate::source::own_publication;
use crate::state::rels;

pub struct MatchedTable {
    pub published: PublishedRelation,
    pub table: Arc<Table>,
    /// `mode`, `loads` and `extra_rows` come from the table's [`SubscriptionRel`].
    pub mode: CopyMode,
    pub loads: Vec<u32>,
    pub extra_rows: Option<u64>,
}

impl MatchedTable {
    pub fn source_oid(&self) -> u32 {
        self.published.relation.oid
    }
}

pub struct MismatchedTable {
    pub source_oid: u32,
    pub name: TableName,
    /// How the two tables differ, unless the problem is another.
    pub cause: Option<Mismatched>,
    pub problem: Problem,
}

impl MismatchedTable {
    pub fn is_missing(&self) -> bool {
        self.cause.as_ref().is_some_and(|cause| cause.mismatch == SchemaMismatch::MissingTable)
    }

    /// Gives the problem a hint from the source's definition. Neither connection may be in a transaction.
    pub fn improve_hint(&mut self, both: &mut Connections<'_>, rel: Option<&SubscriptionRel>) {
        if let Some(cause) = &self.cause {
            self.problem = hints::for_mismatch(both, std::mem::take(&mut self.problem), cause, rel);
        }
    }
}

/// Tables that no longer exist on the source are in neither list.
#[derive(Default)]
pub struct Matches {
    pub matched: Vec<MatchedTable>,
    pub mismatched: Vec<MismatchedTable>,
}

impl Matches {
    /// Matches the tables with these source OIDs, as if those in `gone` were no longer subscribed.
    pub fn of(copy: &TableCopy<'_>, both: &mut Connections<'_>, oids: &[u32], gone: &[u32]) -> Result<Self> {
        let mut matches = Self::default();
        if oids.is_empty() {
            return Ok(matches);
        }
        let generated = copy.subscription.own_publication && own_publication::sends_generated(both.source);
        let relations = published::relations(both.source, oids, &copy.subscription.publications, generated)?;
        let mut rels = rels::load(both.target, copy.name())?;
        let gone: HashSet<&u32> = gone.iter().collect();
        rels.retain(|rel| !gone.contains(&rel.table.oid));
        let by_oid: HashMap<u32, &SubscriptionRel> = rels.iter().map(|rel| (rel.table.oid, rel)).collect();
        let by_target: HashMap<u32, &SubscriptionRel> =
            rels.iter().filter_map(|rel| Some((rel.target?, rel))).collect();
        // Until a target table has rows from the source, the user may replace it with another of the same name.
        let is_bound = |rel: &&&SubscriptionRel| rel.copy != Some(CopyMode::Fresh) || !rel.loads.is_empty();
        let wanted = relations.iter().map(|PublishedRelation { relation, .. }| Wanted {
            oid: by_oid.get(&relation.oid).filter(is_bound).and_then(|rel| rel.target),
            name: &relation.name,
        });
        let targets = target::describe(both.target, &wanted.collect::<Vec<_>>())?;
        for (published, target) in relations.into_iter().zip(targets) {
            let (relation, rel) = (&published.relation, by_oid.get(&published.relation.oid));
            let filled_by = target.as_ref().and_then(|table| by_target.get(&table.oid));
            let other = filled_by.filter(|other| other.table.oid != relation.oid);
            let fault =
                published.fault().or(other.map(|other| taken_problem(&relation.name, &other.table.name)));
            let (problem, cause) = match (fault, published.bind(target.as_ref(), copy.policy)) {
                (Some(fault), _) => (fault, None),
                (None, Err(mismatch)) => (
                    mismatch.explain(relation, &published.types, &copy.servers.target.role),
                    Some(Mismatched { mismatch, relation: relation.clone(), types: published.types.clone() }),
                ),
                (None, Ok(table)) => {
                    matches.matched.push(MatchedTable {
                        published,
                        table: Arc::new(table),
                        mode: rel.and_then(|rel| rel.copy).unwrap_or(CopyMode::Fresh),
                        loads: rel.map(|rel| rel.loads.clone()).unwrap_or_default(),
                        extra_rows: rel.and_then(|rel| rel.extra_rows),
                    });
                    continue;
                }
            };
            let (source_oid, name) = (relation.oid, relation.name.clone());
            matches.mismatched.push(MismatchedTable { source_oid, name, cause, problem });
        }
        Ok(matches)
    }

    /// Counts as mismatched each table that holds a row before its first copy.
    pub fn reject_occupied(&mut self, subscription: &str, target: &mut Db) -> Result<()> {
        let fresh = self.matched.iter().filter(|it| it.mode == CopyMode::Fresh);
        let checked: Vec<&Table> = fresh.map(|it| &*it.table).collect();
        let with_rows = target::occupied(target, &checked)?;
        let problem = |names: &[TableName]| {
            let command = |words| table_command(subscription, words, names);
            occupied(names)
                .hint("To keep them, and update and add the source's rows:")
                .command(command("resync --keep"))
                .hint("To delete them, and copy the source's:")
                .command(command("resync"))
        };
        self.reject(|matched| with_rows.contains(&matched.table.oid), problem);
        Ok(())
    }

    /// Counts some tables as mismatched, with one problem for them all.
    pub fn reject(
        &mut self,
        is_rejected: impl Fn(&MatchedTable) -> bool,
        problem: impl FnOnce(&[TableName]) -> Problem,
    ) {
        let rejected: Vec<MatchedTable> =
            self.matched.extract_if(.., |matched| is_rejected(matched)).collect();
        let problem = problem(&rejected.iter().map(|it| it.table.name.clone()).collect::<Vec<_>>());
        self.mismatched.extend(rejected.iter().map(|matched| MismatchedTable {
            source_oid: matched.source_oid(),
            name: matched.table.name.clone(),
            cause: None,
            problem: problem.clone(),
        }));
    }

    /// The first problem, naming the tables that have others.
    pub fn error(&self) -> Option<Error> {
        let first = &self.mismatched.first()?.problem;
        let others: Vec<&TableName> =
            self.mismatched.iter().filter(|other| other.problem != *first).map(|other| &other.name).collect();
        let detail =
            (!others.is_empty()).then(|| format!("These tables have a problem too: {}.", list(others)));
        Some(
            Kind::Blocked
                .because(first.clone().detail(detail.unwrap_or_default()))
                .with_table(&self.mismatched[0].name),
        )
    }
}

fn taken_problem(name: &TableName, other: &TableName) -> Problem {
    Problem::new(format!(
        "cannot replicate {name}: the target's table of that name holds the rows of {other}"
    ))
    .hint(format!("Rename it to {other} on the target, as on the source, and create the new table there."))
}

fn occupied(names: &[TableName]) -> Problem {
    Problem::new(format!("cannot copy into {}: the target already holds rows there", list(names)))
}

/// The problem of target tables that hold rows, with the advice for a subscription that does not exist yet.
pub fn occupied_problem(names: &[TableName]) -> Problem {
    occupied(names)
        .hint(
            "For a new subscription, pass --no-copy if these rows are already the source's rows, or \
             --append to keep them and add the source's rows.",
        )
        .hint("Otherwise empty the target's tables:")
        .run(format!("TRUNCATE {};", join(names.iter().take(NAMED).map(ToString::to_string))))
}
