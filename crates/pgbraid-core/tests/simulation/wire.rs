//! What a new stream sends of a history.
//!
//! It is harsher than a real source: a chunk may come any time before its commit, even before the
//! transactions whose rows it changes, and any abort may be left out.

use std::collections::VecDeque;

use fastrand::Rng;
use pgbraid_core::Lsn;
use pgbraid_core::protocol::Xid;

use crate::schema::{TABLES, relation};
use crate::source::{Entry, History, Kind, Transaction};

/// A transaction that is sent this many microseconds after its commit counts as late.
pub const LATE: i64 = 1_000_000;

#[derive(Clone, Copy, Default)]
pub struct Options {
    /// The transactions that commit before this are a backlog, and are sent late.
    pub late_before: Lsn,
    pub streaming: bool,
    /// Where two-phase decoding was switched on, if it is on.
    pub two_phase_at: Option<Lsn>,
}

struct Wire<'a> {
    history: &'a History,
    rng: &'a mut Rng,
    frames: VecDeque<Vec<u8>>,
    is_announced: [bool; TABLES],
    /// The source's clock.
    now: i64,
}

/// A transaction, with the one whose entries are its content, and how many of those have been streamed.
struct Sending<'a> {
    at: &'a Transaction,
    content: &'a Transaction,
    streamed: Option<usize>,
    /// The place in the history from which it may be streamed.
    streams_from: usize,
}

pub fn frames(history: &History, position: Lsn, options: Options, rng: &mut Rng) -> VecDeque<Vec<u8>> {
    let is_mirrored =
        |prepare: &Transaction| options.two_phase_at.is_some_and(|since| prepare.commit >= since);
    let mut queue = VecDeque::new();
    for (place, at) in history.transactions.iter().enumerate().filter(|(_, at)| at.commit >= position) {
        let content = match at.kind {
            Kind::Finish(true, prepared) if !is_mirrored(&history.transactions[prepared]) => {
                &history.transactions[prepared]
            }
            _ => at,
        };
        let is_streamed = options.streaming && rng.usize(..12) < content.entries.len();
        let streams_from = if is_streamed { place.saturating_sub(rng.usize(..30)) } else { usize::MAX };
        if options.two_phase_at.is_some() || !matches!(at.kind, Kind::Prepare | Kind::Finish(false, _)) {
            queue.push_back((place, Sending { at, content, streamed: None, streams_from }));
        }
    }
    let mut wire = Wire { history, rng, frames: VecDeque::new(), is_announced: [false; TABLES], now: 0 };
    wire.keepalive(Lsn(position.0 / 2), false);
    while let Some(&(place, _)) = queue.front() {
        for (_, running) in queue.iter_mut().take(40).filter(|(_, running)| running.streams_from <= place) {
            let count = wire.rng.usize(..=running.content.entries.len() / 3 + 1);
            wire.chunks(running, count);
        }
        let (_, mut next) = queue.pop_front().unwrap();
        wire.now = commit_time(next.at.commit) + if next.at.commit < options.late_before { LATE } else { 0 };
        wire.end(&mut next, options.two_phase_at.is_some());
    }
    wire.keepalive(history.end, false);
    wire.frames
}

pub fn commit_time(commit: Lsn) -> i64 {
    1000 + 10 * commit.0 as i64
}

pub fn data(message: &[u8], sent_at: i64) -> Vec<u8> {
    [b"w", &[0; 16][..], &sent_at.to_be_bytes(), message].concat()
}

/// How many of the frames end an ordinary transaction.
pub fn commits_in(frames: &VecDeque<Vec<u8>>) -> usize {
    frames.iter().filter(|frame| frame[0] == b'w' && frame[25] == b'C').count()
}

fn seal(kind: &[u8], at: &Transaction) -> Vec<u8> {
    [kind, &at.commit.0.to_be_bytes(), &at.end.0.to_be_bytes(), &[0; 8], &at.xid.to_be_bytes(), b"gid\0"]
        .concat()
}

