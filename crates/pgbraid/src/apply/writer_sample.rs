//! Asks the target what the writers are doing, and how many more it would accept.

use std::sync::atomic::Ordering;
use std::time::{Duration, Instant};

use pgbraid_core::apply::Activity;
use pgbraid_core::text::array;

use super::writer_pool::PoolShared;
use crate::catalog::connections;
use crate::pg::{Db, Result};

/// The free connections are counted again after this long.
const COUNT_LASTS: Duration = Duration::from_secs(1);

/// `free` keeps the number of free connections, with the time when they were counted.
pub fn sample(db: &mut Db, shared: &PoolShared<'_>, free: &mut Option<(usize, Instant)>) -> Result<Activity> {
    let (free_connections, _) = match free.filter(|(_, at)| at.elapsed() < COUNT_LASTS) {
        _ if shared.is_pooled.load(Ordering::Relaxed) => (0, Instant::now()),
        Some(counted) => counted,
        None => {
            let limits = connections::limits(db, &shared.context.subscription.name)?;
            *free.insert((
                limits.iter().map(connections::Limit::free).min().unwrap_or_default(),
                Instant::now(),
            ))
        }
    };
    let pids = array(shared.pids.iter().map(|pid| pid.load(Ordering::Relaxed)).filter(|&pid| pid != 0));
    // A backend also waits for a read that another has started.
    let sql = "SELECT count(*) AS active, $2::int AS free_connections,
                      count(*) FILTER (WHERE wait_event IN ('DataFileRead', 'BufferIO', 'BufferIo', 'AioIoCompletion')) AS reading
               FROM pg_stat_get_activity(NULL) WHERE pid = ANY ($1::int[]) AND state = 'active' AND wait_event IS DISTINCT FROM 'ClientRead'";
    db.row(sql, &[&pids, &free_connections.to_string()])?.ok_or_else(|| db.unexpected("no row"))
}
