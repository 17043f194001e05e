//! The files that hold streamed transactions.
//!
//! They have no name and only their owner's permissions, so nobody else can open them and nothing
//! is left when the process ends, however it does.

use std::fs::File;
use std::os::unix::fs::{FileExt, PermissionsExt};
use std::path::{Path, PathBuf};

use hashbrown::HashMap;
use hashbrown::hash_map::Entry;
use pgbraid_core::apply::{Spool, SpoolError};
use pgbraid_core::protocol::Xid;
use rustix::process::{Resource, getrlimit};

/// `/tmp` is often in memory, and this never is.
const DISK_BACKED: &str = "/var/tmp";
const MOST_FILES: u64 = 4096;

#[derive(Debug)]
pub struct Files {
    folder: PathBuf,
    open: HashMap<Xid, File>,
    /// Half of the process's descriptors stay free for connections.
    most: usize,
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
        let most =
            getrlimit(Resource::Nofile).current.map_or(MOST_FILES, |limit| (limit / 2).min(MOST_FILES));
        Self { folder, open: HashMap::new(), most: most as usize }
    }

    fn failed(&self, error: &std::io::Error) -> SpoolError {
        format!("the spool in {} failed: {error}", self.folder.display())
    }
}

impl Spool for Files {
    fn write(&mut self, xid: Xid, offset: u64, bytes: &[u8]) -> Result<(), SpoolError> {
        let is_crowded = self.open.len() >= self.most;
        let file = match self.open.entry(xid) {
            Entry::Occupied(file) => Ok(file.into_mut()),
            Entry::Vacant(_) if is_crowded => {
                return Err(format!("more than {} transactions are streamed at once", self.most));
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
            // What lies past the length is never read, so failing to free it does no harm.
            Some(file) if length > 0 => drop(file.set_len(length)),
            _ => drop(self.open.remove(&xid)),
        }
    }
}
