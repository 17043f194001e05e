//! Splits SQL into tokens and statements. It knows quotes, comments and nesting, and no grammar, so it does not lag
//! behind the server's.

use std::ops::Range;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Kind {
    /// A keyword or an identifier without quotes.
    Word,
    QuotedName,
    String,
    Number,
    /// One character of punctuation or of an operator, or `::`.
    Symbol,
    /// A quote or a comment that is never closed.
    Unclosed,
}

#[derive(Debug, Clone, Copy)]
pub struct Token<'a> {
    pub kind: Kind,
    pub text: &'a str,
    pub start: usize,
    /// How many parentheses, brackets and `CASE` or `BEGIN ATOMIC` blocks are around it. The tokens that open and close
    /// one are outside it.
    pub depth: usize,
}

impl Token<'_> {
    /// Whether this is the given keyword or symbol.
    pub fn is(&self, text: &str) -> bool {
        matches!(self.kind, Kind::Word | Kind::Symbol) && self.text.eq_ignore_ascii_case(text)
    }

    /// Whether this is one of the keywords or symbols, which are separated by spaces.
    pub fn is_among(&self, texts: &str) -> bool {
        texts.split(' ').any(|text| self.is(text))
    }

    /// The identifier, as the server reads it.
    pub fn name(&self) -> Option<String> {
        let name = match self.kind {
            Kind::Word => self.text.to_ascii_lowercase(),
            Kind::QuotedName => self.text[1..self.text.len() - 1].replace("\"\"", "\""),
            _ => return None,
        };
        let length = (0..=name.len().min(LONGEST_NAME)).rfind(|&end| name.is_char_boundary(end))?;
        Some(name[..length].to_owned())
    }

    pub fn end(&self) -> usize {
        self.start + self.text.len()
    }
}

/// The server cuts an identifier to this many bytes.
const LONGEST_NAME: usize = 63;

/// The part of the text from the first of the tokens to the last.
pub fn span(tokens: &[Token<'_>]) -> Range<usize> {
    tokens.first().map_or(0, |first| first.start)..tokens.last().map_or(0, Token::end)
}

/// The position of the first run of these keywords or symbols that is outside all nesting.
pub fn find(tokens: &[Token<'_>], phrase: &str) -> Option<usize> {
    let words: Vec<&str> = phrase.split(' ').collect();
    tokens
        .windows(words.len())
        .position(|run| run[0].depth == 0 && run.iter().zip(&words).all(|(token, word)| token.is(word)))
}

pub fn split_at_commas<'t, 'a>(tokens: &'t [Token<'a>]) -> impl Iterator<Item = &'t [Token<'a>]> {
    tokens.split(|token| token.depth == 0 && token.is(","))
}

#[derive(Debug, Clone, Copy)]
pub struct Lexer {
    /// Whether a backslash escapes in every string, because `standard_conforming_strings` is off.
    pub has_escapes: bool,
}

impl Lexer {
    pub fn tokens(self, text: &str) -> impl Iterator<Item = Token<'_>> {
        let (mut at, mut depth, mut last) = (0, 0usize, None::<Token<'_>>);
        // The depths of the open blocks that end with END.
        let mut blocks = Vec::new();
        std::iter::from_fn(move || {
            let (kind, start) = loop {
                let (kind, length) = self.scan(text.as_bytes().get(at..).filter(|rest| !rest.is_empty())?);
                at += length;
                if let Some(kind) = kind {
                    break (kind, at - length);
                }
            };
            let mut token = Token { kind, text: &text[start..at], start, depth };
            let is_label = last.is_some_and(|last| last.is_among("AS ."));
            let is_atomic = token.is("ATOMIC") && last.is_some_and(|last| last.is("BEGIN"));
            if token.is_among("( [") {
                depth += 1;
            } else if (token.is("CASE") && !is_label) || is_atomic {
                depth += 1;
                blocks.push(depth);
            } else if token.is_among(") ]")
                || (token.is("END") && !is_label && blocks.pop_if(|it| *it == depth).is_some())
            {
                depth = depth.saturating_sub(1);
                token.depth = depth;
            }
            last = Some(token);
            last
        })
    }

