//! Compares the subscription's tables with its publications, and records the difference.

use hashbrown::{HashMap, HashSet};
use pgbraid_core::tablesync::{
    Admission, CopyMode, Published, RefreshPlan, SubscriptionRel, SyncState, compare,
};
use pgbraid_core::text::{NAMED, list, printable};
use pgbraid_core::{Lsn, Problem};
use pgbraid_pq::Interrupt;

use super::matching::{Matches, MismatchedTable};
use super::{TableCopy, in_stream};
use crate::catalog::{candidates, places, publication};
use crate::drift::{self, Baseline};
use crate::pg::{Connections, Db, Kind, Result, sqlstate};

use crate::source::{continuity, own_publication, server, slot};
use crate::state::status::Drift;
use crate::state::{self, Phase, SlotKind, Subscription, ownership, rels, stamped};

pub struct PublicationRefresh {
    pub rels: Vec<SubscriptionRel>,
    /// What has to change in the state. The mismatched tables are left out.
    pub changes: RefreshPlan,
    /// Published tables that the target cannot take, and that are not subscribed for that reason.
    pub mismatched: Vec<MismatchedTable>,
    /// Newly published tables that are left for a later refresh. Either they are locked, or they replace a dropped
    /// table whose last changes are still to be applied.
    pub deferred: Vec<u32>,
    /// The publications were read after the source had reached this LSN.
    pub refreshed_at: Lsn,
    /// For a link of a group, the LSN at which each new table's changes start. Such a table needs no copy.
    starts: HashMap<u32, Lsn>,
    /// The new tables that join [`in_stream`]. They are not among the `changes`.
    joining_in_stream: Vec<Published>,
}

impl PublicationRefresh {
    pub fn compute(copy: &TableCopy<'_>, both: &mut Connections<'_>, is_synchronous: bool) -> Result<Self> {
        let refreshed_at = server::current_lsn(both.source)?;
        let published = publication::tables(both.source, &copy.subscription.publications)?;
        Ok(Self { refreshed_at, ..Self::of(copy, both, &published, is_synchronous)? })
    }

    /// Like [`Self::compute`], for tables that were read at no known LSN.
    pub fn of(
        copy: &TableCopy<'_>,
        both: &mut Connections<'_>,
        published: &[Published],
        is_synchronous: bool,
    ) -> Result<Self> {
        let (subscription, refreshed_at) = (copy.subscription, Lsn(u64::MAX));
        // Without its publication every table would seem to have left.
        continuity::require_publications(both.source, subscription)?;
        let mut rels = rels::load(both.target, copy.name())?;
        // In a group, keep the table's state: it is the only record that the other node still has the rows which this
        // node has dropped.
        rels.iter_mut().for_each(|rel| rel.is_target_replaced &= subscription.peer.is_none());
        let mut changes = compare(&rels, published, subscription.progress.unwrap_or_default());
        let stamped = subscription.peer.as_ref().map(|_| stamped::all(both.source)).transpose()?;
        // A link never copies. A table starts again, empty, when the source has taken it into the group again.
        if stamped.is_some() {
            let is_published = |name: &&_| published.iter().any(|table| table.name == **name);
            if let Some(name) = stamped::rekeyed(both.target)?.iter().find(is_published) {
                return Err(Kind::Blocked.because(stamped::rekeyed_problem("the target", name)));
            }
            changes.gone.extend(changes.again.iter().map(|again| again.table.oid));
            let tables = changes.new.drain(..).chain(changes.again.drain(..));
            changes.new = tables.map(|new| Admission::fresh(new.table)).collect();
        }
        // A table that keeps getting changes until its merge (see `keeps_following`) must move from the apply slot
        // straight to a new tablesync slot. So it waits until a running tablesync has ended.
        let is_joining =
            subscription.tablesync_progress.is_some() || rels.iter().any(|rel| rel.stage != SyncState::Ready);
        let waits = |again: &mut Admission| is_joining && keeps_following(subscription, &rels, again);
        changes.postponed.extend(changes.again.extract_if(.., waits).map(|again| again.table));
        if stamped.is_none() {
            keep_expected_back(both.source, subscription, &rels, &mut changes)?;
        }
        let mut joining_in_stream = Vec::new();
        for new in changes.new.iter().filter(|new| is_synchronous && new.mode == CopyMode::Fresh) {
            if in_stream::is_possible(both.target, subscription, &rels, &new.table.name)? {
                joining_in_stream.push(new.table.clone());
            }
        }
        changes.new.retain(|new| !joining_in_stream.contains(&new.table));

        // Check only first copies. A table that was dropped and created again stays subscribed even if it mismatches,
        // because only its state records its target table.

        let new_tables: Vec<u32> =
            changes.new.iter().filter(|new| new.mode == CopyMode::Fresh).map(|new| new.table.oid).collect();
        let mut matches = Ok(Matches::default());
        if !new_tables.is_empty() {
            // Wait only briefly for locks: no stream runs meanwhile, and a lock's holder may be a synchronous commit
            // that waits for one.
            both.source.set(&[("lock_timeout", "500ms")])?;
            matches = Matches::of(copy, both, &new_tables, &changes.gone);
            both.source.set(&[("lock_timeout", "0")])?;
        }
        let (mut mismatched, mut deferred) = match matches {
            Err(error) if error.has_code(sqlstate::LOCK_NOT_AVAILABLE) => (Vec::new(), new_tables),
            outcome => (outcome?.mismatched, Vec::new()),
        };
        mismatched.iter_mut().take(NAMED).for_each(|table| table.improve_hint(both, None));
        let mut starts = HashMap::new();
        for (table, stamped) in changes.new.iter().filter_map(|new| Some((&new.table, stamped.as_ref()?))) {
            match stamped.get(&table.oid).filter(|stamped| stamped.covers(table)) {
                Some(stamped) => drop(starts.insert(table.oid, stamped.since)),
                None if mismatched.iter().any(|known| known.source_oid == table.oid) => {}
                None => mismatched.push(unstamped(table)),
            }
        }
        let refused: HashSet<u32> =
            mismatched.iter().map(|table| table.source_oid).chain(deferred.iter().copied()).collect();
        changes.new.retain(|new| !refused.contains(&new.table.oid));
        let is_subscribed = |table: &Published| rels.iter().any(|rel| rel.table.oid == table.oid);
        let postponed = std::mem::take(&mut changes.postponed);
        deferred.extend(postponed.iter().filter(|table| !is_subscribed(table)).map(|table| table.oid));
        Ok(Self { rels, changes, mismatched, deferred, refreshed_at, starts, joining_in_stream })
    }

