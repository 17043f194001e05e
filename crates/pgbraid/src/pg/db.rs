//! Connections with pinned settings, and queries that return Rust values.
//!
//! A database's own defaults can change how a value is written or read, or end a long statement,
//! so every connection overrides them. All connections speak the source's encoding.

use std::fmt;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};

use pgbraid_core::Problem;
use pgbraid_core::text::{Charset, join, literal};
use pgbraid_pq::{Connection, Diagnostic, Interrupt, Params, Rows, SplitConninfo};
use serde::de::DeserializeOwned;

use super::error::{Error, Kind, Result};
use super::sqlstate;

const OLDEST_SERVER: u32 = 140_000;

/// A link is taken for dead if a query that waits for nothing has no answer for this long.
pub const READ_TIMEOUT: Duration = Duration::from_secs(15);

/// How often a proxy is tested, in case it picks backends at random.
const PROBES: usize = 3;
/// A backend that outlives its client by this long is in a pool.
const BACKEND_EXIT: Duration = Duration::from_secs(3);

/// Connection options for which the user's own choice wins.
const DEFAULTS: [(&str, &str); 4] = [
    ("connect_timeout", "10"),
    ("keepalives_idle", "15"),
    ("keepalives_interval", "5"),
    ("keepalives_count", "3"),
];

/// With `pg_temp` last, no temporary table or type can stand in for a built-in one.
pub const SEARCH_PATH: &str = "pg_catalog, pg_temp";

/// The first is restored first after a table owner's code has run.
pub const PINNED: [(&str, &str); 24] = [
    ("search_path", SEARCH_PATH),
    ("DateStyle", "ISO, MDY"),
    ("IntervalStyle", "postgres"),
    ("TimeZone", "UTC"),
    ("extra_float_digits", "3"),
    ("bytea_output", "hex"),
    ("lc_monetary", "C"),
    ("xmloption", "content"),
    ("array_nulls", "on"),
    ("standard_conforming_strings", "on"),
    ("quote_all_identifiers", "off"),
    ("row_security", "off"),
    ("default_transaction_isolation", "read committed"),
    ("default_transaction_read_only", "off"),
    ("statement_timeout", "0"),
    ("lock_timeout", "0"),
    ("idle_in_transaction_session_timeout", "0"),
    ("idle_session_timeout", "0"),
    ("client_min_messages", "warning"),
    ("jit", "off"),
    // So that the server frees the locks and slots of a daemon whose machine has gone.
    ("tcp_keepalives_idle", "15"),
    ("tcp_keepalives_interval", "5"),
    ("tcp_keepalives_count", "3"),
    // As a synchronous standby of this cluster, pgbraid would otherwise wait for itself.
    ("synchronous_commit", "local"),
];

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Side {
    Source,
    Target,
}

impl Side {
    fn word(self) -> &'static str {
        if self == Self::Source { "source" } else { "target" }
    }
}

impl fmt::Display for Side {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.word())
    }
}

