//! Random writes on three servers, with pauses, kills and crashes, against a model of the rule.
//!
//! The model needs no stamps: each write also adds a line to a journal that is not replicated, and the
//! line with the latest commit time says what its key must hold. `PGBRAID_GROUP_SEEDS=0..100` runs more.

use std::collections::BTreeMap;

use pgbraid_sandbox::Shutdown;

use super::{ITEM, Nodes, server};
use crate::support::{Background, Db};

const KEYS: u32 = 25;
const STEPS: usize = 8;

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
    let mut nodes = Nodes::on((0..3).map(|_| server(&[])).collect(), 3, &format!("{ITEM}; {JOURNAL}"));
    nodes.follow();
    let writers = Background::repeat(nodes.all.iter().map(|node| writer(node, random.fork())));
    for step in 0..STEPS {
        writers.await_more(60);
        let at = random.usize(..3);
        match (step + seed as usize) % 3 {
            0 => {
                let link = (at, (at + random.usize(1..3)) % 3);
                nodes.on_link(link, &["pause"], 0, &[]);
                writers.await_more(150);
                nodes.on_link(link, &["resume"], 0, &[]);
            }
            1 => {
                nodes.kill();
                writers.await_more(100);
                nodes.start(&[]);
            }
            _ => nodes.servers[at].restart(Shutdown::Immediate).unwrap(),
        }
    }
    drop(writers);
    nodes.settle();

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
fn three_nodes_end_with_the_last_write_to_each_key() {
    crate::support::seeds("PGBRAID_GROUP_SEEDS", 0..1).for_each(play);
}
