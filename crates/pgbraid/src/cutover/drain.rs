//! Waits for the daemon to bring the source's commits to the target.

use std::time::{Duration, Instant};

use pgbraid_core::{Lsn, Problem};
use pgbraid_pq::Interrupt;

use super::locks::sleep;
use crate::pg::{Connections, Db, Error, Kind, Result};
use crate::source::{server, slot};
use crate::state::{self, Subscription, ownership, status};

/// Writes are stopped only once a commit has taken no longer than this to arrive.
const SMALL_LAG: Duration = Duration::from_secs(1);
/// The bounds on the pause between two looks, which is a twentieth of the wait so far.
const POLL: (Duration, Duration) = (Duration::from_millis(1), Duration::from_millis(50));
/// The daemon is looked at this often.
const WATCH_EVERY: Duration = Duration::from_millis(100);

/// Why nothing would arrive.
pub fn obstacle(target: &mut Db, name: &str) -> Result<Option<Problem>> {
    let condition = status::condition(target, name)?;
    let problem = |state: &str| Problem::new(format!("subscription \"{name}\" is {state}"));
    Ok(if !ownership::is_locked(target, name)? {
        Some(problem("not running").hint("Start pgbraid run, which applies the last commits."))
    } else if condition.is_paused {
        Some(problem("paused").hint("Run pgbraid resume."))
    } else {
        let quoted = |problem: Problem, line: &str| problem.detail(format!("  {line}"));
        condition.error.map(|error| error.lines().fold(problem("blocked").hint("Mend that first."), quoted))
    })
}

/// Returns once the lag is small.
pub fn catch_up(
    both: &mut Connections<'_>,
    subscription: &Subscription,
    interrupt: &Interrupt,
) -> Result<()> {
    let mut rounds = || {
        loop {
            let (started, mark) = (Instant::now(), server::mark(both.source)?);
            await_mark(both.target, subscription, mark, interrupt)?;
            // A clone of the source has its identity and perhaps its slot, but not the slot's reader.
            if slot::find(both.source, &subscription.slot)?.is_some_and(|slot| slot.active_pid.is_none()) {
                let unread = format!("Nothing reads slot \"{}\" on this source.", subscription.slot);
                sleep(WATCH_EVERY, interrupt).map_err(|error| error.map(|problem| problem.detail(unread)))?;
            } else if started.elapsed() > SMALL_LAG {
                tracing::info!("waiting for the lag to shrink from {:.1} s", started.elapsed().as_secs_f64());
            } else {
                return Ok(());
            }
        }
    };
    rounds().map_err(|error: Error| match error.kind {
        Kind::Interrupted => error.map(|problem| {
            problem
                .detail("It was waiting for the lag to fall under 1 s.")
                .hint("pgbraid status shows the lag. Let it shrink, or pass a longer --timeout.")
        }),
        _ => error,
    })
}

/// Waits until all that committed before `mark` is visible on the target. It may not be durable yet.
pub fn await_mark(
    target: &mut Db,
    subscription: &Subscription,
    mark: Lsn,
    interrupt: &Interrupt,
) -> Result<()> {
    let (started, mut watched, mut reached) = (Instant::now(), Instant::now(), None);
    let mut wait = || {
        loop {
            reached = Some(state::progress(target, subscription)?.ok_or_else(ownership::superseded)?);
            if reached >= Some(mark) {
                return Ok(());
            }
            if watched.elapsed() > WATCH_EVERY {
                obstacle(target, &subscription.name)?
                    .map_or(Ok(()), |problem| Err(Kind::Refused.because(problem)))?;
                watched = Instant::now();
            }
            sleep((started.elapsed() / 20).clamp(POLL.0, POLL.1), interrupt)?;
        }
    };
    wait().map_err(|error: Error| {
        let behind = reached.map(|reached| format!("The target was at {reached}, and had to reach {mark}."));
        error.map(|problem| problem.detail(behind.unwrap_or_default()))
    })
}
