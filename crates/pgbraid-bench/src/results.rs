//! The raw record of a run: every lap in the order it ran, and what it ran on.

use std::fs;
use std::process::Command;
use std::time::{SystemTime, UNIX_EPOCH};

use pgbraid_sandbox::{Error, Installation, Result, run};
use serde::{Deserialize, Serialize};

use crate::accounting::Machine;
use crate::contenders::{Contender, best_streaming};
use crate::lap::{Lap, Measure};
use crate::options::Options;
use crate::servers::Disk;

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

#[derive(Debug, Default, Serialize, Deserialize)]
pub struct Outcome<C = Contender> {
    pub name: String,
    #[serde(default)]
    pub summary: String,
    /// What a reader must know to judge the figures.
    pub notes: Vec<String>,
    pub laps: Vec<Lap<C>>,
    pub error: Option<String>,
}

impl Outcome {
    pub fn new(workload: &Workload) -> Self {
        let disk = (workload.disk == Disk::Slow).then(pgbraid_sandbox::slow_disk::label);
        let single = workload.single_builtin_lap.then(|| "one built-in lap, whatever --rounds says".into());
        let notes = disk.into_iter().chain(single).collect();
        Self { name: workload.name.clone(), summary: workload.summary.clone(), notes, ..Self::default() }
    }
}

impl<C: ToString> Outcome<C> {
    fn laps_of(&self, contender: Contender) -> impl Iterator<Item = &Lap<C>> {
        self.laps.iter().filter(move |lap| lap.contender.to_string() == contender.to_string())
    }

    pub fn seconds(&self, contender: Contender) -> Vec<f64> {
        self.laps_of(contender).map(|lap| lap.seconds).collect()
    }

    pub fn values(&self, contender: Contender, measure: Measure) -> Vec<f64> {
        self.laps_of(contender).filter_map(|lap| lap.measures.get(&measure).copied()).collect()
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
            source: source.full_version.clone(),
            target: target.full_version.clone(),
            builtin_streaming: best_streaming(source.version.min(target.version)),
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
