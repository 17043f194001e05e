//! Escapes names and values from a database, so that a terminal shows their control characters and does not act on
//! them.
//!
//! SQL, JSON and shell words each get their own language's escapes, so they still mean the same when pasted.

use super::charset::escaped_byte;

/// Whether a terminal would act on the character, hide it, or reorder the text around it.
pub fn is_unprintable(character: char) -> bool {
    character.is_control()
        || matches!(character,
            '\u{061C}' | '\u{200B}' | '\u{200E}' | '\u{200F}' | '\u{2028}'..='\u{202E}' | '\u{2060}'..='\u{2069}' | '\u{FEFF}')
}

/// The text with unprintable characters and undecodable bytes written as escapes.
pub fn printable(text: &str) -> String {
    escaped(text, |character| character.escape_default().to_string())
}

/// Like [`printable`], for JSON on one line. An unprintable character can occur there only inside a string.
pub fn printable_json(json: &serde_json::Value) -> String {
    // In JSON, the backslash of an undecodable byte's `\xNN` has to be doubled.
    let with_backslash = |character| escaped_byte(character).map(|_| '\\').into_iter().chain([character]);
    let text: String = json.to_string().chars().flat_map(with_backslash).collect();
    escaped(&text, |character| format!("\\u{:04x}", u32::from(character)))
}

/// Like [`printable`], for SQL. A quoted name becomes `U&"…"` and a string `E'…'` where it needs an escape.
pub fn printable_sql(sql: &str) -> String {
    let (mut out, mut rest) = (String::new(), sql);
    while let Some(start) = rest.find(['"', '\'']) {
        let before = &rest[..start];
        let quoted = &rest[start..start + quoted_length(&rest[start..])];
        rest = &rest[start + quoted.len()..];
        out.push_str(&printable(before));
        let doubled = || quoted.replace('\\', "\\\\");
        let in_string = |character| format!("\\u{:04X}", u32::from(character));
        out.push_str(&match quoted.starts_with('"') {
            _ if printable(quoted) == quoted => quoted.into(),
            true => {
                format!("U&{}", escaped(&doubled(), |character| format!("\\{:04X}", u32::from(character))))
            }
            false if before.ends_with('E') => escaped(quoted, in_string),
            false => format!("E{}", escaped(&doubled(), in_string)),
        });
    }
    out + &printable(rest)
}

/// The length of the name or string that the text starts with. A quote inside it is always doubled.
fn quoted_length(text: &str) -> usize {
    let (quote, mut end) = (&text[..1], 0);
    while text[end..].starts_with(quote) {
        end = text[end + 1..].find(quote).map_or(text.len(), |at| end + at + 2);
    }
    end
}

/// The text as one word for a shell. Unprintable characters need the form `$'…'`, which bash reads and some other
/// shells do not.
pub fn shell_word(text: &str) -> String {
    if printable(text) == text {
        return format!("'{}'", text.replace('\'', r"'\''"));
    }
    let bytes =
        |character: char| character.to_string().bytes().map(|byte| format!("\\x{byte:02X}")).collect();
    format!("$'{}'", escaped(&text.replace('\\', r"\\").replace('\'', r"\'"), bytes))
}

fn escaped(text: &str, escape: impl Fn(char) -> String) -> String {
    let mut out = String::with_capacity(text.len());
    for character in text.chars() {
        match escaped_byte(character) {
            Some(byte) => out.push_str(&format!("\\x{byte:02X}")),
            None if is_unprintable(character) => out.push_str(&escape(character)),
            None => out.push(character),
        }
    }
    out
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::text::{ident, literal};

    const NAME: &str = "a\n'\"\\\u{202E}é";

    #[test]
    fn sql_keeps_its_meaning() {
        let sql = format!("ALTER TABLE {}.\"it's\" SET DEFAULT {} || '\\\t';", ident(NAME), literal(NAME));
        let expected =
            r#"ALTER TABLE U&"a\000A'""\\\202Eé"."it's" SET DEFAULT E'a\u000A''"\\\u202Eé' || E'\\\u0009';"#;
        assert_eq!(printable_sql(&sql), expected);
        assert_eq!(printable_sql("SELECT 'unclosed\u{1b}"), r"SELECT E'unclosed\u001B");
    }

    #[test]
    fn json_reads_back_the_same() {
        let json = serde_json::json!({ NAME: ["\u{9b}2J", NAME] });
        let text = printable_json(&json);
        assert!(!text.chars().any(is_unprintable), "{text}");
        assert_eq!(serde_json::from_str::<serde_json::Value>(&text).unwrap(), json);
    }

    #[test]
    fn a_shell_word_expands_nothing() {
        assert_eq!(shell_word("$(x) 'y'"), r"'$(x) '\''y'\'''");
        assert_eq!(shell_word(NAME), r#"$'a\x0A\'"\\\xE2\x80\xAEé'"#);
    }
}
