//! The reverse subscription.

use super::*;
use crate::support::{hints, ledger, suggested_sql};

#[test]
fn two_databases_of_one_cluster_take_turns_with_no_copy_and_no_loop() {
    let first = Fixture::unpublished(ledger::SCHEMA);
    let second = Db::from(first.source_server().create_database("").unwrap());
    second.run(ledger::SCHEMA);
    let mut f = first.another("sub", &first.source, &second);
    f.follow(&[]);
    for _ in 0..3 {
        let clerks = ledger::clerks(&f.source, 2);
        clerks.await_more(20);
        cut_over(&mut f, &["--reverse"]);
        drop(clerks);
        f.assert_equal(&[]);
        f.target.run("SELECT transfer(1)");
        f = way_back(&f);
        f.assert_equal(&[]);
        assert_fenced(&f.target, "SELECT transfer(1)");
        assert_eq!((f.slots().len(), f.source.count(TRIGGERS)), (1, 0));
        assert!(!f.log().contains("cop"), "{}", f.log());
    }
    cut_over(&mut f, &[]);
    f.target.run("SELECT transfer(1)");
    assert!(f.slots().is_empty());
}

#[test]
fn the_printed_command_runs_the_reverse_subscription_for_an_owner_who_is_no_superuser() {
    let mut f = Fixture::with_databases("", "");
    for db in [&f.source, &f.target] {
        db.run(&format!(
            "CREATE ROLE agent LOGIN REPLICATION PASSWORD 'agent-s3cret'; GRANT CREATE ON DATABASE {} TO agent;
             GRANT CREATE ON SCHEMA public TO agent; SET LOCAL ROLE agent; {SHOP}",
            db.name
        ));
    }
    f.subscriber.source = f.source.login_as("agent", "agent-s3cret");
    f.subscriber.target = f.target.login_as("agent", "agent-s3cret");
    f.source.run(SELL);
    f.follow(&[]);
    let text = cut_over(&mut f, &["--reverse"]);
    f.target.run(&format!("{SELL}; DELETE FROM sale WHERE id = 1"));
    f.paste(&text, "run", "--until-caught-up --exit-on-error");
    f.assert_equal(&[]);

    // The fence must not count as a firing trigger, which would make every change a statement of its own.
    let mut back = way_back(&f);
    f.target.run("DO $$ BEGIN FOR i IN 1..20 LOOP UPDATE sale SET note = i; END LOOP; END $$");
    back.settle();
    back.expect(&["resync", "sale", "--yes"], 0, &[]);
    back.settle();
    f.source.run("SET LOCAL pgbraid.subscription = 'sub'; DELETE FROM sale");
    back.expect(&["verify", "--repair"], 0, &[]);
    back.assert_equal(&[]);
    assert!(back.stop()["collapsed"] > 0);
    let lookalike =
        "SET LOCAL application_name = 'pgbraid copy sub'; SET LOCAL pgbraid.subscription = 'other'";
    assert_fenced(&f.source, &format!("{lookalike}; {SELL}"));
}

#[test]
fn the_reverse_subscription_follows_the_same_tables_whatever_their_partitions_and_takes_in_new_ones() {
    let mut f = Fixture::with_databases("", "");
    let parted = |name: &str| {
        format!(
            "CREATE TABLE {name} (id int PRIMARY KEY) PARTITION BY RANGE (id);
             CREATE TABLE {name}_low PARTITION OF {name} FOR VALUES FROM (0) TO (10)"
        )
    };
    f.source.run(&format!("{}; CREATE TABLE b (id int PRIMARY KEY)", parted("a")));
    f.target
        .run(&format!("{}; CREATE TABLE a (id int PRIMARY KEY); CREATE TABLE local (n int)", parted("b")));
    f.publish("FOR ALL TABLES WITH (publish_via_partition_root)");
    f.follow(&[]);
    cut_over(&mut f, &["--reverse"]);
    let mut back = way_back(&f);
    f.on_both("CREATE TABLE late (id int PRIMARY KEY)");
    f.target.run("CREATE TABLE b_high PARTITION OF b DEFAULT; INSERT INTO b VALUES (1), (20); INSERT INTO a VALUES (1)");
    f.target.run("INSERT INTO late VALUES (1); INSERT INTO local VALUES (1); UPDATE local SET n = 2");
    back.wait();
    back.assert_equal(&["local"]);
}

