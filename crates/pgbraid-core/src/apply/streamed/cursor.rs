//! Tracks how much of a streamed transaction its writer has been given, and the savepoints on the target.
//!
//! A savepoint is set where a subtransaction starts, but not for each one. If a subtransaction is rolled back, the
//! changes between the last savepoint and its start are applied again from the spool.

use super::changes_file::ChangesFile;
use crate::apply::change::Change;
use crate::apply::schedule::BatchId;

/// Past 64 subtransactions in one transaction, every snapshot on the target gets slower.
const MAX_SAVEPOINTS: usize = 60;
/// Fewer bytes than this are cheaper to apply again than to protect with a savepoint.
const WORTH_A_SAVEPOINT: u64 = 32 * 1024;

#[derive(Debug, Default)]
pub(super) struct Cursor {
    pub(super) writer: usize,
    pub(super) batch_id: BatchId,
    pub(super) has_begun: bool,
    /// The offset in the spool file up to which the writer has been given work.
    pub(super) offset: u64,
    /// The number of changes that the writer has been given, including any that were rolled back.
    pub(super) changes: u64,
    /// The offset of each savepoint.
    savepoints: Vec<u64>,
    /// The writer has yet to be told to roll back to the last savepoint.
    must_roll_back: bool,
}

/// The next work for a writer. The writer acts on the fields in their order.
#[derive(Debug, Default)]
pub(crate) struct SpoolSegment {
    pub(crate) begins: bool,
    pub(crate) returns_to: Option<usize>,
    pub(crate) savepoint: Option<usize>,
    pub(crate) changes: Vec<Change>,
    pub(crate) is_last: bool,
    pub(crate) changes_so_far: u64,
}

impl Cursor {
    pub(super) fn new(writer: usize, batch_id: BatchId) -> Self {
        Self { writer, batch_id, ..Self::default() }
    }

    pub(super) fn is_rewinding(&self) -> bool {
        self.must_roll_back
    }

    /// Goes back to `offset` or before, and returns the offset up to which the changes stay applied.
    pub(super) fn rewind(&mut self, offset: u64) -> u64 {
        self.savepoints.retain(|&savepoint| savepoint <= offset);
        (self.offset, self.must_roll_back) = (self.savepoints.last().copied().unwrap_or(0), true);
        self.offset
    }

    /// The next segment without its changes, and the offset at which its changes must stop, which is at most `end`.
    pub(super) fn plan(&mut self, file: &ChangesFile, end: u64, may_abort: bool) -> (SpoolSegment, u64) {
        let returns_to = std::mem::take(&mut self.must_roll_back).then(|| self.savepoints.len() - 1);
        let mut segment = SpoolSegment { begins: !self.has_begun, returns_to, ..SpoolSegment::default() };
        if !may_abort {
            return (segment, end);
        }
        if self.next_savepoint(file) == Some(self.offset) {
            segment.savepoint = Some(self.savepoints.len());
            self.savepoints.push(self.offset);
        }
        (segment, self.next_savepoint(file).map_or(end, |next| next.min(end)))
    }

    /// The offset of the next savepoint. Once half of them are used, the distance grows, so that they do not run out.
    fn next_savepoint(&self, file: &ChangesFile) -> Option<u64> {
        let last = self.savepoints.last().copied().unwrap_or(0);
        let distance = match self.savepoints.len() {
            MAX_SAVEPOINTS.. => return None,
            count if count < MAX_SAVEPOINTS / 2 => WORTH_A_SAVEPOINT.min(file.length() / 8).max(1),
            _ => last / 2 + 1,
        };
        file.next_subxact_start(self.offset.max(last + distance))
    }
}
