//! Finds a command in the text that the source has sent for it.
//!
//! The source counts the commands of one text by their first word, and sends the number. That count is a setting, so a
//! rollback undoes it too, and `RESET ALL` starts it again.

use super::lexer::{Kind, Lexer, Token, find, span};

/// The first words of the statements that fire an event trigger and are run again from their text.
const VERBS: &str = "CREATE ALTER DROP GRANT REVOKE COMMENT SECURITY REFRESH IMPORT";
/// The objects that fire none, because they belong to the cluster or are event triggers.
const GLOBAL: &str = "DATABASE ROLE USER GROUP TABLESPACE EVENT SYSTEM PARAMETER";
/// How the next line of a context starts, after the text of a statement.
const FRAMES: [&str; 4] = ["PL/", "SQL function \"", "SQL statement \"", "while executing"];
/// A command's tag is among this many of its first words.
const HEAD_WORDS: usize = 7;

#[derive(Debug, Clone)]
struct Candidate {
    /// The first words, in capitals.
    head: Vec<String>,
    text: String,
}

impl Candidate {
    fn of(tokens: &[Token<'_>], text: &str) -> Option<Self> {
        let head = tokens.iter().take(HEAD_WORDS).map(|token| token.text.to_ascii_uppercase()).collect();
        fires_trigger(tokens).then(|| Self { head, text: text[span(tokens)].to_owned() })
    }

    fn has_tag(&self, tag: &str) -> bool {
        let mut head = self.head.iter();
        tag.starts_with(&self.head[0]) && tag.split(' ').all(|word| head.any(|it| it == word))
    }
}

fn fires_trigger(tokens: &[Token<'_>]) -> bool {
    let object = match tokens[0].is_among("CREATE ALTER DROP") {
        true => Some(1),
        false => find(tokens, "ON").map(|at| at + 1),
    };
    match object.and_then(|at| tokens.get(at..at + 2)) {
        _ if !tokens[0].is_among(VERBS) => false,
        // A table can be named like one of those objects.
        Some([kind, next]) => !kind.is_among(GLOBAL) || next.is_among("MAPPING TO FROM , ."),
        _ => !tokens[0].is_among("GRANT REVOKE"),
    }
}

/// The commands of one text that were not rolled back. `None` stands for a `RESET ALL`.
#[derive(Debug, Clone, Default)]
pub struct Script {
    commands: Vec<Option<Candidate>>,
    /// Whether a function has run the text, perhaps many times in a loop.
    may_repeat: bool,
}

impl Script {
    /// Reads a client's query string.
    pub fn of_query(text: &str, lexer: Lexer) -> Self {
        let (mut commands, mut committed, mut savepoints) = (Vec::new(), 0, Vec::new());
        for tokens in lexer.statements(text) {
            let name = tokens.last().and_then(Token::name);
            let savepoint = savepoints.iter().rposition(|(it, _)| *it == name);
            match &tokens[..] {
                [first, ..] if first.is("SAVEPOINT") => savepoints.push((name, commands.len())),
                [first, ..] if first.is("RELEASE") => savepoints.truncate(savepoint.unwrap_or(0)),
                [first, ..] if first.is("ROLLBACK") && find(&tokens, "TO").is_some() => {
                    savepoints.truncate(savepoint.map_or(0, |at| at + 1));
                    commands.truncate(savepoints.last().map_or(committed, |(_, length)| *length));
                }
                [first, ..] if first.is_among("ROLLBACK ABORT") => {
                    commands.truncate(committed);
                    savepoints.clear();
                }
                [first, ..]
                    if first.is_among("COMMIT END") || find(&tokens, "PREPARE TRANSACTION") == Some(0) =>
                {
                    committed = commands.len();
                    savepoints.clear();
                }
                [first, second] if first.is("RESET") && second.is("ALL") => commands.push(None),
                _ => commands.extend(Candidate::of(&tokens, text).map(Some)),
            }
        }
        Self { commands, may_repeat: false }
    }

    /// Reads `PG_CONTEXT`. If that names a function in SQL, `bodies` are those of all the functions with its name.
    pub fn of_context(context: &str, bodies: &[String], lexer: Lexer) -> Self {
        if let Some(rest) = context.strip_prefix("SQL statement \"") {
            let is_frame = |after: &str| FRAMES.iter().any(|frame| after.starts_with(frame));
            let ends = rest.match_indices("\"\n").map(|(at, _)| at).filter(|at| is_frame(&rest[at + 2..]));
            let is_closed =
                |text: &&str| lexer.tokens(text).last().is_none_or(|it| it.kind != Kind::Unclosed);
            let text = ends.map(|end| &rest[..end]).chain(rest.strip_suffix('"')).find(is_closed);
            return Self { may_repeat: true, ..Self::of_query(text.unwrap_or_default(), lexer) };
        }
        let line = context.lines().next().filter(|line| line.starts_with("SQL function \""));
        let number = line.and_then(|line| line.rsplit(' ').next()?.parse::<usize>().ok()?.checked_sub(1));
        let each = |body: &String| Candidate::of(&lexer.statements(body).nth(number?)?, body);
        // Any of the functions may be the one, just as any part of a string between two resets may.
        Self { commands: bodies.iter().flat_map(|body| [each(body), None]).collect(), may_repeat: true }
    }

    /// The text of the command that has this tag, and this number among those with its first word.
    pub fn command(&self, tag: &str, number: usize) -> Result<&str, &'static str> {
        let nth = |part: &'_ [Option<Candidate>]| -> Option<usize> {
            let alike: Vec<usize> = (0..part.len())
                .filter(|&at| part[at].as_ref().is_some_and(|it| tag.starts_with(&it.head[0])))
                .collect();
            let at = number.checked_sub(1)?;
            alike.get(if self.may_repeat { at.checked_rem(alike.len())? } else { at }).copied()
        };
        let parts = self.commands.split(Option::is_none);
        let mut found = parts.filter_map(|part| part[nth(part)?].as_ref()).filter(|it| it.has_tag(tag));
        match found.next() {
            None => Err("its statement is not in the text that the source has sent"),
            Some(first) if found.all(|other| other.text == first.text) => Ok(&first.text),
            Some(_) => Err(
                "pgbraid cannot tell which of several statements made the change, because of RESET ALL or of functions with the same name",
            ),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const LEXER: Lexer = Lexer { has_escapes: false };

    #[test]
    fn commands_that_were_undone_or_fire_no_trigger_are_not_counted() {
        let script = Script::of_query(
            "CREATE TABLE a (); COMMIT; CREATE TABLE no (); ROLLBACK; CREATE ROLE r; GRANT r TO s; GRANT ALL ON DATABASE d TO r;
             BEGIN; create temp table b (); SAVEPOINT s; CREATE TABLE no (); SAVEPOINT t; ROLLBACK TO s;
             CREATE USER MAPPING FOR r SERVER s; GRANT ALL ON database TO r",
            LEXER,
        );
        assert_eq!(script.command("CREATE TABLE", 1), Ok("CREATE TABLE a ()"));
        assert_eq!(script.command("CREATE TABLE", 2), Ok("create temp table b ()"));
        assert_eq!(script.command("CREATE USER MAPPING", 3), Ok("CREATE USER MAPPING FOR r SERVER s"));
        assert_eq!(script.command("GRANT", 1), Ok("GRANT ALL ON database TO r"));
        assert!(script.command("CREATE VIEW", 1).is_err() && script.command("CREATE TABLE", 4).is_err());
    }

    #[test]
    fn an_open_choice_is_refused() {
        let script =
            Script::of_query("CREATE TABLE a (); RESET ALL; CREATE TABLE b (); CREATE TABLE c ()", LEXER);
        assert!(script.command("CREATE TABLE", 1).is_err());
        assert_eq!(script.command("CREATE TABLE", 2), Ok("CREATE TABLE c ()"));
        let of = |bodies: [&str; 2]| {
            Script::of_context("SQL function \"f\" statement 2", &bodies.map(String::from), LEXER)
        };
        assert_eq!(of(["SELECT; DROP TABLE a", "SELECT"]).command("DROP TABLE", 3), Ok("DROP TABLE a"));
        assert!(of(["SELECT; DROP TABLE a", "SELECT; DROP TABLE b"]).command("DROP TABLE", 1).is_err());
    }

    #[test]
    fn a_context_gives_its_innermost_text() {
        let inner = "COMMENT ON TABLE t -- \"x\"\n IS 'a\"\nPL/pgSQL function f() line 1'";
        let context =
            format!("SQL statement \"{inner}\"\nPL/pgSQL function g() line 2\nSQL statement \"SELECT g()\"");
        assert_eq!(Script::of_context(&context, &[], LEXER).command("COMMENT", 5), Ok(inner));
    }
}
