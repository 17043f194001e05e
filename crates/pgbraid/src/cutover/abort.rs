//! Undoes a cutover that has not reached its commit point.
//!
//! `--abort` and a cutover that fails run the same code, over new connections. The fence is opened before the target is
//! contacted, unless the gate says that the target may have taken over.

use std::time::Duration;

use pgbraid_core::Problem;
use pgbraid_core::cutover::Gate;
use pgbraid_pq::Interrupt;

use super::{fence, locks, reverse};
use crate::catalog::fences::{self, Fence};
use crate::pg::{Db, Error, Kind, Result, Server, Side, sqlstate, wait};
use crate::report::hints;
use crate::source::server;
use crate::state::{self, Subscription};

const RECONNECT: Duration = Duration::from_millis(200);

pub struct Abort<'a> {
    pub name: &'a str,
    pub source: &'a Server,
    /// An error here is reported only if the target turns out to be needed.
    pub target: Result<Server>,
    /// The backends of the attempt that has just failed in this process. `None` under `--abort`.
    pub former: Option<Pids>,
    pub interrupt: &'a Interrupt,
}

#[derive(Clone, Copy)]
pub struct Pids {
    pub source: i32,
    pub target: i32,
}

/// A source that accepts writes again. The triggers of its open fences are still there.
pub struct Unfenced {
    source: Db,
    pub fences: Vec<Fence>,
    pub was_closed: bool,
}

impl Abort<'_> {
    /// Opens the fence. `consent` is called first if the fence's subscription no longer exists.
    pub fn lift(&self, consent: impl FnOnce() -> Result<()>) -> Result<Unfenced> {
        let (name, mut source) = (self.name, self.connect_to_source()?);
        locks::lock_cutover(&mut source, name, self.former.map(|pids| pids.source), self.interrupt)?;
        let mut fences = fences::all(&mut source, name)?;
        let mut was_closed = open(&mut source, &mut fences, |fence| fence.gate == Gate::Closed)?;
        let sealed = fences.iter().find(|fence| fence.gate != Gate::Open);
        match (self.ask_target(&mut source, sealed), sealed) {
            (Err(error), Some(sealed)) => return Err(undecided(error, sealed)),
            (Err(error), None) if fences.is_empty() && self.former.is_none() => return Err(error),
            (Err(error), None) => {
                let hint = "If the cutover had --reverse, its slot on the target keeps WAL. When the target can be reached, run:";
                tracing::warn!(
                    "{}",
                    Problem::new(error.problem.message).hint(hint).command("cutover --abort")
                );
            }
            (Ok(Some(it)), Some(_)) if it.phase.is_cut_over() => return Err(self.too_late()),
            (Ok(Some(it)), None) if it.phase.is_cut_over() => {}
            (Ok(Some(subscription)), _) => {
                was_closed |= open(&mut source, &mut fences, |fence| fence.token == subscription.token)?;
            }
            (Ok(None), Some(_)) => {
                consent()?;
                was_closed |= open(&mut source, &mut fences, |_| true)?;
            }
            (Ok(None), None) if fences.is_empty() => {
                let problem =
                    Problem::new(format!("neither side knows of a cutover of subscription \"{name}\""));
                return Err(Kind::Refused.because(problem.hint("Check --name, --source and --target.")));
            }
            (Ok(None), None) => {}
        }
        fences.retain(|fence| fence.gate == Gate::Open);
        Ok(Unfenced { source, fences, was_closed })
    }

    /// After a failed attempt this waits for the source, because a source that has crashed restarts with its fence
    /// closed.
    fn connect_to_source(&self) -> Result<Db> {
        let is_outage =
            |error: &Error| error.kind == Kind::Transient && !error.has_code(sqlstate::CONNECTION_REJECTED);
        let connect = || self.source.connect(&format!("cutover {}", self.name), self.interrupt);
        let mut last_outage = None;
        let connected = wait::until(self.interrupt, RECONNECT, || match connect() {
            Err(error) if self.former.is_some() && is_outage(&error) => {
                last_outage = Some(error);
                Ok(None)
            }
            outcome => outcome.map(Some),
        });
        // The connection's error says more than "interrupted".
        connected.map_err(|error| last_outage.filter(|_| error.kind == Kind::Interrupted).unwrap_or(error))
    }

    /// Reads the subscription once no commit point can be in progress. Unless it is cut over, this also removes the
    /// slot and the publication of the reverse subscription.
    fn ask_target(&self, source: &mut Db, sealed: Option<&Fence>) -> Result<Option<Subscription>> {
        let server = self.target.clone()?.with_encoding_of(source);
        let target = &mut server.connect(&format!("cutover {}", self.name), self.interrupt)?;
        let Some(subscription) = state::load(target, self.name)? else {
            return match sealed.and_then(|fence| fence.target.as_ref()) {
                Some(meant) if *meant != fence::database_identity(target)? => {
                    let problem = Problem::new("the cutover was to another database than this target");
                    Err(Kind::Refused.because(problem.hint(format!("Check {}.", Side::Target.flag()))))
                }
                _ => Ok(None),
            };
        };
        server::require_same(source, &subscription.source, self.name)?;
        locks::lock_cutover(target, self.name, self.former.map(|pids| pids.target), self.interrupt)?;
        let subscription = state::require(target, self.name)?;
        if !subscription.phase.is_cut_over() {
            reverse::discard(target, &subscription, self.interrupt)?;
        }
        Ok(Some(subscription))
    }

    fn too_late(&self) -> Error {
        let name = self.name;
        let problem = Problem::new(format!(
            "it is too late to abort: the target of subscription \"{name}\" has taken over"
        ))
        .detail("The target may have writes that the source lacks. The source still refuses writes.")
        .hint("If the cutover had --reverse, this goes back to the source:")
        .command(hints::in_other_direction("cutover"))
        .hint("To let both sides accept writes instead, without replication between them:")
        .command("drop")
        .command("cutover --abort");
        Kind::Refused.because(problem)
    }
}

impl Unfenced {
    pub fn remove_triggers(&mut self, give_up: &Interrupt) -> Result<()> {
        self.fences.iter().try_for_each(|fence| fence.remove(&mut self.source, give_up))
    }
}

/// Opens the chosen fences, and returns whether any of them was closed.
fn open(source: &mut Db, fences: &mut [Fence], is_meant: impl Fn(&Fence) -> bool) -> Result<bool> {
    let mut closed = Vec::from_iter(fences.iter_mut().filter(|it| it.gate != Gate::Open && is_meant(it)));
    closed.iter_mut().try_for_each(|fence| fence.open(source))?;
    Ok(!closed.is_empty())
}

fn undecided(error: Error, fence: &Fence) -> Error {
    error.map(|problem| {
        problem
            .detail("The target may have taken over, and only the target has that information. The source still refuses writes.")
            .hint("If the target is lost, and you accept losing the data that only the target has, run this on the source:")
            .run(format!("{};", fence.setting(Gate::Open)))
    })
}
