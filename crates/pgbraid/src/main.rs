//! Parallel, ordered, exactly-once replication from one PostgreSQL database into another.
//!
//! This crate is the I/O around `pgbraid-core`. `source` and `target` each speak to one server and
//! never import each other; `check`, `copy` and `daemon` join them; `cli` has a file for each command.

mod apply;
mod catalog;
mod check;
mod cli;
mod cutover;
mod daemon;
mod group;
mod options;
mod pg;
mod privilege;
mod report;
mod schema;
mod source;
mod state;
mod subscription;
mod tablesync;
mod verify;

use std::process::ExitCode;

fn main() -> ExitCode {
    cli::main()
}
