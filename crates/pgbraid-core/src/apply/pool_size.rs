//! Chooses the number of writers.
//!
//! A backend waits for one disk read at a time. So if most of the busy writers are reading while work is waiting, the
//! pool grows at once. Nothing shows whether the target has spare cores, or whether its disk is saturated. So under a
//! lasting backlog the pool is also doubled or halved as a *trial*, and the larger size stays only if it was faster.

use std::time::Duration;

/// The writers are sampled this often after a change, and then at doubling intervals.
const SHORTEST_INTERVAL: Duration = Duration::from_millis(10);
const LONGEST_INTERVAL: Duration = Duration::from_millis(320);
/// This many sightings of a busy writer are enough to judge how much of their time they read.
const SIGHTINGS: usize = 6;
/// If the writers wait for the disk, their number is multiplied by this.
const DISK_GROWTH: usize = 4;
/// A new backend takes tens of milliseconds of CPU, so the pool grows again only if the backlog lasts this long.
const SETTLE_TIME: Duration = Duration::from_secs(2);
/// The speed of one size is measured for this long.
const TRIAL_TIME: Duration = Duration::from_secs(4);
/// A stream is slow at first whatever its size, while the backends plan their statements.
const FIRST_TRIAL: Duration = Duration::from_secs(15);
/// The larger size of a trial has to be this much faster.
const GAIN: f64 = 1.1;
/// After a trial that the old size has won, or a refused connection, the size stays for this long.
const PAUSE: Duration = Duration::from_secs(30);
/// The pool is halved when no work has waited for a writer for this long.
const IDLE_TIME: Duration = Duration::from_secs(30);

/// What the target says about the writers at one moment.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, serde::Deserialize)]
pub struct Activity {
    /// The writers that are running a statement.
    pub active: usize,
    /// Those of them that wait for a read from the disk.
    pub reading: usize,
    /// How many connections other sessions leave free, the subscription's own included.
    pub free_connections: usize,
}

/// Why the pool has its size.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub enum SizeReason {
    #[default]
    Enough,
    WaitsForDisk,
    Trial,
    Faster,
    NoFaster,
    Connections,
    Maximum,
}

impl SizeReason {
    pub fn text(self) -> &'static str {
        match self {
            Self::Enough => "they keep up",
            Self::WaitsForDisk => "with fewer, the writers were waiting for the target's disk",
            Self::Trial => "this number is being tried",
            Self::Faster => "fewer were slower",
            Self::NoFaster => "more were no faster",
            Self::Connections => "more would help, but the target has few free connections",
            Self::Maximum => "more would help, but --max-writers or --memory allows no more",
        }
    }
}

#[derive(Debug, Default)]
pub struct PoolSizer {
    least: usize,
    most: usize,
    pub(crate) writers: usize,
    pub(crate) reason: SizeReason,
    pub(crate) sample_at: Duration,
    interval: Duration,
    /// The sum of the samples that have not been judged.
    seen: Activity,
    /// Since when work has been waiting for a writer at every sample, and the changes applied since.
    backlog: Option<(Duration, u64)>,
    last_backlog_at: Duration,
    /// During a trial, the size before it and the changes a second at that size.
    trial: Option<(usize, f64)>,
    tries_fewer: bool,
    trial_at: Duration,
    growth_at: Duration,
}

impl PoolSizer {
    pub fn new(least: usize, most: usize) -> Self {
        Self {
            least,
            most,
            writers: least,
            interval: SHORTEST_INTERVAL,
            trial_at: FIRST_TRIAL,
            ..Self::default()
        }
    }

    pub fn is_fixed(&self) -> bool {
        self.most <= self.least
    }

    /// Whether the writers have been added for a slow disk.
    pub fn waits_for_disk(&self) -> bool {
        matches!(self.reason, SizeReason::WaitsForDisk | SizeReason::Maximum | SizeReason::Connections)
    }

    pub fn count_changes(&mut self, changes: u64) {
        self.backlog.iter_mut().for_each(|(_, applied)| *applied += changes);
    }

    /// The target has refused a connection, so only `writers` are left.
    pub fn refuse(&mut self, writers: usize, now: Duration) {
        self.resize(writers.min(self.writers), SizeReason::Connections, now);
        (self.growth_at, self.trial_at) = (now + PAUSE, now + PAUSE);
    }

    /// Halves the pool if its size has not been needed for a while.
    pub fn shrink_if_idle(&mut self, now: Duration) {
        if now >= self.last_backlog_at + IDLE_TIME {
            self.resize(self.writers / 2, SizeReason::Enough, now);
        }
    }

    /// Takes a sample. `has_backlog` says whether there is work that another writer could have taken.
    pub fn observe(&mut self, activity: Option<Activity>, has_backlog: bool, now: Duration) {
        self.interval = (2 * self.interval).min(LONGEST_INTERVAL);
        match activity {
            Some(activity) => self.judge(activity, has_backlog, now),
            None => self.interval = PAUSE,
        }
        self.sample_at = now + self.interval;
    }

