//! `--config`: turns a file's keys into the flags that the command line lacks.
//!
//! One file can serve every command, and each command takes the keys that it has flags for. But the keys of `run` go
//! only to `run`, `clone`, `check` and `tables`, because `--table` and `--append` mean other things in other commands.

use std::ffi::OsString;
use std::path::PathBuf;

use clap::builder::Resettable;
use clap::error::ErrorKind;
use clap::parser::ValueSource::{CommandLine, DefaultValue};
use clap::{Arg, ArgAction, Command};
use pgbraid_core::Problem;
use pgbraid_core::group::link_name;
use pgbraid_core::text::{parse_boolean, plain_word};
use toml::de::{DeTable, DeValue};

use super::common::read_text;
use super::values::DEFAULT_NAME;

const LARGEST_FILE: u64 = 1 << 20;
const EVERYWHERE: [&str; 4] = ["source", "target", "name", "direction"];
/// `--direction` leaves these keys out. They describe the first subscription, and a cutover sets up the later ones.
const SETUP: [&str; 11] = [
    "publication",
    "table",
    "exclude-table",
    "keyless",
    "follow-schema",
    "no-follow-schema",
    "no-copy",
    "slot",
    "start-lsn",
    "append",
    "origin",
];
/// These keys of `cutover` hold only for the file's own direction. A hook would send clients to the wrong server.
const ONE_WAY: [&str; 5] = ["before-stop", "on-stop", "on-takeover", "on-failure", "waive"];
const TAKE_RUN_OPTIONS: [&str; 4] = ["run", "clone", "check", "tables"];

fn flags(command: &Command) -> Vec<&Arg> {
    let own = command.get_arguments().filter(|flag| flag.get_long().is_some_and(|name| name != "config"));
    own.chain(command.get_subcommands().flat_map(flags)).collect()
}

fn named<'a>(flags: &[&'a Arg], name: &str) -> Option<&'a Arg> {
    flags.iter().find(|flag| flag.get_long() == Some(name)).copied()
}

/// Returns the command line with the config file's options added, if it has `--config`.
pub fn arguments(cli: &Command, mut arguments: Vec<OsString>) -> Result<Vec<OsString>, clap::Error> {
    let Ok(given) = cli.clone().ignore_errors(true).try_get_matches_from(&arguments) else {
        return Ok(arguments);
    };
    let (mut command, mut given) = (cli, &given);
    while let Some((inner, matches)) =
        given.subcommand().and_then(|(name, matches)| Some((command.find_subcommand(name)?, matches)))
    {
        (command, given) = (inner, matches);
    }
    let Ok(Some(path)) = given.try_get_one::<PathBuf>("config") else { return Ok(arguments) };
    let refuse = |problem: Problem| clap::Error::raw(ErrorKind::InvalidValue, format!("{problem}\n"));
    let text = read_text("--config", path, LARGEST_FILE).map_err(refuse)?;
    let line_of = |at: usize| text.bytes().take(at).filter(|&byte| byte == b'\n').count();
    // The line is not quoted, since it may hold a password.
    let place = |at: usize| format!("{}, line {}", path.display(), line_of(at) + 1);
    let table = DeTable::parse(&text).map_err(|error| {
        let at = error.span().map_or(0, |span| span.start);
        let problem = Problem::new(format!("{}: {}", place(at), error.message()))
            .detail(lookalike(text.lines().nth(line_of(at)).unwrap_or_default()));
        refuse(problem.hint("Write each option as key = value, with text in double quotes."))
    })?;

    let (all, own, of_run) =
        (flags(cli), flags(command), cli.find_subcommand("run").map(flags).unwrap_or_default());
    let typed_direction = given.try_get_one::<&str>("direction").ok().flatten();
    let file_direction = value(table.get_ref(), "direction").and_then(DeValue::as_str).map(plain_word);
    let has_direction =
        named(&own, "direction").is_some() && (typed_direction.is_some() || file_direction.is_some());
    let is_opposite = typed_direction.is_some_and(|&it| it != file_direction.as_deref().unwrap_or("forward"));
    let (mut added, mut seen) = (Vec::new(), Vec::new());
    for (key, value) in table.get_ref() {
        let (name, place) = (plain_word(key.get_ref()), place(key.span().start));
        let Some(flag) = named(&own, &name).or(named(&all, &name)) else {
            let likeness = |other: &str| strsim::jaro_winkler(other, &name);
            let names = all.iter().filter_map(|flag| flag.get_long());
            let nearest = names.max_by(|a, b| likeness(a).total_cmp(&likeness(b))).unwrap_or_default();
            let problem = Problem::new(format!("{place}: unknown key \"{}\"", key.get_ref()));
            return Err(refuse(problem.hint(format!("The nearest valid key is \"{nearest}\"."))));
        };
        let bad_value = |cause| refuse(Problem::new(format!("{place}: bad value for \"{name}\": {cause}")));
        if seen.contains(&name) {
            return Err(bad_value("it is given twice".into()));
        }
        let words = words(flag, &name, value.get_ref()).map_err(bad_value)?;
        let is_for_command = EVERYWHERE.contains(&&*name)
            || (TAKE_RUN_OPTIONS.contains(&command.get_name())
                && !(has_direction && SETUP.contains(&&*name)))
            || named(&of_run, &name).is_none();
        let is_given = |name: &str| {
            let source = named(&own, name).and_then(|flag| given.value_source(flag.get_id().as_str()));
            source.is_some_and(|it| it != DefaultValue)
        };
        let opposite = name.strip_prefix("no-").map_or_else(|| format!("no-{name}"), str::to_owned);
        if is_for_command && named(&own, &name).is_some() && !is_given(&name) && !is_given(&opposite) {
            validate(flag, &words).map_err(bad_value)?;
            if is_opposite && ONE_WAY.contains(&&*name) {
                eprintln!("warning: {place}: \"{name}\" is ignored, because it is for the other direction");
                eprintln!("hint: If this cutover needs it, pass --{name}.");
            } else {
                added.extend(words.into_iter().map(OsString::from));
            }
        }
        seen.push(name);
    }
    if let (None, Ok(Some(link))) = (named(&own, "node"), given.try_get_one::<String>("name")) {
        let is_given = |side: &str| given.value_source(side) == Some(CommandLine);
        let sides = ["source", "target"]
            .into_iter()
            .zip(servers_of_link(table.get_ref(), link).into_iter().flatten());
        added.extend(
            sides.filter(|(side, _)| !is_given(side)).map(|(side, it)| format!("--{side}={it}").into()),
        );
    }
    let end = arguments.iter().position(|argument| argument == "--").unwrap_or(arguments.len());
    arguments.splice(end..end, added);
    Ok(arguments)
}

