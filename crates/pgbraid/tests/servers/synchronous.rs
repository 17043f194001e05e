//! Serving as a synchronous standby, empty transactions, and letting the source shut down.

use std::sync::{Arc, Mutex};

use pgbraid_sandbox::Shutdown;

use crate::streams::rows;
use crate::support::{Background, Db, Fixture, until};

const ITEM: &str = "CREATE TABLE item (id serial PRIMARY KEY, note text); CREATE TABLE noise (n int)";

fn fixture() -> Fixture {
    let mut f = Fixture::unpublished(ITEM);
    f.publish("FOR TABLE item");
    f
}

pub fn make_synchronous(f: &mut Fixture) {
    f.source_server().configure("synchronous_standby_names", "sub").unwrap();
    f.await_log("now a synchronous standby");
    f.source.until("SELECT bool_or(sync_state = 'sync') FROM pg_stat_replication");
    // Commits wait only once the checkpointer has read the setting.
    f.source.run("CHECKPOINT");
}

fn xids_used(db: &Db) -> u64 {
    db.value("SELECT pg_snapshot_xmax(pg_current_snapshot())")
}

#[test]
fn drop_says_how_to_release_the_commits_that_wait_for_it() {
    let mut f = fixture();
    f.follow(&[]);
    make_synchronous(&mut f);
    f.stop();
    let said = f.expect(&["drop", "--yes"], 0, &["Commits there hang"]);
    f.source.script(&crate::support::suggested_sql(&said));
    f.source.until("SELECT current_setting('synchronous_standby_names') = ''");
}

#[test]
fn a_commit_returns_only_when_it_is_visible_on_the_target() {
    let mut f = fixture();
    f.follow(&[]);
    make_synchronous(&mut f);
    for level in ["remote_write", "on", "remote_apply"] {
        f.source.run(&format!("SET synchronous_commit = {level}"));
        for size in [1, 1, 3000, 1, 70] {
            f.source.run(&format!("INSERT INTO item (note) SELECT 'x' FROM generate_series(1, {size})"));
            f.assert_equal(&["noise"]);
        }
    }
}

#[test]
fn no_acknowledged_commit_is_lost_in_a_crash_of_the_target() {
    let mut f = fixture();
    f.target_server().configure("wal_writer_delay", "10s").unwrap();
    f.follow(&[]);
    make_synchronous(&mut f);
    let acknowledged = Arc::new(Mutex::new(Vec::new()));
    let clients = Background::repeat((0..12).map(|_| {
        let (db, acknowledged) = (f.source.clone(), Arc::clone(&acknowledged));
        move || {
            let id: String = db.value("INSERT INTO item DEFAULT VALUES RETURNING id");
            db.run("INSERT INTO noise VALUES (1)");
            acknowledged.lock().unwrap().push(id);
            true
        }
    }));
    for _ in 0..4 {
        clients.await_more(100);
        f.target_server().stop(Shutdown::Immediate).unwrap();
        f.kill();
        f.target_server().start().unwrap();
        let ids = acknowledged.lock().unwrap().join(",");
        assert_eq!(
            f.target.rows(&format!("SELECT unnest('{{{ids}}}'::int[]) EXCEPT SELECT id FROM item")),
            [""; 0]
        );
        f.start(&[]);
    }
    drop(clients);
    f.wait();
    f.assert_equal(&["noise"]);
}

#[test]
fn commits_that_wait_together_share_a_flush() {
    let mut f = fixture();
    f.follow(&[]);
    make_synchronous(&mut f);
    let holder = f.target.begin("LOCK item");
    let clients: Vec<_> = (0..30)
        .map(|_| f.source.clone())
        .map(|db| std::thread::spawn(move || db.run("INSERT INTO item DEFAULT VALUES")))
        .collect();
    f.source.until("SELECT count(*) = 30 FROM pg_stat_activity WHERE wait_event = 'SyncRep'");
    drop(holder);
    clients.into_iter().for_each(|client| client.join().unwrap());
    f.assert_equal(&["noise"]);
    let counters = f.stop();
    assert!(counters["flushes"] - counters["idle_writes"] < 15, "{counters:?}");
}

