//! Transactions that the source sends while they are still running.
//!
//! Each is written to the spool as it arrives, and always applied from there. Applying it before its commit is
//! speculation: a chunk can arrive before a transaction that it depends on, hold an insert that failed on the source,
//! or belong to a savepoint whose abort is never sent. So a failure before the commit is not reported as an error. The
//! work is rolled back, and done again at the commit.
//!
//! If the spool cannot keep a transaction, it is *discarded*: its later chunks are skipped, and if it commits, the
//! source is asked to send it again as a whole.

mod changes_file;
mod cursor;

use std::time::Duration;

use hashbrown::HashMap;

pub(crate) use cursor::SpoolSegment;

use super::assembler::XactScope;
use super::change::{Change, Effect};
use super::schedule::BatchId;
use crate::Lsn;
use crate::protocol::Xid;
use crate::relation::Strategy;
use changes_file::ChangesFile;
use cursor::Cursor;

/// Changes are written to the spool in blocks of at most about this size.
const BLOCK: usize = 256 * 1024;
/// A streamed transaction that is too small to get a writer early still gets one after this long.
const LONGEST_WAIT_FOR_WRITER: Duration = Duration::from_millis(100);

pub type SpoolError = String;

/// A growing file for each running transaction.
pub trait Spool: std::fmt::Debug {
    /// Writes at the end of a transaction's file, which is at `offset`.
    fn write(&mut self, xid: Xid, offset: u64, bytes: &[u8]) -> Result<(), SpoolError>;

    fn read(&mut self, xid: Xid, offset: u64, bytes: &mut [u8]) -> Result<(), SpoolError>;

    /// Frees all of a transaction's file from `length` on.
    fn truncate(&mut self, xid: Xid, length: u64);
}

/// One running transaction, or one that has ended and waits for its turn.
#[derive(Debug, Default)]
struct StreamedXact {
    file: ChangesFile,
    scope: XactScope,
    /// Why the transaction was discarded, if it was.
    needs_resend: Option<String>,
    /// The transaction gets no writer before its turn.
    is_deferred: bool,
    noticed_at: Option<Duration>,
    /// The changes before this offset may be applied: all transactions received before them have committed on the
    /// target.
    runnable: u64,
    /// The next value of `runnable`.
    gate: Option<Gate>,
    /// Set at the transaction's end: the end LSN of the last earlier transaction that has changes for the target.
    follows: Option<Lsn>,
    cursor: Option<Cursor>,
    /// The bytes that were applied, and must be applied again because no savepoint was close enough.
    redone: u64,
}

/// The changes before `offset` may be applied once the applied LSN has reached `lsn`.
#[derive(Debug, Clone, Copy)]
struct Gate {
    offset: u64,
    lsn: Lsn,
}

/// How a streamed transaction is applied, now that it has ended.
#[derive(Debug)]
pub(crate) enum StreamOutcome {
    /// The transaction is small, and these are all its changes.
    Small(Vec<Change>),
    /// The transaction stays in the spool until [`StreamedXacts::remove`].
    Spooled,
    NeedsResend(String),
}

/// A streamed transaction, and the target transaction in which it is applied.
#[derive(Debug, Clone, Copy)]
pub(crate) struct Assignment {
    pub(crate) xid: Xid,
    pub(crate) writer: usize,
    pub(crate) batch_id: BatchId,
}

/// All the streamed transactions of one connection.
#[derive(Debug)]
pub(crate) struct StreamedXacts {
    all: HashMap<Xid, StreamedXact>,
    spool: Box<dyn Spool>,
    spool_limit: u64,
    /// The most memory for a segment, and also for the indexes of all spool files together.
    segment_bytes: usize,
    /// Records of the current chunk that are not in the spool yet.
    block: Vec<u8>,
    /// Target transactions that are no longer wanted, and whose writers have not been told.
    abandoned: Vec<(usize, BatchId)>,
    /// The bytes in the spool of transactions that have ended.
    ended_bytes: u64,
}

impl StreamedXacts {
    pub(crate) fn new(spool: Box<dyn Spool>, spool_limit: u64, segment_bytes: usize) -> Self {
        let (all, block, abandoned) = Default::default();
        Self { all, spool, spool_limit, segment_bytes, block, abandoned, ended_bytes: 0 }
    }

