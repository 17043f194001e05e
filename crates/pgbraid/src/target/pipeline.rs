//! Sends one job's statements with as few round trips as possible, and checks every answer.

use std::ffi::CString;
use std::sync::Arc;

use hashbrown::HashMap;
use pgbraid_core::encode::{Statement, Subject, Value};
use pgbraid_core::engine::Failure;
use pgbraid_core::pgoutput::Format;
use pgbraid_core::plan::{self, Contest, Shape};
use pgbraid_core::table::Table;
use pgbraid_pq::{Params, Reply};

use super::{failure, ownership, prepared};
use crate::db::{Db, LOCK_NOT_AVAILABLE, is_transient};
use crate::error::Error;

/// Statements queued before waiting for the socket to take them, which bounds libpq's buffer.
const FLUSH_EVERY: usize = 64;
/// The same in bytes of parameters.
const FLUSH_BYTES: usize = 64 * 1024;
/// Past this many, the prepared statements are dropped, which bounds the server's memory.
const MAX_PREPARED: usize = 4096;
/// The size of the parameter buffer that is kept between statements.
const KEPT_BUFFER: usize = 64 * 1024;

/// Why a job ended early.
pub(super) enum Stop {
    /// The target refused a statement. The connection is usable.
    Refused(Box<Failure>),
    /// Someone else has ended a prepared transaction, and not as the source did.
    Meddled,
    /// The stream must end.
    Broken(Error),
}

