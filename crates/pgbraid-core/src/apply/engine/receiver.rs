//! Turns the stream's messages into transactions. Whole ones go into the *received queue*, and those that are still
//! running go into the spool.
//!
//! A prepared transaction that is still queued when its COMMIT PREPARED arrives is *folded*: it moves to the place of
//! that commit, and is applied as an ordinary one. Nobody could have used it on the target in between.
//!
//! A transaction that was prepared before two-phase decoding was switched on arrives only at its COMMIT PREPARED. It
//! then looks like a prepared transaction whose LSN is behind the received one. It is spooled like a streamed
//! transaction, and applied as an ordinary one when the commit follows. The same goes for a folded transaction whose
//! PREPARE an earlier stream has passed.

use std::collections::VecDeque;
use std::ops::Range;
use std::sync::Arc;

use bytes::Bytes;
use hashbrown::HashMap;

use super::lookup::{PendingLookup, Suspended};
use super::{Counters, Limits, Start, StopReason};
use crate::Lsn;
use crate::apply::assembler::{
    Assembler, DecodeStop, Description, Lookup, NotTaken, STATE_SCHEMA, XactScope,
};
use crate::apply::batch::ReceivedQueue;
use crate::apply::bulk::BulkItem;
use crate::apply::causal::Dependencies;
use crate::apply::change::{Change, Effect, PreparedOutcome, Skipped, XactEnd};
use crate::apply::progress::Commit;
use crate::apply::streamed::{Spool, StreamOutcome, StreamedXacts};
use crate::protocol::{CommitInfo, DecodeError, Frame, Message, Xid};
use crate::text::TableName;

/// A transaction that is sent more than this many microseconds after its commit is *late*: the source has a backlog.
const LATE_MICROSECONDS: i64 = 50_000;
/// After this many streamed messages with no commit in between, many more are likely to follow.
const LONG_STREAM_MESSAGES: usize = 2000;
/// A spooled transaction counts as `batch_bytes / SPOOLED_SHARE` bytes, which limits how many wait in the received
/// queue.
const SPOOLED_SHARE: usize = 8;

/// What is being received.
#[derive(Debug)]
enum Open {
    /// The transaction with this commit LSN. It has no scope if it is applied already, or filtered out by its origin.
    Whole(Lsn, Option<XactScope>),
    /// A chunk of a running transaction.
    Chunk(Xid),
    /// A transaction that was prepared before two-phase decoding was switched on.
    PreparedBeforeTwoPhase(Xid),
}

#[derive(Debug)]
pub(super) struct Receiver {
    pub(super) queue: ReceivedQueue,
    pub(super) streams: StreamedXacts,
    /// Every transaction that commits before this is applied, is being applied, or is in the received queue.
    pub(super) received: Lsn,
    /// The end of the last transaction that has anything for the target.
    pub(super) last_change_end: Lsn,
    /// The last transaction with a marker, which is a logical message of pgbraid's own.
    pub(super) last_marker: Option<Commit>,
    /// Someone waits for the flushed LSN to reach this.
    pub(super) awaited: Lsn,
    /// The source has asked for a status update.
    pub(super) wants_reply: bool,
    /// The source has sent all that it has for now.
    pub(super) is_drained: bool,
    /// The source sends late transactions or a long streamed one, so nobody waits for the very next message.
    pub(super) is_behind: bool,
    /// How many transactions in a row were late, with no streamed one open.
    pub(super) late_transactions: usize,
    /// No more input is taken. The stream stops for this reason once the queue is applied.
    pub(super) end: Option<StopReason>,
    pub(super) counters: Counters,
    /// The span from PREPARE to the end of COMMIT PREPARED of each folded transaction that is not applied, by their
    /// ends.
    pub(super) folded: VecDeque<Range<Lsn>>,
    /// A transaction that has failed or is to be skipped must keep its LSN, so nothing is folded near one.
    folds: bool,
    /// A huge message has arrived, so the stream ends as soon as nothing would have to be sent again.
    pub(super) had_huge_message: bool,
    assembler: Assembler,
    open: Option<Open>,
    pub(super) lookup: PendingLookup,
    pub(super) dependencies: Dependencies,
    /// The answer to [`Lookup::RolledBack`], while the suspended message is taken again.
    rolled_back: Option<Option<Vec<Xid>>>,
    bytes_per_spooled: usize,
    /// The transactions that are prepared on the target, or queued to be, with the LSN of their PREPARE if it is known.
    prepared: HashMap<Xid, Option<Lsn>>,
    /// The most transactions that `prepared` has held at once.
    pub(super) most_prepared: usize,
    /// The prepared transactions that arrived whole and are not applied yet, by the LSN of their PREPARE.
    pending_prepares: VecDeque<(Lsn, Xid)>,
    applied_out_of_order: Vec<Range<Lsn>>,
    /// The commit time of the newest transaction, by the source's clock. It is 0 during a chunk.
    commit_time: i64,
    /// The messages in chunks since the last commit.
    streamed_messages: usize,
    stop_at: Option<Lsn>,
    stop_before: Option<Lsn>,
}

