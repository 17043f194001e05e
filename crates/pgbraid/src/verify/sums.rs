//! Has both servers add up the hashes of their rows, in ranges of pages and at the same time.

use std::sync::{Mutex, PoisonError};

use pgbraid_core::tablesync::{Load, split};
use pgbraid_core::verify::Tally;
use pgbraid_pq::Interrupt;

use super::reader::{self, Scan, number};
use super::survey::Subject;
use crate::pg::{Db, Kind, Result, Side, pool};
use crate::privilege;
use crate::source::rows::Selection;

/// Fills each table's tally.
pub fn take(scan: &Scan<'_>, subjects: &[&Subject], tallies: Vec<Tally>) -> Result<Vec<Tally>> {
    let tallies: Vec<Mutex<Tally>> = tallies.into_iter().map(Mutex::new).collect();
    let abort = scan.servers.stop.child();
    let run = |side| on_side(scan, side, subjects, &tallies, &abort).inspect_err(|_| abort.raise());
    let (source, target) = std::thread::scope(|scope| {
        let source = scope.spawn(|| run(Side::Source));
        let target = run(Side::Target);
        (source.join().expect("a panic ends the process"), target)
    });
    // The side that failed has interrupted the other.
    match source {
        Err(error) if error.kind == Kind::Interrupted => target.and(Err(error))?,
        source => source.and(target)?,
    }
    Ok(tallies.into_iter().map(|tally| tally.into_inner().unwrap_or_else(PoisonError::into_inner)).collect())
}

fn on_side(
    scan: &Scan<'_>,
    side: Side,
    subjects: &[&Subject],
    tallies: &[Mutex<Tally>],
    interrupt: &Interrupt,
) -> Result<()> {
    let extents: Vec<_> =
        subjects.iter().map(|subject| subject.on(side).1.iter().map(|leaf| leaf.extent).collect()).collect();
    let workers = scan.servers.options.workers;
    // Even one worker reads in ranges, since a TRUNCATE has to wait for the end of each.
    let mut loads = split(&extents, workers.max(2), |_| false);
    loads.retain(|load| !load.parts.is_empty());
    let work = |db: &mut Db, load: &Load| {
        let (subject, tally) = (subjects[load.table], &tallies[load.table]);
        let mut gauge = scan.meter.begin(subject.name(), load.bytes);
        reader::attend(subject, || add_up(scan, db, side, subject, load, tally, interrupt))?;
        gauge.add(load.bytes);
        Ok(())
    };
    pool::run(&loads, workers, interrupt, |abort| scan.connect(side, abort), work)
}

fn add_up(
    scan: &Scan<'_>,
    db: &mut Db,
    side: Side,
    subject: &Subject,
    load: &Load,
    tally: &Mutex<Tally>,
    interrupt: &Interrupt,
) -> Result<()> {
    let tally = || tally.lock().unwrap_or_else(PoisonError::into_inner);
    let ((reading, leaves), buckets) = (subject.on(side), tally().buckets());
    let (columns, tail) = reading.sums(buckets);
    for part in &load.parts {
        let leaf = &leaves[part.extent];
        let sql = Selection { leaf, pages: part.pages.clone(), filter: Some(reading.filter()) }
            .query(&columns)
            + tail;
        let sums = reader::patiently(db, interrupt, &format!("{} on the {side}", leaf.name), |db| {
            let access = scan.lock(db, side, leaf)?;
            db.execute(&privilege::select(&access, &sql, &["int4", "int8", "numeric"]))
        })?;
        let mut tally = tally();
        for row in 0..sums.len() {
            let (bucket, rows) = (number(db, &sums, row, 0)?, number(db, &sums, row, 1)?);
            tally.add(side == Side::Source, bucket, rows, number(db, &sums, row, 2)?);
        }
    }
    Ok(())
}
