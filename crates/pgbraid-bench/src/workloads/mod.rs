//! The catalog of workloads. Each family has a file, and a line in [`all`].
//!
//! A workload runs a lap for each contender in [`Race::order`], ends each with
//! [`Subscription::finish`](crate::contenders::Subscription::finish), which compares the tables, and
//! leaves the servers as it found them but for templates.

mod backlog;
mod catch_up;
mod clone;
mod copy;
mod cutover;
mod empty;
mod group;
mod large;
mod latency;
mod peers;
mod sustained;
mod synchronous;
mod tuning;
mod variants;
mod verify;

use pgbraid_sandbox::{Error, Result};
use wildmatch::WildMatch;

use crate::contenders::Contender;
use crate::race::Race;
use crate::servers::Disk;

type Run = Box<dyn Fn(&Race<'_>) -> Result>;

pub struct Workload {
    pub name: String,
    /// One line, with the sizes at scale 1.
    pub summary: String,
    /// In the order of the first round. pgbraid goes first, so that cold servers count against it.
    pub contenders: &'static [Contender],
    /// For work that takes the built-in subscriber minutes.
    pub single_builtin_lap: bool,
    /// The built-in subscriber runs only under `--only builtin`.
    pub builtin_on_request: bool,
    pub disk: Disk,
    /// The oldest major version that can run it.
    pub since: u32,
    pub run: Run,
}

impl Workload {
    fn new(name: &str, summary: &str, run: impl Fn(&Race<'_>) -> Result + 'static) -> Self {
        Self {
            name: name.into(),
            summary: summary.into(),
            contenders: &[Contender::Pgbraid, Contender::Builtin],
            single_builtin_lap: false,
            builtin_on_request: false,
            disk: Disk::Cached,
            since: 14,
            run: Box::new(run),
        }
    }
}

pub fn all() -> Vec<Workload> {
    let families = [
        catch_up::workloads,
        tuning::workloads,
        variants::workloads,
        group::workloads,
        peers::workloads,
        sustained::workloads,
        latency::workloads,
        copy::workloads,
        large::workloads,
        synchronous::workloads,
        empty::workloads,
        verify::workloads,
        clone::workloads,
        cutover::workloads,
    ];
    families.into_iter().flat_map(|family| family()).collect()
}

/// The workloads that match a pattern, each once and in the order of the patterns. With no pattern, all of them.
pub fn select(mut workloads: Vec<Workload>, patterns: &[String]) -> Result<Vec<Workload>> {
    let patterns: Vec<_> = patterns.iter().map(|pattern| WildMatch::new(pattern)).collect();
    let is_used = |pattern: &WildMatch| workloads.iter().any(|workload| pattern.matches(&workload.name));
    if let Some(unused) = patterns.iter().find(|pattern| !is_used(pattern)) {
        return Err(Error(format!("no workload matches \"{unused}\"; --list names them")));
    }
    let rank = |workload: &Workload| patterns.iter().position(|pattern| pattern.matches(&workload.name));
    workloads.retain(|workload| patterns.is_empty() || rank(workload).is_some());
    workloads.sort_by_key(rank);
    Ok(workloads)
}

#[cfg(test)]
mod tests {
    use std::collections::HashSet;

    use super::*;

    fn names(patterns: &[&str]) -> Result<Vec<String>> {
        let patterns: Vec<_> = patterns.iter().map(ToString::to_string).collect();
        Ok(select(all(), &patterns)?.into_iter().map(|workload| workload.name).collect())
    }

    #[test]
    fn no_pattern_selects_every_workload_and_names_are_unique() -> Result {
        assert_eq!(names(&[])?.into_iter().collect::<HashSet<_>>().len(), all().len());
        Ok(())
    }

    #[test]
    fn a_pattern_matches_whole_names() -> Result {
        assert_eq!(names(&["catch-up"])?, ["catch-up"]);
        assert_eq!(names(&["copy-empty-10?"])?, ["copy-empty-100"]);
        Ok(())
    }

    #[test]
    fn patterns_set_the_order_and_repeat_nothing() -> Result {
        let selected = names(&["sync-one-client", "order-entry", "sync*"])?;
        assert_eq!(selected, ["sync-one-client", "order-entry", "sync", "sync-slow-disk"]);
        Ok(())
    }

    #[test]
    fn a_pattern_that_matches_nothing_is_named() {
        assert!(names(&["sync", "snyc*"]).unwrap_err().0.contains("\"snyc*\""));
    }
}
