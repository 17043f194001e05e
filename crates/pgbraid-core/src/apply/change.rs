//! Changes bound to their tables, and the steps that apply them.

use std::sync::Arc;

use crate::Lsn;
use crate::protocol::{Cell, Tuple, Xid};
use crate::relation::{Strategy, Table};
use crate::text::{Charset, TableName, excerpt, join};

/// What a change costs in memory beyond its values: itself, its entries in the collapse and
/// dependency tables, and the growth of the vectors that hold them.
const OVERHEAD: usize = 160;

/// A row before and after. An insert has no `old` and a delete no `new`.
///
/// Only the key columns of `old` are meaningful, unless the table is under FULL.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Row {
    /// Identifies the row to change.
    pub old: Option<Tuple>,
    /// The row afterwards. Its key is never [`Cell::Unchanged`].
    pub new: Option<Tuple>,
}

impl Row {
    /// The tuple that holds the key which the change is about.
    pub fn keyed(&self) -> &Tuple {
        self.old.as_ref().or(self.new.as_ref()).expect("a row has an old or a new version")
    }

    /// `insert`, `update` or `delete`.
    pub fn operation(&self) -> &'static str {
        operation(self.old.is_none(), self.new.is_some())
    }
}

pub(crate) fn operation(insert: bool, has_new: bool) -> &'static str {
    match (insert, has_new) {
        (true, _) => "insert",
        (false, true) => "update",
        (false, false) => "delete",
    }
}

/// Tables emptied by one statement.
#[derive(Debug, PartialEq, Eq)]
pub struct Truncate {
    /// The tables.
    pub tables: Vec<Arc<Table>>,
    /// Whether the source restarted their sequences.
    pub restart_identity: bool,
}

/// A change that the user told pgbraid to skip.
#[derive(Debug, PartialEq, Eq)]
pub struct Skipped {
    /// Its table.
    pub table: TableName,
    /// `insert`, `update`, `delete` or `truncate`.
    pub operation: &'static str,
    /// Its key, for people.
    pub key: String,
}

/// What a change does.
#[derive(Debug, Clone, PartialEq, Eq)]
pub enum Effect {
    /// Inserts, updates or deletes a row.
    Row(Arc<Table>, Row),
    /// Empties tables.
    Truncate(Arc<Truncate>),
    /// Nothing, but it is recorded.
    Skipped(Arc<Skipped>),
}

impl Effect {
    /// Whether no change may be moved across it, whatever came before.
    pub fn is_barrier(&self) -> bool {
        !matches!(self, Self::Row(table, _) if table.strategy != Strategy::HasTriggers)
    }
}

/// How a transaction ends on the target.
#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub enum XactEnd {
    /// It commits.
    #[default]
    Commit,
    /// It is prepared. The text is its name on the source.
    Prepare(Xid, Arc<str>),
    /// It has no changes of its own, and ends one that was prepared.
    Finish(Xid, PreparedOutcome),
}

/// What becomes of a prepared transaction.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum PreparedOutcome {
    /// The source committed it.
    Commit,
    /// The source rolled it back.
    Rollback,
    /// The user skipped the source's verdict. If it is still prepared it is rolled back.
    Skip,
}

/// One change of a source transaction.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Change {
    /// Where its transaction's commit record starts.
    pub commit: Lsn,
    /// When that committed, in microseconds since 2000. It is 0 for a change that was streamed.
    pub time: i64,
    /// Whether no change may be moved across it, in either direction.
    pub barrier: bool,
    /// What it does.
    pub effect: Effect,
}

impl Change {
    /// The memory that it holds.
    pub fn size(&self) -> usize {
        let length = |tuple: &Tuple| tuple.as_bytes().len();
        OVERHEAD
            + match &self.effect {
                Effect::Row(_, Row { old: Some(old), new: Some(new) }) if !old.is(new) => {
                    length(old) + length(new)
                }
                Effect::Row(_, row) => length(row.keyed()),
                Effect::Truncate(truncate) => truncate.tables.len() * 8,
                Effect::Skipped(skipped) => skipped.key.len() + OVERHEAD,
            }
    }
}

/// What a set-based step does to its rows. Within a table, steps run in this order.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub enum Verb {
    /// Requires that no row has the key: it was inserted and removed again within the batch.
    Absent,
    /// Deletes each row.
    Delete,
    /// Updates each row. No row takes a key that another of them gives up.
    Update,
    /// Deletes all the rows and then inserts their new versions, so that they may swap unique values.
    Rewrite,
    /// Inserts each row.
    Insert,
}

/// A unit of work for a writer.
#[derive(Debug, Clone, PartialEq, Eq)]
pub enum Step {
    /// Distinct rows of one table, in any order. Each must be found.
    Set {
        /// The table.
        table: Arc<Table>,
        /// What to do.
        verb: Verb,
        /// The rows.
        rows: Vec<Row>,
    },
    /// Distinct keys of a group's table. Each takes its new state unless the target has a later one.
    Merge {
        /// The table.
        table: Arc<Table>,
        /// The last change to each key.
        writes: Vec<Write>,
        /// Whether rows may have to trade unique values.
        rewrite: bool,
    },
    /// Changes one by one, in source order.
    InOrder(Vec<Change>),
}

impl Step {
    /// The tables that it changes, some of them more than once.
    pub fn tables(&self) -> impl Iterator<Item = &Arc<Table>> {
        let (own, changes) = match self {
            Self::Set { table, .. } | Self::Merge { table, .. } => (Some(table), &[][..]),
            Self::InOrder(changes) => (None, &changes[..]),
        };
        own.into_iter().chain(changes.iter().flat_map(|change| match &change.effect {
            Effect::Row(table, _) => std::slice::from_ref(table),
            Effect::Truncate(truncate) => &truncate.tables,
            Effect::Skipped(_) => &[],
        }))
    }

    /// The number of rows or changes in it.
    pub fn rows(&self) -> usize {
        match self {
            Self::Set { rows, .. } => rows.len(),
            Self::Merge { writes, .. } => writes.len(),
            Self::InOrder(changes) => changes.len(),
        }
    }
}

/// A key for people, as PostgreSQL writes it: `(id, kind)=(7, a)`. The values must be in text format.
pub fn describe_key<'a>(columns: impl Iterator<Item = (&'a str, Cell<'a>)>, charset: Charset) -> String {
    let value = |cell| match cell {
        Cell::Value(bytes) => excerpt(&charset.decode(&bytes[..bytes.len().min(1000)])),
        Cell::Null => "null".into(),
        Cell::Unchanged => "unchanged".into(),
    };
    let (names, values): (Vec<&str>, Vec<String>) = columns.map(|(name, cell)| (name, value(cell))).unzip();
    format!("({})=({})", excerpt(&join(names)), excerpt(&join(values)))
}

/// What a node left under one key.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Write {
    /// `old` has the key. `new` is the whole row, unless it was deleted.
    pub row: Row,
    /// Whether that node had a row there before, so that the target is expected to.
    pub replaces: bool,
    /// The commit time, in microseconds since 2000.
    pub time: i64,
    /// The commit LSN.
    pub commit: Lsn,
}
