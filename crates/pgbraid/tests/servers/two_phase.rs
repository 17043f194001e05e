//! Prepared transactions.
//!
//! A source of version 14 cannot send them early. There each test is reported as skipped, and checks only the refusal.

use pgbraid_sandbox::Shutdown;

use crate::streams::rows;
use crate::support::{Background, Db, Fixture, hints, ledger};
use crate::synchronous::make_synchronous;

const ITEM: &str =
    "CREATE TABLE item (id int PRIMARY KEY, note text); CREATE TABLE late (id int PRIMARY KEY)";
const OURS: &str = "pg_prepared_xacts WHERE database = current_database()";

fn fixture(schema: &str, published: &str) -> Option<Fixture> {
    let mut f = Fixture::unpublished(schema);
    f.publish(published);
    f.flags.push("--two-phase".into());
    if f.source.supports("two-phase decoding", 15) {
        return Some(f);
    }
    f.expect(&["run"], 1, &["--two-phase needs PostgreSQL 15"]);
    assert_eq!(f.slots(), [""; 0]);
    None
}

fn following() -> Option<Fixture> {
    let mut f = fixture(ITEM, "FOR TABLE item")?;
    f.follow(&[]);
    Some(f)
}

fn prepare(source: &Db, gid: &str, sql: &str) {
    source.run(&format!("BEGIN; {sql}; PREPARE TRANSACTION '{gid}'"));
}

/// Waits until it has caught up, and checks how many transactions are prepared on the target.
#[track_caller]
fn settle(f: &mut Fixture, prepared: u64) {
    f.settle();
    assert_eq!([f.target.count(OURS), f.target.count("pgbraid.prepared")], [prepared; 2]);
    assert_eq!(f.target.count("pgbraid.witness"), 0);
}

fn target_gid(f: &Fixture) -> String {
    f.target.value(&format!("SELECT gid FROM {OURS}"))
}

#[test]
fn prepared_transactions_are_mirrored_while_others_flow_past() {
    let Some(mut f) = following() else { return };
    prepare(&f.source, "small", &rows(1, 2));
    prepare(
        &f.source,
        "streamed",
        &format!("{}; SAVEPOINT s; {}; ROLLBACK TO s", rows(10, 20_000), rows(30_000, 33_000)),
    );
    prepare(&f.source, "it''s undone", &rows(3, 4));
    prepare(&f.source, "empty", "INSERT INTO late VALUES (1); DELETE FROM late");
    f.source.run(&rows(5, 6));
    settle(&mut f, 3);
    f.source.script(
        "COMMIT PREPARED 'streamed'; ROLLBACK PREPARED 'it''s undone'; UPDATE item SET note = 'after';",
    );
    settle(&mut f, 1);
    f.kill();
    f.crash_target();
    f.crash_source();
    f.source.script("COMMIT PREPARED 'small'; COMMIT PREPARED 'empty'; DELETE FROM item WHERE id = 1;");
    f.start(&[]);
    settle(&mut f, 0);
}

#[test]
fn without_the_flag_a_prepared_transaction_arrives_at_its_commit() {
    let mut f = Fixture::new(ITEM);
    f.follow(&[]);
    prepare(&f.source, "small", &rows(1, 2));
    prepare(&f.source, "streamed", &rows(10, 5000));
    prepare(&f.source, "undone", &rows(6000, 9000));
    settle(&mut f, 0);
    f.source.script("COMMIT PREPARED 'streamed'; ROLLBACK PREPARED 'undone'; COMMIT PREPARED 'small';");
    settle(&mut f, 0);
}

#[test]
fn the_flag_can_come_and_go_while_transactions_are_prepared() {
    let Some(mut f) = following() else { return };
    prepare(&f.source, "mirrored", &rows(1, 2));
    prepare(&f.source, "undone", &rows(3, 4));
    settle(&mut f, 2);
    f.stop();
    f.flags.retain(|flag| flag != "--two-phase");
    f.start(&[]);
    prepare(&f.source, "not mirrored", &rows(10, 5000));
    settle(&mut f, 0);
    f.stop();
    f.follow(&["--two-phase"]);
    f.source
        .script("COMMIT PREPARED 'not mirrored'; ROLLBACK PREPARED 'undone'; COMMIT PREPARED 'mirrored';");
    settle(&mut f, 0);
    assert_eq!(f.slots(), ["sub"]);
}

