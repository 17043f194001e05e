//! Runs queries on an open connection, and turns their results and errors into Rust values.

use std::fmt;

use pgbraid_core::Problem;
use pgbraid_core::text::{Charset, array, excerpt, join, literal};
use pgbraid_pq::{Connection, Diagnostic, Params, Rows};
use serde::de::DeserializeOwned;

use super::{Error, Kind, Result, sqlstate};

pub const SEARCH_PATH_HINT: &str = "Functions run without your search_path, as they do under a built-in subscription. If a function \
     names that object without its schema, give the function a path with ALTER FUNCTION … SET \
     search_path.";

/// A connection that converts between Rust strings and the client encoding.
#[derive(Debug)]
pub struct Db {
    pub connection: Connection,
    pub charset: Charset,
    /// The backend's real PID, also behind a pooler.
    pub pid: i32,
    pub(super) side: &'static str,
}

impl Db {
    pub fn version(&self) -> u32 {
        self.connection.server_version()
    }

    /// The server's name in messages: source, target or node.
    pub fn side(&self) -> &'static str {
        self.side
    }

    /// Where the server is, for a message.
    pub fn address(&self) -> String {
        let [host, port] = ["host", "port"].map(|keyword| self.connection.option(keyword));
        let host =
            Some(host).filter(|it| !it.is_empty()).unwrap_or_else(|| self.connection.option("hostaddr"));
        format!("{}, port {port}", if host.is_empty() { "this machine" } else { &host })
    }

    pub fn role(&mut self) -> Result<String> {
        self.value("SELECT current_user", &[])
    }

    /// Ends the session. Every later statement fails.
    pub fn disconnect(&mut self) {
        if let Ok(socket) = self.connection.socket() {
            rustix::net::shutdown(socket, rustix::net::Shutdown::Both).ok();
        }
    }

    /// Changes settings for the session.
    pub fn set(&mut self, settings: &[(&str, &str)]) -> Result<()> {
        let each = |(name, value): &(&str, &str)| {
            format!("pg_catalog.set_config('{name}', {}, false)", literal(value))
        };
        self.execute(&format!("SELECT {}", join(settings.iter().map(each)))).map(drop)
    }

    /// Runs `work` under other settings, where `None` stands for the default. Call it in a transaction.
    pub fn with_settings<T, E: From<Error>>(
        &mut self,
        settings: &[(&str, Option<&str>)],
        work: impl FnOnce(&mut Self) -> Result<T, E>,
    ) -> Result<T, E> {
        self.keeping_settings(&settings.iter().map(|(name, _)| *name).collect::<Vec<_>>(), |db| {
            db.set_locally(settings.iter().copied())?;
            work(db)
        })
    }

    /// Runs `work`, and then gives these settings the values that they had. Call it in a transaction.
    pub fn keeping_settings<T, E: From<Error>>(
        &mut self,
        names: &[&str],
        work: impl FnOnce(&mut Self) -> Result<T, E>,
    ) -> Result<T, E> {
        let before: Vec<String> =
            self.column("SELECT current_setting(unnest($1::text[]))", &[&array(names)])?;
        let value = work(self)?;
        self.set_locally(names.iter().copied().zip(before.iter().map(|it| Some(&**it))))?;
        Ok(value)
    }

    fn set_locally<'a>(&mut self, settings: impl Iterator<Item = (&'a str, Option<&'a str>)>) -> Result<()> {
        let each = |(name, value): (&str, Option<&str>)| {
            format!(
                "pg_catalog.set_config({}, {}, true)",
                literal(name),
                value.map_or("NULL".into(), literal)
            )
        };
        self.execute(&format!("SELECT {}", join(settings.map(each)))).map(drop)
    }

    /// Runs `work` in a savepoint. If the server refuses it, rolls back and returns the refusal as the inner error.
    pub fn attempt<T>(&mut self, work: impl FnOnce(&mut Self) -> Result<T>) -> Result<Result<T>> {
        self.execute("SAVEPOINT step")?;
        match work(self) {
            Ok(value) => self.execute("RELEASE step").map(|_| Ok(value)),
            Err(error) if error.kind == Kind::Blocked => {
                self.execute("ROLLBACK TO step; RELEASE step").map(|_| Err(error))
            }
            Err(error) => Err(error),
        }
    }

    /// Runs statements without parameters.
    pub fn execute(&mut self, sql: &str) -> Result<Rows> {
        self.connection.execute(self.charset.encode(sql)).map_err(|error| self.error(error))
    }

    /// Like [`Self::execute`], but fails where the server only warns that it has not granted or revoked something.
    pub fn execute_grants(&mut self, sql: &str) -> Result<()> {
        if sql.is_empty() {
            return Ok(());
        }
        self.connection.take_notices();
        self.execute(sql)?;
        let codes = [sqlstate::PRIVILEGE_NOT_REVOKED, sqlstate::PRIVILEGE_NOT_GRANTED];
        let warning = self.connection.take_notices().into_iter().find(|it| codes.contains(&it.code.as_str()));
        warning.map_or(Ok(()), |warning| Err(self.server_error(&warning)))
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
        let sql = format!("WITH answer AS ({sql}\n) SELECT pg_catalog.to_json(answer) FROM answer");
        self.query_json(&sql, values)
    }

    pub fn row<T: DeserializeOwned>(&mut self, sql: &str, values: &[&str]) -> Result<Option<T>> {
        Ok(self.rows(sql, values)?.into_iter().next())
    }

    /// The values of a query that has one column.
    pub fn column<T: DeserializeOwned>(&mut self, sql: &str, values: &[&str]) -> Result<Vec<T>> {
        let sql = format!("WITH answer(value) AS ({sql}\n) SELECT pg_catalog.to_json(value) FROM answer");
        self.query_json(&sql, values)
    }

    /// The value of a query that has one column and one row.
    pub fn value<T: DeserializeOwned>(&mut self, sql: &str, values: &[&str]) -> Result<T> {
        self.column(sql, values)?.into_iter().next().ok_or_else(|| self.unexpected("no row"))
    }

    /// The values of a statement whose only column is JSON.
    pub fn query_json<T: DeserializeOwned>(&mut self, sql: &str, values: &[&str]) -> Result<Vec<T>> {
        let rows = self.query(sql, values)?;
        let each = |row| serde_json::from_str(&self.charset.decode(rows.get(row, 0).unwrap_or(b"null")));
        (0..rows.len()).map(each).collect::<Result<_, _>>().map_err(|error| self.unexpected(error))
    }

    /// One column of a replication command's only row.
    pub fn field<T: std::str::FromStr>(&self, rows: &Rows, column: usize) -> Result<T> {
        let text = self.charset.decode(rows.get(0, column).unwrap_or_default());
        text.parse().map_err(|_| self.unexpected(format!("\"{text}\" in column {column}")))
    }

    /// Runs `work` in a transaction, which is rolled back if it fails.
    pub fn transaction<T>(&mut self, work: impl FnOnce(&mut Self) -> Result<T>) -> Result<T> {
        self.execute("BEGIN")?;
        let value = work(self).inspect_err(|_| drop(self.execute("ROLLBACK")))?;
        self.commit().map(|()| value)
    }

    /// Checks the command tag, because COMMIT of a failed transaction succeeds with the tag ROLLBACK.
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
            pgbraid_pq::Error::Server(diagnostic) => self.server_error(&diagnostic),
        }
    }

    pub fn server_error(&self, diagnostic: &Diagnostic) -> Error {
        // The server quotes row data in its messages, so they are cut short.
        let text = |bytes: &[u8]| excerpt(&self.charset.decode(bytes));
        let undefined = [sqlstate::UNDEFINED_TABLE, sqlstate::UNDEFINED_FUNCTION, sqlstate::UNDEFINED_OBJECT];
        let needs_search_path =
            diagnostic.is_inside_function && undefined.contains(&diagnostic.code.as_str());
        let hint = if needs_search_path { SEARCH_PATH_HINT.into() } else { text(&diagnostic.hint) };
        let problem = Problem::new(format!("the {} says: {}", self.side, text(&diagnostic.message)))
            .detail(text(&diagnostic.detail))
            .hint(hint);
        let kind = if sqlstate::is_transient(&diagnostic.code) { Kind::Transient } else { Kind::Blocked };
        kind.because(problem).with_code(&diagnostic.code)
    }
}

/// An ordinary connection to each side.
pub struct Connections<'a> {
    pub source: &'a mut Db,
    pub target: &'a mut Db,
}
