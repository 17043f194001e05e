//! Handing over to the target, and going back.

mod checks;
mod fence;
mod hooks;
mod pgbouncer;
mod proof;
mod recovery;
mod reverse;
mod unsent;
mod upgrade;

use pgbraid_sandbox::Daemon;

use crate::support::{Db, Fixture, assert_says};

const SHOP: &str =
    "CREATE TABLE sale (id serial PRIMARY KEY, note text); CREATE TABLE stock (id int PRIMARY KEY)";
const SELL: &str = "INSERT INTO sale DEFAULT VALUES";
const TRIGGERS: &str = "pg_trigger WHERE tgname LIKE 'pgbraid%'";

/// A running subscription with a publication of its own, and a first sale.
fn shop() -> Fixture {
    let mut f = Fixture::unpublished(SHOP);
    f.source.run(SELL);
    f.follow(&[]);
    f
}

fn begin_cutover(f: &Fixture, flags: &[&str]) -> Daemon {
    Daemon::spawn(f.command(&[&["cutover", "--yes"], flags].concat())).unwrap()
}

/// Runs a cutover that succeeds and ends the daemon. Returns what it printed.
#[track_caller]
fn cut_over(f: &mut Fixture, flags: &[&str]) -> String {
    let text = f.expect_of(begin_cutover(f, flags), 0, &["The target has taken over"]);
    let log = f.await_exit(0, &["is cut over"]);
    assert!(!log.rsplit("streaming from").next().unwrap().contains("trying again"), "{log}");
    text
}

/// The subscription in the other direction, with its daemon running.
#[track_caller]
fn way_back(f: &Fixture) -> Fixture {
    let mut back = f.another("sub", &f.target, &f.source);
    (back.subscriber.source, back.subscriber.target) =
        (f.subscriber.target.clone(), f.subscriber.source.clone());
    back.flags.clear();
    back.follow(&["--exit-on-error"]);
    back
}

#[track_caller]
fn assert_fenced(db: &Db, sql: &str) {
    assert_says(&db.attempt(sql).expect_err(sql).0, &["pgbraid cutover has stopped writes"]);
}

fn await_fenced(f: &mut Fixture) {
    f.until("the fence to close", |f| {
        f.expect(&["status", "--json"], 0, &[]).contains(r#""cutover":"fenced""#)
    });
}

/// Starts a cutover of [`shop`], and returns once it waits for a session that has run `sql` under the open fence.
fn cutover_behind_writer(f: &Fixture, sql: &str, flags: &[&str]) -> (Daemon, Db) {
    let obstacle = f.source.begin("LOCK stock IN ROW EXCLUSIVE MODE");
    let cutover = begin_cutover(f, flags);
    f.source.until(&format!("SELECT count(*) = 1 FROM {TRIGGERS}"));
    let writer = f.source.begin(sql);
    drop(obstacle);
    f.source.until(&format!("SELECT count(*) >= 2 FROM {TRIGGERS}"));
    (cutover, writer)
}

/// Starts a cutover of [`shop`], and returns once it has drained and waits for the session, to set a sequence.
fn cutover_held_before_its_commit(f: &Fixture, flags: &[&str]) -> (Daemon, Db) {
    // If the session began any earlier, it would block the creation of the reverse subscription's slot.
    let (cutover, writer) = cutover_behind_writer(f, SELL, flags);
    let holder = f.target.begin("ALTER SEQUENCE sale_id_seq CACHE 1");
    writer.run("COMMIT");
    f.target
        .until("SELECT count(*) > 0 FROM pg_locks WHERE relation = 'sale_id_seq'::regclass AND NOT granted");
    (cutover, holder)
}
