//! What distinguishes one prepared statement on a table from another.

use smallvec::SmallVec;

use crate::apply::Verb;
use crate::relation::Table;

/// Ascending column positions.
pub type Positions = SmallVec<[u16; 16]>;

/// How a statement settles a conflict in place of raising an error. It records that it did.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub enum Resolution {
    /// An insert whose key exists overwrites that row.
    SourceWins,
    /// An insert whose key exists is passed over.
    TargetWins,
    /// An update or delete of a missing row is passed over.
    Skip,
    /// An update of a missing row inserts it.
    Insert,
}

impl Resolution {
    /// The word for it in `pgbraid.conflict`.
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
    /// A column's new value.
    New(usize),
    /// Whether that column keeps its value.
    Keeps(usize),
}

/// The form of a statement.
///
/// Its parameters are its [fields](Self::fields) and then one more: the number of rows to find if it
/// is for `many`, or the commit LSN if it has a `resolution`.
#[derive(Debug, Clone, PartialEq, Eq, Hash)]
pub struct Shape {
    /// What it does.
    pub verb: Verb,
    /// Whether its fields are arrays.
    pub many: bool,
    /// The columns that it is given new values for.
    pub sets: Positions,
    /// Those of them that some rows leave unchanged. Only a rewrite has any.
    pub keeps: Positions,
    /// Whether an index may narrow a search by image: no row has NULL in its columns.
    pub probes: bool,
    /// Only a statement for one row has one.
    pub resolution: Option<Resolution>,
}

impl Shape {
    /// Its fields, in the order of its parameters.
    pub fn fields<'a>(&'a self, table: &'a Table) -> impl Iterator<Item = Field> + 'a {
        let finds = self.verb != Verb::Insert || self.resolution.is_some();
        (table.key.iter().filter(move |_| finds).map(|&at| Field::Old(at)))
            .chain(self.sets.iter().map(|&at| Field::New(at.into())))
            .chain(self.keeps.iter().map(|&at| Field::Keeps(at.into())))
    }
}
