//! `pgbraid clone` moves a whole database into a server that has nothing of it.

use crate::follow_schema::assert_alike;
use crate::operate::status;
use crate::support::{Db, Fixture, assert_says, suggested_sql};

/// A source `shop` with this script run in it.
#[track_caller]
pub fn uncloned(options: &str, script: &str) -> Fixture {
    let f = Fixture::without_target("shop", options);
    f.source.script(script);
    f
}

fn admin(f: &Fixture) -> Db {
    f.target_server().admin().into()
}

const ROLES: &str = "
    SELECT rolname, rolsuper, rolinherit, rolcreatedb, rolcanlogin, rolbypassrls, rolconnlimit, rolvaliduntil, rolpassword,
           shobj_description(oid, 'pg_authid'), ARRAY(SELECT roleid::regrole::text FROM pg_auth_members WHERE member = a.oid ORDER BY 1)
    FROM pg_authid a WHERE oid >= 16384 AND rolname <> 'stranger' ORDER BY 1";
const DATABASE: &str = "
    SELECT datdba::regrole, encoding, datcollate, datconnlimit, ARRAY(SELECT unnest(datacl)::text ORDER BY 1), shobj_description(oid, 'pg_database'),
           ARRAY(SELECT (setrole::regrole, setdatabase = 0, setconfig)::text FROM pg_db_role_setting ORDER BY 1) FROM pg_database WHERE datname = 'shop'";

#[test]
fn the_database_its_roles_and_all_objects_arrive_and_the_same_command_resumes() {
    let mut f = uncloned("TEMPLATE template0 ENCODING 'LATIN1'", include_str!("clone.sql"));
    f.expect(&["check", "--clone", "--reverse"], 0, &[]);
    assert_eq!(
        admin(&f).count("pg_roles WHERE oid >= 16384")
            + admin(&f).count("pg_database WHERE datname ~ 'shop|pgbraid'"),
        0
    );
    f.start_clone(&[]);
    f.wait();
    assert_says(&f.log(), &["the database does not use: \"stranger\""]);
    assert!(!f.log().contains("SCRAM") && !f.log().contains("left out"), "{}", f.log());
    f.kill();
    f.source.run("SET LOCAL ROLE \"Shop\"; ALTER TABLE app.visit ADD at timestamptz DEFAULT now(); UPDATE app.visit SET page = '/paid'");
    f.start_clone(&[]);
    f.wait();
    f.assert_same("SELECT * FROM app.tally, app.summary");
    let later = "ALTER ROLE analyst PASSWORD 'rotated'; REVOKE staff FROM analyst; ALTER ROLE clerk IN DATABASE shop RESET work_mem";
    f.source.run(later);
    let warnings = [
        r#""analyst" may have another password; is also a member of "staff""#,
        "has these: setting work_mem",
    ];
    f.expect(&["cutover", "--dry-run"], 0, &warnings);
    let hash: String = f.source.value("SELECT rolpassword FROM pg_authid WHERE rolname = 'analyst'");
    f.target.run(&later.replace("rotated", &hash));
    assert!(!f.expect(&["cutover", "--yes"], 0, &[]).contains("warning"));
    f.await_exit(0, &["is cut over"]);
    assert_alike(&f);
    for query in [
        ROLES,
        DATABASE,
        "TABLE app.session",
        "SELECT oid, lo_get(oid), lomowner::regrole FROM pg_largeobject_metadata",
    ] {
        f.assert_same(query);
    }
    assert_eq!(f.source.count("pg_class WHERE relreplident = 'f'"), 0);
    Db::from(f.target.login_as("clerk", "clerk-s3cret")).run("SELECT email FROM app.customer");
}

