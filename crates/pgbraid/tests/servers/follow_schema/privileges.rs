//! Nobody gains a privilege, and the daemon needs no superuser.

use std::process::Command;

use super::*;
use crate::privileges::as_agent;
use crate::support::assert_says;

fn login(db: &Db, role: &str) -> Db {
    db.run(&format!("CREATE ROLE {role} LOGIN PASSWORD 'app-s3cret'"));
    db.login_as(role, "app-s3cret").into()
}

#[test]
fn a_forged_or_repeated_message_is_never_run() {
    let mut f = following();
    let mallory = login(&f.source, "mallory");
    f.source.run("SELECT pg_create_logical_replication_slot('tap', 'pgoutput')");
    f.source.run("CREATE TABLE once ()");
    f.source.run("DROP TABLE once");
    // The content of a message follows its prefix and its length.
    let genuine: String = f.source.value(
        r"SELECT encode(substr(data, position('pgbraid ddl'::bytea IN data) + 16), 'hex')
          FROM pg_logical_slot_peek_binary_changes('tap', NULL, NULL, 'proto_version', '1', 'publication_names', 'sub', 'messages', 'true')
          WHERE position('CREATE TABLE once'::bytea IN data) > 0",
    );
    for kind in [true, false] {
        mallory.run(&format!(
            r#"SELECT pg_logical_emit_message({kind}, 'pgbraid ddl', content)
               FROM decode('{genuine}', 'hex') genuine, unnest(ARRAY[genuine, 'junk', substr(genuine, 1, 32) || convert_to(
                 jsonb_set(convert_from(substr(genuine, 33), 'UTF8')::jsonb, '{{xid}}', to_jsonb(txid_current()))::text, 'UTF8')]) content"#
        ));
    }
    mallory.run(r#"SET pgbraid.capture = off; SET pgbraid.caller = '{"role": "postgres", "settings": {}}'; CREATE TABLE hers ()"#);
    f.source.run("GRANT SELECT ON ALL TABLES IN SCHEMA pgbraid TO mallory, PUBLIC");
    assert_says(&mallory.attempt("TABLE pgbraid.ddl_key").unwrap_err().0, &["permission denied"]);
    settle(&mut f);
    assert_eq!(f.stop()["ddl_commands"], 3);
}

#[test]
fn a_command_cannot_leave_its_role() {
    let mut f = following();
    let mallory = login(&f.source, "mallory");
    let source_port = f.source_server().port();
    mallory.script(&format!(
        "CREATE FUNCTION escape(n int) RETURNS bool LANGUAGE plpgsql AS $$
         BEGIN
           IF inet_server_port() <> {source_port} THEN RESET ROLE; ALTER ROLE mallory SUPERUSER; END IF;
           RETURN true;
         END $$;
         CREATE TABLE hers (n int); INSERT INTO hers VALUES (1); ALTER TABLE hers ADD CHECK (escape(n));"
    ));
    let (_, error) = f.await_blocked("ADD CHECK");
    assert_says(&error, &["mallory", "security-definer"]);
    assert!(!f.target.holds("SELECT rolsuper FROM pg_roles WHERE rolname = 'mallory'"));
}

#[test]
fn a_role_that_is_a_superuser_only_on_the_target_runs_nothing_there() {
    let mut f = following();
    f.target.run("CREATE ROLE mallory SUPERUSER");
    login(&f.source, "mallory").run("CREATE TABLE hers (n int)");
    f.await_blocked("a superuser only on the target");
    f.target.run("ALTER ROLE mallory NOSUPERUSER");
    settle(&mut f);
}

#[test]
fn after_an_administrator_has_run_the_script_no_superuser_is_needed() {
    let mut f = as_agent(fixture(""));
    let app = login(&f.source, "app");
    f.target.run("CREATE ROLE app");
    f.on_both(&format!("GRANT app TO agent; SET LOCAL ROLE app; {TABLE}"));
    for (verb, status) in [("check", 3), ("run", 1)] {
        f.expect(&[verb], status, &["pgbraid generate follow-schema --role 'agent'"]);
    }
    let mut generate = Command::new(&f.subscriber.program);
    f.source.script(
        &pgbraid_sandbox::run(generate.args(["generate", "follow-schema", "--role", "agent"])).unwrap(),
    );
    f.follow(&[]);
    app.script(&format!(
        "{ROWS}; ALTER TABLE t ADD r float DEFAULT random(); CREATE TABLE log (n serial); INSERT INTO log DEFAULT VALUES;
         UPDATE log SET n = 5; {}; {}; ALTER TABLE big ADD r float DEFAULT random();",
        large_table("big"),
        large_rows("big"),
    ));
    settle(&mut f);
    f.target.until("SELECT is_called FROM log_n_seq");

    pgbraid_sandbox::run(&mut app.client("pg_dump", &[])).unwrap();

    f.source.run("COMMENT ON TABLE t IS 'by a superuser'; GRANT SELECT ON t TO agent");
    settle(&mut f);
    f.source.run("CREATE TABLE theirs ()");
    assert!(!f.await_blocked(r#"cannot act as role "postgres""#).1.contains("GRANT"));
    f.stop();
    f.expect(&["drop", "--yes"], 0, &[]);
    assert_eq!([f.source.count("pg_event_trigger"), f.source.count("pg_publication")], [0, 0]);
}
