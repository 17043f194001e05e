//! Nodes and tables come into a group, and leave it.

use pgbraid_sandbox::Daemon;

use super::{ITEM, Nodes, server};
use crate::support::{Background, Db, Proxy, assert_says, suggested_sql, until};

/// Each success adds a row that no other node has, and fights over a few others.
fn scribblers(node: &Db, number: usize) -> Background {
    let sql = format!(
        "INSERT INTO item SELECT coalesce(max(id), {number}000000) + 1, 'alone' FROM item WHERE id / 1000000 = {number}; COMMIT;
         INSERT INTO item VALUES (random() * 5, random()) ON CONFLICT (id) DO UPDATE SET note = excluded.note"
    );
    Background::writers(node, [sql])
}

#[test]
fn an_empty_node_joins_under_load_with_a_process_for_each_and_a_kill_in_its_copy() {
    let mut nodes = Nodes::new(3, ITEM);
    nodes[1].run("INSERT INTO item SELECT -n, 'first', repeat('x', 1000) FROM generate_series(1, 5000) n");
    nodes.listed = 2;
    nodes.follow();
    nodes.kill();
    let writers = [scribblers(&nodes[0], 1), scribblers(&nodes[1], 2)];
    // The nodes must have the same constraints.
    nodes.all[..2].iter().for_each(|node| drop(node.gate("item", "id = -5000")));
    let gate = nodes[2].gate("item", "id = -5000");
    nodes.listed = 3;
    ["--local=a", "--local=b", "--local=c"].iter().for_each(|local| nodes.start(&[local]));
    nodes[2].await_lock_wait("pgbraid copy");
    nodes.daemons.pop();
    drop(gate);
    assert_says(
        &nodes[2].attempt("INSERT INTO item VALUES (7)").unwrap_err().to_string(),
        &["still joining"],
    );
    nodes.start(&["--local=c"]);
    nodes.wait();
    scribblers(&nodes[2], 3).await_more(30);
    drop(writers);
    nodes.settle();
    assert!(nodes[2].holds("SELECT count(*) = 3 AND bool_and(whole) FROM (
        SELECT count(*) = max(id) % 1000000 AS whole FROM item WHERE note = 'alone' GROUP BY id / 1000000) each_node"));
    assert_eq!(nodes[2].count("item WHERE note = 'first'"), 5000);
}

#[test]
fn a_slot_that_another_node_makes_during_the_check_is_not_a_strangers() {
    let mut nodes = Nodes::new(2, ITEM);
    let (arrived, has_arrived) = crossbeam_channel::unbounded();
    let (hold, held) = crossbeam_channel::unbounded::<()>();
    let proxy = Proxy::start(nodes.servers[0].port(), "pgbraid check pgbraid_a_to_b", move || {
        arrived.send(()).ok();
        held.recv().ok();
        usize::MAX
    });
    let slow = nodes[0].through(proxy.port()).into();
    let direct = std::mem::replace(&mut nodes.all[0], slow);
    let check = Daemon::spawn(nodes.command(&["check"])).unwrap();
    until("the check of the link", || !has_arrived.is_empty());
    nodes.all[0] = direct;
    nodes.start(&["--local=a"]);
    nodes[0].until("SELECT count(*) > 0 FROM pg_replication_slots WHERE slot_name = 'pgbraid_a_to_b'");
    drop(hold);
    let outcome = check.finish().unwrap();
    assert_eq!(outcome.status, Some(0), "{}", outcome.text);
}

#[test]
fn nodes_that_differ_are_refused_and_the_remedy_works() {
    let mut nodes = Nodes::new(2, ITEM);
    nodes[0].run("INSERT INTO item VALUES (1, 'a')");
    nodes[1].run("INSERT INTO item VALUES (1, 'b')");
    nodes.expect(&["run"], 1, &["differ from those of node", "\"item\"", "group drop --only"]);
    nodes.expect(&["drop", "--only=b", "--yes"], 0, &[]);
    nodes[1].run("TRUNCATE item");
    nodes.follow();
    assert_eq!(nodes[1].rows("SELECT note FROM item"), ["a"]);
}

#[test]
fn check_names_all_that_cannot_converge_and_run_changes_nothing() {
    let schema = "CREATE TABLE heap (n int); CREATE TABLE doc (id int PRIMARY KEY, body text); CREATE TABLE sale (id serial PRIMARY KEY)";
    let settings = [("track_commit_timestamp", "off")];
    let nodes = Nodes::on(vec![server(&settings)], 2, schema);
    nodes[0].run("CREATE TABLE lone (id int PRIMARY KEY); ALTER TABLE sale ADD extra int");
    nodes[1].run("ALTER PUBLICATION pub SET (publish = 'insert')");
    let faults = [
        "node a: track_commit_timestamp is off",
        "\"heap\" on node b has no primary key",
        "\"doc\" on node a needs REPLICA IDENTITY FULL",
        "sequence public.sale_id_seq can give the same value",
        "\"lone\" is not published on node b",
        "\"sale\" has other columns",
        "on node b is published only in part",
        "needs 64 replication origins",
    ];
    nodes.expect(&["check", "--writers=64"], 3, &faults);
    nodes.expect(&["run", "--writers=64"], 1, &faults);
    assert_eq!(
        nodes[0].count("pg_replication_slots") + nodes[0].count("pg_namespace WHERE nspname = 'pgbraid'"),
        0
    );
}

#[test]
fn the_remedy_for_sequences_separates_them() {
    let mut nodes = Nodes::new(2, "CREATE TABLE sale (id int GENERATED ALWAYS AS IDENTITY PRIMARY KEY)");
    let remedy = suggested_sql(&nodes.expect(&["check"], 3, &[]));
    remedy.lines().zip(&nodes.all).for_each(|(sql, node)| node.run(sql));
    nodes.follow();
    nodes.on_all("INSERT INTO sale SELECT FROM generate_series(1, 300)");
    nodes.settle();
    assert_eq!(nodes[0].count("sale"), 600);
}

#[test]
fn a_new_table_is_taken_in_unless_it_was_written_first() {
    let mut nodes = Nodes::new(2, ITEM);
    nodes.follow();
    nodes[0].run("CREATE TABLE early (id int PRIMARY KEY); INSERT INTO early VALUES (1)");
    nodes[1].run("CREATE TABLE early (id int PRIMARY KEY)");
    nodes.await_log("was written before it was added to the group");
    nodes.expect(&["wait", "--timeout=1"], 5, &[]);
    nodes[0].run("TRUNCATE early");
    nodes.wait();
    nodes[0].run("INSERT INTO early VALUES (2)");
    nodes[1].run("INSERT INTO early VALUES (3)");
    nodes.settle();
    assert_eq!(nodes[1].rows("TABLE early ORDER BY 1"), ["2", "3"]);
    nodes.on_all("DROP TABLE early; ALTER TABLE item RENAME id TO number");
    nodes[0].run("INSERT INTO item VALUES (1)");
    nodes.settle();
    nodes[0].until("SELECT count(*) = 1 FROM pgbraid.stamped");
}

#[test]
fn set_reaches_every_link_and_drop_leaves_only_the_rows() {
    let mut nodes = Nodes::new(3, ITEM);
    nodes.follow();
    nodes[0].run("INSERT INTO item VALUES (1)");
    nodes.expect(&["set", "writers=6"], 0, &["pgbraid_a_to_b", "pgbraid_c_to_b"]);
    nodes[0]
        .until("SELECT count(*) = 36 FROM pg_stat_activity WHERE application_name LIKE 'pgbraid writer%'");
    nodes.expect(&["set", "writers=9"], 2, &["--max-writers"]);
    nodes.expect(&["set", "streaming=on"], 2, &["writers, memory"]);
    for command in
        [&["resync", "item", "--yes"][..], &["verify", "--repair"], &["cutover", "--yes"], &["drop", "--yes"]]
    {
        nodes.on_link((0, 1), command, 1, &["links two nodes of a group"]);
    }
    nodes.expect(&["drop", "--yes"], 1, &["the group is running"]);
    nodes.settle();
    let status: serde_json::Value =
        serde_json::from_str(&nodes.expect(&["status", "--json"], 0, &[])).unwrap();
    assert_eq!((&status["nodes"][2]["state"], &status["links"][5]["writers"]), (&"member".into(), &6.into()));

    nodes.kill();
    nodes.listed = 2;
    let refusal = nodes.expect(&["run"], 1, &["also has node c"]);
    let more = format!("--yes --node \"c={}\"", nodes[2].public_conninfo());
    nodes.finish(nodes.pasted(&refusal, "group drop --only c", &more), 0, &[]);
    nodes.follow();
    nodes[1].run("INSERT INTO item VALUES (2)");
    nodes.settle();
    nodes.kill();
    nodes.expect(&["drop", "--yes"], 0, &[]);
    for (node, rows) in nodes.all.iter().zip([2, 2, 1]) {
        let leftovers = [
            "pg_replication_slots",
            "pg_replication_origin",
            "pg_trigger",
            "pg_namespace WHERE nspname = 'pgbraid'",
        ];
        assert_eq!((leftovers.map(|from| node.count(from)), node.count("item")), ([0; 4], rows));
    }
}

#[test]
fn drop_waits_for_an_open_transaction_without_holding_up_the_others() {
    let mut nodes = Nodes::new(2, ITEM);
    nodes.follow();
    nodes.kill();
    let open = nodes[0].begin("TABLE item");
    nodes.daemons.push(Daemon::spawn(nodes.command(&["drop", "--yes"])).unwrap());
    nodes.await_log("waiting for the transactions that use public.item");
    nodes[0].run("INSERT INTO item VALUES (1)");
    drop(open);
    assert_eq!(nodes.daemons.remove(0).finish().unwrap().status, Some(0));
    assert_eq!(nodes[0].count("pg_trigger"), 0);
}

#[test]
fn the_owner_of_the_tables_needs_no_superuser_and_other_roles_can_write() {
    let mut nodes = Nodes::new(3, ITEM);
    nodes[0].run("CREATE ROLE braid LOGIN REPLICATION PASSWORD 'not-the-name'; CREATE ROLE app");
    for node in &nodes.all {
        node.run(&format!(
            "ALTER TABLE item OWNER TO braid; GRANT ALL ON item TO app; GRANT CREATE ON DATABASE {} TO braid",
            node.name
        ));
    }
    let admins = nodes.all.clone();
    nodes.all = admins.iter().map(|node| node.login_as("braid", "not-the-name").into()).collect();
    let remedy = suggested_sql(&nodes.expect(&["check"], 3, &["may not use replication origins"]));
    admins.iter().for_each(|node| node.script(&remedy));
    nodes.follow();
    admins[0].run("SET ROLE app; INSERT INTO item VALUES (1); RESET ROLE");
    nodes.settle();
    assert_eq!(nodes[1].count("item"), 1);
    nodes.on_link((2, 1), &["pause"], 0, &[]);
    admins[2].run("SET ROLE app; INSERT INTO item VALUES (2); RESET ROLE");
    nodes[0].until("SELECT count(*) = 2 FROM item");
    nodes.kill();
    nodes.expect(&["drop", "--only=c", "--yes"], 0, &[]);
    assert_eq!(nodes[1].count("item"), 2);
    nodes.listed = 2;
    nodes.expect(&["drop", "--yes"], 0, &[]);
}

#[test]
fn a_wrong_list_of_nodes_is_refused_without_quoting_it() {
    let nodes = Nodes { daemons: Vec::new(), all: Vec::new(), listed: 0, servers: Vec::new() };
    let cases = [
        (&["--node=a=host=one"][..], "2 to 16 nodes"),
        (&["--node=a=host=one", "--node=a=host=two"], "names a twice"),
        (
            &["--node=a=host=one", "--node=postgresql://u:hunter2@two/db"],
            "number 2 does not start with a name",
        ),
        (&["--node=a=host=one", "--node=password=hunter2"], "number 2 has no valid connection string"),
        (&["--node=a=host=one", "--node=b=host=two", "--local=c"], "--local c is not among the nodes"),
    ];
    for (arguments, complaint) in cases {
        assert!(!nodes.expect(&[&["run"], arguments].concat(), 2, &[complaint]).contains("hunter2"));
    }
}

#[test]
fn the_admin_of_a_managed_service_is_told_where_to_change_the_settings() {
    let origins = match pgbraid_sandbox::Installation::find(None).unwrap().version {
        18.. => "max_active_replication_origins",
        _ => "max_replication_slots",
    };
    let mut nodes = Nodes::on(vec![server(&[("track_commit_timestamp", "off"), (origins, "2")])], 2, ITEM);
    nodes[0].run("CREATE ROLE rds_superuser; CREATE ROLE master LOGIN REPLICATION PASSWORD 'master-s3cret' IN ROLE rds_superuser");
    nodes.all = nodes.all.iter().map(|node| node.login_as("master", "master-s3cret").into()).collect();
    let remedies = [
        "Set track_commit_timestamp to on in its parameter group.",
        &format!("Set {origins} to "),
        "Have a member of rds_superuser",
    ];
    assert!(!nodes.expect(&["check"], 3, &remedies).contains("ALTER SYSTEM"));
}

#[test]
fn a_stopped_group_is_started_again_by_the_command_that_its_status_suggests() {
    let mut nodes = Nodes::new(2, ITEM);
    nodes.follow();
    nodes.kill();
    nodes[0].run("INSERT INTO item VALUES (1)");
    nodes.await_status("pgbraid group run");
    let status = nodes.on_link((0, 1), &["status"], 0, &[]);
    nodes.daemons.push(Daemon::spawn(nodes.pasted(&status, "group run", "")).unwrap());
    nodes.settle();
}
