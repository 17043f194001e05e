//! The Markdown that a run prints. Each row stands alone, so it can be printed as soon as it is known.

use std::collections::BTreeSet;

use crate::contenders::Contender::{self, Builtin, BuiltinUnstreamed, Pgbraid};
use crate::lap::Measure;
use crate::results::{Outcome, Results};
use crate::statistics::{ratios, spread};
use crate::workloads::Workload;

const ABSENT: &str = "-";

/// The output of `--list`.
pub fn catalog(workloads: &[Workload]) -> String {
    let width = workloads.iter().map(|workload| workload.name.len()).max().unwrap_or(0);
    let lines = workloads.iter().map(|workload| format!("{:width$}  {}", workload.name, workload.summary));
    lines.collect::<Vec<_>>().join("\n")
}

/// The versions, the hardware and the settings, and the head of the table.
pub fn heading(results: &Results) -> String {
    let Results { source, target, machine, rounds, scale, rows, builtin_streaming, .. } = results;
    let pgbraid = results.pgbraid.as_deref().unwrap_or("No pgbraid");
    format!(
        "{pgbraid}, PostgreSQL {source} to {target}, all on {}.\n\
         Rounds: {rounds}. Scale: {scale}. Rows in a large transaction: {rows}.\n\
         The built-in subscriber has binary = true and, unless stated, streaming = {builtin_streaming}.\n\
         Figures are medians. The ratio is the built-in subscriber's time over pgbraid's, round by round.\n\
         A pair of measures is pgbraid / built-in.\n\n\
         | Workload | pgbraid (s) | Built-in (s) | Ratio | Range | Measures |\n\
         |---|--:|--:|--:|--:|---|",
        machine.describe(),
    )
}

/// A workload that failed shows no figures, even if some of its laps finished.
pub fn row(outcome: &Outcome) -> String {
    if outcome.error.is_some() {
        return format!("| {} | {ABSENT} | {ABSENT} | {ABSENT} | {ABSENT} | **failed** |", outcome.name);
    }
    let (ours, theirs) = (outcome.seconds(Pgbraid), outcome.seconds(Builtin));
    let (ratio, range) = ratios(&theirs, &ours).map_or((ABSENT.into(), ABSENT.into()), |ratio| {
        (format!("{:.2}x", ratio.median), format!("{:.2}-{:.2}", ratio.least, ratio.most))
    });
    let taken: BTreeSet<_> = outcome.laps.iter().flat_map(|lap| lap.measures.keys()).collect();
    let remarks: Vec<_> = (against_unstreamed(outcome).into_iter())
        .chain(further_contenders(outcome))
        .chain(taken.into_iter().map(|&measure| describe(outcome, measure)))
        .chain(outcome.notes.iter().cloned())
        .collect();
    let (ours, theirs, remarks) = (time(&ours), time(&theirs), remarks.join("; "));
    format!("| {} | {ours} | {theirs} | {ratio} | {range} | {remarks} |", outcome.name)
}

/// How a workload named `*-x10` compares with its `*-x1`, if that ran before.
pub fn growth(large: &Outcome, earlier: &[Outcome]) -> Option<String> {
    let name = format!("{}-x1", large.name.strip_suffix("-x10")?);
    let small = earlier.iter().find(|outcome| outcome.name == name && outcome.error.is_none())?;
    let time = ratios(&large.seconds(Pgbraid), &small.seconds(Pgbraid))?.median;
    let peaks = |outcome: &Outcome| outcome.values(Pgbraid, Measure::PeakMegabytes);
    let memory = ratios(&peaks(large), &peaks(small))?.median;
    Some(format!("{time:.2}x the time of {name}, and {memory:.2}x its peak memory"))
}

