//! pgbraid against real servers.
//!
//! `PGBRAID_TEST_VERSIONS=14:18` chooses the major versions of the source and the target. Without
//! it, both are the newest that is installed. A test that finds no server fails.

mod availability;
mod bulk;
mod check;
mod commands;
mod config;
mod conflicts;
mod connections;
mod copy;
mod cutover;
mod demo;
mod differential;
mod gaps;
mod group;
mod indexes;
mod many_tables;
mod membership;
mod metrics;
mod operate;
mod order;
mod privileges;
mod publication;
mod relaxed;
mod scenarios;
mod schema;
mod streams;
mod support;
mod synchronous;
mod two_phase;
mod values;
mod verify;
