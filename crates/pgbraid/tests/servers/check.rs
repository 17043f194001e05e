//! `pgbraid check`, and the same checks before `run` creates a subscription.

use pgbraid_sandbox::Shutdown;
use serde_json::Value;

use crate::support::{Db, Fixture, assert_says, ledger, suggested_sql};

const SCHEMA: &str = "CREATE TABLE t (id int PRIMARY KEY)";
const PASSWORD: &str = "agent-s3cret";
const CLEAN: &str = "found 0 error(s) and 0 warning(s)";

/// Takes away the one warning that a server has by default.
fn bounded(f: Fixture) -> Fixture {
    f.source_server().configure("max_slot_wal_keep_size", "10GB").unwrap();
    f.source.until("SELECT current_setting('max_slot_wal_keep_size') = '10GB'");
    f
}

/// pgbraid connects as `agent`, which may do nothing but log in.
fn as_agent(mut f: Fixture) -> Fixture {
    f.on_both(&format!("CREATE ROLE agent LOGIN PASSWORD '{PASSWORD}'"));
    f.subscriber.source = f.source.login_as("agent", PASSWORD);
    f.subscriber.target = f.target.login_as("agent", PASSWORD);
    f
}

/// Runs the SQL of each finding on the side that its hint names.
#[track_caller]
fn run_suggested_sql(f: &Fixture, report: &str) {
    for finding in report.split("\n\n").filter(|finding| finding.lines().any(|line| line.ends_with(';'))) {
        let (_, hint) = finding.split_once("\nhint:").expect("SQL is part of a hint");
        let side = if hint.contains("this on the source") { &f.source } else { &f.target };
        suggested_sql(finding).lines().for_each(|statement| side.run(statement));
    }
}

/// Fails unless each phrase is in a finding of this severity.
#[track_caller]
fn assert_found(report: &str, severity: &str, phrases: &[&str]) {
    let findings: Vec<&str> = report.split("\n\n").filter(|finding| finding.starts_with(severity)).collect();
    assert_says(&findings.join("\n"), phrases);
}

/// A value that changes with every transaction that writes, and with every slot.
fn footprint(f: &Fixture) -> (Vec<String>, [u64; 2]) {
    (f.slots(), [&f.source, &f.target].map(|db| db.value("SELECT pg_snapshot_xmax(pg_current_snapshot())")))
}

#[test]
fn a_warning_stops_neither_check_nor_run() {
    let f = Fixture::unpublished(SCHEMA);
    let (before, warning) = (footprint(&f), "warning: max_slot_wal_keep_size is unlimited");
    let report = f.expect(&["check"], 0, &[warning, "0 error(s) and 1 warning(s)"]);
    assert_eq!(footprint(&f), before);
    f.expect(&["run", "--until-caught-up"], 0, &[warning]);
    assert!(!f.expect(&["run", "--until-caught-up"], 0, &[]).contains(warning));
    run_suggested_sql(&f, &report);
    f.source.until("SELECT current_setting('max_slot_wal_keep_size') <> '-1'");
    f.expect(&["check"], 0, &[CLEAN]);
    f.expect(&["--help"], 0, &["3 check, verify or a dry run found"]);
}

