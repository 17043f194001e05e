//! A link that is far behind decodes in bulk, under the same rules as on the stream.

use super::{ITEM, Nodes};
use crate::support::{Proxy, counters};

const ROWS: usize = 20_000;

/// Node a is 96 MB of WAL ahead, and its stream to b turns slow after about 5,500 rows.
///
/// Node b changed the even rows before a did, and every third row after it.
fn behind() -> (Nodes, Proxy) {
    let mut nodes = Nodes::new(2, ITEM);
    nodes[0].run(&format!("INSERT INTO item SELECT generate_series(1, {ROWS})"));
    nodes.follow();
    nodes.kill();
    nodes[1].run("UPDATE item SET note = 'early' WHERE id % 2 = 0");
    nodes[0].run(&format!(
        "DO $$ BEGIN FOR low IN 1..{ROWS} BY 5 LOOP
            UPDATE item SET note = 'a' WHERE id BETWEEN low AND low + 4;
            PERFORM pg_switch_wal() WHERE low % 3000 = 2996;
            COMMIT;
        END LOOP; END $$"
    ));
    nodes[1].run("UPDATE item SET note = 'late' WHERE id % 3 = 0");
    let proxy = Proxy::slowing(nodes.servers[0].port(), "pgbraid_a_to_b", 500_000);
    nodes.all[0] = nodes[0].through(proxy.port()).into();
    (nodes, proxy)
}

fn bulk_messages(nodes: &mut Nodes) -> u64 {
    counters(&nodes.daemons.remove(0).stop().unwrap())["bulk_messages"]
}

#[test]
fn the_last_update_wins_in_a_backlog_that_is_decoded_in_bulk() {
    let (mut nodes, _proxy) = behind();
    nodes.start(&["--local=b"]);
    nodes.start(&["--local=a"]);
    nodes.settle();
    assert!(nodes[1].holds("SELECT bool_and(note = CASE id % 3 WHEN 0 THEN 'late' ELSE 'a' END) FROM item"));
    assert!(bulk_messages(&mut nodes) > 0);
}

#[test]
fn a_link_stays_on_the_stream_if_asked_to() {
    let (mut nodes, _proxy) = behind();
    nodes.start(&["--local=b", "--bulk-decoding=off"]);
    nodes[1].until("SELECT note = 'a' FROM item WHERE id = 6401");
    assert_eq!(bulk_messages(&mut nodes), 0);
}
