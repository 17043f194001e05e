//! A cutover that fails, is interrupted or is killed, and the commands after one that has finished.

use pgbraid_sandbox::Shutdown;
use rustix::process::Signal;

use super::*;
use crate::support::until;

const TAKEN_BACK: &str = "The cutover is undone";

#[track_caller]
fn assert_replicates(f: &mut Fixture) {
    f.source.run(SELL);
    f.settle();
    assert_eq!(f.target.count("pg_replication_slots") + f.target.count("pg_publication"), 0);
}

#[test]
fn a_timeout_leaves_writes_and_replication_going() {
    let mut f = shop();
    let idle = f.source.begin("INSERT INTO stock VALUES (1)");
    f.expect(&["cutover", "--yes", "--timeout=1500ms"], 5, &["timed out"]);
    assert_replicates(&mut f);
    idle.run("COMMIT");
    cut_over(&mut f, &[]);
    f.assert_equal(&[]);
}

#[test]
fn a_signal_under_the_fence_takes_everything_back() {
    let mut f = shop();
    let (cutover, _holder) = cutover_held_before_its_commit(&f, &[]);
    assert_fenced(&f.source, SELL);
    cutover.signal(Signal::INT).unwrap();
    f.expect_of(cutover, 1, &["interrupted", TAKEN_BACK]);
    assert!(f.source.holds("SELECT to_regnamespace('pgbraid') IS NULL"));
    assert_replicates(&mut f);
}

#[test]
fn a_last_commit_that_cannot_be_applied_lifts_the_fence_and_removes_the_reverse_subscription() {
    let mut f = shop();
    f.target.run("INSERT INTO sale VALUES (50)");
    let (cutover, writer) =
        cutover_behind_writer(&f, "INSERT INTO sale VALUES (50)", &["--reverse", "--waive=rows"]);
    until("the cutover to wait at the fence", || cutover.log().contains("a published table"));
    assert_eq!(f.target.count("pg_replication_slots WHERE NOT temporary"), 1);
    writer.run("COMMIT");
    f.expect_of(cutover, 1, &["is blocked", TAKEN_BACK]);
    f.target.run("DELETE FROM sale WHERE id = 50");
    assert_replicates(&mut f);
}

