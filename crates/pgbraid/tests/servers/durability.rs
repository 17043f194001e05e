//! Nothing is confirmed before the target's synchronous standbys have it, and a restored disk snapshot is noticed.

use std::process::Command;

use pgbraid_sandbox::{Cluster, Shutdown};

use crate::support::{Db, Fixture};
use crate::synchronous::{kill_ahead_of_progress, make_synchronous};

const TABLE: &str = "CREATE TABLE t (id int PRIMARY KEY)";
const WAITING: &str =
    "FROM pg_stat_activity WHERE wait_event = 'SyncRep' AND application_name LIKE 'pgbraid%'";

/// Gives the target's server a synchronous standby that is down, and cancels each wait for it.
fn assert_waits_for_standby(f: &mut Fixture, server: &Cluster) {
    f.follow(&[]);
    server.configure("synchronous_standby_names", "absent").unwrap();
    // Commits wait only once the checkpointer has read the setting.
    f.target.run("CHECKPOINT");
    let start: String = f.source.value("INSERT INTO t VALUES (1) RETURNING pg_current_wal_insert_lsn()");
    let is_confirmed =
        format!("SELECT confirmed_flush_lsn > '{start}' FROM pg_replication_slots WHERE slot_name = 'sub'");
    for _ in 0..4 {
        f.target.until(&format!("SELECT count(pg_cancel_backend(pid)) > 0 {WAITING}"));
    }
    f.target.until(&format!("SELECT count(*) > 0 {WAITING}"));
    assert!(!f.source.holds(&is_confirmed));
    server.configure("synchronous_standby_names", "").unwrap();
    f.source.until(&is_confirmed);
    f.settle();
}

#[test]
fn a_cancelled_wait_for_the_targets_standby_confirms_nothing() {
    let base = Fixture::new(TABLE);
    assert_waits_for_standby(&mut base.another("sub", &base.source, &base.target), base.target_server());
}

#[test]
fn a_target_that_began_as_a_backup_of_the_source_waits_for_its_standby() {
    let base = Fixture::new(TABLE);
    let clone = base.source_server().standby().unwrap();
    clone.promote().unwrap();
    let target = Db::from(clone.database(&base.source.name));
    assert_waits_for_standby(&mut base.another("sub", &base.source, &target), &clone);
}

/// Runs a shell command in the folder of the server while it is stopped.
fn while_stopped(server: &Cluster, command: &str) {
    server.stop(Shutdown::Fast).unwrap();
    assert!(
        Command::new("sh").args(["-c", command]).current_dir(server.folder()).status().unwrap().success()
    );
    server.start().unwrap();
}

const TAKE_SNAPSHOT: &str = "cp -a data snapshot";
const RESTORE_SNAPSHOT: &str = "rm -r data && mv snapshot data";

#[test]
fn a_source_that_was_restored_and_written_past_the_target_is_refused() {
    let f = Fixture::new(TABLE);
    f.catch_up(&[]);
    while_stopped(f.source_server(), TAKE_SNAPSHOT);
    f.source.run("INSERT INTO t VALUES (1)");
    f.catch_up(&[]);
    while_stopped(f.source_server(), RESTORE_SNAPSHOT);
    f.source.script("INSERT INTO t VALUES (2); SELECT pg_switch_wal(); INSERT INTO t VALUES (3);");
    f.expect(&["run"], 4, &["no longer holds the transactions", "disk snapshot"]);
    assert_eq!(f.target.rows("TABLE t"), ["1"]);
}

#[test]
fn a_target_that_was_restored_with_its_allowance_is_refused() {
    let mut f = Fixture::unpublished(&format!("{TABLE}; CREATE TABLE noise (n int)"));
    f.publish("FOR TABLE t");
    f.follow(&[]);
    make_synchronous(&mut f);
    f.source.run("INSERT INTO t VALUES (1)");
    kill_ahead_of_progress(&mut f);
    f.source.run("RESET synchronous_commit");
    while_stopped(f.target_server(), TAKE_SNAPSHOT);
    f.start(&[]);
    f.source.run("INSERT INTO t VALUES (2)");
    f.kill();
    while_stopped(f.target_server(), RESTORE_SNAPSHOT);
    f.source_server().configure("synchronous_standby_names", "").unwrap();
    f.expect(&["run"], 4, &["past changes that the target does not have"]);
}

#[test]
fn the_stream_goes_on_when_its_progress_row_has_moved() {
    let mut f = Fixture::new("CREATE TABLE t (id int PRIMARY KEY)");
    f.follow(&[]);
    for (id, moves) in
        ["VACUUM FULL pgbraid.progress", "UPDATE pgbraid.progress SET lsn = lsn"].into_iter().enumerate()
    {
        f.target.run(moves);
        f.source.run(&format!("INSERT INTO t VALUES ({id})"));
        f.settle();
    }
}
