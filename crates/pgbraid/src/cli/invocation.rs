//! Finds out how the user called pgbraid, for the commands in hints.

use std::path::PathBuf;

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

/// `typed` has the command line alone, and `all` also has the config file's options.
pub fn read(typed: &ArgMatches, all: &ArgMatches) -> Invocation {
    let (typed, all) = (innermost(typed), innermost(all));
    let nodes = |matches| {
        let nodes = values(matches, "node").into_iter().filter_map(|node| node.split_once('='));
        nodes.map(|(name, conninfo)| (name.trim(), without_secrets(conninfo))).collect::<Vec<_>>()
    };
    let config = all.get_one::<PathBuf>("config").and_then(|path| std::path::absolute(path).ok());
    let mut options = Vec::from_iter(config.map(|path| ("config", path.display().to_string())));
    for side in ["source", "target"] {
        let given =
            values(typed, side).pop().filter(|_| typed.value_source(side) == Some(ValueSource::CommandLine));
        options.extend(given.map(|conninfo| (side, without_secrets(conninfo))));
    }
    options.extend(nodes(typed).into_iter().map(|(name, conninfo)| ("node", format!("{name}={conninfo}"))));

    let (name, nodes) = (values(all, "name").pop().cloned().unwrap_or_default(), nodes(all));
    let pairs = nodes.iter().flat_map(|from| nodes.iter().map(move |to| (from, to)));
    let links =
        pairs.map(|(from, to)| [link_name(&name, from.0, to.0), from.1.clone(), to.1.clone()]).collect();
    Invocation { name, options, links }
}

/// The verb and the flags that would start a daemon again. `matches` includes the options of the config file.
///
/// The name and the servers are left out, because whoever prints the command adds them.
pub fn daemon_command<Flags: clap::Args>(
    verb: &[&str],
    matches: &ArgMatches,
    left_out: &[&str],
) -> Vec<String> {
    let mut words: Vec<String> = verb.iter().map(|&word| word.into()).collect();
    for flag in Flags::augment_args(clap::Command::new("pgbraid")).get_arguments() {
        let (id, name) = (flag.get_id().as_str(), flag.get_long().unwrap_or_default());
        let is_kept = !["name", "source", "target", "node"].contains(&name) && !left_out.contains(&name);
        if is_kept && matches.value_source(id) == Some(ValueSource::CommandLine) {
            words.extend(matches.get_raw(id).into_iter().flatten().map(|value| {
                match flag.get_action().takes_values() {
                    true => format!("--{name}={}", value.display()),
                    false => format!("--{name}"),
                }
            }));
        }
    }
    words
}
