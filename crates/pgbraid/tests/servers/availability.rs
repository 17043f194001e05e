//! Daemons that freeze, links that die, and sources that fail over or are standbys.

use pgbraid_sandbox::{Daemon, Shutdown};
use rustix::process::Signal;

use crate::streams::rows;
use crate::support::{Db, Fixture, Proxy, ledger, suggested_sql, until};

const ITEM: &str = "CREATE TABLE item (id int PRIMARY KEY, note text)";
const WAITING: &str = "waiting to take over";
const WALSENDER: &str = "SELECT active_pid FROM pg_replication_slots WHERE slot_name = 'sub'";

#[test]
fn a_standby_takes_over_from_a_frozen_daemon_which_then_stands_by() {
    let mut f = Fixture::new(&format!("{ITEM}; {}", ledger::SCHEMA));
    f.follow(&[]);
    let second = Daemon::spawn(f.command(&["run"])).unwrap();
    let large = f.source.begin(&rows(1, 9000));
    until("the second daemon to stand by", || second.log().contains(WAITING));
    let (clerks, _auditor) = (ledger::clerks(&f.source, 2), ledger::auditor(&f.target));
    ledger::await_arrivals(&f.target);

    let old_walsender: i32 = f.source.value(WALSENDER);
    f.daemon().signal(Signal::STOP).unwrap();
    // Send more than the socket holds, so that the walsender blocks even when it sends its last error.
    large.run("INSERT INTO item SELECT n, repeat('x', 20000) FROM generate_series(10001, 10600) n; COMMIT");
    f.target.until("SELECT count(*) = 9600 FROM item");
    assert!(second.log().contains("taking over"), "{}", second.log());
    let ended = format!("[{old_walsender}] FATAL:  terminating connection due to administrator command");
    assert!(f.source_server().log().contains(&ended));

    let regime =
        |f: &Fixture| [f.source.rows(WALSENDER), f.target.rows("SELECT epoch FROM pgbraid.progress")];
    let before = regime(&f);
    f.daemon().signal(Signal::CONT).unwrap();
    f.await_log(WAITING);
    ledger::await_arrivals(&f.target);
    assert_eq!(regime(&f), before);

    second.stop().unwrap();
    f.await_log("taking over");
    ledger::await_arrivals(&f.target);
    drop(clerks);
    f.settle();
}

/// It takes a while to be sure that a link is dead, so three subscriptions find out at once.
#[test]
fn a_link_that_dies_without_a_reset_is_replaced() {
    let f = Fixture::new(ledger::SCHEMA);
    // A connection that is being opened when the link is cut fails with another message than one that is in use.
    let cases = [
        ("to_source", "", " to the source: "),
        ("to_target", "", " to the target: "),
        ("only_stream", "only_stream", "its walsender has ended"),
    ];
    let mut cases = cases.map(|(name, application, complaint)| {
        let target = Db::from(f.target_server().create_database("").unwrap());
        target.run(ledger::SCHEMA);
        let mut f = f.another(name, &f.source, &target);
        let is_target = name == "to_target";
        let proxy = Proxy::to(if is_target { f.target_server() } else { f.source_server() }.port());
        let side = if is_target { &mut f.subscriber.target } else { &mut f.subscriber.source };
        *side = side.through(proxy.port());
        f.follow(&[]);
        (f, proxy, application, complaint)
    });
    f.source.until(
        "SELECT count(*) = 3 FROM pg_stat_activity WHERE application_name LIKE 'pgbraid source monitor%' AND query LIKE 'SHOW%'",
    );
    let clerks = ledger::clerks(&f.source, 2);
    for (f, proxy, application, _) in &mut cases {
        ledger::await_arrivals(&f.target);
        proxy.cut(application);
    }
    clerks.await_more(100);
    drop(clerks);
    for (f, _, _, complaint) in &mut cases {
        f.await_log(complaint);
        f.settle();
    }
}