#[test]
fn a_replacement_of_the_slot_that_was_cut_short_is_finished() {
    let Some(mut f) = following() else { return };
    prepare(&f.source, "p", &rows(1, 2));
    settle(&mut f, 1);
    f.stop();
    let token: String = f.target.value("SELECT token FROM pgbraid.subscription");
    f.source.until("SELECT NOT active FROM pg_replication_slots");
    f.source.run(&format!("SELECT pg_copy_logical_replication_slot('sub', 'pgbraid_spare_{token}'), pg_drop_replication_slot('sub')"));
    f.source.run("COMMIT PREPARED 'p'");
    f.start(&[]);
    settle(&mut f, 0);
    assert_eq!(f.slots(), ["sub"]);
}

#[test]
fn transactions_prepared_before_and_during_the_copy_arrive_once() {
    let Some(mut f) = fixture(ITEM, "FOR TABLE item") else { return };
    f.source.run(&rows(100, 200));
    prepare(&f.source, "before", &rows(1, 1));
    let gate = f.target.gate("item", "id = 150");
    f.start(&[]);
    f.await_log("prepared as 'before'");
    f.source.run("COMMIT PREPARED 'before'");
    f.target.await_lock_wait("pgbraid copy");
    prepare(&f.source, "during", &rows(2, 2));
    prepare(&f.source, "outlasting", &rows(3, 3));
    f.kill();
    f.source.run("COMMIT PREPARED 'during'");
    drop(gate);
    f.start(&[]);
    f.await_log("prepared as 'outlasting'");
    f.source.run("COMMIT PREPARED 'outlasting'");
    settle(&mut f, 0);
}

#[test]
fn a_table_that_joins_gets_its_part_of_a_transaction_prepared_meanwhile() {
    let Some(mut f) = following() else { return };
    f.source.run("INSERT INTO late VALUES (1)");
    let gate = f.target.gate("late", "id = 1");
    f.source.run("ALTER PUBLICATION pub ADD TABLE late");
    f.target.await_lock_wait("pgbraid copy");
    prepare(&f.source, "straddles", "INSERT INTO late VALUES (2); INSERT INTO item VALUES (2)");
    f.target.until(&format!("SELECT count(*) = 1 FROM {OURS}"));
    drop(gate);
    f.settle();
    f.source.run("COMMIT PREPARED 'straddles'");
    prepare(&f.source, "later", "INSERT INTO late VALUES (3)");
    settle(&mut f, 1);
}

/// Starts on a backlog of `count` independent prepared transactions. The first waits until the result is dropped.
fn start_with_first_prepare_held(f: &mut Fixture, count: u32) -> Db {
    f.stop();
    (0..count).for_each(|n| prepare(&f.source, &n.to_string(), &rows(1000 * n, 1000 * n + 300)));
    let holder = f.target.begin("INSERT INTO item VALUES (0)");
    f.start(&[]);
    holder
}

#[test]
fn independent_transactions_are_prepared_while_an_earlier_one_waits_and_a_kill_repeats_none() {
    let Some(mut f) = following() else { return };
    let holder = start_with_first_prepare_held(&mut f, 3);
    f.target.until(&format!("SELECT count(*) = 2 FROM {OURS}"));
    assert_eq!(f.target.count("pgbraid.prepared"), 0);
    f.kill();
    drop(holder);
    f.start(&[]);
    settle(&mut f, 3);
    f.source.script(
        "COMMIT PREPARED '2'; ROLLBACK PREPARED '1'; COMMIT PREPARED '0'; UPDATE item SET note = 'after';",
    );
    settle(&mut f, 0);
}