/// Describes the contenders that have no column: pgbraid's variants, and other programs.
fn further_contenders(outcome: &Outcome) -> impl Iterator<Item = String> {
    let contenders: BTreeSet<_> = outcome.laps.iter().map(|lap| lap.contender).collect();
    let further = contenders.into_iter().filter(|one| ![Pgbraid, Builtin, BuiltinUnstreamed].contains(one));
    further.map(|contender| {
        let (ours, theirs) = (outcome.seconds(Pgbraid), outcome.seconds(contender));
        let verdict = match contender {
            Contender::Flag(_) => ratios(&ours, &theirs)
                .map(|ratio| format!(", so the default costs {:+.1}%", 100.0 * (ratio.median - 1.0))),
            Contender::Pglogical | Contender::Program(_) => {
                ratios(&theirs, &ours).map(|ratio| format!(", {:.2}x pgbraid's time", ratio.median))
            }
            _ => None,
        };
        let rates = outcome.values(contender, Measure::TransactionsPerSecond);
        let rate = if rates.is_empty() { String::new() } else { format!(" ({} tx/s)", median(&rates, 0)) };
        format!("{contender} {} s{rate}{}", time(&theirs), verdict.unwrap_or_default())
    })
}

fn against_unstreamed(outcome: &Outcome) -> Option<String> {
    let unstreamed = outcome.seconds(BuiltinUnstreamed);
    let time = spread(&unstreamed)?.median;
    let [ours, theirs] = [Pgbraid, Builtin].map(|contender| {
        let share = ratios(&outcome.seconds(contender), &unstreamed);
        share.map_or(ABSENT.into(), |share| format!("{:.0}%", 100.0 * (1.0 - share.median)))
    });
    Some(format!("built-in with streaming = off {time:.2} s; time saved against that {ours} / {theirs}"))
}

fn describe(outcome: &Outcome, measure: Measure) -> String {
    let [ours, theirs] = [Pgbraid, Builtin].map(|contender| outcome.values(contender, measure));
    let pair =
        |label, decimals| format!("{label} {} / {}", median(&ours, decimals), median(&theirs, decimals));
    match measure {
        Measure::TransactionsPerSecond => pair("tx/s", 0),
        Measure::CopySeconds => {
            let share = ratios(&outcome.seconds(Pgbraid), &ours).map(|share| 100.0 * share.median);
            format!("{}% of its initial copy's {} s", median(share.as_slice(), 0), median(&ours, 2))
        }
        Measure::CpuSeconds => {
            let share = ratios(&ours, &theirs).map(|share| format!(" ({:.1}%)", 100.0 * share.median));
            pair("own CPU seconds", 2) + &share.unwrap_or_default()
        }
        Measure::PeakMegabytes => format!("pgbraid's peak memory {} MB", median(&ours, 1)),
        Measure::MachineCpuSeconds => pair("machine's CPU seconds", 2),
        Measure::SourceTransactionsPerSecond => pair("source tx/s", 0),
        Measure::RoundTripMilliseconds => pair("measured round trip ms", 2),
        Measure::MedianLatencyMilliseconds => pair("median latency ms", 2),
        Measure::P99LatencyMilliseconds => pair("99th percentile ms", 2),
        Measure::ResolutionMilliseconds => pair("resolution ms", 2),
        Measure::Clients => pair("clients", 0),
        Measure::Writers => format!("pgbraid's column is for {} writers", median(&ours, 0)),
        Measure::MessagesPerTransaction => pair("messages/tx", 2),
        Measure::BytesPerTransaction => pair("bytes/tx", 1),
        Measure::KeepalivesPerTransaction => pair("keepalives/tx", 2),
        Measure::TargetTransactions => pair("target transactions", 0),
        Measure::DelayedReads => pair("delayed reads", 0),
        Measure::DelayedFlushes => pair("delayed flushes", 0),
        Measure::CommandSeconds => format!("the command took {} s", median(&ours, 2)),
        Measure::LongestWriteSeconds => format!("longest accepted write {} s", median(&ours, 2)),
    }
}

