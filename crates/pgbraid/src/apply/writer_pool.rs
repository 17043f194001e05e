//! The writers' threads, and the queues through which the leader gives them jobs.

use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::sync::atomic::{AtomicBool, AtomicI32, Ordering};
use std::sync::{Arc, OnceLock};
use std::thread::Scope;
use std::time::{Duration, Instant};

use crossbeam_channel::{Receiver, Sender, never, select_biased, unbounded};
use parking_lot::Mutex;
use pgbraid_core::apply::read_ahead::ReadTask;
use pgbraid_core::apply::{BatchId, Event, Job, JobStart};
use pgbraid_core::text::printable;
use pgbraid_pq::Interrupt;

use super::events::EventQueue;
use super::writer::{Inline, Writer, WriterContext};
use crate::pg::{Kind, Result};
use crate::state::settings::MAX_CONNECTIONS;

enum WriterCommand {
    Run(Job),
    /// Rolls back a job that has failed inline, and runs it again.
    RunAgain(Job),
    RollBack(BatchId),
}

/// What the threads of one stream share.
pub struct PoolShared<'a> {
    pub context: WriterContext<'a>,
    /// The process id of each writer's backend, or 0.
    pub pids: [AtomicI32; MAX_CONNECTIONS],
    /// Whether the writers connect through a pooler, whose free connections the target does not show.
    pub is_pooled: AtomicBool,
    pub events: EventQueue,
    /// Raised when the stream is over.
    pub stream_over: Interrupt,
    reads: Receiver<ReadTask>,
}

/// The threads end once the pool is dropped and the stream is over.
pub struct WriterPool<'scope, 'env> {
    scope: &'scope Scope<'scope, 'env>,
    shared: &'env PoolShared<'env>,
    handles: Vec<WriterHandle<'env>>,
    /// The job that the leader has sent itself, with its writer and its start.
    inline: Option<(usize, Job, Instant)>,
}

#[derive(Default)]
struct WriterSlot<'a> {
    /// The writer, once it has connected. It is behind a lock because the leader may send a job on it too.
    writer: Mutex<Option<Writer<'a>>>,
    socket: OnceLock<OwnedFd>,
    cancel: Interrupt,
}

struct WriterHandle<'a> {
    commands: Sender<WriterCommand>,
    slot: Arc<WriterSlot<'a>>,
}

impl<'a> PoolShared<'a> {
    pub fn new(context: WriterContext<'a>, reads: Receiver<ReadTask>, interrupt: &Interrupt) -> Result<Self> {
        let (pids, is_pooled) = (std::array::from_fn(|_| AtomicI32::new(0)), AtomicBool::new(false));
        Ok(Self {
            context,
            pids,
            is_pooled,
            events: EventQueue::new()?,
            stream_over: interrupt.child(),
            reads,
        })
    }

    fn run_writer(
        &self,
        number: usize,
        is_required: bool,
        commands: Receiver<WriterCommand>,
        slot: &Arc<WriterSlot<'a>>,
    ) -> Result<()> {
        let writer = match Writer::connect(self.context, number, &self.stream_over, slot.cancel.clone()) {
            Err(error) if !is_required && error.kind != Kind::Interrupted => {
                tracing::info!(
                    "continuing without writer {}: {}",
                    number + 1,
                    printable(&error.problem.message)
                );
                self.events.post_event(Event::Connected { writer: number, is_refused: true });
                return commands.recv().map_or(Ok(()), |_| Err(error));
            }
            outcome => outcome?,
        };
        // The pool has dropped this writer while it connected, and its number may be another's by now.
        if Arc::strong_count(slot) == 1 {
            return Ok(());
        }
        let (pid, socket) = (writer.pid(), writer.socket()?);
        self.pids[number].store(pid, Ordering::Relaxed);
        self.is_pooled.fetch_or(writer.is_pooled(), Ordering::Relaxed);
        slot.socket.get_or_init(|| socket);
        *slot.writer.lock() = Some(writer);
        self.events.post_event(Event::Connected { writer: number, is_refused: false });
        let (no_reads, mut is_open) = (never(), false);
        loop {
            let next = select_biased! {
                recv(commands) -> command => command.map(Ok),
                recv(if is_open { &no_reads } else { &self.reads }) -> task => task.map(Err),
            };
            let Ok(next) = next else { break };
            let mut writer = slot.writer.lock();
            let writer = writer.as_mut().expect("the writer has connected");
            match next {
                Ok(command) => {
                    self.run_command(number, writer, command, &slot.cancel)?;
                    is_open = writer.is_open();
                }
                Err(task) if !writer.is_open() && writer.read_ahead(&task)? => {
                    self.events.post_quietly(Event::RowsReadAhead(task.rows.len() as u64))
                }
                Err(_) => {}
            }
        }
        // A new writer may have this number already.
        self.pids[number].compare_exchange(pid, 0, Ordering::Relaxed, Ordering::Relaxed).ok();
        Ok(())
    }

