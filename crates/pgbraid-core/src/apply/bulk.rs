//! Decides when to read a backlog through SQL decoding instead of the stream, and in which chunks.
//!
//! The walsender spends half its time in one `send` for each message. SQL decoding has no such cost, but it answers
//! only once a whole chunk is decoded, keeps the chunk in a temporary file until then, and starts each call by reading
//! again from the slot's `restart_lsn`. So chunks start small, to give the target work soon, and then grow, so that
//! little WAL is read twice.

use std::time::Duration;

use serde::Deserialize;

use crate::Lsn;

/// The decoded messages are passed to the engine in files of this size.
pub const BULK_FILE_BYTES: u64 = 4 << 20;
/// With room for fewer files, the source would keep waiting. More files gain nothing.
const FEWEST_FILES: u64 = 3;
const MOST_FILES: u64 = 64;
/// The least time between two starts of bulk decoding. It doubles each time, since a start may gain nothing.
const FIRST_PAUSE: Duration = Duration::from_secs(2);
const LONGEST_PAUSE: Duration = Duration::from_secs(60);
/// If the engine had no room this recently, the target is the slow side, and faster decoding would not help.
const SINCE_FULL: Duration = Duration::from_millis(250);
/// If the average message has more bytes than this, the extra copies cost more than the `send` calls.
const LONGEST_MEAN: u64 = 256;
/// With less WAL than this to read, the stream is done before the first chunk would have saved any time.
const WORTH_STARTING: u64 = 32 << 20;
/// After the first chunk, less WAL than this is left to the stream.
const WORTH_A_CHUNK: u64 = 4 << 20;
/// The number of messages in the first chunk. Each later chunk has `GROWTH` times as many, up to `LARGEST_CHUNK`.
const FIRST_CHUNK: u32 = 100_000;
const GROWTH: u32 = 2;
const LARGEST_CHUNK: u32 = 2_000_000;
/// The most WAL that one call reads. That bounds the call's temporary files, also for a transaction that began long
/// ago.
const LONGEST_READ: u64 = 1 << 30;
/// The subscription's own slot frees no WAL meanwhile, so the stream takes over after this much.
const LONGEST_RUN: u64 = 8 << 30;

/// The disk space for bulk decoding: at most half of `--spool-limit`. It is `None` if that is too little.
pub(super) fn bulk_disk_bytes(spool_bytes: u64) -> Option<u64> {
    let bytes = (spool_bytes / 2).min(MOST_FILES * BULK_FILE_BYTES);
    (bytes >= FEWEST_FILES * BULK_FILE_BYTES).then_some(bytes)
}

/// Decides whether a backlog would come faster in bulk.
#[derive(Debug, Default)]
pub(super) struct BulkTrigger {
    not_before: Duration,
    last_pause: Option<Duration>,
    /// The totals of the input when the backlog began.
    before: Totals,
    latest: Totals,
}

#[derive(Debug, Clone, Copy, Default)]
struct Totals {
    messages: u64,
    bytes: u64,
}

impl BulkTrigger {
    pub(super) fn observe(
        &mut self,
        now: Duration,
        has_room: bool,
        is_late: bool,
        messages: u64,
        bytes: u64,
    ) {
        if !has_room {
            self.not_before = self.not_before.max(now + SINCE_FULL);
        }
        self.latest = Totals { messages, bytes };
        if !is_late {
            self.before = self.latest;
        }
    }

    /// Whether to start now. If so, the next start is put off.
    pub(super) fn try_start(&mut self, now: Duration) -> bool {
        let (messages, bytes) =
            (self.latest.messages - self.before.messages, self.latest.bytes - self.before.bytes);
        let starts = now >= self.not_before && bytes <= messages * LONGEST_MEAN;
        if starts {
            let pause = self.last_pause.map_or(FIRST_PAUSE, |last| (2 * last).min(LONGEST_PAUSE));
            (self.not_before, self.last_pause) = (now + pause, Some(pause));
        }
        starts
    }
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum BulkItem<'a> {
    Message(&'a [u8]),
    /// Every transaction that commits before this has been delivered.
    End(Lsn),
}

/// The slot that is read in bulk, between two calls.
#[derive(Debug, Clone, Copy, Deserialize)]
pub struct BulkSlot {
    /// `restart_lsn`, where the next call starts to read WAL.
    pub restart: Lsn,
    /// `confirmed_flush_lsn`, from which the next call returns transactions.
    pub confirmed: Lsn,
    pub end: Lsn,
}

/// The limits of one decoding call. The call ends with the transaction that reaches either of them.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Chunk {
    pub upto: Lsn,
    pub messages: u32,
}

/// Chooses the chunks from one start of bulk decoding until the stream takes over again.
#[derive(Debug)]
pub struct Chunks {
    start: Lsn,
    /// The number of messages in the last chunk.
    messages: Option<u32>,
}

impl Chunks {
    /// The stream has received everything before `start`.
    pub fn after(start: Lsn) -> Self {
        Self { start, messages: None }
    }

    /// The next chunk, unless the stream should take over.
    pub fn next(&mut self, BulkSlot { restart, confirmed, end }: BulkSlot) -> Option<Chunk> {
        let (from, upto) = (confirmed.max(self.start).0, end.0.min(restart.0 + LONGEST_READ));
        let worth = if self.messages.is_none() { WORTH_STARTING } else { WORTH_A_CHUNK };
        let messages = self.messages.map_or(FIRST_CHUNK, |last| (GROWTH * last).min(LARGEST_CHUNK));
        self.messages = Some(messages);
        (from + worth <= upto && from - self.start.0 < LONGEST_RUN)
            .then_some(Chunk { upto: Lsn(upto), messages })
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    proptest! {
        #[test]
        fn a_run_is_bounded_and_leaves_little(backlog in 0..20u64 << 30, trail in 0..3u64 << 29) {
            let (start, mut chunks) = (4 << 30, Chunks::after(Lsn(4 << 30)));
            let mut reading = BulkSlot { restart: Lsn(start - trail), confirmed: Lsn(start), end: Lsn(start + backlog) };
            while let Some(Chunk { upto, .. }) = chunks.next(reading) {
                prop_assert!(reading.confirmed < upto && upto <= reading.end && upto.0 - reading.restart.0 <= LONGEST_READ);
                (reading.restart, reading.confirmed) = (Lsn(upto.0 - trail), upto);
            }
            let read = reading.confirmed.0 - start;
            prop_assert!(read < LONGEST_RUN + LONGEST_READ);
            prop_assert!(read + WORTH_STARTING > backlog.min(LONGEST_RUN) || trail + WORTH_STARTING > LONGEST_READ);
        }
    }
}
