//! Transactions that are applied while they run on the source.

use std::os::unix::fs::MetadataExt;

use crate::support::{Db, Fixture, ledger};

const ITEM: &str = "CREATE TABLE item (id int PRIMARY KEY, note text); CREATE TABLE tick (n int)";
const OPEN_WRITERS: &str =
    "pg_stat_activity WHERE application_name LIKE 'pgbraid writer%' AND state = 'idle in transaction'";

pub fn rows(first: u32, last: u32) -> String {
    format!("INSERT INTO item SELECT n, md5(n::text) FROM generate_series({first}, {last}) n")
}

fn await_open_writers(f: &mut Fixture, count: u64) {
    // An open transaction's WAL is sent only once something flushes it.
    f.wait();
    f.until(&format!("{count} open transaction(s) on the target"), |f| f.target.count(OPEN_WRITERS) == count);
}

/// Waits until some open transaction on the target has inserted this key.
fn await_uncommitted(target: &Db, id: u32) {
    crate::support::until("the row to be applied", || {
        let probe = format!("BEGIN; SET LOCAL lock_timeout = '1ms'; INSERT INTO item VALUES ({id})");
        let is_held = target.attempt(&probe).is_err_and(|error| error.0.contains("lock timeout"));
        target.run("ROLLBACK");
        is_held
    });
}

/// The daemon's files that have no name.
fn spool_files(f: &Fixture) -> Vec<std::fs::Metadata> {
    let open = std::fs::read_dir(format!("/proc/{}/fd", f.daemon().pid())).unwrap();
    let files = open.filter_map(|entry| std::fs::metadata(entry.ok()?.path()).ok());
    files.filter(|file| file.is_file() && file.nlink() == 0).collect()
}

#[test]
fn a_running_transaction_is_applied_unseen_while_others_pass_it() {
    let mut f = Fixture::new(ITEM);
    f.follow(&[]);
    let large = f.source.begin(&rows(1, 20_000));
    await_open_writers(&mut f, 1);
    f.source.run("INSERT INTO item VALUES (0, 'passes')");
    f.settle();
    assert_eq!(f.target.count("item"), 1);
    large.run("UPDATE item SET note = 'seen' WHERE id < 3000; COMMIT");
    f.source.run("DELETE FROM item WHERE id % 500 = 1");
    f.settle();
    let counters = f.stop();
    assert!(counters["speculations"] == 1 && counters["failed_speculations"] == 0, "{counters:?}");
}

#[test]
fn streaming_on_and_off_and_a_single_writer_hold_no_locks_early() {
    for (flag, streams) in [("--streaming=on", 1), ("--writers=1", 1), ("--streaming=off", 0)] {
        let mut f = Fixture::new(ITEM);
        f.follow(&[flag, "--memory=4MB"]);
        let large = f.source.begin(&rows(1, 20_000));
        f.wait();
        assert_eq!(spool_files(&f).len() as u64, streams, "{flag}");
        large.run("COMMIT");
        f.settle();
        let counters = f.stop();
        assert_eq!((counters["streams"], counters["speculations"]), (streams, 0), "{flag}");
    }
}

#[test]
fn streams_beyond_the_writers_wait_in_the_spool_and_all_commit_in_order() {
    let mut f = Fixture::new(&format!("{ITEM}; {}", ledger::SCHEMA));
    f.follow(&["--writers=3"]);
    let (clerks, _auditor) = (ledger::clerks(&f.source, 2), ledger::auditor(&f.target));
    let open: Vec<Db> = (0..6).map(|n| f.source.begin(&rows(n * 10_000, n * 10_000 + 4000))).collect();
    f.target.until(
        "SELECT count(*) = 2 FROM pg_locks JOIN pg_stat_activity USING (pid)
         WHERE relation = 'item'::regclass AND mode = 'RowExclusiveLock' AND application_name LIKE 'pgbraid writer%'",
    );
    for (n, large) in open.iter().rev().enumerate() {
        large.run(if n == 2 { "ROLLBACK" } else { "SELECT transfer(9); COMMIT" });
    }
    drop(clerks);
    f.settle();
    assert!(spool_files(&f).is_empty());
    assert!(f.stop()["speculations"] >= 2);
}

