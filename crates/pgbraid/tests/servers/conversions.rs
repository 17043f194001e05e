//! Values arrive as they are, or replication blocks.

use crate::support::{Fixture, suggested_sql};

/// The source's type, the target's, a value that fits, and one that the target would change in silence.
const NARROWER: [(&str, &str, &str, &str); 12] = [
    ("numrange", "int4range", "[1,3)", "(1,2)"),
    ("nummultirange", "int8multirange", "{[1,3)}", "{(1,2)}"),
    ("text", "daterange", "[2026-01-01,2026-01-02)", "[2026-01-01 10:00,2026-01-01 11:00)"),
    ("numeric", "numeric(8, 2)", "1.25", "0.004"),
    ("numeric[]", "numeric(8, 2)[]", "{1.25}", "{1.25,0.004}"),
    ("float8", "float4", "1.5", "1.0000000001"),
    ("int8", "float8", "7", "9007199254740993"),
    ("timestamptz", "timestamptz(0)", "2026-01-01 12:00:00+00", "2026-01-01 12:00:00.5+00"),
    ("timestamp", "date", "2026-01-01", "2026-01-01 12:00"),
    ("time", "time(0)", "12:00:01", "12:00:01.7"),
    ("interval", "interval day", "3 days", "3 days 4 hours"),
    ("text", "varchar(3)", "abc", "abc  "),
];

fn with_types(source: &str, target: &str) -> Fixture {
    let f = Fixture::new("");
    f.source.run(&format!("CREATE TABLE t (id int PRIMARY KEY, v {source})"));
    f.target.run(&format!("CREATE TABLE t (id int PRIMARY KEY, v {target})"));
    f
}

#[test]
fn a_value_that_would_be_rounded_blocks_in_the_stream_and_in_the_copy() {
    for (source, target, fits, too_fine) in NARROWER {
        println!("{source} into {target}");
        let f = with_types(source, target);
        f.source.run(&format!("INSERT INTO t VALUES (0, '{too_fine}')"));
        f.expect(&["run", "--exit-on-error"], 1, &["round or cut"]);
        f.source.run(&format!("UPDATE t SET v = '{fits}'"));
        f.catch_up(&[]);
        f.source.script(&format!(
            "INSERT INTO t SELECT generate_series(1, 300), '{fits}'; UPDATE t SET v = '{too_fine}' WHERE id = 1;"
        ));
        f.expect(&["run", "--exit-on-error"], 1, &["round or cut", "\"v\""]);
        assert_eq!(f.target.count(&format!("t WHERE v = '{fits}'")), 301);
        f.target.run(&format!("ALTER TABLE t ALTER v TYPE {source} USING v::text::{source}"));
        f.catch_up(&[]);
        f.assert_equal(&[]);
    }
}

#[test]
fn verify_does_not_call_a_rounded_value_equal() {
    for (source, target, fits, too_fine) in NARROWER {
        println!("{source} into {target}");
        let f = with_types(source, target);
        f.on_both(&format!("INSERT INTO t VALUES (1, '{fits}'), (2, '{too_fine}')"));
        f.catch_up(&["--no-copy"]);
        f.expect(&["verify"], 3, &["1 changed", "(id)=(2)"]);
    }
}

#[test]
fn a_column_that_is_widened_on_the_source_alone_blocks() {
    let mut f = with_types("numeric(8, 2)", "numeric(8, 2)");
    f.follow(&[]);
    f.source.run("INSERT INTO t VALUES (1, 1)");
    f.source.run("ALTER TABLE t ALTER v TYPE numeric; INSERT INTO t SELECT generate_series(2, 300), 0.004");
    f.await_blocked("round or cut");
    assert_eq!(f.target.count("t"), 1);
}

#[test]
fn a_copy_that_would_round_leads_to_the_sql_that_widens_the_column() {
    let f = with_types("numeric", "numeric(8, 2)");
    f.source.run("INSERT INTO t VALUES (1, 0.004)");
    let failure = f.expect(&["run", "--exit-on-error"], 1, &["round or cut"]);
    let report = f.paste(&failure[failure.find("round or cut the value").unwrap()..], "check", "");
    f.target.script(suggested_sql(&report).lines().find(|line| line.contains("ALTER COLUMN")).unwrap());
    f.catch_up(&[]);
    f.assert_equal(&[]);
}

#[test]
fn a_column_that_only_one_side_generates_is_refused() {
    let generated = "int GENERATED ALWAYS AS (id * 2) STORED";
    with_types(generated, "int").expect(&["run"], 1, &["only the source generates column \"v\""]);
    let f = with_types("int", generated);
    f.source.run("INSERT INTO t VALUES (1, 7)");
    let refusal = f.expect(&["run"], 1, &["only the target generates column \"v\""]);
    f.target.script(suggested_sql(&refusal).lines().find(|line| line.contains("EXPRESSION")).unwrap());
    f.catch_up(&[]);
    f.assert_equal(&[]);
}

#[test]
fn the_targets_casts_defaults_and_triggers_run_in_its_own_settings() {
    let mut f =
        with_types("timestamp", "timestamptz, zone text DEFAULT current_setting('TimeZone'), shown text");
    f.target.run(&format!(
        "ALTER DATABASE {0} SET TimeZone = 'Asia/Tokyo'; ALTER DATABASE {0} SET DateStyle = 'German';
         CREATE FUNCTION show() RETURNS trigger LANGUAGE plpgsql AS 'BEGIN NEW.shown = NEW.v; RETURN NEW; END';
         CREATE TRIGGER show BEFORE INSERT ON t FOR EACH ROW EXECUTE FUNCTION show();
         ALTER TABLE t ENABLE ALWAYS TRIGGER show",
        f.target.name
    ));
    f.source.run("INSERT INTO t VALUES (1, '2026-02-01 12:00')");
    f.follow(&[]);
    f.source.run("INSERT INTO t VALUES (2, '2026-02-01 12:00')");
    f.wait();
    let expected = "2026-02-01 03:00:00+00|Asia/Tokyo|01.02.2026 12:00:00 JST";
    assert_eq!(f.target.rows("SELECT v, zone, shown FROM t"), [expected; 2]);
    f.expect(&["verify"], 0, &["1 equal"]);
}

#[test]
fn the_suggested_resync_fills_a_generated_column_that_the_source_begins_to_send() {
    let mut f = Fixture::new("CREATE TABLE t (id int PRIMARY KEY)");
    if !f.source.supports("publish_generated_columns", 18) {
        return;
    }
    f.source.run("INSERT INTO t VALUES (1)");
    f.follow(&[]);
    f.target.run("ALTER TABLE t ADD v int");
    f.source.run("ALTER TABLE t ADD v int GENERATED ALWAYS AS (id * 2) STORED; INSERT INTO t VALUES (2)");
    f.await_blocked("only the source generates");
    let status = f.expect(&["status"], 0, &[]);
    f.source.run("ALTER PUBLICATION pub SET (publish_generated_columns = stored)");
    f.paste(&status, "resync", "--yes");
    f.settle();
}
