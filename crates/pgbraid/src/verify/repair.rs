//! Mends rows without racing the stream.
//!
//! The comparison only says where to look. What is written is the source's row at a new point, while
//! the daemon is held there, so every later change finds the row that it expects. Each transaction
//! locks the progress row at that point, which keeps a new daemon out too.
//!
//! Nothing is deleted because a lookup found nothing: an extra row goes only if it is still the very
//! version that was listed.

use std::collections::VecDeque;
use std::time::{Duration, Instant};

use hashbrown::HashMap;
use pgbraid_core::Problem;
use pgbraid_core::bind::Policy;
use pgbraid_core::change::Verb;
use pgbraid_core::table::Table;
use pgbraid_core::verify::{Counts, Difference, Entry, Query, Row, sort_out, write};
use pgbraid_pq::Rows;

use super::align::{self, Point};
use super::reader::{briefly, number};
use super::session::{Session, Wait};
use super::survey::{Subject, bind_layout};
use super::worklist::{Chunk, Worklist};
use crate::db::{Db, LOCK_NOT_AVAILABLE};
use crate::error::{Error, Kind, Result};
use crate::target::catalog;

/// No chunk is begun once the daemon has been held this long.
const SPELL: Duration = Duration::from_millis(200);
/// The pause after a row was found locked. It grows from the first to the second.
const LOCK_PAUSE: (Duration, Duration) = (Duration::from_millis(100), Duration::from_secs(5));
/// The most rows, and the most text, that are written together because they need each other's unique values.
const LARGEST_KNOT: (usize, u64) = (100_000, 64 << 20);
/// Every statement names its rows, so none is to scan a table if it has an index.
const PLANNING: &str = "SET LOCAL enable_seqscan = off; SET LOCAL max_parallel_workers_per_gather = 0";

/// What was done to one table.
#[derive(Default)]
pub struct Outcome {
    pub repaired: Counts,
    /// Why the rest was left.
    pub obstacle: Option<Problem>,
}

/// What one transaction mends.
struct Job {
    /// The table's place among the subjects.
    table: usize,
    chunks: Vec<Chunk>,
    /// It holds all of the table's chunks that clashed.
    is_knot: bool,
}

/// Whether a row needs a unique value that another row has.
fn is_clash(error: &Error) -> bool {
    error.has_code("23505") || error.has_code("23P01")
}

/// Mends those of the listed rows that belong to these tables.
pub fn mend(session: &mut Session, subjects: &[&Subject], worklist: &Worklist) -> Result<Vec<Outcome>> {
    let places: HashMap<u32, usize> = subjects.iter().enumerate().map(|(at, it)| (it.oid(), at)).collect();
    let job =
        |chunk: Chunk| Some(Job { table: *places.get(&chunk.table)?, chunks: vec![chunk], is_knot: false });
    let mut jobs: VecDeque<Job> = worklist.chunks().into_iter().filter_map(job).collect();
    let mut outcomes: Vec<Outcome> = subjects.iter().map(|_| Outcome::default()).collect();
    if !jobs.is_empty() {
        tracing::info!("repairing {} row(s)", jobs.iter().map(|job| job.chunks[0].rows).sum::<usize>());
    }
    let (mut wait, mut pause) = (Wait::begin(&session.stop), LOCK_PAUSE.0);
    while !jobs.is_empty() {
        let (mut point, held, mut locked) = (align::take(session)?, Instant::now(), None);
        point.source.db.execute(PLANNING)?;
        while let Some(job) = jobs.pop_front() {
            let (subject, outcome) = (subjects[job.table], &mut outcomes[job.table]);
            let done = match outcome.obstacle {
                Some(_) => continue,
                None => attempt(session, &mut point, subject, &job, &worklist.read(&job.chunks)?),
            };
            match done {
                Ok(repaired) => outcome.repaired += repaired,
                Err(error) if error.has_code(LOCK_NOT_AVAILABLE) || error.has_code("40P01") => {
                    locked = Some(subject.name());
                    jobs.push_front(job);
                }
                Err(error) if is_clash(&error) && tie(&mut jobs, &job) => {}
                Err(error) if error.kind == Kind::Blocked => outcome.obstacle = Some(explain(error, subject)),
                Err(error) => return Err(error),
            }
            if locked.is_some() || held.elapsed() >= SPELL {
                break;
            }
        }
        align::release(session)?;
        drop(point);
        pause = match locked {
            Some(name) => {
                wait.pause(pause, || format!("a lock on {name}")).map(|()| LOCK_PAUSE.1.min(2 * pause))?
            }
            None => LOCK_PAUSE.0,
        };
    }
    Ok(outcomes)
}

/// Puts a chunk that clashed off until all others are done, with those of its table that did too. Says whether it can.
fn tie(jobs: &mut VecDeque<Job>, job: &Job) -> bool {
    if job.is_knot || job.chunks[0].kind == Difference::Extra {
        return false;
    }
    if !jobs.back().is_some_and(|last| last.is_knot && last.table == job.table) {
        jobs.push_back(Job { table: job.table, chunks: Vec::new(), is_knot: true });
    }
    let knot = &mut jobs.back_mut().expect("there is one now").chunks;
    knot.extend(&job.chunks);
    let (rows, bytes) = knot.iter().fold((0, 0), |(rows, bytes), it| (rows + it.rows, bytes + it.bytes));
    knot.len() == 1 || (rows <= LARGEST_KNOT.0 && bytes <= LARGEST_KNOT.1)
}

