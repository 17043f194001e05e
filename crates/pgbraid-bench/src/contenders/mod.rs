//! The subscribers that race, behind one interface.
//!
//! Whatever can be seen from outside, such as a transaction's arrival, is observed here in the same
//! way for all. A [`Driver`] adds only what differs.

mod in_target;
mod pgbraid;

use std::fmt;
use std::time::Instant;

use pgbraid_sandbox::{Database, Error, Result, Subscriber};
use serde::{Serialize, Serializer};

pub use self::in_target::best_streaming;
use self::in_target::{InTarget, builtin, pglogical};
use crate::accounting::Usage;
use crate::compare::require_equal;
use crate::lap::Measure;
use crate::race::Race;

/// Marks a place in the stream, for [`Subscription::await_milestone`].
pub const MILESTONE: &str = "UPDATE milestone SET reached = reached + 1";

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord)]
pub enum Contender {
    #[default]
    Pgbraid,
    /// pgbraid with one more argument.
    Flag(&'static str),
    /// pgbraid with this many writers, whatever the [`Setup`] says.
    Writers(u32),
    /// `CREATE SUBSCRIPTION` at its fastest.
    Builtin,
    /// `CREATE SUBSCRIPTION` with `streaming = off`.
    BuiltinUnstreamed,
    Pglogical,
    /// A program that only copies, by its name.
    Program(&'static str),
}

impl Contender {
    pub fn is_pgbraid(self) -> bool {
        matches!(self, Self::Pgbraid | Self::Flag(_) | Self::Writers(_))
    }
}

/// The contender's name in the raw results.
impl fmt::Display for Contender {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Pgbraid => f.write_str("pgbraid"),
            Self::Flag(flag) => write!(f, "pgbraid {flag}"),
            Self::Writers(writers) => write!(f, "pgbraid --writers={writers}"),
            Self::Builtin => f.write_str("builtin"),
            Self::BuiltinUnstreamed => f.write_str("builtin_unstreamed"),
            Self::Pglogical => f.write_str("pglogical"),
            Self::Program(name) => f.write_str(name),
        }
    }
}

impl Serialize for Contender {
    fn serialize<S: Serializer>(&self, serializer: S) -> std::result::Result<S::Ok, S::Error> {
        serializer.collect_str(self)
    }
}

/// What a workload asks of a subscription.
#[derive(Debug, Clone, Copy, Default)]
pub struct Setup {
    /// Copy the tables first; otherwise both sides start equal.
    pub copy: bool,
    /// Be the source's synchronous standby.
    pub synchronous: bool,
    pub two_phase: bool,
    /// pgbraid's `--writers`, in place of its default.
    pub writers: Option<u32>,
    /// Reach the source through this port.
    pub proxy: Option<u16>,
    /// Reach the target through this port. Only pgbraid connects to the target.
    pub target_proxy: Option<u16>,
    /// Be a link of a two-node group, or for the built-in subscriber have `origin = none`.
    pub group: bool,
}

impl Setup {
    /// The `--writers` that this contender is given, if any.
    pub fn writers_of(self, contender: Contender) -> Option<u32> {
        match contender {
            Contender::Writers(writers) => Some(writers),
            _ => self.writers.filter(|_| contender.is_pgbraid()),
        }
    }
}

/// How one kind of subscriber is run.
trait Driver {
    /// Creates the subscription, or resumes it.
    fn start(&mut self) -> Result;
    fn pause(&mut self) -> Result;
    /// Fails if the subscriber has stopped on an error. This is cheap enough for a timed loop.
    fn check(&mut self) -> Result;
    /// Whether the slot exists and every table is ready.
    fn is_ready(&mut self) -> Result<bool>;
    /// The process that receives the stream.
    fn pid(&self) -> Result<u32>;
    /// Leaves nothing on the source, and the target's database free to be dropped.
    fn remove(&mut self) -> Result;
}

/// One contender between two databases. After an error, the servers must not be used again.
pub struct Subscription<'a> {
    pub contender: Contender,
    pub target: Database,
    source: Database,
    pub race: &'a Race<'a>,
    /// Its name is also the slot's and the `application_name` on the source, except in a group and for pglogical.
    pub subscriber: Subscriber,
    setup: Setup,
    driver: Box<dyn Driver + 'a>,
}

