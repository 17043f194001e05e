//! A target transaction from its first job to its commit.

use std::time::Duration;

use crate::Lsn;
use crate::batch::Batch;
use crate::change::{Close, Step};
use crate::pgoutput::Xid;
use crate::progress::Advance;
use crate::schedule::Serial;

use super::{Action, Counters, Job};

/// The oldest batch is first checked for an obstruction after this long, then at doubling intervals.
const FIRST_PROBE: Duration = Duration::from_millis(4);
const SLOWEST_PROBE: Duration = Duration::from_millis(128);

#[derive(Debug)]
pub(super) enum Cargo {
    /// Whole transactions, kept so that they can be applied again. Empty if only progress moves.
    Batch(Batch),
    /// The transaction with this commit LSN, in pieces that are not kept.
    Large(Lsn),
    /// One transaction whose changes are in the spool.
    Spooled {
        batch: Batch,
        xid: Xid,
        /// Some of it was applied before its turn, so a failure may come from that.
        has_head_start: bool,
    },
}

impl Cargo {
    pub(super) fn batch(&self) -> Option<&Batch> {
        match self {
            Self::Batch(batch) | Self::Spooled { batch, .. } => Some(batch),
            Self::Large(_) => None,
        }
    }

    /// The commit LSNs of its first and last transaction.
    pub(super) fn commits(&self) -> Option<(Lsn, Lsn)> {
        if let &Self::Large(commit) = self {
            return Some((commit, commit));
        }
        let transactions = &self.batch()?.transactions;
        Some((transactions.first()?.commit, transactions.last()?.commit))
    }
}

#[derive(Debug)]
pub(super) struct Flight {
    pub(super) serial: Serial,
    pub(super) writer: usize,
    pub(super) cargo: Cargo,
    /// The steps of a batch that wait for its turn.
    pub(super) tail: Vec<Step>,
    /// No later batch may start before it commits.
    pub(super) exclusive: bool,
    /// It is applied row by row, so its failure is real.
    pub(super) in_order: bool,
    /// It may commit as soon as its early steps are done.
    pub(super) may_overtake: bool,
    pub(super) begun: bool,
    /// When its first transaction committed on the source.
    pub(super) time: Option<i64>,
    /// What to count once it has committed.
    pub(super) counts: Counters,
    /// Its commit has been sent.
    pub(super) closing: Option<(Advance, Close)>,
    /// When to look for an obstruction next, and how long after the last look that is.
    pub(super) probe: Option<(Duration, Duration)>,
    waiting_since: Option<Duration>,
}

impl Flight {
    pub(super) fn new(serial: Serial, writer: usize, cargo: Cargo) -> Self {
        let (exclusive, in_order, begun, tail) = (false, false, false, Vec::new());
        Self {
            serial,
            writer,
            cargo,
            tail,
            exclusive,
            in_order,
            may_overtake: false,
            begun,
            time: None,
            counts: Counters::default(),
            closing: None,
            probe: None,
            waiting_since: None,
        }
    }

    /// Completes a job with what the flight knows.
    pub(super) fn job(&mut self, job: Job, now: Duration) -> Action {
        let begins = !std::mem::replace(&mut self.begun, true) || job.begins;
        self.closing = job.advance.map(|advance| (advance, job.close.clone()));
        self.start_probing(now);
        Action::Run {
            writer: self.writer,
            job: Job { serial: self.serial, begins, resolves: self.in_order, ..job },
        }
    }

    pub(super) fn start_probing(&mut self, now: Duration) {
        self.probe = Some((now + FIRST_PROBE, FIRST_PROBE));
    }

    /// Takes in a probe's answer, and returns for how long the probes have found it waiting.
    pub(super) fn postpone_probe(&mut self, is_waiting: bool, now: Duration) -> Duration {
        if let Some((at, interval)) = &mut self.probe {
            *interval = (2 * *interval).min(SLOWEST_PROBE);
            *at = now + *interval;
        }
        self.waiting_since = self.waiting_since.or(Some(now)).filter(|_| is_waiting);
        now - self.waiting_since.unwrap_or(now)
    }
}
