//! The initial copy: consistent under load, resumable, and leaking nothing.

use crate::support::{Fixture, assert_says, ledger, suggested_sql};

/// Large enough to be copied in ranges: 40 MB, nearly all of it TOAST.
const LARGE: &str = "INSERT INTO large SELECT i, repeat(md5(i::text), 625) FROM generate_series(1, 2000) i";
const TABLES: &str = "
    CREATE TABLE large (id int, pad text);
    ALTER TABLE large ALTER pad SET STORAGE EXTERNAL, REPLICA IDENTITY FULL;
    CREATE TABLE small (id int PRIMARY KEY)";

#[track_caller]
fn await_only_main_slot(f: &Fixture) {
    f.source.until("SELECT array_agg(slot_name) = '{sub}' FROM pg_replication_slots");
}

#[test]
fn a_copy_under_load_joins_the_stream_exactly() {
    let mut f = Fixture::new(ledger::SCHEMA);
    f.source.run("CALL transfers(0, 2000)");
    let clerks = ledger::clerks(&f.source, 3);
    f.follow(&[]);
    let _auditor = ledger::auditor(&f.target);
    clerks.await_more(50);
    drop(clerks);
    f.settle();
    await_only_main_slot(&f);
}

#[test]
fn an_interrupted_copy_keeps_finished_tables_and_repeats_no_row() {
    let interruptions: [&dyn Fn(&mut Fixture); 4] = [
        &|f| {
            f.kill();
            f.start(&[]);
        },
        &|f| {
            f.stop();
            f.start(&[]);
        },
        &|f| f.crash_source(),
        &|f| {
            f.target.run("CHECKPOINT");
            f.crash_target();
        },
    ];
    for interrupt in interruptions {
        let mut f = Fixture::new(&format!("{}; CREATE TABLE done (id int)", ledger::SCHEMA));
        f.source.script("CALL transfers(0, 3000); INSERT INTO done VALUES (1);");
        let (gate, clerks) = (f.target.gate("entry", "n = 2500"), ledger::clerks(&f.source, 1));
        f.start(&[]);
        f.target.await_lock_wait("pgbraid copy");
        f.target.until("SELECT count(*) = 2 FROM pgbraid.member WHERE stage = 'ready'");
        let written_by: u32 = f.target.value("SELECT xmin FROM done");
        interrupt(&mut f);
        clerks.await_more(20);
        drop((gate, clerks));
        f.settle();
        assert_eq!(f.target.value::<u32>("SELECT xmin FROM done"), written_by);
        await_only_main_slot(&f);
    }
}

#[test]
fn a_large_table_is_copied_in_ranges_and_a_kill_between_them_leaves_no_duplicate() {
    let mut f = Fixture::new(TABLES);
    f.source.run(LARGE);
    let gate = f.target.gate("large", "id = 2000");
    f.start(&[]);
    f.target.await_lock_wait("pgbraid copy");
    f.target.until("SELECT count(*) > 0 FROM large");
    f.kill();
    drop(gate);
    f.source.run("DELETE FROM large WHERE id = 1");
    f.catch_up(&[]);
    f.assert_equal(&[]);
    assert!(f.target.holds("SELECT count(DISTINCT xmin::text) > 1 FROM large"));
}

#[test]
fn an_occupied_or_unlogged_table_is_refused_before_anything_is_made() {
    let f = Fixture::new(TABLES);
    f.source.run("INSERT INTO large VALUES (1); INSERT INTO small VALUES (1)");
    f.target.run("INSERT INTO small VALUES (2); ALTER TABLE large SET UNLOGGED");
    let refusal =
        f.expect(&["run"], 1, &["\"large\": it is unlogged", "into \"public\".\"small\"", "--append"]);
    assert!(f.slots().is_empty() && f.target.count("large") == 0);
    f.target.script(&suggested_sql(&refusal));
    f.catch_up(&[]);
    f.assert_equal(&[]);
}

#[test]
fn no_copy_starts_with_the_next_change() {
    let f = Fixture::new(TABLES);
    f.source.run("INSERT INTO small VALUES (1)");
    f.catch_up(&["--no-copy"]);
    f.source.run("INSERT INTO small VALUES (2)");
    f.catch_up(&[]);
    assert_eq!(f.target.rows("TABLE small"), ["2"]);
}

#[test]
fn append_copies_in_one_transaction_and_keeps_other_rows_across_a_kill() {
    let mut f = Fixture::new(TABLES);
    f.source.run(LARGE);
    f.target.run("INSERT INTO large VALUES (-1)");
    let gate = f.target.gate("large", "id = 2000");
    f.start(&["--append"]);
    f.target.await_lock_wait("pgbraid copy");
    f.kill();
    drop(gate);
    assert_eq!(f.target.count("large"), 1);
    f.catch_up(&[]);
    assert_eq!(
        f.target.rows("SELECT count(*), min(id), count(DISTINCT xmin::text) FROM large"),
        ["2001|-1|2"]
    );
}

