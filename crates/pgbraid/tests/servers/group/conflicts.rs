//! The later write wins, whichever arrives first.

use super::{ITEM, Nodes, stamps};
use crate::support::{assert_says, until};

/// Writes that nodes make in this order, none having seen another's, and the rows that must result. `$` is the key.
const CASES: [(&[(usize, &str)], &str); 9] = [
    (&[(0, "INSERT INTO item VALUES ($+1, 'a')"), (1, "INSERT INTO item VALUES ($+1, 'b')")], "0old 1b"),
    (&[(1, "UPDATE item SET note = 'b' WHERE id = $"), (0, "UPDATE item SET note = 'a' WHERE id = $")], "0a"),
    (&[(0, "UPDATE item SET note = 'a' WHERE id = $"), (1, "DELETE FROM item WHERE id = $")], ""),
    (&[(0, "DELETE FROM item WHERE id = $"), (1, "UPDATE item SET note = 'b' WHERE id = $")], "0b"),
    (
        &[
            (1, "UPDATE item SET note = 'b' WHERE id = $"),
            (0, "DELETE FROM item WHERE id = $; INSERT INTO item VALUES ($, 'a')"),
        ],
        "0a",
    ),
    (
        &[
            (1, "INSERT INTO item VALUES ($+1, 'b')"),
            (0, "INSERT INTO item VALUES ($+1, 'a'); DELETE FROM item WHERE id = $+1"),
        ],
        "0old",
    ),
    (
        &[(0, "UPDATE item SET id = $+1 WHERE id = $"), (1, "UPDATE item SET note = 'b' WHERE id = $")],
        "0b 1old",
    ),
    (&[(1, "UPDATE item SET note = 'b' WHERE id = $"), (0, "UPDATE item SET id = $+1 WHERE id = $")], "1old"),
    (
        &[
            (0, "UPDATE item SET note = 'a' WHERE id = $"),
            (2, "DELETE FROM item WHERE id = $"),
            (1, "UPDATE item SET note = 'b' WHERE id = $"),
            (0, "INSERT INTO item VALUES ($+1, 'a')"),
        ],
        "0b 1a",
    ),
];

#[test]
fn every_kind_of_conflict_ends_with_the_later_write_in_either_order_of_arrival() {
    let mut nodes = Nodes::new(3, ITEM);
    nodes.on_all("INSERT INTO item SELECT 10 * n, 'old' FROM generate_series(0, 199) n");
    nodes.follow();
    for (round, late) in [0, 1].into_iter().enumerate() {
        let key = |case: usize| 1000 * round + 10 * case;
        nodes.on_link((late, 2), &["pause"], 0, &[]);
        nodes.kill();
        for (case, (writes, _)) in CASES.iter().enumerate() {
            writes.iter().for_each(|(node, sql)| nodes[*node].run(&sql.replace('$', &key(case).to_string())));
        }
        nodes.start(&[]);
        nodes.on_link((1 - late, 2), &["wait"], 0, &[]);
        nodes.on_link((late, 2), &["resume"], 0, &[]);
        nodes.settle();
        for (case, (writes, expected)) in CASES.iter().enumerate() {
            let sql =
                format!("SELECT id % 10 || note FROM item WHERE id / 10 * 10 = {} ORDER BY id", key(case));
            assert_eq!(nodes[2].rows(&sql).join(" "), *expected, "after {writes:?}");
        }
    }
}

#[test]
fn the_winner_brings_the_large_value_that_it_left_alone_and_the_loser_is_recorded() {
    let mut nodes = Nodes::new(2, ITEM);
    nodes.on_all("INSERT INTO item VALUES (1, 'old', repeat('x', 9000))");
    nodes.follow();
    nodes.kill();
    nodes[0].run("UPDATE item SET pad = repeat('y', 9000)");
    nodes[1].run("UPDATE item SET note = 'b'");
    nodes.start(&[]);
    nodes.settle();
    assert_eq!(nodes[0].rows("SELECT note, left(pad, 1), length(pad) FROM item"), ["b|x|9000"]);
    let sql = "SELECT key, lost_node, left(lost, 8), kept_node, left(kept, 6), lost_at < kept_at FROM pgbraid.conflict";
    assert_eq!(nodes[1].rows(sql), ["(id)=(1)|a|(1,old,y|b|(1,b,x|t"]);
    until("the conflict to be counted", || nodes.expect(&["status"], 0, &[]).contains(" 1 conflict(s)"));
}