impl Receiver {
    pub(super) fn new(limits: Limits, start: Start, spool: Box<dyn Spool>) -> Self {
        Self {
            queue: ReceivedQueue::default(),
            streams: StreamedXacts::new(spool, limits.spool_bytes, limits.batch_bytes / 2),
            received: start.lsn,
            last_change_end: start.lsn,
            last_marker: None,
            awaited: start.lsn,
            wants_reply: false,
            is_drained: true,
            is_behind: false,
            late_transactions: 0,
            end: None,
            counters: Counters::default(),
            folded: start.resume.iter().map(|resume| resume.from..resume.until).collect(),
            folds: start.replay_through.is_none() && start.options.skip.is_none(),
            had_huge_message: false,
            assembler: Assembler::new(start.options),
            open: None,
            lookup: PendingLookup::default(),
            dependencies: Dependencies::new(),
            rolled_back: None,
            bytes_per_spooled: limits.batch_bytes / SPOOLED_SHARE,
            prepared: start.prepared.into_iter().map(|xid| (xid, None)).collect(),
            most_prepared: 0,
            pending_prepares: VecDeque::new(),
            applied_out_of_order: start.out_of_order,
            commit_time: 0,
            streamed_messages: 0,
            stop_at: None,
            stop_before: None,
        }
    }

    pub(super) fn set_limits(&mut self, limits: Limits) {
        self.bytes_per_spooled = limits.batch_bytes / SPOOLED_SHARE;
        self.streams.set_limits(limits.spool_bytes, limits.batch_bytes / 2);
    }

    pub(super) fn stop_at(&mut self, lsn: Lsn) {
        self.stop_at = Some(self.stop_at.map_or(lsn, |earlier| earlier.min(lsn)));
        self.reach(self.received);
    }

    pub(super) fn stop_before(&mut self, lsn: Lsn) {
        self.stop_before = Some(lsn);
        self.stop_at(lsn);
    }

    /// The commit of the transaction that is being received, if the target needs it.
    pub(super) fn arriving(&self) -> Option<Commit> {
        let Some(Open::Whole(lsn, Some(_))) = self.open else { return None };
        Some(Commit { lsn, time: self.commit_time })
    }

    /// The commit time of the first transaction that no writer has yet.
    pub(super) fn first_commit_time(&self) -> Option<i64> {
        self.queue.first().map(|first| first.time).or(self.arriving().map(|commit| commit.time))
    }

    pub(super) fn is_in_chunk(&self) -> bool {
        matches!(self.open, Some(Open::Chunk(..)))
    }

    pub(super) fn is_between_transactions(&self) -> bool {
        self.open.is_none() && self.streams.count() == 0
    }

    pub(super) fn prepared_at(&self, lsn: Lsn) -> Option<Xid> {
        self.pending_prepares.iter().find(|&&(at, _)| at == lsn).map(|&(_, xid)| xid)
    }

    pub(super) fn forget_prepares_before(&mut self, lsn: Lsn) {
        self.pending_prepares.drain(..self.pending_prepares.partition_point(|&(at, _)| at < lsn));
        self.folded.retain(|span| span.end > lsn);
    }

