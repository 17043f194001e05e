//! The queue through which a stream's threads talk to its leader.

use std::io::Write;
use std::os::fd::{AsFd, BorrowedFd};
use std::os::unix::net::UnixStream;
use std::thread::Scope;
use std::time::Duration;

use crossbeam_channel::{Receiver, Sender, unbounded};
use pgbraid_core::apply::Event;
use rustix::event::{PollFd, PollFlags, Timespec, poll};

use crate::pg::{Error, Result};
use crate::report::log;
use crate::source::stream::Stream;

pub enum Message {
    Event(Event),
    /// The set of tables has changed, so the stream should end at a transaction boundary and start again.
    Restart,
    /// A new walsender is ready to take over from bulk decoding. It comes with the first frame that it has sent.
    Walsender(Box<Stream>, Vec<u8>),
    /// A thread has failed, which ends the stream at once.
    Failed(Error),
}

pub struct EventQueue {
    sender: Sender<Message>,
    receiver: Receiver<Message>,
    /// A socket pair serves as the latch, so that the leader can wait for it together with the walsender's socket.
    latch_setter: UnixStream,
    latch: UnixStream,
}

impl EventQueue {
    pub fn new() -> Result<Self> {
        let ((sender, receiver), (latch_setter, latch)) = (unbounded(), UnixStream::pair()?);
        latch_setter.set_nonblocking(true)?;
        latch.set_nonblocking(true)?;
        Ok(Self { sender, receiver, latch_setter, latch })
    }

    pub fn post(&self, message: Message) {
        self.sender.send(message).expect("the queue holds its own receiver");
        self.wake();
    }

    /// Posts an event that is not worth waking the leader for.
    pub fn post_quietly(&self, event: Event) {
        self.sender.send(Message::Event(event)).expect("the queue holds its own receiver");
    }

    pub fn wake(&self) {
        // Ignore EAGAIN: a wake-up is already pending.
        (&self.latch_setter).write_all(&[0]).ok();
    }

    pub fn post_event(&self, event: Event) {
        self.post(Message::Event(event));
    }

    pub fn take(&self) -> Option<Message> {
        self.receiver.try_recv().ok()
    }

    /// Waits until a message is posted, one of the sockets is readable, or the time is over.
    pub fn wait(&self, timeout: Duration, [first, second]: [Option<BorrowedFd<'_>>; 2]) -> Result<()> {
        let sockets = [None, first, second].map(|socket| socket.unwrap_or(self.latch.as_fd()));
        let mut watched = sockets.map(|socket| PollFd::from_borrowed_fd(socket, PollFlags::IN));
        match poll(&mut watched, Timespec::try_from(timeout).ok().as_ref()) {
            Ok(_) | Err(rustix::io::Errno::INTR) => {}
            Err(error) => return Err(std::io::Error::from(error).into()),
        }
        if !watched[0].revents().is_empty() {
            rustix::io::read(&self.latch, &mut [0; 256]).ok();
        }
        Ok(())
    }

    /// Runs `work` on a thread, and posts its error.
    pub fn spawn<'scope>(
        &'scope self,
        scope: &'scope Scope<'scope, '_>,
        work: impl FnOnce() -> Result<()> + Send + 'scope,
    ) {
        log::spawn(scope, move || work().unwrap_or_else(|error| self.post(Message::Failed(error))));
    }
}
