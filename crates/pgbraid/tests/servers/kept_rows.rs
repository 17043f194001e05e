//! pgbraid deletes only what it was told to, by the stream or by the user.

use crate::support::{Fixture, suggested_sql};

const TABLE: &str = "CREATE TABLE t (id int PRIMARY KEY, v int, w int)";
const ROWS: &str = "INSERT INTO t SELECT i, i, i FROM generate_series(1, 3) i";
const LEAVE: &str = "ALTER PUBLICATION pub DROP TABLE t";
const RETURN: &str = "ALTER PUBLICATION pub ADD TABLE t";
const IDS: &str = "SELECT id FROM t ORDER BY 1";

fn published(schema: &str, what: &str) -> Fixture {
    let mut f = Fixture::unpublished(schema);
    f.source.run(ROWS);
    f.publish(what);
    f
}

#[test]
fn an_archive_keeps_its_rows_when_it_leaves_and_returns() {
    for schema in [TABLE, &TABLE.replace("PRIMARY KEY", "")] {
        let f = published(schema, "FOR TABLE t WITH (publish = 'insert')");
        f.catch_up(&[]);
        f.source.script(&format!("DELETE FROM t WHERE id < 3; BEGIN; {LEAVE}; {RETURN}; COMMIT;"));
        f.catch_up(&[]);
        f.source.run("INSERT INTO t VALUES (4)");
        f.catch_up(&[]);
        assert_eq!(f.target.rows(IDS), ["1", "2", "3", "4"]);
    }
}

#[test]
fn every_edit_of_a_publication_keeps_the_targets_own_columns() {
    let mut f = published(TABLE, "FOR TABLE t");
    f.source.run("CREATE PUBLICATION other");
    f.flags.push("--publication=other".into());
    f.target.run("ALTER TABLE t ADD own text");
    f.catch_up(&[]);
    f.target.run("UPDATE t SET own = 'note ' || id");
    let mut edits = vec![RETURN, "ALTER PUBLICATION other ADD TABLE t"];
    if f.source.supports("row filters and column lists", 15) {
        edits.splice(
            1..1,
            ["ALTER PUBLICATION pub ADD TABLE t WHERE (id > 0)", "ALTER PUBLICATION pub ADD TABLE t (id, v)"],
        );
    }
    for edit in edits {
        let miss = "UPDATE t SET v = v + 1; INSERT INTO t SELECT max(id) + 1, 0 FROM t";
        f.source.script(&format!("{LEAVE}; {miss}; {edit};"));
        f.catch_up(&[]);
        f.assert_same("SELECT id, v FROM t ORDER BY 1");
        assert_eq!(f.target.count("t WHERE own = 'note ' || id"), 3, "{edit}");
    }
}

/// Row 1 was deleted while the table was not published, and row 99 exists only on the target.
fn with_extra_rows() -> Fixture {
    let mut f = published(TABLE, "FOR TABLE t");
    f.catch_up(&[]);
    f.target.run("INSERT INTO t VALUES (99)");
    f.source.script(&format!("{LEAVE}; DELETE FROM t WHERE id = 1; UPDATE t SET v = 0; {RETURN};"));
    f.start(&[]);
    let (_, error) = f.await_blocked("resync");
    assert!(error.contains("2 row") && error.contains("--keep"), "{error}");
    f.expect(&["wait", "--timeout=200ms"], 5, &[]);
    assert_eq!(f.target.rows(IDS), ["1", "2", "3", "99"]);
    f
}

#[test]
fn rows_that_only_the_target_has_stay_if_the_user_says_so() {
    let mut f = with_extra_rows();
    f.expect(&["resync", "t", "--keep", "--yes"], 0, &[]);
    f.source.run("INSERT INTO t VALUES (4, 0)");
    f.wait();
    assert_eq!(f.target.rows("SELECT id, v FROM t ORDER BY 1"), ["1|1", "2|0", "3|0", "4|0", "99|"]);
}

#[test]
fn rows_that_only_the_target_has_go_if_the_user_says_so() {
    let mut f = with_extra_rows();
    f.expect(&["resync", "t", "--yes"], 0, &[]);
    f.settle();
}

#[test]
fn an_interrupted_copy_removes_only_the_rows_that_it_had_loaded() {
    let mut f = Fixture::new("CREATE TABLE t (id int, pad char(1000))");
    f.source.run("INSERT INTO t SELECT generate_series(1, 40000), ''");
    let gate = f.target.gate("t", "id = 40000");
    f.start(&[]);
    f.target.until("SELECT count(*) > 0 FROM t");
    f.kill();
    drop(gate);
    f.target.run("INSERT INTO t VALUES (-1)");
    f.start(&[]);
    f.await_blocked("already holds rows");
    assert_eq!(f.target.count("t WHERE id = -1"), 1);
}

