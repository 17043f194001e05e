//! The `pgbraid` program, through its command line alone and with its defaults.

use std::path::PathBuf;

use pgbraid_sandbox::{Daemon, Database, Error, Outcome, Result, Subscriber};

use super::{Driver, Terms};
use crate::servers::PUBLICATION;

pub(super) struct Pgbraid {
    subscriber: Subscriber,
    flags: Vec<String>,
    daemon: Option<Daemon>,
    /// A `pgbraid wait` that has not answered yet.
    waiter: Option<Daemon>,
}

impl Pgbraid {
    pub fn new(program: PathBuf, name: &str, (source, target): (Database, Database), terms: Terms) -> Self {
        let mut flags = vec![format!("--publication={PUBLICATION}"), "--exit-on-error".into()];
        flags.extend((!terms.copy).then(|| "--no-copy".into()));
        flags.extend(terms.two_phase.then(|| "--two-phase".into()));
        flags.extend(terms.writers.map(|writers| format!("--writers={writers}")));
        let subscriber = Subscriber { program, source, target, name: name.into() };
        Self { subscriber, flags, daemon: None, waiter: None }
    }
}

impl Driver for Pgbraid {
    fn start(&mut self) -> Result {
        self.daemon =
            Some(self.subscriber.start(&self.flags.iter().map(String::as_str).collect::<Vec<_>>())?);
        Ok(())
    }

    fn pause(&mut self) -> Result {
        self.daemon.take().map(Daemon::stop).transpose().map(drop)
    }

    fn check(&mut self) -> Result {
        outcome_if_ended(&mut self.daemon)?.map_or(Ok(()), |outcome| Err(failure("run", &outcome)))
    }

    fn is_ready(&mut self) -> Result<bool> {
        if self.waiter.is_none() {
            self.waiter = Some(Daemon::spawn(self.subscriber.command(&["wait"]))?);
        }
        outcome_if_ended(&mut self.waiter)?
            .map_or(Ok(false), |outcome| success("wait", &outcome).map(|()| true))
    }

    fn pid(&self) -> Result<u32> {
        self.daemon.as_ref().map(Daemon::pid).ok_or_else(|| Error("pgbraid is not running".into()))
    }

    fn remove(&mut self) -> Result {
        self.pause()?;
        success("drop", &self.subscriber.call(&["drop", "--yes"])?)
    }
}

fn outcome_if_ended(program: &mut Option<Daemon>) -> Result<Option<Outcome>> {
    let has_ended = program.as_mut().map_or(Ok(false), Daemon::has_exited)?;
    program.take_if(|_| has_ended).map(Daemon::finish).transpose()
}

fn success(verb: &str, outcome: &Outcome) -> Result {
    if outcome.status == Some(0) { Ok(()) } else { Err(failure(verb, outcome)) }
}

fn failure(verb: &str, outcome: &Outcome) -> Error {
    let how = outcome.status.map_or("on a signal".into(), |status| format!("with status {status}"));
    Error(format!("pgbraid {verb} ended {how}:\n{}", outcome.text.trim_end()))
}
