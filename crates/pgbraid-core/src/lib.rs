//! The decisions of pgbraid, with no sockets, files, clocks, threads or unsafe code.
//!
//! Each folder imports only those above it in this list:
//!
//! * [`text`]: quoting, encodings, units, table patterns and the form of error messages.
//! * [`protocol`]: LSNs, and the messages of the replication protocol and of `pgoutput`.
//! * [`relation`]: binds a source table to its target table, or says why the two do not match.
//! * [`ddl`]: turns the messages of the source's event triggers into commands for the target.
//! * [`apply`]: the engine. It turns the stream into jobs for the writers, and commits them in order.
//! * [`statement`]: the SQL and the parameters for the steps of a job.
//! * [`restart`]: whether the next stream can start, and with which options.
//! * [`drift`]: which changes of the catalogs can make the sides differ, although the stream has nothing for them.
//! * [`schema`], [`tablesync`], [`verify`], [`cutover`], [`group`]: the decisions of those features.
//!
//! A row passes through `protocol`, `relation`, `apply` and `statement`. Start with the overview in [`apply`].
#![forbid(unsafe_code)]

pub mod apply;
pub mod cutover;
pub mod ddl;
pub mod drift;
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
