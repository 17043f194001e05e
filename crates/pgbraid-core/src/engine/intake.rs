//! The engine's source side: frames in, whole transactions queued.
//!
//! A transaction that was prepared before two-phase decoding was switched on arrives at its commit,
//! as a prepared one whose position lies behind ours. It is kept like a stream, and applied as an
//! ordinary transaction when the commit follows.

use std::collections::VecDeque;
use std::ops::Range;
use std::sync::Arc;

use hashbrown::HashSet;

use crate::Lsn;
use crate::assemble::{Assembler, Catalog, Obstacle, Rules, STATE_SCHEMA, Scope, Unavailable};
use crate::batch::Backlog;
use crate::bulk::Item;
use crate::change::{Change, Close, Effect, Skipped, Verdict};
use crate::continuity::Commit;
use crate::pgoutput::{DecodeError, Frame, Message, Seal, Xid};
use crate::sql::TableName;
use crate::streamed::{Outcome, Spool, Streams};

use super::{Counters, Halt, Limits};

/// A transaction sent this many microseconds after its commit shows that the source has a backlog.
const BEHIND: i64 = 50_000;
/// After this many streamed messages with nothing in between, many more are likely to follow.
const LONG_STREAM: usize = 2000;
/// A transaction in the spool counts as this share of a batch, which bounds how many wait.
const SPOOLED_SHARE: usize = 8;

/// What is being received.
#[derive(Debug)]
enum Open {
    /// A transaction that has ended on the source. It has no scope if it is applied already, or not wanted.
    Whole(Lsn, Option<Scope>),
    /// A chunk of a running transaction.
    Chunk(Xid),
    /// A transaction that was prepared behind our position.
    Late(Xid),
}

#[derive(Debug)]
pub(super) struct Intake {
    assembler: Assembler,
    open: Option<Open>,
    pub(super) backlog: Backlog,
    pub(super) streams: Streams,
    spooled_bytes: usize,
    /// The transactions that are prepared on the target, or queued to be.
    pub(super) prepared: HashSet<Xid>,
    /// The prepared transactions that came whole and that progress has not passed, by position.
    pub(super) preparing: VecDeque<(Lsn, Xid)>,
    /// The transactions that commit in these stretches are applied already.
    pub(super) applied: Vec<Range<Lsn>>,
    /// Every transaction that commits before this is applied, in flight or in the backlog.
    pub(super) position: Lsn,
    /// The end of the last transaction that gave the target anything to do.
    pub(super) last_work: Lsn,
    /// The last transaction with a message of pgbraid's.
    pub(super) last_marker: Option<Commit>,
    /// Someone waits for progress to reach this.
    pub(super) awaited: Lsn,
    /// The source asked for a status update.
    pub(super) wants_reply: bool,
    pub(super) is_dry: bool,
    pub(super) is_behind: bool,
    /// How many transactions in a row have come late, with no streamed one open.
    pub(super) late: usize,
    /// When the newest transaction committed, by the source's clock.
    committed_at: i64,
    /// The messages in chunks since anything else came.
    streamed: usize,
    until: Option<Lsn>,
    /// No transaction that commits at or after this is taken, and the stream ends there.
    pub(super) limit: Option<Lsn>,
    /// No more input is taken. The stream ends this way once the backlog is applied.
    pub(super) ending: Option<Halt>,
    pub(super) counters: Counters,
}

impl Intake {
    pub(super) fn new(limits: Limits, rules: Rules, position: Lsn, spool: Box<dyn Spool>) -> Self {
        Self {
            assembler: Assembler::new(rules),
            open: None,
            backlog: Backlog::default(),
            streams: Streams::new(spool, limits.spool_bytes, limits.batch_bytes / 2),
            spooled_bytes: limits.batch_bytes / SPOOLED_SHARE,
            prepared: HashSet::new(),
            preparing: VecDeque::new(),
            position,
            last_work: position,
            last_marker: None,
            awaited: position,
            wants_reply: false,
            is_dry: true,
            is_behind: false,
            late: 0,
            applied: Vec::new(),
            committed_at: 0,
            streamed: 0,
            until: None,
            limit: None,
            ending: None,
            counters: Counters::default(),
        }
    }

