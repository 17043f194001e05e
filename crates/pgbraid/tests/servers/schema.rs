//! `--copy-schema`.

use std::os::unix::fs::PermissionsExt;

use pgbraid_sandbox::Daemon;

use crate::support::{Db, Fixture, ledger};

const SHOP: &str = r#"
    CREATE EXTENSION citext;
    CREATE SCHEMA "Shop";
    CREATE TYPE "Shop".state AS ENUM ('open', 'paid');
    CREATE DOMAIN cents AS int CHECK (VALUE >= 0);
    CREATE FUNCTION slug(text) RETURNS text IMMUTABLE LANGUAGE sql AS $$ SELECT lower($1) || ';\' $$;
    CREATE TABLE customer (id int GENERATED ALWAYS AS IDENTITY PRIMARY KEY, email citext UNIQUE, name text);
    CREATE INDEX ON customer (slug(name));
    CREATE TABLE "Shop".sale (id serial PRIMARY KEY, customer int REFERENCES customer, state "Shop".state, total cents)
        PARTITION BY RANGE (id);
    CREATE TABLE "Shop".early PARTITION OF "Shop".sale FOR VALUES FROM (0) TO (50);
    CREATE TABLE "Shop".later PARTITION OF "Shop".sale DEFAULT;
    CREATE INDEX ON "Shop".sale (customer);
    CREATE TABLE tag (name text NOT NULL UNIQUE);
    ALTER TABLE tag REPLICA IDENTITY USING INDEX tag_name_key;
    CREATE VIEW unpaid AS SELECT * FROM "Shop".sale WHERE state = 'open';
    CREATE TRIGGER quiet BEFORE UPDATE ON customer FOR EACH ROW EXECUTE FUNCTION suppress_redundant_updates_trigger();
    COMMENT ON TABLE customer IS 'it''s é';
    INSERT INTO customer (email, name) SELECT i || '@x', i FROM generate_series(1, 100) i;
    INSERT INTO "Shop".sale (customer, state, total) SELECT id, 'open', id FROM customer;
    INSERT INTO tag VALUES ('a')"#;

const DEFINITIONS: &str = "
    SELECT pg_get_indexdef(indexrelid) || indisvalid || indisreplident FROM pg_index JOIN pg_class c ON c.oid = indrelid
    WHERE relnamespace::regnamespace::text IN ('public', '\"Shop\"')
    UNION ALL SELECT conrelid::regclass || pg_get_constraintdef(oid) FROM pg_constraint
    WHERE connamespace::regnamespace::text IN ('public', '\"Shop\"') AND contype <> 'n'
    UNION ALL SELECT pg_get_triggerdef(oid) FROM pg_trigger WHERE NOT tgisinternal AND tgrelid::regclass::text NOT LIKE 'pgbraid.%'
    UNION ALL SELECT concat(oid::regclass, relkind, obj_description(oid, 'pg_class')) FROM pg_class
    WHERE relnamespace::regnamespace::text IN ('public', '\"Shop\"')
    ORDER BY 1";

fn with_source(schema: &str) -> Fixture {
    let mut f = Fixture::with_databases("", "");
    f.source.run(schema);
    f.publish("FOR ALL TABLES");
    f.flags.push("--copy-schema".into());
    f
}

/// Holds back each statement with this tag on the target, until the result is dropped.
fn gate(target: &Db, tag: &str) -> Db {
    target.run(&format!(
        "CREATE SCHEMA gate;
         CREATE FUNCTION gate.pass() RETURNS event_trigger LANGUAGE plpgsql AS $$ BEGIN
             IF current_setting('application_name') LIKE 'pgbraid schema%' THEN PERFORM pg_advisory_xact_lock_shared(1); END IF;
         END $$;
         CREATE EVENT TRIGGER gate ON ddl_command_end WHEN TAG IN ('{tag}') EXECUTE FUNCTION gate.pass();
         ALTER EVENT TRIGGER gate ENABLE ALWAYS"
    ));
    target.begin("SELECT pg_advisory_xact_lock(1)")
}

