//! Commands that meet a copy, need one, or take long.

use super::*;
use crate::operate::status;
use crate::support::Background;

fn with_large_table() -> Fixture {
    let mut f = fixture(&large_table("big"));
    f.source.run(&large_rows("big"));
    f.follow(&[]);
    f
}

#[test]
fn a_large_table_is_copied_only_if_the_target_cannot_compute_its_rows() {
    let mut f = with_large_table();
    f.source.run("ALTER TABLE big ALTER id TYPE bigint, ADD twice int GENERATED ALWAYS AS (id * 2) STORED");
    f.source.run("ALTER TABLE big ADD at timestamptz DEFAULT now()");
    settle(&mut f);
    assert!(!f.log().contains("too large"), "{}", f.log());

    let writers = Background::writers(&f.source, ["UPDATE big SET v = v + 1 WHERE id = 7"]);
    f.source.script(
        "ALTER TABLE big ADD r float DEFAULT random();
         CREATE TABLE child (id bigint REFERENCES big); INSERT INTO child VALUES (1);
         CREATE TABLE other WITH (fillfactor = 10) AS SELECT id, random(), pad FROM big;
         ALTER TABLE other ADD FOREIGN KEY (id) REFERENCES big; ALTER TABLE other RENAME TO renamed;",
    );
    writers.await_more(20);
    drop(writers);
    settle(&mut f);
    f.await_log("too large to send with the ALTER TABLE");
}

#[test]
fn a_foreign_key_and_a_materialized_view_can_use_a_table_that_waits_for_its_copy() {
    let mut f = with_large_table();
    f.source.run("CREATE TABLE child (id int); INSERT INTO child VALUES (1), (2)");
    f.wait();
    f.stop();
    f.target.run("INSERT INTO child VALUES (3)");
    f.source.script(
        "ALTER TABLE big ALTER v TYPE int USING v + 1; ALTER TABLE child ADD FOREIGN KEY (id) REFERENCES big;
         CREATE MATERIALIZED VIEW first AS SELECT 6000 / count(*) AS n FROM big;
         CREATE MATERIALIZED VIEW second AS SELECT max(n) + 1 AS m FROM first JOIN child ON true WITH DATA;",
    );
    f.catch_up(&[]);
    f.assert_same("SELECT * FROM first, second");
    assert_eq!(f.target.rows("DELETE FROM child WHERE id = 3 RETURNING id"), ["3"]);
    assert_alike(&f);
}

#[test]
fn a_rewrite_keeps_what_exists_only_on_the_target() {
    let mut f = fixture(&format!("{TABLE}; CREATE TABLE u (LIKE t INCLUDING ALL)"));
    f.source.run(&format!("{ROWS}; INSERT INTO u TABLE t"));
    f.follow(&[]);
    f.target.run("ALTER TABLE t ADD type text; UPDATE t SET type = 'kept'; INSERT INTO u VALUES (99, 99)");
    f.source.run(
        "ALTER TABLE t ADD r float DEFAULT random(), ALTER v TYPE bigint; ALTER TABLE u ALTER v TYPE bigint",
    );
    f.wait();
    f.assert_equal(&["u"]);
    f.source.run("ALTER TABLE u SET UNLOGGED; ALTER TABLE u SET LOGGED; COMMENT ON TABLE u IS 'done'");
    f.target.until("SELECT obj_description('u'::regclass) = 'done'");
    assert_eq!([f.target.count("t WHERE type = 'kept'"), f.target.count("u")], [3, 4]);
}

#[test]
fn commands_during_the_initial_copy_take_effect_once_even_after_a_kill() {
    for is_killed in [false, true] {
        let mut f = fixture(&format!("{TABLE}; CREATE TABLE slow (id int PRIMARY KEY)"));
        f.source.run(&format!("{ROWS}; INSERT INTO slow VALUES (1), (2)"));
        let gate = f.target.gate("slow", "id = 2");
        f.start(&["--copy-workers=1"]);
        f.target.await_lock_wait("pgbraid");
        let source = f.source.clone();
        let migration = std::thread::spawn(move || {
            source.script(
                "ALTER TABLE t ALTER v TYPE text USING v || '!'; ALTER TABLE t RENAME TO u; INSERT INTO u VALUES (4);
                 CREATE TABLE t AS TABLE u; ALTER TABLE slow ADD r float DEFAULT random();",
            );
        });
        if is_killed {
            f.kill();
        }
        drop(gate);
        migration.join().unwrap();
        if is_killed {
            f.start(&[]);
        }
        f.wait();
        f.target.run("ALTER TABLE slow DROP CONSTRAINT slow_id_check");
        assert_alike(&f);
    }
}

#[test]
fn an_index_build_shows_in_status_and_outlasts_the_sources_timeout() {
    let mut f = fixture(&format!(
        "{TABLE}; CREATE FUNCTION held(v int) RETURNS int IMMUTABLE LANGUAGE plpgsql
                  AS 'BEGIN PERFORM pg_advisory_xact_lock_shared(1); RETURN v; END'"
    ));
    f.source_server().configure("wal_sender_timeout", "2s").unwrap();
    f.source.run(ROWS);
    f.follow(&[]);
    let walsender: u32 = f.source.value("SELECT pid FROM pg_stat_replication");
    let gate = f.target.begin("SELECT pg_advisory_xact_lock(1)");
    f.source.run("CREATE INDEX CONCURRENTLY ON t (held(v))");
    f.until("a long build in the status", |f| status(f)["index_build"]["seconds"].as_f64() >= Some(3.0));
    f.expect(&["status"], 0, &["public.t", "building index"]);
    drop(gate);
    settle(&mut f);
    assert!(status(&f)["index_build"].is_null());
    assert_eq!(f.source.value::<u32>("SELECT pid FROM pg_stat_replication"), walsender);
}