#[test]
fn a_failover_of_the_source_loses_nothing_or_is_refused() {
    let mut f = Fixture::new(ledger::SCHEMA);
    f.source.run("SELECT pg_create_physical_replication_slot('spare', true)");
    let standby = f.source_server().standby().unwrap();
    let successor = Db::from(standby.database(&f.source.name));
    standby.configure("primary_slot_name", "spare").unwrap();
    f.source.until("SELECT active FROM pg_replication_slots");
    let ports = [f.source_server().port(), standby.port()];

    // Even pg_dump passes over a standby that is listed first.
    successor.run("SELECT pg_wal_replay_pause()");
    f.source.run(&format!("{ITEM}; {}", rows(1, 10)));
    f.subscriber.source = f.source.among(&[ports[1], ports[0]]);
    f.catch_up(&["--copy-schema"]);
    successor.run("SELECT pg_wal_replay_resume()");
    f.subscriber.source = f.source.among(&ports);

    if !f.source.supports("failover slots", 17) {
        f.follow(&[]);
        f.source_server().stop(Shutdown::Fast).unwrap();
        standby.promote().unwrap();
        f.await_exit(4, &["slot does not exist", "did not survive a failover"]);
        assert_eq!(successor.count("pg_replication_slots"), 0);
        return f.source_server().start().unwrap();
    }
    f.source_server().configure("synchronized_standby_slots", "spare").unwrap();
    f.follow(&[]);
    standby.configure("sync_replication_slots", "on").unwrap();
    let (clerks, _auditor) = (ledger::clerks(&f.source, 2), ledger::auditor(&f.target));
    f.until("the standby to have the slot", |f| {
        f.source.run("SELECT pg_log_standby_snapshot()");
        successor.holds("SELECT synced AND NOT temporary FROM pg_replication_slots WHERE slot_name = 'sub'")
    });
    ledger::await_arrivals(&f.target);

    f.source_server().stop(Shutdown::Immediate).unwrap();
    drop(clerks);
    f.await_log("cannot connect to the source");
    standby.promote().unwrap();
    f.source = successor;
    f.source.script("CALL transfers(1, 20)");
    f.settle();
    f.await_log("following the source onto timeline 2");

    // The old primary comes back, and is still listed first.
    f.source_server().start().unwrap();
    f.source.run(&format!("SELECT pg_terminate_backend(({WALSENDER}), 10000); SELECT transfer(1)"));
    let entries = f.source.count("entry");
    f.until("the transfer to arrive", |f| f.target.count("entry") == entries);
    f.assert_equal(&[]);
    f.stop();
}

#[test]
fn a_source_that_waits_for_its_standby_holds_the_stream_and_says_so_once() {
    let mut f = Fixture::new(ITEM);
    f.catch_up(&[]);
    f.source.run("SELECT pg_create_physical_replication_slot('absent', true)");
    f.source.run(&rows(1, 1));
    if !f.source.supports("synchronized_standby_slots", 17) {
        f.follow(&[]);
        return f.assert_equal(&[]);
    }
    f.source_server().configure("synchronized_standby_slots", "absent").unwrap();
    f.source.until("SELECT current_setting('synchronized_standby_slots') = 'absent'");
    f.start(&[]);
    let warning = "replication slot \"absent\" specified in parameter";
    f.until("the source to repeat its warning", |f| f.source_server().log().matches(warning).count() >= 3);
    f.await_log(warning);
    assert_eq!(f.target.count("item"), 0);
    f.source_server().configure("synchronized_standby_slots", "").unwrap();
    f.settle();
    assert_eq!(f.log().matches(warning).count(), 1, "{}", f.log());
}

