//! Creates what the target lacks, in waves around the rows: the schema under `--copy-schema`, or else
//! the indexes that were set aside.

use std::sync::atomic::{AtomicBool, Ordering};

use pgbraid_core::Problem;
use pgbraid_core::dump::{RolePlan, SchemaStep, Wave, steps};
use pgbraid_core::membership::Published;
use pgbraid_core::sql::{TableName, ident};
use pgbraid_pq::Interrupt;

use super::pool;
use super::roles::{self, Extent};
use crate::context::{Both, Context};
use crate::db::Db;
use crate::error::Result;
use crate::source::dump::{self, Scope};
use crate::target::ddl::Outcome;
use crate::target::state::Lane;
use crate::target::{ownership, schema_steps};

const DEADLOCK: &str = "40P01";

/// What the target is to be given.
#[derive(Default)]
pub struct Plan {
    roles: RolePlan,
    steps: Vec<SchemaStep>,
}

impl Plan {
    /// Everything but the tables that are not replicated.
    pub fn of_database(
        context: &Context,
        both: &mut Both<'_>,
        tables: &[Published],
        interrupt: &Interrupt,
    ) -> Result<Self> {
        let oids: Vec<u32> = tables.iter().map(|table| table.oid).collect();
        let unrelated = dump::unrelated_tables(both.source, &oids)?;
        let entries =
            dump::schema(&context.options.source, both.source, &Scope::Without(&unrelated), interrupt)?;
        let steps = steps(entries, tables.iter().map(|table| table.name.to_string()));
        Ok(Self { roles: roles::plan(both, &oids, Extent::Database)?, steps })
    }

    /// Creates the roles and lists the steps, whose ids are greater than the number that it returns. Call it in a transaction.
    pub fn store(mut self, db: &mut Db, subscription: &str) -> Result<u32> {
        roles::create(db, &self.roles, &mut self.steps)?;
        schema_steps::store(db, subscription, &self.steps)
    }
}

/// Runs the pending steps of every wave up to `last`.
pub fn build(context: &Context, target: &mut Db, last: Wave, interrupt: &Interrupt) -> Result<()> {
    if !context.subscription.schema_pending {
        return Ok(());
    }
    ownership::settle_copies(target, &context.subscription)?;
    let mut pending = schema_steps::pending(target, context.name())?;
    pending.retain(|step| step.wave <= last);

    let builder = Builder { context, has_warned_of_owner: AtomicBool::new(false) };
    for wave in pending.chunk_by(|left, right| left.wave == right.wave) {
        tracing::info!("creating {} ({} steps)", describe(wave[0].wave), wave.len());
        if wave[0].wave.is_parallel() {
            let connect = |abort: &Interrupt| builder.connect(abort);
            pool::run(wave, context.options.copy_workers, interrupt, connect, |db, step| {
                builder.run_listed(db, step)
            })?;
        } else {
            let mut db = builder.connect(interrupt)?;
            wave.iter().try_for_each(|step| builder.run_listed(&mut db, step))?;
        }
    }
    Ok(())
}

/// Creates tables that were published later, whole and at once: they are empty. `oids` are theirs on the source.
pub fn add_tables(
    context: &Context,
    both: &mut Both<'_>,
    (tables, oids): (&[TableName], &[u32]),
    interrupt: &Interrupt,
) -> Result<()> {
    dump::require_program(both.source)?;
    if !context.options.policy.trust_table_owners {
        roles::require_owners(both, oids)?;
    }
    let entries = dump::schema(&context.options.source, both.source, &Scope::Only(tables), interrupt)?;
    let plan = Plan { roles: roles::plan(both, oids, Extent::Tables)?, steps: steps(entries, []) };
    let builder = Builder { context, has_warned_of_owner: AtomicBool::new(false) };
    both.target.transaction(|db| {
        for table in tables {
            if db
                .value("SELECT NOT EXISTS (SELECT FROM pg_namespace WHERE nspname = $1)", &[&table.schema])?
            {
                db.execute(&format!("CREATE SCHEMA {}", ident(&table.schema)))?;
            }
        }
        let earlier = plan.store(db, context.name())?;
        let steps = schema_steps::pending(db, context.name())?;
        steps.iter().filter(|step| step.id > earlier).try_for_each(|step| builder.run(db, step))?;
        ownership::assert_owner(db, &context.subscription)
    })
}

fn describe(wave: Wave) -> &'static str {
    match wave {
        Wave::Tables => "tables, types and functions",
        Wave::SetAside => "the indexes that were set aside",
        Wave::Indexes => "indexes and keys",
        Wave::Attachments => "indexes of partitions",
        Wave::ForeignKeys => "foreign keys",
        Wave::Rest => "triggers, comments and privileges",
        Wave::Analyze => "statistics",
    }
}

struct Builder<'a> {
    context: &'a Context,
    has_warned_of_owner: AtomicBool,
}

impl Builder<'_> {
    fn connect(&self, interrupt: &Interrupt) -> Result<Db> {
        let mut db = self.context.target.connect(&format!("schema {}", self.context.name()), interrupt)?;
        db.set(&[("synchronous_commit", "off")])?;
        ownership::join_crew(&mut db, self.context.name(), Lane::Helper)?;
        Ok(db)
    }

    fn run_listed(&self, db: &mut Db, step: &SchemaStep) -> Result<()> {
        loop {
            let done = db.transaction(|db| {
                self.run(db, step)?;

                ownership::assert_owner(db, &self.context.subscription)
            });
            match done {
                // Foreign keys lock two tables each.
                Err(error) if error.has_code(DEADLOCK) => {}
                done => return done,
            }
        }
    }

    fn run(&self, db: &mut Db, step: &SchemaStep) -> Result<()> {
        let Context { options, target, .. } = self.context;
        let warn = |what: String, cause: Problem| {
            let problem = Problem { message: format!("{what}: {}", cause.message), ..cause };
            tracing::warn!("{}", problem.hint("pgbraid schema lists what was left out, and can try again."));
        };
        match schema_steps::run(db, self.context.name(), step, options.policy.trust_table_owners)? {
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
