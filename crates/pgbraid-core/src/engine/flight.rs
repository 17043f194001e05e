//! A target transaction from its first job to its commit.

use std::time::Duration;

use crate::Lsn;
use crate::batch::Batch;
use crate::change::Step;
use crate::progress::Advance;
use crate::schedule::Serial;

use super::{Action, Job};

/// The oldest batch is first checked for an obstruction after this long, then at doubling intervals.
const FIRST_PROBE: Duration = Duration::from_millis(4);
const SLOWEST_PROBE: Duration = Duration::from_millis(128);

#[derive(Debug)]
pub(super) enum Cargo {
    /// Whole transactions, kept so that they can be applied again. Empty if only progress moves.
    Batch(Batch),
    /// The transaction with this commit LSN, in pieces that are not kept.
    Large(Lsn),
}

#[derive(Debug)]
pub(super) struct Flight {
    pub(super) serial: Serial,
    pub(super) writer: usize,
    pub(super) cargo: Cargo,
    /// The steps that wait for its turn, and the position that its commit reaches.
    pub(super) tail: Option<(Vec<Step>, Lsn)>,
    /// No later batch may start before it commits.
    pub(super) exclusive: bool,
    /// It is applied row by row, so its failure is real.
    pub(super) in_order: bool,
    pub(super) begun: bool,
    /// Its commit has been sent.
    pub(super) advance: Option<Advance>,
    /// When to look for an obstruction next, and how long after the last look that is.
    pub(super) probe: Option<(Duration, Duration)>,
}

impl Flight {
    pub(super) fn new(serial: Serial, writer: usize, cargo: Cargo) -> Self {
        let (exclusive, in_order, begun) = (false, false, false);
        Self { serial, writer, cargo, tail: None, exclusive, in_order, begun, advance: None, probe: None }
    }

    pub(super) fn job(&mut self, steps: Vec<Step>, advance: Option<Advance>, now: Duration) -> Action {
        let begins = !std::mem::replace(&mut self.begun, true);
        self.advance = advance;
        self.probe = Some((now + FIRST_PROBE, FIRST_PROBE));
        let job = Job { serial: self.serial, begins, resolves: self.in_order, steps, advance };
        Action::Run { writer: self.writer, job }
    }

    pub(super) fn postpone_probe(&mut self, now: Duration) {
        if let Some((at, interval)) = &mut self.probe {
            *interval = (2 * *interval).min(SLOWEST_PROBE);
            *at = now + *interval;
        }
    }
}
