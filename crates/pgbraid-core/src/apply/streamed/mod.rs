//! Transactions that the source sends while they are still running.
//!
//! Each is written to the spool as it arrives, and always applied from there. Applying it before
//! its commit is speculation: a chunk can arrive before a transaction that it depends on, hold an
//! insert that failed on the source, or belong to a savepoint whose abort is never sent. So nothing
//! that goes wrong then is an error. The work is rolled back, and done again at the commit.
//!
//! A transaction that cannot be kept is *spoiled*: its chunks are passed over, and if it commits
//! it is read from the slot once more, whole.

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
use cursor::Run;

/// Changes are handed to the spool in blocks of at most about this size.
const BLOCK: usize = 256 * 1024;
/// A transaction that is too small to need a head start gets one after this long.
const LINGERING: Duration = Duration::from_millis(100);

/// Why the spool cannot do as asked, for people.
pub type SpoolError = String;

/// A growing file for each running transaction.
pub trait Spool: std::fmt::Debug {
    /// Writes at the end of a transaction's file, which is at `offset`.
    fn write(&mut self, xid: Xid, offset: u64, bytes: &[u8]) -> Result<(), SpoolError>;

    /// Fills `bytes` from a transaction's file.
    fn read(&mut self, xid: Xid, offset: u64, bytes: &mut [u8]) -> Result<(), SpoolError>;

    /// Frees all of a transaction's file from `length` on.
    fn truncate(&mut self, xid: Xid, length: u64);
}

/// One running transaction, or one that has ended and waits for its turn.
#[derive(Debug, Default)]
struct Stream {
    file: ChangesFile,
    scope: XactScope,
    /// Why it cannot be applied from the spool.
    needs_resend: Option<String>,
    /// It is not applied before its turn.
    is_deferred: bool,
    noticed_at: Option<Duration>,
    /// All that was received before this offset of its journal has committed on the target.
    cleared: u64,
    /// The next such offset, and the position that the target must reach for it.
    gate: Option<(u64, Lsn)>,
    /// Once it has ended, the end of the last transaction for the target before it.
    follows: Option<Lsn>,
    run: Option<Run>,
    /// The bytes that were applied, and must be applied again because no savepoint was close enough.
    redone: u64,
}

/// What a transaction amounts to at its end.
#[derive(Debug)]
pub(crate) enum Outcome {
    /// It is small, and these are all its changes.
    Small(Vec<Change>),
    /// It stays in the spool until [`Streams::remove`].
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
pub(crate) struct Streams {
    all: HashMap<Xid, Stream>,
    spool: Box<dyn Spool>,
    spool_limit: u64,
    /// The most memory for a piece, and for all journals' notes together.
    segment_bytes: usize,
    /// Records of the current chunk that are not in the spool yet.
    block: Vec<u8>,
    /// Target transactions that are no longer wanted, and whose writers have not been told.
    abandoned: Vec<(usize, BatchId)>,
    /// The bytes in the spool of transactions that have ended.
    ended_bytes: u64,
}

impl Streams {
    pub(crate) fn new(spool: Box<dyn Spool>, spool_limit: u64, segment_bytes: usize) -> Self {
        let (all, block, abandoned) = Default::default();
        Self { all, spool, spool_limit, segment_bytes, block, abandoned, ended_bytes: 0 }
    }

    pub(crate) fn set_limits(&mut self, spool_limit: u64, segment_bytes: usize) {
        (self.spool_limit, self.segment_bytes) = (spool_limit, segment_bytes);
    }

    /// How many are running or wait for their turn.
    pub(crate) fn count(&self) -> usize {
        self.all.len()
    }

    pub(crate) fn contains(&self, xid: Xid) -> bool {
        self.all.contains_key(&xid)
    }

    /// The bytes in the spool.
    pub(crate) fn spooled_bytes(&self) -> u64 {
        self.all.values().map(|stream| stream.file.length()).sum()
    }

    /// Whether none of a transaction's changes is in the spool.
    pub(crate) fn is_empty(&self, xid: Xid) -> bool {
        self.all.get(&xid).is_none_or(|stream| stream.file.length() == 0)
    }

    /// Whether so much of the spool will be freed by waiting that reading on would only fill it.
    pub(crate) fn is_backed_up(&self) -> bool {
        self.ended_bytes > self.spool_limit / 2
    }

    pub(crate) fn open(&mut self, xid: Xid, is_first: bool) {
        if is_first {
            self.remove(xid);
        }
        let needs_resend = || (!is_first).then(|| "its first chunk did not arrive".into());
        self.all.entry(xid).or_insert_with(|| Stream { needs_resend: needs_resend(), ..Stream::default() });
    }

