//! pgbraid against real servers.
//!
//! `PGBRAID_TEST_VERSIONS=14:18` chooses the major versions of the source and the target. Without
//! it, both are the newest that is installed. A test that finds no server fails. What a server is too old
//! for is reported on a line that starts with `SKIPPED`; see `support/version.rs`.

mod availability;
mod bulk;
mod check;
mod clone;
mod commands;
mod config;
mod conflicts;
mod connections;
mod conversions;
mod copy;
mod cutover;
mod demo;
mod differential;
mod drift;
mod durability;
mod follow_schema;
mod gaps;
mod group;
mod indexes;
mod kept_rows;
mod many_tables;
mod membership;
mod metrics;
mod migrations;
mod neighbours;
mod operate;
mod order;
mod owners;
mod privileges;
mod publication;
mod relaxed;
mod scenarios;
mod schema;
mod schema_access;
mod secrets;
mod slow_disk;
mod soak;
mod streams;
mod support;
mod synchronous;
mod tables;
mod two_phase;
mod values;
mod verify;