    pub(super) fn receive(&mut self, frame: &[u8]) {
        self.count(frame);
        match Frame::decode(frame) {
            Ok(Frame::Data { lsn, sent_at, message }) => {
                self.assembler.written_at = lsn;
                self.take(message, sent_at)
            }
            Ok(Frame::Keepalive { lsn, wants_reply }) => {
                self.reach(lsn);
                // A source that is shutting down asks until all that it has sent is confirmed.
                if wants_reply {
                    (self.wants_reply, self.awaited) = (true, self.received);
                }
            }
            Err(error) => self.fail(error.into()),
        }
    }

    pub(super) fn receive_huge(&mut self, frame: Bytes) {
        (self.had_huge_message, self.assembler.huge_message) = (true, frame.clone());
        // A streamed transaction with a huge message is not applied early. By its commit the walsender's connection has
        // been closed, which frees libpq's copy of the message.
        if let Some(Open::Chunk(xid)) = self.open {
            self.streams.defer(xid);
        }
        self.receive(&frame);
        self.assembler.huge_message = Bytes::new();
    }

    pub(super) fn receive_bulk(&mut self, item: BulkItem<'_>) {
        match item {
            BulkItem::Message(message) => {
                self.count(message);
                self.counters.bulk_messages += 1;
                // Bulk input has no send time, and is always late.
                self.take(message, i64::MAX);
            }
            BulkItem::End { lsn, .. } => self.reach(lsn),
        }
    }

    fn count(&mut self, input: &[u8]) {
        assert!(
            self.end.is_none() && !self.lookup.is_waiting(),
            "input was given to an engine that wanted none"
        );
        self.counters.messages += 1;
        self.counters.bytes += input.len() as u64;
    }

    pub(super) fn on_description(&mut self, oid: u32, description: Description) {
        self.assembler.add_description(oid, description);
        self.resume();
    }

    pub(super) fn on_rolled_back(&mut self, subxids: Option<Vec<Xid>>) {
        self.rolled_back = Some(subxids);
        self.resume();
    }

    fn resume(&mut self) {
        // If no message is suspended, a failed query has already ended the input.
        let Some(Suspended { message, sent_at }) = self.lookup.resume() else { return };
        if self.end.is_none() {
            if self.had_huge_message {
                self.assembler.huge_message = message.clone();
            }
            self.take(&message, sent_at);
            self.assembler.huge_message = Bytes::new();
        }
        if !self.lookup.is_waiting() {
            self.rolled_back = None;
            self.assembler.forget_descriptions();
        }
    }

    pub(super) fn on_query_failure(&mut self) {
        self.lookup.resume();
        if self.end.is_none() {
            self.fail(DecodeStop::QueryFailed);
        }
    }

    /// Changes that have committed keep their old binding. A running transaction commits after the table was altered,
    /// so it must not keep it. Only then does the stream end, and the source streams that transaction again.
    pub(super) fn invalidate(&mut self, source_oid: u32) {
        if self.assembler.invalidate(source_oid).into_iter().any(|target| self.streams.is_running_on(target))
        {
            self.stop_at(Lsn::default());
        }
    }

    fn take(&mut self, message: &[u8], sent_at: i64) {
        self.is_drained = false;
        match self.decode_and_take(message) {
            Ok(()) => {
                let is_late =
                    self.commit_time != 0 && sent_at.saturating_sub(self.commit_time) > LATE_MICROSECONDS;
                if !is_late || self.streams.count() > 0 {
                    self.late_transactions = 0;
                }
                self.is_behind = is_late || self.streamed_messages > LONG_STREAM_MESSAGES;
            }
            Err(NotTaken::Needs(lookup)) => {
                let huge = &self.assembler.huge_message;
                let message =
                    if huge.is_empty() { Bytes::copy_from_slice(message) } else { huge.slice_ref(message) };
                self.lookup.suspend(Suspended { message, sent_at }, lookup);
            }
            Err(NotTaken::Stop(cause)) => self.fail(cause),
        }
    }

    fn fail(&mut self, cause: DecodeStop) {
        self.queue.discard_open();
        let commit = if let Some(Open::Whole(commit, _)) = self.open { commit } else { self.received };
        self.end = Some(StopReason::Undecodable { commit, cause });
    }

