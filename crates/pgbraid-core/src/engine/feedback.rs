//! When the source hears from us, and when the progress row moves with no changes.

use std::time::Duration;

use super::intake::Intake;
use super::{Action, Engine};

/// While only unpublished WAL passes, the progress row is written this often.
const IDLE_WRITE: Duration = Duration::from_secs(1);
/// The source hears from us this often, whether or not we are reading.
const HEARTBEAT: Duration = Duration::from_secs(1);
/// A source that is shutting down asks again as soon as it is answered.
const FASTEST_REPLY: Duration = Duration::from_millis(20);

impl Engine {
    pub(super) fn confirm_at(&self) -> Duration {
        match self.confirmed {
            Some((position, at)) if position == self.progress.confirmable() => {
                at + if self.intake.wants_reply { FASTEST_REPLY } else { HEARTBEAT }
            }
            _ => Duration::ZERO,
        }
    }

    pub(super) fn confirm(&mut self, now: Duration) -> Option<Action> {
        (now >= self.confirm_at()).then(|| {
            self.confirmed = Some((self.progress.confirmable(), now));
            self.intake.wants_reply = false;
            Action::Confirm(self.progress.confirmable())
        })
    }

    pub(super) fn pad(&mut self) -> Option<Action> {
        self.progress.take_padding(self.intake.last_work, self.intake.position).map(Action::Pad)
    }

    /// When to move the progress row with no changes, because it is behind or not durable.
    pub(super) fn idle_write_at(&self) -> Option<Duration> {
        let (Intake { awaited, ending, .. }, position) = (&self.intake, self.reachable());
        let (committed, durable) = (self.progress.committed(), self.progress.durable());
        let is_working = !self.flights.is_empty()
            || !self.overtaking.is_empty()
            || self.next_due().is_some()
            || self.large_due().is_some();
        if is_working || durable >= position.max(committed) {
            return None;
        }
        let is_awaited = ending.is_some() || self.hold.is_some() || durable < committed.max(*awaited);
        let is_urgent = is_awaited
            || self.overtaken.iter().any(|&end| end <= position)
            || self.progress.runs_short(position);
        Some(if is_urgent { Duration::ZERO } else { self.progress.committed_at() + IDLE_WRITE })
    }
}