#[test]
fn a_role_or_a_database_that_the_target_has_is_reported_and_left_as_it_is() {
    let mut f = uncloned(
        "",
        "CREATE ROLE app LOGIN PASSWORD 'old'; ALTER ROLE app SET work_mem = '9MB'; CREATE ROLE boss SUPERUSER IN ROLE app;
         ALTER DATABASE shop SET work_mem = '8MB'; CREATE TABLE t (id int); ALTER TABLE t OWNER TO app;",
    );
    admin(&f)
        .script("CREATE ROLE app CREATEDB PASSWORD 'new'; CREATE DATABASE shop; CREATE TABLE payroll ();");
    let before = [ROLES, DATABASE].map(|query| f.target.rows(query));
    f.start_clone(&[]);
    f.wait();
    assert_says(
        &f.log(),
        &[
            r#""app" lacks LOGIN; also has CREATEDB; differs in the setting work_mem"#,
            "setting work_mem of the database is missing",
            r#"ALTER ROLE "boss" SUPERUSER;"#,
        ],
    );
    assert!(!f.target.holds("SELECT rolsuper FROM pg_roles WHERE rolname = 'boss'"));
    admin(&f).run("DROP ROLE boss; DROP TABLE payroll");
    assert_eq!([ROLES, DATABASE].map(|query| f.target.rows(query)), before);
    f.target.script(&suggested_sql(&f.expect(
        &["cutover", "--yes"],
        1,
        &["work_mem", r#""boss" is missing"#],
    )));
    f.expect(&["cutover", "--yes"], 0, &[]);
}

#[test]
fn an_admin_who_is_no_superuser_clones_with_drift_detection_alone() {
    let admin_role = "CREATE ROLE admin LOGIN REPLICATION CREATEROLE PASSWORD 'admin-s3cret'";
    let mut f = uncloned("", &format!(
        "{admin_role}; CREATE ROLE app LOGIN PASSWORD 'app-s3cret' ROLE admin; ALTER ROLE app SET app.key = 'hunter2'; ALTER DATABASE shop OWNER TO app; ALTER DATABASE shop SET work_mem = '8MB';
         GRANT CREATE ON SCHEMA public TO app; SET ROLE app; CREATE EXTENSION citext; CREATE TABLE log (n serial, s citext); INSERT INTO log DEFAULT VALUES;"
    ));
    admin(&f).run(admin_role);
    f.subscriber.source = f.source.login_as("admin", "admin-s3cret");
    f.subscriber.target = f.target.login_as("admin", "admin-s3cret");
    admin(&f).run(&suggested_sql(&f.expect(&["clone"], 1, &["may not create it"])));
    f.expect(&["check", "--clone", "--reverse"], 0, &[]);
    f.start_clone(&[]);
    f.wait();
    assert!(!f.log().contains("hunter2"));
    assert_says(
        &f.log(),
        &["detected, but not replicated", "generate follow-schema", r#"may have no password: "app""#],
    );
    assert_eq!(status(&f)["follows_schema"], false);
    f.source.run("ALTER ROLE app RESET app.key; UPDATE log SET s = 'new'");
    f.expect(&["cutover", "--yes"], 0, &[]);
    f.assert_equal(&[]);
    f.assert_same(DATABASE);
}

#[test]
fn the_remedies_for_a_role_without_privileges_let_the_application_log_in() {
    let role = "CREATE ROLE braid LOGIN REPLICATION CREATEDB PASSWORD 'braid-s3cret'";
    let mut f = uncloned("", &format!(
        "{role}; CREATE ROLE app LOGIN ROLE braid; ALTER DATABASE shop OWNER TO app; GRANT CREATE ON SCHEMA public TO app;
         SET ROLE app; CREATE TABLE item (id int PRIMARY KEY); RESET ROLE;"
    ));
    admin(&f).run(role);
    let generate = std::process::Command::new(&f.subscriber.program)
        .args(["generate", "follow-schema", "--role=braid"])
        .output();
    f.source.script(&String::from_utf8(generate.unwrap().stdout).unwrap());
    f.subscriber.source = f.source.login_as("braid", "braid-s3cret");
    f.subscriber.target = f.target.login_as("braid", "braid-s3cret");
    let check = ["check", "--clone", "--reverse"];
    let sql = suggested_sql(&f.expect(&check, 3, &["pgbraid clone needs role \"app\"", "\\password"]));
    sql.lines().filter(|line| line.contains("\"app\"")).for_each(|line| admin(&f).run(line));
    assert!(admin(&f).holds("SELECT rolcanlogin FROM pg_roles WHERE rolname = 'app'"));
    f.expect(&check, 0, &["after pgbraid clone has created the new database"]);

    admin(&f).run("ALTER ROLE app NOLOGIN");
    f.start_clone(&[]);
    f.wait();
    f.expect(&["cutover", "--dry-run"], 0, &[r#"ALTER ROLE "app" LOGIN;"#]);
}

/// As the services' docs describe it: the admin is no superuser, and a member of a role that reads and writes all data.
#[test]
fn the_admin_of_a_managed_service_gets_its_remedies_and_clones_and_cuts_over() {
    let mut f = uncloned("", "");
    let roles = "CREATE ROLE rds_replication; CREATE ROLE rds_superuser IN ROLE pg_monitor, pg_signal_backend, pg_read_all_data, pg_write_all_data;
                 CREATE ROLE master LOGIN CREATEDB CREATEROLE PASSWORD 'master-s3cret' IN ROLE rds_superuser";
    [&f.source, &admin(&f)].iter().for_each(|db| db.run(roles));
    f.source.run("ALTER DATABASE shop OWNER TO master; GRANT CREATE ON SCHEMA public TO master");
    f.subscriber.source = f.source.login_as("master", "master-s3cret");
    f.subscriber.target = f.target.login_as("master", "master-s3cret");
    let application = Db::from(f.subscriber.source.clone());
    application.run("CREATE TABLE item (id serial PRIMARY KEY, note text); INSERT INTO item DEFAULT VALUES");
    let remedies = [
        r#"GRANT rds_replication TO "master";"#,
        "Set max_slot_wal_keep_size to '50GB' in its parameter group.",
    ];
    assert!(!f.expect(&["check", "--clone"], 3, &remedies).contains("ALTER SYSTEM"));
    for (role, service, place) in [
        ("cloudsqlsuperuser", "Cloud SQL", "database flags"),
        ("azure_pg_admin", "Azure", "server parameters"),
        ("supabase_privileged_role", "Supabase", "Supabase CLI"),
        ("neon_superuser", "Neon", "project's settings"),
    ] {
        f.source.run(&format!("ALTER ROLE rds_superuser RENAME TO {role}"));
        let remedies = [service, place, r#"ALTER ROLE "master" REPLICATION;"#];
        assert!(!f.expect(&["check", "--clone"], 3, &remedies).contains("ALTER SYSTEM"));
        f.source.run(&format!("ALTER ROLE {role} RENAME TO rds_superuser"));
    }
    // On the service, membership in that role has this effect. Its right to install event triggers cannot be imitated.
    f.source.run("ALTER ROLE master REPLICATION");
    f.start_clone(&["--no-follow-schema"]);
    f.wait();
    application.run("INSERT INTO item DEFAULT VALUES");
    f.expect(&["cutover", "--yes"], 0, &[]);
    f.assert_equal(&[]);
    assert_eq!(Db::from(f.subscriber.target.clone()).rows("SELECT nextval('item_id_seq')"), ["3"]);
}

#[test]
fn what_would_stop_the_copy_is_found_before_anything_is_made() {
    let f = uncloned(
        "",
        "CREATE EXTENSION pg_buffercache; UPDATE pg_extension SET extname = 'elsewhere' WHERE extname = 'pg_buffercache';
         CREATE FUNCTION digits(text) RETURNS text IMMUTABLE RETURN $1;
         CREATE FUNCTION is_phone(text) RETURNS bool IMMUTABLE LANGUAGE plpgsql AS 'BEGIN RETURN digits($1) = $1; END';
         CREATE COLLATION pg_catalog.rare (LOCALE = 'C'); CREATE TABLE t (phone text COLLATE rare CHECK (is_phone(phone))); INSERT INTO t VALUES ('1');",
    );
    let port = format!("Here, the target is on 127.0.0.1, port {}", f.target_server().port());
    let faults = [
        "does not have extension elsewhere",
        r#"public.is_phone(text) uses "digits""#,
        "lacks collation rare",
        &port,
    ];
    f.expect(&["check", "--clone"], 3, &faults);
    let text = f.expect(&["clone"], 1, &faults);
    assert_eq!(admin(&f).count("pg_database WHERE datname ~ 'shop|pgbraid'"), 0);
    f.source.run(suggested_sql(&text).lines().find(|sql| sql.contains("ALTER FUNCTION")).unwrap());
    f.source.run(
        "DROP EXTENSION elsewhere; ALTER TABLE t ALTER phone TYPE text COLLATE \"C\"; DROP COLLATION rare",
    );
    f.expect(&["clone", "--until-caught-up", "--exit-on-error"], 0, &[]);
    f.assert_equal(&[]);
}

#[test]
fn check_tries_the_schema_on_another_version() {
    let f = uncloned("", "CREATE TABLE t (id int)");
    let is_upgrade = f.source.version() < 15 && f.target.version() >= 15;
    if is_upgrade {
        f.source.run("CREATE TABLE p (b bool DEFAULT pg_is_in_backup())");
    }
    let (status, phrase) =
        if is_upgrade { (3, "For table p, the target says") } else { (0, "found 0 error(s)") };
    f.expect(&["check", "--clone"], status, &[phrase]);
    assert_eq!(admin(&f).count("pg_class WHERE oid >= 16384"), 0);
}

#[test]
fn check_covers_the_way_back_and_another_locale_on_the_first_day() {
    let mut f =
        crate::privileges::as_agent(Fixture::with_databases("", "TEMPLATE template0 LOCALE 'C.UTF-8'"));
    let tables: String =
        (0..30).map(|n| format!("CREATE TABLE t{n} (id int PRIMARY KEY REFERENCES t0);")).collect();
    f.on_both(&format!("{tables} GRANT ALL ON ALL TABLES IN SCHEMA public TO agent"));
    f.publish("FOR ALL TABLES");
    let new = format!("Here, the source is on 127.0.0.1, port {}", f.target_server().port());
    let phrases = [
        "has the locale c.utf8",
        "for the reverse subscription",
        r#"ALTER ROLE "agent" REPLICATION"#,
        &new,
        "must own the tables",
    ];
    let text = f.expect(&["check", "--reverse"], 3, &phrases);
    assert_eq!(
        text.matches("may not set session_replication_role").count(),
        2,
        "once for each side:\n{text}"
    );
}

#[test]
fn the_users_rows_in_an_extensions_table_are_copied_and_its_own_are_not() {
    let mut f = uncloned("", "CREATE TABLE t (id int)");
    if !(f.source.supports("extension_control_path", 18) && f.target.supports("extension_control_path", 18)) {
        return;
    }
    for server in [f.source_server(), f.target_server()] {
        std::fs::create_dir_all(server.folder().join("extension")).unwrap();
        server.install("extension/rates.control", "default_version = '1'").unwrap();
        let script =
            "CREATE TABLE rate (id int PRIMARY KEY, is_stock bool); INSERT INTO rate VALUES (1, true);
                      SELECT pg_extension_config_dump('rate', 'WHERE is_stock IS NULL')";
        server.install("extension/rates--1.sql", script).unwrap();
        server
            .configure("extension_control_path", &format!("$system:{}", server.folder().display()))
            .unwrap();
    }
    f.source.until("SELECT count(*) = 1 FROM pg_available_extensions WHERE name = 'rates'");
    f.source.run("CREATE EXTENSION rates; INSERT INTO rate VALUES (2), (3)");
    f.start_clone(&[]);
    f.wait();
    f.assert_same("TABLE rate ORDER BY 1");
    f.source.run("DELETE FROM rate WHERE id = 2; INSERT INTO rate VALUES (4)");
    f.expect(&["cutover", "--yes"], 0, &[]);
    f.assert_same("TABLE rate ORDER BY 1");
}

#[test]
fn a_copy_of_some_tables_leaves_out_what_depends_on_the_others() {
    let f = Fixture::with_databases("", "");
    f.source.run(&format!(
        "CREATE TABLE other (id serial PRIMARY KEY); CREATE TABLE more (id serial); CREATE UNLOGGED TABLE cache ();
         CREATE TABLE t (id int PRIMARY KEY DEFAULT nextval('other_id_seq') REFERENCES other); ALTER DATABASE {} SET work_mem = '8MB';
         CREATE VIEW joined AS SELECT id FROM t JOIN other USING (id); CREATE VIEW above AS TABLE joined; COMMENT ON VIEW above IS 'noted';
         CREATE FUNCTION of_row(other) RETURNS int RETURN 1; CREATE VIEW kept AS TABLE t",
        f.source.name
    ));
    f.catch_up(&["--copy-schema", "--table=t"]);
    assert_eq!(
        f.target.rows("SELECT relname FROM pg_class WHERE relnamespace = 2200 ORDER BY 1"),
        ["kept", "other_id_seq", "t", "t_pkey"]
    );
    assert_eq!(status(&f)["left_out"], serde_json::json!([]));
    f.expect(&["verify", "--schema"], 0, &[]);
}

#[test]
fn check_keeps_the_default_for_tables_without_a_key_when_the_target_is_out_of_reach() {
    let f = uncloned("", "CREATE TABLE log (line text)");
    let wrong = format!("--target={} user=absent", f.target.conninfo());
    let report = f.expect(&["check", "--clone", &wrong], 3, &["cannot connect to the target"]);
    assert!(!report.contains("no usable replica identity"), "{report}");
}