#[test]
fn a_backlog_full_of_conflicts_stays_set_based_and_parallel() {
    let mut nodes = Nodes::new(
        2,
        &format!(
            "{ITEM}; CREATE PROCEDURE touch(who text) LANGUAGE plpgsql AS $$ BEGIN
        FOR n IN 1..3000 LOOP UPDATE item SET note = who WHERE id = n; COMMIT; END LOOP; END $$"
        ),
    );
    nodes.on_all("INSERT INTO item SELECT generate_series(1, 3000)");
    nodes.follow();
    nodes.kill();
    nodes[0].run("CALL touch('a')");
    nodes[1].run("CALL touch('b')");
    nodes.start(&[]);
    nodes.settle();
    assert_eq!(nodes[0].count("item WHERE note = 'b'"), 3000);
    let counter =
        |name: &str| format!("(SELECT (report -> 'counters' ->> '{name}')::int FROM pgbraid.status)");
    nodes[1].until(&format!("SELECT {} = 3000", counter("conflicts")));
    assert!(nodes[1].holds(&format!("SELECT {} = 0 AND {} > 0", counter("replays"), counter("overlapped"))));
}

/// To give a stamp exactly the time of another node's commit, the test has to write it itself.
#[test]
fn a_tie_goes_to_the_later_name() {
    let mut nodes = Nodes::new(2, ITEM);
    nodes.follow();
    nodes.kill();
    nodes[1].run("INSERT INTO item VALUES (1, 'b'), (2, 'b')");
    let time: String = nodes[1].value("SELECT pg_xact_commit_timestamp(xmin) FROM item LIMIT 1");
    nodes[0].run(&format!(
        "INSERT INTO {} VALUES (1, '{time}', 'a', false), (2, '{time}', 'c', false)",
        stamps(&nodes[0], "item")
    ));
    nodes.follow();
    assert_eq!(nodes[0].rows("SELECT id FROM item"), ["1"]);
}

#[test]
fn a_write_waits_for_an_open_local_one_and_then_loses_to_its_commit() {
    let mut nodes = Nodes::new(2, ITEM);
    nodes.on_all("INSERT INTO item VALUES (1, 'old')");
    nodes.follow();
    let open = nodes[1].begin("UPDATE item SET note = 'b'; INSERT INTO item VALUES (2, 'b')");
    nodes[0].run("UPDATE item SET note = 'a'; INSERT INTO item VALUES (2, 'a')");
    nodes[1].await_lock_wait("pgbraid writer");
    open.run("COMMIT");
    nodes.settle();
    assert_eq!(nodes[0].rows("SELECT note FROM item"), ["b", "b"]);
}

