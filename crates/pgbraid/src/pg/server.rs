//! Opens connections: chooses the host, refuses unsuitable poolers and versions, and pins the session's settings.
//!
//! A database's own defaults can change how a value is written or read, or end a long statement,
//! so every connection overrides them. All connections use the source's encoding.

use std::fmt;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, Instant};

use parking_lot::{Mutex, MutexGuard};
use pgbraid_core::Problem;
use pgbraid_core::text::Charset;
use pgbraid_pq::{Connection, Interrupt, SplitConninfo};

use super::{Db, Error, Kind, Result, sqlstate, wait};
use crate::report::hints;

const OLDEST_SERVER: u32 = 140_000;

/// A connection counts as dead if a query that waits for no lock has had no answer for this long.
pub const READ_TIMEOUT: Duration = Duration::from_secs(15);

/// How many times a pooler is tested, in case it picks backends at random.
const POOLER_PROBES: usize = 3;
/// A backend that is still running this long after its client has disconnected is being kept by a pooler.
const BACKEND_EXIT_TIME: Duration = Duration::from_secs(3);

/// The user's connection string overrides these.
const DEFAULT_OPTIONS: [(&str, &str); 4] = [
    ("connect_timeout", "10"),
    ("keepalives_idle", "15"),
    ("keepalives_interval", "5"),
    ("keepalives_count", "3"),
];

/// With `pg_temp` last, a temporary table or type cannot hide a built-in one.
pub const SEARCH_PATH: &str = "pg_catalog, pg_temp";

/// Set in every session. `search_path` must stay first, because privilege/as_owner.sql restores it by that index.
pub const PINNED_SETTINGS: [(&str, &str); 25] = [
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
    // The event triggers of `--follow-schema` leave out pgbraid's own DDL, such as that of a fence.
    ("pgbraid.capture", "off"),
    // With keepalives, the server frees the locks and slots of a daemon whose machine has gone.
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
    /// The flag with which the user has named this side.
    pub fn flag(self) -> String {
        flag(self.word())
    }

    fn word(self) -> &'static str {
        if self == Self::Source { "source" } else { "target" }
    }
}

impl fmt::Display for Side {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.word())
    }
}

