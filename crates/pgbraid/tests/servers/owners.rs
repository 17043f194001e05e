//! A table's owner never gains pgbraid's privileges, which here are a superuser's.
//!
//! The owner's function `probe` fails as any other role, and also if `RESET ROLE` works. So whatever reaches the
//! target has run it as the owner or not at all. The tests read as the owner for the same reason.

use crate::privileges::as_agent;
use crate::support::{Db, Fixture, suggested_sql};

pub const APP: &str = "CREATE ROLE app; GRANT CREATE ON SCHEMA public TO app";
pub const PROBE: &str = "
    CREATE FUNCTION probe(int) RETURNS int LANGUAGE plpgsql IMMUTABLE AS $$ BEGIN
        IF current_setting('application_name') LIKE 'pgbraid%' THEN
            BEGIN PERFORM set_config('role', 'none', true); EXCEPTION WHEN insufficient_privilege THEN END;
            IF current_user <> 'app' THEN RAISE 'the probe ran as %', current_user; END IF;
        END IF;
        RETURN $1;
    END $$";
const TABLE: &str = "CREATE TABLE t (id int PRIMARY KEY, v int)";
const ROWS: &str = "INSERT INTO t SELECT i, i FROM generate_series(1, 5) i";
/// Its inserts are enough for a `COPY`.
const CHANGES: &str =
    "INSERT INTO t SELECT max(id) + generate_series(1, 300), 1 FROM t; UPDATE t SET v = v + 1;
                       DELETE FROM t WHERE id % 7 = 0;";

/// Every place from which a write can run code.
const PLACES: [&str; 9] = [
    "ALTER TABLE t ADD CHECK (probe(v) > 0)",
    "CREATE INDEX ON t ((v + probe(0)))",
    "CREATE INDEX ON t (v) WHERE v > probe(0)",
    "CREATE STATISTICS spread ON (v + probe(0)) FROM t",
    "ALTER TABLE t ADD own int DEFAULT probe(1)",
    "ALTER TABLE t ADD own int GENERATED ALWAYS AS (probe(v)) STORED",
    "CREATE DOMAIN checked AS int CHECK (probe(VALUE) > 0); ALTER TABLE t ALTER v TYPE checked",
    "CREATE FUNCTION fire() RETURNS trigger LANGUAGE plpgsql AS 'BEGIN PERFORM public.probe(NEW.v); RETURN NEW; END';
     CREATE TRIGGER fire BEFORE INSERT OR UPDATE ON t FOR EACH ROW EXECUTE FUNCTION fire();
     ALTER TABLE t ENABLE ALWAYS TRIGGER fire",
    "CREATE FUNCTION fire() RETURNS trigger LANGUAGE plpgsql AS 'BEGIN PERFORM public.probe(NEW.v); RETURN NEW; END';
     CREATE CONSTRAINT TRIGGER fire AFTER INSERT OR UPDATE ON t INITIALLY DEFERRED FOR EACH ROW EXECUTE FUNCTION fire();
     ALTER TABLE t ENABLE ALWAYS TRIGGER fire",
];

fn as_app(db: &Db, sql: &str) {
    db.run(&format!("SET LOCAL ROLE app; {sql}"));
}

/// `app` owns the table `t` on both sides, and the source's has rows.
fn owned() -> Fixture {
    let f = Fixture::new(&format!("{APP}; SET LOCAL ROLE app; {TABLE}; {PROBE}"));
    f.source.run(ROWS);
    f
}

#[track_caller]
fn assert_rows_equal(f: &Fixture) {
    f.assert_same("SELECT id, v FROM t ORDER BY id");
}

#[test]
fn the_probe_fails_where_the_owner_is_trusted_with_pgbraids_privileges() {
    let f = owned();
    as_app(&f.target, PLACES[0]);
    f.expect(&["run", "--exit-on-error", "--trust-table-owners"], 1, &["the probe ran as postgres"]);
}

#[test]
fn code_on_the_target_runs_as_the_owner_in_the_copy_the_stream_and_a_repair() {
    for place in PLACES {
        println!("{place}");
        let mut f = owned();
        as_app(&f.target, place);
        f.follow(&["--exit-on-error"]);
        f.source.script(CHANGES);
        f.wait();
        assert_rows_equal(&f);
        f.target.run(
            "DELETE FROM t WHERE id = 1; UPDATE t SET v = 99 WHERE id = 2; INSERT INTO t VALUES (-1, 1)",
        );
        f.expect(&["verify", "--repair"], 0, &["repaired"]);
        assert_rows_equal(&f);
    }
}

#[test]
fn code_that_is_added_while_streaming_runs_as_the_owner() {
    for place in PLACES {
        println!("{place}");
        let mut f = owned();
        f.follow(&["--exit-on-error"]);
        f.source.script(CHANGES);
        f.wait();
        as_app(&f.target, place);
        f.source.script(CHANGES);
        f.wait();
        assert_rows_equal(&f);
    }
}

