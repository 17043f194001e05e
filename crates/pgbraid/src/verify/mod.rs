//! `pgbraid verify`: compares both sides at one LSN of the stream, and repairs what differs.
//!
//! A *comparison* takes a snapshot of each side (`align`), finds the tables in them (`tables`), adds up the hashes of
//! their rows (`sums`) and lists the rows that differ (`list`). A table that was rewritten meanwhile, or that `repair`
//! has written to, is left for the next comparison.

mod align;
mod list;
mod reader;
mod repair;
mod report;
pub mod schema;
mod session;
mod sums;
pub mod suspects;
mod tables;
mod unapplied;
mod unsettled;
mod worklist;

use std::collections::BTreeMap;

use hashbrown::HashMap;
use pgbraid_core::Problem;
use pgbraid_core::text::TableName;
use pgbraid_core::verify::{BucketSums, Counts, Expectation, Verdict, ends_suspicion};

use crate::drift::Survey;
use crate::pg::{Connections, Db, Result, Side, sqlstate};
use crate::report::meter::{Meter, Work};
use crate::schema::hints;
use crate::source::server;
use crate::state::status::Drift;
use crate::state::{rels, suspicions};
use align::SyncPoint;
use reader::{ReadError, Scan};
pub use report::Report;
use report::TableResult;
pub use session::Session;
use tables::TablePair;
use worklist::Worklist;

/// A table that is rewritten or altered during this many comparisons is reported as not compared.
const MOST_READS: u32 = 5;
/// The most times that one table is repaired. Once is enough, unless apply has skipped a change to one of its rows
/// meanwhile.
const MOST_REPAIRS: u32 = 3;
/// The buckets of this many tables are in memory at once.
const TABLES_AT_ONCE: usize = 64;

/// Tables by their OID on the source.
pub type Tables = BTreeMap<u32, TableName>;

#[derive(Clone, Copy)]
pub struct VerifyOptions {
    pub repair: bool,
    pub trust_table_owners: bool,
    pub workers: usize,
    /// How many rows of each kind are kept for the report, for each table.
    pub show: usize,
    /// How long it waits for a moment at which both sides can be read.
    pub patience: Option<std::time::Duration>,
}

/// What is known of a table from all comparisons so far.
#[derive(Default)]
struct TableHistory {
    result: TableResult,
    outdated_reads: u32,
    has_differed: bool,
    repairs: u32,
    /// Why the table cannot be repaired.
    obstacle: Option<Problem>,
}

impl TableHistory {
    fn record(&mut self, result: TableResult) {
        if self.repairs > 0 && result.verdict <= Verdict::Excused {
            (self.result.verdict, self.result.problem) = (Verdict::Repaired, None);
        } else {
            let problem = result.problem.or(self.obstacle.clone());
            self.result = TableResult { problem, repaired: self.result.repaired, ..result };
        }
    }
}

/// Compares the chosen tables, or all that are published, and adds the drift that the catalogs show.
pub fn run(session: &mut Session, chosen: Option<Tables>) -> Result<Report> {
    let both = &mut Connections { source: &mut session.source_db, target: &mut session.target_db };
    let (lsn, name) = (server::current_lsn(both.source)?, session.subscription.name.clone());
    let stored = rels::load(both.target, &name)?;
    let mut report = compare_and_repair(session, chosen.clone(), &|_, _, _| Ok(true))?;
    let outcomes: HashMap<u32, _> =
        report.results.iter().map(|it| (it.oid, (it.verdict, it.expectation))).collect();
    let both = &mut Connections { source: &mut session.source_db, target: &mut session.target_db };
    let mut ended = Vec::new();
    for rel in &stored {
        // Equal rows say nothing about a label or a column that no row has.
        if let (Some(suspicion), Some(&(verdict, expectation))) =
            (&rel.suspicion, outcomes.get(&rel.table.oid))
            && ends_suspicion(suspicion, verdict, expectation)
            && hints::unsent_difference(both, rel)?.is_none()
        {
            ended.push((rel.table.oid, suspicion.id));
        }
    }
    match suspicions::end(both.target, &name, &ended, lsn) {
        // The daemon then ends them.
        Err(error) if error.has_code(sqlstate::INSUFFICIENT_PRIVILEGE) => {}
        outcome => outcome?,
    }
    let is_chosen =
        |drift: &Drift| chosen.as_ref().is_none_or(|it| it.values().any(|name| *name == drift.table));
    let drift = Survey::take(both, &session.subscription)?.drift;
    drift.into_iter().filter(is_chosen).for_each(|drift| report.add_drift(&drift));
    Ok(report)
}

