//! Nodes whose definitions differ are refused, and a change on one node alone is reported.

use super::{ITEM, Nodes, server};
use crate::support::{Background, Db};

#[test]
fn check_names_each_definition_that_could_give_another_result() {
    let schema = "CREATE TYPE mood AS ENUM ('up'); CREATE DOMAIN size AS int;
                  CREATE FUNCTION fits(int) RETURNS boolean IMMUTABLE LANGUAGE sql AS 'SELECT $1 < 9';
                  CREATE TABLE t (id int PRIMARY KEY CHECK (fits(id)), name text, mood mood, size size);
                  ALTER TABLE t REPLICA IDENTITY FULL";
    let nodes = Nodes::new(2, schema);
    nodes[0].run("CREATE UNIQUE INDEX one ON t (size) WITH (fillfactor = 50); CREATE INDEX ON t (name)");
    nodes[1].run("ALTER TABLE t ADD CONSTRAINT other UNIQUE (size)");
    nodes.expect(&["check"], 0, &[]);
    nodes[0].run(
        "ALTER TABLE t ALTER name TYPE text COLLATE \"C\", ALTER size SET NOT NULL, ADD CHECK (id > 0) NOT VALID;
         CREATE UNIQUE INDEX ON t (lower(name)) WHERE id > 5; ALTER DOMAIN size ADD CHECK (VALUE > 0);
         CREATE OR REPLACE FUNCTION fits(int) RETURNS boolean IMMUTABLE LANGUAGE sql AS 'SELECT $1 < 8'",
    );
    nodes[1].run("ALTER TYPE mood ADD VALUE 'down'");
    let differences = [
        "Only node a has COLLATE \"C\" on column name.",
        "Only node a has NOT NULL on column size.",
        "Only node a has CHECK ((id > 0)).",
        "Only node a has a unique index on (lower(name)) WHERE (id > 5).",
        "Only node a has type public.size with CHECK ((VALUE > 0)).",
        "Only node b has type public.mood with the labels {up,down}.",
        "Only node b has function public.fits(integer)",
    ];
    nodes.expect(&["check"], 3, &differences);
}

#[test]
fn check_needs_the_publications_only_before_the_group_exists() {
    let mut nodes = Nodes::new(2, ITEM);
    let check = |nodes: &Nodes, status, phrase| {
        let given = nodes.command(&["check"]);
        let mut command = std::process::Command::new(given.get_program());
        command.args(given.get_args().filter(|it| *it != "--publication=pub"));
        nodes.finish(command, status, &[phrase]);
    };
    check(&nodes, 2, "--publication");
    nodes.follow();
    nodes[0].run("ALTER TABLE item ADD CHECK (id > 0)");
    check(&nodes, 3, "Only node a has CHECK");
}

#[test]
fn a_node_with_another_locale_is_refused() {
    let mut nodes = Nodes::on(vec![server(&[])], 2, ITEM);
    nodes.all[1] = Db::from(nodes.servers[0].create_database("TEMPLATE template0 LOCALE 'C.UTF-8'").unwrap());
    nodes[1].run(&format!("{ITEM}; CREATE PUBLICATION pub FOR TABLES IN SCHEMA public"));
    nodes.expect(&["check"], 3, &["node b: its locale is c.utf8, but the locale of node a is c"]);
}

#[test]
fn a_rewrite_on_one_node_is_reported_under_load_until_the_other_has_it_too() {
    let schema = "CREATE TABLE price (id int PRIMARY KEY, cents int); INSERT INTO price SELECT n, n FROM generate_series(1, 100) n";
    let mut nodes = Nodes::new(2, schema);
    nodes.follow();
    let hot = "UPDATE price SET cents = random() * 100 WHERE id = 1 + (SELECT random() * 4)::int";
    let writers: Vec<_> = nodes.all.iter().map(|node| Background::writers(node, [hot])).collect();
    let rewrite = "ALTER TABLE price ALTER cents TYPE int USING cents * 10";
    nodes[0].run(rewrite);
    let status = nodes.await_status("run it on the others");
    crate::support::assert_says(&status, &["\"price\" has drifted", "95 changed"]);
    nodes.expect(&["wait", "--timeout=1"], 5, &["has drifted"]);
    nodes[1].run(rewrite);
    nodes.wait();
    drop(writers);
    nodes[0].run("UPDATE price SET cents = 0 WHERE id <= 5");
    nodes.settle();
}

#[test]
fn a_partition_that_one_node_has_dropped_is_reported() {
    let schema = "CREATE TABLE part (id int PRIMARY KEY) PARTITION BY RANGE (id);
                  CREATE TABLE low PARTITION OF part FOR VALUES FROM (0) TO (10); INSERT INTO part VALUES (1)";
    let mut nodes = Nodes::new(2, schema);
    nodes.follow();
    nodes[0].run("DROP TABLE low");
    assert!(!nodes.await_status("has drifted").contains("pgbraid accept"));
    nodes.expect(&["wait", "--timeout=1"], 5, &[]);
    nodes[1].run("DROP TABLE low");
    nodes.settle();
}

