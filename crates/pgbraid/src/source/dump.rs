//! The source's schema, from `pg_dump`.

use std::ffi::OsString;
use std::io::Read;
use std::os::unix::ffi::OsStringExt;
use std::process::{Child, Command, Stdio};
use std::time::Duration;

use pgbraid_core::Problem;
use pgbraid_core::dump::{self, Entry};
use pgbraid_core::sql::{TableName, array};
use pgbraid_pq::Interrupt;

use crate::db::{Db, Server};
use crate::error::{Error, Kind, Result};

const PROGRAM: &str = "pg_dump";

/// Which tables a dump holds.
pub enum Scope<'a> {
    /// The whole database but for these tables.
    Without(&'a [TableName]),
    Only(&'a [TableName]),
}

/// Refuses a `pg_dump` that is missing, or too old for the source.
pub fn require_program(db: &Db) -> Result<()> {
    let needed = db.version() / 10_000;
    let refuse = |cause: String| {
        let hint = format!(
            "Install the client programs of PostgreSQL {needed} or later, and put their folder first on PATH."
        );
        Kind::Refused.because(Problem::new(format!("--copy-schema needs {PROGRAM}, and {cause}")).hint(hint))
    };
    let output = Command::new(PROGRAM).arg("--version").stdin(Stdio::null()).output();
    let said = output.map_err(|error| refuse(format!("it cannot be started: {error}")))?.stdout;
    let said = String::from_utf8_lossy(&said);
    match said.split(|c: char| !c.is_ascii_digit()).find_map(|digits| digits.parse::<u32>().ok()) {
        Some(version) if version >= needed => Ok(()),
        Some(version) => Err(refuse(format!("the one on PATH has version {version}, older than the source"))),
        None => Err(refuse("the one on PATH does not report a version".into())),
    }
}

/// The tables that could be published and are not, nor related by inheritance to one that is.
pub fn unrelated_tables(db: &mut Db, published: &[u32]) -> Result<Vec<TableName>> {
    let sql = "WITH RECURSIVE up(oid) AS (
                   SELECT unnest($1::oid[]) UNION SELECT inhparent FROM up JOIN pg_inherits ON inhrelid = up.oid
               ), down(oid) AS (
                   SELECT unnest($1::oid[]) UNION SELECT c.oid FROM down JOIN pg_inherits ON inhparent = down.oid
                   JOIN pg_class c ON c.oid = inhrelid AND c.relispartition
               )
               SELECT n.nspname AS schema, c.relname AS table FROM pg_class c JOIN pg_namespace n ON n.oid = c.relnamespace
               WHERE c.oid IN (SELECT oid FROM pg_class WHERE oid >= 16384 AND relkind = 'r' AND relpersistence = 'p'
                               EXCEPT (SELECT oid FROM up UNION SELECT oid FROM down))";
    db.rows(sql, &[&array(published)])
}

pub fn schema(source: &Server, db: &Db, scope: &Scope<'_>, interrupt: &Interrupt) -> Result<Vec<Entry>> {
    let failed = |cause: String| Kind::Blocked.because(Problem::new(format!("{PROGRAM} failed: {cause}")));
    let (conninfo, password) = source.for_program();
    let options = std::env::var("PGOPTIONS").unwrap_or_default() + " -c standard_conforming_strings=on";
    let mut command = Command::new(PROGRAM);
    command.args([
        "--schema-only",
        "--format=custom",
        "--no-publications",
        "--no-subscriptions",
        "--no-password",
    ]);
    command.args(["--exclude-schema=pgbraid", "--encoding", &db.connection.reported(c"server_encoding")]);
    command.arg(format!("--dbname={conninfo}")).envs(password.map(|password| ("PGPASSWORD", password)));
    let (flag, tables) = match scope {
        Scope::Without(tables) => ("--exclude-table", tables),
        Scope::Only(tables) => {
            // No stream runs meanwhile, and the lock's holder may be a synchronous commit that waits for one.
            command.arg("--lock-wait-timeout=2000");
            ("--table", tables)
        }
    };
    command
        .args(tables.iter().map(|table| OsString::from_vec(db.charset.encode(&format!("{flag}={table}")))));
    command.env("PGOPTIONS", options).env("PGCLIENTENCODING", db.connection.reported(c"server_encoding"));
    let child = command.stdin(Stdio::null()).stdout(Stdio::piped()).stderr(Stdio::piped()).spawn();
    let archive = finish(child.map_err(|error| failed(error.to_string()))?, interrupt)?.map_err(failed)?;
    let entries = dump::entries(&archive, db.charset).map_err(|error| failed(error.to_string()))?;
    match entries.iter().any(|entry| entry.kind == "STDSTRINGS" && entry.create.contains("off")) {
        true => Err(failed("it ran with standard_conforming_strings off".into()).map(|problem| {
            problem.hint("Add -c standard_conforming_strings=on to the options in --source.")
        })),
        false => Ok(entries),
    }
}

/// The child's output if it succeeds, and its complaint if not.
fn finish(mut child: Child, interrupt: &Interrupt) -> Result<Result<Vec<u8>, String>> {
    fn drain(pipe: Option<impl Read>) -> std::io::Result<Vec<u8>> {
        let mut bytes = Vec::new();
        pipe.map_or(Ok(0), |mut pipe| pipe.read_to_end(&mut bytes)).map(|_| bytes)
    }
    let (stdout, stderr) = (child.stdout.take(), child.stderr.take());
    let (output, complaint) = (std::thread::spawn(|| drain(stdout)), std::thread::spawn(|| drain(stderr)));
    while !output.is_finished() && interrupt.sleep(Duration::from_millis(5)).is_ok() {}
    if interrupt.is_raised() {
        child.kill().and_then(|()| child.wait())?;
        return Err(Error::interrupted());
    }
    let is_success = child.wait()?.success();
    let bytes = if is_success { output } else { complaint }.join().expect("reading a pipe does not panic")?;
    Ok(if is_success {
        Ok(bytes)
    } else {
        Err(String::from_utf8_lossy(&bytes).lines().take(3).collect::<Vec<_>>().join(" "))
    })
}
