//! The one policy for errors: which are tried again, how soon, and what is said about them.

use std::time::{Duration, Instant};

use pgbraid_core::Problem;
use pgbraid_pq::Interrupt;

use super::SlotKind;
use crate::pg::{Db, Error, Kind, Result};
use crate::state;

const FIRST_PAUSE: Duration = Duration::from_millis(20);
const LONGEST_PAUSE: Duration = Duration::from_secs(1);
/// After a blocked attempt the pause is as long as the attempt took, within these bounds.
const BLOCKED_PAUSE: (Duration, Duration) = (Duration::from_secs(1), Duration::from_secs(30));
/// An error that stays the same is logged again this often.
const REMIND_EVERY: Duration = Duration::from_secs(300);
/// An attempt that lasts this long has got past the previous error.
const HEALTHY: Duration = Duration::from_secs(5);

pub struct Retry {
    lane: SlotKind,
    exit_on_error: bool,
    started: Instant,
    pause: Duration,
    logged: Option<(Problem, Instant)>,
}

impl Retry {
    pub fn new(lane: SlotKind, exit_on_error: bool) -> Self {
        Self { lane, exit_on_error, started: Instant::now(), pause: FIRST_PAUSE, logged: None }
    }

    /// An attempt starts.
    pub fn begin(&mut self) {
        self.started = Instant::now();
    }

    /// An attempt succeeded.
    pub fn forget(&mut self) {
        (self.pause, self.logged) = (FIRST_PAUSE, None);
    }

    /// Waits until the next attempt is due, or returns the error if there is to be none.
    ///
    /// An error that needs a person is recorded in the subscription's state, if that is given.
    pub fn after(
        &mut self,
        error: Error,
        state: Option<(&mut Db, &str)>,
        interrupt: &Interrupt,
    ) -> Result<()> {
        if let (Kind::Blocked | Kind::Fatal, Some((db, name))) = (error.kind, state) {
            // If the target is gone, the next attempt says so.
            state::block(db, name, self.lane, &error).ok();
        }
        let took = self.started.elapsed();
        let pause = match error.kind {
            Kind::Transient => {
                if took > HEALTHY {
                    self.forget();
                }
                self.pause = (2 * self.pause).min(LONGEST_PAUSE);
                self.pause
            }
            Kind::Blocked if !self.exit_on_error => took.clamp(BLOCKED_PAUSE.0, BLOCKED_PAUSE.1),
            _ => return Err(error),
        };
        if !self
            .logged
            .as_ref()
            .is_some_and(|(last, at)| *last == *error.problem && at.elapsed() < REMIND_EVERY)
        {
            let problem = (*error.problem).clone();
            match error.kind {
                Kind::Blocked => tracing::error!(
                    "{}",
                    problem.clone().hint("pgbraid keeps trying, and resumes by itself.")
                ),
                _ => tracing::warn!(
                    "{}",
                    Problem { message: format!("{}; trying again", problem.message), ..problem.clone() }
                ),
            }
            self.logged = Some((problem, Instant::now()));
        }
        interrupt.sleep(pause)?;
        self.begin();
        Ok(())
    }
}
