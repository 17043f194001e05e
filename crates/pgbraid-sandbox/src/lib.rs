//! Throwaway PostgreSQL servers for pgbraid's demo, tests and benchmarks.
//!
//! A server listens on loopback only, asks for a random password, and is removed with its files
//! however this process ends.

mod cluster;
mod compare;
mod database;
mod installation;
pub mod slow_disk;
mod subscriber;

use std::process::{Command, Stdio};
use std::time::{Duration, Instant};

pub use cluster::{Cluster, Shutdown};
pub use compare::{Digest, digests, require_equal};
pub use database::Database;
pub use installation::{Installation, NEWEST_VERSION};
pub use subscriber::{Daemon, Outcome, Subscriber};

#[derive(thiserror::Error)]
#[error("{0}")]
pub struct Error(pub String);

/// A test that returns an error prints it with `Debug`, which would otherwise escape the line breaks.
impl std::fmt::Debug for Error {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str(&self.0)
    }
}

impl From<std::io::Error> for Error {
    fn from(error: std::io::Error) -> Self {
        Self(error.to_string())
    }
}

pub type Result<T = ()> = std::result::Result<T, Error>;

/// Polls `holds` until it returns true, for at most `timeout`.
pub fn until(what: &str, timeout: Duration, mut holds: impl FnMut() -> Result<bool>) -> Result {
    let started = Instant::now();
    while !holds()? {
        if started.elapsed() > timeout {
            return Err(Error(format!("waited {timeout:?} for {what}")));
        }
        std::thread::sleep(Duration::from_millis(10));
    }
    Ok(())
}

/// Runs a program to its end, and returns its output if it succeeds.
pub fn run(command: &mut Command) -> Result<String> {
    let program = command.get_program().to_string_lossy().into_owned();
    let output = command
        .stdin(Stdio::null())
        .output()
        .map_err(|error| Error(format!("cannot run {program}: {error}")))?;
    match output.status.success() {
        true => Ok(String::from_utf8_lossy(&output.stdout).into_owned()),
        false => Err(Error(format!("{program} failed: {}", String::from_utf8_lossy(&output.stderr).trim()))),
    }
}