/// Compares the rows of all published tables, and nothing else.
pub fn rows(session: &mut Session) -> Result<Report> {
    compare_and_repair(session, None, &|_, _, _| Ok(false))
}

/// Says whether to repair a table that has these differences. The connection is to the target.
type MayRepair<'a> = &'a dyn Fn(&mut Db, &TablePair, Counts) -> Result<bool>;

fn compare_and_repair(
    session: &mut Session,
    mut chosen: Option<Tables>,
    may_repair: MayRepair<'_>,
) -> Result<Report> {
    let mut histories: BTreeMap<u32, TableHistory> = BTreeMap::new();
    loop {
        let mut point = align::take(session)?;
        align::release(session)?;
        let (mut pairs, others) = tables::find(session, &mut point, chosen.as_ref())?;
        for pair in pairs.iter_mut().filter(|_| session.leaves_out_stamped) {
            unsettled::leave_out(&mut point.target.db, pair)?;
        }
        others.into_iter().for_each(|(oid, result)| histories.entry(oid).or_default().record(result));
        let worklist = session.connector.options.repair.then(Worklist::new).transpose()?;
        let results = compare(session, &point, &pairs, worklist.as_ref())?;
        let (source_lsn, target_lsn, stall) = (point.source_lsn, point.target_lsn, point.stall.take());
        drop(point);

        let (mut again, mut wrong) = (Tables::new(), Vec::new());
        for (pair, result) in pairs.iter().zip(results) {
            let known = histories.entry(pair.oid()).or_default();
            if let Some(ReadError::Outdated) = pair.read_error.get() {
                known.outdated_reads += 1;
                if known.outdated_reads < MOST_READS {
                    again.insert(pair.oid(), pair.name().clone());
                    continue;
                }
            }
            // If the snapshots were far apart, a stamp that would have left a row out may have been deleted in between.
            if result.verdict == Verdict::Differs
                && session.leaves_out_stamped
                && !std::mem::replace(&mut known.has_differed, true)
            {
                again.insert(pair.oid(), pair.name().clone());
                continue;
            }
            if result.verdict == Verdict::Differs
                && known.repairs < MOST_REPAIRS
                && known.obstacle.is_none()
                && may_repair(&mut session.target_db, pair, result.counts)?
            {
                wrong.push(pair);
            }
            known.record(result);
        }
        if let Some(worklist) = worklist {
            for (pair, outcome) in wrong.iter().zip(repair::tables(session, &wrong, &worklist)?) {
                let known = histories.entry(pair.oid()).or_default();
                (known.repairs, known.obstacle) = (known.repairs + 1, outcome.obstacle);
                known.result.repaired += outcome.repaired;
                again.insert(pair.oid(), pair.name().clone());
            }
        }
        if again.is_empty() {
            let mut results: Vec<TableResult> =
                histories.into_iter().map(|(oid, it)| TableResult { oid, ..it.result }).collect();
            results.sort_by(|a, b| a.name.cmp(&b.name));
            let (name, is_repair) = (session.subscription.name.clone(), session.connector.options.repair);
            let is_group_link = session.subscription.peer.is_some();
            return Ok(Report { name, is_repair, is_group_link, source_lsn, target_lsn, stall, results });
        }
        chosen = Some(again);
    }
}

