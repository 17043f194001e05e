//! Parallel, ordered, exactly-once replication from one PostgreSQL database into another.
//!
//! This crate is the I/O around `pgbraid-core`. `source` and `target` each speak to one server and
//! never import each other; `check`, `copy` and `daemon` join them; `cli` has a file for each command.

mod board;
mod check;
mod cli;
mod context;
mod copy;
mod cutover;
mod daemon;
mod db;
mod error;
mod group;
mod privilege;
mod report;
mod setting;
mod source;
mod spool;
mod target;
mod teardown;
mod verify;

use std::process::ExitCode;

fn main() -> ExitCode {
    cli::main()
}