    pub(crate) fn set_limits(&mut self, spool_limit: u64, segment_bytes: usize) {
        (self.spool_limit, self.segment_bytes) = (spool_limit, segment_bytes);
    }

    /// The number of transactions that are running or wait for their turn.
    pub(crate) fn count(&self) -> usize {
        self.all.len()
    }

    /// Whether any transaction has not ended yet.
    pub(crate) fn is_any_running(&self) -> bool {
        self.all.values().any(|stream| stream.follows.is_none())
    }

    pub(crate) fn contains(&self, xid: Xid) -> bool {
        self.all.contains_key(&xid)
    }

    pub(crate) fn spooled_bytes(&self) -> u64 {
        self.all.values().map(|stream| stream.file.length()).sum()
    }

    pub(crate) fn is_empty(&self, xid: Xid) -> bool {
        self.all.get(&xid).is_none_or(|stream| stream.file.length() == 0)
    }

    /// Whether ended transactions fill much of the spool. It is then better to wait for them than to read on.
    pub(crate) fn is_congested(&self) -> bool {
        self.ended_bytes > self.spool_limit / 2
    }

    pub(crate) fn open(&mut self, xid: Xid, is_first: bool) {
        if is_first {
            self.remove(xid);
        }
        let needs_resend = || (!is_first).then(|| "its first chunk did not arrive".into());
        self.all
            .entry(xid)
            .or_insert_with(|| StreamedXact { needs_resend: needs_resend(), ..StreamedXact::default() });
    }

    /// The scope for a transaction's changes, unless the transaction was discarded.
    pub(crate) fn scope(&mut self, xid: Xid) -> Option<&mut XactScope> {
        self.all.get_mut(&xid).filter(|stream| stream.needs_resend.is_none()).map(|stream| &mut stream.scope)
    }

    /// Adds a change that `subxid`, the transaction or one of its subtransactions, made.
    pub(crate) fn push(&mut self, xid: Xid, subxid: Xid, effect: &Effect) {
        let Some(stream) = self.all.get_mut(&xid) else { return };
        for tuple in stream
            .file
            .encode((subxid != xid).then_some(subxid), effect, &mut self.block)
            .into_iter()
            .flatten()
        {
            if tuple.as_bytes().len() < BLOCK {
                self.block.extend_from_slice(tuple.as_bytes());
            } else {
                self.flush(xid);
                self.write(xid, tuple.as_bytes());
            }
        }
        // A trigger may read any table, so it has to see every earlier commit.
        if matches!(effect, Effect::Row(table, _) if table.strategy == Strategy::HasTriggers) {
            self.defer(xid);
        }
        if self.block.len() >= BLOCK.min(self.segment_bytes) {
            self.flush(xid);
        }
    }

    /// Writes out what is left of the current chunk.
    pub(crate) fn flush(&mut self, xid: Xid) {
        let mut block = std::mem::take(&mut self.block);
        self.write(xid, &block);
        block.clear();
        self.block = block;
    }

    fn write(&mut self, xid: Xid, bytes: &[u8]) {
        let index_bytes: usize = self.all.values().map(|stream| stream.file.index_bytes()).sum();
        let written = if bytes.is_empty() || self.scope(xid).is_none() {
            Ok(())
        } else if self.spooled_bytes() + bytes.len() as u64 > self.spool_limit {
            Err("the spool reached --spool-limit".into())
        } else if index_bytes > self.segment_bytes {
            Err("it has more sub-transactions than --memory allows".into())
        } else {
            self.all.get_mut(&xid).map_or(Ok(()), |stream| stream.file.append(xid, bytes, &mut *self.spool))
        };
        written.unwrap_or_else(|cause| self.discard(xid, cause));
    }

    /// Discards the transaction whose chunk is being received.
    pub(crate) fn discard_chunk(&mut self, xid: Xid, cause: String) {
        self.block.clear();
        self.discard(xid, cause);
    }

    pub(crate) fn discard_running(&mut self, cause: &str) {
        let running: Vec<Xid> =
            self.all.iter().filter(|(_, it)| it.follows.is_none()).map(|(xid, _)| *xid).collect();
        running.into_iter().for_each(|xid| self.discard(xid, cause.into()));
    }

    /// Whether a transaction that is still running has changes for the target table with this OID.
    pub(crate) fn is_running_on(&self, target_oid: u32) -> bool {
        self.all.values().any(|stream| stream.follows.is_none() && stream.file.uses(target_oid))
    }

