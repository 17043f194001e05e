//! The queue of received transactions, and how large a batch to cut from it.
//!
//! A batch is cut when a writer takes it, not when it arrives, so its size follows the newest
//! measurement of the target.

use std::collections::VecDeque;
use std::time::Duration;

use crate::Lsn;
use crate::change::{Change, Effect};

/// A batch should keep a writer busy about this long. Longer amortizes the serial tail; shorter
/// spreads a backlog over more writers when the target waits for its disk.
const FULL_BATCH: Duration = Duration::from_millis(100);
/// Less work than this is not worth a second writer's commit.
const WORTH_A_WRITER: Duration = Duration::from_millis(10);
/// A batch with fewer changes is sent in one round trip when it can be, and says little about speed.
pub const SMALL_BATCH: usize = 64;

/// The extent of one source transaction within a queue or batch.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub struct Transaction {
    /// Where its commit record starts.
    pub commit: Lsn,
    /// Where its commit record ends.
    pub end: Lsn,
    changes: usize,
    bytes: usize,
    alone: bool,
}

/// Consecutive whole transactions.
#[derive(Debug, Default)]
pub struct Batch {
    /// The transactions, in commit order.
    pub transactions: Vec<Transaction>,
    /// Their changes, in source order.
    pub changes: Vec<Change>,
    /// The memory that they hold.
    pub bytes: usize,
}

/// Part of a transaction that is too large for a batch.
#[derive(Debug)]
pub struct Piece {
    /// The changes.
    pub changes: Vec<Change>,
    /// The memory that they hold.
    pub bytes: usize,
    /// The transaction's end LSN, with its last piece.
    pub end: Option<Lsn>,
}

/// Transactions that no writer has yet, and the start of the one being received.
#[derive(Debug, Default)]
pub struct Backlog {
    changes: VecDeque<Change>,
    whole: VecDeque<Transaction>,
    open: Option<Transaction>,
    bytes: usize,
}

impl Backlog {
    /// Adds a change to the transaction being received.
    pub fn push(&mut self, change: Change) {
        let open = self.open.get_or_insert(Transaction { commit: change.commit, ..Transaction::default() });
        let size = change.size();
        open.changes += 1;
        open.bytes += size;
        open.alone |= matches!(&change.effect, Effect::Row(table, _) if table.commits_alone);
        self.bytes += size;
        self.changes.push_back(change);
    }

    /// Completes the transaction being received. One without changes leaves no trace.
    pub fn commit(&mut self, end: Lsn) {
        self.whole.extend(self.open.take().map(|open| Transaction { end, ..open }));
    }

    /// Forgets the transaction being received.
    pub fn discard_open(&mut self) {
        if let Some(open) = self.open.take() {
            self.changes.truncate(self.changes.len() - open.changes);
            self.bytes -= open.bytes;
        }
    }

    /// The memory held.
    pub fn bytes(&self) -> usize {
        self.bytes
    }

    /// The first whole transaction.
    pub fn first(&self) -> Option<&Transaction> {
        self.whole.front()
    }

    /// The number of changes in whole transactions, and the memory that they hold.
    pub fn ready(&self) -> (usize, usize) {
        let open = self.open.unwrap_or_default();
        (self.changes.len() - open.changes, self.bytes - open.bytes)
    }

    /// The commit LSN of the first transaction, if it holds more than `max_bytes`.
    pub fn oversized(&self, max_bytes: usize) -> Option<Lsn> {
        self.first().or(self.open.as_ref()).filter(|first| first.bytes > max_bytes).map(|first| first.commit)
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

    /// Takes about `max_bytes` of the first transaction, or its end. `None` if neither has arrived.
    pub fn piece(&mut self, max_bytes: usize) -> Option<Piece> {
        let is_whole = !self.whole.is_empty();
        let first = self.whole.front_mut().or(self.open.as_mut().filter(|open| open.bytes >= max_bytes))?;
        let mut piece = Piece { changes: Vec::new(), bytes: 0, end: None };
        while piece.changes.len() < first.changes && piece.bytes < max_bytes {
            let change = self.changes.pop_front()?;
            piece.bytes += change.size();
            piece.changes.push(change);
        }
        first.changes -= piece.changes.len();
        first.bytes -= piece.bytes;
        self.bytes -= piece.bytes;
        if is_whole && first.changes == 0 {
            piece.end = self.whole.pop_front().map(|first| first.end);
        }
        Some(piece)
    }

    /// Returns a batch that was rolled back to the front.
    pub fn restore(&mut self, batch: Batch) {
        self.bytes += batch.bytes;
        batch.changes.into_iter().rev().for_each(|change| self.changes.push_front(change));
        batch.transactions.into_iter().rev().for_each(|transaction| self.whole.push_front(transaction));
    }
}

/// How fast the target applies changes ahead of their batch's turn.
#[derive(Debug)]
pub struct Pace {
    seconds_per_change: f64,
}

impl Default for Pace {
    /// A slow target, so that the first batches are small and spread over all writers.
    fn default() -> Self {
        Self { seconds_per_change: 100e-6 }
    }
}

impl Pace {
    /// Takes in one batch's time. A single wait for a lock moves the estimate by a factor of two at most.
    pub fn observe(&mut self, changes: usize, time: Duration) {
        if changes >= SMALL_BATCH / 2 {
            let ratio = time.as_secs_f64() / changes as f64 / self.seconds_per_change;
            self.seconds_per_change =
                (self.seconds_per_change * ratio.clamp(1.0 / 16.0, 4.0).sqrt()).clamp(1e-6, 1e-2);
        }
    }

    fn changes_in(&self, time: Duration) -> usize {
        ((time.as_secs_f64() / self.seconds_per_change) as usize).max(SMALL_BATCH)
    }

    /// The number of changes in a full batch.
    pub fn full_batch(&self) -> usize {
        self.changes_in(FULL_BATCH)
    }

    /// The fewest changes for which to start another writer while one is busy.
    pub fn worth_a_writer(&self) -> usize {
        self.changes_in(WORTH_A_WRITER)
    }
}