    fn run_command(
        &self,
        number: usize,
        writer: &mut Writer<'_>,
        command: WriterCommand,
        cancel: &Interrupt,
    ) -> Result<()> {
        let (batch_id, outcome) = match command {
            WriterCommand::Run(job) => {
                let outcome = writer.run(&job)?;
                if let Some(relation) = job.describes.filter(|_| outcome.is_ok()) {
                    self.events
                        .post_quietly(Event::Described(relation.oid, Box::new(writer.describe(&relation)?)));
                }
                (job.batch_id, outcome)
            }
            WriterCommand::RunAgain(job) => {
                (job.batch_id, writer.roll_back().and_then(|()| writer.run(&job))?)
            }
            WriterCommand::RollBack(batch_id) => {
                cancel.lower();
                writer.roll_back()?;
                (batch_id, Ok(Duration::ZERO))
            }
        };
        if let count @ 1.. = writer.take_recorded() {
            self.events.post_quietly(Event::ConflictsRecorded(count));
        }
        self.events.post_event(Event::Finished { writer: number, batch_id, outcome });
        Ok(())
    }
}

// Send errors are ignored below: a writer that has exited has already posted its error.
impl<'scope, 'env> WriterPool<'scope, 'env> {
    pub fn start(scope: &'scope Scope<'scope, 'env>, shared: &'env PoolShared<'env>, writers: usize) -> Self {
        let mut pool = Self { scope, shared, handles: Vec::new(), inline: None };
        pool.resize(writers, writers);
        pool
    }

    pub fn resize(&mut self, count: usize, required: usize) {
        self.handles.truncate(count);
        for number in self.handles.len()..count {
            let ((commands, received), shared, slot) =
                (unbounded(), self.shared, Arc::<WriterSlot<'_>>::default());
            self.handles.push(WriterHandle { commands, slot: Arc::clone(&slot) });
            shared
                .events
                .spawn(self.scope, move || shared.run_writer(number, number < required, received, &slot));
        }
    }

    /// Gives a writer a job. A small job is sent from this thread, because waking the writer's thread would delay the
    /// commit.
    pub fn run(&mut self, writer: usize, job: Job) -> Result<()> {
        let handle = &self.handles[writer];
        if job.start == JobStart::BeginInline
            && let Some(Some(connected)) = handle.slot.writer.try_lock().as_deref_mut()
        {
            connected.send_inline(&job)?;
            assert!(self.inline.replace((writer, job, Instant::now())).is_none(), "two jobs commit at once");
        } else {
            handle.commands.send(WriterCommand::Run(job)).ok();
        }
        Ok(())
    }

    /// Has each writer drop its prepared statements before its next changes.
    pub fn forget_schema(&self) {
        self.shared.context.schema_version.fetch_add(1, Ordering::Relaxed);
    }

    /// The socket on which the answer to an inline job will come.
    pub fn inline_socket(&self) -> Option<BorrowedFd<'_>> {
        self.handles[self.inline.as_ref()?.0].slot.socket.get().map(AsFd::as_fd)
    }

    /// The result of the inline job, if it has succeeded by now.
    pub fn poll_inline(&mut self) -> Result<Option<Event>> {
        let Some((writer, job, started)) = self.inline.take() else { return Ok(None) };
        let handle = &self.handles[writer];
        match handle.slot.writer.lock().as_mut().expect("the writer has connected").poll_inline()? {
            Inline::Done => {
                return Ok(Some(Event::Finished {
                    writer,
                    batch_id: job.batch_id,
                    outcome: Ok(started.elapsed()),
                }));
            }
            Inline::Running => self.inline = Some((writer, job, started)),
            Inline::Failed => handle.commands.send(WriterCommand::RunAgain(job)).unwrap_or_default(),
        }
        Ok(None)
    }

    pub fn roll_back(&self, writer: usize, batch_id: BatchId) {
        self.handles[writer].slot.cancel.raise();
        self.handles[writer].commands.send(WriterCommand::RollBack(batch_id)).ok();
    }
}
