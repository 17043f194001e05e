//! Every decision pgbraid makes, with no sockets, files, clocks, threads or unsafe code.
//!
//! A change travels [`pgoutput`] → [`assemble`] → [`batch`] → [`collapse`] → [`schedule`] →
//! [`plan`] → [`encode`]. The [`engine`] drives those stages: it takes events and the time, and
//! returns actions, so the daemon and the simulator run the same code.
#![forbid(unsafe_code)]

pub mod apply;
pub mod cutover;
pub mod group;
pub mod protocol;
pub mod relation;
pub mod restart;
pub mod schema;
pub mod statement;
pub mod tablesync;
pub mod text;
pub mod verify;

pub use protocol::Lsn;
pub use text::Problem;
