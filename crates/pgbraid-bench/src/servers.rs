//! The source and the target, which serve one workload after another.
//!
//! Data is built once, in a template, and each lap gets a copy of its files. Making that copy ends
//! with a checkpoint, so every lap starts from the same bytes with nothing left to write.

use std::collections::HashMap;

use parking_lot::Mutex;
use pgbraid_sandbox::slow_disk::{Delays, SlowDisk};
use pgbraid_sandbox::{Cluster, Database, Installation, Result, Shutdown};

use crate::lap::Measure;

/// The publication in every source database. It holds the tables of the schema `public`.
pub const PUBLICATION: &str = "bench";

const CACHED_BUFFERS: &str = "1GB";
const SMALL_BUFFERS: &str = "64MB";

const SETTINGS: [(&str, &str); 9] = [
    ("shared_buffers", CACHED_BUFFERS),
    // Autovacuum would run during some laps and not others, and use transaction ids.
    ("autovacuum", "off"),
    // Later laps reuse WAL files, as a server that has been up for a while does.
    ("min_wal_size", "4GB"),
    ("max_locks_per_transaction", "256"),
    ("max_replication_slots", "100"),
    // The built-in subscriber gets as many copy workers as pgbraid, and no pause before one starts.
    ("max_sync_workers_per_subscription", "4"),
    ("max_logical_replication_workers", "12"),
    ("max_worker_processes", "24"),
    ("wal_retrieve_retry_interval", "10ms"),
];

/// `worker` is the default. It is pinned because `io_uring` would bypass the simulated disk.
const SETTINGS_FROM_18: [(&str, &str); 2] =
    [("io_method", "worker"), ("max_active_replication_origins", "100")];

/// Every database gets a counter. When an increment is visible on the target, the stream has got that far.
const COMMON_OBJECTS: &str = "
    CREATE EXTENSION pg_prewarm;
    CREATE TABLE milestone (id int PRIMARY KEY, reached int NOT NULL);
    INSERT INTO milestone VALUES (1, 0)";

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Disk {
    /// The real disk, with shared buffers that hold the tables.
    Cached,
    /// A simulated disk, with shared buffers that are too small for the tables.
    Slow,
}

/// Fills a new database, with the same rows on whichever server.
pub type Fill<'a> = &'a (dyn Fn(&Database) -> Result + Sync);

pub struct Server {
    pub cluster: Cluster,
    /// The database's name for each template's name.
    templates: Mutex<HashMap<String, String>>,
}

impl Server {
    fn start(installation: &Installation, settings: &[(&str, &str)]) -> Result<Self> {
        let newer = if installation.version >= 18 { &SETTINGS_FROM_18[..] } else { &[] };
        let cluster = Cluster::new(installation, &[&SETTINGS[..], newer, settings].concat())?;
        Ok(Self { cluster, templates: Mutex::default() })
    }

    /// A new database, filled and vacuumed.
    pub fn build(&self, fill: Fill<'_>) -> Result<Database> {
        let database = self.cluster.create_database("")?;
        database.run("SET synchronous_commit = off; SET maintenance_work_mem = '256MB'")?;
        fill(&database)?;
        database.run(COMMON_OBJECTS)?;
        database.run("VACUUM (FREEZE, ANALYZE)")?;
        database.disconnect();
        Ok(database)
    }

    /// Returns the name of the template's database, which `fill` builds on first use.
    pub fn template(&self, name: &str, fill: Fill<'_>) -> Result<String> {
        let mut templates = self.templates.lock();
        if !templates.contains_key(name) {
            templates.insert(name.into(), self.build(fill)?.name);
        }
        Ok(templates[name].clone())
    }

    pub fn copy_of(&self, name: &str, fill: Fill<'_>) -> Result<Database> {
        let template = self.template(name, fill)?;
        let strategy = if self.cluster.installation.version >= 15 { "STRATEGY FILE_COPY" } else { "" };
        self.cluster.create_database(&format!("TEMPLATE {template} {strategy}"))
    }

    pub fn discard(&self, database: &Database) -> Result {
        database.disconnect();
        self.cluster.admin().run(&format!("DROP DATABASE {} WITH (FORCE)", database.name))
    }
}

pub struct Servers {
    pub source: Server,
    pub target: Server,
    slow_disk: Option<SlowDisk>,
}

