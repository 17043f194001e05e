//! The indexes that the initial copy drops are all rebuilt as they were, whatever happens.

use crate::support::{Db, Fixture};

const SCHEMA: &str = r#"
    CREATE TABLE "it'em" (id int PRIMARY KEY, "co""de" int CONSTRAINT "the code" UNIQUE, kind int, pad text);
    CREATE INDEX ON "it'em" (kind DESC, pad text_pattern_ops) INCLUDE (id) WITH (fillfactor = 70)"#;
/// 5 MB.
const ROWS: &str =
    r#"INSERT INTO "it'em" SELECT i, -i, i % 7, repeat('x', 1000) FROM generate_series(1, 5000) i"#;
const OIDS: &str = r#"SELECT indexrelid FROM pg_index WHERE indrelid = '"it''em"'::regclass ORDER BY 1"#;

fn definitions(db: &Db) -> Vec<String> {
    db.rows(
        "SELECT indexdef FROM pg_indexes WHERE schemaname = 'public' UNION ALL
         SELECT conname || pg_get_constraintdef(oid) FROM pg_constraint
         WHERE connamespace = 'public'::regnamespace AND contype IN ('p', 'u') ORDER BY 1",
    )
}

/// Returns a subscription that was killed while its indexes were dropped, and their definitions.
fn killed_in_the_copy() -> (Fixture, Vec<String>) {
    let mut f = Fixture::new(SCHEMA);
    f.source.run(ROWS);
    let (before, gate) = (definitions(&f.target), f.target.gate(r#""it'em""#, "id = 5000"));
    f.start(&[]);
    f.target.await_lock_wait("pgbraid copy");
    assert!(f.target.rows(OIDS).is_empty());
    f.kill();
    drop(gate);
    (f, before)
}

#[test]
fn they_are_built_again_after_a_kill_and_before_any_change() {
    let (f, before) = killed_in_the_copy();
    f.source.run(r#"UPDATE "it'em" SET kind = -1 WHERE id < 300"#);
    f.catch_up(&["--keep-indexes"]);
    f.assert_equal(&[]);
    assert_eq!(definitions(&f.target), before);
}

#[test]
fn drop_builds_them_again() {
    let (f, before) = killed_in_the_copy();
    f.expect(&["drop", "--yes"], 0, &["building index"]);
    assert_eq!(definitions(&f.target), before);
}

#[test]
fn one_that_the_rows_violate_blocks_until_it_is_given_up() {
    let mut f = Fixture::new(SCHEMA);
    f.source.run(ROWS);
    f.target.run(r#"CREATE UNIQUE INDEX stricter ON "it'em" (kind)"#);
    f.start(&[]);
    let (_, error) = f.await_blocked("cannot create index public.stricter");
    f.expect(&["wait", "--timeout=100ms"], 5, &[]);
    f.expect(&["schema", "--skip", error.rsplit(' ').next().unwrap()], 0, &["No step"]);
    f.settle();
    assert_eq!(definitions(&f.target), definitions(&f.source));
}

#[test]
fn those_that_a_definition_does_not_describe_or_that_others_need_stay() {
    let f = Fixture::new(SCHEMA);
    f.source.run(ROWS);
    f.target.run(
        r#"CREATE TABLE child (code int REFERENCES "it'em" ("co""de"));
           CREATE VIEW grouped AS SELECT id, pad FROM "it'em" GROUP BY id;
           COMMENT ON INDEX "it'em_kind_pad_id_idx" IS 'mine';
           CREATE INDEX ordered ON "it'em" (kind); ALTER TABLE "it'em" CLUSTER ON ordered;
           CREATE UNIQUE INDEX who ON "it'em" (id); ALTER TABLE "it'em" REPLICA IDENTITY USING INDEX who;
           CREATE INDEX ON "it'em" ((id + 1));
           ALTER TABLE "it'em" ADD UNIQUE (id) WITH (fillfactor = 50), ADD UNIQUE (id, kind) DEFERRABLE"#,
    );
    let before = f.target.rows(OIDS);
    f.catch_up(&[]);
    f.assert_equal(&[]);
    assert_eq!(f.target.rows(OIDS), before);
}

#[test]
fn all_stay_on_request_or_while_the_table_is_in_use() {
    for (flags, reader) in [(&["--keep-indexes"][..], "SELECT"), (&["--copy-workers=1"], r#"TABLE "it'em""#)]
    {
        let f = Fixture::new(SCHEMA);
        f.source.run(ROWS);
        let (before, _reader) = (f.target.rows(OIDS), f.target.begin(reader));
        f.catch_up(flags);
        f.assert_equal(&[]);
        assert_eq!(f.target.rows(OIDS), before);
    }
}

#[test]
fn one_whose_name_or_table_is_taken_meanwhile_is_not_given_up() {
    let (mut f, before) = killed_in_the_copy();
    f.target.run(r#"CREATE VIEW "the code" AS SELECT"#);
    f.start(&[]);
    f.await_blocked(r#"cannot create index public."the code""#);
    f.stop();
    f.target.run(r#"DROP VIEW "the code"; ALTER TABLE "it'em" RENAME TO moved"#);
    f.expect(&["drop", "--yes"], 1, &["cannot create index"]);
    f.target.run(r#"ALTER TABLE moved RENAME TO "it'em""#);
    f.expect(&["drop", "--yes"], 0, &[]);
    assert_eq!(definitions(&f.target), before);
}

#[test]
fn the_key_of_a_table_that_is_published_onward_stays() {
    let f = Fixture::new(SCHEMA);
    f.source.run(ROWS);
    f.target.run("CREATE PUBLICATION onward FOR ALL TABLES");
    let key = f.target.rows(OIDS).remove(0);
    f.catch_up(&[]);
    assert_eq!(f.target.rows(OIDS)[0], key);
}
