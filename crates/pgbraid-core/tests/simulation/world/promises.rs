//! The checks of pgbraid's promises, at each commit on the target and each confirmation to the source.

use std::ops::Range;

use pgbraid_core::Lsn;
use pgbraid_core::apply::{ALLOWANCE, Finish, Job, JobEnd, ProgressUpdate, XactEnd};
use pgbraid_core::protocol::Xid;

use super::writers::{Command, Writer};
use super::{Commit, World};
use crate::schema::{PLAIN, POISON, State, is_deleted_later};
use crate::source::{History, Kind};
use crate::target::PREPARED;

/// The target's rows from the source, once everything before `lsn` is applied.
pub fn expected(history: &History, lsn: Lsn, is_group: bool) -> State {
    let mut state = history.state_at(lsn).clone();
    state[PLAIN].retain(|row| !is_group || !is_deleted_later(PLAIN, row[0]));
    state
}

impl World<'_> {
    pub(super) fn expected(&self, lsn: Lsn) -> State {
        let mut state = expected(&self.history, lsn, self.is_group);
        state[PLAIN].extend(self.holds_poison.then_some(POISON));
        state
    }

    pub(super) fn confirm(&mut self, lsn: Lsn) {
        let durable = &self.commits[0];
        assert!(lsn <= durable.allowed, "an LSN was confirmed that the target does not allow");
        assert!(
            durable.resume.is_none_or(|resume| lsn <= resume.from),
            "a folded transaction would not be sent again"
        );
        for transaction in
            self.history.transactions.iter().filter(|it| (durable.lsn..lsn).contains(&it.commit))
        {
            let is_work = match transaction.kind {
                Kind::Commit => self.history.kept(transaction).next().is_some(),
                Kind::Prepare => self.two_phase_at.is_some() && !transaction.entries.is_empty(),
                Kind::Finish(commits, place) => {
                    commits && !self.history.transactions[place].entries.is_empty()
                }
                Kind::Abort => false,
            };
            let is_durable = durable.out_of_order.iter().any(|range| range.contains(&transaction.commit));
            assert!(!is_work || is_durable, "a transaction was confirmed before it was durable");
        }
        assert!(
            self.restorable.iter().all(|&(end, allowed)| lsn < end || lsn > allowed),
            "a restored target would not notice that it lacks confirmed changes"
        );
        self.tally.count("confirmation ahead", lsn > durable.lsn.max(self.confirmed));
        self.confirmed = self.confirmed.max(lsn);
    }

    /// A two-phase command waits for the disk, so it makes all earlier commits durable too.
    fn after_two_phase(&mut self) {
        self.flush();
        self.commits[0].target = self.target.clone();
    }

    pub(super) fn prepare(&mut self, writer: usize, xid: Xid) {
        self.target.prepare(writer, xid);
        self.after_two_phase();
    }

    fn finish(&mut self, xid: Xid, commits: bool) {
        let is_prepared = self.target.prepared.contains(&xid);
        assert!(is_prepared || !commits, "a transaction is committed that is not prepared");
        if is_prepared {
            self.target.end(PREPARED + xid as usize, commits);
            self.after_two_phase();
        }
    }

    pub(super) fn commit(
        &mut self,
        writer: usize,
        update: ProgressUpdate,
        records: &[XactEnd],
        finish: Option<Finish>,
    ) {
        if let Some(Finish::RollBackFirst(xid)) = finish {
            self.finish(xid, false);
        }
        let mut recorded = self.newest().recorded.clone();
        for end in records {
            match *end {
                XactEnd::Commit => panic!("an ordinary commit is recorded"),
                XactEnd::Prepare(xid, _) => {
                    let is_there =
                        self.target.prepared.contains(&xid) || finish == Some(Finish::RollBackFirst(xid));
                    assert!(
                        is_there && recorded.insert(xid),
                        "a transaction is recorded twice, or is not prepared"
                    )
                }
                XactEnd::Finish(xid, _) => assert!(recorded.remove(&xid), "a transaction has no record"),
            }
        }
        self.target.end(writer, true);
        let ProgressUpdate { from, to, .. } = update;
        assert!(self.hold.is_none_or(|hold| to <= hold), "a hold was passed");
        assert_eq!(from, self.newest().lsn, "a batch committed out of turn");
        assert!(!self.history.transactions.iter().any(|it| it.commit < to && to < it.end));
        assert!(!self.holds_poison || self.history.poisoned >= Some(to), "a conflict passed in silence");
        assert!((to.0..=to.0 + ALLOWANCE).contains(&update.allowed.0));

        let mut out_of_order = self.newest().out_of_order.clone();
        out_of_order.retain(|range| range.end > to);
        if out_of_order.is_empty() {
            assert_eq!(self.target.state(), self.expected(to), "the target is not the source at {to}");
        }
        if self.expected(from) != self.expected(to) {
            self.restorable.push((to, self.newest().allowed));
        }
        let allowed = self.newest().allowed.max(update.allowed);
        self.tally.count("commit inside a folded transaction", update.resume.is_some());
        self.commits.push(Commit {
            lsn: to,
            allowed,
            resume: update.resume,
            out_of_order,
            recorded,
            committed: None,
            target: self.target.clone(),
        });
        if update.durable {
            self.flush();
        }
        if let Some(Finish::CommitAfter { xid, end }) = finish {
            assert!(self.newest().recorded.contains(&xid), "a transaction is committed that has no record");
            self.finish(xid, true);
            self.commits[0].committed = Some((xid, end));
            assert_eq!(self.target.state(), self.expected(end), "the target is not the source at {end}");
        }
    }

    pub(super) fn flush(&mut self) {
        self.commits.drain(..self.commits.len() - 1);
    }

    pub(super) fn commit_out_of_order(&mut self, writer: usize, range: Range<Lsn>, others: &[Writer]) {
        let Commit { lsn, out_of_order, .. } = self.newest().clone();
        assert!(
            self.limits.is_relaxed && lsn <= range.start,
            "the progress row passed a batch before its commit"
        );
        let is_covered = |command: &Command| matches!(command, Command::Run(Job { end: JobEnd::CommitOutOfOrder(other), .. }, _) if range.contains(&other.start));
        assert!(
            !others.iter().flat_map(|other| &other.commands).any(is_covered),
            "a range covers an uncommitted batch"
        );
        let out_of_order = [&out_of_order[..], &[range]].concat();
        self.target.end(writer, true);
        self.commits.push(Commit { out_of_order, target: self.target.clone(), ..self.newest().clone() });
    }
}