#[test]
fn every_missing_privilege_is_listed_at_once_and_its_sql_fixes_it() {
    let f = as_agent(bounded(Fixture::unpublished(
        r#"CREATE SCHEMA "A;'b"; CREATE TABLE "A;'b"."t""; --" (id int PRIMARY KEY, v text);
           CREATE TABLE secured (id int PRIMARY KEY); ALTER TABLE secured ENABLE ROW LEVEL SECURITY"#,
    )));
    f.source.run(r#"INSERT INTO "A;'b"."t""; --" VALUES (1, 'x'); INSERT INTO secured VALUES (1)"#);
    let errors = [
        "ALTER ROLE \"agent\" REPLICATION",
        "cannot create a publication",
        "must own the tables",
        "lacks USAGE on the source for schema \"A;'b\"",
        "lacks SELECT on the source",
        "row-level security on the source",
        "cannot create the schema pgbraid",
        "lacks USAGE on the target for schema \"A;'b\"",
        "lacks SELECT, INSERT, UPDATE, DELETE, TRUNCATE on the target",
        "row-level security on the target",
    ];
    let before = footprint(&f);
    let report = f.expect(&["check"], 3, &["found 10 error(s)"]);
    assert_found(&report, "error", &errors);
    f.expect(&["run"], 1, &errors);
    assert_eq!(footprint(&f), before);
    run_suggested_sql(&f, &report);
    f.expect(&["check"], 0, &[CLEAN]);
    f.catch_up(&[]);
    f.assert_equal(&[]);
}

#[test]
fn a_privilege_that_may_never_be_needed_is_only_a_warning() {
    let f = as_agent(bounded(Fixture::new(&format!("{SCHEMA}; CREATE TABLE empty (id int PRIMARY KEY)"))));
    f.source.run("ALTER ROLE agent REPLICATION; GRANT SELECT (id) ON t TO agent; INSERT INTO t VALUES (1)");
    f.target.run(
        "CREATE SCHEMA pgbraid AUTHORIZATION agent; ALTER TABLE t ADD own int;
         GRANT SELECT (id), INSERT (id) ON t, empty TO agent",
    );
    let warnings = [
        "lacks SELECT on the source for \"public\".\"empty\"\n",
        "lacks UPDATE, DELETE, TRUNCATE on the target",
    ];
    f.expect(&["check"], 0, &warnings);
    f.catch_up(&[]);
    f.assert_same("SELECT id FROM t");
}

#[test]
fn every_mismatch_of_every_table_is_listed_at_once_and_its_sql_fixes_it() {
    let mut f = bounded(Fixture::unpublished(
        "CREATE TABLE parted (id int PRIMARY KEY) PARTITION BY LIST (id); CREATE TABLE leaf PARTITION OF parted DEFAULT",
    ));
    f.source.run(
        "CREATE TABLE absent (id int PRIMARY KEY); ALTER TABLE parted REPLICA IDENTITY FULL;
         CREATE TABLE t (id int PRIMARY KEY, lost text, token uuid, long text, big bigint, small int);
         INSERT INTO t VALUES (1, 'a', gen_random_uuid(), 'longer', 5000000000, 1)",
    );
    f.target.run(
        "CREATE UNLOGGED TABLE t (id int PRIMARY KEY, token int, long varchar(3), big int, small bigint, own int NOT NULL,
                                  filled int NOT NULL DEFAULT 1, counted int GENERATED ALWAYS AS IDENTITY);
         INSERT INTO t (id, own) VALUES (7, 7)",
    );
    f.publish("FOR ALL TABLES WITH (publish_via_partition_root)");
    let report = f.expect(&["check"], 3, &["found 7 error(s) and 2 warning(s)"]);
    let errors = [
        "\"absent\": the table is missing",
        "\"parted\": its replica identity differs",
        "it is unlogged",
        "column \"lost\" is missing",
        "column \"token\" of \"public\".\"t\" cannot take",
        "column \"own\" of \"public\".\"t\" is NOT NULL",
        "already holds rows",
    ];
    assert_found(&report, "error", &errors);
    let warnings = [
        "\"long\" of \"public\".\"t\" is narrower",
        "\"big\" of \"public\".\"t\" is narrower",
        "\"small\" of \"public\".\"t\" has another type",
    ];
    assert_found(&report, "warning", &warnings);
    assert!(!report.contains("filled") && !report.contains("counted"), "{report}");
    f.expect(&["run"], 1, &[&errors[..], &warnings[..]].concat());
    run_suggested_sql(&f, &report);
    f.expect(&["check"], 0, &[CLEAN]);
    f.catch_up(&[]);
    f.assert_same("SELECT id, lost, token, long, big, small FROM t");
}

