//! Hints are right when they are pasted.

use super::*;
use crate::support::assert_says;

const COLUMNS: &str = "SELECT table_name, column_name, udt_name, column_default, is_nullable, is_identity, generation_expression
                       FROM information_schema.columns WHERE table_schema IN ('public', 'Odd') ORDER BY 1, 2";

#[test]
fn a_missing_column_gets_the_sources_definition_and_old_values() {
    let mut f = subscribed(&format!("{PARTITIONED}; CREATE TYPE mood AS ENUM ('old')"), OWN);
    f.source.run("ALTER TYPE mood ADD VALUE 'new'");
    f.follow(&[]);
    for change in [
        "ADD paid bool NOT NULL DEFAULT true",
        "ADD seen timestamptz DEFAULT now(), ADD tags text[] DEFAULT '{it''s, b}'",
        "ADD code text NOT NULL DEFAULT 'x'; ALTER TABLE t ALTER code DROP DEFAULT, ALTER code DROP NOT NULL",
        "ADD token uuid NOT NULL DEFAULT gen_random_uuid()",
        "ADD number serial, ADD mood mood NOT NULL DEFAULT 'new'",
        "ADD twice int GENERATED ALWAYS AS (v * 2) STORED",
    ] {
        f.source.run(&format!("ALTER TABLE t {change}; INSERT INTO t SELECT max(id) + 1 FROM t"));
        let report = expect_working_remedy(&mut f, "missing on the target");
        assert!(!report.contains("pgbraid skip"), "{report}");
    }
    f.assert_same(COLUMNS);
}

#[test]
fn a_new_generated_column_is_reported_although_the_source_does_not_send_it() {
    let mut f = subscribed(TABLE, ALL);
    f.source.run("ALTER TABLE t ADD twice int GENERATED ALWAYS AS (v * 2) STORED");
    f.start(&[]);
    await_report(&mut f, "generated column");
    f.expect(&["verify"], 3, &["generated column"]);
    expect_working_remedy(&mut f, "generated column");
    f.assert_same(COLUMNS);
}

#[test]
fn a_column_takes_another_type_with_its_values() {
    let f = Fixture::unpublished(TABLE);
    for (from, value, to, expected) in [
        ("numeric(10,2)", "3750", "bigint", "3750"),
        ("boolean", "t", "bigint", "1"),
        ("text", "1.5", "numeric(10,2)", "1.50"),
        ("text", "{ab}", "character(2)[]", "{ab}"),
        ("text", "101", "bit(3)", "101"),
        ("integer", "7", "character varying(5) COLLATE \"C\"", "7"),
        ("real[]", "{2}", "integer[]", "{2}"),
        ("text", "10:00", "time(0) without time zone", "10:00:00"),
    ] {
        let subcommand = pgbraid_core::schema::retype("v", from, to);
        f.target.run(&format!("CREATE TABLE u AS SELECT '{value}'::{from} AS v; ALTER TABLE u {subcommand}"));
        assert_eq!(f.target.rows("SELECT v FROM u"), [expected], "{subcommand}");
        f.target.run("DROP TABLE u");
    }
}

#[test]
fn a_new_partition_names_the_kept_one_that_it_may_overlap() {
    let mut f = subscribed(PARTITIONED, OWN);
    f.expect(&["accept", "t"], 0, &[]);
    f.source.run("DROP TABLE t2; CREATE TABLE t3 PARTITION OF t FOR VALUES FROM (3) TO (5)");
    f.start(&[]);
    assert_says(&await_report(&mut f, "DETACH PARTITION"), &["\"t2\""]);
    f.target.run("ALTER TABLE t DETACH PARTITION t2");
    expect_working_remedy(&mut f, "the table is missing");
}

#[test]
fn a_default_that_came_after_its_column_does_not_reach_the_older_rows() {
    let mut f = subscribed(TABLE, OWN);
    f.source.script("ALTER TABLE t ADD token uuid; ALTER TABLE t ALTER token SET DEFAULT gen_random_uuid();");
    f.start(&[]);
    expect_working_remedy(&mut f, "missing on the target");
}

#[test]
fn renames_get_rename_with_and_without_a_change_that_blocks() {
    let schema = format!(
        "CREATE TYPE e AS ENUM ('old'); {TABLE}; ALTER TABLE t ADD e e[] DEFAULT '{{old}}'; CREATE TABLE u (id int PRIMARY KEY)"
    );
    let mut f = subscribed(&schema, OWN);
    f.follow(&[]);
    let swap = "ALTER TABLE t RENAME TO x; ALTER TABLE u RENAME TO t; ALTER TABLE x RENAME TO u";
    for (change, statement) in [
        ("ALTER TABLE t RENAME v TO x".into(), "RENAME COLUMN \"v\" TO \"x\""),
        ("ALTER TABLE t RENAME x TO y; UPDATE t SET w = 0".into(), "RENAME COLUMN \"x\" TO \"y\""),
        ("ALTER TYPE e RENAME VALUE 'old' TO 'new'".into(), "RENAME VALUE"),
        ("ALTER TYPE e RENAME VALUE 'new' TO 'newer'; UPDATE t SET w = 1".into(), "RENAME VALUE"),
        (swap.to_owned(), "RENAME TO \"u\""),
        (format!("{swap}; UPDATE t SET w = 2"), "RENAME TO \"t\""),
        ("CREATE SCHEMA other; ALTER TABLE u SET SCHEMA other".into(), "SET SCHEMA \"other\""),
    ] {
        f.source.run(&change);
        expect_working_remedy(&mut f, statement);
    }
    f.assert_same(COLUMNS);
}

