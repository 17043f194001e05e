//! Random writes on three servers of different versions and with skewed clocks, with pauses, kills, crashes and outages.
//!
//! Writes to `item` are concurrent. Their model needs no stamps: each also adds a line to a journal that is not
//! replicated, and the line with the latest commit time says what its key must hold.
//!
//! Writes to `person` and `pet` never are, because only the node that has an address's token may use the address. So no
//! link may block, and no reader may see a pet without its owner. `PGBRAID_GROUP_SEEDS=0..100` runs more.

use std::collections::BTreeMap;
use std::io::Write;
use std::path::PathBuf;
use std::process::Command;

use pgbraid_sandbox::{Cluster, Daemon, Installation, Shutdown};

use super::{ITEM, Nodes, server_of};
use crate::support::{Background, Db};

const VERSIONS: [u32; 3] = [16, 17, 18];
const ADDRESSES: u32 = 12;
const KEYS: u32 = 25;
const STEPS: usize = 6;

/// The journal's trigger does not fire for pgbraid, which writes under the role `replica`.
const JOURNAL: &str = "
    CREATE SCHEMA model;
    CREATE TABLE model.journal (n serial, id int, image text);
    CREATE FUNCTION model.note() RETURNS trigger LANGUAGE plpgsql AS $$ BEGIN
        INSERT INTO model.journal (id) SELECT OLD.id WHERE TG_OP <> 'INSERT';
        INSERT INTO model.journal (id, image) SELECT NEW.id, md5(NEW::text) WHERE TG_OP <> 'DELETE';
        RETURN NULL;
    END $$;
    CREATE TRIGGER note AFTER INSERT OR UPDATE OR DELETE ON item FOR EACH ROW EXECUTE FUNCTION model.note()";

const PEOPLE: &str = "
    CREATE TABLE token (address int PRIMARY KEY, node int, turn int);
    CREATE TABLE person (id int PRIMARY KEY, address int UNIQUE);
    CREATE TABLE pet (id int PRIMARY KEY, owner int NOT NULL REFERENCES person ON DELETE CASCADE);
    CREATE FUNCTION model.act(here int, wanted int, next int, leaves bool) RETURNS void LANGUAGE plpgsql AS $$
    DECLARE fresh int; BEGIN
        UPDATE token SET node = next, turn = turn + 1 WHERE (address, node) = (wanted, here) RETURNING 100 * turn + address INTO fresh;
        IF fresh IS NULL THEN RETURN; END IF;
        INSERT INTO pet SELECT fresh, id FROM person WHERE address = wanted AND NOT leaves;
        IF FOUND THEN RETURN; END IF;
        DELETE FROM person WHERE address = wanted;
        INSERT INTO person SELECT fresh, wanted WHERE NOT FOUND;
    END $$";

/// A server whose clock is `skew` milliseconds ahead, and the library to start it with.
fn skewed_server(version: u32, skew: i32) -> (Cluster, PathBuf) {
    let installation = Installation::find(Some(version)).unwrap_or_else(|_| {
        // The test harness captures `eprintln!`, but not a direct write.
        let notice =
            format!("SKIPPED in group::seeded: a node of version {version} (run scripts/setup {version})\n");
        std::io::stderr().write_all(notice.as_bytes()).unwrap();
        Installation::find(None).unwrap()
    });
    let server = server_of(&installation, &[]);
    let source = server.install("skewed_clock.c", include_str!("skewed_clock.c")).unwrap();
    let library = source.with_extension("so");
    let mut compiler = Command::new("cc");
    compiler.args([
        "-Wall",
        "-Wextra",
        "-Werror",
        "-shared",
        "-fPIC",
        &format!("-DSKEW={}", 1000 * skew),
        "-o",
    ]);
    assert!(compiler.args([&library, &source]).status().unwrap().success());
    server.stop(Shutdown::Fast).unwrap();
    server.start_with(&[("LD_PRELOAD", &library)]).unwrap();
    let measured = "SELECT extract(epoch FROM clock_timestamp()) * 1000";
    let now = || std::time::UNIX_EPOCH.elapsed().unwrap().as_secs_f64() * 1000.0;
    let (before, theirs, after) = (now(), server.admin().value::<f64>(measured).unwrap(), now());
    assert!((before..after).contains(&(theirs - f64::from(skew))), "the clock is not skewed");
    (server, library)
}

fn token_holder(node: &Db, here: usize, mut random: fastrand::Rng) -> impl FnMut() -> bool + Send + use<> {
    let node = node.clone();
    move || {
        let (address, next, leaves) = (random.u32(..ADDRESSES), random.u8(..3), random.bool());
        let orphans = "SELECT count(*) FROM pet WHERE owner NOT IN (SELECT id FROM person)";
        let outcome =
            node.attempt(&format!("SELECT model.act({here}, {address}, {next}, {leaves}); {orphans}"));
        outcome.inspect(|count| assert_eq!(count, &["0"], "a pet has arrived before its owner")).is_ok()
    }
}

