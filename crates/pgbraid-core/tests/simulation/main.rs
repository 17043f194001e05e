//! The engine and the restart rules against a model of both servers, with every choice drawn from a seed.
//!
//! `PGBRAID_SEEDS=100000` runs more seeds; `PGBRAID_SEEDS=41..42` runs one again.

mod group;
mod schema;
mod scripted;
mod source;
mod spool;
mod target;
mod wire;
mod world;

use std::ops::Range;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::time::Duration;

use fastrand::Rng;
use pgbraid_core::Lsn;
use pgbraid_core::apply::{Change, Limits, Scheduler, Start, Step, by_table};
use schema::State;
use scripted::Script;
use source::{History, Profile};
use target::Target;
use world::{Tally, World};

fn seeds() -> Range<u64> {
    let wanted = std::env::var("PGBRAID_SEEDS").unwrap_or("3000".into());
    let (first, end) = wanted.split_once("..").unwrap_or(("0", &wanted));
    first.parse().unwrap()..end.parse().unwrap()
}

#[test]
fn the_target_is_always_a_prefix_and_ends_complete() {
    let run = |seeds: Range<u64>| {
        let mut tally = Tally::default();
        for seed in seeds {
            let run = catch_unwind(AssertUnwindSafe(|| World::new(seed, &mut tally).run()));
            run.unwrap_or_else(|_| panic!("seed {seed} failed"));
        }
        tally
    };
    let Range { start, end } = seeds();
    let tally = std::thread::scope(|scope| {
        let first_half = scope.spawn(|| run(start..start.midpoint(end)));
        run(start.midpoint(end)..end).merged_with(first_half.join().unwrap())
    });
    if seeds().count() >= 3000 {
        let engine = tally.engine;
        assert!(2 * engine.transactions > 3 * engine.batches, "transactions were hardly batched: {tally:?}");
        // Only a real writer records conflicts or reads ahead.
        let counters = engine
            .all()
            .into_iter()
            .filter(|(name, ..)| !["conflicts", "read_ahead"].contains(name))
            .map(|(.., count)| count);
        let paths = world::PATHS.map(|path| tally.paths.get(path).copied().unwrap_or_default());
        assert!(counters.chain(paths).min() > Some(2), "a path was hardly taken: {tally:?}");
    }
}

/// The history's changes in source order, as a replay gives them.
fn changes_of(history: &History, rng: &mut Rng) -> Vec<Change> {
    let start = Start { replay_through: Some(history.end), ..schema::start(Lsn(0)) };
    let mut script = Script::new(Limits::for_apply(1 << 30, 1, false), start);
    let mut jobs = Vec::new();
    for frame in wire::frames(history, Lsn(0), wire::Options::default(), rng) {
        jobs.extend(script.receive(&frame));
    }
    jobs.extend(script.drain());
    let mut changes = Vec::new();
    while let Some(job) = jobs.pop() {
        jobs.extend(script.finish(&job));
        for step in job.1.steps {
            let Step::InOrder(replayed) = step else { panic!("a replay is not in order") };
            changes.extend(replayed);
        }
    }
    changes
}

fn applied(start: &State, steps: &[Step], rng: &mut Rng) -> Option<State> {
    let mut target = Target::new(start, 1);
    target.apply_alone(steps, rng).then(|| target.state())
}

/// On a target that has drifted the collapsed steps may fail, but they never succeed where the changes would not.
#[test]
fn collapsing_equals_replaying_one_by_one() {
    let (mut agreed, mut saved) = (0, 0);
    for seed in seeds() {
        let rng = &mut Rng::with_seed(seed);
        let length = rng.usize(1..12);
        let history = History::generate(rng, length, Profile::default());
        let changes = changes_of(&history, rng);
        let mut scheduler = Scheduler::default();
        let is_demoted = rng.bool();
        for (table, _) in by_table(&changes).into_iter().filter(|_| is_demoted) {
            scheduler.demote(table, Duration::ZERO);
        }
        let collapsed = scheduler.in_turn(&changes, Duration::ZERO);
        saved += changes.len() - collapsed.iter().map(Step::rows).sum::<usize>();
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