impl Servers {
    /// `settings` are for both, beyond the usual ones.
    pub fn start([source, target]: &[Installation; 2], settings: &[(&str, &str)]) -> Result<Self> {
        let (source, target) =
            in_parallel(|| Server::start(source, settings), || Server::start(target, settings))?;
        Ok(Self { source, target, slow_disk: None })
    }

    /// Restarts the target, if it is on the other disk.
    pub fn use_disk(&mut self, disk: Disk) -> Result {
        let (cluster, is_slow) = (&self.target.cluster, disk == Disk::Slow);
        if is_slow == self.slow_disk.is_some() {
            return Ok(());
        }
        cluster.configure("shared_buffers", if is_slow { SMALL_BUFFERS } else { CACHED_BUFFERS })?;
        cluster.stop(Shutdown::Fast)?;
        self.slow_disk = is_slow.then(|| SlowDisk::build(cluster.folder())).transpose()?;
        self.start_target()
    }

    fn start_target(&self) -> Result {
        let environment: Vec<_> = self.slow_disk.iter().flat_map(SlowDisk::environment).collect();
        self.target.cluster.start_with(&environment)
    }

    /// Changes a setting on both servers, and restarts them.
    pub fn restart_with(&self, name: &str, value: &str) -> Result {
        let stop =
            |cluster: &Cluster| cluster.configure(name, value).and_then(|()| cluster.stop(Shutdown::Fast));
        let source = || stop(&self.source.cluster).and_then(|()| self.source.cluster.start());
        in_parallel(source, || stop(&self.target.cluster).and_then(|()| self.start_target())).map(drop)
    }

    /// Equal databases on the source and the target. The source's is published.
    pub fn pair(&self, template: &str, fill: Fill<'_>) -> Result<(Database, Database)> {
        let pair =
            in_parallel(|| self.source.copy_of(template, fill), || self.target.copy_of(template, fill))?;
        publish(&pair.0).map(|()| pair)
    }

    pub fn discard_pair(&self, source: &Database, target: &Database) -> Result {
        in_parallel(|| self.source.discard(source), || self.target.discard(target)).map(drop)
    }

    /// Runs the timed part of a lap with the target either cached or slowed.
    ///
    /// It also returns what the simulated disk counted.
    pub fn on_disk<T>(
        &self,
        target: &Database,
        timed: impl FnOnce() -> Result<T>,
    ) -> Result<(T, Vec<(Measure, f64)>)> {
        let Some(disk) = &self.slow_disk else {
            return warm(target).and_then(|()| Ok((timed()?, Vec::new())));
        };
        let (value, Delays { reads, flushes }) = disk.with_delays(timed)?;
        Ok((value, vec![(Measure::DelayedReads, reads as f64), (Measure::DelayedFlushes, flushes as f64)]))
    }

    /// Stops both servers immediately, so that anything that waits on them fails.
    pub fn halt(&self) {
        for server in [&self.source, &self.target] {
            server.cluster.stop(Shutdown::Immediate).ok();
        }
    }
}

pub fn public_tables(database: &Database) -> Result<Vec<String>> {
    database.rows("SELECT quote_ident(tablename) FROM pg_tables WHERE schemaname = 'public'")
}

/// Creates [`PUBLICATION`]. It lists its tables, so that other schemas stay out of it.
pub fn publish(source: &Database) -> Result {
    source.run(&format!("CREATE PUBLICATION {PUBLICATION} FOR TABLE {}", public_tables(source)?.join(", ")))
}

/// Runs statements that each create a table. A new table holds several locks, so they are split over transactions.
pub fn create_tables(database: &Database, statements: impl Iterator<Item = String>) -> Result {
    statements.collect::<Vec<_>>().chunks(100).try_for_each(|chunk| database.run(&chunk.concat()))
}

/// Reads the tables and indexes into shared buffers.
pub fn warm(database: &Database) -> Result {
    database.run(
        "SELECT pg_prewarm(oid) FROM pg_class
         WHERE relnamespace = 'public'::regnamespace AND relkind IN ('r', 'i')",
    )
}

/// Runs two closures in parallel, usually one for each server.
pub fn in_parallel<A: Send, B>(
    first: impl FnOnce() -> Result<A> + Send,
    second: impl FnOnce() -> Result<B>,
) -> Result<(A, B)> {
    std::thread::scope(|scope| {
        let (first, second) = (scope.spawn(first), second());
        Ok((first.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic))?, second?))
    })
}
