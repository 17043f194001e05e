//! `verify --repair`.

use super::{DRIFT, ITEM, items, report, start_until, verdicts};
use crate::support::{Background, Fixture};

#[test]
fn rows_that_keep_changing_get_the_value_that_the_stream_goes_on_from() {
    let mut f = Fixture::new(
        "CREATE TABLE hot (id int PRIMARY KEY, n int, big text); ALTER TABLE hot ALTER big SET STORAGE EXTERNAL",
    );
    f.source.run("INSERT INTO hot SELECT n, 0, repeat(md5(n::text), 100) FROM generate_series(1, 10) n");
    f.follow(&["--on-missing=skip"]);
    // The stream never sends the large value again, and passes over the missing rows.
    f.target.run("DELETE FROM hot WHERE id <= 5; UPDATE hot SET big = 'wrong'");
    let load = Background::writers(&f.source, ["UPDATE hot SET n = n + 1"]);
    assert_eq!(verdicts(&report(&f, &["--repair"], 0)), ["hot repaired 0 5 5"]);
    f.expect(&["set", "on-missing=stop"], 0, &[]);
    load.await_more(10);
    drop(load);
    f.settle();
}

#[test]
fn what_the_source_does_between_comparison_and_repair_is_not_undone() {
    let mut f = Fixture::new(ITEM);
    f.source.run(&items(20));
    f.follow(&["--on-missing=skip", "--on-conflict=source-wins"]);
    f.target.run(&format!("{DRIFT}; DELETE FROM item WHERE id = 14"));
    // A lock on the row to delete holds up the first chunk, and with it all the others.
    f.target.run("INSERT INTO item VALUES (-1)");
    let lock = f.target.begin("SELECT FROM item WHERE id = -1 FOR UPDATE");
    let verify =
        start_until(&f, &["verify", "--repair", "--json"], "waiting for a lock on \"public\".\"item\"");
    f.source.run(
        "DELETE FROM item WHERE id = 13; UPDATE item SET note = 'newer' WHERE id IN (7, 14);
         INSERT INTO item VALUES (999999, 'real')",
    );
    f.wait();
    drop(lock);
    f.expect_of(verify, 0, &[r#""repaired":{"changed":0,"extra":1,"missing":1}"#]);
    f.settle();
}

#[test]
fn rows_may_trade_unique_values_across_chunks_and_keep_the_targets_own_columns() {
    let f = Fixture::new(
        "CREATE TABLE seat (id int PRIMARY KEY, place int UNIQUE, ticket int GENERATED ALWAYS AS IDENTITY)",
    );
    f.target.run("ALTER TABLE seat ADD own int");
    f.source.run("INSERT INTO seat SELECT n, n FROM generate_series(1, 4500) n");
    f.catch_up(&[]);
    f.target.run(
        "UPDATE seat SET place = -place, own = id; UPDATE seat SET place = 4501 + place;
         UPDATE seat SET ticket = DEFAULT WHERE id = 9",
    );
    assert_eq!(verdicts(&report(&f, &["--repair"], 0)), ["seat repaired 0 4500 0"]);
    f.assert_equal(&[]);
    assert_eq!(f.target.count("seat WHERE own = id"), 4500);
}

#[test]
fn triggers_and_foreign_keys_behave_as_for_the_stream() {
    let f = Fixture::new(&format!(
        "{ITEM}; CREATE TABLE detail (id int PRIMARY KEY REFERENCES item ON DELETE CASCADE)"
    ));
    f.source.run(&format!("{}; INSERT INTO detail VALUES (13)", items(20)));
    f.catch_up(&[]);
    f.target.run(&format!(
        "{DRIFT}; CREATE TABLE seen (what text);
         CREATE FUNCTION see() RETURNS trigger LANGUAGE plpgsql AS $$
             BEGIN INSERT INTO public.seen VALUES (TG_NAME || ' ' || TG_OP); RETURN NULL; END $$;
         CREATE TRIGGER ordinary AFTER INSERT OR UPDATE OR DELETE ON item FOR EACH ROW EXECUTE FUNCTION see();
         CREATE TRIGGER replica AFTER INSERT OR UPDATE OR DELETE ON item FOR EACH ROW EXECUTE FUNCTION see();
         ALTER TABLE item ENABLE REPLICA TRIGGER replica"
    ));
    f.expect(&["verify", "--repair", "--table=detail"], 0, &["1 repaired"]);
    f.expect(&["verify", "--repair"], 0, &["1 equal, 1 repaired"]);
    f.assert_equal(&[]);
    assert_eq!(f.target.rows("TABLE seen"), ["replica DELETE", "replica UPDATE", "replica INSERT"]);
}

#[test]
fn a_row_that_the_target_refuses_is_reported_and_other_tables_are_fixed() {
    let f = Fixture::new(&format!("{ITEM}; CREATE TABLE later (id int PRIMARY KEY)"));
    f.source.run(&format!("{}; INSERT INTO later VALUES (1)", items(20)));
    f.catch_up(&[]);
    f.target
        .run(&format!("{DRIFT}; ALTER TABLE item ADD CONSTRAINT lucky CHECK (id <> 13); DELETE FROM later"));
    let phrases =
        ["cannot repair it", "lucky", "repaired so far: 1 extra, 1 changed", "1 repaired, 1 different"];
    f.expect(&["verify", "--repair"], 3, &phrases);
    f.assert_equal(&["item"]);
}

#[test]
fn it_needs_no_superuser_and_lends_no_privileges() {
    let mut f = Fixture::new(ITEM);
    f.source.run(&format!(
        "{}; CREATE ROLE agent LOGIN REPLICATION PASSWORD 'agent-s3cret'; GRANT SELECT ON item TO agent",
        items(20)
    ));
    f.target.run(
        "CREATE ROLE agent LOGIN PASSWORD 'agent-s3cret'; CREATE SCHEMA pgbraid AUTHORIZATION agent;
         GRANT SELECT, INSERT, UPDATE, DELETE ON item TO agent;
         CREATE ROLE tenant; ALTER TABLE item OWNER TO tenant",
    );
    f.subscriber.source = f.source.login_as("agent", "agent-s3cret");
    f.subscriber.target = f.target.login_as("agent", "agent-s3cret");
    f.catch_up(&[]);
    f.target.run(&format!(
        "{DRIFT}; CREATE FUNCTION fine(int) RETURNS bool LANGUAGE sql AS 'SELECT true';
         ALTER TABLE item ADD CHECK (fine(id))"
    ));
    f.expect(&["verify", "--repair"], 3, &["1 extra, 1 changed, 1 missing", "would gain the privileges"]);
    f.expect(&["verify", "--repair", "--trust-table-owners"], 0, &["1 extra, 1 changed, 1 missing"]);
    f.assert_equal(&[]);

    f.source.run("ALTER TABLE item ENABLE ROW LEVEL SECURITY");
    f.expect(&["verify", "--repair"], 1, &["was not compared", "row-level security", "BYPASSRLS"]);
    f.assert_equal(&[]);
}

#[test]
fn the_hold_outlasts_a_chunk_that_takes_longer_than_its_lease() {
    let mut f = Fixture::new(ITEM);
    f.source.run(&items(3));
    f.follow(&[]);
    f.target.run(
        "DELETE FROM item WHERE id = 2; CREATE SEQUENCE attempts;
         ALTER TABLE item ADD CHECK (CASE WHEN nextval('attempts') = 1 THEN pg_sleep(16) IS NOT NULL END) NOT VALID",
    );
    assert_eq!(verdicts(&report(&f, &["--repair"], 0)), ["item repaired 0 0 1"]);
    assert_eq!(f.target.rows("SELECT last_value FROM attempts"), ["1"]);
    f.settle();
}