#[test]
fn what_changes_after_the_checks_is_noticed_under_the_fence() {
    let mut f = shop();
    for (change, complaint) in [
        ("ALTER TABLE sale DISABLE TRIGGER USER", "their fence was disabled"),
        ("ALTER TABLE sale ADD coupon text", r#"column "coupon" is missing"#),
    ] {
        let (cutover, writer) = cutover_behind_writer(&f, "DELETE FROM sale WHERE false", &[]);
        writer.run(&format!("{change}; COMMIT"));
        f.expect_of(cutover, 1, &[complaint, TAKEN_BACK]);
        f.expect(&["cutover", "--abort"], 0, &[]);
    }
    f.target.run("ALTER TABLE sale ADD coupon text");
    assert_replicates(&mut f);
}

#[test]
fn after_a_kill_under_the_fence_abort_lifts_it_and_another_run_finishes() {
    let mut f = shop();
    drop(cutover_held_before_its_commit(&f, &["--reverse"]));
    await_fenced(&mut f);
    let status = f.expect(&["status"], 0, &["the source refuses writes"]);
    assert_says(&f.paste(&status, "cutover --abort", ""), &["The fence is lifted"]);
    assert_eq!(f.source.count(TRIGGERS), 0);
    assert_replicates(&mut f);

    drop(cutover_held_before_its_commit(&f, &["--reverse"]));
    assert_fenced(&f.source, SELL);
    assert_says(&cut_over(&mut f, &["--reverse"]), &["An earlier attempt had stopped writes"]);
    f.target.run(SELL);
    way_back(&f).settle();
}

#[test]
fn abort_needs_no_target_before_the_commit_point_and_drop_clears_what_is_left() {
    let mut f = shop();
    drop(cutover_held_before_its_commit(&f, &["--reverse"]));
    f.target_server().stop(Shutdown::Immediate).unwrap();
    f.expect(&["cutover", "--abort"], 0, &["The fence is lifted", "cannot connect to the target"]);
    f.source.run(SELL);
    f.target_server().start().unwrap();
    f.settle();

    drop(cutover_held_before_its_commit(&f, &["--reverse"]));
    f.stop();
    f.source.until("SELECT count(*) = 0 FROM pg_stat_activity WHERE application_name LIKE 'pgbraid%'");
    f.target.until("SELECT count(*) = 0 FROM pg_stat_activity WHERE application_name LIKE 'pgbraid%'");
    f.expect(&["drop", "--yes"], 0, &[]);
    f.source.run(SELL);
    assert_eq!(f.source.count(TRIGGERS) + f.target.count("pg_replication_slots"), 0);
}

#[test]
fn after_a_kill_past_the_commit_point_another_run_finishes_and_no_write_misses_the_reverse_subscription() {
    let mut f = shop();
    let holder = f.source.begin("COMMENT ON PUBLICATION sub IS 'in use'");
    let cutover = begin_cutover(&f, &["--reverse", "--waive=rows"]);
    f.await_exit(0, &["is cut over"]);
    f.source.await_lock_wait("pgbraid cutover");
    drop((cutover, holder));
    f.target.run(SELL);
    f.expect(&["status", "--json"], 0, &[r#""cutover":"switched""#]);
    f.expect(&["cutover", "--abort", "--yes"], 1, &["too late to abort"]);
    let unfinished = f.expect(&["drop", "--yes"], 1, &["is not finished"]);
    assert_fenced(&f.source, SELL);
    // Exit status 5 would tell a script that the source takes writes again.
    let late = ["cutover", "--yes", "--timeout=3s", "--on-takeover=exec /bin/sleep 60"];
    f.expect(&late, 1, &["has taken over, but the cutover is not finished"]);
    assert_says(&f.paste(&unfinished, "cutover", "--yes"), &["The reverse subscription is ready"]);
    assert_eq!(f.source.count("pg_replication_slots") + f.source.count("pg_publication"), 0);
    way_back(&f).settle();
}

#[test]
fn a_finished_cutover_ends_the_daemons_and_keeps_the_fence_until_it_is_asked_to_go() {
    let mut f = shop();
    let mut standby = f.another("sub", &f.source, &f.target);
    standby.start(&[]);
    standby.await_log("waiting to take over");
    cut_over(&mut f, &[]);
    standby.await_exit(0, &["is cut over"]);
    assert!(f.slots().is_empty());
    f.expect(
        &["status", "--json"],
        0,
        &[r#""state":"stopped""#, r#""cutover":"finished""#, r#""lag_bytes":0"#],
    );
    f.expect(&["wait"], 0, &["is cut over"]);
    f.expect(&["run"], 4, &["is cut over"]);
    f.expect(&["check"], 3, &["is cut over"]);
    f.expect(&["cutover", "--yes"], 0, &["The target has taken over"]);
    f.expect(&["cutover", "--yes", "--reverse"], 1, &["there is no reverse subscription"]);

    let mut without_target = f.command(&["cutover", "--abort", "--yes"]);
    without_target.env_remove("PGBRAID_TARGET");
    f.expect_of(Daemon::spawn(without_target).unwrap(), 2, &["may have taken over", "SELECT setval"]);
    let dropped = f.expect(&["drop", "--yes"], 0, &["The source still refuses writes"]);
    f.expect(&["run", "--no-copy"], 1, &["was handed over by a cutover"]);
    f.expect(&["cutover", "--abort"], 2, &["Pass --yes"]);
    assert_fenced(&f.source, SELL);
    assert_says(&f.paste(&dropped, "cutover --abort", "--yes"), &["The fence is lifted"]);
    f.source.run(SELL);
    assert!([&f.source, &f.target].iter().all(|db| db.holds("SELECT to_regnamespace('pgbraid') IS NULL")));
}

#[test]
fn abort_opens_no_fence_for_the_wrong_target() {
    let mut f = shop();
    cut_over(&mut f, &[]);
    let stranger = Db::from(f.target_server().create_database("").unwrap());
    f.another("sub", &f.source, &stranger).expect(&["cutover", "--abort", "--yes"], 1, &["Check --target"]);
    f.expect(&["drop", "--yes"], 0, &[]);
    assert_fenced(&f.source, SELL);
}
