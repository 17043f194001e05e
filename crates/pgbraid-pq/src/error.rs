//! What can go wrong on a connection.

use std::fmt;

/// An error or notice from the server. Its texts are in the client encoding.
#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub struct Diagnostic {
    /// `ERROR`, `WARNING` and so on, never translated.
    pub severity: String,
    /// The five-character SQLSTATE.
    pub code: String,
    /// The primary message.
    pub message: Vec<u8>,
    /// The `DETAIL` line, or nothing.
    pub detail: Vec<u8>,
    /// The `HINT` line, or nothing.
    pub hint: Vec<u8>,
    /// The violated constraint, or nothing.
    pub constraint: Vec<u8>,
    /// Whether it points into a statement that a function ran.
    pub is_inside_function: bool,
    /// The server's function that reported it, never translated.
    pub function: String,
}

impl fmt::Display for Diagnostic {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} ({})", String::from_utf8_lossy(&self.message), self.code)
    }
}

/// Why a call failed.
#[derive(Debug, Clone, thiserror::Error)]
pub enum Error {
    /// The server refused a statement.
    #[error("{0}")]
    Server(Box<Diagnostic>),
    /// The connection could not be made or is lost.
    #[error("{0}")]
    Connection(String),
    /// A transaction has committed, but its wait for the server's synchronous standbys was cancelled.
    #[error("a commit's wait for its synchronous standbys was cancelled")]
    Unreplicated,
    /// The connection's [`Interrupt`](crate::Interrupt) was raised. The connection is unusable.
    #[error("interrupted")]
    Interrupted,
}

impl Error {
    /// The SQLSTATE, if the server sent one.
    pub fn code(&self) -> Option<&str> {
        match self {
            Self::Server(diagnostic) => Some(&diagnostic.code),
            _ => None,
        }
    }
}
