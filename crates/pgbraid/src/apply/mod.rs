//! Runs the core's apply engine against real servers.
//!
//! A `session` starts one stream after another. During a stream, the `leader` thread reads the source and runs the
//! engine. Other threads carry out the engine's actions, and answer through the `events` queue: the writers, the
//! deadlock check, the catalog lookups, and bulk decoding.

mod blocks;
mod bulk_decoding;
mod bulk_input;
pub mod clash;
mod commit;
mod control;
mod deadlock_check;
mod direct;
mod events;
pub mod failure;
mod handover;
mod leader;
mod link;
mod lookups;
mod pipeline;
mod read_ahead;
mod relation_cache;
mod session;
mod shared;
pub mod spool;
mod start_stream;
pub mod two_phase;
mod writer;
mod writer_pool;
mod writer_sample;

pub use direct::DirectWriter;
pub use relation_cache::RelationCache;
pub use session::{ApplyOptions, ApplySession, StreamScope, Unknown};
pub use shared::{Role, SharedState};
