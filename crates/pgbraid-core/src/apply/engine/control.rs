//! What the caller can change and see while a stream runs.

use std::time::Duration;

use super::{Counters, Engine, Gauges};
use crate::Lsn;
use crate::apply::batch::Transaction;
use crate::protocol::Xid;

impl Engine {
    /// Ends the stream at the first transaction boundary at or after `lsn`.
    pub fn stop_at(&mut self, lsn: Lsn) {
        self.receiver.stop_at(lsn);
    }

    /// Ends the stream at the next transaction boundary, or at an earlier one where it waits for another node.
    pub fn stop_soon(&mut self) {
        self.stops_at_dependency = true;
        self.stop_at(Lsn::default());
    }

    /// Ends the stream just before the first transaction that commits at or after `lsn`. Streaming must be off.
    pub fn stop_before(&mut self, lsn: Lsn) {
        self.receiver.stop_before(lsn);
    }

    /// Says whether the source's commits wait for this stream's confirmations.
    pub fn set_synchronous(&mut self, is_synchronous: bool) {
        self.progress.is_synchronous = is_synchronous;
        // Bulk input comes in large passes, which a synchronous commit must not wait for.
        if is_synchronous && self.prefers_bulk() {
            self.stop_soon();
        }
    }

    /// Applies nothing that commits at or after `lsn`. The progress row moves exactly there, unless it is past it.
    pub fn hold_at(&mut self, lsn: Option<Lsn>) {
        self.hold = lsn;
    }

    /// Nothing that commits at or after this is applied for now, because of the hold or of an unmet dependency.
    pub(super) fn apply_limit(&self) -> Option<Lsn> {
        self.hold.into_iter().chain(self.receiver.dependencies.hold()).min()
    }

    /// Whether a transaction with this commit LSN may be applied now.
    pub(super) fn is_due(&self, commit: Lsn) -> bool {
        self.apply_limit().is_none_or(|limit| commit < limit)
    }

    /// The next whole transaction to apply.
    pub(super) fn next_due(&self) -> Option<&Transaction> {
        self.receiver.queue.first().filter(|first| self.is_due(first.commit))
    }

    /// How far the progress row can move once everything that is due has been applied.
    pub(super) fn reachable(&self) -> Lsn {
        // A transaction that is held back proves, as soon as it begins to arrive, that nothing else commits before it.
        let held = self.receiver.arriving().map(|commit| commit.lsn).filter(|&commit| !self.is_due(commit));
        let received = held.unwrap_or_default().max(self.receiver.received);
        self.apply_limit()
            .map_or(received, |limit| limit.min(received))
            .max(self.prepared.visible_end().unwrap_or_default())
    }

    /// Every transaction that commits before this survives a crash of the target.
    pub fn flushed(&self) -> Lsn {
        self.progress.flushed()
    }

    /// The transaction that the source prepared at `lsn`, if it has been received and not applied.
    pub fn prepared_at(&self, lsn: Lsn) -> Option<Xid> {
        self.receiver.prepared_at(lsn)
    }

    /// The target tables that a TRUNCATE has emptied since the last call, each with the commit LSN of the last one. Those
    /// of large and prepared transactions are left out.
    pub fn take_truncated(&mut self) -> impl Iterator<Item = (u32, Lsn)> {
        self.truncated.drain()
    }

    pub fn counters(&self) -> Counters {
        let mut counters = self.counters;
        counters += self.receiver.counters;
        counters
    }

    /// The memory that received changes hold, without the segments that a writer has been given.
    pub fn held_bytes(&self) -> usize {
        self.receiver.queue.bytes() + self.bytes_in_batches()
    }

    pub(super) fn bytes_in_batches(&self) -> usize {
        let xacts = self.xacts.iter().chain(&self.committing_out_of_order);
        xacts.filter_map(|xact| xact.contents.batch()).map(|batch| batch.bytes).sum()
    }

    pub fn gauges(&self, now: Duration) -> Gauges {
        let (receiver, applied) = (&self.receiver, self.progress.applied());
        Gauges {
            reached: match applied >= receiver.last_change_end {
                true => receiver.dependencies.hold().unwrap_or(receiver.received),
                false => applied,
            },
            first_waiting: self
                .xacts
                .iter()
                .find_map(|xact| xact.commit_time)
                .or(receiver.first_commit_time()),
            held_bytes: self.held_bytes(),
            spooled_bytes: receiver.streams.spooled_bytes(),
            open_streams: receiver.streams.count(),
            prepared: self.prepared.count(),
            demoted: self.scheduler.demoted(now).cloned().collect(),
            writers: self.limits.writers,
            writers_reason: self.pool.reason,
            awaited_node: receiver.dependencies.awaited(now).map(Into::into),
        }
    }
}
