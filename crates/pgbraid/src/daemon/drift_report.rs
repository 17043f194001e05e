//! Passes on what a look has found: to `status` and the metrics, to the log, and to the drift monitor.

use pgbraid_core::Problem;
use pgbraid_core::tablesync::{SubscriptionRel, SyncState};

use crate::apply::SharedState;
use crate::drift;
use crate::state::Subscription;
use crate::state::status::Drift;
use crate::tablesync::refresh::PublicationRefresh;

/// One look warns of at most this many tables.
const MOST_WARNINGS: usize = 10;

/// Whether the drift monitor can compare the table now, if it has a suspicion.
pub fn is_comparable(rel: &SubscriptionRel) -> bool {
    rel.stage == SyncState::Ready
        && rel.left.is_none()
        && rel.resync.is_none()
        && !rel.table.entries.is_empty()
}

/// Whether the table has a suspicion that pgbraid can still end by itself.
pub fn awaits_comparison(rel: &SubscriptionRel) -> bool {
    is_comparable(rel) && rel.suspicion.as_ref().is_some_and(|suspicion| !suspicion.needs_user())
}

/// Whether the drift monitor examines the table after each look.
pub fn is_examined(rel: &SubscriptionRel) -> bool {
    let finding = rel.suspicion.as_ref().and_then(|suspicion| suspicion.finding.as_ref());
    awaits_comparison(rel) || (is_comparable(rel) && finding.is_some_and(|finding| finding.is_of_definition))
}

/// `found` is the drift that the catalogs show.
pub fn publish(
    shared: &SharedState,
    subscription: &Subscription,
    refresh: &PublicationRefresh,
    found: Vec<Drift>,
) {
    let mut all = drift::with_rows(subscription, &refresh.rels, found);
    all.extend(refresh.mismatched.iter().map(|table| {
        let detail = "The table is newly published. Its first change will block replication.";
        Drift::new(&table.name, &table.problem.clone().detail(detail))
    }));
    let earlier = std::mem::replace(&mut shared.stats().drift, all.clone());
    let news = all.iter().filter(|drift| !drift.repairing && !earlier.contains(drift));
    news.map(Drift::problem).take(MOST_WARNINGS).for_each(|problem: Problem| tracing::warn!("{problem}"));

    let mut suspects = shared.suspects();
    suspects.is_comparison_due |= !subscription.schema_pending && refresh.rels.iter().any(is_examined);
    // `verify` ends suspicions too.
    if refresh.rels.iter().all(|rel| rel.suspicion.is_none()) {
        suspects.decided.raise();
    }
}
