//! Matches source tables with their target tables, in bulk.

use std::sync::Arc;

use hashbrown::HashSet;
use pgbraid_core::Problem;
use pgbraid_core::bind::{Misfit, Origin, bind};
use pgbraid_core::problem::list;
use pgbraid_core::sql::{TableName, join};
use pgbraid_core::table::Table;

use crate::context::{Both, Context};
use crate::db::Db;
use crate::error::{Error, Kind, Result};
use crate::source::layout::{self, Layout};
use crate::source::own_publication;
use crate::target::catalog;

pub struct Fit {
    pub layout: Layout,
    pub table: Arc<Table>,
}

impl Fit {
    pub fn source_oid(&self) -> u32 {
        self.layout.relation.oid
    }
}

pub struct Unfit {
    pub source_oid: u32,
    pub name: TableName,
    pub is_missing: bool,
    pub problem: Problem,
}

/// Those of the tables that still exist on the source.
#[derive(Default)]
pub struct Fitting {
    pub fit: Vec<Fit>,
    pub unfit: Vec<Unfit>,
}

impl Fitting {
    pub fn of(context: &Context, both: &mut Both<'_>, oids: &[u32]) -> Result<Self> {
        let mut fitting = Self::default();
        if oids.is_empty() {
            return Ok(fitting);
        }
        let generated = context.subscription.own_publication && own_publication::sends_generated(both.source);
        let layouts = layout::layouts(both.source, oids, &context.subscription.publications, generated)?;
        let targets = catalog::describe(
            both.target,
            &layouts.iter().map(|layout| &layout.relation.name).collect::<Vec<_>>(),
        )?;
        for (layout, target) in layouts.into_iter().zip(targets) {
            let relation = &layout.relation;
            let origin = Origin { relation, base_type: &|oid| layout.base_type(oid), partial: false };
            let (problem, is_missing) =
                match (layout.fault(), bind(0, &origin, target.as_ref(), context.policy())) {
                    (Some(fault), _) => (fault, false),
                    (None, Err(misfit)) => (
                        misfit.explain(relation, &layout.types, &context.target.role),
                        misfit == Misfit::MissingTable,
                    ),
                    (None, Ok(table)) => {
                        fitting.fit.push(Fit { layout, table: Arc::new(table) });
                        continue;
                    }
                };
            fitting.unfit.push(Unfit {
                source_oid: relation.oid,
                name: relation.name.clone(),
                is_missing,
                problem,
            });
        }
        Ok(fitting)
    }

    /// Counts as unfit each table that `must_be_empty` and holds a row.
    pub fn reject_occupied(&mut self, target: &mut Db, must_be_empty: impl Fn(&Fit) -> bool) -> Result<()> {
        let checked: Vec<&Table> =
            self.fit.iter().filter(|fit| must_be_empty(fit)).map(|fit| &*fit.table).collect();
        let occupied: HashSet<u32> = catalog::occupied(target, &checked)?.into_iter().collect();
        self.reject(|fit| occupied.contains(&fit.table.oid), occupied_problem);
        Ok(())
    }

    /// Counts some tables as unfit, with one problem for them all.
    pub fn reject(
        &mut self,
        is_rejected: impl Fn(&Fit) -> bool,
        problem: impl FnOnce(&[TableName]) -> Problem,
    ) {
        let rejected: Vec<Fit> = self.fit.extract_if(.., |fit| is_rejected(fit)).collect();
        let problem = problem(&rejected.iter().map(|fit| fit.table.name.clone()).collect::<Vec<_>>());
        self.unfit.extend(rejected.iter().map(|fit| Unfit {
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

pub fn occupied_problem(names: &[TableName]) -> Problem {
    Problem::new(format!("cannot copy into {}: the target already holds rows there", list(names)))
        .hint("A new subscription can take --no-copy if they are the source's rows, or --append to add to them.")
        .hint("Otherwise empty the target's tables:")
        .run(format!("TRUNCATE {};", join(names.iter().take(20).map(ToString::to_string))))
}
