//! The source never reports a gap, so pgbraid must: with status 4, the cause and the fix.

use pgbraid_sandbox::Shutdown;

use crate::support::{Db, Fixture, until};

const SCHEMA: &str = "CREATE TABLE t (id int PRIMARY KEY)";

fn subscribed() -> Fixture {
    let f = Fixture::new(SCHEMA);
    f.source.run("INSERT INTO t VALUES (1)");
    f.catch_up(&[]);
    f.source.until("SELECT NOT bool_or(active) FROM pg_replication_slots");
    f
}

#[track_caller]
fn assert_refused(f: &Fixture, cause: &str) -> String {
    let before = f.target.rows("TABLE t");
    let refusal = f.expect(&["run"], 4, &[cause, "pgbraid drop"]);
    assert_eq!(f.target.rows("TABLE t"), before);
    refusal
}

#[test]
fn a_restored_target_is_refused() {
    let f = subscribed();
    f.target.disconnect();
    let backup = f.target_server().create_database(&format!("TEMPLATE {}", f.target.name)).unwrap();
    f.source.run("INSERT INTO t VALUES (2)");
    f.catch_up(&[]);
    assert_refused(&f.another("sub", &f.source, &backup.into()), "restored from a backup");
}

#[test]
fn a_dropped_slot_is_not_recreated_and_a_recreated_one_is_refused() {
    let f = subscribed();
    f.source.run("SELECT pg_drop_replication_slot('sub')");
    f.source.run("INSERT INTO t VALUES (2)");
    assert_refused(&f, "slot does not exist");
    assert!(f.slots().is_empty());
    f.source.run("SELECT pg_create_logical_replication_slot('sub', 'pgoutput')");
    let refusal = assert_refused(&f, "past changes that the target does not have");

    f.paste(&refusal, "drop", "--yes");
    f.target.run("TRUNCATE t");
    f.catch_up(&[]);
    f.assert_equal(&[]);
}

#[test]
fn a_slot_that_is_advanced_under_a_running_daemon_ends_it() {
    let mut f = subscribed();
    f.follow(&[]);
    f.daemon().signal(rustix::process::Signal::STOP).unwrap();
    f.source.until("SELECT count(pg_terminate_backend(active_pid)) = 0 FROM pg_replication_slots");
    f.source.run("INSERT INTO t VALUES (2)");
    f.source.run("SELECT pg_replication_slot_advance('sub', pg_current_wal_flush_lsn())");
    f.daemon().signal(rustix::process::Signal::CONT).unwrap();
    f.await_exit(4, &["past changes that the target does not have"]);
}

#[test]
fn an_invalidated_slot_is_refused() {
    let f = subscribed();
    f.source_server().configure("max_slot_wal_keep_size", "0").unwrap();
    until("the slot to be lost", || {
        f.source.script("INSERT INTO t SELECT max(id) + 1 FROM t; SELECT pg_switch_wal(); CHECKPOINT;");
        f.source.holds("SELECT wal_status = 'lost' FROM pg_replication_slots")
    });
    assert_refused(&f, "invalidated");
}

#[test]
fn another_cluster_or_database_is_refused() {
    let f = subscribed();
    for server in [f.source_server(), f.target_server()] {
        let other = Db::from(server.create_database("").unwrap());
        other.run(&format!("{SCHEMA}; CREATE PUBLICATION pub FOR ALL TABLES"));
        let misdirected = f.another("sub", &other, &f.target);
        assert_refused(&misdirected, "not the cluster and database");
        misdirected.expect(&["wait"], 1, &["--source"]);
        misdirected.expect(&["drop", "--yes"], 1, &["--source"]);
    }
}

#[test]
fn an_lsn_beyond_the_end_of_the_wal_is_refused() {
    let f = subscribed();
    f.target.run("UPDATE pgbraid.progress SET lsn = lsn + 1000000000");
    assert_refused(&f, "WAL ends at");
}

#[test]
fn a_timeline_that_forked_behind_the_target_is_refused() {
    let f = subscribed();
    let standby = f.source_server().standby().unwrap();
    standby.promote().unwrap();
    f.source.run("INSERT INTO t VALUES (2)");
    f.catch_up(&[]);
    let promoted = Db::from(standby.database(&f.source.name));
    promoted.run("SELECT pg_create_logical_replication_slot('sub', 'pgoutput')");
    promoted.run("INSERT INTO t SELECT generate_series(3, 5000)");
    assert_refused(&f.another("sub", &promoted, &f.target), "another timeline");
}

#[test]
fn a_timeline_that_forked_ahead_of_the_target_is_followed() {
    let f = subscribed();
    f.source.run("INSERT INTO t VALUES (2)");
    // Recovery keeps the slot, and its end starts a new timeline.
    f.source_server().stop(Shutdown::Fast).unwrap();
    std::fs::write(f.source_server().folder().join("data/standby.signal"), "").unwrap();
    f.source_server().start().unwrap();
    f.source_server().promote().unwrap();
    f.source.run("INSERT INTO t VALUES (3)");
    f.expect(&["run", "--until-caught-up"], 0, &["following the source onto timeline"]);
    f.assert_equal(&[]);
}

#[test]
fn a_missing_publication_is_refused_before_anything_is_made() {
    let f = Fixture::new(SCHEMA);
    f.expect(&["run", "--publication=typo"], 4, &["\"typo\" does not exist", "\"pub\""]);
    assert!(f.slots().is_empty());
    assert!(f.target.holds("SELECT to_regnamespace('pgbraid') IS NULL"));
}

#[test]
fn a_publication_that_is_dropped_ends_the_daemon() {
    let mut f = subscribed();
    f.follow(&[]);
    f.source.run("DROP PUBLICATION pub");
    f.await_exit(4, &["publication", "pgbraid drop"]);
}

#[test]
fn a_change_made_while_the_publication_was_missing_is_not_passed_in_silence() {
    let f = subscribed();
    f.source.script("DROP PUBLICATION pub; INSERT INTO t VALUES (2); CREATE PUBLICATION pub FOR ALL TABLES;");
    f.expect(&["run", "--until-caught-up"], 4, &["a publication was missing", "pgbraid drop"]);
}

#[test]
fn a_newer_state_is_refused_by_every_command() {
    let f = subscribed();
    f.target.run("UPDATE pgbraid.version SET version = 1000");
    for command in
        [&["run"][..], &["wait"], &["drop", "--yes"], &["resync", "t", "--yes"], &["skip", "--lsn=0/1"]]
    {
        f.expect(command, 1, &["version 1000", "newer version of pgbraid"]);
    }
    assert_eq!(f.slots(), ["sub"]);
}
