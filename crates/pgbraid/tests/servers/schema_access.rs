//! A copied schema never gives anyone more access than the source does.

use crate::privileges::as_agent;
use pgbraid_sandbox::Daemon;

use crate::support::{Db, Fixture, assert_says, hints, suggested_sql};

const SCHEMA: &str = "
    CREATE ROLE reader; CREATE ROLE staff; CREATE ROLE keeper LOGIN IN ROLE staff; GRANT staff TO reader;
    CREATE TABLE t (id int PRIMARY KEY); INSERT INTO t VALUES (1), (2); ALTER TABLE t OWNER TO keeper;
    GRANT SELECT ON t TO reader; ALTER TABLE t ENABLE ROW LEVEL SECURITY;
    CREATE POLICY open ON t USING (true); CREATE POLICY hide ON t AS RESTRICTIVE TO staff USING (id <> 1);
    CREATE FUNCTION who() RETURNS name SECURITY DEFINER RETURN current_user;
    ALTER FUNCTION who OWNER TO keeper; REVOKE ALL ON FUNCTION who FROM PUBLIC; GRANT ALL ON FUNCTION who TO keeper";

/// From PostgreSQL 17 on, an owner's privileges include `m`, for `MAINTAIN`.
const ACCESS: &str = "
    SELECT concat(relname, relowner::regrole, replace(relacl::text, 'tm/', 't/')) FROM pg_class WHERE relnamespace = 'public'::regnamespace
    UNION ALL SELECT concat(proname, proowner::regrole, proacl) FROM pg_proc WHERE pronamespace = 'public'::regnamespace
    UNION ALL SELECT concat(roleid::regrole, member::regrole) FROM pg_auth_members
    WHERE roleid >= 16384 AND member::regrole::text IN ('reader', 'keeper')
    ORDER BY 1";

fn with_source(schema: &str) -> Fixture {
    let mut f = Fixture::with_databases("", "");
    f.source.run(schema);
    f.publish("FOR TABLE t");
    f.flags.push("--copy-schema".into());
    f
}

fn seen_by_reader(db: &Db) -> Vec<String> {
    db.attempt("SET LOCAL ROLE reader; TABLE t").unwrap_or_default()
}

#[test]
fn missing_roles_are_created_without_login_and_with_their_memberships() {
    let f = with_source(SCHEMA);
    f.target.run("CREATE ROLE reader");
    f.expect(&["run", "--until-caught-up"], 0, &["created role", "\"keeper\"", "NOLOGIN"]);
    f.assert_same(ACCESS);
    assert_eq!(seen_by_reader(&f.target), ["2"]);
    assert_eq!(
        f.target.rows("SELECT who(), rolcanlogin FROM pg_roles WHERE rolname = 'keeper'"),
        ["keeper|f"]
    );
}

#[test]
fn a_role_that_may_not_create_them_is_given_the_sql_before_anything_is_made() {
    let f = as_agent(with_source(SCHEMA));
    f.source.run("GRANT keeper TO agent");
    f.target.run("GRANT CREATE ON SCHEMA public TO agent");
    let findings = f.expect(&["check"], 3, &["needs role", "CREATE ROLE \"keeper\" NOLOGIN"]);
    f.expect(&["run"], 1, &["needs role"]);
    assert!(f.slots().is_empty() && f.target.holds("SELECT to_regclass('t') IS NULL"));
    let roles = suggested_sql(&findings);
    f.target.script(&roles.lines().filter(|line| !line.contains("ALTER SYSTEM")).collect::<String>());
    assert!(f.target.holds("SELECT pg_has_role('keeper', 'staff', 'USAGE')"));
}

#[test]
fn the_targets_default_privileges_add_nothing() {
    let f = with_source(SCHEMA);
    f.target.run(
        "CREATE ROLE analyst; ALTER DEFAULT PRIVILEGES GRANT ALL ON TABLES TO analyst, PUBLIC;
         ALTER DEFAULT PRIVILEGES GRANT ALL ON FUNCTIONS TO analyst",
    );
    f.catch_up(&[]);
    f.assert_same(ACCESS);
}

