//! A long backlog is decoded through SQL, and nothing depends on that.

use std::os::unix::fs::MetadataExt;

use crate::support::{Fixture, Proxy, ledger};

const TRANSFERS: u64 = 9000;
/// Skipping to the next WAL file makes the backlog long at little cost.
const ROUND: &str = "CALL transfers(0, 1500); SELECT pg_switch_wal();";

/// A stopped subscription with 96 MB of WAL ahead of it.
///
/// Each stream gets about 1,400 transfers at once, and would need minutes for the others.
fn behind(rounds: &str) -> (Fixture, Proxy) {
    let mut f =
        Fixture::new(&format!("{}; CREATE TABLE note (id int PRIMARY KEY, body text)", ledger::SCHEMA));
    f.catch_up(&[]);
    f.source.script(rounds);
    let proxy = Proxy::slowing(f.source_server().port(), "sub", 500_000);
    f.subscriber.source = f.subscriber.source.through(proxy.port());
    (f, proxy)
}

#[track_caller]
fn await_only_main_slot(f: &Fixture) {
    f.source.until("SELECT array_agg(slot_name) = '{sub}' FROM pg_replication_slots");
}

#[test]
fn a_backlog_arrives_in_order_and_the_stream_takes_over_again() {
    let changes =
        "ALTER TABLE note DROP body; INSERT INTO note SELECT generate_series(1, 20000); TRUNCATE note;
                   INSERT INTO note VALUES (1);";
    let (mut f, _proxy) = behind(&format!("{}{changes}{}", ROUND.repeat(3), ROUND.repeat(3)));
    let _auditor = ledger::auditor(&f.target);
    let epoch_before: u64 = f.target.value("SELECT epoch FROM pgbraid.progress");
    f.follow(&[]);
    await_only_main_slot(&f);
    f.source.run("SELECT transfer(0)");
    f.settle();
    // The takeover and the one stream each raise the epoch.
    assert_eq!(
        f.target.value::<u64>("SELECT epoch FROM pgbraid.progress"),
        epoch_before + 2,
        "the stream was started again"
    );
    let reader: String = f.source.value("SELECT active_pid FROM pg_replication_slots");
    assert_eq!(f.target.rows("SELECT walsender FROM pgbraid.progress"), [reader]);
    let counters = f.stop();
    assert!(counters["bulk_messages"] > TRANSFERS, "{counters:?}");
    assert_eq!(counters["transactions"], TRANSFERS + 4);
}

#[test]
fn a_kill_a_crash_or_a_lost_connection_in_a_pass_loses_and_repeats_nothing() {
    let interruptions: [&dyn Fn(&mut Fixture); 3] = [
        &|f| f.kill(),
        &|f| {
            f.crash_source();
            f.kill();
        },
        &|f| {
            f.source.run("SELECT pg_terminate_backend(pid) FROM pg_stat_activity WHERE application_name LIKE 'pgbraid bulk%'");
            f.crash_target();
            f.stop();
        },
    ];
    for interrupt in interruptions {
        let (mut f, _proxy) = behind(&ROUND.repeat(6));
        let gate = f.target.gate("entry", "n = 5000");
        f.start(&[]);
        f.target.await_lock_wait("pgbraid writer");
        interrupt(&mut f);
        drop(gate);
        await_only_main_slot(&f);
        f.subscriber.source = (*f.source).clone();
        f.catch_up(&[]);
        f.assert_equal(&[]);
    }
}

#[test]
fn a_conflict_in_a_pass_blocks_at_its_own_transaction() {
    let (mut f, _proxy) = behind(&ROUND.repeat(6));
    f.target.run("INSERT INTO entry VALUES (0, 8000)");
    f.start(&[]);
    f.await_blocked("(clerk, n)=(0, 8000)");
    assert_eq!(f.target.count("entry"), 8000);
}

#[test]
fn the_stream_goes_on_alone_if_asked_to_or_if_slots_or_room_are_short() {
    for (flag, taken) in [("--bulk-decoding=off", 0), ("--spool-limit=8MB", 0), ("--bulk-decoding=auto", 37)]
    {
        let (mut f, _proxy) =
            behind(&format!("{ROUND}{ROUND}{}", "SELECT transfer(0), pg_switch_wal();".repeat(2)));
        f.source.run(&format!(
            "SELECT pg_create_physical_replication_slot('taken' || n) FROM generate_series(1, {taken}) n"
        ));
        f.start(&[flag]);
        f.target.until("SELECT count(*) > 1650 FROM entry");
        assert_eq!(f.stop()["bulk_messages"], 0, "with {flag}");
    }
}

#[test]
fn a_stalled_target_leaves_the_files_bounded_and_the_source_free_to_vacuum() {
    let wide = "INSERT INTO note SELECT count(*), repeat('x', 10000000) FROM note;";
    let (mut f, _proxy) = behind(&format!("{}{}", ROUND.repeat(6), wide.repeat(12)));
    let gate = f.target.gate("entry", "n = 5000");
    f.start(&["--spool-limit=24MB", "--memory=8MB"]);
    f.target.await_lock_wait("pgbraid writer");
    f.await_log("the target applies changes more slowly");
    await_only_main_slot(&f);
    let open = std::fs::read_dir(format!("/proc/{}/fd", f.daemon().pid())).unwrap();
    let unnamed = open.filter_map(|entry| std::fs::metadata(entry.ok()?.path()).ok());
    let bytes: u64 = unnamed.filter(|file| file.is_file() && file.nlink() == 0).map(|file| file.len()).sum();
    assert!((1..23_000_000).contains(&bytes), "{bytes}");
    f.kill();
    drop(gate);
    f.subscriber.source = (*f.source).clone();
    f.catch_up(&[]);
    f.assert_equal(&[]);
}

#[test]
fn commits_that_are_made_while_the_stream_takes_over_arrive_once() {
    let (mut f, proxy) = behind(&ROUND.repeat(6));
    let _auditor = ledger::auditor(&f.target);
    let clerks = ledger::clerks(&f.source, 2);
    f.start(&[]);
    f.source.until("SELECT count(*) = 2 FROM pg_replication_slots");
    await_only_main_slot(&f);
    ledger::await_arrivals(&f.target);
    drop(clerks);
    assert!(f.stop()["bulk_messages"] > TRANSFERS);
    drop(proxy);
    f.subscriber.source = (*f.source).clone();
    f.catch_up(&[]);
    f.assert_equal(&[]);
}
