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
use pgbraid_core::apply::Verb;
use pgbraid_core::relation::{Access, Exposure, Policy, Table};
use pgbraid_core::statement::AFTER_OWNER;
use pgbraid_core::verify::{Counts, Difference, Entry, Query, Reading, Row, checks, sort_out, write};
use pgbraid_pq::Rows;

use super::align::{self, Point};
use super::reader::{briefly, number};
use super::session::{Session, Wait};
use super::survey::Subject;
use super::worklist::{Chunk, Worklist};
use crate::catalog::target::{self, Wanted};
use crate::pg::sqlstate;
use crate::pg::{Db, Error, Kind, Result, Side, Span, use_own_formats};
use crate::privilege;
use crate::privilege::scan::{Scanned, Scanner};
use crate::source::snapshot;
use crate::tablesync::load;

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

/// Reads the source's rows by key, under each point's snapshot.
struct SourceRows {
    db: Db,
    scanner: Scanner,
    exposures: HashMap<u32, Exposure>,
}

impl SourceRows {
    fn open(session: &Session, subjects: &[&Subject]) -> Result<Self> {
        let servers = session.servers();
        let (mut db, scanner) =
            (servers.connect(Side::Source, servers.stop)?, servers.scanner(Side::Source).for_look_ups());
        let exposures =
            privilege::exposures(&mut db, &subjects.iter().map(|it| it.oid()).collect::<Vec<_>>())?;
        scanner.prepare(&mut db, subjects.iter().filter_map(|it| scanned(it, &exposures)))?;
        Ok(Self { db, scanner, exposures })
    }

    fn read(&mut self, subject: &Subject, entries: &[Entry]) -> Result<Vec<Row>> {
        let table = scanned(subject, &self.exposures).ok_or_else(|| altered(Side::Source))?;
        briefly(&mut self.db, |db| {
            table.lock(db)?;
            let access = self.scanner.access(db, table)?.ok_or_else(|| altered(Side::Source))?;
            look_up(db, &access, &subject.comparison.source, entries, true)
        })
    }
}

fn scanned<'a>(subject: &'a Subject, exposures: &'a HashMap<u32, Exposure>) -> Option<Scanned<'a>> {
    let (oid, name) = (subject.oid(), &subject.layout.relation.name);
    Some(Scanned { oid, name, is_partitioned: subject.is_source_partitioned, exposure: exposures.get(&oid)? })
}

fn altered(side: Side) -> Error {
    Kind::Blocked.because(
        Problem::new(format!("it was altered on the {side} meanwhile")).hint("Run the command again."),
    )
}

/// Whether a row needs a unique value that another row has.
fn is_clash(error: &Error) -> bool {
    error.has_code(sqlstate::UNIQUE_VIOLATION) || error.has_code(sqlstate::EXCLUSION_VIOLATION)
}