/// Short times get four decimals, because a latency would round to zero in two.
fn time(seconds: &[f64]) -> String {
    median(seconds, if seconds.iter().all(|&seconds| seconds < 0.05) { 4 } else { 2 })
}

fn median(values: &[f64], decimals: usize) -> String {
    spread(values).map_or(ABSENT.into(), |spread| format!("{:.decimals$}", spread.median))
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::lap::Lap;

    fn outcome(laps: impl IntoIterator<Item = Lap>) -> Outcome {
        Outcome { name: "work".into(), laps: laps.into_iter().collect(), ..Outcome::default() }
    }

    #[test]
    fn a_row_has_medians_and_the_range_of_ratios() {
        let laps = [(Pgbraid, 1.0), (Builtin, 2.0), (Builtin, 8.0), (Pgbraid, 2.0)];
        let outcome = outcome(laps.map(|(contender, seconds)| Lap::new(contender, seconds)));
        assert_eq!(row(&outcome), "| work | 1.50 | 5.00 | 3.00x | 2.00-4.00 |  |");
    }

    #[test]
    fn cpu_time_is_a_share_of_the_apply_workers() {
        let mut outcome = outcome([
            Lap::new(Pgbraid, 1.0).with([(Measure::CpuSeconds, 0.5), (Measure::PeakMegabytes, 31.0)]),
            Lap::new(Builtin, 4.0).with([(Measure::CpuSeconds, 4.0)]),
        ]);
        outcome.notes.push("a note".into());
        let remarks = "| own CPU seconds 0.50 / 4.00 (12.5%); pgbraid's peak memory 31.0 MB; a note |";
        assert!(row(&outcome).ends_with(remarks), "{}", row(&outcome));
    }

    #[test]
    fn the_ratio_is_against_streaming_and_the_saving_against_none() {
        let laps = [Lap::new(Pgbraid, 4.0), Lap::new(Builtin, 6.0), Lap::new(BuiltinUnstreamed, 10.0)];
        assert_eq!(
            row(&outcome(laps)),
            "| work | 4.00 | 6.00 | 1.50x | 1.50-1.50 | \
             built-in with streaming = off 10.00 s; time saved against that 60% / 40% |"
        );
    }

    #[test]
    fn a_variant_shows_what_the_default_costs() {
        let variant = Lap::new(Contender::Flag("--fast"), 4.0).with_throughput(100);
        let row = row(&outcome([Lap::new(Pgbraid, 5.0), variant]));
        assert!(row.contains("| pgbraid --fast 4.00 s (25 tx/s), so the default costs +25.0%;"), "{row}");
    }

    #[test]
    fn ten_times_the_work_is_compared_with_the_same_work_once() {
        let sized = |name: &str, seconds, peak| Outcome {
            name: name.into(),
            ..outcome([Lap::new(Pgbraid, seconds).with([(Measure::PeakMegabytes, peak)])])
        };
        let earlier = [sized("b-x1", 1.0, 1.0), sized("a-x1", 2.0, 40.0)];
        let output = growth(&sized("a-x10", 19.0, 50.0), &earlier);
        assert_eq!(output.as_deref(), Some("9.50x the time of a-x1, and 1.25x its peak memory"));
        assert_eq!(growth(&sized("c-x10", 19.0, 50.0), &earlier), None);
    }

    #[test]
    fn one_contender_alone_has_no_ratio() {
        let outcome = outcome([Lap::new(Builtin, 2.0).with_throughput(100)]);
        assert_eq!(row(&outcome), "| work | - | 2.00 | - | - | tx/s - / 50 |");
    }

    #[test]
    fn a_failed_workload_shows_no_figures() {
        let outcome = Outcome { error: Some("differs".into()), ..outcome([Lap::new(Pgbraid, 1.0)]) };
        assert_eq!(row(&outcome), "| work | - | - | - | - | **failed** |");
    }
}
