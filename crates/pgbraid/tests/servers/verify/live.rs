//! Comparing while the source takes writes and the daemon applies them.

use pgbraid_sandbox::Daemon;

use super::{DRIFT, DRIFTED, ITEM, items, start_until};
use crate::support::{Db, Fixture, ledger};
use crate::synchronous::make_synchronous;

const SLOT_WAIT: &str = "waits for the end of transaction";
const IS_HELD: &str = "SELECT hold_lsn IS NOT NULL FROM pgbraid.subscription";

fn bank(flags: &[&str]) -> Fixture {
    let mut f = Fixture::new(&format!("{ITEM}; {}", ledger::SCHEMA));
    f.source.run(&items(100));
    f.follow(flags);
    f
}

#[test]
fn rows_that_change_constantly_raise_no_alarm_even_in_two_verifies_at_once() {
    let mut f = bank(&[]);
    let (clerks, _auditor) = (ledger::clerks(&f.source, 3), ledger::auditor(&f.target));
    for _ in 0..2 {
        let both = [(); 2].map(|()| Daemon::spawn(f.command(&["verify"])).unwrap());
        both.into_iter().for_each(|verify| drop(f.expect_of(verify, 0, &["3 equal"])));
    }
    f.target.run(DRIFT);
    f.expect(&["verify"], 3, &[&DRIFTED[..], &["2 equal, 1 different"]].concat());
    f.expect(&["verify", "--repair"], 0, &["2 equal, 1 repaired"]);
    drop(clerks);
    f.settle();
}

#[test]
fn synchronous_commits_go_on_while_the_snapshot_waits_for_a_transaction() {
    let mut f = bank(&[]);
    make_synchronous(&mut f);
    let clerks = ledger::clerks(&f.source, 2);
    let open = f.source.begin("UPDATE item SET note = 'late'");
    let verify = Daemon::spawn(f.command(&["verify"])).unwrap();
    f.source.await_lock_wait("pgbraid snapshot");
    assert!(f.target.holds(IS_HELD));
    clerks.await_more(30);
    open.run("COMMIT");
    f.expect_of(verify, 0, &["3 equal"]);
}

#[test]
fn a_verify_that_is_killed_or_times_out_frees_the_daemon() {
    let mut f = bank(&[]);
    let open = f.source.begin("UPDATE item SET note = 'late'");
    let verify = Daemon::spawn(f.command(&["verify"])).unwrap();
    f.source.await_lock_wait("pgbraid snapshot");
    drop(verify);
    assert!(f.target.holds(IS_HELD));
    f.expect(&["verify", "--timeout=500ms"], 5, &["timed out", "Nothing was changed"]);
    open.run("COMMIT");
    f.settle();
    f.expect(&["verify"], 0, &["3 equal"]);
}

#[test]
fn a_daemon_that_starts_during_a_hold_keeps_to_it() {
    let mut f = bank(&[]);
    f.stop();
    let lsn: String = f.source.value("SELECT pg_current_wal_flush_lsn()");
    let holder = f.target.clone();
    holder.run(&format!(
        "SELECT pg_advisory_lock(hashtextextended('pgbraid hold sub', 0));
         UPDATE pgbraid.subscription SET hold_lsn = '{lsn}', orders = orders + 1"
    ));
    f.source.run("DELETE FROM item");
    f.start(&[]);
    f.target.until(&format!("SELECT lsn >= '{lsn}' FROM pgbraid.progress"));
    f.target.until("SELECT (report ->> 'obeyed')::int = orders FROM pgbraid.status, pgbraid.subscription");
    assert_eq!(f.target.count("item"), 100);
    drop(holder);
    f.settle();
}

