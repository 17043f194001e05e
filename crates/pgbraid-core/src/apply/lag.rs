//! Estimates how far the target is behind the source in time, and how fast it catches up.
//!
//! A transaction's commit time is known only once the stream has sent it. So the source's WAL end is also sampled from
//! time to time. While nothing is sent, the lag dates from the oldest sample that the target has not reached. All times
//! are seconds on the source's clock.

use std::collections::VecDeque;

use crate::Lsn;

/// With more samples than this, every second one is dropped.
const MAX_SAMPLES: usize = 1024;
/// The speed of catching up is judged over this many seconds.
const WINDOW: f64 = 15.0;

#[derive(Debug, Default)]
pub struct Lag {
    /// LSNs of the source that the target has not reached, and when each was first seen.
    samples: VecDeque<(Lsn, f64)>,
    /// Times, and the bytes that the target was behind then.
    history: VecDeque<(f64, u64)>,
}

impl Lag {
    /// At `time` the source's WAL ended at `wal_end`, and the target had everything before `reached`.
    pub fn observe(&mut self, time: f64, wal_end: Lsn, reached: Lsn) {
        self.samples.retain(|&(seen, _)| seen > reached);
        if wal_end > self.samples.back().map_or(reached, |&(seen, _)| seen) {
            self.samples.push_back((wal_end, time));
        }
        if self.samples.len() > MAX_SAMPLES {
            self.samples = self.samples.iter().copied().step_by(2).collect();
        }
        self.history.retain(|&(then, _)| then >= time - WINDOW);
        self.history.push_back((time, wal_end.0.saturating_sub(reached.0)));
    }

    /// Since when the target has lacked something, given the commit time of the first transaction that waits.
    pub fn behind_since(&self, reached: Lsn, first_waiting: Option<f64>) -> Option<f64> {
        first_waiting.or(self.samples.iter().find(|&&(seen, _)| seen > reached).map(|&(_, time)| time))
    }

    /// The bytes by which the lag shrinks in a second, if it does.
    pub fn gain(&self) -> Option<f64> {
        let (&(first, before), &(last, after)) = self.history.front().zip(self.history.back())?;
        (last > first && before > after).then(|| (before - after) as f64 / (last - first))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn lag_dates_from_the_first_sample_not_reached_however_long_that_lasts() {
        let mut lag = Lag::default();
        lag.observe(0.0, Lsn(10), Lsn(10));
        assert_eq!(lag.behind_since(Lsn(10), None), None);
        (1..5000).for_each(|second| lag.observe(second as f64, Lsn(10 + second), Lsn(10)));
        assert_eq!((lag.behind_since(Lsn(10), None), lag.gain()), (Some(1.0), None));
        assert_eq!(lag.behind_since(Lsn(10), Some(0.5)), Some(0.5));
        assert!(lag.samples.len() <= MAX_SAMPLES);
        assert_eq!(lag.behind_since(Lsn(5009), None), None);
    }

    #[test]
    fn the_gain_is_what_the_target_does_beyond_the_source() {
        let mut lag = Lag::default();
        (0..40).for_each(|second| lag.observe(second as f64, Lsn(9000 + 10 * second), Lsn(30 * second)));
        assert_eq!(lag.gain(), Some(20.0));
    }
}
