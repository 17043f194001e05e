//! Three or four nodes that all write, with an engine for each link, skewed clocks, outages, restarts and crashes.
//!
//! Each transaction remembers how many of every node's transactions its own node had. A link must never commit it on a node
//! that has fewer. The links must all finish, and the nodes must end with the last write to each key.

use std::collections::{BTreeMap, VecDeque};
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::time::Duration;

use fastrand::Rng;
use pgbraid_core::Lsn;
use pgbraid_core::apply::{
    Action, DEPENDENCY_PREFIX, Dependency, Effect, Engine, Event, Job, JobEnd, Limits, Lookup, PeerKey,
    PeerProgress, ReadEnd, Step, StopReason,
};
use pgbraid_core::protocol::Cell;

use crate::schema::{self, PLAIN, SECOND_UNIQUE, relation, tuple};
use crate::spool::Memory;
use crate::wire;

const START: Lsn = Lsn(100);
const STEP_LIMIT: usize = 400_000;
const KEYS: u32 = 4;
const UNIQUE_VALUES: u32 = 3;

/// A table and a key.
type Key = (usize, u32);

/// A key's value, or `None` for a delete, with the commit time and the node of that write.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
struct Version {
    stamp: (i64, usize),
    value: Option<u32>,
}

#[derive(Clone)]
enum Record {
    /// A node's own write, what it replaced, and how many of each node's transactions the node had before it.
    Local { key: Key, old: Option<u32>, version: Version, seen: Vec<usize> },
    /// A link's commit of changes.
    Applied(Dependency),
}

/// What a node has committed.
#[derive(Clone, Default)]
struct Data {
    wal: Vec<Record>,
    rows: BTreeMap<Key, Version>,
    progress: Vec<Lsn>,
    seen: Vec<usize>,
}

struct Node {
    data: Data,
    /// What a crash leaves. Only this much of the WAL is sent.
    flushed: Data,
    skew: i64,
    is_down: bool,
}

struct Link {
    from: usize,
    to: usize,
    engine: Engine,
    /// The place in the source's WAL of the next record to send.
    next: usize,
    frames: VecDeque<Vec<u8>>,
    /// Each writer's jobs, and the commit LSNs of the writes in its open transaction.
    writers: Vec<(VecDeque<Job>, Vec<Lsn>)>,
    questions: VecDeque<Action>,
    answers: VecDeque<Event>,
}

struct Group {
    rng: Rng,
    nodes: Vec<Node>,
    /// The true time in microseconds.
    now: i64,
    /// Whether links tell what they have applied. Without that, the checks must fail.
    announces: bool,
    /// For the table with a unique value, how many of each node's transactions the next write must have seen.
    last_unique_write: Vec<usize>,
    waits: usize,
}

/// Each record takes 10 bytes of WAL.
fn lsn_of(place: usize) -> Lsn {
    Lsn(START.0 + 10 * place as u64)
}

fn place_of(lsn: Lsn) -> usize {
    (lsn.0 - START.0).div_ceil(10) as usize
}

fn frames_of(record: &Record, place: usize) -> Vec<Vec<u8>> {
    let (time, content) = match record {
        Record::Local { key: (table, key), old, version, .. } => {
            let row = |tag, value| tuple(tag, [*key, value, 0], 3, Cell::Null);
            let (kind, row) = match (old, version.value) {
                (_, None) => (b"D", row(b'K', 0)),
                (None, Some(value)) => (b"I", row(b'N', value)),
                (Some(_), Some(value)) => (b"U", row(b'N', value)),
            };
            (
                version.stamp.0,
                vec![relation(*table), [kind, &(*table as u32).to_be_bytes()[..], &row].concat()],
            )
        }
        Record::Applied(dependency) => {
            let (text, prefix) = (dependency.to_string(), DEPENDENCY_PREFIX.as_bytes());
            (
                1,
                vec![
                    [
                        b"M\x01",
                        &[0; 8][..],
                        prefix,
                        &[0],
                        &(text.len() as u32).to_be_bytes(),
                        text.as_bytes(),
                    ]
                    .concat(),
                ],
            )
        }
    };
    let [commit, end] = [place, place + 1].map(|place| lsn_of(place).0.to_be_bytes());
    let begin = [b"B", &commit[..], &time.to_be_bytes(), &[0; 4]].concat();
    let messages = [vec![begin], content, vec![[b"C\0", &commit[..], &end, &[0; 8]].concat()]].concat();
    messages.iter().map(|message| wire::data(message, 0)).collect()
}

impl Group {
    fn clock(&self, node: usize) -> i64 {
        self.now + self.nodes[node].skew
    }

    fn connect(&mut self, from: usize, to: usize) -> Link {
        let node = &mut self.nodes[to];
        node.flushed = node.data.clone();
        let (lsn, writers) = (node.data.progress[from], self.rng.usize(1..4));
        let mut start = schema::start(lsn);
        start.options.policy.merges = true;
        let limits = Limits {
            batch_bytes: [600, 30_000][self.rng.usize(..2)],
            ..Limits::for_apply(1 << 30, writers, false)
        };
        let (engine, (frames, questions, answers)) =
            (Engine::new(limits, start, Memory::new(0, None)), Default::default());
        let writers = (0..writers).map(|_| Default::default()).collect();
        Link { from, to, engine, next: place_of(lsn), frames, writers, questions, answers }
    }

