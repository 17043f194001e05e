//! Reads tables under a snapshot, and holds each lock for only one query.

use std::time::Duration;

use pgbraid_core::Problem;
use pgbraid_core::relation::Access;
use pgbraid_pq::{Interrupt, Rows};

use super::session::Connector;
use super::tables::TablePair;
use crate::catalog::partitions::LeafTable;
use crate::pg::wait::WaitNotice;
use crate::pg::{Db, Error, Kind, Result, Side, sqlstate, wait};
use crate::privilege::scan::Scanner;
use crate::report::meter::Meter;
use crate::source::{rows, snapshot};

const LOCK_PAUSE: Duration = Duration::from_millis(50);
/// These errors mean that the table was dropped, renamed or altered after the snapshot.
const GONE: [&str; 3] =
    [sqlstate::UNDEFINED_TABLE, sqlstate::UNDEFINED_COLUMN, sqlstate::INVALID_SCHEMA_NAME];

/// Why a table cannot be read.
pub enum ReadError {
    /// The table was truncated, rewritten or altered after the snapshot.
    Outdated,
    Failed(Problem),
}

/// What the readers of one comparison share.
pub struct Scan<'a> {
    pub connector: &'a Connector,
    /// The names of the source's and the target's snapshots.
    pub snapshots: [&'a str; 2],
    pub scanners: [Scanner; 2],
    pub pairs: &'a [TablePair],
    pub meter: &'a Meter,
}

impl Scan<'_> {
    /// Opens a connection that sees the side's snapshot.
    pub fn connect(&self, side: Side, interrupt: &Interrupt) -> Result<Db> {
        let (mut db, at) = (self.connector.connect(side, interrupt)?, usize::from(side == Side::Target));
        let leaves = self.pairs.iter().flat_map(|pair| pair.on(side).1);
        self.scanners[at].set_up(&mut db, leaves.map(LeafTable::scanned))?;
        snapshot::import(&mut db, self.snapshots[at]).map(|()| db)
    }

    /// Locks a leaf table, and says how to query it. Fails if the snapshot is outdated. Call it within
    /// [`in_savepoint`].
    pub fn lock(&self, db: &mut Db, side: Side, leaf: &LeafTable) -> Result<Access> {
        let scanner = &self.scanners[usize::from(side == Side::Target)];
        let access = if rows::lock(db, leaf)? { scanner.access(db, leaf.scanned())? } else { None };
        access.ok_or_else(|| {
            let problem = Problem::new(format!("{} was rewritten or altered", leaf.name));
            Kind::Blocked.because(problem).with_code(sqlstate::UNDEFINED_TABLE)
        })
    }
}

/// Runs `work` in a savepoint and rolls back, which releases its locks and lets the transaction survive its errors.
pub fn in_savepoint<T>(db: &mut Db, work: impl FnOnce(&mut Db) -> Result<T>) -> Result<T> {
    db.execute("SAVEPOINT briefly")?;
    let outcome = work(db);
    let ended = db.execute("ROLLBACK TO briefly; RELEASE briefly");
    outcome.and_then(|value| ended.map(|_| value))
}

/// Repeats `work` for as long as it runs into `lock_timeout`. `what` names the locked object in the log.
pub fn retry_while_locked<T>(stop: &Interrupt, what: &str, work: impl FnMut() -> Result<T>) -> Result<T> {
    let mut notice = WaitNotice::start();
    let is_locked = |error: &Error| error.has_code(sqlstate::LOCK_NOT_AVAILABLE);
    let pauses =
        std::iter::repeat(LOCK_PAUSE).inspect(|_| notice.waiting_for(format_args!("a lock on {what}")));
    wait::retry(stop, pauses, is_locked, work)
}

/// Runs `work` unless the table already has a [`ReadError`]. An error that concerns only this table is stored as one.
pub fn try_read(pair: &TablePair, work: impl FnOnce() -> Result<()>) -> Result<()> {
    if pair.read_error.get().is_some() {
        return Ok(());
    }
    let read_error = match work() {
        Err(error) if GONE.iter().any(|code| error.has_code(code)) => ReadError::Outdated,
        Err(error) if error.has_code(sqlstate::INSUFFICIENT_PRIVILEGE) => ReadError::Failed(error.problem.hint(
            "The role needs SELECT on the table and its partitions, and BYPASSRLS if it has row security.",
        )),
        Err(error) if error.kind == Kind::Blocked => ReadError::Failed(*error.problem),
        outcome => return outcome,
    };
    pair.read_error.set(read_error).ok();
    Ok(())
}

pub fn number<T: std::str::FromStr>(db: &Db, rows: &Rows, row: usize, column: usize) -> Result<T> {
    let text = rows.get(row, column).and_then(|bytes| std::str::from_utf8(bytes).ok());
    text.and_then(|text| text.parse().ok())
        .ok_or_else(|| db.unexpected(format!("no number in column {column}")))
}
