//! How large a batch to cut, from how fast the target is and whether anyone is waiting.

use std::time::Duration;

/// A batch with fewer changes is sent in one round trip when it can be.
pub const SMALL_BATCH: usize = 64;

/// A step costs the target as much as several rows, so a batch over many tables grows until each has this many.
const ROWS_PER_STEP: usize = 32;
/// It may then keep a writer busy for this long.
const SCATTERED: Duration = Duration::from_millis(600);

/// What batches are sized for.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum BatchGoal {
    /// The most changes in a second.
    Throughput,
    /// The shortest wait: the source's clients cannot go on until their commits are confirmed.
    Latency,
}

struct Sizes {
    /// A batch should keep a writer busy about this long. Longer amortizes the serial tail; shorter
    /// spreads the work over more writers when the target waits for its disk.
    full: Duration,
    /// Less work than this is not worth a second writer's commit.
    worth_a_writer: Duration,
    /// No batch is cut smaller. One of half this size still says something about speed.
    fewest: usize,
}

impl BatchGoal {
    fn sizes(self) -> Sizes {
        let ms = Duration::from_millis;
        match self {
            Self::Throughput => Sizes { full: ms(100), worth_a_writer: ms(10), fewest: SMALL_BATCH },
            Self::Latency => Sizes { full: ms(8), worth_a_writer: ms(4), fewest: 8 },
        }
    }
}

/// How fast the target applies changes ahead of their batch's turn.
#[derive(Debug)]
pub struct BatchSizer {
    seconds_per_change: f64,
    /// Those of the last batch.
    steps: usize,
}

impl Default for BatchSizer {
    /// A slow target, so that the first batches are small and spread over all writers.
    fn default() -> Self {
        Self { seconds_per_change: 100e-6, steps: 0 }
    }
}

impl BatchSizer {
    /// Takes in one batch's time. A single wait for a lock moves the estimate by a factor of two at most.
    pub fn observe(&mut self, changes: usize, time: Duration, goal: BatchGoal) {
        if changes >= goal.sizes().fewest / 2 {
            let ratio = time.as_secs_f64() / changes as f64 / self.seconds_per_change;
            self.seconds_per_change =
                (self.seconds_per_change * ratio.clamp(1.0 / 16.0, 4.0).sqrt()).clamp(1e-6, 1e-2);
        }
    }

    /// Takes in the number of steps that a batch was divided into.
    pub fn observe_steps(&mut self, steps: usize) {
        self.steps = steps;
    }

    fn changes_in(&self, time: Duration, goal: BatchGoal) -> usize {
        ((time.as_secs_f64() / self.seconds_per_change) as usize).max(goal.sizes().fewest)
    }

    /// The number of changes in a full batch.
    pub fn full_batch(&self, goal: BatchGoal) -> usize {
        let scattered = (self.steps * ROWS_PER_STEP).min(self.changes_in(SCATTERED, goal));
        self.changes_in(goal.sizes().full, goal).max(if goal == BatchGoal::Throughput {
            scattered
        } else {
            0
        })
    }

    /// The fewest changes for which to start another writer while one is busy.
    pub fn worth_a_writer(&self, goal: BatchGoal) -> usize {
        self.changes_in(goal.sizes().worth_a_writer, goal)
    }
}
