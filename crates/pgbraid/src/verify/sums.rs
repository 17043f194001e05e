//! Makes both servers add up the hashes of their rows. The two run at the same time, each in ranges of pages.

use parking_lot::Mutex;
use pgbraid_core::tablesync::{Load, split};
use pgbraid_core::verify::BucketSums;
use pgbraid_pq::Interrupt;

use super::reader::{self, Scan, in_savepoint, number, retry_while_locked};
use super::tables::TablePair;
use crate::pg::{Db, Kind, Result, Side, thread_pool};
use crate::privilege;
use crate::source::rows::LeafRows;

pub fn of_all(scan: &Scan<'_>) -> Result<Vec<BucketSums>> {
    take(scan, &scan.pairs.iter().collect::<Vec<_>>(), vec![BucketSums::default(); scan.pairs.len()])
}

/// Adds each table's rows on both sides to its entry in `totals`.
pub fn take(scan: &Scan<'_>, pairs: &[&TablePair], totals: Vec<BucketSums>) -> Result<Vec<BucketSums>> {
    let totals: Vec<Mutex<BucketSums>> = totals.into_iter().map(Mutex::new).collect();
    let abort = scan.connector.stop.child();
    let run = |side| on_side(scan, side, pairs, &totals, &abort).inspect_err(|_| abort.raise());
    let (source, target) = std::thread::scope(|scope| {
        let source = scope.spawn(|| run(Side::Source));
        let target = run(Side::Target);
        (source.join().expect("a panic ends the process"), target)
    });
    // The side that failed has interrupted the other, so report the error that is not an interruption.
    match source {
        Err(error) if error.kind == Kind::Interrupted => target.and(Err(error))?,
        source => source.and(target)?,
    }
    Ok(totals.into_iter().map(|total| total.into_inner()).collect())
}

fn on_side(
    scan: &Scan<'_>,
    side: Side,
    pairs: &[&TablePair],
    totals: &[Mutex<BucketSums>],
    interrupt: &Interrupt,
) -> Result<()> {
    let extents: Vec<_> =
        pairs.iter().map(|pair| pair.on(side).1.iter().map(|leaf| leaf.extent).collect()).collect();
    let workers = scan.connector.options.workers;
    // Even a single worker reads in ranges, so that a TRUNCATE waits for only one range.
    let mut loads = split(&extents, workers.max(2), |_| false);
    loads.retain(|load| !load.ranges.is_empty());
    let add_up = |db: &mut Db, load: &Load| {
        let total = || totals[load.table].lock();
        let (queries, leaves) = pairs[load.table].on(side);
        let (columns, group_by) = queries.sums(total().buckets());
        for part in &load.ranges {
            let leaf = &leaves[part.extent];
            let selection = LeafRows { leaf, pages: part.pages.clone(), filter: Some(&queries.filter) };
            let sql = selection.query(&columns) + group_by;
            let query = |db: &mut Db| {
                let access = scan.lock(db, side, leaf)?;
                db.execute(&privilege::select(&access, &sql, &["int4", "int8", "numeric"]))
            };
            let what = format!("{} on the {side}", leaf.name);
            let sums = retry_while_locked(interrupt, &what, || in_savepoint(db, query))?;
            let mut total = total();
            for row in 0..sums.len() {
                let (bucket, rows) = (number(db, &sums, row, 0)?, number(db, &sums, row, 1)?);
                total.add(side == Side::Source, bucket, rows, number(db, &sums, row, 2)?);
            }
        }
        Ok(())
    };
    let work = |db: &mut Db, load: &Load| {
        let mut gauge = scan.meter.begin(pairs[load.table].name(), load.bytes);
        reader::try_read(pairs[load.table], || add_up(db, load)).map(|()| gauge.add(load.bytes))
    };
    thread_pool::run(&loads, workers, interrupt, |abort| scan.connect(side, abort), work)
}
