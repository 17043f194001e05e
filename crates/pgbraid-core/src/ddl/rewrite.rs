//! Changes a statement where it could not run in the target's transaction, or would give another result there.

use std::ops::Range;

use super::lexer::{Kind, Lexer, Token, find, span, split_at_commas};
use super::message::{ColumnFacts, Facts, TableFacts};
use crate::text::{ident, join, literal};

/// The objects that are dropped by the names in the message. A temporary one may have hidden another of its name, and a
/// concurrent build that fails leaves an index which no message has told of.
const RELATIONS: [&str; 6] = ["TABLE", "VIEW", "MATERIALIZED VIEW", "FOREIGN TABLE", "SEQUENCE", "INDEX"];
/// The words that can follow a column's default.
const AFTER_DEFAULT: &str =
    "NOT NULL CHECK CONSTRAINT UNIQUE PRIMARY REFERENCES GENERATED COLLATE DEFERRABLE INITIALLY";
/// The words between `GRANT ... ON` and the first object.
const GRANTED_KINDS: &str = "TABLE SEQUENCE FUNCTION PROCEDURE ROUTINE TYPE DOMAIN SCHEMA ALL TABLES SEQUENCES FUNCTIONS PROCEDURES ROUTINES IN";

/// What the target runs for a command, in this order.
#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub struct Statements {
    /// The user's statement, which needs the settings that it had on the source.
    pub original: Option<String>,
    /// Statements that are written from the facts, for pgbraid's own settings.
    pub generated: Vec<String>,
}

/// Parts of a text, each with what takes its place.
type Edits = Vec<(Range<usize>, String)>;

pub(super) fn replace(text: &str, mut edits: Edits) -> String {
    edits.sort_by_key(|(range, _)| range.start);
    let (mut result, mut at) = (String::new(), 0);
    for (range, replacement) in edits {
        if range.start >= at {
            result.extend([&text[at..range.start], &replacement]);
            at = range.end;
        }
    }
    result + &text[at..]
}

/// The tables of `CREATE TABLE AS`, with no rows. Its query must not run again.
pub(super) fn creation(tables: &[TableFacts]) -> Statements {
    let column = |it: &ColumnFacts| {
        let collation = it.collation.as_ref().map(|name| format!(" COLLATE {name}")).unwrap_or_default();
        format!("{} {}{collation}", ident(&it.name), it.type_name)
    };
    let option =
        |it: &String| it.split_once('=').map(|(name, value)| format!("{} = {}", ident(name), literal(value)));
    let each = |table: &TableFacts| {
        let persistence = if table.is_logged { "" } else { "UNLOGGED " };
        let mut sql =
            format!("CREATE {persistence}TABLE {} ({})", table.name, join(table.columns.iter().map(column)));
        sql.extend(table.access_method.iter().map(|name| format!(" USING {}", ident(name))));
        let options = join(table.options.iter().filter_map(option));
        if options.is_empty() { sql } else { format!("{sql} WITH ({options})") }
    };
    Statements {
        original: None,
        generated: tables.iter().filter(|table| table.is_created).map(each).collect(),
    }
}

