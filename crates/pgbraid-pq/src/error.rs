//! What can go wrong on a connection.

use std::fmt;

/// An error or notice from the server. Its texts are in the client encoding, and empty if the server sent none.
#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub struct Diagnostic {
    /// `ERROR`, `WARNING` and so on, never translated.
    pub severity: String,
    pub code: String,
    pub message: Vec<u8>,
    pub detail: Vec<u8>,
    pub hint: Vec<u8>,
    pub constraint: Vec<u8>,
    /// Whether the error's position is in a statement that a function ran.
    pub is_inside_function: bool,
    /// The C function in the server that reported the error.
    pub function: String,
}

impl fmt::Display for Diagnostic {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} ({})", String::from_utf8_lossy(&self.message), self.code)
    }
}

#[derive(Debug, Clone, thiserror::Error)]
pub enum Error {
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