    /// Writes to the plain table may be concurrent. A write to the other has seen every earlier one, and may reuse a value.
    fn write(&mut self, at: usize) {
        let (table, time) = ([PLAIN, SECOND_UNIQUE][self.rng.usize(..2)], self.clock(at));
        let (key, data) = ((table, self.rng.u32(..KEYS)), &mut self.nodes[at].data);
        let value = Some(self.rng.u32(..UNIQUE_VALUES)).filter(|_| self.rng.u8(..3) > 0);
        let old = data.rows.get(&key).and_then(|version| version.value);
        let is_taken =
            value.is_some() && data.rows.iter().any(|(key, it)| key.0 == table && it.value == value);
        let has_seen_all = data.seen.iter().zip(&self.last_unique_write).all(|(has, needs)| has >= needs);
        if old.or(value).is_none() || (table == SECOND_UNIQUE && (is_taken || !has_seen_all)) {
            return;
        }
        let version = Version { stamp: (time, at), value };
        data.wal.push(Record::Local { key, old, version, seen: data.seen.clone() });
        data.rows.insert(key, version);
        data.seen[at] += 1;
        if table == SECOND_UNIQUE {
            self.last_unique_write.clone_from(&data.seen);
        }
        self.nodes[at].flushed = self.nodes[at].data.clone();
    }

    fn read(&mut self, link: &mut Link) {
        let wal = &self.nodes[link.from].flushed.wal;
        for _ in 0..self.rng.usize(..20) {
            if link.frames.is_empty() && link.next < wal.len() {
                link.frames.extend(frames_of(&wal[link.next], link.next));
                link.next += 1;
            }
            let frame = link.engine.wants_input().then(|| link.frames.pop_front()).flatten();
            frame.into_iter().for_each(|frame| link.engine.receive(frame));
        }
        link.engine.end_read(ReadEnd::SocketEmpty);
    }

    /// Runs a writer's next job, once the target's clock has passed the time of its writes.
    fn work(&mut self, link: &mut Link, writer: usize) {
        let (jobs, written) = &mut link.writers[writer];
        let writes = |step: &Step| match step {
            Step::Merge { writes, .. } => writes.iter().map(|it| (it.commit, it.time)).collect(),
            Step::InOrder(changes) if matches!(changes[0].effect, Effect::Row(..)) => {
                changes.iter().map(|it| (it.commit, it.time)).collect::<Vec<_>>()
            }
            other => unreachable!("a group has no {other:?}"),
        };
        let Some(job) = jobs.front() else { return };
        let writes: Vec<(Lsn, i64)> = job.steps.iter().flat_map(writes).collect();
        if writes.iter().any(|&(_, time)| time >= self.clock(link.to)) {
            return;
        }
        written.extend(writes.into_iter().map(|(commit, _)| commit));
        let [source, node] = self.nodes.get_disjoint_mut([link.from, link.to]).unwrap();
        let source = &source.flushed.wal;
        match &job.end {
            JobEnd::Commit { update, .. } => {
                let data = &mut node.data;
                assert_eq!(std::mem::replace(&mut data.progress[link.from], update.to), update.from);
                for record in &source[place_of(update.from)..place_of(update.to)] {
                    let Record::Local { seen, .. } = record else { continue };
                    assert!(
                        data.seen.iter().zip(seen).all(|(has, needs)| has >= needs),
                        "a write has overtaken its cause"
                    );
                    data.seen[link.from] += 1;
                }
                for commit in written.drain(..) {
                    let Record::Local { key, version, .. } = source[place_of(commit)] else { unreachable!() };
                    let known = data.rows.entry(key).or_insert(version);
                    *known = if version.stamp > known.stamp { version } else { *known };
                }
                let values =
                    data.rows.iter().filter(|(key, _)| key.0 == SECOND_UNIQUE).filter_map(|(_, it)| it.value);
                assert!(
                    values.clone().all(|value| values.clone().filter(|&it| it == value).count() == 1),
                    "a unique value clashes"
                );
                let lsn = update.passed.changes_before.filter(|_| self.announces);
                data.wal.extend(
                    lsn.map(|lsn| Record::Applied(Dependency { peer: PeerKey(link.from as u128), lsn })),
                );
            }
            JobEnd::Flush => node.flushed = node.data.clone(),
            _ => {}
        }
        link.answers.push_back(Event::Finished {
            writer,
            batch_id: job.batch_id,
            outcome: Ok(Duration::from_micros(500)),
        });
        jobs.pop_front();
    }

