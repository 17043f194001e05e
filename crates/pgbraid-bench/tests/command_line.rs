//! What the program does before it needs a server.

use std::fs;
use std::process::{Command, Output};

use serde_json::json;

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

#[test]
fn charts_take_each_workload_from_the_last_run_in_which_it_ended() {
    let folder = tempfile::tempdir().unwrap();
    let path = |name: &str| folder.path().join(name).to_str().unwrap().to_owned();
    let outcome = |name: &str, notes: &[&str], builtin: f64, error: Option<&str>| {
        let laps = [("pgbraid", 2.0), ("builtin", builtin)]
            .map(|(contender, seconds)| json!({"contender": contender, "seconds": seconds, "measures": {}}));
        json!({"name": name, "notes": notes, "laps": laps, "error": error})
    };
    let runs = [
        [
            outcome("catch-up", &[], 3.0, None),
            outcome("sync-slow-disk", &["simulated disk: slow"], 9.0, None),
        ],
        [outcome("catch-up", &[], 5.0, None), outcome("sync-slow-disk", &[], 1.0, Some("differs"))],
    ];
    for (name, workloads) in ["a.json", "b.json"].into_iter().zip(runs) {
        let machine = json!({"processor": "a processor", "cores": 2, "memory_bytes": 1, "kernel": "6"});
        let run = json!({"source": "18.0", "target": "18.0", "machine": machine, "scale": 1, "workloads": workloads});
        fs::write(path(name), run.to_string()).unwrap();
    }
    assert!(bench(&["--out", &path("charts"), "--chart", &path("a.json"), &path("b.json")]).status.success());
    let svg = fs::read_to_string(path("charts/headline.svg")).unwrap();
    let found =
        ["2.50x", "4.50x", "commits (simulated slow disk)", "1.50x", "0.50x"].map(|text| svg.contains(text));
    assert_eq!(found, [true, true, true, false, false]);

    let refused = bench(&["--out", &path("charts"), "--chart", &path("charts/headline.svg")]);
    assert_eq!(refused.status.code(), Some(1));
    assert!(String::from_utf8_lossy(&refused.stderr).contains("is not a results.json"));
}
