//! The threads that carry out the engine's actions on the target, and the way back from them.

use std::io::Write;
use std::os::fd::{AsFd, BorrowedFd};
use std::os::unix::net::UnixStream;
use std::sync::atomic::{AtomicI32, Ordering};
use std::thread::Scope;
use std::time::Duration;

use crossbeam_channel::{Receiver, Sender, unbounded};
use pgbraid_core::engine::{Event, Job};
use pgbraid_core::schedule::Serial;
use pgbraid_pq::Interrupt;

use crate::error::{Error, Result};
use crate::target::lookout;
use crate::target::writer::{Crew, Writer};

pub enum Report {
    Event(Event),
    /// The stream should end at a transaction boundary and start again.
    Restart,
    /// Whether the source's commits wait for us.
    Synchronous(bool),
    /// The source is shutting down, and waits for the stream to be confirmed or to end.
    SourceLeaving,
    Broken(Error),
}

/// A queue of reports that can be waited for together with a socket.
pub struct Inbox {
    queue: (Sender<Report>, Receiver<Report>),
    bell: (UnixStream, UnixStream),
}

impl Inbox {
    pub fn new() -> Result<Self> {
        let bell = UnixStream::pair()?;
        bell.0.set_nonblocking(true)?;
        bell.1.set_nonblocking(true)?;
        Ok(Self { queue: unbounded(), bell })
    }

    pub fn post(&self, report: Report) {
        self.queue.0.send(report).expect("the inbox holds its own receiver");
        // A full socket is a bell that is already ringing.
        (&self.bell.0).write_all(&[0]).ok();
    }

    pub fn take(&self) -> Option<Report> {
        self.queue.1.try_recv().ok()
    }

    /// Readable once a report has been posted.
    pub fn bell(&self) -> BorrowedFd<'_> {
        self.bell.1.as_fd()
    }

    pub fn silence_bell(&self) {
        rustix::io::read(&self.bell.1, &mut [0; 256]).ok();
    }

    /// Runs `work` on a thread. Its error ends the stream.
    pub fn spawn<'scope>(
        &'scope self,
        scope: &'scope Scope<'scope, '_>,
        work: impl FnOnce() -> Result<()> + Send + 'scope,
    ) {
        scope.spawn(move || work().unwrap_or_else(|error| self.post(Report::Broken(error))));
    }
}

enum Order {
    Run(Job),
    RollBack(Serial),
}

/// The threads end when this is dropped and their interrupt is raised.
pub struct Hands {
    writers: Vec<(Sender<Order>, Interrupt)>,
    lookout: Sender<(Serial, usize)>,
}

impl Hands {
    /// Starts a writer for each place in `pids`, which gets its backend's process id.
    pub fn hire<'scope>(
        scope: &'scope Scope<'scope, '_>,
        crew: &'scope Crew<'_>,
        pids: &'scope [AtomicI32],
        inbox: &'scope Inbox,
        interrupt: &'scope Interrupt,
    ) -> Self {
        let hire_writer = |(number, pid): (usize, &'scope AtomicI32)| {
            let ((orders, received), cancel) = (unbounded(), Interrupt::default());
            let handle = (orders, cancel.clone());
            inbox.spawn(scope, move || {
                let mut writer = Writer::connect(crew, number, interrupt, cancel.clone())?;
                pid.store(writer.pid(), Ordering::Relaxed);
                received.iter().try_for_each(|order| {
                    let (serial, outcome) = match order {
                        Order::Run(job) => (job.serial, writer.run(&job)?),
                        Order::RollBack(serial) => {
                            cancel.lower();
                            (serial, writer.roll_back().map(|()| Ok(Duration::ZERO))?)
                        }
                    };
                    inbox.post(Report::Event(Event::Finished { writer: number, serial, outcome }));
                    Ok(())
                })
            });
            handle
        };
        let writers = pids.iter().enumerate().map(hire_writer).collect();
        let (lookout, probes) = unbounded();
        inbox.spawn(scope, move || {
            let mut connection = None;
            for (serial, writer) in probes {
                let purpose = format!("lookout {}", crew.subscription.name);
                let mut db =
                    connection.take().map_or_else(|| crew.target.connect(&purpose, interrupt), Ok)?;
                let pid = |writer: usize| pids[writer].load(Ordering::Relaxed);
                let mut holders = lookout::blockers(&mut db, pid(writer))?;
                let waits_for_prepared = holders.contains(&lookout::PREPARED);
                holders.retain(|&holder| holder != lookout::PREPARED);
                let blockers = (0..pids.len()).filter(|&other| holders.contains(&pid(other))).collect();
                inbox.post(Report::Event(Event::Probed { serial, blockers, waits_for_prepared }));
                connection = Some(db);
            }
            Ok(())
        });
        Self { writers, lookout }
    }

    // A thread that takes no more orders has posted why.

    pub fn run(&self, writer: usize, job: Job) {
        self.writers[writer].0.send(Order::Run(job)).ok();
    }

    pub fn roll_back(&self, writer: usize, serial: Serial) {
        self.writers[writer].1.raise();
        self.writers[writer].0.send(Order::RollBack(serial)).ok();
    }

    pub fn probe(&self, serial: Serial, writer: usize) {
        self.lookout.send((serial, writer)).ok();
    }
}
