//! What the program does before it needs a server.

use std::process::{Command, Output};

fn bench(arguments: &[&str]) -> Output {
    Command::new(env!("CARGO_BIN_EXE_pgbraid-bench")).args(arguments).output().unwrap()
}

#[test]
fn the_list_has_a_line_for_each_selected_workload() {
    let output = bench(&["--list", "large-rollback5-*"]);
    let text = String::from_utf8(output.stdout).unwrap();
    let names: Vec<_> = text.lines().filter_map(|line| line.split(' ').next()).collect();
    assert_eq!(names, ["large-rollback5-64kb", "large-rollback5-256kb", "large-rollback5-64mb"]);
    assert!(output.status.success());
}

#[test]
fn an_unknown_workload_is_wrong_usage() {
    let output = bench(&["catch-down"]);
    assert_eq!(output.status.code(), Some(2));
    assert!(String::from_utf8_lossy(&output.stderr).contains("no workload matches \"catch-down\""));
}
