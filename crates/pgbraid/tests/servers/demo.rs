//! `pgbraid demo` ends with equal tables, and leaves nothing behind however it ends.

use std::os::unix::fs::PermissionsExt;
use std::process::Command;

use pgbraid_sandbox::Daemon;
use rustix::process::Signal;
use tempfile::TempDir;

use crate::support::{assert_says, until};

/// Everything that the demo starts inherits its temporary folder, and can be found by that.
fn start(duration: &str) -> (Daemon, TempDir) {
    let folder =
        tempfile::Builder::new().permissions(std::fs::Permissions::from_mode(0o755)).tempdir().unwrap();
    let mut command = Command::new(env!("CARGO_BIN_EXE_pgbraid"));
    command.args(["demo", "--duration", duration]).env("TMPDIR", folder.path());
    (Daemon::spawn(command).unwrap(), folder)
}

/// The processes that work in the folder or were given it.
fn processes(folder: &TempDir) -> usize {
    let name = folder.path().to_str().unwrap();
    let uses = |process: &std::fs::DirEntry| {
        let environment = std::fs::read(process.path().join("environ")).unwrap_or_default();
        String::from_utf8_lossy(&environment).contains(name)
            || std::fs::read_link(process.path().join("cwd")).is_ok_and(|cwd| cwd.starts_with(name))
    };
    std::fs::read_dir("/proc").unwrap().flatten().filter(uses).count()
}

#[track_caller]
fn assert_nothing_is_left(folder: &TempDir) {
    assert_eq!(std::fs::read_dir(folder).unwrap().count(), 0);
    until("the demo's processes to end", || processes(folder) == 0);
}

#[test]
fn the_demo_shows_rates_and_ends_with_equal_tables() {
    let (demo, folder) = start("1s");
    let outcome = demo.finish().unwrap();
    assert_eq!(outcome.status, Some(0), "{}", outcome.text);
    assert_says(&outcome.text, &["target tx/s", "lag in WAL", "ADD badge", "The target has taken over"]);
    assert_eq!(outcome.text.matches("equal on both servers").count(), 4, "{}", outcome.text);
    assert_nothing_is_left(&folder);
}

#[test]
fn an_interrupted_demo_leaves_nothing() {
    let (demo, folder) = start("10min");
    until("the demo to start pgbraid", || demo.log().contains("Running: pgbraid clone"));
    assert!(processes(&folder) > 2);
    demo.signal(Signal::INT).unwrap();
    assert_says(&demo.finish().unwrap().text, &["Interrupted"]);
    assert_nothing_is_left(&folder);
}
