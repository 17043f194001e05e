//! Each kind of change is noticed, also while no daemon is running.

use super::*;
use crate::support::{Background, assert_says};

const VERSIONS: &str = "SELECT xmin FROM t ORDER BY id";

#[test]
fn altered_values_are_repaired_without_the_user() {
    let swap = "ALTER TABLE t RENAME v TO x; ALTER TABLE t RENAME w TO v; ALTER TABLE t RENAME x TO w";
    let f = subscribed(TABLE, ALL);
    for change in [
        "ALTER TABLE t ALTER v TYPE int USING v * 100",
        swap,
        "ALTER TABLE t DROP w; ALTER TABLE t ADD w int DEFAULT 7",
        "ALTER TABLE t SET UNLOGGED; INSERT INTO t VALUES (4), (5); ALTER TABLE t SET LOGGED; UPDATE t SET w = 0 WHERE id = 5",
        "ALTER TABLE t ALTER id TYPE int USING id + 1; UPDATE t SET w = 1 WHERE id = 6",
    ] {
        f.source.script(change);
        f.expect(&["run", "--until-caught-up", "--exit-on-error"], 0, &["repaired"]);
        assert_replica(&f.source, &f.target);
    }
}

#[test]
fn a_column_that_comes_back_after_a_look_loses_its_old_values() {
    let f = subscribed(TABLE, OWN);
    for change in ["ALTER TABLE t DROP w", "ALTER TABLE t ADD w int"] {
        f.source.run(change);
        f.catch_up(&[]);
    }
    f.assert_equal(&[]);
}

#[test]
fn a_rewritten_table_without_a_key_is_repaired() {
    let f = subscribed(&TABLE.replace("PRIMARY KEY", ""), OWN);
    f.source.script("ALTER TABLE t ALTER v TYPE int USING v * 100; UPDATE t SET w = 0 WHERE id = 1;");
    f.catch_up(&[]);
    f.assert_equal(&[]);
}

#[test]
fn a_repair_under_load_keeps_the_table_readable_and_the_targets_own_columns() {
    let mut f = subscribed(TABLE, OWN);
    f.source.run("INSERT INTO t SELECT i, i FROM generate_series(4, 5000) i");
    f.target.run("ALTER TABLE t ADD own int DEFAULT 1");
    f.follow(&[]);
    f.target.run("UPDATE t SET own = 2");
    let churn = "DELETE FROM t WHERE id = (SELECT max(id) FROM t); INSERT INTO t VALUES (5000 + txid_current() % 9999, 1)";
    let (writers, target) = (Background::writers(&f.source, [churn]), f.target.clone());
    let reader = Background::repeat([move || {
        assert_eq!(target.count("t"), 5000);
        true
    }]);
    f.source.run("ALTER TABLE t ALTER v TYPE int USING v + 1");
    f.wait();
    drop((writers, reader));
    f.wait();
    assert_replica(&f.source, &f.target);
    assert_eq!(f.target.count("t WHERE id < 5000 AND own = 2"), 4999);
}

#[test]
fn maintenance_causes_no_report_and_no_write() {
    let repack = "ALTER TABLE t ALTER v TYPE int USING v + 0";
    for (publication, schema) in [(OWN, TABLE), (ALL, TABLE), (VIA_ROOT, PARTITIONED)] {
        let mut f = subscribed(schema, publication);
        f.on_both("ALTER TABLE t ADD filled int DEFAULT 7");
        f.follow(&[]);
        let versions = f.target.rows(VERSIONS);
        for command in ["VACUUM FULL t", "REINDEX TABLE t", repack] {
            f.source.run(command);
            f.wait();
        }
        assert_eq!((f.target.rows(VERSIONS), reports(&f)), (versions, Vec::new()));
        assert!(!f.log().contains("drift") && !f.log().contains("repair"), "{}", f.log());
    }
}

#[test]
fn a_new_column_with_the_same_default_and_a_new_partition_need_no_comparison() {
    for (publication, schema, change) in [
        (ALL, TABLE, "ALTER TABLE t ADD paid bool DEFAULT true"),
        (VIA_ROOT, PARTITIONED, "CREATE TABLE t3 PARTITION OF t FOR VALUES FROM (10) TO (20)"),
    ] {
        let f = subscribed(schema, publication);
        f.on_both(change);
        f.source.run("INSERT INTO t VALUES (15)");
        let log = f.expect(&["run", "--until-caught-up"], 0, &[]);
        assert!(!log.contains("comparing"), "{log}");
        f.assert_equal(&[]);
    }
}

#[test]
fn a_table_that_is_truncated_all_the_time_does_not_hold_up_wait() {
    let mut f = subscribed(TABLE, ALL);
    f.follow(&[]);
    let _writers = Background::writers(&f.source, [format!("SELECT pg_sleep(0.1); TRUNCATE t; {ROWS}")]);
    f.wait();
}

