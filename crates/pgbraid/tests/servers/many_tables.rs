//! A backlog over many tables has them described ahead, and no description is older than its transaction.

use crate::support::Fixture;

fn for_each(numbers: &str, sql: &str) -> String {
    format!("DO $$ BEGIN FOR n IN {numbers} LOOP EXECUTE format('{sql}', n); COMMIT; END LOOP; END $$")
}

#[test]
fn a_column_that_is_widened_after_the_backlog_takes_the_wider_values() {
    let mut f = Fixture::new("CREATE TABLE price (id int PRIMARY KEY, amount numeric(6, 1))");
    f.on_both(&for_each("1..20", "CREATE TABLE t%s (id int PRIMARY KEY)"));
    f.catch_up(&[]);
    f.source.run(&for_each("1..20", "INSERT INTO t%s SELECT generate_series(1, 1000)"));
    f.follow(&[]);
    for db in [&f.target, &f.source] {
        db.run("ALTER TABLE price ALTER amount TYPE numeric(9, 4)");
    }
    f.source.run("INSERT INTO price VALUES (1, 1.2345); UPDATE price SET amount = 2.3456");
    f.settle();
    assert_eq!(f.target.rows("SELECT amount FROM price"), ["2.3456"]);
}

#[test]
fn changes_arrive_whole_when_a_writer_has_no_room_to_keep_their_statements() {
    // A statement on 400 columns counts as a megabyte.
    let columns: String = (0..400).map(|n| format!(", c{n} int")).collect();
    let each =
        |sql: &str| format!("DO $$ BEGIN FOR n IN 1..60 LOOP EXECUTE format('{sql}', n); END LOOP; END $$");
    let mut f = Fixture::new(&each(&format!("CREATE TABLE t%s (id int PRIMARY KEY {columns})")));
    f.follow(&["--writers=1"]);
    for changes in [
        "INSERT INTO t%s VALUES (1), (2)",
        "UPDATE t%1$s SET c0 = id WHERE id = 1; INSERT INTO t%1$s VALUES (3)",
    ] {
        f.source.run(&each(changes));
        f.wait();
    }
    let all: Vec<String> = (1..=60).map(|n| format!("SELECT {n}, id, c0 FROM t{n}")).collect();
    f.assert_same(&format!("{} ORDER BY 1, 2", all.join(" UNION ALL ")));
}
