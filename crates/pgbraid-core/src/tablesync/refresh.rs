//! Compares the subscription's tables with its publications, like `ALTER SUBSCRIPTION ... REFRESH PUBLICATION`.
//!
//! The stream says nothing when a table is added to a publication or removed. A table that was removed and added again
//! has missed changes. So the state records the catalog rows that publish each table, and if none of them is left, the
//! table is copied again. It is also copied again when the publications begin to send more of its rows or changes.
//!
//! Such a copy is a merge. A row that the source has deleted meanwhile looks the same as a row that exists only on the
//! target, so rows are deleted only if the user asks for that.

use hashbrown::{HashMap, HashSet};
use serde::Deserialize;

use crate::Lsn;
use crate::apply::TableFilter;
use crate::drift::Suspicion;
use crate::relation::Coverage;
use crate::text::TableName;

/// A table that the publications hold now.
#[derive(Debug, Clone, PartialEq, Eq, Deserialize)]
pub struct Published {
    pub oid: u32,
    pub name: TableName,
    /// The OIDs of the catalog rows that publish the table. There are none for a table that is known only from the
    /// stream, because the commit that publishes it is waiting for pgbraid as its synchronous standby.
    pub entries: Vec<u32>,
    /// What the publications send: each item is a word such as `insert` or `columns`, followed by the row filter's hash
    /// or the column list if there is one. It is empty for a table whose state was migrated from an earlier version.
    pub sends: Vec<String>,
    pub coverage: Coverage,
}

impl Published {
    /// Whether the publications send something now that they did not send `before`.
    fn is_wider_than(&self, before: &Self) -> bool {
        let was_sent =
            |item: &String| before.sends.iter().any(|old| old == item || item.split(' ').next() == Some(old));
        !before.sends.is_empty() && !self.sends.iter().all(was_sent)
    }

    pub fn has_column_list(&self) -> bool {
        self.sends.iter().any(|item| item.starts_with("columns "))
    }

    /// Whether the publications leave out some kind of change, as for an archive that gets no deletes.
    pub fn is_partial(&self) -> bool {
        self.coverage != Coverage::Whole
    }
}

/// The state of a subscribed table, like `pg_subscription_rel.srsubstate`.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum SyncState {
    /// The table has to be copied.
    Waiting,
    /// The table gets its changes from the tablesync slot, until that has caught up.
    Joining,
    /// The table gets its changes from the apply slot.
    Ready,
}

impl SyncState {
    pub fn word(self) -> &'static str {
        match self {
            Self::Waiting => "waiting",
            Self::Joining => "joining",
            Self::Ready => "ready",
        }
    }
}

/// What a copy does with the rows that the target's table holds.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum CopyMode {
    /// The table must be empty, unless the subscription has `--append`.
    Fresh,
    /// Update and add the source's rows. If the target has other rows too, wait for the user to decide.
    Merge,
    /// Like `Merge`, but the user has chosen to keep the other rows.
    Keep,
    /// The user has chosen to delete all rows first.
    Replace,
}

/// How the rows of a target's table differ from the source's, by key.
#[derive(Debug, Clone, Copy)]
pub struct Differences {
    /// The rows that only the target has.
    pub extra: u64,
    /// The rows that only the source has.
    pub missing: u64,
    /// The rows that both have, with different values.
    pub changed: u64,
    /// Those of the changed rows that a merge would overwrite, although the last copy's row filter leaves them out.
    pub foreign: u64,
}

impl CopyMode {
    pub fn word(self) -> &'static str {
        match self {
            Self::Fresh => "fresh",
            Self::Merge => "merge",
            Self::Keep => "keep",
            Self::Replace => "replace",
        }
    }

    pub fn merges(self) -> bool {
        matches!(self, Self::Merge | Self::Keep)
    }

    /// The number of rows that the user must decide about before a merge. An archive, which gets no deletes, is meant
    /// to have extra rows. But without a key, a missing row may be an updated version of an extra row.
    pub fn undecided_rows(self, rows: Differences, is_archive: bool, has_key: bool) -> u64 {
        match self {
            Self::Keep => 0,
            _ if is_archive && (has_key || rows.missing == 0) => rows.foreign,
            _ => rows.extra + rows.foreign,
        }
    }
}

