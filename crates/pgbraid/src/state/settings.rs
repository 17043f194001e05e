//! The options of `run` that `pgbraid set` can change while it runs.

use std::collections::BTreeMap;

use pgbraid_core::relation::{OnConflict, OnMissing, Policy};
use pgbraid_core::text::{choose, parse_size};

pub const MAX_CONNECTIONS: usize = 64;
const MIN_MEMORY: u64 = 1 << 20;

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
    /// `None` stands for `auto`.
    Writers(Option<usize>),
    Memory(usize),
    Streaming(Streaming),
    SpoolLimit(u64),
    OnConflict(OnConflict),
    OnMissing(OnMissing),
    CopyWorkers(usize),
}

pub fn connections(text: &str) -> Result<usize, String> {
    let count = text.trim().parse().ok().filter(|count| (1..=MAX_CONNECTIONS).contains(count));
    count.ok_or_else(|| format!("give a number from 1 to {MAX_CONNECTIONS}"))
}

pub fn writers(text: &str) -> Result<Option<usize>, String> {
    match text.trim().eq_ignore_ascii_case("auto") {
        true => Ok(None),
        false => connections(text).map(Some).map_err(|remedy| format!("{remedy}, or auto")),
    }
}

pub fn memory(text: &str) -> Result<usize, String> {
    match parse_size(text)? {
        bytes if bytes < MIN_MEMORY => Err("the least is 1MB".into()),
        bytes => Ok(usize::try_from(bytes).unwrap_or(usize::MAX)),
    }
}

impl Setting {
    pub fn parse(key: &str, value: &str) -> Result<Self, String> {
        match key {
            "writers" => writers(value).map(Self::Writers),
            "memory" => memory(value).map(Self::Memory),
            "streaming" => choose(&STREAMING, value).map(Self::Streaming),
            "spool-limit" => parse_size(value).map(Self::SpoolLimit),
            "on-conflict" => choose(&ON_CONFLICT, value).map(Self::OnConflict),
            "on-missing" => choose(&ON_MISSING, value).map(Self::OnMissing),
            "copy-workers" => connections(value).map(Self::CopyWorkers),
            _ => Err(format!("the keys are {}", KEYS.join(", "))),
        }
    }
}

#[derive(Debug, Clone, Copy)]
pub struct Tuning {
    /// The number of writers, or with `sizes_pool` the least.
    pub writers: usize,
    pub sizes_pool: bool,
    /// The cap on `writers`. Only the command line sets it.
    pub max_writers: usize,
    /// The cap on the writers that are added with `sizes_pool`.
    pub max_auto_writers: usize,
    pub memory: usize,
    pub streaming: Streaming,
    pub spool_limit: u64,
    pub on_conflict: OnConflict,
    pub on_missing: Option<OnMissing>,
    pub copy_workers: usize,
}

impl Default for Tuning {
    fn default() -> Self {
        Self {
            writers: 4,
            sizes_pool: true,
            max_writers: 8,
            max_auto_writers: 32,
            memory: 256 << 20,
            streaming: Streaming::Parallel,
            spool_limit: 16 << 30,
            on_conflict: OnConflict::Stop,
            on_missing: None,
            copy_workers: 4,
        }
    }
}

impl Tuning {
    /// These values, overridden by the stored settings. `pgbraid set` has checked each before storing it.
    pub fn with(mut self, settings: &Settings) -> Self {
        for setting in settings.iter().filter_map(|(key, value)| Setting::parse(key, value).ok()) {
            match setting {
                Setting::Writers(count) => self = self.with_writers(count),
                Setting::Memory(bytes) => self.memory = bytes,
                Setting::Streaming(mode) => self.streaming = mode,
                Setting::SpoolLimit(bytes) => self.spool_limit = bytes,
                Setting::OnConflict(policy) => self.on_conflict = policy,
                Setting::OnMissing(policy) => self.on_missing = Some(policy),
                Setting::CopyWorkers(count) => self.copy_workers = count,
            }
        }
        self
    }

    /// With `None`, the number follows the work.
    pub fn with_writers(self, count: Option<usize>) -> Self {
        Self {
            writers: count.unwrap_or(Self::default().writers).min(self.max_writers),
            sizes_pool: count.is_none(),
            ..self
        }
    }

    pub fn policy(&self, trust_table_owners: bool) -> Policy {
        let Self { on_conflict, on_missing, .. } = *self;
        Policy { on_conflict, on_missing, trust_table_owners, ..Policy::default() }
    }
}

/// What to do about transactions that are still running on the source.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Streaming {
    /// Apply them while they run.
    Parallel,
    /// Receive them while they run, and apply them at their commit.
    On,
    /// Receive them at their commit.
    Off,
}
