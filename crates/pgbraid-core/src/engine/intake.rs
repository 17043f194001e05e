//! The engine's source side: frames in, whole transactions queued.

use crate::Lsn;
use crate::assemble::{Assembler, Catalog, Item, Obstacle, Rules};
use crate::batch::Backlog;
use crate::pgoutput::Frame;

use super::Halt;

/// A transaction sent this many microseconds after its commit shows that the source has a backlog.
const BEHIND: i64 = 50_000;

#[derive(Debug)]
pub(super) struct Intake {
    assembler: Assembler,
    pub(super) backlog: Backlog,
    /// Every transaction that commits before this is applied, in flight or in the backlog.
    pub(super) position: Lsn,
    /// Someone waits for progress to reach this.
    pub(super) awaited: Lsn,
    /// The source asked for a status update.
    pub(super) wants_reply: bool,
    pub(super) is_dry: bool,
    pub(super) is_behind: bool,
    /// When the newest transaction committed, by the source's clock.
    committed_at: i64,
    until: Option<Lsn>,
    /// No more input is taken. The stream ends this way once the backlog is applied.
    pub(super) ending: Option<Halt>,
    /// The transaction being received is applied already.
    is_repeat: bool,
}

impl Intake {
    pub(super) fn new(rules: Rules, position: Lsn) -> Self {
        Self {
            assembler: Assembler::new(rules),
            backlog: Backlog::default(),
            position,
            awaited: position,
            wants_reply: false,
            is_dry: true,
            is_behind: false,
            committed_at: 0,
            until: None,
            ending: None,
            is_repeat: false,
        }
    }

    pub(super) fn stop_at(&mut self, position: Lsn) {
        self.until = Some(self.until.map_or(position, |until| until.min(position)));
        self.reach(self.position);
    }

    pub(super) fn receive(&mut self, frame: &[u8], catalog: &mut dyn Catalog) {
        assert!(self.ending.is_none(), "input was taken after the stream ended");
        if let Err(obstacle) = self.take(frame, catalog) {
            self.backlog.discard_open();
            let commit = self.assembler.open_transaction().unwrap_or(self.position);
            self.ending = Some(Halt::Obstacle { commit, obstacle });
        }
    }

    fn take(&mut self, frame: &[u8], catalog: &mut dyn Catalog) -> Result<(), Obstacle> {
        match Frame::decode(frame)? {
            Frame::Keepalive { position, wants_reply } => {
                self.reach(position);
                if wants_reply {
                    // A source that is shutting down waits until all it has sent is confirmed.
                    (self.wants_reply, self.awaited) = (true, self.position);
                }
            }
            Frame::Data { sent_at, message } => {
                self.is_dry = false;
                match self.assembler.feed(message, catalog)? {
                    Item::Begin(committed_at) => {
                        self.committed_at = committed_at;
                        // One transaction's end is often the next one's commit LSN, so equal is no repeat.
                        self.is_repeat = self.assembler.open_transaction() < Some(self.position);
                    }
                    Item::Change(change) if !self.is_repeat => self.backlog.push(change),
                    Item::Commit { end, marked } => {
                        self.backlog.commit(end);
                        self.reach(end);
                        if marked {
                            self.awaited = self.position;
                        }
                    }
                    Item::Change(_) | Item::Nothing => {}
                }
                self.is_behind = sent_at.saturating_sub(self.committed_at) > BEHIND;
            }
        }
        Ok(())
    }

    fn reach(&mut self, position: Lsn) {
        if self.ending.is_none() && self.assembler.open_transaction().is_none() {
            self.position = self.position.max(position);
            if self.until.is_some_and(|until| self.position >= until) {
                self.ending = Some(Halt::Reached);
            }
        }
    }
}
