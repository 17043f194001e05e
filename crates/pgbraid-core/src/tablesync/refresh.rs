//! Keeps the subscription's tables in step with its publications.
//!
//! The stream says nothing when a table joins or leaves. A table that left and came back has missed
//! changes, so each member remembers the catalog entries that published it: if none of them is
//! left, it is copied again. So it is when the publications begin to send rows or changes that they did not.
//!
//! Such a copy is a merge. Nothing tells a row that the source has deleted meanwhile from one that exists only on
//! the target, so only the user can order rows to be deleted.

use hashbrown::HashMap;
use serde::Deserialize;

use crate::Lsn;
use crate::relation::Coverage;
use crate::text::TableName;

/// A table that the publications hold now.
#[derive(Debug, Clone, PartialEq, Eq, Deserialize)]
pub struct Published {
    /// Its OID on the source.
    pub oid: u32,
    /// Its name.
    pub name: TableName,
    /// The OIDs of the catalog rows that publish it.
    pub entries: Vec<u32>,
    /// What they send: a word such as `insert` or `columns`, followed by the row filter's hash or the column list if
    /// there is one. It is empty for a member whose state was migrated.
    pub sends: Vec<String>,
    /// How many of its changes are sent.
    pub coverage: Coverage,
}

impl Published {
    /// Whether the publications send something now that they did not send `before`.
    fn is_wider_than(&self, before: &Self) -> bool {
        let was_sent =
            |item: &String| before.sends.iter().any(|old| old == item || item.split(' ').next() == Some(old));
        !before.sends.is_empty() && !self.sends.iter().all(was_sent)
    }

    /// Whether some of its changes are not sent.
    pub fn is_partial(&self) -> bool {
        self.coverage != Coverage::Whole
    }
}

/// How far a member has come.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum SyncState {
    /// It has to be copied.
    Waiting,
    /// It follows the helper slot until that has caught up.
    Joining,
    /// It follows the subscription's slot.
    Ready,
}

impl SyncState {
    /// The word for it in the state.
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
    /// There must be none, unless the subscription appends.
    Fresh,
    /// It updates those that the source has. If there are others, it waits for the user to decide.
    Merge,
    /// The same, and the user has said to keep the others.
    Keep,
    /// The user has said to delete them all.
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
}

impl CopyMode {
    /// The word for it in the state.
    pub fn word(self) -> &'static str {
        match self {
            Self::Fresh => "fresh",
            Self::Merge => "merge",
            Self::Keep => "keep",
            Self::Replace => "replace",
        }
    }

    /// Whether it finds the rows that are there.
    pub fn merges(self) -> bool {
        matches!(self, Self::Merge | Self::Keep)
    }

    /// Whether a merge may go ahead. An archive, which gets no deletes, is meant to have extra rows. But without a
    /// key, a missing row may be one of them in a changed form.
    pub fn may_merge(
        self,
        Differences { extra, missing, .. }: Differences,
        is_archive: bool,
        has_key: bool,
    ) -> bool {
        self == Self::Keep || extra == 0 || (is_archive && (has_key || missing == 0))
    }
}

/// A table in the subscription's state.
#[derive(Debug, Clone, PartialEq, Eq, Deserialize)]
pub struct SubscriptionRel {
    /// The table as it was last seen published.
    pub table: Published,
    /// How far it has come.
    pub stage: SyncState,
    /// The OID of its table on the target, from its first copy on. A rename on either side does not change it.
    pub target: Option<u32>,
    /// Whether that table was dropped, and another has taken its name.
    pub is_target_replaced: bool,
    /// The copy that is due.
    pub copy: Option<CopyMode>,
    /// The target's transactions that have committed parts of an unfinished copy.
    pub loads: Vec<u32>,
    /// The number of rows that a merge found only on the target, if it waits for the user because of them.
    pub extra_rows: Option<u64>,
    /// Transactions that commit before this are in its copy.
    pub start: Lsn,
    /// It was seen to be unpublished at this position. Changes before it still apply.
    pub left: Option<Lsn>,
    /// The copy that the user has asked for.
    pub resync: Option<CopyMode>,
}

/// A table that needs a copy.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Admission {
    /// The table.
    pub table: Published,
    /// What the copy does with the target's rows.
    pub mode: CopyMode,
    /// The target's table, unless it is to be found by its name.
    pub target: Option<u32>,
}

impl Admission {
    /// A table that the target has had nothing of.
    pub fn fresh(table: Published) -> Self {
        Self { table, mode: CopyMode::Fresh, target: None }
    }
}

/// What has to change in the state.
#[derive(Debug, Default, PartialEq, Eq)]
pub struct RefreshPlan {
    /// Tables that have no member yet.
    pub new: Vec<Admission>,
    /// Members to copy again.
    pub again: Vec<Admission>,
    /// Members whose name or entries changed, with no gap.
    pub refreshed: Vec<Published>,
    /// Members that are no longer published.
    pub leaving: Vec<u32>,
    /// Members to forget.
    pub gone: Vec<u32>,
    /// Tables whose copy has to wait. They change nothing in the state yet.
    pub postponed: Vec<Published>,
}

