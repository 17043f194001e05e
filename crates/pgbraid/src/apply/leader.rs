//! The main loop of a stream: it gives the engine input and events, and passes the engine's actions on.

use std::time::Instant;

use crossbeam_channel::Sender;
use parking_lot::Mutex;
use pgbraid_core::apply::{Action, Engine, Event, ReadEnd, StopReason};
use pgbraid_pq::Interrupt;

use super::bulk_input::BulkInput;
use super::commit::ProgressRow;
use super::control::StreamControl;
use super::deadlock_check;
use super::events::{EventQueue, Message};
use super::lookups::Request;
use super::writer_pool::WriterPool;
use crate::pg::{Error, Result};
use crate::source::stream::Stream;
use crate::state::SlotKind;

/// After this many messages, the leader attends to the writers before it reads on.
pub const MESSAGES_PER_READ: usize = 2048;
/// libpq asks the socket for at least this much, so a smaller read has emptied the socket.
const LIBPQ_READ_BYTES: usize = 8 * 1024;

pub struct Leader<'scope, 'env> {
    pub slot: SlotKind,
    /// `None` while the walsender is being replaced.
    pub stream: Option<Stream>,
    /// A frame that was read from the walsender before it was given to the leader.
    pub first_frame: Option<Vec<u8>>,
    pub progress_row: &'env Mutex<ProgressRow>,
    pub bulk: BulkInput<'scope, 'env>,
    pub writers: WriterPool<'scope, 'env>,
    pub lookups: Sender<Request>,
    pub deadlock_checks: Sender<deadlock_check::Request>,
    pub control: StreamControl<'env>,
    pub events: &'env EventQueue,
    /// Once one of these is raised, the stream ends at a transaction boundary.
    pub stop_soon: &'env [Interrupt],
    /// The leader raises this to end the catalog watcher.
    pub stop_watching: &'env Interrupt,
    pub interrupt: &'env Interrupt,
}

impl Leader<'_, '_> {
    pub fn run(mut self, engine: &mut Engine) -> Result<StopReason> {
        let started = Instant::now();
        while !self.interrupt.is_raised() {
            if self.stop_soon.iter().any(Interrupt::is_raised) {
                engine.stop_soon();
            }
            let end = self.bulk.feed(engine)?.map_or_else(|| self.read_walsender(engine), Ok)?;
            engine.end_read(end);

            let now = started.elapsed();
            self.writers.poll_inline()?.into_iter().for_each(|event| engine.handle(event, now));
            while let Some(message) = self.events.take() {
                match message {
                    Message::Event(event) => engine.handle(event, now),
                    Message::Restart => engine.stop_soon(),
                    Message::Walsender(stream, frame) => {
                        self.control.set_walsender(Some(stream.pid()));
                        self.bulk.request.walsender = stream.pid();
                        self.progress_row.lock().walsender = Some(stream.pid());
                        (self.stream, self.first_frame) = (Some(*stream), Some(frame));
                        engine.handle(Event::WalsenderReplaced, now);
                        engine.end_read(ReadEnd::Paused);
                    }
                    Message::Failed(error) => return Err(error),
                }
            }
            self.control.exchange(engine, now)?;
            while let Some(action) = engine.poll(now) {
                if let Some(reason) = self.perform(action)? {
                    return Ok(reason);
                }
            }

            let wait = engine.wait(started.elapsed());
            if !wait.timeout.is_zero() {
                let walsender =
                    self.stream.as_ref().filter(|_| wait.watches_socket).map(Stream::socket).transpose()?;
                self.events.wait(wait.timeout, [walsender, self.writers.inline_socket()])?;
            }
        }
        Err(Error::interrupted())
    }

    /// Send errors are ignored: a thread that has exited has already posted its error.
    fn perform(&mut self, action: Action) -> Result<Option<StopReason>> {
        match action {
            Action::Run { writer, job } => self.writers.run(writer, job)?,
            Action::RollBack { writer, batch_id } => self.writers.roll_back(writer, batch_id),
            Action::ResizePool { count, required } => self.writers.resize(count, required),
            Action::SampleWriters => {
                self.deadlock_checks.send(deadlock_check::Request::Sample).unwrap_or_default()
            }
            Action::FindBlockers { writer, batch_id } => self
                .deadlock_checks
                .send(deadlock_check::Request::FindBlockers { writer, batch_id })
                .unwrap_or_default(),
            Action::LookUp(lookup) => self.lookups.send(Request::LookUp(lookup)).unwrap_or_default(),
            Action::ReadPeer(key) => self.lookups.send(Request::ReadPeer(key)).unwrap_or_default(),
            Action::ForgetSchema => {
                self.writers.forget_schema();
                self.lookups.send(Request::ForgetSchema).unwrap_or_default()
            }
            Action::Pad(lsn) => self.lookups.send(Request::Pad(lsn)).unwrap_or_default(),
            Action::CloseSourceConnections => {
                self.stop_watching.raise();
                self.lookups.send(Request::CloseSource).unwrap_or_default()
            }
            // Report no LSN on the tablesync slot. Under `synchronous_standby_names = '*'` that would release
            // synchronous commits whose rows this stream has skipped.
            Action::Confirm(lsn) => self
                .stream
                .iter_mut()
                .try_for_each(|it| it.confirm((self.slot == SlotKind::Apply).then_some(lsn)))?,
            Action::CloseWalsender => self.close_walsender(),
            Action::ReplaceWalsender(from) => {
                self.close_walsender();
                self.bulk.hand_over(from);
            }
            Action::StartBulk { received, disk_bytes } => self.bulk.start(received, disk_bytes),
            Action::CancelBulk => self.bulk.cancel(),
            Action::Stop(reason) => return Ok(Some(reason)),
        }
        Ok(None)
    }

    fn close_walsender(&mut self) {
        self.control.set_walsender(None);
        self.stream = None;
    }

    fn read_walsender(&mut self, engine: &mut Engine) -> Result<ReadEnd> {
        let has_bulk_input = self.bulk.has_input();
        let Some(stream) = &mut self.stream else { return Ok(ReadEnd::Paused) };
        self.first_frame
            .take_if(|_| engine.wants_input())
            .into_iter()
            .for_each(|frame| engine.receive(frame));
        let (mut messages, mut bytes_since_read) = (0, LIBPQ_READ_BYTES);
        while engine.wants_input()
            && messages < MESSAGES_PER_READ
            && !(has_bulk_input && engine.prefers_bulk())
        {
            match stream.next()? {
                Some(frame) => {
                    messages += 1;
                    bytes_since_read += frame.len();
                    engine.receive(frame);
                }
                None if bytes_since_read < LIBPQ_READ_BYTES => return Ok(ReadEnd::SocketEmpty),
                None => {
                    stream.fill()?;
                    bytes_since_read = 0;
                }
            }
        }
        Ok(ReadEnd::Paused)
    }
}
