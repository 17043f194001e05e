//! Takes input, and decides when and from where the caller reads next.
//!
//! The walsender sends each message by itself, and a reader that wakes for each halves its speed. So while nobody waits
//! for the newest commit, the caller naps between reads, and the socket fills meanwhile.
//!
//! A long backlog is decoded in bulk, through SQL. The walsender's input is used until the first chunk is there, and
//! the receiver skips the transactions that it gets twice. When the chunks end, the stream ends and starts again.

use std::time::Duration;

use super::{Action, Engine, StopReason};

use crate::apply::bulk::{BulkItem, bulk_disk_bytes};

/// The nap while a batch is running, so that new input would have to wait anyway.
const SHORT_NAP: Duration = Duration::from_millis(1);
/// The nap while the source sends old commits.
const LONG_NAP: Duration = Duration::from_millis(20);
/// The nap while the source decodes a chunk in bulk.
const BULK_NAP: Duration = Duration::from_millis(4);
/// No wait is longer, so that the caller notices an interrupt or a changed setting.
const LONGEST_WAIT: Duration = Duration::from_millis(50);
/// A socket that held this much may have been full, so the source probably has more to send at once.
const FULL_SOCKET_BYTES: u64 = 32 * 1024;

/// Why the caller has stopped reading.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub enum ReadEnd {
    /// More input may be there. The engine wanted none, or the caller has other things to do first.
    #[default]
    Paused,
    /// The walsender's socket is empty.
    SocketEmpty,
    /// The next chunk of bulk input is still being decoded.
    ChunkPending,
}

/// How the caller waits before it reads again. An event always ends the wait.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Wait {
    pub timeout: Duration,
    /// Whether input from the walsender ends the wait too.
    pub watches_socket: bool,
}

#[derive(Debug, Default)]
pub(super) struct LastRead {
    end: ReadEnd,
    /// The bytes that arrived between the last two times that the socket was empty.
    bytes: u64,
    /// All bytes received when the socket was last empty.
    total_bytes: u64,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(super) enum BulkState {
    Off,
    /// The source decodes the first chunk, and the walsender's input is still used.
    Starting,
    /// Bulk input has been used, so the walsender is out of step. It only takes confirmations now.
    Reading,
}

impl Engine {
    /// Whether the engine can take another message now.
    pub fn wants_input(&self) -> bool {
        self.has_room() && !self.receiver.awaits_lookup()
    }

    pub(super) fn has_room(&self) -> bool {
        let has_memory = self.receiver.queue.bytes() < 2 * self.limits.batch_bytes;
        self.receiver.end.is_none() && has_memory && !self.receiver.streams.is_congested()
    }

    /// Whether the next message should come from bulk decoding, if that has one.
    pub fn prefers_bulk(&self) -> bool {
        self.reads_only_bulk()
            || (self.bulk == BulkState::Starting && self.receiver.is_between_transactions())
    }

    /// Whether the walsender's input is no longer used.
    pub fn reads_only_bulk(&self) -> bool {
        self.bulk == BulkState::Reading
    }

    /// Takes the payload of one CopyData message from the walsender. Call it only while [`Self::wants_input`].
    pub fn receive(&mut self, frame: &[u8]) {
        assert!(!self.reads_only_bulk(), "the walsender's input follows bulk input");
        self.receiver.receive(frame);
    }

    /// Takes bulk input. Call it only while [`Self::wants_input`] and [`Self::prefers_bulk`].
    pub fn receive_bulk(&mut self, item: BulkItem<'_>) {
        assert!(self.prefers_bulk(), "bulk input starts inside a transaction");
        self.bulk = BulkState::Reading;
        self.receiver.receive_bulk(item);
    }

    /// The bulk decoding has no more input, because the backlog has become short or because it has failed.
    pub fn end_bulk(&mut self) {
        match self.bulk {
            BulkState::Reading if self.receiver.is_between_transactions() => self.stop_soon(),
            BulkState::Reading => self.stop(StopReason::BulkInputLost),
            BulkState::Starting | BulkState::Off => self.bulk = BulkState::Off,
        }
    }

    /// Call it after each round of reading, and before [`Self::poll`].
    pub fn end_read(&mut self, end: ReadEnd) {
        self.last_read.end = end;
        if end == ReadEnd::SocketEmpty {
            let total_bytes = self.receiver.counters.bytes;
            self.last_read = LastRead { end, bytes: total_bytes - self.last_read.total_bytes, total_bytes };
        }
        // A source with a backlog sends more slowly than we read, so an empty socket does not mean that it has sent all.
        self.receiver.is_drained |= match end {
            ReadEnd::SocketEmpty => self.last_read.bytes == 0 || !self.receiver.is_behind,
            ReadEnd::ChunkPending => true,
            ReadEnd::Paused => false,
        };
    }

    /// How to wait once [`Self::poll`] has returned `None`.
    pub fn wait(&self, now: Duration) -> Wait {
        let (longest, watches_socket) = match (self.last_read.end, self.last_read.bytes) {
            _ if !self.wants_input() => (LONGEST_WAIT, false),
            (ReadEnd::Paused, _) => (Duration::ZERO, false),
            (ReadEnd::ChunkPending, _) => (BULK_NAP, false),
            (ReadEnd::SocketEmpty, FULL_SOCKET_BYTES..) => (SHORT_NAP, true),
            (ReadEnd::SocketEmpty, 1..) if self.receiver.is_behind => (LONG_NAP, false),
            (ReadEnd::SocketEmpty, 1..) if self.is_busy() => (SHORT_NAP, false),
            (ReadEnd::SocketEmpty, _) => (LONGEST_WAIT, true),
        };
        // `verify` moves its hold forward in small steps, and apply waits until the leader has seen each step.
        let longest = if self.hold.is_some() { longest.min(SHORT_NAP) } else { longest };
        Wait { timeout: longest.min(self.deadline().saturating_sub(now)), watches_socket }
    }

    /// When [`Self::poll`] has something to do even if nothing happens.
    pub fn deadline(&self) -> Duration {
        let idle_write = self.idle_write_at().filter(|_| self.free_writer().is_some());
        [idle_write, self.find_blockers_at()].into_iter().flatten().fold(self.confirm_at(), Duration::min)
    }

    /// Whether a target transaction is open, or a block of a streamed transaction is arriving.
    pub fn is_busy(&self) -> bool {
        !self.xacts.is_empty() || self.receiver.is_in_chunk()
    }

    /// Starts bulk decoding when the stream is far behind, and cancels it if the stream catches up first.
    pub(super) fn switch_bulk(&mut self, now: Duration) -> Option<Action> {
        let (late, counters) = (self.receiver.late_transactions, &self.receiver.counters);
        self.bulk_trigger.observe(now, self.has_room(), late > 0, counters.messages, counters.bytes);
        match self.bulk {
            BulkState::Starting if late == 0 => {
                self.bulk = BulkState::Off;
                Some(Action::CancelBulk)
            }
            BulkState::Off if late >= self.limits.bulk_after? && !self.progress.is_synchronous => {
                let disk_bytes = bulk_disk_bytes(self.limits.spool_bytes)?;
                self.bulk_trigger.try_start(now).then(|| {
                    self.bulk = BulkState::Starting;
                    Action::StartBulk { received: self.receiver.received, disk_bytes }
                })
            }
            _ => None,
        }
    }
}
