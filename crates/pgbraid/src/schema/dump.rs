//! Runs `pg_dump` to read the source's schema.

use std::ffi::OsString;
use std::io::{Read, Seek, Write};
use std::os::unix::ffi::OsStringExt;
use std::process::{Child, Command, Stdio};
use std::time::Duration;

use hashbrown::HashSet;
use pgbraid_core::Problem;
use pgbraid_core::schema::{self, Entry};
use pgbraid_core::text::TableName;
use pgbraid_pq::{Interrupt, SplitConninfo};

use crate::catalog::candidates;
use crate::pg::{Db, Error, Kind, Result, Server, Side, wait};

const PROGRAM: &str = "pg_dump";
/// Constants are written as the steps will read them, whatever the two databases' own settings.
const SETTINGS: &str = "-c standard_conforming_strings=on -c lc_monetary=C";

/// Which tables a dump holds.
pub enum Scope<'a> {
    /// The whole database, except for these tables.
    Without(&'a [TableName]),
    /// The same, while the subscription is running. No stream runs meanwhile, and the holder of a lock may be a
    /// synchronous commit that waits for one. So the wait for locks is limited.
    BrieflyWithout(&'a [TableName]),
}

/// A `pg_dump` command, without pgbraid's own connection strings in its environment.
fn command() -> Command {
    let mut command = Command::new(PROGRAM);
    command.env_remove("PGBRAID_SOURCE").env_remove("PGBRAID_TARGET").stdin(Stdio::null());
    command
}

/// Gives the program the secrets in a way that other users cannot read.
///
/// libpq has an environment variable only for the password. The other secrets go in an unnamed service file.
fn pass_secrets(command: &mut Command, mut secrets: Vec<(String, String)>, db: &Db) -> Result<()> {
    let password = secrets.extract_if(.., |(key, _)| key == "password").last();
    command.envs(password.map(|(_, password)| ("PGPASSWORD", password)));
    let Some((first, _)) = secrets.first() else { return Ok(()) };
    if !db.connection.option("service").is_empty() {
        let problem = Problem::new(format!("cannot pass {first} to {PROGRAM} together with a service"));
        let hint = format!("Move {first} from {} into the service file.", Side::Source.flag());
        return Err(Kind::Refused.because(problem.hint(hint)));
    }
    let mut file = tempfile::tempfile()?;
    writeln!(file, "[pgbraid]")?;
    secrets.iter().try_for_each(|(key, value)| writeln!(file, "{key}={value}"))?;
    file.rewind()?;
    command.stdin(file).env("PGSERVICEFILE", "/dev/stdin").env("PGSERVICE", "pgbraid");
    Ok(())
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
    let output = command().arg("--version").output();
    let said = output.map_err(|error| refuse(format!("it cannot be started: {error}")))?.stdout;
    let said = String::from_utf8_lossy(&said);
    match said.split(|c: char| !c.is_ascii_digit()).find_map(|digits| digits.parse::<u32>().ok()) {
        Some(version) if version >= needed => Ok(()),
        Some(version) => Err(refuse(format!("the one on PATH has version {version}, older than the source"))),
        None => Err(refuse("the one on PATH does not report a version".into())),
    }
}

pub fn schema(source: &Server, db: &mut Db, scope: &Scope<'_>, interrupt: &Interrupt) -> Result<Vec<Entry>> {
    let failed = |cause: String| Kind::Blocked.because(Problem::new(format!("{PROGRAM} failed: {cause}")));
    let options = format!("{} {SETTINGS}", db.connection.option("options"));
    let SplitConninfo { public, secrets } = source.for_program(&[("options", &options)]);
    let mut command = command();
    pass_secrets(&mut command, secrets, db)?;
    let encoding = db.connection.reported(c"server_encoding");
    command.args(["--schema-only", "--format=custom", "--no-publications", "--no-subscriptions"]);
    command.args(["--no-password", "--exclude-schema=pgbraid", "--encoding", &encoding]);
    command.arg(format!("--dbname={public}")).env("PGCLIENTENCODING", &encoding);
    let (Scope::Without(tables) | Scope::BrieflyWithout(tables)) = scope;
    command.args(matches!(scope, Scope::BrieflyWithout(_)).then_some("--lock-wait-timeout=2000"));
    command.args(
        tables.iter().map(|table| OsString::from_vec(db.charset.encode(&format!("--exclude-table={table}")))),
    );
    let child = command.stdout(Stdio::piped()).stderr(Stdio::piped()).spawn();
    let archive = finish(child.map_err(|error| failed(error.to_string()))?, interrupt)?.map_err(failed)?;
    let mut entries = schema::entries(&archive, db.charset).map_err(|error| failed(error.to_string()))?;
    let keyless: HashSet<TableName> = candidates::with_added_identity(db)?.into_iter().collect();
    let is_keyless =
        |it: &&mut Entry| it.kind == "TABLE" && keyless.contains(&TableName::new(&it.schema, &it.name));
    entries.iter_mut().filter(is_keyless).for_each(Entry::reset_identity);
    Ok(entries)
}

/// Waits for the child. Returns its output if it succeeds, and the start of its error message if it fails.
fn finish(mut child: Child, interrupt: &Interrupt) -> Result<Result<Vec<u8>, String>> {
    fn drain(pipe: Option<impl Read>) -> std::io::Result<Vec<u8>> {
        let mut bytes = Vec::new();
        pipe.map_or(Ok(0), |mut pipe| pipe.read_to_end(&mut bytes)).map(|_| bytes)
    }
    let (stdout, stderr) = (child.stdout.take(), child.stderr.take());
    let (stdout, stderr) = (std::thread::spawn(|| drain(stdout)), std::thread::spawn(|| drain(stderr)));
    let has_finished = || Ok(stdout.is_finished().then_some(()));
    // Ctrl-C also ends the child, and that must not be reported as its failure.
    if wait::until(interrupt, Duration::from_millis(5), has_finished).is_err() || interrupt.is_raised() {
        child.kill().and_then(|()| child.wait())?;
        return Err(Error::interrupted());
    }
    let is_success = child.wait()?.success();
    let bytes = if is_success { stdout } else { stderr }.join().expect("reading a pipe does not panic")?;
    if is_success {
        return Ok(Ok(bytes));
    }
    Ok(Err(String::from_utf8_lossy(&bytes).lines().take(3).collect::<Vec<_>>().join(" ")))
}
