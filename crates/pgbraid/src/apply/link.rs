//! What a writer does differently when its stream links two nodes of a group.

use std::time::{Duration, Instant};

use pgbraid_core::Lsn;
use pgbraid_core::apply::{DEPENDENCY_PREFIX, Dependency, Job};
use pgbraid_core::statement::{Method, Value};

use super::pipeline::{JobError, Pipeline, Purpose, StatementKey};
use crate::pg::{Db, Lock, Result, wait};
use crate::state::peers::Link;
use crate::state::{origin, ownership};

/// The application writes the same rows. In a deadlock with it, the writer must be the one that fails.
const SHORT_LOCK_TIMEOUT: &str = "SELECT set_config('lock_timeout', (setting::int / 4 + 1)::text, false) FROM pg_settings WHERE name = 'deadlock_timeout'";
/// Logical decoding leaves out each change and message that has an origin, and a whole transaction if its commit has one.
/// So after this statement the other nodes get the message, and none of the changes.
const ANNOUNCE: &str =
    "SELECT pg_logical_emit_message(true, $1::text, $2::text) FROM pg_replication_origin_session_reset()";
/// After an optimistic job has failed, the writer reads the stamps first for this long.
const CAREFUL_FOR: Duration = Duration::from_secs(10);
const FIRST_PAUSE: Duration = Duration::from_millis(10);
/// After this many pauses, a job's transient failure goes to the engine.
const MOST_PAUSES: usize = 3;

pub struct LinkWriter {
    link: Link,
    origin: String,
    failed_at: Option<Instant>,
}

impl LinkWriter {
    pub fn start(db: &mut Db, subscription: &str, link: Link, origin: String) -> Result<Self> {
        // The stream's control session has read how far the other links are. If a crash has ended that session, the target
        // may have lost those commits.
        if !Lock::ControlSessions(subscription).is_held_by_another(db)? {
            return Err(ownership::superseded());
        }
        db.execute(SHORT_LOCK_TIMEOUT)?;
        Ok(Self { link, origin, failed_at: None })
    }

    /// The method that assumes no conflict.
    pub fn optimistic(&self) -> Method {
        Method::Optimistic { stamps: matches!(self.link, Link::AmongMore(_)) }
    }

    /// Whether to try that method first. Only a job that begins its transaction can be run again.
    pub fn tries_optimistic(&self, job: &Job) -> bool {
        job.start.begins() && !job.resolves && self.failed_at.is_none_or(|at| at.elapsed() > CAREFUL_FOR)
    }

    pub fn note_failure(&mut self) {
        self.failed_at = Some(Instant::now());
    }

    /// The pauses before a job is run again after a lock timeout or a deadlock, which are normal in a group.
    pub fn pauses() -> impl Iterator<Item = Duration> {
        wait::backoff(FIRST_PAUSE, Duration::MAX).take(MOST_PAUSES)
    }

    /// Queues what comes before a transaction's first change.
    pub fn begin(&self, pipeline: &mut Pipeline<'_, '_>) -> Result<(), JobError> {
        let Link::AmongMore(_) = self.link else { return Ok(()) };
        let (key, origin) = (StatementKey::Fixed("take origin"), vec![Value::text(&self.origin)]);
        pipeline.cached(&key, || origin::TAKE_AGAIN.into(), origin, Purpose::Control)
    }

    /// Queues the message that this node has the source's writes up to `lsn`. Only COMMIT may follow.
    pub fn announce(
        &self,
        pipeline: &mut Pipeline<'_, '_>,
        lsn: Lsn,
        is_in_block: bool,
    ) -> Result<(), JobError> {
        let Link::AmongMore(peer) = self.link else { return Ok(()) };
        // What a deferred trigger writes must still have the origin. Outside a transaction block no trigger has fired.
        if is_in_block {
            pipeline.command("SET CONSTRAINTS ALL IMMEDIATE", Purpose::Commit)?;
        }
        let values = vec![Value::text(DEPENDENCY_PREFIX), Value::text(Dependency { peer, lsn })];
        pipeline.cached(&StatementKey::Fixed("announce"), || ANNOUNCE.into(), values, Purpose::Control)
    }
}
