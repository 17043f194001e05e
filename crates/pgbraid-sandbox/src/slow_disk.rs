//! Builds and controls the simulated disk of `slow_disk.c`.
//!
//! The delays apply only while a lap is timed, so set-up and comparison run at full speed with no
//! restart. A server could read in a way that the library does not see, so the library counts its
//! delays, and a lap without any is an error.

use std::fs::{self, File, Permissions};
use std::os::unix::fs::{FileExt, PermissionsExt};
use std::path::{Path, PathBuf};
use std::process::Command;
use std::time::Duration;

use crate::{Error, Result, run};

const READ: Duration = Duration::from_micros(300);
const FLUSH: Duration = Duration::from_millis(1);

pub fn label() -> String {
    let [read, flush] = [READ, FLUSH].map(|delay| delay.as_micros() as f64 / 1000.0);
    format!("simulated disk: {read} ms a read, {flush} ms a flush")
}

/// How many calls were delayed.
#[derive(Debug, PartialEq, Eq)]
pub struct Delays {
    pub reads: u64,
    pub flushes: u64,
}

pub struct SlowDisk {
    library: PathBuf,
    control_path: PathBuf,
    /// A file shared with the library. It has four native `u64`: the delay and the count of reads, then of flushes.
    control: File,
}

impl SlowDisk {
    /// Compiles the library into a server's private folder.
    pub fn build(folder: &Path) -> Result<Self> {
        let [source, library, control_path] =
            ["slow_disk.c", "slow_disk.so", "slow_disk.control"].map(|name| folder.join(name));
        fs::write(&source, include_str!("slow_disk.c"))?;
        let flags = ["-O2", "-shared", "-fPIC", "-o"];
        run(Command::new("cc").args(flags).args([&library, &source]).arg("-ldl"))?;
        let control =
            File::options().read(true).write(true).create(true).truncate(true).open(&control_path)?;
        // The server may run as another user than we do.
        fs::set_permissions(&library, Permissions::from_mode(0o755))?;
        control.set_permissions(Permissions::from_mode(0o666))?;
        let disk = Self { library, control_path, control };
        disk.set(Duration::ZERO, Duration::ZERO).map(|()| disk)
    }

    /// What a server must be started with.
    pub fn environment(&self) -> [(&str, &Path); 2] {
        [("LD_PRELOAD", &self.library), ("SLOW_DISK_CONTROL", &self.control_path)]
    }

    /// Runs `work` with the delays on.
    pub fn with_delays<T>(&self, work: impl FnOnce() -> Result<T>) -> Result<(T, Delays)> {
        self.set(READ, FLUSH)?;
        let value = work();
        let (reads, flushes) = (self.word(1)?, self.word(3)?);
        self.set(Duration::ZERO, Duration::ZERO)?;
        let value = value?;
        // A short lap of asynchronous commits may end before any flush, but each starts with cold buffers.
        if reads == 0 {
            return Err(Error("the simulated disk had no effect: none of the server's reads met it".into()));
        }
        Ok((value, Delays { reads, flushes }))
    }

    /// Sets the delays, and clears the counts.
    pub fn set(&self, read: Duration, flush: Duration) -> Result {
        let words = [read.subsec_nanos(), 0, flush.subsec_nanos(), 0];
        Ok(self.control.write_all_at(words.map(|word| u64::from(word).to_ne_bytes()).as_flattened(), 0)?)
    }

    fn word(&self, index: u64) -> Result<u64> {
        let mut bytes = [0; 8];
        self.control.read_exact_at(&mut bytes, 8 * index)?;
        Ok(u64::from_ne_bytes(bytes))
    }
}

#[cfg(test)]
mod tests {
    use std::time::Instant;

    use super::*;

    /// Reads each file that it is given 100 times, and flushes it 10 times.
    const READER: &str = "
        #include <fcntl.h>
        #include <unistd.h>
        int main(int count, char **paths) {
            char byte;
            while (--count) {
                int file = open(paths[count], O_RDWR);
                for (int n = 0; n < 100; n++) if (pread(file, &byte, 1, 0) != 1) return 1;
                for (int n = 0; n < 10; n++) if (fdatasync(file)) return 1;
            }
        }";

    #[test]
    fn only_reads_of_data_files_and_flushes_are_delayed() -> Result {
        let folder = tempfile::tempdir()?;
        let path = |name| folder.path().join(name);
        fs::create_dir_all(path("data/base"))?;
        for (name, text) in [("reader.c", READER), ("data/base/1", "x"), ("data/other", "x")] {
            fs::write(path(name), text)?;
        }
        run(Command::new("cc").arg("-o").args([path("reader"), path("reader.c")]))?;
        let disk = SlowDisk::build(folder.path())?;
        let read = |names: &[&'static str]| {
            run(Command::new(path("reader")).args(names.iter().copied().map(path)).envs(disk.environment()))
        };

        let started = Instant::now();
        let (_, delays) = disk.with_delays(|| read(&["data/base/1", "data/other"]))?;
        assert_eq!(delays, Delays { reads: 100, flushes: 20 });
        assert!(started.elapsed() >= 100 * READ + 20 * FLUSH);

        read(&["data/base/1"])?;
        assert_eq!([disk.word(1)?, disk.word(3)?], [0, 0], "it is off between laps");
        assert!(disk.with_delays(|| read(&["data/other"])).unwrap_err().0.contains("no effect"));
        Ok(())
    }
}
