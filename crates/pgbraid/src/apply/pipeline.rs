//! Sends one job's statements with as few round trips as possible, and checks every answer.

use std::ffi::CString;

use hashbrown::{HashMap, HashSet};
use pgbraid_core::apply::Failure;
use pgbraid_core::protocol::Format;
use pgbraid_core::relation::{Access, Role, Table};
use pgbraid_core::statement::cache::{Admission, CacheBudget, Need};
use pgbraid_core::statement::{
    self, AFTER_OWNER, Command, ConflictQuery, Shape, Statement, Subject, Value, text_array,
};
use pgbraid_core::text::literal;
use pgbraid_pq::{Diagnostic, Params, Reply, Rows};

use super::failure;
use crate::pg::{Db, Error, sqlstate};
use crate::privilege;
use crate::state::ownership;

/// Statements queued before waiting for the socket to take them, which bounds libpq's buffer.
const FLUSH_EVERY: usize = 64;
/// A statement with this many bytes of parameters is flushed at once, for the same reason.
const FLUSH_BYTES: usize = 64 * 1024;

/// Why a job ended early.
pub enum JobError {
    /// The target refused a statement. The connection is usable.
    Refused(Box<Failure>),
    /// Someone else has finished a prepared transaction on the target, with another outcome than the source's.
    FinishedExternally,
    /// The stream must end.
    Broken(Error),
}