#[test]
fn rows_that_only_the_target_has_are_never_deleted_unasked() {
    let mut f = subscribed(TABLE, ALL);
    f.target.run("INSERT INTO t VALUES (99)");
    f.source.script("ALTER TABLE t SET UNLOGGED; INSERT INTO t VALUES (4); ALTER TABLE t SET LOGGED;");
    f.expect(&["run", "--until-caught-up", "--exit-on-error"], 1, &["1 extra", "unlogged"]);
    assert_eq!(f.target.rows("SELECT id FROM t ORDER BY 1"), ["1", "2", "3", "99"]);
    f.start(&[]);
    await_report(&mut f, "1 extra");
    f.expect(&["cutover", "--yes"], 1, &["has drifted"]);
    f.expect(&["accept", "t"], 0, &[]);
    f.wait();
    assert_eq!(f.target.rows("SELECT id FROM t ORDER BY 1"), ["1", "2", "3", "4", "99"]);
    f.expect(&["verify"], 0, &["accepted"]);
    f.expect(&["accept", "--undo", "t"], 0, &[]);
    f.expect(&["wait", "--timeout=300ms"], 5, &[]);
    f.expect(&["verify"], 3, &["1 extra"]);
    expect_working_remedy(&mut f, "no longer accepted");
}

#[test]
fn a_table_that_may_keep_extra_rows_gets_no_second_version_of_its_rows() {
    let migration = "ALTER TABLE t ALTER id TYPE int USING id + 100";
    for publication in [OWN, "FOR TABLE t WITH (publish = 'insert, update')"] {
        let mut f = subscribed(TABLE, publication);
        f.expect(&["accept", "t"], 0, &[]);
        f.source.run(migration);
        f.start(&[]);
        await_report(&mut f, "earlier versions");
        f.expect(&["verify"], 3, &["3 missing"]);
        f.target.run(migration);
        f.wait();
        assert_replica(&f.source, &f.target);
    }
}

#[test]
fn values_that_may_be_the_targets_own_are_never_overwritten_unasked() {
    let swap = "ALTER TABLE t RENAME v TO x; ALTER TABLE t RENAME w TO v; ALTER TABLE t RENAME x TO w";
    for (change, flags) in [
        ("VACUUM FULL t", &[][..]),
        (&format!("{swap}; INSERT INTO t VALUES (4, 1, 2); {swap}"), &[]),
        ("ALTER TABLE t ALTER v TYPE int USING v + 1", &["--on-conflict=target-wins"]),
    ] {
        let mut f = subscribed(TABLE, ALL);
        f.target.run("UPDATE t SET w = 99 WHERE id = 1");
        f.source.script(change);
        f.start(flags);
        await_report(&mut f, " changed");
        f.expect(&["accept", "t"], 0, &[]);
        f.wait();
        assert_eq!(f.target.count("t WHERE w = 99"), 1);
    }
}

#[test]
fn a_new_column_is_no_excuse_for_a_missing_row() {
    let f = subscribed(TABLE, OWN);
    f.target.run("DELETE FROM t WHERE id = 1");
    f.on_both("ALTER TABLE t ADD x int");
    f.source.run("UPDATE t SET v = 0");
    f.expect(&["run", "--until-caught-up", "--exit-on-error"], 1, &["the row is missing"]);
}

#[test]
fn rows_that_a_root_or_a_narrowed_publication_has_lost_are_reported() {
    let gone_again = "CREATE TABLE t3 PARTITION OF t FOR VALUES FROM (10) TO (20); INSERT INTO t VALUES (15); DROP TABLE t3";
    let narrowed = "ALTER PUBLICATION pub SET (publish = 'insert'); DELETE FROM t WHERE id = 3;
                    ALTER PUBLICATION pub SET (publish = 'insert, update, delete, truncate')";
    let mut f = subscribed(PARTITIONED, VIA_ROOT);
    f.target.run("CREATE TABLE t3 PARTITION OF t FOR VALUES FROM (10) TO (20)");
    for (change, cause) in [
        (gone_again, "a partition came and went"),
        ("TRUNCATE t1", "t1 was truncated"),
        (narrowed, "a publication was altered"),
        ("INSERT INTO t VALUES (4); ALTER TABLE t DETACH PARTITION t2", "t2 was detached"),
    ] {
        f.source.script(change);
        f.start(&[]);
        await_report(&mut f, cause);
        f.expect(&["verify"], 3, &["extra"]);
        expect_working_remedy(&mut f, cause);
        f.stop();
    }
}

