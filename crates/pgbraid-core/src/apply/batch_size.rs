//! Chooses the size of batches, from the target's measured speed and from whether the source's clients are waiting.

use std::time::Duration;

/// A batch with fewer changes is sent in one round trip when it can be.
pub const SMALL_BATCH: usize = 64;

/// A batch with this many steps is spread over many tables. A writer that has not used those tables yet takes longer to
/// plan the statements than to run them.
pub const MANY_STEPS: usize = 100;

/// With more writers than this, full batches are longer in proportion, up to `LARGEST_SCALE` times.
const USUAL_WRITERS: u32 = 4;
const LARGEST_SCALE: u32 = 5;

/// A step costs the target as much as several rows, so a batch over many tables grows until each step has this many
/// rows.
const ROWS_PER_STEP: usize = 32;
/// A batch that grows for that reason may keep a writer busy for this long.
const LONGEST_BATCH: Duration = Duration::from_secs(4);

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum BatchGoal {
    Throughput,
    /// The shortest wait: the source's clients cannot go on until their commits are confirmed.
    Latency,
}

struct Sizes {
    /// A batch should keep a writer busy about this long. With longer batches, less time goes to the serial tails.
    /// Shorter ones spread the work over more writers when the target waits for its disk.
    full: Duration,
    /// Less work than this is not worth a second writer's commit.
    worth_a_writer: Duration,
    /// The lowest limit on a batch's changes. A batch with less than half as many is too small to measure speed by.
    fewest: usize,
}

impl BatchGoal {
    fn sizes(self) -> Sizes {
        let ms = Duration::from_millis;
        match self {
            Self::Throughput => Sizes { full: ms(200), worth_a_writer: ms(10), fewest: SMALL_BATCH },
            Self::Latency => Sizes { full: ms(8), worth_a_writer: ms(4), fewest: 8 },
        }
    }
}

/// How fast the target applies changes ahead of their batch's turn.
#[derive(Debug)]
pub struct BatchSizer {
    seconds_per_change: f64,
    /// The number of steps in the last batch.
    steps: usize,
    /// A factor for the length of a full batch.
    scale: u32,
}

impl Default for BatchSizer {
    /// Assumes a slow target, so that the first batches are small and spread over all writers.
    fn default() -> Self {
        Self { seconds_per_change: 100e-6, steps: 0, scale: 1 }
    }
}

impl BatchSizer {
    /// Updates the estimate. One batch can at most double the time per change, since it may have waited for a lock.
    pub fn observe(&mut self, changes: usize, time: Duration, goal: BatchGoal) {
        if changes >= goal.sizes().fewest / 2 {
            let ratio = time.as_secs_f64() / changes as f64 / self.seconds_per_change;
            self.seconds_per_change =
                (self.seconds_per_change * ratio.clamp(1.0 / 16.0, 4.0).sqrt()).clamp(1e-6, 1e-2);
        }
    }

    pub fn has_many_steps(&self) -> bool {
        self.steps >= MANY_STEPS
    }

    pub fn observe_steps(&mut self, steps: usize) {
        self.steps = steps;
    }

    fn changes_in(&self, time: Duration, goal: BatchGoal) -> usize {
        ((time.as_secs_f64() / self.seconds_per_change) as usize).max(goal.sizes().fewest)
    }

    /// The commits are serial, so more writers need larger batches to stay busy.
    pub fn set_writers(&mut self, writers: usize) {
        self.scale = (writers as u32 / USUAL_WRITERS).clamp(1, LARGEST_SCALE);
    }

    pub fn full_batch(&self, goal: BatchGoal) -> usize {
        let full = self
            .changes_in(goal.sizes().full * if goal == BatchGoal::Throughput { self.scale } else { 1 }, goal);
        match goal {
            BatchGoal::Throughput => {
                full.max(self.worth_its_steps(goal).min(self.changes_in(LONGEST_BATCH, goal)))
            }
            BatchGoal::Latency => full,
        }
    }

    /// The fewest changes that are worth the steps which they will probably need.
    fn worth_its_steps(&self, goal: BatchGoal) -> usize {
        if goal == BatchGoal::Throughput { self.steps * ROWS_PER_STEP } else { 0 }
    }

    /// The fewest changes for which to start another writer while one is busy.
    pub fn worth_a_writer(&self, goal: BatchGoal) -> usize {
        self.changes_in(goal.sizes().worth_a_writer, goal).max(self.worth_its_steps(goal))
    }
}

#[cfg(test)]
mod tests {
    use super::BatchGoal::{Latency, Throughput};
    use super::*;

    #[test]
    fn batches_follow_the_targets_speed_down_to_a_minimum() {
        let mut sizer = BatchSizer::default();
        (0..40).for_each(|_| sizer.observe(1000, Duration::from_millis(7), Throughput));
        assert_eq!([Throughput, Latency].map(|goal| sizer.full_batch(goal)), [28571, 1142]);
        assert_eq!(sizer.worth_a_writer(Throughput), 1428);
        (0..40).for_each(|_| sizer.observe(1000, Duration::from_secs(60), Throughput));
        assert_eq!([Throughput, Latency].map(|goal| sizer.full_batch(goal)), [SMALL_BATCH, 8]);
    }

    #[test]
    fn a_long_wait_at_most_halves_the_size_and_a_tiny_batch_is_ignored() {
        let mut sizer = BatchSizer::default();
        sizer.observe(31, Duration::from_secs(60), Throughput);
        assert_eq!(sizer.full_batch(Throughput), 2000);
        sizer.observe(32, Duration::from_secs(60), Throughput);
        assert_eq!(sizer.full_batch(Throughput), 1000);
    }

    #[test]
    fn many_steps_enlarge_a_batch_up_to_a_limit_unless_clients_wait() {
        let mut sizer = BatchSizer { seconds_per_change: 70e-6, steps: 100, scale: 1 };
        assert_eq!([Throughput, Latency].map(|goal| sizer.full_batch(goal)), [3200, 114]);
        assert_eq!(sizer.worth_a_writer(Throughput), 3200);
        sizer.observe_steps(10_000);
        assert_eq!(sizer.full_batch(Throughput), 57142);
    }
}
