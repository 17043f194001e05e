//! Matches source tables with their target tables, in bulk.

use std::sync::Arc;

use hashbrown::{HashMap, HashSet};
use pgbraid_core::Problem;
use pgbraid_core::relation::{SchemaMismatch, Table};
use pgbraid_core::tablesync::{CopyMode, SubscriptionRel};
use pgbraid_core::text::{TableName, join, list, shell_word};

use super::TableCopy;
use crate::catalog::published::{self, Layout};
use crate::catalog::target::{self, Wanted};
use crate::pg::{Connections, Db, Error, Kind, Result};
use crate::source::own_publication;
use crate::state::rels;

/// How many tables a command in a hint names.
const NAMED: usize = 20;

pub struct MatchedTable {
    pub layout: Layout,
    pub table: Arc<Table>,
    /// These three are as in [`SubscriptionRel`].
    pub mode: CopyMode,
    pub loads: Vec<u32>,
    pub extra_rows: Option<u64>,
}

impl MatchedTable {
    pub fn source_oid(&self) -> u32 {
        self.layout.relation.oid
    }
}

pub struct MismatchedTable {
    pub source_oid: u32,
    pub name: TableName,
    pub is_missing: bool,
    pub problem: Problem,
}

/// Those of the tables that still exist on the source.
#[derive(Default)]
pub struct Matches {
    pub fit: Vec<MatchedTable>,
    pub unfit: Vec<MismatchedTable>,
}

impl Matches {
    pub fn of(copy: &TableCopy<'_>, both: &mut Connections<'_>, oids: &[u32]) -> Result<Self> {
        Self::ignoring(copy, both, oids, &HashSet::new())
    }

    /// The same as if the members with the source OIDs in `gone` had been removed.
    pub fn ignoring(
        copy: &TableCopy<'_>,
        both: &mut Connections<'_>,
        oids: &[u32],
        gone: &HashSet<u32>,
    ) -> Result<Self> {
        let mut fitting = Self::default();
        if oids.is_empty() {
            return Ok(fitting);
        }
        let generated = copy.subscription.own_publication && own_publication::sends_generated(both.source);
        let layouts = published::layouts(both.source, oids, &copy.subscription.publications, generated)?;
        let mut members = rels::load(both.target, copy.name())?;
        members.retain(|member| !gone.contains(&member.table.oid));
        let by_oid: HashMap<u32, &SubscriptionRel> =
            members.iter().map(|member| (member.table.oid, member)).collect();
        let feeders: HashMap<u32, &SubscriptionRel> =
            members.iter().filter_map(|member| Some((member.target?, member))).collect();
        // Until a table has rows of the source's, the user may put another in its place.
        let is_bound =
            |member: &&&SubscriptionRel| member.copy != Some(CopyMode::Fresh) || !member.loads.is_empty();
        let wanted = layouts.iter().map(|Layout { relation, .. }| Wanted {
            oid: by_oid.get(&relation.oid).filter(is_bound).and_then(|member| member.target),
            name: &relation.name,
        });
        let targets = target::describe(both.target, &wanted.collect::<Vec<_>>())?;
        for (layout, target) in layouts.into_iter().zip(targets) {
            let (relation, member) = (&layout.relation, by_oid.get(&layout.relation.oid));
            let feeder = target
                .as_ref()
                .and_then(|table| feeders.get(&table.oid))
                .filter(|it| it.table.oid != relation.oid);
            let fault =
                layout.fault().or(feeder.map(|feeder| taken_problem(&relation.name, &feeder.table.name)));
            let (problem, is_missing) = match (fault, layout.bind(target.as_ref(), copy.policy)) {
                (Some(fault), _) => (fault, false),
                (None, Err(mismatch)) => (
                    mismatch.explain(relation, &layout.types, &copy.servers.target.role),
                    mismatch == SchemaMismatch::MissingTable,
                ),
                (None, Ok(table)) => {
                    fitting.fit.push(MatchedTable {
                        layout,
                        table: Arc::new(table),
                        mode: member.and_then(|member| member.copy).unwrap_or(CopyMode::Fresh),
                        loads: member.map(|member| member.loads.clone()).unwrap_or_default(),
                        extra_rows: member.and_then(|member| member.extra_rows),
                    });
                    continue;
                }
            };
            fitting.unfit.push(MismatchedTable {
                source_oid: relation.oid,
                name: relation.name.clone(),
                is_missing,
                problem,
            });
        }
        Ok(fitting)
    }