    fn decode_and_take(&mut self, message: &[u8]) -> Result<(), NotTaken> {
        let charset = self.assembler.options().charset;
        let (message, subxid) = match self.is_in_chunk() {
            true => Message::decode_streamed(message, charset)?,
            false => (Message::decode(message, charset)?, None),
        };
        match message {
            Message::Row { .. } | Message::Truncate { .. } if self.open.is_none() => {
                Err(DecodeError::Inconsistent("a change is outside any transaction").into())
            }
            // A source before PostgreSQL 16 cannot filter by origin, so that is done here.
            Message::Origin if self.assembler.options().policy.is_local_only => {
                if let Some(Open::Whole(_, scope)) = &mut self.open {
                    *scope = None;
                }
                Ok(())
            }
            Message::Row { .. }
            | Message::Truncate { .. }
            | Message::Relation(_)
            | Message::Type { .. }
            | Message::Logical { .. }
            | Message::Origin => self.take_content(message, subxid),
            _ => self.take_boundary(message),
        }
    }

    /// Takes a message from inside a transaction.
    fn take_content(&mut self, message: Message<'_>, subxid: Option<Xid>) -> Result<(), NotTaken> {
        let xid = match &mut self.open {
            Some(Open::Chunk(xid)) => {
                self.streamed_messages += 1;
                *xid
            }
            Some(Open::PreparedBeforeTwoPhase(xid)) => *xid,
            open => {
                let scope = if let Some(Open::Whole(_, scope)) = open { scope.as_mut() } else { None };
                if let Some(change) = self.assembler.feed(message, scope)? {
                    if let Effect::Ddl(ddl) = &change.effect {
                        self.lookup.last_ddl = Some(change.commit);
                        self.streams.discard_running("the schema has changed while it ran");
                        // The next stream knows of the change, and so can read the rows that were written before it.
                        if ddl.type_change.is_some() {
                            self.stop_at(Lsn::default());
                        }
                    }
                    self.queue.push(change);
                }
                return Ok(());
            }
        };
        match self.assembler.feed(message, self.streams.scope(xid)) {
            Ok(Some(change)) => self.streams.push(xid, subxid.unwrap_or(xid), &change.effect),
            Ok(None) => {}
            // A change that cannot be applied is not an error yet. It may be rolled back, or the target may be altered
            // before the commit.
            Err(NotTaken::Stop(
                DecodeStop::NewTable(_)
                | DecodeStop::NewPartition { .. }
                | DecodeStop::SchemaMismatch(..)
                | DecodeStop::Outdated(_)
                | DecodeStop::Incomplete(_),
            )) => self
                .streams
                .discard_chunk(xid, "the target could not take one of its changes when it arrived".into()),
            // The message of a command has the top-level XID, so the abort of its savepoint would not name it.
            Err(NotTaken::Stop(DecodeStop::UncommittedDdl)) => {
                self.streams.discard_chunk(xid, "it changes the schema".into())
            }
            Err(other) => return Err(other),
        }
        Ok(())
    }

