//! A cutover copies what the stream lacks, and overwrites nothing that only the target has.

use super::*;
use crate::support::suggested_sql;

const OBJECTS: &str =
    "SELECT oid, md5(lo_get(oid)), lomowner::regrole, lomacl, obj_description(oid, 'pg_largeobject')
                       FROM pg_largeobject_metadata WHERE oid < 90000 ORDER BY 1";
const SCHEMA: &str = "
    CREATE ROLE app; CREATE UNLOGGED TABLE visit (page text, data json, size int GENERATED ALWAYS AS (length(page)) STORED);
    CREATE VIEW notes AS SELECT note FROM sale; CREATE MATERIALIZED VIEW first AS SELECT count(*) FROM notes, visit;
    CREATE MATERIALIZED VIEW second AS TABLE first WITH NO DATA";

#[track_caller]
fn assert_unsent_equal(f: &Fixture) {
    f.assert_same(OBJECTS);
    f.assert_same("SELECT page, data::text, size, count(*) FROM visit GROUP BY 1, 2, 3 ORDER BY 1, 2");
}

#[test]
fn what_changes_between_the_bulk_and_the_fence_arrives_and_so_it_does_on_the_way_back() {
    let mut f = Fixture::unpublished(&format!("{SHOP}; {SCHEMA}"));
    f.source.run(&format!(
        "{SELL}; INSERT INTO visit SELECT n % 400, '{{}}' FROM generate_series(1, 1000) n; REFRESH MATERIALIZED VIEW first; REFRESH MATERIALIZED VIEW second;
         SELECT lo_from_bytea(50000 + n, n::text::bytea) FROM generate_series(1, 700) n; SELECT lo_create(51000);
         SELECT lo_from_bytea(51001, repeat('0123456789', 600000)::bytea); COMMENT ON LARGE OBJECT 50006 IS 'for now'"
    ));
    f.target.run("SELECT lo_from_bytea(90001, 'ours')");
    f.follow(&[]);
    let (cutover, writer) = cutover_behind_writer(&f, "DELETE FROM sale WHERE false", &["--reverse"]);
    assert_eq!([f.target.count("pg_largeobject_metadata"), f.target.count("visit")], [703, 1000]);
    f.assert_same("SELECT * FROM first, second");
    writer.run(
        "SELECT lo_put(51001, 3000000, 'changed'), lo_unlink(50001), lo_from_bytea(52000, 'new'), lo_truncate(lo_open(50002, 131072), 0);
         ALTER LARGE OBJECT 50003 OWNER TO app; GRANT SELECT ON LARGE OBJECT 50004 TO app WITH GRANT OPTION;
         COMMENT ON LARGE OBJECT 50005 IS 'it''s new'; COMMENT ON LARGE OBJECT 50006 IS NULL;
         DELETE FROM visit WHERE page = '7'; UPDATE visit SET data = NULL WHERE page = '8'; INSERT INTO visit VALUES ('9', '{}');
         REFRESH MATERIALIZED VIEW first; COMMIT",
    );
    f.expect_of(cutover, 0, &["702 large object(s)"]);
    f.await_exit(0, &[]);
    assert_unsent_equal(&f);
    f.assert_same("TABLE first");
    assert_fenced(&f.source, "DELETE FROM visit");
    assert_eq!(
        f.target.count("pg_stats WHERE tablename IN ('visit', 'first') AND attname IN ('page', 'count')"),
        2
    );
    assert_eq!(f.target.rows("SELECT lo_unlink(90001)"), ["1"]);

    f.target.run("SELECT lo_unlink(50010), lo_put(50011, 0, 'x'); DELETE FROM visit WHERE page = '1'");
    cut_over(&mut way_back(&f), &[]);
    assert_unsent_equal(&f);
}