impl Wire<'_> {
    fn data(&mut self, parts: &[&[u8]]) {
        self.frames.push_back(data(&parts.concat(), self.now));
    }

    fn keepalive(&mut self, at: Lsn, wants_reply: bool) {
        self.frames.push_back(keepalive(at, wants_reply));
    }

    fn change(&mut self, table: usize, message: &[u8], part: Option<Xid>) {
        let part = part.map(|part| part.to_be_bytes().to_vec()).unwrap_or_default();
        if !std::mem::replace(&mut self.is_announced[table], true) || self.rng.u8(..100) == 0 {
            self.data(&[b"R", &part, &relation(table)[1..]]);
        }
        self.data(&[&message[..1], &part, &message[1..]]);
    }

    fn chunks(&mut self, sending: &mut Sending<'_>, count: usize) {
        let (xid, done) = (sending.content.xid.to_be_bytes(), sending.streamed.unwrap_or(0));
        let entries = &sending.content.entries[done..(done + count).min(sending.content.entries.len())];
        self.data(&[b"S", &xid, &[sending.streamed.is_none().into()]]);
        for entry in entries {
            match entry {
                Entry::Change(table, part, message) => self.change(*table, message, Some(*part)),
                Entry::Abort(_) if self.rng.u8(..4) == 0 => {}
                Entry::Abort(part) => {
                    self.data(&[b"E"]);
                    self.data(&[b"A", &xid, &part.to_be_bytes()]);
                    self.data(&[b"S", &xid, &[0]]);
                }
            }
        }
        self.data(&[b"E"]);
        sending.streamed = Some(done + entries.len());
    }

    fn end(&mut self, sending: &mut Sending<'_>, is_two_phase: bool) {
        let Sending { at, content, streamed, .. } = *sending;
        let (xid, commit, end) = (at.xid.to_be_bytes(), at.commit.0.to_be_bytes(), at.end.0.to_be_bytes());
        let is_prepared = is_two_phase && content.kind == Kind::Prepare;
        match (content.kind, streamed) {
            (Kind::Abort, Some(_)) if self.rng.u8(..4) > 0 => self.data(&[b"A", &xid, &xid]),
            (Kind::Abort | Kind::Finish(..), _) => {}
            (_, Some(_)) => {
                self.chunks(sending, content.entries.len());
                match is_prepared {
                    true => self.data(&[&seal(b"p\0", content)]),
                    false => self.data(&[b"c", &xid, b"\0", &commit, &end, &[0; 8]]),
                }
            }
            (_, None) => {
                self.data(&[&if is_prepared {
                    seal(b"b", content)
                } else {
                    [b"B", &commit[..], &commit_time(at.commit).to_be_bytes(), &content.xid.to_be_bytes()]
                        .concat()
                }]);
                for (table, message) in self.history.kept(content) {
                    // Like a real one, it may put a keepalive inside a transaction.
                    if self.rng.u8(..50) == 0 {
                        let wants_reply = self.rng.bool();
                        self.keepalive(at.commit, wants_reply);
                    }
                    self.change(table, message, None);
                }
                self.data(&[&if is_prepared {
                    seal(b"P\0", content)
                } else {
                    [b"C\0", &commit[..], &end, &[0; 8]].concat()
                }]);
            }
        }
        match at.kind {
            Kind::Finish(true, _) if is_two_phase => self.data(&[&seal(b"K\0", at)]),
            Kind::Finish(false, _) => self.data(&[b"r\0", &[0; 8], &end, &[0; 16], &xid, b"gid\0"]),
            _ => {}
        }
        if self.rng.u8(..10) == 0 {
            self.keepalive(at.end, false);
        }
    }
}

pub fn keepalive(at: Lsn, wants_reply: bool) -> Vec<u8> {
    [b"k", &at.0.to_be_bytes()[..], &[0; 8], &[wants_reply.into()]].concat()
}
