//! `pgbraid verify`: no false alarm, no missed row, and a repair that does not race the stream.

mod contents;
mod live;
mod repair;
mod shared;
mod stalled;

use pgbraid_sandbox::Daemon;
use serde_json::Value;

use crate::support::{Fixture, until};

const ITEM: &str = "CREATE TABLE item (id int PRIMARY KEY, note text)";
const DRIFT: &str = "UPDATE item SET note = 'y' WHERE id = 7; DELETE FROM item WHERE id = 13; INSERT INTO item VALUES (999999)";
const DRIFTED: [&str; 4] =
    ["1 extra, 1 changed, 1 missing", "changed (id)=(7)", "missing (id)=(13)", "extra   (id)=(999999)"];

fn items(count: u32) -> String {
    format!("INSERT INTO item SELECT n, 'x' FROM generate_series(1, {count}) n")
}

/// Runs `verify --json`, which must exit with this status.
#[track_caller]
fn report(f: &Fixture, flags: &[&str], status: i32) -> Value {
    let text = f.expect(&[&["verify", "--json"], flags].concat(), status, &[]);
    serde_json::from_str(text.lines().find(|line| line.starts_with('{')).expect(&text)).unwrap()
}

/// A line for each table of a report: its name, its verdict, and its extra, changed and missing rows.
fn verdicts(report: &Value) -> Vec<String> {
    let line = |table: &Value| {
        let [name, verdict] = ["table", "verdict"].map(|field| table[field].as_str().unwrap());
        let [extra, changed, missing] =
            ["extra", "changed", "missing"].map(|kind| &table["differences"][kind]);
        format!("{name} {verdict} {extra} {changed} {missing}")
    };
    report["tables"].as_array().unwrap().iter().map(line).collect()
}

/// Starts a command, and waits until it has printed a phrase.
#[track_caller]
fn start_until(f: &Fixture, arguments: &[&str], phrase: &str) -> Daemon {
    let mut running = Daemon::spawn(f.command(arguments)).unwrap();
    until(phrase, || {
        assert!(!running.has_exited().unwrap(), "it ended without {phrase:?}:\n{}", running.log());
        running.log().contains(phrase)
    });
    running
}

#[test]
fn differing_rows_are_named_by_key_in_text_and_json() {
    let mut f = Fixture::new(&format!("{ITEM}; CREATE TABLE other (id int PRIMARY KEY)"));
    f.source.run(&items(20_000));
    f.follow(&[]);
    f.expect(&["verify"], 0, &["Of 2 table(s) with 20000 row(s)", "2 equal"]);
    f.target.run(DRIFT);
    let repair = "pgbraid verify --name sub --repair --table '\"public\".\"item\"'\n";
    f.expect(&["verify"], 3, &[&DRIFTED[..], &["1 equal, 1 different", repair]].concat());
    f.expect(&["verify", "--table=oth*"], 0, &["Of 1 table(s)"]);

    f.target.run("DELETE FROM item WHERE id BETWEEN 100 AND 5099");
    f.expect(&["verify", "--show=2", "--workers=1"], 3, &["5001 missing", "and 4999 more"]);
    let report = report(&f, &["--show=1"], 3);
    assert_eq!(verdicts(&report), ["item differs 1 1 5001", "other equal 0 0 0"]);
    assert_eq!(
        report["tables"][0]["rows"][1],
        serde_json::json!({"difference": "changed", "key": {"id": "7"}})
    );
    assert_eq!(report["tables"][0]["target_rows"], 15_000);
    assert_eq!(report["source_lsn"], report["target_lsn"]);
    f.source.until("SELECT count(*) = 1 FROM pg_replication_slots");
}

#[test]
fn wrong_arguments_are_refused_with_the_remedy() {
    let f = Fixture::new(ITEM);
    f.expect(&["verify"], 1, &["no subscription \"sub\""]);
    f.catch_up(&[]);
    f.expect(&["verify", "--table=nope"], 1, &["no table of the subscription matches nope", "\"item\""]);
    f.expect(&["verify", "--workers=0"], 2, &["from 1 to 64"]);
    let elsewhere = f.another("sub", &f.source_server().admin().into(), &f.target);
    elsewhere.expect(&["verify", "--repair"], 1, &["--source is not the database"]);
}

#[test]
fn a_table_that_cannot_be_read_is_never_called_equal() {
    let f = Fixture::new(&format!("{ITEM}; CREATE TABLE narrow (id int PRIMARY KEY, v int)"));
    f.source.run(&items(3));
    f.catch_up(&[]);
    f.source.run("CREATE TABLE late (id int PRIMARY KEY)");
    f.expect(&["verify"], 1, &["\"late\" was not compared", "not copied yet", "2 equal, 1 not compared"]);
    f.target.run("ALTER TABLE narrow DROP v");
    f.expect(&["verify", "--repair"], 3, &["column \"v\" is missing on the target", "ADD COLUMN"]);
}