#[test]
fn a_rollback_to_a_savepoint_keeps_the_work_before_it() {
    let mut f = Fixture::new(ITEM);
    f.follow(&[]);
    let large = f.source.begin(&format!(
        "{}; SAVEPOINT a; {}; SAVEPOINT b; {}",
        rows(1, 5000),
        rows(5001, 9000),
        rows(9001, 14_000)
    ));
    f.wait();
    await_uncommitted(&f.target, 10_000);
    large.run(&format!("ROLLBACK TO a; {}", rows(20_000, 24_000)));
    f.wait();
    await_uncommitted(&f.target, 20_000);
    f.source.run("INSERT INTO item VALUES (6000, 'takes a key that was given up')");
    large.run("COMMIT");
    f.settle();
    let counters = f.stop();
    assert!(counters["savepoints"] >= 2 && counters["speculations"] == 1, "{counters:?}");
}

#[test]
fn a_sub_transaction_for_each_row_needs_few_savepoints() {
    let mut f = Fixture::new(ITEM);
    f.follow(&[]);
    let large = f.source.begin(
        "DO $$ BEGIN FOR n IN 1..30000 LOOP
             BEGIN INSERT INTO item VALUES (n - (n % 50 = 0)::int, md5(n::text)); EXCEPTION WHEN unique_violation THEN END;
         END LOOP; END $$",
    );
    f.wait();
    large.run("COMMIT");
    f.settle();
    let counters = f.stop();
    assert!(
        counters["streams"] == 1 && counters["savepoints"] <= 60 * counters["speculations"],
        "{counters:?}"
    );
}

#[test]
fn a_savepoint_whose_abort_is_never_sent_leaves_no_rows() {
    for flag in ["--streaming=parallel", "--streaming=on"] {
        let mut f = Fixture::new(&format!("{ITEM}; ALTER TABLE item ALTER note SET STORAGE EXTERNAL"));
        f.follow(&[flag]);
        let large = f.source.begin(
            "INSERT INTO item VALUES (1); SAVEPOINT s; INSERT INTO item VALUES (2, repeat('x', 9000000))",
        );
        f.source.run(&rows(10, 2000));
        f.wait();
        large.run("ROLLBACK TO s; INSERT INTO item VALUES (3); COMMIT");
        f.settle();
        assert_eq!(f.target.count("item WHERE id = 2"), 0);
    }
}

#[test]
fn an_insert_that_arrives_before_the_delete_it_waits_for_is_applied_at_its_commit() {
    let mut f = Fixture::new(ITEM);
    f.source.run("INSERT INTO item VALUES (0, 'old')");
    f.follow(&[]);
    let (first, second) = (f.source.begin("DELETE FROM item"), f.source.begin(&rows(1, 3000)));
    let second =
        std::thread::spawn(move || second.run("INSERT INTO item VALUES (0, repeat(md5(''), 9)); COMMIT"));
    f.source.until("SELECT count(*) > 0 FROM pg_locks WHERE NOT granted");
    // Other work fills the source's memory, so that it sends all it has of the waiting transaction.
    let fillers: Vec<Db> =
        (0..12).map(|_| f.source.begin("INSERT INTO tick SELECT generate_series(1, 50)")).collect();
    f.wait();
    first.run("COMMIT");
    second.join().unwrap();
    drop(fillers);
    f.settle();
    assert_eq!(f.target.rows("TABLE pgbraid.conflict"), [""; 0]);
}

