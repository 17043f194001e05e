//! The arguments that all commands share, the question before a destructive step, reading a file, and printing.

use std::io::{IsTerminal, Read, Write};
use std::path::Path;
use std::time::Duration;

use pgbraid_core::Problem;
use pgbraid_pq::Interrupt;

use super::values::{Choice, DEFAULT_NAME, LONGEST_SLOT_NAME, slot_name};
use crate::pg::{Db, Kind, Result, Server, Side, Target};

#[derive(clap::Args)]
pub struct Common {
    /// The source database, as a libpq connection string or URI
    #[arg(long, env = "PGBRAID_SOURCE", hide_env_values = true, value_name = "CONNINFO")]
    pub source: Option<String>,
    /// The target database, as a libpq connection string or URI
    #[arg(long, env = "PGBRAID_TARGET", hide_env_values = true, value_name = "CONNINFO")]
    pub target: Option<String>,
    /// The name of the subscription. It is also the name of its slot and its application_name on the source
    #[arg(long, default_value = DEFAULT_NAME, value_parser = slot_name::<LONGEST_SLOT_NAME>)]
    pub name: String,
    /// Choose between a subscription that exists and its reverse subscription. "reverse" swaps --source and
    /// --target. The configuration file's options for setting up a subscription are then ignored
    #[arg(long, value_name = "DIRECTION", value_parser = Choice::words(["forward", "reverse"]))]
    pub direction: Option<&'static str>,
}

impl Common {
    /// The connection string is checked here, because an error from clap would quote it with its password.
    pub fn server(&self, side: Side) -> Result<Server> {
        self.server_as(side, side)
    }

    /// The server on this `side` of the subscription, acting as `role`. The two differ for its reverse subscription.
    pub fn server_as(&self, side: Side, role: Side) -> Result<Server> {
        let example = "'host=db1 dbname=shop user=app' or postgresql://app@db1/shop";
        let (side, given) = match (side == Side::Source) != (self.direction == Some("reverse")) {
            true => (Side::Source, &self.source),
            false => (Side::Target, &self.target),
        };
        let problem = match given.as_deref().map(pgbraid_pq::tidy_conninfo) {
            Some(Ok(conninfo)) => return Ok(Server::new(role, conninfo)),
            Some(Err(cause)) => Problem::new(format!("--{side} is not a valid connection string: {cause}")),
            None => {
                Problem::new(format!("--{side} or PGBRAID_{} is needed", side.to_string().to_uppercase()))
            }
        };
        Err(Kind::Usage.because(problem.hint(format!("Write it as for psql: {example}."))))
    }

    pub fn connect(&self, side: Side, purpose: &str) -> Result<Db> {
        self.server(side)?.connect(&format!("{purpose} {}", self.name), &Interrupt::default())
    }

    /// Connects to the target with the session settings that the daemon uses, for a command that changes tables.
    pub fn open_target(&self, purpose: &str) -> Result<Db> {
        let purpose = format!("{purpose} {}", self.name);
        Ok(Target::open(&self.server(Side::Target)?, None, &purpose, &Interrupt::default())?.1)
    }
}

#[derive(clap::Args)]
pub struct Consent {
    /// Do not ask for confirmation
    #[arg(long, short)]
    pub yes: bool,
}

impl Consent {
    /// `consequence` completes the sentence "This will".
    pub fn obtain(&self, consequence: &str) -> Result<()> {
        self.obtain_unless(consequence, &Interrupt::default())
    }

    /// Like [`Self::obtain`], for a command that catches signals. Raising `stop` ends the wait for an answer.
    pub fn obtain_unless(&self, consequence: &str, stop: &Interrupt) -> Result<()> {
        let consequence = pgbraid_core::text::printable(consequence);
        if self.yes {
            return Ok(());
        }
        if !std::io::stdin().is_terminal() {
            let problem = Problem::new(format!(
                "this would {consequence}, and there is no terminal to ask for confirmation"
            ));
            return Err(Kind::Usage.because(problem.hint("Pass --yes to go ahead.")));
        }
        write!(std::io::stderr(), "This will {consequence}. Go ahead? [y/N] ")?;
        let reader = std::thread::spawn(|| std::io::stdin().lines().next().transpose());
        crate::pg::wait::until(stop, Duration::from_millis(20), || Ok(reader.is_finished().then_some(())))?;
        let answer = reader.join().expect("reading a line does not panic")?.unwrap_or_default();
        match answer.trim().to_lowercase().as_str() {
            "y" | "yes" => Ok(()),
            _ => Err(Kind::Refused.because(Problem::new("nothing was changed"))),
        }
    }
}

/// Reads the file that an option names. It may have a byte order mark, and at most `limit` bytes.
pub fn read_text(option: &str, path: &Path, limit: u64) -> Result<String, Problem> {
    let failed = |cause: String| Problem::new(format!("cannot read {option} {}: {cause}", path.display()));
    let mut bytes = Vec::new();
    let opened = std::fs::File::open(path).and_then(|file| file.take(limit + 1).read_to_end(&mut bytes));
    if opened.map_err(|error| failed(error.to_string()))? as u64 > limit {
        return Err(failed(format!("it is larger than {}MB", limit >> 20)));
    }
    match encoding_rs::UTF_8.decode(&bytes) {
        (text, _, false) if !text.contains('\0') => Ok(text.into_owned()),
        _ => Err(failed("it is not UTF-8 text".into()).hint("Save it as UTF-8.")),
    }
}

/// Prints a line of the result. Write errors are ignored, so that a closed pipe does not fail the command.
pub fn say(line: impl std::fmt::Display) {
    writeln!(std::io::stdout(), "{}", pgbraid_core::text::printable(&line.to_string())).ok();
}

/// Prints a sentence, and under it a command of pgbraid that runs as pasted.
pub fn suggest(sentence: impl std::fmt::Display, arguments: &str) {
    say(sentence);
    say(crate::report::hints::complete(&format!("  pgbraid {arguments}")));
}