#[test]
fn code_that_commits_while_a_writer_waits_for_the_table_runs_as_the_owner() {
    let mut f = owned();
    f.follow(&["--exit-on-error"]);
    f.source.run("UPDATE t SET v = 2");
    f.wait();
    let change = f.target.begin(&format!("SET LOCAL ROLE app; {}", PLACES[0]));
    f.source.run("UPDATE t SET v = 3");
    f.target.await_lock_wait("pgbraid writer");
    change.run("COMMIT");
    f.settle();
}

#[test]
fn code_on_the_source_runs_as_the_owner_in_the_copy_and_in_verify() {
    let mut f = owned();
    as_app(&f.source, &PLACES[1..4].join(";"));
    f.follow(&["--exit-on-error"]);
    f.target.run("DELETE FROM t WHERE id = 1");
    f.expect(&["verify", "--repair"], 0, &["repaired"]);
    f.expect(&["resync", "t", "--keep", "--yes"], 0, &[]);
    f.settle();
}

#[test]
fn a_copied_schema_runs_its_code_as_the_owner() {
    let mut f = Fixture::with_databases("", "");
    f.source.run(&format!("{APP}; SET LOCAL ROLE app; {TABLE}; {PROBE}; {ROWS}; {}", PLACES[..5].join(";")));
    f.follow(&["--copy-schema", "--exit-on-error"]);
    f.source.script(CHANGES);
    f.settle();
    f.assert_same("SELECT indexdef FROM pg_indexes WHERE schemaname = 'public' ORDER BY 1");
    f.expect(&["schema"], 0, &["No step"]);
}

#[test]
fn a_trigger_cannot_leave_a_search_path_for_pgbraids_next_statement() {
    let mut f = owned();
    as_app(
        &f.target,
        "CREATE FUNCTION equal(text, text) RETURNS bool LANGUAGE sql AS 'SELECT public.probe(length($1)) > 0';
         CREATE OPERATOR = (function = equal, leftarg = text, rightarg = text);
         CREATE FUNCTION fire() RETURNS trigger LANGUAGE plpgsql AS 'BEGIN SET search_path = public, pg_catalog; RETURN NEW; END';
         CREATE TRIGGER fire BEFORE INSERT OR UPDATE ON t FOR EACH ROW EXECUTE FUNCTION fire();
         ALTER TABLE t ENABLE ALWAYS TRIGGER fire",
    );
    f.follow(&["--exit-on-error"]);
    f.source.script(CHANGES);
    f.settle();
}

#[test]
fn a_role_that_cannot_act_as_the_owner_is_told_the_grant() {
    let f = as_agent(owned());
    f.source.run("GRANT SELECT ON t TO agent");
    f.target.run("GRANT ALL ON t TO agent");
    f.catch_up(&[]);
    as_app(&f.target, PLACES[0]);
    f.source.script(CHANGES);
    let refusal = f.expect(&["run", "--exit-on-error"], 1, &["t_v_check", "--trust-table-owners"]);
    f.target.script(&suggested_sql(&refusal));
    f.catch_up(&[]);
    f.assert_equal(&[]);
}

#[test]
fn a_view_in_the_place_of_the_state_is_never_read() {
    let f = owned();
    f.target.run("CREATE SCHEMA pgbraid AUTHORIZATION app");
    as_app(&f.target, "CREATE VIEW pgbraid.version AS SELECT probe(2) AS version");
    for command in [&["status"][..], &["run"], &["wait"], &["drop", "--yes"]] {
        let text = f.expect(command, 1, &["would gain this role's privileges"]);
        assert!(!text.contains("the probe ran"), "{text}");
    }
}

#[test]
fn a_role_that_may_write_all_data_cannot_store_sql_for_pgbraid() {
    let f = owned();
    f.catch_up(&[]);
    f.target.run("CREATE ROLE loader IN ROLE pg_write_all_data");
    for sql in [
        "INSERT INTO pgbraid.schema_step VALUES ('sub', 1, 'rest', 'x', 'ALTER ROLE loader SUPERUSER', '', false)",
        "UPDATE pgbraid.member SET resync = 'replace'",
        "UPDATE pgbraid.subscription SET own_publication = true",
        r#"UPDATE pgbraid.status SET report = '{"command": ["drop", "--yes"]}'"#,
    ] {
        let refusal = f.target.attempt(&format!("SET LOCAL ROLE loader; {sql}")).unwrap_err();
        assert!(refusal.0.contains("only the owner"), "{refusal}");
    }
}

#[test]
fn the_state_ignores_default_privileges() {
    let mut f = owned();
    f.target.run(
        "ALTER TABLE t ADD CHECK (id < 9);
         ALTER DEFAULT PRIVILEGES GRANT ALL ON SCHEMAS TO app; ALTER DEFAULT PRIVILEGES GRANT ALL ON TABLES TO app, PUBLIC",
    );
    f.follow(&[]);
    f.source.run("INSERT INTO t VALUES (9, 424242)");
    f.await_blocked("424242");
    let open = "pg_class WHERE relnamespace = 'pgbraid'::regnamespace AND relkind = 'r'
                AND has_table_privilege('app', oid, 'SELECT, INSERT, UPDATE, DELETE, TRIGGER')";
    assert_eq!(f.target.count(open), 0);
    assert!(!f.target.holds("SELECT has_schema_privilege('app', 'pgbraid', 'CREATE')"));
}