#[test]
fn a_reverse_subscription_that_could_not_be_exact_is_refused() {
    let mut f = Fixture::unpublished(&format!("{SHOP}; CREATE TABLE log (line text)"));
    f.source.run("ALTER TABLE log REPLICA IDENTITY FULL");
    f.target.run("ALTER TABLE stock ADD extra int");
    f.follow(&[]);
    let faults = [
        "for the reverse subscription",
        r#"no usable replica identity: "public"."log""#,
        r#""extra" is missing"#,
    ];
    let text = f.expect(&["cutover", "--yes", "--reverse"], 1, &faults);
    for sql in suggested_sql(&text).lines() {
        if sql.contains("REPLICA IDENTITY") { &f.target } else { &f.source }.run(sql);
    }

    let (what, mut faults) = match f.source.supports("row filters and column lists", 15) {
        false => ("sale", vec![]),
        true => ("sale (id) WHERE (id > 5)", vec!["a row filter", "a column list"]),
    };
    faults.extend(["--append", "a partial publish list", "other subscriptions write to its tables: sub"]);
    let mut partial = f.another("partial", &f.source, &f.target);
    partial.publish(&format!("FOR TABLE {what} WITH (publish = 'insert')"));
    partial.follow(&["--append"]);
    partial.expect(&["cutover", "--yes", "--reverse"], 1, &faults);
    partial.stop();
    partial.expect(&["drop", "--yes"], 0, &[]);
    cut_over(&mut f, &["--reverse"]);
}

#[test]
fn a_target_that_another_cutover_has_fenced_is_not_announced() {
    let mut f = shop();
    cut_over(&mut f, &["--reverse"]);
    let mut back = way_back(&f);
    let (rollback, holder) = cutover_held_before_its_commit(&back, &[]);
    drop((rollback, holder));
    f.expect(&["cutover", "--yes"], 1, &["the target refuses writes"]);
    back.expect(&["cutover", "--abort"], 0, &[]);

    back.stop();
    back.expect(&["drop", "--yes"], 0, &[]);
    back.follow(&["--no-copy"]);
    back.expect(&["cutover", "--yes"], 1, &["the target refuses writes"]);
    f.expect(&["drop", "--yes"], 0, &[]);
    f.expect(&["cutover", "--abort", "--yes"], 0, &[]);
    cut_over(&mut back, &[]);
    f.source.run(SELL);
}

#[test]
fn the_commands_that_a_late_abort_suggests_go_back_or_free_both_sides() {
    let mut f = shop();
    cut_over(&mut f, &["--reverse"]);
    let mut back = way_back(&f);
    f.target.run(SELL);
    let refusal = f.expect(&["cutover", "--abort"], 1, &["too late to abort"]);
    f.paste(&refusal, "cutover --name sub --direction reverse", "--yes");
    back.await_exit(0, &["is cut over"]);
    f.assert_equal(&[]);
    f.source.run(SELL);
    assert!(!f.expect(&["drop", "--yes"], 0, &[]).contains("--abort"));

    let refusal = back.expect(&["cutover", "--abort"], 1, &["too late to abort"]);
    back.paste(&refusal, "drop", "--yes");
    back.paste(&refusal, "cutover --abort", "--yes");
    f.target.run(SELL);
}

#[test]
fn drop_prints_the_command_that_removes_the_reverse_subscription() {
    let mut f = shop();
    cut_over(&mut f, &["--reverse"]);
    let dropped = f.expect(&["drop", "--yes"], 0, &["The reverse subscription stays"]);
    f.paste(&dropped, "drop", "--yes");
    assert_eq!(f.target.count("pg_replication_slots") + f.target.count("pg_publication"), 0);
    assert_fenced(&f.source, SELL);
}

