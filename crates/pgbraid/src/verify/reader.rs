//! Reads tables under a snapshot, without standing in anybody's way for longer than one query.

use std::time::Duration;

use pgbraid_core::Problem;
use pgbraid_core::relation::Access;
use pgbraid_pq::{Interrupt, Rows};

use super::session::{Servers, Wait};
use super::survey::Subject;
use crate::catalog::published::Leaf;
use crate::pg::sqlstate;
use crate::pg::{Db, Error, Kind, Result, Side};
use crate::privilege::scan::Scanner;
use crate::report::meter::Meter;
use crate::source::{rows, snapshot};

const LOCK_PAUSE: Duration = Duration::from_millis(50);
/// SQLSTATE `undefined_table`, `undefined_column` and `invalid_schema_name`.
const GONE: [&str; 3] =
    [sqlstate::UNDEFINED_TABLE, sqlstate::UNDEFINED_COLUMN, sqlstate::INVALID_SCHEMA_NAME];

/// Why a table cannot be read.
#[derive(Debug)]
pub enum ReadError {
    /// It was truncated, rewritten or altered after the snapshot.
    Outdated,
    Failed(Problem),
}

/// What the readers of one pass share.
pub struct Scan<'a> {
    pub servers: Servers<'a>,
    /// The names of the source's and the target's snapshots.
    pub snapshots: [&'a str; 2],
    pub scanners: [Scanner; 2],
    pub subjects: &'a [Subject],
    pub meter: &'a Meter,
}

impl Scan<'_> {
    /// Opens a connection that sees the side's snapshot.
    pub fn connect(&self, side: Side, interrupt: &Interrupt) -> Result<Db> {
        let (mut db, at) = (self.servers.connect(side, interrupt)?, usize::from(side == Side::Target));
        let leaves = self.subjects.iter().flat_map(|subject| subject.on(side).1);
        self.scanners[at].prepare(&mut db, leaves.map(Leaf::scanned))?;
        snapshot::import(&mut db, self.snapshots[at]).map(|()| db)
    }

    /// Locks a leaf, within [`briefly`], and says how to query it. It fails if that takes a new snapshot.
    pub fn lock(&self, db: &mut Db, side: Side, leaf: &Leaf) -> Result<Access> {
        let scanner = &self.scanners[usize::from(side == Side::Target)];
        let access = if rows::lock(db, leaf)? { scanner.access(db, leaf.scanned())? } else { None };
        access.ok_or_else(|| {
            let problem = Problem::new(format!("{} was rewritten or altered", leaf.name));
            Error { code: Some(GONE[0].into()), ..Kind::Blocked.because(problem) }
        })
    }
}

/// Runs `work` in a savepoint, so that its locks go when it ends and the transaction survives its errors.
pub fn briefly<T>(db: &mut Db, work: impl FnOnce(&mut Db) -> Result<T>) -> Result<T> {
    db.execute("SAVEPOINT briefly")?;
    let outcome = work(db);
    let ended = db.execute("ROLLBACK TO briefly; RELEASE briefly");
    outcome.and_then(|value| ended.map(|_| value))
}

/// Repeats `work` for as long as it finds `what` locked.
pub fn retrying<T>(stop: &Interrupt, what: &str, mut work: impl FnMut() -> Result<T>) -> Result<T> {
    let mut wait = Wait::begin(stop);
    loop {
        match work() {
            Err(error) if error.has_code(sqlstate::LOCK_NOT_AVAILABLE) => {
                wait.pause(LOCK_PAUSE, || format!("a lock on {what}"))?
            }
            outcome => return outcome,
        }
    }
}

/// Both of the above.
pub fn patiently<T>(
    db: &mut Db,
    stop: &Interrupt,
    what: &str,
    mut work: impl FnMut(&mut Db) -> Result<T>,
) -> Result<T> {
    retrying(stop, what, || briefly(db, &mut work))
}

/// Does `work` unless the table has had a setback. An error that concerns only this table becomes one.
pub fn attend(subject: &Subject, work: impl FnOnce() -> Result<()>) -> Result<()> {
    if subject.setback.get().is_some() {
        return Ok(());
    }
    let setback = match work() {
        Err(error) if GONE.iter().any(|code| error.has_code(code)) => ReadError::Outdated,
        Err(error) if error.has_code(sqlstate::INSUFFICIENT_PRIVILEGE) => ReadError::Failed(error.problem.hint(
            "The role needs SELECT on the table and its partitions, and BYPASSRLS if it has row security.",
        )),
        Err(error) if error.kind == Kind::Blocked => ReadError::Failed(*error.problem),
        outcome => return outcome,
    };
    subject.setback.set(setback).ok();
    Ok(())
}

/// A number in a result.
pub fn number<T: std::str::FromStr>(db: &Db, rows: &Rows, row: usize, column: usize) -> Result<T> {
    let text = rows.get(row, column).and_then(|bytes| std::str::from_utf8(bytes).ok());
    text.and_then(|text| text.parse().ok())
        .ok_or_else(|| db.unexpected(format!("no number in column {column}")))
}
