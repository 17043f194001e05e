//! The state that a released pgbraid has written is migrated without loss.
//!
//! The folder `1` holds what format 1 stored, as `scripts/dump-state` dumped it. A file's name ends in the database
//! that it came from: `a` is the source and `b` the target. Each test rebuilds the tables and slots around it.

use pgbraid_sandbox::Daemon;

use crate::support::{Db, Fixture};

pub const TABLES: &str =
    "CREATE TABLE item (id serial PRIMARY KEY, note text); CREATE TABLE tag (name text PRIMARY KEY)";
pub const ROWS: &str = "INSERT INTO item (note) VALUES ('one'), ('two'); INSERT INTO tag VALUES ('red')";
const FOLDER: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/servers/migrations/1");
const VERSION: &str = "TABLE pgbraid.version";

/// All that makes up the schema `pgbraid`, apart from the order of columns.
const DEFINITIONS: &str = "
    WITH ours AS (SELECT oid FROM pg_class WHERE relnamespace = 'pgbraid'::regnamespace)
    SELECT concat_ws(' ', attrelid::regclass, attname, format_type(atttypid, atttypmod), attnotnull, pg_get_expr(adbin, adrelid))
    FROM pg_attribute LEFT JOIN pg_attrdef ON (adrelid, adnum) = (attrelid, attnum)
    WHERE attrelid IN (TABLE ours) AND attnum > 0 AND NOT attisdropped
    UNION ALL SELECT conrelid::regclass || pg_get_constraintdef(oid) FROM pg_constraint WHERE conrelid IN (TABLE ours)
    UNION ALL SELECT concat(pg_get_triggerdef(oid), tgenabled) FROM pg_trigger WHERE tgrelid IN (TABLE ours) AND NOT tgisinternal
    UNION ALL SELECT pg_get_functiondef(oid) FROM pg_proc WHERE pronamespace = 'pgbraid'::regnamespace
    ORDER BY 1";

/// The values of a dump's placeholders.
pub struct Dump {
    values: Vec<(String, String)>,
    /// For each database, its placeholder and its cluster's identifier.
    systems: [(String, String); 2],
    /// The dumps were made on timeline 1, and an earlier test may have promoted these servers.
    set_timelines: String,
}

impl Dump {
    /// Every LSN in the dumps is replaced by the end of `a`'s WAL.
    pub fn between(a: &Db, b: &Db) -> Self {
        let sides = [("a", a), ("b", b)];
        let sql = "SELECT relname, oid FROM pg_class WHERE relname IN ('item', 'tag')
                   UNION ALL SELECT 'entry_' || prrelid::regclass, oid FROM pg_publication_rel
                   UNION ALL SELECT 'database', oid FROM pg_database WHERE datname = current_database()";
        let mut values = vec![("{lsn}".into(), a.value("SELECT pg_current_wal_flush_lsn()"))];
        for (side, db) in sides {
            for row in db.rows(sql) {
                let (name, oid) = row.split_once('|').unwrap();
                values.push((format!("{{{side}_{name}}}"), oid.into()));
            }
        }
        let system = "SELECT system_identifier FROM pg_control_system()";
        let timeline = "SELECT format('UPDATE pgbraid.subscription SET source_timeline = %s WHERE source_system = %L;',
                                      ('x' || left(pg_walfile_name(pg_current_wal_lsn()), 8))::bit(32)::int, system_identifier)
                        FROM pg_control_system()";
        let set_timelines = a.value::<String>(timeline) + &b.value::<String>(timeline);
        Self {
            values,
            set_timelines,
            systems: sides.map(|(side, db)| (format!("{{{side}_database}}"), db.value(system))),
        }
    }

    pub fn load(&self, file: &str, into: &Db) {
        let mut script = String::from("SET check_function_bodies = off;\n");
        for line in std::fs::read_to_string(format!("{FOLDER}/{file}.sql")).unwrap().lines() {
            // A line that names a cluster also names one of its databases.
            let system = self.systems.iter().find(|(database, _)| line.contains(database));
            let line = system.map_or(line.into(), |(_, system)| line.replace("{system}", system));
            script += &self.values.iter().fold(line, |line, (name, value)| line.replace(name, value));
            script.push('\n');
        }
        into.script(&script);
        if into.holds("SELECT to_regclass('pgbraid.subscription') IS NOT NULL") {
            into.run(&self.set_timelines);
        }
    }
}

/// The source's tables with their rows, its publication and its slot.
fn with_source(is_two_phase: bool) -> Fixture {
    let mut f = Fixture::with_databases("", "");
    f.source.run(&format!("{TABLES}; {ROWS}"));
    f.publish("FOR TABLE item, tag");
    f.source
        .run(&format!("SELECT pg_create_logical_replication_slot('sub', 'pgoutput', false, {is_two_phase})"));
    f
}

