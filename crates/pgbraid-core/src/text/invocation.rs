//! Completes the commands in hints with the options that the user gave, so that they run as pasted.
//!
//! That happens when a text is printed, because a stored error may be read on another machine, with another file.

use super::{TableName, shell_word};

/// A hint names at most this many tables.
pub const NAMED: usize = 20;

/// The commands that need no more than a subscription's name and servers.
const OF_SUBSCRIPTION: [&str; 16] = [
    "run", "clone", "check", "wait", "status", "set", "tables", "pause", "resume", "skip", "resync",
    "accept", "schema", "verify", "cutover", "drop",
];
const OF_GROUP: [&str; 5] = ["check", "wait", "status", "set", "drop"];

/// How the user named the subscription or the group. No value holds a secret.
#[derive(Debug, Default)]
pub struct Invocation {
    pub name: String,
    /// `--config`, `--source`, `--target`, `--direction` and `--node`, as far as they were on the command line.
    pub options: Vec<(&'static str, String)>,
    /// Whether `--direction` is `reverse`, on the command line or in the file.
    pub is_reversed: bool,
    /// For a group, each link's name, source and target.
    pub links: Vec<[String; 3]>,
    /// For a daemon that runs until it is stopped: its verb, `--name`, [`Self::options`], and its other flags.
    pub daemon: Vec<String>,
}

impl Invocation {
    /// The arguments of a command for the subscription that has the same name and goes the other way.
    pub fn in_other_direction(&self, verb: &str) -> String {
        let direction = if self.is_reversed { "forward" } else { "reverse" };
        format!("{verb} --name {} --direction {direction}", self.name)
    }

    /// Completes each line that [`super::Problem::command`] has made.
    pub fn complete(&self, text: &str) -> String {
        let lines = text.split('\n').map(|line| {
            let indented = line.trim_start().strip_prefix("hint:").unwrap_or(line).strip_prefix("  ");
            let arguments = indented.and_then(|it| it.trim_start().strip_prefix("pgbraid "));
            // A sentence may begin with the name of a command too.
            let arguments = arguments.filter(|it| !it.ends_with(['.', ':']));
            let added = arguments.map(|arguments| self.missing(arguments)).unwrap_or_default();
            let added =
                String::from_iter(added.iter().map(|(flag, value)| format!(" --{flag} {}", word(value))));
            // A text may have been completed before it became part of another.
            format!("{}{added}", line.strip_suffix(&added).unwrap_or(line))
        });
        lines.collect::<Vec<_>>().join("\n")
    }

    fn missing(&self, arguments: &str) -> Vec<(&'static str, String)> {
        let is_group = !self.links.is_empty();
        let named = || [vec![("name", self.name.clone())], self.options.clone()].concat();
        let except = |own| self.options.iter().filter(|(flag, _)| *flag != own).cloned().collect();
        match arguments.split(' ').collect::<Vec<_>>()[..] {
            [_, "--name", _, "--config" | "--source" | "--target", ..] | ["group", _, "--name", ..] => {
                Vec::new()
            }
            ["group", verb, ..] if is_group && OF_GROUP.contains(&verb) => named(),
            // The user has named one link, and only the group's file can name all nodes.
            ["group", ..] => self.options.iter().filter(|(flag, _)| *flag == "config").cloned().collect(),
            [verb, ..] if !OF_SUBSCRIPTION.contains(&verb) => Vec::new(),
            [_, "--name", name, ..] if self.options.iter().any(|(flag, _)| *flag == "node") => {
                match self.links.iter().find(|[link, ..]| link == name) {
                    Some([_, source, target]) => vec![("source", source.clone()), ("target", target.clone())],
                    None => Vec::new(),
                }
            }
            [_, "--name", _, "--direction", ..] => except("direction"),
            [_, "--name", _, next, ..] if next.starts_with("--config=") => except("config"),
            [_, "--name", ..] => self.options.clone(),
            _ if is_group => Vec::new(),
            _ => named(),
        }
    }
}

/// The arguments of a command for some tables. `words` are the verb and its options.
pub fn with_tables<'a>(words: &str, tables: impl IntoIterator<Item = &'a TableName>) -> String {
    let tables = tables.into_iter().take(NAMED).map(|name| format!(" {}", shell_word(&name.to_string())));
    words.to_owned() + &String::from_iter(tables)
}

/// Like [`with_tables`], for a named subscription.
pub fn table_command<'a>(
    subscription: &str,
    words: &str,
    tables: impl IntoIterator<Item = &'a TableName>,
) -> String {
    with_tables(&with_name(words, subscription), tables)
}