#[test]
fn a_transaction_that_the_target_has_lost_before_its_record_is_prepared_again() {
    let Some(mut f) = following() else { return };
    let holder = start_with_first_prepare_held(&mut f, 2);
    f.target.until(&format!("SELECT count(*) = 1 FROM {OURS}"));
    f.target.run(&format!("ROLLBACK PREPARED '{}'", target_gid(&f)));
    drop(holder);
    settle(&mut f, 2);
}

#[test]
fn a_prepare_is_recorded_before_a_large_transaction_that_has_to_wait() {
    let Some(mut f) = following() else { return };
    f.stop();
    prepare(&f.source, "p", &rows(1, 2));
    f.source.run(&rows(10, 20_000));
    let holders = [1, 20_000].map(|id| f.target.begin(&format!("INSERT INTO item VALUES ({id})")));
    f.start(&["--memory=2MB", "--streaming=off"]);
    f.target.await_lock_wait("pgbraid writer");
    let [first, second] = holders;
    drop(first);
    f.target.until("SELECT count(*) = 1 FROM pgbraid.prepared");
    drop(second);
    settle(&mut f, 1);
}

#[test]
fn a_crash_before_a_command_is_recorded_repeats_and_loses_nothing() {
    let Some(mut f) = following() else { return };
    f.target.run(
        "CREATE FUNCTION hold() RETURNS trigger LANGUAGE plpgsql AS 'BEGIN PERFORM pg_advisory_xact_lock_shared(7); RETURN NULL; END';
         CREATE TRIGGER hold AFTER INSERT OR DELETE ON pgbraid.prepared FOR EACH ROW EXECUTE FUNCTION hold();
         ALTER TABLE pgbraid.prepared ENABLE ALWAYS TRIGGER hold",
    );
    let crash_before_record = |f: &mut Fixture, statements: &str, prepared: u64| {
        let holder = f.target.begin("SELECT pg_advisory_xact_lock(7)");
        f.source.script(statements);
        f.target.await_lock_wait("pgbraid writer");
        assert_eq!([f.target.count(OURS), f.target.count("pgbraid.prepared")], [prepared, 1 - prepared]);
        f.kill();
        f.crash_target();
        drop(holder);
        f.start(&[]);
        settle(f, prepared);
    };
    for (id, verdict) in [(1, "COMMIT"), (2, "ROLLBACK")] {
        crash_before_record(&mut f, &format!("BEGIN; {}; PREPARE TRANSACTION 'p';", rows(id, id)), 1);
        crash_before_record(&mut f, &format!("{verdict} PREPARED 'p';"), 0);
    }
}

#[test]
fn a_synchronous_load_of_prepared_transfers_survives_kills_and_crashes() {
    let Some(mut f) = fixture(ledger::SCHEMA, "FOR ALL TABLES") else { return };
    f.follow(&[]);
    make_synchronous(&mut f);
    let _auditor = ledger::auditor(&f.target);
    let clerks = Background::repeat((1..=4).map(|clerk| {
        let (db, mut count) = (f.source.clone(), 0);
        move || {
            count += 1;
            prepare(&db, &clerk.to_string(), &format!("SELECT transfer({clerk})"));
            db.run(&format!("{} PREPARED '{clerk}'", if count % 5 == 0 { "ROLLBACK" } else { "COMMIT" }));
            true
        }
    }));
    for round in 0..9 {
        clerks.await_more(25);
        if round % 3 == 0 {
            f.crash_target();
        } else {
            f.kill();
            f.start(&[]);
        }
    }
    drop(clerks);
    settle(&mut f, 0);
}

#[test]
fn a_commit_that_waits_for_a_prepared_lock_does_not_hang() {
    let schema = "CREATE TABLE item (note text); ALTER TABLE item REPLICA IDENTITY FULL";
    let Some(mut f) = fixture(schema, "FOR ALL TABLES") else { return };
    f.source.run("INSERT INTO item VALUES ('twin'), ('twin')");
    f.follow(&[]);
    prepare(&f.source, "p", "DELETE FROM item WHERE ctid = '(0,1)'");
    f.source.run("DELETE FROM item WHERE ctid = '(0,2)'");
    f.settle();
    f.source.run("COMMIT PREPARED 'p'");
    settle(&mut f, 0);
    f.await_log("waits for a lock of a transaction that is prepared");
}

