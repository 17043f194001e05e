//! Decides which statements a writer keeps prepared, so that its backend's memory is bounded with any number of tables.
//!
//! Batches go through their tables in a cycle, so evicting the oldest statement would evict each one just before its
//! next use. A full cache therefore keeps what it has, and other statements are planned each time.

use hashbrown::HashSet;

/// The memory for statements and for what the backend caches about their tables.
const BUDGET_BYTES: usize = 46 << 20;
/// Statements get this much even if the tables alone use up the budget.
const LEAST_BYTES: usize = 12 << 20;
/// Estimates of a backend's memory, measured on PostgreSQL 18. A statement's parse trees and plan grow with the length
/// of its text.
const BYTES_PER_TABLE: usize = 12 << 10;
const BYTES_PER_CHARACTER: usize = 85;
const LEAST_STATEMENT_BYTES: usize = 46 << 10;
/// Once a statement for many rows has found no room, those for one row get only this part of the budget.
const LOW_SHARE: usize = 16;
/// The cache is emptied after this many misses for each statement in it, because the work may have moved to other
/// tables.
const MISSES_PER_STATEMENT: usize = 50;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Admission {
    Prepare,
    /// Deallocate all statements, and then prepare this one.
    PrepareAfterEmptying,
    RunUnprepared,
}

/// How much a statement gains from being prepared.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Need {
    /// The statement is for one row. Such statements leave room in the cache for those that do more work.
    Low,
    High,
    /// The statement must be prepared, because it can run only by its name.
    Required,
}

#[derive(Debug, Default)]
pub struct CacheBudget {
    tables: HashSet<u32>,
    statements: usize,
    bytes: usize,
    /// The part of `bytes` that is for statements with [`Need::Low`].
    low_bytes: usize,
    is_tight: bool,
    misses: usize,
}

impl CacheBudget {
    /// Takes a statement on the table with this id, which the cache lacks.
    pub fn admit(&mut self, table: u32, sql: &str, need: Need) -> Admission {
        self.tables.insert(table);
        let (bytes, mut admission) =
            (LEAST_STATEMENT_BYTES.max(BYTES_PER_CHARACTER * sql.len()), Admission::Prepare);
        let budget = BUDGET_BYTES.saturating_sub(BYTES_PER_TABLE * self.tables.len()).max(LEAST_BYTES);
        let is_past_share = self.low_bytes > budget / LOW_SHARE;
        let limit = if need == Need::Low { budget * 3 / 4 } else { budget };
        if self.statements > 0
            && (self.bytes + bytes > limit || (need == Need::Low && self.is_tight && is_past_share))
        {
            self.misses += 1;
            let pushes_out =
                need == Need::High && !std::mem::replace(&mut self.is_tight, true) && is_past_share;
            // Tables that came later may have made the budget smaller than what is cached.
            let is_over = pushes_out || self.bytes > budget + budget / 16;
            if need != Need::Required && !is_over && self.misses < MISSES_PER_STATEMENT * self.statements {
                return Admission::RunUnprepared;
            }
            self.empty();
            admission = Admission::PrepareAfterEmptying;
        }
        (self.statements, self.bytes) = (self.statements + 1, self.bytes + bytes);
        self.low_bytes += if need == Need::Low { bytes } else { 0 };
        admission
    }

    pub fn empty(&mut self) {
        (self.statements, self.bytes, self.low_bytes, self.misses) = (0, 0, 0, 0);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_cycle_over_too_many_tables_keeps_part_of_them_prepared_within_the_budget() {
        let (mut budget, mut cached, sql, mut hits) =
            (CacheBudget::default(), HashSet::new(), "x".repeat(450), 0);
        for table in (0..3000).cycle().take(30_000) {
            match cached
                .contains(&table)
                .then(|| hits += 1)
                .map_or_else(|| Some(budget.admit(table, &sql, Need::High)), |()| None)
            {
                Some(Admission::PrepareAfterEmptying) => cached = HashSet::from_iter([table]),
                Some(Admission::Prepare) => drop(cached.insert(table)),
                Some(Admission::RunUnprepared) | None => {}
            }
            assert!(
                cached.len() * LEAST_STATEMENT_BYTES + budget.tables.len() * BYTES_PER_TABLE
                    < BUDGET_BYTES * 17 / 16
            );
        }
        assert!(hits > 2000, "{hits}");
    }
}
