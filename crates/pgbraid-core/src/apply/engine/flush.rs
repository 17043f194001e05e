//! Makes the applied commits durable, beside the batches that follow them.
//!
//! A flush is an empty transaction that waits for the disk. It runs on the writer that made the last commit: on any
//! other connection it could reach a server that has crashed since, or a standby that was promoted without that commit.

use std::time::Duration;

use super::{Action, Engine, Job, JobEnd, JobStart};
use crate::apply::progress::RowVersion;
use crate::apply::schedule::BatchId;

/// While nobody waits for a confirmation, there is one flush in this interval.
const FLUSH_EVERY: Duration = Duration::from_millis(200);

#[derive(Debug, Default)]
pub(super) struct Flusher {
    /// The writer that made the last commit.
    pub(super) writer: usize,
    running: Option<(BatchId, RowVersion)>,
    next_at: Duration,
}

impl Engine {
    pub(super) fn is_flush_awaited(&self) -> bool {
        self.progress.is_synchronous
            || self.receiver.end.is_some()
            || self.hold.is_some()
            || self.progress.flushed() < self.receiver.awaited
    }

    /// Whether there is a commit that neither a finished nor a running flush covers.
    fn needs_flush(&self) -> bool {
        self.progress
            .unflushed()
            .is_some_and(|row| self.flusher.running.is_none_or(|(_, covered)| covered != row))
    }

    /// The writer that has to stay for a flush. It takes no other work while somebody waits for that flush.
    pub(super) fn flushing_writer(&self) -> Option<usize> {
        self.needs_flush().then_some(self.flusher.writer)
    }

    /// When the next flush is due, if it can start.
    pub(super) fn flush_at(&self) -> Option<Duration> {
        let can_start =
            self.needs_flush() && self.flusher.running.is_none() && self.is_idle(self.flusher.writer);
        can_start.then(|| if self.is_flush_awaited() { Duration::ZERO } else { self.flusher.next_at })
    }

    pub(super) fn flush(&mut self, now: Duration) -> Option<Action> {
        self.flush_at().filter(|&at| now >= at)?;
        let batch_id = self.next_batch_id();
        (self.flusher.running, self.flusher.next_at) =
            (Some((batch_id, self.progress.unflushed()?)), now + FLUSH_EVERY);
        let job = Job { batch_id, start: JobStart::Begin, end: JobEnd::Flush, ..Job::default() };
        Some(Action::Run { writer: self.flusher.writer, job })
    }

    /// Takes the version of the row that the running flush covers, if that flush has this number.
    pub(super) fn take_flush(&mut self, batch_id: BatchId) -> Option<RowVersion> {
        self.flusher.running.take_if(|(running, _)| *running == batch_id).map(|(_, row)| row)
    }
}
