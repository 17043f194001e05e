//! The form of every error that a person reads: a message, details and hints, as in PostgreSQL.

use std::fmt;

use super::escape::{printable, printable_sql};
use super::invocation::with_name;

/// How much of a value from a user's table may appear in a message.
const EXCERPT_CHARS: usize = 200;

#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub struct Problem {
    /// What happened, in one line.
    pub message: String,
    pub detail: Vec<String>,
    /// What to do. Each SQL statement and each command has a line of its own.
    pub hint: Vec<String>,
}

impl Problem {
    pub fn new(message: impl Into<String>) -> Self {
        Self { message: message.into(), ..Self::default() }
    }

    #[must_use]
    pub fn detail(mut self, line: impl Into<String>) -> Self {
        self.detail.extend(Some(line.into()).filter(|line| !line.is_empty()));
        self
    }

    #[must_use]
    pub fn hint(mut self, line: impl Into<String>) -> Self {
        self.hint.extend(Some(line.into()).filter(|line| !line.is_empty()));
        self
    }

    /// Adds an SQL statement to the hints.
    #[must_use]
    pub fn run(self, sql: impl fmt::Display) -> Self {
        self.hint(format!("  {}", printable_sql(&sql.to_string())))
    }

    /// Adds a command of pgbraid to the hints. Whoever prints it adds the options that lead to the user's servers.
    #[must_use]
    pub fn command(self, arguments: impl fmt::Display) -> Self {
        self.hint(format!("  pgbraid {arguments}"))
    }

    /// Names the subscription in each command that does not, for a problem that is read by another process.
    #[must_use]
    pub fn of_subscription(mut self, name: &str) -> Self {
        for line in &mut self.hint {
            if let Some(arguments) = line.strip_prefix("  pgbraid ") {
                *line = format!("  pgbraid {}", with_name(arguments, name));
            }
        }
        self
    }
}

/// Control characters are escaped here, so no name or value can forge a line of a log.
impl fmt::Display for Problem {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&printable(&self.message))?;
        for (label, lines) in [("detail:", &self.detail), ("hint:", &self.hint)] {
            for (index, line) in lines.iter().enumerate() {
                let shown = if index == 0 { label } else { "" };
                write!(f, "\n{shown:width$} {}", printable(line), width = label.len())?;
            }
        }
        Ok(())
    }
}

/// The start of a text that may hold row data.
pub fn excerpt(text: &str) -> String {
    match text.char_indices().nth(EXCERPT_CHARS) {
        Some((end, _)) => format!("{}...", &text[..end]),
        None => text.to_owned(),
    }
}

/// The first few items and how many more there are.
pub fn list<T: fmt::Display>(items: impl IntoIterator<Item = T>) -> String {
    const SHOWN: usize = 20;
    let mut items = items.into_iter();
    let shown = items.by_ref().take(SHOWN).map(|item| item.to_string()).collect::<Vec<_>>().join(", ");
    match items.count() {
        0 => shown,
        more => format!("{shown} and {more} more"),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_name_cannot_forge_a_log_line() {
        let problem = Problem::new("bad \"a\nerror: b\u{1b}[2J\"")
            .detail("one")
            .detail("two")
            .hint("Run:")
            .run("SELECT 1;");
        let expected =
            "bad \"a\\nerror: b\\u{1b}[2J\"\ndetail: one\n        two\nhint: Run:\n        SELECT 1;";
        assert_eq!(problem.to_string(), expected);
    }

    #[test]
    fn long_values_and_lists_are_cut() {
        assert_eq!(excerpt(&"é".repeat(500)), "é".repeat(200) + "...");
        assert!(list(1..=25).ends_with("19, 20 and 5 more"));
    }
}