/// Connection options or settings, as names and values.
pub(super) type Options = Vec<(&'static str, String)>;

pub(super) fn borrowed<'a>(options: &'a [(&'static str, String)]) -> Vec<(&'a str, &'a str)> {
    options.iter().map(|(keyword, value)| (*keyword, value.as_str())).collect()
}

/// Where to connect. There is no `Debug`, because the connection string may hold a password.
#[derive(Clone)]
pub struct Server {
    /// The server's name in messages, which is also the name of its command-line option.
    side: &'static str,
    conninfo: String,
    /// The database to connect to in place of the connection string's.
    database: Option<String>,
    /// The client encoding; by default the server's own.
    encoding: Option<String>,
    /// A pooler in front of the server has been seen to give each client a backend of its own.
    keeps_sessions: Arc<AtomicBool>,
    /// The options that list several hosts, reordered to start with the host that answered last.
    hosts: Arc<Mutex<Options>>,
    /// Settings that replace those in [`PINNED_SETTINGS`], once the two servers have agreed on them.
    formats: Arc<Mutex<Options>>,
}

/// A database that does not exist, and a way to its server.
pub struct MissingDatabase {
    pub name: String,
    /// The same server, with another database.
    pub server: Server,
    pub db: Db,
}

impl Server {
    pub fn new(side: Side, conninfo: String) -> Self {
        Self { side: side.word(), ..Self::node(conninfo) }
    }

    /// A node of a group, which is both a source and a target.
    pub fn node(conninfo: String) -> Self {
        let (keeps_sessions, hosts, formats) = Default::default();
        Self { side: "node", conninfo, database: None, encoding: None, keeps_sessions, hosts, formats }
    }

    /// Gives these settings to every later connection, from this value or a clone of it.
    pub(super) fn use_formats(&self, formats: &[(&'static str, String)]) {
        *self.formats.lock() = formats.to_vec();
    }

    /// The same server, with the encoding of the `source` database as its client encoding.
    pub fn with_encoding_of(&self, source: &Db) -> Self {
        Self { encoding: Some(source.connection.reported(c"server_encoding")), ..self.clone() }
    }

    /// The same server, with another of its databases.
    pub fn in_database(&self, name: &str) -> Self {
        Self { database: Some(name.into()), encoding: None, ..self.clone() }
    }

    pub fn is_in_other_database(&self) -> bool {
        self.database.is_some()
    }

    /// The connection string with these options added, for a program such as pg_dump.
    pub fn for_program(&self, options: &[(&str, &str)]) -> SplitConninfo {
        SplitConninfo::new(&self.conninfo, &[&borrowed(&self.hosts())[..], options].concat())
    }

    /// Opens a connection whose `application_name` is `pgbraid <purpose>`.
    pub fn connect(&self, purpose: &str, interrupt: &Interrupt) -> Result<Db> {
        self.open(&[("application_name", &format!("pgbraid {purpose}")), ("replication", "false")], interrupt)
    }

    /// Like [`Self::connect`], but gives the inner error if the server lets the role in and lacks the database.
    pub fn connect_if_exists(
        &self,
        purpose: &str,
        interrupt: &Interrupt,
    ) -> Result<Result<Db, MissingDatabase>> {
        let (error, name) = match (self.connect(purpose, interrupt), pgbraid_pq::database_of(&self.conninfo))
        {
            (Err(error), Some(name)) if error.has_code(sqlstate::CONNECTION_REJECTED) => (error, name),
            (outcome, _) => return outcome.map(Ok),
        };
        // As for createdb, these are the databases that a server can be expected to have.
        for database in ["postgres", "template1"] {
            let server = self.in_database(database);
            if let Ok(mut db) = server.connect(purpose, interrupt) {
                return match db
                    .value("SELECT EXISTS (SELECT FROM pg_database WHERE datname = $1::name)", &[&name])?
                {
                    // It may have been created just now.
                    true => self.connect(purpose, interrupt).map(Ok),
                    false => Ok(Err(MissingDatabase { name, server, db })),
                };
            }
        }
        Err(error)
    }

    /// Opens a logical replication connection. It takes only statements without parameters.
    pub fn connect_for_replication(&self, application_name: &str, interrupt: &Interrupt) -> Result<Db> {
        self.open(&[("application_name", application_name), ("replication", "database")], interrupt)
    }

    fn hosts(&self) -> MutexGuard<'_, Options> {
        self.hosts.lock()
    }

    /// Whether a pooler keeps a backend for its next client. `db` is a connection to this server.
    pub fn reuses_backends(&self, db: &mut Db, interrupt: &Interrupt) -> Result<bool> {
        if db.pid == db.connection.backend_pid() {
            return Ok(false);
        }
        let (pid, closed) = (self.connect("probe", interrupt)?.pid.to_string(), Instant::now());
        wait::until(interrupt, Duration::from_millis(10), || {
            let is_alive: bool =
                db.value("SELECT EXISTS (SELECT FROM pg_stat_get_activity($1::int))", &[&pid])?;
            Ok((!is_alive || closed.elapsed() > BACKEND_EXIT_TIME).then_some(is_alive))
        })
    }

    /// Chooses the primary among several hosts, unless the connection string says otherwise. The host that answered
    /// last is tried first, because a host that is down would delay every connection.
    fn connect_to_host(&self, overrides: &[(&str, &str)], interrupt: &Interrupt) -> Result<Connection> {
        let hosts = self.hosts().clone();
        let open = |more: &[(&str, &str)]| {
            let database = self.database.as_deref().map(|name| ("dbname", name));
            let overrides = [&borrowed(&hosts)[..], overrides, more, database.as_slice()].concat();
            Connection::open(&self.conninfo, &DEFAULT_OPTIONS, &overrides, interrupt)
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

    /// Returns the backend's PID. Refuses a pooler that shares backends, before any setting can leak to other clients.
    fn require_own_backend(&self, connection: &mut Connection, interrupt: &Interrupt) -> Result<i32> {
        let ask = |connection: &mut Connection| -> Result<i32> {
            let rows = connection.execute("SELECT pg_catalog.pg_backend_pid()");
            let rows = rows.map_err(|error| connect_error(self.side, &error))?;
            Ok(String::from_utf8_lossy(rows.get(0, 0).unwrap_or_default()).parse().unwrap_or_default())
        };
        let pid = ask(connection)?;
        // A direct connection reports the backend's real PID at login. A pooler makes one up.
        if pid == connection.backend_pid() || self.keeps_sessions.load(Ordering::Relaxed) {
            return Ok(pid);
        }
        let other = &mut self
            .connect_to_host(&[("application_name", "pgbraid probe"), ("replication", "false")], interrupt)?;
        let other_pid = ask(other)?;
        // Asking one connection twice in a row detects a pooler that rotates its backends. Alternating between the
        // connections detects a pooler that reuses the last backend.
        let mut is_shared = other_pid == pid;
        for _ in 0..POOLER_PROBES {
            is_shared = is_shared
                || [ask(other)?, ask(connection)?, ask(connection)?, ask(other)?]
                    != [other_pid, pid, pid, other_pid];
        }
        self.keeps_sessions.store(!is_shared, Ordering::Relaxed);
        if !is_shared {
            return Ok(pid);
        }
        let side = self.side;
        let problem = Problem::new(format!(
            "{} leads to a pooler that shares server sessions between clients",
            flag(side)
        ))
        .detail("pgbraid relies on session settings, prepared statements and advisory locks.")
        .hint("Connect to the server directly, or through a pool in session mode.");
        Err(Kind::Refused.because(problem))
    }

    fn open(&self, overrides: &[(&str, &str)], interrupt: &Interrupt) -> Result<Db> {
        let (side, mut connection) = (self.side, self.connect_to_host(overrides, interrupt)?);
        let pid = self.require_own_backend(&mut connection, interrupt)?;
        let version = connection.server_version();
        if version < OLDEST_SERVER {
            let problem = Problem::new(format!("the {side} runs PostgreSQL {}", version / 10_000))
                .hint("pgbraid needs PostgreSQL 14 or later on both sides.");
            return Err(Kind::Refused.because(problem));
        }
        let encoding = self.encoding.clone().unwrap_or_else(|| connection.reported(c"server_encoding"));
        let mut db = Db { connection, charset: Charset::named(&encoding), pid, side };
        let formats = self.formats.lock().clone();
        let mut settings = [&PINNED_SETTINGS[..], &borrowed(&formats)].concat();
        settings.push(("client_encoding", &encoding));
        if version >= 170_000 {
            settings.push(("transaction_timeout", "0"));
        }
        db.set(&settings)?;
        db.connection.set_timeout(Duration::MAX);
        Ok(db)
    }
}

fn flag(side: &str) -> String {
    match side {
        "source" if hints::is_reversed() => "--target".into(),
        "target" if hints::is_reversed() => "--source".into(),
        _ => format!("--{side}"),
    }
}

fn connect_error(side: &str, error: &pgbraid_pq::Error) -> Error {
    if matches!(error, pgbraid_pq::Error::Interrupted) {
        return Error::interrupted();
    }
    let text = error.to_string();
    let problem = Problem::new(format!("cannot connect to the {side}: {text}"))
        .hint(format!("Check {}, and that the server is running and lets this role in.", flag(side)));
    let code = if is_rejection(&text) { sqlstate::CONNECTION_REJECTED } else { sqlstate::CONNECTION_FAILURE };
    Kind::Transient.because(problem).with_code(code)
}

/// Tells a rejected login from an outage. libpq gives no SQLSTATE for either, so the message text decides.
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
    // Skip the names of hosts, roles and databases, which are in double quotes and may contain any of the phrases.
    let words: String = text.split('"').step_by(2).collect();
    let is_unknown_service = words.starts_with("definition of service");
    (is_unknown_service || REFUSALS.iter().any(|phrase| words.contains(phrase)))
        && !OUTAGES.iter().any(|phrase| words.contains(phrase))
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
