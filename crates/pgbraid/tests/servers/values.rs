//! Values keep their meaning whatever the databases' encodings and settings, and whatever their size.

use crate::support::Fixture;

const LEGACY: &str = "TEMPLATE template0 ENCODING";

/// Runs `insert(first id)` before the copy and after it, then updates and deletes, one row and many.
fn exercise(f: &Fixture, insert: impl Fn(u32) -> String) {
    f.source.run(&insert(0));
    f.catch_up(&[]);
    f.source.run(&insert(1000));
    f.catch_up(&[]);
    f.source.script("UPDATE t SET id = -id WHERE id % 2 = 0; DELETE FROM t WHERE id % 3 = 0; UPDATE t SET id = 0 WHERE id = 1;");
    f.catch_up(&[]);
    assert_eq!(f.target.count("pgbraid.conflict"), 0);
}

#[test]
fn text_is_converted_between_encodings_in_both_formats() {
    for (source, target, extra) in [
        ("LATIN1", "UTF8", "int"),
        ("LATIN1", "UTF8", "int[]"),
        ("UTF8", "LATIN1", "int"),
        ("EUC_JP", "UTF8", "int[]"),
    ] {
        let mut f = Fixture::with_databases(&format!("{LEGACY} '{source}'"), &format!("{LEGACY} '{target}'"));
        let word = if source == "EUC_JP" { "表示" } else { "größe" };
        f.on_both(&format!("CREATE TABLE t (id int, {word} text, j jsonb, extra {extra}); ALTER TABLE t REPLICA IDENTITY FULL"));
        f.publish("FOR ALL TABLES");
        exercise(&f, |first| {
            format!(
                "INSERT INTO t SELECT {first} + i, '{word}\\', '\"{word}\"' FROM generate_series(1, 200) i"
            )
        });
        f.assert_equal(&[]);
    }
}

#[test]
fn bytes_that_are_no_text_pass_between_sql_ascii_databases() {
    let options = format!("{LEGACY} 'SQL_ASCII'");
    let mut f = Fixture::with_databases(&options, &options);
    f.on_both("CREATE TABLE t (id int, v text, vs text[]); ALTER TABLE t REPLICA IDENTITY FULL");
    f.publish("FOR ALL TABLES");
    let bad = "convert_from('\\xff41c3', 'SQL_ASCII')";
    exercise(&f, |first| {
        format!("INSERT INTO t SELECT {first} + i, {bad}, ARRAY[{bad}] FROM generate_series(1, 200) i")
    });
    f.assert_same("SELECT md5(t::text) FROM t ORDER BY id");
}

#[test]
fn a_character_that_the_target_cannot_hold_blocks() {
    for (source, target, value) in
        [("SQL_ASCII", "UTF8", "convert_from('\\xff', 'SQL_ASCII')"), ("UTF8", "LATIN1", "'🧵'")]
    {
        let mut f = Fixture::with_databases(&format!("{LEGACY} '{source}'"), &format!("{LEGACY} '{target}'"));
        f.on_both("CREATE TABLE t (id int PRIMARY KEY, v text)");
        f.publish("FOR ALL TABLES");
        f.catch_up(&[]);
        f.source.script(&format!("INSERT INTO t VALUES (1, 'fine'); INSERT INTO t VALUES (2, {value});"));
        f.expect(&["run", "--exit-on-error"], 1, &["encoding", "(id)=(2)", "pgbraid skip"]);
        assert_eq!(f.target.rows("TABLE t"), ["1|fine"]);
    }
}

#[test]
fn odd_database_settings_change_no_value() {
    let f = Fixture::new(
        "CREATE TABLE t (id int, d date, at timestamptz, i interval, f float8, b bytea, x xml, a text[], r regclass, s text);
         ALTER TABLE t REPLICA IDENTITY FULL",
    );
    let source = [
        "DateStyle = 'SQL, DMY'",
        "IntervalStyle = sql_standard",
        "extra_float_digits = -5",
        "TimeZone = 'Asia/Kolkata'",
        "bytea_output = escape",
        "client_encoding = LATIN1",
    ];
    let target = [
        "DateStyle = 'Postgres, YMD'",
        "xmloption = document",
        "array_nulls = off",
        "search_path = nowhere",
        "default_transaction_read_only = on",
        "default_transaction_isolation = serializable",
    ];
    let shared =
        ["standard_conforming_strings = off", "quote_all_identifiers = on", "transform_null_equals = on"];
    for (db, settings) in [(&f.source, source), (&f.target, target)] {
        settings
            .iter()
            .chain(&shared)
            .for_each(|setting| db.run(&format!("ALTER DATABASE {} SET {setting}", db.name)));
    }
    exercise(&f, |first| {
        format!(
            "INSERT INTO t SELECT {first} + i, '2020-02-01', '2020-02-01 10:00+00', '-1 day -2 hours', 0.1::float8 + 0.2,
                    '\\x5c00', 'a <b/> fragment', '{{NULL,\"NULL\"}}', 't', '🧵\\'
             FROM generate_series(1, 200) i"
        )
    });
    f.assert_equal(&[]);
}