    pub fn has_changes(&self) -> bool {
        self.changes != RefreshPlan::default() || !self.joining_in_stream.is_empty()
    }

    /// Whether the table is published, or was a moment ago.
    pub fn knows(&self, oid: u32) -> bool {
        self.rels.iter().any(|rel| rel.table.oid == oid)
            || self.deferred.contains(&oid)
            || self.mismatched_oids().contains(&oid)
    }

    pub fn mismatched_oids(&self) -> Vec<u32> {
        self.mismatched.iter().map(|table| table.source_oid).collect()
    }

    /// Whether the changes remove or restart a table that a tablesync may be working on.
    pub fn disturbs_tablesync(&self) -> bool {
        let again = self.changes.again.iter().map(|again| again.table.oid);
        let gone: HashSet<u32> = again.chain(self.changes.gone.iter().copied()).collect();
        self.rels.iter().any(|rel| rel.stage != SyncState::Ready && gone.contains(&rel.table.oid))
    }

    pub fn record(
        &mut self,
        copy: &TableCopy<'_>,
        both: &mut Connections<'_>,
        interrupt: &Interrupt,
    ) -> Result<()> {
        if !self.has_changes() {
            return Ok(());
        }
        let RefreshPlan { new, again, refreshed, leaving, gone, .. } = std::mem::take(&mut self.changes);
        let following = again.iter().filter(|again| keeps_following(copy.subscription, &self.rels, again));
        let following: Vec<u32> = following.map(|again| again.table.oid).collect();
        let tablesync_start =
            if following.is_empty() { None } else { Some(fork_tablesync_slot(copy, both, interrupt)?) };
        let (fresh, copied_again): (Vec<_>, Vec<_>) =
            new.into_iter().chain(again).partition(|it| it.mode == CopyMode::Fresh);
        let joining = std::mem::take(&mut self.joining_in_stream);
        let admitted = fresh.iter().chain(&copied_again).map(|admission| &admission.table);
        let baseline = Baseline::read(both.source, copy.subscription, admitted.chain(&joining))?;
        let (name, left_at) = (copy.name(), server::current_lsn(both.source)?);
        both.target.transaction(|db| {
            ownership::assert_owner(db, copy.subscription)?;
            rels::remove(db, name, &gone)?;
            rels::mark_left(db, name, &leaving, left_at)?;
            rels::refresh(db, name, &refreshed)?;
            rels::admit(db, name, &fresh)?;
            for Admission { table, .. } in &fresh {
                if let Some(&start) = self.starts.get(&table.oid) {
                    rels::admit_copied(db, name, std::slice::from_ref(table), start)?;
                }
            }
            rels::admit(db, name, &copied_again)?;
            in_stream::admit(db, copy.subscription, &joining)?;
            baseline.store(db, name)?;
            let Some(start) = tablesync_start else { return Ok(()) };
            for rel in self.rels.iter().filter(|rel| following.contains(&rel.table.oid)) {
                rels::follow_until_copied(db, name, &[rel.table.oid], start.max(rel.start))?;
            }
            state::insert_progress(db, name, SlotKind::TableSync, start)
        })?;
        let left = self.rels.iter().map(|rel| &rel.table).filter(|table| leaving.contains(&table.oid));
        let news = [
            ("newly published", fresh.iter().map(|it| &it.table).chain(&joining).collect()),
            ("to be copied again", copied_again.iter().map(|it| &it.table).collect()),
            ("no longer published", left.collect::<Vec<_>>()),
        ];
        for (what, tables) in news.into_iter().filter(|(_, tables)| !tables.is_empty()) {
            tracing::info!("{what}: {}", printable(&list(tables.iter().map(|table| &table.name))));
        }
        self.rels = rels::load(both.target, name)?;
        Ok(())
    }
}