#[test]
fn empty_transactions_of_every_kind_cost_the_target_no_transaction() {
    let mut f = fixture();
    let elsewhere = Db::from(f.source_server().create_database("").unwrap());
    elsewhere.run(ITEM);
    f.follow(if f.source.supports("two-phase decoding", 15) { &["--two-phase"] } else { &[] });
    make_synchronous(&mut f);
    let before = xids_used(&f.target);
    for _ in 0..150 {
        f.source.run("INSERT INTO noise VALUES (1)");
        f.source.run("INSERT INTO noise SELECT generate_series(1, 600)");
        f.source.run("BEGIN; INSERT INTO noise VALUES (1); PREPARE TRANSACTION 'empty'");
        f.source.run("COMMIT PREPARED 'empty'");
        elsewhere.run("INSERT INTO item DEFAULT VALUES");
    }
    let (used, counters) = (xids_used(&f.target) - before, f.stop());
    assert!(used < 75 && counters["batches"] == 0 && counters["prepared"] == 0, "{used}, {counters:?}");
    assert!(counters["empty"] >= 300, "{counters:?}");
}

#[test]
fn unpublished_commits_send_no_message_and_still_move_the_slot() {
    let mut f = fixture();
    f.follow(&[]);
    f.source.run("DO $$ BEGIN FOR n IN 1..2000 LOOP INSERT INTO noise VALUES (n); COMMIT; END LOOP; END $$");
    let end: String = f.source.value("SELECT pg_current_wal_flush_lsn()");
    f.source.until(&format!("SELECT confirmed_flush_lsn >= '{end}' FROM pg_replication_slots"));
    let counters = f.stop();
    assert_eq!(
        (counters["batches"], counters["empty"] >= 2000),
        (0, f.source.version() == 14),
        "{counters:?}"
    );
}

/// Leaves the slot ahead of the progress row, within its allowance.
pub fn kill_ahead_of_progress(f: &mut Fixture) {
    let is_ahead = |f: &Fixture| {
        let progress: String = f.target.value("SELECT lsn FROM pgbraid.progress");
        f.source.holds(&format!("SELECT confirmed_flush_lsn > '{progress}' FROM pg_replication_slots"))
    };
    until("the slot to be ahead", || {
        (0..30).for_each(|_| f.source.run("INSERT INTO noise VALUES (1)"));
        f.kill();
        f.target.until("SELECT count(*) = 0 FROM pg_stat_activity WHERE application_name LIKE 'pgbraid%'");
        is_ahead(f) || {
            f.start(&[]);
            false
        }
    });
    f.source.run("SET synchronous_commit = local");
}

#[test]
fn the_allowance_lets_it_resume_but_not_on_a_clone_that_lacks_a_change() {
    let mut f = fixture();
    f.follow(&[]);
    make_synchronous(&mut f);
    kill_ahead_of_progress(&mut f);
    f.target.disconnect();
    let clone = Db::from(f.target_server().create_database(&format!("TEMPLATE {}", f.target.name)).unwrap());
    f.start(&[]);
    f.source.run("SET synchronous_commit = on; INSERT INTO item DEFAULT VALUES");
    f.assert_equal(&["noise"]);
    f.kill();
    f.another("sub", &f.source, &clone).expect(&["run"], 4, &["past changes that the target does not have"]);
}

#[test]
fn it_notices_without_the_right_to_read_statistics() {
    let mut f = fixture();
    f.source.run(
        "CREATE ROLE reader LOGIN REPLICATION PASSWORD 'only-for-this-test'; GRANT SELECT ON item TO reader",
    );
    f.subscriber.source = f.source.login_as("reader", "only-for-this-test");
    f.follow(&[]);
    make_synchronous(&mut f);
    f.source_server().configure("synchronous_standby_names", "").unwrap();
    f.await_log("no longer a synchronous standby");
}

