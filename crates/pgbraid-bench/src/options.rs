//! The command line.

use std::path::PathBuf;

use crate::contenders::Contender;

/// Races pgbraid against PostgreSQL's built-in subscriber, and prints a Markdown table
#[derive(Debug, clap::Parser)]
#[command(version, after_help = "Exit status: 0 done; 1 a workload failed or tables differ; 2 wrong usage.")]
pub struct Options {
    /// Workloads to run, with * and ? as wildcards [default: all]
    #[arg(value_name = "PATTERN")]
    pub patterns: Vec<String>,
    /// Describe the workloads in place of running them
    #[arg(long)]
    pub list: bool,
    /// Laps for each contender
    #[arg(long, value_name = "N", default_value_t = 3, value_parser = clap::value_parser!(u32).range(1..=40))]
    pub rounds: u32,
    /// Multiplies every size; a small fraction makes a quick trial
    #[arg(long, value_name = "F", default_value_t = 1.0, value_parser = parse_scale)]
    pub scale: f64,
    /// Rows in a large transaction, such as 5M
    #[arg(long, value_name = "N", default_value = "1M", value_parser = parse_count)]
    pub rows: u64,
    /// Major versions of the source and the target, such as 14:18 [default: the newest installed]
    #[arg(long, value_name = "A:B", value_parser = parse_versions)]
    pub versions: Option<[u32; 2]>,
    /// Run one side of the race alone
    #[arg(long, value_name = "SIDE")]
    pub only: Option<Side>,
    /// The program to measure [default: pgbraid beside this one]
    #[arg(long, value_name = "PATH")]
    pgbraid: Option<PathBuf>,
    /// Write every lap, with versions and hardware, to results.json in this folder, and SVG charts
    #[arg(long, value_name = "DIR")]
    pub out: Option<PathBuf>,
    /// Run nothing, and draw the charts of these results into --out; a later file's workloads win
    #[arg(long, value_name = "RESULTS.json", num_args = 1.., requires = "out", conflicts_with_all = ["list", "patterns"])]
    pub chart: Vec<PathBuf>,
    /// Fail a workload when one lap, with its set-up, takes longer
    #[arg(long, value_name = "SECONDS", default_value_t = 1800)]
    pub time_limit: u32,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, clap::ValueEnum)]
pub enum Side {
    Builtin,
    Pgbraid,
}

impl Options {
    /// A default size under `--scale`. It is never zero.
    pub fn scaled(&self, size: u64) -> u64 {
        ((size as f64 * self.scale).round() as u64).max(1)
    }

    /// Whether `--only` lets this contender run.
    pub fn admits(&self, contender: Contender) -> bool {
        self.only.is_none_or(|side| match side {
            Side::Pgbraid => contender.is_pgbraid(),
            Side::Builtin => matches!(contender, Contender::Builtin | Contender::BuiltinUnstreamed),
        })
    }

    pub fn pgbraid(&self) -> std::io::Result<PathBuf> {
        match &self.pgbraid {
            Some(path) => std::path::absolute(path),
            None => Ok(std::env::current_exe()?.with_file_name("pgbraid")),
        }
    }
}

fn parse_scale(text: &str) -> Result<f64, &'static str> {
    let scale = text.parse().ok().filter(|scale: &f64| scale.is_finite() && *scale > 0.0);
    scale.ok_or("expected a number above zero")
}

fn parse_count(text: &str) -> Result<u64, &'static str> {
    let suffixed = |suffix, unit| text.strip_suffix(suffix).map(|digits| (digits, unit));
    let (digits, unit) = suffixed('M', 1_000_000).or(suffixed('k', 1_000)).unwrap_or((text, 1));
    let count = digits.parse::<u64>().ok().and_then(|count| count.checked_mul(unit));
    count.filter(|&count| count > 0).ok_or("expected a count such as 250000, 250k or 5M")
}

fn parse_versions(text: &str) -> Result<[u32; 2], &'static str> {
    let pair = text.split_once(':').and_then(|(a, b)| Some([a.parse().ok()?, b.parse().ok()?]));
    pair.ok_or("expected two major versions such as 14:18")
}

#[cfg(test)]
mod tests {
    use clap::Parser;

    use super::*;

    fn parse(line: &str) -> Option<Options> {
        Options::try_parse_from(["pgbraid-bench"].into_iter().chain(line.split_whitespace())).ok()
    }

    #[test]
    fn counts_take_suffixes() {
        let rows = ["", "--rows 5M", "--rows 250k", "--rows 7"].map(|line| parse(line).unwrap().rows);
        assert_eq!(rows, [1_000_000, 5_000_000, 250_000, 7]);
    }

    #[test]
    fn senseless_values_are_refused() {
        for line in ["--rows 0", "--rows M", "--scale 0", "--scale inf", "--rounds 0", "--versions 18"] {
            assert!(parse(line).is_none(), "{line}");
        }
    }

    #[test]
    fn a_scaled_size_is_never_zero() {
        let options = parse("--scale 0.01").unwrap();
        assert_eq!([options.scaled(200_000), options.scaled(20)], [2_000, 1]);
    }

    #[test]
    fn only_builtin_keeps_each_of_its_forms() {
        let all = [Contender::Pgbraid, Contender::Builtin, Contender::BuiltinUnstreamed];
        let admitted = |line| all.map(|contender| parse(line).unwrap().admits(contender));
        assert_eq!(admitted(""), [true, true, true]);
        assert_eq!(admitted("--only builtin"), [false, true, true]);
        assert_eq!(admitted("--only pgbraid"), [true, false, false]);
    }

    #[test]
    fn a_variant_is_on_pgbraids_side_and_a_peer_on_neither() {
        let all = [Contender::Flag("--memory=64MB"), Contender::Writers(2), Contender::Pglogical];
        let admitted = |line| all.map(|contender| parse(line).unwrap().admits(contender));
        assert_eq!(admitted("--only pgbraid"), [true, true, false]);
        assert_eq!(admitted("--only builtin"), [false; 3]);
    }
}