    /// The tokens of each statement that is not empty.
    pub fn statements(self, text: &str) -> impl Iterator<Item = Vec<Token<'_>>> {
        let (mut tokens, is_end) = (self.tokens(text), |token: &Token<'_>| token.depth == 0 && token.is(";"));
        std::iter::from_fn(move || {
            let first = tokens.find(|token| !is_end(token))?;
            Some([first].into_iter().chain(tokens.by_ref().take_while(|token| !is_end(token))).collect())
        })
    }

    /// The kind and length of the first token. White space and comments have no kind.
    fn scan(self, rest: &[u8]) -> (Option<Kind>, usize) {
        let run = |holds: fn(u8) -> bool| rest.iter().position(|&byte| !holds(byte)).unwrap_or(rest.len());
        let closed =
            |kind, length: Option<usize>| length.map_or((Some(Kind::Unclosed), rest.len()), |it| (kind, it));
        match rest {
            [b' ' | b'\t'..=b'\r', ..] => (None, 1),
            [b'-', b'-', ..] => (None, run(|byte| byte != b'\n' && byte != b'\r')),
            [b'/', b'*', ..] => closed(None, comment_length(rest)),
            [b'\'', ..] => closed(Some(Kind::String), string_length(rest, 0, self.has_escapes)),
            [b'e' | b'E', b'\'', ..] => closed(Some(Kind::String), string_length(rest, 1, true)),
            [b'"', ..] => closed(Some(Kind::QuotedName), quoted_length(rest, 0, false)),
            [b'$', after @ ..] => dollar_tag(after).map_or((Some(Kind::Symbol), 1), |length| {
                let (tag, body) = rest.split_at(length + 2);
                let end = body.windows(tag.len()).position(|it| it == tag);
                closed(Some(Kind::String), end.map(|end| end + 2 * tag.len()))
            }),
            [b'0'..=b'9', ..] => (Some(Kind::Number), run(|byte| byte.is_ascii_digit() || byte == b'.')),
            [first, ..] if is_name_byte(*first) => {
                (Some(Kind::Word), run(|byte| is_name_byte(byte) || byte == b'$'))
            }
            [b':', b':', ..] => (Some(Kind::Symbol), 2),
            _ => (Some(Kind::Symbol), 1),
        }
    }
}

/// A statement for a log: its string constants, which may hold a password, are replaced.
pub fn without_strings(text: &str) -> String {
    let (mut shown, mut at) = (String::new(), 0);
    for token in (Lexer { has_escapes: false })
        .tokens(text)
        .filter(|it| matches!(it.kind, Kind::String | Kind::Unclosed))
    {
        shown.extend([&text[at..token.start], "'...'"]);
        at = token.end();
        // Where this string ends depends on the session's standard_conforming_strings, which is not known.
        if token.text.starts_with('\'') && token.text.contains("\\'") {
            return shown + "...";
        }
    }
    shown + &text[at..]
}