#[test]
fn what_only_the_target_has_is_not_overwritten() {
    let mut f = Fixture::unpublished(&format!("{SHOP}; {SCHEMA}"));
    f.on_both("SELECT lo_from_bytea(50001, 'same'); SELECT lo_from_bytea(50002, inet_server_port()::text::bytea); INSERT INTO visit VALUES (inet_server_port())");
    f.follow(&[]);
    let before = f.target.rows(OBJECTS);
    let text = f.expect(
        &["cutover", "--yes"],
        1,
        &["source's OIDs: 50002", "--waive large-objects", "--waive unlogged-tables"],
    );
    assert_eq!(
        (f.target.rows(OBJECTS), f.target.count("visit WHERE page = inet_server_port()::text")),
        (before, 1)
    );
    f.target.script(&suggested_sql(&text));

    // That holds for the copies of a cutover that has failed, too.
    f.expect(&["cutover", "--yes", "--before-stop=exit 1"], 1, &["--before-stop has failed"]);
    f.target.run("SELECT lo_put(50001, 0, 'ours'); INSERT INTO visit VALUES ('ours')");
    f.source.run("SELECT lo_put(50002, 0, 'new')");
    let text = f.expect(&["cutover", "--yes"], 1, &["source's OIDs: 50001\n", "--waive unlogged-tables"]);
    f.target.script(&suggested_sql(&text));
    cut_over(&mut f, &[]);
    assert_unsent_equal(&f);
}

#[test]
fn an_owner_who_is_no_superuser_copies_them_too_and_runs_no_code_of_another_role() {
    let mut f = crate::privileges::as_agent(Fixture::with_databases("", ""));
    f.source.run(&format!("GRANT CREATE ON DATABASE {} TO agent", f.source.name));
    f.on_both(&format!(
        "CREATE ROLE app; GRANT app TO agent; GRANT CREATE ON SCHEMA public TO app; SET LOCAL ROLE app; {SHOP};
         CREATE FUNCTION as_app(n int) RETURNS int IMMUTABLE LANGUAGE plpgsql AS $$BEGIN ASSERT current_user = 'app'; RETURN n; END$$;
         CREATE UNLOGGED TABLE visit (page text, data json, size int CHECK (public.as_app(size) > 0)); CREATE INDEX ON visit ((size + as_app(1)))"
    ));
    f.source.run(
        "SET LOCAL ROLE app; INSERT INTO visit VALUES ('/', NULL, 1); SELECT lo_from_bytea(50001, 'first')",
    );
    f.follow(&[]);
    let (cutover, writer) = cutover_behind_writer(&f, "DELETE FROM sale WHERE false", &[]);
    writer.run("SELECT lo_put(50001, 0, 'F'); COMMIT");
    f.expect_of(cutover, 0, &["has to be read again"]);
    f.on_both("SET ROLE app");
    assert_unsent_equal(&f);
}

#[test]
fn a_view_whose_query_writes_is_not_refreshed() {
    let mut f = Fixture::unpublished(&format!(
        "{SHOP}; CREATE FUNCTION sell() RETURNS int LANGUAGE sql AS 'INSERT INTO public.stock VALUES (inet_server_port()) RETURNING id';
         CREATE MATERIALIZED VIEW sold AS SELECT sell() WITH NO DATA"
    ));
    f.source.run("REFRESH MATERIALIZED VIEW sold");
    f.follow(&[]);
    f.expect(&["cutover", "--yes"], 1, &["writes to a table", "--waive materialized-views"]);
    f.assert_equal(&[]);
}

#[test]
fn a_view_that_cannot_be_refreshed_refuses_the_cutover_until_the_source_is_mended() {
    let mut f = Fixture::unpublished(
        "CREATE TABLE t (id int PRIMARY KEY, n int); CREATE MATERIALIZED VIEW v AS SELECT n FROM t; CREATE UNIQUE INDEX ON v (n)",
    );
    f.source.run("INSERT INTO t VALUES (1, 1); REFRESH MATERIALIZED VIEW v; INSERT INTO t VALUES (2, 1)");
    f.follow(&[]);
    f.expect(&["cutover", "--yes"], 1, &["is duplicated", "so that the view can be refreshed"]);
    f.source.run("DELETE FROM t WHERE id = 2");
    f.wait();
    f.expect(&["cutover", "--yes"], 0, &[]);
    f.assert_same("TABLE v");
}
