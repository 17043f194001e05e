//! No node applies a write before those that its own node had applied, also when a node joins or is lost.

use pgbraid_sandbox::Shutdown;

use super::{Nodes, server};

const PEOPLE: &str = "CREATE TABLE person (id int PRIMARY KEY, email text UNIQUE);
                      CREATE TABLE pet (id int PRIMARY KEY, owner int REFERENCES person);
                      ALTER TABLE person REPLICA IDENTITY FULL; INSERT INTO person VALUES (1, 'ann')";
const WAITS: &str = "It is waiting for writes of node a, which node b has and node c lacks.";

/// Node b has reused a value that a has freed, and has given a child to a's row. Node c lacks a's writes.
fn c_is_behind(nodes: &mut Nodes) {
    nodes.on_link((0, 2), &["pause"], 0, &[]);
    nodes[0].run("DELETE FROM person; INSERT INTO person VALUES (2, 'bob')");
    nodes.on_link((0, 1), &["wait"], 0, &[]);
    nodes[1].run("INSERT INTO person VALUES (3, 'ann'); INSERT INTO pet VALUES (1, 2)");
    nodes.await_status(WAITS);
    assert_eq!((nodes[2].rows("TABLE person"), nodes[2].count("pet")), (vec!["1|ann".into()], 0));
}

