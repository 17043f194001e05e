//! Decides which differences are faults.

use std::fmt;
use std::ops::{AddAssign, Index, IndexMut};

use super::diff::Difference;
use crate::text::join;

/// What the target's table should hold.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Expectation {
    /// The target has the source's rows, and no others.
    Equal,
    /// The target has the source's rows, and rows from other sources.
    Shared,
    /// The target has the source's rows, and rows whose delete or truncate was not published.
    KeepsDeleted,
    /// The target has the source's rows, and others that the user has accepted.
    Accepted,
    /// Inserts or updates are not published, so any row may differ.
    Nothing,
}

impl Expectation {
    /// `is_partial`: some kind of change is not published. `sends_writes`: inserts and updates are published.
    pub fn of(is_shared: bool, is_partial: bool, sends_writes: bool) -> Self {
        match (is_shared, is_partial) {
            _ if !sends_writes => Self::Nothing,
            (true, _) => Self::Shared,
            (false, true) => Self::KeepsDeleted,
            (false, false) => Self::Equal,
        }
    }

    /// The same, for a table whose extra rows the user has accepted.
    #[must_use]
    pub fn accepting(self) -> Self {
        if self == Self::Equal { Self::Accepted } else { self }
    }

    /// Whether such a difference is a fault.
    pub fn forbids(self, difference: Difference) -> bool {
        match self {
            Self::Equal => true,
            Self::Shared | Self::KeepsDeleted | Self::Accepted => difference != Difference::Extra,
            Self::Nothing => false,
        }
    }

    /// Why some differences are not judged.
    pub fn excuse(self) -> Option<&'static str> {
        match self {
            Self::Equal => None,
            Self::Shared => Some("extra rows are ignored, because other sources may write to the table"),
            Self::KeepsDeleted => {
                Some("extra rows are ignored, because deletes or truncates are not published")
            }
            Self::Accepted => Some("extra rows are ignored, because they were accepted with pgbraid accept"),
            Self::Nothing => Some("differences are ignored, because inserts or updates are not published"),
        }
    }

    /// The verdict on a table whose sums differ. `is_behind` says that the target may lack changes to the table.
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
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord, serde::Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Verdict {
    Equal,
    /// The sides differ only as the [`Expectation`] allows.
    Excused,
    Repaired,
    /// The sides differ, perhaps only by changes that are not applied yet.
    Behind,
    /// The table could not be compared.
    #[default]
    Unknown,
    Differs,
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

/// Writes "2 extra, 1 missing", for example, or nothing if all counts are zero.
impl fmt::Display for Counts {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let found = Difference::ALL.into_iter().filter(|&kind| self[kind] > 0);
        f.write_str(&join(found.map(|kind| format!("{} {}", self[kind], kind.word()))))
    }
}