/// The target lacks item 1, which is on record, and has a tag that the source is inserting too.
fn blocked() -> Fixture {
    let f = with_source(false);
    f.target
        .run(&format!("{TABLES}; {ROWS}; DELETE FROM item WHERE id = 1; INSERT INTO tag VALUES ('blue')"));
    Dump::between(&f.source, &f.target).load("blocked.b", &f.target);
    f.source.run("INSERT INTO tag VALUES ('blue')");
    f
}

/// `tag` is copied, `item` is not, and neither has its key or its policies yet.
fn copying() -> Fixture {
    let f = with_source(false);
    f.target.run("CREATE TABLE item (id int NOT NULL, note text); CREATE TABLE tag (name text NOT NULL)");
    f.target.run("INSERT INTO tag VALUES ('red')");
    Dump::between(&f.source, &f.target).load("copying.b", &f.target);
    f.source.run("INSERT INTO tag VALUES ('green'); INSERT INTO item (note) VALUES ('three')");
    f
}

fn fenced() -> Fixture {
    let f = with_source(false);
    f.target.run(&format!("{TABLES}; {ROWS}; ALTER SEQUENCE item_id_seq RESTART"));
    let dump = Dump::between(&f.source, &f.target);
    dump.load("fenced.a", &f.source);
    dump.load("fenced.b", &f.target);
    assert!(f.source.attempt("DELETE FROM tag").is_err());
    f
}

#[test]
fn a_blocked_subscription_keeps_its_error_and_its_records_and_heals() {
    let mut f = blocked();
    f.expect(&["status"], 0, &["tag_pkey"]);
    assert_eq!(f.target.rows(VERSION), ["2"]);
    assert_eq!(f.target.rows("SELECT resolution, key FROM pgbraid.conflict"), ["missing-skipped|(id)=(1)"]);
    f.expect(&["run", "--exit-on-error"], 1, &["tag_pkey"]);
    f.target.run("DELETE FROM tag WHERE name = 'blue'; INSERT INTO item VALUES (1, 'one')");
    f.start(&[]);
    f.settle();
    f.stop();
    f.expect(&["drop", "--yes"], 0, &[]);
    assert!(f.target.holds("SELECT to_regnamespace('pgbraid') IS NULL"));
}

#[test]
fn a_migrated_state_has_the_definitions_of_a_new_one() {
    let f = blocked();
    f.expect(&["status"], 0, &[]);
    let fresh = Db::from(f.target_server().create_database("").unwrap());
    fresh.run(TABLES);
    f.another("fresh", &f.source, &fresh).catch_up(&[]);
    assert_eq!(f.target.rows(DEFINITIONS), fresh.rows(DEFINITIONS));
}

#[test]
fn a_copy_goes_on_and_restricts_rows_before_it_grants_them() {
    let f = copying();
    f.target.run(
        "CREATE SCHEMA watch; CREATE TABLE watch.seen (n serial, tag text);
         CREATE FUNCTION watch.note() RETURNS event_trigger LANGUAGE plpgsql AS $$ BEGIN
             INSERT INTO watch.seen (tag) SELECT tg_tag WHERE current_query() LIKE '%public.item%';
         END $$;
         CREATE EVENT TRIGGER watch ON ddl_command_end EXECUTE FUNCTION watch.note();
         ALTER EVENT TRIGGER watch ENABLE ALWAYS",
    );
    f.catch_up(&["--copy-schema"]);
    f.assert_equal(&[]);
    f.assert_same("SELECT indexdef FROM pg_indexes WHERE schemaname = 'public' ORDER BY 1");
    assert_eq!(f.target.count("pg_policy"), 2);
    assert_eq!(f.target.rows("SELECT tag FROM watch.seen ORDER BY n DESC LIMIT 1"), ["GRANT"]);
}

#[test]
fn steps_that_another_role_could_have_written_wait_for_confirmation() {
    let mut f = copying();
    f.target.run("CREATE ROLE loader IN ROLE pg_write_all_data");
    f.start(&["--copy-schema"]);
    f.await_blocked("--confirm");
    assert_eq!(f.target.count("pg_indexes WHERE schemaname = 'public'"), 0);
    f.expect(&["schema", "--confirm"], 2, &["ADD CONSTRAINT item_pkey", "--yes"]);
    f.expect(&["schema", "--confirm", "--yes"], 0, &[]);
    f.settle();
    assert_eq!(f.target.count("pg_indexes WHERE schemaname = 'public'"), 2);
}