    fn answer(&mut self, link: &mut Link) {
        link.answers.extend(link.questions.pop_front().map(|question| match question {
            Action::LookUp(Lookup::Relation { relation, .. }) => schema::describe(&relation, true, 0),
            Action::FindBlockers { batch_id, .. } => Event::Blockers { batch_id, blockers: Vec::new() },
            Action::ReadPeer(key) => {
                let (peer, progress) = (key.0 as usize, &self.nodes[link.to].data.progress);
                Event::PeerRead(
                    key,
                    (peer != link.to)
                        .then(|| PeerProgress { name: peer.to_string(), applied: progress[peer] }),
                )
            }
            other => unreachable!("unexpected {other:?}"),
        }));
    }

    fn step(&mut self, link: &mut Link) {
        let now = Duration::from_micros(self.now as u64);
        match self.rng.u16(..1001) / 100 {
            0..2 => self.read(link),
            2..6 => {
                let writer = self.rng.usize(..link.writers.len());
                self.work(link, writer)
            }
            6..7 => self.answer(link),
            7..10 => link.answers.pop_front().into_iter().for_each(|event| link.engine.handle(event, now)),
            _ => link.engine.stop_soon(),
        }
        while let Some(action) = link.engine.poll(now) {
            match action {
                Action::Run { writer, job } => link.writers[writer].0.push_back(job),
                Action::Confirm(lsn) => {
                    assert!(
                        lsn.get() <= self.nodes[link.to].flushed.progress[link.from],
                        "a crash would lose a dependency"
                    )
                }
                Action::Stop(StopReason::Reached) => return *link = self.connect(link.from, link.to),
                question => link.questions.push_back(question),
            }
        }
        assert!(link.engine.deadline() > now, "the daemon would spin");
        self.waits += usize::from(link.engine.gauges(now).awaited_node.is_some());
    }

    fn run(seed: u64, announces: bool) -> usize {
        let mut rng = Rng::with_seed(seed);
        let count = rng.usize(3..=4);
        let data = Data { progress: vec![START; count], seen: vec![0; count], ..Data::default() };
        let node =
            |_| Node { data: data.clone(), flushed: data.clone(), skew: rng.i64(0..200_000), is_down: false };
        let nodes = (0..count).map(node).collect();
        let mut group = Self { rng, nodes, now: 1, announces, last_unique_write: vec![0; count], waits: 0 };
        let pairs =
            (0..count).flat_map(|from| (0..count).filter(move |&to| to != from).map(move |to| (from, to)));
        let mut links: Vec<Link> = pairs.map(|(from, to)| group.connect(from, to)).collect();
        let busy_steps = group.rng.usize(2000..12_000);
        for step in 0..STEP_LIMIT {
            group.now += group.rng.i64(1..600);
            let (at, is_busy) = (group.rng.usize(..count), step < busy_steps);
            match group.rng.u16(..2000) {
                0 if is_busy && !group.nodes[at].is_down => {
                    let node = &mut group.nodes[at];
                    (node.data, node.is_down) = (node.flushed.clone(), true);
                }
                1..4 if group.nodes[at].is_down => {
                    group.nodes[at].is_down = false;
                    for link in links.iter_mut().filter(|link| link.to == at || link.from == at) {
                        *link = group.connect(link.from, link.to);
                    }
                }
                4..40 if is_busy && !group.nodes[at].is_down => group.write(at),
                _ => {
                    let place = group.rng.usize(..links.len());
                    let link = &mut links[place];
                    if !group.nodes[link.from].is_down && !group.nodes[link.to].is_down {
                        group.step(link);
                    }
                }
            }
            let has_all = |node: &Node| {
                node.flushed.seen.iter().enumerate().all(|(of, &has)| has == group.nodes[of].data.seen[of])
            };
            if !is_busy && group.nodes.iter().all(has_all) {
                group.assert_converged();
                return group.waits;
            }
        }
        panic!("the links wait for each other");
    }

    fn assert_converged(&self) {
        let mut last = BTreeMap::new();
        let writes = self.nodes.iter().flat_map(|node| &node.data.wal);
        let mut writes: Vec<_> = writes
            .filter_map(|it| {
                if let Record::Local { key, version, .. } = it { Some((*key, *version)) } else { None }
            })
            .collect();
        writes.sort_by_key(|(_, version)| version.stamp);
        last.extend(writes);
        self.nodes.iter().for_each(|node| assert_eq!(node.flushed.rows, last));
    }
}

#[test]
fn links_keep_causal_order_never_deadlock_and_converge() {
    let seeds = crate::seeds();
    let run = |seed| {
        catch_unwind(AssertUnwindSafe(|| Group::run(seed, true)))
            .unwrap_or_else(|_| panic!("seed {seed} failed"))
    };
    let waits: usize = seeds.clone().step_by(30).map(run).sum();
    assert!(seeds.count() < 3000 || waits > 100, "links hardly waited for a node");
}

#[test]
#[should_panic(expected = "a write has overtaken its cause")]
fn without_the_messages_a_write_overtakes_its_cause() {
    (0..20).for_each(|seed| _ = Group::run(seed, false));
}