#[test]
fn a_rename_on_the_source_never_reaches_another_table_of_that_name() {
    let mut f = published(TABLE, "FOR TABLE t");
    f.target.run("CREATE TABLE old (LIKE t); INSERT INTO old VALUES (99)");
    f.follow(&[]);
    f.source.script("ALTER TABLE t RENAME TO old; TRUNCATE old;");
    f.target.until("SELECT table_name = 'old' FROM pgbraid.member");
    f.source.run("INSERT INTO old VALUES (4)");
    let (_, error) = f.await_blocked("its table on the target is named");
    assert_eq!(f.target.rows("SELECT id FROM old"), ["99"]);
    let mine: String = f.target.value("SELECT 'pgbraid_renamed_' || 'old'::regclass::oid");
    f.target.script(&suggested_sql(&error));
    f.settle();
    assert_eq!(f.target.count(&mine), 1);
}

#[test]
fn tables_that_trade_names_on_the_target_do_not_trade_changes() {
    let mut f = published(TABLE, "FOR TABLE t");
    f.follow(&[]);
    f.source.run("UPDATE t SET v = 0");
    f.wait();
    f.target.run(
        "ALTER TABLE t RENAME TO old; CREATE TABLE t (LIKE old INCLUDING ALL); INSERT INTO t VALUES (1)",
    );
    f.source.run("DELETE FROM t");
    f.await_blocked("its table on the target is named");
    assert_eq!((f.target.count("t"), f.target.count("old")), (1, 3));
    let status = f.expect(&["status"], 0, &[]);
    f.stop();
    let requested = f.paste(&status, "resync", "--yes");
    f.expect(&["status", "--json"], 0, &[r#""drift":[]"#]);
    f.start(&[]);
    f.paste(&requested, "wait", "");
    assert_eq!((f.target.count("t"), f.target.count("old")), (0, 3));
}

#[test]
fn rows_that_a_publication_begins_to_send_are_merged() {
    let f = published(TABLE, "FOR TABLE t WITH (publish = 'insert')");
    f.catch_up(&[]);
    f.source.script("UPDATE t SET v = 0; ALTER PUBLICATION pub SET (publish = 'insert, update');");
    f.expect(&["run", "--until-caught-up"], 0, &["overwriting 3 row(s)"]);
    f.assert_equal(&[]);
}

#[test]
fn a_wider_filter_in_one_of_two_publications_is_merged() {
    let mut f = Fixture::unpublished(TABLE);
    if !f.source.supports("row filters", 15) {
        return;
    }
    f.publish("FOR TABLE t WHERE (id < 2)");
    f.source.script(&format!("{ROWS}; CREATE PUBLICATION other FOR TABLE t WHERE (id > 2);"));
    f.flags.push("--publication=other".into());
    f.catch_up(&[]);
    f.source.run("ALTER PUBLICATION other SET TABLE t WHERE (id > 1)");
    f.catch_up(&[]);
    f.assert_equal(&[]);
}

#[test]
fn a_table_with_hundreds_of_columns_and_odd_texts_is_merged() {
    let columns: String = (0..600).map(|at| format!(", c{at} float8 DEFAULT random()")).collect();
    let f = published(&TABLE.replace("w int", &format!("w int, s text{columns}")), "FOR TABLE t");
    f.catch_up(&[]);
    let texts = r#"ARRAY[E'a\\"b\t\n\r{,} \\N', 'NULL', '']"#;
    f.source.script(&format!("{LEAVE}; UPDATE t SET s = ({texts})[id], v = NULL; {RETURN};"));
    f.catch_up(&[]);
    f.assert_equal(&[]);
}

#[test]
fn a_wider_row_filter_overwrites_no_row_that_the_target_had_of_its_own() {
    let mut f = Fixture::unpublished(TABLE);
    if !f.source.supports("row filters", 15) {
        return;
    }
    f.source.run(ROWS);
    f.publish("FOR TABLE t WHERE (id < 2)");
    f.catch_up(&[]);
    // A row that has missed an update is pgbraid's, and is overwritten.
    f.source.script("ALTER PUBLICATION pub SET TABLE t WHERE (id < 3); UPDATE t SET v = 7;");
    f.catch_up(&[]);
    f.assert_same("SELECT * FROM t WHERE id < 3 ORDER BY 1");

    f.target.run("INSERT INTO t VALUES (3, 99)");
    f.source.run("ALTER PUBLICATION pub SET TABLE t");
    f.start(&[]);
    f.await_blocked("1 row(s) that may exist nowhere else");
    assert_eq!(f.target.count("t WHERE v = 99"), 1);
    f.expect(&["resync", "t", "--keep", "--yes"], 0, &[]);
    f.wait();
    f.assert_equal(&[]);
}
