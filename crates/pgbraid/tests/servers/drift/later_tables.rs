//! Tables that are published later: their schema, their `NOT VALID` checks, and synchronous commits to them.

use super::*;
use crate::synchronous::make_synchronous;

const INDEXES: &str =
    "SELECT indexrelid::regclass::text, indisvalid FROM pg_index JOIN pg_class c ON c.oid = indrelid
                       WHERE relnamespace = 'public'::regnamespace ORDER BY 1";
const CHECKS: &str = "SELECT conname, convalidated FROM pg_constraint WHERE contype = 'c' AND connamespace = 'public'::regnamespace ORDER BY 1";

fn with_copied_schema(schema: &str, publication: &str) -> Fixture {
    let mut f = Fixture::with_databases("", "");
    f.source.run(&format!("{schema}; {ROWS}"));
    f.publish(publication);
    f.follow(&["--copy-schema"]);
    f
}

#[test]
fn a_later_table_arrives_with_all_that_it_depends_on() {
    let mut f = with_copied_schema(
        &format!(
            "{TABLE}; CREATE FUNCTION old() RETURNS int RETURN 1; GRANT ALL ON FUNCTION old TO pg_monitor"
        ),
        ALL,
    );
    f.target.run("REVOKE ALL ON FUNCTION old FROM pg_monitor");
    f.source.run(
        "CREATE SCHEMA kinds; CREATE TYPE kinds.mood AS ENUM ('calm'); CREATE DOMAIN kinds.moods AS kinds.mood[];
         CREATE SEQUENCE shared; CREATE FUNCTION two() RETURNS int RETURN old() + 1; CREATE FUNCTION unused() RETURNS int RETURN 1;
         CREATE FUNCTION keep() RETURNS trigger LANGUAGE plpgsql AS 'BEGIN RETURN NEW; END';
         CREATE TABLE diary (id serial PRIMARY KEY, felt kinds.moods, n int DEFAULT nextval('shared') * two(),
                             line int GENERATED ALWAYS AS IDENTITY) PARTITION BY HASH (id);
         CREATE TABLE page PARTITION OF diary FOR VALUES WITH (MODULUS 1, REMAINDER 0); CREATE INDEX by_n ON diary (n);
         CREATE TRIGGER keep BEFORE INSERT ON diary FOR EACH ROW EXECUTE FUNCTION keep();
         INSERT INTO diary (felt) VALUES ('{calm}')",
    );
    f.settle();
    f.assert_same(INDEXES);
    f.assert_same("SELECT tgname, tgrelid::regclass::text FROM pg_trigger WHERE tgname = 'keep' ORDER BY 2");
    f.assert_same("SELECT pg_get_serial_sequence('diary', 'id'), pg_get_serial_sequence('diary', 'line')");
    assert!(f.target.holds("SELECT to_regproc('unused') IS NULL AND proacl::text NOT LIKE '%monitor%' FROM pg_proc WHERE proname = 'old'"));
}

#[test]
fn a_later_partition_keeps_the_names_of_its_indexes() {
    for publication in [ALL, VIA_ROOT] {
        let mut f = with_copied_schema(&format!("{PARTITIONED}; CREATE INDEX ON t (v)"), publication);
        f.source.run(
            "CREATE TABLE t3 (id int CONSTRAINT own_key PRIMARY KEY, v int, w int); CREATE INDEX own_name ON t3 (v); INSERT INTO t3 VALUES (15);
             ALTER TABLE t ATTACH PARTITION t3 FOR VALUES FROM (10) TO (20); INSERT INTO t VALUES (16)",
        );
        f.settle();
        f.assert_same(INDEXES);
    }
}

#[test]
fn rows_that_violate_a_not_valid_check_are_copied_later_and_again() {
    let mut f = with_copied_schema(PARTITIONED, ALL);
    f.on_both("ALTER TABLE t ADD CHECK (v > 1) NOT VALID");
    f.source.run(
        "CREATE DOMAIN code AS int; CREATE TABLE late (id int PRIMARY KEY, code code); INSERT INTO late VALUES (0, 0);
         ALTER TABLE late ADD CHECK (id > 0) NOT VALID; ALTER DOMAIN code ADD CHECK (VALUE > 0) NOT VALID",
    );
    f.settle();
    f.expect(&["resync", "t1", "late", "--yes"], 0, &[]);
    f.settle();
    f.assert_same(CHECKS);
    f.expect(&["check"], 0, &["NOT VALID", "code"]);
}

#[test]
fn a_synchronous_commit_to_a_new_table_returns_when_the_target_has_it() {
    let mut f = subscribed(TABLE, ALL);
    f.follow(&[]);
    make_synchronous(&mut f);
    f.target.run("CREATE TABLE a (id int PRIMARY KEY); CREATE TABLE b (id int PRIMARY KEY); CREATE TABLE c (id int PRIMARY KEY)");
    f.source.script("CREATE TABLE a (id int PRIMARY KEY); INSERT INTO a VALUES (1);");
    assert_eq!(f.target.count("a"), 1);
    // These tables are not visible on the source until pgbraid has confirmed the commit.
    f.source.run(
        "CREATE TABLE b (id int PRIMARY KEY); CREATE TABLE c AS SELECT 1 AS id; INSERT INTO b VALUES (1)",
    );
    assert_eq!((f.target.count("b"), f.target.count("c")), (1, 1));
    let source = f.source.clone();
    let waiting = std::thread::spawn(move || {
        source.run("CREATE TABLE d (id int PRIMARY KEY); INSERT INTO d VALUES (1)")
    });
    let report = await_report(&mut f, "the table is missing");
    assert!(!waiting.is_finished());
    follow_remedy(&f, &report).unwrap();
    waiting.join().unwrap();
    assert_eq!(f.target.count("d"), 1);
    f.settle();
}

#[test]
fn a_synchronous_commit_to_a_newly_published_table_does_not_wait_for_its_earlier_rows() {
    let mut f = subscribed(&format!("{TABLE}; CREATE TABLE late (id int PRIMARY KEY, n int)"), "FOR TABLE t");
    f.source.run("INSERT INTO late SELECT generate_series(1, 5000), 0");
    f.follow(&[]);
    make_synchronous(&mut f);
    f.source.run("ALTER PUBLICATION pub ADD TABLE late");
    for id in 1..=20 {
        f.source
            .run(&format!("UPDATE late SET n = 1 WHERE id = {id}; DELETE FROM late WHERE id = 100 + {id}"));
        assert_eq!(f.target.count(&format!("late WHERE n = 1 OR id = 100 + {id}")), id);
    }
    f.settle();
}
