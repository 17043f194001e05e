//! The writers' threads, and the queues through which the leader gives them jobs.

use std::sync::atomic::{AtomicI32, Ordering};
use std::sync::{Arc, Mutex, PoisonError};
use std::thread::Scope;
use std::time::Duration;

use crossbeam_channel::{Receiver, Sender, unbounded};
use pgbraid_core::apply::{BatchId, Event, Job, JobStart};
use pgbraid_pq::Interrupt;

use super::events::EventQueue;
use super::writer::{Writer, WriterContext};
use crate::pg::Result;
use crate::state::settings::MAX_CONNECTIONS;

enum WriterCommand {
    Run(Job),
    RollBack(BatchId),
}

/// What the threads of one stream share.
pub struct PoolShared<'a> {
    pub context: WriterContext<'a>,
    /// The process id of each writer's backend, or 0.
    pub pids: [AtomicI32; MAX_CONNECTIONS],
    pub events: EventQueue,
    /// Raised when the stream is over.
    pub stream_over: Interrupt,
}

/// The threads end once the pool is dropped and the stream is over.
pub struct WriterPool<'scope, 'env> {
    scope: &'scope Scope<'scope, 'env>,
    shared: &'env PoolShared<'env>,
    handles: Vec<WriterHandle<'env>>,
}

#[derive(Clone)]
struct WriterSlot<'a> {
    /// The writer, once it has connected. It is behind a lock because the leader may run a job on it too.
    writer: Arc<Mutex<Option<Writer<'a>>>>,
    cancel: Interrupt,
}

struct WriterHandle<'a> {
    commands: Sender<WriterCommand>,
    slot: WriterSlot<'a>,
}

impl<'a> PoolShared<'a> {
    pub fn new(context: WriterContext<'a>, interrupt: &Interrupt) -> Result<Self> {
        let pids = std::array::from_fn(|_| AtomicI32::new(0));
        Ok(Self { context, pids, events: EventQueue::new()?, stream_over: interrupt.child() })
    }

    fn run_writer(
        &self,
        number: usize,
        commands: Receiver<WriterCommand>,
        slot: WriterSlot<'a>,
    ) -> Result<()> {
        let writer = Writer::connect(self.context, number, &self.stream_over, slot.cancel.clone())?;
        let (pid, lock) = (writer.pid(), || slot.writer.lock().unwrap_or_else(PoisonError::into_inner));
        self.pids[number].store(pid, Ordering::Relaxed);
        *lock() = Some(writer);
        for command in commands {
            let mut writer = lock();
            let writer = writer.as_mut().expect("the writer has connected");
            let (batch_id, outcome) = match command {
                WriterCommand::Run(job) => (job.batch_id, writer.run(&job)?),
                WriterCommand::RollBack(batch_id) => {
                    slot.cancel.lower();
                    writer.roll_back()?;
                    (batch_id, Ok(Duration::ZERO))
                }
            };
            self.report_conflicts(writer);
            self.events.post_event(Event::Finished { writer: number, batch_id, outcome });
        }
        // A new writer may have this number already.
        self.pids[number].compare_exchange(pid, 0, Ordering::Relaxed, Ordering::Relaxed).ok();
        Ok(())
    }

    fn report_conflicts(&self, writer: &mut Writer<'_>) {
        if let count @ 1.. = writer.take_recorded() {
            self.events.post_event(Event::ConflictsRecorded(count));
        }
    }
}

// Send errors are ignored below: a writer that has exited has already posted its error.
impl<'scope, 'env> WriterPool<'scope, 'env> {
    pub fn start(scope: &'scope Scope<'scope, 'env>, shared: &'env PoolShared<'env>, writers: usize) -> Self {
        let mut pool = Self { scope, shared, handles: Vec::new() };
        pool.resize(writers);
        pool
    }

    pub fn resize(&mut self, count: usize) {
        self.handles.truncate(count);
        for number in self.handles.len()..count {
            let ((commands, received), shared) = (unbounded(), self.shared);
            let slot = WriterSlot { writer: Arc::default(), cancel: Interrupt::default() };
            self.handles.push(WriterHandle { commands, slot: slot.clone() });
            shared.events.spawn(self.scope, move || shared.run_writer(number, received, slot));
        }
    }

    /// Gives a writer a job, and returns the result if the job is done already.
    ///
    /// A lone synchronous client waits for every thread that has to wake up, so its job is tried on the calling thread.
    /// If it fails there, for a lock or for any other reason, the writer's own thread runs it again.
    pub fn run(&self, writer: usize, mut job: Job) -> Result<Option<Event>> {
        let handle = &self.handles[writer];
        if job.start == JobStart::BeginInline {
            if let Ok(Some(connected)) = handle.slot.writer.try_lock().as_deref_mut()
                && let outcome @ Ok(_) = connected.run(&job)?
            {
                self.shared.report_conflicts(connected);
                return Ok(Some(Event::Finished { writer, batch_id: job.batch_id, outcome }));
            }
            job.start = JobStart::Begin;
        }
        handle.commands.send(WriterCommand::Run(job)).ok();
        Ok(None)
    }

    pub fn roll_back(&self, writer: usize, batch_id: BatchId) {
        self.handles[writer].slot.cancel.raise();
        self.handles[writer].commands.send(WriterCommand::RollBack(batch_id)).ok();
    }
}