#[test]
fn one_configuration_file_with_passwords_and_a_publication_serves_every_direction() {
    let mut f = Fixture::new(SHOP);
    let file = tempfile::NamedTempFile::new().unwrap();
    let (source, target) = (f.source.conninfo(), f.target.conninfo());
    let keys = "name = 'sub'\npublication = 'pub'\nslot = 'first'\nwriters = 3\ntwo-phase = true\ncopy-schema = true";
    let config = format!("source = \"{source}\"\ntarget = \"{target}\"\n{keys}");
    std::fs::write(&file, &config).unwrap();
    let mut program = f.command(&["status"]);
    program.env_remove("PGBRAID_SOURCE").env_remove("PGBRAID_TARGET");
    let paste = |text: &str, start: &str, more: &str| {
        Daemon::spawn(hints::pasted(&program, text, start, more)).unwrap()
    };
    let with_file =
        |arguments: &str| paste(&format!("  pgbraid {arguments} --config {}", file.path().display()), "", "");

    for command in ["run --direction reverse", "run --direction forward", "clone --direction reverse"] {
        f.expect_of(with_file(command), 1, &["no subscription \"sub\" in this direction"]);
    }
    assert_eq!(f.source.count("pg_replication_slots") + f.target.count("pg_publication"), 0);

    f.adopt(with_file("run"));
    f.wait();
    let (old, new) = (f.source.clone(), f.target.clone());
    for (from, to, writable) in [("forward", "reverse", new), ("reverse", "forward", old)] {
        let text = f.expect_of(with_file(&format!("cutover --direction {from} --reverse --yes")), 0, &[]);
        f.await_exit(0, &["is cut over"]);
        writable.run(SELL);
        f.adopt(paste(&text, "run", ""));
        f.expect_of(with_file(&format!("wait --direction {to}")), 0, &[]);
        f.assert_equal(&[]);

        f.stop();
        let status = f.expect_of(with_file(&format!("status --direction {to}")), 0, &[]);
        f.adopt(paste(&status, "run", ""));
        writable.run(SELL);
        std::fs::write(&file, format!("{config}\ndirection = '{to}'")).unwrap();
        f.expect_of(with_file("wait"), 0, &[]);
        f.expect_of(with_file("check"), 0, &[]);
        f.expect_of(with_file("status"), 0, &["with 3 writer(s)"]);
        f.assert_equal(&[]);
    }
}

#[test]
fn a_cutover_back_suggests_the_command_that_finishes_the_first_one() {
    let mut f = shop();
    cut_over(&mut f, &["--reverse"]);
    // This is the state of a cutover that was killed just before its last step.
    f.target.run("UPDATE pgbraid.subscription SET phase = 'switched'");
    let mut back = way_back(&f);
    let refusal = back.expect(&["cutover", "--yes", "--reverse"], 1, &["the source is itself the target"]);
    back.paste(&refusal, "cutover", "--yes");
    f.target.run(SELL);
    cut_over(&mut back, &["--reverse"]);
    f.assert_equal(&[]);
}

#[test]
fn a_rollback_names_the_flags_as_given_and_leaves_out_the_hooks_of_the_first_cutover() {
    let mut f = shop();
    let folder = tempfile::tempdir().unwrap();
    let (file, mark) = (folder.path().join("hooks.toml"), folder.path().join("mark"));
    std::fs::write(&file, format!("on-takeover = 'echo moved >> {}'", mark.display())).unwrap();
    let config = file.to_str().unwrap();
    cut_over(&mut f, &["--reverse", "--config", config]);
    f.start_pasted(&f.expect(&["run", "--config", config], 4, &["is cut over"]), "run");
    f.expect(&["wait", "--direction=reverse"], 0, &[]);
    f.stop();
    f.start_pasted(&f.expect(&["status", "--direction=reverse"], 0, &[]), "run");
    f.target.run(SELL);
    f.expect(&["wait", "--direction=reverse"], 0, &[]);

    let absent = format!("--source={} dbname=absent", f.source.conninfo());
    f.expect(&["status", "--direction=reverse", &absent], 1, &["Check --source"]);
    let text = cut_over(&mut f, &["--direction=reverse", "--config", config]);
    assert_says(&text, &["\"on-takeover\" is ignored"]);
    assert_eq!(std::fs::read_to_string(mark).unwrap(), "moved\n");
    f.assert_equal(&[]);
}
