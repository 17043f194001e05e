//! `CREATE SUBSCRIPTION`, with the fastest settings that its version has.

use std::time::Instant;

use pgbraid_sandbox::{Cluster, Database, Result};

use super::{CHECK_EVERY, Driver, Setup, stopped};
use crate::servers::PUBLICATION;

/// The best value of `streaming` when the older of the two servers has this version.
pub fn best_streaming(version: u32) -> &'static str {
    if version >= 16 { "parallel" } else { "on" }
}

pub(super) struct Builtin<'a> {
    cluster: &'a Cluster,
    name: String,
    target: Database,
    /// `CREATE SUBSCRIPTION`, until it has run.
    create: Option<String>,
    checked: Instant,
}

impl<'a> Builtin<'a> {
    pub fn new(
        cluster: &'a Cluster,
        name: &str,
        source: Database,
        target: Database,
        setup: Setup,
        streams: bool,
    ) -> Result<Self> {
        let oldest = source.installation.version.min(target.installation.version);
        let streaming = if streams { best_streaming(oldest) } else { "off" };
        // With `off`, a synchronous source would wait for the next cycle of the target's WAL writer.
        let commit = if setup.synchronous { "local" } else { "off" };
        let mut options = format!(
            "binary = true, copy_data = {}, streaming = {streaming}, synchronous_commit = {commit}",
            setup.copy
        );
        if setup.two_phase {
            options += ", two_phase = true";
        }
        if setup.group {
            options += ", origin = none";
        }
        if target.installation.version >= 15 {
            options += ", disable_on_error = true";
        }
        let create = format!(
            "CREATE SUBSCRIPTION {name} CONNECTION '{} gssencmode=disable' PUBLICATION {PUBLICATION} WITH ({options})",
            source.conninfo()
        );
        // Connect now, so that the lap does not include it.
        target.run("SELECT")?;
        Ok(Self { cluster, name: name.into(), target, create: Some(create), checked: Instant::now() })
    }
}

impl Driver for Builtin<'_> {
    fn start(&mut self) -> Result {
        self.target
            .run(&self.create.take().unwrap_or_else(|| format!("ALTER SUBSCRIPTION {} ENABLE", self.name)))
    }

    fn pause(&mut self) -> Result {
        self.target.run(&format!("ALTER SUBSCRIPTION {} DISABLE", self.name))
    }

    fn check(&mut self) -> Result {
        if self.checked.elapsed() < CHECK_EVERY {
            return Ok(());
        }
        self.checked = Instant::now();
        if self
            .target
            .holds(&format!("SELECT subenabled FROM pg_subscription WHERE subname = '{}'", self.name))?
        {
            return Ok(());
        }
        Err(stopped("the built-in subscriber", self.cluster))
    }

    fn is_ready(&mut self) -> Result<bool> {
        self.target.holds("SELECT NOT EXISTS (SELECT FROM pg_subscription_rel WHERE srsubstate <> 'r')")
    }

    fn pid(&self) -> Result<u32> {
        // Only the leader apply worker has a `received_lsn` and no `relid`.
        self.target.value(&format!(
            "SELECT pid FROM pg_stat_subscription
             WHERE subname = '{}' AND relid IS NULL AND received_lsn IS NOT NULL",
            self.name
        ))
    }

    fn remove(&mut self) -> Result {
        self.target.run(&format!("DROP SUBSCRIPTION {}", self.name))
    }
}
