//! Puts a time limit on every wait.
//!
//! A statement or a client program that waits on a server has no time limit of its own. So when time is up or a signal
//! arrives, a thread stops the servers, which makes them fail. Polling loops use [`Watchdog::until`].

use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::mpsc::{self, RecvTimeoutError};
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use pgbraid_sandbox::{Error, Result};

const WATCH: Duration = Duration::from_millis(100);
const SHORTEST_PAUSE: Duration = Duration::from_millis(2);
const LONGEST_PAUSE: Duration = Duration::from_millis(50);

pub struct Watchdog<'a> {
    limit: Duration,
    since: Mutex<Instant>,
    interrupted: &'a AtomicBool,
}

impl<'a> Watchdog<'a> {
    pub fn new(limit: Duration, interrupted: &'a AtomicBool) -> Self {
        Self { limit, since: Mutex::new(Instant::now()), interrupted }
    }

    /// Restarts the time limit.
    pub fn renew(&self) {
        *self.since.lock() = Instant::now();
    }

    fn check(&self) -> Result {
        if self.interrupted.load(Ordering::SeqCst) {
            Err(Error("interrupted".into()))
        } else if self.since.lock().elapsed() > self.limit {
            Err(Error(format!("a lap took more than {:?} (--time-limit)", self.limit)))
        } else {
            Ok(())
        }
    }

    /// Runs `work`, and calls `halt` from another thread if it has to be cut short.
    pub fn guard(&self, halt: impl FnOnce() + Send, work: impl FnOnce() -> Result) -> Result {
        std::thread::scope(|scope| {
            let (working, ended) = mpsc::channel::<()>();
            scope.spawn(move || {
                while ended.recv_timeout(WATCH) == Err(RecvTimeoutError::Timeout) {
                    if self.check().is_err() {
                        return halt();
                    }
                }
            });
            let outcome = work();
            drop(working);
            match (self.check(), outcome) {
                (Err(cause), Err(effect)) => Err(Error(format!("{cause}\n{effect}"))),
                (checked, outcome) => checked.and(outcome),
            }
        })
    }

    /// Polls `holds` until it returns true.
    ///
    /// Each pause is a 200th of the wait so far: a short lap is timed precisely, and a long one loses little CPU to
    /// polling.
    pub fn until(&self, what: &str, mut holds: impl FnMut() -> Result<bool>) -> Result {
        let started = Instant::now();
        let mut poll = || {
            while !holds()? {
                self.check()?;
                std::thread::sleep((started.elapsed() / 200).clamp(SHORTEST_PAUSE, LONGEST_PAUSE));
            }
            Ok(())
        };
        poll().map_err(|error: Error| Error(format!("while waiting for {what}: {error}")))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn work_that_blocks_is_halted_at_the_limit() {
        let interrupted = AtomicBool::new(false);
        let (halt, halted) = mpsc::channel();
        let outcome = Watchdog::new(Duration::from_millis(1), &interrupted).guard(
            move || halt.send(()).unwrap(),
            || {
                halted.recv_timeout(Duration::from_secs(30)).unwrap();
                Err(Error("the server is gone".into()))
            },
        );
        assert_eq!(outcome.unwrap_err().0, "a lap took more than 1ms (--time-limit)\nthe server is gone");
    }

    #[test]
    fn a_signal_ends_a_wait() {
        let interrupted = AtomicBool::new(true);
        let outcome = Watchdog::new(Duration::from_secs(30), &interrupted).until("rain", || Ok(false));
        assert_eq!(outcome.unwrap_err().0, "while waiting for rain: interrupted");
    }
}