#[test]
fn a_refused_row_gets_the_statement_that_the_target_has_missed() {
    let schema = format!(
        "CREATE TYPE e AS ENUM ('a', 'c'); {PARTITIONED}; ALTER TABLE t ADD e e, ALTER v SET NOT NULL, ALTER w SET NOT NULL"
    );
    let mut f = subscribed(&schema, VIA_ROOT);
    f.follow(&[]);
    for (change, statement) in [
        ("ALTER TABLE t DROP w; INSERT INTO t VALUES (4, 4)", "ALTER COLUMN \"w\" DROP NOT NULL"),
        ("ALTER TABLE t ALTER v DROP NOT NULL; INSERT INTO t VALUES (5)", "ALTER COLUMN \"v\" DROP NOT NULL"),
        ("ALTER TYPE e ADD VALUE 'b' AFTER 'a'; UPDATE t SET e = 'b'", "ADD VALUE E'b' BEFORE E'c'"),
        ("ALTER TABLE t ALTER v TYPE bigint; UPDATE t SET v = 1e10", "TYPE bigint"),
        (
            "CREATE TABLE t3 PARTITION OF t DEFAULT; INSERT INTO t VALUES (99)",
            "PARTITION OF \"public\".\"t\" DEFAULT",
        ),
    ] {
        f.source.script(change);
        expect_working_remedy(&mut f, statement);
    }
}

#[test]
fn a_missing_table_gets_its_types_constraints_owner_and_grants() {
    let mut f = subscribed(PARTITIONED, ALL);
    f.follow(&[]);
    f.source.run(
        r#"CREATE ROLE hint_owner; CREATE ROLE hint_reader; CREATE SCHEMA "Odd";
           CREATE TYPE mood AS ENUM ('calm'); CREATE DOMAIN moods AS mood[] CHECK (cardinality(VALUE) < 9);
           CREATE TABLE "Odd"."a b" (id serial PRIMARY KEY, felt moods NOT NULL DEFAULT '{calm}', note text COLLATE "C" UNIQUE CHECK (note <> ''));
           CREATE INDEX by_felt ON "Odd"."a b" (felt); ALTER TABLE "Odd"."a b" OWNER TO hint_owner, ENABLE ROW LEVEL SECURITY;
           GRANT SELECT, UPDATE (note) ON "Odd"."a b" TO hint_reader; INSERT INTO "Odd"."a b" DEFAULT VALUES"#,
    );
    expect_working_remedy(&mut f, "the table is missing");
    f.source.run("CREATE TABLE t3 PARTITION OF t FOR VALUES FROM (10) TO (20); INSERT INTO t VALUES (15)");
    assert_says(&expect_working_remedy(&mut f, "the table is missing"), &["FOR VALUES FROM (10) TO (20)"]);
    f.assert_equal(&[]);
    f.assert_same(COLUMNS);
    f.assert_same("SELECT indexdef FROM pg_indexes WHERE schemaname IN ('public', 'Odd') ORDER BY 1");
    f.assert_same("SELECT relname, relowner::regrole, relrowsecurity FROM pg_class WHERE relname LIKE 'a b%' ORDER BY 1");
    f.assert_same("SELECT column_name, privilege_type FROM information_schema.column_privileges WHERE grantee = 'hint_reader' ORDER BY 1, 2");
}

#[test]
fn a_row_outside_a_partitions_old_bounds_gets_the_sources_bounds() {
    let detach = "ALTER TABLE t DETACH PARTITION t2";
    let reattach = format!("{detach}; ALTER TABLE t ATTACH PARTITION t2 FOR VALUES FROM (3) TO (99)");
    for (publication, change, statement) in [
        (ALL, detach, "DETACH PARTITION"),
        (ALL, &reattach, "FROM (3) TO (99)"),
        (VIA_ROOT, &reattach, "FROM (3) TO (99)"),
    ] {
        let mut f = subscribed(PARTITIONED, publication);
        f.source.run(&format!("{change}; INSERT INTO t2 VALUES (50)"));
        f.start(&[]);
        let report = await_report(&mut f, "cannot insert");
        assert!(report.contains(statement) && !report.contains("pgbraid skip"), "{report}");
        expect_working_remedy(&mut f, "cannot insert");
    }
}
