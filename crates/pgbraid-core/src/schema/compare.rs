//! Finds what the target's schema lacks, or has otherwise. What it has in addition does not count.
//!
//! A server does not print a definition the same way after a restore, and nor do two versions. They differ in casts,
//! parentheses, aliases and qualifiers, so those are left out of the comparison.

use hashbrown::{HashMap, HashSet};
use serde::Deserialize;

use crate::ddl::lexer::{Kind, Lexer, Token};

/// An object, or one property of it such as its owner or a grant.
#[derive(Debug, Clone, Default, PartialEq, Eq, Deserialize)]
pub struct Fact {
    /// Such as `index public.sale_day` or `owner of table public.sale`.
    pub subject: String,
    pub definition: String,
    /// The subject of the object that this belongs to, or empty.
    pub part_of: String,
    /// Whether a target can do without it.
    pub is_optional: bool,
    /// The statement that makes it true, where that is short. Otherwise it is empty.
    pub fix: String,
}

#[derive(Debug, PartialEq, Eq)]
pub struct Difference {
    pub fact: Fact,
    /// The target's definition, or `None` if it lacks the subject.
    pub found: Option<String>,
}

impl Difference {
    /// The statement that ends it, if one is known and may be shown. An index or a constraint that the target has
    /// otherwise would have to be dropped first, which is the user's choice.
    pub fn fix(&self) -> Option<String> {
        let Fact { subject, fix, .. } = &self.fact;
        let replaces =
            self.found.is_some() && (fix.starts_with("CREATE ") || fix.contains(" ADD CONSTRAINT "));
        // An application's own setting has a dot in its name, and may hold a secret.
        let is_secret = subject
            .strip_prefix("setting ")
            .and_then(|it| it.split(' ').next())
            .is_some_and(|it| it.contains('.'));
        Some(fix.clone()).filter(|fix| !fix.is_empty() && !replaces && !is_secret)
    }
}

impl std::fmt::Display for Difference {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        const LONGEST_SHOWN: usize = 60;
        let Fact { subject, definition, .. } = &self.fact;
        // A setting may hold a secret.
        let is_shown =
            |text: &str| (1..=LONGEST_SHOWN).contains(&text.len()) && !subject.starts_with("setting ");
        match &self.found {
            None => write!(f, "{subject} is missing"),
            Some(found) if is_shown(found) && is_shown(definition) => {
                write!(f, "{subject} is {found}, and on the source {definition}")
            }
            Some(_) => write!(f, "{subject} differs"),
        }
    }
}

/// The parts of a missing object are not listed.
pub fn differences(source: &[Fact], target: &[Fact]) -> Vec<Difference> {
    // Versions differ in which names are keywords, and so in which they quote.
    let key = |subject: &str| subject.replace('"', "");
    let mut found: HashMap<String, &String> = HashMap::new();
    for fact in target {
        found.insert(key(&fact.subject), &fact.definition);
    }
    let has_whole = |fact: &&Fact| fact.part_of.is_empty() || found.contains_key(&key(&fact.part_of));
    let difference = |fact: &Fact| match found.get(&key(&fact.subject)) {
        Some(&it) if *it == fact.definition || essence(it) == essence(&fact.definition) => None,
        it => Some(Difference { fact: fact.clone(), found: it.map(|it| (*it).clone()) }),
    };
    source.iter().filter(has_whole).filter_map(difference).collect()
}