/// A subscribed table. This is a row of `pgbraid.member`, which is like `pg_subscription_rel`.
#[derive(Debug, Clone, PartialEq, Eq, Deserialize)]
pub struct SubscriptionRel {
    /// The table as it was last seen published.
    pub table: Published,
    pub stage: SyncState,
    /// The OID of the target table, from the first copy on. A rename on either side does not change it.
    pub target: Option<u32>,
    /// Whether the target table was dropped, and another has taken its name.
    pub is_target_replaced: bool,
    /// The copy that is due.
    pub copy: Option<CopyMode>,
    /// The XIDs of the target's transactions that have committed loads of an unfinished copy.
    pub loads: Vec<u32>,
    /// Set while a merge waits for the user: the number of rows that may exist only on the target.
    pub extra_rows: Option<u64>,
    /// Transactions that commit before this LSN are in the table's copy.
    pub start: Lsn,
    /// The LSN at which the table was found to be no longer published. Changes before this LSN still apply.
    pub left: Option<Lsn>,
    /// The copy that the user has asked for.
    pub resync: Option<CopyMode>,
    /// Why the table's rows have to be compared.
    pub suspicion: Option<Suspicion>,
    /// A comparison has found the table equal, with every change that the source had committed before this LSN.
    pub compared: Lsn,
}

/// A table that needs a copy.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Admission {
    pub table: Published,
    pub mode: CopyMode,
    /// The OID of the target table. Without one, the table is found by its name.
    pub target: Option<u32>,
}

impl Admission {
    /// The first copy of a table.
    pub fn fresh(table: Published) -> Self {
        Self { table, mode: CopyMode::Fresh, target: None }
    }
}

/// What has to change in the state.
#[derive(Debug, Default, PartialEq, Eq)]
pub struct RefreshPlan {
    /// Tables that are not subscribed yet.
    pub new: Vec<Admission>,
    /// Subscribed tables to copy again.
    pub again: Vec<Admission>,
    /// Subscribed tables whose name or catalog rows have changed, and that have missed no change.
    pub refreshed: Vec<Published>,
    /// Subscribed tables that are no longer published, and whose last changes are still to be applied.
    pub leaving: Vec<u32>,
    /// Subscribed tables to remove from the state.
    pub gone: Vec<u32>,
    /// Tables whose copy has to wait. They change nothing in the state yet.
    pub postponed: Vec<Published>,
}

/// The LSN from which all ready tables show the source at the same moment: the newest of their copies.
pub fn consistent_at(rels: &[SubscriptionRel]) -> Lsn {
    rels.iter().filter(|rel| rel.stage == SyncState::Ready).map(|rel| rel.start).max().unwrap_or_default()
}