/// The arguments of a command, with each word quoted for the shell. Of `--flag=value`, only the value is quoted.
pub fn quoted_command(words: &[String]) -> String {
    let quoted = words.iter().map(|it| match it.split_once('=').filter(|_| it.starts_with("--")) {
        Some((flag, value)) => format!("{}={}", word(flag), word(value)),
        None => word(it),
    });
    quoted.collect::<Vec<_>>().join(" ")
}

/// Puts `--name` right after the verb, where [`Invocation`] looks for it. A command that has it there, or is for a
/// whole group, stays as it is.
pub(super) fn with_name(arguments: &str, subscription: &str) -> String {
    match arguments.split_at(arguments.find(' ').unwrap_or(arguments.len())) {
        (verb, rest) if verb == "group" || rest.starts_with(" --name ") => arguments.into(),
        (verb, rest) => format!("{verb} --name {subscription}{rest}"),
    }
}

fn word(value: &str) -> String {
    let is_plain = value.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"_-./".contains(&byte));
    // A line that ends with a full stop would be taken for a sentence.
    if is_plain && !value.is_empty() && !value.ends_with('.') { value.into() } else { shell_word(value) }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::Problem;

    #[test]
    fn only_a_command_on_its_own_line_is_completed() {
        let options = vec![("config", "/etc/my shop.toml".into())];
        let invocation = Invocation { name: "shop".into(), options, ..Default::default() };
        let problem = Problem::new("pgbraid wait").command("resume").command("skip --name shop --lsn 0/1");
        let problem = problem.hint("pgbraid wait returns then.").run("DROP TABLE \"  pgbraid wait\";");
        let expected = problem
            .to_string()
            .replace("resume", "resume --name shop --config '/etc/my shop.toml'")
            .replace("0/1", "0/1 --config '/etc/my shop.toml'");
        assert_eq!(invocation.complete(&problem.to_string()), expected);
        assert_eq!(invocation.complete(&expected), expected);
    }

    #[test]
    fn stored_words_stay_data_and_servers_that_a_command_names_stay_as_they_are() {
        let invocation = Invocation {
            name: "s".into(),
            options: vec![("config", "/s.toml".into())],
            ..Default::default()
        };
        let complete = |arguments| invocation.complete(&format!("  pgbraid {arguments}")).split_off(10);
        let words = ["run", "--name", "s", "--metrics=:9187", "; id", "--spool-dir=.."].map(String::from);
        assert_eq!(
            complete(quoted_command(&words)),
            "run --name s --metrics=':9187' '; id' --spool-dir='..' --config /s.toml"
        );
        let elsewhere = "run --name s --source 'host=b' --target 'host=a'";
        assert_eq!(complete(elsewhere.into()), elsewhere);
        assert_eq!(complete("group check".into()), "group check --config /s.toml");
    }

    #[test]
    fn a_command_keeps_the_direction_unless_it_is_for_the_other_one() {
        for (config, flag) in [(Some(("config", "/s.toml".to_owned())), " --config /s.toml"), (None, "")] {
            let options = config.into_iter().chain([("direction", "reverse".into())]).collect();
            let invocation =
                Invocation { name: "s".into(), options, is_reversed: true, ..Default::default() };
            let text = format!("  pgbraid wait\n  pgbraid {}", invocation.in_other_direction("run"));
            let expected = format!(
                "  pgbraid wait --name s{flag} --direction reverse\n  pgbraid run --name s --direction forward{flag}"
            );
            assert_eq!(invocation.complete(&text), expected);
            assert_eq!(invocation.complete(&expected), expected);
            let stored = "  pgbraid run --name s --config=/own.toml";
            assert_eq!(invocation.complete(stored), format!("{stored} --direction reverse"));
        }
    }

    #[test]
    fn a_command_for_a_link_gets_the_servers_of_that_link() {
        let links = vec![["g_a_to_b".into(), "host=a".into(), "host=b".into()]];
        let invocation = Invocation {
            name: "g".into(),
            options: vec![("node", "a=host=a".into())],
            links,
            ..Default::default()
        };
        assert_eq!(
            invocation.complete("  pgbraid skip --name g_a_to_b --lsn 0/1\n  pgbraid group wait"),
            "  pgbraid skip --name g_a_to_b --lsn 0/1 --source 'host=a' --target 'host=b'\n  pgbraid group wait --name g --node 'a=host=a'"
        );
    }
}
