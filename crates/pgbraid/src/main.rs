//! Parallel, ordered, exactly-once replication from one PostgreSQL database into another.
//!
//! This crate is the I/O around `pgbraid-core`. docs/architecture.md says what each folder holds.

mod apply;
mod catalog;
mod check;
mod cli;
mod cutover;
mod daemon;
mod ddl;
mod drift;
mod group;
mod load;
mod options;
mod pg;
mod privilege;
mod report;
mod schema;
mod source;
mod state;
mod subscription;
mod tablesync;
mod unsent;
mod verify;

use std::process::ExitCode;

fn main() -> ExitCode {
    cli::main()
}
