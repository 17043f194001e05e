//! What the fence stops, and that the target has all that it let through.

use super::*;
use crate::support::{Background, until};
use crate::synchronous::make_synchronous;

#[test]
fn every_way_to_change_a_published_row_is_stopped_and_nothing_else() {
    let mut f = Fixture::unpublished(
        "CREATE TABLE customer (id int PRIMARY KEY);
         CREATE TABLE \"Odd '\"\"{name}\" (id int PRIMARY KEY REFERENCES customer ON DELETE CASCADE);
         CREATE TABLE root (id int PRIMARY KEY) PARTITION BY RANGE (id);
         CREATE TABLE middle PARTITION OF root DEFAULT PARTITION BY RANGE (id);
         CREATE TABLE leaf PARTITION OF middle DEFAULT;
         CREATE TABLE parent (id int); CREATE TABLE child (PRIMARY KEY (id)) INHERITS (parent);
         CREATE VIEW window_on_leaf AS TABLE leaf; CREATE SEQUENCE counter; CREATE UNLOGGED TABLE cache (id int)",
    );
    let odd = "\"Odd '\"\"{name}\"";
    f.source.run(&format!(
        "INSERT INTO customer VALUES (1); INSERT INTO {odd} VALUES (1); INSERT INTO child VALUES (1);
         CREATE ROLE app LOGIN PASSWORD 'app-s3cret'; GRANT ALL ON ALL TABLES IN SCHEMA public TO app;
         SELECT lo_create(0); CREATE SEQUENCE forgotten"
    ));
    f.publish(&format!("FOR TABLE {odd}, middle, child WITH (publish_via_partition_root)"));
    f.follow(&[]);
    let old = f.source.begin("SET TRANSACTION ISOLATION LEVEL REPEATABLE READ; TABLE leaf");
    let text = cut_over(&mut f, &["--waive=schema,left-behind,unlogged-tables,large-objects"]);
    assert_says(
        &text,
        &[
            "Writes were stopped for",
            r#"unpublished tables: "public"."customer", "public"."parent""#,
            r#"unlogged tables: "public"."cache""#,
            r#"sequences that the target lacks: "public"."forgotten""#,
            "large objects",
        ],
    );

    assert_fenced(&old, "INSERT INTO leaf VALUES (1)");
    old.disconnect();
    let (app, replica) = (Db::from(f.source.login_as("app", "app-s3cret")), f.source.clone());
    replica.run("SET session_replication_role = replica");
    for db in [&f.source, &app, &replica] {
        for table in [odd, "root", "middle", "leaf", "parent", "child"] {
            for sql in ["INSERT INTO @ VALUES (2)", "UPDATE @ SET id = 2", "DELETE FROM @", "TRUNCATE @"] {
                assert_fenced(db, &sql.replace('@', table));
            }
        }
    }
    assert_fenced(&app, "INSERT INTO window_on_leaf VALUES (2)");
    assert_fenced(&app, "DELETE FROM customer");
    assert_fenced(&app, "TRUNCATE customer CASCADE");
    assert_fenced(&app, "SET LOCAL pgbraid.subscription = 'sub'; DELETE FROM leaf");
    assert_says(
        &(*f.source).script("COPY leaf FROM STDIN;\n2\n\\.\n").unwrap_err().0,
        &["has stopped writes"],
    );
    if f.source.supports("MERGE", 15) {
        assert_fenced(
            &app,
            "MERGE INTO root USING (VALUES (2)) v(id) ON false WHEN NOT MATCHED THEN INSERT VALUES (v.id)",
        );
    }
    f.source.run("CREATE TABLE unrelated (id int); INSERT INTO unrelated VALUES (1); DROP TABLE unrelated");
    f.source.run("INSERT INTO cache VALUES (1); INSERT INTO customer VALUES (2); TABLE leaf FOR UPDATE; SELECT nextval('counter')");
    f.assert_equal(&["customer"]);
}

#[test]
fn a_transaction_that_has_written_is_waited_for_and_its_asynchronous_commit_survives_a_crash_of_the_target() {
    let mut f = shop();
    f.source_server().configure("wal_writer_delay", "10s").unwrap();
    f.target_server().configure("wal_writer_delay", "10s").unwrap();
    let (cutover, writer) = cutover_behind_writer(&f, &format!("SET synchronous_commit = off; {SELL}"), &[]);
    let pid: u32 = writer.value("SELECT pg_backend_pid()");
    until("the cutover to name the writer", || {
        cutover.log().contains(&format!("published table: process {pid}"))
    });
    // The others are not queued behind it.
    f.source.run(SELL);
    writer.run(&format!("{SELL}; INSERT INTO stock VALUES (1); COMMIT"));
    f.expect_of(cutover, 0, &[]);
    f.await_exit(0, &[]);
    f.crash_target();
    f.crash_source();
    f.assert_equal(&[]);
    assert_eq!(f.target.value::<u32>("INSERT INTO sale DEFAULT VALUES RETURNING id"), 5);
    assert_fenced(&f.source, SELL);
}

#[test]
fn writers_that_lock_tables_in_either_order_meet_no_error_but_the_fence() {
    let mut f = shop();
    make_synchronous(&mut f);
    let steps = [format!("{SELL}; DELETE FROM stock"), format!("DELETE FROM stock; {SELL}")];
    let writers = Background::repeat(steps.iter().cycle().take(4).cloned().map(|sql| {
        let db = f.source.clone();
        move || db.attempt(&sql).inspect_err(|error| assert_says(&error.0, &["has stopped writes"])).is_ok()
    }));
    writers.await_more(50);
    assert_says(&cut_over(&mut f, &["--waive=synchronous-standby"]), &["synchronous_standby_names"]);
    drop(writers);
    f.assert_equal(&[]);
}

