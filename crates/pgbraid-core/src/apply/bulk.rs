//! Decides when to read a backlog through SQL decoding instead of the stream, and in which passes.
//!
//! The walsender makes a system call for each WAL record and for each message, which is most of its time. SQL decoding
//! has no such cost, but it answers only once a whole *pass* is decoded, and starts each pass by reading again from the
//! slot's `restart_lsn`. So passes start small, to give the target work soon, and then grow, so that little WAL is read
//! twice.

use std::time::Duration;

use serde::Deserialize;

use crate::Lsn;

/// The decoded messages are passed to the engine in files of this size.
pub const BULK_FILE_BYTES: u64 = 4 << 20;
/// The least and the most files to keep on disk. With fewer, the source would keep waiting, and more gain nothing.
const FEWEST_FILES: u64 = 3;
const MOST_FILES: u64 = 64;
/// The least time between two starts of bulk decoding. It doubles each time, since a start may gain nothing.
const FIRST_PAUSE: Duration = Duration::from_secs(2);
const LONGEST_PAUSE: Duration = Duration::from_secs(60);
/// If the engine had no room this recently, the target is the slow side, and faster decoding would not help.
const SINCE_FULL: Duration = Duration::from_millis(250);
/// If the average message has more bytes than this, the extra copies cost more than the `send` calls.
const LONGEST_MEAN: u64 = 256;
/// With less WAL than this to read, the stream is done before the first pass would have saved any time.
const WORTH_STARTING: u64 = 32 << 20;
/// With less WAL than this left after a pass, bulk decoding has caught up.
const WORTH_A_PASS: u64 = 4 << 20;
/// The number of messages in a pass. The first pass is short, because the slower walsender supplies the input until
/// that pass is decoded. After the second, each pass is 50% larger than the one before. With faster growth, the target
/// would run out of work while a pass is decoded.
const FIRST_PASS: u32 = 50_000;
const SECOND_PASS: u32 = 200_000;
const LARGEST_PASS: u32 = 2_000_000;
/// The most WAL that one call reads. That bounds the call's temporary files, also for a transaction that began long
/// ago.
const LONGEST_READ: u64 = 1 << 30;
/// The passes may read this many times the WAL that they decode, plus `FREE_REREAD`. More means that an old transaction
/// holds `restart_lsn` back, and the stream takes over.
const READ_FACTOR: u64 = 3;
/// This much WAL may always be read again. The server moves `restart_lsn` only about every 15 s, and WAL that recent is
/// still in its cache when the next pass reads it.
const FREE_REREAD: u64 = 512 << 20;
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
    /// Every transaction that commits before `lsn` has been delivered. With `is_caught_up`, the stream should take
    /// over.
    End {
        lsn: Lsn,
        is_caught_up: bool,
    },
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
pub struct Pass {
    pub upto: Lsn,
    pub messages: u32,
}

/// Chooses the passes from one start of bulk decoding until the stream takes over again.
#[derive(Debug)]
pub struct Passes {
    start: Lsn,
    /// The number of messages in the last pass.
    messages: Option<u32>,
    /// The WAL that the passes after the first have read again. A walsender would have read the first one's too.
    reread: u64,
}

impl Passes {
    /// The stream has received everything before `start`.
    pub fn after(start: Lsn) -> Self {
        Self { start, messages: None, reread: 0 }
    }

    /// Whether another pass is better than the stream.
    pub fn is_worthwhile(&self, BulkSlot { restart, confirmed, end }: BulkSlot) -> bool {
        let (from, upto) = (confirmed.max(self.start).0, end.0.min(restart.0 + LONGEST_READ));
        let (worth, done) =
            (if self.messages.is_none() { WORTH_STARTING } else { WORTH_A_PASS }, from - self.start.0);
        from + worth <= upto && done < LONGEST_RUN && self.reread <= (READ_FACTOR - 1) * done + FREE_REREAD
    }

    /// The next pass, unless the slot has read all that it can. Passes go on while the stream is taking over.
    pub fn next(&mut self, BulkSlot { restart, confirmed, end }: BulkSlot) -> Option<Pass> {
        let upto = Some(end.min(Lsn(restart.0 + LONGEST_READ))).filter(|&upto| upto > confirmed)?;
        self.reread += self.messages.map_or(0, |_| confirmed.0 - restart.0);
        let messages =
            self.messages.map_or(FIRST_PASS, |last| (last + last / 2).clamp(SECOND_PASS, LARGEST_PASS));
        self.messages = Some(messages);
        Some(Pass { upto, messages })
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    proptest! {
        #[test]
        fn a_run_is_bounded_and_leaves_little(backlog in 0..20u64 << 30, trail in 0..3u64 << 29) {
            let (start, mut passes, mut all_read) = (4 << 30, Passes::after(Lsn(4 << 30)), 0);
            let mut slot = BulkSlot { restart: Lsn(start - trail), confirmed: Lsn(start), end: Lsn(start + backlog) };
            while passes.is_worthwhile(slot) {
                let Pass { upto, .. } = passes.next(slot).unwrap();
                prop_assert!(slot.confirmed < upto && upto <= slot.end && upto.0 - slot.restart.0 <= LONGEST_READ);
                all_read += upto.0 - slot.restart.0;
                (slot.restart, slot.confirmed) = (Lsn(upto.0 - trail), upto);
            }
            let done = slot.confirmed.0 - start;
            prop_assert!(done < LONGEST_RUN + LONGEST_READ && all_read <= READ_FACTOR * done + FREE_REREAD + 2 * trail);
            prop_assert!(done + WORTH_STARTING > backlog.min(LONGEST_RUN) || READ_FACTOR * trail > 2 * LONGEST_READ);
        }
    }
}
