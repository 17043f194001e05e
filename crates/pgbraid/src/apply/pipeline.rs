//! Sends one job's statements with as few round trips as possible, and checks every answer.

use std::ffi::CString;
use std::sync::Arc;

use hashbrown::{HashMap, HashSet};
use pgbraid_core::apply::Failure;
use pgbraid_core::protocol::Format;
use pgbraid_core::relation::{Access, Role, Table};
use pgbraid_core::statement::{
    self, AFTER_OWNER, Command, ConflictQuery, Shape, Statement, Subject, Value, text_array,
};
use pgbraid_core::text::literal;
use pgbraid_pq::{Params, Reply};

use super::failure;
use crate::pg::sqlstate;
use crate::pg::{Db, Error};
use crate::privilege;
use crate::state::ownership;

/// Statements queued before waiting for the socket to take them, which bounds libpq's buffer.
const FLUSH_EVERY: usize = 64;
/// The same in bytes of parameters.
const FLUSH_BYTES: usize = 64 * 1024;
/// Past this many, the prepared statements are dropped, which bounds the server's memory.
const MAX_PREPARED: usize = 4096;
/// The size of the parameter buffer that is kept between statements.
const KEPT_BUFFER: usize = 64 * 1024;

/// Why a job ended early.
pub enum Stop {
    /// The target refused a statement. The connection is usable.
    Refused(Box<Failure>),
    /// Someone else has ended a prepared transaction, and not as the source did.
    Meddled,
    /// The stream must end.
    Broken(Error),
}

#[derive(Debug, Clone, PartialEq, Eq, Hash)]
pub enum Key {
    Shaped(u32, Shape),
    Guard(u32),
    Check(u32, usize),
    /// Runs a statement as the role with this OID.
    AsOwner(u32),
    ConflictQuery(u32, ConflictQuery),
    Fixed(&'static str),
}

/// What an answer belongs to.
#[derive(Clone, Copy)]
pub enum Purpose<'job> {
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
pub struct Prepared {
    names: HashMap<Key, CString>,
    made: u64,
    params: Params,
    /// The roles for which the session has its functions, for good.
    enabled: HashSet<u32>,
    pub transaction: Transaction,
}

/// What the open transaction has done.
#[derive(Default)]
pub struct Transaction {
    /// The bindings whose partitions it has locked.
    locked: HashSet<u32>,
    /// The roles for which it has made the session's functions.
    enabled: HashSet<u32>,
    /// The owner that it last ran a statement as. Its code may have deferred triggers.
    pub owner: Option<Role>,
}

impl Prepared {
    pub fn committed(&mut self) {
        self.enabled.extend(std::mem::take(&mut self.transaction).enabled);
    }

