//! The pglogical extension with its defaults, under which commits on the target wait for no disk.

use std::time::{Duration, Instant};

use pgbraid_sandbox::{Cluster, Database, Installation, Result};

use super::{CHECK_EVERY, Driver, stopped};

pub const SETTINGS: [(&str, &str); 1] = [("shared_preload_libraries", "pglogical")];
pub const HOW_TO_INSTALL: &str = "apt-get install postgresql-15 postgresql-15-pglogical";

/// A subscription's status is also `down` until its worker has started, so it is not checked for this long.
const START_TIME: Duration = Duration::from_secs(30);

/// A table with no key can only be in the set that carries nothing but inserts.
const PROVIDE: &str = "
    SELECT pglogical.replication_set_add_table(
        CASE WHEN EXISTS (SELECT FROM pg_index WHERE indrelid = c.oid AND indisprimary)
             THEN 'default' ELSE 'default_insert_only' END, c.oid)
    FROM pg_class c WHERE relnamespace = 'public'::regnamespace AND relkind = 'r'";

/// Debian's PostgreSQL 15, if it has the extension.
pub fn installation() -> Option<Installation> {
    let found = Installation::at("/usr/lib/postgresql/15/bin".into())?;
    found.bin.with_file_name("lib").join("pglogical.so").is_file().then_some(found)
}

pub(super) struct Pglogical<'a> {
    cluster: &'a Cluster,
    name: String,
    target: Database,
    /// The call of `create_subscription`, until it has run.
    create: Option<String>,
    next_check: Instant,
}

impl<'a> Pglogical<'a> {
    pub fn new(cluster: &'a Cluster, name: &str, source: Database, target: Database) -> Result<Self> {
        let dsn = |database: &Database| format!("{} gssencmode=disable", database.conninfo());
        let make_node = |database: &Database, node: &str| {
            database.run("CREATE EXTENSION pglogical")?;
            database.run(&format!("SELECT pglogical.create_node('{node}', '{}')", dsn(database)))
        };
        if source.holds("SELECT to_regnamespace('pglogical') IS NULL")? {
            make_node(&source, "provider").and_then(|()| source.run(PROVIDE))?;
        }
        make_node(&target, name)?;
        let create = format!(
            "SELECT pglogical.create_subscription('{name}', '{}', synchronize_data => false)",
            dsn(&source)
        );
        Ok(Self { cluster, name: name.into(), target, create: Some(create), next_check: Instant::now() })
    }

    fn status(&self) -> Result<String> {
        self.target.value(&format!("SELECT status FROM pglogical.show_subscription_status('{}')", self.name))
    }
}

impl Driver for Pglogical<'_> {
    fn start(&mut self) -> Result {
        self.next_check = Instant::now() + START_TIME;
        let enable = || format!("SELECT pglogical.alter_subscription_enable('{}', true)", self.name);
        self.target.run(&self.create.take().unwrap_or_else(enable))
    }

    fn pause(&mut self) -> Result {
        self.target.run(&format!("SELECT pglogical.alter_subscription_disable('{}', true)", self.name))
    }

    fn check(&mut self) -> Result {
        if Instant::now() < self.next_check {
            return Ok(());
        }
        self.next_check = Instant::now() + CHECK_EVERY;
        if self.status()? == "down" { Err(stopped("pglogical", self.cluster)) } else { Ok(()) }
    }

    fn is_ready(&mut self) -> Result<bool> {
        Ok(self.status()? == "replicating")
    }

    fn pid(&self) -> Result<u32> {
        self.target.value(
            "SELECT pid FROM pg_stat_activity
             WHERE datname = current_database() AND application_name LIKE 'pglogical apply %'",
        )
    }

    fn remove(&mut self) -> Result {
        self.target.run(&format!("SELECT pglogical.drop_subscription('{}')", self.name))
    }
}