#[test]
fn a_rollback_by_hand_blocks_until_the_transaction_is_read_again() {
    let Some(mut f) = following() else { return };
    prepare(&f.source, "p", &rows(1, 2));
    settle(&mut f, 1);
    f.target.run(&format!("ROLLBACK PREPARED '{}'", target_gid(&f)));
    f.source.script("COMMIT PREPARED 'p'; INSERT INTO item VALUES (3);");
    f.await_blocked("without --two-phase");
    assert_eq!(f.target.count("item"), 0);
    f.stop();
    f.flags.retain(|flag| flag != "--two-phase");
    f.start(&[]);
    settle(&mut f, 0);
}

#[test]
fn a_commit_by_hand_is_accepted_only_if_the_source_commits_too() {
    let Some(mut f) = following() else { return };
    for (id, verdict) in [(1, "COMMIT"), (2, "ROLLBACK")] {
        prepare(&f.source, "p", &rows(id, id));
        settle(&mut f, 1);
        f.target.run(&format!("COMMIT PREPARED '{}'", target_gid(&f)));
        f.source.run(&format!("{verdict} PREPARED 'p'"));
    }
    f.await_blocked("it was committed on the target");
    let status = f.expect(&["status"], 0, &[]);
    f.paste(&status, "skip", "");
    let verify = hints::pasted(&f.command(&["status"]), &status, "verify", "");
    f.wait();
    f.expect_of(pgbraid_sandbox::Daemon::spawn(verify).unwrap(), 3, &["item"]);
    f.target.run("DELETE FROM item WHERE id = 2");
    settle(&mut f, 0);
    assert_eq!(f.target.rows("SELECT operation FROM pgbraid.conflict"), ["rollback prepared"]);
}

#[test]
fn a_conflict_blocks_at_the_prepare() {
    let Some(mut f) = following() else { return };
    f.target.run("INSERT INTO item VALUES (1)");
    prepare(&f.source, "p", &rows(1, 2));
    f.await_blocked("item_pkey");
    f.target.run("DELETE FROM item");
    settle(&mut f, 1);
}

#[test]
fn a_prepared_transaction_that_the_source_rolls_back_blocks_nothing() {
    let Some(mut f) = following() else { return };
    f.target.run("INSERT INTO item VALUES (1)");
    prepare(&f.source, "kept", &rows(5, 6));
    prepare(&f.source, "undone", &rows(1, 2));
    f.await_blocked("item_pkey");
    f.source.script("ROLLBACK PREPARED 'undone'; INSERT INTO item VALUES (3);");
    f.wait();
    f.target.run("DELETE FROM item WHERE id = 1");
    settle(&mut f, 1);
    assert_eq!(f.target.count("pgbraid.conflict"), 0);
}

#[test]
fn subscriptions_with_one_name_and_source_do_not_collide_and_drop_leaves_nothing_prepared() {
    let Some(mut f) = following() else { return };
    let second = Db::from(f.target_server().create_database("").unwrap());
    second.run(ITEM);
    let mut other = f.another("sub", &f.source, &second);
    other.follow(&["--slot=other"]);
    prepare(&f.source, "shared", &rows(1, 2));
    settle(&mut f, 1);
    settle(&mut other, 1);
    other.stop();
    other.expect(&["drop"], 2, &["roll back", "'shared'"]);
    other.expect(&["drop", "--yes"], 0, &["'shared' are rolled back"]);
    assert_eq!((second.count(OURS), f.target.count(OURS)), (0, 1));

    // The slot that is handed over sends the transaction whole.
    f.stop();
    f.expect(&["drop", "--yes", "--keep-slot"], 0, &[]);
    f.source.run("COMMIT PREPARED 'shared'");
    f.start(&["--slot=sub", "--no-copy"]);
    settle(&mut f, 0);
}

