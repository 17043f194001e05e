//! Random schema changes on the source, under load and with stops. A run ends with equal tables, after the remedies of
//! any reports have been followed to the letter. `PGBRAID_DRIFT_SEEDS=100..200` chooses the seeds.

use std::time::Instant;

use fastrand::Rng;

use super::*;
use crate::support::{Background, seeds};

const ROUNDS: usize = 2;
const MOST_CHANGES_IN_ROUND: usize = 3;

const SCHEMA: &str = "
    CREATE TYPE e AS ENUM ('l0', 'l1');
    CREATE TABLE t (id int PRIMARY KEY, v int, w int);
    CREATE TABLE u (id int PRIMARY KEY, v int, w int NOT NULL, e e, note text);
    CREATE TABLE keyless (id int, v int, w int); ALTER TABLE keyless REPLICA IDENTITY FULL;
    CREATE TABLE p (id int PRIMARY KEY, v int, w int) PARTITION BY RANGE (id);
    CREATE TABLE p0 PARTITION OF p FOR VALUES FROM (0) TO (20); CREATE TABLE p1 PARTITION OF p FOR VALUES FROM (20) TO (40)";

/// Writes to a random table, whatever its name and its columns are now.
const WRITE: &str = "
    CREATE FUNCTION write(kind int, id int) RETURNS void LANGUAGE plpgsql AS $$
    DECLARE name text; columns text; values text;
    BEGIN
        SELECT c.oid::regclass, string_agg(quote_ident(attname), ', '),
               string_agg(CASE atttypid WHEN 'e'::regtype THEN 'enum_last(NULL::e)' ELSE (random() * 99)::int::text END, ', ')
        INTO name, columns, values FROM pg_class c JOIN pg_attribute ON attrelid = c.oid AND attnum > 1 AND NOT attisdropped
        WHERE relkind IN ('r', 'p') AND relnamespace = 'public'::regnamespace AND NOT relispartition GROUP BY c.oid ORDER BY random() LIMIT 1;
        EXECUTE format((ARRAY['INSERT INTO %s (id, %s) VALUES (%4$s, %3$s)', 'UPDATE %s SET (%s) = ROW(%s) WHERE id = %s',
                              'DELETE FROM %s WHERE id = %4$s'])[kind], name, columns, values, id);
    EXCEPTION WHEN integrity_constraint_violation THEN NULL;
    END $$";

fn pick(rng: &mut Rng, db: &Db, sql: &str) -> String {
    rng.choice(db.rows(&format!("{sql} ORDER BY 1"))).unwrap_or_else(|| "absent".into())
}