#[derive(Debug, Clone, PartialEq, Eq, Hash)]
pub(super) enum Key {
    Shaped(u32, Shape),
    CopyGuard(u32),
    Contest(u32, Contest),
    Fixed(&'static str),
}

/// What an answer belongs to.
#[derive(Clone, Copy)]
pub(super) enum Purpose<'job> {
    Apply(Subject<'job>),
    /// Its rows decide what is applied next.
    Ask(Subject<'job>),
    /// It is about the whole transaction.
    Control,
    /// The compare-and-set of the progress row.
    Advance,
    /// COMMIT, at which deferred triggers can still refuse.
    Commit,
    /// PREPARE TRANSACTION.
    Prepare,
    /// The end of a prepared transaction that may be gone. Nothing may follow it.
    Finish,
    /// The check that a prepared transaction has ended as on the source.
    Witness,
}

/// A connection's prepared statements.
#[derive(Default)]
pub(super) struct Prepared {
    names: HashMap<Key, CString>,
    made: u64,
    params: Params,
}

pub(super) struct Pipeline<'db, 'job> {
    db: &'db mut Db,
    prepared: &'db mut Prepared,
    /// What was sent and not answered; with a key, it is that statement's preparation.
    sent: Vec<(Purpose<'job>, Option<Key>)>,
    /// The number of conflicts and skipped changes recorded, as far as answers have come.
    pub(super) recorded: usize,
    answer: Vec<i32>,
}

impl<'db, 'job> Pipeline<'db, 'job> {
    pub(super) fn new(db: &'db mut Db, prepared: &'db mut Prepared) -> Self {
        Self { db, prepared, sent: Vec::new(), recorded: 0, answer: Vec::new() }
    }

    fn broken(&self, error: pgbraid_pq::Error) -> Stop {
        Stop::Broken(self.db.error(error))
    }

    fn note(
        &mut self,
        sent: Result<(), pgbraid_pq::Error>,
        purpose: Purpose<'job>,
        key: Option<Key>,
    ) -> Result<(), Stop> {
        self.sent.push((purpose, key));
        let is_due = self.sent.len().is_multiple_of(FLUSH_EVERY);
        sent.and_then(|()| if is_due { self.db.connection.flush() } else { Ok(()) })
            .map_err(|error| self.broken(error))
    }

    fn open(&mut self) -> Result<(), Stop> {
        if self.sent.is_empty() {
            self.db.connection.begin_pipeline().map_err(|error| self.broken(error))
        } else {
            Ok(())
        }
    }

    /// Queues a statement that is not worth preparing.
    pub(super) fn plain(&mut self, sql: &str, purpose: Purpose<'job>) -> Result<(), Stop> {
        self.open()?;
        let sent = self.db.connection.send_query(self.db.charset.encode(sql), &Params::default());
        self.note(sent, purpose, None)
    }

    /// Queues a statement, preparing it first if this connection has not.
    pub(super) fn prepared(
        &mut self,
        key: &Key,
        sql: impl FnOnce() -> String,
        values: Vec<Value<'_>>,
        purpose: Purpose<'job>,
    ) -> Result<(), Stop> {
        if !self.prepared.names.contains_key(key) {
            self.prepare(key, &sql(), purpose)?;
        }
        self.open()?;
        let Prepared { names, params, .. } = &mut *self.prepared;
        let size: usize = values.iter().flat_map(|value| &value.bytes).map(|bytes| bytes.len()).sum();
        for Value { format, bytes } in values {
            if format == Format::Binary {
                params.binary(bytes.as_deref())
            } else {
                params.text(bytes.as_deref())
            }
        }
        let sent = self.db.connection.send_prepared(&names[key], params);
        params.clear(KEPT_BUFFER);
        let sent = sent.and_then(|()| if size >= FLUSH_BYTES { self.db.connection.flush() } else { Ok(()) });
        self.note(sent, purpose, None)
    }

    fn prepare(&mut self, key: &Key, sql: &str, purpose: Purpose<'job>) -> Result<(), Stop> {
        if self.prepared.names.len() >= MAX_PREPARED {
            self.prepared.names.clear();
            self.plain("DEALLOCATE ALL", Purpose::Control)?;
        }
        self.open()?;
        self.prepared.made += 1;
        let name = CString::new(format!("s{}", self.prepared.made)).expect("digits are not zero bytes");
        let sent = self.db.connection.send_prepare(&name, self.db.charset.encode(sql));
        self.prepared.names.insert(key.clone(), name);
        self.note(sent, purpose, Some(key.clone()))
    }

    pub(super) fn apply(&mut self, statement: Statement<'_>, subject: Subject<'job>) -> Result<(), Stop> {
        let purpose = Purpose::Apply(subject);
        match statement {
            Statement::Plain(sql) => self.plain(&sql, purpose),
            Statement::Copy { table, data, rows } => self.copy(table, &data, rows, subject),
            Statement::Contest { table, contest, values, answer } => {
                let purpose = if answer.is_some() { Purpose::Ask(subject) } else { purpose };
                self.prepared(&Key::Contest(table.id, contest), || contest.sql(table), values, purpose)?;
                answer
                    .map_or(Ok(()), |answer| self.sync().map(|()| *answer = std::mem::take(&mut self.answer)))
            }
            Statement::Shaped { table, shape, values } => {
                let key = Key::Shaped(table.id, shape.clone());
                self.prepared(&key, || plan::statement(table, &shape), values, purpose)
            }
        }
    }

    /// COPY cannot be pipelined, so everything before it is answered first.
    fn copy(
        &mut self,
        table: &Arc<Table>,
        data: &[u8],
        rows: usize,
        subject: Subject<'job>,
    ) -> Result<(), Stop> {
        self.sync()?;
        let connection = &mut self.db.connection;
        let started = connection.execute(self.db.charset.encode(&plan::copy_in(table)));
        let done = started.and_then(|_| {
            let written = connection.write_copy(data);
            connection.end_copy().and_then(|done| written.map(|()| done))
        });
        match done {
            Ok(done) if done.affected() != Some(rows as u64) => {
                let message = b"a trigger dropped copied rows".to_vec();
                let miscount =
                    pgbraid_pq::Diagnostic { code: plan::MISCOUNT.into(), message, ..Default::default() };
                Err(Stop::Refused(failure::explain(self.db, &miscount, Some(subject))))
            }
            Ok(_) if table.format == Format::Text => Ok(()),
            Ok(_) => self.prepared(
                &Key::CopyGuard(table.id),
                || plan::copy_guard(table),
                Vec::new(),
                Purpose::Apply(subject),
            ),
            Err(error) => Err(self.stop(error, Purpose::Apply(subject))),
        }
    }

    fn stop(&self, error: pgbraid_pq::Error, purpose: Purpose<'job>) -> Stop {
        match (&error, purpose) {
            (pgbraid_pq::Error::Server(said), Purpose::Advance) if said.code == plan::MISCOUNT => {
                Stop::Broken(ownership::superseded())
            }
            (pgbraid_pq::Error::Server(said), Purpose::Apply(subject) | Purpose::Ask(subject)) => {
                Stop::Refused(failure::explain(self.db, said, Some(subject)))
            }
            (pgbraid_pq::Error::Server(said), Purpose::Witness) if said.code == plan::MISCOUNT => {
                Stop::Meddled
            }
            (pgbraid_pq::Error::Server(said), Purpose::Prepare) if !is_transient(&said.code) => {
                let problem = *self.db.refusal(said).context("cannot prepare it").problem;
                Stop::Refused(Box::new(Failure { is_unpreparable: true, problem, ..Failure::default() }))
            }
            (pgbraid_pq::Error::Server(said), Purpose::Advance) if said.code == LOCK_NOT_AVAILABLE => {
                Stop::Refused(failure::explain(self.db, said, None))
            }
            (pgbraid_pq::Error::Server(said), Purpose::Commit) => {
                Stop::Refused(failure::explain(self.db, said, None))
            }
            _ => self.broken(error),
        }
    }

    /// Sends what is queued and waits for every answer.
    pub(super) fn sync(&mut self) -> Result<(), Stop> {
        if self.sent.is_empty() {
            return Ok(());
        }
        let mut sent = std::mem::take(&mut self.sent).into_iter();
        let (mut failed, mut is_rolled_back) = (None, false);
        let ended = self.db.connection.end_pipeline(|reply| {
            let Some((purpose, key)) = sent.next() else { return };
            match (reply, purpose) {
                (Reply::Done(rows), Purpose::Apply(_)) => return self.recorded += rows.len(),
                (Reply::Done(rows), Purpose::Ask(_)) => {
                    let number = |row| str::from_utf8(rows.get(row, 0)?).ok()?.parse::<i32>().ok();
                    return self.answer.extend((0..rows.len()).filter_map(number));
                }
                (Reply::Done(rows), Purpose::Commit | Purpose::Prepare) => {
                    return is_rolled_back |= rows.tag() == b"ROLLBACK";
                }
                (Reply::Done(_), _) => return,
                (Reply::Failed(pgbraid_pq::Error::Server(said)), Purpose::Finish)
                    if said.code == prepared::NOT_PREPARED => {}
                (Reply::Failed(error), _) => failed = Some((error, purpose)),
                (Reply::Skipped, _) => {}
            }
            if let Some(key) = key {
                self.prepared.names.remove(&key);
            }
        });
        ended.map_err(|error| self.broken(error))?;
        match failed {
            Some((error, purpose)) => Err(self.stop(error, purpose)),
            None if is_rolled_back => Err(Stop::Broken(self.db.unexpected("a rollback for a commit"))),
            None => Ok(()),
        }
    }
}