#[test]
fn a_target_without_prepared_transactions_is_refused() {
    let Some(f) = fixture(ITEM, "FOR TABLE item") else { return };
    f.target_server().configure("max_prepared_transactions", "0").unwrap();
    f.target_server().restart(Shutdown::Fast).unwrap();
    f.expect(&["run"], 1, &["max_prepared_transactions is 0", "ALTER SYSTEM SET"]);
    assert_eq!(f.slots(), [""; 0]);
}

#[test]
fn a_table_that_is_cleared_for_a_resync_loses_its_prepared_rows_too() {
    let Some(mut f) = fixture(ITEM, "FOR ALL TABLES") else { return };
    f.target.run("CREATE TABLE referrer (id int REFERENCES late)");
    f.follow(&[]);
    prepare(&f.source, "p", "INSERT INTO late VALUES (1)");
    settle(&mut f, 1);
    f.expect(&["resync", "late", "--yes"], 0, &[]);
    f.await_log("prepared as 'p'");
    let lagging = f.target.begin("LOCK item");
    f.source.run("INSERT INTO item VALUES (1)");
    let deleter = f.source.begin("SELECT pg_current_xact_id()");
    f.source.run("COMMIT PREPARED 'p'");
    deleter.run("DELETE FROM late; COMMIT");
    f.target.await_lock_wait("pgbraid copy");
    drop(lagging);
    settle(&mut f, 0);
}

#[test]
fn more_prepared_transactions_than_the_target_allows_arrive_at_their_commit() {
    let Some(mut f) = fixture(ITEM, "FOR TABLE item") else { return };
    f.target_server().configure("max_prepared_transactions", "1").unwrap();
    f.target_server().restart(Shutdown::Fast).unwrap();
    f.follow(&[]);
    prepare(&f.source, "a", &rows(1, 1));
    prepare(&f.source, "b", &rows(2, 2));
    f.await_log("maximum number of prepared transactions");
    f.source.script("COMMIT PREPARED 'a'; COMMIT PREPARED 'b';");
    settle(&mut f, 0);
}

#[test]
fn adoption_waits_until_the_built_in_subscription_has_nothing_prepared() {
    let Some(mut f) = fixture(ITEM, "FOR TABLE item") else { return };
    let options = "two_phase, copy_data = false";
    f.target.run(&format!(
        "CREATE SUBSCRIPTION old CONNECTION '{}' PUBLICATION pub WITH ({options})",
        f.source.conninfo()
    ));
    f.source.until("SELECT two_phase AND active FROM pg_replication_slots");
    prepare(&f.source, "p", &rows(1, 2));
    f.target.until(&format!("SELECT count(*) = 1 FROM {OURS}"));
    f.target.run("ALTER SUBSCRIPTION old DISABLE");
    f.target.until("SELECT count(pid) = 0 FROM pg_stat_subscription");
    f.source.until("SELECT NOT active FROM pg_replication_slots");
    let refusal = f.expect(&["run", "--slot=old", "--no-copy"], 1, &["has left prepared transactions"]);
    f.target.script(&crate::support::suggested_sql(&refusal));
    f.follow(&["--slot=old", "--no-copy"]);
    f.source.run("COMMIT PREPARED 'p'");
    settle(&mut f, 0);
}

#[test]
fn prepared_transactions_survive_a_new_timeline() {
    let Some(mut f) = following() else { return };
    prepare(&f.source, "p", &rows(1, 2));
    settle(&mut f, 1);
    let server = f.source_server();
    server.stop(Shutdown::Fast).unwrap();
    std::fs::write(server.folder().join("data/standby.signal"), "").unwrap();
    f.kill();
    f.source_server().start().and_then(|()| f.source_server().promote()).unwrap();
    f.start(&[]);
    f.await_log("two-phase decoding starts again");
    f.source.run("COMMIT PREPARED 'p'");
    settle(&mut f, 0);
}