/// The LSN from which all ready tables show the source at the same moment: the newest of their copies.
pub fn consistent_at(rels: &[SubscriptionRel]) -> Lsn {
    rels.iter().filter(|rel| rel.stage == SyncState::Ready).map(|rel| rel.start).max().unwrap_or_default()
}

/// Compares the state with the publications, given how far the stream has been applied.
pub fn compare(members: &[SubscriptionRel], published: &[Published], progress: Lsn) -> RefreshPlan {
    let by_oid: HashMap<u32, &Published> = published.iter().map(|table| (table.oid, table)).collect();
    let mut unclaimed: HashMap<u32, Admission> =
        published.iter().map(|table| (table.oid, Admission::fresh(table.clone()))).collect();
    for member in members {
        unclaimed.remove(&member.table.oid);
    }
    let new_names: HashMap<&TableName, u32> = unclaimed.keys().map(|oid| (&by_oid[oid].name, *oid)).collect();
    let mut changes = RefreshPlan::default();
    for member in members {
        let oid = member.table.oid;
        let Some(&now) = by_oid.get(&oid) else {
            // A table that was dropped and created again fills the same target table. An archive gets its last rows first.
            let successor = new_names.get(&member.table.name);
            let is_drained =
                member.stage == SyncState::Waiting || member.left.is_some_and(|left| left <= progress);
            let is_over = is_drained || (successor.is_some() && !member.table.is_partial());
            if is_over {
                changes.gone.push(oid);
            } else if member.left.is_none() {
                changes.leaving.push(oid);
            }
            match successor.and_then(|oid| unclaimed.remove(oid)) {
                Some(Admission { table, .. }) if !is_over => changes.postponed.push(table),
                Some(Admission { table, .. }) => drop(unclaimed.insert(table.oid, member.readmission(table))),
                None => {}
            }
            continue;
        };
        let is_unbroken = member.left.is_none()
            && now.entries.iter().any(|entry| member.table.entries.contains(entry))
            && !now.is_wider_than(&member.table);
        let needs_copy = member.resync.is_some() || !is_unbroken;
        if (member.stage == SyncState::Ready && needs_copy) || member.is_target_replaced {
            changes.again.push(member.readmission(now.clone()));
        } else if is_unbroken && *now != member.table {
            changes.refreshed.push(now.clone());
        }
    }
    changes.new = published.iter().filter_map(|table| unclaimed.remove(&table.oid)).collect();
    changes
}

impl SubscriptionRel {
    /// The next copy into its target table.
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
        let (target, left, loads) = (Some(100 + table.oid), left.map(Lsn), Vec::new());
        let (stage, start, is_target_replaced) = (SyncState::Ready, Lsn(0), false);
        SubscriptionRel {
            table,
            stage,
            target,
            is_target_replaced,
            copy: None,
            loads,
            extra_rows: None,
            start,
            left,
            resync: None,
        }
    }

    fn merge(table: &Published, target: u32) -> Admission {
        Admission { table: table.clone(), mode: CopyMode::Merge, target: Some(target) }
    }

    #[test]
    fn a_table_that_left_is_kept_until_its_last_changes_are_applied() {
        let members = [
            ready(table(1, "a", &[9]), None),
            ready(table(2, "b", &[9]), Some(50)),
            ready(table(3, "c", &[9]), Some(51)),
        ];
        assert_eq!(
            compare(&members, &[], Lsn(50)),
            RefreshPlan { leaving: vec![1], gone: vec![2], ..RefreshPlan::default() }
        );
    }

    #[test]
    fn only_a_gap_in_publication_causes_another_copy_and_that_is_a_merge() {
        let members = [
            ready(table(1, "a", &[7]), None),
            ready(table(2, "b", &[7]), None),
            ready(table(3, "c", &[7]), Some(9)),
        ];
        let now = [table(1, "renamed", &[7, 8]), table(2, "b", &[8]), table(3, "c", &[7])];
        let again = vec![merge(&now[1], 102), merge(&now[2], 103)];
        assert_eq!(
            compare(&members, &now, Lsn(0)),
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
        assert!(
            merges(&["insert"], &["delete", "insert"]) && merges(&["insert 1"], &["insert 1", "insert 2"])
        );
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
    fn an_archive_gets_its_backlog_before_its_successor_is_copied() {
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
        let [none, extra, both] =
            [(0, 5), (5, 0), (5, 5)].map(|(extra, missing)| Differences { extra, missing, changed: 0 });
        assert!(
            CopyMode::Merge.may_merge(none, false, true) && !CopyMode::Merge.may_merge(extra, false, true)
        );
        assert!(CopyMode::Merge.may_merge(both, true, true) && CopyMode::Merge.may_merge(extra, true, false));
        assert!(
            !CopyMode::Merge.may_merge(both, true, false) && CopyMode::Keep.may_merge(both, false, false)
        );
    }
}
