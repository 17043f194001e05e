//! Decides what a comparison means for a table that is suspected of drift.

use super::{Counts, Difference, Expectation, Verdict};
use crate::drift::Suspicion;
use crate::relation::{OnConflict, Table};

/// Whether pgbraid repairs these differences without being asked. It does so only for a change on the source, and only
/// if nothing shows that the target has rows of its own.
pub fn repairs_unasked(
    suspicion: &Suspicion,
    table: &Table,
    expectation: Expectation,
    counts: Counts,
) -> bool {
    let [extra, changed, missing] =
        [Difference::Extra, Difference::Changed, Difference::Missing].map(|it| counts[it]);
    let may_overwrite = suspicion.explains_changed_rows()
        && !suspicion.is_accepted
        && table.on_conflict != OnConflict::TargetWins;
    !suspicion.source.is_empty()
        && (changed == 0 || may_overwrite)
        && match expectation {
            Expectation::Equal => {
                extra == 0 || (may_overwrite && suspicion.explains_extra_rows(table, extra, missing))
            }
            // The repair leaves the extra rows alone, so it could add a row beside its earlier version.
            _ if extra > 0
                && missing > 0
                && suspicion.may_have_altered_key(table)
                && !suspicion.is_accepted =>
            {
                false
            }
            Expectation::KeepsDeleted | Expectation::Accepted => true,
            // A row with the same key may be another source's.
            Expectation::Shared => changed == 0,
            Expectation::Nothing => false,
        }
}

/// Whether the result of a comparison ends the suspicion. There is no expectation if the rows could not be read.
pub fn ends_suspicion(suspicion: &Suspicion, verdict: Verdict, expectation: Option<Expectation>) -> bool {
    match (verdict, expectation) {
        (Verdict::Equal | Verdict::Repaired, _) => true,
        // Any row may differ in such a table, so the comparison cannot tell whether the change has added to that.
        (Verdict::Excused, Some(Expectation::Nothing)) => suspicion.is_accepted || !suspicion.is_certain(),
        (Verdict::Excused, _) => true,
        (Verdict::Differs, Some(_)) => suspicion.is_accepted,
        _ => false,
    }
}
