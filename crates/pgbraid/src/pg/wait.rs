//! Polling, retrying with backoff, and logging a lasting problem only once.
//!
//! Every wait ends when its [`Interrupt`] is raised. For a time limit, pass [`Interrupt::with_timeout`].

use std::time::{Duration, Instant};

use backon::{BackoffBuilder, ExponentialBackoff, ExponentialBuilder};
use pgbraid_core::Problem;
use pgbraid_pq::Interrupt;

use super::{Error, Result};

/// A wait that is shorter than this is normal, and is not logged.
pub const QUIET_WAIT: Duration = Duration::from_secs(1);
/// A problem that stays the same is logged again this often.
const REMIND_EVERY: Duration = Duration::from_secs(300);

/// The length of each pause of a wait, given how long the wait has lasted.
pub trait Pauses {
    fn after(&mut self, waited: Duration) -> Duration;
}

impl Pauses for Duration {
    fn after(&mut self, _: Duration) -> Duration {
        *self
    }
}

impl<F: FnMut(Duration) -> Duration> Pauses for F {
    fn after(&mut self, waited: Duration) -> Duration {
        self(waited)
    }
}

/// Pauses that add at most a twentieth to a wait, from `shortest` up to 50 ms.
pub fn growing(shortest: Duration) -> impl Pauses {
    move |waited: Duration| (waited / 20).clamp(shortest, Duration::from_millis(50))
}

/// Pauses that are on average `factor` times as long as the checks, which bounds the load of a check that can be slow.
/// A few slow checks after many quick ones are not followed by longer pauses.
pub fn proportional(factor: u32, shortest: Duration, longest: Duration) -> impl Pauses {
    let (mut woke_at, mut owed) = (Duration::ZERO, Duration::ZERO);
    move |waited: Duration| {
        owed += factor * waited.saturating_sub(woke_at);
        let pause = owed.saturating_sub(factor * shortest).clamp(shortest, longest);
        (woke_at, owed) = (waited + pause, owed.saturating_sub(pause).min(factor * shortest));
        pause
    }
}

/// Calls `check` until it returns a value.
pub fn until<T>(
    interrupt: &Interrupt,
    mut pauses: impl Pauses,
    mut check: impl FnMut() -> Result<Option<T>>,
) -> Result<T> {
    let started = Instant::now();
    loop {
        match check()? {
            Some(value) => return Ok(value),
            None => interrupt.sleep(pauses.after(started.elapsed()))?,
        }
    }
}

/// Follows the items of a list that were there at the first look, such as the transactions that held a lock.
pub struct Remaining<T>(Option<Vec<T>>);

impl<T: Clone + PartialEq> Remaining<T> {
    pub fn new() -> Self {
        Self(None)
    }

    /// Those of the first items that are among the items `now`.
    pub fn among(&mut self, now: &[T]) -> &[T] {
        let items = self.0.get_or_insert_with(|| now.to_vec());
        items.retain(|item| now.contains(item));
        items
    }
}

/// An endless series of pauses, which double from `first` up to `longest`.
pub fn backoff(first: Duration, longest: Duration) -> ExponentialBackoff {
    ExponentialBuilder::new().with_min_delay(first).with_max_delay(longest).without_max_times().build()
}

/// Repeats `call` after each of `pauses`, for as long as it fails with an error that `is_retried` accepts.
pub fn retry<T>(
    interrupt: &Interrupt,
    mut pauses: impl Iterator<Item = Duration>,
    mut is_retried: impl FnMut(&Error) -> bool,
    mut call: impl FnMut() -> Result<T>,
) -> Result<T> {
    loop {
        match call() {
            Err(error) if is_retried(&error) => interrupt.sleep(pauses.next().ok_or(error)?)?,
            outcome => return outcome,
        }
    }
}

/// Keeps a problem that comes again and again from filling the log.
#[derive(Default)]
pub struct LogOnce(Option<(Problem, Instant)>);

impl LogOnce {
    /// Whether to log the problem now: it differs from the last one, or a reminder is due.
    pub fn is_due(&mut self, problem: &Problem) -> bool {
        let is_repeat =
            self.0.as_ref().is_some_and(|(last, at)| last == problem && at.elapsed() < REMIND_EVERY);
        if !is_repeat {
            self.0 = Some((problem.clone(), Instant::now()));
        }
        !is_repeat
    }
}

/// Logs once what a wait is for, when the wait has lasted longer than [`QUIET_WAIT`].
pub struct WaitNotice(Option<Instant>);

impl WaitNotice {
    pub fn start() -> Self {
        Self(Some(Instant::now()))
    }

    pub fn waiting_for(&mut self, what: impl std::fmt::Display) {
        if self.0.take_if(|started| started.elapsed() > QUIET_WAIT).is_some() {
            tracing::info!("waiting for {}", pgbraid_core::text::printable(&what.to_string()));
        }
    }
}
