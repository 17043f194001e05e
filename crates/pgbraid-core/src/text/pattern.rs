//! Table patterns, as in `pg_dump`.
//!
//! `*` and `?` are wildcards, a dot separates schema from table, unquoted letters fold to lower
//! case, double quotes make anything literal, and other regular-expression notation works.

use std::str::FromStr;

use regex_lite::Regex;

use super::sql::TableName;

const SECOND_DOT: &str = "a pattern has at most one dot, as in sales.order*; quote a dot in a name";

#[derive(Debug, Clone)]
pub struct Pattern {
    text: String,
    schema: Option<Regex>,
    table: Regex,
}

impl Pattern {
    pub fn as_str(&self) -> &str {
        &self.text
    }

    /// A pattern without a schema matches only tables on the search path.
    pub fn matches(&self, name: &TableName, on_search_path: bool) -> bool {
        self.schema.as_ref().map_or(on_search_path, |schema| schema.is_match(&name.schema))
            && self.table.is_match(&name.table)
    }
}

impl FromStr for Pattern {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let (mut schema, mut part, mut quoted) = (None, String::new(), false);
        let mut characters = text.chars().peekable();
        while let Some(character) = characters.next() {
            match character {
                '"' if quoted && characters.next_if_eq(&'"').is_some() => part.push('"'),
                '"' => quoted = !quoted,
                _ if quoted || character == '$' => part.push_str(&regex_lite::escape(&character.to_string())),
                '*' => part.push_str(".*"),
                '?' => part.push('.'),
                '.' if schema.is_none() => schema = Some(std::mem::take(&mut part)),
                '.' => return Err(SECOND_DOT.into()),
                _ => part.push(character.to_ascii_lowercase()),
            }
        }
        if quoted {
            return Err("a double quote is not closed".into());
        }
        let compile = |part: &str| match part {
            "" => Err("a pattern cannot have an empty name".to_owned()),
            _ => Regex::new(&format!("(?s)^(?:{part})$"))
                .map_err(|error| format!("{error}; put a name with special characters in double quotes")),
        };
        let schema = schema.as_deref().map(compile).transpose()?;
        Ok(Self { text: text.into(), schema, table: compile(&part)? })
    }
}

/// Patterns with commas between them. A comma in double quotes or brackets belongs to its pattern.
#[derive(Debug, Clone)]
pub struct Patterns(Vec<Pattern>);

impl Patterns {
    pub fn flatten(lists: &[Self]) -> Vec<Pattern> {
        lists.iter().flat_map(|list| list.0.clone()).collect()
    }
}

impl FromStr for Patterns {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let (mut is_quoted, mut depth) = (false, 0);
        let parts = text.split(|character| {
            is_quoted ^= character == '"';
            match character {
                '(' | '[' | '{' if !is_quoted => depth += 1,
                ')' | ']' | '}' if !is_quoted => depth -= 1,
                _ => {}
            }
            character == ',' && !is_quoted && depth == 0
        });
        parts.map(|part| part.trim().parse()).collect::<Result<_, _>>().map(Self)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn matches(pattern: &str, schema: &str, table: &str) -> bool {
        pattern.parse::<Pattern>().unwrap().matches(&TableName::new(schema, table), schema == "public")
    }

    #[test]
    fn follows_pg_dump() {
        assert!(matches("Item", "public", "item"));
        assert!(!matches("item", "public", "items"));
        assert!(!matches("item", "hidden", "item"));
        assert!(matches("*.log_[0-9]?", "hidden", "log_1x"));
        assert!(matches("public.(a|b)", "public", "b"));
        assert!(matches(r#""Odd ""s"""."a.b*""#, "Odd \"s\"", "a.b*"));
        assert!(!matches(r#""a*""#, "public", "ab"));
        assert!(matches("a$b", "public", "a$b"));
    }

    #[test]
    fn only_a_comma_outside_quotes_and_brackets_separates_patterns() {
        let patterns = Patterns::flatten(&[r#"a.x, "b,( "."y" ,log_[0-9]{1,2}"#.parse().unwrap()]);
        let texts: Vec<&str> = patterns.iter().map(Pattern::as_str).collect();
        assert_eq!(texts, ["a.x", r#""b,( "."y""#, "log_[0-9]{1,2}"]);
        assert!("a,,b".parse::<Patterns>().is_err());
    }

    #[test]
    fn refuses_malformed_patterns() {
        for bad in ["", "a.", "a.b.c", "\"a", "a("] {
            assert!(bad.parse::<Pattern>().is_err(), "{bad}");
        }
    }
}
