//! Changes that the stream does not carry are noticed, and then repaired or reported with a remedy that works.

mod hints;
mod later_tables;
mod notice;
mod seeded;

use pgbraid_sandbox::Daemon;
use serde_json::Value;

use crate::operate::status;
use crate::support::{Db, Fixture};

const TABLE: &str = "CREATE TABLE t (id int PRIMARY KEY, v int, w int)";
const ROWS: &str = "INSERT INTO t SELECT i, i, -i FROM generate_series(1, 3) i";
const PARTITIONED: &str = "CREATE TABLE t (id int PRIMARY KEY, v int, w int) PARTITION BY RANGE (id);
    CREATE TABLE t1 PARTITION OF t FOR VALUES FROM (0) TO (3); CREATE TABLE t2 PARTITION OF t FOR VALUES FROM (3) TO (10)";
const VIA_ROOT: &str = "FOR TABLE t WITH (publish_via_partition_root)";
const ALL: &str = "FOR ALL TABLES";
/// In place of a publication: pgbraid makes its own.
const OWN: &str = "";

/// A subscription that has caught up, with three rows in `t`. No daemon is running.
fn subscribed(schema: &str, publication: &str) -> Fixture {
    let mut f = Fixture::unpublished(schema);
    f.source.run(ROWS);
    match publication {
        OWN => f.flags.push("--keyless=full".into()),
        _ => f.publish(publication),
    }
    f.catch_up(&[]);
    f
}

/// The block and the drift that need the user, each as its cause and its remedy.
fn reports(f: &Fixture) -> Vec<String> {
    let (status, text) = (status(f), |value: &Value| value.as_str().unwrap().to_owned());
    let drift = status["drift"].as_array().unwrap().iter().filter(|drift| drift["repairing"] == false);
    let drift = drift.map(|it| [&it["table"], &it["cause"], &it["remedy"]].map(text).join("\n"));
    status["error"].as_str().map(String::from).into_iter().chain(drift).collect()
}

#[track_caller]
fn await_report(f: &mut Fixture, phrase: &str) -> String {
    let mut found = None;
    f.until(&format!("a report with {phrase:?}"), |f| {
        found = reports(f).into_iter().find(|report| report.contains(phrase));
        found.is_some()
    });
    found.unwrap_or_default()
}

/// Does what a report says first: it runs the statements on the side that it names, or else the first command.
fn follow_remedy(f: &Fixture, report: &str) -> Result<(), String> {
    let lines: Vec<&str> = report.lines().map(str::trim).collect();
    if let Some(first) = lines.iter().position(|line| line.ends_with(';')) {
        let db = if lines[first - 1].contains("on the source") { &f.source } else { &f.target };
        return lines[first..].iter().take_while(|line| line.ends_with(';')).try_for_each(|sql| {
            db.attempt(sql).map(drop).map_err(|error| format!("{sql} has failed: {error}"))
        });
    }
    let command =
        lines.iter().find_map(|line| line.split_once("pgbraid ").filter(|(_, rest)| rest.contains("--name")));
    let words = command.ok_or_else(|| format!("there is no remedy in:\n{report}"))?.1.split(' ');
    let mut words: Vec<&str> = words.map(|word| word.trim_matches('\'')).collect();
    words.drain(1..3);
    words.extend((words[0] == "resync").then_some("--yes"));
    let outcome = Daemon::spawn(f.command(&words)).unwrap().finish().unwrap();
    if outcome.status == Some(0) { Ok(()) } else { Err(outcome.text) }
}

/// Each table of the source, with its partitions and in the source's columns, has the same rows on the target.
#[track_caller]
fn assert_replica(source: &Db, target: &Db) {
    let queries = "SELECT format('SELECT ROW(%s)::text FROM %s ORDER BY 1', string_agg(quote_ident(attname), ', '), c.oid::regclass)
                   FROM pg_class c JOIN pg_attribute ON attrelid = c.oid AND attnum > 0 AND NOT attisdropped
                   WHERE relkind IN ('r', 'p') AND relnamespace = 'public'::regnamespace AND NOT relispartition
                     AND EXISTS (SELECT FROM pg_publication_tables WHERE c.oid IN (to_regclass(tablename), pg_partition_root(to_regclass(tablename))))
                   GROUP BY c.oid";
    let queries = source.rows(queries);
    assert!(!queries.is_empty(), "no table is published");
    for sql in queries {
        assert_eq!(target.attempt(&sql).map_err(|error| error.to_string()), Ok(source.rows(&sql)), "{sql}");
    }
}

/// The report stands in the way of `wait` and `verify`, until its remedy has made the sides equal.
#[track_caller]
fn expect_working_remedy(f: &mut Fixture, phrase: &str) -> String {
    let report = await_report(f, phrase);
    f.expect(&["wait", "--timeout=300ms"], 5, &[]);
    follow_remedy(f, &report).unwrap();
    f.wait();
    assert_replica(&f.source, &f.target);
    f.until("the list of drift to be empty", |f| status(f)["drift"] == serde_json::json!([]));
    report
}
