//! What counts as the same row.

use super::{report, verdicts};
use crate::support::Fixture;

/// A type, a value, and another that the type's `=` or its hash function may take for the same.
const LOOKALIKES: [(&str, &str, &str); 27] = [
    ("int8", "1", "4294967296"),
    ("int8", "0", "-4294967297"),
    ("int4", "0", "NULL"),
    ("bool", "false", "NULL"),
    ("numeric", "1.0", "1.00"),
    ("numeric", "5", "-5"),
    ("numeric", "'NaN'", "'Infinity'"),
    ("float8", "0", "'-0'"),
    ("float4", "0", "NULL"),
    ("float8", "0.3", "0.1::float8 + 0.2"),
    ("bpchar", "'a'", "'a '"),
    ("char(3)", "''", "NULL"),
    ("text", "''", "NULL"),
    ("citext", "'a'", "'A'"),
    ("bytea", "''", "NULL"),
    ("timestamp", "'2000-01-01 00:00:00.000001'", "'2000-01-01 01:11:34.967296'"),
    ("timestamptz", "'2000-01-01 00:00:00.000001'", "'2000-01-01 01:11:34.967296'"),
    ("time", "'00:00:00.000001'", "'01:11:34.967296'"),
    ("date", "'infinity'", "'-infinity'"),
    ("interval", "'1 day'", "'24:00'"),
    ("uuid", "'00000000-0000-0000-0000-000000000000'", "NULL"),
    ("json", "'{}'", "'{ }'"),
    ("jsonb", "'[1.0]'", "'[1.00]'"),
    ("int[]", "'{1}'", "'[0:0]={1}'"),
    ("pair", "'(,)'", "NULL"),
    ("box", "'(0,0),(1,4)'", "'(0,0),(2,2)'"),
    ("flag", "true", "false"),
];

#[test]
fn values_that_only_look_alike_differ() {
    let columns: Vec<_> =
        LOOKALIKES.iter().enumerate().map(|(at, (name, ..))| format!("c{at} {name}")).collect();
    let f = Fixture::new(&format!(
        "CREATE EXTENSION citext; CREATE TYPE pair AS (x int, y int); CREATE DOMAIN flag AS bool;
         CREATE TABLE t (id int PRIMARY KEY, {}); CREATE TABLE traded (id int PRIMARY KEY, a int, b int)",
        columns.join(", ")
    ));
    f.source.run("INSERT INTO traded VALUES (1, 10, 0), (2, 20, 0)");
    for (at, (_, value, _)) in LOOKALIKES.iter().enumerate() {
        f.source.run(&format!("INSERT INTO t (id, c{at}) VALUES ({at}, {value})"));
    }
    // The value's sign is lost when it is sent as text.
    f.source.run("INSERT INTO t (id, c7) VALUES (-1, 'Infinity'::float8 - 'Infinity'), (-2, -'NaN'::float8)");
    f.catch_up(&[]);
    f.expect(&["verify"], 0, &["2 equal"]);

    for (at, (.., other)) in LOOKALIKES.iter().enumerate() {
        f.target.run(&format!("UPDATE t SET c{at} = {other} WHERE id = {at}"));
    }
    f.target.run("UPDATE traded SET a = 30 - a");
    assert_eq!(verdicts(&report(&f, &[], 3)), ["t differs 0 27 0", "traded differs 0 2 0"]);
    f.target.run("UPDATE traded SET a = 0, b = 10 * id");
    assert_eq!(verdicts(&report(&f, &["--repair"], 0)), ["t repaired 0 27 0", "traded repaired 0 2 0"]);
    f.assert_equal(&[]);
}

