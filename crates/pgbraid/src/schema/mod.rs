//! Creates what the target lacks, in waves around the rows: the schema under `--copy-schema`, or else
//! the indexes that were set aside.

mod ddl;
pub mod dump;
pub mod roles;
pub mod steps;

use std::sync::atomic::{AtomicBool, Ordering};

use pgbraid_core::Problem;
use pgbraid_core::schema::{RolePlan, SchemaStep, Section, steps};
use pgbraid_core::tablesync::Published;
use pgbraid_core::text::{TableName, ident};
use pgbraid_pq::Interrupt;

use crate::pg::Servers;
use crate::state::Subscription;

use crate::pg::sqlstate;
use crate::pg::{Connections, Db, Result, pool};
use crate::state::{SlotKind, ownership};
use ddl::Outcome;
use dump::Scope;
use roles::Extent;

/// What a copy of the source's schema needs.
pub struct SchemaCopy<'a> {
    pub servers: &'a Servers,
    pub subscription: &'a Subscription,
    pub workers: usize,
    pub trusts_owners: bool,
}

impl SchemaCopy<'_> {
    fn name(&self) -> &str {
        &self.subscription.name
    }
}

/// What the target is to be given.
#[derive(Default)]
pub struct Plan {
    roles: RolePlan,
    steps: Vec<SchemaStep>,
}

impl Plan {
    /// Everything but the tables that are not replicated.
    pub fn of_database(
        schema: &SchemaCopy<'_>,
        both: &mut Connections<'_>,
        tables: &[Published],
        interrupt: &Interrupt,
    ) -> Result<Self> {
        let oids: Vec<u32> = tables.iter().map(|table| table.oid).collect();
        let unrelated = dump::unrelated_tables(both.source, &oids)?;
        let entries =
            dump::schema(&schema.servers.source, both.source, &Scope::Without(&unrelated), interrupt)?;
        let steps = steps(entries, tables.iter().map(|table| table.name.to_string()));
        Ok(Self { roles: roles::plan(both, &oids, Extent::Database)?, steps })
    }

    /// Creates the roles and lists the steps, whose ids are greater than the number that it returns. Call it in a transaction.
    pub fn store(mut self, db: &mut Db, subscription: &str) -> Result<u32> {
        roles::create(db, &self.roles, &mut self.steps)?;
        steps::store(db, subscription, &self.steps)
    }
}

/// Runs the pending steps of every wave up to `last`.
pub fn build(schema: &SchemaCopy<'_>, target: &mut Db, last: Section, interrupt: &Interrupt) -> Result<()> {
    if !schema.subscription.schema_pending {
        return Ok(());
    }
    ownership::settle_copies(target, schema.subscription)?;
    let mut pending = steps::pending(target, schema.name())?;
    pending.retain(|step| step.wave <= last);

    let builder = Builder { schema, has_warned_of_owner: AtomicBool::new(false) };
    for wave in pending.chunk_by(|left, right| left.wave == right.wave) {
        tracing::info!("creating {} ({} steps)", describe(wave[0].wave), wave.len());
        if wave[0].wave.is_parallel() {
            let connect = |abort: &Interrupt| builder.connect(abort);
            pool::run(wave, schema.workers, interrupt, connect, |db, step| builder.run_listed(db, step))?;
        } else {
            let mut db = builder.connect(interrupt)?;
            wave.iter().try_for_each(|step| builder.run_listed(&mut db, step))?;
        }
    }
    Ok(())
}

/// Creates tables that were published later, whole and at once: they are empty. `oids` are theirs on the source.
pub fn add_tables(
    schema: &SchemaCopy<'_>,
    both: &mut Connections<'_>,
    tables: &[TableName],
    oids: &[u32],
    interrupt: &Interrupt,
) -> Result<()> {
    dump::require_program(both.source)?;
    if !schema.trusts_owners {
        roles::require_owners(both, oids)?;
    }
    let entries = dump::schema(&schema.servers.source, both.source, &Scope::Only(tables), interrupt)?;
    let plan = Plan { roles: roles::plan(both, oids, Extent::Tables)?, steps: steps(entries, []) };
    let builder = Builder { schema, has_warned_of_owner: AtomicBool::new(false) };
    both.target.transaction(|db| {
        for table in tables {
            if db
                .value("SELECT NOT EXISTS (SELECT FROM pg_namespace WHERE nspname = $1)", &[&table.schema])?
            {
                db.execute(&format!("CREATE SCHEMA {}", ident(&table.schema)))?;
            }
        }
        let earlier = plan.store(db, schema.name())?;
        let steps = steps::pending(db, schema.name())?;
        steps.iter().filter(|step| step.id > earlier).try_for_each(|step| builder.run(db, step))?;
        ownership::assert_owner(db, schema.subscription)
    })
}

fn describe(wave: Section) -> &'static str {
    match wave {
        Section::Tables => "tables, types and functions",
        Section::SetAside => "the indexes that were set aside",
        Section::Indexes => "indexes and keys",
        Section::Attachments => "indexes of partitions",
        Section::ForeignKeys => "foreign keys",
        Section::Rest => "triggers, comments and privileges",
        Section::Analyze => "statistics",
    }
}

struct Builder<'a> {
    schema: &'a SchemaCopy<'a>,
    has_warned_of_owner: AtomicBool,
}

impl Builder<'_> {
    fn connect(&self, interrupt: &Interrupt) -> Result<Db> {
        let mut db =
            self.schema.servers.target.connect(&format!("schema {}", self.schema.name()), interrupt)?;
        db.set(&[("synchronous_commit", "off")])?;
        ownership::mark_writer_session(&mut db, self.schema.name(), SlotKind::TableSync)?;
        Ok(db)
    }

    fn run_listed(&self, db: &mut Db, step: &SchemaStep) -> Result<()> {
        loop {
            let done = db.transaction(|db| {
                self.run(db, step)?;

                ownership::assert_owner(db, self.schema.subscription)
            });
            match done {
                // Foreign keys lock two tables each.
                Err(error) if error.has_code(sqlstate::DEADLOCK_DETECTED) => {}
                done => return done,
            }
        }
    }

    fn run(&self, db: &mut Db, step: &SchemaStep) -> Result<()> {
        let target = &self.schema.servers.target;
        let warn = |what: String, cause: Problem| {
            let problem = Problem { message: format!("{what}: {}", cause.message), ..cause };
            tracing::warn!("{}", problem.hint("pgbraid schema lists what was left out, and can try again."));
        };
        match steps::run(db, self.schema.name(), step, self.schema.trusts_owners)? {
            Outcome::LeftOut(cause) => warn(format!("left out {}", step.object), cause),
            Outcome::Unowned(cause) if !self.has_warned_of_owner.swap(true, Ordering::Relaxed) => warn(
                format!("{}, and any object like it, belongs to {}", step.object, ident(&target.role)),
                cause,
            ),
            Outcome::Done | Outcome::Unowned(_) => {}
        }
        Ok(())
    }
}
