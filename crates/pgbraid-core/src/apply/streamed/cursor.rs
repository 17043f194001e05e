//! How far a writer has come through a streamed transaction, and its savepoints.
//!
//! A savepoint is set where a sub-transaction starts, but not at each: what lies between the last
//! savepoint and a rolled-back sub-transaction can be applied again from the spool.

use super::changes_file::ChangesFile;
use crate::apply::change::Change;
use crate::apply::schedule::BatchId;

/// Past 64 sub-transactions in one transaction, every snapshot on the target gets slower.
const MAX_SAVEPOINTS: usize = 60;
/// Less than this is cheaper to apply again than to protect.
const WORTH_A_SAVEPOINT: u64 = 32 * 1024;

#[derive(Debug)]
pub(super) struct Run {
    pub(super) writer: usize,
    pub(super) batch_id: BatchId,
    pub(super) has_begun: bool,
    /// The offset in the journal up to which the writer has been given work.
    pub(super) cursor: u64,
    /// The changes that it has been given, any that were undone included.
    pub(super) changes: u64,
    /// The offset of each savepoint.
    savepoints: Vec<u64>,
    /// The writer has yet to be told to return to the last savepoint.
    must_return: bool,
}

/// Work for a writer, in the order of its fields.
#[derive(Debug, Default)]
pub(crate) struct SpoolSegment {
    pub(crate) begins: bool,
    pub(crate) returns_to: Option<usize>,
    pub(crate) savepoint: Option<usize>,
    pub(crate) changes: Vec<Change>,
    pub(crate) is_last: bool,
    pub(crate) changes_so_far: u64,
}

impl Run {
    pub(super) fn new(writer: usize, batch_id: BatchId) -> Self {
        Self {
            writer,
            batch_id,
            has_begun: false,
            cursor: 0,
            changes: 0,
            savepoints: Vec::new(),
            must_return: false,
        }
    }

    pub(super) fn is_rewinding(&self) -> bool {
        self.must_return
    }

    /// Goes back to `offset` or before, and returns how much stays applied.
    pub(super) fn rewind(&mut self, offset: u64) -> u64 {
        self.savepoints.retain(|&savepoint| savepoint <= offset);
        (self.cursor, self.must_return) = (self.savepoints.last().copied().unwrap_or(0), true);
        self.cursor
    }

    /// The next portion without its changes, and the offset at which they must stop, at most `end`.
    pub(super) fn plan(&mut self, file: &ChangesFile, end: u64, may_abort: bool) -> (SpoolSegment, u64) {
        let returns_to = std::mem::take(&mut self.must_return).then(|| self.savepoints.len() - 1);
        let mut segment = SpoolSegment { begins: !self.has_begun, returns_to, ..SpoolSegment::default() };
        if !may_abort {
            return (segment, end);
        }
        if self.next_savepoint(file) == Some(self.cursor) {
            segment.savepoint = Some(self.savepoints.len());
            self.savepoints.push(self.cursor);
        }
        (segment, self.next_savepoint(file).map_or(end, |next| next.min(end)))
    }

    /// The second half of the savepoints lie ever further apart, so that they last.
    fn next_savepoint(&self, file: &ChangesFile) -> Option<u64> {
        let last = self.savepoints.last().copied().unwrap_or(0);
        let distance = match self.savepoints.len() {
            MAX_SAVEPOINTS.. => return None,
            count if count < MAX_SAVEPOINTS / 2 => WORTH_A_SAVEPOINT.min(file.length() / 8).max(1),
            _ => last / 2 + 1,
        };
        file.part_from(self.cursor.max(last + distance))
    }
}
