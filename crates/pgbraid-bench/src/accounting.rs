//! Reads the CPU time, memory and hardware figures from `/proc`.

use pgbraid_sandbox::{Error, Result};
use procfs::process::Process;
use procfs::{CpuInfo, Current, CurrentSI, KernelStats, Meminfo, ProcError};
use serde::{Deserialize, Serialize};

/// What a living process has used since it started.
#[derive(Debug, Clone, Copy)]
pub struct Usage {
    /// User and system time of all its threads, ended ones too, in steps of a clock tick.
    pub cpu_seconds: f64,
    /// The peak resident set size.
    pub peak_megabytes: f64,
}

impl Usage {
    pub fn of(pid: u32) -> Result<Self> {
        let process = Process::new(pid.cast_signed()).map_err(unreadable)?;
        let (stat, status) = (process.stat().map_err(unreadable)?, process.status().map_err(unreadable)?);
        let kilobytes = status.vmhwm.ok_or_else(|| Error(format!("process {pid} has ended")))?;
        Ok(Self {
            cpu_seconds: (stat.utime + stat.stime) as f64 / procfs::ticks_per_second() as f64,
            peak_megabytes: kilobytes as f64 / 1024.0,
        })
    }
}

/// The seconds that all processors together have worked since the machine started.
pub fn machine_cpu_seconds() -> Result<f64> {
    let time = KernelStats::current().map_err(unreadable)?.total;
    let ticks = time.user + time.nice + time.system + time.irq.unwrap_or(0) + time.softirq.unwrap_or(0);
    Ok(ticks as f64 / procfs::ticks_per_second() as f64)
}

#[derive(Debug, Serialize, Deserialize)]
pub struct Machine {
    pub processor: String,
    /// The cores that this process may use.
    pub cores: usize,
    pub memory_bytes: u64,
    pub kernel: String,
}

impl Machine {
    pub fn describe(&self) -> String {
        let gigabytes = self.memory_bytes as f64 / f64::from(1 << 30);
        format!("{} cores of {} with {gigabytes:.0} GB", self.cores, self.processor)
    }

    pub fn this() -> Result<Self> {
        let processors = CpuInfo::current().map_err(unreadable)?;
        Ok(Self {
            processor: processors.model_name(0).unwrap_or(std::env::consts::ARCH).into(),
            cores: std::thread::available_parallelism()?.get(),
            memory_bytes: Meminfo::current().map_err(unreadable)?.mem_total,
            kernel: std::fs::read_to_string("/proc/sys/kernel/osrelease")?.trim().into(),
        })
    }
}

fn unreadable(error: ProcError) -> Error {
    Error(format!("cannot read /proc: {error}"))
}

#[cfg(test)]
mod tests {
    use std::hint::black_box;
    use std::time::{Duration, Instant};

    use super::*;

    #[test]
    fn memory_that_was_freed_still_counts_for_the_peak() {
        drop(black_box(vec![1_u8; 64 << 20]));
        let peak = Usage::of(std::process::id()).unwrap().peak_megabytes;
        assert!((64.0..1024.0).contains(&peak), "{peak}");
    }

    #[test]
    fn the_work_of_a_thread_that_ended_still_counts() {
        let used = || Usage::of(std::process::id()).unwrap().cpu_seconds;
        let (before, started) = (used(), Instant::now());
        let spin = move || while used() < before + 0.05 && started.elapsed() < Duration::from_secs(30) {};
        std::thread::spawn(spin).join().unwrap();
        assert!(used() >= before + 0.05);
    }
}
