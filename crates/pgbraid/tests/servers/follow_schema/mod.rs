//! Under `--follow-schema`, the target gets the source's commands, and keeps the source's rows.

mod blocks;
mod commands;
mod django;
mod large;
mod lifecycle;
mod privileges;
pub mod seeded;

use crate::support::{Db, Fixture};

const TABLE: &str = "CREATE TABLE t (id int PRIMARY KEY, v int)";
const ROWS: &str = "INSERT INTO t SELECT i, i FROM generate_series(1, 3) i";
/// Before version 15, `public` had this grant and another owner.
pub const PUBLIC: &str = "ALTER SCHEMA public OWNER TO postgres; GRANT ALL ON SCHEMA public TO PUBLIC";

/// Two databases with this schema, for a subscription that follows it and has its own publication.
#[track_caller]
fn fixture(schema: &str) -> Fixture {
    let mut f = Fixture::unpublished(&format!("{PUBLIC}; {schema}"));
    f.flags.push("--follow-schema".into());
    f
}

/// A running subscription with three rows in `t`.
#[track_caller]
fn following() -> Fixture {
    let mut f = fixture(TABLE);
    f.source.run(ROWS);
    f.follow(&[]);
    f
}

/// A table with more pages than a command sends, although it has few rows.
fn large_table(name: &str) -> String {
    format!(
        "CREATE TABLE {name} (id int PRIMARY KEY, v int, pad text DEFAULT repeat('x', 500)) WITH (fillfactor = 10)"
    )
}

fn large_rows(name: &str) -> String {
    format!("INSERT INTO {name} SELECT i, i FROM generate_series(1, 1200) i")
}

/// The statements of `pg_dump --schema-only`, without what pgbraid has added.
pub fn dump(db: &Db, newer: &Db) -> Vec<String> {
    let mut command = newer.installation.command("pg_dump");
    command.args(["--schema-only", "--no-publications", "--exclude-schema=pgbraid", &db.conninfo()]);
    let text = pgbraid_sandbox::run(&mut command).unwrap();
    let added = db.rows(
        "SELECT format('ALTER TABLE ONLY %s.%I REPLICA IDENTITY FULL;', relnamespace::regnamespace, relname)
         FROM pg_class c JOIN pg_type ON typname = 'keyless_' || c.oid",
    );
    let is_compared = |block: &&str| {
        !block.trim_start().starts_with(['-', '\\'])
            && !block.contains("pgbraid")
            && !added.contains(&block.trim().into())
    };
    text.split("\n\n").filter(is_compared).map(|block| block.trim().to_owned()).collect()
}

/// Only from version 18 on do NOT NULL constraints have names.
fn without_not_null_names(statement: &str) -> String {
    let words: Vec<&str> = statement.split(' ').collect();
    let starts_name = |at: usize| matches!(words[at..], ["CONSTRAINT", _, "NOT", ..]);
    let kept = (0..words.len()).filter(|&at| !starts_name(at) && (at == 0 || !starts_name(at - 1)));
    kept.map(|at| words[at]).collect::<Vec<_>>().join(" ")
}

/// Compares the schemas and the rows.
#[track_caller]
pub fn assert_alike(f: &Fixture) {
    assert_same_schema(&f.source, &f.target);
    f.assert_equal(&[]);
}

#[track_caller]
pub fn assert_same_schema(source: &Db, target: &Db) {
    let newer = if source.version() > target.version() { source } else { target };
    let [source, target] = [source, target].map(|db| match source.version() == target.version() {
        true => dump(db, newer),
        false => dump(db, newer).iter().map(|it| without_not_null_names(it)).collect(),
    });
    let only = |ours: &[String], theirs: &[String]| {
        ours.iter().filter(|it| !theirs.contains(it)).cloned().collect::<Vec<_>>().join("\n")
    };
    assert!(
        source == target,
        "only the source has:\n{}\nonly the target has:\n{}",
        only(&source, &target),
        only(&target, &source)
    );
}

/// Waits until the daemon has caught up, and compares the schemas and the rows.
#[track_caller]
fn settle(f: &mut Fixture) {
    f.wait();
    assert_alike(f);
}

#[test]
fn no_check_suggests_by_hand_what_is_still_in_the_stream() {
    let mut f = fixture("CREATE TABLE t (id int PRIMARY KEY, old int NOT NULL)");
    f.follow(&[]);
    f.stop();
    f.source.run("CREATE TABLE late (id serial PRIMARY KEY); ALTER TABLE t ADD v int, DROP old");
    let report = f.expect(&["check"], 0, &["do not match the target's yet"]);
    let refusal = f.expect(&["cutover", "--dry-run", "--reverse"], 3, &["is not running"]);
    let all = [&*report, &refusal, &f.expect(&["verify"], 1, &["may still be in the stream"])].concat();
    for statement in ["CREATE TABLE", "CREATE SEQUENCE", "ALTER TABLE"] {
        assert!(!all.contains(statement), "{all}");
    }
    f.start(&[]);
    f.paste(&report, "wait", "");
    settle(&mut f);
}