#[test]
fn a_copy_of_the_schema_leaves_the_fence_out() {
    let mut f = shop();
    cut_over(&mut f, &[]);
    let third = Db::from(f.target_server().create_database("").unwrap());
    let other = f.another("other", &f.source, &third);
    other.catch_up(&["--copy-schema"]);
    other.assert_equal(&[]);
    assert_eq!(third.count(TRIGGERS), 0);
}

#[test]
fn no_table_stays_locked_while_another_is_waited_for() {
    let mut f = Fixture::with_databases("", "");
    let tables: String = (0..60).map(|n| format!("CREATE TABLE t{n} (id serial PRIMARY KEY);")).collect();
    f.on_both(&tables);
    f.follow(&["--no-copy"]);
    let obstacle = f.source.begin("INSERT INTO t59 DEFAULT VALUES");
    let cutover = begin_cutover(&f, &["--waive=rows"]);
    f.source.until(&format!("SELECT count(*) = 59 FROM {TRIGGERS}"));
    assert_eq!(f.source.count("pg_locks WHERE mode = 'ShareRowExclusiveLock' AND granted"), 0);
    obstacle.run("COMMIT");
    f.expect_of(cutover, 0, &["60 table(s), and 60 sequence(s)"]);
    f.assert_same(
        "SELECT sequencename, last_value FROM pg_sequences WHERE sequencename LIKE 't%' ORDER BY 1",
    );
    f.assert_equal(&[]);
}

#[test]
fn an_autovacuum_that_would_outlast_the_timeout_makes_way() {
    let mut f = shop();
    f.source.run(
        "ALTER TABLE sale SET (autovacuum_vacuum_cost_delay = 100, autovacuum_vacuum_cost_limit = 1, fillfactor = 10);
         INSERT INTO sale (note) SELECT repeat('x', 500) FROM generate_series(1, 3000)",
    );
    // Statistics are reported at the latest when a session ends.
    f.source.disconnect();
    f.source_server().configure("autovacuum_naptime", "1").unwrap();
    f.source_server().configure("autovacuum", "on").unwrap();
    f.source.until("SELECT count(*) > 0 FROM pg_stat_progress_vacuum WHERE relid = 'sale'::regclass");
    cut_over(&mut f, &[]);
    f.assert_equal(&[]);
}

#[test]
fn tables_and_partitions_that_are_made_later_are_fenced_too() {
    let parted = "CREATE TABLE p (id int PRIMARY KEY) PARTITION BY LIST (id); CREATE TABLE p1 PARTITION OF p FOR VALUES IN (1)";
    for is_superuser in [true, false] {
        let mut f = Fixture::with_databases("", "");
        if is_superuser {
            f.on_both(parted);
        } else {
            f = crate::privileges::as_agent(f);
            f.source.run(&format!("GRANT CREATE ON DATABASE {} TO agent", f.source.name));
            f.on_both(&format!("GRANT CREATE ON SCHEMA public TO agent; SET LOCAL ROLE agent; {parted}"));
        }
        f.follow(&[]);
        cut_over(&mut f, &[]);
        f.source.script(
            "CREATE TABLE p2 PARTITION OF p FOR VALUES IN (2); CREATE TABLE p3 (LIKE p); ALTER TABLE p ATTACH PARTITION p3 FOR VALUES IN (3);
             CREATE TABLE later (id int); CREATE TEMP TABLE scratch (id int); INSERT INTO scratch VALUES (1);",
        );
        let tables = [("p2", 2), ("p3", 3)].into_iter().chain(is_superuser.then_some(("later", 4)));
        tables
            .for_each(|(table, id)| assert_fenced(&f.source, &format!("INSERT INTO {table} VALUES ({id})")));
        f.expect(&["drop", "--yes"], 0, &[]);
        f.expect(&["cutover", "--abort", "--yes"], 0, &["triggers are removed"]);
        assert_eq!([f.source.count(TRIGGERS), f.source.count("pg_event_trigger")], [0, 0]);
    }
}

#[test]
fn the_applications_event_trigger_may_write_to_a_fenced_table() {
    for is_superuser in [true, false] {
        let mut f = crate::privileges::as_agent(Fixture::with_databases("", ""));
        for db in [&f.source, &f.target] {
            db.run(&format!(
                "GRANT CREATE ON DATABASE {} TO agent; ALTER ROLE agent REPLICATION {}; CREATE TABLE audit (id serial PRIMARY KEY, tag text);
                 ALTER TABLE audit OWNER TO agent",
                db.name,
                if is_superuser { "SUPERUSER" } else { "" }
            ));
        }
        f.source.run(
            "CREATE FUNCTION audit() RETURNS event_trigger LANGUAGE plpgsql AS 'BEGIN INSERT INTO public.audit (tag) VALUES (tg_tag); END';
             CREATE EVENT TRIGGER audit ON ddl_command_end EXECUTE FUNCTION audit()",
        );
        f.follow(&[]);
        cut_over(&mut f, &["--reverse", "--waive=schema"]);
        f.target.run("INSERT INTO audit DEFAULT VALUES");
        way_back(&f).settle();
    }
}