#[test]
fn a_required_column_that_a_trigger_may_fill_is_only_a_warning() {
    let f = Fixture::new(SCHEMA);
    f.source.run("INSERT INTO t VALUES (1)");
    f.target.run(
        "ALTER TABLE t ADD own int NOT NULL;
         CREATE FUNCTION fill() RETURNS trigger LANGUAGE plpgsql AS 'BEGIN NEW.own := 5; RETURN NEW; END';
         CREATE TRIGGER fill BEFORE INSERT ON t FOR EACH ROW EXECUTE FUNCTION fill()",
    );
    f.expect(&["check"], 3, &["error: column \"own\""]);
    f.target.run("ALTER TABLE t ENABLE REPLICA TRIGGER fill");
    f.expect(&["run", "--until-caught-up"], 0, &["warning: column \"own\""]);
    assert_eq!(f.target.rows("TABLE t"), ["1|5"]);
}

#[test]
fn what_is_not_replicated_or_not_identified_is_named() {
    let mut f = bounded(Fixture::unpublished(
        "CREATE TABLE bare (id int); CREATE TABLE log (id int);
         CREATE TABLE parted (id int) PARTITION BY LIST (id); CREATE TABLE leaf PARTITION OF parted (PRIMARY KEY (id)) DEFAULT",
    ));
    f.source.run(
        "CREATE UNLOGGED TABLE cache (); CREATE MATERIALIZED VIEW totals AS SELECT 1; SELECT lo_create(0);
         CREATE PUBLICATION inserts FOR TABLE log WITH (publish = 'insert')",
    );
    assert_found(&f.expect(&["check"], 3, &[]), "error", &["no usable replica identity", "--keyless"]);
    f.publish("FOR TABLE bare, parted WITH (publish_via_partition_root)");
    let warnings = [
        "unlogged tables are not replicated: \"public\".\"cache\"",
        "materialized views are not replicated: \"public\".\"totals\"",
        "large objects are not replicated",
        "have no replica identity: \"public\".\"bare\"\n",
        "only the partitions of these tables have a replica identity: \"public\".\"parted\"",
    ];
    let report = f.expect(&["check", "--publication=inserts"], 0, &warnings);
    assert!(f.source.attempt("UPDATE bare SET id = 1").is_err());
    run_suggested_sql(&f, &report);
    f.source.run("UPDATE bare SET id = 1");
}

#[test]
fn a_server_that_is_down_is_one_finding_and_the_other_is_still_checked() {
    let f = as_agent(Fixture::new(SCHEMA));
    f.source_server().stop(Shutdown::Fast).unwrap();
    f.expect(
        &["check"],
        3,
        &["cannot connect to the source", "cannot create the schema pgbraid", "2 error(s)"],
    );
    f.source_server().start().unwrap();
    f.target_server().stop(Shutdown::Fast).unwrap();
    f.expect(
        &["check", "--publication=typo"],
        3,
        &["cannot connect to the target", "REPLICATION", "\"typo\""],
    );
    f.target_server().start().unwrap();
}

#[test]
fn settings_that_need_a_restart_are_listed_together() {
    let f = bounded(Fixture::new(SCHEMA));
    let settings = [("wal_level", "replica"), ("max_replication_slots", "1"), ("max_wal_senders", "0")];
    for (name, value) in settings {
        f.source_server().configure(name, value).unwrap();
    }
    f.source_server().restart(Shutdown::Fast).unwrap();
    let errors = ["wal_level = replica", "1 free replication slot(s)", "0 free walsender(s)"];
    f.expect(&["run"], 1, &errors);
    let report = f.expect(&["check"], 3, &[]);
    assert_found(&report, "error", &errors);
    run_suggested_sql(&f, &report);
    f.source_server().restart(Shutdown::Fast).unwrap();
    f.expect(&["check"], 0, &[CLEAN]);
    f.catch_up(&[]);
    f.source.until("SELECT count(*) = 1 FROM pg_replication_slots");
    f.expect(&["check"], 0, &[CLEAN]);
}