#[test]
fn a_value_larger_than_memory_passes() {
    let f = Fixture::new("CREATE TABLE t (id int PRIMARY KEY, v text)");
    let insert = |id| format!("INSERT INTO t VALUES ({id}, repeat(E'\\\\\\t\"0123456', 600000))");
    f.source.run(&insert(1));
    f.catch_up(&["--memory=1MB"]);
    f.source
        .script(&format!("{}; UPDATE t SET v = v || 'x' WHERE id = 1; UPDATE t SET id = -id;", insert(2)));
    f.catch_up(&["--memory=1MB"]);
    f.assert_same("SELECT id, md5(v) FROM t ORDER BY 1");
}

#[test]
fn a_type_that_changes_while_the_daemon_runs_is_not_read_as_the_old_one() {
    let mut f = Fixture::new("CREATE TABLE t (id int PRIMARY KEY, n int)");
    f.follow(&[]);
    let insert = |first| format!("INSERT INTO t SELECT {first} + i, 42 FROM generate_series(1, 500) i");
    f.source.run(&insert(0));
    f.settle();
    f.target.run("ALTER TABLE t ALTER n TYPE float4");
    f.source.run(&insert(1000));
    f.settle();
    f.on_both("CREATE TYPE mood AS ENUM ('calm')");
    f.target.run("ALTER TABLE t ADD mood mood");
    f.source.run("ALTER TABLE t ADD mood mood; UPDATE t SET mood = 'calm'");
    f.settle();
}

#[test]
fn rows_are_found_through_an_index_although_the_table_was_empty_when_planned() {
    let mut f = Fixture::new(
        "CREATE EXTENSION citext;
         CREATE TABLE keyed (id int PRIMARY KEY, v int); CREATE TABLE caseless (id citext PRIMARY KEY, v int);
         CREATE TABLE indexed (id int, v int); CREATE INDEX ON indexed (id); CREATE TABLE bare (id int, v int);
         ALTER TABLE indexed REPLICA IDENTITY FULL; ALTER TABLE bare REPLICA IDENTITY FULL",
    );
    f.target.run("ANALYZE");
    f.follow(&["--writers=1"]);
    for rows in ["1, 20", "21, 2000"] {
        for sql in
            ["INSERT INTO {} SELECT generate_series(ROWS)", "UPDATE {} SET v = 1 WHERE id::int % 10 < 3"]
        {
            for table in ["keyed", "caseless", "indexed", "bare"] {
                f.source.run(&sql.replace("{}", table).replace("ROWS", rows));
            }
            f.wait();
        }
    }
    f.stop();
    f.target.until("SELECT sum(n_tup_upd) = 4 * 606 FROM pg_stat_user_tables WHERE schemaname = 'public'");
    let scanned = "SELECT relname FROM pg_stat_user_tables
                   WHERE schemaname = 'public' AND seq_tup_read + coalesce(idx_tup_fetch, 0) > 100000";
    assert_eq!(f.target.rows(scanned), [""; 0]);
    f.assert_equal(&[]);
}

#[test]
fn a_huge_value_or_message_arrives_whole_and_the_stream_goes_on() {
    let mut f = Fixture::new("CREATE TABLE t (id int PRIMARY KEY, v text)");
    f.source.run("INSERT INTO t VALUES (-1)");
    f.follow(&["--memory=8MB"]);
    for change in [
        "SELECT pg_logical_emit_message(false, 'other', repeat('m', 17 << 20))",
        "INSERT INTO t VALUES (0, 'small'), (1, repeat('a', 17 << 20)), (2, 'small')",
        "UPDATE t SET v = repeat('b', 17 << 20) WHERE id = 1",
    ] {
        let walsender: i32 = f.source.value("SELECT active_pid FROM pg_replication_slots");
        f.source.run(change);
        f.wait();
        // The buffers go with the connection.
        f.source
            .until(&format!("SELECT coalesce(active_pid <> {walsender}, false) FROM pg_replication_slots"));
        f.assert_same("SELECT id, md5(v) FROM t ORDER BY 1");
    }
}
