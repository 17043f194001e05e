//! `group alter` runs on all nodes or on none.

use pgbraid_sandbox::Daemon;

use super::{ITEM, Nodes, server};
use crate::support::{Background, Db, suggested_sql};

const HAS_COLUMN: &str =
    "SELECT count(*) = 1 FROM pg_attribute WHERE attrelid = 'item'::regclass AND attname = 'extra'";

fn alter(nodes: &Nodes, sql: &str, status: i32, phrases: &[&str]) -> String {
    nodes.expect(&["alter", "--sql", sql], status, phrases)
}

/// Its clients lock the tables in both orders, pass a unique value on, and fail the test at their first error.
fn application(node: &Db, number: usize) -> Background {
    let item = "INSERT INTO item (id) VALUES (random() * 20) ON CONFLICT (id) DO UPDATE SET pad = random()";
    let seat = format!(
        "DELETE FROM seat WHERE place = {number}; INSERT INTO seat VALUES ({number}000000 + nextval('turn'), {number})"
    );
    let count = format!("UPDATE tally SET n = n + 1 WHERE id = {number}");
    Background::repeat([format!("{item}; {count}"), format!("{seat}; SELECT FROM item")].map(|sql| {
        let node = node.clone();
        move || node.attempt(&sql).map(|_| true).unwrap()
    }))
}

#[test]
fn migrations_under_load_fail_no_client_and_block_no_link() {
    let schema = format!(
        "{ITEM}; CREATE TABLE seat (id int PRIMARY KEY, place int UNIQUE); CREATE SEQUENCE turn;
         CREATE TABLE tally (id int PRIMARY KEY, n int); INSERT INTO tally SELECT generate_series(1, 3), 0"
    );
    let mut nodes = Nodes::new(3, &schema);
    nodes.follow();
    let clients: Vec<_> = nodes.all.iter().zip(1..).map(|(node, number)| application(node, number)).collect();
    let migrations = [
        "BEGIN; ALTER TABLE item ADD extra int NOT NULL DEFAULT 7; ALTER TABLE item RENAME note TO remark; COMMIT;",
        "ALTER TABLE seat ALTER id TYPE bigint; UPDATE item SET extra = id",
        "CREATE TABLE sale (id serial PRIMARY KEY, item int REFERENCES item); TRUNCATE seat",
    ];
    for sql in migrations {
        clients.iter().for_each(|it| it.await_more(20));
        alter(&nodes, sql, 0, &["on 3 nodes. Writes were held for"]);
    }
    nodes.on_all("INSERT INTO sale (item) SELECT id FROM item LIMIT 2");
    clients.iter().for_each(|it| it.await_more(20));
    drop(clients);
    nodes.settle();
    assert_eq!((nodes[0].count("sale"), nodes[0].count("seat")), (6, 3));
    assert!(!nodes.daemons[0].log().contains("keeps trying"));
    nodes.expect(&["check"], 0, &[]);
}

#[test]
fn the_writes_that_are_still_on_their_way_arrive_before_the_statements() {
    let servers = vec![server(&[])];
    servers[0].admin().run("CREATE ROLE app").unwrap();
    let schema = format!(
        "GRANT CREATE ON SCHEMA public TO app; SET LOCAL ROLE app; {};
         CREATE TABLE seat (id int PRIMARY KEY, place int UNIQUE CHECK (probe(place) > 0)); INSERT INTO seat VALUES (1, 1), (2, 2), (3, 3); RESET ROLE",
        crate::owners::PROBE
    );
    let mut nodes = Nodes::on(servers, 2, &schema);
    nodes.follow();
    // The commit comes while the command asks for its locks, and a lock on the target keeps it from the link.
    let open = nodes[0].begin(
        "SET ROLE app; UPDATE seat SET place = 9 WHERE id = 1; UPDATE seat SET place = 1 WHERE id = 2;
                               UPDATE seat SET place = 2 WHERE id = 1; DELETE FROM seat WHERE id = 3",
    );
    let command =
        Daemon::spawn(nodes.command(&["alter", "--sql=ALTER TABLE seat RENAME place TO spot"])).unwrap();
    nodes[0].await_lock_wait("pgbraid group command");
    open.run("COMMIT");
    let outcome = command.finish().unwrap();
    assert_eq!(outcome.status, Some(0), "{}", outcome.text);
    assert_eq!(nodes[1].rows("SELECT id, spot FROM seat ORDER BY 1"), ["1|2", "2|1"]);
    nodes[1].run("SET ROLE app; UPDATE seat SET spot = 5 WHERE id = 1; RESET ROLE");
    nodes.settle();
}