/// Keeps in the state the tables that are likely to be published again. They are then reported meanwhile, and merged
/// into their target tables when they return.
fn keep_expected_back(
    source: &mut Db,
    subscription: &Subscription,
    rels: &[SubscriptionRel],
    changes: &mut RefreshPlan,
) -> Result<()> {
    let is_replaced = |rel: &SubscriptionRel| changes.new.iter().any(|new| new.table.name == rel.table.name);
    let gone = rels.iter().filter(|rel| {
        rel.stage == SyncState::Ready && changes.gone.contains(&rel.table.oid) && !is_replaced(rel)
    });
    let all: Vec<u32> = gone.clone().map(|rel| rel.table.oid).collect();
    let mut unwanted = HashSet::new();
    if let Some(selection) = own_publication::selection_of(subscription).filter(|_| !all.is_empty()) {
        unwanted.extend(candidates::all(source, "")?.iter().filter(|it| !selection.has(it)).map(|it| it.oid));
    }
    let awaited: Vec<u32> = gone
        .filter(|rel| subscription.own_publication || rel.table.entries.is_empty())
        .filter(|rel| !unwanted.contains(&rel.table.oid))
        .map(|rel| rel.table.oid)
        .collect();
    let kept = if all.is_empty() { all } else { places::expected_back(source, &all, &awaited)? };
    changes.gone.retain(|oid| !kept.contains(oid));
    Ok(())
}

/// Whether a table that is copied again keeps getting its changes until its merge.
///
/// That matters if deletes are not published: a row that the source inserts and deletes meanwhile is in no snapshot.
fn keeps_following(subscription: &Subscription, rels: &[SubscriptionRel], again: &Admission) -> bool {
    let was_partial = |rel: &SubscriptionRel| rel.table.oid == again.table.oid && rel.table.is_partial();
    // A prepared transaction would reach the table through both slots.
    let is_plain = subscription.phase == Phase::Following
        && subscription.two_phase_at.is_none()
        && subscription.out_of_order_end.is_none();
    is_plain && again.mode == CopyMode::Merge && again.table.is_partial() && rels.iter().any(was_partial)
}

/// Creates the tablesync slot as a copy of the apply slot, and returns the LSN from which to apply it.
fn fork_tablesync_slot(
    copy: &TableCopy<'_>,
    both: &mut Connections<'_>,
    interrupt: &Interrupt,
) -> Result<Lsn> {
    let (subscription, tablesync_slot) = (copy.subscription, copy.subscription.slot_of(SlotKind::TableSync));
    let epoch = ownership::claim(both.target, subscription, SlotKind::Apply)?;
    slot::remove(both.source, &tablesync_slot, interrupt)?;
    slot::copy(both.source, &subscription.slot, &tablesync_slot)?;
    let confirmed = continuity::require_slot(both.source, subscription, &tablesync_slot, epoch.allowed)?;
    Ok(epoch.lsn.max(confirmed))
}

fn unstamped(table: &Published) -> MismatchedTable {
    let problem =
        Problem::new(format!("{} has not been added to the group on the node that writes it", table.name))
            .hint("Adding a table takes a few seconds. If it takes longer, this says why:")
            .command("group check");
    MismatchedTable { source_oid: table.oid, name: table.name.clone(), cause: None, problem }
}

/// Adds new matching tables to the subscription's own publication. Returns those that it cannot add.
pub fn extend_publication(subscription: &Subscription, source: &mut Db) -> Result<Vec<Drift>> {
    let Some(selection) = own_publication::selection_of(subscription) else { return Ok(Vec::new()) };
    let additions = own_publication::additions(source, &subscription.name, &selection)?;
    let mut left_out = drift::unpublished(subscription, &additions);
    // Each table is added by itself, so that one which is locked or has another owner does not hold up the others.
    for table in &additions.tables {
        match own_publication::add(source, &subscription.name, std::slice::from_ref(table)) {
            Err(error) if error.code.is_some() && error.kind != Kind::Interrupted => {
                let repairing = error.kind == Kind::Transient;
                let hint = if repairing { "pgbraid tries again." } else { "" };
                left_out.push(Drift { repairing, ..Drift::new(&table.name, &error.problem.hint(hint)) })
            }
            outcome => outcome?,
        }
    }
    Ok(left_out)
}
