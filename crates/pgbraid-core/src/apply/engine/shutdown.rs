//! Decides when to let go of a source that is shutting down.
//!
//! The source waits until its walsenders have everything confirmed. That is worth a short wait, since the target is
//! then complete for a switchover. But a slow or stuck target must not keep the source from stopping.

use std::time::Duration;

use super::{Action, Engine, StopReason};

/// The stream ends if no writer has finished a job for this long.
const LONGEST_STALL: Duration = Duration::from_secs(2);
/// The stream ends after this long in any case, unless it is a synchronous standby. A smart shutdown waits for the
/// application's sessions, and their commits wait for the stream.
const LONGEST_SHUTDOWN: Duration = Duration::from_secs(10);

#[derive(Debug, Clone, Copy)]
pub(super) struct Shutdown {
    began_at: Duration,
    /// When a writer last finished a job, or had nothing to do.
    worked_at: Duration,
    has_closed_connections: bool,
}

impl Engine {
    pub fn set_source_shutting_down(&mut self, is_shutting_down: bool, now: Duration) {
        let fresh = Shutdown { began_at: now, worked_at: now, has_closed_connections: false };
        self.shutdown = is_shutting_down.then(|| self.shutdown.unwrap_or(fresh));
    }

    pub(super) fn note_work(&mut self, now: Duration) {
        if let Some(shutdown) = &mut self.shutdown {
            shutdown.worked_at = now;
        }
    }

    pub(super) fn follow_shutdown(&mut self, now: Duration) -> Option<Action> {
        if !self.is_busy() && self.progress.unflushed().is_none() {
            self.note_work(now);
        }
        let shutdown = self.shutdown.as_mut()?;
        let is_long = now > shutdown.began_at + LONGEST_SHUTDOWN;
        if now > shutdown.worked_at + LONGEST_STALL || (is_long && !self.progress.is_synchronous) {
            self.stop(StopReason::SourceShutdown);
            return self.actions.pop_front();
        }
        (is_long && !shutdown.has_closed_connections).then(|| {
            shutdown.has_closed_connections = true;
            Action::CloseSourceConnections
        })
    }
}