#[derive(Debug, Clone, PartialEq, Eq, Hash)]
pub enum StatementKey {
    Shaped(u32, Shape),
    Guard(u32),
    ReadAhead(u32),
    PagesRead(u32),
    Check(u32, usize),
    /// Runs a statement as the role with this OID.
    AsOwner(u32),
    ConflictQuery(u32, ConflictQuery),
    Fixed(&'static str),
}

impl StatementKey {
    /// The binding that the statement is for. The other statements are few, and are always cached.
    fn table(&self) -> Option<u32> {
        match *self {
            Self::Shaped(id, _)
            | Self::Guard(id)
            | Self::ReadAhead(id)
            | Self::PagesRead(id)
            | Self::Check(id, _)
            | Self::ConflictQuery(id, _) => Some(id),
            Self::AsOwner(_) | Self::Fixed(_) => None,
        }
    }
}

/// Why a statement was sent, which decides what its result or its error means.
#[derive(Clone, Copy)]
pub enum Purpose<'job> {
    Apply(Subject<'job>),
    /// A query whose rows decide what is applied next.
    Ask(Subject<'job>),
    /// A statement such as BEGIN, whose failure ends the stream.
    Control,
    /// A statement that checks the stream's epoch, such as the compare-and-set of the progress row. If it returns a
    /// row, that is the new ctid of the progress row.
    Advance,
    /// COMMIT, or the firing of deferred triggers. A trigger can still reject the changes here.
    Commit,
    /// PREPARE TRANSACTION.
    Prepare,
    /// COMMIT or ROLLBACK PREPARED, whose transaction may be gone already. It must be the last statement before a sync.
    FinishPrepared,
    /// The check that a prepared transaction has ended as on the source.
    CheckOutcome,
}

/// What a writer's server session keeps from one job to the next: the statement cache, and the functions for owners.
#[derive(Default)]
pub struct SessionState {
    statements: HashMap<StatementKey, CString>,
    budget: CacheBudget,
    last_number: u64,
    schema_version: u64,
    /// The roles whose functions (see privilege/as_owner.sql) the session has created and committed.
    enabled_roles: HashSet<u32>,
    pub transaction: TransactionState,
}

/// What the open transaction has done.
#[derive(Default)]
pub struct TransactionState {
    /// The tables, by `Table::id`, whose partitions are locked.
    locked: HashSet<u32>,
    /// The roles whose functions the transaction has created. A rollback drops those again.
    enabled_roles: HashSet<u32>,
    /// The owner as whom the last statement ran. That owner's code may have deferred triggers.
    pub owner: Option<Role>,
}

impl SessionState {
    pub fn committed(&mut self) {
        self.enabled_roles.extend(std::mem::take(&mut self.transaction).enabled_roles);
    }

    /// Returns whether to run DEALLOCATE ALL too, because an owner's code may have replaced statements before it
    /// failed.
    pub fn rolled_back(&mut self) -> bool {
        let ran_as_owner = std::mem::take(&mut self.transaction).owner.is_some();
        if ran_as_owner {
            self.statements.clear();
            self.budget.empty();
        }
        ran_as_owner
    }
}

pub struct Pipeline<'db, 'job> {
    db: &'db mut Db,
    session: &'db mut SessionState,
    /// The requests that await an answer. A request with a key is the Parse message for that statement.
    sent: Vec<(Purpose<'job>, Option<StatementKey>)>,
    /// The number of conflicts and skipped changes that the answers so far have recorded.
    pub recorded: usize,
    pub progress_ctid: Option<String>,
    /// Whether a [`Purpose::FinishPrepared`] has found its transaction gone.
    pub was_finished_before: bool,
    /// Whether the pipeline is sent by the leader, which must not wait for the socket.
    pub is_inline: bool,
    answer: Vec<i32>,
}

/// A pipeline that was sent whole, and whose answers are read as they come. Only its success matters: if it fails, its
/// job is run again in the usual way, which explains the failure.
pub struct InFlight {
    /// For each request that awaits an answer, whether it is a [`Purpose::Advance`], and the key that it parses.
    sent: std::vec::IntoIter<(bool, Option<StatementKey>)>,
    pub has_failed: bool,
    pub progress_ctid: Option<String>,
}

impl InFlight {
    /// Reads the answers that have arrived, and returns whether that was all.
    pub fn poll(&mut self, db: &mut Db, session: &mut SessionState) -> Result<bool, Error> {
        let has_ended = db.connection.try_end_pipeline(|reply| match (reply, self.sent.next()) {
            (Reply::Done(rows), Some((true, None))) => self.progress_ctid = ctid_in(&rows),
            (Reply::Done(rows), _) => self.has_failed |= rows.tag() == b"ROLLBACK",
            (_, request) => {
                self.has_failed = true;
                request.and_then(|(_, key)| session.statements.remove(&key?));
            }
        });
        has_ended.map_err(|error| db.error(error))
    }
}

fn ctid_in(rows: &Rows) -> Option<String> {
    (!rows.is_empty()).then(|| String::from_utf8_lossy(rows.get(0, 0).unwrap_or_default()).into_owned())
}

impl<'db, 'job> Pipeline<'db, 'job> {
    pub fn new(db: &'db mut Db, session: &'db mut SessionState) -> Self {
        Self {
            db,
            session,
            sent: Vec::new(),
            recorded: 0,
            progress_ctid: None,
            was_finished_before: false,
            is_inline: false,
            answer: Vec::new(),
        }
    }

    fn broken(&self, error: pgbraid_pq::Error) -> JobError {
        JobError::Broken(self.db.error(error))
    }

    fn track(
        &mut self,
        sent: Result<(), pgbraid_pq::Error>,
        purpose: Purpose<'job>,
        key: Option<StatementKey>,
    ) -> Result<(), JobError> {
        self.sent.push((purpose, key));
        let is_due = !self.is_inline && self.sent.len().is_multiple_of(FLUSH_EVERY);
        sent.and_then(|()| if is_due { self.db.connection.flush() } else { Ok(()) })
            .map_err(|error| self.broken(error))
    }

    fn open(&mut self) -> Result<(), JobError> {
        if self.sent.is_empty() {
            self.db.connection.begin_pipeline().map_err(|error| self.broken(error))?;
        }
        Ok(())
    }

    /// Queues a statement that is not worth caching.
    pub fn plain(&mut self, sql: &str, purpose: Purpose<'job>) -> Result<(), JobError> {
        self.open()?;
        let sent = self.db.connection.send_query(self.db.charset.encode(sql), &Params::default());
        self.track(sent, purpose, None)
    }

    /// Queues a statement from the cache. `sql` is called only if the cache lacks the statement.
    pub fn cached(
        &mut self,
        key: &StatementKey,
        sql: impl FnOnce() -> String,
        values: Vec<Value<'_>>,
        purpose: Purpose<'job>,
    ) -> Result<(), JobError> {
        let unprepared = self.prepare(key, sql, false, purpose)?;
        self.open()?;
        let mut params = Params::default();
        let size: usize = values.iter().flat_map(|value| &value.bytes).map(|bytes| bytes.len()).sum();
        for Value { format, bytes } in &values {
            match format {
                Format::Binary => params.binary(bytes.as_deref()),
                Format::Text => params.text(bytes.as_deref()),
            }
        }
        let sent = match unprepared {
            None => self.db.connection.send_prepared(&self.session.statements[key], &params),
            Some(sql) => self.db.connection.send_query(self.db.charset.encode(&sql), &params),
        };
        let sent = sent.and_then(|()| if size >= FLUSH_BYTES { self.db.connection.flush() } else { Ok(()) });
        self.track(sent, purpose, None)
    }

    /// Queues a constant statement, such as BEGIN.
    pub fn command(&mut self, sql: &'static str, purpose: Purpose<'job>) -> Result<(), JobError> {
        self.cached(&StatementKey::Fixed(sql), || sql.into(), Vec::new(), purpose)
    }

    /// Makes sure that the cache has the statement. If it has no room, returns the statement's text instead.
    fn prepare(
        &mut self,
        key: &StatementKey,
        sql: impl FnOnce() -> String,
        is_required: bool,
        purpose: Purpose<'job>,
    ) -> Result<Option<String>, JobError> {
        if self.session.statements.contains_key(key) {
            return Ok(None);
        }
        let need = match key {
            _ if is_required => Need::Required,
            StatementKey::Shaped(_, Shape { many: false, .. }) => Need::Low,
            _ => Need::High,
        };
        let sql = sql();
        match key.table().map(|table| self.session.budget.admit(table, &sql, need)) {
            Some(Admission::RunUnprepared) => return Ok(Some(sql)),
            Some(Admission::PrepareAfterEmptying) => {
                self.session.statements.clear();
                self.plain("DEALLOCATE ALL", Purpose::Control)?;
            }
            Some(Admission::Prepare) | None => {}
        }
        self.parse(key, &sql, purpose).map(|()| None)
    }

    fn parse(&mut self, key: &StatementKey, sql: &str, purpose: Purpose<'job>) -> Result<(), JobError> {
        self.open()?;
        self.session.last_number += 1;
        let name = CString::new(format!("s{}", self.session.last_number)).expect("digits are not zero bytes");
        let sent = self.db.connection.send_prepare(&name, self.db.charset.encode(sql));
        self.session.statements.insert(key.clone(), name);
        self.track(sent, purpose, Some(key.clone()))
    }

    pub fn apply(&mut self, statement: Statement<'_>, subject: Subject<'job>) -> Result<(), JobError> {
        let purpose = Purpose::Apply(subject);
        match statement {
            Statement::Plain(Command { sql, role: None }) => self.plain(&sql, purpose),
            Statement::Plain(Command { sql, role: Some(role) }) => {
                self.act_as(&role, purpose)?;
                self.plain(&format!("SELECT FROM {}", role.call(&literal(&sql), "NULL", false)), purpose)
            }
            Statement::Ddl(_) => unreachable!("the writer runs DDL itself"),
            Statement::Skipped(texts) => {
                let values = texts.map(|text| Value {
                    format: Format::Text,
                    bytes: Some(self.db.charset.encode(&text).into()),
                });
                let sql = || statement::RECORD_SKIPPED.into();
                self.cached(&StatementKey::Fixed("skipped"), sql, values.into(), purpose)
            }
            Statement::AwaitClock(time) => self.cached(
                &StatementKey::Fixed("await clock"),
                || statement::AWAIT_CLOCK.into(),
                vec![time],
                purpose,
            ),
            Statement::Check { table, column, values } => {
                let sql = || statement::value_check(table, column, "unnest($1::text[])");
                self.cached(&StatementKey::Check(table.id, column), sql, vec![values], purpose)
            }
            Statement::Copy { table, data, rows } => self.copy(table, &data, rows, subject),
            Statement::ConflictQuery { table, query, values, answer } => {
                self.enter(table, purpose)?;
                let purpose = if answer.is_some() { Purpose::Ask(subject) } else { purpose };
                let key = StatementKey::ConflictQuery(table.id, query);
                self.cached(&key, || query.sql(table), values, purpose)?;
                if let Some(answer) = answer {
                    self.sync()?;
                    *answer = self.take_answer();
                }
                Ok(())
            }
            Statement::Shaped { table, shape, values } => {
                let key = StatementKey::Shaped(table.id, shape.clone());
                self.enter(table, purpose)?;
                let Some(role) = table.access.role() else {
                    return self.cached(&key, || statement::statement(table, &shape), values, purpose);
                };
                self.prepare(&key, || statement::statement(table, &shape), true, purpose)?;
                let name = self.session.statements[&key].to_string_lossy();
                let arguments = vec![Value::text(format!("EXECUTE {name}")), text_array(&values)];
                let call = || format!("SELECT {AFTER_OWNER} FROM {} r", role.call("$1", "$2", true));
                self.cached(&StatementKey::AsOwner(role.oid), call, arguments, purpose)?;
                self.guard(table, purpose)
            }
        }
    }

    /// Queues what has to come before a statement on the table.
    fn enter(&mut self, table: &Table, purpose: Purpose<'job>) -> Result<(), JobError> {
        match &table.access {
            Access::AsOwner(role) => self.act_as(role, purpose),
            // An insert would lock a partition only when it routes a row there, which is after the guard has run.
            Access::Guarded if table.partitioned && self.session.transaction.locked.insert(table.id) => {
                self.plain(&statement::lock(table), purpose)
            }
            _ => Ok(()),
        }
    }

    fn guard(&mut self, table: &Table, purpose: Purpose<'job>) -> Result<(), JobError> {
        self.cached(&StatementKey::Guard(table.id), || statement::guard(table), Vec::new(), purpose)
    }

    /// Creates the roles' functions outside the transaction, since PREPARE TRANSACTION refuses temporary objects.
    pub fn enable_before_begin<'r>(&mut self, roles: impl Iterator<Item = &'r Role>) -> Result<(), JobError> {
        for role in roles {
            if !self.session.enabled_roles.contains(&role.oid) {
                self.plain(&privilege::create_functions_sql(role), Purpose::Control)?;
                self.sync()?;
                self.session.enabled_roles.insert(role.oid);
            }
        }
        Ok(())
    }

    fn act_as(&mut self, role: &Role, purpose: Purpose<'job>) -> Result<(), JobError> {
        let SessionState { enabled_roles, transaction, .. } = &mut *self.session;
        if transaction.owner.as_ref() == Some(role) {
            return Ok(());
        }
        if !enabled_roles.contains(&role.oid) && transaction.enabled_roles.insert(role.oid) {
            self.plain(&privilege::create_functions_sql(role), purpose)?;
        }
        self.fire_deferred_triggers()?;
        self.session.transaction.owner = Some(role.clone());
        Ok(())
    }

    /// Fires the deferred triggers as the owner whose code may have queued them. Call it before COMMIT.
    pub fn fire_deferred_triggers(&mut self) -> Result<(), JobError> {
        let Some(owner) = &self.session.transaction.owner else { return Ok(()) };
        self.plain(&owner.fire_deferred_triggers(), Purpose::Commit)
    }

    /// Waits for every answer, and lends out the connection. No owner's deferred trigger is left in its transaction.
    pub fn connection(&mut self) -> Result<&mut Db, JobError> {
        self.fire_deferred_triggers()?;
        self.sync().map(|()| &mut *self.db)
    }

    /// Drops the prepared statements if DDL has committed since they were made, because no binding uses them any more.
    pub fn follow_schema_version(&mut self, version: u64) -> Result<(), JobError> {
        if std::mem::replace(&mut self.session.schema_version, version) == version {
            return Ok(());
        }
        self.session.statements.clear();
        self.session.budget = CacheBudget::default();
        self.plain("DEALLOCATE ALL", Purpose::Control)
    }

    /// A rollback to a savepoint gives up the locks that were taken after it.
    pub fn forget_locks(&mut self) {
        self.session.transaction.locked.clear();
    }

    /// COPY cannot be pipelined, so everything before it is answered first.
    fn copy(
        &mut self,
        table: &Table,
        data: &[u8],
        rows: usize,
        subject: Subject<'job>,
    ) -> Result<(), JobError> {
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
                let miscount = Diagnostic { code: statement::MISCOUNT.into(), message, ..Default::default() };
                Err(JobError::Refused(failure::explain(self.db, &miscount, Some(subject))))
            }
            // COPY has no plan that could check the table, and binary COPY would silently read an `int4` as a `float4`.
            Ok(_) => self.guard(table, Purpose::Apply(subject)),
            Err(error) => Err(self.classify(error, Purpose::Apply(subject))),
        }
    }

