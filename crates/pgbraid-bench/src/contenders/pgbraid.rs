//! The `pgbraid` program, through its command line alone and with its defaults.

use std::io::Write;

use pgbraid_sandbox::{Daemon, Error, Outcome, Result, Subscriber};
use tempfile::NamedTempFile;

use super::{Contender, Driver, Setup};
use crate::race::Race;
use crate::servers::PUBLICATION;

pub(super) struct Pgbraid {
    subscriber: Subscriber,
    /// The password file of a group. Its nodes are given on the command line, which any user can read.
    group_passwords: Option<NamedTempFile>,
    flags: Vec<String>,
    daemon: Option<Daemon>,
    /// A `pgbraid wait` that has not answered yet.
    waiter: Option<Daemon>,
}

impl Pgbraid {
    pub fn new(race: &Race<'_>, contender: Contender, subscriber: Subscriber, setup: Setup) -> Result<Self> {
        let mut flags = vec![format!("--publication={PUBLICATION}"), "--exit-on-error".into()];
        flags.extend((!setup.copy && !setup.group).then(|| "--no-copy".into()));
        flags.extend(setup.two_phase.then(|| "--two-phase".into()));
        flags.extend(setup.writers_of(contender).map(|writers| format!("--writers={writers}")));
        if let Contender::Flag(flag) = contender {
            flags.push(flag.into());
        }
        let mut group_passwords = setup.group.then(NamedTempFile::new).transpose()?;
        if let Some(file) = &mut group_passwords {
            let Subscriber { source, target, .. } = &subscriber;
            for (server, database) in [(&race.servers.source, source), (&race.servers.target, target)] {
                writeln!(file, "*:{}:*:*:{}", server.cluster.port(), database.password())?;
            }
        }
        Ok(Self { subscriber, group_passwords, flags, daemon: None, waiter: None })
    }

    fn spawn(&self, verb: &str, flags: &[String]) -> Result<Daemon> {
        let words = if self.group_passwords.is_some() { &["group", verb][..] } else { &[verb] };
        let mut command = self.subscriber.command(words);
        if let Some(file) = &self.group_passwords {
            let nodes = [("a", &self.subscriber.source), ("b", &self.subscriber.target)];
            command.args(nodes.map(|(name, node)| format!("--node={name}={}", node.public_conninfo())));
            command.env("PGPASSFILE", file.path());
        }
        command.args(flags);
        Daemon::spawn(command)
    }
}

impl Driver for Pgbraid {
    fn start(&mut self) -> Result {
        self.daemon = Some(self.spawn("run", &self.flags)?);
        // Once a group is formed, only the link to the target runs, like the subscription that it races.
        let local = "--local=b".to_owned();
        if self.group_passwords.is_some() && !self.flags.contains(&local) {
            self.flags.push(local);
        }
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
            self.waiter = Some(self.spawn("wait", &[])?);
        }
        outcome_if_ended(&mut self.waiter)?
            .map_or(Ok(false), |outcome| success("wait", &outcome).map(|()| true))
    }

    fn pid(&self) -> Result<u32> {
        self.daemon.as_ref().map(Daemon::pid).ok_or_else(|| Error("pgbraid is not running".into()))
    }

    fn remove(&mut self) -> Result {
        self.pause()?;
        success("drop", &self.spawn("drop", &["--yes".into()])?.finish()?)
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
