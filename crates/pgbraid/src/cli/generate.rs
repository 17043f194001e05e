//! `pgbraid generate`: writes shell completions, man pages, the command reference or an administrator's SQL.
//!
//! The first three come from clap's definition of the commands. The output does not depend on the environment or the terminal, so
//! the same binary always writes the same bytes.

use std::fmt::{self, Write as _};
use std::io::{self, Write as _};
use std::path::{Path, PathBuf};

use clap::builder::StyledStr;
use clap::{Arg, ArgAction, Command, ValueHint};
use clap_complete::Shell;
use pgbraid_core::Problem;

use crate::ddl::capture;
use crate::pg::{Kind, Result};

#[derive(clap::Subcommand)]
pub enum What {
    /// Print the completion script for a shell
    Completions {
        /// The shell to print the script for
        shell: Shell,
    },
    /// Write a man page for each command
    Man {
        /// The directory for the man pages; it is created if it is missing
        #[arg(value_name = "DIR", value_hint = ValueHint::DirPath)]
        folder: PathBuf,
    },
    /// Print the command reference as Markdown
    Reference,
    /// Print the SQL with which an administrator prepares a source for --follow-schema
    FollowSchema {
        /// The role that pgbraid connects to the source as
        #[arg(long, value_name = "NAME")]
        role: String,
    },
}

pub fn run(what: &What, mut cli: Command) -> Result<()> {
    match what {
        What::Completions { shell } => {
            let (name, mut script) = (cli.get_name().to_owned(), Vec::new());
            clap_complete::generate(*shell, &mut cli, name, &mut script);
            print(&script)
        }
        What::Man { folder } => write_man_pages(&documented(cli), folder).map_err(|error| {
            let problem = Problem::new(format!("cannot write man pages to {}: {error}", folder.display()));
            Kind::Usage.because(problem.hint("Name a folder that this user can write to."))
        }),
        What::FollowSchema { role } => {
            print(format!("BEGIN;\n{}COMMIT;\n", capture::script(role)).as_bytes())
        }
        What::Reference => print(reference(&documented(cli)).expect("a string takes any text").as_bytes()),
    }
}

/// A closed pipe is ignored. Other write errors, such as a full disk, fail the command.
fn print(bytes: &[u8]) -> Result<()> {
    match io::stdout().write_all(bytes).and_then(|()| io::stdout().flush()) {
        Err(error) if error.kind() != io::ErrorKind::BrokenPipe => {
            Err(Kind::Refused.because(Problem::new(format!("cannot write to standard output: {error}"))))
        }
        _ => Ok(()),
    }
}

/// The definition with every command's full name filled in, and without the `help` commands.
fn documented(cli: Command) -> Command {
    let mut cli = cli.disable_help_subcommand(true);
    cli.build();
    cli
}

/// The command and all its subcommands at any depth, in the order of the help.
fn command_tree(command: &Command) -> Vec<&Command> {
    let below = command.get_subcommands().filter(|inner| !inner.is_hide_set()).flat_map(command_tree);
    std::iter::once(command).chain(below).collect()
}

fn write_man_pages(cli: &Command, folder: &Path) -> io::Result<()> {
    std::fs::create_dir_all(folder)?;
    let source = format!("{} {}", cli.get_name(), cli.get_version().unwrap_or_default());
    command_tree(cli).into_iter().try_for_each(|command| {
        clap_mangen::Man::new(command.clone()).source(&source).generate_to(folder).map(drop)
    })
}

fn reference(cli: &Command) -> Result<String, fmt::Error> {
    let (mut page, commands) = (String::new(), &command_tree(cli)[1..]);
    let full_name = |command: &Command| command.get_bin_name().unwrap_or_default().to_owned();
    writeln!(page, "# Commands\n\n<!-- Written by `pgbraid generate reference`. Do not edit it. -->\n")?;
    writeln!(page, "| Command | Does |\n|---|---|")?;
    for command in commands {
        let name = full_name(command);
        writeln!(page, "| [`{name}`](#{}) | {} |", name.replace(' ', "-"), prose(command.get_about()))?;
    }
    writeln!(page, "\n{}\n\nEvery command takes `--help`, and:", prose(cli.get_after_help()))?;
    options(&mut page, cli.get_arguments().filter(|option| option.is_global_set()))?;
    for command in commands {
        let usage = Command::clone(command).render_usage().to_string();
        let about = prose(command.get_long_about().or(command.get_about()));
        writeln!(page, "\n## {}\n\n{}.", full_name(command), about.trim_end_matches('.'))?;
        writeln!(page, "\n```text\n{}\n```", usage.trim_start_matches("Usage: "))?;
        options(&mut page, command.get_arguments().filter(|option| !option.is_global_set()))?;
    }
    Ok(page)
}

/// A table for the options that have no heading, and then one for each heading.
fn options<'a>(page: &mut String, all: impl Iterator<Item = &'a Arg>) -> fmt::Result {
    let mut groups = vec![(None, Vec::new())];
    for option in all.filter(|option| !option.is_hide_set() && option.get_id() != "help") {
        match groups.iter_mut().find(|(heading, _)| *heading == option.get_help_heading()) {
            Some((_, group)) => group.push(option),
            None => groups.push((option.get_help_heading(), vec![option])),
        }
    }
    for (heading, group) in groups.into_iter().filter(|(_, group)| !group.is_empty()) {
        writeln!(page, "\n| {} | Default | Meaning |\n|---|---|---|", heading.unwrap_or("Option"))?;
        group.into_iter().try_for_each(|option| writeln!(page, "{}", row(option)))?;
    }
    Ok(())
}

fn row(option: &Arg) -> String {
    let help = prose(option.get_long_help().or(option.get_help()));
    // A default that is not a fixed value is described at the end of the help text.
    let (meaning, described) = match help.strip_suffix(']').and_then(|help| help.rsplit_once(" [default: ")) {
        Some((meaning, default)) => (meaning, Some(default.to_owned())),
        None => (&*help, None),
    };
    let literal = option.get_default_values().first().filter(|_| option.get_action().takes_values());
    let default = described
        .or(literal.map(|value| format!("`{}`", value.display())))
        .or(option.get_env().map(|variable| format!("`${}`", variable.display())));
    let repeats = matches!(option.get_action(), ArgAction::Append).then_some(". May be repeated");
    let (default, repeats) = (default.unwrap_or_default(), repeats.unwrap_or_default());
    format!("| `{}` | {default} | {meaning}{repeats} |", spelling(option))
}

/// For example `-y, --yes` or `--writers N`. An option with fixed choices shows them instead of the value's name.
fn spelling(option: &Arg) -> String {
    let mut words = Vec::from_iter(option.get_short().map(|letter| format!("-{letter},")));
    words.extend(option.get_long().map(|name| format!("--{name}")));
    if option.get_action().takes_values() {
        let choices: Vec<String> =
            option.get_possible_values().iter().map(|it| it.get_name().into()).collect();
        match &choices[..] {
            [] => words.extend(option.get_value_names().into_iter().flatten().map(ToString::to_string)),
            choices => words.push(choices.join("\\|")),
        }
    }
    words.join(" ")
}

/// Help text on one line, with nothing that Markdown would take for markup or the end of a cell.
fn prose(text: Option<&StyledStr>) -> String {
    let text = text.map(ToString::to_string).unwrap_or_default();
    let line = text.split_whitespace().collect::<Vec<_>>().join(" ");
    ['\\', '|', '*', '<'].into_iter().fold(line, |line, mark| line.replace(mark, &format!("\\{mark}")))
}
