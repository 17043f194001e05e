//! pgbraid's own publication, and publications that cannot be followed exactly.

use crate::support::{Db, Fixture};

const KEYLESS: &str = "
    CREATE TABLE keyed (id int PRIMARY KEY);
    CREATE TABLE bare (id int);
    CREATE TABLE deferred (id int PRIMARY KEY DEFERRABLE);
    CREATE TABLE nothing (id int PRIMARY KEY);
    ALTER TABLE nothing REPLICA IDENTITY NOTHING";
const UPDATES: &str =
    "UPDATE keyed SET id = 2; UPDATE bare SET id = 2; UPDATE deferred SET id = 2; UPDATE nothing SET id = 2";

fn published(source: &Db) -> Vec<String> {
    source.rows("SELECT schemaname || '.' || tablename FROM pg_publication_tables ORDER BY 1")
}

fn with_keyless_tables() -> Fixture {
    let f = Fixture::unpublished(KEYLESS);
    f.source.run("INSERT INTO keyed VALUES (1); INSERT INTO bare VALUES (1); INSERT INTO deferred VALUES (1); INSERT INTO nothing VALUES (1)");
    f
}

#[test]
fn tables_without_an_identity_are_refused_by_name() {
    let f = with_keyless_tables();
    f.expect(&["run"], 1, &["\"bare\"", "\"deferred\"", "\"nothing\"", "--keyless"]);
    assert!(f.slots().is_empty() && f.source.count("pg_publication") == 0);
}

#[test]
fn keyless_full_replicates_them_without_breaking_updates() {
    let f = with_keyless_tables();
    f.on_both("CREATE TABLE computed (n int, twice int GENERATED ALWAYS AS (2 * n) STORED)");
    f.catch_up(&["--keyless=full"]);
    f.source.run(&format!("{UPDATES}; INSERT INTO computed VALUES (1); UPDATE computed SET n = 2"));
    f.catch_up(&[]);
    f.assert_equal(&[]);
}

#[test]
fn keyless_exclude_leaves_them_alone() {
    let f = with_keyless_tables();
    f.catch_up(&["--keyless=exclude"]);
    f.source.run(UPDATES);
    f.catch_up(&[]);
    assert_eq!(published(&f.source), ["public.keyed"]);
    f.assert_same("TABLE keyed");
}

#[test]
fn patterns_choose_the_tables_now_and_later() {
    let table = |name: &str| format!("CREATE TABLE {name} (id int PRIMARY KEY);");
    let first = ["app.a", "app.a_tmp", "\"Odd\"", "odd", "other"].map(table).concat();
    let mut f =
        Fixture::unpublished(&format!("CREATE SCHEMA app; {first} CREATE UNLOGGED TABLE app.cache (id int)"));
    f.expect(&["run", "--table=typo"], 1, &["no table", "typo"]);
    f.follow(&["--table=app.*", "--table=\"Odd\"", "--exclude-table=*.*_tmp"]);
    assert_eq!(published(&f.source), ["app.a", "public.Odd"]);
    let later = ["app.b", "app.b_tmp", "b"].map(table).concat();
    f.target.run(&later);
    f.source.run(&format!("{later} INSERT INTO app.b VALUES (1)"));
    f.wait();
    assert_eq!(published(&f.source), ["app.a", "app.b", "public.Odd"]);
    f.assert_same("TABLE app.b");
}

#[test]
fn a_new_table_is_published_only_once_it_has_an_identity() {
    let mut f = Fixture::unpublished("CREATE TABLE t (id int PRIMARY KEY)");
    f.follow(&[]);
    f.on_both("CREATE TABLE new (id int)");
    f.await_log("no usable replica identity");
    f.source.run("INSERT INTO new VALUES (1); UPDATE new SET id = 2");
    f.source.run("ALTER TABLE new ADD PRIMARY KEY (id)");
    f.settle();
}