/// The words of a definition that any server prints.
fn essence(definition: &str) -> Vec<String> {
    let tokens: Vec<Token<'_>> = Lexer { has_escapes: false }.tokens(definition).collect();
    let (alternatives, mut words, mut at) = (alternatives(&tokens), Vec::new(), 0);
    while let Some(token) = tokens.get(at) {
        at += match &tokens[at..] {
            [cast, rest @ ..] if cast.is("::") => 1 + type_length(rest),
            [name, dot, ..] if name.name().is_some() && dot.is(".") => 2,
            [word, alias, ..]
                if word.is("AS") && alias.name().is_some() && !alias.is_among("SELECT WITH VALUES") =>
            {
                2
            }
            _ if token.is_among("( ) [ ] ;") && !alternatives.contains(&token.start) => 1,
            _ => {
                // A number is printed as a string if it has a sign or a cast.
                let unquoted = Some(token.text.trim_matches('\'')).filter(|it| it.parse::<f64>().is_ok());
                match (token.kind, unquoted.and_then(|it| it.strip_prefix('-'))) {
                    (Kind::String, Some(digits)) => words.extend(["-".into(), digits.into()]),
                    _ => words.push(token.name().unwrap_or_else(|| unquoted.unwrap_or(token.text).into())),
                }
                1
            }
        };
    }
    words
}

/// Where the parentheses are that set an `OR` apart from something other than an `OR`. Those change the meaning.
fn alternatives(tokens: &[Token<'_>]) -> HashSet<usize> {
    // For each open parenthesis: its place, whether it has an OR of its own, and the pairs directly inside that have.
    let (mut open, mut kept) = (vec![(0, false, Vec::new())], HashSet::new());
    for token in tokens {
        if token.is("(") {
            open.push((token.start, false, Vec::new()));
        } else if let Some((_, has_or, _)) = open.last_mut().filter(|_| token.is("OR")) {
            *has_or = true;
        } else if token.is(")")
            && let [.., (_, _, outer), (start, has_or, inner)] = &mut open[..]
        {
            if *has_or {
                outer.extend([*start, token.start])
            } else {
                kept.extend(inner.drain(..))
            }
            open.pop();
        }
    }
    kept
}

/// The number of tokens in the type's name at the start.
fn type_length(tokens: &[Token<'_>]) -> usize {
    let mut at = if tokens.get(1).is_some_and(|it| it.is(".")) { 3 } else { 1 };
    while let Some(token) = tokens.get(at) {
        at += match token {
            _ if token.is_among("VARYING PRECISION") => 1,
            _ if token.is_among("WITH WITHOUT") && tokens.get(at + 1).is_some_and(|it| it.is("TIME")) => 3,
            _ if token.is("(") && token.start == tokens[at - 1].end() => {
                tokens[at..].iter().position(|it| it.is(")")).map_or(1, |end| end + 1)
            }
            _ => break,
        };
    }
    at
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_definition_is_the_same_after_a_restore_and_on_another_version() {
        for (one, other, is_same) in [
            (
                "CHECK (((s)::text = ANY ((ARRAY['a'::character varying(3)])::text[])))",
                "CHECK (((s)::text = ANY (ARRAY[('a'::character varying(3))::text])))",
                true,
            ),
            (r#"SELECT t.json, 1 FROM s.t;"#, r#"SELECT "json", 1 AS "?column?" FROM s.t;"#, true),
            ("(((a < 1) OR (a > 2)) OR b) AND c", "((a < 1) OR (a > 2) OR b) AND c", true),
            ("'-1'::integer", "(- 1)", true),
            ("((a AND b) OR c)", "(a AND (b OR c))", false),
            ("CHECK ((s <> 'a'::text))", "CHECK ((s <> 'A'::text))", false),
            ("AS $f$ SELECT (1) $f$", "AS $f$ SELECT 1 $f$", false),
        ] {
            assert_eq!(essence(one) == essence(other), is_same, "{one}");
        }
    }

    #[test]
    fn only_what_the_target_lacks_counts_and_a_missing_table_counts_once() {
        let fact = |subject: &str, part_of: &str| Fact {
            subject: subject.into(),
            part_of: part_of.into(),
            ..Fact::default()
        };
        let source = [
            fact("table a", ""),
            fact("index i", "table a"),
            fact("table b", ""),
            fact("index j", "table b"),
        ];
        let found = differences(&source, &[fact("table \"a\"", ""), fact("index other", "table a")]);
        assert_eq!(
            found.iter().map(ToString::to_string).collect::<Vec<_>>(),
            ["index i is missing", "table b is missing"]
        );
    }
}