impl<'a> Scan<'a> {
    fn new(session: &'a Session, point: &'a SyncPoint, pairs: &'a [TablePair], meter: &'a Meter) -> Self {
        let snapshots = [&*point.source.snapshot, &*point.target.snapshot];
        let scanners = [Side::Source, Side::Target].map(|side| session.connector.scanner(side));
        Self { connector: &session.connector, snapshots, scanners, pairs, meter }
    }
}

fn start_meter(pairs: &[TablePair]) -> Meter {
    Meter::start(Work::Comparison, pairs.iter().map(TablePair::bytes).sum(), pairs.len())
}

/// For each table whose sums are equal under the snapshots, its number of rows.
fn sums_are_equal(session: &Session, point: &SyncPoint, pairs: &[TablePair]) -> Result<Vec<Option<u64>>> {
    let meter = start_meter(pairs);
    let sums = sums::of_all(&Scan::new(session, point, pairs, &meter))?;
    let rows = |(pair, sums): (&TablePair, BucketSums)| {
        (sums.is_equal() && pair.read_error.get().is_none()).then_some(sums.rows[0])
    };
    meter.finish_tables(pairs.len());
    meter.finish();
    Ok(pairs.iter().zip(sums).map(rows).collect())
}

/// Compares the tables under the snapshots, and returns one result for each.
fn compare(
    session: &Session,
    point: &SyncPoint,
    pairs: &[TablePair],
    worklist: Option<&Worklist>,
) -> Result<Vec<TableResult>> {
    let meter = start_meter(pairs);
    let scan = Scan::new(session, point, pairs, &meter);
    let sums = sums::of_all(&scan)?;
    let mut results: Vec<TableResult> = (pairs.iter().zip(&sums))
        .map(|(pair, sums)| TableResult {
            key: pair.comparison.key.clone(),
            rows: Some(sums.rows),
            expectation: Some(pair.expectation),
            ..TableResult::new(pair.name(), Verdict::Equal)
        })
        .collect();

    let differing: Vec<usize> = (0..pairs.len()).filter(|&at| !sums[at].is_equal()).collect();
    let is_judged =
        |&at: &usize| pairs[at].expectation != Expectation::Nothing && pairs[at].read_error.get().is_none();
    let judged: Vec<usize> = differing.iter().copied().filter(is_judged).collect();
    meter.finish_tables(pairs.len() - judged.len());
    for group in judged.chunks(TABLES_AT_ONCE) {
        let (large, finer): (Vec<usize>, Vec<BucketSums>) =
            group.iter().filter_map(|&at| Some((at, sums[at].finer()?))).unzip();
        meter.extend(large.iter().chain(group).map(|&at| pairs[at].bytes()).sum());
        let finer = sums::take(&scan, &large.iter().map(|&at| &pairs[at]).collect::<Vec<_>>(), finer)?;
        let finest = |at: usize| large.binary_search(&at).map_or(&sums[at], |place| &finer[place]);
        let tasks: Vec<_> = group.iter().map(|&at| (&pairs[at], finest(at).differing())).collect();
        for (&at, listed) in group.iter().zip(list::differences(&scan, &tasks, worklist)?) {
            (results[at].counts, results[at].shown) = (listed.counts, listed.shown);
        }
    }
    for at in differing {
        results[at].verdict =
            pairs[at].expectation.judge(results[at].counts, point.is_behind(pairs[at].oid()));
    }
    meter.finish();

    let outdated = Problem::new("it was truncated, rewritten or altered each time before it could be read")
        .hint("Verify the table again when these operations have stopped.");
    let conclude = |(pair, result): (&TablePair, TableResult)| match pair.read_error.get() {
        None => result,
        Some(ReadError::Failed(problem)) => TableResult::unknown(pair.name(), problem.clone()),
        Some(ReadError::Outdated) => {
            TableResult { is_outdated: true, ..TableResult::unknown(pair.name(), outdated.clone()) }
        }
    };
    Ok(pairs.iter().zip(results).map(conclude).collect())
}
