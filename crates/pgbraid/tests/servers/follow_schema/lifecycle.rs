//! Switching the option on and off, sequences, cutover and `drop`.

use super::*;
use crate::operate::status;

const KEYLESS: &str = "CREATE TABLE log (n int)";

fn whole_dump(db: &Db) -> String {
    let text = pgbraid_sandbox::run(&mut db.client("pg_dump", &["--schema-only"])).unwrap();
    text.lines().filter(|line| !line.starts_with('\\')).collect::<Vec<_>>().join("\n")
}

#[test]
fn the_last_drop_leaves_the_source_as_it_was() {
    let f = fixture(&format!(
        "{TABLE}; {KEYLESS}; CREATE TABLE chosen (n int); ALTER TABLE chosen REPLICA IDENTITY FULL"
    ));
    let before = whole_dump(&f.source);
    let target = Db::from(f.target_server().create_database("").unwrap());
    let mut other = f.another("other", &f.source, &target);
    f.catch_up(&[]);
    other.follow(&["--copy-schema"]);
    f.expect(&["drop", "--yes"], 0, &[]);
    f.source.run("ALTER TABLE t ADD w int; INSERT INTO log VALUES (1); UPDATE log SET n = 2");
    other.settle();
    assert_eq!(target.count("pg_event_trigger"), 0);
    assert_eq!(
        target.rows("SELECT relname FROM pg_class WHERE relreplident = 'f' AND relnamespace = 2200"),
        ["chosen"]
    );
    other.stop();
    other.expect(&["drop", "--yes"], 0, &[]);
    f.source.run("ALTER TABLE t DROP w");
    assert_eq!(whole_dump(&f.source), before);
}

#[test]
fn the_target_has_the_identities_that_commands_cause_until_the_end() {
    const IDENTITIES: &str =
        "SELECT relname, relreplident FROM pg_class WHERE relkind = 'r' AND relnamespace = 2200 ORDER BY 1";
    for end in ["drop", "cutover"] {
        let mut f = fixture(TABLE);
        f.catch_up(&[]);
        f.source.run(
            "CREATE TABLE chosen (n int); CREATE TABLE gone (n int); CREATE TABLE keyed (n int); CREATE TABLE log (n int);
             ALTER TABLE keyed ADD PRIMARY KEY (n); DROP TABLE gone",
        );
        f.source.run("ALTER TABLE chosen REPLICA IDENTITY FULL");
        f.catch_up(&[]);
        assert_eq!(f.target.rows(IDENTITIES), ["chosen|f", "keyed|d", "log|f", "t|d"]);
        f.assert_same(IDENTITIES);
        if end == "cutover" {
            f.follow(&[]);
        }
        f.expect(&[end, "--yes"], 0, &[]);
        assert_eq!(f.target.rows(IDENTITIES), ["chosen|f", "keyed|d", "log|d", "t|d"]);
        assert_eq!(f.target.count("pg_type WHERE typname ~ '^keyless_'"), 0);
    }
}

#[test]
fn it_is_switched_on_and_off_for_an_existing_subscription() {
    for has_publication in [false, true] {
        let mut f = Fixture::unpublished(&format!("{PUBLIC}; {TABLE}"));
        if has_publication {
            f.publish("FOR ALL TABLES");
        }
        f.catch_up(&[]);
        f.source.run(ROWS);
        f.follow(&["--follow-schema"]);
        f.source.run(&format!("{KEYLESS}; INSERT INTO log VALUES (1); UPDATE log SET n = 2"));
        settle(&mut f);
        assert_eq!(status(&f)["follows_schema"], true);
        f.stop();

        // What was captured while it was on still arrives.
        f.source.run("ALTER TABLE t ADD w int DEFAULT 1; UPDATE t SET w = 2");
        f.follow(&["--no-follow-schema"]);
        f.source.until("SELECT count(*) = 0 FROM pg_event_trigger");
        f.source.run("UPDATE log SET n = 3; DELETE FROM t WHERE id = 1");
        if has_publication {
            // The user's publication needs the identity for good, so the source no longer marks it as pgbraid's.
            f.target.run(
                &f.target.value::<String>("SELECT 'DROP TYPE pgbraid.keyless_' || 'log'::regclass::oid"),
            );
        }
        settle(&mut f);
        f.source.run("CREATE INDEX ON t (v)");
        f.wait();
        assert_eq!(
            (status(&f)["follows_schema"].as_bool(), f.target.count("pg_indexes WHERE tablename = 't'")),
            (Some(false), 1)
        );
        f.stop();
        f.expect(&["drop", "--yes"], 0, &[]);
        assert_eq!(
            f.source.holds("SELECT relreplident = 'f' FROM pg_class WHERE relname = 'log'"),
            has_publication
        );
        assert_eq!(f.source.count("pg_namespace WHERE nspname = 'pgbraid'"), 0);
    }
}

