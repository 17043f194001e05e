//! The command line: usage, adoption of a slot, `wait` and `drop`.

use std::process::Command;

use pgbraid_sandbox::{Daemon, Shutdown};

use crate::support::{Background, Fixture, suggested_sql};

/// With no key, a change that is applied twice shows as a second row.
const SCHEMA: &str = "CREATE TABLE t (id int)";
const ADOPT: [&str; 2] = ["--slot=old", "--no-copy"];

fn await_idle_slots(f: &Fixture) {
    f.source.until("SELECT NOT bool_or(active) FROM pg_replication_slots");
}

#[test]
fn wrong_usage_exits_with_status_two_and_names_the_flag() {
    let f = Fixture::new(SCHEMA);
    let flags = [
        "--writers=0",
        "--writers=65",
        "--copy-workers=0",
        "--memory=lots",
        "--memory=10kB",
        "--on-conflict=maybe",
        "--on-missing=",
        "--slot=Upper",
        "--start-lsn=0/1",
        "--table=t",
        "--log-format=xml",
        "--unheard-of",
    ];
    for flag in flags {
        f.expect(&["run", flag], 2, &[flag.split('=').next().unwrap()]);
    }
    f.expect(&["wait", "--timeout=soon"], 2, &["--timeout"]);
    f.expect(&["skip", "--lsn=12"], 2, &["--lsn"]);
    f.expect(&["drop", "--keep-slot", "--force"], 2, &["--force"]);
    let mut bare = Command::new(&f.subscriber.program);
    bare.arg("run").env_clear();
    f.expect_of(Daemon::spawn(bare).unwrap(), 2, &["PGBRAID_SOURCE"]);
    assert!(f.slots().is_empty());
}

#[test]
fn no_password_reaches_the_output_or_the_target() {
    let f = Fixture::new(SCHEMA);
    let port = f.source_server().port();
    let attempts = [
        (format!("postgresql://postgres:hunter2@127.0.0.1:{port}/postgres"), 1),
        (format!("host=127.0.0.1 port={port} user=postgres password=hunter2"), 1),
        ("password=hunter2 nonsense".into(), 2),
        (format!("postgresql://postgres:hunter2%zz@127.0.0.1:{port}/postgres"), 1),
        (format!("postgresql://postgres:hunter2%zz%41@127.0.0.1:{port}/postgres"), 2),
    ];
    for (conninfo, status) in attempts {
        let text = f.expect(&["run", "--source", &conninfo], status, &["--source"]);
        assert!(!text.contains("hunter2"), "{text}");
    }
    f.expect(&["run", "--help"], 0, &["PGBRAID_SOURCE"]);
    f.catch_up(&["--copy-schema"]);
    let dump = pgbraid_sandbox::run(&mut f.target.client("pg_dump", &[])).unwrap();
    assert!(dump.contains("pgbraid.subscription"));
    assert!(!dump.contains(f.source.password()) && !dump.contains(f.target.password()));
}

#[test]
fn json_logs_are_one_object_on_each_line() {
    let f = Fixture::new(SCHEMA);
    f.catch_up(&[]);
    f.target.run("DROP TABLE t");
    f.source.run("INSERT INTO t VALUES (1)");
    let log = f.expect(&["run", "--log-format=json", "--exit-on-error"], 1, &["is missing on the target"]);
    for line in log.lines() {
        assert!(
            serde_json::from_str::<serde_json::Value>(line).is_ok_and(|line| line["message"].is_string()),
            "{line}"
        );
    }
}

#[test]
fn a_subscription_keeps_the_choices_that_it_was_made_with() {
    let mut f = Fixture::new(SCHEMA);
    f.source.run("CREATE PUBLICATION other");
    f.catch_up(&[]);
    f.flags.clear();
    for flag in ["--publication=other", "--table=t", "--slot=other", "--append"] {
        f.expect(&["run", flag], 1, &[flag.split('=').next().unwrap(), "cannot change"]);
    }
    f.source.run("INSERT INTO t VALUES (1)");
    f.catch_up(&["--no-copy"]);
    f.assert_equal(&[]);
}

#[test]
fn one_database_on_both_sides_is_refused() {
    let f = Fixture::new(SCHEMA);
    f.another("loop", &f.source, &f.source).expect(&["run", "--no-copy"], 1, &["same database"]);
}

