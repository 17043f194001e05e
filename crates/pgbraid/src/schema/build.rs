//! Plans the steps of a schema copy, and runs them section by section.

use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use hashbrown::HashSet;
use pgbraid_core::Problem;
use pgbraid_core::ddl::Ddl;
use pgbraid_core::schema::{RolePlan, SchemaStep, Section, needed_by, plan_steps};
use pgbraid_core::tablesync::Published;
use pgbraid_core::text::ident;
use pgbraid_pq::Interrupt;

use super::ddl::Outcome;
use super::dump::{self, Scope};
use super::whole::plan_database;
use super::{roles, steps};
use crate::source::own_publication::selection_of;

use crate::catalog::{partitions, privileges};
use crate::pg::{Connections, Db, Error, Result, Servers, sqlstate, thread_pool, wait};
use crate::state::{SlotKind, Subscription, ownership};

pub struct SchemaCopy<'a> {
    pub servers: &'a Servers,
    pub subscription: &'a Subscription,
    pub workers: usize,
    pub trusts_owners: bool,
    /// Whether an empty target gets the settings and grants of the source's database.
    pub alters_database: bool,
}

/// The roles and objects to create on the target.
#[derive(Default)]
pub struct SchemaPlan {
    roles: RolePlan,
    steps: Vec<SchemaStep>,
}

impl SchemaPlan {
    /// Plans the whole database, except for the tables that are not replicated.
    pub fn of_database(
        schema: &SchemaCopy<'_>,
        both: &mut Connections<'_>,
        tables: &[Published],
        interrupt: &Interrupt,
    ) -> Result<Self> {
        let oids: Vec<u32> = tables.iter().map(|table| table.oid).collect();
        let steps = plan_database(
            &schema.servers.source,
            both,
            &oids,
            selection_of(schema.subscription),
            schema.alters_database,
            interrupt,
        )?;
        let analysis = |name| {
            SchemaStep::optional(
                Section::Analyze,
                format!("statistics of {name}"),
                format!("ANALYZE {name};"),
            )
        };
        let ids = steps.len() as u32 + 1..;
        let analyses = tables.iter().zip(ids).map(|(table, id)| SchemaStep { id, ..analysis(&table.name) });
        Ok(Self { roles: roles::plan(both, &oids)?, steps: steps.into_iter().chain(analyses).collect() })
    }

    /// Creates the roles and stores the steps. Returns the last id of the earlier steps. Call it in a transaction.
    pub fn store(&mut self, db: &mut Db, subscription: &str) -> Result<u32> {
        roles::create(db, &self.roles, &mut self.steps)?;
        steps::store(db, subscription, &self.steps)
    }
}

/// Runs the pending steps of every section up to and including `last`.
pub fn build(schema: &SchemaCopy<'_>, target: &mut Db, last: Section, interrupt: &Interrupt) -> Result<()> {
    if !schema.subscription.schema_pending {
        return Ok(());
    }
    ownership::terminate_copy_workers(target, schema.subscription)?;
    let mut pending = steps::pending(target, &schema.subscription.name)?;
    pending.retain(|step| step.section <= last);

    let builder = Builder { schema, has_warned_of_owner: AtomicBool::new(false) };
    for steps in pending.chunk_by(|left, right| left.section == right.section) {
        let section = steps[0].section;
        tracing::info!("creating {} ({} steps)", describe(section), steps.len());
        let run = |db: &mut Db, step: &SchemaStep| builder.run_and_commit(db, step, interrupt);
        if section.is_parallel() {
            thread_pool::run(steps, schema.workers, interrupt, |abort| builder.connect(abort), run)?;
        } else {
            let mut db = builder.connect(interrupt)?;
            steps.iter().try_for_each(|step| run(&mut db, step))?;
        }
    }
    Ok(())
}

