//! Creates what the target lacks, in waves around the rows: the schema under `--copy-schema`, or else
//! the indexes that were set aside.

use std::sync::atomic::{AtomicBool, Ordering};

use pgbraid_core::dump::{SchemaStep, Wave, steps};
use pgbraid_core::membership::Published;
use pgbraid_core::sql::{TableName, ident};
use pgbraid_pq::Interrupt;

use super::pool;
use crate::context::{Both, Context};
use crate::db::Db;
use crate::error::Result;
use crate::source::dump::{self, Scope};
use crate::target::ownership;
use crate::target::schema_steps::{self, Outcome};
use crate::target::state::Lane;

const DEADLOCK: &str = "40P01";

/// The steps for everything but the tables that are not replicated.
pub fn plan(
    context: &Context,
    source: &mut Db,
    tables: &[Published],
    interrupt: &Interrupt,
) -> Result<Vec<SchemaStep>> {
    let unrelated =
        dump::unrelated_tables(source, &tables.iter().map(|table| table.oid).collect::<Vec<_>>())?;
    let entries = dump::schema(&context.options.source, source, &Scope::Without(&unrelated), interrupt)?;
    Ok(steps(entries, tables.iter().map(|table| table.name.to_string())))
}

/// Runs the pending steps of every wave up to `last`.
pub fn build(context: &Context, target: &mut Db, last: Wave, interrupt: &Interrupt) -> Result<()> {
    if !context.subscription.schema_pending {
        return Ok(());
    }
    ownership::settle_copies(target, &context.subscription)?;
    let mut pending = schema_steps::pending(target, context.name())?;
    pending.retain(|step| step.wave <= last);
    pending.sort_by_key(|step| step.wave);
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

/// Creates tables that were published later, whole and at once: they are empty.
pub fn add_tables(
    context: &Context,
    both: &mut Both<'_>,
    tables: &[TableName],
    interrupt: &Interrupt,
) -> Result<()> {
    dump::require_program(both.source)?;
    let entries = dump::schema(&context.options.source, both.source, &Scope::Only(tables), interrupt)?;
    let builder = Builder { context, has_warned_of_owner: AtomicBool::new(false) };
    both.target.transaction(|db| {
        for table in tables {
            if db
                .value("SELECT NOT EXISTS (SELECT FROM pg_namespace WHERE nspname = $1)", &[&table.schema])?
            {
                db.execute(&format!("CREATE SCHEMA {}", ident(&table.schema)))?;
            }
        }
        steps(entries, []).iter().try_for_each(|step| builder.run(db, step))?;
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
        db.set(&[("synchronous_commit", "off"), ("check_function_bodies", "off")])?;
        ownership::join_crew(&mut db, self.context.name(), Lane::Helper)?;
        Ok(db)
    }

    fn run_listed(&self, db: &mut Db, step: &SchemaStep) -> Result<()> {
        let removal = schema_steps::removal(&self.context.subscription, step);
        loop {
            let done = db.transaction(|db| {
                self.run(db, step)?;
                db.execute(&removal)?;
                ownership::assert_owner(db, &self.context.subscription)
            });
            match done {
                // Foreign keys lock two tables each.
                Err(error) if error.has_code(DEADLOCK) => {}
                done => {
                    return done
                        .map_err(|error| schema_steps::explain(error, &self.context.subscription, step));
                }
            }
        }
    }

    fn run(&self, db: &mut Db, step: &SchemaStep) -> Result<()> {
        match schema_steps::run(db, step)
            .map_err(|error| error.context(format!("cannot create {}", step.object)))?
        {
            Outcome::Omitted(error) => {
                tracing::warn!("{}", error.context(format!("left out {}", step.object)).problem)
            }
            Outcome::Unowned(error) if !self.has_warned_of_owner.swap(true, Ordering::Relaxed) => {
                let role = ident(&self.context.target.role);
                tracing::warn!(
                    "{}",
                    error
                        .context(format!("{}, and any object like it, belongs to {role}", step.object))
                        .problem
                );
            }
            Outcome::Created | Outcome::Existed | Outcome::Unowned(_) => {}
        }
        Ok(())
    }
}