    fn classify(&self, error: pgbraid_pq::Error, purpose: Purpose<'job>) -> JobError {
        let pgbraid_pq::Error::Server(diagnostic) = &error else { return self.broken(error) };
        let refused = |subject| JobError::Refused(failure::explain(self.db, diagnostic, subject));
        match (purpose, diagnostic.code.as_str()) {
            (Purpose::Apply(subject) | Purpose::Ask(subject), _) => refused(Some(subject)),
            (Purpose::Commit, _) | (Purpose::Advance, sqlstate::LOCK_NOT_AVAILABLE) => refused(None),
            (Purpose::Advance, statement::MISCOUNT) => JobError::Broken(
                ownership::superseded().map(|it| it.detail("Another daemon has taken over, or a command such as VACUUM FULL has moved the progress row.")),
            ),
            (Purpose::CheckOutcome, statement::MISCOUNT) => JobError::FinishedExternally,
            (Purpose::Prepare, code) if !sqlstate::is_transient(code) => {
                let problem = *self.db.server_error(diagnostic).context("cannot prepare it").problem;
                JobError::Refused(Box::new(Failure { is_unpreparable: true, problem, ..Failure::default() }))
            }
            _ => self.broken(error),
        }
    }

    /// Takes the numbers that the queries sent as [`Purpose::Ask`] have returned.
    pub fn take_answer(&mut self) -> Vec<i32> {
        std::mem::take(&mut self.answer)
    }

