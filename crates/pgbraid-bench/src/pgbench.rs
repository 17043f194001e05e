//! `pgbench`, as the application on the source.

use std::fs;

use pgbraid_sandbox::{Daemon, Database, Error, Result, run};

use crate::options::Options;
use crate::race::Race;

/// pgbench's scale factor: two million accounts, in about 300 MB.
pub const SCALE: u64 = 20;

pub fn tables(database: &Database, options: &Options) -> Result {
    let scale = options.scaled(SCALE).to_string();
    run(&mut database.client("pgbench", &["--initialize", "--init-steps=tgp", "--quiet", "--scale", &scale]))
        .map(drop)
}

#[derive(Debug, Clone, Copy)]
pub enum Script<'a> {
    /// One of pgbench's own, by name.
    Builtin(&'a str),
    Custom(&'a str),
    /// A script with a variable where a prepared statement can have no parameter.
    Unprepared(&'a str),
}

/// A run of a fixed number of transactions.
pub struct Load<'a> {
    pub script: Script<'a>,
    pub clients: u64,
    /// Rounded up to a multiple of `clients`.
    pub transactions: u64,
    /// Variables for the script, which also gets `clients`.
    pub variables: Vec<(&'a str, u64)>,
    /// Whether commits wait for the disk, and for a synchronous standby if there is one.
    pub is_durable: bool,
    /// A limit on transactions per second, for all clients together.
    pub rate: Option<u64>,
}

impl<'a> Load<'a> {
    /// Asynchronous commits at full speed.
    pub fn new(script: Script<'a>, clients: u64, transactions: u64) -> Self {
        Self { script, clients, transactions, variables: Vec::new(), is_durable: false, rate: None }
    }

    pub fn total(&self) -> u64 {
        self.transactions.next_multiple_of(self.clients)
    }

    /// Runs pgbench, and returns its time in seconds, without the time for connecting.
    ///
    /// `check` is polled meanwhile, because a synchronous standby that has died would block pgbench for ever.
    pub fn run(&self, race: &Race<'_>, source: &Database, mut check: impl FnMut() -> Result) -> Result<f64> {
        let protocol = if matches!(self.script, Script::Unprepared(_)) { "simple" } else { "prepared" };
        let mut arguments = vec![
            "--no-vacuum".into(),
            format!("--protocol={protocol}"),
            "--random-seed=1".into(),
            "--jobs=2".into(),
            format!("--client={}", self.clients),
            format!("--transactions={}", self.total() / self.clients),
            format!("--define=clients={}", self.clients),
        ];
        arguments.extend(self.variables.iter().map(|(name, value)| format!("--define={name}={value}")));
        arguments.extend(self.rate.map(|rate| format!("--rate={rate}")));
        arguments.push(match self.script {
            Script::Builtin(name) => format!("--builtin={name}"),
            Script::Custom(text) | Script::Unprepared(text) => {
                let path = race.servers.source.cluster.folder().join("script.sql");
                fs::write(&path, text)?;
                format!("--file={}", path.display())
            }
        });
        let mut command = source.client("pgbench", &arguments.iter().map(String::as_str).collect::<Vec<_>>());
        command.env("PGOPTIONS", format!("-csynchronous_commit={}", self.is_durable));
        let mut pgbench = Daemon::spawn(command)?;
        race.watchdog.until("pgbench", || check().and_then(|()| pgbench.has_exited()))?;
        let outcome = pgbench.finish()?;
        let seconds = seconds(&outcome.text, self.total()).filter(|_| outcome.status == Some(0));
        seconds.ok_or_else(|| Error(format!("pgbench failed:\n{}", outcome.text)))
    }
}

/// Returns `None` unless every transaction succeeded. pgbench's exit status is 0 even after a deadlock.
fn seconds(output: &str, total: u64) -> Option<f64> {
    let after = |label| output.lines().find_map(|line| line.strip_prefix(label)?.split([' ', '/']).next());
    let processed: u64 = after("number of transactions actually processed: ")?.parse().ok()?;
    let rate: f64 = after("tps = ")?.parse().ok()?;
    (processed == total).then_some(total as f64 / rate)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn time_is_reported_only_for_a_complete_run() {
        let output = |processed| {
            format!(
                "number of transactions actually processed: {processed}/1000\nlatency average = 2.000 ms\n\
                 tps = 500.000000 (without initial connection time)\n"
            )
        };
        assert_eq!(seconds(&output(1000), 1000), Some(2.0));
        assert_eq!(seconds(&output(999), 1000), None);
        assert_eq!(seconds("pgbench: error: connection failed", 1000), None);
    }
}
