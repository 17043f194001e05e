//! `pgbraid generate`, and the files that must agree with the command line. None of it needs a server.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use pgbraid_sandbox::run;

fn in_repository(path: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("../..").join(path)
}

fn pgbraid(arguments: &[&str]) -> Command {
    let mut command = Command::new(env!("CARGO_BIN_EXE_pgbraid"));
    command.args(arguments).env("PGBRAID_SOURCE", "password=hunter2").env("COLUMNS", "40");
    command
}

/// The commands that `--help` lists.
fn commands() -> Vec<String> {
    let help = run(pgbraid(&["--help"]).env("COLUMNS", "200")).unwrap();
    let list = help.lines().skip_while(|line| *line != "Commands:").take_while(|line| !line.is_empty());
    let names = list.filter_map(|line| line.strip_prefix("  ")?.split(' ').next());
    let names: Vec<String> = names.filter(|name| !["", "help"].contains(name)).map(Into::into).collect();
    assert!(names.contains(&"run".into()), "{help}");
    names
}

#[test]
fn the_command_reference_is_current() {
    let current = run(&mut pgbraid(&["generate", "reference"])).unwrap();
    let stored = fs::read_to_string(in_repository("docs/commands.md")).unwrap_or_default();
    assert!(
        stored.trim_end() == current.trim_end(),
        "docs/commands.md is stale. Run this in the repository's root:\n\n    \
         cargo run -p pgbraid -- generate reference > docs/commands.md\n\n\
         The first line that differs, as stored and as generated: {:#?}",
        stored.lines().zip(current.lines()).find(|(stored, current)| stored != current)
    );
}

#[test]
fn the_reference_has_every_command_and_option_of_the_help() {
    let reference = run(&mut pgbraid(&["generate", "reference"])).unwrap();
    let option = regex_lite::Regex::new(r"(?m)^  (?:-\w,|   ) (--[\w-]+)").unwrap();
    for command in commands() {
        let heading = format!("pgbraid {command}\n");
        let section = reference.split("\n## ").find(|section| section.starts_with(&heading)).expect(&heading);
        let help = run(&mut pgbraid(&[&command, "--help"])).unwrap();
        let mut options: Vec<&str> = option.captures_iter(&help).map(|it| it.extract::<1>().1[0]).collect();
        assert!(options.contains(&"--help"), "{help}");
        options.retain(|option| !["--help", "--config"].contains(option));
        for option in options {
            let is_listed = [' ', '`'].iter().any(|end| section.contains(&format!("{option}{end}")));
            assert!(is_listed, "{option} is missing from {section}");
        }
    }
}

#[test]
fn every_command_has_a_man_page_without_the_environment_in_it() {
    let folder = tempfile::tempdir().unwrap();
    let pages = folder.path().join("man/man1");
    run(pgbraid(&["generate", "man"]).arg(&pages)).unwrap();
    let page = |name: &str| fs::read_to_string(pages.join(name)).expect(name).replace("\\-", "-");
    for command in commands() {
        assert!(page("pgbraid.1").contains(&format!("pgbraid-{command}(1)")));
        assert!(!page(&format!("pgbraid-{command}.1")).contains("hunter2"));
    }
    assert!(page("pgbraid-run.1").contains("--writers"));

    let refused = pgbraid(&["generate", "man"]).arg(pages.join("pgbraid.1")).output().unwrap();
    assert_eq!(refused.status.code(), Some(2));
    assert!(String::from_utf8_lossy(&refused.stderr).contains("pgbraid.1"));
}

#[test]
fn completions_offer_the_options_and_their_choices() {
    for shell in ["bash", "zsh", "fish"] {
        let script = run(&mut pgbraid(&["generate", "completions", shell])).unwrap();
        assert!(script.contains("copy-workers") && script.contains("source-wins"), "{shell}");
        assert!(!script.contains("hunter2"), "{shell}");
    }
}

#[test]
fn the_example_configuration_has_only_keys_that_exist() {
    let example = fs::read_to_string(in_repository("packaging/example.toml")).unwrap();
    let with_every_key = regex_lite::Regex::new(r"(?m)^#(\w)").unwrap().replace_all(&example, "$1");
    assert_ne!(with_every_key, example);
    let file = tempfile::NamedTempFile::new().unwrap();
    fs::write(&file, &*with_every_key).unwrap();
    run(pgbraid(&["generate", "reference", "--config"]).arg(file.path())).unwrap();
}

#[test]
fn an_example_pasted_with_lookalike_characters_is_told_which() {
    for (line, cause) in [("name =\u{a0}'shop'", "no-break"), ("name = \u{201c}shop\u{201d}", "curly quotes")]
    {
        let file = tempfile::NamedTempFile::new().unwrap();
        fs::write(&file, format!("writers = 2\n{line}\n")).unwrap();
        let said = run(pgbraid(&["generate", "reference", "--config"]).arg(file.path())).unwrap_err().0;
        assert!(said.contains("line 2") && said.contains(cause), "{said}");
    }
}