    fn discard(&mut self, xid: Xid, cause: String) {
        self.remove(xid);
        self.all.insert(
            xid,
            StreamedXact { needs_resend: Some(cause), is_deferred: true, ..StreamedXact::default() },
        );
    }

    /// Undoes a subtransaction, and with it every change that followed its first change.
    pub(crate) fn abort_subxact(&mut self, xid: Xid, subxid: Xid) {
        let Some(stream) = self.all.get_mut(&xid) else { return };
        let Some(length) = stream.file.cut_at(subxid) else { return };
        self.spool.truncate(xid, length);
        (stream.runnable, stream.gate) = (stream.runnable.min(length), None);
        self.rewind(xid, length);
    }

    /// The subtransactions that made changes and are not known to be rolled back.
    pub(crate) fn subxids(&self, xid: Xid) -> Vec<Xid> {
        self.all.get(&xid).map(|stream| stream.file.subxids()).unwrap_or_default()
    }

    /// Ends a transaction at `commit`, without the subtransactions in `rolled_back`. Returns also whether it has a
    /// marker.
    ///
    /// `follows` is the end LSN of the last earlier transaction that has changes for the target.
    pub(crate) fn close(
        &mut self,
        xid: Xid,
        commit: Lsn,
        rolled_back: &[Xid],
        follows: Lsn,
    ) -> (StreamOutcome, bool) {
        if let Some(offset) = self.all.get_mut(&xid).and_then(|stream| stream.file.omit(rolled_back)) {
            self.rewind(xid, offset);
        }
        let Some(stream) = self.all.get_mut(&xid) else {
            return (StreamOutcome::NeedsResend("none of its chunks arrived".into()), false);
        };
        let (length, is_marked) = (stream.file.length(), stream.scope.is_marked);
        stream.scope.commit = Some(commit);
        let outcome = match stream.needs_resend.take() {
            Some(cause) => StreamOutcome::NeedsResend(cause),
            None if commit < stream.scope.floor => StreamOutcome::NeedsResend(
                "some of its changes are already included in the copy of a table".into(),
            ),
            None if stream.cursor.is_some() || length > self.segment_bytes as u64 => StreamOutcome::Spooled,
            None => match stream.file.read(xid, 0..length, self.segment_bytes, commit, &mut *self.spool) {
                Ok((changes, end)) if end == length => StreamOutcome::Small(changes),
                Ok(_) => StreamOutcome::Spooled,
                Err(cause) => StreamOutcome::NeedsResend(cause),
            },
        };
        if matches!(outcome, StreamOutcome::Spooled) {
            stream.follows = Some(follows);
            self.ended_bytes += length;
        } else {
            self.remove(xid);
        }
        (outcome, is_marked)
    }

    /// Forgets a transaction, and has its work on the target rolled back.
    pub(crate) fn remove(&mut self, xid: Xid) {
        self.defer(xid);
        if let Some(stream) = self.all.remove(&xid) {
            self.ended_bytes -= if stream.follows.is_some() { stream.file.length() } else { 0 };
            self.spool.truncate(xid, 0);
        }
    }

    /// Has a transaction's work rolled back, and not done again before its turn.
    pub(crate) fn defer(&mut self, xid: Xid) {
        if let Some(stream) = self.all.get_mut(&xid) {
            stream.is_deferred = true;
            if let Some(Cursor { writer, batch_id, has_begun: true, .. }) = stream.cursor.take() {
                self.abandoned.push((writer, batch_id));
            }
        }
    }

    /// Takes the writer from a transaction whose target transaction has committed or failed, and so needs no rollback.
    pub(crate) fn release(&mut self, xid: Xid) {
        if let Some(stream) = self.all.get_mut(&xid) {
            (stream.cursor, stream.is_deferred) = (None, true);
        }
    }

    /// Undoes on the target all changes from `offset` on.
    fn rewind(&mut self, xid: Xid, offset: u64) {
        let Some(stream) = self.all.get_mut(&xid) else { return };
        let Some(cursor) = stream.cursor.as_mut().filter(|cursor| cursor.offset > offset) else { return };
        let kept = cursor.rewind(offset);
        stream.redone += offset - kept;
        // Without a limit on the work that is done again, many small rollbacks would cost quadratic time.
        let is_wasteful = stream.redone > 2 * stream.file.length();
        if kept == 0 || is_wasteful {
            self.defer(xid);
            self.all.entry(xid).and_modify(|stream| stream.is_deferred = is_wasteful);
        }
    }

