//! The subscribers that run inside the target and are controlled with SQL: the built-in one, and pglogical.

use std::time::{Duration, Instant};

use pgbraid_sandbox::{Cluster, Database, Error, Result, Subscriber};

use super::{Driver, Setup};
use crate::servers::PUBLICATION;

/// How often the subscriber is asked whether it still runs.
const CHECK_EVERY: Duration = Duration::from_secs(1);
const LOG_LINES: usize = 15;

/// A table with no key can only be in the set that carries nothing but inserts.
const PGLOGICAL_TABLES: &str = "
    SELECT pglogical.replication_set_add_table(
        CASE WHEN EXISTS (SELECT FROM pg_index WHERE indrelid = c.oid AND indisprimary)
             THEN 'default' ELSE 'default_insert_only' END, c.oid)
    FROM pg_class c WHERE relnamespace = 'public'::regnamespace AND relkind = 'r'";

/// The best value of `streaming` when the older of the two servers has this version.
pub fn best_streaming(version: u32) -> &'static str {
    if version >= 16 { "parallel" } else { "on" }
}

pub(super) struct Statements {
    who: &'static str,
    /// `None` once it has run.
    create: Option<String>,
    enable: String,
    disable: String,
    drop: String,
    is_running: String,
    /// `is_running` is not asked for this long after a start.
    start_time: Duration,
    is_ready: String,
    pid: String,
}

fn conninfo(database: &Database) -> String {
    format!("{} gssencmode=disable", database.conninfo())
}

/// `CREATE SUBSCRIPTION`, with the fastest settings that its version has.
pub(super) fn builtin(subscriber: &Subscriber, setup: Setup, streams: bool) -> Statements {
    let Subscriber { source, target, name, .. } = subscriber;
    let oldest = source.installation.version.min(target.installation.version);
    let streaming = if streams { best_streaming(oldest) } else { "off" };
    // With `off`, a synchronous source would wait for the next cycle of the target's WAL writer.
    let commit = if setup.synchronous { "local" } else { "off" };
    let mut options =
        format!("copy_data = {}, streaming = {streaming}, synchronous_commit = {commit}", setup.copy);
    options.extend(setup.two_phase.then_some(", two_phase = true"));
    options.extend(setup.group.then_some(", origin = none"));
    options.extend((target.installation.version >= 15).then_some(", disable_on_error = true"));
    Statements {
        who: "the built-in subscriber",
        create: Some(format!(
            "CREATE SUBSCRIPTION {name} CONNECTION '{}' PUBLICATION {PUBLICATION} WITH (binary = true, {options})",
            conninfo(source)
        )),
        enable: format!("ALTER SUBSCRIPTION {name} ENABLE"),
        disable: format!("ALTER SUBSCRIPTION {name} DISABLE"),
        drop: format!("DROP SUBSCRIPTION {name}"),
        is_running: format!("SELECT subenabled FROM pg_subscription WHERE subname = '{name}'"),
        start_time: Duration::ZERO,
        is_ready: "SELECT NOT EXISTS (SELECT FROM pg_subscription_rel WHERE srsubstate <> 'r')".into(),
        // Only the leader apply worker has a `received_lsn` and no `relid`.
        pid: format!(
            "SELECT pid FROM pg_stat_subscription WHERE subname = '{name}' AND relid IS NULL AND received_lsn IS NOT NULL"
        ),
    }
}

/// Creates pglogical's nodes. It keeps its defaults, under which commits on the target wait for no disk.
pub(super) fn pglogical(Subscriber { source, target, name, .. }: &Subscriber) -> Result<Statements> {
    let make_node = |database: &Database, node: &str| {
        database.run("CREATE EXTENSION pglogical")?;
        database.run(&format!("SELECT pglogical.create_node('{node}', '{}')", conninfo(database)))
    };
    if source.holds("SELECT to_regnamespace('pglogical') IS NULL")? {
        make_node(source, "provider").and_then(|()| source.run(PGLOGICAL_TABLES))?;
    }
    make_node(target, name)?;
    Ok(Statements {
        who: "pglogical",
        create: Some(format!(
            "SELECT pglogical.create_subscription('{name}', '{}', synchronize_data => false)",
            conninfo(source)
        )),
        enable: format!("SELECT pglogical.alter_subscription_enable('{name}', true)"),
        disable: format!("SELECT pglogical.alter_subscription_disable('{name}', true)"),
        drop: format!("SELECT pglogical.drop_subscription('{name}')"),
        is_running: format!("SELECT status <> 'down' FROM pglogical.show_subscription_status('{name}')"),
        // The status is also `down` until the worker has started.
        start_time: Duration::from_secs(30),
        is_ready: format!("SELECT status = 'replicating' FROM pglogical.show_subscription_status('{name}')"),
        pid: "SELECT pid FROM pg_stat_activity
              WHERE datname = current_database() AND application_name LIKE 'pglogical apply %'"
            .into(),
    })
}

pub(super) struct InTarget<'a> {
    cluster: &'a Cluster,
    target: Database,
    sql: Statements,
    next_check: Instant,
}

impl<'a> InTarget<'a> {
    pub fn new(cluster: &'a Cluster, sql: Statements, target: Database) -> Result<Self> {
        // Connect now, so that the lap does not include it.
        target.run("SELECT")?;
        Ok(Self { cluster, target, sql, next_check: Instant::now() + CHECK_EVERY })
    }
}

impl Driver for InTarget<'_> {
    fn start(&mut self) -> Result {
        self.next_check = self.next_check.max(Instant::now() + self.sql.start_time);
        self.target.run(self.sql.create.take().as_ref().unwrap_or(&self.sql.enable))
    }

    fn pause(&mut self) -> Result {
        self.target.run(&self.sql.disable)
    }

    fn check(&mut self) -> Result {
        if Instant::now() >= self.next_check {
            self.next_check = Instant::now() + CHECK_EVERY;
            if !self.target.holds(&self.sql.is_running)? {
                let log = self.cluster.log();
                let lines: Vec<_> = log.lines().collect();
                let tail = lines[lines.len().saturating_sub(LOG_LINES)..].join("\n");
                return Err(Error(format!("{} stopped on an error:\n{tail}", self.sql.who)));
            }
        }
        Ok(())
    }

    fn is_ready(&mut self) -> Result<bool> {
        self.target.holds(&self.sql.is_ready)
    }

    fn pid(&self) -> Result<u32> {
        self.target.value(&self.sql.pid)
    }

    fn remove(&mut self) -> Result {
        self.target.run(&self.sql.drop)
    }
}