#[test]
fn a_link_waits_for_the_third_node_through_a_pause_and_a_restart_with_a_process_for_each() {
    let mut nodes = Nodes::new(3, PEOPLE);
    ["--local=a", "--local=b", "--local=c"].iter().for_each(|local| nodes.start(&[local]));
    nodes.wait();
    c_is_behind(&mut nodes);
    nodes.on_link((1, 2), &["status", "--json"], 0, &[r#""waiting_for_node":"a""#]);
    nodes.on_link((1, 2), &["wait", "--timeout=1"], 5, &["waiting for writes of node a"]);
    let file = tempfile::NamedTempFile::new().unwrap();
    let listed: Vec<_> =
        super::NAMES.iter().zip(&nodes.all).map(|(name, db)| format!("{name}={}", db.conninfo())).collect();
    std::fs::write(&file, format!("node = {listed:?}")).unwrap();
    let mut pause = std::process::Command::new(env!("CARGO_BIN_EXE_pgbraid"));
    pause.args(["pause", "--name=pgbraid_b_to_c", "-c"]).arg(file.path());
    nodes.finish(pause, 0, &["is paused at"]);
    nodes.on_link((1, 2), &["resume"], 0, &[]);
    nodes.daemons.pop();
    nodes.start(&["--local=c", "--exit-on-error"]);
    crate::support::until("the new process to wait", || {
        nodes.daemons[2].log().contains("waiting for writes of node a")
    });
    assert_eq!(nodes[2].count("pet"), 0);
    nodes.on_link((0, 2), &["resume"], 0, &[]);
    nodes.settle();
    assert_eq!(nodes[2].rows("TABLE person ORDER BY 1"), ["2|bob", "3|ann"]);
}

#[test]
fn the_writes_of_a_node_that_has_joined_wait_for_those_that_it_has_copied() {
    let mut nodes = Nodes::new(3, PEOPLE);
    nodes[2].run("TRUNCATE person, pet");
    nodes.listed = 2;
    nodes.follow();
    nodes.on_link((0, 1), &["pause"], 0, &[]);
    nodes.kill();
    nodes[0].run("DELETE FROM person");
    nodes.listed = 3;
    nodes.start(&[]);
    nodes[2].until("SELECT standing = 'member' FROM pgbraid.node");
    nodes[2].run("INSERT INTO person VALUES (2, 'ann')");
    nodes.await_status("waiting for writes of node a, which node c has and node b lacks");
    nodes.on_link((0, 1), &["resume"], 0, &[]);
    nodes.settle();
    assert_eq!(nodes[1].rows("TABLE person"), ["2|ann"]);
}

#[test]
fn a_message_that_a_user_has_written_holds_up_no_link() {
    let mut nodes = Nodes::new(3, PEOPLE);
    nodes.follow();
    nodes[1].run("SELECT pg_logical_emit_message(true, 'pgbraid applied', text) FROM unnest('{a FF/0, 0a FF/0, x}'::text[]) text");
    nodes[1].run("INSERT INTO pet VALUES (1, 1)");
    nodes.settle();
    assert_eq!(nodes[2].count("pet"), 1);
}

#[test]
fn the_rows_of_a_deferred_trigger_are_not_sent_back() {
    let schema = "CREATE TABLE event (id int PRIMARY KEY); CREATE TABLE echo (id int PRIMARY KEY);
                  CREATE FUNCTION echo() RETURNS trigger LANGUAGE plpgsql AS 'BEGIN INSERT INTO public.echo VALUES (1); RETURN NULL; END'";
    let mut nodes = Nodes::new(3, schema);
    nodes[1].run(
        "CREATE CONSTRAINT TRIGGER echo AFTER INSERT ON event INITIALLY DEFERRED FOR EACH ROW EXECUTE FUNCTION echo();
         ALTER TABLE event ENABLE REPLICA TRIGGER echo",
    );
    nodes.follow();
    nodes[0].run("INSERT INTO event VALUES (1)");
    (0..2).for_each(|_| nodes.wait());
    assert_eq!(nodes.all.iter().map(|node| node.count("echo")).collect::<Vec<_>>(), [0, 1, 0]);
}

#[test]
fn a_lost_nodes_last_writes_reach_every_survivor_and_it_can_join_again() {
    let mut nodes = Nodes::on((0..3).map(|_| server(&[])).collect(), 3, PEOPLE);
    nodes.follow();
    // Node a's write needs one of b's, which is itself behind an earlier one of a's.
    c_is_behind(&mut nodes);
    nodes[1].run("UPDATE person SET email = 'amy' WHERE id = 3");
    nodes.on_link((1, 0), &["wait"], 0, &[]);
    nodes[0].run("INSERT INTO person VALUES (4, 'ann')");
    nodes.on_link((0, 1), &["wait"], 0, &[]);
    nodes.servers[0].stop(Shutdown::Immediate).unwrap();
    nodes[2].run("INSERT INTO person VALUES (5, 'eve')");
    nodes.kill();
    nodes.expect(
        &["drop", "--only=a", "--force", "--yes"],
        0,
        &["giving node c the writes that only node b has"],
    );
    let all = ["2|bob", "3|amy", "4|ann", "5|eve"];
    assert_eq!(
        (nodes[2].rows("TABLE person ORDER BY 1"), nodes[2].count("pet")),
        (all.map(String::from).to_vec(), 1)
    );

    nodes.servers[0].start().unwrap();
    nodes[0].disconnect();
    nodes.expect(&["drop", "--only=a", "--yes"], 0, &[]);
    nodes[0].run("TRUNCATE person, pet");
    nodes.follow();
    nodes[0].run("INSERT INTO pet VALUES (2, 5)");
    nodes.settle();
    assert_eq!(nodes[1].rows("TABLE person ORDER BY 1"), all);
    assert!(nodes.all.iter().all(|node| node.count("pgbraid.conflict") == 0));
}

#[test]
fn a_node_that_has_no_link_from_the_lost_node_yet_gets_its_last_writes_too() {
    let mut nodes = Nodes::on((0..3).map(|_| server(&[])).collect(), 3, PEOPLE);
    nodes.on_all("ALTER TABLE person ADD CHECK (pg_advisory_xact_lock_shared(1) IS NOT NULL)");
    nodes[2].run("TRUNCATE person, pet");
    nodes.listed = 2;
    nodes.follow();
    nodes.kill();
    let gate = nodes[2].begin("SELECT pg_advisory_xact_lock(1)");
    nodes.listed = 3;
    nodes.start(&[]);
    nodes[2].await_lock_wait("pgbraid copy");
    nodes[1].run("INSERT INTO person VALUES (2, 'bob')");
    nodes.on_link((1, 0), &["wait"], 0, &[]);
    nodes.servers[1].stop(Shutdown::Immediate).unwrap();
    drop(gate);
    nodes[2].until("SELECT standing = 'member' FROM pgbraid.node");
    nodes.kill();
    nodes.expect(&["drop", "--only=b", "--force", "--yes"], 0, &["giving node c the writes"]);
    assert_eq!(nodes[2].rows("TABLE person ORDER BY 1"), ["1|ann", "2|bob"]);
}

#[test]
fn a_row_that_waits_for_a_write_of_the_lost_node_is_named_and_the_remedy_works() {
    let mut nodes = Nodes::on((0..3).map(|_| server(&[])).collect(), 3, PEOPLE);
    nodes.follow();
    for link in [(0, 2), (2, 0), (2, 1), (1, 2)] {
        nodes.on_link(link, &["pause"], 0, &[]);
    }
    nodes[2].run("INSERT INTO person VALUES (12, 'bob'), (13, 'eve')");
    nodes[0].script("INSERT INTO person VALUES (2, 'bob'); INSERT INTO person VALUES (3, 'eve');");
    nodes.on_link((0, 1), &["wait"], 0, &[]);
    nodes.on_link((0, 1), &["pause"], 0, &[]);
    nodes[0].run("UPDATE person SET email = 'rob' WHERE id = 2");
    nodes.on_link((0, 2), &["resume"], 0, &[]);
    nodes.await_status("Node a wrote the row (id)=(3)");
    nodes.kill();
    nodes.servers[0].stop(Shutdown::Immediate).unwrap();
    nodes[2].run("DELETE FROM person WHERE id > 10");
    let drop_a = ["drop", "--only=a", "--force", "--yes"];
    nodes.expect(&drop_a, 1, &["different versions", "(id)=(2) of \"public\".\"person\"", "UPDATE"]);
    nodes[1].run("UPDATE person SET id = id WHERE id = 2");
    nodes.expect(&drop_a, 0, &[]);
    assert_eq!(nodes[2].rows("TABLE person ORDER BY 1"), ["1|ann", "2|bob", "3|eve"]);
}
