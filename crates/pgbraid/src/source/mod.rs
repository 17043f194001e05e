//! Everything that is said to the source.

pub mod continuity;
mod history;
pub mod own_publication;
pub mod rows;
pub mod server;
pub mod slot;
pub mod snapshot;
pub mod stream;
