//! `--commit-order relaxed`: independent batches commit as they finish, exactly once.

use crate::support::{Db, Fixture, ledger};

const SCHEMA: &str = "
    CREATE TABLE first (id int PRIMARY KEY, n int);
    CREATE TABLE later (id int, pad text);
    CREATE TABLE guarded (id int PRIMARY KEY, pad text, code int UNIQUE)";
const FLAGS: [&str; 2] = ["--commit-order=relaxed", "--memory=1MB"];

fn inserts(table: &str) -> String {
    format!(
        "DO $$ BEGIN FOR i IN 1..500 LOOP INSERT INTO {table} VALUES (i, repeat('x', 500)); COMMIT; END LOOP; END $$"
    )
}

/// A running subscription whose oldest batch waits until the result is dropped.
fn stuck() -> (Fixture, Db) {
    let mut f = Fixture::new(SCHEMA);
    f.source.run("INSERT INTO first VALUES (1, 0)");
    f.follow(&FLAGS);
    let holder = f.target.begin("SELECT FROM first FOR UPDATE");
    f.source.run("UPDATE first SET n = 1");
    f.target.await_lock_wait("pgbraid writer");
    (f, holder)
}

/// `later` has no key, so a transaction that came twice would show.
#[test]
fn what_has_overtaken_is_not_repeated_after_a_kill_whichever_order_comes_next() {
    for next in ["--commit-order=relaxed", "--commit-order=strict"] {
        let (mut f, holder) = stuck();
        f.source.run(&inserts("later"));
        f.target.until("SELECT count(*) > 300 FROM later");
        assert_eq!(f.target.rows("SELECT n FROM first"), ["0"]);
        f.kill();
        drop(holder);
        let refusal = f.expect(&["drop", "--keep-slot", "--yes"], 1, &["caught up"]);
        match next {
            "--commit-order=relaxed" => _ = f.paste(&refusal, "run", ""),
            _ => _ = f.catch_up(&[next]),
        }
        f.assert_equal(&[]);
        assert_eq!(f.target.count("pgbraid.overtaken"), 0);
    }
}

#[test]
fn a_batch_with_a_shared_row_or_a_second_unique_index_waits_its_turn() {
    for (table, sql) in [
        ("guarded", inserts("guarded")),
        ("later", inserts("later").replace("COMMIT", "UPDATE first SET n = i; COMMIT")),
    ] {
        let (mut f, holder) = stuck();
        f.source.run(&sql);
        f.target.until("SELECT (report -> 'counters' ->> 'order_waits')::int > 0 FROM pgbraid.status");
        assert_eq!(f.target.count(table), 0);
        drop(holder);
        f.settle();
    }
}

#[test]
fn kills_and_crashes_under_load_lose_and_repeat_nothing_and_verify_sees_no_fault() {
    let mut f = Fixture::new(&format!("{}; {SCHEMA}", ledger::SCHEMA));
    f.follow(&FLAGS);
    let clerks = ledger::clerks(&f.source, 2);
    for round in 0..4 {
        f.kill();
        f.source.run(&inserts("later"));
        f.start(&FLAGS);
        ledger::await_arrivals(&f.target);
        if round % 2 == 1 {
            f.crash_target();
        }
    }
    f.wait();
    f.expect(&["verify"], 0, &[]);
    drop(clerks);
    f.settle();
}

#[test]
fn it_does_not_go_with_two_phase() {
    Fixture::new(SCHEMA).expect(&["run", FLAGS[0], "--two-phase"], 2, &["Leave one of them out"]);
}

#[test]
fn a_timeline_that_forked_before_a_commit_out_of_turn_is_refused() {
    let (mut f, holder) = stuck();
    let standby = f.source_server().standby().unwrap();
    standby.promote().unwrap();
    f.source.run(&inserts("later"));
    f.target.until("SELECT count(*) > 300 FROM later");
    f.kill();
    drop(holder);
    let promoted = Db::from(standby.database(&f.source.name));
    promoted.run("SELECT pg_create_logical_replication_slot('sub', 'pgoutput')");
    promoted.run("INSERT INTO later SELECT generate_series(1, 20000)");
    f.another("sub", &promoted, &f.target).expect(&["run"], 4, &["another timeline"]);
}
