//! Tables that join, leave or are copied again while the others keep flowing.

use crate::support::{Background, Fixture, ledger};

const TALLY: &str = "CREATE TABLE late (id int PRIMARY KEY, n int)";

/// The ledger is published and flowing. The table `late` has rows, and is not.
fn flowing() -> Fixture {
    let mut f = Fixture::unpublished(&format!("{}; {TALLY}", ledger::SCHEMA));
    f.publish("FOR TABLE account, entry");
    f.source.run("INSERT INTO late SELECT generate_series(1, 100), 0");
    f.follow(&[]);
    f
}

/// Each change to `late` builds on the one before, and some touch the ledger too.
fn busy(f: &Fixture) -> Background {
    let grow = "INSERT INTO late SELECT max(id) + 1, 0 FROM late; SELECT transfer(1)";
    Background::writers(
        &f.source,
        [grow, "UPDATE late SET n = n + 1 WHERE id = (SELECT 1 + (random() * 50)::int)"],
    )
}

#[track_caller]
fn settle_without_tablesync_slot(f: &mut Fixture) {
    f.settle();
    f.source.until("SELECT array_agg(slot_name) = '{sub}' FROM pg_replication_slots");
}

#[test]
fn a_late_table_is_copied_while_the_rest_flows() {
    let mut f = flowing();
    let (gate, writers, _auditor) = (f.target.gate("late", "id = 99"), busy(&f), ledger::auditor(&f.target));
    f.source.run("ALTER PUBLICATION pub ADD TABLE late");
    f.target.await_lock_wait("pgbraid copy");
    ledger::await_arrivals(&f.target);
    f.expect_wait_timeout(&["\"late\""]);
    drop(gate);
    f.wait();
    writers.await_more(30);
    drop(writers);
    settle_without_tablesync_slot(&mut f);
}

#[test]
fn kills_while_a_table_joins_lose_nothing_and_leak_no_slot() {
    let mut f = flowing();
    let (copying, writers) = (f.target.gate("late", "id = 99"), busy(&f));
    f.target.run("SELECT pg_advisory_lock(2)");
    f.target.run(
        "ALTER TABLE late ADD CHECK (CASE WHEN n < 0 THEN pg_advisory_xact_lock_shared(2) IS NOT NULL END)",
    );
    f.source.run("ALTER PUBLICATION pub ADD TABLE late");
    f.target.await_lock_wait("pgbraid copy");
    f.kill();
    f.target.until("SELECT count(*) = 0 FROM pg_stat_activity WHERE application_name LIKE 'pgbraid copy%'");
    f.start(&[]);
    f.target.await_lock_wait("pgbraid copy");
    f.source.run("UPDATE late SET n = -1 WHERE id = 100");
    drop(copying);
    f.target.await_lock_wait("pgbraid tablesync writer");
    f.kill();
    f.target.run("SELECT pg_advisory_unlock(2)");
    f.start(&[]);
    f.wait();
    drop(writers);
    settle_without_tablesync_slot(&mut f);
}

#[test]
fn drop_removes_the_slot_of_a_table_that_was_joining() {
    let mut f = flowing();
    let _gate = f.target.gate("late", "true");
    f.source.run("ALTER PUBLICATION pub ADD TABLE late");
    f.target.await_lock_wait("pgbraid copy");
    f.kill();
    f.expect(&["drop", "--yes"], 0, &[]);
    f.source.until("SELECT count(*) = 0 FROM pg_replication_slots");
}

#[test]
fn a_transaction_that_straddles_the_addition_of_its_table_arrives_whole() {
    let mut f = flowing();
    let open = f.source.begin("INSERT INTO late VALUES (-1)");
    f.source.run("ALTER PUBLICATION pub ADD TABLE late");
    f.source.await_lock_wait("pgbraid snapshot");
    f.source.run("SELECT transfer(1)");
    f.target.until("SELECT count(*) = 1 FROM entry");
    open.run("INSERT INTO late VALUES (-2); COMMIT");
    settle_without_tablesync_slot(&mut f);
}

#[test]
fn new_and_attached_partitions_are_noticed() {
    let mut f = Fixture::unpublished(
        "CREATE TABLE t (id int PRIMARY KEY) PARTITION BY LIST (id); CREATE TABLE t1 PARTITION OF t DEFAULT",
    );
    f.publish("FOR TABLE t");
    f.follow(&[]);
    f.on_both("CREATE TABLE t3 (id int PRIMARY KEY)");
    f.target.run("CREATE TABLE t2 PARTITION OF t FOR VALUES IN (2); ALTER TABLE t ATTACH PARTITION t3 FOR VALUES IN (3)");
    f.source.run("INSERT INTO t3 VALUES (3)");
    f.source.run("CREATE TABLE t2 PARTITION OF t FOR VALUES IN (2); INSERT INTO t VALUES (1), (2)");
    f.source.run("ALTER TABLE t ATTACH PARTITION t3 FOR VALUES IN (3)");
    settle_without_tablesync_slot(&mut f);
}

#[test]
fn a_table_that_leaves_gets_its_last_changes_and_is_forgotten() {
    let mut f = Fixture::unpublished(&format!("{TALLY}; CREATE TABLE stays (id int)"));
    f.publish("FOR TABLE late, stays");
    f.catch_up(&[]);
    f.source.script(
        "INSERT INTO late VALUES (1); ALTER PUBLICATION pub DROP TABLE late; INSERT INTO late VALUES (2);",
    );
    f.follow(&[]);
    f.target.until("SELECT array_agg(table_name) = '{stays}' FROM pgbraid.member");
    assert_eq!(f.target.rows("SELECT id FROM late"), ["1"]);
}