    /// Takes a message that starts or ends a transaction or a chunk.
    fn take_boundary(&mut self, message: Message<'_>) -> Result<(), NotTaken> {
        if !matches!(message, Message::StreamStart { .. } | Message::StreamStop | Message::StreamAbort { .. })
        {
            self.streamed_messages = 0;
        }
        match (message, self.open.take()) {
            (Message::Begin { commit, .. }, None)
                if self.stop_before.is_some_and(|limit| commit >= limit) =>
            {
                self.reach(commit)
            }
            (Message::Begin { commit, committed_at, xid }, None) => {
                self.begin(commit, committed_at, Some(xid))
            }
            (Message::Commit { end }, Some(Open::Whole(commit, scope))) => {
                // The catalog watcher does not know the descriptions that came from a writer.
                if self.lookup.last_ddl == Some(commit) {
                    self.assembler.forget_schema();
                }
                for &dependency in scope.iter().flat_map(|scope| &scope.dependencies) {
                    self.dependencies.push(commit, dependency);
                }
                self.enqueue(commit..end, XactEnd::Commit, scope.is_some_and(|scope| scope.is_marked))
            }

            (Message::StreamStart { xid, is_first }, None) => {
                self.open_streamed(xid, is_first);
                (self.open, self.commit_time) = (Some(Open::Chunk(xid)), 0);
            }
            (Message::StreamStop, Some(Open::Chunk(xid))) => self.streams.flush(xid),
            (Message::StreamAbort { xid, subxid }, None) if xid == subxid => self.streams.remove(xid),
            (Message::StreamAbort { xid, subxid }, None) => self.streams.abort_subxact(xid, subxid),
            (Message::StreamCommit(info), None) => self.close_streamed(info, XactEnd::Commit, false)?,

            (Message::BeginPrepare(CommitInfo { xid, at, .. }), None) if at < self.received => {
                self.open_streamed(xid, true);
                self.open = Some(Open::PreparedBeforeTwoPhase(xid));
            }
            (Message::BeginPrepare(info), None) => {
                self.pending_prepares.push_back((info.at, info.xid));
                self.begin(info.at, info.time, None)
            }
            (Message::Prepare { .. }, Some(Open::PreparedBeforeTwoPhase(xid))) => self.streams.flush(xid),
            (Message::Prepare { info, gid }, Some(Open::Whole(..))) => {
                self.enqueue(info.at..info.end, self.prepare_as(info.xid, gid), false)
            }
            (Message::Prepare { info, .. }, None) if info.at < self.received => {}
            (Message::Prepare { info, gid }, None) => {
                self.close_streamed(info, self.prepare_as(info.xid, gid), false)?
            }
            (Message::CommitPrepared(info), None)
                if !self.prepared.contains_key(&info.xid) && self.streams.contains(info.xid) =>
            {
                self.close_streamed(info, XactEnd::Commit, true)?
            }
            (Message::CommitPrepared(info), None) => self.finish_prepared(info, PreparedOutcome::Commit),
            (Message::RollbackPrepared(info), None) => self.finish_prepared(info, PreparedOutcome::Rollback),
            _ => return Err(DecodeError::Inconsistent("a transaction starts or ends out of turn").into()),
        }
        Ok(())
    }

    fn begin(&mut self, commit: Lsn, time: i64, committed_xid: Option<Xid>) {
        let scope = (!self.is_duplicate(commit)).then(|| XactScope::whole(commit, time, committed_xid));
        self.open = Some(Open::Whole(commit, scope));
        self.commit_time = time;
        self.late_transactions += 1;
    }

    /// One transaction's end is often the next one's commit LSN, so a commit exactly at the received LSN is new.
    fn is_duplicate(&self, commit: Lsn) -> bool {
        commit < self.received || self.applied_out_of_order.iter().any(|range| range.contains(&commit))
    }

    fn open_streamed(&mut self, xid: Xid, is_first: bool) {
        // The source may stream a transaction again after it has sent it as prepared.
        if !self.prepared.contains_key(&xid) {
            self.counters.streams += u64::from(is_first);
            self.streams.open(xid, is_first);
            if self.assembler.options().skip.is_some() {
                self.streams.discard_chunk(xid, "it may be the transaction that is to be skipped".into());
            }
        }
    }

    fn prepare_as(&self, xid: Xid, gid: &[u8]) -> XactEnd {
        XactEnd::Prepare(xid, self.assembler.options().charset.decode(gid).into())
    }

    fn finish_prepared(
        &mut self,
        CommitInfo { xid, at, end, time }: CommitInfo,
        mut outcome: PreparedOutcome,
    ) {
        self.commit_time = time;
        let Some(prepare) = self.prepared.remove(&xid) else {
            self.streams.remove(xid);
            return self.reach(end);
        };
        if let Some(prepare) = prepare.filter(|_| self.folds)
            && let Some(mut changes) = self.queue.take_prepared(prepare)
        {
            self.counters.folded += 1;
            if outcome == PreparedOutcome::Rollback {
                // A streamed transaction may be waiting until the progress row has passed the PREPARE.
                self.awaited = end;
                return self.reach(end);
            }
            changes.iter_mut().for_each(|change| (change.commit, change.time) = (at, time));
            self.assembler.emit_from_spool(changes, |change| self.queue.push(change));
            self.folded.push_back(prepare..end);
            return self.enqueue(at..end, XactEnd::Commit, false);
        }
        if self.assembler.options().skip == Some(at) {
            let operation =
                if outcome == PreparedOutcome::Commit { "commit prepared" } else { "rollback prepared" };
            let skipped = Skipped {
                table: TableName::new(STATE_SCHEMA, "prepared"),
                operation,
                key: format!("(xid)=({xid})"),
            };
            self.queue.push(Change {
                commit: at,
                time,
                barrier: true,
                effect: Effect::Skipped(Arc::new(skipped)),
            });
            outcome = PreparedOutcome::Skip;
        }
        self.enqueue(at..end, XactEnd::Finish(xid, outcome), false);
    }