    pub(super) fn stop_at(&mut self, position: Lsn) {
        self.until = Some(self.until.map_or(position, |until| until.min(position)));
        self.reach(self.position);
    }

    /// The commit LSN and time of the transaction that is being received.
    pub(super) fn receiving(&self) -> Option<(Lsn, i64)> {
        if let Some(Open::Whole(commit, Some(_))) = self.open {
            Some((commit, self.committed_at))
        } else {
            None
        }
    }

    pub(super) fn set_limits(&mut self, limits: Limits) {
        self.spooled_bytes = limits.batch_bytes / SPOOLED_SHARE;
        self.streams.set_limits(limits.spool_bytes, limits.batch_bytes / 2);
    }

    pub(super) fn is_in_chunk(&self) -> bool {
        matches!(self.open, Some(Open::Chunk(..)))
    }

    pub(super) fn is_between_transactions(&self) -> bool {
        self.open.is_none() && self.streams.count() == 0
    }

    pub(super) fn receive(&mut self, frame: &[u8], catalog: &mut dyn Catalog) {
        self.admit(Frame::decode(frame), frame.len(), catalog);
    }

    pub(super) fn receive_bulk(&mut self, item: Item<'_>, catalog: &mut dyn Catalog) {
        match item {
            Item::Message(message) => {
                self.counters.bulk_messages += 1;
                self.admit(Ok(Frame::Data { sent_at: i64::MAX, message }), message.len(), catalog)
            }
            Item::End(position) => self.reach(position),
        }
    }

    fn admit(&mut self, frame: Result<Frame<'_>, DecodeError>, length: usize, catalog: &mut dyn Catalog) {
        assert!(self.ending.is_none(), "input was taken after the stream ended");
        self.counters.messages += 1;
        self.counters.bytes += length as u64;
        if let Err(obstacle) = frame.map_err(Obstacle::from).and_then(|frame| self.take(frame, catalog)) {
            self.backlog.discard_open();
            let commit = if let Some(Open::Whole(commit, _)) = self.open { commit } else { self.position };
            self.ending = Some(Halt::Obstacle { commit, obstacle });
        }
    }

    fn take(&mut self, frame: Frame<'_>, catalog: &mut dyn Catalog) -> Result<(), Obstacle> {
        match frame {
            Frame::Keepalive { position, wants_reply } => {
                self.reach(position);
                if wants_reply {
                    // A source that is shutting down waits until all it has sent is confirmed.
                    (self.wants_reply, self.awaited) = (true, self.position);
                }
            }
            Frame::Data { sent_at, message } => {
                self.is_dry = false;
                let charset = self.assembler.rules().charset;
                let (message, part) = match self.is_in_chunk() {
                    true => Message::decode_streamed(message, charset)?,
                    false => (Message::decode(message, charset)?, None),
                };
                match message {
                    Message::Row { .. } | Message::Truncate { .. } if self.open.is_none() => {
                        return Err(DecodeError::Inconsistent("a change is outside any transaction").into());
                    }
                    Message::Origin if self.assembler.rules().policy.is_local_only => {
                        if let Some(Open::Whole(_, scope)) = &mut self.open {
                            *scope = None;
                        }
                    }
                    Message::Row { .. }
                    | Message::Truncate { .. }
                    | Message::Relation(_)
                    | Message::Type { .. }
                    | Message::Logical { .. }
                    | Message::Origin => self.content(message, part, catalog)?,
                    _ => self.boundary(message, catalog)?,
                }
                let is_late = self.committed_at != 0 && sent_at.saturating_sub(self.committed_at) > BEHIND;
                self.late = if is_late && self.streams.count() == 0 { self.late } else { 0 };
                self.is_behind = is_late || self.streamed > LONG_STREAM;
            }
        }
        Ok(())
    }

