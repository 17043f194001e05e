//! The soak's application, and the reader that checks the prefix.

use std::thread::sleep;
use std::time::Duration;

use fastrand::Rng;

use crate::follow_schema::seeded;
use crate::support::{Background, Db, ledger};

/// Every large transaction replaces all rows of `bulk`, and makes one transfer for clerk 4.
const LARGE: &str = "
    BEGIN; DELETE FROM bulk;
    INSERT INTO bulk SELECT i, (SELECT count(*) + 1 FROM entry WHERE clerk = 4), repeat('x', 100) FROM generate_series(1, 1500) i;
    SAVEPOINT undone; UPDATE bulk SET round = -1; ROLLBACK TO undone; SELECT transfer(4)";
/// The limit is above the backlog at which bulk decoding starts.
const FAR_BEHIND: &str =
    "SELECT 1 FROM pg_replication_slots WHERE pg_current_wal_lsn() - confirmed_flush_lsn > 48e6";
const BULK_FAULTS: &str = "
    SELECT format('bulk has %s rows of rounds %s to %s, in round %s', count(round), min(round), max(round), min(n))
    FROM (SELECT count(*) AS n FROM entry WHERE clerk = 4) rounds LEFT JOIN bulk ON true
    HAVING (count(round), coalesce(min(round), 0), coalesce(max(round), 0)) <> (least(min(n), 1) * 1500, min(n), min(n))";

pub fn schema() -> String {
    let bulk = "CREATE TABLE bulk (id int PRIMARY KEY, round int, pad text)";
    format!("{}; {} {bulk}; {}", crate::follow_schema::PUBLIC, ledger::SCHEMA, seeded::SCHEMA)
}

type Step = Box<dyn FnMut() -> bool + Send>;

/// Runs a text after each pause. A session whose text has failed is closed, which rolls it back.
fn client(
    db: &Db,
    pause_ms: u64,
    seed: u64,
    mut text: impl FnMut(&mut Rng, &Db) -> String + Send + 'static,
) -> Step {
    let (db, mut rng) = (db.clone(), Rng::with_seed(seed));
    Box::new(move || {
        sleep(Duration::from_millis(rng.u64(..2 * pause_ms)));
        db.attempt(&text(&mut rng, &db)).inspect_err(|_| db.disconnect()).is_ok()
    })
}

fn ending(rng: &mut Rng) -> &'static str {
    if rng.u8(..4) == 0 { "ROLLBACK" } else { "COMMIT" }
}

pub fn application(source: &Db, seed: u64, follows_schema: bool) -> Background {
    let prepared = |rng: &mut Rng, db: &Db| match db
        .attempt("TABLE pg_prepared_xacts")
        .is_ok_and(|all| all.is_empty())
    {
        true => "BEGIN; SELECT transfer(3); PREPARE TRANSACTION 'soak'".into(),
        false => format!("{} PREPARED 'soak'", ending(rng)),
    };
    // The backlog is bounded, so that a run ends in time on a busy machine too.
    let large = |rng: &mut Rng, db: &Db| match db.attempt(FAR_BEHIND).is_ok_and(|slots| slots.is_empty()) {
        true => format!("{LARGE}; {}", ending(rng)),
        false => "SELECT".into(),
    };
    // A rewrite of the ledger would need a new copy of it, during which the target is no prefix.
    let spares_ledger = |sql: &String| !["account", "entry", "s.big"].iter().any(|table| sql.contains(table));
    let schema_change = move |rng: &mut Rng, db: &Db| match follows_schema {
        true => Some(seeded::random_transaction(rng, db)).filter(spares_ledger).unwrap_or("SELECT".into()),
        false => {
            let harmless =
                ["TRUNCATE s.t", "VACUUM FULL s.p0", "CREATE INDEX spare ON s.t (v)", "DROP INDEX s.spare"];
            rng.choice(harmless).unwrap_or_default().into()
        }
    };
    Background::repeat([
        client(source, 10, seed, |_, _| "SELECT transfer(1)".into()),
        client(source, 10, seed + 1, |_, _| "SELECT transfer(2)".into()),
        client(source, 30, seed, prepared),
        client(source, 400, seed, large),
        client(source, 50, seed, |_, _| seeded::WRITES.into()),
        client(source, 1000, seed, schema_change),
    ])
}

/// Fails the test if it ever sees anything but a prefix.
pub fn reader(target: &Db) -> Background {
    let (target, sql) = (target.clone(), format!("{} UNION ALL {BULK_FAULTS}", ledger::FAULTS));
    Background::repeat([move || {
        sleep(Duration::from_millis(50));
        let faults = target.attempt(&sql).inspect_err(|_| target.disconnect());
        faults.inspect(|faults| assert!(faults.is_empty(), "the target is no prefix: {faults:?}")).is_ok()
    }])
}