/// Gives no statement for a command that is only about temporary objects.
pub(super) fn statements(
    tag: &str,
    text: &str,
    tokens: &[Token<'_>],
    facts: &Facts,
    session_role: &str,
) -> Result<Statements, String> {
    let (mut edits, mut generated) = (Edits::new(), Vec::new());
    let remove = |at: usize| (span(&tokens[at..=at]), String::new());
    let last = tokens.len() - 1;
    match tag.split_once(' ').unwrap_or((tag, "")) {
        ("DROP", kind) if RELATIONS.contains(&kind) => {
            let cascade = if tokens[last].is("CASCADE") { " CASCADE" } else { "" };
            generated.push(format!("{tag} IF EXISTS {}{cascade}", join(&facts.dropped.named)));
            return Ok(Statements { original: None, generated });
        }
        // The object may have gone with a temporary one, and so never have reached the target.
        ("DROP", kind) if kind != "OWNED" && find(tokens, "IF EXISTS").is_none() => {
            let word = find(tokens, kind.rsplit(' ').next().unwrap_or(kind)).map(|at| tokens[at].end());
            edits.extend(word.map(|end| (end..end, " IF EXISTS ".into())));
        }
        ("GRANT" | "REVOKE", _) => match lasting_objects(text, tokens, &facts.temporary) {
            Some((_, objects)) if objects.is_empty() => return Ok(Statements::default()),
            edit => edits.extend(edit),
        },
        ("CREATE", "INDEX") => {
            edits.extend(find(tokens, "INDEX CONCURRENTLY").map(|at| remove(at + 1)));
            // The target would choose another name, if a failed build has taken the first one on the source.
            let nameless =
                find(tokens, "INDEX ON").or(find(tokens, "CONCURRENTLY ON")).map(|at| tokens[at + 1].start);
            edits.extend(
                nameless.zip(facts.index.as_ref()).map(|(at, name)| (at..at, format!("{} ", ident(name)))),
            );
        }
        ("REFRESH", _) => edits.extend(find(tokens, "VIEW CONCURRENTLY").map(|at| remove(at + 1))),
        ("CREATE", "TABLE") => {
            let is_temporary = |it: &&[Token<'_>]| {
                it[0].is("LIKE") && it[0].depth == 1 && is_local(&it[1..], &facts.temporary)
            };
            if tokens.windows(3).any(|it| is_temporary(&it)) {
                return Err("it creates a permanent table from a temporary one".into());
            }
            edits.extend(computed_bound(tokens, &facts.tables));
        }
        ("ALTER", "TABLE") => {
            let is_concurrent =
                tokens[last].is_among("CONCURRENTLY FINALIZE") && !tokens[last - 1].is_among("PARTITION .");
            edits.extend(find(tokens, "DETACH PARTITION").filter(|_| is_concurrent).map(|_| remove(last)));
            edits.extend(computed_bound(tokens, &facts.tables));
            for (name, default) in split_at_commas(tokens).filter_map(added_default) {
                edits.extend(stable_value(&name, &facts.tables).map(|value| {
                    generated
                        .extend(facts.tables.iter().filter_map(|table| default_restoration(table, &name)));
                    (span(default), format!(" {value} "))
                }));
            }
        }
        _ => {}
    }
    // On the target, the session's user is pgbraid's role.
    let is_role = |pair: &&[Token<'_>]| {
        pair[1].is("SESSION_USER")
            && pair[1].depth == 0
            && pair[0].is_among("TO FROM AUTHORIZATION FOR BY ROLE ,")
            && !tag.ends_with("VIEW")
    };
    edits.extend(tokens.windows(2).filter(is_role).map(|pair| (span(&pair[1..]), ident(session_role))));
    Ok(Statements { original: Some(replace(text, edits)), generated })
}

/// The statement for a materialized view, such that its query does not run. `None` if it would not run anyway.
pub(super) fn without_data(tag: &str, statement: &str, lexer: Lexer) -> Option<String> {
    let tokens: Vec<Token<'_>> = lexer.tokens(statement).collect();
    let end = match &tokens[..] {
        _ if !matches!(tag, "CREATE MATERIALIZED VIEW" | "REFRESH MATERIALIZED VIEW") => return None,
        [.., with, no, data] if with.is("WITH") && no.is("NO") && data.is("DATA") => return None,
        [.., with, data] if with.is("WITH") && data.is("DATA") => with.start,
        _ => span(&tokens).end,
    };
    Some(format!("{} WITH NO DATA", &statement[..end]))
}

/// Whether the name at the start of the tokens is that of a temporary object, or of one of pgbraid's own.
fn is_local(tokens: &[Token<'_>], temporary: &[String]) -> bool {
    let Some(name) = tokens.first().and_then(Token::name) else { return false };
    match tokens.get(1) {
        // A cutover asks for a grant on this catalog.
        Some(_) if name == "pg_catalog" => tokens.get(2).is_some_and(|it| it.is("pg_largeobject")),
        Some(next) if next.is(".") => {
            name == "pgbraid" || name.trim_end_matches(|c: char| c.is_ascii_digit() || c == '_') == "pg_temp"
        }
        _ => temporary.contains(&name),
    }
}

/// The list of objects in a GRANT or a REVOKE, without those that only the source has.
fn lasting_objects(text: &str, tokens: &[Token<'_>], temporary: &[String]) -> Option<(Range<usize>, String)> {
    let rest = &tokens[find(tokens, "ON")? + 1..];
    let rest = &rest[..find(rest, "TO").or(find(rest, "FROM"))?];
    let kind_words = rest
        .windows(2)
        .take_while(|pair| pair[0].is_among(GRANTED_KINDS) && !pair[1].is_among(". , ("))
        .count();
    let (kind, objects) = rest.split_at(kind_words);
    let is_lasting = |object: &&[Token<'_>]| match kind.last() {
        Some(word) if word.is("SCHEMA") => {
            object.first().and_then(Token::name).is_none_or(|name| name != "pgbraid")
        }
        Some(word) if !word.is_among("TABLE SEQUENCE") => !is_local(object, &[]),
        _ => !is_local(object, temporary),
    };
    Some((span(objects), join(split_at_commas(objects).filter(is_lasting).map(|object| &text[span(object)]))))
}

/// Whether an expression has the same value at any time and on any server.
fn is_constant(tokens: &[Token<'_>]) -> bool {
    let is_time = |text: &str| {
        ["now", "today", "tomorrow", "yesterday"].iter().any(|it| text.to_lowercase().contains(it))
    };
    tokens.iter().all(|token| match token.kind {
        Kind::String => !is_time(token.text),
        Kind::Number => true,
        _ => token.is_among(
            "( ) , - TRUE FALSE NULL FOR VALUES FROM TO IN WITH MINVALUE MAXVALUE MODULUS REMAINDER",
        ),
    })
}

/// The source's result for a partition bound such as `FROM (now())`.
fn computed_bound(tokens: &[Token<'_>], tables: &[TableFacts]) -> Option<(Range<usize>, String)> {
    let start = find(tokens, "FOR VALUES")?;
    let lists = if tokens.get(start + 2)?.is("FROM") { 2 } else { 1 };
    let end =
        (start..tokens.len()).filter(|&at| tokens[at].depth == 0 && tokens[at].is(")")).nth(lists - 1)?;
    let attached = find(tokens, "ATTACH PARTITION").and(tokens[start - 1].name());
    let is_meant =
        |table: &&TableFacts| attached.as_ref().map_or(table.is_created, |name| table.name.table == *name);
    let bound = tables.iter().filter(is_meant).find_map(|table| table.bound.clone())?;
    (!is_constant(&tokens[start..=end])).then(|| (span(&tokens[start..=end]), bound))
}

/// The tokens of a subcommand that adds a column, from the column's name on.
pub(super) fn added_column<'t, 'a>(subcommand: &'t [Token<'a>]) -> Option<&'t [Token<'a>]> {
    let rest = &subcommand[find(subcommand, "ADD")? + 1..];
    if rest.first()?.is_among("CONSTRAINT CHECK UNIQUE PRIMARY FOREIGN EXCLUDE NOT GENERATED") {
        return None;
    }
    let rest = &rest[usize::from(rest[0].is("COLUMN"))..];
    rest.get(if find(rest, "IF NOT EXISTS") == Some(0) { 3 } else { 0 }..)
}

/// The name and the default of an added column, unless that is a constant.
fn added_default<'t, 'a>(subcommand: &'t [Token<'a>]) -> Option<(String, &'t [Token<'a>])> {
    let column = added_column(subcommand)?;
    let start = find(column, "DEFAULT")
        .filter(|&at| at > 0 && !column[at - 1].is_among("SET BY COMPRESSION STORAGE"))?;
    let rest = &column[start + 1..];
    let is_end = |&at: &usize| {
        rest[at].depth == 0 && rest[at].is_among(AFTER_DEFAULT) && !rest[at - 1].is_among("IS . ::")
    };
    let default = &rest[..(1..rest.len()).find(is_end).unwrap_or(rest.len())];
    (!is_constant(default)).then_some((column[0].name()?, default))
}

/// The value that a default such as `now()` has given to the older rows, as SQL. With that in its place, adding the
/// column is as quick on the target as it was on the source.
fn stable_value(name: &str, tables: &[TableFacts]) -> Option<String> {
    if tables.iter().any(|table| table.rewrite_reason.is_some()) {
        return None;
    }
    let columns = || tables.iter().filter_map(|table| table.column(name)).filter(|column| column.is_recent);
    // The text of an amount of money depends on the locale.
    columns().next().filter(|column| !column.type_name.contains("money"))?;
    Some(columns().find_map(|column| column.missing.as_deref()).map_or("NULL".into(), literal))
}

fn default_restoration(table: &TableFacts, name: &str) -> Option<String> {
    let column = table.column(name).filter(|column| column.is_recent && !column.is_generated)?;
    let action =
        column.default.as_ref().map_or("DROP DEFAULT".into(), |default| format!("SET DEFAULT {default}"));
    Some(format!("ALTER TABLE ONLY {} ALTER COLUMN {} {action}", table.name, ident(name)))
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::text::TableName;

    fn rewritten(tag: &str, text: &str) -> Vec<String> {
        let (missing, default) = (Some("2026-01-01".into()), Some("now()".into()));
        let column =
            ColumnFacts { name: "c".into(), is_recent: true, missing, default, ..ColumnFacts::default() };
        let (name, bound) = (TableName::new("s", "t"), Some("FOR VALUES IN (7)".into()));
        let table = TableFacts { name, bound, columns: vec![column], ..TableFacts::default() };
        let facts = Facts { tables: vec![table], temporary: vec!["cart".into()], ..Facts::default() };
        let tokens: Vec<_> = Lexer { has_escapes: false }.tokens(text).collect();
        let Statements { original, generated } = statements(tag, text, &tokens, &facts, "Ann").unwrap();
        original
            .into_iter()
            .chain(generated)
            .map(|sql| sql.split_whitespace().collect::<Vec<_>>().join(" "))
            .collect()
    }

    #[test]
    fn a_stable_default_is_replaced_by_its_value_and_then_restored() {
        let expected = [
            "ALTER TABLE t ADD d int DEFAULT 1, ADD COLUMN IF NOT EXISTS C date DEFAULT E'2026-01-01' NOT NULL",
            r#"ALTER TABLE ONLY "s"."t" ALTER COLUMN "c" SET DEFAULT now()"#,
        ];
        for default in ["now()", "'today'", "CASE WHEN 1 IS NULL THEN NULL ELSE current_date END + 1"] {
            assert_eq!(rewritten("ALTER TABLE", &expected[0].replace("E'2026-01-01'", default)), expected);
        }
    }

    #[test]
    fn only_what_would_fail_or_differ_is_changed() {
        for (tag, text, expected) in [
            ("CREATE INDEX", "CREATE INDEX CONCURRENTLY i ON t (c)", "CREATE INDEX i ON t (c)"),
            ("ALTER TABLE", "ALTER TABLE p DETACH PARTITION t FINALIZE", "ALTER TABLE p DETACH PARTITION t"),
            (
                "ALTER TABLE",
                "ALTER TABLE p DETACH PARTITION finalize",
                "ALTER TABLE p DETACH PARTITION finalize",
            ),
            (
                "ALTER TABLE",
                "ALTER TABLE p ATTACH PARTITION t FOR VALUES IN (f(1))",
                "ALTER TABLE p ATTACH PARTITION t FOR VALUES IN (7)",
            ),
            ("ALTER TABLE", "ALTER TABLE t OWNER TO SESSION_USER", "ALTER TABLE t OWNER TO \"Ann\""),
            ("GRANT", "GRANT ALL ON TABLE cart, s.cart, t TO r", "GRANT ALL ON TABLE s.cart, t TO r"),
            ("GRANT", "GRANT ALL ON SCHEMA cart TO r", "GRANT ALL ON SCHEMA cart TO r"),
            (
                "DROP OPERATOR CLASS",
                "drop operator class c USING btree",
                "drop operator class IF EXISTS c USING btree",
            ),
            ("REVOKE", "REVOKE ALL ON FUNCTION pg_temp.f(int, int) FROM r", ""),
        ] {
            assert_eq!(rewritten(tag, text).concat(), expected);
        }
    }
}
