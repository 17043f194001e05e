//! What the commands do to a subscription: create it, inspect it, send requests to its daemon, and drop it.
//!
//! The commands talk only to the two servers, never to the daemon, so they work from any machine.

pub mod accept;
mod adopt;
pub mod clone;
pub mod create;
pub mod drop;
pub mod leftovers;
pub mod requests;
pub mod resync;
pub mod schema_steps;
pub mod status;
pub mod tables;
pub mod teardown;
pub mod wait;
