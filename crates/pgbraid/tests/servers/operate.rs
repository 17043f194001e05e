//! `status`, `set`, `pause` and `resume`.

use pgbraid_sandbox::Daemon;
use serde_json::Value;

use crate::metrics::Endpoint;
use crate::streams::rows;
use crate::support::{Fixture, assert_says, hints, ledger};

const ITEM: &str = "CREATE TABLE item (id int PRIMARY KEY, note text)";
const WRITERS: &str = "pg_stat_activity WHERE application_name LIKE 'pgbraid writer%'";
const WALSENDER: &str = "SELECT active_pid FROM pg_replication_slots";

pub fn status(f: &Fixture) -> Value {
    serde_json::from_str(&f.expect(&["status", "--json"], 0, &[])).unwrap()
}

fn await_status(f: &mut Fixture, what: &str, holds: impl Fn(&Value) -> bool) -> Value {
    let mut last = Value::Null;
    f.until(what, |f| {
        last = status(f);
        holds(&last)
    });
    last
}

fn lag(status: &Value) -> f64 {
    status["lag_seconds"].as_f64().unwrap()
}

#[test]
fn status_follows_a_subscription_from_its_copy_to_its_stop() {
    let mut f = Fixture::new(ITEM);
    f.expect(&["status"], 1, &["no subscription"]);
    f.source.run(&rows(1, 3));
    let gate = f.target.gate("item", "id = 2");
    f.start(&[]);
    f.target.await_lock_wait("pgbraid copy");
    let copying = status(&f);
    assert_eq!((&copying["state"], &copying["tables"][0]["state"]), (&"copying".into(), &"waiting".into()));
    drop(gate);

    f.source.run("DO $$ BEGIN FOR n IN 1..50 LOOP UPDATE item SET note = n WHERE id = 1; END LOOP; END $$");
    f.wait();
    let idle = await_status(&mut f, "no lag", |it| it["lag_bytes"] == 0 && it["counters"]["collapsed"] == 49);
    assert!(
        idle["state"] == "streaming" && idle["writers"] == 4 && lag(&idle) == 0.0 && idle["error"].is_null(),
        "{idle}"
    );
    assert!(idle["retained_wal_bytes"].as_u64() > Some(0) && idle["tables"][0]["state"] == "ready", "{idle}");
    f.expect(&["status"], 0, &["streaming, with 4 writer(s)", "1 of 1 ready", "collapsing saved 49"]);

    f.kill();
    f.source.run(&rows(4, 4));
    let stopped = await_status(&mut f, "it to be stopped", |it| it["state"] == "stopped");
    assert!(stopped["lag_bytes"].as_u64() > Some(0) && lag(&stopped) > 0.0, "{stopped}");
    f.expect(&["status"], 0, &["no daemon is running"]);
}

#[test]
fn the_command_that_starts_a_stopped_daemon_keeps_its_flags_and_undoes_no_later_choice() {
    let mut f = Fixture::new(ITEM);
    let config = tempfile::NamedTempFile::new().unwrap();
    std::fs::write(&config, "writers = 2").unwrap();
    f.follow(&["--on-conflict=Source_Wins", "--spool-dir=.", "--config", config.path().to_str().unwrap()]);
    let conflict = |f: &Fixture, id| {
        f.target.run(&format!("INSERT INTO item VALUES ({id}, 'target')"));
        f.source.run(&format!("INSERT INTO item VALUES ({id}, 'source')"));
    };
    f.stop();
    conflict(&f, 1);
    std::fs::write(&config, "writers = 3").unwrap();
    f.start_pasted(&f.expect(&["status"], 0, &["--spool-dir=/"]), "run");
    f.settle();
    assert_eq!(f.target.count(WRITERS), 3);

    f.expect(&["set", "on-conflict=stop", "writers=5"], 0, &[]);
    f.stop();
    conflict(&f, 2);
    f.start_pasted(&f.expect_wait_timeout(&["No daemon runs"]), "run");
    f.await_blocked("(id)=(2)");
    f.await_log("the option writers replaces the value \"5\"");

    f.stop();
    f.catch_up(&["--on-conflict=source-wins"]);
    assert!(!f.expect(&["status"], 0, &["Start its daemon."]).contains("pgbraid run"));
}

