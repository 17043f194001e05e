//! The queue of received transactions, and the batches that are cut from it.
//!
//! A batch is cut when a writer takes it, not when it arrives, so its size follows the newest
//! measurement of the target.

use std::collections::VecDeque;
use std::ops::Range;

use super::change::{Change, Effect, PreparedOutcome, XactEnd};
use super::progress::Commit;
use crate::Lsn;
use crate::protocol::{CommitInfo, Xid};

/// The memory that a PREPARE, COMMIT PREPARED or ROLLBACK PREPARED holds, apart from any changes.
const TWO_PHASE_BYTES: usize = 256;

/// One source transaction in the received queue or in a batch. Its changes are kept in a shared list.
#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub struct Transaction {
    /// Where the commit record starts and ends.
    pub commit: Lsn,
    pub end: Lsn,
    /// The commit time, in microseconds since 2000.
    pub time: i64,
    pub close: XactEnd,
    /// If this is set, the changes are in the spool under this transaction ID.
    pub spooled: Option<Xid>,
    /// Whether the transaction needs a target transaction of its own.
    pub alone: bool,
    /// Whether the source may have rolled back every change that it streamed for the transaction.
    pub may_be_empty: bool,
    /// Whether it changes the schema. It is then applied in segments, like a large one.
    pub has_ddl: bool,
    /// Whether some of its changes have been taken as a segment.
    is_begun: bool,
    changes: usize,
    bytes: usize,
}

impl Transaction {
    /// The commit, unless the source might leave the transaction out as empty when it decodes the same WAL again.
    pub fn certain_commit(&self) -> Option<Commit> {
        let commits = matches!(self.close, XactEnd::Commit | XactEnd::Finish(_, PreparedOutcome::Commit));
        (commits && !self.may_be_empty).then_some(Commit { lsn: self.commit, time: self.time })
    }
}

/// Consecutive whole transactions in commit order, their changes in source order, and the memory that those hold.
#[derive(Debug, Default)]
pub struct Batch {
    pub transactions: Vec<Transaction>,
    pub changes: Vec<Change>,
    pub bytes: usize,
}

/// Consecutive changes of a transaction that is too large for a batch.
#[derive(Debug)]
pub struct Segment {
    pub changes: Vec<Change>,
    pub bytes: usize,
    /// The transaction, if this is its last segment.
    pub last_of: Option<Transaction>,
}

/// Transactions that no writer has yet, and the start of the one being received.
#[derive(Debug, Default)]
pub struct ReceivedQueue {
    changes: VecDeque<Change>,
    whole: VecDeque<Transaction>,
    open: Option<Transaction>,
    bytes: usize,
}

impl ReceivedQueue {
    pub fn push(&mut self, change: Change) {
        let open = self.open.get_or_insert(Transaction { commit: change.commit, ..Transaction::default() });
        let size = change.size();
        open.changes += 1;
        open.bytes += size;
        open.has_ddl |= matches!(change.effect, Effect::Ddl(_));
        open.alone |= open.has_ddl || matches!(&change.effect, Effect::Row(table, _) if table.commits_alone);
        self.bytes += size;
        self.changes.push_back(change);
    }

    /// Completes the transaction being received, and says whether it gives the target anything to do.
    pub fn close(&mut self, record: Range<Lsn>, time: i64, close: XactEnd) -> bool {
        let (commit, end) = (record.start, record.end);
        let is_finish = matches!(close, XactEnd::Finish(..));
        let Some(mut open) = self.open.take().or(is_finish.then(Transaction::default)) else { return false };
        if close != XactEnd::Commit {
            (open.alone, open.bytes) = (true, open.bytes + TWO_PHASE_BYTES);
            self.bytes += TWO_PHASE_BYTES;
        }
        self.whole.push_back(Transaction { commit, end, time, close, ..open });
        true
    }

    /// Queues a transaction whose changes are in the spool. It counts as holding `bytes`.
    pub fn push_spooled(&mut self, info: CommitInfo, close: XactEnd, bytes: usize, may_be_empty: bool) {
        let CommitInfo { xid, at: commit, end, time } = info;
        let transaction =
            Transaction { commit, end, time, close, may_be_empty, bytes, ..Transaction::default() };
        self.bytes += bytes;
        self.whole.push_back(Transaction { spooled: Some(xid), alone: true, ..transaction });
    }

