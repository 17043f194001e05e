//! Every decision pgbraid makes, with no sockets, files, clocks, threads or unsafe code.
//!
//! A change travels [`pgoutput`] → [`assemble`] → [`batch`] → [`collapse`] → [`schedule`] →
//! [`plan`] → [`encode`]. The [`engine`] drives those stages: it takes events and the time, and
//! returns actions, so the daemon and the simulator run the same code.
#![forbid(unsafe_code)]

pub mod access;
pub mod assemble;
pub mod batch;
pub mod bind;
pub mod bulk;
pub mod catalog;
pub mod change;
pub mod charset;
pub mod collapse;
pub mod continuity;
pub mod conversion;
pub mod cutover;
pub mod dump;
pub mod encode;
pub mod engine;
pub mod escape;
pub mod group;
pub mod lag;
pub mod lsn;
pub mod membership;
pub mod merge;
pub mod misfit;
pub mod pace;
pub mod pattern;
pub mod pgoutput;
pub mod plan;
pub mod problem;
pub mod progress;
pub mod schedule;
pub mod split;
pub mod sql;
pub mod standby;
pub mod streamed;
pub mod table;
pub mod types;
pub mod units;
pub mod verify;

pub use lsn::Lsn;
pub use problem::Problem;