#[test]
fn no_command_waits_for_itself_in_a_shared_cluster() {
    let servers = Fixture::unpublished(ITEM);
    let target = Db::from(servers.source_server().create_database("").unwrap());
    target.run(&format!("{ITEM}; ALTER TABLE item ADD CHECK (note <> 'refused')"));
    let mut f = servers.another("sub", &servers.source, &target);
    f.follow(&["--keyless=full"]);
    make_synchronous(&mut f);
    f.source.run("INSERT INTO item DEFAULT VALUES");
    f.expect(&["resync", "item", "--yes"], 0, &[]);
    f.settle();
    f.source.run("SET synchronous_commit = local; INSERT INTO item (note) VALUES ('refused')");
    let (commit, _) = f.await_blocked("check constraint");
    f.expect(&["skip", "--lsn", &commit], 0, &[]);
    f.wait();
    f.stop();
    f.expect(&["drop", "--yes"], 0, &[]);
    assert_eq!(f.slots(), [""; 0]);
}

#[test]
fn a_fast_shutdown_of_the_source_first_hands_over_what_it_has() {
    let mut f = fixture();
    f.follow(&[]);
    f.source.run(&rows(1, 30_000));
    f.source_server().stop(Shutdown::Fast).unwrap();
    assert_eq!(f.target.count("item"), 30_000);
    f.source_server().start().unwrap();
}

#[test]
fn a_fast_shutdown_of_the_source_completes_whatever_ails_the_target() {
    for ailment in ["locked", "locked with a backlog", "conflict", "down"] {
        let mut f = fixture();
        f.follow(&["--memory=1MB", "--streaming=off"]);
        let holder = f.target.begin(if ailment.starts_with("locked") { "LOCK item" } else { "" });
        match ailment {
            "conflict" => f.target.run("INSERT INTO item VALUES (1)"),
            "down" => f.target_server().stop(Shutdown::Immediate).unwrap(),
            _ => {}
        }
        f.source.run(&rows(1, if ailment.ends_with("backlog") { 200_000 } else { 1 }));
        if ailment.starts_with("locked") {
            f.target.await_lock_wait("pgbraid writer");
        }
        let timeouts = |f: &Fixture| f.source_server().log().matches("replication timeout").count();
        let before = timeouts(&f);
        f.source_server().restart(Shutdown::Fast).unwrap();
        assert_eq!(timeouts(&f), before, "{ailment}");
        drop(holder);
        match ailment {
            "conflict" => f.target.run("DELETE FROM item"),
            "down" => f.target_server().start().unwrap(),
            _ => {}
        }
        f.wait();
        f.assert_equal(&["noise"]);
    }
}

#[test]
fn a_table_that_joins_misses_nothing_that_was_confirmed_under_the_allowance() {
    let mut f = Fixture::new(&format!("{ITEM}; ALTER TABLE noise REPLICA IDENTITY FULL"));
    f.follow(&[]);
    make_synchronous(&mut f);
    // Once the tablesync has a progress row, the progress row of the apply slot cannot move.
    f.target.run(
        "CREATE FUNCTION stall() RETURNS trigger LANGUAGE plpgsql AS $$ BEGIN
             IF NEW.lane = 'main' AND NEW.lsn <> OLD.lsn AND EXISTS (SELECT FROM pgbraid.progress WHERE lane = 'helper')
             THEN PERFORM pg_advisory_xact_lock_shared(1); END IF; RETURN NEW; END $$;
         CREATE TRIGGER stall BEFORE UPDATE ON pgbraid.progress FOR EACH ROW EXECUTE FUNCTION public.stall();
         ALTER TABLE pgbraid.progress ENABLE ALWAYS TRIGGER stall",
    );
    let gate = f.target.begin("SELECT pg_advisory_xact_lock(1)");
    let load = Background::writers(
        &f.source,
        ["SET LOCAL synchronous_commit = local; INSERT INTO noise VALUES (1)"],
    );
    f.expect(&["resync", "noise", "--yes"], 0, &[]);
    f.target.await_lock_wait("pgbraid writer");
    f.target
        .until("SELECT count(*) = 0 FROM pg_stat_activity WHERE application_name = 'pgbraid tablesync sub'");
    drop(load);
    f.target.run("SELECT pg_terminate_backend(pid) FROM pg_stat_activity WHERE application_name LIKE 'pgbraid writer%'");
    f.await_log("joined the stream");
    drop(gate);
    f.settle();
}

