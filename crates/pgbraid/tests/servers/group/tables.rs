//! A group's tables are altered.

use super::{ITEM, Nodes};
use crate::support::suggested_sql;

#[test]
fn a_table_that_one_node_has_created_again_is_refused_until_all_have() {
    let mut nodes = Nodes::new(2, ITEM);
    nodes.on_all("INSERT INTO item VALUES (1)");
    nodes.follow();
    nodes.kill();
    nodes[0].run(&format!("DROP TABLE item; {ITEM}"));
    nodes.start(&[]);
    nodes.await_log("anew on node a, and not on node b");
    nodes.expect(&["check"], 3, &["Drop and create the table on every node"]);
    nodes.kill();
    nodes[1].run(&format!("DROP TABLE item; {ITEM}"));
    nodes.follow();
    nodes[1].run("INSERT INTO item VALUES (2)");
    nodes.settle();
    assert_eq!(nodes[0].rows("SELECT id FROM item"), ["2"]);
}

#[test]
fn another_primary_key_blocks_the_links_until_the_former_is_back() {
    let mut nodes = Nodes::new(2, "CREATE TABLE pair (x int, y int, n int, PRIMARY KEY (x, y))");
    let rekey = |key| format!("ALTER TABLE pair DROP CONSTRAINT pair_pkey, ADD PRIMARY KEY ({key})");
    nodes.follow();
    nodes.kill();
    nodes.on_all(&rekey("y, x"));
    nodes[0].run("INSERT INTO pair VALUES (1, 2, 0)");
    nodes[1].run("INSERT INTO pair VALUES (1, 2, 1)");
    nodes.expect(&["check"], 3, &["on node b has another primary key than when"]);
    nodes.start(&[]);
    nodes.all.iter().for_each(|node| node.until("SELECT count(*) = 1 FROM pgbraid.blocked"));
    nodes.on_all(&rekey("x, y"));
    nodes.settle();
    assert_eq!(nodes[0].rows("TABLE pair"), ["1|2|1"]);
}

#[test]
fn a_detached_partition_can_be_truncated() {
    let schema = "CREATE TABLE part (id int PRIMARY KEY) PARTITION BY RANGE (id);
                  CREATE TABLE low PARTITION OF part FOR VALUES FROM (0) TO (10);
                  CREATE TABLE high PARTITION OF part DEFAULT; CREATE SCHEMA archive";
    let mut nodes = Nodes::new(2, schema);
    nodes.on_all("ALTER PUBLICATION pub SET (publish_via_partition_root)");
    nodes.follow();
    nodes[0].run("ALTER TABLE part DETACH PARTITION low; ALTER TABLE low SET SCHEMA archive");
    nodes[0].until("SELECT count(*) = 0 FROM pg_trigger WHERE tgrelid = 'archive.low'::regclass");
    nodes[0].run("TRUNCATE archive.low");
    assert_eq!(nodes[0].count("pg_trigger WHERE tgname = 'pgbraid_truncate'"), 2);
}

#[test]
fn the_remedy_for_a_table_with_a_generated_column_leaves_it_updatable() {
    let schema = "CREATE TABLE doc (id int PRIMARY KEY, body text, size int GENERATED ALWAYS AS (length(body)) STORED)";
    let mut nodes = Nodes::new(2, schema);
    nodes.on_all(&suggested_sql(&nodes.expect(&["check"], 3, &["needs REPLICA IDENTITY FULL"])));
    nodes.follow();
    nodes[0].run("INSERT INTO doc VALUES (1, 'a'); UPDATE doc SET body = 'abc'");
    nodes.settle();
    assert_eq!(nodes[1].rows("TABLE doc"), ["1|abc|3"]);
    if nodes[0].supports("virtual generated columns", 18) {
        nodes.kill();
        nodes.on_all("ALTER TABLE doc ADD twice int GENERATED ALWAYS AS (2 * id) VIRTUAL");
        nodes.expect(&["check"], 3, &["has a virtual generated column"]);
    }
}

#[test]
fn an_owners_code_runs_as_the_owner_on_every_node() {
    use crate::owners::PROBE;

    let servers = vec![super::server(&[])];
    servers[0].admin().run("CREATE ROLE app").unwrap();
    let schema = format!(
        "GRANT CREATE ON SCHEMA public TO app; SET LOCAL ROLE app; {PROBE};
         CREATE TABLE t (id int PRIMARY KEY, v int CHECK (probe(v) > 0)); CREATE INDEX ON t ((v + probe(0))); RESET ROLE"
    );
    let mut nodes = Nodes::on(servers, 2, &schema);
    nodes[0].run("INSERT INTO t VALUES (1, 1), (2, 2)");
    nodes.follow();
    nodes[0].run("UPDATE t SET v = 3; INSERT INTO t VALUES (3, 3)");
    nodes[1].run("DELETE FROM t WHERE id = 1; INSERT INTO t VALUES (4, 4)");
    nodes.settle();
    assert_eq!(nodes[0].count("t WHERE id > 1"), 3);
}