fn explain(error: Error, subject: &Subject) -> Problem {
    let resync = is_clash(&error).then(|| format!("pgbraid resync copies {} afresh.", subject.name()));
    error.context("cannot repair it").problem.hint(resync.unwrap_or_default())
}

/// Mends the rows of a job in one transaction. Rows that cannot be judged at this point are left to the next pass.
fn attempt(
    session: &mut Session,
    point: &mut Point,
    subject: &Subject,
    job: &Job,
    entries: &[Entry],
) -> Result<Counts> {
    let mut repaired = Counts::default();
    if point.is_behind(subject.oid()) {
        return Ok(repaired);
    }
    let table = writable(session, subject)?;
    let (comparison, is_extra) = (&subject.comparison, job.chunks[0].kind == Difference::Extra);
    let rows = match is_extra {
        true => Vec::new(),
        false if comparison.key.is_empty() && !table.full && !table.key.is_empty() => {
            return Err(ambiguous_key());
        }
        false => align::keeping_hold(session, || {
            briefly(&mut point.source.db, |db| look_up(db, &comparison.source.look_up(entries, true)))
        })?,
    };
    let Session { target_db, target, subscription, .. } = session;
    target_db.transaction(|db| {
        let fence = "SELECT set_config('synchronous_commit', $5, true)
                     FROM pgbraid.progress p JOIN pgbraid.member USING (subscription)
                     JOIN pgbraid.subscription s ON s.name = subscription
                     WHERE subscription = $1 AND phase = 'following' AND lane = 'main' AND lsn = $2
                       AND source_oid = $3 AND start_lsn = $4 AND stage = 'ready' AND NOT resync
                     FOR SHARE OF s, p";
        let values = [point.applied.to_string(), subject.oid().to_string(), subject.start.to_string()];
        if db
            .query(fence, &[&subscription.name, &values[0], &values[1], &values[2], &target.durable])?
            .is_empty()
        {
            return Ok(());
        }
        db.execute(&format!("{PLANNING}; SET CONSTRAINTS ALL DEFERRED"))?;
        if is_extra {
            repaired[Difference::Extra] =
                run(db, &comparison.target.delete(entries))?.affected().unwrap_or(0);
            return Ok(());
        }
        let (updates, inserts) = match comparison.key[..] {
            [] => (Vec::new(), rows.iter().collect()),
            _ => sort_out(&rows, &look_up(db, &comparison.target.look_up(entries, false))?),
        };
        update(db, &table, &updates)?;
        apply(db, &table, Verb::Insert, &inserts)?;
        (repaired[Difference::Changed], repaired[Difference::Missing]) =
            (updates.len() as u64, inserts.len() as u64);
        Ok(())
    })?;
    Ok(repaired)
}

fn ambiguous_key() -> Error {
    let problem = Problem::new(
        "the target may have several rows with one key, so a changed row looks like a missing one",
    )
    .hint("Give it a unique index on the source's key, or mend the rows by hand.");
    Kind::Blocked.because(problem)
}

/// The table as it is now, if the writers would take it.
fn writable(session: &mut Session, subject: &Subject) -> Result<Table> {
    let (layout, was) = (&subject.layout, &subject.table);
    let policy = Policy { trust_table_owners: session.options.trust_table_owners, ..Policy::default() };
    let target = catalog::describe(&mut session.target_db, &[subject.name()])?.pop().flatten();
    let problem = match bind_layout(layout, target.as_ref(), policy) {
        Ok(now) if (now.oid, &now.columns, &now.key) == (was.oid, &was.columns, &was.key) => return Ok(now),
        Ok(_) => Problem::new("it was altered on the target meanwhile").hint("Run the command again."),
        Err(misfit) => misfit.explain(&layout.relation, &layout.types, &session.target.role),
    };
    Err(Kind::Blocked.because(problem))
}

/// Rows that trade unique values cannot be updated one by one, so they are deleted and inserted again.
fn update(db: &mut Db, table: &Table, rows: &[&Row]) -> Result<()> {
    db.execute("SAVEPOINT updating")?;
    match apply(db, table, Verb::Update, rows) {
        Err(error) if is_clash(&error) => {
            db.execute("ROLLBACK TO updating")?;
            apply(db, table, Verb::Rewrite, rows)
        }
        outcome => outcome,
    }
}

fn apply(db: &mut Db, table: &Table, verb: Verb, rows: &[&Row]) -> Result<()> {
    write(table, verb, rows).map_or(Ok(()), |query| run(db, &query).map(drop))
}

fn run(db: &mut Db, query: &Query) -> Result<Rows> {
    db.query(&query.sql, &query.values.iter().map(String::as_str).collect::<Vec<_>>())
}

fn look_up(db: &mut Db, query: &Query) -> Result<Vec<Row>> {
    let rows = run(db, query)?;
    let read = |row| {
        let values =
            (2..rows.width()).map(|column| rows.get(row, column).map(|bytes| db.charset.decode(bytes)));
        Ok(Row { key: number(db, &rows, row, 0)?, row: number(db, &rows, row, 1)?, values: values.collect() })
    };
    (0..rows.len()).map(read).collect()
}
