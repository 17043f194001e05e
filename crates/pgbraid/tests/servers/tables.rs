//! `pgbraid tables` changes the tables of a running subscription, and copies only the new ones.

use pgbraid_sandbox::Daemon;

use crate::operate::status;
use crate::support::{Background, Db, Fixture, assert_says};

const SCHEMA: &str = "CREATE TABLE a (id serial PRIMARY KEY); CREATE TABLE b (id serial PRIMARY KEY); CREATE TABLE c (id serial PRIMARY KEY)";
const WRITE: &str =
    "INSERT INTO a DEFAULT VALUES; INSERT INTO b DEFAULT VALUES; INSERT INTO c DEFAULT VALUES";

/// The subscription had a and b, and now has a and c.
fn assert_changed(f: &mut Fixture, writers: Background) {
    f.wait();
    let kept = f.target.count("b");
    writers.await_more(5);
    // The daemon still has its old options, and takes the subscription over again.
    f.crash_target();
    drop(writers);
    f.wait();
    f.assert_equal(&["b"]);
    assert!(kept > 0 && f.target.count("b") == kept);
    let found = status(f);
    assert_eq!(
        (found["tables"].as_array().unwrap().len(), &found["drift"]),
        (2, &serde_json::json!([])),
        "{found}"
    );
    assert!(!f.log().contains("copied again") && !f.log().contains("error:"));
}

