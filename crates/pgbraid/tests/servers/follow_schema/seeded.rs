//! Random commands under load, with kills and crashes. `PGBRAID_DDL_SEEDS=100..200` chooses the seeds.

use fastrand::Rng;

use super::*;
use crate::support::{Background, ledger, seeds};

const STEPS: usize = 24;

pub const SCHEMA: &str = "
    CREATE SCHEMA s; CREATE TYPE s.e AS ENUM ('l0', 'l1');
    CREATE TABLE s.t (id int PRIMARY KEY, v int, e s.e); CREATE TABLE s.keyless (id int, v int);
    CREATE TABLE s.p (id int PRIMARY KEY, v int) PARTITION BY RANGE (id);
    CREATE TABLE s.p0 PARTITION OF s.p FOR VALUES FROM (0) TO (20);
    CREATE FUNCTION write(kind int, id int) RETURNS void LANGUAGE plpgsql AS $$
    DECLARE name text; columns text; values text;
    BEGIN
        SELECT c.oid::regclass, string_agg(quote_ident(attname), ', '),
               string_agg(CASE atttypid WHEN 's.e'::regtype THEN 'enum_last(NULL::s.e)' ELSE (random() * 99)::int::text END, ', ')
        INTO name, columns, values FROM pg_class c JOIN pg_attribute ON attrelid = c.oid AND attnum > 1 AND NOT attisdropped AND attgenerated = ''
        WHERE relkind IN ('r', 'p') AND relnamespace = 's'::regnamespace AND NOT relispartition GROUP BY c.oid ORDER BY random() LIMIT 1;
        EXECUTE format((ARRAY['INSERT INTO %s (id, %s) VALUES (%4$s, %3$s)', 'UPDATE %s SET (%s) = ROW(%s) WHERE id = %s',
                              'DELETE FROM %s WHERE id = %4$s'])[kind], name, columns, values, id);
    EXCEPTION WHEN integrity_constraint_violation THEN NULL;
    END $$";
pub const WRITES: &str = "SELECT write(1 + i % 3, (random() * 79)::int) FROM generate_series(1, 12) i";

fn pick(rng: &mut Rng, db: &Db, sql: &str) -> String {
    rng.choice(db.attempt(&format!("{sql} ORDER BY 1")).unwrap_or_default())
        .unwrap_or_else(|| "absent".into())
}

