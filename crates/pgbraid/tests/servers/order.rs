//! The target always shows a prefix of the source's commits, each exactly once, and nothing is confirmed before it is
//! durable.

use pgbraid_sandbox::Shutdown;
use rustix::process::Signal;

use crate::support::{Fixture, ledger};

const PROGRESS: &str = "SELECT lsn FROM pgbraid.progress WHERE lane = 'main'";

fn await_confirmation(f: &Fixture) {
    let now: String = f.source.value("SELECT pg_current_wal_flush_lsn()");
    f.source.until(&format!("SELECT confirmed_flush_lsn >= '{now}' FROM pg_replication_slots"));
}

#[test]
fn a_backlog_is_batched_across_writers_and_seen_only_as_prefixes() {
    let f = Fixture::new(ledger::SCHEMA);
    f.catch_up(&[]);
    f.source.run("CALL transfers(1, 6000)");
    let _auditor = ledger::auditor(&f.target);
    let counters = f.catch_up(&["--writers=8", "--memory=2MB"]);
    f.assert_equal(&[]);
    assert!(counters["transactions"] >= 6000 && counters["batches"] < 3000, "{counters:?}");
    assert!(counters["overlapped"] > 0 && counters["replays"] == 0, "{counters:?}");
}

#[test]
fn one_writer_and_sixty_four_give_the_same_result() {
    let mut f = Fixture::new(ledger::SCHEMA);
    f.catch_up(&[]);
    for writers in ["--writers=1", "--writers=64"] {
        f.source.run("CALL transfers(1, 1000)");
        f.start(&[writers, "--memory=1MB"]);
        f.settle();
        f.stop();
    }
}

#[test]
fn a_later_batch_works_ahead_but_does_not_commit_before_an_earlier_one() {
    let mut f = Fixture::new(
        "CREATE TABLE first (id int PRIMARY KEY); CREATE TABLE later (id int PRIMARY KEY, pad text)",
    );
    f.source.run("INSERT INTO first VALUES (1)");
    f.follow(&["--memory=1MB"]);
    let holder = f.target.begin("SELECT FROM first FOR UPDATE");
    f.source.run("DELETE FROM first");
    f.target.await_lock_wait("pgbraid writer");
    f.source.run("DO $$ BEGIN FOR i IN 1..500 LOOP INSERT INTO later VALUES (i, repeat('x', 500)); COMMIT; END LOOP; END $$");
    f.target.until("SELECT pg_relation_size('later') > 0");
    assert_eq!(f.target.count("later"), 0);
    drop(holder);
    f.settle();
}

#[test]
fn kills_lose_and_repeat_nothing() {
    let mut f = Fixture::new(ledger::SCHEMA);
    f.follow(&[]);
    let (clerks, _auditor) = (ledger::clerks(&f.source, 3), ledger::auditor(&f.target));
    for writers in ["--writers=8", "--writers=1", "--writers=3"].repeat(2) {
        ledger::await_arrivals(&f.target);
        f.kill();
        f.source.run("CALL transfers(0, 400)");
        f.start(&[writers, "--memory=1MB"]);
    }
    drop(clerks);
    f.settle();
}

#[test]
fn crashes_of_either_server_and_lost_connections_lose_and_repeat_nothing() {
    let mut f = Fixture::new(ledger::SCHEMA);
    f.follow(&[]);
    let (clerks, _auditor) = (ledger::clerks(&f.source, 3), ledger::auditor(&f.target));
    let sever = |name: &str| {
        format!(
            "SELECT count(pg_terminate_backend(pid)) > 0 FROM pg_stat_activity WHERE application_name LIKE '{name}'"
        )
    };
    let faults: [&dyn Fn(&Fixture); 6] = [
        &Fixture::crash_target,
        &Fixture::crash_source,
        &|f| f.target.until(&sever("pgbraid writer 1 %")),
        &|f| f.source.until(&sever("sub")),
        &|f| f.target.until(&sever("pgbraid control %")),
        &|f| f.source_server().restart(Shutdown::Fast).unwrap(),
    ];
    for fault in faults {
        ledger::await_arrivals(&f.target);
        fault(&f);
        clerks.await_more(30);
    }
    drop(clerks);
    f.settle();
}

