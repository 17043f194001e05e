//! A change that cannot be applied blocks replication with its cause, until that is fixed.

use crate::support::{Fixture, assert_says, suggested_sql};

const SCHEMA: &str = "CREATE TABLE t (id int PRIMARY KEY, v text); CREATE TABLE other (id int PRIMARY KEY)";
const RECORDED: &str = "SELECT relation, operation, resolution, key FROM pgbraid.conflict ORDER BY id";

fn subscribed() -> Fixture {
    let f = Fixture::new(SCHEMA);
    f.source.run("INSERT INTO t VALUES (1, 'source'), (2, 'source')");
    f.catch_up(&[]);
    f
}

/// A backlog whose middle transaction inserts key 7, which the target has.
fn clashing() -> Fixture {
    let f = subscribed();
    f.target.run("INSERT INTO t VALUES (7, 'target')");
    f.source.run(
        "DO $$ BEGIN FOR i IN 1..400 LOOP
             INSERT INTO other VALUES (i);
             INSERT INTO t SELECT 7, 'source' WHERE i = 200;
             COMMIT;
         END LOOP; END $$",
    );
    f
}

#[test]
fn a_clash_blocks_after_everything_before_it_and_heals() {
    let mut f = clashing();
    f.start(&["--memory=1MB"]);
    let (lsn, error) = f.await_blocked("cannot insert into \"public\".\"t\"");
    assert_says(
        &error,
        &["(id)=(7)", "t_pkey", "--on-conflict", &format!("pgbraid skip --name sub --lsn {lsn}")],
    );
    assert_says(&f.await_log("resumes by itself"), &["t_pkey", &lsn]);
    assert_eq!(f.target.rows("SELECT count(*), max(id) FROM other"), ["199|199"]);
    f.expect_wait_timeout(&["blocked", "t_pkey"]);
    f.target.run("DELETE FROM t WHERE id = 7");
    f.settle();
    f.target.until("SELECT count(*) = 0 FROM pgbraid.blocked");
}

#[test]
fn exit_on_error_ends_the_daemon_at_the_same_point() {
    let f = clashing();
    f.expect(&["run", "--exit-on-error"], 1, &["t_pkey", "(id)=(7)"]);
    assert_eq!(f.target.rows("SELECT count(*), max(id) FROM other"), ["199|199"]);
}

#[test]
fn skip_leaves_out_exactly_the_blocking_transaction_and_records_it() {
    let mut f = clashing();
    f.expect(&["skip", "--lsn=0/1"], 1, &["No transaction blocks"]);
    f.start(&[]);
    let (lsn, _) = f.await_blocked("t_pkey");
    f.expect(&["skip", "--lsn=FF/0"], 1, &[&lsn]);
    f.expect(&["skip", "--lsn", &lsn], 0, &[]);
    f.wait();
    assert_eq!(f.target.rows("SELECT generate_series(1, 400) EXCEPT TABLE other"), ["200"]);
    assert_eq!(f.target.rows("SELECT v FROM t WHERE id = 7"), ["target"]);
    let skipped = [
        r#""public"."other"|insert|transaction-skipped|(id)=(200)"#,
        r#""public"."t"|insert|transaction-skipped|(id)=(7)"#,
    ];
    assert_eq!(f.target.rows(RECORDED), skipped);
    assert_eq!(f.target.rows("SELECT DISTINCT commit_lsn FROM pgbraid.conflict"), [lsn]);
}

