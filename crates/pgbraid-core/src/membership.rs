//! Keeps the subscription's tables in step with its publications.
//!
//! The stream says nothing when a table joins or leaves. A table that left and came back has missed
//! changes, so each member remembers the catalog entries that published it: if none of them is
//! left, it is copied again.

use hashbrown::HashMap;
use serde::Deserialize;

use crate::Lsn;
use crate::sql::TableName;

/// A table that the publications hold now.
#[derive(Debug, Clone, PartialEq, Eq, Deserialize)]
pub struct Published {
    /// Its OID on the source.
    pub oid: u32,
    /// Its name.
    pub name: TableName,
    /// The OIDs of the catalog rows that publish it.
    pub entries: Vec<u32>,
    /// Whether some kind of change is not published.
    pub partial: bool,
}

/// How far a member has come.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Stage {
    /// It has to be copied.
    Waiting,
    /// It is copied, and follows the helper slot until that has caught up.
    Joining,
    /// It follows the subscription's slot.
    Ready,
}

impl Stage {
    /// The word for it in the state.
    pub fn word(self) -> &'static str {
        match self {
            Self::Waiting => "waiting",
            Self::Joining => "joining",
            Self::Ready => "ready",
        }
    }
}

/// A table in the subscription's state.
#[derive(Debug, Clone, PartialEq, Eq, Deserialize)]
pub struct Member {
    /// The table as it was last seen published.
    pub table: Published,
    /// How far it has come.
    pub stage: Stage,
    /// Whether the target table may hold rows of pgbraid's that must go before it is copied.
    pub dirty: bool,
    /// Transactions that commit before this are in its copy.
    pub start: Lsn,
    /// It was seen to be unpublished at this position. Changes before it still apply.
    pub left: Option<Lsn>,
    /// Whether the user asked for it to be copied again.
    pub resync: bool,
}

/// What has to change in the state.
#[derive(Debug, Default, PartialEq, Eq)]
pub struct Changes {
    /// Tables that have no member yet, and whether each replaces a member's rows on the target.
    pub new: Vec<(Published, bool)>,
    /// Members to copy again.
    pub again: Vec<Published>,
    /// Members whose name or entries changed, with no gap.
    pub refreshed: Vec<Published>,
    /// Members that are no longer published.
    pub leaving: Vec<u32>,
    /// Members to forget.
    pub gone: Vec<u32>,
}

/// Compares the state with the publications, given how far the stream has been applied.
pub fn compare(members: &[Member], published: &[Published], progress: Lsn) -> Changes {
    let by_oid: HashMap<u32, &Published> = published.iter().map(|table| (table.oid, table)).collect();
    let mut unclaimed: HashMap<u32, bool> = published.iter().map(|table| (table.oid, false)).collect();
    for member in members {
        unclaimed.remove(&member.table.oid);
    }
    let new_names: HashMap<&TableName, u32> = unclaimed.keys().map(|oid| (&by_oid[oid].name, *oid)).collect();
    let mut changes = Changes::default();
    for member in members {
        let oid = member.table.oid;
        let Some(&now) = by_oid.get(&oid) else {
            // A table that was dropped and created again fills the same target table.
            let successor = new_names.get(&member.table.name);
            unclaimed.extend(successor.map(|&oid| (oid, member.stage != Stage::Waiting || member.dirty)));
            if successor.is_some()
                || member.stage == Stage::Waiting
                || member.left.is_some_and(|left| left <= progress)
            {
                changes.gone.push(oid);
            } else if member.left.is_none() {
                changes.leaving.push(oid);
            }
            continue;
        };
        let is_unbroken =
            member.left.is_none() && now.entries.iter().any(|entry| member.table.entries.contains(entry));
        if member.stage == Stage::Ready && (member.resync || !is_unbroken) {
            changes.again.push(now.clone());
        } else if is_unbroken && *now != member.table {
            changes.refreshed.push(now.clone());
        }
    }
    changes.new =
        published.iter().filter_map(|table| Some((table.clone(), *unclaimed.get(&table.oid)?))).collect();
    changes
}

#[cfg(test)]
mod tests {
    use super::*;

    fn table(oid: u32, name: &str, entries: &[u32]) -> Published {
        Published { oid, name: TableName::new("public", name), entries: entries.into(), partial: false }
    }

    fn ready(table: Published, left: Option<u64>) -> Member {
        Member { table, stage: Stage::Ready, dirty: false, start: Lsn(0), left: left.map(Lsn), resync: false }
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
            Changes { leaving: vec![1], gone: vec![2], ..Changes::default() }
        );
    }

    #[test]
    fn only_a_gap_in_publication_causes_another_copy() {
        let members = [
            ready(table(1, "a", &[7]), None),
            ready(table(2, "b", &[7]), None),
            ready(table(3, "c", &[7]), Some(9)),
        ];
        let now = [table(1, "renamed", &[7, 8]), table(2, "b", &[8]), table(3, "c", &[7])];
        let expected = Changes { refreshed: now[..1].into(), again: now[1..].into(), ..Changes::default() };
        assert_eq!(compare(&members, &now, Lsn(0)), expected);
    }

    #[test]
    fn a_recreated_table_replaces_its_predecessor() {
        let now = [table(2, "a", &[9]), table(3, "b", &[9])];
        let changes = compare(&[ready(table(1, "a", &[9]), None)], &now, Lsn(0));
        assert_eq!(
            changes,
            Changes {
                new: vec![(now[0].clone(), true), (now[1].clone(), false)],
                gone: vec![1],
                ..Changes::default()
            }
        );
    }
}
