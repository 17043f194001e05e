//! Which differences are faults.

use std::fmt;
use std::ops::{AddAssign, Index, IndexMut};

use super::diff::Difference;
use crate::text::join;

/// What replication promises for a table.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Expectation {
    /// The target has the source's rows, and no others.
    Equal,
    /// It has the source's rows, and those of other sources.
    Shared,
    /// It has the source's rows, and those whose removal is not published.
    Unpruned,
    /// Inserts or updates are not published, so any row may differ.
    Nothing,
}

impl Expectation {
    /// The promise for a table that may be shared, and whose publications may leave some kinds of change out.
    pub fn of(is_shared: bool, is_partial: bool, sends_writes: bool) -> Self {
        match (is_shared, is_partial) {
            _ if !sends_writes => Self::Nothing,
            (true, _) => Self::Shared,
            (false, true) => Self::Unpruned,
            (false, false) => Self::Equal,
        }
    }

    /// Whether such a difference is a fault.
    pub fn forbids(self, difference: Difference) -> bool {
        match self {
            Self::Equal => true,
            Self::Shared | Self::Unpruned => difference != Difference::Extra,
            Self::Nothing => false,
        }
    }

    /// Why some differences are not judged.
    pub fn excuse(self) -> Option<&'static str> {
        match self {
            Self::Equal => None,
            Self::Shared => Some("extra rows are not judged, since other sources may feed the table"),
            Self::Unpruned => Some("extra rows are not judged, since deletes or truncates are not published"),
            Self::Nothing => Some("its rows are not judged, since inserts or updates are not published"),
        }
    }

    /// The verdict on a table whose sums differ. With `is_behind`, the target may lack changes to it.
    pub fn judge(self, counts: Counts, is_behind: bool) -> Verdict {
        let is_broken = Difference::ALL.iter().any(|&kind| counts[kind] > 0 && self.forbids(kind));
        match (is_broken || self == Self::Equal, is_behind) {
            (false, _) => Verdict::Excused,
            (true, true) => Verdict::Behind,
            (true, false) => Verdict::Differs,
        }
    }
}

/// The result for one table, from best to worst.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Verdict {
    /// Both sides hold the same rows.
    Equal,
    /// They differ only as the promise allows.
    Excused,
    /// They differed, and no longer do.
    Repaired,
    /// They differ, perhaps only by changes that the target has yet to get.
    Behind,
    /// It could not be compared.
    Unknown,
    /// They differ.
    Differs,
}

impl Verdict {
    /// The word for it in a report.
    pub fn word(self) -> &'static str {
        match self {
            Self::Equal => "equal",
            Self::Excused => "excused",
            Self::Repaired => "repaired",
            Self::Behind => "behind",
            Self::Unknown => "unknown",
            Self::Differs => "differs",
        }
    }
}

/// A number of rows for each kind of difference.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub struct Counts([u64; 3]);

impl Index<Difference> for Counts {
    type Output = u64;

    fn index(&self, kind: Difference) -> &u64 {
        &self.0[kind as usize]
    }
}

impl IndexMut<Difference> for Counts {
    fn index_mut(&mut self, kind: Difference) -> &mut u64 {
        &mut self.0[kind as usize]
    }
}

impl AddAssign for Counts {
    fn add_assign(&mut self, other: Self) {
        Difference::ALL.into_iter().for_each(|kind| self[kind] += other[kind]);
    }
}

/// As in "2 extra, 1 missing". It is empty if all are zero.
impl fmt::Display for Counts {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let found = Difference::ALL.into_iter().filter(|&kind| self[kind] > 0);
        f.write_str(&join(found.map(|kind| format!("{} {}", self[kind], kind.word()))))
    }
}
