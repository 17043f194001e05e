//! Changes bound to their tables, and the steps that apply them.

use std::sync::Arc;

use crate::Lsn;
use crate::ddl::Ddl;
use crate::protocol::{Cell, Tuple, Xid};
use crate::relation::{Strategy, Table};
use crate::text::{Charset, TableName, excerpt, join};

/// What a change costs in memory beyond its values: itself, its entries in the collapse and
/// dependency tables, and the growth of the vectors that hold them.
const OVERHEAD: usize = 160;

/// A row before and after. An insert has no `old` and a delete no `new`.
///
/// Only the key columns of `old` are meaningful, unless the table has `REPLICA IDENTITY FULL`.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Row {
    pub old: Option<Tuple>,
    /// A key column in this tuple is never [`Cell::Unchanged`].
    pub new: Option<Tuple>,
}

impl Row {
    /// The tuple that holds the key which the change is about.
    pub fn keyed(&self) -> &Tuple {
        self.old.as_ref().or(self.new.as_ref()).expect("a row has an old or a new version")
    }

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

#[derive(Debug, PartialEq, Eq)]
pub struct Truncate {
    pub tables: Vec<Arc<Table>>,
    pub restart_identity: bool,
}

/// A change that the user told pgbraid to skip. It is only recorded.
#[derive(Debug, PartialEq, Eq)]
pub struct Skipped {
    pub table: TableName,
    /// `insert`, `update`, `delete`, `truncate` or `ddl`.
    pub operation: &'static str,
    /// The key, as text for `pgbraid.conflict`.
    pub key: String,
}

#[derive(Debug, Clone, PartialEq, Eq)]
pub enum Effect {
    Row(Arc<Table>, Row),
    Truncate(Arc<Truncate>),
    Skipped(Arc<Skipped>),
    Ddl(Arc<Ddl>),
}

impl Effect {
    /// Whether a change with this effect is always a [barrier](Change::barrier).
    pub fn is_barrier(&self) -> bool {
        !matches!(self, Self::Row(table, _) if table.strategy != Strategy::HasTriggers)
    }
}

/// How a transaction ends on the target.
#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub enum XactEnd {
    #[default]
    Commit,
    /// PREPARE TRANSACTION. The text is the transaction's name on the source.
    Prepare(Xid, Arc<str>),
    /// COMMIT PREPARED or ROLLBACK PREPARED of an earlier transaction.
    Finish(Xid, PreparedOutcome),
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum PreparedOutcome {
    Commit,
    Rollback,
    /// The user skipped the source's COMMIT PREPARED or ROLLBACK PREPARED. A transaction that is still prepared on the
    /// target is rolled back.
    Skip,
}

#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Change {
    /// Where the transaction's commit record starts.
    pub commit: Lsn,
    /// The commit time, in microseconds since 2000. It is 0 for a change that was streamed.
    pub time: i64,
    /// Whether no change may be moved across this one, in either direction.
    pub barrier: bool,
    pub effect: Effect,
}

impl Change {
    /// The memory that the change holds.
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
                Effect::Ddl(ddl) => ddl.bytes,
            }
    }
}

/// What a set-based step does to its rows. Within a table, steps run in this order.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub enum Verb {
    /// Requires that no row has the key: it was inserted and removed again within the batch.
    Absent,
    Delete,
    /// Updates each row. No row takes a key that another of them gives up.
    Update,
    /// Deletes all the rows and then inserts their new versions, so that they may swap unique values.
    Rewrite,
    Insert,
}

/// A unit of work for a writer.
#[derive(Debug, Clone, PartialEq, Eq)]
pub enum Step {
    /// Distinct rows of one table, in any order. Each must be found.
    Set { table: Arc<Table>, verb: Verb, rows: Vec<Row> },
    /// The last write to each of some keys of a group's table. A write is applied unless the target has a later one.
    /// With `rewrite`, rows may swap unique values.
    Merge { table: Arc<Table>, writes: Vec<Write>, rewrite: bool },
    /// Changes one by one, in source order.
    InOrder(Vec<Change>),
}

impl Step {
    /// The tables that the step changes. A table may be listed more than once.
    pub fn tables(&self) -> impl Iterator<Item = &Arc<Table>> {
        let (own, changes) = match self {
            Self::Set { table, .. } | Self::Merge { table, .. } => (Some(table), &[][..]),
            Self::InOrder(changes) => (None, &changes[..]),
        };
        own.into_iter().chain(changes.iter().flat_map(|change| match &change.effect {
            Effect::Row(table, _) => std::slice::from_ref(table),
            Effect::Truncate(truncate) => &truncate.tables,
            Effect::Skipped(_) | Effect::Ddl(_) => &[],
        }))
    }

    /// Whether the step cannot be applied without first reading a group's stamps.
    pub fn needs_stamps(&self) -> bool {
        match self {
            Self::Merge { writes, .. } => !writes.iter().all(Write::has_row_to_lock),
            _ => self.tables().any(|table| table.stamps.is_some()),
        }
    }

    pub fn rows(&self) -> usize {
        match self {
            Self::Set { rows, .. } => rows.len(),
            Self::Merge { writes, .. } => writes.len(),
            Self::InOrder(changes) => changes.len(),
        }
    }
}

/// A batch's steps, divided by whether they must wait for earlier batches to commit.
#[derive(Debug, Default, PartialEq, Eq)]
pub struct Work {
    /// Steps on rows that no uncommitted earlier batch touches.
    pub early: Vec<Step>,
    /// Steps that wait for the batch's turn.
    pub tail: Vec<Step>,
}

/// A key for messages, as PostgreSQL writes it: `(id, kind)=(7, a)`. The values must be in text format.
pub fn describe_key<'a>(columns: impl Iterator<Item = (&'a str, Cell<'a>)>, charset: Charset) -> String {
    let value = |cell| match cell {
        Cell::Value(bytes) => excerpt(&charset.decode(&bytes[..bytes.len().min(1000)])),
        Cell::Null => "null".into(),
        Cell::Unchanged => "unchanged".into(),
    };
    let (names, values): (Vec<&str>, Vec<String>) = columns.map(|(name, cell)| (name, value(cell))).unzip();
    format!("({})=({})", excerpt(&join(names)), excerpt(&join(values)))
}

/// The state in which a node of a group left one key.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Write {
    /// `old` has the key. `new` is the whole row, unless it was deleted.
    pub row: Row,
    /// Whether that node had a row with the key before. If so, the target is expected to have one too.
    pub replaces: bool,
    /// The commit time, in microseconds since 2000.
    pub time: i64,
    pub commit: Lsn,
}

impl Write {
    /// A row that was inserted and deleted again leaves nothing on which the write could wait for a concurrent one.
    fn has_row_to_lock(&self) -> bool {
        self.replaces || self.row.new.is_some()
    }
}