/// The source may refuse the command.
fn random_command(rng: &mut Rng, db: &Db) -> String {
    let named = "SELECT oid::regclass::text FROM pg_class WHERE relnamespace = 's'::regnamespace AND";
    let table = pick(rng, db, &format!("{named} relkind IN ('r', 'p') AND NOT relispartition"));
    let leaf = pick(rng, db, &format!("{named} relkind = 'r' AND relispartition"));
    let numbers = format!(
        "SELECT attname FROM pg_attribute WHERE attrelid = '{table}'::regclass AND attnum > 1 AND atttypid IN (20, 23)"
    );
    let (column, label) = (pick(rng, db, &numbers), pick(rng, db, "SELECT enumlabel FROM pg_enum"));
    let (new, low, alter) = (format!("n{}", rng.u32(..)), 20 * rng.u32(0..4), format!("ALTER TABLE {table}"));
    match rng.u32(0..23) {
        0 => format!("{alter} ALTER {column} TYPE int USING {column} + random() * 9"),
        1 => format!("{alter} ALTER {column} TYPE bigint"),
        2 => format!("{alter} ADD {new} int DEFAULT pg_backend_pid()"),
        3 => format!("{alter} ADD {new} int DEFAULT random() * 99"),
        4 => format!("{alter} DROP {column} CASCADE; {alter} ADD {column} int"),
        5 => format!("{alter} RENAME {column} TO {new}"),
        6 => format!("{alter} RENAME TO {new}"),
        7 => format!("ALTER TYPE s.e RENAME VALUE '{label}' TO '{new}'"),
        8 => format!("ALTER TYPE s.e ADD VALUE '{new}'"),
        // Only before version 18 is this accepted for a partitioned table.
        9 if pick(rng, db, &format!("SELECT relkind FROM pg_class WHERE oid = '{table}'::regclass"))
            == "r" =>
        {
            format!("{alter} SET UNLOGGED; DELETE FROM {table} WHERE id % 7 = 0; {alter} SET LOGGED")
        }
        10 => format!("TRUNCATE {leaf}"),
        11 => format!("DROP TABLE {leaf}"),
        12 => format!("ALTER TABLE s.p DETACH PARTITION {leaf}"),
        13 => format!("CREATE TABLE s.{new} PARTITION OF s.p FOR VALUES FROM ({low}) TO ({low} + 20)"),
        14 => format!("CREATE TABLE s.{new} AS SELECT id, (random() * 9)::int AS v FROM {table}"),
        15 => format!("CREATE INDEX {new} ON {table} ({column})"),
        16 => format!("{alter} ADD CONSTRAINT {new} PRIMARY KEY (id)"),
        17 => format!("ALTER TABLE s.big ADD {new} int DEFAULT random() * 99"),
        18 => format!("ALTER TABLE account ADD {new} float DEFAULT random()"),
        19 => format!("ALTER TABLE entry ADD {new} timestamptz DEFAULT now(); SELECT transfer(9)"),
        20 => format!(
            "CREATE TABLE s.{new} (id int, v int); INSERT INTO s.{new} VALUES (1); DROP TABLE s.{new}"
        ),
        21 => format!(
            "CREATE TABLE s.{new} (id int); INSERT INTO s.{new} SELECT max(id) FROM s.big; ALTER TABLE s.{new} ADD FOREIGN KEY (id) REFERENCES s.big"
        ),
        _ => format!("COMMENT ON TABLE {table} IS '{new}'"),
    }
}

pub fn random_transaction(rng: &mut Rng, db: &Db) -> String {
    let (command, other) = (random_command(rng, db), random_command(rng, db));
    match rng.u32(0..6) {
        0 => format!("{WRITES}; {command}; {WRITES}; {other}"),
        1 => format!("DO $do$ BEGIN EXECUTE $sql${command}$sql$; END $do$; {WRITES}"),
        2 => format!(
            "BEGIN; SAVEPOINT s; {other}; {WRITES}; ROLLBACK TO s; {command}; RELEASE s; {WRITES}; COMMIT"
        ),
        _ => command,
    }
}

#[test]
fn random_commands_with_kills_and_crashes_end_with_equal_schemas_and_rows() {
    for seed in seeds("PGBRAID_DDL_SEEDS", 0..2) {
        let mut rng = Rng::with_seed(seed);
        let mut f = fixture(&format!("{} {SCHEMA}; {}", ledger::SCHEMA, large_table("s.big")));
        f.source.run(&format!("{}; {WRITES}", large_rows("s.big")));
        println!("seed {seed}");
        let writers = Background::writers(
            &f.source,
            ["SELECT write(1 + (random() * 2)::int, (random() * 79)::int), pg_sleep(0.01)"],
        );
        let clerks = Background::writers(&f.source, ["SELECT transfer(1), pg_sleep(0.01)"]);
        f.start(&[]);
        // Half of the runs begin their commands during the initial copy, when the target is no prefix yet.
        let auditor = (seed % 2 == 0).then(|| {
            f.wait();
            ledger::auditor(&f.target)
        });
        f.target.until("SELECT count(*) > 0 FROM pgbraid.member");
        for _ in 0..STEPS {
            let sql = random_transaction(&mut rng, &f.source);
            println!("{sql} => {:?}", f.source.clone().attempt(&sql).map(drop));
            clerks.await_more(rng.u64(1..8));
            let fault = rng.u32(0..16);
            match fault {
                0..=2 => {
                    f.kill();
                    f.start(&[]);
                }
                3 => f.crash_target(),
                4 => f.crash_source(),
                _ => continue,
            }
            println!("fault {fault}");
            [&f.source, &f.target].iter().for_each(|db| db.disconnect());
        }
        drop((writers, clerks));
        settle(&mut f);
        drop(auditor);
    }
}
