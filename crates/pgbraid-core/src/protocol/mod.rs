//! The replication protocol and `pgoutput`'s messages, decoded in place.
//!
//! Decoding never panics and never trusts a length. A tuple is checked once, here; after that its
//! values are read without further checks.

mod frame;
mod lsn;
mod message;
mod reader;
pub mod standby;
mod tuple;

pub use lsn::Lsn;

pub use frame::{Frame, status_update};
pub use message::{CommitInfo, Identity, Message, Relation, RelationColumn, Xid};
pub use reader::DecodeError;
pub use tuple::{Cell, Cells, RawTuple, Tuple};

/// The form of the values in a stream. It holds for the whole stream.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Format {
    /// Each type's send and receive functions.
    Binary,
    /// Each type's output and input functions.
    Text,
}

/// PostgreSQL counts time from 2000, this many seconds after 1970.
pub const POSTGRES_EPOCH: i64 = 946_684_800;