    fn judge(&mut self, activity: Activity, has_backlog: bool, now: Duration) {
        // Half of the free connections stay free for others.
        let room = self.least + activity.free_connections.saturating_sub(self.least) / 2;
        if self.writers > room {
            return self.resize(room, SizeReason::Connections, now);
        }
        if !has_backlog {
            self.backlog = None;
            return;
        }
        self.last_backlog_at = now;
        let (since, applied) = *self.backlog.get_or_insert((now, 0));
        let cap = room.min(self.most);
        if now >= since + TRIAL_TIME {
            return self.end_measurement(applied as f64 / (now - since).as_secs_f64(), cap, now);
        }
        if self.trial.is_some() || now < self.growth_at {
            return;
        }
        (self.seen.active, self.seen.reading) =
            (self.seen.active + activity.active, self.seen.reading + activity.reading);
        if activity.reading > 0 && self.writers < cap {
            self.interval = SHORTEST_INTERVAL;
        }
        if self.seen.active >= SIGHTINGS {
            let Activity { active, reading, .. } = std::mem::take(&mut self.seen);
            match 2 * reading > active {
                true if self.writers < cap => {
                    self.resize((DISK_GROWTH * self.writers).min(cap), SizeReason::WaitsForDisk, now);
                    (self.tries_fewer, self.growth_at) = (true, now + SETTLE_TIME);
                }
                true => {
                    self.reason = if cap < self.most { SizeReason::Connections } else { SizeReason::Maximum }
                }
                false => {}
            }
        }
    }

    /// The pool has applied `speed` changes a second at its present size.
    fn end_measurement(&mut self, speed: f64, cap: usize, now: Duration) {
        self.backlog = None;
        let Some((before, speed_before)) = self.trial else {
            self.tries_fewer = self.writers >= cap || (self.tries_fewer && self.writers > self.least);
            let (before, other) =
                (self.writers, if self.tries_fewer { self.writers / 2 } else { 2 * self.writers });
            if now >= self.trial_at && other.clamp(self.least, cap) != before {
                self.resize(other.min(cap), SizeReason::Trial, now);
                self.trial = Some((before, speed));
            }
            return;
        };
        let (mut fewer, mut more) = ((before, speed_before), (self.writers, speed));
        if fewer.0 > more.0 {
            std::mem::swap(&mut fewer, &mut more);
        }
        if more.1 >= GAIN * fewer.1 {
            self.resize(more.0, SizeReason::Faster, now);
        } else {
            self.resize(fewer.0, SizeReason::NoFaster, now);
            self.growth_at = now + PAUSE;
        }
        if self.writers == before {
            (self.tries_fewer, self.trial_at) = (!self.tries_fewer, now + PAUSE);
        }
    }

    fn resize(&mut self, writers: usize, reason: SizeReason, now: Duration) {
        (self.writers, self.reason, self.last_backlog_at) = (writers.max(self.least), reason, now);
        (self.interval, self.seen, self.backlog, self.trial) =
            (SHORTEST_INTERVAL, Activity::default(), None, None);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Runs a backlog, at `speed(writers)` changes a second, and returns the size that the pool had for the longest.
    fn usual_size(
        sizer: &mut PoolSizer,
        seconds: u64,
        reads: bool,
        free: usize,
        speed: fn(usize) -> usize,
    ) -> usize {
        let (mut time_at, mut now) = ([Duration::ZERO; 33], sizer.sample_at);
        let end = now + Duration::from_secs(seconds);
        while now < end {
            let active = sizer.writers;
            sizer.observe(
                Some(Activity { active, reading: if reads { active } else { 0 }, free_connections: free }),
                true,
                now,
            );
            let elapsed = sizer.sample_at - std::mem::replace(&mut now, sizer.sample_at);
            sizer.count_changes((1000.0 * speed(sizer.writers) as f64 * elapsed.as_secs_f64()) as u64);
            time_at[sizer.writers] += elapsed;
        }
        (0..time_at.len()).max_by_key(|&size| time_at[size]).unwrap()
    }

    #[test]
    fn the_pool_settles_at_the_size_that_the_target_can_use() {
        let settled =
            |seconds, reads, free, speed| usual_size(&mut PoolSizer::new(4, 32), seconds, reads, free, speed);
        assert_eq!(settled(1, true, 100, |writers| writers), 16, "a short backlog on a slow disk");
        assert_eq!(settled(6, true, 100, |writers| writers), 32, "a disk that overlaps its reads");
        assert_eq!(settled(300, true, 100, |writers| writers.min(8)), 8, "a saturated disk");
        assert_eq!(settled(300, false, 100, |writers| writers.min(2)), 4, "two cores");
        assert_eq!(settled(300, false, 100, |writers| writers.min(16)), 16, "many cores");
        assert_eq!(settled(300, true, 16, |writers| writers), 10, "few connections");
    }

    #[test]
    fn writers_go_when_they_are_idle_or_others_need_the_connections() {
        let mut sizer = PoolSizer::new(4, 32);
        usual_size(&mut sizer, 3, true, 100, |writers| writers);
        sizer.shrink_if_idle(IDLE_TIME / 2);
        assert_eq!((sizer.writers, sizer.reason), (32, SizeReason::WaitsForDisk));
        sizer.shrink_if_idle(2 * IDLE_TIME);
        assert_eq!((sizer.writers, sizer.reason), (16, SizeReason::Enough));
        sizer.observe(Some(Activity { free_connections: 8, ..Activity::default() }), false, 2 * IDLE_TIME);
        assert_eq!((sizer.writers, sizer.reason), (6, SizeReason::Connections));
    }
}