    /// Counts as unfit each table that holds a row before its first copy.
    pub fn reject_occupied(&mut self, subscription: &str, target: &mut Db) -> Result<()> {
        let checked: Vec<&Table> =
            self.fit.iter().filter(|fit| fit.mode == CopyMode::Fresh).map(|fit| &*fit.table).collect();
        let with_rows: HashSet<u32> = target::occupied(target, &checked)?.into_iter().collect();
        self.reject(
            |fit| with_rows.contains(&fit.table.oid),
            |names| {
                occupied(names)
                    .hint(format!(
                        "To keep them, and update and add the source's rows: {}",
                        resync_command(subscription, "--keep", names)
                    ))
                    .hint(format!(
                        "To delete them, and copy the source's: {}",
                        resync_command(subscription, "", names)
                    ))
            },
        );
        Ok(())
    }

    /// Counts some tables as unfit, with one problem for them all.
    pub fn reject(
        &mut self,
        is_rejected: impl Fn(&MatchedTable) -> bool,
        problem: impl FnOnce(&[TableName]) -> Problem,
    ) {
        let rejected: Vec<MatchedTable> = self.fit.extract_if(.., |fit| is_rejected(fit)).collect();
        let problem = problem(&rejected.iter().map(|fit| fit.table.name.clone()).collect::<Vec<_>>());
        self.unfit.extend(rejected.iter().map(|fit| MismatchedTable {
            source_oid: fit.source_oid(),
            name: fit.table.name.clone(),
            is_missing: false,
            problem: problem.clone(),
        }));
    }

    /// The first problem, naming the tables that have others.
    pub fn error(&self, kind: Kind) -> Option<Error> {
        let first = &self.unfit.first()?.problem;
        let others: Vec<&TableName> =
            self.unfit.iter().filter(|other| other.problem != *first).map(|other| &other.name).collect();
        let also = if others.is_empty() {
            String::new()
        } else {
            format!("These tables have a problem too: {}.", list(others))
        };
        Some(kind.because(first.clone().detail(also)))
    }
}

/// The command that copies these tables again.
pub fn resync_command(subscription: &str, flag: &str, names: &[TableName]) -> String {
    let words = ["pgbraid resync --name", subscription, flag]
        .into_iter()
        .filter(|word| !word.is_empty())
        .map(String::from);
    words
        .chain(names.iter().take(NAMED).map(|name| shell_word(&name.to_string())))
        .collect::<Vec<_>>()
        .join(" ")
}

fn taken_problem(name: &TableName, feeder: &TableName) -> Problem {
    Problem::new(format!(
        "cannot replicate {name}: the target's table of that name holds the rows of {feeder}"
    ))
    .hint(format!("Rename it to {feeder} on the target, as on the source, and create the new table there."))
}

fn occupied(names: &[TableName]) -> Problem {
    Problem::new(format!("cannot copy into {}: the target already holds rows there", list(names)))
}

/// The same for a subscription that does not exist yet.
pub fn occupied_problem(names: &[TableName]) -> Problem {
    occupied(names)
        .hint("A new subscription can take --no-copy if they are the source's rows, or --append to add to them.")
        .hint("Otherwise empty the target's tables:")
        .run(format!("TRUNCATE {};", join(names.iter().take(NAMED).map(ToString::to_string))))
}