    /// The scope for a transaction's changes, unless they are passed over.
    pub(crate) fn scope(&mut self, xid: Xid) -> Option<&mut XactScope> {
        self.all.get_mut(&xid).filter(|stream| stream.needs_resend.is_none()).map(|stream| &mut stream.scope)
    }

    /// Adds a change that `subxid`, the transaction or one of its sub-transactions, made.
    pub(crate) fn push(&mut self, xid: Xid, subxid: Xid, effect: &Effect) {
        let Some(stream) = self.all.get_mut(&xid) else { return };
        stream.file.encode(Some(subxid).filter(|&subxid| subxid != xid), effect, &mut self.block);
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
        let notes: usize = self.all.values().map(|stream| stream.file.note_bytes()).sum();
        let written = match (self.spooled_bytes() + self.block.len() as u64, self.all.get_mut(&xid)) {
            _ if self.block.is_empty() => Ok(()),
            (bytes, _) if bytes > self.spool_limit => Err("the spool reached --spool-limit".into()),
            _ if notes > self.segment_bytes => {
                Err("it has more sub-transactions than --memory allows".into())
            }
            (_, Some(stream)) => stream.file.append(xid, &self.block, &mut *self.spool),
            (_, None) => Ok(()),
        };
        self.block.clear();
        self.block.shrink_to(2 * BLOCK);
        written.unwrap_or_else(|cause| self.discard(xid, cause));
    }

    /// Gives up the transaction whose chunk is being received.
    pub(crate) fn discard_chunk(&mut self, xid: Xid, cause: String) {
        self.block.clear();
        self.discard(xid, cause);
    }

    /// Discards the running transactions that have changes for a target table. `arriving` is the one in the current chunk.
    pub(crate) fn discard_users_of(&mut self, target_oid: u32, arriving: Option<Xid>, cause: &str) {
        let users =
            self.all.iter().filter(|(_, stream)| stream.follows.is_none() && stream.file.uses(target_oid));
        for xid in users.map(|(&xid, _)| xid).collect::<Vec<_>>() {
            if arriving == Some(xid) {
                self.discard_chunk(xid, cause.into())
            } else {
                self.discard(xid, cause.into())
            }
        }
    }

    fn discard(&mut self, xid: Xid, cause: String) {
        self.remove(xid);
        self.all.insert(xid, Stream { needs_resend: Some(cause), is_deferred: true, ..Stream::default() });
    }

    /// Undoes a sub-transaction, and with it all that followed its first change.
    pub(crate) fn abort_subxact(&mut self, xid: Xid, subxid: Xid) {
        let Some(stream) = self.all.get_mut(&xid) else { return };
        let Some(length) = stream.file.cut_at(subxid) else { return };
        self.spool.truncate(xid, length);
        (stream.cleared, stream.gate) = (stream.cleared.min(length), None);
        self.rewind(xid, length);
    }

    /// The sub-transactions that made changes and are not known to be rolled back.
    pub(crate) fn subxids(&self, xid: Xid) -> Vec<Xid> {
        self.all.get(&xid).map(|stream| stream.file.subxids()).unwrap_or_default()
    }

    /// Ends a transaction at `commit`, without the sub-transactions in `rolled_back`.
    ///
    /// Returns also whether it is marked. `follows` is the end of the last transaction for the target.
    pub(crate) fn close(
        &mut self,
        xid: Xid,
        commit: Lsn,
        rolled_back: &[Xid],
        follows: Lsn,
    ) -> (Outcome, bool) {
        if let Some(offset) = self.all.get_mut(&xid).and_then(|stream| stream.file.omit(rolled_back)) {
            self.rewind(xid, offset);
        }
        let Some(stream) = self.all.get_mut(&xid) else {
            return (Outcome::NeedsResend("none of its chunks arrived".into()), false);
        };
        let (length, is_marked) = (stream.file.length(), stream.scope.is_marked);
        stream.scope.commit = Some(commit);
        let outcome = match stream.needs_resend.take() {
            Some(cause) => Outcome::NeedsResend(cause),
            None if commit < stream.scope.floor => {
                Outcome::NeedsResend("part of it is in a table's copy".into())
            }
            None if stream.run.is_some() || length > self.segment_bytes as u64 => Outcome::Spooled,
            None => match stream.file.read(xid, 0..length, self.segment_bytes, commit, &mut *self.spool) {
                Ok((changes, end)) if end == length => Outcome::Small(changes),
                Ok(_) => Outcome::Spooled,
                Err(cause) => Outcome::NeedsResend(cause),
            },
        };
        if matches!(outcome, Outcome::Spooled) {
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
            self.ended_bytes -= stream.follows.map_or(0, |_| stream.file.length());
            self.spool.truncate(xid, 0);
        }
    }

