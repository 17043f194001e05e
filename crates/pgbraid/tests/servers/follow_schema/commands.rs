//! Each kind of command, wherever it stands in its transaction.

use super::*;
use crate::synchronous::make_synchronous;

/// Runs a `psql` script for one subscription that is live and one that meets it as a backlog.
fn check(script: &str) -> [Fixture; 2] {
    let mut live = following();
    let target = Db::from(live.target_server().create_database("").unwrap());
    target.run(&format!("{PUBLIC}; {TABLE}"));
    let backlog = live.another("backlog", &live.source, &target);
    backlog.catch_up(&[]);
    live.source.script(script);
    settle(&mut live);
    assert!(!live.log().contains("WARN"), "{}", live.log());
    assert_eq!(backlog.catch_up(&[])["ddl_commands"], live.stop()["ddl_commands"]);
    assert_alike(&backlog);
    [live, backlog]
}

#[test]
fn every_kind_of_object_is_followed() {
    for f in check(include_str!("scripts/objects.sql")) {
        f.assert_same("SELECT * FROM shop.totals ORDER BY 1");
    }
}

#[test]
fn the_right_statement_is_found_in_any_text() {
    check(include_str!("scripts/texts.sql"));
}

#[test]
fn rows_that_a_command_computes_are_the_sources() {
    check(include_str!("scripts/rows.sql"));
}

#[test]
fn a_transaction_that_is_streamed_keeps_only_the_commands_that_commit() {
    let rows = |from: u32| format!("INSERT INTO t (id) SELECT generate_series({from}, {from} + 2999)");
    check(&format!(
        "BEGIN; {}; ALTER TABLE t ADD kept int DEFAULT 1; SAVEPOINT s; ALTER TABLE t DROP v; {}; ROLLBACK TO s;
         {}; ALTER TABLE t RENAME v TO w; UPDATE t SET w = 5; COMMIT;
         BEGIN; ALTER TABLE t ADD undone int; {}; ROLLBACK; DELETE FROM t WHERE id = 1;",
        rows(10),
        rows(10_000),
        rows(20_000),
        rows(30_000),
    ));
}

#[test]
fn rows_that_were_written_before_a_rename_may_commit_after_it() {
    let mut f = fixture(
        "CREATE SCHEMA a; CREATE TYPE mood AS ENUM ('sad', 'glad');
         CREATE TABLE a.t (id int PRIMARY KEY, mood mood); CREATE TABLE a.u (id int PRIMARY KEY, moods mood[])",
    );
    f.follow(&[]);
    let rename = |from: &str, to: &str| format!("ALTER TYPE mood RENAME VALUE '{from}' TO '{to}';");
    let trade = [rename("low", "spare"), rename("glad", "low"), rename("spare", "glad")].concat();
    for (id, schema, command) in
        [(1, "a", "ALTER SCHEMA a RENAME TO b".into()), (2, "b", rename("sad", "low")), (3, "b", trade)]
    {
        let writer = f.source.begin(&format!(
            "INSERT INTO {schema}.t VALUES ({id}, enum_first(NULL::mood)); INSERT INTO {schema}.u VALUES ({id}, enum_range(NULL::mood))"
        ));
        f.source.run(&command);
        writer.run("COMMIT");
        settle(&mut f);
    }
}

#[test]
fn a_prepared_transaction_brings_its_commands_only_if_it_commits() {
    let mut f = fixture(TABLE);
    if f.source.supports("two-phase decoding", 15) {
        f.flags.push("--two-phase".into());
    }
    f.follow(&[]);
    for (column, ending) in [("undone", "ROLLBACK"), ("kept", "COMMIT")] {
        f.source.run(&format!(
            "BEGIN; ALTER TABLE t ADD {column} float DEFAULT random(); {ROWS}; PREPARE TRANSACTION 'p'"
        ));
        f.source.run(&format!("CREATE TABLE beside_{column} AS SELECT 1 AS n"));
        f.target.until(&format!("SELECT n = 1 FROM beside_{column}"));
        f.source.run(&format!("{ending} PREPARED 'p'"));
        settle(&mut f);
    }
    assert_eq!(f.target.count("pg_prepared_xacts"), 0);
}

#[test]
fn a_synchronous_commit_returns_once_its_command_has_run() {
    let mut f = following();
    f.source.run(&format!("{}; {}", large_table("big"), large_rows("big")));
    make_synchronous(&mut f);
    f.source.run("SET statement_timeout = '50s'");
    for command in [
        "ALTER TABLE t ADD r float DEFAULT random()",
        "CREATE TABLE u AS TABLE t",
        "CREATE INDEX CONCURRENTLY ON t (r)",
    ] {
        f.source.run(command);
        assert_alike(&f);
    }
    f.source.run("ALTER TABLE big ADD r float DEFAULT random()");
    settle(&mut f);
}

#[test]
fn a_target_passes_the_commands_on_to_its_own_subscription() {
    let mut first = following();
    let third = Db::from(first.source_server().create_database("").unwrap());
    third.run(&format!("{PUBLIC}; {TABLE}"));
    let mut second = first.another("second", &first.target, &third);
    second.follow(&[]);
    first.source.script(
        "ALTER TABLE t ADD r float DEFAULT random(); ALTER TABLE t ADD at timestamptz DEFAULT now();
         CREATE TABLE u AS SELECT random(); UPDATE u SET random = 2; INSERT INTO t VALUES (4);",
    );
    settle(&mut first);
    settle(&mut second);
}