#[test]
fn what_fails_on_one_node_or_would_make_the_nodes_differ_changes_none() {
    let mut nodes = Nodes::new(2, &format!("{ITEM}; INSERT INTO item VALUES (1)"));
    nodes.follow();
    nodes[1].run("CREATE VIEW v AS SELECT note FROM item");
    let cases = [
        ("ALTER TABLE item DROP note", "node b: the node says: cannot drop column note"),
        ("ALTER TABLE item ADD at timestamptz DEFAULT now()", "would differ between node a and node b"),
        ("ALTER TABLE item ADD luck float8 DEFAULT random()", "would differ between node a and node b"),
        ("UPDATE item SET note = current_database()", "would differ between node a and node b"),
        (
            "DO $$ BEGIN IF to_regclass('v') IS NULL THEN TRUNCATE item; END IF; END $$",
            "would differ between node a and node b",
        ),
        ("CREATE TABLE heap (n int)", "has no primary key"),
        ("CREATE TABLE doc (id int PRIMARY KEY, body text)", "needs REPLICA IDENTITY FULL"),
    ];
    for (sql, cause) in cases {
        alter(&nodes, &format!("ALTER TABLE item ADD extra int; {sql}"), 1, &[cause, "No node was changed."]);
        assert!(nodes.all.iter().all(|node| !node.holds(HAS_COLUMN)));
    }
    alter(&nodes, "CREATE INDEX CONCURRENTLY ON item (note)", 2, &["Leave CONCURRENTLY out"]);
    let open = nodes[1].begin("UPDATE item SET note = 'b'");
    let holder = format!("in use by process {}", open.value::<u32>("SELECT pg_backend_pid()"));
    nodes.expect(&["alter", "--timeout=6s", "--sql=ALTER TABLE item ADD extra int"], 5, &[&holder]);
    open.run("COMMIT");
    nodes.settle();
    nodes.kill();
    nodes.expect(
        &["alter", "--timeout=1s", "--sql=ALTER TABLE item ADD extra int"],
        5,
        &["has not caught up"],
    );
    assert_eq!(nodes[0].rows("TABLE item"), ["1|b|"]);
}

#[test]
fn a_node_that_cannot_prepare_is_refused_and_the_remedy_works() {
    let mut nodes = Nodes::on(vec![server(&[("max_prepared_transactions", "0")])], 2, ITEM);
    nodes.follow();
    let refusal =
        alter(&nodes, "ALTER TABLE item ADD extra int", 1, &["node b: max_prepared_transactions is 0"]);
    nodes[1].script(&suggested_sql(&refusal));
    nodes.servers[0].restart(pgbraid_sandbox::Shutdown::Fast).unwrap();
    nodes.wait();
    alter(&nodes, "ALTER TABLE item ADD extra int", 0, &[]);
}

/// A command that is killed leaves a prepared transaction like this one.
#[test]
fn the_daemon_finishes_an_interrupted_command_as_its_first_node_has() {
    let mut nodes = Nodes::new(2, ITEM);
    nodes.follow();
    for (end, has_column) in [("ROLLBACK", false), ("COMMIT", true)] {
        let [first, second] = [0, 1].map(|at| nodes[at].begin("ALTER TABLE item ADD extra int"));
        let xid: u64 = first.value("SELECT pg_current_xact_id()");
        second.run(&format!("PREPARE TRANSACTION 'pgbraid alter a {xid} b'"));
        nodes[1].until("SELECT prepared < now() - interval '2.5 s' FROM pg_prepared_xacts");
        first.run(end);
        nodes[1].until("SELECT count(*) = 0 FROM pg_prepared_xacts");
        assert_eq!(nodes[1].holds(HAS_COLUMN), has_column);
    }
    nodes[0].run("INSERT INTO item (id, extra) VALUES (1, 1)");
    nodes.settle();

    nodes.kill();
    let xid: u64 = nodes[0].value("SELECT pg_current_xact_id()");
    nodes[1]
        .begin("ALTER TABLE item DROP extra")
        .run(&format!("PREPARE TRANSACTION 'pgbraid alter a {xid} b'"));
    nodes.await_status("an interrupted group alter");
    nodes.expect(&["drop", "--yes"], 0, &[]);
    assert!(!nodes[1].holds(HAS_COLUMN));
}

#[test]
fn a_table_that_joins_while_the_command_waits_loses_no_write() {
    let mut nodes = Nodes::new(2, ITEM);
    nodes.on_all("INSERT INTO item VALUES (1); DELETE FROM item");
    nodes[0].run("VACUUM item");
    nodes.follow();
    nodes.on_link((1, 0), &["pause"], 0, &[]);
    let command =
        Daemon::spawn(nodes.command(&["alter", "--sql=ALTER TABLE item ADD extra int DEFAULT 5"])).unwrap();
    crate::support::until("the command to wait", || command.log().contains("waiting for the link"));
    nodes.on_all("CREATE TABLE late (id int PRIMARY KEY)");
    nodes.all.iter().for_each(|node| node.until("SELECT count(*) = 2 FROM pgbraid.stamped"));
    let writers = Background::writers(&nodes[0], ["INSERT INTO late SELECT count(*) FROM late"; 2]);
    nodes[1].until("SELECT count(*) > 0 FROM late");
    nodes.on_link((1, 0), &["resume"], 0, &[]);
    let outcome = command.finish().unwrap();
    assert_eq!(outcome.status, Some(0), "{}", outcome.text);
    drop(writers);
    nodes.settle();
}