#[test]
fn new_patterns_add_and_remove_tables_of_the_own_publication() {
    let mut f = Fixture::unpublished(SCHEMA);
    f.source.run("CREATE TABLE only_here (id int PRIMARY KEY); CREATE TABLE heap ()");
    let writers = Background::writers(&f.source, [WRITE]);
    f.follow(&["--table=a,b"]);
    for (flag, cause) in [
        ("--table=a,typo", "typo"),
        ("--table=a,only_here", "only_here"),
        ("--table=heap", "replica identity"),
        ("--publication=pub", "of its own"),
    ] {
        f.expect(&["tables", flag, "--yes"], 1, &[cause]);
    }
    f.source.run("DROP TABLE only_here, heap");
    f.expect(
        &["tables", "--exclude-table=b", "--reset"],
        2,
        &[r#"copy and follow "public"."c", and stop following "public"."b""#],
    );
    f.expect(&["tables", "--exclude-table=b", "--reset", "--yes"], 0, &[]);
    f.wait();
    f.expect(&["tables", "--table=a,b,c"], 0, &["the same tables as before"]);
    assert_changed(&mut f, writers);
    assert_eq!(f.source.rows("SELECT tablename FROM pg_publication_tables ORDER BY 1"), ["a", "c"]);
    f.stop();
    let command = "pgbraid tables --table 'a' --table 'b' --exclude-table 'x' --name sub";
    f.expect(&["run", "--table=a,b", "--exclude-table=x"], 1, &[command]);
    f.expect(&["drop", "--yes"], 0, &["keep their rows", "sequences were not updated"]);
}

#[test]
fn a_new_table_that_holds_rows_on_the_target_is_named_at_once() {
    let mut f = Fixture::unpublished(SCHEMA);
    f.follow(&["--table=a"]);
    f.source.run("INSERT INTO b VALUES (1), (2)");
    f.target.run("INSERT INTO b VALUES (2)");
    let warning = f.expect(&["tables", "--table=a,b", "--yes"], 0, &["already holds rows"]);
    f.await_log("already holds rows");
    f.paste(&warning, "resync --name sub --keep", "--yes");
    f.settle();
}

#[test]
fn a_new_publication_is_used_only_after_the_transactions_that_are_older() {
    let mut f = Fixture::unpublished(SCHEMA);
    f.publish("FOR TABLE a, b");
    let writers = Background::writers(&f.source, [WRITE]);
    f.follow(&[]);
    let older = f.source.begin(WRITE);
    f.source.run("CREATE PUBLICATION next FOR TABLE a, c");
    f.expect(&["tables", "--publication=next", "--yes", "--timeout=100ms"], 5, &["was not changed"]);
    let command = Daemon::spawn(f.command(&["tables", "--publication=next", "--yes"])).unwrap();
    f.until("the command to wait", |_| command.log().contains("open transactions"));
    older.run("COMMIT");
    f.expect_of(command, 0, &[]);
    f.source.run("DROP PUBLICATION pub");
    assert_changed(&mut f, writers);
    f.stop();
    f.expect(&["drop", "--yes"], 0, &["Your publications stay on the source: \"next\""]);
}

#[test]
fn a_table_that_moves_to_a_publication_which_stays_loses_no_change() {
    let mut f = Fixture::unpublished(SCHEMA);
    f.source.run("CREATE PUBLICATION one FOR TABLE a; CREATE PUBLICATION two FOR TABLE b, c");
    f.catch_up(&["--publication=one,two"]);
    f.source.script(&format!("{WRITE}; ALTER PUBLICATION two ADD TABLE a;"));
    f.expect(&["tables", "--publication=two", "--timeout=100ms"], 5, &["was not changed"]);
    f.source.run("ALTER PUBLICATION one DROP TABLE a");
    f.expect(&["tables", "--publication=two", "--timeout=100ms"], 5, &["was not changed"]);
    f.follow(&[]);
    f.expect(&["tables", "--publication=two"], 0, &["the same tables as before"]);
    f.source.run(WRITE);
    f.settle();
}

/// Starts a change, and returns once it has asked for a pause that the daemon cannot make while the session lives.
fn change_held_in_its_pause(f: &mut Fixture) -> (Daemon, Db) {
    f.follow(&["--table=a"]);
    let holder = f.target.begin("LOCK a");
    f.source.run(WRITE);
    f.target.await_lock_wait("pgbraid writer");
    let command = Daemon::spawn(f.command(&["tables", "--table=a,b", "--yes"])).unwrap();
    f.target.until("SELECT paused FROM pgbraid.subscription");
    (command, holder)
}

#[test]
fn a_lost_terminal_does_not_leave_the_subscription_paused() {
    let mut f = Fixture::unpublished(SCHEMA);
    let (command, holder) = change_held_in_its_pause(&mut f);
    command.signal(rustix::process::Signal::HUP).unwrap();
    let outcome = command.finish().unwrap();
    assert!(outcome.status.is_some_and(|status| status != 0), "{outcome:?}");
    assert_says(&outcome.text, &["was not changed"]);
    drop(holder);
    f.wait();
    f.assert_equal(&["b", "c"]);
    assert_eq!(f.target.count("b"), 0);
}

#[test]
fn after_a_lost_connection_the_suggested_steps_finish_the_change() {
    let mut f = Fixture::unpublished(SCHEMA);
    let (command, holder) = change_held_in_its_pause(&mut f);
    f.target.run("SELECT pg_terminate_backend(pid, 60000) FROM pg_stat_activity WHERE application_name = 'pgbraid tables sub'");
    let failure = f.expect_of(command, 1, &["may still be paused", "Run this command again"]);
    drop(holder);
    f.expect(&["tables", "--table=a,b", "--yes"], 0, &["is paused"]);
    f.paste(&failure, "resume", "");
    f.wait();
    f.assert_equal(&["c"]);
}

#[test]
fn a_clone_that_is_started_again_keeps_the_tables_that_were_chosen_since() {
    let mut f = Fixture::unpublished(SCHEMA);
    f.start_clone(&["--table=a", "--keyless=full"]);
    f.wait();
    f.expect(&["tables", "--table=a,b", "--keyless=exclude", "--yes"], 0, &[]);
    f.stop();
    f.source.run(WRITE);
    f.start_pasted(&f.expect(&["status"], 0, &[]), "clone");
    f.wait();
    f.assert_equal(&["c"]);
    f.stop();
    f.start_clone(&[]);
    f.await_log("streaming from");
    assert_eq!(f.target.rows("SELECT keyless FROM pgbraid.subscription"), ["exclude"]);
}