    /// Removes the transaction whose PREPARE is at `lsn`, and returns its changes, if they can be moved to a later
    /// place. Call it between transactions.
    pub fn take_prepared(&mut self, lsn: Lsn) -> Option<Vec<Change>> {
        let at = self.whole.binary_search_by_key(&lsn, |it| it.commit).ok()?;
        let end = self.changes.len() - self.whole.range(at + 1..).map(|later| later.changes).sum::<usize>();
        let (prepared, changes) = (&self.whole[at], end - self.whole[at].changes..end);
        if prepared.spooled.is_some()
            || prepared.is_begun
            || self.whole.range(at..).any(|later| later.has_ddl)
            || self.changes.range(changes.clone()).any(|it| it.barrier)
        {
            return None;
        }
        self.bytes -= self.whole.remove(at)?.bytes;
        Some(self.changes.drain(changes).collect())
    }

    pub fn discard_open(&mut self) {
        if let Some(open) = self.open.take() {
            self.changes.truncate(self.changes.len() - open.changes);
            self.bytes -= open.bytes;
        }
    }

    pub fn has_changes(&self) -> bool {
        !self.changes.is_empty()
    }

    pub fn bytes(&self) -> usize {
        self.bytes
    }

    pub fn first(&self) -> Option<&Transaction> {
        self.whole.front()
    }

    /// The number of changes in whole transactions, and the memory that they hold.
    pub fn ready(&self) -> (usize, usize) {
        let (changes, bytes) = self.open.as_ref().map_or((0, 0), |open| (open.changes, open.bytes));
        (self.changes.len() - changes, self.bytes - bytes)
    }

    /// The commit LSN of the first transaction, if that holds more than `max_bytes` or changes the schema.
    pub fn needs_segments(&self, max_bytes: usize) -> Option<Lsn> {
        let first = self.first().or(self.open.as_ref())?;
        ((first.bytes > max_bytes || first.has_ddl) && !matches!(first.close, XactEnd::Finish(..)))
            .then_some(first.commit)
    }

    /// Takes the first transaction, and those after it that fit the limits and that `joins` accepts.
    pub fn cut(
        &mut self,
        max_changes: usize,
        max_bytes: usize,
        joins: impl Fn(&Transaction) -> bool,
    ) -> Batch {
        let (mut batch, mut changes) = (Batch::default(), 0);
        while let Some(next) = self.whole.front() {
            let fits = changes + next.changes <= max_changes && batch.bytes + next.bytes <= max_bytes;
            if batch.transactions.last().is_some_and(|last| last.alone || next.alone || !fits || !joins(next))
            {
                break;
            }
            changes += next.changes;
            batch.bytes += next.bytes;
            batch.transactions.extend(self.whole.pop_front());
        }
        batch.changes = self.changes.drain(..changes).collect();
        self.bytes -= batch.bytes;
        batch
    }

    /// Takes about `max_bytes` of the first transaction, or all the rest. Returns `None` if too little has arrived,
    /// unless the input `is_waiting` for what has.
    pub fn segment(&mut self, max_bytes: usize, is_waiting: bool) -> Option<Segment> {
        let is_whole = !self.whole.is_empty();
        let first = self
            .whole
            .front_mut()
            .or(self.open.as_mut().filter(|open| is_waiting || open.bytes >= max_bytes))?;
        let mut segment = Segment { changes: Vec::new(), bytes: 0, last_of: None };
        while segment.changes.len() < first.changes && segment.bytes < max_bytes {
            let change = self.changes.pop_front()?;
            segment.bytes += change.size();
            segment.changes.push(change);
        }
        first.is_begun = true;
        first.changes -= segment.changes.len();
        first.bytes -= segment.bytes;
        self.bytes -= segment.bytes;
        if is_whole && first.changes == 0 {
            self.bytes -= first.bytes;
            segment.last_of = self.whole.pop_front();
        }
        Some(segment)
    }

    /// Puts a batch that was rolled back at the front of the received queue again.
    pub fn restore(&mut self, batch: Batch) {
        self.bytes += batch.bytes;
        batch.changes.into_iter().rev().for_each(|change| self.changes.push_front(change));
        batch.transactions.into_iter().rev().for_each(|transaction| self.whole.push_front(transaction));
    }
}