impl<'a> Subscription<'a> {
    /// Nothing happens on the servers before [`start`](Self::start).
    pub fn new(
        race: &'a Race<'a>,
        contender: Contender,
        source: &Database,
        target: &Database,
        setup: Setup,
    ) -> Result<Self> {
        let reach =
            |end: &Database, proxy: Option<u16>| proxy.map_or_else(|| end.clone(), |port| end.through(port));
        let subscriber = race.subscriber(reach(source, setup.proxy), reach(target, setup.target_proxy))?;
        let in_target = |sql| InTarget::new(&race.servers.target.cluster, sql, target.clone()).map(Box::new);
        let driver: Box<dyn Driver> = match contender {
            Contender::Builtin => in_target(builtin(&subscriber, setup, true))?,
            Contender::BuiltinUnstreamed => in_target(builtin(&subscriber, setup, false))?,
            Contender::Pglogical => in_target(pglogical(&subscriber)?)?,
            _ => Box::new(pgbraid::Pgbraid::new(race, contender, subscriber.clone(), setup)?),
        };
        let (source, target) = (source.clone(), target.clone());
        // Connect now, so that the lap does not include it.
        source.run("SELECT").and_then(|()| target.run("SELECT"))?;
        Ok(Self { contender, target, source, race, subscriber, setup, driver })
    }

    /// Creates or resumes the subscription, and does not wait for it.
    pub fn start(&mut self) -> Result {
        self.driver.start()
    }

    pub fn check(&mut self) -> Result {
        self.driver.check()
    }

    /// Waits until every table is copied and followed.
    pub fn await_ready(&mut self) -> Result {
        self.until("the tables to be ready", |this| this.driver.is_ready())
    }

    /// Creates the subscription, and waits until `setup` is in effect and a first transaction has arrived.
    pub fn establish(mut self) -> Result<Self> {
        self.start()?;
        self.await_ready()?;
        let name = self.subscriber.name.clone();
        if self.setup.two_phase {
            let query = format!("SELECT two_phase FROM pg_replication_slots WHERE slot_name = '{name}'");
            self.until("two-phase decoding", |this| this.source.holds(&query))?;
        }
        self.flush()?;
        if self.setup.synchronous {
            self.race.servers.source.cluster.configure("synchronous_standby_names", &name)?;
            let query = format!(
                "SELECT sync_state = 'sync' FROM pg_stat_replication WHERE application_name = '{name}'"
            );
            self.until("the subscriber to become synchronous", |this| this.source.holds(&query))?;
            // Commits wait only once the checkpointer has read the setting, as it does before a checkpoint.
            self.source.run("CHECKPOINT")?;
        }
        Ok(self)
    }

    /// Stops the subscriber, so that a backlog can build up. All other subscriptions to the source must be paused.
    pub fn pause(&mut self) -> Result {
        self.driver.pause()?;
        let idle = "SELECT NOT bool_or(active) FROM pg_replication_slots WHERE database = current_database()";
        self.race.watchdog.until("the slot to be released", || self.source.holds(idle))
    }

    /// Waits until the source's latest [`MILESTONE`] is visible on the target, and says when that was.
    ///
    /// If the contender commits in the source's order, all that came before is visible too.
    pub fn await_milestone(&mut self) -> Result<Instant> {
        let reached: u32 = self.source.value("SELECT reached FROM milestone")?;
        let query = format!("SELECT reached >= {reached} FROM milestone");
        self.until("the last transaction", |this| this.target.holds(&query))?;
        Ok(Instant::now())
    }

    /// Commits a milestone, and waits for it.
    pub fn flush(&mut self) -> Result<Instant> {
        self.source.run(&format!("SET LOCAL synchronous_commit = local; {MILESTONE}"))?;
        self.await_milestone()
    }

    /// The CPU time of the subscriber's process since it last started.
    pub fn cpu(&self) -> Result<(Measure, f64)> {
        Ok((Measure::CpuSeconds, Usage::of(self.driver.pid()?)?.cpu_seconds))
    }

    /// Only for pgbraid, because a backend's resident memory is mostly shared buffers.
    pub fn peak_memory(&self) -> Result<Option<(Measure, f64)>> {
        let peak = || Ok((Measure::PeakMegabytes, Usage::of(self.driver.pid()?)?.peak_megabytes));
        self.contender.is_pgbraid().then(peak).transpose()
    }

    /// Compares the tables, and removes the subscription.
    pub fn finish(&mut self) -> Result {
        if self.setup.synchronous {
            self.race.servers.source.cluster.configure("synchronous_standby_names", "")?;
        }
        require_equal(&self.source, &self.target)
            .map_err(|error| Error(format!("after a lap of {}: {error}", self.contender)))?;
        self.remove()
    }

    pub fn remove(&mut self) -> Result {
        self.driver.remove()
    }

    /// Polls `holds` until it returns true, and fails if the subscriber stops meanwhile.
    pub fn until(&mut self, what: &str, mut holds: impl FnMut(&mut Self) -> Result<bool>) -> Result {
        self.race.watchdog.until(what, || self.check().and_then(|()| holds(self)))
    }
}