#[test]
fn a_publication_of_the_same_name_is_neither_taken_nor_dropped() {
    let f = Fixture::unpublished("CREATE TABLE t (id int PRIMARY KEY)");
    f.source.run("CREATE PUBLICATION sub FOR TABLE t");
    f.expect(&["run"], 1, &["already has a publication"]);
    f.catch_up(&["--publication=sub"]);
    f.expect(&["drop", "--yes"], 0, &[]);
    assert_eq!(published(&f.source), ["public.t"]);
}

#[test]
fn a_partition_whose_identity_differs_from_its_root_is_refused() {
    let mut f = Fixture::unpublished(
        "CREATE TABLE t (id int PRIMARY KEY, v int) PARTITION BY LIST (id); CREATE TABLE leaf PARTITION OF t DEFAULT",
    );
    f.source.run("ALTER TABLE t REPLICA IDENTITY FULL; INSERT INTO t VALUES (1, 1)");
    f.publish("FOR TABLE t WITH (publish_via_partition_root)");
    f.expect(&["run"], 1, &["replica identity differs", "leaf"]);
    f.source.run("ALTER TABLE leaf REPLICA IDENTITY FULL");
    f.catch_up(&[]);
    f.source.script("ALTER TABLE leaf REPLICA IDENTITY DEFAULT; UPDATE t SET v = 2;");
    f.expect(&["run", "--exit-on-error"], 1, &["did not say which row"]);
}

#[test]
fn publications_of_one_table_must_send_the_same_columns() {
    let mut f = Fixture::unpublished("CREATE TABLE t (id int PRIMARY KEY, a int, b int)");
    f.source.run("INSERT INTO t VALUES (1, 2, 3); CREATE PUBLICATION second FOR TABLE t");
    f.publish("FOR TABLE t");
    f.flags.push("--publication=second".into());
    if f.source.supports("column lists", 15) {
        f.source.run("ALTER PUBLICATION pub SET TABLE t (id, a)");
        f.expect(&["run"], 1, &["different columns"]);
        f.source.run("ALTER PUBLICATION pub SET TABLE t");
    }
    f.catch_up(&[]);
    f.assert_equal(&[]);
}

#[test]
fn a_cascade_does_not_replicate_the_state_of_the_first_hop() {
    let schema = "CREATE TABLE t (id int PRIMARY KEY)";
    let mut first = Fixture::new(schema);
    let mut second =
        first.another("hop", &first.target, &first.target_server().create_database("").unwrap().into());
    second.target.run(schema);
    first.target.run("CREATE PUBLICATION pub FOR ALL TABLES");
    second.follow(&[]);
    first.follow(&[]);
    first.source.run("INSERT INTO t VALUES (1)");
    first.settle();
    second.settle();
    assert_eq!(second.target.rows("SELECT name FROM pgbraid.subscription"), ["hop"]);
}

#[test]
fn a_pattern_for_a_partitioned_table_covers_its_partitions() {
    let mut f = Fixture::unpublished(
        "CREATE TABLE t (id int PRIMARY KEY) PARTITION BY LIST (id); CREATE TABLE one PARTITION OF t FOR VALUES IN (1)",
    );
    f.source.run("INSERT INTO t VALUES (1)");
    f.follow(&["--table=t"]);
    f.on_both("CREATE TABLE two PARTITION OF t FOR VALUES IN (2)");
    f.source.run("INSERT INTO t VALUES (2)");
    f.settle();
}

/// 18 refuses to update a published table that has FULL identity and a virtual column.
#[test]
fn keyless_full_never_breaks_updates_of_a_table_with_a_computed_column() {
    let f = Fixture::unpublished("");
    let table = |kind| format!("CREATE TABLE t (n int, twice int GENERATED ALWAYS AS (2 * n) {kind})");
    let is_virtual = f.source.supports("virtual generated columns", 18);
    f.source.run(&table(if is_virtual { "VIRTUAL" } else { "STORED" }));
    f.target.run(&table("STORED"));
    f.expect(&["run", "--until-caught-up", "--keyless=full"], is_virtual.into(), &[]);
    f.source.run("INSERT INTO t VALUES (1); UPDATE t SET n = 2; ALTER TABLE t ADD PRIMARY KEY (n)");
    f.catch_up(&[]);
    f.assert_equal(&[]);
}
