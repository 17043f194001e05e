//! The binding of a source table to its target table: all that is needed to apply its changes.

use std::hash::{BuildHasher, Hash, Hasher};

use super::access::Access;
use super::catalog::{IndexKey, SourceColumn, TargetColumn};
use super::conversion::ValueCheck;
use crate::protocol::{Format, Tuple};
use crate::text::TableName;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Strategy {
    /// Changes are collapsed, and may run in parallel before their batch's turn.
    SetBased,
    /// Row by row in the batch's tail, because keys with different bytes can be the same row.
    Ordered,
    /// Row by row, after everything before it, because a trigger fires and may read any table.
    HasTriggers,
}

/// How the target finds the row that a change is about.
#[derive(Debug, Clone, PartialEq, Eq)]
pub enum Locator {
    /// Through a unique index, whose columns are listed here in the order of [`Table::key`].
    Unique(Vec<IndexKey>),
    /// By the exact text of the key columns. Equal rows may repeat. `probe` has the index columns that narrow the
    /// search, with their positions.
    FullRow { probe: Vec<(usize, IndexKey)> },
    /// Rows are never searched for, because the source sends only inserts.
    Nothing,
}

/// What to do when an inserted key already exists.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub enum OnConflict {
    #[default]
    Stop,
    SourceWins,
    TargetWins,
}

/// What to do when the row to update is not there.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub enum OnMissing {
    #[default]
    Stop,
    Skip,
    /// Insert the new row, if the stream holds all of it.
    Insert,
    /// Insert the new row if the stream holds all of it, and otherwise skip the update.
    InsertOrSkip,
}

/// How far apply overlooks rows that differ, in a table that is going to be compared and repaired. A block would keep
/// the target from reaching the LSN at which that can be done.
#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub struct Tolerance {
    /// Whether an update of a missing row inserts it. Otherwise that update is skipped.
    pub inserts_missing: bool,
    /// The target may have outdated values in these columns, which can clash with a new row's key.
    pub altered_columns: Vec<String>,
}

impl Tolerance {
    pub fn apply(&self, table: &mut Table) {
        let inserts = self.inserts_missing || table.on_missing == OnMissing::Insert;
        table.on_missing = if inserts { OnMissing::InsertOrSkip } else { OnMissing::Skip };
        let is_key_altered =
            table.key.iter().any(|&at| self.altered_columns.contains(&table.columns[at].name));
        if is_key_altered && table.on_conflict == OnConflict::Stop {
            table.on_conflict = OnConflict::SourceWins;
        }
    }
}

/// A binding. A column's position is its index in the Relation message. The OIDs and the name are the target's.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Table {
    /// Distinguishes this binding from every other of its stream.
    pub id: u32,
    pub oid: u32,
    pub name: TableName,
    pub partitioned: bool,
    pub format: Format,
    /// The target column for each column of the stream.
    pub columns: Vec<TargetColumn>,
    /// The position and check of each column that would round or cut some values without an error.
    pub checks: Vec<(usize, ValueCheck)>,
    pub access: Access,
    pub owner: u32,
    pub family: Vec<u32>,
    /// The [`Exposure::fingerprint`](super::access::Exposure::fingerprint) at the time of binding.
    pub fingerprint: i64,
    /// Stored columns that only the target has. A group's table has none.
    pub own_columns: Vec<String>,
    /// In a group, the columns that the source has added after the change. They get the value that the row has there.
    pub later_columns: Vec<SourceColumn>,
    /// The ascending positions of the columns that identify a row.
    pub key: Vec<usize>,
    /// Whether the source sends the whole old row.
    pub full: bool,
    pub locator: Locator,
    pub strategy: Strategy,
    /// Whether rows with different keys can collide, through a second unique or exclusion index.
    pub hidden_dependencies: bool,
    /// Whether a trigger waits for COMMIT, so that a source transaction needs a commit of its own.
    pub commits_alone: bool,
    /// The OIDs of the other target tables with a foreign key to this one.
    pub referenced_by: Vec<u32>,
    /// Whether pgbraid's role has the owner's privileges, which it needs to restart the table's sequences.
    pub owned: bool,
    /// In a group, the positions of the primary key's columns, in the key's order. The stamp table has the same order.
    pub stamps: Option<Vec<usize>>,
    pub on_conflict: OnConflict,
    pub on_missing: OnMissing,
}

impl Table {
    /// The table's name for a statement, with `ONLY` unless it is partitioned.
    pub fn own_rows(&self) -> String {
        self.name.own_rows(self.partitioned)
    }

    /// The positions of the columns that the target does not compute.
    pub fn stored(&self) -> impl Iterator<Item = usize> {
        (0..self.columns.len()).filter(|&at| !self.columns[at].generated)
    }

    /// Whether a copy into a table that has rows can tell a changed row from a new one.
    pub fn has_merge_key(&self) -> bool {
        let is_keyed = matches!(self.locator, Locator::Unique(_)) || (!self.full && !self.key.is_empty());
        is_keyed && self.key.iter().all(|&at| !self.columns[at].generated)
    }

    /// The positions of the columns by which such a copy pairs the source's rows with the target's.
    pub fn merge_key(&self) -> Vec<usize> {
        if self.has_merge_key() { self.key.clone() } else { self.stored().collect() }
    }

    pub fn is_key(&self, position: usize) -> bool {
        self.key.binary_search(&position).is_ok()
    }

    /// Whether two rows have the same key, byte for byte.
    pub fn same_key(&self, left: &Tuple, right: &Tuple) -> bool {
        left.is(right) || left.pick(&self.key).eq(right.pick(&self.key))
    }

    pub fn hash_key(&self, row: &Tuple) -> u64 {
        let mut hasher = foldhash::quality::FixedState::with_seed(self.oid.into()).build_hasher();
        row.pick(&self.key).for_each(|cell| cell.hash(&mut hasher));
        hasher.finish()
    }
}