/// A stopped subscription whose backlog has `count` prepared transactions, and one that is still undecided.
/// Transaction `n` inserts row `n`, and every tenth is rolled back. Each overlaps the next two, so every commit is between
/// the two phases of another transaction that commits.
fn with_decided_backlog(count: u32) -> Option<Fixture> {
    let mut f = following()?;
    f.stop();
    let mut script = format!("BEGIN; {}; PREPARE TRANSACTION 'undecided';", rows(0, 0));
    for n in 1..=count + 2 {
        if n <= count {
            script += &format!("BEGIN; {}; PREPARE TRANSACTION 'p{n}';", rows(n, n));
        }
        if n > 2 {
            script +=
                &format!("{} PREPARED 'p{}';\n", if n % 10 == 0 { "ROLLBACK" } else { "COMMIT" }, n - 2);
        }
    }
    f.source.script(&script);
    Some(f)
}

#[test]
fn decided_transactions_in_a_backlog_are_batched_and_a_kill_between_their_two_phases_loses_none() {
    let Some(mut f) = with_decided_backlog(3000) else { return };
    let gate = f.target.gate("item", "id = 2900");
    // Only a queued transaction is folded, so the target must not keep up with a slow source.
    let end: String = f.source.value("SELECT pg_current_wal_flush_lsn()");
    let lock = f.target.begin("LOCK item IN SHARE MODE");
    f.start(&["--memory=2MB"]);
    f.source.until(&format!(
        "SELECT count(*) > 0 FROM pg_stat_replication JOIN pg_stat_activity USING (pid)
         WHERE sent_lsn >= '{end}' OR wait_event = 'WalSenderWriteData'"
    ));
    drop(lock);
    f.target
        .until("SELECT count(*) > 0 FROM pg_locks WHERE locktype = 'advisory' AND objid = 1 AND NOT granted");
    f.target.until("SELECT resume_from < lsn FROM pgbraid.progress");
    f.kill();
    drop(gate);
    f.follow(&[]);
    settle(&mut f, 1);
    f.source.run("COMMIT PREPARED 'undecided'");
    settle(&mut f, 0);
    assert!(!f.log().contains("were rolled back on the target") && f.stop()["folded"] > 0);
}

#[test]
fn a_decided_transaction_that_the_target_refuses_blocks_and_can_be_skipped() {
    let Some(mut f) = with_decided_backlog(50) else { return };
    f.target.run("INSERT INTO item VALUES (25, 'own')");
    f.start(&[]);
    let (lsn, _) = f.await_blocked("(id)=(25)");
    f.expect(&["skip", "--lsn", &lsn], 0, &[]);
    f.source.run("COMMIT PREPARED 'undecided'");
    f.wait();
    f.assert_same("SELECT * FROM item WHERE id <> 25 ORDER BY 1");
    assert_eq!(f.target.rows("SELECT note FROM item WHERE id = 25"), ["own"]);
}

#[test]
fn a_folded_transaction_arrives_after_two_phase_decoding_has_ended_and_begun_again_inside_it() {
    let Some(mut f) = following() else { return };
    f.stop();
    f.target.run("INSERT INTO item VALUES (3, 'own')");
    prepare(&f.source, "p", &rows(1, 1));
    f.source.script(&format!("{}; {}; COMMIT PREPARED 'p'; CHECKPOINT;", rows(2, 2), rows(3, 3)));
    let with_two_phase = f.flags.clone();
    let without: Vec<String> = with_two_phase.iter().filter(|flag| *flag != "--two-phase").cloned().collect();
    for flags in [&with_two_phase, &without, &with_two_phase] {
        f.flags.clone_from(flags);
        f.start(&["--exit-on-error"]);
        f.await_exit(1, &["(id)=(3)"]);
        f.crash_source();
        assert!(
            flags == &with_two_phase || f.target.holds("SELECT resume_from IS NULL FROM pgbraid.progress")
        );
    }
    f.target.run("DELETE FROM item WHERE id = 3");
    f.follow(&[]);
    settle(&mut f, 0);
}
