//! Finds PostgreSQL's programs.

use std::env;
use std::ops::RangeInclusive;
use std::path::{Path, PathBuf};
use std::process::Command;

use crate::{Error, Result, run};

pub const NEWEST_VERSION: u32 = 18;
const SUPPORTED: RangeInclusive<u32> = 14..=NEWEST_VERSION;
const PROGRAMS: [&str; 5] = ["postgres", "initdb", "pg_ctl", "psql", "pgbench"];

/// One version's programs.
#[derive(Debug, Clone)]
pub struct Installation {
    pub bin: PathBuf,
    /// The major version.
    pub version: u32,
    /// Such as `18.6`.
    pub full_version: String,
}

impl Installation {
    /// Finds the wanted version, or else the newest one that is supported.
    ///
    /// It looks in `PG<version>_BIN`, where `scripts/setup` installs, where packages install, and on `PATH`.
    pub fn find(wanted: Option<u32>) -> Result<Self> {
        let versions = || SUPPORTED.rev().filter(|&version| wanted.is_none_or(|wanted| wanted == version));
        let named =
            versions().filter_map(|version| env::var_os(format!("PG{version}_BIN"))).map(PathBuf::from);
        let path = env::var_os("PATH").unwrap_or_default();
        let folders = named.chain(versions().flat_map(usual_folders)).chain(env::split_paths(&path));
        let mut found = folders.filter_map(Self::at);
        found.find(|found| versions().any(|version| version == found.version)).ok_or_else(|| {
            let which = wanted.map_or(format!("{} to {NEWEST_VERSION}", SUPPORTED.start()), |it| it.to_string());
            let number = wanted.unwrap_or(NEWEST_VERSION);
            Error(format!(
                "cannot find the server programs of PostgreSQL {which}; install them, or set PG{number}_BIN to their folder"
            ))
        })
    }

    /// The programs in this folder, if all are there.
    pub fn at(bin: PathBuf) -> Option<Self> {
        if !PROGRAMS.iter().all(|program| bin.join(program).is_file()) {
            return None;
        }
        let output = run(Command::new(bin.join("postgres")).arg("--version")).ok()?;
        let full = output.split_whitespace().find(|word| word.starts_with(|c: char| c.is_ascii_digit()))?;
        let version = full.split(|c: char| !c.is_ascii_digit()).next()?.parse().ok()?;
        Some(Self { bin, version, full_version: full.into() })
    }

    /// A command for one of the programs. The user's `PG*` variables are removed, so they cannot redirect it.
    pub fn command(&self, program: &str) -> Command {
        isolated(&self.bin.join(program))
    }
}

pub(crate) fn isolated(program: &Path) -> Command {
    let mut command = Command::new(program);
    for (name, _) in env::vars_os().filter(|(name, _)| name.as_encoded_bytes().starts_with(b"PG")) {
        command.env_remove(name);
    }
    command
}

fn usual_folders(version: u32) -> [PathBuf; 4] {
    let cache = match rustix::process::geteuid().is_root() {
        // A server cannot run as root, so its programs must be where others can read them.
        true => PathBuf::from("/var/cache"),
        false => env::home_dir().unwrap_or_default().join(".cache"),
    };
    let cached = cache.join(format!("pgbraid/pg{version}"));
    let debian = format!("usr/lib/postgresql/{version}/bin");
    [
        cached.join("bin"),
        cached.join(&debian),
        Path::new("/").join(debian),
        format!("/usr/pgsql-{version}/bin").into(),
    ]
}