#[test]
fn a_table_that_left_and_came_back_or_was_recreated_is_copied_again() {
    let mut f = Fixture::unpublished(TALLY);
    f.publish("FOR TABLE late");
    f.source.run("INSERT INTO late VALUES (1)");
    f.catch_up(&[]);
    let recreate = "ALTER TABLE late RENAME TO old; CREATE TABLE late (LIKE old INCLUDING ALL);
                    INSERT INTO late TABLE old; DROP TABLE old";
    for gap in ["ALTER PUBLICATION pub DROP TABLE late", recreate] {
        let insert = "INSERT INTO late SELECT max(id) + 1 FROM late";
        f.source.script(&format!("{gap}; {insert}; ALTER PUBLICATION pub ADD TABLE late;"));
        f.catch_up(&[]);
        f.assert_equal(&[]);
    }
}

#[test]
fn a_table_that_is_renamed_on_both_sides_goes_on() {
    let mut f = Fixture::new(TALLY);
    f.source.run("INSERT INTO late VALUES (1)");
    f.follow(&[]);
    f.on_both("ALTER TABLE late RENAME TO renamed");
    f.source.run("INSERT INTO renamed VALUES (2)");
    f.settle();
}

#[test]
fn resync_fixes_a_table_under_load() {
    let mut f = flowing();
    f.source.run("ALTER PUBLICATION pub ADD TABLE late");
    f.wait();
    let (writers, _auditor) = (busy(&f), ledger::auditor(&f.target));
    f.target.run("UPDATE late SET n = -1 WHERE id = 90; INSERT INTO late VALUES (-1)");
    f.expect(&["resync", "late"], 2, &["--yes"]);
    f.expect(&["resync", "nothing", "--yes"], 1, &["no table", "\"late\""]);
    f.expect(&["resync", "la*", "--yes"], 0, &["\"late\""]);
    f.wait();
    writers.await_more(30);
    drop(writers);
    settle_without_tablesync_slot(&mut f);
}

#[test]
fn resync_gets_past_a_conflict_in_its_table() {
    let mut f = Fixture::new(TALLY);
    f.follow(&[]);
    f.target.run("INSERT INTO late VALUES (1, -1)");
    f.source.run("INSERT INTO late VALUES (1, 1)");
    f.await_blocked("late_pkey");
    f.expect(&["resync", "late", "--yes"], 0, &[]);
    settle_without_tablesync_slot(&mut f);
    f.target.until("SELECT count(*) = 0 FROM pgbraid.blocked");
}

#[test]
fn a_late_table_that_holds_rows_is_not_emptied_unasked() {
    let mut f = flowing();
    f.target.run("INSERT INTO late VALUES (-1)");
    f.source.run("ALTER PUBLICATION pub ADD TABLE late");
    f.await_blocked("already holds rows");
    f.source.run("SELECT transfer(1)");
    f.target.until("SELECT count(*) = 1 FROM entry");
    assert_eq!(f.target.count("late"), 1);
    f.expect(&["resync", "late", "--yes"], 0, &[]);
    settle_without_tablesync_slot(&mut f);
}

/// The source sends nothing for the rows that a partition brings with it.
#[test]
fn resync_fetches_a_partition_that_was_attached_under_a_published_root() {
    let mut f = Fixture::unpublished(
        "CREATE TABLE t (id int PRIMARY KEY) PARTITION BY LIST (id); CREATE TABLE t1 PARTITION OF t DEFAULT",
    );
    f.publish("FOR TABLE t WITH (publish_via_partition_root)");
    f.follow(&[]);
    f.source.run("CREATE TABLE t2 (id int PRIMARY KEY); INSERT INTO t2 VALUES (2)");
    f.source.run("ALTER TABLE t ATTACH PARTITION t2 FOR VALUES IN (2)");
    f.expect(&["resync", "t", "--yes"], 0, &[]);
    f.settle();
}

#[test]
fn a_detached_partition_that_becomes_a_table_of_its_own_keeps_its_rows() {
    let mut f = Fixture::new(
        "CREATE TABLE t (id int PRIMARY KEY) PARTITION BY LIST (id); CREATE TABLE t1 PARTITION OF t FOR VALUES IN (1, 2)",
    );
    f.source.run("INSERT INTO t VALUES (1)");
    f.follow(&[]);
    f.on_both("ALTER TABLE t DETACH PARTITION t1");
    f.source.run("INSERT INTO t1 VALUES (2)");
    f.settle();
}

#[test]
fn resync_of_a_referenced_table_leaves_the_referring_rows() {
    let f = Fixture::new(&format!(
        "{TALLY}; CREATE TABLE child (id int PRIMARY KEY REFERENCES late ON DELETE CASCADE)"
    ));
    f.source.run("INSERT INTO late VALUES (1, 1); INSERT INTO child VALUES (1)");
    f.catch_up(&[]);
    f.target.run("UPDATE late SET n = 0");
    f.expect(&["resync", "late", "--yes"], 0, &[]);
    f.catch_up(&[]);
    f.assert_equal(&[]);
}
