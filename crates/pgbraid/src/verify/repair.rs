//! Repairs rows without racing with apply.
//!
//! The comparison only says which rows to look at. A repair takes new snapshots, and writes the source's rows as of
//! that LSN while apply is held there, so every later change finds the row that it expects. Each transaction locks the
//! progress row at that LSN, which also keeps out a daemon that starts meanwhile.
//!
//! No row is deleted because a lookup on the source found nothing. An extra row is deleted only if it is still the row
//! version that the comparison listed.

use std::collections::VecDeque;
use std::time::{Duration, Instant};

use hashbrown::HashMap;
use pgbraid_core::Problem;
use pgbraid_core::apply::Verb;
use pgbraid_core::relation::{Access, Exposure, Policy, Table};
use pgbraid_core::statement::AFTER_OWNER;
use pgbraid_core::verify::{
    Counts, Difference, FetchedRow, ListedRow, Query, TableQueries, checks, updates_and_inserts, write,
};
use pgbraid_pq::Rows;

use super::align::{self, SyncPoint};
use super::reader::{in_savepoint, number};
use super::session::Session;
use super::tables::TablePair;
use super::worklist::{Part, Worklist};
use crate::catalog::target::{self, Wanted};
use crate::load;
use crate::pg::wait::WaitNotice;
use crate::pg::{Db, Error, Kind, Result, Side, Span, sqlstate, use_own_formats, wait};
use crate::privilege;
use crate::privilege::scan::{Scanned, Scanner};
use crate::source::snapshot;

/// No new transaction is begun once apply has been held for this long.
const LONGEST_HOLD: Duration = Duration::from_millis(200);
const FIRST_LOCK_PAUSE: Duration = Duration::from_millis(100);
const LONGEST_LOCK_PAUSE: Duration = Duration::from_secs(5);
/// The limits for rows that are written in one transaction because they need each other's unique values.
const MOST_COMBINED_ROWS: usize = 100_000;
const MOST_COMBINED_BYTES: u64 = 64 << 20;
/// Every statement names its rows, so it should not scan a table that has a usable index.
const PLANNING: &str = "SET LOCAL enable_seqscan = off; SET LOCAL max_parallel_workers_per_gather = 0";

/// What was done to one table.
#[derive(Default)]
pub struct Outcome {
    pub repaired: Counts,
    /// Why the other rows were not repaired.
    pub obstacle: Option<Problem>,
}

/// The rows that one transaction repairs.
struct Job {
    /// An index into the list of tables.
    table: usize,
    parts: Vec<Part>,
    /// The job combines all of the table's parts that have failed on a unique value.
    is_combined: bool,
}

/// Reads the source's rows by key, under the snapshot of the current [`SyncPoint`].
struct SourceRows {
    db: Db,
    scanner: Scanner,
    exposures: HashMap<u32, Exposure>,
}

impl SourceRows {
    fn open(session: &Session, pairs: &[&TablePair]) -> Result<Self> {
        let connector = &session.connector;
        let mut db = connector.connect(Side::Source, &connector.stop)?;
        let scanner = connector.scanner(Side::Source).for_look_ups();
        let exposures = privilege::exposures(&mut db, &pairs.iter().map(|it| it.oid()).collect::<Vec<_>>())?;
        scanner.set_up(&mut db, pairs.iter().filter_map(|it| scanned(it, &exposures)))?;
        Ok(Self { db, scanner, exposures })
    }

    fn read(&mut self, pair: &TablePair, entries: &[ListedRow]) -> Result<Vec<FetchedRow>> {
        let table = scanned(pair, &self.exposures).ok_or_else(|| altered(Side::Source))?;
        in_savepoint(&mut self.db, |db| {
            table.lock(db)?;
            let access = self.scanner.access(db, table)?.ok_or_else(|| altered(Side::Source))?;
            look_up(db, &access, &pair.comparison.source, entries, true)
        })
    }
}

fn scanned<'a>(pair: &'a TablePair, exposures: &'a HashMap<u32, Exposure>) -> Option<Scanned<'a>> {
    let (oid, name) = (pair.oid(), &pair.source.relation.name);
    Some(Scanned { oid, name, is_partitioned: pair.is_source_partitioned, exposure: exposures.get(&oid)? })
}

fn altered(side: Side) -> Error {
    Kind::Blocked.because(
        Problem::new(format!("it was altered on the {side} meanwhile")).hint("Run the command again."),
    )
}

/// After such an error, apply is released for a while, and the job is tried again.
fn is_locked(error: &Error) -> bool {
    error.has_code(sqlstate::LOCK_NOT_AVAILABLE) || error.has_code(sqlstate::DEADLOCK_DETECTED)
}

