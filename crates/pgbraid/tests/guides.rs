//! Types the guides' `sh` blocks into one shell, as an ordinary user would. Only the ports are changed.
//!
//! What needs root or installs something is in `shell` blocks, which are left out.

use std::fs;
use std::net::TcpListener;
use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::Command;
use std::time::Duration;

use pgbraid_sandbox::{Daemon, Installation, until};
use rustix::process::{Signal, geteuid};

const PORTS: [&str; 3] = ["5441", "5442", "9187"];
const NOBODY: u32 = 65534;
const TIMEOUT: Duration = Duration::from_secs(240);

/// Any failure ends the shell, and with it whatever the guide has started.
const PRELUDE: &str = r#"
    clean_up() {
        set +ex
        kill $(jobs -p) 2>/dev/null
        for file in ~/*/*/postmaster.pid; do [ -e "$file" ] && pg_ctl -D "${file%/*}" -m immediate stop; done
        tail -n 30 ~/*/*.log 2>/dev/null
    }
    trap clean_up EXIT
    echo '\set ON_ERROR_STOP on' > ~/.psqlrc
    set -euxo pipefail
"#;

/// The commands in the sections whose heading is wanted.
fn commands(guide: &str, is_wanted: impl Fn(&str) -> bool) -> String {
    let page =
        fs::read_to_string(Path::new(env!("CARGO_MANIFEST_DIR")).join("../../docs").join(guide)).unwrap();
    let sections =
        page.split("\n## ").filter(|section| is_wanted(section.lines().next().unwrap_or_default()));
    let blocks = sections.flat_map(|section| section.split("```sh\n").skip(1));
    let commands: String =
        blocks.map(|block| block.split_once("```").expect("the block is closed").0).collect();
    assert!(!commands.is_empty(), "{guide} lacks a section");
    commands
}

/// Returns what the commands printed.
fn follow(commands: &str) -> String {
    let home = tempfile::tempdir().unwrap();
    fs::copy(env!("CARGO_BIN_EXE_pgbraid"), home.path().join("pgbraid")).unwrap();
    let programs = [home.path().into(), Installation::find(None).unwrap().bin];
    let path = std::env::var_os("PATH").unwrap_or_default();
    let path = std::env::join_paths(programs.into_iter().chain(std::env::split_paths(&path))).unwrap();

    let free =
        PORTS.map(|_| TcpListener::bind("127.0.0.1:0").unwrap()).map(|it| it.local_addr().unwrap().port());
    let port = regex_lite::Regex::new(&PORTS.join("|")).unwrap();
    let commands = port.replace_all(commands, |found: &regex_lite::Captures<'_>| {
        free[PORTS.iter().position(|port| *port == &found[0]).unwrap()].to_string()
    });

    let mut bash = Command::new("bash");
    bash.arg("-c").arg(format!("{PRELUDE}{commands}")).current_dir(&home).env_clear();
    bash.env("HOME", home.path()).env("PATH", path).env("LANG", "C.UTF-8");
    if geteuid().is_root() {
        std::os::unix::fs::chown(&home, Some(NOBODY), Some(NOBODY)).unwrap();
        bash.uid(NOBODY).gid(NOBODY);
    }
    let mut shell = Daemon::spawn(bash).unwrap();
    if until("the guide's end", TIMEOUT, || shell.has_exited()).is_err() {
        shell.signal(Signal::TERM).unwrap();
    }
    let outcome = shell.finish().unwrap();
    println!("{}", outcome.text);
    assert_eq!(outcome.status, Some(0));
    outcome.text.lines().filter(|line| !line.starts_with('+')).map(|line| format!("{line}\n")).collect()
}

#[track_caller]
fn assert_shows(screen: &str, phrases: &[&str]) {
    for phrase in phrases {
        assert!(screen.contains(phrase), "the guide did not print {phrase:?}");
    }
}

#[test]
fn getting_started_leads_from_two_empty_servers_to_a_monitored_subscription() {
    let screen = follow(&commands("getting-started.md", |_| true));
    assert_shows(
        &screen,
        &[
            "exit status 3",
            "1000 payments",
            "4 of 4 ready",
            "\nstreaming\n",
            "pgbraid_lag_seconds{subscription=\"shop\"}",
            "2000 payments",
            "is removed",
        ],
    );
}

/// A guide's commands, on the servers of the first guide.
fn rehearse(guide: &str, first_steps: &[&str]) -> String {
    let start = |heading: &str| commands("getting-started.md", |found| found.ends_with(heading));
    let before: String = first_steps.iter().map(|step| start(step)).collect();
    follow(&[before, commands(guide, |_| true), start("Remove the servers")].concat())
}

#[test]
fn upgrading_leads_to_the_new_server_and_back_under_load() {
    let phrases =
        ["The target has taken over", "The reverse subscription is ready", "Equal: ", "The fence is lifted"];
    assert_shows(&rehearse("upgrading.md", &["Start two servers"]), &phrases);
}

#[test]
fn migrating_leads_from_a_built_in_subscription_to_pgbraid_and_back_under_load() {
    assert_shows(
        &rehearse("migrating.md", &["Start two servers", "Create the roles and the database"]),
        &["adopted slot \"sales\" with 4 table(s)", "Equal: "],
    );
}