    /// Says whether the server has to forget the statements too: an owner's code that failed may have replaced some.
    pub fn rolled_back(&mut self) -> bool {
        std::mem::take(&mut self.transaction).owner.inspect(|_| self.names.clear()).is_some()
    }
}

pub struct Pipeline<'db, 'job> {
    db: &'db mut Db,
    prepared: &'db mut Prepared,
    /// What was sent and not answered; with a key, it is that statement's preparation.
    sent: Vec<(Purpose<'job>, Option<Key>)>,
    /// The number of conflicts and skipped changes recorded, as far as answers have come.
    pub recorded: usize,
    answer: Vec<i32>,
}

impl<'db, 'job> Pipeline<'db, 'job> {
    pub fn new(db: &'db mut Db, prepared: &'db mut Prepared) -> Self {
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
    pub fn plain(&mut self, sql: &str, purpose: Purpose<'job>) -> Result<(), Stop> {
        self.open()?;
        let sent = self.db.connection.send_query(self.db.charset.encode(sql), &Params::default());
        self.note(sent, purpose, None)
    }

    /// Queues a statement, preparing it first if this connection has not.
    pub fn prepared(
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

    fn make_room(&mut self, statements: usize) -> Result<(), Stop> {
        if self.prepared.names.len() + statements > MAX_PREPARED {
            self.prepared.names.clear();
            self.plain("DEALLOCATE ALL", Purpose::Control)?;
        }
        Ok(())
    }

    fn prepare(&mut self, key: &Key, sql: &str, purpose: Purpose<'job>) -> Result<(), Stop> {
        self.make_room(1)?;
        self.open()?;
        self.prepared.made += 1;
        let name = CString::new(format!("s{}", self.prepared.made)).expect("digits are not zero bytes");
        let sent = self.db.connection.send_prepare(&name, self.db.charset.encode(sql));
        self.prepared.names.insert(key.clone(), name);
        self.note(sent, purpose, Some(key.clone()))
    }

    pub fn apply(&mut self, statement: Statement<'_>, subject: Subject<'job>) -> Result<(), Stop> {
        let purpose = Purpose::Apply(subject);
        match statement {
            Statement::Plain(Command { sql, role: None }) => self.plain(&sql, purpose),
            Statement::Plain(Command { sql, role: Some(role) }) => {
                self.act_as(&role, purpose)?;
                self.plain(&format!("SELECT FROM {}", role.call(&literal(&sql), "NULL", false)), purpose)
            }
            Statement::Skipped(texts) => {
                let values = texts.map(|text| Value {
                    format: Format::Text,
                    bytes: Some(self.db.charset.encode(&text).into()),
                });
                self.prepared(
                    &Key::Fixed("skipped"),
                    || statement::RECORD_SKIPPED.into(),
                    values.into(),
                    purpose,
                )
            }
            Statement::Check { table, column, values } => {
                let sql = || statement::value_check(table, column, "unnest($1::text[])");
                self.prepared(&Key::Check(table.id, column), sql, vec![values], purpose)
            }
            Statement::Copy { table, data, rows } => self.copy(table, &data, rows, subject),
            Statement::ConflictQuery { table, contest, values, answer } => {
                self.enter(table, purpose)?;
                let purpose = if answer.is_some() { Purpose::Ask(subject) } else { purpose };
                self.prepared(
                    &Key::ConflictQuery(table.id, contest),
                    || contest.sql(table),
                    values,
                    purpose,
                )?;
                answer
                    .map_or(Ok(()), |answer| self.sync().map(|()| *answer = std::mem::take(&mut self.answer)))
            }
            Statement::Shaped { table, shape, values } => {
                let key = Key::Shaped(table.id, shape.clone());
                self.enter(table, purpose)?;
                let Some(role) = table.access.role() else {
                    return self.prepared(&key, || statement::statement(table, &shape), values, purpose);
                };
                // Preparing another statement can drop all earlier ones, so there has to be room for both.
                self.make_room(2)?;
                if !self.prepared.names.contains_key(&key) {
                    self.prepare(&key, &statement::statement(table, &shape), purpose)?;
                }
                let command = Value::text(format!("EXECUTE {}", self.prepared.names[&key].to_string_lossy()));
                let call = || format!("SELECT {AFTER_OWNER} FROM {} r", role.call("$1", "$2", true));
                self.prepared(&Key::AsOwner(role.oid), call, vec![command, text_array(&values)], purpose)?;
                self.guard(table, purpose)
            }
        }
    }

    /// Queues what has to come before a statement on the table.
    fn enter(&mut self, table: &Table, purpose: Purpose<'job>) -> Result<(), Stop> {
        match &table.access {
            Access::AsOwner(role) => self.act_as(role, purpose),
            // An insert locks a partition only when it gets there, which is after its guard.
            Access::Guarded if table.partitioned && self.prepared.transaction.locked.insert(table.id) => {
                self.plain(&statement::lock(table), purpose)
            }
            _ => Ok(()),
        }
    }

    fn guard(&mut self, table: &Table, purpose: Purpose<'job>) -> Result<(), Stop> {
        self.prepared(&Key::Guard(table.id), || statement::guard(table), Vec::new(), purpose)
    }

    /// Gives the session the functions for these roles. A transaction that had to make them could not be prepared.
    pub fn enable_before_begin<'r>(&mut self, roles: impl Iterator<Item = &'r Role>) -> Result<(), Stop> {
        for role in roles {
            if !self.prepared.enabled.contains(&role.oid) {
                self.plain(&privilege::creation(role), Purpose::Control)?;
                self.sync()?;
                self.prepared.enabled.insert(role.oid);
            }
        }
        Ok(())
    }

    fn act_as(&mut self, role: &Role, purpose: Purpose<'job>) -> Result<(), Stop> {
        let Prepared { enabled, transaction, .. } = &mut *self.prepared;
        if transaction.owner.as_ref() == Some(role) {
            return Ok(());
        }
        if !enabled.contains(&role.oid) && transaction.enabled.insert(role.oid) {
            self.plain(&privilege::creation(role), purpose)?;
        }
        self.settle()?;
        self.prepared.transaction.owner = Some(role.clone());
        Ok(())
    }

    /// Fires the deferred triggers as the owner whose code may have left them. It has to come before COMMIT.
    pub fn settle(&mut self) -> Result<(), Stop> {
        self.prepared
            .transaction
            .owner
            .as_ref()
            .map(Role::settle)
            .map_or(Ok(()), |sql| self.plain(&sql, Purpose::Commit))
    }

    /// A rollback to a savepoint gives up the locks that were taken after it.
    pub fn forget_locks(&mut self) {
        self.prepared.transaction.locked.clear();
    }

    /// COPY cannot be pipelined, so everything before it is answered first.
    fn copy(
        &mut self,
        table: &Arc<Table>,
        data: &[u8],
        rows: usize,
        subject: Subject<'job>,
    ) -> Result<(), Stop> {
        if table.access == Access::Guarded {
            self.plain(&statement::lock(table), Purpose::Apply(subject))?;
            self.guard(table, Purpose::Apply(subject))?;
        }
        self.sync()?;
        let connection = &mut self.db.connection;
        let started = connection.execute(self.db.charset.encode(&statement::copy_in(table)));
        let done = started.and_then(|_| {
            let written = connection.write_copy(data);
            connection.end_copy().and_then(|done| written.map(|()| done))
        });
        match done {
            Ok(done) if done.affected() != Some(rows as u64) => {
                let message = b"a trigger dropped copied rows".to_vec();
                let miscount = pgbraid_pq::Diagnostic {
                    code: statement::MISCOUNT.into(),
                    message,
                    ..Default::default()
                };
                Err(Stop::Refused(failure::explain(self.db, &miscount, Some(subject))))
            }
            // COPY has no plan to guard. In binary it would read an `int4` as a `float4` without a word.
            Ok(_) => self.guard(table, Purpose::Apply(subject)),
            Err(error) => Err(self.stop(error, Purpose::Apply(subject))),
        }
    }

    fn stop(&self, error: pgbraid_pq::Error, purpose: Purpose<'job>) -> Stop {
        match (&error, purpose) {
            (pgbraid_pq::Error::Server(said), Purpose::Advance) if said.code == statement::MISCOUNT => {
                Stop::Broken(ownership::superseded())
            }
            (pgbraid_pq::Error::Server(said), Purpose::Apply(subject) | Purpose::Ask(subject)) => {
                Stop::Refused(failure::explain(self.db, said, Some(subject)))
            }
            (pgbraid_pq::Error::Server(said), Purpose::Witness) if said.code == statement::MISCOUNT => {
                Stop::Meddled
            }
            (pgbraid_pq::Error::Server(said), Purpose::Prepare) if !sqlstate::is_transient(&said.code) => {
                let problem = *self.db.refusal(said).context("cannot prepare it").problem;
                Stop::Refused(Box::new(Failure { is_unpreparable: true, problem, ..Failure::default() }))
            }
            (pgbraid_pq::Error::Server(said), Purpose::Advance)
                if said.code == sqlstate::LOCK_NOT_AVAILABLE =>
            {
                Stop::Refused(failure::explain(self.db, said, None))
            }
            (pgbraid_pq::Error::Server(said), Purpose::Commit) => {
                Stop::Refused(failure::explain(self.db, said, None))
            }
            _ => self.broken(error),
        }
    }

    /// Sends what is queued and waits for every answer.
    pub fn sync(&mut self) -> Result<(), Stop> {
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
                    if said.code == sqlstate::UNDEFINED_OBJECT => {}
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
