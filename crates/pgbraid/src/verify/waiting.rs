//! Polling with a growing interval, and logging what a long wait is for.

use std::time::{Duration, Instant};

use pgbraid_pq::Interrupt;

use crate::pg::Result;
use crate::pg::wait::QUIET_WAIT;

/// Calls `check` until it returns a value. Each pause is a twentieth of the wait so far, from `shortest` up to 50 ms.
pub fn until_promptly<T>(
    interrupt: &Interrupt,
    shortest: Duration,
    mut check: impl FnMut() -> Result<Option<T>>,
) -> Result<T> {
    let started = Instant::now();
    loop {
        match check()? {
            Some(value) => return Ok(value),
            None => interrupt.sleep((started.elapsed() / 20).clamp(shortest, Duration::from_millis(50)))?,
        }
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