    /// Has a transaction's work rolled back, and not done again before its turn.
    pub(crate) fn defer(&mut self, xid: Xid) {
        if let Some(stream) = self.all.get_mut(&xid) {
            stream.is_deferred = true;
            self.abandoned
                .extend(stream.run.take().filter(|run| run.has_begun).map(|run| (run.writer, run.batch_id)));
        }
    }

    /// A transaction's target transaction has committed or failed, so there is nothing to roll back.
    pub(crate) fn release(&mut self, xid: Xid) {
        if let Some(stream) = self.all.get_mut(&xid) {
            (stream.run, stream.is_deferred) = (None, true);
        }
    }

    /// Undoes on the target all from `offset` on.
    fn rewind(&mut self, xid: Xid, offset: u64) {
        let Some(stream) = self.all.get_mut(&xid) else { return };
        let Some(run) = stream.run.as_mut().filter(|run| run.cursor > offset) else { return };
        let kept = run.rewind(offset);
        stream.redone += offset - kept;
        // Doing more again than it holds would make many small rollbacks cost quadratic time.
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
        let assignment = |xid, run: &Run| Assignment { xid, writer: run.writer, batch_id: run.batch_id };
        self.all.iter().filter_map(move |(&xid, stream)| Some(assignment(xid, stream.run.as_ref()?)))
    }

    /// Whether a writer is in a streamed transaction.
    pub(crate) fn holds(&self, writer: usize) -> bool {
        self.assignments().any(|it| it.writer == writer)
            || self.abandoned.iter().any(|&(holder, _)| holder == writer)
    }

    /// Whether a transaction is about to give up locks by returning to a savepoint.
    pub(crate) fn is_rewinding(&self, xid: Xid) -> bool {
        self.all.get(&xid).and_then(|stream| stream.run.as_ref()).is_some_and(Run::is_rewinding)
    }

    /// Lets through the changes whose predecessors have committed, and names the largest transaction
    /// that deserves a writer and has none.
    pub(crate) fn next_candidate(&mut self, last_work: Lsn, committed: Lsn, now: Duration) -> Option<Xid> {
        let mut best = None;
        for (&xid, stream) in self.all.iter_mut().filter(|(_, stream)| !stream.is_deferred) {
            let newest = (stream.file.length(), stream.follows.unwrap_or(last_work));
            for gate in [stream.gate, Some(newest)].into_iter().flatten() {
                stream.gate = Some(gate).filter(|&(_, position)| position > committed);
                if stream.gate.is_some() {
                    break;
                }
                stream.cleared = gate.0;
            }
            let has_lingered = now >= *stream.noticed_at.get_or_insert(now) + LINGERING;
            let is_worthy = has_lingered || stream.cleared >= self.segment_bytes as u64 / 4;
            if stream.run.is_none() && stream.cleared > 0 && is_worthy {
                best = best.max(Some((stream.cleared, xid)));
            }
        }
        best.map(|(_, xid)| xid)
    }

    /// Gives a transaction a writer, which starts from its first change.
    pub(crate) fn assign(&mut self, xid: Xid, writer: usize, batch_id: BatchId) {
        self.all.entry(xid).and_modify(|stream| stream.run = Some(Run::new(writer, batch_id)));
    }

    /// The next work for a transaction's writer. If that `is_busy`, only a full piece is worth queueing.
    ///
    /// In its turn, everything before the transaction has committed. An error spoils it.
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
        let Some(run) = &mut stream.run else { return Ok(None) };
        let end = if in_turn { stream.file.length() } else { stream.cleared.max(run.cursor) };
        let least = if is_busy { self.segment_bytes as u64 / 4 } else { 0 };
        if !in_turn && !run.is_rewinding() && end - run.cursor <= least {
            return Ok(None);
        }
        let (mut segment, end) = run.plan(&stream.file, end, stream.follows.is_none());
        let commit = stream.scope.commit.unwrap_or_default();
        match stream.file.read(xid, run.cursor..end, self.segment_bytes, commit, &mut *self.spool) {
            Ok((changes, reached)) => {
                (run.cursor, run.has_begun) = (reached, true);
                run.changes += changes.len() as u64;
                segment.changes_so_far = run.changes;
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