#[test]
fn connection_limits_are_compared_with_the_options() {
    let f = as_agent(bounded(Fixture::new(SCHEMA)));
    f.source.run("ALTER ROLE agent REPLICATION; GRANT SELECT ON t TO agent; INSERT INTO t VALUES (1)");
    f.source.run(&format!("ALTER DATABASE {} CONNECTION LIMIT 6", f.source.name));
    f.target.run(
        "ALTER ROLE agent CONNECTION LIMIT 5; GRANT ALL ON t TO agent; CREATE SCHEMA pgbraid AUTHORIZATION agent",
    );
    f.expect(&["check", "--writers=1", "--copy-workers=1"], 0, &[CLEAN]);
    let report = f.expect(&["check"], 3, &[]);
    assert_found(&report, "error", &["limit of role \"agent\" leaves 5 connection(s) on the target"]);
    assert_found(&report, "warning", &["limit of database"]);
    run_suggested_sql(&f, &report);
    f.expect(&["check"], 0, &[CLEAN]);
    assert!(!f.expect(&["run", "--until-caught-up"], 0, &[]).contains("trying again"));
    f.assert_equal(&[]);
}

#[test]
fn copy_schema_and_two_phase_are_checked_with_the_rest() {
    let mut f = as_agent(bounded(Fixture::with_databases("", "")));
    f.source.run(&format!(
        "{SCHEMA}; CREATE SCHEMA s; CREATE TABLE s.child (id int PRIMARY KEY REFERENCES t); ALTER ROLE agent REPLICATION"
    ));
    f.target.run("REVOKE CREATE ON SCHEMA public FROM PUBLIC");
    f.target_server().configure("max_prepared_transactions", "0").unwrap();
    f.target_server().restart(Shutdown::Fast).unwrap();
    f.publish("FOR ALL TABLES");
    let phrases = [
        "error: --two-phase needs",
        "error: --copy-schema needs pg_dump",
        "error: --copy-schema has schemas to create",
        "lacks USAGE, CREATE on the target for schema \"public\"",
        "warning: pgbraid may not set session_replication_role",
    ];
    let nowhere = tempfile::tempdir().unwrap();
    for (verb, status) in [("check", 3), ("run", 1)] {
        let mut command = f.command(&[verb, "--copy-schema", "--two-phase"]);
        command.env("PATH", nowhere.path());
        let report = f.expect_of(pgbraid_sandbox::Daemon::spawn(command).unwrap(), status, &phrases);
        assert!(!report.contains("is missing on the target"), "{report}");
    }
}

#[test]
fn one_database_on_both_sides_gets_no_advice_that_would_empty_it() {
    let f = Fixture::new(SCHEMA);
    f.source.run("INSERT INTO t VALUES (1)");
    let report = f.another("loop", &f.source, &f.source).expect(&["check"], 3, &["same database"]);
    assert!(!report.contains("TRUNCATE"), "{report}");
}

#[test]
fn a_slot_of_someone_else_is_a_finding_unless_it_can_be_adopted() {
    let mut f = bounded(Fixture::new(SCHEMA));
    f.source.run("SELECT pg_create_logical_replication_slot('sub', 'pgoutput')");
    f.expect(&["check"], 3, &["already has a replication slot"]);
    let before = footprint(&f);
    f.expect(&["check", "--slot=sub", "--no-copy"], 0, &[CLEAN]);
    assert_eq!(footprint(&f), before);
    f.flags.clear();
    let phrases = ["needs --publication", "--copy-schema cannot be used when adopting", "past changes"];
    f.expect(&["check", "--slot=sub", "--no-copy", "--copy-schema", "--start-lsn=0/1"], 3, &phrases);
}

