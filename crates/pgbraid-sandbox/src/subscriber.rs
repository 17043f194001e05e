//! The `pgbraid` program, run as a user would run it.

use std::cmp::max_by_key;
use std::io::Read;
use std::path::PathBuf;
use std::process::{Child, Command, Stdio};
use std::sync::Arc;
use std::thread::JoinHandle;
use std::time::Duration;

use parking_lot::Mutex;
use rustix::process::{Pid, Signal, kill_process};

use crate::installation::isolated;
use crate::{Database, Error, Result, until};

const EXIT_TIMEOUT: Duration = Duration::from_secs(60);

/// One subscription's command line.
#[derive(Debug, Clone)]
pub struct Subscriber {
    pub program: PathBuf,
    pub source: Database,
    pub target: Database,
    pub name: String,
}

#[derive(Debug)]
pub struct Outcome {
    /// `None` if a signal ended the command.
    pub status: Option<i32>,
    /// Standard output and standard error together.
    pub text: String,
}

impl Subscriber {
    /// A command with the subscription's options. `arguments` start with the verb.
    pub fn command(&self, arguments: &[&str]) -> Command {
        let newer = max_by_key(&self.source.installation, &self.target.installation, |side| side.version);
        let mut command = isolated(&self.program);
        command.args(arguments).args(["--name", &self.name]).env("PATH", &newer.bin);
        command.env("PGBRAID_SOURCE", self.source.conninfo()).env("PGBRAID_TARGET", self.target.conninfo());
        command
    }

    /// Runs a command that must succeed.
    pub fn succeed(&self, arguments: &[&str]) -> Result<String> {
        let output = self.command(arguments).stdin(Stdio::null()).output()?;
        let text = String::from_utf8_lossy(&[output.stdout, output.stderr].concat()).into_owned();
        if output.status.success() {
            Ok(text)
        } else {
            Err(Error(format!("pgbraid {arguments:?} failed: {text}")))
        }
    }

    /// Starts `pgbraid run` with these flags.
    pub fn start(&self, flags: &[&str]) -> Result<Daemon> {
        Daemon::spawn(self.command(&[&["run"], flags].concat()))
    }
}

/// A running command. It is killed when this is dropped.
#[derive(Debug)]
pub struct Daemon {
    child: Child,
    output: Arc<Mutex<Vec<u8>>>,
    reader: Option<JoinHandle<()>>,
}

impl Daemon {
    /// Starts the command, and collects all that it prints.
    pub fn spawn(mut command: Command) -> Result<Self> {
        let (mut pipe, writer) = std::io::pipe()?;
        let child = command.stdin(Stdio::null()).stdout(writer.try_clone()?).stderr(writer).spawn()?;
        let output = Arc::<Mutex<Vec<u8>>>::default();
        let (collected, mut buffer) = (Arc::clone(&output), [0; 4096]);
        let reader = std::thread::spawn(move || {
            while let Ok(length @ 1..) = pipe.read(&mut buffer) {
                collected.lock().extend_from_slice(&buffer[..length]);
            }
        });
        Ok(Self { child, output, reader: Some(reader) })
    }

    pub fn pid(&self) -> u32 {
        self.child.id()
    }

    /// What the command has printed so far.
    pub fn log(&self) -> String {
        String::from_utf8_lossy(&self.output.lock()).into_owned()
    }

    pub fn has_exited(&mut self) -> Result<bool> {
        Ok(self.child.try_wait()?.is_some())
    }

    pub fn signal(&self, signal: Signal) -> Result {
        Ok(kill_process(Pid::from_child(&self.child), signal).map_err(std::io::Error::from)?)
    }

    /// Waits for the command to exit by itself.
    pub fn finish(mut self) -> Result<Outcome> {
        until("the program to exit", EXIT_TIMEOUT, || self.has_exited())
            .map_err(|error| Error(format!("{error}\n{}", self.log())))?;
        self.reader.take().map(JoinHandle::join);
        Ok(Outcome { status: self.child.wait()?.code(), text: self.log() })
    }

    /// Sends SIGTERM, and returns the log if the command exits with status 0.
    pub fn stop(self) -> Result<String> {
        self.signal(Signal::TERM)?;
        match self.finish()? {
            Outcome { status: Some(0), text } => Ok(text),
            outcome => Err(Error(format!("SIGTERM gave status {:?}:\n{}", outcome.status, outcome.text))),
        }
    }
}

impl Drop for Daemon {
    fn drop(&mut self) {
        self.child.kill().and_then(|()| self.child.wait()).ok();
    }
}
