//! The binary's error type: a problem to show, and a kind that decides whether to retry and how to exit.

use pgbraid_core::{Lsn, Problem};

pub type Result<T, E = Error> = std::result::Result<T, E>;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Kind {
    /// The cause may go away by itself, like a lost connection. The daemon tries again soon.
    Transient,
    /// A person must fix the cause. A running subscription stays up and tries again. Anything else fails.
    Blocked,
    /// The command cannot be carried out as given.
    Refused,
    /// The command line is wrong.
    Usage,
    /// The command did its work, and found faults.
    Faults,
    /// Trying again cannot help.
    Fatal,
    TimedOut,
    /// A signal, or another thread's error, ended the work.
    Interrupted,
}

#[derive(Debug, Clone)]
pub struct Error {
    pub kind: Kind,
    pub problem: Box<Problem>,
    /// The server's SQLSTATE, if it sent one.
    pub code: Option<Box<str>>,
    /// The commit LSN of the source transaction that cannot be applied.
    pub commit: Option<Lsn>,
    /// The quoted name of the table that cannot be applied to or copied.
    pub table: Option<Box<str>>,
}

impl Kind {
    pub fn because(self, problem: Problem) -> Error {
        Error { kind: self, problem: Box::new(problem), code: None, commit: None, table: None }
    }

    pub fn exit_status(self) -> u8 {
        match self {
            Self::Usage => 2,
            Self::Faults => 3,
            Self::Fatal => 4,
            Self::TimedOut => 5,
            Self::Transient | Self::Blocked | Self::Refused | Self::Interrupted => 1,
        }
    }
}

impl Error {
    pub fn interrupted() -> Self {
        Kind::Interrupted.because(Problem::new("interrupted"))
    }

    pub fn has_code(&self, code: &str) -> bool {
        self.code.as_deref() == Some(code)
    }

    pub fn with_code(self, code: &str) -> Self {
        Self { code: Some(code.into()), ..self }
    }

    pub fn with_table(self, table: impl std::fmt::Display) -> Self {
        Self { table: Some(table.to_string().into()), ..self }
    }

    /// Changes the text, and keeps the kind and the SQLSTATE.
    pub fn map(mut self, change: impl FnOnce(Problem) -> Problem) -> Self {
        *self.problem = change(*self.problem);
        self
    }

    /// Adds the hint if the error has this SQLSTATE.
    pub fn hint_for(self, code: &str, hint: &str) -> Self {
        if self.has_code(code) { self.map(|problem| problem.hint(hint)) } else { self }
    }

    /// Puts what was being done in front of the message, as in "cannot copy X: ...".
    pub fn context(self, doing: impl std::fmt::Display) -> Self {
        self.map(|problem| Problem { message: format!("{doing}: {}", problem.message), ..problem })
    }
}

impl From<std::io::Error> for Error {
    fn from(error: std::io::Error) -> Self {
        Kind::Blocked.because(Problem::new(error.to_string()))
    }
}

impl From<pgbraid_pq::Interrupted> for Error {
    fn from(_: pgbraid_pq::Interrupted) -> Self {
        Self::interrupted()
    }
}
