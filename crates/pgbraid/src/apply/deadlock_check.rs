//! Asks the target which sessions a writer waits for. The samples of the writers use the same connection.
//!
//! The server cannot see a deadlock that runs through the commit order.

use std::sync::atomic::Ordering;

use crossbeam_channel::Receiver;
use pgbraid_core::apply::{BatchId, Blocker, Event};

use super::writer_pool::PoolShared;
use super::writer_sample::sample;
use crate::pg::{Db, Result};

/// What `pg_blocking_pids` gives for a prepared transaction.
const PREPARED_TRANSACTION_PID: i32 = 0;

pub enum Request {
    FindBlockers { writer: usize, batch_id: BatchId },
    Sample,
}

/// Answers each request with an event. Most streams have none, so it connects at the first.
pub fn serve(shared: &PoolShared<'_>, requests: Receiver<Request>) -> Result<()> {
    let (purpose, mut idle) = (format!("deadlock check {}", shared.context.subscription.name), None);
    let pid_of = |writer: usize| shared.pids[writer].load(Ordering::Relaxed);
    let classify = |pid| match pid {
        PREPARED_TRANSACTION_PID => Blocker::PreparedTransaction,
        _ => (0..shared.pids.len())
            .find(|&writer| pid_of(writer) == pid)
            .map_or(Blocker::OtherSession, Blocker::Writer),
    };
    let mut free = None;
    for request in requests {
        let db = idle.take().map_or_else(|| shared.context.target.connect(&purpose, &shared.stream_over), Ok);
        let event = match request {
            Request::FindBlockers { writer, batch_id } => {
                let blockers =
                    blocking_pids(idle.insert(db?), pid_of(writer))?.into_iter().map(classify).collect();
                Event::Blockers { batch_id, blockers }
            }
            // The stream does not depend on a sample, so it goes on if the target has no connection left for one.
            Request::Sample => {
                let sampled = db.and_then(|mut db| Ok((sample(&mut db, shared, &mut free)?, db))).ok();
                let activity;
                (activity, idle) = sampled.unzip();
                Event::Sampled(activity)
            }
        };
        shared.events.post_event(event);
    }
    Ok(())
}

/// The backends that the backend `pid` waits for, directly or through others.
fn blocking_pids(db: &mut Db, pid: i32) -> Result<Vec<i32>> {
    // Most checks find no wait at all, and this query finds that out cheaply.
    if db.execute(&format!("SELECT WHERE pg_blocking_pids({pid}) <> '{{}}'"))?.is_empty() {
        return Ok(Vec::new());
    }
    // A wait for the lock that extends a table does not count, because nobody holds that lock until a commit.
    let sql = "WITH RECURSIVE blocker(pid) AS (
                   SELECT unnest(pg_blocking_pids($1::int))
                   WHERE NOT EXISTS (SELECT FROM pg_stat_get_activity($1::int) WHERE wait_event = 'extend')
                   UNION SELECT unnest(pg_blocking_pids(pid)) FROM blocker WHERE pid <> 0)
               SELECT pid FROM blocker";
    db.column(sql, &[&pid.to_string()])
}
