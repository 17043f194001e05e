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
