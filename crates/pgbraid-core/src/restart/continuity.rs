//! Decides whether the source can go on exactly where the target stopped.
//!
//! The source never objects: it raises a start position that is too low, accepts one that is too
//! high, and after a failover serves another history under the same identifier. Each would lose
//! or invent rows in silence, so each is refused here.

use crate::Lsn;
use crate::apply::Commit;

/// Which source a subscription follows.
#[derive(Debug, Clone, PartialEq, Eq, serde::Deserialize)]
pub struct SourceIdentity {
    /// The cluster's system identifier.
    pub system: String,
    /// The database's OID, which a rename keeps.
    pub database: u32,
    /// The timeline.
    pub timeline: u32,
}

impl SourceIdentity {
    /// Whether both are the same database, on whichever timeline.
    pub fn is_same_database(&self, other: &Self) -> bool {
        (&self.system, self.database) == (&other.system, other.database)
    }
}

/// A replication slot on the source.
#[derive(Debug, Clone, PartialEq, Eq, serde::Deserialize)]
pub struct Slot {
    /// Whether it is a `pgoutput` slot of the connected database.
    pub fits: bool,
    /// Whether it sends prepared transactions before their commit.
    pub two_phase: bool,
    /// Whether the source has discarded what it needs.
    pub invalidated: bool,
    /// The process that is using it.
    pub active_pid: Option<i32>,
    /// The position before which it sends nothing.
    pub confirmed: Option<Lsn>,
}

/// The source as it is now.
#[derive(Debug, Clone)]
pub struct SourceNow {
    /// Which it is.
    pub identity: SourceIdentity,
    /// The end of its flushed WAL.
    pub wal_end: Lsn,
    /// Each ancestor timeline, and where the source left it.
    pub history: Vec<(u32, Lsn)>,
    /// Whether it is still replaying another server's WAL.
    pub is_standby: bool,
}

/// A transaction that the slot sends again, although the target's position has passed it.
#[derive(Debug, Clone, serde::Deserialize)]
pub struct Resent {
    /// Its commit.
    pub commit: Commit,
    /// Whether it was itself replicated from elsewhere.
    pub has_origin: bool,
    /// The source OIDs of the tables that it changes.
    pub tables: Vec<u32>,
}

/// What the progress row says about the stream just before its position.
#[derive(Debug, Clone, Copy, serde::Deserialize)]
pub struct RecentHistory {
    /// The last commit that the source is sure to send again.
    pub last_commit: Option<Commit>,
    /// No transaction that commits from here on had changes for the target.
    pub quiet_from: Lsn,
}

impl RecentHistory {
    /// The position from which commits have to be read again, for a slot that is confirmed up to `confirmed`.
    pub fn start(self, confirmed: Lsn) -> Lsn {
        self.last_commit.map_or(self.quiet_from, |last| last.lsn.min(self.quiet_from)).max(confirmed)
    }

    /// Checks that the source sends again what it sent before.
    ///
    /// A source that was restored from a disk snapshot keeps its identity and timeline, and soon writes other
    /// WAL past the target's position. But its slot went back with it, and so has that other WAL to show.
    pub fn check(
        self,
        confirmed: Lsn,
        resent: &[Resent],
        is_for_target: impl Fn(&Resent) -> bool,
    ) -> Result<(), Gap> {
        let is_lost = |last: Commit| last.lsn >= confirmed && resent.iter().all(|it| it.commit != last);
        let is_new = |it: &Resent| it.commit.lsn >= self.quiet_from && is_for_target(it);
        if self.last_commit.is_some_and(is_lost) || resent.iter().any(is_new) {
            Err(Gap::Rewritten)
        } else {
            Ok(())
        }
    }
}

/// Why replication cannot go on.
#[derive(Debug, Clone, PartialEq, Eq, thiserror::Error)]
pub enum Gap {
    /// The connection string leads somewhere else.
    #[error("the source is not the cluster and database that the subscription was created for")]
    OtherSource,
    /// The target holds changes that this source never made.
    #[error("the source is on another timeline, which lacks changes that the target has applied")]
    Fork,
    /// The source has other WAL than it sent, on the same timeline.
    #[error("the source's WAL no longer holds the transactions that it sent to the target")]
    Rewritten,
    /// The source's WAL ends before the target's position.
    #[error("the source's WAL ends at {0}, before changes that the target has applied")]
    SourceBehind(Lsn),
    /// The slot is gone.
    #[error("its replication slot does not exist on the source")]
    SlotMissing,
    /// Another kind of slot has the name.
    #[error("its replication slot is not a pgoutput slot of this database")]
    SlotUnfit,
    /// The slot's WAL or catalog rows are gone.
    #[error("the source has invalidated its replication slot")]
    SlotInvalidated,
    /// Someone confirmed changes that the target lacks.
    #[error("its replication slot is at {0}, past changes that the target does not have")]
    SlotAhead(Lsn),
}