/// Creates tables that were published later, with all that they need and the target lacks. They are empty, so all steps
/// run in one transaction. `oids` are their OIDs on the source.
pub fn add_tables(
    schema: &SchemaCopy<'_>,
    both: &mut Connections<'_>,
    oids: &[u32],
    interrupt: &Interrupt,
) -> Result<()> {
    dump::require_program(both.source)?;
    if !schema.trusts_owners {
        roles::require_owners(both, oids)?;
    }
    let others = partitions::unrelated_tables(both.source, oids)?;
    let entries =
        dump::schema(&schema.servers.source, both.source, &Scope::BrieflyWithout(&others), interrupt)?;
    let names = entries.iter().filter(|entry| entry.kind == "SCHEMA").map(|entry| &entry.name);
    let schemas = privileges::on_schemas(both.target, names)?;
    let entries = needed_by(entries, &partitions::with_partitions(both.source, oids)?, |name| {
        schemas.contains_key(name)
    });
    let mut plan = SchemaPlan { roles: roles::plan(both, oids)?, steps: plan_steps(entries, []) };
    let (builder, name) =
        (Builder { schema, has_warned_of_owner: AtomicBool::new(false) }, &schema.subscription.name);
    both.target.transaction(|db| {
        let earlier = plan.store(db, name)?;
        let mut pending = steps::pending(db, name)?;
        pending.retain(|step| step.id > earlier);
        let planned = |step: &SchemaStep| &plan.steps[(step.id - earlier) as usize - 1];
        // The parts of an object that the target has already, such as its grants, stay as they are there.
        let (mut existing, mut postponed) = (HashSet::new(), Vec::new());
        for step in &pending {
            let SchemaStep { id, part_of, attaches_to, .. } = planned(step);
            if part_of.iter().any(|whole| existing.contains(whole)) {
                existing.insert(id);
                steps::remove(db, name, &[step.id])?;
            } else if attaches_to.as_ref().is_some_and(|parent| existing.contains(parent)) {
                // Attaching creates each index of the parent that the partition lacks, under a name of the server's.
                postponed.push(step);
            } else if builder.run(db, step)? {
                existing.insert(id);
            }
        }
        postponed.into_iter().try_for_each(|step| builder.run(db, step).map(drop))?;
        ownership::assert_owner(db, schema.subscription)
    })
}

/// Creates the missing roles that a command may need. `error` is the message with which it has failed. Returns whether
/// there were any.
pub fn add_roles(
    both: &mut Connections<'_>,
    subscription: &Subscription,
    ddl: &Ddl,
    error: &str,
) -> Result<bool> {
    let mut plan = SchemaPlan { roles: roles::plan_for(both, ddl, error)?, steps: Vec::new() };
    if plan.roles.created.is_empty() {
        return Ok(false);
    }
    both.target.transaction(|db| {
        ownership::assert_owner(db, subscription).and_then(|()| plan.store(db, &subscription.name))
    })?;
    Ok(true)
}

fn describe(section: Section) -> &'static str {
    match section {
        Section::Tables => "tables, types and functions",
        Section::SetAside => "the indexes and checks that were set aside",
        Section::Indexes => "indexes and keys",
        Section::Attachments => "indexes of partitions",
        Section::ForeignKeys => "foreign keys",
        Section::Rest => "triggers, comments and privileges",
        Section::Views => "the rows of materialized views",
        Section::Analyze => "statistics",
    }
}

struct Builder<'a> {
    schema: &'a SchemaCopy<'a>,
    has_warned_of_owner: AtomicBool,
}

impl Builder<'_> {
    fn connect(&self, interrupt: &Interrupt) -> Result<Db> {
        let name = &self.schema.subscription.name;
        let mut db = self.schema.servers.target.connect(&format!("schema {name}"), interrupt)?;
        // The steps run side by side already, so parallel workers pay only for the index of a large table.
        db.set(&[("synchronous_commit", "off"), ("min_parallel_table_scan_size", "128MB")])?;
        ownership::mark_writer_session(&mut db, name, SlotKind::TableSync)?;
        Ok(db)
    }

    /// A foreign key locks two tables, so parallel steps can deadlock. The step is then run again at once.
    fn run_and_commit(&self, db: &mut Db, step: &SchemaStep, interrupt: &Interrupt) -> Result<()> {
        let is_deadlock = |error: &Error| error.has_code(sqlstate::DEADLOCK_DETECTED);
        wait::retry(interrupt, std::iter::repeat(Duration::ZERO), is_deadlock, || {
            db.transaction(|db| {
                self.run(db, step)?;
                ownership::assert_owner(db, self.schema.subscription)
            })
        })
    }

    /// Returns whether the object existed already.
    fn run(&self, db: &mut Db, step: &SchemaStep) -> Result<bool> {
        let target = &self.schema.servers.target;
        let warn = |what: String, cause: Problem| {
            let problem = Problem { message: format!("{what}: {}", cause.message), ..cause };
            tracing::warn!(
                "{}",
                problem.hint("To list what was left out, and to try again:").command("schema")
            );
        };
        match steps::run(db, &self.schema.subscription.name, step, self.schema.trusts_owners)? {
            Outcome::LeftOut(cause) => warn(format!("left out {}", step.object), cause),
            Outcome::Unowned(cause) if !self.has_warned_of_owner.swap(true, Ordering::Relaxed) => warn(
                format!(
                    "{} and similar objects belong to {}, and not to their owner on the source",
                    step.object,
                    ident(&target.role)
                ),
                cause,
            ),
            Outcome::Created | Outcome::Unowned(_) => {}
            Outcome::Existed => return Ok(true),
        }
        Ok(false)
    }
}
