//! The engine against a model of both servers, with every choice drawn from a seed.
//!
//! `PGBRAID_SEEDS=100000` runs more seeds; `PGBRAID_SEEDS=41..42` runs one again.

mod overtaking;
mod schema;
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
use pgbraid_core::apply::{Assembler, Change, Scheduler, Step, XactScope};
use pgbraid_core::protocol::Message;

use schema::{Schema, State, TABLES};
use source::History;
use target::Target;
use world::{Tally, World};

fn seeds() -> Range<u64> {
    let wanted = std::env::var("PGBRAID_SEEDS").unwrap_or("3000".into());
    let (first, end) = wanted.split_once("..").unwrap_or(("0", &wanted));
    first.parse().unwrap()..end.parse().unwrap()
}

#[test]
fn the_target_is_always_a_prefix_and_ends_complete() {
    let mut tally = Tally::default();
    for seed in seeds() {
        let run = catch_unwind(AssertUnwindSafe(|| World::new(seed, &mut tally).run()));
        run.unwrap_or_else(|_| panic!("seed {seed} failed"));
    }
    if seeds().count() >= 3000 {
        let Tally {
            engine,
            blocks,
            rereads,
            stuck_on_prepared,
            returns_to_savepoint,
            confirmations_ahead,
            paddings,
            holds,
            restarts_behind_commits,
        } = tally;
        assert!(2 * engine.transactions > 3 * engine.batches, "transactions were hardly batched: {tally:?}");
        let paths = [
            blocks,
            rereads,
            stuck_on_prepared,
            returns_to_savepoint,
            confirmations_ahead,
            paddings,
            holds,
            restarts_behind_commits,
        ];
        // These count what only the daemon's own connections do.
        let is_simulated = |(name, ..): &(&str, _, _)| !["conflicts", "bulk_messages"].contains(name);
        let counts = engine.all().into_iter().filter(is_simulated).map(|(.., count)| count).chain(paths);
        assert!(counts.min() > Some(2), "a path was hardly taken: {tally:?}");
    }
}

fn changes_of(history: &History) -> Vec<Change> {
    let (mut assembler, scope) = (Assembler::new(schema::rules()), &mut XactScope::committed(Lsn(1)));
    let layouts: Vec<Vec<u8>> = (0..TABLES).map(schema::relation).collect();
    let changes = history.transactions.iter().flat_map(|it| history.kept(it)).map(|(_, message)| message);
    let change = |message| {
        let message = Message::decode(message, assembler.rules().charset).unwrap();
        assembler.feed(message, Some(scope), &mut Schema::default()).unwrap()
    };
    layouts.iter().map(Vec::as_slice).chain(changes).filter_map(change).collect()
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
        let history = History::generate(rng, length, false, false, false);
        let changes = changes_of(&history);
        let mut scheduler = Scheduler::default();
        let is_demoted = rng.bool();
        for (table, _) in pgbraid_core::apply::by_table(&changes).into_iter().filter(|_| is_demoted) {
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
