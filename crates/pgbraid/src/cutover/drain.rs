//! Waits for the daemon to apply the source's commits.

use std::time::{Duration, Instant};

use pgbraid_core::{Lsn, Problem};
use pgbraid_pq::Interrupt;

use crate::pg::wait;
use crate::pg::{Connections, Db, Kind, Lock, Result};
use crate::source::{server, slot};
use crate::state::{self, Subscription, ownership, status};

/// Writes are stopped only once a commit has been applied within this time.
const SMALL_LAG: Duration = Duration::from_secs(1);
const SHORTEST_POLL: Duration = Duration::from_millis(1);
const CHECK_DAEMON_EVERY: Duration = Duration::from_millis(100);

/// The reason why the daemon applies nothing, if there is one.
pub fn obstacle(target: &mut Db, name: &str) -> Result<Option<Problem>> {
    let condition = status::condition(target, name)?;
    let problem = |state: &str| Problem::new(format!("subscription \"{name}\" is {state}"));
    Ok(if !Lock::Owner(name).is_held_by_another(target)? {
        let problem =
            problem("not running").detail("The cutover needs its daemon to apply the last commits.");
        Some(state::StartHint::read(target, name, None)?.add_to(problem))
    } else if condition.is_paused {
        Some(problem("paused").hint("Resume it first:").command("resume"))
    } else {
        let quoted = |problem: Problem, line: &str| problem.detail(format!("  {line}"));
        condition.blocked.map(|it| it.error.lines().fold(problem("blocked").hint("Fix that first."), quoted))
    })
}

/// Returns once the lag is small.
pub fn catch_up(
    both: &mut Connections<'_>,
    subscription: &Subscription,
    interrupt: &Interrupt,
) -> Result<()> {
    let mut is_unread = false;
    let outcome = wait::until(interrupt, CHECK_DAEMON_EVERY, || {
        let (started, mark) = (Instant::now(), server::mark(both.source)?);
        wait_for_lsn(both.target, subscription, mark, interrupt)?;
        // This may be a clone of the source, which has the same identity and perhaps the slot, but no walsender on it.
        is_unread =
            slot::find(both.source, &subscription.slot)?.is_some_and(|slot| slot.active_pid.is_none());
        let lag = started.elapsed();
        if lag > SMALL_LAG {
            tracing::info!("waiting for the lag to shrink from {:.1} s", lag.as_secs_f64());
        }
        Ok((!is_unread && lag <= SMALL_LAG).then_some(()))
    });
    let unread = is_unread.then(|| format!("Nothing reads slot \"{}\" on this source.", subscription.slot));
    outcome.map_err(|error| match error.kind {
        Kind::Interrupted => error.map(|problem| {
            problem
                .detail(unread.unwrap_or_default())
                .detail("It was waiting for the lag to fall under 1 s.")
                .hint("Let the lag shrink, or pass a longer --timeout. To watch the lag:")
                .command("status --watch")
        }),
        _ => error,
    })
}

/// Waits until all that committed before `lsn` is visible on the target. It may not be durable there yet.
pub fn wait_for_lsn(
    target: &mut Db,
    subscription: &Subscription,
    lsn: Lsn,
    interrupt: &Interrupt,
) -> Result<()> {
    let (mut checked_at, mut reached) = (Instant::now(), None);
    let check = || {
        reached = Some(state::progress(target, subscription)?.ok_or_else(ownership::superseded)?);
        if reached < Some(lsn) && checked_at.elapsed() > CHECK_DAEMON_EVERY {
            if let Some(problem) = obstacle(target, &subscription.name)? {
                return Err(Kind::Refused.because(problem));
            }
            checked_at = Instant::now();
        }
        Ok((reached >= Some(lsn)).then_some(()))
    };
    wait::until(interrupt, wait::growing(SHORTEST_POLL), check).map_err(|error| {
        let behind = reached.map(|reached| format!("The target was at {reached}, and had to reach {lsn}."));
        error.map(|problem| problem.detail(behind.unwrap_or_default()))
    })
}