#[test]
fn what_is_confirmed_survives_a_crash_of_a_target_that_commits_lazily() {
    let mut f = Fixture::new(ledger::SCHEMA);
    f.target_server().configure("synchronous_commit", "off").unwrap();
    f.target_server().configure("wal_writer_delay", "10s").unwrap();
    f.follow(&[]);
    f.source.run("CALL transfers(1, 5)");
    await_confirmation(&f);
    f.kill();
    f.crash_target();
    f.assert_equal(&[]);
    f.start(&[]);
    f.settle();
}

#[test]
fn keepalives_confirm_nothing_past_a_stuck_transaction() {
    let mut f = Fixture::unpublished("CREATE TABLE t (id int PRIMARY KEY); CREATE TABLE noise (id int)");
    f.publish("FOR TABLE t");
    f.follow(&[]);
    let holder = f.target.begin("LOCK t IN SHARE MODE");
    f.source.run("INSERT INTO t VALUES (1)");
    f.target.await_lock_wait("pgbraid writer");
    f.source.run("INSERT INTO noise SELECT generate_series(1, 1000)");
    let end: String = f.source.value("SELECT pg_current_wal_flush_lsn()");
    f.source.until(&format!("SELECT sent_lsn >= '{end}' FROM pg_stat_replication"));
    let now: String = f.source.value("SELECT now()");
    f.source.until(&format!("SELECT reply_time > '{now}' FROM pg_stat_replication"));
    let progress: String = f.target.value(PROGRESS);
    assert!(f.source.holds(&format!("SELECT confirmed_flush_lsn <= '{progress}' FROM pg_replication_slots")));
    f.kill();
    drop(holder);
    f.catch_up(&[]);
    f.assert_equal(&["noise"]);
}

#[test]
fn unpublished_work_does_not_hold_wal() {
    let mut f = Fixture::new("CREATE TABLE t (id int PRIMARY KEY)");
    f.follow(&[]);
    let elsewhere = f.source_server().create_database("").unwrap();
    elsewhere.run("CREATE TABLE noise AS SELECT generate_series(1, 1000)").unwrap();
    await_confirmation(&f);
    f.kill();
    f.source.run("INSERT INTO t VALUES (1)");
    f.catch_up(&[]);
    f.assert_equal(&[]);
}

#[test]
fn a_successor_waits_for_a_commit_that_is_in_flight() {
    let mut f = Fixture::new("CREATE TABLE t (id int)");
    f.catch_up(&[]);
    f.source.run("INSERT INTO t VALUES (1)");
    let end: String = f.source.value("SELECT pg_current_wal_flush_lsn()");
    let last_writer =
        f.target.begin(&format!("INSERT INTO t VALUES (1); UPDATE pgbraid.progress SET lsn = '{end}'"));
    f.start(&[]);
    f.target.await_lock_wait("pgbraid");
    last_writer.run("COMMIT");
    f.settle();
}

#[test]
fn a_second_daemon_waits_and_then_takes_over() {
    let mut f = Fixture::new(ledger::SCHEMA);
    f.follow(&[]);
    let (clerks, _auditor) = (ledger::clerks(&f.source, 2), ledger::auditor(&f.target));
    let mut standby = f.another("sub", &f.source, &f.target);
    standby.start(&[]);
    standby.await_log("waiting to take over");
    f.kill();
    standby.await_log("streaming from");
    drop(clerks);
    standby.settle();
}

#[test]
fn a_frozen_daemon_that_wakes_after_a_takeover_changes_nothing() {
    let mut f = Fixture::new(ledger::SCHEMA);
    f.follow(&[]);
    let (clerks, _auditor) = (ledger::clerks(&f.source, 2), ledger::auditor(&f.target));
    ledger::await_arrivals(&f.target);
    f.daemon().signal(Signal::STOP).unwrap();
    clerks.await_more(20);
    f.target.run("SELECT pg_terminate_backend(pid) FROM pg_stat_activity WHERE application_name LIKE 'pgbraid control%'");
    f.source.run("SELECT pg_terminate_backend(active_pid) FROM pg_replication_slots");
    let mut successor = f.another("sub", &f.source, &f.target);
    successor.follow(&[]);
    f.daemon().signal(Signal::CONT).unwrap();
    f.await_log("waiting to take over");
    drop(clerks);
    successor.settle();
}

