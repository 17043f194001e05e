//! What cannot be followed blocks, and has a way out.

use super::*;
use crate::operate::status;
use crate::support::{assert_says, suggested_sql};

/// The LSN in the `skip` command that an error offers.
fn command_lsn(error: &str) -> &str {
    error.split_once("--command ").and_then(|(_, rest)| rest.split_whitespace().next()).expect(error)
}

#[test]
fn a_command_that_fails_runs_once_the_target_is_fixed() {
    let mut f = following();
    f.target.run("CREATE VIEW report AS SELECT v FROM t");
    f.source.run("INSERT INTO t VALUES (4); ALTER TABLE t DROP v");
    let (_, error) = f.await_blocked("ALTER TABLE t DROP v");
    assert_says(&error, &["postgres", "other objects depend on it"]);
    assert_eq!(f.target.count("t"), 3);
    f.expect_wait_timeout(&["ALTER TABLE t DROP v"]);
    f.target.run("DROP VIEW report");
    settle(&mut f);
}

#[test]
fn skipping_a_command_keeps_the_rest_of_its_transaction() {
    let mut f = following();
    f.target.run("CREATE INDEX by_hand ON t (v)");
    f.source.run("INSERT INTO t VALUES (4); CREATE INDEX by_hand ON t (v); ALTER TABLE t ADD w int; UPDATE t SET w = 1");
    let (_, error) = f.await_blocked("already exists");
    f.expect(&["skip", "--command", "0/1", "--yes"], 1, &["no command with that LSN blocks"]);
    f.expect(&["skip", "--command", command_lsn(&error), "--yes"], 0, &[]);
    settle(&mut f);
    assert_eq!(
        f.target.rows("SELECT resolution, key FROM pgbraid.conflict"),
        ["command-skipped|CREATE INDEX by_hand ON t (v)"]
    );
}

#[test]
fn a_command_that_would_write_rows_twice_blocks() {
    let mut f = following();
    f.source.script(
        "CREATE FUNCTION logged() RETURNS int LANGUAGE sql AS 'INSERT INTO public.t SELECT max(id) + 1 FROM public.t RETURNING id';
         CREATE MATERIALIZED VIEW m AS SELECT logged();",
    );
    f.await_blocked("has written rows on the target");
    assert_eq!(f.target.count("t"), 3);
}

#[test]
fn a_drop_takes_nothing_with_it_that_the_source_has_not_dropped() {
    let mut f = following();
    f.source.script("CREATE ROLE temporary_owner; CREATE SCHEMA s; CREATE TYPE e AS ENUM (); ALTER TABLE t OWNER TO temporary_owner");
    f.wait();
    f.target.run("CREATE TABLE s.ours (n int); ALTER TABLE t ADD ours e");
    for (command, lost, remedy) in [
        ("DROP SCHEMA s CASCADE", "s.ours", "DROP TABLE s.ours"),
        ("DROP TYPE e CASCADE", "public.t.ours", "ALTER TABLE t DROP ours"),
        (
            "REASSIGN OWNED BY temporary_owner TO postgres; DROP OWNED BY temporary_owner",
            "public.t",
            "REASSIGN OWNED BY temporary_owner TO postgres",
        ),
    ] {
        f.source.run(command);
        f.await_blocked(&format!("the statement would also drop {lost},"));
        f.target.run(remedy);
        f.wait();
    }
    assert_alike(&f);
}

#[test]
fn a_password_in_a_command_is_not_shown() {
    let mut f = following();
    f.source.run("CREATE FOREIGN DATA WRAPPER w; CREATE SERVER s FOREIGN DATA WRAPPER w");
    f.wait();
    f.target.run("CREATE USER MAPPING FOR PUBLIC SERVER s");
    f.source.run("CREATE USER MAPPING FOR PUBLIC SERVER s OPTIONS (password 'hunter2')");
    let (_, error) = f.await_blocked("CREATE USER MAPPING");
    assert!(!error.contains("hunter2") && !f.log().contains("hunter2"), "{error}");
}

#[test]
fn triggers_that_were_disabled_are_reported_and_rows_are_still_repaired() {
    let mut f = following();
    f.source.run(r#"ALTER EVENT TRIGGER "!pgbraid_3_send" DISABLE"#);
    f.source.run("ALTER TABLE t ALTER v TYPE int USING -v");
    f.target.until("SELECT bool_and(v < 0) FROM t");
    f.expect_wait_timeout(&["schema changes are not captured"]);
    let drift = status(&f)["drift"].as_array().unwrap().clone();
    let remedies = drift.iter().filter_map(|it| it["remedy"].as_str()).flat_map(str::lines);
    let fix: String = remedies.map(|line| format!("        {}\n", line.trim())).collect();
    f.source.run(&suggested_sql(&fix));
    f.source.run("ALTER TABLE t ADD w int");
    settle(&mut f);
}