impl Gap {
    /// What usually leads to it.
    pub fn cause(&self) -> &'static str {
        match self {
            Self::OtherSource => "--source points elsewhere, or the source was rebuilt or upgraded.",
            Self::Fork => {
                "A standby that was behind has been promoted, or the source was recovered to an earlier time."
            }
            Self::Rewritten => "The source was restored from a disk snapshot, and has been written to since.",
            Self::SourceBehind(_) => "The source was restored from a backup, or this is a standby that lags.",
            Self::SlotMissing => {
                "The slot was dropped, or did not survive a failover. A new one would skip changes."
            }
            Self::SlotUnfit => "The slot was made for something else.",
            Self::SlotInvalidated => {
                "The slot fell further behind than max_slot_wal_keep_size, or sat idle for too long."
            }
            Self::SlotAhead(_) => {
                "The target was restored from a backup, or the slot was recreated, advanced or read by another client."
            }
        }
    }
}

/// Checks that the source's history holds everything up to `newest`, the greatest position the target reflects.
pub fn check_history(recorded: &SourceIdentity, newest: Lsn, now: &SourceNow) -> Result<(), Gap> {
    if !recorded.is_same_database(&now.identity) {
        return Err(Gap::OtherSource);
    }
    let left_later = |&(timeline, at): &(u32, Lsn)| timeline == recorded.timeline && newest <= at;
    if recorded.timeline != now.identity.timeline && !now.history.iter().any(left_later) {
        return Err(Gap::Fork);
    }
    if newest > now.wal_end { Err(Gap::SourceBehind(now.wal_end)) } else { Ok(()) }
}

/// Checks that the slot still has everything after `progress`.
pub fn check_slot(slot: Option<&Slot>, progress: Lsn) -> Result<(), Gap> {
    match slot {
        None => Err(Gap::SlotMissing),
        Some(slot) if !slot.fits => Err(Gap::SlotUnfit),
        Some(slot) if slot.invalidated => Err(Gap::SlotInvalidated),
        Some(Slot { confirmed: Some(confirmed), .. }) if *confirmed > progress => {
            Err(Gap::SlotAhead(*confirmed))
        }
        Some(Slot { confirmed: None, .. }) => Err(Gap::SlotUnfit),
        Some(_) => Ok(()),
    }
}

/// Reads a timeline history file: on each line a timeline, where it ended, and a reason.
pub fn parse_history(file: &str) -> Vec<(u32, Lsn)> {
    let entry = |line: &str| {
        let mut fields = line.split_whitespace();
        Some((fields.next()?.parse().ok()?, fields.next()?.parse().ok()?))
    };
    file.lines().filter_map(entry).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    fn on(timeline: u32) -> SourceIdentity {
        SourceIdentity { system: "7".into(), database: 5, timeline }
    }

    #[test]
    fn a_restored_source_lacks_the_last_commit_or_has_one_in_the_quiet_stretch() {
        let resent = |lsn, time, table| Resent {
            commit: Commit { lsn: Lsn(lsn), time },
            has_origin: false,
            tables: vec![table],
        };
        let recent = RecentHistory { last_commit: Some(resent(50, 7, 1).commit), quiet_from: Lsn(58) };
        let check =
            |confirmed, resent: &[Resent]| recent.check(Lsn(confirmed), resent, |it| it.tables == [1]);
        assert_eq!(check(40, &[resent(50, 7, 1), resent(60, 8, 2)]), Ok(()));
        assert_eq!(check(58, &[]), Ok(()));
        assert_eq!(check(50, &[]), Err(Gap::Rewritten));
        assert_eq!(check(40, &[resent(50, 9, 1)]), Err(Gap::Rewritten));
        assert_eq!(check(58, &[resent(58, 9, 1)]), Err(Gap::Rewritten));
    }

    #[test]
    fn a_fork_is_refused_only_if_it_is_behind_the_target() {
        let history = parse_history("1\t0/500\tno recovery target specified\n\n3\t0/900\tbefore 2026\n");
        let now = SourceNow { identity: on(4), wal_end: Lsn(0x1000), history, is_standby: false };
        assert_eq!(check_history(&on(1), Lsn(0x500), &now), Ok(()));
        assert_eq!(check_history(&on(1), Lsn(0x501), &now), Err(Gap::Fork));
        assert_eq!(check_history(&on(2), Lsn(0x1), &now), Err(Gap::Fork));
        assert_eq!(check_history(&on(5), Lsn(0x1), &now), Err(Gap::Fork));
        assert_eq!(check_history(&on(4), Lsn(0x1001), &now), Err(Gap::SourceBehind(Lsn(0x1000))));
    }
}