fn value<'a, 'text>(file: &'a DeTable<'text>, name: &str) -> Option<&'a DeValue<'text>> {
    file.iter().find(|(key, _)| plain_word(key.get_ref()) == name).map(|(_, it)| it.get_ref())
}

/// The source and the target of a link, if the file is that of its group.
fn servers_of_link<'a>(file: &'a DeTable<'_>, link: &str) -> Option<[&'a str; 2]> {
    let group = value(file, "name").and_then(DeValue::as_str).unwrap_or(DEFAULT_NAME);
    let nodes =
        value(file, "node")?.as_array()?.iter().filter_map(|node| node.get_ref().as_str()?.split_once('='));
    let mut pairs = nodes.clone().flat_map(|from| nodes.clone().map(move |to| (from, to)));
    pairs
        .find(|(from, to)| link_name(group, from.0.trim(), to.0.trim()) == link)
        .map(|(from, to)| [from.1, to.1])
}

/// Explains the characters that come with text pasted from a web page, because a line with them looks correct.
fn lookalike(line: &str) -> &'static str {
    if line.contains(|it: char| it.is_whitespace() && !it.is_ascii()) {
        "The line has a no-break or other special space. TOML accepts only normal spaces."
    } else if line.contains(['\u{2018}', '\u{2019}', '\u{201c}', '\u{201d}']) {
        "The line has curly quotes. TOML accepts only straight quotes."
    } else {
        ""
    }
}

/// Converts a key and its value to command-line arguments.
fn words(flag: &Arg, name: &str, value: &DeValue<'_>) -> Result<Vec<String>, String> {
    let text = |value: &DeValue<'_>| match value {
        DeValue::String(text) => Ok(text.to_string()),
        DeValue::Integer(number) => Ok(number.to_string()),
        DeValue::Float(number) => Ok(number.to_string()),
        DeValue::Boolean(is_set) => Ok(is_set.to_string()),
        _ => Err("give a number, or text in double quotes".to_owned()),
    };
    let word = |value| text(value).map(|text| format!("--{name}={text}"));
    match (flag.get_action(), value) {
        (ArgAction::SetTrue, _) => {
            let is_set =
                text(value).ok().and_then(|text| parse_boolean(&text)).ok_or("give true or false")?;
            Ok(is_set.then(|| format!("--{name}")).into_iter().collect())
        }
        (ArgAction::Append, DeValue::Array(values)) => {
            values.iter().map(|value| word(value.get_ref())).collect()
        }
        _ => Ok(vec![word(value)?]),
    }
}

/// Parses one flag by itself, so that the error can name the file's line.
fn validate(flag: &Arg, words: &[String]) -> Result<(), String> {
    let alone = flag.clone().requires(Resettable::Reset).conflicts_with(Resettable::Reset).required(false);
    let parsed = Command::new("pgbraid").no_binary_name(true).arg(alone).try_get_matches_from(words);
    let cause = |error: clap::Error| {
        std::error::Error::source(&error).map_or_else(|| error.kind().to_string(), ToString::to_string)
    };
    parsed.map(drop).map_err(cause)
}