#[test]
fn a_source_without_logical_decoding_is_told_the_setting() {
    let f = Fixture::new(SCHEMA);
    f.source_server().configure("wal_level", "replica").unwrap();
    f.source_server().restart(Shutdown::Fast).unwrap();
    f.expect(&["run"], 1, &["wal_level", "logical"]);
}

#[test]
fn wait_may_start_before_the_subscription_exists() {
    let mut f = Fixture::new(SCHEMA);
    f.source.run("INSERT INTO t VALUES (1)");
    f.expect(&["wait", "--timeout=300ms"], 5, &["timed out"]);
    let early = Daemon::spawn(f.command(&["wait"])).unwrap();
    f.target.until("SELECT count(*) > 0 FROM pg_stat_activity WHERE application_name LIKE 'pgbraid wait%'");
    f.start(&[]);
    f.expect_of(early, 0, &[]);
    f.assert_equal(&[]);
    f.stop();
    f.expect(&["wait", "--timeout=300ms"], 5, &["timed out"]);
}

#[test]
fn until_caught_up_exits_although_the_source_keeps_writing() {
    let f = Fixture::new(SCHEMA);
    f.catch_up(&[]);
    let _writer = Background::writers(&f.source, ["INSERT INTO t VALUES (1)"]);
    f.source.run("SET synchronous_commit = off; INSERT INTO t VALUES (2)");
    f.catch_up(&[]);
    assert_eq!(f.target.count("t WHERE id = 2"), 1);
}

#[test]
fn a_slot_of_someone_else_is_adopted_only_when_asked() {
    let f = Fixture::new(SCHEMA);
    f.expect(&["run", "--slot=old", "--no-copy"], 1, &["no replication slot"]);
    f.source.run("SELECT pg_create_logical_replication_slot('old', 'pgoutput')");
    f.source.run("INSERT INTO t VALUES (1)");
    f.expect(&["run", "--slot=old"], 1, &["already has a replication slot", "--no-copy"]);
    f.another("old", &f.source, &f.target).expect(
        &["run", "--no-copy"],
        1,
        &["already has a replication slot"],
    );
    f.catch_up(&ADOPT);
    f.assert_equal(&[]);
    assert_eq!(f.slots(), ["old"]);
}

#[test]
fn start_lsn_passes_over_what_a_clone_already_has() {
    let f = Fixture::new(SCHEMA);
    f.source.run("SELECT pg_create_logical_replication_slot('old', 'pgoutput')");
    f.on_both("INSERT INTO t VALUES (1)");
    let cloned_at: String = f.source.value("SELECT pg_current_wal_flush_lsn()");
    f.source.run("INSERT INTO t VALUES (2)");
    let from = |lsn| [&["run", "--until-caught-up", "--start-lsn", lsn][..], &ADOPT].concat();
    f.expect(&from("0/1"), 4, &["past changes"]);
    f.expect(&from("FFFF/0"), 1, &["past the end"]);
    f.expect(&from(&cloned_at), 0, &[]);
    f.assert_equal(&[]);
}

#[test]
fn a_built_in_subscription_is_taken_over_at_its_origin_and_handed_back() {
    let f = Fixture::new(SCHEMA);
    let subscribe = |options: &str| {
        let conninfo = f.source.conninfo();
        f.target.run(&format!(
            "CREATE SUBSCRIPTION old CONNECTION '{conninfo}' PUBLICATION pub WITH ({options})"
        ));
    };
    f.source.run("SELECT pg_create_logical_replication_slot('old', 'pgoutput')");
    f.source.run("SELECT pg_copy_logical_replication_slot('old', 'lagging')");
    f.target_server().configure("wal_retrieve_retry_interval", "50ms").unwrap();
    subscribe("create_slot = false, copy_data = false");
    f.source.run("INSERT INTO t VALUES (1)");
    f.target.until("SELECT count(*) = 1 FROM t");
    f.target.script(&suggested_sql(&f.expect(&[&["run"][..], &ADOPT].concat(), 1, &["still running"])));
    f.target.until("SELECT count(pid) = 0 FROM pg_stat_subscription");
    await_idle_slots(&f);
    // A slot falls behind its subscriber's origin when the source restarts.
    f.source.script(
        "SELECT pg_drop_replication_slot('old'); SELECT pg_copy_logical_replication_slot('lagging', 'old');
         INSERT INTO t VALUES (2);",
    );
    f.catch_up(&ADOPT);
    f.assert_equal(&[]);

    f.target.script("ALTER SUBSCRIPTION old SET (slot_name = NONE); DROP SUBSCRIPTION old;");
    f.source.run("INSERT INTO t VALUES (3)");
    f.expect(&["drop", "--keep-slot", "--yes"], 0, &["keeps WAL"]);
    subscribe("create_slot = false, copy_data = false");
    f.target.until("SELECT count(*) > 0 FROM t WHERE id = 3");
    f.assert_equal(&[]);
}

