//! The time from a commit on the source until it is visible on the target, under TPC-B at a fixed rate.
//!
//! One session commits probes at random moments, without waiting for earlier ones to arrive, so a longer stall affects
//! more probes. Another session polls the target at a steady rate. Both are ordinary clients that share a clock: no
//! trigger or commit timestamp changes how a subscriber works, and the polling costs each contender the same. A probe
//! is seen up to one poll late. A lap's time is the median latency.

use std::sync::atomic::{AtomicBool, Ordering};
use std::thread;
use std::time::{Duration, Instant};

use pgbraid_sandbox::{Database, Error, Result};

use super::Workload;
use super::backlog::TPC_B;
use crate::contenders::{MILESTONE, Setup};
use crate::lap::{Lap, Measure};
use crate::pgbench::{Load, Script};
use crate::race::Race;
use crate::servers::{in_parallel, warm};
use crate::statistics::percentile;

const SECONDS: u64 = 24;
const PROBES_PER_SECOND: f64 = 500.0;
/// The load first runs for this long with no probes, so that the subscriber has met every table.
const WARM_UP_SECONDS: u64 = 1;
const POLL_PAUSE: Duration = Duration::from_micros(100);

/// When the milestone had a value.
type Observation = (u32, Instant);

pub fn workloads() -> Vec<Workload> {
    let workload = |name: &str, rate, clients| {
        let summary = format!(
            "Commit-to-visible latency of {PROBES_PER_SECOND} probes a second, beside {rate} durable TPC-B transactions a second"
        );
        Workload::new(name, &summary, move |race| run(race, rate, clients))
    };
    vec![workload("latency-light", 100, 2), workload("latency-heavy", 1_500, 16)]
}

fn run(race: &Race<'_>, rate: u64, clients: u64) -> Result {
    race.note(format!("the times are median latencies; the load aims at {rate} tx/s"));
    let [warm_up, load] = [WARM_UP_SECONDS, SECONDS].map(|seconds| Load {
        is_durable: true,
        rate: Some(rate),
        ..Load::new(Script::Builtin("tpcb-like"), clients, race.options.scaled(rate * seconds))
    });
    let pair = || TPC_B.pair(race);
    race.live_laps(Setup::default(), pair, |subscription, source, target| {
        in_parallel(|| warm(source), || warm(target))?;
        warm_up.run(race, source, || subscription.check())?;
        subscription.flush()?;

        let (is_loaded, has_arrived) = (AtomicBool::new(false), AtomicBool::new(false));
        let run_load = || {
            let pgbench = || then_raise(load.run(race, source, || subscription.check()), &is_loaded);
            let loaded = in_parallel(|| probe(source, &is_loaded), pgbench);
            then_raise(loaded.and_then(|loaded| subscription.flush().map(|_| loaded)), &has_arrived)
        };
        let ((observations, resolution), (commits, seconds)) =
            in_parallel(|| watch(target, &has_arrived), run_load)?;
        race.note(format!("{} had {} probes", subscription.contender, commits.len()));
        let latencies = milliseconds(&commits, &observations).unwrap_or_default();
        let (median, tail) = (percentile(&latencies, 50).zip(percentile(&latencies, 99)))
            .ok_or_else(|| Error("a probe was never seen on the target".into()))?;
        Ok(Lap::new(subscription.contender, median / 1000.0).with([
            (Measure::SourceTransactionsPerSecond, load.total() as f64 / seconds),
            (Measure::MedianLatencyMilliseconds, median),
            (Measure::P99LatencyMilliseconds, tail),
            (Measure::ResolutionMilliseconds, 1000.0 * resolution.as_secs_f64()),
        ]))
    })
}

/// Sets `flag` so that another thread ends, even if `outcome` is an error.
fn then_raise<T>(outcome: Result<T>, flag: &AtomicBool) -> Result<T> {
    flag.store(true, Ordering::SeqCst);
    outcome
}

/// Commits durably at the moments of a Poisson process. Returns when each commit was acknowledged.
fn probe(source: &Database, stop: &AtomicBool) -> Result<Vec<Observation>> {
    let statement = format!("{MILESTONE} RETURNING reached");
    let (mut random, mut due, mut commits) = (fastrand::Rng::with_seed(1), Instant::now(), Vec::new());
    while commits.is_empty() || !stop.load(Ordering::SeqCst) {
        due += Duration::from_secs_f64(-(1.0 - random.f64()).ln() / PROBES_PER_SECOND);
        thread::sleep(due.saturating_duration_since(Instant::now()));
        commits.push((source.value(&statement)?, Instant::now()));
    }
    Ok(commits)
}

/// Returns when each value was first seen, and the mean time between two polls.
fn watch(target: &Database, stop: &AtomicBool) -> Result<(Vec<Observation>, Duration)> {
    target.run("DEALLOCATE ALL; PREPARE look AS SELECT reached FROM milestone")?;
    let (started, mut polls, mut observations) = (Instant::now(), 0, Vec::<Observation>::new());
    loop {
        let is_last = stop.load(Ordering::SeqCst);
        let reached = target.value("EXECUTE look")?;
        if observations.last().is_none_or(|&(last, _)| last < reached) {
            observations.push((reached, Instant::now()));
        }
        polls += 1;
        if is_last {
            return Ok((observations, started.elapsed() / polls));
        }
        thread::sleep(POLL_PAUSE);
    }
}

/// Each commit's latency, or `None` if one was not seen. Seeing a value proves that all lower ones have arrived.
fn milliseconds(commits: &[Observation], observations: &[Observation]) -> Option<Vec<f64>> {
    let latency = |&(value, committed): &Observation| {
        let (_, seen) = observations.get(observations.partition_point(|&(reached, _)| reached < value))?;
        Some(1000.0 * seen.saturating_duration_since(committed).as_secs_f64())
    };
    commits.iter().map(latency).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn commits_that_arrive_together_each_count_their_own_wait() {
        let start = Instant::now();
        let at = |(value, seconds)| (value, start + Duration::from_secs(seconds));
        let (commits, observations) = ([(2, 1), (3, 2), (4, 9)].map(at), [(1, 0), (3, 5), (4, 8)].map(at));
        assert_eq!(milliseconds(&commits, &observations), Some(vec![4000.0, 3000.0, 0.0]));
        assert_eq!(milliseconds(&commits, &observations[..2]), None);
    }
}