    pub(crate) fn take_abandoned(&mut self) -> Option<(usize, BatchId)> {
        self.abandoned.pop()
    }

    /// The transactions that have a writer.
    pub(crate) fn assignments(&self) -> impl Iterator<Item = Assignment> {
        let assignment =
            |xid, cursor: &Cursor| Assignment { xid, writer: cursor.writer, batch_id: cursor.batch_id };
        self.all.iter().filter_map(move |(&xid, stream)| Some(assignment(xid, stream.cursor.as_ref()?)))
    }

    /// Whether a writer is in a streamed transaction.
    pub(crate) fn holds(&self, writer: usize) -> bool {
        self.assignments().any(|it| it.writer == writer)
            || self.abandoned.iter().any(|&(holder, _)| holder == writer)
    }

    /// Whether a transaction is about to give up locks by rolling back to a savepoint.
    pub(crate) fn is_rewinding(&self, xid: Xid) -> bool {
        self.all.get(&xid).and_then(|stream| stream.cursor.as_ref()).is_some_and(Cursor::is_rewinding)
    }

    /// Marks as runnable the changes whose predecessors have committed. Returns the largest transaction that should
    /// have a writer and has none.
    pub(crate) fn next_candidate(
        &mut self,
        last_change_end: Lsn,
        applied: Lsn,
        now: Duration,
    ) -> Option<Xid> {
        let mut best = None;
        for (&xid, stream) in self.all.iter_mut().filter(|(_, stream)| !stream.is_deferred) {
            let newest =
                Gate { offset: stream.file.length(), lsn: stream.follows.unwrap_or(last_change_end) };
            for gate in [stream.gate.take(), Some(newest)].into_iter().flatten() {
                if gate.lsn > applied {
                    stream.gate = Some(gate);
                    break;
                }
                stream.runnable = gate.offset;
            }
            let has_waited = now >= *stream.noticed_at.get_or_insert(now) + LONGEST_WAIT_FOR_WRITER;
            let needs_writer = has_waited || stream.runnable >= self.segment_bytes as u64 / 4;
            if stream.cursor.is_none() && stream.runnable > 0 && needs_writer {
                best = best.max(Some((stream.runnable, xid)));
            }
        }
        best.map(|(_, xid)| xid)
    }

    /// Gives a transaction a writer, which starts from its first change.
    pub(crate) fn assign(&mut self, xid: Xid, writer: usize, batch_id: BatchId) {
        self.all.entry(xid).and_modify(|stream| stream.cursor = Some(Cursor::new(writer, batch_id)));
    }

    /// The next work for a transaction's writer. If the writer `is_busy`, only a large segment is worth queueing.
    ///
    /// `in_turn` says that everything before the transaction has committed. After an error the transaction is
    /// discarded.
    pub(crate) fn segment(
        &mut self,
        xid: Xid,
        in_turn: bool,
        is_busy: bool,
    ) -> Result<Option<SpoolSegment>, SpoolError> {
        let Some(stream) = self.all.get_mut(&xid) else { return Ok(None) };
        if let Some(cause) = &stream.needs_resend {
            return Err(cause.clone());
        }
        let Some(cursor) = &mut stream.cursor else { return Ok(None) };
        let end = if in_turn { stream.file.length() } else { stream.runnable.max(cursor.offset) };
        let least = if is_busy { self.segment_bytes as u64 / 4 } else { 0 };
        if !in_turn && !cursor.is_rewinding() && end - cursor.offset <= least {
            return Ok(None);
        }
        let (mut segment, end) = cursor.plan(&stream.file, end, stream.follows.is_none());
        let commit = stream.scope.commit.unwrap_or_default();
        match stream.file.read(xid, cursor.offset..end, self.segment_bytes, commit, &mut *self.spool) {
            Ok((changes, reached)) => {
                (cursor.offset, cursor.has_begun) = (reached, true);
                cursor.changes += changes.len() as u64;
                segment.changes_so_far = cursor.changes;
                (segment.changes, segment.is_last) = (changes, in_turn && reached == stream.file.length());
                Ok(Some(segment))
            }
            Err(cause) => {
                self.discard(xid, cause.clone());
                Err(cause)
            }
        }
    }
}