#[test]
fn on_conflict_chooses_the_winner_and_records_it() {
    for (policy, winner) in [("source-wins", "source"), ("target-wins", "target")] {
        let f = clashing();
        f.catch_up(&["--on-conflict", policy]);
        assert_eq!(f.target.rows("SELECT v FROM t WHERE id = 7"), [winner]);
        assert_eq!(f.target.rows(RECORDED), [format!(r#""public"."t"|insert|{policy}|(id)=(7)"#)]);
        f.assert_equal(&["t"]);
    }
}

#[test]
fn on_conflict_does_not_hide_a_clash_on_another_index() {
    let f = subscribed();
    f.target.run("CREATE UNIQUE INDEX one_each ON t (v) WHERE id > 2; INSERT INTO t VALUES (3, 'taken')");
    f.source.run("INSERT INTO t VALUES (4, 'taken')");
    f.expect(&["run", "--exit-on-error", "--on-conflict=source-wins"], 1, &["one_each", "(id)=(4)"]);
}

#[test]
fn a_row_that_comes_and_goes_in_one_batch_still_clashes() {
    let f = subscribed();
    f.target.run("INSERT INTO t VALUES (7, 'target')");
    f.source.run("INSERT INTO t VALUES (7, 'source'); DELETE FROM t WHERE id = 7");
    f.expect(&["run", "--exit-on-error"], 1, &["t_pkey", "(id)=(7)"]);
}

#[test]
fn on_missing_stops_skips_or_inserts() {
    for (policy, resolution, rows) in [("skip", "missing-skipped", 1), ("insert", "missing-inserted", 2)] {
        let f = subscribed();
        f.target.run("DELETE FROM t WHERE id = 1");
        f.source.run("UPDATE t SET v = 'new'");
        f.expect(&["run", "--exit-on-error"], 1, &["the row is missing", "(id)=(1)", "--on-missing"]);
        assert_eq!(f.target.rows("TABLE t"), ["2|source"]);
        f.catch_up(&["--on-missing", policy]);
        assert_eq!(f.target.count("t WHERE v = 'new'"), rows);
        assert_eq!(f.target.rows(RECORDED), [format!(r#""public"."t"|update|{resolution}|(id)=(1)"#)]);
    }
}

#[test]
fn a_missing_row_is_not_inserted_without_its_unchanged_large_value() {
    let f = Fixture::new(
        "CREATE TABLE t (id int PRIMARY KEY, n int, big text); ALTER TABLE t ALTER big SET STORAGE EXTERNAL",
    );
    f.source.run("INSERT INTO t VALUES (1, 0, repeat('x', 9000))");
    f.catch_up(&["--no-copy"]);
    f.source.run("UPDATE t SET n = 1");
    f.expect(&["run", "--exit-on-error", "--on-missing=insert"], 1, &["unchanged TOASTed value"]);
    assert_eq!(f.target.count("t"), 0);
}

#[test]
fn missing_rows_to_delete_are_passed_and_only_the_newest_records_are_kept() {
    let f = Fixture::new(SCHEMA);
    f.source.run("INSERT INTO other SELECT generate_series(1, 10050)");
    f.catch_up(&["--no-copy"]);
    f.source.run("DELETE FROM other WHERE id < 100");
    f.source.run("DELETE FROM other; INSERT INTO t VALUES (1)");
    f.catch_up(&[]);
    f.assert_equal(&[]);
    assert_eq!(f.target.count("pgbraid.conflict"), 10_000);
    assert_eq!(
        f.target.rows(RECORDED).last().unwrap(),
        r#""public"."other"|delete|missing-skipped|(id)=(10050)"#
    );
}

#[test]
fn a_clash_at_the_end_of_a_large_transaction_leaves_none_of_it() {
    let f = subscribed();
    f.target.run("INSERT INTO t VALUES (4000, 'target')");
    f.source.run("INSERT INTO t SELECT i, repeat('x', 500) FROM generate_series(3, 4000) i");
    f.expect(&["run", "--exit-on-error", "--memory=1MB"], 1, &["(id)=(4000)"]);
    assert_eq!(f.target.count("t"), 3);
    f.catch_up(&["--memory=1MB", "--on-conflict=source-wins"]);
    f.assert_equal(&[]);
}

#[test]
fn a_missing_column_or_table_prints_the_ddl_that_fixes_it() {
    let mut f = subscribed();
    f.start(&[]);
    f.source.run("ALTER TABLE t ADD \"Coupon\" varchar(8)[]; UPDATE t SET \"Coupon\" = '{a}'");
    let (_, error) = f.await_blocked("column \"Coupon\" is missing");
    f.target.script(&suggested_sql(&error));
    f.settle();
    f.source.run("CREATE SCHEMA s; CREATE TABLE s.new (id int PRIMARY KEY, at numeric(5, 2))");
    f.await_log("Its first change will block");
    f.source.run("INSERT INTO s.new VALUES (1, 2)");
    let (_, error) = f.await_blocked("the table is missing");
    f.target.script(&suggested_sql(&error));
    f.settle();
}

#[test]
fn a_value_that_is_too_long_for_the_target_is_never_cut() {
    let f = Fixture::new("CREATE DOMAIN short AS varchar(3)");
    let cases = [("text", "varchar(3)"), ("text", "char(3)"), ("text", "short"), ("varbit", "bit(3)")];
    for (number, (theirs, ours)) in cases.into_iter().enumerate() {
        f.source.run(&format!("CREATE TABLE t{number} (id int PRIMARY KEY, v {theirs})"));
        f.target.run(&format!("CREATE TABLE t{number} (id int PRIMARY KEY, v {ours})"));
    }
    f.source.run("INSERT INTO t1 SELECT generate_series(1, 20)");
    f.catch_up(&[]);
    let changes = [
        "INSERT INTO t0 VALUES (1, 'abcd')",
        "UPDATE t1 SET v = 'abcd'",
        "INSERT INTO t2 SELECT generate_series(1, 20), 'abcd'",
        "INSERT INTO t3 VALUES (1, '1010')",
    ];
    for (number, change) in changes.into_iter().enumerate() {
        f.source.run(change);
        f.expect(&["run", "--exit-on-error", "--until-caught-up"], 1, &[&format!("\"t{number}\"")]);
        f.target.run(&format!("ALTER TABLE t{number} ALTER v TYPE {}", cases[number].0));
    }
    f.catch_up(&[]);
    f.assert_equal(&[]);
}

#[test]
fn a_target_type_that_cuts_values_with_no_error_is_refused() {
    let f = Fixture::new("");
    f.source.run("CREATE TABLE t (a text, b text, c text[]); INSERT INTO t SELECT v, v, ARRAY[v] FROM repeat('x', 70) v");
    f.target.run("CREATE TABLE t (a name, b \"char\", c name[])");
    let phrases = ["\"a\" would round values or cut them", "\"b\" would round", "\"c\" would round"];
    f.target.script(&suggested_sql(&f.expect(&["run", "--until-caught-up"], 1, &phrases)));
    f.catch_up(&[]);
    f.assert_equal(&[]);
}

#[test]
fn a_value_that_a_row_filter_left_out_is_never_stored_as_null() {
    let mut f = Fixture::unpublished(
        "CREATE TABLE t (id int PRIMARY KEY, big text); ALTER TABLE t ALTER big SET STORAGE EXTERNAL",
    );
    let has_filters = f.source.supports("row filters", 15);
    f.publish(if has_filters { "FOR TABLE t WHERE (id > 0)" } else { "FOR TABLE t" });
    f.source.run("INSERT INTO t VALUES (-1, repeat('x', 9000))");
    f.catch_up(&[]);
    f.source.run("UPDATE t SET id = 1");
    if has_filters {
        f.expect(&["run", "--exit-on-error"], 1, &["left a large value out", "REPLICA IDENTITY FULL"]);
        assert_eq!(f.target.count("t"), 0);
        f.expect(&["resync", "t", "--yes"], 0, &[]);
    }
    f.catch_up(&[]);
    f.assert_equal(&[]);
}

#[test]
fn a_rule_that_would_rewrite_changes_is_refused() {
    let f = subscribed();
    f.target.run(
        "CREATE RULE swallow AS ON INSERT TO t DO INSTEAD NOTHING; ALTER TABLE t ENABLE ALWAYS RULE swallow",
    );
    f.source.run("INSERT INTO t VALUES (3)");
    f.target.script(&suggested_sql(&f.expect(&["run", "--exit-on-error"], 1, &["swallow"])));
    f.catch_up(&[]);
    f.assert_equal(&[]);
}

#[test]
fn a_deferred_trigger_that_fails_at_commit_blocks_only_its_own_transaction() {
    let f = subscribed();
    f.target.run(
        "CREATE FUNCTION veto() RETURNS trigger LANGUAGE plpgsql AS $$ BEGIN RAISE 'vetoed'; END $$;
         CREATE CONSTRAINT TRIGGER veto AFTER INSERT ON other INITIALLY DEFERRED
         FOR EACH ROW WHEN (NEW.id = 3) EXECUTE FUNCTION veto();
         ALTER TABLE other ENABLE ALWAYS TRIGGER veto",
    );
    f.source.run("DO $$ BEGIN FOR i IN 1..5 LOOP INSERT INTO other VALUES (i); COMMIT; END LOOP; END $$");
    f.expect(&["run", "--exit-on-error"], 1, &["vetoed", "pgbraid skip"]);
    assert_eq!(f.target.rows("SELECT id FROM other ORDER BY 1"), ["1", "2"]);
}

#[test]
fn a_writer_that_a_later_one_blocks_is_freed() {
    let mut f = Fixture::new("CREATE TABLE t (id int PRIMARY KEY, email text UNIQUE, pad text)");
    f.source.run("INSERT INTO t VALUES (1)");
    f.catch_up(&[]);
    // Two batches take one value in turn. The earlier is held up until the later has it.
    let gate = f.target.gate("t", "pad = 'gate'");
    f.follow(&["--memory=1MB"]);
    f.source.run("UPDATE t SET email = 'prize', pad = 'gate'");
    f.target.await_lock_wait("pgbraid writer");
    f.source.run(
        "DO $$ BEGIN
             UPDATE t SET email = NULL, pad = NULL;
             COMMIT;
             INSERT INTO t VALUES (2, 'prize');
             FOR i IN 3..300 LOOP INSERT INTO t VALUES (i, NULL, repeat('x', 500)); COMMIT; END LOOP;
         END $$",
    );
    f.until("the later batch to hold the value", |f| {
        let rival = f.target.begin("SET LOCAL lock_timeout = '5ms'");
        rival.attempt("INSERT INTO t VALUES (0, 'prize')").is_err()
    });
    drop(gate);
    f.settle();
    let counters = f.stop();
    assert!(counters["obstructions"] > 0, "{counters:?}");
}

#[test]
fn a_trigger_that_is_added_while_the_daemon_runs_sees_every_change() {
    let mut f = subscribed();
    f.follow(&[]);
    f.source.run("UPDATE t SET v = 'bound'");
    f.wait();
    f.target.run(
        "CREATE TABLE seen (v text);
         CREATE FUNCTION see() RETURNS trigger LANGUAGE plpgsql AS 'BEGIN INSERT INTO public.seen VALUES (NEW.v); RETURN NEW; END';
         CREATE TRIGGER see BEFORE UPDATE ON t FOR EACH ROW EXECUTE FUNCTION see();
         ALTER TABLE t ENABLE REPLICA TRIGGER see",
    );
    f.await_log("has changed on the target");
    f.wait();
    f.source.run("UPDATE t SET v = 'a'; UPDATE t SET v = 'b'; UPDATE t SET v = 'c'");
    f.settle();
    assert_eq!(f.target.rows("TABLE seen").concat(), "aabbcc");
}

#[test]
fn a_function_that_needs_a_search_path_is_told_how_to_get_one() {
    let mut f = Fixture::new("CREATE TABLE t (id int PRIMARY KEY)");
    f.target.run(
        "CREATE FUNCTION helper(int) RETURNS bool IMMUTABLE LANGUAGE sql AS 'SELECT $1 > 0';
         CREATE FUNCTION is_valid(int) RETURNS bool IMMUTABLE LANGUAGE sql AS 'SELECT helper($1)';
         ALTER TABLE t ADD CHECK (is_valid(id))",
    );
    f.follow(&[]);
    f.source.run("INSERT INTO t VALUES (1)");
    f.await_blocked("SET search_path");
    f.target.run("ALTER FUNCTION is_valid SET search_path = public");
    f.settle();
}

#[test]
fn altering_a_table_on_the_target_does_not_restart_the_stream() {
    let mut f = subscribed();
    f.follow(&[]);
    f.source.run("INSERT INTO t VALUES (3, 'before')");
    f.settle();
    let walsender = "SELECT active_pid FROM pg_replication_slots WHERE slot_name = 'sub'";
    let pid = f.source.rows(walsender);
    let altered: String = f.target.value("ALTER TABLE t ADD own int DEFAULT 5; SELECT clock_timestamp()");
    // The catalog watcher checks once a second, so by then it has made a whole check since the change.
    f.target.until(&format!(
        "SELECT query_start > timestamptz '{altered}' + '2.5 s' FROM pg_stat_activity
         WHERE application_name = 'pgbraid catalog watcher sub'"
    ));
    f.source.run("INSERT INTO t VALUES (4, 'after')");
    f.settle();
    assert_eq!(f.source.rows(walsender), pid);
}