#[test]
fn a_stuck_target_does_not_stop_the_source_from_shutting_down() {
    let mut f = Fixture::new("CREATE TABLE t (id int PRIMARY KEY)");
    f.follow(&[]);
    let holder = f.target.begin("LOCK t IN SHARE MODE");
    f.source.run("INSERT INTO t VALUES (1)");
    f.target.await_lock_wait("pgbraid writer");
    f.source_server().restart(Shutdown::Fast).unwrap();
    drop(holder);
    f.settle();
}

#[test]
fn a_target_that_is_down_does_not_stop_the_source_from_shutting_down() {
    let mut f = Fixture::new("CREATE TABLE t (id int PRIMARY KEY)");
    f.follow(&[]);
    f.target_server().stop(Shutdown::Immediate).unwrap();
    f.source.run("INSERT INTO t VALUES (1)");
    f.source_server().restart(Shutdown::Fast).unwrap();
    f.target_server().start().unwrap();
    f.settle();
}

#[test]
fn a_transaction_larger_than_memory_arrives_whole() {
    let f = Fixture::new(ledger::SCHEMA);
    f.catch_up(&[]);
    f.source.run("CALL transfers(1, 50)");
    f.source.run("SELECT transfer(1) FROM generate_series(1, 8000)");
    f.source.run("CALL transfers(1, 50)");
    let _auditor = ledger::auditor(&f.target);
    let counters = f.catch_up(&["--memory=1MB"]);
    f.assert_equal(&[]);
    assert!(counters["large"] > 0, "{counters:?}");
}

#[test]
fn a_kill_inside_a_large_transaction_leaves_none_of_it() {
    let mut f = Fixture::new("CREATE TABLE bulk (id int, pad text); CREATE TABLE middle (id int)");
    f.follow(&["--memory=1MB"]);
    let holder = f.target.begin("LOCK middle IN SHARE MODE");
    // The second half keeps COMMIT from being sent along with the statement that waits.
    let half = "INSERT INTO bulk SELECT i, repeat('x', 200) FROM generate_series(1, 6000) i";
    f.source.run(&format!("{half}; INSERT INTO middle VALUES (1); {half}"));
    f.target.await_lock_wait("pgbraid");
    f.target.until("SELECT pg_relation_size('bulk') > 0");
    f.kill();
    drop(holder);
    assert_eq!(f.target.count("bulk"), 0);
    f.catch_up(&[]);
    f.assert_equal(&[]);
}

#[test]
fn both_databases_may_be_in_one_cluster() {
    let f = Fixture::new(ledger::SCHEMA);
    let mut f = f.another("near", &f.source, &f.source_server().create_database("").unwrap().into());
    f.target.run(ledger::SCHEMA);
    let clerks = ledger::clerks(&f.source, 2);
    f.follow(&[]);
    clerks.await_more(50);
    drop(clerks);
    f.settle();
}

#[test]
fn sigterm_ends_a_daemon_whose_writer_waits_for_a_lock() {
    let mut f = Fixture::new("CREATE TABLE t (id int)");
    f.follow(&[]);
    let holder = f.target.begin("LOCK t IN SHARE MODE");
    f.source.run("INSERT INTO t VALUES (1)");
    f.target.await_lock_wait("pgbraid writer");
    f.stop();
    drop(holder);
    f.catch_up(&[]);
    f.assert_equal(&[]);
}

/// PostgreSQL 18 sends Stream Abort for its sub-transactions, even to a client that asked for no streams.
#[test]
fn a_large_transaction_that_was_rolled_back_is_passed() {
    let f = Fixture::new("CREATE TABLE t (id int)");
    f.catch_up(&[]);
    f.source.script(
        "BEGIN; SAVEPOINT s; INSERT INTO t VALUES (0); RELEASE s; INSERT INTO t SELECT generate_series(1, 5000); ROLLBACK;
         INSERT INTO t VALUES (1);",
    );
    f.catch_up(&["--streaming=off"]);
    f.assert_equal(&[]);
}
