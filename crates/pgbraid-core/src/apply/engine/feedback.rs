//! Decides when to send the source a status update, and when to move the progress row with no changes.

use std::time::Duration;

use super::{Action, Engine};

/// While the source's WAL has nothing for the target, the progress row is moved this often.
const IDLE_WRITE_INTERVAL: Duration = Duration::from_secs(1);
/// With no commit to carry it, the record of a two-phase command waits at most this long.
const RECORD_INTERVAL: Duration = Duration::from_millis(100);
/// The source gets a status update this often, even while no input is read.
const STATUS_INTERVAL: Duration = Duration::from_secs(1);
/// A source that is shutting down asks for a reply again as soon as it gets one, so replies are spaced out.
const REPLY_INTERVAL: Duration = Duration::from_millis(20);

impl Engine {
    /// When the next status update is due. A new flushed LSN is confirmed at once.
    pub(super) fn confirm_at(&self) -> Duration {
        match self.confirmed {
            Some((lsn, at)) if lsn == self.progress.confirmable() => {
                at + if self.receiver.wants_reply { REPLY_INTERVAL } else { STATUS_INTERVAL }
            }
            _ => Duration::ZERO,
        }
    }

    pub(super) fn confirm(&mut self, now: Duration) -> Option<Action> {
        (now >= self.confirm_at()).then(|| {
            self.confirmed = Some((self.progress.confirmable(), now));
            self.receiver.wants_reply = false;
            Action::Confirm(self.progress.confirmable())
        })
    }

    pub(super) fn pad(&mut self) -> Option<Action> {
        self.progress.take_padding(self.receiver.last_change_end, self.receiver.received).map(Action::Pad)
    }

    /// When to move the progress row with no changes, because it is behind the stream.
    pub(super) fn idle_write_at(&self) -> Option<Duration> {
        let (reachable, applied) = (self.reachable(), self.progress.applied());
        let has_work = !self.xacts.is_empty()
            || !self.committing_out_of_order.is_empty()
            || self.next_due().is_some()
            || self.large_due().is_some();
        // Only a commit's own writer can flush it. If a streamed transaction has taken that one, another commit is
        // needed.
        let lacks_flusher =
            self.progress.unflushed().is_some() && self.receiver.streams.holds(self.flusher.writer);
        if has_work || (applied >= reachable && !lacks_flusher) {
            return None;
        }
        let is_awaited = self.receiver.end.is_some()
            || self.hold.is_some()
            || applied < self.receiver.awaited
            || lacks_flusher;
        let is_urgent = is_awaited
            || self.out_of_order_ends.iter().any(|&end| end <= reachable)
            || self.progress.needs_write(reachable);
        let interval = if self.recordable().is_some() { RECORD_INTERVAL } else { IDLE_WRITE_INTERVAL };
        Some(if is_urgent { Duration::ZERO } else { self.progress.applied_at() + interval })
    }
}