#[test]
fn equal_keys_in_other_bytes_partitions_and_odd_names_converge() {
    let schema = r#"
        CREATE TYPE mood AS ENUM ('up', 'down');
        CREATE TABLE "lo'ose" ("k""ey" numeric PRIMARY KEY, mood mood);
        CREATE TABLE part (at int, node int, n int GENERATED ALWAYS AS (at + 1) STORED, PRIMARY KEY (node, at)) PARTITION BY RANGE (at);
        CREATE TABLE low PARTITION OF part FOR VALUES FROM (0) TO (10);
        CREATE TABLE high PARTITION OF part DEFAULT"#;
    let mut nodes = Nodes::new(2, schema);
    nodes.on_all(r#"ALTER TABLE "lo'ose" REPLICA IDENTITY FULL; ALTER PUBLICATION pub SET (publish_via_partition_root)"#);
    nodes.follow();
    nodes.kill();
    nodes[0].run(r#"INSERT INTO "lo'ose" VALUES (1.0, 'up'); INSERT INTO low VALUES (1, 5), (2, 5)"#);
    nodes[1].run(r#"INSERT INTO "lo'ose" VALUES (1.00, 'down'); INSERT INTO part VALUES (1, 5); UPDATE part SET at = 20"#);
    nodes.start(&[]);
    nodes.settle();
    assert_eq!(nodes[0].rows(r#"TABLE "lo'ose""#), ["1.00|down"]);
    assert_eq!(nodes[0].rows("SELECT at FROM part ORDER BY 1"), ["2", "20"]);
    assert_says(
        &nodes[0].attempt("TRUNCATE low").unwrap_err().to_string(),
        &["cannot truncate a table of a pgbraid group"],
    );
}

#[test]
fn a_clash_on_a_second_unique_index_names_both_rows_and_a_fix_on_any_one_node_ends_it() {
    let schema = "CREATE TABLE seat (id int PRIMARY KEY, place int); CREATE UNIQUE INDEX one_each ON seat (abs(place)) WHERE place <> 0";
    let mut nodes = Nodes::new(3, schema);
    nodes.expect(&["check"], 0, &["can give one value of public.one_each to different rows"]);
    nodes.follow();
    for fixer in [0, 1, 2] {
        let (ours, theirs, place) = (10 * fixer + 1, 10 * fixer + 2, fixer + 1);
        nodes.kill();
        nodes[0].run(&format!("INSERT INTO seat VALUES ({ours}, {place})"));
        nodes[1].run(&format!("INSERT INTO seat VALUES ({theirs}, -{place})"));
        nodes.start(&[]);
        nodes.all.iter().for_each(|node| node.until("SELECT count(*) = 1 FROM pgbraid.blocked"));
        let rows = [
            format!("Node a wrote the row (id)=({ours}) at"),
            format!("Node b wrote the row (id)=({theirs}) at"),
        ];
        for node in &nodes.all {
            let error: String = node.value("SELECT error FROM pgbraid.blocked");
            assert_says(&error, &["one_each", &rows[0], &rows[1], "Fix this on one node only"]);
            assert!(!error.contains("skip"), "{error}");
        }
        nodes[fixer].run(&format!("UPDATE seat SET place = 0 WHERE abs(place) = {place}"));
        nodes.settle();
        assert_eq!(
            nodes[0].rows(&format!("SELECT abs(place) FROM seat WHERE id / 10 = {fixer} ORDER BY 1")),
            ["0".into(), place.to_string()]
        );
    }
}

#[test]
fn one_fix_ends_a_clash_also_if_the_old_value_of_the_row_has_been_reused() {
    let schema = "CREATE TABLE seat (id int PRIMARY KEY, place int UNIQUE); INSERT INTO seat VALUES (1, 5);
                  CREATE TABLE filler (id int PRIMARY KEY)";
    let mut nodes = Nodes::new(2, schema);
    nodes.follow();
    nodes.kill();
    nodes[1].run("INSERT INTO seat VALUES (2, 7)");
    nodes[0].script("UPDATE seat SET place = 7; INSERT INTO seat VALUES (3, 5); INSERT INTO filler SELECT generate_series(1, 40000);");
    nodes.start(&["--memory=1MB"]);
    nodes.await_status("Node a wrote the row (id)=(1)");
    let gate = nodes[1].begin("INSERT INTO filler VALUES (40000)");
    nodes[0].run("UPDATE seat SET place = 9 WHERE id = 1");
    nodes.await_log("is absent until its later version arrives");
    nodes.kill();
    drop(gate);
    let refusal =
        nodes.expect(&["drop", "--only=a", "--yes"], 1, &["node b: these rows are absent", "(id)=(1)"]);
    let look = crate::support::suggested_sql(&refusal);
    assert_eq!(nodes[1].rows(look.lines().next().unwrap()), [r#""public"."seat"|(1,5)"#]);
    nodes.start(&[]);
    nodes.settle();
    assert_eq!(nodes[1].rows("TABLE seat ORDER BY 1"), ["1|9", "2|7", "3|5"]);
    nodes.kill();
    nodes.expect(&["drop", "--yes"], 0, &[]);
}

#[test]
fn a_lock_that_stays_is_tried_again_and_then_shows_as_a_block() {
    let mut nodes = Nodes::on(vec![super::server(&[("deadlock_timeout", "100ms")])], 2, ITEM);
    nodes.on_all("INSERT INTO item VALUES (1, 'old')");
    nodes.follow();
    let open = nodes[1].begin("SELECT FROM item FOR UPDATE");
    nodes[0].run("UPDATE item SET note = 'a'");
    let status = nodes.await_status("This keeps happening");
    assert_says(&status, &["Link a to b: blocked", "lock timeout"]);
    assert!(!status.contains("skip"), "{status}");
    drop(open);
    nodes.settle();
    nodes[1].until("SELECT count(*) = 0 FROM pgbraid.blocked");
}

#[test]
fn a_row_that_came_and_went_waits_for_an_open_insert_of_its_key() {
    let mut nodes = Nodes::new(2, ITEM);
    nodes.follow();
    let open = nodes[1].begin("INSERT INTO item VALUES (1, 'b')");
    nodes[0].run("INSERT INTO item VALUES (1, 'a'); DELETE FROM item");
    nodes[1].await_lock_wait("pgbraid writer");
    open.run("COMMIT");
    nodes.settle();
    assert_eq!(nodes[0].rows("SELECT note FROM item"), ["b"]);
}

/// The check of the clock is made to see a write as a minute ahead.
#[test]
fn a_write_from_a_clock_that_is_ahead_is_held_back_until_its_time() {
    let mut nodes = Nodes::new(2, ITEM);
    nodes.follow();
    assert!(
        nodes[1]
            .holds("SELECT pgbraid.await_clock(now() + '300 ms') AND clock_timestamp() > now() + '300 ms'")
    );
    nodes[1].run(
        "ALTER FUNCTION pgbraid.await_clock RENAME TO true_clock;
         CREATE FUNCTION pgbraid.await_clock(timestamptz) RETURNS boolean LANGUAGE sql AS $$ SELECT pgbraid.true_clock($1 + '1 min') $$",
    );
    nodes.kill();
    nodes[0].run("INSERT INTO item VALUES (1)");
    nodes.start(&[]);
    assert_says(&nodes.await_log("this node's clock has not reached"), &["NTP"]);
    assert_eq!(nodes[1].count("item"), 0);
    nodes[1].run("CREATE OR REPLACE FUNCTION pgbraid.await_clock(timestamptz) RETURNS boolean LANGUAGE sql AS 'SELECT pgbraid.true_clock($1)'");
    nodes.settle();
}

#[test]
fn a_tombstone_stays_until_every_node_has_it_and_has_sent_its_older_writes() {
    let mut nodes = Nodes::new(3, ITEM);
    nodes.on_all("INSERT INTO item VALUES (1, 'old')");
    nodes.follow();
    nodes.on_link((2, 0), &["pause"], 0, &[]);
    nodes[2].run("UPDATE item SET note = 'c'");
    nodes.on_link((2, 1), &["wait"], 0, &[]);
    nodes[0].run("DELETE FROM item");
    let is_pruned = |at: usize| format!("SELECT count(*) = 0 FROM {}", stamps(&nodes[at], "item"));
    // Node a lacks c's update. Otherwise the stamps would be gone after about five seconds.
    nodes.on_link((0, 2), &["wait"], 0, &[]);
    nodes[0]
        .until(&format!("SELECT clock_timestamp() > at + interval '8 s' FROM {}", stamps(&nodes[0], "item")));
    assert!((0..3).all(|at| !nodes[at].holds(&is_pruned(at))));
    nodes.on_link((2, 0), &["resume"], 0, &[]);
    nodes.settle();
    assert_eq!(nodes[0].count("item"), 0);
    (0..3).for_each(|at| nodes[at].until(&is_pruned(at)));
}