#[test]
fn drop_removes_all_that_the_subscription_made_and_leaves_the_data() {
    let mut f =
        Fixture::unpublished("CREATE TABLE a (id int PRIMARY KEY); CREATE TABLE b (id int PRIMARY KEY)");
    let neighbour = f.another("neighbour", &f.source, &f.target);
    f.source.run("INSERT INTO a VALUES (1)");
    f.expect(&["drop", "--yes"], 1, &["\"sub\""]);
    neighbour.catch_up(&["--table=b"]);
    f.follow(&["--table=a"]);
    f.expect(&["drop", "--yes"], 1, &["is running"]);
    f.stop();
    f.expect(&["drop"], 2, &["--yes"]);
    f.expect(&["drop", "--yes"], 0, &[]);
    assert_eq!(f.slots(), ["neighbour"]);
    f.source.run("INSERT INTO b VALUES (1)");
    neighbour.catch_up(&[]);
    neighbour.expect(&["drop", "--yes"], 0, &[]);
    assert!(f.slots().is_empty() && f.source.count("pg_publication") == 0);
    assert!(f.target.holds("SELECT to_regnamespace('pgbraid') IS NULL"));
    f.assert_equal(&[]);
}

#[test]
fn drop_needs_force_when_the_source_is_gone() {
    let f = Fixture::new(SCHEMA);
    f.catch_up(&[]);
    f.source_server().stop(Shutdown::Immediate).unwrap();
    f.expect(&["drop", "--yes"], 1, &["--force"]);
    f.expect(&["drop", "--yes", "--force"], 0, &["drop slot \"sub\""]);
    assert!(f.target.holds("SELECT to_regnamespace('pgbraid') IS NULL"));
    f.source_server().start().unwrap();
}

#[test]
fn a_built_in_subscription_that_has_not_copied_its_tables_is_not_adopted() {
    let f = Fixture::new(SCHEMA);
    let conninfo = f.source.conninfo();
    f.target.run(&format!(
        "CREATE SUBSCRIPTION old CONNECTION '{conninfo}' PUBLICATION pub WITH (enabled = false)"
    ));
    f.expect(&[&["run"][..], &ADOPT].concat(), 1, &["has not finished copying"]);
    assert_eq!(f.slots(), ["old"]);
}

#[test]
fn wait_outlasts_the_removal_of_a_half_made_subscription() {
    let f = Fixture::new(SCHEMA);
    f.catch_up(&[]);
    let undoing = f.target.begin("DROP SCHEMA pgbraid CASCADE");
    let wait = Daemon::spawn(f.command(&["wait", "--timeout=2s"])).unwrap();
    f.target.await_lock_wait("pgbraid wait");
    undoing.run("COMMIT");
    f.expect_of(wait, 5, &["timed out"]);
}

#[test]
fn exiting_while_a_connection_is_being_opened_does_not_crash() {
    let mut f = Fixture::new(SCHEMA);
    // Logging in takes longer than these timeouts, so each command exits in the middle of it.
    let rounds =
        if f.target.supports("scram_iterations", 16) { "SET scram_iterations = 300000;" } else { "" };
    f.target.run(&format!("{rounds} CREATE ROLE slow LOGIN PASSWORD 'slow-s3cret'"));
    f.subscriber.target = f.target.login_as("slow", "slow-s3cret");
    for milliseconds in 1..=10 {
        f.expect(&["wait", &format!("--timeout={}ms", 4 * milliseconds)], 5, &["timed out"]);
    }
}

#[test]
fn drop_says_why_the_schema_stays() {
    let f = Fixture::new("CREATE TABLE t (id int PRIMARY KEY)");
    let other = f.another("other", &f.source, &f.target);
    [&f, &other].iter().for_each(|it| _ = it.catch_up(&["--no-copy"]));
    f.expect(&["drop", "--yes"], 0, &["stays on the target, for the subscription(s) \"other\""]);
    f.target.run("CREATE TABLE pgbraid.notes AS SELECT 1");
    other.expect(
        &["drop", "--yes"],
        0,
        &["stays on the target, because something else uses it", "pgbraid.notes"],
    );
    assert_eq!(f.target.count("pgbraid.notes"), 1);
}