/// Compares the state with the publications, given how far the stream has been applied.
pub fn compare(rels: &[SubscriptionRel], published: &[Published], progress: Lsn) -> RefreshPlan {
    let by_oid: HashMap<u32, &Published> = published.iter().map(|table| (table.oid, table)).collect();
    let subscribed: HashSet<u32> = rels.iter().map(|rel| rel.table.oid).collect();
    let new = || published.iter().filter(|table| !subscribed.contains(&table.oid));
    let new_names: HashMap<&TableName, u32> = new().map(|table| (&table.name, table.oid)).collect();
    let mut unsubscribed: HashMap<_, _> = new().map(|it| (it.oid, Admission::fresh(it.clone()))).collect();
    let mut changes = RefreshPlan::default();
    for rel in rels {
        let oid = rel.table.oid;
        let Some(&now) = by_oid.get(&oid) else {
            // If a table was dropped and created again, the new table (the replacement) fills the same target table. If
            // some kind of change to the old table was not published, its last changes are applied first.
            let replacement = new_names.get(&rel.table.name);
            let is_drained = rel.stage == SyncState::Waiting || rel.left.is_some_and(|left| left <= progress);
            let is_over = is_drained || (replacement.is_some() && !rel.table.is_partial());
            if is_over {
                changes.gone.push(oid);
            } else if rel.left.is_none() {
                changes.leaving.push(oid);
            }
            match replacement.and_then(|oid| unsubscribed.remove(oid)) {
                Some(Admission { table, .. }) if !is_over => changes.postponed.push(table),
                Some(Admission { table, .. }) => drop(unsubscribed.insert(table.oid, rel.readmission(table))),
                None => {}
            }
            continue;
        };
        let has_stayed =
            rel.left.is_none() && now.entries.iter().any(|entry| rel.table.entries.contains(entry));
        let is_unbroken = rel.table.entries.is_empty() || (has_stayed && !now.is_wider_than(&rel.table));
        if (rel.stage == SyncState::Ready && !is_unbroken) || rel.resync.is_some() || rel.is_target_replaced {
            changes.again.push(rel.readmission(now.clone()));
        } else if is_unbroken && *now != rel.table {
            changes.refreshed.push(now.clone());
        }
    }
    changes.new = published.iter().filter_map(|table| unsubscribed.remove(&table.oid)).collect();
    changes
}

/// The subscribed tables that pass from the publications `before` to those `after` with no gap, each with the catalog rows
/// of both. `after` must have been read before the target's position, and `before` after it.
pub fn carried_over(rels: &[SubscriptionRel], before: &[Published], after: &[Published]) -> Vec<Published> {
    let [before, after] =
        [before, after].map(|all| all.iter().map(|it| (it.oid, it)).collect::<HashMap<_, _>>());
    let carried = |rel: &SubscriptionRel| {
        let (before, after) = (before.get(&rel.table.oid)?, after.get(&rel.table.oid)?);
        let has_stayed = rel.left.is_none() && before.entries.iter().any(|it| rel.table.entries.contains(it));
        has_stayed.then(|| Published {
            entries: [&rel.table.entries[..], &after.entries].concat(),
            ..rel.table.clone()
        })
    };
    rels.iter().filter_map(carried).collect()
}

impl SubscriptionRel {
    /// What a stream does with the table's changes, if it applies the tables in the state `applied`.
    pub fn filter(&self, applied: SyncState) -> TableFilter {
        match self.stage == applied {
            true => TableFilter::Applied { start: self.start, coverage: self.table.coverage },
            false => TableFilter::Ignored,
        }
    }

