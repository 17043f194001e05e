//! The options of `run` that `pgbraid set` can change while it runs.

use std::collections::BTreeMap;

use pgbraid_core::table::{OnConflict, OnMissing};
use pgbraid_core::units::parse_size;

use crate::context::{Options, Streaming};

pub const MOST_CONNECTIONS: usize = 64;
const LEAST_MEMORY: u64 = 1 << 20;

pub const KEYS: [&str; 7] =
    ["writers", "memory", "streaming", "spool-limit", "on-conflict", "on-missing", "copy-workers"];
pub const STREAMING: [(&str, Streaming); 3] =
    [("parallel", Streaming::Parallel), ("on", Streaming::On), ("off", Streaming::Off)];
pub const ON_CONFLICT: [(&str, OnConflict); 3] = [
    ("stop", OnConflict::Stop),
    ("source-wins", OnConflict::SourceWins),
    ("target-wins", OnConflict::TargetWins),
];
pub const ON_MISSING: [(&str, OnMissing); 3] =
    [("stop", OnMissing::Stop), ("skip", OnMissing::Skip), ("insert", OnMissing::Insert)];

/// Keys and values as the user wrote them.
pub type Settings = BTreeMap<String, String>;

#[derive(Debug, Clone, Copy)]
pub enum Setting {
    Writers(usize),
    Memory(usize),
    Streaming(Streaming),
    SpoolLimit(u64),
    OnConflict(OnConflict),
    OnMissing(OnMissing),
    CopyWorkers(usize),
}

pub fn connections(text: &str) -> Result<usize, String> {
    let count = text.trim().parse().ok().filter(|count| (1..=MOST_CONNECTIONS).contains(count));
    count.ok_or_else(|| format!("give a number from 1 to {MOST_CONNECTIONS}"))
}

pub fn memory(text: &str) -> Result<usize, String> {
    match parse_size(text)? {
        bytes if bytes < LEAST_MEMORY => Err("the least is 1MB".into()),
        bytes => Ok(usize::try_from(bytes).unwrap_or(usize::MAX)),
    }
}

pub fn one_of<T: Copy>(choices: [(&str, T); 3], text: &str) -> Result<T, String> {
    let chosen = choices.iter().find(|(word, _)| *word == text).map(|&(_, choice)| choice);
    chosen.ok_or_else(|| format!("choose one of {}", choices.map(|(word, _)| word).join(", ")))
}

impl Setting {
    pub fn parse(key: &str, value: &str) -> Result<Self, String> {
        match key {
            "writers" => connections(value).map(Self::Writers),
            "memory" => memory(value).map(Self::Memory),
            "streaming" => one_of(STREAMING, value).map(Self::Streaming),
            "spool-limit" => parse_size(value).map(Self::SpoolLimit),
            "on-conflict" => one_of(ON_CONFLICT, value).map(Self::OnConflict),
            "on-missing" => one_of(ON_MISSING, value).map(Self::OnMissing),
            "copy-workers" => connections(value).map(Self::CopyWorkers),
            _ => Err(format!("the keys are {}", KEYS.join(", "))),
        }
    }
}

impl Options {
    /// Takes in what is stored. Each was checked before it was.
    pub fn tune(&mut self, settings: &Settings) {
        for setting in settings.iter().filter_map(|(key, value)| Setting::parse(key, value).ok()) {
            match setting {
                Setting::Writers(count) => self.writers = count.min(self.max_writers),
                Setting::Memory(bytes) => self.memory = bytes,
                Setting::Streaming(mode) => self.streaming = mode,
                Setting::SpoolLimit(bytes) => self.spool_limit = bytes,
                Setting::OnConflict(policy) => self.policy.on_conflict = policy,
                Setting::OnMissing(policy) => self.policy.on_missing = Some(policy),
                Setting::CopyWorkers(count) => self.copy_workers = count,
            }
        }
    }
}
