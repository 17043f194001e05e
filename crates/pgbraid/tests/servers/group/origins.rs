//! `run --origin none`, by itself.

use super::Nodes;
use crate::support::Fixture;

const SCHEMA: &str = "CREATE TABLE note (id int PRIMARY KEY)";

#[test]
fn two_subscriptions_in_opposite_directions_make_no_loop() {
    let mut forth = Fixture::new(SCHEMA);
    forth.flags.push("--writers=2".into());
    forth.target.run("CREATE PUBLICATION pub FOR TABLE note");
    let mut back = forth.another("back", &forth.target, &forth.source);
    back.follow(&["--origin=none", "--no-copy"]);
    forth.source.run("INSERT INTO note VALUES (1)");
    forth.catch_up(&["--origin=none"]);
    // The choice is remembered.
    forth.follow(&[]);
    forth.source.run("INSERT INTO note SELECT generate_series(2, 5000)");
    forth.target.run("INSERT INTO note SELECT generate_series(-5000, -1)");
    for _ in 0..2 {
        forth.wait();
        back.wait();
    }
    forth.assert_equal(&[]);
    assert_eq!(forth.source.count("note"), 10_000);
    forth.expect(&["verify", "--repair"], 1, &["it has --origin none"]);
    for mut fixture in [forth, back] {
        assert_eq!(fixture.stop()["transactions"], 1);
        fixture.expect(&["drop", "--yes"], 0, &[]);
        assert_eq!(fixture.target.count("pg_replication_origin"), 0);
    }
}

#[test]
fn writers_that_start_together_create_each_origin_once() {
    let mut nodes = Nodes::new(2, SCHEMA);
    let gate = nodes[0].begin("SELECT pg_advisory_xact_lock(hashtextextended('pgbraid origins', 0))");
    nodes.start(&["--exit-on-error"]);
    nodes[0].until("SELECT count(*) = 2 FROM pg_stat_activity WHERE application_name LIKE 'pgbraid writer%' AND wait_event = 'advisory'");
    drop(gate);
    nodes[0].until("SELECT count(*) = 4 FROM pg_replication_origin");
    nodes.wait();
}
