//! Decodes the replication protocol and the messages of `pgoutput`, without copying.
//!
//! Decoding never panics and never trusts a length. A tuple is checked once, here, so that its values can later be read
//! without error handling.

mod frame;
mod lsn;
mod message;
mod reader;
pub mod standby;
mod tuple;

pub use frame::{Frame, status_update};
pub use lsn::Lsn;
pub use message::{CommitInfo, Identity, Message, Relation, RelationColumn, Xid};
pub use reader::DecodeError;
pub use tuple::{Cell, Cells, RawTuple, Tuple};

/// The format of the values. It is the same for the whole stream.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Format {
    /// Each type's send and receive functions.
    Binary,
    /// Each type's output and input functions.
    Text,
}

/// PostgreSQL counts time from 2000, this many seconds after 1970.
pub const POSTGRES_EPOCH: i64 = 946_684_800;
