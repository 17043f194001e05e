//! Under `--commit-order relaxed`, commits a batch as soon as it is applied, if it depends on no uncommitted batch.
//!
//! The progress row cannot move past the earlier batches. So the batch records its own range of commit LSNs, in the
//! same transaction. A later stream skips the commits in such a range. The commit that takes the progress row past the
//! range deletes the record.
//!
//! A transaction is prepared before its turn in the same way, with either commit order, but needs no such record.
//!
//! A commit that has been sent cannot be rolled back, so the batch leaves the queue. Until that commit is answered, no
//! batch that comes later in the source's order commits in its turn.

use std::ops::Range;

use super::local_xact::{LocalXact, Mode};
use super::{Action, Counters, Engine, Failure, Job, JobEnd, StopReason};
use crate::Lsn;
use crate::apply::batch::Batch;
use crate::apply::change::Effect;

/// Whether the stream shows all that the batch depends on. It does not for a table with a second unique index.
pub(super) fn is_independent(batch: &Batch) -> bool {
    batch
        .changes
        .iter()
        .all(|change| matches!(&change.effect, Effect::Row(table, _) if !table.hidden_dependencies))
}

fn lsn_range(xact: &LocalXact) -> Range<Lsn> {
    let transactions = &xact.contents.batch().expect("only a batch commits out of order").transactions;
    transactions[0].commit..transactions[transactions.len() - 1].end
}

impl Engine {
    pub(super) fn commit_out_of_order(&mut self) -> Option<Action> {
        // A batch that was cut after a rollback can have transactions on both sides of one that is still committing.
        // Its range would cover that one too.
        let surrounds_another = |xact: &LocalXact| {
            self.committing_out_of_order.iter().any(|other| lsn_range(xact).contains(&lsn_range(other).start))
        };
        let is_ready = |xact: &LocalXact| {
            xact.mode == Mode::OutOfOrder
                && self.writers[xact.writer].unanswered == 0
                && !surrounds_another(xact)
                && (xact.prepares().is_none() || self.has_room_to_prepare(xact))
        };
        let at = 1 + self.xacts.iter().skip(1).position(is_ready)?;
        let xact = self.xacts.remove(at)?;
        let end = xact.prepares().map_or_else(|| JobEnd::CommitOutOfOrder(lsn_range(&xact)), JobEnd::Prepare);
        let job = Job { batch_id: xact.batch_id, end, ..Job::default() };
        let action = Action::Run { writer: xact.writer, job };
        self.committing_out_of_order.push(xact);
        Some(action)
    }

    /// Whether the target would still have no more prepared transactions than the source has had at once. The user may
    /// have set `max_prepared_transactions` no higher than that.
    fn has_room_to_prepare(&self, xact: &LocalXact) -> bool {
        let earlier = self.xacts.iter().filter(|other| other.batch_id < xact.batch_id);
        let coming = earlier.chain(&self.committing_out_of_order).filter_map(LocalXact::prepares).count();
        self.prepared.count() + coming < self.receiver.most_prepared
    }

    /// Whether a transaction that commits before `lsn` on the source is committing out of order now.
    pub(super) fn is_committing_before(&self, lsn: Lsn) -> bool {
        self.committing_out_of_order.iter().any(|xact| lsn_range(xact).start < lsn)
    }

    pub(super) fn on_out_of_order_commit(&mut self, at: usize, failure: Option<Box<Failure>>) {
        let xact = self.committing_out_of_order.swap_remove(at);
        let range = lsn_range(&xact);
        let transactions = xact.contents.batch().map_or(&[][..], |batch| &batch.transactions);
        match failure {
            Some(failure) if failure.is_unpreparable => {
                self.ask_for_resend(range.start, failure.problem.message, true)
            }
            // The batch has lost its place in the queue, so the next stream has to receive it again.
            Some(failure) => {
                self.stop(StopReason::Refused { commit: range.start, was_replayed: false, failure })
            }
            None if xact.prepares().is_some() => {
                self.prepared.acknowledge(transactions[0].clone(), xact.keys);
                self.counters += Counters { prepared: 1, prepared_early: 1, ..xact.counts };
            }
            None => {
                self.out_of_order_ends.push(range.end);
                let transactions = transactions.len() as u64;
                self.counters += Counters { transactions, batches: 1, overtakes: 1, ..xact.counts };
            }
        }
    }
}