/// The source may refuse the change, as it does SET UNLOGGED for a table that a publication lists.
fn random_change(rng: &mut Rng, db: &Db, has_publication: bool) -> String {
    let tables =
        "SELECT relname FROM pg_class WHERE relkind IN ('r', 'p') AND relnamespace = 'public'::regnamespace";
    let (table, leaf) = (
        pick(rng, db, &format!("{tables} AND NOT relispartition")),
        pick(rng, db, &format!("{tables} AND relispartition")),
    );
    let integers = format!(
        "SELECT attname FROM pg_attribute WHERE attrelid = '{table}'::regclass AND attnum > 1 AND atttypid = 23"
    );
    let (one, other, label) =
        (pick(rng, db, &integers), pick(rng, db, &integers), pick(rng, db, "SELECT enumlabel FROM pg_enum"));
    let (new, low) = (format!("n{}", rng.u16(..)), 20 * rng.u32(0..4));
    let (alter, bound) = (format!("ALTER TABLE {table}"), format!("FOR VALUES FROM ({low}) TO ({low} + 20)"));
    let write = "SELECT write(1 + i % 3, (random() * 79)::int) FROM generate_series(1, 60) i";
    match rng.u32(0..21) {
        0 => format!("{alter} ALTER {one} TYPE int USING {one} + 100"),
        1 => format!("{alter} ALTER id TYPE int USING 79 - id"),
        2 => format!("{alter} ADD {new} int NOT NULL DEFAULT 7"),
        3 => format!("{alter} ADD {new} int DEFAULT random() * 99"),
        4 => format!("{alter} DROP {one}; {alter} ADD {one} int"),
        5 => format!("{alter} ADD {new} int; {alter} DROP {one}"),
        6 => format!("{alter} RENAME {one} TO {new}"),
        7 => format!(
            "{alter} RENAME {one} TO spare; {alter} RENAME {other} TO {one}; {alter} RENAME spare TO {other}"
        ),
        8 => format!("{alter} RENAME TO {new}"),
        9 => "ALTER TABLE t RENAME TO spare; ALTER TABLE u RENAME TO t; ALTER TABLE spare RENAME TO u".into(),
        10 => format!("ALTER TYPE e RENAME VALUE '{label}' TO '{new}'"),
        11 => format!("ALTER TYPE e ADD VALUE '{new}'"),
        12 => {
            format!("{alter} SET UNLOGGED; DELETE FROM {table} WHERE id % 7 = 0; {write}; {alter} SET LOGGED")
        }
        13 => format!("VACUUM FULL {table}"),
        14 => format!("TRUNCATE {}", if rng.bool() { table } else { leaf }),
        15 => format!("DROP TABLE {leaf}"),
        16 => format!("ALTER TABLE p DETACH PARTITION {leaf}"),
        17 => format!("CREATE TABLE {new} PARTITION OF p {bound}"),
        18 => format!(
            "CREATE TABLE {new} (LIKE p INCLUDING ALL); INSERT INTO {new} (id) VALUES ({low}); ALTER TABLE p ATTACH PARTITION {new} {bound}"
        ),
        19 if has_publication => format!(
            "ALTER PUBLICATION pub SET (publish = 'insert'); {write}; ALTER PUBLICATION pub SET (publish = 'insert, update, delete, truncate')"
        ),
        _ => format!("CREATE TABLE {new} (id int PRIMARY KEY, v int DEFAULT 3)"),
    }
}

/// Follows one remedy after another until `wait` succeeds, and returns their number.
fn follow_remedies(f: &mut Fixture) -> usize {
    let (started, mut count, mut last) = (Instant::now(), 0, String::new());
    while Daemon::spawn(f.command(&["wait", "--timeout=700ms"])).unwrap().finish().unwrap().status != Some(0)
    {
        let reports = reports(f);
        assert!(started.elapsed().as_secs() < 90, "no remedy has worked: {reports:#?}");
        // A report can be out of date for a moment, so it has to stand twice. An error may have no remedy of its own,
        // if the drift that causes it is reported too.
        if reports.first().is_some_and(|first| std::mem::replace(&mut last, first.clone()) == *first) {
            let report = reports
                .iter()
                .find(|report| report.contains("pgbraid ") || report.contains(';'))
                .unwrap_or(&reports[0]);
            println!("{report}\n=> {:?}", follow_remedy(f, report));
            (count, last) = (count + 1, String::new());
        }
    }
    count
}

#[test]
fn random_schema_changes_end_equal_or_with_a_remedy_that_works() {
    for seed in seeds("PGBRAID_DRIFT_SEEDS", 0..3) {
        let (mut rng, mut f) = (Rng::with_seed(seed), Fixture::unpublished(SCHEMA));
        f.source.run(&format!("{WRITE}; SELECT write(1, i % 80) FROM generate_series(1, 400) i"));
        let publication = [OWN, ALL, "FOR ALL TABLES WITH (publish_via_partition_root)"][seed as usize % 3];
        if publication != OWN {
            f.publish(publication);
        }
        println!("seed {seed}, with {publication:?}");
        f.follow(&[]);
        for _ in 0..ROUNDS {
            let writers = Background::writers(
                &f.source,
                ["SELECT write(1 + (random() * 2)::int, (random() * 79)::int), pg_sleep(0.01)"],
            );
            let is_stopped = rng.bool();
            if is_stopped {
                f.kill();
            }
            for _ in 0..rng.usize(1..=MOST_CHANGES_IN_ROUND) {
                let change = random_change(&mut rng, &f.source, publication != OWN);
                println!("{change} => {:?}", f.source.attempt(&change).map(drop));
                writers.await_more(rng.u64(1..20));
            }
            if is_stopped {
                f.start(&[]);
            }
            println!("followed {} remedies", follow_remedies(&mut f));
            drop(writers);
            f.wait();
            assert_replica(&f.source, &f.target);
        }
    }
}