#[test]
fn a_column_that_one_node_has_filled_too_early_ends_equal() {
    let mut nodes = Nodes::new(2, &format!("{ITEM}; INSERT INTO item VALUES (1, 'old'), (2, 'old')"));
    nodes.follow();
    let add =
        "ALTER TABLE item ADD tag int NOT NULL DEFAULT 1, ADD at timestamptz, ADD list int[] DEFAULT '{1,2}';
               ALTER TABLE item ALTER tag DROP DEFAULT, ALTER at SET DEFAULT now()";
    nodes[1].script(&format!("{add}; UPDATE item SET tag = 7;"));
    nodes[0]
        .run("UPDATE item SET note = 'later' WHERE id = 1; INSERT INTO item SELECT generate_series(10, 400)");
    nodes.await_status("the node that made the changes has no column \"tag\"");
    nodes[0].run(add);
    nodes.settle();
    assert_eq!(nodes[1].rows("SELECT note, tag FROM item WHERE id < 3 ORDER BY id"), ["later|1", "old|7"]);
}

#[test]
fn writes_that_are_older_than_a_column_get_its_first_default_also_after_a_rewrite() {
    let tables = ["plain", "rewritten", "retyped", "part", "part_rewritten"];
    let each = |sql: &str| tables.map(|table| sql.replace("TABLE_NAME", table)).join(";");
    let schema = "CREATE TABLE plain (id int PRIMARY KEY, n int); CREATE TABLE rewritten (LIKE plain INCLUDING ALL);
                  CREATE TABLE retyped (LIKE plain INCLUDING ALL);
                  CREATE TABLE part (LIKE plain INCLUDING ALL) PARTITION BY RANGE (id);
                  CREATE TABLE part_rewritten (LIKE plain INCLUDING ALL) PARTITION BY RANGE (id);
                  CREATE TABLE leaf PARTITION OF part DEFAULT; CREATE TABLE other PARTITION OF part_rewritten DEFAULT";
    let mut nodes = Nodes::new(2, schema);
    nodes.on_all("ALTER PUBLICATION pub SET (publish_via_partition_root)");
    nodes.follow();
    nodes.on_link((0, 1), &["pause"], 0, &[]);
    for id in 1..=3 {
        nodes[0].run(&each(&format!("INSERT INTO TABLE_NAME VALUES ({id}, 0)")));
    }
    nodes.on_all(&each(
        "ALTER TABLE TABLE_NAME ADD tag int DEFAULT 1, ADD empty int;
         ALTER TABLE TABLE_NAME ALTER tag SET DEFAULT 2, ALTER empty SET DEFAULT 3",
    ));
    // The rows of the two oldest writes no longer show the first default.
    nodes[0].run(&each("UPDATE TABLE_NAME SET tag = 8, empty = 8 WHERE id = 1"));
    nodes[1].run(&each("INSERT INTO TABLE_NAME VALUES (2, 0, 9, 9)"));
    nodes[0].until("SELECT tag = 9 FROM retyped WHERE id = 2");
    nodes.on_all("ALTER TABLE retyped ALTER tag DROP DEFAULT");
    nodes.on_all("VACUUM FULL rewritten, part_rewritten");
    nodes.on_all("ALTER TABLE retyped ALTER n TYPE bigint");
    nodes.on_link((0, 1), &["resume"], 0, &[]);
    for table in tables {
        nodes[1].until(&format!("SELECT count(*) = 3 FROM {table}"));
        assert_eq!(
            nodes[1].rows(&format!("SELECT tag, empty IS NULL FROM {table} WHERE id = 3")),
            ["1|t"],
            "{table}"
        );
    }
    nodes.settle();
}

#[test]
fn an_older_write_does_not_get_the_value_that_another_node_gave_to_another_row() {
    let mut nodes = Nodes::new(2, "CREATE TABLE t (id int PRIMARY KEY, n int)");
    nodes.follow();
    nodes.on_link((0, 1), &["pause"], 0, &[]);
    nodes[0].script("INSERT INTO t VALUES (2, 0); INSERT INTO t VALUES (3, 0);");
    nodes.on_all("ALTER TABLE t ADD empty int");
    nodes[1].run("INSERT INTO t VALUES (2, 0, 9)");
    nodes[0].until("SELECT empty = 9 FROM t WHERE id = 2");
    nodes.on_all("ALTER TABLE t ALTER n TYPE bigint");
    let lock = nodes[0].begin("LOCK t");
    nodes.on_link((0, 1), &["resume"], 0, &[]);
    nodes.await_status("which is locked on the source");
    drop(lock);
    nodes[1].until("SELECT empty IS NULL FROM t WHERE id = 3");
    nodes.settle();
}
