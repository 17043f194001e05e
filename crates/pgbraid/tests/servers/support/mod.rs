//! Fixtures and assertions for the server tests.
//!
//! Everything here panics on failure, at the caller's line. A failing test prints its daemon's log.

mod background;
mod db;
mod fixture;
pub mod hints;
pub mod ledger;
mod listener;
pub mod pool;
pub mod pooler;
mod proxy;
mod version;

use std::ops::Range;
use std::time::Duration;

pub use background::Background;
pub use db::Db;
pub use fixture::{Fixture, counters};
pub use proxy::Proxy;

/// How long a condition may take. Only a failing test waits this long.
const TIMEOUT: Duration = Duration::from_secs(60);

/// Waits for a condition.
#[track_caller]
pub fn until(what: &str, mut holds: impl FnMut() -> bool) {
    pgbraid_sandbox::until(what, TIMEOUT, || Ok(holds())).unwrap();
}

/// The seeds of a random test: those in this environment variable, or else the default.
pub fn seeds(variable: &str, default: Range<u64>) -> Range<u64> {
    let Ok(text) = std::env::var(variable) else { return default };
    let range = text.split_once("..").and_then(|(from, to)| Some(from.parse().ok()?..to.parse().ok()?));
    range.filter(|range| !range.is_empty()).unwrap_or_else(|| panic!("{variable} must look like 0..100"))
}

/// Fails unless the text contains each of the phrases.
#[track_caller]
pub fn assert_says(text: &str, phrases: &[&str]) {
    for phrase in phrases {
        assert!(text.contains(phrase), "{phrase:?} is missing from:\n{text}");
    }
}

/// The statements that a message tells the user to run, one on each line.
#[track_caller]
pub fn suggested_sql(message: &str) -> String {
    let lines = message.lines().filter(|line| line.starts_with("        ") && line.ends_with(';'));
    let sql = lines.collect::<Vec<_>>().join("\n");
    assert!(!sql.is_empty(), "no SQL is suggested in:\n{message}");
    sql
}
