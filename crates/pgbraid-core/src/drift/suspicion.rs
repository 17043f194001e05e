//! The reasons to compare a table's rows, and what may be done about a difference.

use serde::{Deserialize, Serialize};

use super::changes::SchemaChange;
use crate::relation::{Table, Tolerance};
use crate::text::list;

/// It is stored in `pgbraid.member` until a comparison has found the table equal.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Suspicion {
    /// A random number that is new with each change, so that an earlier comparison cannot end the suspicion.
    pub id: u32,
    pub source: Vec<SchemaChange>,
    pub target: Vec<SchemaChange>,
    /// Set once the sides are known to differ.
    pub finding: Option<Finding>,
    /// Whether the user has accepted the differences that cannot be repaired.
    pub is_accepted: bool,
}

#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Finding {
    /// How the sides differ. It quotes no row.
    pub difference: String,
    /// What the user has to do. It is empty while pgbraid repairs the table.
    pub remedy: Vec<String>,
    /// Whether the catalogs alone show the difference. Checking for it again is then cheap.
    pub is_of_definition: bool,
}

impl Suspicion {
    /// The suspicion after more changes. The table has to be compared again.
    #[must_use]
    pub fn with(mut self, source: Vec<SchemaChange>, target: Vec<SchemaChange>) -> Self {
        self.is_accepted &= source.is_empty() && target.is_empty();
        for (known, more) in [(&mut self.source, source), (&mut self.target, target)] {
            for change in more {
                known.retain(|it| *it != change);
                known.push(change);
            }
        }
        Self { finding: None, ..self }
    }

    fn changes(&self) -> impl Iterator<Item = &SchemaChange> {
        self.source.iter().chain(&self.target)
    }

    pub fn needs_user(&self) -> bool {
        self.finding.as_ref().is_some_and(|finding| !finding.remedy.is_empty())
    }

    pub fn is_certain(&self) -> bool {
        self.changes().any(SchemaChange::is_certain)
    }

    /// What has happened, as a sentence without its full stop.
    pub fn cause(&self) -> String {
        let sides = [("source", &self.source), ("target", &self.target)].into_iter();
        let parts = sides.filter(|(_, changes)| !changes.is_empty());
        parts
            .map(|(side, changes)| format!("on the {side}, {}", list(changes)))
            .collect::<Vec<_>>()
            .join("; ")
    }

    /// Whether no row can differ, provided that the table still matches its target table. `fills_in` is
    /// [`Shape::fills_in`](super::Shape::fills_in) for the target.
    pub fn needs_no_comparison(&self, fills_in: impl Fn(&str, Option<&str>) -> bool) -> bool {
        self.changes().all(|change| match change {
            SchemaChange::ColumnAdded { name, missing } => fills_in(name, missing.as_deref()),
            other => matches!(other, SchemaChange::ColumnDropped(_)),
        })
    }

    /// How apply treats the table until it is repaired. A change on the target alone is the user's, and is no excuse.
    pub fn tolerance(&self) -> Option<Tolerance> {
        let altered_columns: Vec<_> =
            self.source.iter().filter_map(SchemaChange::columns).flatten().cloned().collect();
        // A row that seems missing after its values were altered is there, in its earlier version.
        let inserts_missing = altered_columns.is_empty() || self.source.contains(&SchemaChange::Joined);
        // The suspicion after a new column may end with no comparison, which would leave a skipped change unnoticed.
        self.source
            .iter()
            .any(|change| !matches!(change, SchemaChange::ColumnAdded { .. }))
            .then_some(Tolerance { inserts_missing, altered_columns })
    }

    /// Whether the source is known to have changed values without sending them. Otherwise a row with other values may be
    /// one that somebody has changed on the target.
    pub fn explains_changed_rows(&self) -> bool {
        self.source
            .iter()
            .any(|change| change.is_certain() || matches!(change, SchemaChange::ColumnAdded { .. }))
    }

    /// Whether the rows that only the target has are exactly the earlier versions of the rows that it lacks. That is so
    /// if the source has only altered values, by some of which rows are identified, and both sides have as many rows.
    pub fn explains_extra_rows(&self, table: &Table, extra: u64, missing: u64) -> bool {
        let Some(columns) = self.source.iter().map(SchemaChange::columns).collect::<Option<Vec<_>>>() else {
            return false;
        };
        extra == missing
            && table.own_columns.is_empty()
            && columns.into_iter().any(|it| identifies(table, it))
    }

    /// Whether some rows that only the target has may be earlier versions of rows that it lacks.
    pub fn may_have_altered_key(&self, table: &Table) -> bool {
        self.source.iter().any(|change| match change {
            SchemaChange::ColumnsAltered | SchemaChange::TypeAltered => true,
            other => other.columns().is_some_and(|columns| identifies(table, columns)),
        })
    }
}

/// Whether one of the columns is among those that identify the table's rows.
fn identifies(table: &Table, columns: &[String]) -> bool {
    table.merge_key().iter().any(|&at| columns.contains(&table.columns[at].name))
}
