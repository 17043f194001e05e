//! `pause`, `resume`, `set` and `skip`. Each stores a request in the state, where the daemon finds it.

use std::time::Duration;

use pgbraid_core::{Lsn, Problem};
use pgbraid_pq::Interrupt;

use crate::pg::{Db, Kind, Result};
use crate::state::settings::{Settings, connections};
use crate::state::{self, control, status};

/// A daemon that is streaming acknowledges new settings sooner than this.
const SET_TIMEOUT: Duration = Duration::from_secs(3);

/// What became of a request. In every case it stays stored.
pub enum Reply {
    Acknowledged,
    NoDaemon,
    TimedOut,
}

fn wait_for_reply(target: &mut Db, name: &str, request: i64, deadline: &Interrupt) -> Result<Reply> {
    match control::wait_for_ack(target, name, request, deadline) {
        Ok(true) => Ok(Reply::Acknowledged),
        Ok(false) => Ok(Reply::NoDaemon),
        Err(error) if error.kind == Kind::Interrupted => Ok(Reply::TimedOut),
        Err(error) => Err(error),
    }
}

/// Returns the LSN at which the daemon has paused, or `None` if no daemon is running.
pub fn pause(target: &mut Db, name: &str, deadline: &Interrupt) -> Result<Option<Lsn>> {
    state::require(target, name)?;
    let request = control::set_paused(target, name, true)?;
    match wait_for_reply(target, name, request, deadline)? {
        Reply::Acknowledged => Ok(Some(state::require(target, name)?.progress.unwrap_or_default())),
        Reply::NoDaemon => Ok(None),
        Reply::TimedOut => Err(Kind::TimedOut.because(
            Problem::new(format!("timed out waiting for subscription \"{name}\" to pause"))
                .detail(
                    "The daemon first applies the changes that it has received, and finishes an initial copy. Then it will pause.",
                )
                .hint("To cancel the request:")
                .command(format!("resume --name {name}")),
        )),
    }
}

/// Returns whether the subscription was paused.
pub fn resume(target: &mut Db, name: &str) -> Result<bool> {
    let was_paused = state::require(target, name)?.paused;
    control::set_paused(target, name, false)?;
    Ok(was_paused)
}

/// Returns the number of writers that the settings ask for. Fails if it is more than the daemon's `--max-writers`.
pub fn check_writers(target: &mut Db, name: &str, settings: &Settings) -> Result<Option<usize>> {
    let max = control::max_writers(target, name)?;
    match settings.get("writers").and_then(|count| connections(count).ok()) {
        Some(count) if count > max => Err(Kind::Usage.because(
            Problem::new(format!("writers={count} is more than the subscription's --max-writers, {max}"))
                .hint(format!("Restart the daemon with --max-writers {count} first.")),
        )),
        count => Ok(count),
    }
}

/// Stores the settings. It does not wait for a daemon that is copying or blocked, which could take long.
pub fn set(target: &mut Db, name: &str, settings: &Settings) -> Result<Reply> {
    let request = control::set(target, name, settings)?;
    let condition = status::condition(target, name)?;
    let timeout =
        if condition.is_starting || condition.error().is_some() { Duration::ZERO } else { SET_TIMEOUT };
    wait_for_reply(target, name, request, &Interrupt::default().with_timeout(timeout))
}

/// Asks the daemon to skip the transaction that committed at `lsn`, which must be one that blocks it.
pub fn skip(target: &mut Db, name: &str, lsn: Lsn) -> Result<()> {
    state::require(target, name)?;
    let blocking: Vec<Lsn> = state::blocked(target, name)?.iter().filter_map(|it| it.commit_lsn).collect();
    if blocking.contains(&lsn) {
        return state::set_skip(target, name, lsn);
    }
    let problem = Problem::new(format!(
        "cannot skip {lsn}: no transaction with that commit LSN blocks subscription \"{name}\""
    ));
    Err(Kind::Refused.because(match blocking.first() {
        Some(commit) => {
            problem.hint(format!("The transaction that blocks the subscription has the commit LSN {commit}."))
        }
        None => problem.detail("No transaction blocks it."),
    }))
}

/// Asks the daemon to skip the schema change whose message is at `lsn`, which must be the one that blocks it.
pub fn skip_command(target: &mut Db, name: &str, lsn: Lsn) -> Result<()> {
    state::require(target, name)?;
    let is_named = |line: &str| line.ends_with(&format!(" --command {lsn}"));
    if state::blocked(target, name)?.iter().any(|blocked| blocked.error.lines().any(is_named)) {
        return state::ddl::skip(target, name, lsn);
    }
    let problem =
        Problem::new(format!("cannot skip {lsn}: no command with that LSN blocks subscription \"{name}\""));
    Err(Kind::Refused.because(
        problem
            .hint("To see what blocks the subscription, and the command to skip it:")
            .command(format!("status --name {name}")),
    ))
}
