//! A source layout joined with its target table: all that is needed to apply its changes.

use std::hash::{BuildHasher, Hash, Hasher};

use super::access::Access;
use super::catalog::{IndexKey, TargetColumn};
use super::conversion::ValueCheck;
use crate::protocol::{Format, Tuple};
use crate::text::TableName;

/// How a table's changes are applied.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Strategy {
    /// Collapsed, early and in parallel.
    SetBased,
    /// Row by row in the batch's tail, because keys with different bytes can be the same row.
    Ordered,
    /// Row by row, after everything before it, because a trigger fires and may read any table.
    HasTriggers,
}

/// How the target finds the row that a change is about.
#[derive(Debug, Clone, PartialEq, Eq)]
pub enum Locator {
    /// Through a unique index, whose columns stand here in the order of [`Table::key`].
    Unique(Vec<IndexKey>),
    /// By the exact text of the key columns. Equal rows may repeat.
    FullRow {
        /// Index columns that narrow the search, with their positions in the stream.
        probe: Vec<(usize, IndexKey)>,
    },
    /// It never has to: the source sends only inserts.
    Nothing,
}

/// What to do when an inserted key already exists.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub enum OnConflict {
    /// Block.
    #[default]
    Stop,
    /// Overwrite the target's row.
    SourceWins,
    /// Keep the target's row.
    TargetWins,
}

/// What to do when the row to update is not there.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub enum OnMissing {
    /// Block.
    #[default]
    Stop,
    /// Pass over the update.
    Skip,
    /// Insert the new row, if the stream holds all of it.
    Insert,
}

/// A bound table. Column positions are those of the stream.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Table {
    /// Distinguishes this binding from every other of its stream.
    pub id: u32,
    /// The OID on the target.
    pub oid: u32,
    /// The name on the target.
    pub name: TableName,
    /// Whether the target keeps the rows in partitions.
    pub partitioned: bool,
    /// The format of the values.
    pub format: Format,
    /// The target column for each column of the stream.
    pub columns: Vec<TargetColumn>,
    /// The checks on the columns, by position, that would round or cut some values in silence.
    pub checks: Vec<(usize, ValueCheck)>,
    /// With whose privileges its statements run.
    pub access: Access,
    /// The OID of its owner.
    pub owner: u32,
    /// The OIDs of the table and its partitions.
    pub family: Vec<u32>,
    /// Its [`Exposure::fingerprint`](super::access::Exposure::fingerprint) when it was bound.
    pub fingerprint: i64,
    /// Stored columns that only the target has.
    pub own_columns: Vec<String>,
    /// The ascending positions of the columns that identify a row.
    pub key: Vec<usize>,
    /// Whether the source sends the whole old row.
    pub full: bool,
    /// How rows are found.
    pub locator: Locator,
    /// How changes are applied.
    pub strategy: Strategy,
    /// Whether rows with different keys can collide, through a second unique or exclusion index.
    pub hidden_dependencies: bool,
    /// Whether a trigger waits for COMMIT, so that a source transaction needs a commit of its own.
    pub commits_alone: bool,
    /// The OIDs of the other target tables with a foreign key to it.
    pub referenced_by: Vec<u32>,
    /// Whether pgbraid may restart its sequences.
    pub owned: bool,
    /// In a group, the positions of the primary key's columns in its own order, which is that of the stamps.
    pub stamps: Option<Vec<usize>>,
    /// The policy for an inserted key that exists.
    pub on_conflict: OnConflict,
    /// The policy for a missing row.
    pub on_missing: OnMissing,
}

impl Table {
    /// The table as the subject of a statement.
    pub fn own_rows(&self) -> String {
        self.name.own_rows(self.partitioned)
    }

    /// The positions of the columns that the target does not compute.
    pub fn stored(&self) -> impl Iterator<Item = usize> {
        (0..self.columns.len()).filter(|&at| !self.columns[at].generated)
    }

    /// Whether a merge can tell a changed row from a new one.
    pub fn has_merge_key(&self) -> bool {
        let is_keyed = matches!(self.locator, Locator::Unique(_)) || (!self.full && !self.key.is_empty());
        is_keyed && self.key.iter().all(|&at| !self.columns[at].generated)
    }

    /// The positions of the columns by which a merge pairs rows.
    pub fn merge_key(&self) -> Vec<usize> {
        if self.has_merge_key() { self.key.clone() } else { self.stored().collect() }
    }

    /// Whether the column at this position is part of the key.
    pub fn is_key(&self, position: usize) -> bool {
        self.key.binary_search(&position).is_ok()
    }

    /// Whether two rows have the same key, byte for byte.
    pub fn same_key(&self, left: &Tuple, right: &Tuple) -> bool {
        left.is(right) || left.pick(&self.key).eq(right.pick(&self.key))
    }

    /// A hash of the table and the row's key.
    pub fn hash_key(&self, row: &Tuple) -> u64 {
        let mut hasher = foldhash::quality::FixedState::with_seed(self.oid.into()).build_hasher();
        row.pick(&self.key).for_each(|cell| cell.hash(&mut hasher));
        hasher.finish()
    }
}