#[test]
fn replication_goes_on_during_the_scan_and_tables_rewritten_under_it_are_read_again() {
    let mut f = Fixture::new(&format!(
        "{ITEM}; CREATE TABLE gate (id int PRIMARY KEY);
         CREATE TABLE rewritten (LIKE item INCLUDING ALL); CREATE TABLE local (LIKE item INCLUDING ALL)"
    ));
    f.source.run(&format!("{}; INSERT INTO rewritten TABLE item; INSERT INTO local TABLE item", items(100)));
    f.follow(&[]);
    let gate = f.target.begin("LOCK gate");
    let verify = start_until(&f, &["verify"], "waiting for a lock on a table of the target");
    let rewrite = |table| format!("ALTER TABLE {table} ALTER note TYPE text USING note || ''");
    f.source.run(&format!("TRUNCATE item; {}; {}", items(5), rewrite("rewritten")));
    f.target.run(&rewrite("local"));
    f.wait();
    f.source.until("SELECT count(*) = 1 FROM pg_replication_slots");
    drop(gate);
    f.expect_of(verify, 0, &["with 205 row(s)", "4 equal"]);
}

#[test]
fn a_backlog_is_waited_for() {
    let f = bank(&[]);
    let gate = f.target.gate("item", "id = 101");
    f.source.run("INSERT INTO item VALUES (101)");
    let verify = start_until(&f, &["verify"], "waiting for the target, which is at");
    f.source.run("DELETE FROM item");
    drop(gate);
    f.expect_of(verify, 0, &["with 101 row(s)", "3 equal"]);
}

#[test]
fn prepared_transactions_raise_no_alarm() {
    let mut f = Fixture::new(&format!("{ITEM}; {}", ledger::SCHEMA));
    f.follow(if f.source.supports("two-phase decoding", 15) { &["--two-phase"] } else { &[] });
    let clerk = f.source.clone();
    let clerk = crate::support::Background::repeat([move || {
        clerk.run("BEGIN; SELECT transfer(1); PREPARE TRANSACTION 'one'");
        clerk.run("COMMIT PREPARED 'one'");
        true
    }]);
    for _ in 0..3 {
        clerk.await_more(5);
        f.expect(&["verify"], 0, &["3 equal"]);
    }
}

#[test]
fn both_databases_may_be_in_one_cluster() {
    let base = Fixture::new(&format!("{ITEM}; {}", ledger::SCHEMA));
    let target = Db::from(base.source_server().create_database("").unwrap());
    target.run(&format!("{ITEM}; {}", ledger::SCHEMA));
    let mut f = base.another("sub", &base.source, &target);
    f.source.run(&items(100));
    f.follow(&[]);
    let clerks = ledger::clerks(&f.source, 2);
    f.target.run(DRIFT);
    // It is large enough to be streamed, so the snapshot waits for a writer of the target too.
    let open = f.source.begin("INSERT INTO item SELECT n, 'large' FROM generate_series(1000, 5000) n");
    let verify = start_until(&f, &["verify", "--repair"], SLOT_WAIT);
    open.run("COMMIT");
    f.expect_of(verify, 0, &DRIFTED);
    drop(clerks);
    f.settle();
}

#[test]
fn a_standby_may_be_the_source() {
    let mut f = Fixture::new(&format!("{ITEM}; {}", ledger::SCHEMA));
    if !f.source.supports("decoding on a standby", 16) {
        return;
    }
    f.source.run(&items(100));
    let standby = f.source_server().standby().unwrap();
    let primary = std::mem::replace(&mut f.source, standby.database(&f.subscriber.source.name).into());
    f.subscriber.source = (*f.source).clone();
    let _load = crate::support::Background::writers(
        &primary,
        ["SELECT transfer(1)", "SELECT pg_log_standby_snapshot(), pg_sleep(0.1)"],
    );
    f.follow(&[]);
    f.target.run(DRIFT);
    f.expect(&["verify", "--repair"], 0, &[&DRIFTED[..], &["2 equal, 1 repaired"]].concat());
    f.assert_equal(&["account", "entry"]);
    f.kill();
}
