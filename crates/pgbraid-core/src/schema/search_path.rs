//! Finds the functions that work only under the application's `search_path`.
//!
//! Like a restore and the built-in subscriber, pgbraid runs a table's checks and index expressions without that path.

use hashbrown::HashSet;
use serde::Deserialize;

use crate::ddl::lexer::{Lexer, Token};

/// A function in SQL or PL/pgSQL whose body is text, and that sets no path of its own.
#[derive(Debug, Clone, Default, Deserialize)]
pub struct Function {
    pub oid: u32,
    pub schema: String,
    pub name: String,
    /// With its arguments, as SQL.
    pub signature: String,
    pub body: String,
}

/// A user's object whose name `pg_catalog` does not have too.
#[derive(Debug, Clone, Deserialize)]
pub struct Named {
    pub kind: NamedKind,
    pub schema: String,
    pub name: String,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum NamedKind {
    Function,
    Relation,
    Type,
}

/// Among the function `start` and those that it calls, each that names one of `objects` without its schema.
pub fn needing_path<'a>(
    start: u32,
    functions: &'a [Function],
    objects: &'a [Named],
) -> Vec<(&'a Function, &'a Named)> {
    let (mut open, mut seen, mut found) = (vec![start], HashSet::new(), Vec::new());
    while let Some(oid) = open.pop() {
        let Some(function) = functions.iter().find(|it| it.oid == oid).filter(|_| seen.insert(oid)) else {
            continue;
        };
        let tokens: Vec<Token<'_>> = Lexer { has_escapes: false }.tokens(&function.body).collect();
        let mut lacking = None;
        for (at, name) in tokens.iter().enumerate().filter_map(|(at, token)| Some((at, token.name()?))) {
            let before = |words| at.checked_sub(1).is_some_and(|it| tokens[it].is_among(words));
            let after = |words| tokens.get(at + 1).is_some_and(|it| it.is_among(words));
            if before(".") {
                let schema = at.checked_sub(2).and_then(|it| tokens[it].name()).filter(|_| after("("));
                open.extend(
                    functions
                        .iter()
                        .filter(|it| it.name == name && Some(&it.schema) == schema.as_ref())
                        .map(|it| it.oid),
                );
                continue;
            }
            let kind = match () {
                () if after(".") => continue,
                () if before("::") => NamedKind::Type,
                () if after("(") => NamedKind::Function,
                () if before("FROM JOIN UPDATE") => NamedKind::Relation,
                () => continue,
            };
            lacking = lacking.or(objects.iter().find(|it| it.kind == kind && it.name == name));
        }
        found.extend(lacking.map(|object| (function, object)));
    }
    found
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_name_without_its_schema_needs_the_path() {
        let function = |oid, name: &str, body: &str| Function {
            oid,
            schema: "s".into(),
            name: name.into(),
            body: body.into(),
            ..Function::default()
        };
        let functions = [
            function(1, "good", "SELECT s.digits(rate), 'digits(1)' FROM s.rate -- digits(2)"),
            function(2, "outer", "SELECT s.inner(1), s.outer(2)"),
            function(3, "inner", "SELECT 1 FROM Rate"),
        ];
        let objects = [(NamedKind::Function, "digits"), (NamedKind::Relation, "rate")]
            .map(|(kind, name)| Named { kind, schema: "s".into(), name: name.into() });
        let found = |start| {
            Vec::from_iter(
                needing_path(start, &functions, &objects).iter().map(|it| (it.0.oid, it.1.name.clone())),
            )
        };
        assert_eq!((found(1), found(2)), (vec![], vec![(3, "rate".into())]));
    }
}
