//! A group whose state a released pgbraid has written.

use super::{Nodes, stamps};
use crate::migrations::{Dump, ROWS, TABLES};

#[test]
fn a_group_of_format_one_keeps_its_stamps_and_goes_on() {
    let mut nodes = Nodes::new(2, &format!("{TABLES}; {ROWS}"));
    nodes.on_all(
        "DROP PUBLICATION pub; CREATE PUBLICATION pub FOR TABLE item, tag;
         ALTER TABLE item ALTER id DROP DEFAULT, REPLICA IDENTITY FULL; ALTER TABLE tag REPLICA IDENTITY FULL",
    );
    nodes[0].run("SELECT pg_create_logical_replication_slot('pgbraid_a_to_b', 'pgoutput')");
    nodes[1].run("SELECT pg_create_logical_replication_slot('pgbraid_b_to_a', 'pgoutput')");
    let dump = Dump::between(&nodes[0], &nodes[1]);
    dump.load("group.a", &nodes[0]);
    dump.load("group.b", &nodes[1]);
    nodes[0].run("UPDATE item SET note = 'earlier' WHERE id = 1; DELETE FROM item WHERE id = 2");
    nodes[1].run("UPDATE item SET note = 'later' WHERE id = 1; INSERT INTO tag VALUES ('blue')");
    nodes.expect(&["status"], 0, &[]);
    assert_eq!(nodes[1].count(&stamps(&nodes[1], "item")), 3);
    nodes.follow();
    nodes.settle();
    assert_eq!(nodes[0].rows("TABLE item"), ["1|later"]);
    assert_eq!(nodes[0].rows("TABLE pgbraid.version"), ["2"]);
    nodes[0].until("SELECT bool_and(pg_get_triggerdef(oid) LIKE '%stamp_update_%') FROM pg_trigger WHERE tgname = 'pgbraid_stamp_update'");
    assert_eq!(nodes[0].count("pgbraid.node WHERE length(peer_keys ->> 'b') = 32"), 1);
    nodes.kill();
    nodes[1].run("UPDATE item SET note = 'lost'");
    nodes[0].run("UPDATE item SET id = 5");
    nodes.follow();
    assert_eq!(nodes[1].rows("TABLE item"), ["5|later"]);
    nodes.kill();
    nodes.expect(&["drop", "--yes"], 0, &[]);
    assert!(nodes[1].holds("SELECT to_regnamespace('pgbraid') IS NULL"));
}
