//! A repair leaves alone the rows that came to a table from elsewhere.

use super::*;
use crate::support::Db;

#[test]
fn a_partition_that_is_fed_by_itself_holds_no_extra_rows_of_its_parent() {
    let mut f = Fixture::with_databases("", "");
    f.source.run("CREATE TABLE p (id int PRIMARY KEY); CREATE TABLE c (PRIMARY KEY (id)) INHERITS (p)");
    f.target.run(
        "CREATE TABLE p (id int PRIMARY KEY) PARTITION BY RANGE (id); CREATE TABLE c PARTITION OF p DEFAULT",
    );
    f.publish("FOR ALL TABLES");
    f.follow(&[]);
    f.source.run("INSERT INTO c VALUES (1); INSERT INTO p VALUES (2)");
    f.expect(&["verify", "--repair"], 0, &[]);
    assert_eq!(f.target.rows("TABLE p ORDER BY 1"), ["1", "2"]);
}

/// A running subscription, and a second source for its table.
fn with_second_source() -> (Fixture, Db) {
    let mut f = Fixture::new(ITEM);
    f.follow(&[]);
    let second = Db::from(f.source_server().create_database("").unwrap());
    second.run(&format!("{ITEM}; CREATE PUBLICATION pub FOR TABLE item"));
    (f, second)
}

#[test]
fn the_rows_of_a_built_in_subscription_stay() {
    let (f, second) = with_second_source();
    second.run("INSERT INTO item VALUES (-1)");
    f.target.run(&format!("CREATE SUBSCRIPTION other CONNECTION '{}' PUBLICATION pub", second.conninfo()));
    f.target.until("SELECT bool_and(srsubstate = 'r') FROM pg_subscription_rel");
    f.expect(&["verify", "--repair"], 0, &[]);
    f.target.run("DROP SUBSCRIPTION other");
    assert_eq!(f.target.count("item"), 1);
}

#[test]
fn the_rows_of_a_subscription_that_is_cut_over_stay() {
    let (f, second) = with_second_source();
    let mut other = f.another("other", &second, &f.target);
    other.follow(&["--no-copy"]);
    second.run("INSERT INTO item VALUES (-1)");
    other.expect(&["cutover", "--yes"], 0, &[]);
    f.target.run("INSERT INTO item VALUES (-2)");
    f.expect(&["verify", "--repair"], 0, &[]);
    assert_eq!(f.target.count("item"), 2);
}

#[test]
fn a_key_that_the_target_does_not_enforce_is_not_inserted_again() {
    let mut f = Fixture::new(ITEM);
    f.target.run("ALTER TABLE item DROP CONSTRAINT item_pkey");
    f.source.run(&items(1));
    f.follow(&["--append"]);
    f.target.run("UPDATE item SET note = 'bad'");
    f.expect(&["verify", "--repair"], 3, &["Give it a unique index"]);
    assert_eq!(f.target.rows("TABLE item"), ["1|bad"]);
}
