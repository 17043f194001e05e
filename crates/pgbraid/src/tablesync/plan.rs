//! Decides, under the snapshot, what there is to copy.

use hashbrown::HashMap;
use pgbraid_core::Problem;
use pgbraid_core::relation::Use;
use pgbraid_core::tablesync::{CopyMode, Extent, Load, split};
use pgbraid_core::text::{TableName, list};

use super::TableCopy;
use super::matching::{MatchedTable, Matches, resync_command};
use crate::catalog::published::{self, Leaf};
use crate::pg::{Connections, Error, Kind, Result};
use crate::state::Subscription;

pub struct Planned {
    pub fit: MatchedTable,
    /// Its leaves that have pages.
    pub leaves: Vec<Leaf>,
    pub loads: usize,
}

impl Planned {
    pub fn bytes(&self) -> u64 {
        self.leaves.iter().map(|leaf| leaf.extent.bytes).sum()
    }

    /// Whether a plain `COPY table TO` gives what is published. That plans no query, and so runs no code.
    pub fn is_published_whole(&self) -> bool {
        let MatchedTable { layout, table, .. } = &self.fit;
        layout.filter.is_none()
            && table.stored().all(|at| !layout.details.generated.contains(&table.columns[at].name))
    }

    fn extents(&self) -> Vec<Extent> {
        // A range of pages takes a query. A leaf that counts as one page is never split.
        let is_indivisible =
            |leaf: &Leaf| self.is_published_whole() && leaf.exposure.code_for(Use::Scan).next().is_some();
        self.leaves
            .iter()
            .map(|leaf| if is_indivisible(leaf) { Extent { pages: 1, ..leaf.extent } } else { leaf.extent })
            .collect()
    }
}

pub struct Plan {
    pub tables: Vec<Planned>,
    pub loads: Vec<Load>,
    /// The tables with nothing to copy and nothing to compare or clear.
    pub empty: Vec<MatchedTable>,
    /// Tables that the snapshot can no longer read.
    pub changed: Vec<TableName>,
    /// Why some tables are left out.
    pub refusal: Option<Error>,
}

/// The tables with a copy due, without those whose copy needs a decision of the user's.
pub fn fit_waiting(copy: &TableCopy<'_>, both: &mut Connections<'_>, waiting: &[u32]) -> Result<Matches> {
    let Subscription { name, append, is_local_only, .. } = copy.subscription;
    let mut fitting = Matches::of(copy, both, waiting)?;
    let (replace, keep) = (
        |table: &[TableName]| resync_command(name, "", table),
        |table: &[TableName]| resync_command(name, "--keep", table),
    );
    let cannot_merge = |names: &[TableName], cause: &str| {
        Problem::new(format!("cannot copy {} again: {cause}", list(names)))
    };
    if *append {
        // Under --append, whoever asks for a resync has deleted the earlier rows.
        fitting
            .fit
            .iter_mut()
            .filter(|fit| fit.mode == CopyMode::Replace)
            .for_each(|fit| fit.mode = CopyMode::Fresh);
        fitting.reject(|fit| fit.mode == CopyMode::Merge, |names| {
            cannot_merge(names, "the subscription was made with --append")
                .detail("The target holds this source's earlier rows, and pgbraid cannot tell them from other sources'.")
                .hint("Delete this source's rows on the target, then run pgbraid resync --append for these tables.")
                .hint(format!("To update and add rows by their key, and delete none: {}", keep(names)))
        });
    } else {
        fitting.reject_occupied(name, both.target)?;
    }
    // Rows of no columns cannot be told apart.
    let is_unmergeable = |fit: &MatchedTable| fit.mode.merges() && fit.table.stored().next().is_none();
    fitting.reject(is_unmergeable, |names| {
        cannot_merge(names, "no column is sent").hint(format!("To replace its rows: {}", replace(names)))
    });
    fitting.reject(
        |fit| *is_local_only && fit.mode == CopyMode::Merge,
        |names| {
            cannot_merge(names, "under --origin none the target's rows may be newer than the source's").hint(
                format!(
                    "Stop the writes to the target, and let them reach the source. Then run: {}",
                    keep(names)
                ),
            )
        },
    );
    while let Some((oid, count)) =
        fitting.fit.iter().find_map(|fit| Some((fit.source_oid(), fit.extra_rows?)))
    {
        fitting.reject(|fit| fit.source_oid() == oid, |names| extra_rows_problem(name, &names[0], count));
    }
    Ok(fitting)
}

pub fn extra_rows_problem(subscription: &str, table: &TableName, count: u64) -> Problem {
    let command = |flag| resync_command(subscription, flag, std::slice::from_ref(table));
    Problem::new(format!(
        "cannot copy {table} again: the target has {count} row(s) that the source does not publish"
    ))
    .detail(
        "Its publication was changed or it was created anew, so the stream may have missed changes to it.",
    )
    .detail("The source may have deleted those rows, or they may exist nowhere else. Nothing was changed.")
    .hint(format!("To keep them, and update and add the source's rows: {}", command("--keep")))
    .hint(format!("To delete every row, and copy the source's: {}", command("")))
}

impl Plan {
    pub fn make(copy: &TableCopy<'_>, both: &mut Connections<'_>, waiting: &[u32]) -> Result<Self> {
        let fitting = fit_waiting(copy, both, waiting)?;
        let mut leaves_of: HashMap<u32, Vec<Leaf>> = HashMap::new();
        for leaf in published::leaves(
            both.source,
            &fitting.fit.iter().map(MatchedTable::source_oid).collect::<Vec<_>>(),
        )? {
            leaves_of.entry(leaf.root).or_default().push(leaf);
        }
        let refusal = fitting.error(Kind::Blocked);
        let mut plan =
            Self { tables: Vec::new(), loads: Vec::new(), empty: Vec::new(), changed: Vec::new(), refusal };
        for fit in fitting.fit {
            let mut leaves = leaves_of.remove(&fit.source_oid()).unwrap_or_default();
            if leaves.iter().any(|leaf| leaf.rewritten) {
                plan.changed.push(fit.table.name.clone());
                continue;
            }
            leaves.retain(|leaf| leaf.extent.pages > 0);
            match leaves.is_empty() && fit.mode == CopyMode::Fresh {
                true => plan.empty.push(fit),
                false => plan.tables.push(Planned { fit, leaves, loads: 0 }),
            }
        }
        let extents: Vec<_> = plan.tables.iter().map(Planned::extents).collect();
        let is_whole = |table: usize| copy.subscription.append || plan.tables[table].fit.mode.merges();
        plan.loads = split(&extents, copy.workers, is_whole);
        for load in &plan.loads {
            plan.tables[load.table].loads += 1;
        }
        Ok(plan)
    }

    /// The tables that take more than one transaction.
    pub fn split(&self) -> impl Iterator<Item = &Planned> {
        self.tables.iter().filter(|table| table.loads > 1)
    }
}
