//! The commands of pgbraid that its messages tell the user to run.

use std::collections::BTreeSet;
use std::path::Path;
use std::process::Command;

use parking_lot::Mutex;

fn commands(text: &str) -> impl Iterator<Item = &str> {
    let indented = text.lines().filter_map(|line| {
        Some(line.split_once("  pgbraid ")?).filter(|(before, _)| before.trim().is_empty())
    });
    indented.map(|(_, arguments)| arguments).filter(|arguments| !arguments.ends_with(['.', ':']))
}

/// A shell that runs `pgbraid` with these arguments. Like the user's, it has the environment of the earlier command.
fn shell(earlier: &Command, arguments: &str) -> Command {
    let mut shell = Command::new("/bin/bash");
    shell.args(["-c", &format!("exec \"$0\" {arguments}")]).arg(Path::new(earlier.get_program())).env_clear();
    shell.envs(earlier.get_envs().filter_map(|(name, value)| Some((name, value?))));
    shell
}

/// The first suggested command whose arguments begin with `start`, as a shell runs it when `more` is added to it.
#[track_caller]
pub fn pasted(earlier: &Command, text: &str, start: &str, more: &str) -> Command {
    let Some(arguments) = commands(text).find(|arguments| arguments.starts_with(start)) else {
        panic!("pgbraid {start} is not suggested in:\n{text}");
    };
    shell(earlier, &format!("{arguments} {more}"))
}

/// Fails if a suggested command lacks `--name`, or has an unknown flag, a repeated flag or a bad value.
#[track_caller]
pub fn assert_valid_commands(text: &str) {
    static CHECKED: Mutex<BTreeSet<String>> = Mutex::new(BTreeSet::new());
    for arguments in commands(text).filter(|&arguments| CHECKED.lock().insert(arguments.into())) {
        let needs_name = !["generate ", "group "].iter().any(|verb| arguments.starts_with(verb));
        assert!(
            !needs_name || arguments.contains(" --name "),
            "pgbraid {arguments} lacks --name in:\n{text}"
        );
        let program = Command::new(env!("CARGO_BIN_EXE_pgbraid"));
        let output = shell(&program, &format!("{arguments} --help")).output().unwrap();
        assert!(output.status.success(), "pgbraid {arguments}: {}", String::from_utf8_lossy(&output.stderr));
    }
}
