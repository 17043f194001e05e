//! Follows the source's schema changes, under `--follow-schema`. The core's `ddl` reads the messages.
//!
//! Event triggers on the source `capture` each command, and a writer `replay`s it in its place in the stream. So the
//! source's catalog can be ahead of the target's, and the two may be compared only when they are `level`.

pub mod capture;
mod execute;
pub mod level;
mod replay;
pub mod sequences;
pub mod switch;
mod tables;

pub use replay::{Replay, Stopped};
pub use tables::{describe, empty_for_copy};