#[test]
fn choices_that_leave_out_tables_or_rows_are_refused_before_anything_is_made() {
    let f = fixture(TABLE);
    f.source.run("CREATE PUBLICATION listed FOR TABLE t; CREATE PUBLICATION inserts FOR ALL TABLES WITH (publish = 'insert')");
    for (flag, phrase) in [
        ("--table=t", "cannot be used with --table"),
        ("--exclude-table=t", "cannot be used with --exclude-table"),
        ("--append", "cannot be used with --append"),
        ("--publication=listed", "FOR ALL TABLES"),
        ("--publication=inserts", "FOR ALL TABLES"),
    ] {
        f.expect(&["run", flag], 1, &[phrase]);
    }
    assert_eq!((f.slots().len(), f.source.count("pg_event_trigger")), (0, 0));
}

#[test]
fn sequences_move_forward_only_and_pass_the_rows_after_a_failover() {
    let mut f = fixture(
        "CREATE TABLE sale (id serial PRIMARY KEY); CREATE SEQUENCE down INCREMENT -1; CREATE SEQUENCE ahead",
    );
    f.target.run("SELECT setval('ahead', 500)");
    f.follow(&[]);
    f.source.run(
        "SELECT nextval('ahead'), setval('down', -40); INSERT INTO sale SELECT FROM generate_series(1, 30)",
    );
    f.target.until("SELECT sale.last_value = 30 AND down.last_value = -40 FROM sale_id_seq sale, down");
    assert!(f.target.holds("SELECT last_value = 500 FROM ahead"));

    f.wait();
    f.kill();
    // The source is lost just after its last rows, and before their sequence was read.
    f.target.run("SELECT setval('sale_id_seq', 20)");
    f.subscriber.source = f.source.through(f.target_server().port());
    f.expect(&["drop", "--yes", "--force"], 0, &[]);
    assert_eq!(f.target.value::<u32>("INSERT INTO sale DEFAULT VALUES RETURNING id"), 31);
}

#[test]
fn the_way_back_follows_the_schema_too() {
    let mut f = following();
    f.source.run(&format!("{KEYLESS}; CREATE SEQUENCE s; SELECT setval('s', 50)"));
    f.target.until("SELECT last_value = 50 FROM s");
    f.source.run("SELECT setval('s', 7)");
    f.expect(&["cutover", "--yes", "--reverse"], 0, &["The target has taken over"]);
    f.await_exit(0, &["is cut over"]);
    f.assert_same("SELECT last_value FROM s");

    let mut back = f.another("sub", &f.target, &f.source);
    back.flags.clear();
    back.follow(&["--exit-on-error"]);
    back.source.script(
        "ALTER TABLE t ADD r float DEFAULT random(); CREATE TABLE u AS TABLE t; UPDATE u SET v = 0;
         INSERT INTO log VALUES (1); UPDATE log SET n = 2;",
    );
    settle(&mut back);
    assert!(f.source.attempt("DELETE FROM t").is_err());
    back.expect(&["cutover", "--yes"], 0, &[]);
    back.await_exit(0, &["is cut over"]);
    f.source.run("UPDATE u SET v = 1; UPDATE log SET n = 3");
    assert_eq!([f.source.count("pg_event_trigger"), f.target.count("pg_event_trigger")], [0, 0]);
}
