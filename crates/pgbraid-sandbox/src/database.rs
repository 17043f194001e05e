//! A database of a throwaway server, and a session in it.

use std::io::Write;
use std::process::{Command, Stdio};
use std::str::FromStr;

use parking_lot::Mutex;
use pgbraid_pq::{Connection, Interrupt};

use crate::{Error, Installation, Result};

/// Tests give databases odd defaults, which our own sessions must not inherit.
const SESSION: &str = "-cDateStyle=ISO,MDY -cIntervalStyle=postgres -cextra_float_digits=3 -cTimeZone=UTC \
    -cbytea_output=hex -csearch_path=public -cxmloption=content -carray_nulls=on -cclient_min_messages=warning \
    -cdefault_transaction_isolation=read\\ committed -cdefault_transaction_read_only=off -cstatement_timeout=0";

/// A clone is another session in the same database.
#[derive(Debug)]
pub struct Database {
    pub installation: Installation,
    pub name: String,
    ports: Vec<u16>,
    role: String,
    password: String,
    session: Mutex<Option<Connection>>,
}

impl Clone for Database {
    fn clone(&self) -> Self {
        Self {
            role: self.role.clone(),
            ..Self::new(&self.installation, &self.ports, &self.name, &self.password)
        }
    }
}

impl Database {
    /// The database, as the superuser.
    pub(crate) fn new(installation: &Installation, ports: &[u16], name: &str, password: &str) -> Self {
        let [name, role, password] = [name, "postgres", password].map(String::from);
        let (installation, ports) = (installation.clone(), ports.into());
        Self { installation, name, ports, role, password, session: Mutex::new(None) }
    }

    /// The same database as another role.
    pub fn login_as(&self, role: &str, password: &str) -> Self {
        Self { role: role.into(), password: password.into(), ..self.clone() }
    }

    /// The same database through a proxy on this port.
    pub fn through(&self, port: u16) -> Self {
        self.among(&[port])
    }

    /// The same database on whichever of the servers with these ports answers.
    pub fn among(&self, ports: &[u16]) -> Self {
        Self { ports: ports.into(), ..self.clone() }
    }

    pub fn password(&self) -> &str {
        &self.password
    }

    pub fn conninfo(&self) -> String {
        format!("{} password={}", self.public_conninfo(), self.password)
    }

    /// The connection string without the password, for a command line.
    pub fn public_conninfo(&self) -> String {
        let hosts = vec!["127.0.0.1"; self.ports.len()].join(",");
        let ports = self.ports.iter().map(u16::to_string).collect::<Vec<_>>().join(",");
        let address = format!("host={hosts} hostaddr={hosts} sslmode=disable port={ports}");
        format!("{address} dbname={} user={}", self.name, self.role)
    }

    /// Ends the session, and with it any open transaction.
    pub fn disconnect(&self) {
        self.session.lock().take();
    }

    /// The rows of the last statement, each with its values joined by `|`. NULL is empty.
    ///
    /// Several statements are one transaction. A session that a restart has ended is opened again.
    pub fn rows(&self, sql: &str) -> Result<Vec<String>> {
        let failed = |error| Error(format!("{error}\nin: {}", sql.chars().take(2000).collect::<String>()));
        let mut session = self.session.lock();
        // Read twice: the first read may get the server's last error message, and only the second the end of file.
        session.take_if(|connection| connection.receive().and_then(|()| connection.receive()).is_err());
        let connection = match &mut *session {
            Some(connection) => connection,
            none => {
                let overrides = [("options", SESSION), ("client_encoding", "UTF8")];
                let opened = Connection::open(&self.conninfo(), &[], &overrides, &Interrupt::default());
                none.insert(opened.map_err(failed)?)
            }
        };
        let rows = connection.execute(sql).map_err(failed)?;
        let value = |row, column| String::from_utf8_lossy(rows.get(row, column).unwrap_or_default());
        Ok((0..rows.len())
            .map(|row| (0..rows.width()).map(|column| value(row, column)).collect::<Vec<_>>().join("|"))
            .collect())
    }

    /// Runs statements, as one transaction.
    pub fn run(&self, sql: &str) -> Result {
        self.rows(sql).map(drop)
    }

    /// The first row of a query that has one column.
    pub fn value<T: FromStr>(&self, sql: &str) -> Result<T> {
        let rows = self.rows(sql)?;
        rows.first()
            .and_then(|text| text.parse().ok())
            .ok_or_else(|| Error(format!("unexpected answer {rows:?}\nto: {sql}")))
    }

    /// Whether a query gives true.
    pub fn holds(&self, sql: &str) -> Result<bool> {
        Ok(self.rows(sql)? == ["t"])
    }

    /// A client program such as `pgbench`, with these arguments, connected to this database.
    pub fn client(&self, program: &str, arguments: &[&str]) -> Command {
        let mut command = self.installation.command(program);
        command.args(arguments).arg(self.public_conninfo()).env("PGPASSWORD", &self.password);
        command
    }

    /// Runs a text through `psql`, so that each statement is a transaction of its own.
    pub fn script(&self, text: &str) -> Result {
        let mut psql = self.client("psql", &["-Xq", "-v", "ON_ERROR_STOP=1", "-o", "/dev/null"]);
        psql.env("PGOPTIONS", SESSION).env("PGCLIENTENCODING", "UTF8");
        let mut child = psql.stdin(Stdio::piped()).stderr(Stdio::piped()).spawn()?;
        let mut input = child.stdin.take().expect("the input is piped");
        let output = std::thread::scope(|scope| {
            scope.spawn(move || input.write_all(text.as_bytes()));
            child.wait_with_output()
        })?;
        match output.status.success() {
            true => Ok(()),
            false => Err(Error(String::from_utf8_lossy(&output.stderr).into_owned())),
        }
    }
}
