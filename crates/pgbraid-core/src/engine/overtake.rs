//! Relaxed commit order: a batch that depends on no uncommitted one commits as soon as it is applied.
//!
//! The progress row cannot move past the batches that it overtakes, so it records its own stretch of
//! the stream instead, in the same transaction. A later stream passes over the commits in such a
//! stretch, and the commit that takes progress past it deletes the record.
//!
//! Only the stream can say that two batches are independent, so a table on which it hides dependencies
//! never overtakes. Once its commit is sent a batch cannot be recalled, so it leaves the queue, and
//! nothing that follows it in the source's order commits in turn until it is answered.

use std::ops::Range;
use std::time::Duration;

use crate::Lsn;
use crate::batch::Batch;
use crate::change::Effect;
use crate::schedule::Serial;

use super::flight::Flight;
use super::{Action, Counters, Engine, Failure, Halt, Job};

/// Whether no row of the batch can collide with a row of another key.
pub(super) fn is_self_contained(batch: &Batch) -> bool {
    batch
        .changes
        .iter()
        .all(|change| matches!(&change.effect, Effect::Row(table, _) if !table.hidden_dependencies))
}

fn stretch(flight: &Flight) -> Range<Lsn> {
    let transactions = flight.cargo.batch().map_or(&[][..], |batch| &batch.transactions);
    transactions[0].commit..transactions[transactions.len() - 1].end
}

impl Engine {
    /// Tells it, before any input, which stretches earlier streams have committed ahead of the progress row.
    pub fn inherit_overtaken(&mut self, stretches: &[Range<Lsn>]) {
        self.intake.applied = stretches.to_vec();
        self.overtaken.extend(stretches.iter().map(|stretch| stretch.end));
    }

    pub(super) fn overtake(&mut self) -> Option<Action> {
        // A batch that was cut after a recall can lie on both sides of one that is still committing.
        let covers = |flight: &Flight| {
            self.overtaking.iter().any(|other| stretch(flight).contains(&stretch(other).start))
        };
        let is_ready =
            |flight: &Flight| flight.may_overtake && self.unanswered[flight.writer] == 0 && !covers(flight);
        let at = 1 + self.flights.iter().skip(1).position(is_ready)?;
        let flight = self.flights.remove(at)?;
        let job = Job { serial: flight.serial, overtakes: Some(stretch(&flight)), ..Job::default() };
        let action = Action::Run { writer: flight.writer, job };
        self.overtaking.push(flight);
        Some(action)
    }

    /// Whether a commit from before this position is on its way out of turn.
    pub(super) fn is_overtaking_before(&self, position: Lsn) -> bool {
        self.overtaking.iter().any(|flight| stretch(flight).start < position)
    }

    /// Takes the answer if it is for such a commit, and otherwise gives it back.
    pub(super) fn overtook(&mut self, serial: Serial, outcome: Outcome) -> Option<Outcome> {
        let Some(at) = self.overtaking.iter().position(|flight| flight.serial == serial) else {
            return Some(outcome);
        };
        let flight = self.overtaking.swap_remove(at);
        match outcome {
            Ok(_) => {
                self.overtaken.push(stretch(&flight).end);
                let transactions = flight.cargo.batch().map_or(0, |batch| batch.transactions.len() as u64);
                self.counters += Counters { transactions, batches: 1, overtakes: 1, ..flight.counts };
            }
            // Its place in the queue is gone, so the next stream reads it again.
            Err(failure) => {
                self.stop(Halt::Refused { commit: stretch(&flight).start, in_order: false, failure })
            }
        }
        None
    }
}

type Outcome = Result<Duration, Box<Failure>>;