/// Mends those of the listed rows that belong to these tables.
pub fn mend(session: &mut Session, subjects: &[&Subject], worklist: &Worklist) -> Result<Vec<Outcome>> {
    let places: HashMap<u32, usize> = subjects.iter().enumerate().map(|(at, it)| (it.oid(), at)).collect();
    let job =
        |chunk: Chunk| Some(Job { table: *places.get(&chunk.table)?, chunks: vec![chunk], is_knot: false });
    let mut jobs: VecDeque<Job> = worklist.chunks().into_iter().filter_map(job).collect();
    let mut outcomes: Vec<Outcome> = subjects.iter().map(|_| Outcome::default()).collect();
    if jobs.is_empty() {
        return Ok(outcomes);
    }
    tracing::info!("repairing {} row(s)", jobs.iter().map(|job| job.chunks[0].rows).sum::<usize>());
    let mut source = SourceRows::open(session, subjects)?;
    let (mut wait, mut pause) = (Wait::begin(&session.stop), LOCK_PAUSE.0);
    while !jobs.is_empty() {
        let (point, held, mut locked) = (align::take(session)?, Instant::now(), None);
        snapshot::import(&mut source.db, &point.source.snapshot)?;
        source.db.execute(PLANNING)?;
        while let Some(job) = jobs.pop_front() {
            let (subject, outcome) = (subjects[job.table], &mut outcomes[job.table]);
            let done = match outcome.obstacle {
                Some(_) => continue,
                None => attempt(session, &point, &mut source, subject, &job, &worklist.read(&job.chunks)?),
            };
            match done {
                Ok(repaired) => outcome.repaired += repaired,
                Err(error)
                    if error.has_code(sqlstate::LOCK_NOT_AVAILABLE)
                        || error.has_code(sqlstate::DEADLOCK_DETECTED) =>
                {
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
        source.db.execute("ROLLBACK")?;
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
    point: &Point,
    source: &mut SourceRows,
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
        false => align::keeping_hold(session, || source.read(subject, entries))?,
    };
    let Session { target_db, target, subscription, .. } = session;
    target_db.transaction(|db| {
        let fence = "SELECT set_config('synchronous_commit', $5, true)
                     FROM pgbraid.progress p JOIN pgbraid.member USING (subscription)
                     JOIN pgbraid.subscription s ON s.name = subscription
                     WHERE subscription = $1 AND phase = 'following' AND lane = 'main' AND lsn = $2
                       AND source_oid = $3 AND start_lsn = $4 AND stage = 'ready' AND resync IS NULL
                     FOR SHARE OF s, p";
        let values = [point.applied.to_string(), subject.oid().to_string(), subject.start.to_string()];
        if db
            .query(fence, &[&subscription.name, &values[0], &values[1], &values[2], &target.durable])?
            .is_empty()
        {
            return Ok(());
        }
        db.execute(&format!("{PLANNING}; SET CONSTRAINTS ALL DEFERRED"))?;
        load::guarded(db, &table, |db| {
            if is_extra {
                repaired[Difference::Extra] =
                    run(db, &table.access, &comparison.target.delete(entries), "r")?.len() as u64;
                return Ok(());
            }
            let (updates, inserts) = match comparison.key[..] {
                [] => (Vec::new(), rows.iter().collect()),
                _ => sort_out(&rows, &look_up(db, &table.access, &comparison.target, entries, false)?),
            };
            use_own_formats(db, Span::Transaction)?;
            checks(&table, &rows)
                .iter()
                .try_for_each(|check| run(db, &Access::Trusted, check, "").map(drop))?;
            update(db, &table, &updates)?;
            apply(db, &table, Verb::Insert, &inserts)?;
            (repaired[Difference::Changed], repaired[Difference::Missing]) =
                (updates.len() as u64, inserts.len() as u64);
            Ok(())
        })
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
    let wanted = Wanted { oid: Some(was.oid), name: &was.name };
    let target = target::describe(&mut session.target_db, &[wanted])?.pop().flatten();
    match layout.bind(target.as_ref(), policy) {
        Ok(now) if (now.oid, &now.columns, &now.key) == (was.oid, &was.columns, &was.key) => Ok(now),
        Ok(_) => Err(altered(Side::Target)),
        Err(mismatch) => Err(Kind::Blocked.because(mismatch.explain(
            &layout.relation,
            &layout.types,
            &session.target.role,
        ))),
    }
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
    write(table, verb, rows).map_or(Ok(()), |query| run(db, &table.access, &query, AFTER_OWNER).map(drop))
}

/// `outside` is as for [`privilege::query_as`].
fn run(db: &mut Db, access: &Access, query: &Query, outside: &str) -> Result<Rows> {
    let values: Vec<&str> = query.values.iter().map(String::as_str).collect();
    match access.role() {
        None => db.query(&query.sql, &values),
        Some(role) => privilege::query_as(db, role, &query.sql, outside, &values),
    }
}

fn look_up(
    db: &mut Db,
    access: &Access,
    reading: &Reading,
    entries: &[Entry],
    whole: bool,
) -> Result<Vec<Row>> {
    let query = reading.look_up(entries, whole);
    let values: Vec<&str> = query.values.iter().map(String::as_str).collect();
    let rows = privilege::query(db, access, &query.sql, reading.look_up_width(whole), &values)?;
    let read = |row| {
        let values =
            (2..rows.width()).map(|column| rows.get(row, column).map(|bytes| db.charset.decode(bytes)));
        Ok(Row { key: number(db, &rows, row, 0)?, row: number(db, &rows, row, 1)?, values: values.collect() })
    };
    (0..rows.len()).map(read).collect()
}
