//! The raw record of a run: every lap in the order it ran, and what it ran on.

use std::fs;
use std::process::Command;
use std::time::{SystemTime, UNIX_EPOCH};

use pgbraid_sandbox::{Error, Installation, Result, run};
use serde::Serialize;

use crate::accounting::Machine;
use crate::contenders::{Contender, builtin};
use crate::lap::Lap;
use crate::options::Options;
use crate::servers::Disk;
use crate::slow_disk;
use crate::workloads::Workload;

pub const FILE: &str = "results.json";

#[derive(Debug, Serialize)]
pub struct Results {
    /// Seconds since 1970.
    pub started_at: u64,
    pub arguments: Vec<String>,
    /// The output of `pgbraid --version`, if pgbraid takes part.
    pub pgbraid: Option<String>,
    /// The servers' full versions.
    pub source: String,
    pub target: String,
    pub builtin_streaming: &'static str,
    pub machine: Machine,
    pub rounds: u32,
    pub scale: f64,
    /// The rows in a large transaction, after scaling.
    pub rows: u64,
    pub workloads: Vec<Outcome>,
}

#[derive(Debug, Default, Serialize)]
pub struct Outcome {
    pub name: String,
    pub summary: String,
    /// What a reader must know to judge the figures.
    pub notes: Vec<String>,
    pub laps: Vec<Lap>,
    pub error: Option<String>,
}

impl Outcome {
    pub fn new(workload: &Workload) -> Self {
        let disk = (workload.disk == Disk::Slow).then(slow_disk::label);
        let single = workload.single_builtin_lap.then(|| "one built-in lap, whatever --rounds says".into());
        let notes = disk.into_iter().chain(single).collect();
        Self { name: workload.name.clone(), summary: workload.summary.clone(), notes, ..Self::default() }
    }
}

impl Results {
    pub fn new(options: &Options, [source, target]: &[Installation; 2]) -> Result<Self> {
        let pgbraid = options.admits(Contender::Pgbraid).then(|| {
            let output = run(Command::new(options.pgbraid()?).arg("--version"));
            output.map_err(|error| Error(format!("{error}\nhint: Build it, or name it with --pgbraid.")))
        });
        Ok(Self {
            started_at: SystemTime::now().duration_since(UNIX_EPOCH).map_or(0, |time| time.as_secs()),
            arguments: std::env::args().skip(1).collect(),
            pgbraid: pgbraid.transpose()?.map(|output| output.trim().into()),
            source: full_version(source)?,
            target: full_version(target)?,
            builtin_streaming: builtin::best_streaming(source.version.min(target.version)),
            machine: Machine::this()?,
            rounds: options.rounds,
            scale: options.scale,
            rows: options.scaled(options.rows),
            workloads: Vec::new(),
        })
    }

    /// Replaces the file under `--out` in one step, so a run that is cut short leaves what it had.
    pub fn save(&self, options: &Options) -> Result {
        let Some(folder) = &options.out else { return Ok(()) };
        let (draft, file) = (folder.join("results.json.new"), folder.join(FILE));
        let write = || {
            fs::create_dir_all(folder)?;
            fs::write(&draft, serde_json::to_string_pretty(self)? + "\n")?;
            fs::rename(&draft, &file)
        };
        write().map_err(|error| Error(format!("cannot write {}: {error}", file.display())))
    }
}

pub fn full_version(installation: &Installation) -> Result<String> {
    let output = run(installation.command("postgres").arg("--version"))?;
    let number = output.split_whitespace().find(|word| word.starts_with(|c: char| c.is_ascii_digit()));
    Ok(number.unwrap_or(output.trim()).into())
}
