//! Decides whether the source can continue exactly where the target stopped.
//!
//! The source itself reports no error. It moves a start LSN forward if it is too low, and accepts one that is too high.
//! After a failover it serves another history under the same system identifier. Each case would silently lose or invent
//! rows, so each is refused here.

use crate::Lsn;
use crate::apply::Commit;

/// Which source a subscription follows.
#[derive(Debug, Clone, Default, PartialEq, Eq, serde::Deserialize)]
pub struct SourceIdentity {
    pub system: String,
    /// The database's OID, which a rename keeps.
    pub database: u32,
    pub timeline: u32,
}

impl SourceIdentity {
    pub fn is_same_database(&self, other: &Self) -> bool {
        (&self.system, self.database) == (&other.system, other.database)
    }
}

#[derive(Debug, Clone, PartialEq, Eq, serde::Deserialize)]
pub struct Slot {
    /// Whether this is a `pgoutput` slot of the connected database.
    pub fits: bool,
    /// Whether the slot sends prepared transactions before their commit.
    pub two_phase: bool,
    /// Whether the source has removed WAL or catalog rows that the slot needs.
    pub invalidated: bool,
    pub active_pid: Option<i32>,
    /// `confirmed_flush_lsn`. The slot sends no transaction that commits before it.
    pub confirmed: Option<Lsn>,
}

#[derive(Debug, Clone)]
pub struct SourceNow {
    pub identity: SourceIdentity,
    /// The end of the flushed WAL.
    pub wal_end: Lsn,
    /// Each ancestor timeline, and where the source left it.
    pub history: Vec<(u32, Lsn)>,
    pub is_standby: bool,
}

/// A transaction that the slot sends again, although the target's applied LSN has passed it.
#[derive(Debug, Clone, serde::Deserialize)]
pub struct Resent {
    pub commit: Commit,
    /// Whether the transaction was itself replicated from elsewhere.
    pub has_origin: bool,
    /// The source OIDs of the tables that it changes.
    pub tables: Vec<u32>,
}

/// What the progress row says about the stream just before its LSN.
#[derive(Debug, Clone, Copy, serde::Deserialize)]
pub struct RecentHistory {
    /// The last commit that the source is sure to send again.
    pub last_commit: Option<Commit>,
    /// No transaction that commits from here on had changes for the target.
    pub quiet_from: Lsn,
}

impl RecentHistory {
    /// The LSN from which commits have to be read again, for a slot that is confirmed up to `confirmed`.
    pub fn start(self, confirmed: Lsn) -> Lsn {
        self.last_commit.map_or(self.quiet_from, |last| last.lsn.min(self.quiet_from)).max(confirmed)
    }

    /// Checks that the source sends again what it sent before.
    ///
    /// A source that was restored from a disk snapshot keeps its identity and timeline, and soon writes other WAL past
    /// the target's applied LSN. But the slot was restored too, so it sends that other WAL, and the difference can be
    /// seen.
    pub fn check(
        self,
        confirmed: Lsn,
        resent: &[Resent],
        is_for_target: impl Fn(&Resent) -> bool,
    ) -> Result<(), Gap> {
        let is_lost = |last: Commit| last.lsn >= confirmed && resent.iter().all(|it| it.commit != last);
        let is_new = |it: &Resent| it.commit.lsn >= self.quiet_from && is_for_target(it);
        let is_rewritten = self.last_commit.is_some_and(is_lost) || resent.iter().any(is_new);
        if is_rewritten { Err(Gap::Rewritten) } else { Ok(()) }
    }
}

/// Why replication cannot continue.
#[derive(Debug, Clone, PartialEq, Eq, thiserror::Error)]
pub enum Gap {
    #[error("the source is not the cluster and database that the subscription was created for")]
    OtherSource,
    #[error("the source is on another timeline, which lacks changes that the target has applied")]
    Fork,
    #[error("the source's WAL no longer holds the transactions that it sent to the target")]
    Rewritten,
    #[error("the source's WAL ends at {0}, before changes that the target has applied")]
    SourceBehind(Lsn),
    #[error("its replication slot does not exist on the source")]
    SlotMissing,
    #[error("its replication slot is not a pgoutput slot of this database")]
    WrongSlotKind,
    #[error("the source has invalidated its replication slot")]
    SlotInvalidated,
    #[error("its replication slot is at {0}, past changes that the target does not have")]
    SlotAhead(Lsn),
}

impl Gap {
    /// The usual cause, for the error message.
    pub fn cause(&self) -> &'static str {
        match self {
            Self::OtherSource => {
                "The source's connection string points elsewhere, or the source was rebuilt or upgraded."
            }
            Self::Fork => {
                "A standby that was behind has been promoted, or the source was recovered to an earlier time."
            }
            Self::Rewritten => "The source was restored from a disk snapshot, and has been written to since.",
            Self::SourceBehind(_) => "The source was restored from a backup, or this is a standby that lags.",
            Self::SlotMissing => {
                "The slot was dropped, or did not survive a failover. A new one would skip changes."
            }
            Self::WrongSlotKind => "The slot was made for something else.",
            Self::SlotInvalidated => {
                "The slot fell further behind than max_slot_wal_keep_size, or sat idle for too long."
            }
            Self::SlotAhead(_) => {
                "The target was restored from a backup, or the slot was recreated, advanced or read by another client."
            }
        }
    }
}

/// Checks that the source's history holds everything up to `newest`, the highest LSN whose changes the target has.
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
        Some(slot) if !slot.fits => Err(Gap::WrongSlotKind),
        Some(slot) if slot.invalidated => Err(Gap::SlotInvalidated),
        Some(Slot { confirmed: Some(confirmed), .. }) if *confirmed > progress => {
            Err(Gap::SlotAhead(*confirmed))
        }
        Some(Slot { confirmed: None, .. }) => Err(Gap::WrongSlotKind),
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
    fn a_restored_source_lacks_the_last_commit_or_has_one_in_the_quiet_range() {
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
