//! Decides, under the snapshot, what there is to copy.

use hashbrown::{HashMap, HashSet};
use pgbraid_core::Problem;
use pgbraid_core::problem::list;
use pgbraid_core::split::{Load, split};
use pgbraid_core::sql::TableName;

use super::fit::{Fit, Fitting};
use crate::context::{Both, Context};
use crate::error::{Error, Kind, Result};
use crate::source::layout::{self, Leaf};
use crate::target::members;

pub struct Planned {
    pub fit: Fit,
    /// Its leaves that have pages.
    pub leaves: Vec<Leaf>,
    /// Whether the target's rows must go first.
    pub is_dirty: bool,
    pub loads: usize,
}

impl Planned {
    pub fn bytes(&self) -> u64 {
        self.leaves.iter().map(|leaf| leaf.extent.bytes).sum()
    }
}

pub struct Plan {
    pub tables: Vec<Planned>,
    pub loads: Vec<Load>,
    /// The source OIDs of tables with nothing to copy and nothing to clear.
    pub empty: Vec<u32>,
    /// Tables that the snapshot can no longer read.
    pub changed: Vec<TableName>,
    /// Why some tables are left out.
    pub refusal: Option<Error>,
}

/// The waiting tables, and the source OIDs of those that are dirty.
pub fn fit_waiting(
    context: &Context,
    both: &mut Both<'_>,
    waiting: &[u32],
) -> Result<(Fitting, HashSet<u32>)> {
    let members = members::load(both.target, context.name())?;
    let dirty: HashSet<u32> =
        members.iter().filter(|member| member.dirty).map(|member| member.table.oid).collect();
    let mut fitting = Fitting::of(context, both, waiting)?;
    let is_dirty = |fit: &Fit| dirty.contains(&fit.source_oid());
    if context.subscription.append {
        fitting.reject(is_dirty, |names| {
            Problem::new(format!("cannot copy {} again: the subscription was made with --append", list(names)))
                .detail("The target holds this source's earlier rows, and pgbraid cannot tell them from other sources'.")
                .hint("Delete this source's rows on the target, then run pgbraid resync --append for these tables.")
        });
    } else {
        fitting.reject_occupied(both.target, |fit| !is_dirty(fit))?;
    }
    Ok((fitting, dirty))
}

impl Plan {
    pub fn make(context: &Context, both: &mut Both<'_>, waiting: &[u32]) -> Result<Self> {
        let (fitting, dirty) = fit_waiting(context, both, waiting)?;
        let mut leaves_of: HashMap<u32, Vec<Leaf>> = HashMap::new();
        for leaf in layout::leaves(both.source, &fitting.fit.iter().map(Fit::source_oid).collect::<Vec<_>>())?
        {
            leaves_of.entry(leaf.root).or_default().push(leaf);
        }
        let refusal = fitting.error(Kind::Blocked);
        let mut plan =
            Self { tables: Vec::new(), loads: Vec::new(), empty: Vec::new(), changed: Vec::new(), refusal };
        for fit in fitting.fit {
            let oid = fit.source_oid();
            let mut leaves = leaves_of.remove(&oid).unwrap_or_default();
            if leaves.iter().any(|leaf| leaf.rewritten) {
                plan.changed.push(fit.table.name.clone());
                continue;
            }
            leaves.retain(|leaf| leaf.extent.pages > 0);
            match (leaves.is_empty(), dirty.contains(&oid)) {
                (true, false) => plan.empty.push(oid),
                (_, is_dirty) => plan.tables.push(Planned { fit, leaves, is_dirty, loads: 0 }),
            }
        }
        let extents: Vec<_> =
            plan.tables.iter().map(|table| table.leaves.iter().map(|leaf| leaf.extent).collect()).collect();
        plan.loads = split(&extents, context.options.copy_workers, context.subscription.append);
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
