//! The threads that carry out the engine's actions on the target, and the way back from them.

use std::io::Write;
use std::os::fd::{AsFd, BorrowedFd};
use std::os::unix::net::UnixStream;
use std::sync::atomic::{AtomicI32, Ordering};
use std::sync::{Arc, Mutex, PoisonError};
use std::thread::Scope;
use std::time::Duration;

use crossbeam_channel::{Receiver, Sender, unbounded};
use pgbraid_core::engine::{Blocker, Event, Job};
use pgbraid_core::schedule::Serial;
use pgbraid_pq::Interrupt;

use crate::error::{Error, Result};
use crate::setting::MOST_CONNECTIONS;
use crate::target::lookout;
use crate::target::writer::{Crew, Writer};

pub enum Report {
    Event(Event),
    /// The stream should end at a transaction boundary and start again.
    Restart,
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

/// What the threads of one stream share.
pub struct Site<'a> {
    pub crew: Crew<'a>,
    /// The process id of each writer's backend, or 0.
    pub pids: [AtomicI32; MOST_CONNECTIONS],
    pub inbox: Inbox,
    /// Raised when the stream is over.
    pub over: Interrupt,
}

/// The threads end when this is dropped and the stream is over.
pub struct Hands<'scope, 'env> {
    scope: &'scope Scope<'scope, 'env>,
    site: &'env Site<'env>,
    writers: Vec<Hand<'env>>,
    lookout: Sender<(Serial, usize)>,
}

/// A writer, once it has connected.
type Desk<'a> = Arc<Mutex<Option<Writer<'a>>>>;

struct Hand<'a> {
    orders: Sender<Order>,
    cancel: Interrupt,
    desk: Desk<'a>,
}

impl<'a> Site<'a> {
    fn write(
        &self,
        number: usize,
        orders: Receiver<Order>,
        (cancel, desk): (Interrupt, Desk<'a>),
    ) -> Result<()> {
        let writer = Writer::connect(self.crew, number, &self.over, cancel.clone())?;
        let (pid, seat) = (writer.pid(), || desk.lock().unwrap_or_else(PoisonError::into_inner));
        self.pids[number].store(pid, Ordering::Relaxed);
        *seat() = Some(writer);
        for order in orders {
            let mut seat = seat();
            let writer = seat.as_mut().expect("it has connected");
            let (serial, outcome) = match order {
                Order::Run(job) => (job.serial, writer.run(&job)?),
                Order::RollBack(serial) => {
                    cancel.lower();
                    (serial, writer.roll_back().map(|()| Ok(Duration::ZERO))?)
                }
            };
            self.report_conflicts(writer);
            self.inbox.post(Report::Event(Event::Finished { writer: number, serial, outcome }));
        }
        self.pids[number].compare_exchange(pid, 0, Ordering::Relaxed, Ordering::Relaxed).ok();
        Ok(())
    }

    fn report_conflicts(&self, writer: &mut Writer<'_>) {
        if let count @ 1.. = writer.take_recorded() {
            self.inbox.post(Report::Event(Event::Recorded(count)));
        }
    }

    fn look_out(&self, probes: Receiver<(Serial, usize)>) -> Result<()> {
        let (purpose, mut connection) = (format!("lookout {}", self.crew.subscription.name), None);
        let pid = |writer: usize| self.pids[writer].load(Ordering::Relaxed);
        for (serial, writer) in probes {
            let mut db =
                connection.take().map_or_else(|| self.crew.target.connect(&purpose, &self.over), Ok)?;
            let blocker = |holder| match holder {
                lookout::PREPARED => Blocker::Prepared,
                _ => (0..self.pids.len())
                    .find(|&other| pid(other) == holder)
                    .map_or(Blocker::Stranger, Blocker::Writer),
            };
            let blockers = lookout::blockers(&mut db, pid(writer))?.into_iter().map(blocker).collect();
            self.inbox.post(Report::Event(Event::Probed { serial, blockers }));
            connection = Some(db);
        }
        Ok(())
    }
}

impl<'scope, 'env> Hands<'scope, 'env> {
    pub fn hire(scope: &'scope Scope<'scope, 'env>, site: &'env Site<'env>, writers: usize) -> Self {
        let (lookout, probes) = unbounded();
        site.inbox.spawn(scope, move || site.look_out(probes));
        let mut hands = Self { scope, site, writers: Vec::new(), lookout };
        hands.staff(writers);
        hands
    }

    pub fn staff(&mut self, count: usize) {
        self.writers.truncate(count);
        for number in self.writers.len()..count {
            let ((orders, received), site) = (unbounded(), self.site);
            let hand = Hand { orders, cancel: Interrupt::default(), desk: Desk::default() };
            let shared = (hand.cancel.clone(), Arc::clone(&hand.desk));
            site.inbox.spawn(self.scope, move || site.write(number, received, shared));
            self.writers.push(hand);
        }
    }

    // A thread that takes no more orders has posted why.

    /// Returns the answer if the job is done already.
    ///
    /// A lone client waits for every thread that has to wake, so its job is tried on this one. If that
    /// fails, for a lock or for any other reason, the writer's own thread starts it afresh.
    pub fn run(&self, writer: usize, job: Job) -> Result<Option<Event>> {
        let hand = &self.writers[writer];
        if job.is_lone
            && let Ok(Some(connected)) = hand.desk.try_lock().as_deref_mut()
            && let outcome @ Ok(_) = connected.run(&job)?
        {
            self.site.report_conflicts(connected);
            return Ok(Some(Event::Finished { writer, serial: job.serial, outcome }));
        }
        hand.orders.send(Order::Run(Job { is_lone: false, ..job })).ok();
        Ok(None)
    }

    pub fn roll_back(&self, writer: usize, serial: Serial) {
        self.writers[writer].cancel.raise();
        self.writers[writer].orders.send(Order::RollBack(serial)).ok();
    }

    pub fn probe(&self, serial: Serial, writer: usize) {
        self.lookout.send((serial, writer)).ok();
    }
}
