//! Finds out how the user called pgbraid, for the commands in hints.

use std::path::{PathBuf, absolute};

use clap::ArgMatches;
use clap::parser::ValueSource;
use pgbraid_core::group::link_name;
use pgbraid_core::text::Invocation;
use pgbraid_pq::{SplitConninfo, tidy_conninfo};

/// The arguments of the innermost subcommand.
fn innermost(matches: &ArgMatches) -> &ArgMatches {
    matches.subcommand().map_or(matches, |(_, inner)| innermost(inner))
}

fn values<'a>(matches: &'a ArgMatches, id: &str) -> Vec<&'a String> {
    matches.try_get_many(id).ok().flatten().into_iter().flatten().collect()
}

fn without_secrets(conninfo: &str) -> String {
    tidy_conninfo(conninfo).map(|tidy| SplitConninfo::new(&tidy, &[]).public).unwrap_or_default()
}

/// The names of the subcommands, from the outermost to the innermost.
fn verbs(matches: &ArgMatches) -> Vec<&str> {
    matches.subcommand().map_or_else(Vec::new, |(verb, inner)| [vec![verb], verbs(inner)].concat())
}

/// The flags on the command line, other than those that name the subscription and its servers.
fn other_flags(command: &clap::Command, typed: &ArgMatches) -> Vec<String> {
    let mut words = Vec::new();
    for flag in command.get_arguments() {
        let (id, name) = (flag.get_id().as_str(), flag.get_long().unwrap_or_default());
        let is_other = !["name", "source", "target", "direction", "node"].contains(&name);
        if is_other && typed.value_source(id) == Some(ValueSource::CommandLine) {
            words.extend(typed.get_raw(id).into_iter().flatten().map(|value| match name {
                "spool-dir" => format!("--{name}={}", absolute(value).unwrap_or(value.into()).display()),
                _ if flag.get_action().takes_values() => format!("--{name}={}", value.display()),
                _ => format!("--{name}"),
            }));
        }
    }
    words
}

/// `typed` has the command line alone, and `all` also has the config file's options.
pub fn read(cli: &clap::Command, typed: &ArgMatches, all: &ArgMatches) -> Invocation {
    let verbs = verbs(all);
    let (typed, all) = (innermost(typed), innermost(all));
    let nodes = |matches| {
        let nodes = values(matches, "node").into_iter().filter_map(|node| node.split_once('='));
        nodes.map(|(name, conninfo)| (name.trim(), without_secrets(conninfo))).collect::<Vec<_>>()
    };
    let config = all.get_one::<PathBuf>("config").and_then(|path| absolute(path).ok());
    let mut options = Vec::from_iter(config.map(|path| ("config", path.display().to_string())));
    for side in ["source", "target"] {
        let given =
            values(typed, side).pop().filter(|_| typed.value_source(side) == Some(ValueSource::CommandLine));
        options.extend(given.map(|conninfo| (side, without_secrets(conninfo))));
    }
    let direction = |matches: &ArgMatches| matches.try_get_one::<&str>("direction").ok().flatten().copied();
    options.extend(direction(typed).map(|word| ("direction", word.to_owned())));
    options.extend(nodes(typed).into_iter().map(|(name, conninfo)| ("node", format!("{name}={conninfo}"))));

    let (name, nodes) = (values(all, "name").pop().cloned().unwrap_or_default(), nodes(all));
    let pairs = nodes.iter().flat_map(|from| nodes.iter().map(move |to| (from, to)));
    let links =
        pairs.map(|(from, to)| [link_name(&name, from.0, to.0), from.1.clone(), to.1.clone()]).collect();

    // The options of a single catch-up are not meant to last.
    let is_lasting = matches!(verbs.last(), Some(&("run" | "clone")))
        && !matches!(all.try_get_one("until_caught_up"), Ok(Some(true)));
    let command = verbs.iter().try_fold(cli, |command, verb| command.find_subcommand(verb));
    let daemon = command.filter(|_| is_lasting).map_or_else(Vec::new, |command| {
        // If the servers came from variables, whoever prints the command completes it with their own servers and
        // direction. `Invocation` does that for a command that has `--config=FILE`, and not for `--config FILE`.
        let is_from_variable =
            |side| verbs.len() == 1 && all.value_source(side) == Some(ValueSource::EnvVariable);
        let is_open = is_from_variable("source") && is_from_variable("target");
        let named = [("name", name.clone())].into_iter().chain(options.clone());
        let named = named.flat_map(|(flag, value)| match flag {
            "direction" if is_open => Vec::new(),
            "config" if is_open => vec![format!("--config={value}")],
            _ => vec![format!("--{flag}"), value],
        });
        verbs.iter().map(|&verb| verb.into()).chain(named).chain(other_flags(command, typed)).collect()
    });
    Invocation { name, options, is_reversed: direction(all) == Some("reverse"), links, daemon }
}