#[test]
fn a_column_of_another_type_is_compared_as_the_target_stores_it() {
    let columns = [
        ("int2", "int8", "-3"),
        ("int4", "float4", "16777216"),
        ("float4", "float8", "0.1"),
        ("numeric", "numeric(6, 1)", "1.30"),
        ("numeric(6, 2)", "numeric", "1"),
        ("timestamp", "timestamptz(0)", "'2020-01-01 10:00:00'"),
        ("char(4)", "text", "'ab'"),
        ("text", "char(4)", "'ab'"),
        ("varchar(3)", "text", "'ab '"),
        ("bool", "text", "true"),
        ("inet", "varchar(20)", "'10.0.0.1'"),
        ("json", "jsonb", r#"'{"b":1,  "a":2}'"#),
        ("text", "uuid", "'A0EEBC999C0B4EF8BB6D6BB9BD380A11'"),
        ("mood", "text", "'fine'"),
        ("text", "mood", "'fine'"),
        ("int[]", "int8[]", "'{1,NULL}'"),
    ];
    let mut f = Fixture::unpublished("CREATE TYPE mood AS ENUM ('fine')");
    let each = |part: fn(&(&'static str, &'static str, &'static str)) -> &'static str| {
        columns
            .iter()
            .enumerate()
            .map(|(at, it)| format!("c{at} {}", part(it)))
            .collect::<Vec<_>>()
            .join(", ")
    };
    let values = columns.map(|(.., value)| value).join(", ");
    f.source.run(&format!(
        "CREATE TABLE t (id int PRIMARY KEY, {}); INSERT INTO t SELECT generate_series(1, 3), {values}",
        each(|it| it.0)
    ));
    f.target.run(&format!("CREATE TABLE t (own serial, {}, id int8 PRIMARY KEY)", each(|it| it.1)));
    f.publish("FOR ALL TABLES");
    f.catch_up(&[]);
    f.expect(&["verify"], 0, &["1 equal"]);

    let copied = f.target.rows("SELECT to_jsonb(t) - 'own' FROM t ORDER BY id");
    f.target.run("UPDATE t SET c3 = 1.2 WHERE id = 1; UPDATE t SET id = 1::int8 << 40 WHERE id = 2");
    f.expect(&["verify", "--repair"], 0, &["1 extra, 1 changed, 1 missing", "(id)=(1099511627776)"]);
    assert_eq!(f.target.rows("SELECT to_jsonb(t) - 'own' FROM t ORDER BY id"), copied);
    assert_eq!(f.target.rows("SELECT own FROM t ORDER BY id"), ["1", "4", "3"]);
}

#[test]
fn text_is_compared_across_encodings() {
    for (source, target, stray) in
        [("LATIN1", "UTF8", "🧵"), ("UTF8", "LATIN1", "ÿ"), ("UTF8", "SQL_ASCII", "🧵")]
    {
        let [ours, theirs] = [source, target].map(|name| format!("TEMPLATE template0 ENCODING '{name}'"));
        let mut f = Fixture::with_databases(&ours, &theirs);
        f.on_both("CREATE TABLE größe (wört text PRIMARY KEY, j jsonb, list text[], padded char(4))");
        f.publish("FOR ALL TABLES");
        f.source.run(
            r#"INSERT INTO größe SELECT w, '{"é": "\"\\", "ab": 1}', '{é}', 'é' FROM unnest('{ä,ö,ü}'::text[]) w"#,
        );
        f.catch_up(&[]);
        f.expect(&["verify"], 0, &["1 equal"]);
        f.target.run(&format!(
            r#"UPDATE größe SET wört = '{stray}' WHERE wört = 'ä'; UPDATE größe SET j = j || '{{"é": 0}}' WHERE wört = 'ö'"#
        ));
        let extra = format!("extra   (wört)=({stray})");
        f.expect(&["verify", "--repair"], 0, &[&extra, "changed (wört)=(ö)", "missing (wört)=(ä)"]);
        f.assert_same("SELECT wört, j ->> 'é', list FROM größe ORDER BY 1");
    }
}

#[test]
fn layouts_may_differ_and_tables_need_no_key() {
    let mut f = Fixture::unpublished(
        r#"CREATE TABLE bag (n int, j json); ALTER TABLE bag REPLICA IDENTITY FULL;
           CREATE TABLE parent (id int PRIMARY KEY); CREATE TABLE child (PRIMARY KEY (id)) INHERITS (parent);
           CREATE TABLE blank ();
           CREATE TABLE "k'\"" $1" (k text, hash int, t int, "k0" int GENERATED ALWAYS AS (t + 1) STORED, PRIMARY KEY (hash, k))"#,
    );
    f.source.run(
        r#"CREATE TABLE split (id int PRIMARY KEY, v text) PARTITION BY HASH (id);
           CREATE TABLE even PARTITION OF split FOR VALUES WITH (MODULUS 2, REMAINDER 0);
           CREATE TABLE odd PARTITION OF split FOR VALUES WITH (MODULUS 2, REMAINDER 1);
           CREATE TABLE unindexed (id int PRIMARY KEY, v int);
           INSERT INTO split SELECT n, n % 2 FROM generate_series(1, 50) n;
           INSERT INTO bag SELECT n % 3, '{}' FROM generate_series(1, 9) n;
           INSERT INTO unindexed SELECT n, n FROM generate_series(1, 5) n;
           INSERT INTO parent VALUES (1); INSERT INTO child VALUES (2);
           INSERT INTO blank SELECT FROM generate_series(1, 3);
           INSERT INTO "k'\"" $1" VALUES (E'a"\\,}\n', 1, 1), ('NULL', 2, 2)"#,
    );
    f.target.run(
        "CREATE TABLE split (v text, id int) PARTITION BY LIST (v);
         CREATE TABLE zero PARTITION OF split (PRIMARY KEY (id)) FOR VALUES IN ('0');
         CREATE TABLE rest PARTITION OF split (PRIMARY KEY (id)) DEFAULT;
         CREATE TABLE unindexed (id int, v int)",
    );
    f.publish("FOR ALL TABLES WITH (publish_via_partition_root)");
    f.catch_up(&[]);
    f.expect(&["verify"], 0, &["7 equal"]);
    f.target.run(
        r#"UPDATE split SET v = '0' WHERE id = 1; DELETE FROM split WHERE id = 2; INSERT INTO split VALUES ('x', 4);
           DELETE FROM bag WHERE ctid IN (SELECT ctid FROM bag WHERE n = 1 LIMIT 2); INSERT INTO bag VALUES (2, '{}');
           UPDATE unindexed SET v = 0 WHERE id = 1; INSERT INTO unindexed VALUES (2, 2), (1, -1);
           DELETE FROM child; DELETE FROM blank;
           UPDATE "k'\"" $1" SET t = 0 WHERE hash = 1; DELETE FROM "k'\"" $1" WHERE hash = 2"#,
    );
    f.expect(&["verify"], 3, &["missing (1,{})", "extra   (2,{})", r#"changed (k, hash)=(a"\,}\n, 1)"#]);
    let expected = [
        "bag repaired 1 0 2",
        "blank repaired 0 0 3",
        "child repaired 0 0 1",
        "k'\\\" $1 repaired 0 1 1",
        "parent equal 0 0 0",
        "split repaired 1 1 1",
        "unindexed repaired 2 1 0",
    ];
    assert_eq!(verdicts(&report(&f, &["--repair"], 0)), expected);
    f.assert_equal(&[]);
}

#[test]
fn only_published_rows_and_columns_count() {
    let mut f = Fixture::unpublished("CREATE TABLE t (id int PRIMARY KEY, v int, secret text)");
    if !f.source.supports("row filters and column lists", 15) {
        return;
    }
    f.source.run("INSERT INTO t SELECT n, n, 'hidden' FROM generate_series(1, 10) n");
    f.publish("FOR TABLE t (id, v) WHERE (id > 5)");
    f.catch_up(&[]);
    f.expect(&["verify"], 0, &["with 5 row(s)", "1 equal"]);
    f.target.run("UPDATE t SET id = 1 WHERE id = 6");
    f.expect(&["verify", "--repair"], 0, &["extra   (id)=(1)", "missing (id)=(6)"]);
    assert_eq!(f.target.rows("TABLE t ORDER BY id"), f.source.rows("SELECT id, v, NULL FROM t WHERE id > 5"));
}

#[test]
fn differences_that_the_publication_explains_are_no_faults() {
    let mut f =
        Fixture::unpublished("CREATE TABLE kept (id int PRIMARY KEY); CREATE TABLE log (id int PRIMARY KEY)");
    f.source.run(
        "CREATE PUBLICATION writes FOR TABLE kept WITH (publish = 'insert, update');
         CREATE PUBLICATION inserts FOR TABLE log WITH (publish = 'insert');
         INSERT INTO kept VALUES (1), (2); INSERT INTO log VALUES (1)",
    );
    f.flags.push("--publication=writes,inserts".into());
    f.catch_up(&[]);
    f.source.run("DELETE FROM kept WHERE id = 1; UPDATE log SET id = 2");
    f.expect(
        &["verify"],
        0,
        &["deletes or truncates are not published", "inserts or updates are not published"],
    );
    f.target.run("DELETE FROM kept WHERE id = 2");
    assert_eq!(verdicts(&report(&f, &["--repair"], 0)), ["kept repaired 1 0 1", "log excused 0 0 0"]);
    assert_eq!(
        [f.target.rows("TABLE kept ORDER BY 1"), f.target.rows("TABLE log")],
        [&["1", "2"][..], &["1"]]
    );
}

#[test]
fn the_rows_of_another_source_are_left_alone() {
    let f = Fixture::new("CREATE TABLE t (id int PRIMARY KEY)");
    let other = f.another("other", &f.source_server().create_database("").unwrap().into(), &f.target);
    f.source.run("INSERT INTO t VALUES (1), (2)");
    other.source.run(
        "CREATE TABLE t (id int PRIMARY KEY); INSERT INTO t VALUES (3); CREATE PUBLICATION pub FOR TABLE t",
    );
    f.catch_up(&[]);
    other.catch_up(&["--append"]);
    f.target.run("DELETE FROM t WHERE id = 2");
    other.expect(&["verify", "--repair"], 0, &["1 different as expected", "other sources may write to"]);
    f.expect(&["verify", "--repair"], 0, &["missing (id)=(2)", "1 repaired"]);
    assert_eq!(f.target.rows("TABLE t ORDER BY 1"), ["1", "2", "3"]);
}

#[test]
fn a_table_may_have_as_many_columns_as_the_server_allows() {
    let columns: Vec<_> = (1..1600).map(|at| format!("c{at} int8")).collect();
    let f = Fixture::new(&format!("CREATE TABLE wide (id int PRIMARY KEY, {})", columns.join(", ")));
    f.source.run("INSERT INTO wide (id, c1599) VALUES (1, 1)");
    f.catch_up(&[]);
    f.target.run("UPDATE wide SET c1599 = NULL, c1598 = 1");
    f.expect(&["verify", "--repair"], 0, &["changed (id)=(1)"]);
    f.assert_equal(&[]);
}