#[test]
fn a_running_subscription_is_checked_for_what_applies_to_it() {
    let mut f = bounded(Fixture::unpublished(ledger::SCHEMA));
    let clerks = ledger::clerks(&f.source, 2);
    f.follow(&[]);
    for _ in 0..5 {
        ledger::await_arrivals(&f.target);
        f.expect(&["check"], 0, &[CLEAN]);
    }
    drop(clerks);
    f.stop();
    f.source.until("SELECT NOT bool_or(active) FROM pg_replication_slots");
    f.source.run("ALTER TABLE entry ADD note text; CREATE TABLE bare (id int)");
    f.source.run("SELECT pg_replication_slot_advance('sub', pg_current_wal_flush_lsn())");
    let before = footprint(&f);
    let report = f.expect(&["check", "--table=entry"], 3, &["3 error(s) and 1 warning(s)"]);
    assert_found(&report, "error", &["cannot change", "past changes", "column \"note\" is missing"]);
    assert_found(&report, "warning", &["no usable replica identity"]);
    assert_eq!(footprint(&f), before);

    let other = Db::from(f.source_server().create_database("").unwrap());
    f.another("sub", &other, &f.target).expect(
        &["check"],
        3,
        &["not the cluster and database", "1 error(s)"],
    );
}

#[test]
fn standbys_are_checked_from_both_ends() {
    let f = bounded(Fixture::new(SCHEMA));
    let standby = f.source_server().standby().unwrap();
    let replica = Db::from(standby.database(&f.source.name));
    standby.configure("hot_standby_feedback", "off").unwrap();
    replica.until("SELECT NOT current_setting('hot_standby_feedback')::bool");
    f.source.until("SELECT count(*) > 0 FROM pg_stat_replication WHERE state = 'streaming'");
    let unawaited = if f.source.supports("synchronized_standby_slots", 17) {
        "synchronized_standby_slots is empty"
    } else {
        CLEAN
    };
    f.expect(&["check"], 0, &[unawaited]);
    f.another("sub", &f.source, &replica).expect(&["check"], 3, &["error: the target is a standby"]);

    let mut from_standby = f.another("sub", &replica, &f.target);
    if !f.source.supports("decoding on a standby", 16) {
        from_standby.expect(&["check"], 3, &["decoding on a standby needs 16"]);
        return;
    }
    from_standby.expect(&["check"], 0, &["warning: the source is a standby with hot_standby_feedback off"]);
    from_standby.flags.clear();
    from_standby.expect(&["check"], 3, &["error: the source is a standby, where pgbraid cannot keep"]);
}

#[test]
fn findings_about_many_tables_stay_short_and_come_as_json() {
    let each = |from, to| {
        format!(
            "DO $$ BEGIN FOR i IN {from}..{to} LOOP EXECUTE format('CREATE TABLE t%s (id int)', i); END LOOP; END $$"
        )
    };
    let f = as_agent(bounded(Fixture::new(&each(1, 100))));
    f.source.run(&format!("{}; ALTER ROLE agent REPLICATION", each(101, 200)));
    f.target.run("CREATE SCHEMA pgbraid AUTHORIZATION agent");
    let report = f.expect(&["check"], 3, &["2 error(s) and 2 warning(s)", "80 more", "ALL TABLES IN SCHEMA"]);
    assert!(report.lines().count() < 120, "{report}");

    let output = f.command(&["check", "--json"]).output().unwrap();
    assert_eq!(output.status.code(), Some(3));
    let report: Value = serde_json::from_slice(&output.stdout).unwrap();
    for sql in report["errors"].as_array().unwrap().iter().flat_map(|error| error["sql"].as_array().unwrap())
    {
        f.target.run(sql.as_str().unwrap());
    }
    f.expect(&["check"], 3, &["\"t121\": the table is missing", "60 more"]);
}
