//! Keeps the target's sequences at the source's values, under `--follow-schema`.

use std::time::Duration;

use pgbraid_pq::Interrupt;

use crate::apply::SharedState;
use crate::ddl::sequences;
use crate::pg::wait::{self, LogOnce};
use crate::pg::{Connections, Db, Kind, READ_TIMEOUT, Result, Server, Servers};

const SHORTEST_PAUSE: Duration = Duration::from_millis(250);
const LONGEST_PAUSE: Duration = Duration::from_secs(10);
/// The pauses are this many times as long as the rounds, which bounds the load with thousands of sequences.
const PAUSE_FACTOR: u32 = 50;

/// Runs until `interrupt` is raised.
pub fn watch(
    servers: &Servers,
    trusts_owners: bool,
    shared: &SharedState,
    interrupt: &Interrupt,
) -> Result<()> {
    let (mut source, mut target, mut warnings, mut passed_at) = (None, None, LogOnce::default(), None);
    wait::until(interrupt, wait::proportional(PAUSE_FACTOR, SHORTEST_PAUSE, LONGEST_PAUSE), || {
        let (condition, is_shutting_down) =
            (shared.stats().condition.clone(), shared.source().is_shutting_down);
        // A smart shutdown of the source waits for this connection.
        source.take_if(|_| condition.is_paused || is_shutting_down);
        let Some(subscription) = shared.owned().filter(|it| it.follows_schema && !condition.is_paused) else {
            return Ok(None);
        };
        let purpose = format!("sequences {}", subscription.name);
        let outcome =
            connected(&mut target, servers.target.server(), &purpose, interrupt).and_then(|target| {
                match connected(&mut source, &servers.source, &purpose, interrupt) {
                    Ok(source) => sequences::follow(&mut Connections { source, target }, &subscription),
                    Err(_) if passed_at.replace(condition.applied) == Some(condition.applied) => Ok(None),
                    Err(_) => sequences::pass_rows(target, &subscription, trusts_owners).map(|()| None),
                }
            });
        let warning = outcome.unwrap_or_else(|error| {
            (source, target) = (None, None);
            (error.kind == Kind::Blocked)
                .then(|| *error.context("cannot update the target's sequences").problem)
        });
        if let Some(problem) = warning.filter(|problem| warnings.is_due(problem)) {
            tracing::warn!("{problem}");
        }
        Ok(None)
    })
}

fn connected<'a>(
    db: &'a mut Option<Db>,
    server: &Server,
    purpose: &str,
    interrupt: &Interrupt,
) -> Result<&'a mut Db> {
    let mut open = db.take().map_or_else(|| server.connect(purpose, interrupt), Ok)?;
    open.connection.set_timeout(READ_TIMEOUT);
    Ok(db.insert(open))
}
