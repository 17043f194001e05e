//! What distinguishes one prepared statement on a table from another.

use smallvec::SmallVec;

use crate::apply::Verb;
use crate::relation::Table;

/// Ascending column positions.
pub type Positions = SmallVec<[u16; 16]>;

/// How a statement resolves a conflict instead of raising an error. The statement also records the conflict.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub enum Resolution {
    /// An insert whose key exists overwrites that row.
    SourceWins,
    /// An insert whose key exists is skipped.
    TargetWins,
    /// An update or delete of a missing row is skipped.
    Skip,
    /// An update of a missing row inserts it.
    Insert,
}

impl Resolution {
    /// The value of the column `resolution` in `pgbraid.conflict`.
    pub fn word(self) -> &'static str {
        match self {
            Self::SourceWins => "source-wins",
            Self::TargetWins => "target-wins",
            Self::Skip => "missing-skipped",
            Self::Insert => "missing-inserted",
        }
    }
}

/// One parameter that holds a value, or an array of one for each row.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Field {
    /// A column of the key that finds the row.
    Old(usize),
    New(usize),
    /// Whether the column at this position keeps its value.
    Keeps(usize),
}

/// Everything that determines a statement's SQL, apart from its table. With `many`, its fields are arrays.
///
/// The statement's parameters are its [fields](Self::fields) and then one more: the number of rows to find if it is for
/// `many`, or the commit LSN if it has a `resolution`.
#[derive(Debug, Clone, PartialEq, Eq, Hash)]
pub struct Shape {
    pub verb: Verb,
    pub many: bool,
    /// The columns that get new values.
    pub sets: Positions,
    /// The columns in `sets` that some rows leave unchanged. Only a rewrite has any.
    pub keeps: Positions,
    /// Whether an index may narrow a full-row lookup. That requires that no row has NULL in the index's columns.
    pub probes: bool,
    /// Only a statement for one row can resolve a conflict.
    pub resolution: Option<Resolution>,
}

impl Shape {
    /// The shape for one row, with no columns to set.
    pub(super) fn new(verb: Verb) -> Self {
        let (sets, keeps) = Default::default();
        Self { verb, many: false, sets, keeps, probes: false, resolution: None }
    }

    pub fn fields<'a>(&'a self, table: &'a Table) -> impl Iterator<Item = Field> + 'a {
        let finds = self.verb != Verb::Insert || self.resolution.is_some();
        (table.key.iter().filter(move |_| finds).map(|&at| Field::Old(at)))
            .chain(self.sets.iter().map(|&at| Field::New(at.into())))
            .chain(self.keeps.iter().map(|&at| Field::Keeps(at.into())))
    }
}
