//! The daemon's policy for errors: which are retried, how soon, and how they are logged and recorded.

use std::time::{Duration, Instant};

use backon::ExponentialBackoff;
use pgbraid_core::Problem;
use pgbraid_pq::Interrupt;

use super::{SlotKind, blocked};
use crate::pg::wait::{self, LogOnce};
use crate::pg::{Db, Error, Kind, Result};

const FIRST_PAUSE: Duration = Duration::from_millis(40);
const LONGEST_PAUSE: Duration = Duration::from_secs(1);
/// After a blocked attempt the pause is as long as the attempt took, between [`LONGEST_PAUSE`] and this.
const LONGEST_BLOCKED_PAUSE: Duration = Duration::from_secs(30);
/// An attempt that lasts this long has got past the previous error.
const HEALTHY_AFTER: Duration = Duration::from_secs(5);

pub struct Retry {
    slot: SlotKind,
    exit_on_error: bool,
    started: Instant,
    pauses: ExponentialBackoff,
    log: LogOnce,
}

impl Retry {
    pub fn new(slot: SlotKind, exit_on_error: bool) -> Self {
        let pauses = wait::backoff(FIRST_PAUSE, LONGEST_PAUSE);
        Self { slot, exit_on_error, started: Instant::now(), pauses, log: LogOnce::default() }
    }

    /// Notes that an attempt starts now.
    pub fn begin(&mut self) {
        self.started = Instant::now();
    }

    /// Forgets the earlier errors, after an attempt has succeeded.
    pub fn reset(&mut self) {
        (self.pauses, self.log) = (wait::backoff(FIRST_PAUSE, LONGEST_PAUSE), LogOnce::default());
    }

    /// Waits until the next attempt is due, or returns the error if it is not to be retried.
    ///
    /// `state` is a connection to the target and the subscription's name. An error that needs a person is recorded
    /// there.
    pub fn after(
        &mut self,
        error: Error,
        state: Option<(&mut Db, &str)>,
        interrupt: &Interrupt,
    ) -> Result<()> {
        if let (Kind::Blocked | Kind::Fatal, Some((db, name))) = (error.kind, state) {
            // If the target is down, the next attempt reports that.
            blocked::block(db, name, self.slot, &error).ok();
        }
        let took = self.started.elapsed();
        let pause = match error.kind {
            Kind::Transient => {
                if took > HEALTHY_AFTER {
                    self.reset();
                }
                self.pauses.next().unwrap_or(LONGEST_PAUSE)
            }
            Kind::Blocked if !self.exit_on_error => took.clamp(LONGEST_PAUSE, LONGEST_BLOCKED_PAUSE),
            _ => return Err(error),
        };
        let problem = *error.problem;
        if self.log.is_due(&problem) {
            if error.kind == Kind::Blocked {
                tracing::error!("{}", problem.hint("pgbraid keeps trying, and resumes by itself."));
            } else {
                let message = format!("{}; trying again", problem.message);
                tracing::warn!("{}", Problem { message, ..problem });
            }
        }
        interrupt.sleep(pause)?;
        self.begin();
        Ok(())
    }
}