#[test]
fn a_prepared_transaction_is_committed() {
    let f = with_source(true);
    if !f.source.supports("two-phase decoding", 15) {
        return;
    }
    f.source.run("BEGIN; INSERT INTO item (note) VALUES ('three'); PREPARE TRANSACTION 'order'");
    let xid: String = f.source.value("SELECT transaction FROM pg_prepared_xacts");
    f.target.run(&format!("{TABLES}; {ROWS}"));
    let mut dump = Dump::between(&f.source, &f.target);
    dump.values.push(("{xid}".into(), xid.clone()));
    dump.load("prepared.b", &f.target);
    let gid: String = f.target.value("SELECT target_gid FROM pgbraid.prepared");
    f.target.run(&format!(
        "BEGIN; INSERT INTO item VALUES (3, 'three'); INSERT INTO pgbraid.witness VALUES ('sub', {xid});
         PREPARE TRANSACTION '{gid}'"
    ));
    let prepared = f.target.rows("SELECT transaction FROM pg_prepared_xacts");
    f.catch_up(&["--two-phase"]);
    assert_eq!(f.target.rows("SELECT gid FROM pg_prepared_xacts"), [gid]);
    f.source.run("COMMIT PREPARED 'order'");
    f.catch_up(&["--two-phase"]);
    f.assert_equal(&[]);
    assert_eq!(f.target.rows("SELECT xmin FROM item WHERE id = 3"), prepared);
}

#[test]
fn a_fenced_cutover_can_be_finished() {
    let mut f = fenced();
    f.expect(&["status", "--json"], 0, &[r#""cutover":"fenced""#]);
    f.follow(&[]);
    f.expect(&["cutover", "--yes"], 0, &["The target has taken over"]);
    f.await_exit(0, &["is cut over"]);
    assert_eq!(f.target.rows("INSERT INTO item DEFAULT VALUES RETURNING id"), ["3"]);
    assert!(f.source.attempt("DELETE FROM tag").is_err());
}

#[test]
fn a_fenced_cutover_can_be_aborted() {
    let f = fenced();
    f.expect(&["cutover", "--abort"], 0, &[]);
    f.source.run("DELETE FROM tag");
    f.catch_up(&[]);
    f.assert_equal(&[]);
}

#[test]
fn a_kill_during_the_migration_leaves_the_earlier_state() {
    let f = blocked();
    let before = f.target.rows(DEFINITIONS);
    // The migration alters this table last.
    let reader = f.target.begin("LOCK pgbraid.schema_step IN ACCESS SHARE MODE");
    let daemon = Daemon::spawn(f.command(&["run"])).unwrap();
    f.target.await_lock_wait("pgbraid");
    drop((daemon, reader));
    f.target.until("SELECT count(*) = 0 FROM pg_stat_activity WHERE application_name LIKE 'pgbraid%'");
    assert_eq!((f.target.rows(VERSION), f.target.rows(DEFINITIONS)), (vec!["1".into()], before));
    f.catch_up(&["--on-conflict=source-wins"]);
    f.assert_equal(&["item"]);
}

#[test]
fn of_two_daemons_one_migrates_and_the_other_stands_by() {
    let mut f = blocked();
    let mut second = f.another("sub", &f.source, &f.target);
    let reader = f.target.begin("LOCK pgbraid.schema_step IN ACCESS SHARE MODE");
    f.start(&["--on-conflict=source-wins"]);
    second.start(&["--on-conflict=source-wins"]);
    f.target.until("SELECT count(*) = 2 FROM pg_locks WHERE NOT granted");
    drop(reader);
    f.wait();
    f.assert_equal(&["item"]);
    second.until("a standby", |second| (f.log() + &second.log()).contains("waiting to take over"));
    assert_eq!((f.log() + &second.log()).matches("migrating the state").count(), 1);
}

#[test]
fn nothing_is_migrated_under_an_earlier_daemon_or_by_check() {
    let mut f = blocked();
    f.expect(&["check"], 0, &["earlier pgbraid"]);
    let earlier = f.target.begin("SELECT pg_advisory_xact_lock(hashtextextended('pgbraid owner sub', 0))");
    f.expect(&["status"], 1, &["an earlier pgbraid is still running sub", "Stop every earlier daemon"]);
    f.start(&["--on-conflict=source-wins"]);
    f.await_log("an earlier pgbraid is still running");
    assert_eq!(f.target.rows(VERSION), ["1"]);
    drop(earlier);
    f.await_log("migrating the state");
    f.wait();
    f.assert_equal(&["item"]);
}

#[test]
fn the_migration_takes_back_what_default_privileges_gave() {
    let f = with_source(false);
    f.target.run(&format!(
        "{TABLES}; CREATE ROLE reader; CREATE ROLE monitor;
         ALTER DEFAULT PRIVILEGES GRANT USAGE ON SCHEMAS TO reader; ALTER DEFAULT PRIVILEGES GRANT SELECT ON TABLES TO reader"
    ));
    Dump::between(&f.source, &f.target).load("blocked.b", &f.target);
    f.target.run("GRANT SELECT ON pgbraid.blocked TO monitor");
    let readers = "SELECT rolname FROM pg_roles WHERE oid >= 16384 AND has_table_privilege(oid, 'pgbraid.blocked', 'SELECT') ORDER BY 1";
    assert_eq!(f.target.rows(readers), ["monitor", "reader"]);
    f.expect(&["status"], 0, &[]);
    assert_eq!(f.target.rows(readers), ["monitor"]);
}