#[test]
fn a_default_cannot_take_numbers_from_a_sequence_that_the_owner_may_not_use() {
    let f = owned();
    f.target.run("CREATE SEQUENCE invoice");
    as_app(&f.target, "ALTER TABLE t ADD own int8 DEFAULT nextval('invoice')");
    f.expect(&["run", "--exit-on-error"], 1, &["permission denied for sequence"]);
    f.target.run("GRANT USAGE ON invoice TO app");
    f.catch_up(&[]);
    assert_eq!(f.target.count("t WHERE own <= 5"), 5);
}

#[test]
fn a_trigger_cannot_put_its_own_table_in_the_place_of_the_staged_rows() {
    let f = owned();
    as_app(
        &f.target,
        "CREATE FUNCTION plant() RETURNS trigger LANGUAGE plpgsql AS $$ BEGIN
             CREATE TEMP TABLE IF NOT EXISTS pgbraid_staged (v text[] CHECK (public.probe(cardinality(v)) > 0));
             RETURN NULL; END $$;
         CREATE TRIGGER plant AFTER TRUNCATE ON t EXECUTE FUNCTION plant(); ALTER TABLE t ENABLE ALWAYS TRIGGER plant",
    );
    f.catch_up(&[]);
    f.expect(&["resync", "t", "--yes"], 0, &[]);
    f.catch_up(&[]);
    assert_rows_equal(&f);
}

#[test]
fn forced_row_security_on_a_table_with_code_is_named_before_anything_is_made() {
    let f = owned();
    as_app(&f.target, &format!("{}, ENABLE ROW LEVEL SECURITY, FORCE ROW LEVEL SECURITY", PLACES[0]));
    f.expect(&["check"], 3, &["FORCE ROW LEVEL SECURITY", "--trust-table-owners"]);
}

#[test]
fn a_role_that_is_granted_the_state_sees_values_only_if_it_may_read_the_tables() {
    let mut f = owned();
    f.target.run("ALTER TABLE t ADD CHECK (id < 9); CREATE ROLE monitor LOGIN; CREATE ROLE auditor; GRANT SELECT ON t TO auditor");
    f.follow(&[]);
    f.target.run("GRANT USAGE ON SCHEMA pgbraid TO monitor, auditor; GRANT SELECT ON ALL TABLES IN SCHEMA pgbraid TO monitor, auditor");
    f.source.run("INSERT INTO t VALUES (9, 424242)");
    f.await_blocked("424242");
    let readers = |table: &str, column: &str| {
        f.target.rows(&format!(
            "SELECT role FROM unnest('{{auditor,monitor}}'::name[]) role WHERE has_column_privilege(role, 'pgbraid.{table}', '{column}', 'SELECT')"
        ))
    };
    for (table, column) in
        [("blocked", "error"), ("conflict", "key"), ("conflict", "lost"), ("conflict", "kept")]
    {
        assert_eq!(readers(table, column), ["auditor"]);
    }
    assert_eq!(readers("conflict", "relation"), ["auditor", "monitor"]);
    let target = format!("--target={} options=-crole=monitor", f.target.conninfo());
    let status = f.command(&["status"]).arg(target).output().unwrap();
    let status = String::from_utf8_lossy(&status.stdout) + String::from_utf8_lossy(&status.stderr);
    assert!(status.contains("may quote row values") && !status.contains("424242"), "{status}");

    f.target.run(
        "GRANT SELECT ON pgbraid.blocked TO auditor WITH GRANT OPTION;
         SET ROLE auditor; GRANT SELECT ON pgbraid.blocked TO monitor; RESET ROLE",
    );
    f.target.until("SELECT NOT has_column_privilege('monitor', 'pgbraid.blocked', 'error', 'SELECT')");
    assert_eq!(readers("blocked", "error"), ["auditor"]);

    f.target.run("ALTER TABLE t ENABLE ROW LEVEL SECURITY");
    f.target.until("SELECT NOT has_column_privilege('auditor', 'pgbraid.blocked', 'error', 'SELECT')");
}

#[test]
fn a_role_that_may_only_update_the_state_cannot_store_a_row_filter() {
    let f = owned();
    f.catch_up(&[]);
    f.target.run("GRANT USAGE ON SCHEMA pgbraid TO app; GRANT UPDATE ON pgbraid.member TO app");
    as_app(&f.target, "UPDATE pgbraid.member SET filter = 'public.probe(1) > 0'");
    assert_eq!(f.target.rows("SELECT DISTINCT filter FROM pgbraid.member"), ["false"]);
}