#[test]
fn committed_work_that_waits_for_a_stream_has_it_rolled_back() {
    let mut f = Fixture::new("CREATE TABLE item (id int, note text); ALTER TABLE item REPLICA IDENTITY FULL");
    f.source.run("INSERT INTO item VALUES (0, 'twin'), (0, 'twin')");
    f.follow(&[]);
    // The source's transactions each take one of two equal rows, and the target's would both pick the first.
    let large = f.source.begin(&format!("DELETE FROM item WHERE ctid = '(0,1)'; {}", rows(1, 5000)));
    await_open_writers(&mut f, 1);
    f.source.run("DELETE FROM item WHERE ctid = '(0,2)'");
    f.settle();
    large.run("COMMIT");
    f.settle();
    let counters = f.stop();
    assert!(counters["obstructions"] == 1 && counters["failed_speculations"] == 1, "{counters:?}");
}

#[test]
fn ddl_on_the_target_that_queues_behind_a_stream_does_not_stop_replication() {
    let mut f = Fixture::new(ITEM);
    f.follow(&[]);
    let large = f.source.begin(&rows(1, 5000));
    await_open_writers(&mut f, 1);
    await_uncommitted(&f.target, 1);
    let target = f.target.clone();
    let altering = std::thread::spawn(move || target.run("ALTER TABLE item ADD own int"));
    f.target.until("SELECT count(*) > 0 FROM pg_locks WHERE NOT granted");
    f.source.run("INSERT INTO item VALUES (0)");
    f.settle();
    altering.join().unwrap();
    large.run("COMMIT");
    f.settle();
}

#[test]
fn a_transaction_that_died_in_a_crash_holds_nothing_up() {
    let mut f = Fixture::new(ITEM);
    f.source.run(&rows(1, 5000));
    f.follow(&[]);
    let _doomed = f.source.begin("UPDATE item SET note = 'doomed'");
    await_open_writers(&mut f, 1);
    f.crash_source();
    f.wait();
    f.source.run("UPDATE item SET note = 'after' WHERE id < 10");
    f.settle();
}

#[test]
fn the_spool_is_private_and_a_kill_leaves_nothing_of_it() {
    let (mut f, folder) = (Fixture::new(ITEM), tempfile::tempdir().unwrap());
    let flag = format!("--spool-dir={}", folder.path().display());
    f.follow(&[&flag]);
    let large = f.source.begin(&rows(1, 9000));
    await_open_writers(&mut f, 1);
    assert_eq!(spool_files(&f).iter().map(|file| file.mode() & 0o777).collect::<Vec<_>>(), [0o600]);
    f.kill();
    assert_eq!(std::fs::read_dir(folder.path()).unwrap().count(), 0);
    f.follow(&[&flag]);
    large.run("COMMIT");
    f.settle();
    f.expect(&["run", "--spool-dir=/no/such/folder"], 2, &["--spool-dir", "can write to"]);
}

#[test]
fn a_reached_limit_and_a_failing_disk_lose_nothing() {
    let folder = tempfile::tempdir().unwrap();
    let doomed = format!("--spool-dir={}", folder.path().display());
    for (flag, cause) in [("--spool-limit=100kB", "--spool-limit"), (&doomed, "the spool in")] {
        let mut f = Fixture::new(ITEM);
        f.follow(&[flag]);
        if flag == doomed {
            std::fs::remove_dir(folder.path()).unwrap();
        }
        let large = f.source.begin(&rows(1, 9000));
        f.source.run("INSERT INTO item VALUES (0)");
        f.settle();
        assert!(spool_files(&f).iter().map(|file| file.len()).sum::<u64>() <= 100 * 1024);
        large.run("COMMIT");
        f.settle();
        f.await_log(cause);
    }
}