/// The connection options that list several servers.
type Hosts = Vec<(&'static str, String)>;

fn borrowed<'a>(options: &'a [(&'static str, String)]) -> Vec<(&'a str, &'a str)> {
    options.iter().map(|(keyword, value)| (*keyword, value.as_str())).collect()
}

/// Where to connect. It has no `Debug`, since the string may hold a password.
#[derive(Clone)]
pub struct Server {
    /// What messages call it, which is also its option.
    side: &'static str,
    conninfo: String,
    /// The client encoding; by default the server's own.
    encoding: Option<String>,
    /// A proxy on the way has been seen to give each client a backend of its own.
    keeps_sessions: Arc<AtomicBool>,
    /// They start with the server that answered last.
    hosts: Arc<Mutex<Hosts>>,
    /// Settings that replace those in [`PINNED`], once the two servers have agreed on them.
    formats: Arc<Mutex<Vec<(&'static str, String)>>>,
}

impl Server {
    pub fn new(side: Side, conninfo: String) -> Self {
        Self { side: side.word(), ..Self::node(conninfo) }
    }

    /// A node of a group, which is both a source and a target.
    pub fn node(conninfo: String) -> Self {
        let (keeps_sessions, hosts, formats) = Default::default();
        Self { side: "node", conninfo, encoding: None, keeps_sessions, hosts, formats }
    }

    /// Gives these settings to every later connection, from this value or a clone of it.
    pub fn use_formats(&self, formats: &[(&'static str, String)]) {
        *self.formats.lock().unwrap_or_else(PoisonError::into_inner) = formats.to_vec();
    }

    /// The same server, speaking the encoding of the database that `source` is connected to.
    pub fn speaking_as(&self, source: &Db) -> Self {
        Self { encoding: Some(source.connection.reported(c"server_encoding")), ..self.clone() }
    }

    /// The connection string with these options, for another program.
    pub fn for_program(&self, options: &[(&str, &str)]) -> SplitConninfo {
        SplitConninfo::new(&self.conninfo, &[&borrowed(&self.hosts())[..], options].concat())
    }

    /// Opens a connection whose `application_name` is `pgbraid <purpose>`.
    pub fn connect(&self, purpose: &str, interrupt: &Interrupt) -> Result<Db> {
        self.open(&[("application_name", &format!("pgbraid {purpose}")), ("replication", "false")], interrupt)
    }

    /// Opens a logical replication connection. It takes only statements without parameters.
    pub fn connect_for_replication(&self, application_name: &str, interrupt: &Interrupt) -> Result<Db> {
        self.open(&[("application_name", application_name), ("replication", "database")], interrupt)
    }

    fn hosts(&self) -> MutexGuard<'_, Hosts> {
        self.hosts.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Whether a proxy on the way keeps a backend for its next client. `db` is a connection to this server.
    pub fn reuses_backends(&self, db: &mut Db, interrupt: &Interrupt) -> Result<bool> {
        if db.pid == db.connection.backend_pid() {
            return Ok(false);
        }
        let (pid, closed) = (self.connect("probe", interrupt)?.pid.to_string(), Instant::now());
        while db.value("SELECT EXISTS (SELECT FROM pg_stat_get_activity($1::int))", &[&pid])? {
            if closed.elapsed() > BACKEND_EXIT {
                return Ok(true);
            }
            interrupt.sleep(Duration::from_millis(10))?;
        }
        Ok(false)
    }

    /// Of several hosts it takes the primary, unless the connection string says otherwise.
    ///
    /// The one that answered last is tried first, since one that is gone would delay every connection.
    fn dial(&self, overrides: &[(&str, &str)], interrupt: &Interrupt) -> Result<Connection> {
        let hosts = self.hosts().clone();
        let open = |more: &[(&str, &str)]| {
            let overrides = [&borrowed(&hosts)[..], overrides, more].concat();
            Connection::open(&self.conninfo, &DEFAULTS, &overrides, interrupt)
                .map_err(|error| connect_error(self.side, &error))
        };
        let mut connection = open(&[])?;
        if connection.reported(c"in_hot_standby") == "on"
            && !connection.hosts_from_here().is_empty()
            && connection.option("target_session_attrs") == "any"
        {
            connection = open(&[("target_session_attrs", "primary")])?;
        }
        *self.hosts() = connection.hosts_from_here();
        connection.set_timeout(READ_TIMEOUT);
        Ok(connection)
    }

    /// The backend's process id. It refuses a pooler that shares backends, before any setting could leak to other clients.
    fn own_backend(&self, connection: &mut Connection, interrupt: &Interrupt) -> Result<i32> {
        let ask = |connection: &mut Connection| -> Result<i32> {
            let rows = connection.execute("SELECT pg_catalog.pg_backend_pid()");
            let rows = rows.map_err(|error| connect_error(self.side, &error))?;
            Ok(String::from_utf8_lossy(rows.get(0, 0).unwrap_or_default()).parse().unwrap_or_default())
        };
        let pid = ask(connection)?;
        // Only a proxy gives its clients a number of its own.
        if pid == connection.backend_pid() || self.keeps_sessions.load(Ordering::Relaxed) {
            return Ok(pid);
        }
        let other =
            &mut self.dial(&[("application_name", "pgbraid probe"), ("replication", "false")], interrupt)?;
        let other_pid = ask(other)?;
        // Asking twice in a row exposes a pool that takes turns, and changing over one that reuses the last backend.
        let mut is_shared = other_pid == pid;
        for _ in 0..PROBES {
            is_shared = is_shared
                || [ask(other)?, ask(connection)?, ask(connection)?, ask(other)?]
                    != [other_pid, pid, pid, other_pid];
        }
        self.keeps_sessions.store(!is_shared, Ordering::Relaxed);
        if !is_shared {
            return Ok(pid);
        }
        let problem = Problem::new(format!(
            "--{} leads to a pooler that shares server sessions between clients",
            self.side
        ))
        .detail("pgbraid relies on session settings, prepared statements and advisory locks.")
        .hint("Connect to the server directly, or through a pool in session mode.");
        Err(Kind::Refused.because(problem))
    }

    fn open(&self, overrides: &[(&str, &str)], interrupt: &Interrupt) -> Result<Db> {
        let (side, mut connection) = (self.side, self.dial(overrides, interrupt)?);
        let pid = self.own_backend(&mut connection, interrupt)?;
        let version = connection.server_version();
        if version < OLDEST_SERVER {
            let problem = Problem::new(format!("the {side} runs PostgreSQL {}", version / 10_000));
            return Err(
                Kind::Refused.because(problem.hint("pgbraid needs PostgreSQL 14 or later on both sides."))
            );
        }
        let encoding = self.encoding.clone().unwrap_or_else(|| connection.reported(c"server_encoding"));
        let mut db = Db { connection, charset: Charset::named(&encoding), pid, side };
        let formats = self.formats.lock().unwrap_or_else(PoisonError::into_inner).clone();
        let mut settings = [&PINNED[..], &borrowed(&formats)].concat();
        settings.push(("client_encoding", &encoding));
        settings.extend((version >= 170_000).then_some(("transaction_timeout", "0")));
        db.set(&settings)?;
        db.connection.set_timeout(Duration::MAX);
        Ok(db)
    }
}

fn connect_error(side: &str, error: &pgbraid_pq::Error) -> Error {
    if matches!(error, pgbraid_pq::Error::Interrupted) {
        return Error::interrupted();
    }
    let text = error.to_string();
    let problem = Problem::new(format!("cannot connect to the {side}: {text}"))
        .hint(format!("Check --{side}, and that the server is running and lets this role in."));
    Error {
        code: Some(
            if is_rejection(&text) { sqlstate::CONNECTION_REJECTED } else { sqlstate::CONNECTION_FAILURE }
                .into(),
        ),
        ..Kind::Transient.because(problem)
    }
}

/// Whether a failure to connect is a refusal, and not an outage. libpq gives no SQLSTATE, so only its words tell.
fn is_rejection(text: &str) -> bool {
    const REFUSALS: [&str; 9] = [
        "FATAL",
        "fe_sendauth",
        "certificate",
        "private key",
        "SSL was required",
        "channel binding",
        "authentication method",
        "invalid ",
        "service file",
    ];
    const OUTAGES: [&str; 5] =
        ["the database system is", "too many", "connection slots", "max_wal_senders", "terminating"];
    // The names of hosts, roles and databases stand in double quotes, and may hold any of those words.
    let words: String = text.split('"').step_by(2).collect();
    let is_unknown_service = words.starts_with("definition of service");
    (is_unknown_service || REFUSALS.iter().any(|phrase| words.contains(phrase)))
        && !OUTAGES.iter().any(|phrase| words.contains(phrase))
}

const SEARCH_PATH_HINT: &str = "As under a built-in subscription, functions run without your search_path. \
    If one names that object without its schema, give it a path with ALTER FUNCTION … SET search_path.";

/// Whether a function has failed to find a table, a function or a type.
fn needs_search_path(diagnostic: &Diagnostic) -> bool {
    diagnostic.is_inside_function
        && matches!(
            diagnostic.code.as_str(),
            sqlstate::UNDEFINED_TABLE | sqlstate::UNDEFINED_FUNCTION | sqlstate::UNDEFINED_OBJECT
        )
}

/// A connection that takes and gives strings.
#[derive(Debug)]
pub struct Db {
    pub connection: Connection,
    pub charset: Charset,
    /// The process id of its backend.
    pub pid: i32,
    side: &'static str,
}

impl Db {
    pub fn version(&self) -> u32 {
        self.connection.server_version()
    }

    /// What messages call its server.
    pub fn side(&self) -> &'static str {
        self.side
    }

    /// The role whose privileges the session has.
    pub fn role(&mut self) -> Result<String> {
        self.value("SELECT current_user", &[])
    }

    /// Ends the session. Every later statement fails.
    pub fn hang_up(&mut self) {
        self.connection
            .socket()
            .map(|socket| rustix::net::shutdown(socket, rustix::net::Shutdown::Both))
            .ok();
    }

    /// Changes settings for the session.
    pub fn set(&mut self, settings: &[(&str, &str)]) -> Result<()> {
        let each = |(name, value): &(&str, &str)| {
            format!("pg_catalog.set_config('{name}', {}, false)", literal(value))
        };
        self.execute(&format!("SELECT {}", join(settings.iter().map(each)))).map(drop)
    }

    /// Runs statements without parameters.
    pub fn execute(&mut self, sql: &str) -> Result<Rows> {
        self.connection.execute(self.charset.encode(sql)).map_err(|error| self.error(error))
    }

    pub fn query(&mut self, sql: &str, values: &[&str]) -> Result<Rows> {
        if values.is_empty() {
            return self.execute(sql);
        }
        let mut params = Params::default();
        values.iter().for_each(|value| params.text(Some(&self.charset.encode(value))));
        self.connection.query(self.charset.encode(sql), &params).map_err(|error| self.error(error))
    }

    /// The rows of a query, each read into a struct by column name.
    pub fn rows<T: DeserializeOwned>(&mut self, sql: &str, values: &[&str]) -> Result<Vec<T>> {
        self.parsed(
            &format!("WITH answer AS ({sql}\n) SELECT pg_catalog.to_json(answer) FROM answer"),
            values,
        )
    }

    /// The first row of a query.
    pub fn row<T: DeserializeOwned>(&mut self, sql: &str, values: &[&str]) -> Result<Option<T>> {
        Ok(self.rows(sql, values)?.into_iter().next())
    }

    /// The values of a query that has one column.
    pub fn column<T: DeserializeOwned>(&mut self, sql: &str, values: &[&str]) -> Result<Vec<T>> {
        let sql = format!("WITH answer(value) AS ({sql}\n) SELECT pg_catalog.to_json(value) FROM answer");
        self.parsed(&sql, values)
    }

    /// The value of a query that has one column and one row.
    pub fn value<T: DeserializeOwned>(&mut self, sql: &str, values: &[&str]) -> Result<T> {
        self.column(sql, values)?.into_iter().next().ok_or_else(|| self.unexpected("no row"))
    }

    fn parsed<T: DeserializeOwned>(&mut self, sql: &str, values: &[&str]) -> Result<Vec<T>> {
        let rows = self.query(sql, values)?;
        let each = |row| serde_json::from_str(&self.charset.decode(rows.get(row, 0).unwrap_or(b"null")));
        (0..rows.len()).map(each).collect::<Result<_, _>>().map_err(|error| self.unexpected(error))
    }

    /// A value of a replication command's only row.
    pub fn field<T: std::str::FromStr>(&self, rows: &Rows, column: usize) -> Result<T> {
        let text = self.charset.decode(rows.get(0, column).unwrap_or_default());
        text.parse().map_err(|_| self.unexpected(format!("\"{text}\" in column {column}")))
    }

    /// Runs `work` in a transaction, which is rolled back if it fails.
    pub fn transaction<T>(&mut self, work: impl FnOnce(&mut Self) -> Result<T>) -> Result<T> {
        self.execute("BEGIN")?;
        match work(self) {
            Ok(value) => self.commit().map(|()| value),
            Err(error) => self.execute("ROLLBACK").and(Err(error.clone())).or(Err(error)),
        }
    }

    /// COMMIT of a failed transaction succeeds, with the tag ROLLBACK.
    pub fn commit(&mut self) -> Result<()> {
        match self.execute("COMMIT")?.tag() {
            b"COMMIT" => Ok(()),
            _ => Err(self.unexpected("a rollback for a commit")),
        }
    }

    pub fn unexpected(&self, what: impl fmt::Display) -> Error {
        Kind::Blocked.because(Problem::new(format!("the {} gave an unexpected answer: {what}", self.side)))
    }

    pub fn error(&self, error: pgbraid_pq::Error) -> Error {
        match error {
            pgbraid_pq::Error::Interrupted => Error::interrupted(),
            pgbraid_pq::Error::Connection(text) => Kind::Transient
                .because(Problem::new(format!("lost the connection to the {}: {text}", self.side))),
            pgbraid_pq::Error::Unreplicated => {
                Kind::Transient.because(Problem::new(format!("on the {}, {error}", self.side)))
            }
            pgbraid_pq::Error::Server(diagnostic) => self.refusal(&diagnostic),
        }
    }

    pub fn refusal(&self, diagnostic: &Diagnostic) -> Error {
        // The server quotes row data in its messages, so they are cut short.
        let text = |bytes: &[u8]| pgbraid_core::text::excerpt(&self.charset.decode(bytes));
        let problem = Problem::new(format!("the {} says: {}", self.side, text(&diagnostic.message)))
            .detail(text(&diagnostic.detail))
            .hint(if needs_search_path(diagnostic) {
                SEARCH_PATH_HINT.into()
            } else {
                text(&diagnostic.hint)
            });
        let kind = if sqlstate::is_transient(&diagnostic.code) { Kind::Transient } else { Kind::Blocked };
        Error { code: Some(diagnostic.code.as_str().into()), ..kind.because(problem) }
    }
}

/// An ordinary connection to each side.
pub struct Connections<'a> {
    pub source: &'a mut Db,
    pub target: &'a mut Db,
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn names_do_not_decide_whether_a_server_refuses_or_is_down() {
        for outage in [
            r#"connection to server at "postgres-service" (10.0.0.1), port 5432 failed: Connection refused"#,
            r#"could not translate host name "certificates.FATAL" to address: Name or service not known"#,
            r#"connection to server at "db", port 5432 failed: FATAL: sorry, too many clients already"#,
        ] {
            assert!(!is_rejection(outage), "{outage}");
        }
        for refusal in [
            r#"connection to server at "terminating", port 5432 failed: FATAL: role "too many" does not exist"#,
            r#"definition of service "shop" not found"#,
            r#"service file "/etc/pg_service.conf" not found"#,
        ] {
            assert!(is_rejection(refusal), "{refusal}");
        }
    }
}
