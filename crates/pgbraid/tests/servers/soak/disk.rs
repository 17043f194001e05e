//! Builds and controls the disk of `full_disk.c`.

use std::fs::{self, Permissions};
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::process::Command;

use tempfile::TempDir;

pub struct Disk {
    library: PathBuf,
    flag: PathBuf,
    _folder: TempDir,
}

impl Disk {
    pub fn new() -> Self {
        // The server may run as another user.
        let folder = tempfile::Builder::new().permissions(Permissions::from_mode(0o755)).tempdir().unwrap();
        let [source, library, flag] =
            ["full_disk.c", "full_disk.so", "full"].map(|name| folder.path().join(name));
        fs::write(&source, include_str!("full_disk.c")).unwrap();
        let mut compile = Command::new("cc");
        pgbraid_sandbox::run(compile.args(["-shared", "-fPIC", "-o"]).args([&library, &source]).arg("-ldl"))
            .unwrap();
        fs::set_permissions(&library, Permissions::from_mode(0o755)).unwrap();
        Self { library, flag, _folder: folder }
    }

    /// What a program must be started with.
    pub fn environment(&self) -> [(&str, &Path); 2] {
        [("LD_PRELOAD", &self.library), ("FULL_DISK_FLAG", &self.flag)]
    }

    pub fn while_full(&self, work: impl FnOnce()) {
        fs::write(&self.flag, "").unwrap();
        work();
        fs::remove_file(&self.flag).unwrap();
    }
}
