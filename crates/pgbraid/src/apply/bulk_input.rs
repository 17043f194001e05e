//! Starts the thread that decodes a backlog in bulk, and gives its output to the engine.

use std::thread::Scope;

use crossbeam_channel::{Receiver, TryRecvError, unbounded};
use pgbraid_core::apply::{Engine, ReadEnd};
use pgbraid_core::text::printable;
use pgbraid_core::{Lsn, Problem};
use pgbraid_pq::Interrupt;

use super::bulk_decoding::{self, BulkFile, BulkRequest, FileSender};
use super::events::EventQueue;
use super::handover;
use super::leader::MESSAGES_PER_READ;
use crate::pg::{Kind, Result, Server};

pub struct BulkInput<'scope, 'env> {
    pub scope: &'scope Scope<'scope, 'env>,
    pub source: &'env Server,
    pub subscription: &'env str,
    pub request: BulkRequest<'env>,
    pub events: &'env EventQueue,
    pub stream_over: &'env Interrupt,
    pub decoding: Option<Decoding>,
}

/// A running bulk decoding. Dropping this value ends its thread.
pub struct Decoding {
    /// The name of the temporary slot.
    slot: String,
    files: Receiver<BulkFile>,
    current: Option<BulkFile>,
    abort: Interrupt,
}

impl Drop for Decoding {
    fn drop(&mut self) {
        self.abort.raise();
    }
}

impl BulkInput<'_, '_> {
    pub fn start(&mut self, received: Lsn, disk_bytes: u64) {
        let ((sender, files), abort) = (unbounded(), self.stream_over.child());
        let (request, events, slot) =
            (self.request, self.events, format!("pgbraid_bulk_{:016x}", fastrand::u64(..)));
        self.decoding = Some(Decoding { slot: slot.clone(), files, current: None, abort: abort.clone() });
        let (source, purpose, interrupt) =
            (self.source, format!("bulk {}", self.subscription), abort.clone());
        self.scope.spawn(move || {
            let db = source.connect(&purpose, &interrupt);
            let outcome = db.and_then(|mut db| {
                bulk_decoding::decode(
                    &mut db,
                    &request,
                    &slot,
                    received,
                    &FileSender::new(sender, events, disk_bytes, interrupt),
                )
            });
            if let Some(error) = outcome.err().filter(|error| error.kind != Kind::Interrupted) {
                tracing::info!("continuing without bulk decoding: {}", printable(&error.problem.message))
            }
        });
    }

    /// Starts a walsender at `from`. The leader gets it through the event queue.
    pub fn hand_over(&self, from: Lsn) {
        let Self { source, subscription, request, events, stream_over, .. } = *self;
        let slot = self.decoding.as_ref().map(|decoding| decoding.slot.clone()).unwrap_or_default();
        events.spawn(self.scope, move || {
            handover::start_walsender(source, subscription, &request, &slot, from, stream_over)
                .map(|ready| events.post(ready))
        });
    }

    pub fn cancel(&mut self) {
        self.decoding = None;
    }

    pub fn has_input(&self) -> bool {
        self.decoding.as_ref().is_some_and(|decoding| !decoding.files.is_empty())
    }

    /// Gives the engine bulk input for as long as it wants that. Returns `None` if the walsender is to be read instead.
    pub fn feed(&mut self, engine: &mut Engine) -> Result<Option<ReadEnd>> {
        let mut end = ReadEnd::Paused;
        for _ in 0..MESSAGES_PER_READ {
            let Some(decoding) =
                self.decoding.as_mut().filter(|_| engine.prefers_bulk() && engine.wants_input())
            else {
                break;
            };
            if let Some(item) =
                decoding.current.as_mut().map(BulkFile::next).transpose().map_err(lost)?.flatten()
            {
                engine.receive_bulk(item);
                continue;
            }
            match decoding.files.try_recv() {
                Ok(file) => decoding.current = Some(file),
                Err(TryRecvError::Empty) => {
                    end = ReadEnd::BulkPending;
                    break;
                }
                Err(TryRecvError::Disconnected) => {
                    self.cancel();
                    engine.end_bulk();
                }
            }
        }
        Ok(engine.reads_only_bulk().then_some(end))
    }
}

fn lost(cause: std::io::Error) -> crate::pg::Error {
    Kind::Transient.because(Problem::new(format!("lost the backlog that was decoded in bulk: {cause}")))
}