#[test]
fn under_append_no_source_empties_a_shared_table() {
    let mut east = Fixture::new(TABLES);
    let west = east.another("west", &east.source_server().create_database("").unwrap().into(), &east.target);
    west.source
        .run(&format!("{TABLES}; CREATE PUBLICATION pub FOR ALL TABLES; INSERT INTO small VALUES (-1)"));
    east.source.run("INSERT INTO small VALUES (1)");
    west.catch_up(&["--append"]);
    east.follow(&["--append"]);
    east.source.run("TRUNCATE small; INSERT INTO small VALUES (2)");
    east.await_blocked("cannot truncate");
    let status = east.expect(&["status"], 0, &[]);
    east.expect(&["resync", "small", "--yes"], 1, &["--append"]);
    assert_eq!(east.target.rows("TABLE small ORDER BY 1"), ["-1", "1"]);
    east.paste(&status, "skip", "");
    east.wait();
    east.target.run("DELETE FROM small WHERE id > 0");
    east.paste(&status, "resync", "--yes");
    east.wait();
    assert_eq!(east.target.rows("TABLE small ORDER BY 1"), ["-1", "2"]);
}

#[test]
fn a_table_that_is_rewritten_truncated_or_dropped_during_the_copy_ends_up_right() {
    let mut f = Fixture::new(
        "CREATE TABLE first (id int); CREATE TABLE rewritten (id int); CREATE TABLE truncated (id int);
         CREATE TABLE vacuumed (id int); CREATE TABLE dropped (id int)",
    );
    f.source.run(
        "INSERT INTO first SELECT generate_series(1, 2000); INSERT INTO rewritten VALUES (1);
         INSERT INTO truncated VALUES (1); INSERT INTO vacuumed VALUES (1); INSERT INTO dropped VALUES (1)",
    );
    let gate = f.target.gate("first", "true");
    f.start(&["--copy-workers=1"]);
    f.target.await_lock_wait("pgbraid copy");
    f.source.script(
        "ALTER TABLE rewritten ALTER id TYPE int USING id + 1; TRUNCATE truncated; INSERT INTO truncated VALUES (3);
         VACUUM FULL vacuumed; DROP TABLE dropped;",
    );
    drop(gate);
    f.settle();
    await_only_main_slot(&f);
}

#[test]
fn slot_creation_names_the_transaction_that_it_waits_for() {
    let mut f = Fixture::new(TABLES);
    let open = f.source.begin("INSERT INTO small VALUES (1)");
    let (xid, pid): (u32, u32) = (open.value("SELECT txid_current()"), open.value("SELECT pg_backend_pid()"));
    f.start(&[]);
    assert_says(
        &f.await_log("waits for the end of"),
        &[&format!("transaction {xid}"), &format!("process {pid}")],
    );
    f.kill();
    f.start(&[]);
    open.run("COMMIT");
    f.settle();
    await_only_main_slot(&f);
}

#[test]
fn a_row_that_the_target_refuses_blocks_only_its_table_until_it_is_fixed() {
    let mut f = Fixture::new(TABLES);
    f.source.run("INSERT INTO large SELECT generate_series(1, 5000); INSERT INTO small VALUES (1)");
    f.target.run("ALTER TABLE large ADD CONSTRAINT picky CHECK (id <> 10)");
    f.start(&[]);
    assert_says(&f.await_blocked("picky").1, &["cannot copy \"public\".\"large\""]);
    assert_eq!(f.target.count("small"), 1);
    f.target.run("ALTER TABLE large DROP CONSTRAINT picky");
    f.settle();
}

#[test]
fn more_tables_than_the_lock_tables_have_room_for_are_published_and_copied() {
    let f = Fixture::with_databases("", "");
    let each = |sql: &str| {
        format!("DO $$ BEGIN FOR i IN 1..700 LOOP EXECUTE format('{sql}', i); COMMIT; END LOOP; END $$")
    };
    f.on_both(&each("CREATE TABLE t%s (id int)"));
    f.source.run(&each("INSERT INTO t%1$s SELECT %1$s WHERE %1$s %% 10 = 0"));
    for db in [&f.source, &f.target] {
        let hoard = db.attempt("SELECT count(pg_advisory_lock(i)) FROM generate_series(1, 1000000) i");
        assert_says(&hoard.unwrap_err().0, &["out of shared memory"]);
        db.run("SELECT pg_advisory_unlock(i) FROM generate_series(1, 300) i");
    }
    f.catch_up(&["--keyless=full"]);
    f.assert_equal(&[]);
}

#[test]
fn timeouts_of_either_database_do_not_end_a_slow_copy() {
    let mut f = Fixture::new(TABLES);
    f.source.run("INSERT INTO large SELECT generate_series(1, 1000); INSERT INTO small VALUES (1)");
    f.target.run("ALTER TABLE large ADD CHECK (CASE WHEN id = 1 THEN pg_sleep(0.5) IS NOT NULL END)");
    for db in [&f.source, &f.target] {
        let timeouts = ["statement", "idle_in_transaction_session", "idle_session", "transaction"];
        for name in timeouts
            .into_iter()
            .filter(|name| *name != "transaction" || db.supports("transaction_timeout", 17))
        {
            db.run(&format!("ALTER DATABASE {} SET {name}_timeout = '300ms'", db.name));
        }
    }
    f.follow(&["--copy-workers=1"]);
    assert!(!f.log().contains("trying again"));
    f.assert_equal(&[]);
}