    fn close_streamed(
        &mut self,
        info: CommitInfo,
        xact_end: XactEnd,
        is_before_two_phase: bool,
    ) -> Result<(), NotTaken> {
        let CommitInfo { xid, at: commit, end, time } = info;
        self.commit_time = time;
        if self.is_duplicate(commit) {
            self.streams.remove(xid);
            self.reach(end);
            return Ok(());
        }
        // The source does not always send the abort of a subtransaction whose changes it has sent.
        let rolled_back = match (self.streams.subxids(xid), self.rolled_back.take()) {
            (subxids, _) if subxids.is_empty() => Vec::new(),
            (subxids, None) => return Err(NotTaken::Needs(Lookup::RolledBack(subxids))),
            (_, Some(Some(rolled_back))) => rolled_back,
            (_, Some(None)) => {
                self.streams.discard_chunk(
                    xid,
                    "the source no longer knows which of its savepoints were rolled back".into(),
                );
                Vec::new()
            }
        };
        self.counters.unsent_aborts += rolled_back.len() as u64;
        match self.streams.close(xid, commit, &rolled_back, self.last_change_end) {
            (StreamOutcome::NeedsResend(cause), _) => {
                self.end =
                    Some(StopReason::NeedsResend { commit, cause, without_two_phase: is_before_two_phase })
            }
            (StreamOutcome::Small(changes), is_marked) => {
                self.assembler.emit_from_spool(changes, |change| self.queue.push(change));
                self.enqueue(commit..end, xact_end, is_marked);
            }
            (StreamOutcome::Spooled, is_marked) => {
                let may_be_empty = !rolled_back.is_empty() || self.streams.is_empty(xid);
                self.queue.push_spooled(info, xact_end.clone(), self.bytes_per_spooled, may_be_empty);
                self.pass(commit..end, Some(&xact_end), is_marked);
            }
        }
        Ok(())
    }

    /// Completes the transaction whose changes are in the received queue. `record` is where its commit record lies.
    fn enqueue(&mut self, record: Range<Lsn>, xact_end: XactEnd, is_marked: bool) {
        if is_marked && xact_end == XactEnd::Commit {
            self.last_marker = Some(Commit { lsn: record.start, time: self.commit_time });
        }
        let has_work = self.queue.close(record.clone(), self.commit_time, xact_end.clone());
        self.pass(record, has_work.then_some(&xact_end), is_marked);
    }

    /// Moves past a transaction's commit record. `work` says how it ends on the target, if it has anything for that.
    fn pass(&mut self, Range { start, end }: Range<Lsn>, work: Option<&XactEnd>, is_marked: bool) {
        match work {
            Some(_) => self.last_change_end = end,
            None => self.counters.empty += u64::from(!is_marked && end > self.received),
        }
        if let Some(&XactEnd::Prepare(xid, _)) = work {
            self.prepared.insert(xid, Some(start));
            self.most_prepared = self.most_prepared.max(self.prepared.len());
        }
        self.reach(end);
        if is_marked {
            self.awaited = self.received;
        }
    }

    /// A keepalive can arrive inside a transaction. It must not move the received LSN past that transaction.
    fn reach(&mut self, lsn: Lsn) {
        if self.end.is_none() && !matches!(self.open, Some(Open::Whole(..))) {
            let is_past_huge = self.had_huge_message && lsn > self.received && !self.streams.is_any_running();
            self.received = self.received.max(lsn);
            if is_past_huge || self.stop_at.is_some_and(|stop| self.received >= stop) {
                self.end = Some(StopReason::Reached);
            }
        }
    }
}
