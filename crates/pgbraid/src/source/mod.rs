//! Everything that is said to the source.

pub mod bulk;
pub mod dump;
pub mod history;
pub mod layout;
pub mod own_publication;
pub mod publication;
pub mod rows;
pub mod server;
pub mod slot;
pub mod snapshot;
pub mod stream;
