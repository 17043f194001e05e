//! A source session that makes random transactions, one statement at a time.
//!
//! One thread drives all sessions, so their transactions interleave the same way on every run. A
//! statement that would wait for another session fails, and is rolled back like any other failure.

use fastrand::Rng;

use super::table::Table;
use super::{once_in, pick};
use crate::support::Db;

/// The errors that are expected from a random statement.
const EXPECTED: [&str; 3] = ["lock timeout", "duplicate key", "deadlock detected"];

pub struct Session {
    db: Db,
    /// How many savepoints the open transaction has, if there is one.
    savepoints: Option<usize>,
    /// The name of the transaction that it has prepared and not finished.
    prepared: Option<String>,
}

impl Session {
    pub fn new(source: &Db) -> Self {
        let mut session = Self { db: source.clone(), savepoints: None, prepared: None };
        session.reconnect();
        session
    }

    /// A crash ends the open transaction, but not the prepared one.
    pub fn reconnect(&mut self) {
        self.db = self.db.clone();
        self.control("SET lock_timeout = '2ms'; SET synchronous_commit = local", None);
    }

    pub fn step(&mut self, rng: &mut Rng, tables: &[Table]) {
        let table = &tables[rng.usize(..tables.len())];
        match (self.savepoints, rng.u32(..20)) {
            (None, 0..7) => self.control("BEGIN", Some(0)),
            (None, 7..12) => {
                self.try_to(&table.burst(rng));
            }
            (None, 12..17) if self.prepared.is_some() => self.finish(rng),
            (Some(_), 0..2) if self.prepared.is_none() => {
                let name = format!("p{}", rng.u64(..));
                self.control(&format!("PREPARE TRANSACTION '{name}'"), None);
                self.prepared = Some(name);
            }
            (Some(_), 0..4) => self.finish(rng),
            (Some(count), 4..7) => self.control("SAVEPOINT s", Some(count + 1)),
            (Some(count @ 1..), 7..10) => {
                self.control(pick(rng, &["RELEASE s", "ROLLBACK TO s; RELEASE s"]), Some(count - 1));
            }
            (savepoints, _) => match (self.try_to(&table.statement(rng)), savepoints) {
                (true, _) | (false, None) => {}
                (false, Some(0)) => self.control("ROLLBACK", None),
                (false, Some(_)) => self.control("ROLLBACK TO s", savepoints),
            },
        }
    }

    /// Ends the open transaction and the prepared one, if any.
    pub fn finish(&mut self, rng: &mut Rng) {
        if self.savepoints.is_some() {
            self.control(if once_in(rng, 6) { "ROLLBACK" } else { "COMMIT" }, None);
        }
        if let Some(name) = self.prepared.take() {
            self.db
                .run(&format!("{} PREPARED '{name}'", if once_in(rng, 4) { "ROLLBACK" } else { "COMMIT" }));
        }
    }

    fn control(&mut self, sql: &str, savepoints: Option<usize>) {
        self.db.run(sql);
        self.savepoints = savepoints;
    }

    fn try_to(&self, sql: &str) -> bool {
        let outcome = self.db.attempt(sql);
        outcome
            .inspect_err(|error| assert!(EXPECTED.iter().any(|words| error.0.contains(words)), "{error}"))
            .is_ok()
    }
}