#[test]
fn the_tablesync_slot_releases_no_commit() {
    let mut f = Fixture::new(&format!("{ITEM}; ALTER TABLE noise REPLICA IDENTITY FULL"));
    f.source.run("INSERT INTO noise VALUES (1)");
    f.follow(&[]);
    f.target.run(
        "ALTER TABLE noise ADD CHECK (CASE WHEN n = 2 THEN pg_advisory_xact_lock_shared(2) IS NOT NULL END)",
    );
    let (copying, applying) =
        (f.target.gate("noise", "n = 1"), f.target.begin("SELECT pg_advisory_xact_lock(2)"));
    f.expect(&["resync", "noise", "--yes"], 0, &[]);
    f.target.await_lock_wait("pgbraid copy");
    f.source.run("INSERT INTO noise VALUES (2)");
    drop(copying);
    f.target.await_lock_wait("pgbraid tablesync writer");
    f.source.until("SELECT reply_time IS NOT NULL FROM pg_stat_replication WHERE application_name LIKE 'pgbraid tablesync%'");
    assert_eq!(
        f.source.count(
            "pg_stat_replication WHERE application_name LIKE 'pgbraid tablesync%' AND flush_lsn IS NULL"
        ),
        1
    );
    drop(applying);
    f.settle();
}

#[test]
fn a_new_table_that_is_locked_by_a_waiting_commit_does_not_stop_the_stream() {
    let mut f = fixture();
    f.follow(&[]);
    make_synchronous(&mut f);
    f.stop();
    let filter = if f.source.supports("row filters", 15) { "WHERE (n > 0)" } else { "" };
    f.source.run(&format!(
        "SET LOCAL synchronous_commit = local; ALTER PUBLICATION pub ADD TABLE noise {filter}"
    ));
    let source = f.source.clone();
    let waiting = std::thread::spawn(move || source.run("TRUNCATE noise; INSERT INTO noise VALUES (1)"));
    f.source.until("SELECT count(*) = 1 FROM pg_stat_activity WHERE wait_event = 'SyncRep'");
    f.start(&[]);
    f.settle();
    waiting.join().unwrap();
}

#[test]
fn a_lone_clients_commit_waits_for_a_lock_and_blocks_on_a_conflict_like_any_other() {
    let mut f = fixture();
    f.follow(&[]);
    make_synchronous(&mut f);
    for obstacle in
        ["LOCK item", "SELECT FROM pgbraid.progress FOR UPDATE", "INSERT INTO item VALUES (63); COMMIT"]
    {
        (0..20).for_each(|_| f.source.run("INSERT INTO item DEFAULT VALUES"));
        let (holder, source) = (f.target.begin(obstacle), f.source.clone());
        let client = std::thread::spawn(move || source.run("INSERT INTO item DEFAULT VALUES"));
        if obstacle.ends_with("COMMIT") {
            f.await_blocked("item_pkey");
            holder.run("DELETE FROM item WHERE id = 63");
        } else {
            f.target.until("SELECT count(*) > 0 FROM pg_locks WHERE waitstart < now() - interval '100ms'");
        }
        drop(holder);
        client.join().unwrap();
        f.assert_equal(&["noise"]);
    }
}
