//! Talking to a PostgreSQL server: connections, errors, advisory locks and waiting.

mod db;
mod error;
mod lock;
mod server;
pub mod sqlstate;
mod target;
pub mod thread_pool;
pub mod wait;

pub use db::{Connections, Db, SEARCH_PATH_HINT};
pub use error::{Error, Kind, Result};
pub use lock::{Lock, SHORT_LOCK_WAIT};
pub use server::{MissingDatabase, PINNED_SETTINGS, READ_TIMEOUT, SEARCH_PATH, Server, Side};
pub use target::{Servers, SourceConnection, Span, Target, is_one_cluster, use_own_formats};
