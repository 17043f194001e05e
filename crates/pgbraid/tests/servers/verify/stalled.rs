//! Comparing when the target does not move.

use super::{DRIFT, ITEM, items, report, verdicts};
use crate::support::Fixture;

fn fixture() -> Fixture {
    let f = Fixture::new(&format!("{ITEM}; CREATE TABLE busy (id int PRIMARY KEY)"));
    f.source.run(&items(100));
    f
}

#[test]
fn without_a_daemon_only_tables_with_no_changes_on_their_way_are_judged() {
    let f = fixture();
    f.catch_up(&[]);
    f.source.run("UPDATE item SET note = 'applied' WHERE id = 1");
    f.catch_up(&[]);
    f.expect(&["verify"], 0, &["2 equal"]);
    f.source.run("INSERT INTO busy VALUES (1)");
    f.expect(&["verify"], 1, &["perhaps only because the target is behind", "No daemon runs"]);
    f.target.run(DRIFT);
    assert_eq!(verdicts(&report(&f, &[], 3)), ["busy behind 0 0 1", "item differs 1 1 1"]);
    assert_eq!(verdicts(&report(&f, &["--repair"], 1)), ["busy behind 0 0 1", "item repaired 1 1 1"]);
    f.catch_up(&[]);
    f.assert_equal(&[]);
}

#[test]
fn nothing_is_repaired_if_the_slot_cannot_say_what_is_on_its_way() {
    let f = fixture();
    f.catch_up(&[]);
    f.source.until("SELECT NOT active FROM pg_replication_slots");
    f.source.run("SELECT pg_drop_replication_slot('sub')");
    f.target.run(DRIFT);
    f.expect(&["verify", "--repair"], 1, &["cannot tell which changes the target lacks", "1 undecided"]);
    assert_eq!(f.target.count("item WHERE id = 999999"), 1);
}

#[test]
fn a_pause_is_named_and_stays() {
    let mut f = fixture();
    f.follow(&[]);
    f.expect(&["pause"], 0, &[]);
    f.source.run("INSERT INTO busy VALUES (1)");
    let report = f.expect(&["verify", "--repair"], 1, &["1 equal, 1 undecided"]);
    assert_eq!(f.target.count("busy"), 0);
    f.paste(&report, "resume", "");
    f.settle();
}

#[test]
fn the_advice_for_a_daemon_that_a_missing_row_blocks_fixes_it() {
    let mut f = fixture();
    f.follow(&[]);
    f.target.run("DELETE FROM item WHERE id = 13");
    f.source.run("UPDATE item SET note = 'new' WHERE id = 13");
    f.await_blocked("item");
    let text = f.expect(&["verify", "--repair"], 1, &["The subscription is blocked", "missing (id)=(13)"]);
    let steps: Vec<_> = text.lines().filter_map(|line| line.strip_prefix("        pgbraid ")).collect();
    assert_eq!(steps.len(), 4, "{text}");
    for step in steps {
        f.expect(&step.replace(" --name sub", "").split(' ').collect::<Vec<_>>(), 0, &[]);
    }
    f.settle();
}

#[test]
fn a_missing_row_without_a_key_that_keeps_changing_is_restored_by_the_suggested_commands() {
    let mut f = Fixture::new("CREATE TABLE hot (n int); ALTER TABLE hot REPLICA IDENTITY FULL");
    f.source.run("INSERT INTO hot VALUES (0)");
    f.follow(&[]);
    f.target.run("DELETE FROM hot");
    let load = crate::support::Background::writers(&f.source, ["UPDATE hot SET n = n + 1"]);
    f.await_blocked("hot");
    f.expect(&["verify"], 1, &["on-missing=insert"]);

    f.expect(&["set", "on-missing=skip"], 0, &[]);
    f.wait();
    let failure = f.expect(&["verify", "--repair"], 3, &["Without a key"]);
    f.paste(&failure, "set", "");
    load.await_more(10);
    drop(load);
    f.settle();
}
