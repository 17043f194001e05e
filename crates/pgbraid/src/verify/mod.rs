//! `pgbraid verify`: compares both sides at one point of the stream, and mends what differs.
//!
//! A *pass* takes a pair of snapshots (`align`), finds the tables in them (`survey`), adds up their
//! hashes (`sums`) and lists the rows that differ (`list`). A table that was rewritten under a pass,
//! or that `repair` has written to, goes into the next one.

mod align;
mod backlog;
mod list;
mod reader;
mod repair;
pub mod report;
pub mod session;
mod sums;
mod survey;
mod worklist;

use std::collections::BTreeMap;

use pgbraid_core::text::TableName;
use pgbraid_core::verify::{Counts, Expectation, Tally, Verdict};
use pgbraid_core::{Lsn, Problem};

use crate::pg::{Result, Side};
use crate::report::meter::{Meter, Work};
use align::Point;
use reader::{ReadError, Scan};
use report::{Finding, Report};
use session::Session;
use survey::Subject;
use worklist::Worklist;

/// How often a table is read before it is given up as changing too often.
const MOST_READINGS: u32 = 5;
/// How often a table is mended. Once is enough unless the stream has passed over one of its rows meanwhile.
const MOST_REPAIRS: u32 = 3;
/// The buckets of this many tables are in memory at once.
const TABLES_AT_ONCE: usize = 64;

/// Tables by their OID on the source.
pub type Tables = BTreeMap<u32, TableName>;

#[derive(Clone, Copy)]
pub struct Options {
    pub repair: bool,
    pub trust_table_owners: bool,
    pub workers: usize,
    /// How many rows of each kind are kept for the report, for each table.
    pub show: usize,
}

/// What is known of a table over all passes.
#[derive(Default)]
struct Case {
    finding: Finding,
    setbacks: u32,
    repairs: u32,
    repaired: Counts,
    /// Why it cannot be repaired.
    obstacle: Option<Problem>,
}

impl Case {
    fn record(&mut self, finding: Finding) {
        if self.repairs > 0 && finding.verdict <= Verdict::Excused {
            (self.finding.verdict, self.finding.problem) = (Verdict::Repaired, None);
        } else {
            self.finding = Finding { problem: finding.problem.or(self.obstacle.clone()), ..finding };
        }
        self.finding.repaired = self.repaired;
    }
}

/// Compares the chosen tables, or all that are published.
pub fn run(session: &mut Session, mut chosen: Option<Tables>) -> Result<Report> {
    let mut cases: BTreeMap<u32, Case> = BTreeMap::new();
    loop {
        let mut point = align::take(session)?;
        align::release(session)?;
        let (subjects, unfit) = survey::tables(session, &mut point, chosen.as_ref())?;
        unfit.into_iter().for_each(|(oid, finding)| cases.entry(oid).or_default().record(finding));
        let worklist = session.options.repair.then(Worklist::new).transpose()?;
        let findings = compare(session, &point, &subjects, worklist.as_ref())?;
        let (positions, stall): ([Lsn; 2], _) = ([point.position, point.applied], point.stall.take());
        drop(point);

        let (mut again, mut wrong) = (Tables::new(), Vec::new());
        for (subject, (finding, is_outdated)) in subjects.iter().zip(findings) {
            let case = cases.entry(subject.oid()).or_default();
            case.setbacks += u32::from(is_outdated);
            if is_outdated && case.setbacks < MOST_READINGS {
                again.insert(subject.oid(), subject.name().clone());
                continue;
            }
            if finding.verdict == Verdict::Differs && case.repairs < MOST_REPAIRS && case.obstacle.is_none() {
                wrong.push(subject);
            }
            case.record(finding);
        }
        if let Some(worklist) = worklist {
            for (subject, outcome) in wrong.iter().zip(repair::mend(session, &wrong, &worklist)?) {
                let case = cases.entry(subject.oid()).or_default();
                (case.repairs, case.obstacle) = (case.repairs + 1, outcome.obstacle);
                case.repaired += outcome.repaired;
                again.insert(subject.oid(), subject.name().clone());
            }
        }
        if again.is_empty() {
            let mut findings: Vec<Finding> = cases.into_values().map(|case| case.finding).collect();
            findings.sort_by(|a, b| a.name.cmp(&b.name));
            let (name, is_repair) = (session.name().into(), session.options.repair);
            return Ok(Report { name, is_repair, positions, stall, findings });
        }
        chosen = Some(again);
    }
}

/// A finding for each table, and whether it takes new snapshots to read it.
fn compare(
    session: &Session,
    point: &Point,
    subjects: &[Subject],
    worklist: Option<&Worklist>,
) -> Result<Vec<(Finding, bool)>> {
    let meter = Meter::start(Work::Comparison, subjects.iter().map(Subject::bytes).sum(), subjects.len());
    let snapshots = [&*point.source.snapshot, &*point.target.snapshot];
    let servers = session.servers();
    let scanners = [Side::Source, Side::Target].map(|side| servers.scanner(side));
    let scan = Scan { servers, snapshots, scanners, subjects, meter: &meter };
    let all: Vec<&Subject> = subjects.iter().collect();
    let tallies = sums::take(&scan, &all, vec![Tally::default(); all.len()])?;
    let mut findings: Vec<Finding> = (subjects.iter().zip(&tallies))
        .map(|(subject, tally)| Finding {
            key: subject.comparison.key.clone(),
            rows: Some(tally.rows),
            promise: Some(subject.promise),
            ..Finding::new(subject.name(), Verdict::Equal)
        })
        .collect();

    let uneven: Vec<usize> = (0..all.len()).filter(|&at| !tallies[at].is_even()).collect();
    let is_judged = |&at: &usize| all[at].promise != Expectation::Nothing && all[at].setback.get().is_none();
    let judged: Vec<usize> = uneven.iter().copied().filter(is_judged).collect();
    meter.finish_tables(all.len() - judged.len());
    for group in judged.chunks(TABLES_AT_ONCE) {
        let (large, finer): (Vec<usize>, Vec<Tally>) =
            group.iter().filter_map(|&at| Some((at, tallies[at].finer()?))).unzip();
        meter.extend(large.iter().chain(group).map(|&at| all[at].bytes()).sum());
        let finer = sums::take(&scan, &large.iter().map(|&at| all[at]).collect::<Vec<_>>(), finer)?;
        let finest = |at: usize| large.binary_search(&at).map_or(&tallies[at], |place| &finer[place]);
        let tasks: Vec<_> = group.iter().map(|&at| (all[at], finest(at).uneven())).collect();
        for (&at, listed) in group.iter().zip(list::differences(&scan, &tasks, worklist)?) {
            (findings[at].counts, findings[at].shown) = (listed.counts, listed.shown);
        }
    }
    for at in uneven {
        findings[at].verdict = all[at].promise.judge(findings[at].counts, point.is_behind(all[at].oid()));
    }
    meter.finish();

    let conclude = |(subject, finding): (&Subject, Finding)| match subject.setback.get() {
        None => (finding, false),
        Some(ReadError::Failed(problem)) => (Finding::unknown(subject.name(), problem.clone()), false),
        Some(ReadError::Outdated) => {
            let problem =
                Problem::new("it was truncated, rewritten or altered each time before it could be read")
                    .hint("Verify it again when that has stopped.");
            (Finding::unknown(subject.name(), problem), true)
        }
    };
    Ok(subjects.iter().zip(findings).map(conclude).collect())
}
