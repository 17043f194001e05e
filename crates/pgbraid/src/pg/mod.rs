//! Talking to a PostgreSQL server: connections, errors, advisory locks and waiting.

pub mod db;
mod error;
mod lock;
pub mod pool;
pub mod sqlstate;
mod target;
pub mod wait;

pub use db::{Connections, Db, READ_TIMEOUT, Server, Side};
pub use error::{Error, Kind, Result};
pub use lock::Lock;
pub use target::{Servers, SourceConnection, Span, Target, is_one_cluster, use_own_formats};
