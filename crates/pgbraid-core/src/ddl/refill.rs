//! Decides how a target table gets the rows that a command has changed without sending them.

use super::lexer::{Kind, Token, find, split_at_commas};
use super::message::TableFacts;
use super::reader::Ddl;
use super::rewrite::added_column;

/// The bit of `pg_event_trigger_table_rewrite_reason()` for `SET LOGGED` and `SET UNLOGGED`.
const FOR_PERSISTENCE: u32 = 1;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Refill {
    /// The command gives the target the source's rows by itself.
    None,
    /// The table is emptied, and loaded with the rows in the message.
    Load,
    /// The table is emptied, and waits for a copy.
    Copy,
    /// The table is emptied, because it is unlogged from now on and its rows would go stale.
    Empty,
    /// The table may hold data of its own. The command runs on its rows, and drift detection then compares them.
    Compare,
}

/// What is known about a target table before the command runs.
#[derive(Debug, Clone, Copy, Default)]
pub struct TargetRows {
    /// Whether it has columns or triggers of its own, or differences that the user has accepted.
    pub has_own_data: bool,
    /// Its number of rows, if it is replicated.
    pub count: Option<u64>,
    /// Whether it has a `NOT VALID` check, which may refuse old rows. Only a copy sets that aside.
    pub has_unvalidated_check: bool,
}

impl Ddl {
    /// Whether the command has given the table rows that the stream lacks.
    pub fn has_filled(&self, table: &TableFacts) -> bool {
        let is_query = matches!(&*self.tag, "CREATE TABLE AS" | "SELECT INTO");
        table.is_published() && (table.rewrite_reason.is_some() || (table.is_created && is_query))
    }

    /// Whether [`Self::refill`] depends on the target's rows. Counting those takes a scan.
    pub fn may_empty(&self, table: &TableFacts) -> bool {
        let has_rows = self.contents.get(&table.oid).is_some_and(|contents| contents.rows.is_some());
        is_set_unlogged(table)
            || (self.has_filled(table) && !table.is_created && (has_rows || !self.computes_same_rows))
    }

    pub fn refill(&self, table: &TableFacts, target: TargetRows) -> Refill {
        let contents = self.contents.get(&table.oid);
        // A rewrite keeps the number of rows, so any other number means that some rows exist only on the target.
        let is_replica = !target.has_own_data
            && target.count.is_none_or(|count| contents.is_some_and(|it| it.count == count));
        match contents.and_then(|contents| contents.rows.as_ref()) {
            _ if is_set_unlogged(table) && is_replica => Refill::Empty,
            _ if !self.has_filled(table) => Refill::None,
            Some(_) if is_replica && !target.has_unvalidated_check => Refill::Load,
            _ if self.computes_same_rows && !table.is_created => Refill::None,
            _ if is_replica => Refill::Copy,
            _ => Refill::Compare,
        }
    }
}

fn is_set_unlogged(table: &TableFacts) -> bool {
    !table.is_logged && table.rewrite_reason.is_some_and(|reason| reason & FOR_PERSISTENCE != 0)
}

/// Whether the statement only casts columns or computes generated ones.
pub(super) fn computes_same_rows(tokens: &[Token<'_>], tables: &[TableFacts]) -> bool {
    let reasons = tables.iter().filter_map(|table| table.rewrite_reason).fold(0, |all, reason| all | reason);
    let is_repeatable = |subcommand: &[Token<'_>]| match (added_column(subcommand), find(subcommand, "TYPE"))
    {
        // A rewrite stores the value of any new default in the rows, and the catalog then lacks it.
        (Some(column), _) => find(column, "GENERATED ALWAYS AS (").is_some(),
        (None, Some(at)) => {
            find(&subcommand[at..], "USING").is_none_or(|using| is_cast(&subcommand[at + using + 1..]))
        }
        (None, None) => true,
    };
    tokens.len() > 1 && reasons & FOR_PERSISTENCE == 0 && split_at_commas(tokens).all(is_repeatable)
}

/// Whether an expression is a column, with nothing but casts after it.
fn is_cast(tokens: &[Token<'_>]) -> bool {
    let is_of_type = |token: &Token<'_>| match token.kind {
        Kind::Word | Kind::QuotedName => token.depth == 0 && !token.is_among("AT IS AND OR IN LIKE BETWEEN"),
        Kind::Number => token.depth > 0,
        _ => token.is_among(":: . ( ) , [ ]"),
    };
    let is_function = |token: &Token<'_>| {
        token.kind == Kind::Word
            && ["current_", "local", "session_", "system_", "user"]
                .iter()
                .any(|it| token.text.to_lowercase().starts_with(it))
    };
    match tokens {
        [column, rest @ ..] if column.name().is_some() && !is_function(column) => {
            rest.first().is_none_or(|next| next.is("::")) && rest.iter().all(is_of_type)
        }
        _ => false,
    }
}

#[cfg(test)]
mod tests {
    use super::super::lexer::Lexer;
    use super::*;

    #[test]
    fn only_casts_and_generated_columns_are_computed_on_the_target() {
        for (subcommands, reason, expected) in [
            ("ALTER id TYPE bigint, ADD PRIMARY KEY (id)", 4, true),
            ("ALTER COLUMN \"v\" TYPE numeric(9, 2) USING \"v\"::text::numeric(9, 2)", 4, true),
            ("ADD twice int GENERATED ALWAYS AS (v * 2) STORED", 2, true),
            ("ALTER v TYPE int USING v::int + 1", 4, false),
            ("ALTER v TYPE date USING current_date", 4, false),
            ("ALTER v TYPE float USING random()", 4, false),
            ("ALTER v TYPE bigint, ADD at date DEFAULT now()", 4, false),
            ("ADD n serial", 2, false),
            ("ADD stored float DEFAULT random()", 2, false),
            ("SET LOGGED", 1, false),
        ] {
            let text = format!("ALTER TABLE t {subcommands}");
            let tokens: Vec<_> = Lexer { has_escapes: false }.tokens(&text).collect();
            let table = TableFacts { rewrite_reason: Some(reason), ..TableFacts::default() };
            assert_eq!(computes_same_rows(&tokens, &[table]), expected, "{text}");
        }
    }
}
