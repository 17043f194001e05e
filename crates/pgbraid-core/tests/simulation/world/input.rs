//! The daemon's reading: from the walsender or in bulk, and with the waits that the engine asks for.

use std::collections::VecDeque;
use std::time::Duration;

use pgbraid_core::Lsn;
use pgbraid_core::apply::{BulkItem, ReadEnd};
use pgbraid_core::protocol::Frame;

use super::{START, Session, World};
use crate::wire;

/// The longest that the engine may leave a socket unwatched while it has room for input.
const LONGEST_NAP: Duration = Duration::from_millis(20);

pub struct Input {
    pub frames: VecDeque<Vec<u8>>,
    /// The output of bulk decoding, as frames. A keepalive stands for the end of a pass.
    pub bulk: Option<VecDeque<Vec<u8>>>,
    /// The frames of a new walsender that is not ready yet.
    pub replacement: Option<VecDeque<Vec<u8>>>,
    /// When the daemon's wait ends, and whether input ends it too.
    wait: Option<(Duration, bool)>,
}

impl Input {
    pub fn new(frames: VecDeque<Vec<u8>>) -> Self {
        Self { frames, bulk: None, replacement: None, wait: None }
    }

    pub fn wake(&mut self) {
        self.wait = Some((Duration::ZERO, false));
    }
}

impl World<'_> {
    pub(super) fn start_waiting(&mut self, session: &mut Session) {
        if session.input.wait.is_none() {
            let wait = session.engine.wait(session.now);
            let is_nap = session.engine.wants_input() && !wait.watches_socket && !wait.timeout.is_zero();
            assert!(!is_nap || wait.timeout <= LONGEST_NAP, "input would be left waiting");
            self.tally.count("nap", is_nap && self.obeys_waits);
            session.input.wait = Some((session.now + wait.timeout, wait.watches_socket));
        }
    }

    /// The copy of the slot starts where the slot is confirmed, so it repeats transactions that the engine has.
    pub(super) fn start_bulk(&mut self, session: &mut Session, received: Lsn) {
        assert!(self.confirmed <= received && self.two_phase_at.is_none());
        let mut frames =
            wire::frames(&self.history, self.confirmed.max(START), wire::Options::default(), &mut self.rng);
        // The decoding can fail anywhere. Otherwise it ends only when a walsender has taken over.
        if self.rng.u8(..4) == 0 {
            frames.truncate(self.rng.usize(..frames.len()));
        }
        session.input.bulk = Some(frames);
    }

    pub(super) fn replace_walsender(&mut self, session: &mut Session, from: Lsn) {
        assert!(self.confirmed <= from, "the new walsender would start later than it was asked to");
        let options = wire::Options { streaming: session.is_streaming, ..wire::Options::default() };
        session.input.frames.clear();
        session.input.replacement = Some(wire::frames(&self.history, from, options, &mut self.rng));
    }

    pub(super) fn read(&mut self, session: &mut Session) {
        let Session { engine, input, now, .. } = session;
        let is_woken =
            |(until, watches_socket)| *now >= until || (watches_socket && !input.frames.is_empty());
        if self.obeys_waits && !input.wait.is_none_or(is_woken) {
            return;
        }
        input.wait = None;
        let is_waiting = self.is_paced && engine.is_busy() && self.rng.u8(..8) > 0;
        let has_bulk_input = self.rng.u8(..3) > 0;
        for _ in 0..if self.is_paced { usize::from(!is_waiting) } else { self.rng.usize(..40) } {
            match input.bulk.as_mut().filter(|_| has_bulk_input && engine.prefers_bulk()) {
                _ if !engine.wants_input() => break,
                Some(bulk) => match bulk.pop_front().as_deref().map(|frame| Frame::decode(frame).unwrap()) {
                    Some(Frame::Data { message, .. }) => engine.receive_bulk(BulkItem::Message(message)),
                    Some(Frame::Keepalive { lsn, .. }) => {
                        let is_at_end =
                            bulk.is_empty() && lsn >= self.history.transactions.last().unwrap().end;
                        bulk.extend(is_at_end.then(|| wire::keepalive(self.history.end, false)));
                        engine.receive_bulk(BulkItem::End { lsn, is_caught_up: is_at_end || self.rng.bool() })
                    }
                    None => {
                        input.bulk = None;
                        engine.end_bulk();
                    }
                },
                None if engine.reads_only_bulk() => break,
                None => input.frames.pop_front().into_iter().for_each(|frame| engine.receive(frame)),
            }
        }
        engine.end_read(match engine.reads_only_bulk() {
            _ if !engine.wants_input() => ReadEnd::Paused,
            true if !has_bulk_input => ReadEnd::BulkPending,
            false if input.frames.is_empty() || self.is_paced || self.rng.u8(..4) == 0 => {
                ReadEnd::SocketEmpty
            }
            _ => ReadEnd::Paused,
        });
    }
}
