//! Takes input, and decides when and from where the caller reads next.
//!
//! The walsender sends each message by itself, and a reader that wakes for each halves its speed. So while nobody waits
//! for the newest commit, the caller naps between reads, and the socket fills meanwhile.
//!
//! A long backlog is decoded in bulk, through SQL. The walsender's input is used until the first pass is there, and the
//! receiver skips the transactions that it gets twice. That walsender then falls far behind. So when bulk decoding has
//! caught up, another is started, and short passes supply the new commits until it has found its place in the WAL.

use std::time::Duration;

use bytes::Bytes;

use super::{Action, Engine, StopReason};
use crate::Lsn;
use crate::apply::bulk::{BulkItem, bulk_disk_bytes};

/// The nap while a batch is running, so that new input would have to wait anyway.
const SHORT_NAP: Duration = Duration::from_millis(1);
/// The nap while the source sends old commits.
const LONG_NAP: Duration = Duration::from_millis(20);
/// The nap while the source decodes in bulk. The arrival of its output ends the nap.
const BULK_NAP: Duration = Duration::from_millis(20);
/// No wait is longer, so that the caller notices an interrupt or a changed setting.
const LONGEST_WAIT: Duration = Duration::from_millis(50);
/// A socket that held this much may have been full, so the source probably has more to send at once.
const FULL_SOCKET_BYTES: u64 = 32 * 1024;

/// A source with a backlog sends at least this many bytes in this time. With less, its transactions only look late, as
/// in a cascade, from a standby, or under a clock that was set forward.
const BACKLOG_BYTES: u64 = 32 * 1024;
const RATE_WINDOW: Duration = Duration::from_millis(50);

/// Why the caller has stopped reading.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub enum ReadEnd {
    /// More input may be there. The engine wanted none, or the caller has other things to do first.
    #[default]
    Paused,
    /// The walsender's socket is empty.
    SocketEmpty,
    /// The next bulk input is still being decoded.
    BulkPending,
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

#[derive(Debug, Default)]
pub(super) struct InputRate {
    window_start: Duration,
    bytes_before: u64,
    is_slow: bool,
}

impl InputRate {
    pub(super) fn observe(&mut self, total_bytes: u64, now: Duration) {
        let is_fast = total_bytes >= self.bytes_before + BACKLOG_BYTES;
        if is_fast || now >= self.window_start + RATE_WINDOW {
            *self = Self { window_start: now, bytes_before: total_bytes, is_slow: !is_fast };
        }
    }
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(super) enum BulkState {
    Off,
    /// The source decodes the first pass, and the walsender's input is still used.
    Starting,
    /// Bulk input has been used, so the walsender is out of step. It only takes confirmations now.
    Reading,
    /// Bulk decoding has done its work at this LSN. A new walsender starts when the target has got there.
    CaughtUp(Lsn),
    /// The new walsender looks for its place in the WAL.
    Replacing,
    /// The new walsender takes over at the end of the transaction that is being received.
    Replaced,
}

impl Engine {
    /// Whether the engine can take another message now.
    pub fn wants_input(&self) -> bool {
        self.has_room() && !self.receiver.lookup.is_waiting()
    }

    pub(super) fn has_room(&self) -> bool {
        let queued = self.receiver.queue.bytes();
        // If the pool can grow, check the total too: batches that were cut for fewer writers exceed the present limit.
        let has_memory = queued < 2 * self.limits.batch_bytes
            && (self.pool.is_fixed() || queued + self.batched_bytes < self.given_limits.held_bytes());
        self.receiver.end.is_none()
            && has_memory
            && !self.receiver.streams.is_congested()
            && !self.receiver.dependencies.is_full()
    }

    /// Whether the next message should come from bulk decoding, if that has one.
    pub fn prefers_bulk(&self) -> bool {
        self.reads_only_bulk()
            || (self.bulk == BulkState::Starting && self.receiver.is_between_transactions())
    }

    /// Whether the walsender's input is no longer used.
    pub fn reads_only_bulk(&self) -> bool {
        match self.bulk {
            BulkState::Off | BulkState::Starting => false,
            BulkState::Reading | BulkState::CaughtUp(_) | BulkState::Replacing => true,
            BulkState::Replaced => !self.receiver.is_between_transactions(),
        }
    }

    /// Whether the source has a backlog, so that nobody waits for the very next message.
    pub(super) fn is_behind(&self) -> bool {
        self.receiver.is_behind && !self.input_rate.is_slow
    }

    /// Takes the payload of one CopyData message from the walsender. Call it only while [`Self::wants_input`].
    ///
    /// libpq never shrinks a connection's buffers. So after a huge message the stream ends, which frees them.
    pub fn receive(&mut self, frame: impl AsRef<[u8]> + Send + 'static) {
        assert!(!self.reads_only_bulk(), "the walsender's input follows bulk input");
        if self.bulk == BulkState::Replaced {
            let cancel = self.cancel_bulk();
            self.actions.push_back(cancel);
        }
        if frame.as_ref().len() > self.limits.huge_bytes {
            self.receiver.receive_huge(Bytes::from_owner(frame))
        } else {
            self.receiver.receive(frame.as_ref())
        }
    }