/// Whether a row needs a unique value that another row has.
fn is_clash(error: &Error) -> bool {
    error.has_code(sqlstate::UNIQUE_VIOLATION) || error.has_code(sqlstate::EXCLUSION_VIOLATION)
}

/// Repairs the rows in `worklist` that belong to these tables.
pub fn tables(session: &mut Session, pairs: &[&TablePair], worklist: &Worklist) -> Result<Vec<Outcome>> {
    let places: HashMap<u32, usize> = pairs.iter().enumerate().map(|(at, it)| (it.oid(), at)).collect();
    let job =
        |part: Part| Some(Job { table: *places.get(&part.table)?, parts: vec![part], is_combined: false });
    let mut jobs: VecDeque<Job> = worklist.parts().into_iter().filter_map(job).collect();
    let mut outcomes: Vec<Outcome> = pairs.iter().map(|_| Outcome::default()).collect();
    if jobs.is_empty() {
        return Ok(outcomes);
    }
    tracing::info!("repairing {} row(s)", jobs.iter().map(|job| job.parts[0].rows).sum::<usize>());
    let mut source = SourceRows::open(session, pairs)?;
    let mut notice = WaitNotice::start();
    while !jobs.is_empty() {
        let (stop, pauses) =
            (session.connector.stop.clone(), wait::backoff(FIRST_LOCK_PAUSE, LONGEST_LOCK_PAUSE));
        wait::retry(&stop, pauses, is_locked, || {
            let (point, held, mut locked) = (align::take(session)?, Instant::now(), None);
            snapshot::import(&mut source.db, &point.source.snapshot)?;
            source.db.execute(PLANNING)?;
            while let Some(job) = jobs.pop_front() {
                let (pair, outcome) = (pairs[job.table], &mut outcomes[job.table]);
                if outcome.obstacle.is_some() {
                    continue;
                }
                let entries = worklist.read(&job.parts)?;
                match attempt(session, &point, &mut source, pair, job.parts[0].kind, &entries) {
                    Ok(repaired) => outcome.repaired += repaired,
                    Err(error) if is_locked(&error) => {
                        notice.waiting_for(format_args!("a lock on {}", pair.name()));
                        locked = Some(error);
                        jobs.push_front(job);
                    }
                    Err(error) if is_clash(&error) && defer(&mut jobs, &job) => {}
                    Err(error) if error.kind == Kind::Blocked => {
                        outcome.obstacle = Some(explain(error, pair))
                    }
                    Err(error) => return Err(error),
                }
                if locked.is_some() || held.elapsed() >= LONGEST_HOLD {
                    break;
                }
            }
            align::release(session)?;
            source.db.execute("ROLLBACK")?;
            locked.map_or(Ok(()), Err)
        })?;
    }
    Ok(outcomes)
}

/// Moves a part that has failed on a unique value to the end of the queue, where it is combined with the other such
/// parts of its table. Returns false if that cannot help, or if the combined job is too large.
fn defer(jobs: &mut VecDeque<Job>, job: &Job) -> bool {
    if job.is_combined || job.parts[0].kind == Difference::Extra {
        return false;
    }
    if !jobs.back().is_some_and(|last| last.is_combined && last.table == job.table) {
        jobs.push_back(Job { table: job.table, parts: Vec::new(), is_combined: true });
    }
    let combined = &mut jobs.back_mut().expect("there is one now").parts;
    combined.extend(&job.parts);
    let (rows, bytes) = combined.iter().fold((0, 0), |(rows, bytes), it| (rows + it.rows, bytes + it.bytes));
    combined.len() == 1 || (rows <= MOST_COMBINED_ROWS && bytes <= MOST_COMBINED_BYTES)
}

fn explain(error: Error, pair: &TablePair) -> Problem {
    let (needs_copy, problem) = (is_clash(&error), *error.context("cannot repair it").problem);
    let resync = pgbraid_core::text::with_tables("resync", [pair.name()]);
    if needs_copy { problem.hint("To empty the table and copy it again:").command(resync) } else { problem }
}