/// A statement for readers who may see no data: it keeps its keywords and names, and has no constants and no comments.
pub fn without_constants(text: &str) -> String {
    let (mut shown, mut last) = (String::new(), None::<Token<'_>>);
    for token in (Lexer { has_escapes: false }).tokens(text) {
        let is_joined = last.is_none_or(|last| last.end() == token.start);
        // The rest of a number such as 0x1F or 1_000 is read as a word.
        if is_joined && token.kind == Kind::Word && last.is_some_and(|last| last.kind == Kind::Number) {
            last = Some(Token { kind: Kind::Number, ..token });
            continue;
        }
        let is_constant = matches!(token.kind, Kind::String | Kind::Number | Kind::Unclosed);
        shown.extend([if is_joined { "" } else { " " }, if is_constant { "?" } else { token.text }]);
        last = Some(token);
    }
    shown
}

fn is_name_byte(byte: u8) -> bool {
    byte.is_ascii_alphanumeric() || byte == b'_' || !byte.is_ascii()
}

/// The length of the tag between two dollar signs, given the text after the first.
fn dollar_tag(after: &[u8]) -> Option<usize> {
    let length = after.iter().position(|&byte| !is_name_byte(byte))?;
    (after[length] == b'$' && !after[0].is_ascii_digit()).then_some(length)
}

/// The length up to the quote that closes the one at `open`.
fn quoted_length(rest: &[u8], open: usize, has_escapes: bool) -> Option<usize> {
    let (quote, mut at) = (rest[open], open + 1);
    loop {
        at += match *rest.get(at)? {
            b'\\' if has_escapes => 2,
            byte if byte != quote => 1,
            _ if rest.get(at + 1) == Some(&quote) => 2,
            _ => return Some(at + 1),
        };
    }
}

/// A string goes on after a line break, with the same rules for escapes.
fn string_length(rest: &[u8], mut open: usize, has_escapes: bool) -> Option<usize> {
    loop {
        let end = quoted_length(rest, open, has_escapes)?;
        open = rest.len() - rest[end..].trim_ascii_start().len();
        if rest.get(open) != Some(&b'\'') || !rest[end..open].contains(&b'\n') {
            return Some(end);
        }
    }
}

fn comment_length(rest: &[u8]) -> Option<usize> {
    let (mut at, mut depth) = (2, 1);
    while depth > 0 {
        (at, depth) = match rest.get(at..at + 2)? {
            b"/*" => (at + 2, depth + 1),
            b"*/" => (at + 2, depth - 1),
            _ => (at + 1, depth),
        };
    }
    Some(at)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn split(text: &str, has_escapes: bool) -> Vec<&str> {
        Lexer { has_escapes }.statements(text).map(|tokens| &text[span(&tokens)]).collect()
    }

    #[test]
    fn a_semicolon_ends_a_statement_only_outside_quotes_comments_and_blocks() {
        for statement in [
            "SELECT ';', 'it''s;', \"a;\"\"b\", E'\\';', '\\'",
            "SELECT $$;$$, $a$ $$; $a$, a$b$, $1",
            "SELECT /* ; /* ; */ ; */ 1 -- ;\n + 2",
            "SELECT E'a'\n '\\';'",
            "CREATE RULE r AS ON INSERT TO t DO (SELECT 1; SELECT 2)",
            "CREATE FUNCTION f() RETURNS int BEGIN ATOMIC SELECT 1 AS end; SELECT CASE WHEN true THEN 1 END; END",
            "BEGIN",
        ] {
            assert_eq!(split(&format!(";{statement}; ; END"), false), [statement, "END"]);
        }
        assert_eq!(split("SELECT '\\';'; END", true), ["SELECT '\\';'", "END"]);
    }

    #[test]
    fn no_string_is_shown_even_if_the_text_is_cut_off() {
        assert_eq!(
            without_strings("ALTER ROLE a PASSWORD 'x''y'; DO $$ z"),
            "ALTER ROLE a PASSWORD '...'; DO '...'"
        );
        assert_eq!(without_strings(r"ALTER ROLE a PASSWORD 'x\'y'"), "ALTER ROLE a PASSWORD '...'...");
    }

    #[test]
    fn no_constant_and_no_comment_is_shown() {
        assert_eq!(
            without_constants(
                "UPDATE \"T\" /* ann */ SET a=0x1F, b = -4_1.5e3 -- bob\n WHERE c IN ('x', $q$y$q$) AND d = 'cut"
            ),
            "UPDATE \"T\" SET a=?, b = -?.? WHERE c IN (?, ?) AND d = ?"
        );
    }

    proptest::proptest! {
        #![proptest_config(proptest::test_runner::Config { rng_seed: proptest::test_runner::RngSeed::Fixed(1), ..Default::default() })]
        #[test]
        fn any_text_is_read_to_its_end(text in "[ae'\"$\\\\/*;()é\n -]{0,24}", has_escapes: bool) {
            let tokens: Vec<_> = Lexer { has_escapes }.tokens(&text).collect();
            assert!(tokens.windows(2).all(|pair| pair[0].end() <= pair[1].start && pair[0].kind != Kind::Unclosed));
            tokens.iter().for_each(|token| drop(token.name()));
        }
    }
}
