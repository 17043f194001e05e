//! A flag with which one thread ends another's wait.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::mpsc::{self, RecvTimeoutError};
use std::time::{Duration, Instant};

use crate::Error;

/// A wait checks its interrupt at this interval.
pub(crate) const POLL_INTERVAL: Duration = Duration::from_millis(20);

/// A shared flag. Clones are the same flag.
#[derive(Debug, Clone, Default)]
pub struct Interrupt {
    raised: Arc<AtomicBool>,
    parent: Option<Arc<Interrupt>>,
    deadline: Option<Instant>,
}

/// A wait has ended early, because its [`Interrupt`] was raised.
#[derive(Debug, Clone, Copy, thiserror::Error)]
#[error("interrupted")]
pub struct Interrupted;

impl Interrupt {
    /// A flag that is raised when this one is, and can also be raised alone.
    pub fn child(&self) -> Self {
        Self { raised: Arc::default(), parent: Some(Arc::new(self.clone())), deadline: None }
    }

    /// A child that also counts as raised once `timeout` has passed, if one is given.
    pub fn with_timeout(&self, timeout: impl Into<Option<Duration>>) -> Self {
        let deadline = timeout.into().and_then(|timeout| Instant::now().checked_add(timeout));
        Self { deadline, ..self.child() }
    }

    pub fn raise(&self) {
        self.raised.store(true, Ordering::SeqCst);
    }

    /// Lowers the flag, but not its parent.
    pub fn lower(&self) {
        self.raised.store(false, Ordering::SeqCst);
    }

    pub fn is_raised(&self) -> bool {
        self.raised.load(Ordering::SeqCst)
            || self.deadline.is_some_and(|deadline| Instant::now() >= deadline)
            || self.parent.as_ref().is_some_and(|parent| parent.is_raised())
    }

    /// The flag itself, for a signal handler to set.
    pub fn flag(&self) -> Arc<AtomicBool> {
        Arc::clone(&self.raised)
    }

    /// Sleeps, and fails as soon as the flag is raised.
    pub fn sleep(&self, time: Duration) -> Result<(), Interrupted> {
        let deadline = Instant::now() + time;
        while !self.is_raised() {
            match deadline.checked_duration_since(Instant::now()) {
                Some(left) => std::thread::sleep(left.min(POLL_INTERVAL)),
                None => return Ok(()),
            }
        }
        Err(Interrupted)
    }

    /// Runs a call that libpq offers only in blocking form, and abandons it if the flag is raised.
    pub(crate) fn detach<T: Send + 'static>(
        &self,
        call: impl FnOnce() -> T + Send + 'static,
    ) -> Result<T, Error> {
        let (sender, receiver) = mpsc::channel();
        std::thread::Builder::new()
            .spawn(move || drop(sender.send(call())))
            .map_err(|error| Error::Connection(format!("cannot start a thread: {error}")))?;
        loop {
            match receiver.recv_timeout(POLL_INTERVAL) {
                Ok(value) => return Ok(value),
                Err(RecvTimeoutError::Timeout) if !self.is_raised() => {}
                Err(_) => return Err(Error::Interrupted),
            }
        }
    }
}