/// Repairs rows in one transaction. Rows that cannot be judged at this LSN are left for the next comparison.
fn attempt(
    session: &mut Session,
    point: &SyncPoint,
    source: &mut SourceRows,
    pair: &TablePair,
    kind: Difference,
    entries: &[ListedRow],
) -> Result<Counts> {
    let mut repaired = Counts::default();
    if point.is_behind(pair.oid()) {
        return Ok(repaired);
    }
    let table = writable(session, pair)?;
    let (comparison, is_extra) = (&pair.comparison, kind == Difference::Extra);
    let rows = match is_extra {
        true => Vec::new(),
        false if comparison.key.is_empty() && !table.full && !table.key.is_empty() => {
            let cause =
                "the target may have several rows with one key, so a changed row looks like a missing one";
            let hint = "Give it a unique index on the source's key, or repair the rows by hand.";
            return Err(Kind::Blocked.because(Problem::new(cause).hint(hint)));
        }
        false => align::keeping_hold(session, || source.read(pair, entries))?,
    };
    let (subscription, target) = (&session.subscription, &session.connector.target);
    session.target_db.transaction(|db| {
        let guard = "SELECT set_config('synchronous_commit', $5, true)
                     FROM pgbraid.progress p JOIN pgbraid.member USING (subscription)
                     JOIN pgbraid.subscription s ON s.name = subscription
                     WHERE subscription = $1 AND phase = 'following' AND lane = 'main' AND lsn = $2
                       AND source_oid = $3 AND start_lsn = $4 AND stage = 'ready' AND resync IS NULL
                     FOR SHARE OF s, p";
        let [lsn, oid, start] =
            [point.target_lsn.to_string(), pair.oid().to_string(), pair.start.to_string()];
        if db.query(guard, &[&subscription.name, &lsn, &oid, &start, &target.durable])?.is_empty() {
            return Ok(());
        }
        db.execute(&format!("{PLANNING}; SET CONSTRAINTS ALL DEFERRED"))?;
        load::guarded(db, &table, |db| {
            if is_extra {
                repaired[Difference::Extra] =
                    run(db, &table.access, &comparison.target.delete(entries), "r")?.len() as u64;
                return Ok(());
            }
            let (updates, inserts) = if comparison.key.is_empty() {
                (Vec::new(), rows.iter().collect())
            } else {
                updates_and_inserts(&rows, &look_up(db, &table.access, &comparison.target, entries, false)?)
            };
            use_own_formats(db, Span::Transaction)?;
            for check in checks(&table, &rows) {
                run(db, &Access::Trusted, &check, "")?;
            }
            update(db, &table, &updates)?;
            apply(db, &table, Verb::Insert, &inserts)?;
            repaired[Difference::Changed] = updates.len() as u64;
            repaired[Difference::Missing] = inserts.len() as u64;
            Ok(())
        })
    })?;
    Ok(repaired)
}

/// Describes the target's table again. Fails if the table has changed, or if apply would refuse to write to it.
fn writable(session: &mut Session, pair: &TablePair) -> Result<Table> {
    let (source, was) = (&pair.source, &pair.target);
    let policy =
        Policy { trust_table_owners: session.connector.options.trust_table_owners, ..Policy::default() };
    let wanted = Wanted { oid: Some(was.oid), name: &was.name };
    let target = target::describe(&mut session.target_db, &[wanted])?.pop().flatten();
    let role = &session.connector.target.role;
    match source.bind(target.as_ref(), policy) {
        Ok(now) if (now.oid, &now.columns, &now.key) == (was.oid, &was.columns, &was.key) => Ok(now),
        Ok(_) => Err(altered(Side::Target)),
        Err(mismatch) => Err(Kind::Blocked.because(mismatch.explain(&source.relation, &source.types, role))),
    }
}

/// Rows that swap unique values cannot be updated one by one, so they are deleted and inserted again.
fn update(db: &mut Db, table: &Table, rows: &[&FetchedRow]) -> Result<()> {
    db.execute("SAVEPOINT updating")?;
    match apply(db, table, Verb::Update, rows) {
        Err(error) if is_clash(&error) => {
            db.execute("ROLLBACK TO updating")?;
            apply(db, table, Verb::Rewrite, rows)
        }
        outcome => outcome,
    }
}

fn apply(db: &mut Db, table: &Table, verb: Verb, rows: &[&FetchedRow]) -> Result<()> {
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
    queries: &TableQueries,
    entries: &[ListedRow],
    whole: bool,
) -> Result<Vec<FetchedRow>> {
    let query = queries.look_up(entries, whole);
    let values: Vec<&str> = query.values.iter().map(String::as_str).collect();
    let rows = privilege::query(db, access, &query.sql, queries.look_up_width(whole), &values)?;
    let read = |row| {
        let values =
            (2..rows.width()).map(|column| rows.get(row, column).map(|bytes| db.charset.decode(bytes)));
        let hash = |column| number(db, &rows, row, column);
        Ok(FetchedRow { key: hash(0)?, row: hash(1)?, values: values.collect() })
    };
    (0..rows.len()).map(read).collect()
}