    /// The next copy into this table's target table.
    fn readmission(&self, table: Published) -> Admission {
        let is_untouched = self.copy == Some(CopyMode::Fresh) && self.loads.is_empty();
        if self.is_target_replaced || is_untouched {
            return Admission::fresh(table);
        }
        Admission { table, mode: self.resync.unwrap_or(CopyMode::Merge), target: self.target }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn table(oid: u32, name: &str, entries: &[u32]) -> Published {
        Published {
            oid,
            name: TableName::new("public", name),
            entries: entries.into(),
            sends: Vec::new(),
            coverage: Coverage::Whole,
        }
    }

    fn ready(table: Published, left: Option<u64>) -> SubscriptionRel {
        SubscriptionRel {
            target: Some(100 + table.oid),
            table,
            stage: SyncState::Ready,
            is_target_replaced: false,
            copy: None,
            loads: Vec::new(),
            extra_rows: None,
            start: Lsn(0),
            left: left.map(Lsn),
            resync: None,
            suspicion: None,
            compared: Lsn(0),
        }
    }

    fn merge(table: &Published, target: u32) -> Admission {
        Admission { table: table.clone(), mode: CopyMode::Merge, target: Some(target) }
    }

    #[test]
    fn a_table_that_left_is_kept_until_its_last_changes_are_applied() {
        let rels = [
            ready(table(1, "a", &[9]), None),
            ready(table(2, "b", &[9]), Some(50)),
            ready(table(3, "c", &[9]), Some(51)),
        ];
        assert_eq!(
            compare(&rels, &[], Lsn(50)),
            RefreshPlan { leaving: vec![1], gone: vec![2], ..RefreshPlan::default() }
        );
    }

    #[test]
    fn only_a_gap_in_publication_causes_another_copy_and_that_is_a_merge() {
        let rels = [
            ready(table(1, "a", &[7]), None),
            ready(table(2, "b", &[7]), None),
            ready(table(3, "c", &[7]), Some(9)),
        ];
        let now = [table(1, "renamed", &[7, 8]), table(2, "b", &[8]), table(3, "c", &[7])];
        let again = vec![merge(&now[1], 102), merge(&now[2], 103)];
        assert_eq!(
            compare(&rels, &now, Lsn(0)),
            RefreshPlan { refreshed: now[..1].into(), again, ..RefreshPlan::default() }
        );
    }

    #[test]
    fn a_table_is_merged_when_more_is_sent_and_not_when_less_is() {
        let sending = |sends: &[&str]| Published {
            sends: sends.iter().map(|&it| it.into()).collect(),
            ..table(1, "a", &[7])
        };
        let merges =
            |before, now| !compare(&[ready(sending(before), None)], &[sending(now)], Lsn(0)).again.is_empty();
        assert!(merges(&["insert"], &["delete", "insert"]));
        assert!(merges(&["insert 1"], &["insert 1", "insert 2"]));
        assert!(!merges(&["delete", "insert"], &["insert"]) && !merges(&["insert"], &["insert", "insert 1"]));
    }

    #[test]
    fn a_recreated_table_is_merged_into_its_predecessors_target() {
        let now = [table(2, "a", &[9]), table(3, "b", &[9])];
        let new = vec![merge(&now[0], 101), Admission::fresh(now[1].clone())];
        let changes = compare(&[ready(table(1, "a", &[9]), None)], &now, Lsn(0));
        assert_eq!(changes, RefreshPlan { new, gone: vec![1], ..RefreshPlan::default() });
    }

    #[test]
    fn an_archive_gets_its_backlog_before_its_replacement_is_copied() {
        let archive = |left| [ready(Published { coverage: Coverage::Partial, ..table(1, "a", &[9]) }, left)];
        let now = [table(2, "a", &[9])];
        assert_eq!(
            compare(&archive(None), &now, Lsn(0)),
            RefreshPlan { leaving: vec![1], postponed: now.to_vec(), ..RefreshPlan::default() }
        );
        assert_eq!(compare(&archive(Some(5)), &now, Lsn(5)).new, [merge(&now[0], 101)]);
    }

    #[test]
    fn extra_rows_wait_for_the_user_unless_they_are_meant() {
        let [none, extra, both] = [(0, 5), (5, 0), (5, 5)].map(|(extra, missing)| Differences {
            extra,
            missing,
            changed: 0,
            foreign: 0,
        });
        let merge = |rows, is_archive, has_key| CopyMode::Merge.undecided_rows(rows, is_archive, has_key);
        assert_eq!([merge(none, false, true), merge(extra, false, true)], [0, 5]);
        assert_eq!([merge(both, true, true), merge(extra, true, false), merge(both, true, false)], [0, 0, 5]);
        let foreign = Differences { changed: 3, foreign: 2, ..extra };
        assert_eq!([merge(foreign, true, true), merge(foreign, false, true)], [2, 7]);
        assert_eq!(CopyMode::Keep.undecided_rows(foreign, false, false), 0);
    }
}
