//! Running without a superuser.

use crate::support::{Db, Fixture, suggested_sql};

const SCHEMA: &str = "CREATE TABLE t (id int GENERATED ALWAYS AS IDENTITY PRIMARY KEY, v text)";
const PASSWORD: &str = "agent-s3cret";
const WRITE: &str = "GRANT SELECT, INSERT, UPDATE, DELETE, TRUNCATE ON ALL TABLES IN SCHEMA public TO agent";

/// pgbraid connects as `agent`, which on the source may replicate and on the target may create a schema.
pub fn as_agent(mut f: Fixture) -> Fixture {
    f.source.run(&format!("CREATE ROLE agent LOGIN REPLICATION PASSWORD '{PASSWORD}'"));
    f.target.run(&format!("CREATE ROLE agent LOGIN PASSWORD '{PASSWORD}'"));
    allow_create(&f.target);
    f.subscriber.source = f.source.login_as("agent", PASSWORD);
    f.subscriber.target = f.target.login_as("agent", PASSWORD);
    f
}

fn allow_create(db: &Db) {
    db.run(&format!("GRANT CREATE ON DATABASE {} TO agent", db.name));
}

/// The smallest grants for following an existing publication into another role's tables.
fn with_least_grants(schema: &str) -> Fixture {
    let f = as_agent(Fixture::new(schema));
    f.source.run("GRANT SELECT ON ALL TABLES IN SCHEMA public TO agent");
    f.target.run(WRITE);
    f
}

#[test]
fn the_least_grants_serve_every_command() {
    let mut f = with_least_grants(SCHEMA);
    f.source.run("INSERT INTO t (v) VALUES ('copied')");
    f.follow(&["--exit-on-error"]);
    f.source.script(
        "TRUNCATE t RESTART IDENTITY; INSERT INTO t (v) SELECT generate_series(1, 500);
         UPDATE t SET v = 'new' WHERE id < 50; DELETE FROM t WHERE id > 400;",
    );
    f.settle();
    f.kill();
    f.start(&["--exit-on-error"]);
    f.target.run("DELETE FROM t WHERE id = 1");
    f.expect(&["resync", "t", "--yes"], 0, &[]);
    f.settle();
    f.stop();
    f.expect(&["drop", "--yes"], 0, &[]);
    assert!(f.slots().is_empty());
}

#[test]
fn a_schema_made_by_an_administrator_takes_the_place_of_create_on_the_database() {
    let f = with_least_grants(SCHEMA);
    f.source.run("INSERT INTO t DEFAULT VALUES");
    f.target.run(&format!("REVOKE CREATE ON DATABASE {} FROM agent", f.target.name));
    f.expect(&["run"], 1, &["cannot create the schema pgbraid", "CREATE"]);
    f.target.run("CREATE SCHEMA pgbraid AUTHORIZATION agent");
    f.catch_up(&[]);
    f.assert_equal(&[]);
}

#[test]
fn the_owner_of_the_tables_can_publish_them_and_copy_their_schema() {
    let f = as_agent(Fixture::with_databases("", ""));
    f.source.run(&format!("{SCHEMA}; INSERT INTO t DEFAULT VALUES; GRANT SELECT ON t TO agent"));
    f.target.run("GRANT CREATE ON SCHEMA public TO agent");
    f.expect(&["run", "--copy-schema"], 1, &["cannot create a publication"]);
    allow_create(&f.source);
    f.expect(&["run", "--copy-schema"], 1, &["must own the tables"]);
    f.source.run("ALTER TABLE t OWNER TO agent");
    f.catch_up(&["--copy-schema"]);
    f.assert_equal(&[]);
}

#[test]
fn each_missing_grant_is_named() {
    let f = with_least_grants(SCHEMA);
    f.source
        .run("INSERT INTO t DEFAULT VALUES; ALTER ROLE agent NOREPLICATION; REVOKE SELECT ON t FROM agent");
    f.expect(&["run"], 1, &[if f.source.version() >= 16 { "REPLICATION" } else { "replication role" }]);
    f.source.run("ALTER ROLE agent REPLICATION");
    f.expect(&["run", "--exit-on-error"], 1, &["lacks SELECT on the source"]);
    f.source.run("GRANT SELECT ON t TO agent");
    f.catch_up(&[]);
    f.target.run("REVOKE DELETE ON t FROM agent");
    f.source.run("DELETE FROM t");
    f.expect(&["run", "--exit-on-error"], 1, &["permission denied", "The role needs"]);
}

#[test]
fn foreign_keys_and_triggers_need_the_replica_role() {
    let f = with_least_grants(&format!(
        "{SCHEMA}; CREATE TABLE child (id int PRIMARY KEY REFERENCES t ON DELETE CASCADE)"
    ));
    f.source.run("INSERT INTO t (v) VALUES ('a'), ('b'); INSERT INTO child VALUES (1), (2)");
    let refusal =
        f.expect(&["run"], 1, &["child_id_fkey", "GRANT SET ON PARAMETER session_replication_role"]);
    if f.target.version() >= 15 {
        f.target.script(&suggested_sql(&refusal));
    } else {
        f.target.run("ALTER ROLE agent SET session_replication_role = replica");
    }
    f.catch_up(&[]);
    f.source.run("DELETE FROM t WHERE id = 1");
    f.catch_up(&[]);
    f.assert_equal(&[]);
    assert_eq!(f.target.count("pgbraid.conflict"), 0);
}

#[test]
fn a_deferrable_key_can_shift_without_the_replica_role() {
    let f = with_least_grants("CREATE TABLE t (id int PRIMARY KEY, place int UNIQUE DEFERRABLE)");
    f.source.run("INSERT INTO t SELECT i, i FROM generate_series(1, 2000) i");
    f.catch_up(&[]);
    f.source.run("UPDATE t SET place = place + 1");
    f.catch_up(&["--memory=1MB"]);
    f.assert_equal(&[]);
}

#[test]
fn row_security_hides_no_row_in_silence() {
    let f = with_least_grants(SCHEMA);
    let policy = "ALTER TABLE t ENABLE ROW LEVEL SECURITY; CREATE POLICY few ON t USING (id = 1)";
    f.source.run(&format!("INSERT INTO t (v) VALUES ('a'), ('b'); {policy}"));
    f.expect(&["run", "--exit-on-error"], 1, &["row-level security"]);
    f.source.run("ALTER ROLE agent BYPASSRLS");
    f.catch_up(&[]);
    f.target.run(policy);
    f.source.run("DELETE FROM t WHERE id = 2");
    f.expect(&["run", "--exit-on-error"], 1, &["row-level security", "BYPASSRLS"]);
    f.target.run("ALTER ROLE agent BYPASSRLS");
    f.catch_up(&[]);
    f.assert_equal(&[]);
}

#[test]
fn an_origin_that_the_role_may_not_read_needs_start_lsn() {
    let f = with_least_grants(SCHEMA);
    f.target.run(&format!(
        "CREATE SUBSCRIPTION old CONNECTION '{}' PUBLICATION pub WITH (enabled = false, copy_data = false)",
        f.source.conninfo()
    ));
    f.source.run("INSERT INTO t DEFAULT VALUES");
    f.expect(&["run", "--slot=old", "--no-copy"], 1, &["cannot tell how far", "--start-lsn"]);
    let lsn: String = f.source.value("SELECT confirmed_flush_lsn FROM pg_replication_slots");
    f.catch_up(&["--slot=old", "--no-copy", "--start-lsn", &lsn]);
    f.assert_equal(&[]);
}