#[test]
fn lag_grows_from_the_commit_while_it_is_blocked_or_waits_for_a_lock() {
    for (obstacle, state) in [("INSERT INTO item VALUES (1); COMMIT", "blocked"), ("LOCK item", "streaming")]
    {
        let mut f = Fixture::new(ITEM);
        f.follow(&[]);
        let holder = f.target.begin(obstacle);
        let before: f64 = f.source.value(&format!("{}; SELECT extract(epoch FROM now())", rows(1, 1)));
        let late = await_status(&mut f, "lag to grow", |it| lag(it) > 2.0 && it["state"] == state);
        assert!(lag(&late) <= f.source.value::<f64>("SELECT extract(epoch FROM now())") - before, "{late}");
        assert_eq!(
            late["error"].as_str().is_some_and(|error| error.contains("item_pkey")),
            state == "blocked"
        );
        holder.run("DELETE FROM item; COMMIT");
        f.settle();
        await_status(&mut f, "no lag", |it| {
            lag(it) == 0.0 && it["state"] == "streaming" && it["error"].is_null()
        });
    }
}

#[test]
fn status_and_watch_outlast_a_source_that_is_down() {
    let mut f = Fixture::new(ITEM);
    f.follow(&[]);
    let watch = pgbraid_sandbox::Daemon::spawn(f.command(&["status", "--watch", "--json"])).unwrap();
    f.source_server().stop(pgbraid_sandbox::Shutdown::Immediate).unwrap();
    let down = await_status(&mut f, "the outage to show", |it| it["state"] == "blocked");
    assert!(down["error"].as_str().unwrap().contains("source") && down["source_error"].is_string(), "{down}");
    f.source_server().start().unwrap();
    f.wait();
    f.until("the watch to see it", |_| {
        watch.log().lines().last().is_some_and(|line| line.contains(r#""state":"streaming""#))
    });
    assert!(watch.stop().unwrap().lines().all(|line| serde_json::from_str::<Value>(line).is_ok()));
}

#[test]
fn writers_and_memory_change_under_load_without_a_new_stream() {
    let mut f = Fixture::new(&format!("{ITEM}; {}", ledger::SCHEMA));
    f.follow(&["--max-writers=12"]);
    let (clerks, _auditor) = (ledger::clerks(&f.source, 3), ledger::auditor(&f.target));
    let (walsender, large) = (f.source.rows(WALSENDER), f.source.begin(&rows(1, 9000)));
    for (count, memory) in [(12, "1MB"), (1, "64MB"), (6, "2MB")] {
        f.expect(&["set", &format!("writers={count}"), &format!("memory={memory}")], 0, &[]);
        f.until("the writers to follow", |f| f.target.count(WRITERS) == count);
        clerks.await_more(100);
    }
    assert_eq!(f.source.rows(WALSENDER), walsender);
    large.run("COMMIT");
    drop(clerks);
    f.settle();
    f.expect(&["set", "writers=13"], 2, &["--max-writers, 12"]);
    f.expect(&["set", "writers=0"], 2, &["1 to 64"]);
    f.expect(&["set", "colour=red"], 2, &["the keys are writers"]);
}

#[test]
fn a_setting_lasts_until_run_is_given_that_option() {
    let mut f = Fixture::new(ITEM);
    f.catch_up(&[]);
    f.expect(&["set", "writers=2", "on_missing=skip"], 0, &["when pgbraid run starts"]);
    for (flags, writers) in [(&[][..], 2), (&["--writers=3"], 3), (&[], 4)] {
        f.follow(flags);
        let status = await_status(&mut f, "the writers", |it| it["writers"] == writers);
        assert_eq!(status["settings"]["on-missing"], "skip");
        f.stop();
    }
}

#[test]
fn a_policy_that_is_set_unblocks_the_daemon() {
    let mut f = Fixture::new(ITEM);
    f.follow(&[]);
    f.target.run("INSERT INTO item VALUES (1)");
    f.source.run(&rows(1, 1));
    f.await_blocked("item_pkey");
    assert!(!f.expect(&["status"], 0, &["blocked"]).contains("keep up"));
    let changed = f.expect(&["set", "on-conflict=source-wins"], 0, &[]);
    f.settle();
    assert!(!f.paste(&changed, "set on-conflict=stop", "").contains("again"));
    f.target.run("INSERT INTO item VALUES (2)");
    f.source.run(&rows(2, 2));
    f.await_blocked("(id)=(2)");
}

#[test]
fn a_pause_holds_at_a_boundary_with_no_locks_and_outlasts_a_restart() {
    let mut f = Fixture::new(&format!("{ITEM}; {}", ledger::SCHEMA));
    f.follow(&[]);
    let (clerks, _auditor) = (ledger::clerks(&f.source, 2), ledger::auditor(&f.target));
    let large = f.source.begin(&rows(1, 9000));
    ledger::await_arrivals(&f.target);
    f.expect(&["pause"], 0, &["is paused at"]);
    let entries = f.target.count("entry");
    f.target.run("ALTER TABLE item ADD more int; ALTER TABLE entry ADD more int");
    large.run("ALTER TABLE item ADD more int; UPDATE item SET more = 1; COMMIT");
    f.kill();
    f.start(&[]);
    f.await_log("paused at");
    await_status(&mut f, "lag to grow", |it| it["state"] == "paused" && lag(it) > 0.5);
    f.expect(&["wait", "--timeout=200ms"], 5, &[]);
    assert_eq!(f.target.count("entry"), entries);
    f.expect(&["resume"], 0, &["no longer paused"]);
    drop(clerks);
    f.settle();
}

#[test]
fn json_logs_are_one_object_a_line_even_for_an_error_about_odd_data() {
    let mut f = Fixture::new("CREATE TABLE item (id text PRIMARY KEY)");
    f.follow(&["--log-format=json", "--exit-on-error"]);
    let odd = r"INSERT INTO item VALUES (E'a\n\x1b[2J' || repeat('x', 1000))";
    f.target.run(odd);
    f.source.run(odd);
    let log = f.await_exit(1, &["item_pkey"]);
    assert!(!log.contains('\x1b') && !log.contains(&"x".repeat(300)), "{log}");
    for line in log.lines() {
        let entry: Value = serde_json::from_str(line).unwrap();
        assert!(["timestamp", "level", "message"].iter().all(|key| entry[key].is_string()), "{line}");
    }
}

#[test]
fn a_lock_on_the_target_is_named_with_its_holder_until_it_ends() {
    let mut f = Fixture::new("CREATE TABLE item (id int PRIMARY KEY)");
    f.follow(&["--metrics=0"]);
    let holder = f.target.begin("LOCK item /* nightly report */; SELECT 4111, 'secret'");
    let pid: u64 = f.target.value("SELECT pid FROM pg_stat_activity WHERE query LIKE 'BEGIN; LOCK item%'");
    f.source.run("INSERT INTO item VALUES (1)");
    let wait = Daemon::spawn(f.command(&["wait"])).unwrap();
    let remedy = format!("SELECT pg_terminate_backend({pid});");
    assert_says(&f.await_log(&remedy), &["a lock on public.item", "nightly report", "idle in transaction"]);
    let found = status(&f);
    assert_eq!((&found["state"], &found["lock_wait"]["blocker_pid"]), (&"blocked".into(), &pid.into()));
    assert!(found["lock_wait"]["blocker_seconds"].as_u64() >= Some(5), "{found}");
    let samples = Endpoint::of(f.daemon()).await_health(503, "blocked");
    assert!(samples["pgbraid_lock_wait_seconds"] >= 5.0, "{samples:?}");
    let blocker = samples.keys().find(|name| name.contains("pgbraid_blocker_age_seconds")).unwrap();
    assert_says(blocker, &[&format!("pid=\"{pid}\""), "query=\"BEGIN; LOCK item ; SELECT ?, ?\""]);
    f.until("wait to name the lock", |_| wait.log().contains("nightly report"));

    holder.run("PREPARE TRANSACTION 'left over'");
    f.await_log("prepared transaction 'left over'");
    f.target.run("ROLLBACK PREPARED 'left over'");
    f.expect_of(wait, 0, &[]);
    assert_eq!(f.await_log("no longer waiting for a lock").matches(&remedy).count(), 1);
    f.assert_equal(&[]);
}

#[test]
fn a_lock_on_the_state_is_named_too() {
    let mut f = Fixture::new("CREATE TABLE item (id int PRIMARY KEY)");
    f.follow(&["--metrics=0"]);
    let holder = f.target.begin("LOCK pgbraid.progress");
    f.source.run("INSERT INTO item VALUES (1)");
    f.expect(
        &["status"],
        1,
        &["cannot read pgbraid's state", "LOCK pgbraid.progress", "pg_terminate_backend"],
    );
    f.await_log("a lock on pgbraid.progress");
    Endpoint::of(f.daemon()).await_health(503, "blocked");
    drop(holder);
    f.await_log("no longer waiting for a lock");
    f.settle();
}

#[test]
fn a_block_has_its_fields_is_logged_once_and_its_command_runs_as_pasted() {
    let mut f = Fixture::new("CREATE TABLE item (id int PRIMARY KEY)");
    f.follow(&[]);
    f.target.run("INSERT INTO item VALUES (1)");
    f.source.run("INSERT INTO item VALUES (1)");
    let (lsn, _) = f.await_blocked("item_pkey");
    let epoch: u64 = f.target.value("SELECT epoch FROM pgbraid.progress");
    f.until("two more attempts", |f| {
        let found = status(f);
        let fields = ["state", "error_lsn", "error_table", "error_sqlstate"].map(|key| found[key].as_str());
        assert_eq!(fields, ["blocked", &lsn, r#""public"."item""#, "23505"].map(Some));
        f.target.value::<u64>("SELECT epoch FROM pgbraid.progress") > epoch + 2
    });
    assert_eq!(f.log().matches("error:").count(), 1);

    let folder = tempfile::tempdir().unwrap();
    let config = format!("name = 'sub'\ntarget = \"{}\"", f.target.conninfo());
    std::fs::write(folder.path().join("my shop.toml"), config).unwrap();
    let program = std::process::Command::new(&f.subscriber.program);
    let paste = |f: &Fixture, start: &str| {
        let mut status = hints::pasted(&program, "  pgbraid status -c 'my shop.toml'", "", "");
        status.current_dir(&folder);
        let shown = f.expect_of(Daemon::spawn(status).unwrap(), 0, &[]);
        f.expect_of(Daemon::spawn(hints::pasted(&program, &shown, start, "")).unwrap(), 0, &[])
    };
    assert_says(&paste(&f, "skip"), &["pgbraid verify --name sub --config"]);
    f.settle();

    for (on_target, on_source, cause, command) in [
        (
            "INSERT INTO item VALUES (2)",
            "INSERT INTO item VALUES (2)",
            "(id)=(2)",
            "set --name sub on-conflict=source-wins",
        ),
        (
            "DELETE FROM item WHERE id = 1",
            "UPDATE item SET id = 3 WHERE id = 1",
            "is missing",
            "set --name sub on-missing=insert",
        ),
    ] {
        f.target.run(on_target);
        f.source.run(on_source);
        f.await_blocked(cause);
        paste(&f, command);
        f.settle();
    }
}