#[test]
fn a_conflict_in_a_stream_blocks_at_its_commit_or_is_resolved_there() {
    let mut f = Fixture::new(ITEM);
    f.follow(&[]);
    f.target.run("INSERT INTO item VALUES (2500, 'local'), (7500, 'local')");
    f.source.run(&rows(1, 5000));
    let (_, error) = f.await_blocked("item_pkey");
    assert!(error.contains("(id)=(2500)") && f.target.count("item") == 2, "{error}");
    f.stop();
    f.follow(&["--on-conflict=source-wins"]);
    f.source.run(&rows(5001, 9000));
    f.settle();
    assert_eq!(f.target.rows("SELECT key FROM pgbraid.conflict ORDER BY id"), ["(id)=(2500)", "(id)=(7500)"]);
}

#[test]
fn a_stream_may_truncate_and_change_its_layout() {
    let mut f = Fixture::new(ITEM);
    f.source.run(&rows(1, 100));
    f.follow(&[]);
    let large = f.source.begin(&format!(
        "TRUNCATE item; {}; ALTER TABLE item ADD more int; UPDATE item SET more = id",
        rows(50, 4000)
    ));
    f.wait();
    f.target.run("ALTER TABLE item ADD more int");
    large.run("COMMIT");
    f.settle();
    assert!(!f.log().contains("error:"), "{}", f.log());
}

#[test]
fn a_trigger_in_a_stream_sees_every_earlier_commit() {
    let mut f = Fixture::new(ITEM);
    f.target.run(
        "ALTER TABLE item ADD ticks int;
         CREATE FUNCTION note_ticks() RETURNS trigger LANGUAGE plpgsql AS
             'BEGIN NEW.ticks := (SELECT count(*) FROM public.tick); RETURN NEW; END';
         CREATE TRIGGER note_ticks BEFORE INSERT ON item FOR EACH ROW EXECUTE FUNCTION note_ticks();
         ALTER TABLE item ENABLE ALWAYS TRIGGER note_ticks",
    );
    f.follow(&["--memory=2MB"]);
    let large = f.source.begin(&rows(1, 3000));
    f.wait();
    f.source.run("INSERT INTO tick VALUES (1)");
    large.run("COMMIT");
    f.settle();
    assert_eq!(f.target.rows("SELECT DISTINCT ticks FROM item"), ["1"]);
}

#[test]
fn two_subscriptions_whose_streams_hold_each_other_up_both_go_on() {
    let mut a = Fixture::new(ITEM);
    a.flags.extend(["--append".into(), "--on-conflict=source-wins".into()]);
    let second = Db::from(a.source_server().create_database("").unwrap());
    second.run(&format!("{ITEM}; CREATE PUBLICATION pub FOR ALL TABLES"));
    let mut b = a.another("other", &second, &a.target);
    a.follow(&[]);
    b.follow(&[]);
    let open = [(&mut a, 1), (&mut b, 10_001)].map(|(f, first)| {
        let large = f.source.begin(&rows(first, first + 3000));
        f.wait();
        await_uncommitted(&f.target, first);
        large
    });
    a.source.run(&rows(10_001, 10_001));
    a.target.await_lock_wait("pgbraid writer");
    b.source.run(&rows(1, 1));
    open.iter().for_each(|large| large.run("COMMIT"));
    a.wait();
    b.wait();
    assert_eq!(a.target.count("item"), 6002);
}

#[test]
fn a_transaction_that_the_source_fails_to_stream_is_read_at_its_commit() {
    let mut f = Fixture::new("CREATE TABLE t (id int PRIMARY KEY, v int)");
    f.catch_up(&[]);
    f.target.run("ALTER TABLE t ADD w int");
    let rows = |from: u32| format!("INSERT INTO t SELECT i, i FROM generate_series({from}, {from} + 2999) i");
    f.source.run(&format!(
        "BEGIN; {}; ALTER TABLE t ADD w int; SAVEPOINT s; ALTER TABLE t DROP w; {}; ROLLBACK TO s; {};
         ALTER TABLE t ALTER w SET DEFAULT 1; COMMIT",
        rows(0),
        rows(10_000),
        rows(20_000)
    ));
    f.follow(&["--exit-on-error"]);
    f.assert_equal(&[]);
}