    fn content(
        &mut self,
        message: Message<'_>,
        part: Option<Xid>,
        catalog: &mut dyn Catalog,
    ) -> Result<(), Obstacle> {
        let xid = match &mut self.open {
            Some(Open::Chunk(xid)) => {
                self.streamed += 1;
                *xid
            }
            Some(Open::Late(xid)) => *xid,
            open => {
                let scope = if let Some(Open::Whole(_, scope)) = open { scope.as_mut() } else { None };
                let change = self.assembler.feed(message, scope, catalog)?;
                change.into_iter().for_each(|change| self.backlog.push(change));
                return Ok(());
            }
        };
        match self.assembler.feed(message, self.streams.scope(xid), catalog) {
            Ok(Some(change)) => self.streams.push(xid, part.unwrap_or(xid), &change.effect),
            Ok(None) => {}
            // The change may yet be rolled back, or the target be altered before the commit.
            Err(Obstacle::NewTable(_) | Obstacle::Misfit(..) | Obstacle::Incomplete(_)) => self
                .streams
                .spoil_chunk(xid, "the target could not take one of its changes when it arrived".into()),
            Err(obstacle) => return Err(obstacle),
        }
        Ok(())
    }

    fn boundary(&mut self, message: Message<'_>, catalog: &mut dyn Catalog) -> Result<(), Obstacle> {
        if !matches!(message, Message::StreamStart { .. } | Message::StreamStop | Message::StreamAbort { .. })
        {
            self.streamed = 0;
        }
        match (message, self.open.take()) {
            (Message::Begin { commit, .. }, None) if self.limit.is_some_and(|limit| commit >= limit) => {
                self.reach(commit)
            }
            (Message::Begin { commit, committed_at }, None) => self.begin(commit, committed_at),
            (Message::BeginPrepare(Seal { xid, at, .. }), None) if at < self.position => {
                self.open_stream(xid, true);
                self.open = Some(Open::Late(xid));
            }
            (Message::BeginPrepare(seal), None) => {
                self.preparing.push_back((seal.at, seal.xid));
                self.begin(seal.at, seal.time)
            }
            (Message::Commit { end }, Some(Open::Whole(commit, scope))) => {
                self.queue((commit, end), Close::Commit, scope.is_some_and(|scope| scope.is_marked))
            }
            (Message::Prepare { seal, gid }, Some(Open::Whole(..))) => {
                self.queue((seal.at, seal.end), self.preparation(seal.xid, gid), false)
            }
            (Message::StreamStart { xid, is_first }, None) => {
                self.open_stream(xid, is_first);
                (self.open, self.committed_at) = (Some(Open::Chunk(xid)), 0);
            }
            (Message::StreamStop, Some(Open::Chunk(xid)))
            | (Message::Prepare { .. }, Some(Open::Late(xid))) => self.streams.flush(xid),
            (Message::StreamAbort { xid, part }, None) if xid == part => self.streams.remove(xid),
            (Message::StreamAbort { xid, part }, None) => self.streams.abort_part(xid, part),
            (Message::StreamCommit(seal), None) => self.close_stream(seal, Close::Commit, false, catalog)?,
            (Message::Prepare { seal, .. }, None) if seal.at < self.position => {}
            (Message::Prepare { seal, gid }, None) => {
                self.close_stream(seal, self.preparation(seal.xid, gid), false, catalog)?
            }
            (Message::CommitPrepared(seal), None) => match self.prepared.contains(&seal.xid) {
                false if self.streams.contains(seal.xid) => {
                    self.close_stream(seal, Close::Commit, true, catalog)?
                }
                _ => self.finish(seal, Verdict::Commit),
            },
            (Message::RollbackPrepared(seal), None) => self.finish(seal, Verdict::Rollback),
            _ => return Err(DecodeError::Inconsistent("a transaction starts or ends out of turn").into()),
        }
        Ok(())
    }

    fn begin(&mut self, commit: Lsn, time: i64) {
        let scope = (!self.is_repeat(commit)).then(|| Scope::committed(commit).at(time));
        self.open = Some(Open::Whole(commit, scope));
        (self.committed_at, self.late) = (time, self.late + 1);
    }

    /// One transaction's end is often the next one's commit LSN, so equal is no repeat.
    fn is_repeat(&self, commit: Lsn) -> bool {
        commit < self.position || self.applied.iter().any(|stretch| stretch.contains(&commit))
    }

