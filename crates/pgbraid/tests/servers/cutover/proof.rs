//! A cutover compares both sides first, and only the user can waive what it finds.

use super::*;
use crate::support::suggested_sql;

#[test]
fn each_kind_of_obstacle_is_waived_only_by_its_name() {
    let mut f = Fixture::unpublished(&format!("{SHOP}; CREATE TYPE e AS ENUM ('a'); CREATE TABLE log (e e)"));
    f.source.run(&format!("{SELL}; CREATE TABLE behind (id int); CREATE VIEW on_behind AS TABLE behind; CREATE INDEX ON sale (note)"));
    f.publish("FOR TABLE sale, stock, log");
    f.follow(&[]);
    f.source.run("SELECT pg_create_logical_replication_slot('warehouse', 'pgoutput')");
    f.target.run("UPDATE sale SET note = 'wrong'; ALTER TABLE stock RENAME TO renamed");
    f.expect_wait_timeout(&["stock"]);
    let kinds = ["drift", "schema", "left-behind", "rows"];
    let offers = kinds.map(|kind| format!("--waive {kind}."));
    let text = f.expect(
        &["cutover", "--dry-run"],
        3,
        &["The cutover would", "sale_note_idx is missing", "(id)=(1)", "warehouse"],
    );
    assert_says(&text, &offers.each_ref().map(String::as_str));
    assert!(!text.contains("on_behind"), "{text}");

    f.target.run("ALTER TABLE renamed RENAME TO stock");
    f.wait();
    for (kind, offer) in kinds.iter().zip(&offers).skip(1) {
        let others = kinds.iter().filter(|it| *it != kind).copied().collect::<Vec<_>>().join(",");
        f.expect(&["cutover", "--yes", "--waive", &others], 1, &[offer]);
        assert_eq!(f.source.count(TRIGGERS), 0);
    }
    f.expect(
        &["cutover", "--dry-run", "--waive=Schema,left-behind", "--waive=rows"],
        0,
        &["found 0 error(s)"],
    );
    cut_over(&mut f, &["--waive=schema,left-behind,rows"]);
}

#[test]
fn what_the_target_lacks_is_listed_with_its_fix_and_what_it_has_in_addition_is_not() {
    let common = "CREATE ROLE clerk; CREATE TYPE e AS ENUM ('a'); CREATE TABLE t (id int PRIMARY KEY, s varchar(9), n int);
                  CREATE FUNCTION f() RETURNS int RETURN 1";
    let mut f = Fixture::unpublished(common);
    f.target.run("ALTER TABLE t ADD ours int; CREATE INDEX ours ON t (ours); CREATE TABLE local (); GRANT INSERT ON t TO clerk");
    f.follow(&[]);
    f.expect(&["verify", "--schema"], 0, &["has all of the source's schema"]);

    f.source.run(&format!(
        "CREATE UNIQUE INDEX i ON t (lower(s)); ALTER TABLE t ADD CHECK (s IN ('a', 'b') AND n BETWEEN -1 AND 9), ALTER n SET DEFAULT 1,
           ALTER n SET NOT NULL, ENABLE ROW LEVEL SECURITY; GRANT SELECT (s), UPDATE ON t TO clerk; REVOKE EXECUTE ON FUNCTION f FROM PUBLIC;
         ALTER TYPE e OWNER TO clerk; ALTER DATABASE {0} SET search_path = \"$user\", public, \"a, b\"; REVOKE TEMP ON DATABASE {0} FROM PUBLIC",
        f.source.name
    ));
    f.target.script(&suggested_sql(&f.expect(&["verify", "--schema"], 3, &["in 11 place(s)"])));
    f.expect(&["verify", "--schema"], 0, &[]);

    let unfixed = "CREATE OR REPLACE FUNCTION f() RETURNS int RETURN 2; CREATE POLICY p ON t USING (n > 0); ALTER TYPE e ADD VALUE 'b';
                   CREATE VIEW v AS SELECT s FROM t; CREATE EXTENSION citext; COMMENT ON TABLE t IS 'noted'";
    f.source.run(unfixed);
    let objects = [
        "function public.f()",
        "policy p on public.t",
        "label 'b'",
        "view public.v",
        "extension citext",
        "comment on table",
    ];
    f.expect(&["verify", "--schema", "--json"], 3, &objects);
    f.target.run(unfixed);
    cut_over(&mut f, &[]);
}

#[test]
fn the_wait_to_compare_ends_with_the_timeout() {
    let f = shop();
    let _writer = f.source.begin(SELL);
    f.expect(&["cutover", "--yes", "--timeout=2s"], 5, &["waiting to compare the rows", "--waive rows"]);
}
