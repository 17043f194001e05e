//! pgbraid does no harm to other subscriptions, or to the other users of a pooler.

use crate::support::pooler::{Mode, Pooler};
use crate::support::{Db, Fixture, suggested_sql};

const TABLE: &str = "CREATE TABLE t (id int PRIMARY KEY)";

#[test]
fn the_state_is_not_made_where_it_would_stop_a_built_in_subscriber() {
    let mut f = Fixture::new(TABLE);
    // The subscriber may not be older than its publisher's options.
    let last = Db::from(f.source_server().create_database("").unwrap());
    f.target.run("CREATE PUBLICATION onward FOR ALL TABLES");
    last.run(TABLE);
    last.run(&format!(
        "CREATE SUBSCRIPTION messages CONNECTION '{}' PUBLICATION onward",
        f.target.conninfo()
    ));
    last.until("SELECT bool_and(srsubstate = 'r') FROM pg_subscription_rel");
    let refusal =
        f.expect(&["run"], 1, &["would send pgbraid's own tables to slot \"messages\"", "--publish-state"]);
    assert!(f.target.holds("SELECT to_regnamespace('pgbraid') IS NULL"));
    let sql = suggested_sql(&refusal);
    f.target.script(sql.lines().find(|line| line.contains("PUBLICATION")).unwrap());
    f.follow(&[]);
    f.source.run("INSERT INTO t VALUES (1)");
    last.until("SELECT count(*) = 1 FROM t");
}

/// Built-in subscriptions in both directions, of which the one into the target is disabled.
fn two_way(f: &Fixture, origin: &str) {
    f.target.run("CREATE PUBLICATION pub FOR TABLE t");
    for (db, other, name) in [(&f.target, &f.source, "old"), (&f.source, &f.target, "back")] {
        db.run(&format!(
            "CREATE SUBSCRIPTION {name} CONNECTION '{}' PUBLICATION pub WITH (copy_data = false, enabled = {} {origin})",
            other.conninfo(),
            name == "back"
        ));
    }
}

#[test]
fn an_adopted_slot_keeps_its_origin_filter() {
    let mut f = Fixture::new("CREATE TABLE t (id int)");
    if ![&f.source, &f.target].iter().all(|db| db.supports("origin = none", 16)) {
        return;
    }
    two_way(&f, ", origin = none");
    f.follow(&["--slot=old", "--no-copy"]);
    // A change that loops between the two would have come back before the next insert arrives.
    for id in 1..=3 {
        for (from, to, id) in [(&f.source, &f.target, id), (&f.target, &f.source, -id)] {
            from.run(&format!("INSERT INTO t VALUES ({id})"));
            to.until(&format!("SELECT count(*) > 0 FROM t WHERE id = {id}"));
        }
    }
    f.settle();
    assert_eq!(f.source.count("t"), 6);
}

#[test]
fn a_subscription_that_would_close_a_loop_is_refused() {
    let f = Fixture::new(TABLE);
    two_way(&f, "");
    f.expect(
        &["run", "--slot=old", "--no-copy"],
        1,
        &["\"back\"", "back and forth in a loop", "--origin none"],
    );
    assert!(f.target.holds("SELECT to_regnamespace('pgbraid') IS NULL"));
}

#[test]
fn no_replication_origin_is_set_on_a_session_that_a_pooler_keeps() {
    let mut f = Fixture::new(TABLE);
    let pooler = Pooler::before(f.target_server().port(), Mode::Keeping);
    f.subscriber.target = f.target.through(pooler.port());
    f.expect(&["run", "--origin=none"], 1, &["behind a pooler", "connect to the server directly"]);
    assert!(f.target.holds("SELECT to_regnamespace('pgbraid') IS NULL"));
}