#[test]
fn a_membership_that_could_take_over_the_target_waits_for_confirmation() {
    let f = with_source(&format!("{SCHEMA}; GRANT pg_execute_server_program TO keeper"));
    let is_member = "SELECT pg_has_role('keeper', 'pg_execute_server_program', 'MEMBER')";
    f.expect(&["run", "--until-caught-up"], 0, &["--confirm --retry"]);
    assert!(!f.target.holds(is_member));
    f.expect(&["schema", "--confirm", "--retry", "--yes"], 0, &["GRANT \"pg_execute_server_program\""]);
    assert!(f.target.holds(is_member));
}

/// The restrictive policy needs a table that is not published, and so is not copied.
fn without_its_policy() -> Fixture {
    let f = with_source(&format!(
        "{SCHEMA}; CREATE TABLE hidden (id int); GRANT SELECT ON hidden TO reader;
         ALTER POLICY hide ON t USING (id NOT IN (TABLE hidden))"
    ));
    f.expect(&["run", "--until-caught-up"], 0, &["left out"]);
    f
}

#[test]
fn a_grant_waits_for_the_restrictive_policy_that_was_left_out() {
    let mut f = without_its_policy();
    f.start(&[]);
    assert!(seen_by_reader(&f.target).is_empty());
    let listing =
        hints::pasted(&f.command(&["status"]), &f.expect(&["status"], 0, &["Left out"]), "schema", "");
    assert_says(&Daemon::spawn(listing).unwrap().finish().unwrap().text, &["policy t hide"]);
    f.expect(&["status", "--json"], 0, &[r#""left_out":[{"#, "policy t hide"]);
    f.expect(&["wait"], 0, &["lacks policy t hide"]);
    f.expect(&["schema", "--retry"], 3, &["policy t hide", "\"public.hidden\" does not exist"]);
    f.target.run("CREATE TABLE hidden AS SELECT 1 AS id; GRANT SELECT ON hidden TO reader");
    f.expect(&["schema", "--retry"], 0, &["No step"]);
    assert_eq!(seen_by_reader(&f.target), ["2"]);
    f.expect(&["status", "--json"], 0, &[r#""left_out":[]"#]);
}

#[test]
fn giving_up_a_restrictive_policy_takes_consent() {
    let f = without_its_policy();
    let id: String = f.target.value("SELECT id FROM pgbraid.schema_step WHERE object = 'policy t hide'");
    f.expect(&["schema", "--skip=9999"], 1, &["no step 9999"]);
    f.expect(&["schema", "--skip", &id], 2, &["may widen access"]);
    f.expect(&["schema", "--skip", &id, "--retry", "--yes"], 0, &["No step"]);
    assert_eq!(seen_by_reader(&f.target).len(), 2);
}

#[test]
fn an_existing_login_does_not_get_to_read_the_whole_cluster_through_a_new_role() {
    let f = with_source(&format!("{SCHEMA}; GRANT pg_read_all_data TO staff"));
    f.target.run("CREATE ROLE reader");
    f.expect(&["run", "--until-caught-up"], 0, &["left out membership of staff in pg_read_all_data"]);
    assert!(!f.target.holds("SELECT pg_has_role('reader', 'pg_read_all_data', 'MEMBER')"));
}

#[test]
fn a_function_waits_for_confirmation_if_its_owner_is_a_superuser_only_on_the_target() {
    let f = with_source(SCHEMA);
    f.target.run("CREATE ROLE keeper SUPERUSER");
    f.expect(&["run", "--until-caught-up"], 0, &["left out function who()", "more privileges on the target"]);
    assert!(f.target.holds("SELECT to_regproc('who') IS NULL"));
    f.expect(&["schema", "--confirm", "--retry", "--yes"], 0, &["No step"]);
    assert_eq!(f.target.rows("SELECT who()"), ["keeper"]);
}

#[test]
fn check_names_the_grant_that_giving_tables_to_their_owner_needs() {
    let f = as_agent(with_source(SCHEMA));
    f.source.run("GRANT keeper TO agent; ALTER ROLE agent BYPASSRLS");
    f.target.run("ALTER ROLE agent CREATEROLE BYPASSRLS; REVOKE CREATE ON SCHEMA public FROM PUBLIC; GRANT CREATE ON SCHEMA public TO agent");
    let findings = suggested_sql(&f.expect(&["check"], 3, &["to their owners"]));
    f.target.script(findings.lines().find(|line| line.contains("WITH GRANT OPTION")).unwrap());
    f.catch_up(&[]);
    assert!(f.target.holds("SELECT relowner = 'keeper'::regrole FROM pg_class WHERE oid = 't'::regclass"));
}