    /// Sends what is queued, and does not wait.
    pub fn send_off(self) -> Result<InFlight, JobError> {
        self.db.connection.send_sync().map_err(|error| self.broken(error))?;
        let sent: Vec<_> =
            self.sent.into_iter().map(|(purpose, key)| (matches!(purpose, Purpose::Advance), key)).collect();
        Ok(InFlight { sent: sent.into_iter(), has_failed: false, progress_ctid: None })
    }

    /// Sends what is queued and waits for every answer.
    pub fn sync(&mut self) -> Result<(), JobError> {
        if self.sent.is_empty() {
            return Ok(());
        }
        let mut sent = std::mem::take(&mut self.sent).into_iter();
        let (mut failed, mut is_rolled_back) = (None, false);
        let ended = self.db.connection.end_pipeline(|reply| {
            // Without BEGIN, the commit comes after the last statement, and has a reply only if it fails.
            let (purpose, key) = sent.next().unwrap_or((Purpose::Commit, None));
            match (reply, purpose) {
                (Reply::Done(rows), Purpose::Apply(_)) => return self.recorded += rows.len(),
                (Reply::Done(rows), Purpose::Ask(_)) => {
                    let number = |row| str::from_utf8(rows.get(row, 0)?).ok()?.parse::<i32>().ok();
                    return self.answer.extend((0..rows.len()).filter_map(number));
                }
                (Reply::Done(rows), Purpose::Commit | Purpose::Prepare) => {
                    return is_rolled_back |= rows.tag() == b"ROLLBACK";
                }
                (Reply::Done(rows), Purpose::Advance) if !rows.is_empty() => {
                    return self.progress_ctid = ctid_in(&rows);
                }
                (Reply::Done(_), _) => return,
                (Reply::Failed(pgbraid_pq::Error::Server(diagnostic)), Purpose::FinishPrepared)
                    if diagnostic.code == sqlstate::UNDEFINED_OBJECT =>
                {
                    self.was_finished_before = true
                }
                (Reply::Failed(error), _) => failed = Some((error, purpose)),
                (Reply::Skipped, _) => {}
            }
            if let Some(key) = key {
                self.session.statements.remove(&key);
            }
        });
        ended.map_err(|error| self.broken(error))?;
        match failed {
            Some((error, purpose)) => Err(self.classify(error, purpose)),
            None if is_rolled_back => Err(JobError::Broken(self.db.unexpected("a rollback for a commit"))),
            None => Ok(()),
        }
    }
}