#[test]
fn the_failover_flag_outlasts_a_replacement_of_the_slot() {
    let mut f = Fixture::new(ITEM);
    let failover = if f.source.supports("failover slots", 17) { "true" } else { "" };
    let await_flags = |f: &mut Fixture, two_phase: &str| {
        let flags = "SELECT two_phase, to_jsonb(s) ->> 'failover' FROM pg_replication_slots s";
        f.until("the slot's flags", |f| f.source.rows(flags) == [format!("{two_phase}|{failover}")]);
    };
    if !f.source.supports("two-phase decoding", 15) {
        f.expect(&["run", "--two-phase"], 1, &["--two-phase needs PostgreSQL 15"]);
    } else {
        f.follow(&["--two-phase"]);
        await_flags(&mut f, "t");
        let since: String = f.target.value("SELECT two_phase_at FROM pgbraid.subscription");
        f.expect(&["resync", "item", "--yes"], 0, &[]);
        f.target.until(&format!("SELECT two_phase_at > '{since}' FROM pgbraid.subscription"));
        await_flags(&mut f, "t");
        f.stop();
    }
    f.follow(&[]);
    await_flags(&mut f, "f");
}

#[test]
fn a_standby_is_copied_and_decoded_and_followed_through_its_promotion() {
    let mut f = Fixture::new(ITEM);
    f.source.run(&rows(1, 1000));
    let standby = f.source_server().standby().unwrap();
    let primary = std::mem::replace(&mut f.source, standby.database(&f.subscriber.source.name).into());
    f.subscriber.source = (*f.source).clone();
    if !f.source.supports("decoding on a standby", 16) {
        f.expect(&["run"], 1, &["decoding on a standby needs 16 or later"]);
        return assert!(f.target.holds("SELECT to_regnamespace('pgbraid') IS NULL"));
    }
    f.start(&[]);
    f.until("the slot to be made", |f| {
        let log = f.log();
        if let Some((_, advice)) = log.rsplit_once("An idle primary") {
            primary.run(&suggested_sql(advice));
        }
        log.contains("created subscription")
    });
    f.settle();

    primary.run(&format!(
        "BEGIN; {}; SAVEPOINT s; {}; ROLLBACK TO s; RELEASE s; {}; COMMIT",
        rows(1001, 5000),
        rows(5001, 8000),
        rows(8001, 9000)
    ));
    f.source.until("SELECT count(*) = 6000 FROM item");
    f.settle();

    standby.promote().unwrap();
    f.source.run(&rows(9001, 9002));
    f.settle();
    assert!(f.stop()["streams"] > 0);
    f.source.run(&rows(9003, 9004));
    f.catch_up(&[]);
    f.assert_equal(&[]);
}

#[test]
fn a_process_that_has_got_the_last_walsenders_id_is_left_alone() {
    let mut f = Fixture::new(ITEM);
    f.catch_up(&[]);
    let innocent = f.source.begin("SET application_name = sub");
    let pid: i32 = innocent.value("SELECT pg_backend_pid()");
    f.target.run(&format!("UPDATE pgbraid.progress SET walsender = {pid}"));
    f.source.run(&rows(1, 1));
    f.follow(&[]);
    assert_eq!(innocent.value::<i32>("SELECT pg_backend_pid()"), pid);
    f.assert_equal(&[]);
}

/// The query reads the sessions first and the walsenders later. A transaction keeps the two moments apart.
#[test]
fn a_logical_walsender_that_is_logging_in_is_not_taken_for_a_standby() {
    let f = Fixture::new(ITEM);
    if !f.source.supports("sessions that are listed while they log in", 18) {
        return;
    }
    let mut psql = f.source.installation.command("psql");
    psql.arg(format!("{} replication=database options='-c post_auth_delay=2'", f.source.conninfo()));
    psql.args(["-c", "SELECT pg_sleep(60)"]);
    let _walsender = Daemon::spawn(psql).unwrap();
    let (early, starting) =
        (f.source.begin(""), "pg_stat_activity WHERE state = 'starting' AND backend_type = 'walsender'");
    until("the login", || {
        early.run("SELECT pg_stat_clear_snapshot()");
        early.count(starting) == 1
    });
    f.source.until("SELECT count(*) = 1 FROM pg_stat_replication");
    assert_eq!(early.count("pg_stat_replication"), 1);
    assert!(!early.holds(include_str!("../../src/source/has_standbys.sql")));
    f.source.run("SELECT pg_terminate_backend(pid, 10000) FROM pg_stat_replication");
}
