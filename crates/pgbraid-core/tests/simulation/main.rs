//! The engine against a model of both servers, with every choice drawn from a seed.
//!
//! `PGBRAID_SEEDS=100000` runs more seeds; `PGBRAID_SEEDS=41..42` runs one again.

mod source;
mod target;
mod world;

use std::ops::Range;
use std::time::Duration;

use fastrand::Rng;
use pgbraid_core::Lsn;
use pgbraid_core::assemble::{Assembler, Item};
use pgbraid_core::change::{Change, Step};
use pgbraid_core::engine::Counters;
use pgbraid_core::pgoutput::Frame;
use pgbraid_core::schedule::Scheduler;

use source::{History, Schema, State};
use target::Target;
use world::World;

fn seeds() -> Range<u64> {
    let wanted = std::env::var("PGBRAID_SEEDS").unwrap_or("1000".into());
    let (first, end) = wanted.split_once("..").unwrap_or(("0", &wanted));
    first.parse().unwrap()..end.parse().unwrap()
}

#[test]
fn the_target_is_always_a_prefix_and_ends_complete() {
    let (mut totals, mut blocks) = (Counters::default(), 0);
    for seed in seeds() {
        let run = std::panic::catch_unwind(|| World::new(seed).run());
        let (counters, blocked) = run.unwrap_or_else(|_| panic!("seed {seed} failed"));
        totals += counters;
        blocks += u64::from(blocked);
    }
    if seeds().count() >= 500 {
        let Counters { transactions, batches, overlapped, large, replays, obstructions, demotions } = totals;
        assert!(transactions > 2 * batches, "transactions were hardly batched: {totals:?}");
        assert!(
            [overlapped, large, replays, obstructions, demotions, blocks].iter().all(|&count| count > 20),
            "{totals:?}"
        );
    }
}

fn changes_of(history: &History) -> Vec<Change> {
    let mut assembler = Assembler::new(source::rules());
    let frames = history.frames_from(Lsn(0), &mut Rng::with_seed(0));
    let change = |frame: &Vec<u8>| match Frame::decode(frame).unwrap() {
        Frame::Data { message, .. } => match assembler.feed(message, &mut Schema).unwrap() {
            Item::Change(change) => Some(change),
            _ => None,
        },
        Frame::Keepalive { .. } => None,
    };
    frames.iter().filter_map(change).collect()
}

fn applied(start: &State, steps: &[Step], rng: &mut Rng) -> Option<State> {
    let mut target = Target::new(start, 1);
    target.apply_alone(steps, rng).then(|| target.state())
}

/// A target that has drifted may make the collapsed steps fail, but never succeed where the changes would not.
#[test]
fn collapsing_equals_replaying_one_by_one() {
    let (mut agreed, mut saved) = (0, 0);
    for seed in seeds() {
        let rng = &mut Rng::with_seed(seed);
        let length = rng.usize(1..12);
        let history = History::generate(rng, length, false);
        let changes = changes_of(&history);
        let mut scheduler = Scheduler::default();
        let is_demoted = rng.bool();
        for (table, _) in pgbraid_core::schedule::by_table(&changes).into_iter().filter(|_| is_demoted) {
            scheduler.demote(table, Duration::ZERO);
        }
        let collapsed = scheduler.in_turn(&changes, Duration::ZERO);
        let rows = |step: &Step| match step {
            Step::Set { rows, .. } => rows.len(),
            Step::InOrder(changes) => changes.len(),
        };
        saved += changes.len() - collapsed.iter().map(rows).sum::<usize>();
        let one_by_one = [Step::InOrder(changes)];

        let result = applied(&history.initial, &one_by_one, rng);
        assert_eq!(result.as_ref(), Some(history.state_at(Lsn(u64::MAX))), "seed {seed}");
        match applied(&history.initial, &collapsed, rng) {
            None => assert!(!is_demoted, "seed {seed}: a rewrite can trade any unique value"),
            fast => assert_eq!(fast, result, "seed {seed}"),
        }

        let drifted = source::drifted(&history.initial, rng);
        if let Some(fast) = applied(&drifted, &collapsed, rng) {
            assert_eq!(Some(fast), applied(&drifted, &one_by_one, rng), "seed {seed}, drifted");
            agreed += 1;
        }
    }
    assert!(seeds().count() < 500 || (agreed > 100 && saved > 1000), "{agreed} agreed, {saved} rows saved");
}
