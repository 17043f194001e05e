//! The work on the source: slots, snapshots, pgbraid's own publication, reading rows, and the replication stream.

pub mod continuity;

pub mod own_publication;
pub mod rows;
pub mod server;
pub mod slot;
pub mod snapshot;
pub mod stream;