#[test]
fn the_schema_arrives_whole_and_analyzed_but_without_publications() {
    let mut f = with_source(SHOP);
    f.follow(&[]);
    f.assert_same(DEFINITIONS);
    assert_eq!(f.target.count("pg_publication"), 0);
    assert!(f.target.count("pg_stats WHERE tablename = 'customer'") > 0);
    f.source.run(r#"UPDATE "Shop".sale SET state = 'paid' WHERE id % 2 = 0; UPDATE tag SET name = 'b'"#);
    f.settle();
}

#[test]
fn a_kill_before_or_after_the_load_is_resumed() {
    for (tag, customers) in [("CREATE VIEW", 0), ("CREATE INDEX", 100), ("CREATE TRIGGER", 100)] {
        let mut f = with_source(SHOP);
        let gate = gate(&f.target, tag);
        f.start(&[]);
        f.target.until("SELECT count(*) > 0 FROM pg_locks WHERE locktype = 'advisory' AND NOT granted");
        f.expect(&["wait", "--timeout=100ms"], 5, &[]);
        f.kill();
        drop(gate);
        assert_eq!(f.target.count("customer"), customers);
        f.source.run("DELETE FROM tag; UPDATE customer SET name = 'new' WHERE id < 9");
        f.catch_up(&[]);
        f.assert_same(DEFINITIONS);
        f.assert_equal(&[]);
    }
}

#[test]
fn foreign_keys_hold_although_tables_were_copied_at_different_times() {
    let mut f = with_source(&format!(
        "{}; ALTER TABLE entry ADD FOREIGN KEY (payee) REFERENCES account",
        ledger::SCHEMA
    ));
    f.target.run("CREATE TABLE entry (clerk int, n int, payer int, payee int, amount int)");
    f.source.run("CALL transfers(0, 3)");
    let gate = f.target.gate("entry", "true");
    f.start(&[]);
    f.target.until("SELECT count(*) > 0 FROM account");
    f.kill();
    drop(gate);
    f.source.run("CALL transfers(0, 100)");
    f.catch_up(&[]);
    f.assert_equal(&[]);
}

#[test]
fn existing_objects_are_kept_and_unpublished_tables_are_left_out() {
    let f = Fixture::with_databases("", "");
    f.source.run(&format!("{SHOP}; CREATE TABLE private (id int PRIMARY KEY)"));
    f.target.run("CREATE TABLE tag (name text PRIMARY KEY, own int DEFAULT 7)");
    f.catch_up(&["--copy-schema", "--exclude-table=private"]);
    f.assert_equal(&["private"]);
    assert_eq!(f.target.rows("SELECT own, to_regclass('private') FROM tag"), ["7|"]);
}

#[test]
fn a_table_that_is_published_later_is_created_too() {
    let mut f = with_source(SHOP);
    f.follow(&[]);
    f.source.run(
        r#"CREATE TABLE "Shop".refund (id serial PRIMARY KEY, customer int REFERENCES customer);
           CREATE TABLE "Shop".minus PARTITION OF "Shop".sale FOR VALUES FROM (-9) TO (0);
           INSERT INTO "Shop".refund VALUES (1, 1); INSERT INTO "Shop".sale VALUES (-1, 1)"#,
    );
    f.settle();
    f.assert_same(DEFINITIONS);
}

#[test]
fn a_missing_or_old_pg_dump_is_refused_before_anything_is_made() {
    let (f, folder) = (with_source(SHOP), tempfile::tempdir().unwrap());
    let refuses = |phrase: &str| {
        let mut command = f.command(&["run"]);
        command.env("PATH", folder.path());
        f.expect_of(Daemon::spawn(command).unwrap(), 1, &["--copy-schema needs pg_dump", phrase, "PATH"]);
        assert!(f.slots().is_empty());
    };
    refuses("cannot be started");
    let program = folder.path().join("pg_dump");
    std::fs::write(&program, "#!/bin/sh\necho 'pg_dump (PostgreSQL) 13.4'\n").unwrap();
    std::fs::set_permissions(&program, std::fs::Permissions::from_mode(0o755)).unwrap();
    refuses("version 13");
}

#[test]
fn without_the_flag_a_missing_table_suggests_it() {
    let mut f = with_source(SHOP);
    f.flags.pop();
    f.expect(&["run"], 1, &["is missing on the target", "CREATE TABLE", "--copy-schema"]);
}

#[test]
fn a_schema_with_odd_names_passes_between_encodings() {
    let f = Fixture::with_databases("TEMPLATE template0 ENCODING 'LATIN1'", "");
    f.source.run(
        r#"CREATE TABLE "Größe.*" ("é" text PRIMARY KEY DEFAULT 'ü\'); CREATE TABLE "Größe.x" (id int PRIMARY KEY);
           INSERT INTO "Größe.*" DEFAULT VALUES"#,
    );
    f.source.run(&format!("ALTER DATABASE {} SET standard_conforming_strings = off", f.source.name));
    f.catch_up(&["--copy-schema", r#"--table="Größe.*""#]);
    f.assert_equal(&[r#""Größe.x""#]);
    f.on_both("SET standard_conforming_strings = on");
    f.assert_same("SELECT pg_get_expr(adbin, adrelid) FROM pg_attrdef WHERE adrelid::regclass::text NOT LIKE 'pgbraid.%'");
    assert_eq!(f.target.count("pg_tables WHERE schemaname = 'public'"), 1);
}