    fn open_stream(&mut self, xid: Xid, is_first: bool) {
        // The source may stream again what it has sent as prepared.
        if !self.prepared.contains(&xid) {
            self.counters.streams += u64::from(is_first);
            self.streams.open(xid, is_first);
            if self.assembler.rules().skip.is_some() {
                self.streams.spoil_chunk(xid, "it may be the one to skip".into());
            }
        }
    }

    fn preparation(&self, xid: Xid, gid: &[u8]) -> Close {
        Close::Prepare(xid, self.assembler.rules().charset.decode(gid).into())
    }

    fn finish(&mut self, Seal { xid, at, end, time }: Seal, mut verdict: Verdict) {
        self.committed_at = time;
        if !self.prepared.remove(&xid) {
            self.streams.remove(xid);
            return self.reach(end);
        }
        if self.assembler.rules().skip == Some(at) {
            let operation = if verdict == Verdict::Commit { "commit prepared" } else { "rollback prepared" };
            let skipped = Skipped {
                table: TableName::new(STATE_SCHEMA, "prepared"),
                operation,
                key: format!("(xid)=({xid})"),
            };
            self.backlog.push(Change {
                commit: at,
                time,
                barrier: true,
                effect: Effect::Skipped(Arc::new(skipped)),
            });
            verdict = Verdict::Skip;
        }
        self.queue((at, end), Close::Finish(xid, verdict), false);
    }

    fn close_stream(
        &mut self,
        seal: Seal,
        close: Close,
        is_late: bool,
        catalog: &mut dyn Catalog,
    ) -> Result<(), Obstacle> {
        let Seal { xid, at: commit, end, time } = seal;
        self.committed_at = time;
        if self.is_repeat(commit) {
            self.streams.remove(xid);
            self.reach(end);
            return Ok(());
        }
        // The source does not always send the abort of a sub-transaction whose changes it has sent.
        let rolled_back = match self.streams.parts(xid)[..] {
            [] => Some(Vec::new()),
            ref parts => catalog.rolled_back(parts).map_err(|Unavailable| Obstacle::Unavailable)?,
        };
        if rolled_back.is_none() {
            self.streams.spoil_chunk(
                xid,
                "the source no longer knows which of its savepoints were rolled back".into(),
            );
        }
        let rolled_back = rolled_back.unwrap_or_default();
        self.counters.unsent_aborts += rolled_back.len() as u64;
        match self.streams.close(xid, commit, &rolled_back, self.last_work) {
            (Outcome::Spoiled(cause), _) => {
                self.ending = Some(Halt::Reread { commit, cause, without_two_phase: is_late })
            }
            (Outcome::Small(changes), is_marked) => {
                self.assembler.fence_layouts(changes, |change| self.backlog.push(change));
                self.queue((commit, end), close, is_marked);
            }
            (Outcome::Spooled, is_marked) => {
                let may_be_empty = !rolled_back.is_empty() || self.streams.is_empty(xid);
                self.backlog.push_spooled(seal, close.clone(), self.spooled_bytes, may_be_empty);
                self.passed(end, Some(&close), is_marked);
            }
        }
        Ok(())
    }

    /// Completes the transaction whose changes are in the backlog.
    fn queue(&mut self, (commit, end): (Lsn, Lsn), close: Close, is_marked: bool) {
        if is_marked && close == Close::Commit {
            self.last_marker = Some(Commit { lsn: commit, time: self.committed_at });
        }
        let is_work = self.backlog.close((commit, end), self.committed_at, close.clone());
        self.passed(end, is_work.then_some(&close), is_marked);
    }

    fn passed(&mut self, end: Lsn, work: Option<&Close>, is_marked: bool) {
        match work {
            Some(close) => {
                self.last_work = end;
                self.prepared.extend(if let Close::Prepare(xid, _) = close { Some(xid) } else { None });
            }
            None => self.counters.empty += u64::from(!is_marked && end > self.position),
        }
        self.reach(end);
        if is_marked {
            self.awaited = self.position;
        }
    }

    fn reach(&mut self, position: Lsn) {
        if self.ending.is_none() && !matches!(self.open, Some(Open::Whole(..))) {
            self.position = self.position.max(position);
            if self.until.is_some_and(|until| self.position >= until) {
                self.ending = Some(Halt::Reached);
            }
        }
    }
}