    /// Takes bulk input. Call it only while [`Self::wants_input`] and [`Self::prefers_bulk`].
    pub fn receive_bulk(&mut self, item: BulkItem<'_>) {
        assert!(self.prefers_bulk(), "bulk input starts inside a transaction");
        self.bulk = match (self.bulk, item) {
            (BulkState::Starting | BulkState::Reading, BulkItem::End { lsn, is_caught_up: true }) => {
                BulkState::CaughtUp(lsn)
            }
            (BulkState::Starting, _) => BulkState::Reading,
            (state, _) => state,
        };
        self.receiver.receive_bulk(item);
    }

    /// The bulk decoding has no more input, because it has found the backlog too short or because it has failed.
    pub fn end_bulk(&mut self) {
        match self.reads_only_bulk() {
            true if self.receiver.is_between_transactions() => self.stop_soon(),
            true => self.stop(StopReason::BulkInputLost),
            false => self.bulk = BulkState::Off,
        }
    }

    pub(super) fn on_walsender_replaced(&mut self) {
        assert_eq!(self.bulk, BulkState::Replacing, "no walsender was asked for");
        (self.bulk, self.confirmed) = (BulkState::Replaced, None);
    }

    /// Call it after each round of reading, and before [`Self::poll`].
    pub fn end_read(&mut self, end: ReadEnd) {
        self.last_read.end = end;
        if end == ReadEnd::SocketEmpty {
            let total_bytes = self.receiver.counters.bytes;
            self.last_read = LastRead { end, bytes: total_bytes - self.last_read.total_bytes, total_bytes };
        }
        // A source with a backlog sends more slowly than we read, so an empty socket does not mean that it has sent
        // all.
        self.receiver.is_drained |= match end {
            ReadEnd::SocketEmpty => self.last_read.bytes == 0 || !self.is_behind(),
            ReadEnd::BulkPending => true,
            ReadEnd::Paused => false,
        };
    }

    /// How to wait once [`Self::poll`] has returned `None`.
    pub fn wait(&self, now: Duration) -> Wait {
        let (longest, watches_socket) = match (self.last_read.end, self.last_read.bytes) {
            _ if !self.wants_input() => (LONGEST_WAIT, false),
            (ReadEnd::Paused, _) => (Duration::ZERO, false),
            (ReadEnd::BulkPending, _) => (BULK_NAP, false),
            (ReadEnd::SocketEmpty, FULL_SOCKET_BYTES..) => (SHORT_NAP, true),
            (ReadEnd::SocketEmpty, 1..) if self.is_behind() => (LONG_NAP, false),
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
        [
            idle_write,
            self.flush_at(),
            self.sample_at(),
            self.find_blockers_at(),
            self.receiver.dependencies.read_at(),
        ]
        .into_iter()
        .flatten()
        .fold(self.confirm_at(), Duration::min)
    }

    /// Whether a target transaction is open, or a block of a streamed transaction is arriving.
    pub fn is_busy(&self) -> bool {
        !self.xacts.is_empty() || self.receiver.is_in_chunk()
    }

    /// Frees the walsender's buffer before a huge row is read from the spool.
    pub(super) fn close_walsender(&mut self) -> Option<Action> {
        let is_due =
            self.receiver.end.is_some() && !self.progress.is_synchronous && self.bulk == BulkState::Off;
        (is_due && std::mem::take(&mut self.receiver.had_huge_message)).then_some(Action::CloseWalsender)
    }

    fn cancel_bulk(&mut self) -> Action {
        self.bulk = BulkState::Off;
        Action::CancelBulk
    }

    /// Starts bulk decoding when the stream is far behind, and cancels it if the stream catches up first.
    pub(super) fn switch_bulk(&mut self, now: Duration) -> Option<Action> {
        let (late, counters) = (self.receiver.late_transactions, &self.receiver.counters);
        self.bulk_trigger.observe(now, self.has_room(), late > 0, counters.messages, counters.bytes);
        match self.bulk {
            BulkState::Starting if late == 0 || self.pool.waits_for_disk() => Some(self.cancel_bulk()),
            BulkState::Replaced if !self.reads_only_bulk() => Some(self.cancel_bulk()),
            // Waiting for the target keeps the source's work out of its way, and lets the new walsender skip less WAL.
            BulkState::CaughtUp(lsn)
                if self.progress.flushed() >= lsn.min(self.receiver.last_change_end)
                    && self.receiver.end.is_none() =>
            {
                self.bulk = BulkState::Replacing;
                Some(Action::ReplaceWalsender(self.receiver.received))
            }
            BulkState::Off
                if self.receiver.end.is_none()
                    && late >= self.limits.bulk_after?
                    && !self.progress.is_synchronous
                    && !self.pool.waits_for_disk() =>
            {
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
