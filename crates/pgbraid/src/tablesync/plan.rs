//! Decides, under the snapshot, which tables to copy and in which loads.

use hashbrown::HashMap;
use pgbraid_core::Problem;
use pgbraid_core::relation::Use;
use pgbraid_core::tablesync::{CopyMode, Extent, Load, split};
use pgbraid_core::text::{TableName, list, table_command};

use super::TableCopy;
use super::matching::{MatchedTable, Matches};
use crate::catalog::partitions::{self, LeafTable};
use crate::pg::{Connections, Error, Result};
use crate::state::Subscription;

pub struct PlannedTable {
    pub matched: MatchedTable,
    /// The table's leaves that have pages.
    pub leaves: Vec<LeafTable>,
    pub load_count: usize,
}

impl PlannedTable {
    /// Whether a plain `COPY table TO` gives what is published. That plans no query, and so runs no code.
    pub fn is_published_whole(&self) -> bool {
        let MatchedTable { published, table, .. } = &self.matched;
        published.filter.is_none()
            && table.stored().all(|at| !published.details.generated.contains(&table.columns[at].name))
    }

    fn extents(&self) -> Vec<Extent> {
        // Reading a range of pages needs a query, which could run the owner's code. To keep such a leaf from being
        // split, count it as one page.
        let extent = |leaf: &LeafTable| match leaf.exposure.code_for(Use::Scan).next() {
            Some(_) if self.is_published_whole() => Extent { pages: 1, ..leaf.extent },
            _ => leaf.extent,
        };
        self.leaves.iter().map(extent).collect()
    }
}

/// A table with nothing to copy, and nothing to compare or clear.
pub struct EmptyTable {
    pub source: u32,
    pub target: u32,
    pub filter: Option<String>,
}

#[derive(Default)]
pub struct CopyPlan {
    pub tables: Vec<PlannedTable>,
    pub loads: Vec<Load>,
    pub empty: Vec<EmptyTable>,
    /// Tables that the snapshot can no longer read.
    pub changed: Vec<TableName>,
    /// Why some tables are left out.
    pub refusal: Option<Error>,
}

/// Matches the waiting tables. A table whose copy needs a decision by the user counts as mismatched.
pub fn match_waiting(copy: &TableCopy<'_>, both: &mut Connections<'_>, waiting: &[u32]) -> Result<Matches> {
    let Subscription { name, append, is_local_only, .. } = copy.subscription;
    let mut matches = Matches::of(copy, both, waiting, &[])?;
    let replace = |tables: &[TableName]| table_command(name, "resync", tables);
    let keep = |tables: &[TableName]| table_command(name, "resync --keep", tables);
    let cannot_merge = |names: &[TableName], cause: &str| {
        Problem::new(format!("cannot copy {} again: {cause}", list(names)))
    };
    if *append {
        // Under --append, whoever asks for a resync has deleted the earlier rows.
        for table in matches.matched.iter_mut().filter(|table| table.mode == CopyMode::Replace) {
            table.mode = CopyMode::Fresh;
        }
        matches.reject(|it| it.mode == CopyMode::Merge, |names| {
            cannot_merge(names, "the subscription was made with --append")
                .detail("The target holds this source's earlier rows, and pgbraid cannot tell them from other sources'.")
                .hint("Delete this source's rows on the target, and then run:").command(table_command(name, "resync --append", names))
                .hint("To update and add rows by their key, and delete none:").command(keep(names))
        });
    } else {
        matches.reject_occupied(name, both.target)?;
    }
    // Rows without columns cannot be told apart.
    let is_unmergeable =
        |matched: &MatchedTable| matched.mode.merges() && matched.table.stored().next().is_none();
    matches.reject(is_unmergeable, |names| {
        cannot_merge(names, "no column is sent").hint("To replace its rows:").command(replace(names))
    });
    let may_be_newer = |table: &MatchedTable| *is_local_only && table.mode == CopyMode::Merge;
    matches.reject(may_be_newer, |names| {
        let hint = "Stop the writes to the target, and let them reach the source.";
        cannot_merge(names, "under --origin none the target's rows may be newer than the source's")
            .hint(format!("{hint} Then run:"))
            .command(keep(names))
    });
    while let Some((oid, count)) =
        matches.matched.iter().find_map(|matched| Some((matched.source_oid(), matched.extra_rows?)))
    {
        matches.reject(|it| it.source_oid() == oid, |names| extra_rows_problem(name, &names[0], count));
    }
    Ok(matches)
}

pub fn extra_rows_problem(subscription: &str, table: &TableName, count: u64) -> Problem {
    let command = |words| table_command(subscription, words, [table]);
    Problem::new(format!(
        "cannot copy {table} again: the target has {count} row(s) that may exist nowhere else"
    ))
    .detail(
        "The table's publication was changed, or the table was unlogged or created again, so the \
         stream may have missed changes to it.",
    )
    .detail("The source does not publish those rows, or they are outside the earlier row filter and differ from the source's.")
    .detail("Nothing was changed.")
    .hint("To add the source's rows, overwrite those with the same key, and keep the rest:").command(command("resync --keep"))
    .hint("To delete every row, and copy the source's:").command(command("resync"))
}

impl CopyPlan {
    /// `matched` is as in [`CopyStart`](super::CopyStart).
    pub fn make(
        copy: &TableCopy<'_>,
        both: &mut Connections<'_>,
        waiting: &[u32],
        matched: &HashMap<u32, u32>,
    ) -> Result<Self> {
        let mut leaves_of = partitions::leaves_by_root(both.source, waiting)?;
        let is_empty = |oid: &u32| {
            leaves_of
                .get(oid)
                .is_none_or(|leaves| leaves.iter().all(|leaf| leaf.extent.pages == 0 && !leaf.rewritten))
        };
        let (known, others): (Vec<u32>, Vec<u32>) =
            waiting.iter().partition(|oid| matched.contains_key(*oid) && is_empty(oid));
        let empty = known
            .into_iter()
            .map(|source| EmptyTable { source, target: matched[&source], filter: None })
            .collect();
        let matches = match_waiting(copy, both, &others)?;
        let mut plan = Self { refusal: matches.error(), empty, ..Self::default() };
        for matched in matches.matched {
            let mut leaves = leaves_of.remove(&matched.source_oid()).unwrap_or_default();
            if leaves.iter().any(|leaf| leaf.rewritten) {
                plan.changed.push(matched.table.name.clone());
                continue;
            }
            leaves.retain(|leaf| leaf.extent.pages > 0);
            match leaves.is_empty() && matched.mode == CopyMode::Fresh {
                true => plan.empty.push(EmptyTable {
                    source: matched.source_oid(),
                    target: matched.table.oid,
                    filter: matched.published.filter,
                }),
                false => plan.tables.push(PlannedTable { matched, leaves, load_count: 0 }),
            }
        }
        let extents: Vec<_> = plan.tables.iter().map(PlannedTable::extents).collect();
        let is_whole = |table: usize| copy.subscription.append || plan.tables[table].matched.mode.merges();
        plan.loads = split(&extents, copy.workers, is_whole);
        for load in &plan.loads {
            plan.tables[load.table].load_count += 1;
        }
        Ok(plan)
    }
}