#[test]
fn the_rows_of_an_attached_partition_arrive() {
    let f = subscribed(PARTITIONED, VIA_ROOT);
    f.target.run("CREATE TABLE rest PARTITION OF t DEFAULT");
    f.source.run(
        "CREATE TABLE t3 (LIKE t INCLUDING ALL); INSERT INTO t3 VALUES (15), (16);
         ALTER TABLE t ATTACH PARTITION t3 FOR VALUES FROM (10) TO (20); UPDATE t SET v = 1",
    );
    f.catch_up(&[]);
    assert_replica(&f.source, &f.target);
}

#[test]
fn parents_and_partitions_are_compared() {
    let mut f = subscribed(PARTITIONED, OWN);
    f.follow(&[]);
    for (change, cause) in [
        ("ALTER TABLE t DETACH PARTITION t1", "only on the target"),
        ("ALTER TABLE t ATTACH PARTITION t1 FOR VALUES FROM (0) TO (3)", "only on the source"),
        ("DROP TABLE t1", "has this partition and its rows only on the target"),
    ] {
        f.source.run(change);
        f.expect(&["verify"], 3, &[cause]);
        expect_working_remedy(&mut f, cause);
    }
}

#[test]
fn an_archive_keeps_old_partitions_once_its_table_is_accepted() {
    let mut f = subscribed(PARTITIONED, OWN);
    f.source.run("DROP TABLE t1");
    assert_says(&reports(&f).concat(), &["\"t1\"", "pgbraid accept"]);
    f.expect(&["accept", "nothing"], 1, &["no table"]);
    f.paste(&f.expect(&["status"], 0, &[]), "accept", "");
    f.source.run("DROP TABLE t2");
    f.follow(&[]);
    f.expect(&["verify"], 0, &[]);
    assert_eq!((f.target.count("t"), reports(&f)), (3, Vec::new()));
}

#[test]
fn a_table_that_stays_unlogged_is_reported() {
    let mut f = subscribed(TABLE, ALL);
    f.follow(&[]);
    f.source.script("ALTER TABLE t SET UNLOGGED; INSERT INTO t VALUES (4);");
    f.await_log("no longer published");
    expect_working_remedy(&mut f, "it is unlogged on the source");
}

#[test]
fn a_migration_that_reaches_the_target_after_its_repair_is_reported() {
    let (mut f, migration) = (subscribed(TABLE, OWN), "ALTER TABLE t ALTER v TYPE int USING v * 100");
    f.follow(&[]);
    f.source.run(migration);
    f.settle();
    f.target.run(migration);
    expect_working_remedy(&mut f, "on the target, column \"v\" was rewritten");
}

#[test]
fn conflicts_block_again_after_a_repair() {
    let mut f = subscribed(TABLE, OWN);
    f.source.run("ALTER TABLE t ALTER v TYPE int USING v * 100");
    f.follow(&[]);
    f.until("a new stream", |f| f.target.holds("SELECT epoch > 3 FROM pgbraid.progress"));
    f.target.run("DELETE FROM t");
    f.source.run("UPDATE t SET v = 0");
    f.await_blocked("the row is missing");
}

#[test]
fn updates_go_on_when_a_table_loses_its_key() {
    for flags in [&["--keyless=full"][..], &["--keyless=exclude"], &[]] {
        let mut f = Fixture::unpublished(TABLE);
        f.source.run(ROWS);
        f.follow(flags);
        f.expect(&["pause"], 0, &[]);
        f.source.run("ALTER TABLE t DROP CONSTRAINT t_pkey");
        f.until("an update to work", |f| f.source.attempt("UPDATE t SET v = 0").is_ok());
        f.expect(&["resume"], 0, &[]);
        if flags != ["--keyless=full"] {
            f.await_log("no longer published");
            await_report(&mut f, "no usable replica identity");
            f.expect(&["wait", "--timeout=300ms"], 5, &[]);
            f.source.run("ALTER TABLE t ADD PRIMARY KEY (id)");
        }
        f.settle();
    }
}

#[test]
fn a_partition_with_another_identity_is_reported_before_its_first_update() {
    let full = "ALTER TABLE t REPLICA IDENTITY FULL; ALTER TABLE t1 REPLICA IDENTITY FULL; ALTER TABLE t2 REPLICA IDENTITY FULL";
    let mut f = subscribed(&format!("{PARTITIONED}; {full}"), VIA_ROOT);
    f.follow(&[]);
    f.target.run("CREATE TABLE t3 PARTITION OF t FOR VALUES FROM (10) TO (20)");
    f.source.run("CREATE TABLE t3 PARTITION OF t FOR VALUES FROM (10) TO (20); INSERT INTO t VALUES (15)");
    expect_working_remedy(&mut f, "its replica identity differs");
    f.source.run("UPDATE t SET v = 0");
    f.settle();
}
