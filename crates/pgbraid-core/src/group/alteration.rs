//! Reads the statements of `group alter`, and names the transactions in which they run.

use std::fmt;

use hashbrown::HashSet;

use crate::Problem;
use crate::ddl::lexer::{Kind, Lexer, Token, find, span};
use crate::text::excerpt;

/// The first words of the statements that end a transaction, or cannot run inside one.
const OUTSIDE: &str = "BEGIN START COMMIT END ROLLBACK ABORT SAVEPOINT RELEASE VACUUM DISCARD COPY";

/// Statements to run on every node, in one transaction.
#[derive(Debug)]
pub struct Alteration {
    pub statements: Vec<String>,
    /// Every identifier in them.
    names: HashSet<String>,
}

impl Alteration {
    /// A `BEGIN` and a `COMMIT` around the whole text are left out, because migration tools write them.
    pub fn parse(text: &str) -> Result<Self, Problem> {
        let text = text.trim_start_matches('\u{feff}');
        let all: Vec<Vec<Token<'_>>> = Lexer { has_escapes: false }.statements(text).collect();
        let inner = match &all[..] {
            [first, inner @ .., last]
                if first[0].is_among("BEGIN START") && last[0].is_among("COMMIT END") =>
            {
                inner
            }
            all => all,
        };
        for tokens in inner {
            let refuse = |cause: &str, hint: &str| {
                Err(Problem::new(format!("{cause}: {}", excerpt(&text[span(tokens)]))).hint(hint))
            };
            if tokens.iter().any(|token| token.kind == Kind::Unclosed) {
                return refuse("a quote or a comment is not closed", "Correct the statement.");
            }
            if tokens[0].is("\\") {
                return refuse("only psql knows this command", "Leave it out.");
            }
            if tokens[0].is_among(OUTSIDE) || find(tokens, "PREPARE TRANSACTION") == Some(0) {
                let hint =
                    "All statements run in one transaction. Leave it out, or run it on each node by itself.";
                return refuse("group alter cannot run this statement", hint);
            }
            if find(tokens, "CONCURRENTLY").is_some() && !tokens[0].is("REFRESH") {
                let hint = "Leave CONCURRENTLY out. An index that is not unique can also be built on each node by itself.";
                return refuse("this statement cannot run in a transaction", hint);
            }
        }
        if inner.is_empty() {
            return Err(Problem::new("there is no statement to run").hint("Give it with --sql or --file."));
        }
        Ok(Self {
            statements: inner.iter().map(|tokens| text[span(tokens)].to_owned()).collect(),
            names: inner.iter().flatten().filter_map(Token::name).collect(),
        })
    }

    /// Whether a statement may be about a table of this name.
    pub fn names(&self, table: &str) -> bool {
        self.names.contains(table)
    }
}

/// The name under which a node prepares its part of a `group alter`.
///
/// One node, the *coordinator*, prepares nothing and commits first. So the status of its transaction is the decision,
/// and any process can finish the others.
#[derive(Debug, PartialEq, Eq)]
pub struct AlterationId {
    pub coordinator: String,
    pub xid: u64,
    /// The node that has prepared it. Several may be in one cluster.
    pub node: String,
}

impl AlterationId {
    pub const PREFIX: &str = "pgbraid alter ";

    pub fn parse(gid: &str) -> Option<Self> {
        let [coordinator, xid, node] = gid.strip_prefix(Self::PREFIX)?.split(' ').collect::<Vec<_>>()[..]
        else {
            return None;
        };
        Some(Self { coordinator: coordinator.into(), xid: xid.parse().ok()?, node: node.into() })
    }
}

impl fmt::Display for AlterationId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}{} {} {}", Self::PREFIX, self.coordinator, self.xid, self.node)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_migration_tools_script_gives_its_statements() {
        let text = "\u{feff}begin;\r\n-- one; two\r\nALTER TABLE \"Big;\" ADD n int; DO $$ BEGIN NULL; END $$;\r\nCOMMIT;\r\n";
        let alteration = Alteration::parse(text).unwrap();
        assert_eq!(alteration.statements, ["ALTER TABLE \"Big;\" ADD n int", "DO $$ BEGIN NULL; END $$"]);
        assert!(alteration.names("Big;") && !alteration.names("one"));
    }

    #[test]
    fn what_would_leave_the_transaction_is_refused() {
        let cases = [
            ("DROP TABLE a; commit; DROP TABLE b", "cannot run this statement: commit"),
            ("BEGIN; DROP TABLE a", "cannot run this statement: BEGIN"),
            ("PREPARE TRANSACTION 'x'", "cannot run this statement"),
            ("create unique index concurrently on t (n)", "cannot run in a transaction"),
            ("\\set x 1", "only psql"),
            ("COMMENT ON TABLE t IS 'x", "not closed"),
            (" -- nothing\n;", "no statement"),
        ];
        for (text, cause) in cases {
            assert!(Alteration::parse(text).unwrap_err().message.contains(cause), "{text}");
        }
    }
}
