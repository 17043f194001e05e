//! How far the target is behind the source in time, and when it will have caught up.
//!
//! The stream gives the commit time of a transaction only once it has sent it. While nothing is
//! sent, the source's position is noted from time to time, and the first one not yet reached tells.
//! All times are seconds on the source's clock.

use std::collections::VecDeque;

use crate::Lsn;

/// Past this many, every other sighting is dropped.
const MAX_SIGHTINGS: usize = 1024;
/// The speed of catching up is judged over this many seconds.
const WINDOW: f64 = 15.0;

/// What the source and the target have been seen to do.
#[derive(Debug, Default)]
pub struct Lag {
    /// Positions of the source that the target has not reached, and when each was first seen.
    sightings: VecDeque<(Lsn, f64)>,
    /// Times, and the bytes that the target was behind then.
    history: VecDeque<(f64, u64)>,
}

impl Lag {
    /// At `time` the source was at `position`, and the target had all before `reached`.
    pub fn observe(&mut self, time: f64, position: Lsn, reached: Lsn) {
        self.sightings.retain(|&(seen, _)| seen > reached);
        if position > self.sightings.back().map_or(reached, |&(seen, _)| seen) {
            self.sightings.push_back((position, time));
        }
        if self.sightings.len() > MAX_SIGHTINGS {
            self.sightings = self.sightings.iter().copied().step_by(2).collect();
        }
        self.history.retain(|&(then, _)| then >= time - WINDOW);
        self.history.push_back((time, position.0.saturating_sub(reached.0)));
    }

    /// Since when the target has lacked something, given the commit time of the first transaction that waits.
    pub fn behind_since(&self, reached: Lsn, first_waiting: Option<f64>) -> Option<f64> {
        first_waiting.or(self.sightings.iter().find(|&&(seen, _)| seen > reached).map(|&(_, time)| time))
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
    fn lag_dates_from_the_first_position_not_reached_however_long_that_lasts() {
        let mut lag = Lag::default();
        lag.observe(0.0, Lsn(10), Lsn(10));
        assert_eq!(lag.behind_since(Lsn(10), None), None);
        (1..5000).for_each(|second| lag.observe(second as f64, Lsn(10 + second), Lsn(10)));
        assert_eq!((lag.behind_since(Lsn(10), None), lag.gain()), (Some(1.0), None));
        assert_eq!(lag.behind_since(Lsn(10), Some(0.5)), Some(0.5));
        assert!(lag.sightings.len() <= MAX_SIGHTINGS);
        assert_eq!(lag.behind_since(Lsn(5009), None), None);
    }

    #[test]
    fn the_gain_is_what_the_target_does_beyond_the_source() {
        let mut lag = Lag::default();
        (0..40).for_each(|second| lag.observe(second as f64, Lsn(9000 + 10 * second), Lsn(30 * second)));
        assert_eq!(lag.gain(), Some(20.0));
    }
}