fn statement(random: &mut fastrand::Rng) -> String {
    let (id, other, mark) = (random.u32(..KEYS), random.u32(..KEYS), random.u32(..));
    let large = format!("repeat(md5('{mark}'), 100)");
    match random.u8(..7) {
        0 | 1 => format!("INSERT INTO item VALUES ({id}, '{mark}', {large}) ON CONFLICT DO NOTHING"),
        2 | 3 => format!("UPDATE item SET note = '{mark}' WHERE id = {id}"),
        4 => format!("UPDATE item SET pad = {large} WHERE id = {id}"),
        5 => format!("UPDATE item SET id = {other} WHERE id = {id}"),
        _ => format!("DELETE FROM item WHERE id = {id}"),
    }
}

fn writer(node: &Db, mut random: fastrand::Rng) -> impl FnMut() -> bool + Send + use<> {
    let node = node.clone();
    move || {
        let statements: Vec<String> = (0..random.u8(1..3)).map(|_| statement(&mut random)).collect();
        node.attempt(&statements.join("; ")).is_ok()
    }
}

fn play(seed: u64) {
    eprintln!("seed {seed}");
    let mut random = fastrand::Rng::with_seed(seed);
    let (mut versions, mut skews) = (VERSIONS, [-60, 0, 90]);
    random.shuffle(&mut versions);
    random.shuffle(&mut skews);
    let (servers, libraries): (Vec<_>, Vec<_>) =
        (0..3).map(|at| skewed_server(versions[at], skews[at])).unzip();
    let tokens = format!("INSERT INTO token SELECT n, n % 3, 0 FROM generate_series(0, {ADDRESSES} - 1) n");
    let mut nodes = Nodes::on(servers, 3, &format!("{ITEM}; {JOURNAL}; {PEOPLE}; {tokens}"));
    let processes: &[&[&str]] =
        if seed.is_multiple_of(2) { &[&["--local=a"], &["--local=b"], &["--local=c"]] } else { &[&[]] };
    let start = |nodes: &mut Nodes| processes.iter().for_each(|flags| nodes.start(flags));
    let require_no_block = |nodes: &Nodes| {
        let log: String = nodes.daemons.iter().map(Daemon::log).collect();
        assert!(!log.contains("keeps trying"), "seed {seed} has blocked");
    };
    start(&mut nodes);
    nodes.wait();
    let writers = Background::repeat(nodes.all.iter().map(|node| writer(node, random.fork())));
    let holders = Background::repeat((0..3).map(|at| token_holder(&nodes[at], at, random.fork())));
    for step in 0..STEPS {
        writers.await_more(60);
        let at = random.usize(..3);
        match (step + seed as usize) % 3 {
            0 => {
                let link = (at, (at + random.usize(1..3)) % 3);
                nodes.on_link(link, &["pause"], 0, &[]);
                writers.await_more(300);
                nodes.on_link(link, &["resume"], 0, &[]);
            }
            1 => {
                require_no_block(&nodes);
                nodes.kill();
                writers.await_more(100);
                start(&mut nodes);
            }
            _ => {
                nodes.servers[at].stop(Shutdown::Immediate).unwrap();
                writers.await_more(random.u64(1..600));
                nodes.servers[at].start_with(&[("LD_PRELOAD", &libraries[at])]).unwrap();
            }
        }
        if random.bool() {
            nodes.wait();
        }
    }
    drop((writers, holders));
    nodes.settle();
    require_no_block(&nodes);
    assert!(
        nodes[0].holds(&format!("SELECT sum(turn) > 5 * {ADDRESSES} FROM token")),
        "seed {seed} hardly passed a token"
    );

    let lines = "SELECT (extract(epoch FROM pg_xact_commit_timestamp(xmin)) * 1000000)::int8, n, id, image FROM model.journal";
    let mut lines: Vec<(u64, u64, u32, String)> = (nodes.all.iter().flat_map(|node| node.rows(lines)))
        .map(|line| {
            let [time, n, id, image] = line.split('|').collect::<Vec<_>>()[..] else { panic!("{line}") };
            (time.parse().unwrap(), n.parse().unwrap(), id.parse().unwrap(), image.into())
        })
        .collect();
    lines.sort();
    let last: BTreeMap<u32, String> = lines.into_iter().map(|(.., id, image)| (id, image)).collect();
    let expected: Vec<String> = last
        .iter()
        .filter(|(_, image)| !image.is_empty())
        .map(|(id, image)| format!("{id}|{image}"))
        .collect();
    assert_eq!(nodes[0].rows("SELECT id, md5(item::text) FROM item ORDER BY id"), expected, "seed {seed}");
    assert!(nodes.all.iter().any(|node| node.count("pgbraid.conflict") > 0), "seed {seed} made no conflict");
}

#[test]
fn three_nodes_keep_causal_order_and_end_with_the_last_write_to_each_key() {
    crate::support::seeds("PGBRAID_GROUP_SEEDS", 0..1).for_each(play);
}
