//! The spool: the files that hold streamed transactions.
//!
//! The files have no name and mode 0600, so nobody else can open them, and none is left behind even after a crash.

use std::fs::File;
use std::os::unix::fs::{FileExt, PermissionsExt};
use std::path::{Path, PathBuf};

use hashbrown::HashMap;
use hashbrown::hash_map::Entry;
use pgbraid_core::apply::{Spool, SpoolError};
use pgbraid_core::protocol::Xid;
use rustix::process::{Resource, getrlimit};

/// Preferred to `/tmp`, which is often in memory.
const DISK_BACKED: &str = "/var/tmp";
const MAX_FILES: u64 = 4096;

#[derive(Debug)]
pub struct Files {
    folder: PathBuf,
    open: HashMap<Xid, File>,
    /// At most half of the process's file descriptors, so that the rest stay free for connections.
    max_files: usize,
}

/// The folder to use if the user names none.
pub fn default_folder() -> PathBuf {
    match std::env::var_os("TMPDIR").is_none() && create(Path::new(DISK_BACKED)).is_ok() {
        true => DISK_BACKED.into(),
        false => std::env::temp_dir(),
    }
}

pub fn create(folder: &Path) -> std::io::Result<File> {
    let file = tempfile::tempfile_in(folder)?;
    file.set_permissions(std::fs::Permissions::from_mode(0o600)).map(|()| file)
}

impl Files {
    pub fn new(folder: PathBuf) -> Self {
        let max_files =
            getrlimit(Resource::Nofile).current.map_or(MAX_FILES, |limit| (limit / 2).min(MAX_FILES));
        Self { folder, open: HashMap::new(), max_files: max_files as usize }
    }

    fn failed(&self, error: &std::io::Error) -> SpoolError {
        format!("the spool in {} failed: {error}", self.folder.display())
    }
}

impl Spool for Files {
    fn write(&mut self, xid: Xid, offset: u64, bytes: &[u8]) -> Result<(), SpoolError> {
        let is_full = self.open.len() >= self.max_files;
        let file = match self.open.entry(xid) {
            Entry::Occupied(file) => Ok(file.into_mut()),
            Entry::Vacant(_) if is_full => {
                return Err(format!("more than {} transactions are streamed at once", self.max_files));
            }
            Entry::Vacant(place) => create(&self.folder).map(|file| place.insert(file)),
        };
        file.and_then(|file| file.write_all_at(bytes, offset)).map_err(|error| self.failed(&error))
    }

    fn read(&mut self, xid: Xid, offset: u64, bytes: &mut [u8]) -> Result<(), SpoolError> {
        let file = self.open.get(&xid).ok_or(std::io::ErrorKind::NotFound.into());
        file.and_then(|file| file.read_exact_at(bytes, offset)).map_err(|error| self.failed(&error))
    }

    fn truncate(&mut self, xid: Xid, length: u64) {
        match self.open.get(&xid) {
            // The bytes past `length` are never read, so a failure to free them does no harm.
            Some(file) if length > 0 => drop(file.set_len(length)),
            _ => drop(self.open.remove(&xid)),
        }
    }
}
