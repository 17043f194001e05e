//! Random schemas and workloads, applied with random options under kills and crashes.
//!
//! The source is the oracle. `PGBRAID_DIFFERENTIAL_SEEDS=100..200` chooses the seeds. A seed fixes
//! the schema, the statements and their interleaving, but not what the daemon is doing at a kill.

mod session;
mod table;

use std::ops::Range;

use fastrand::Rng;

use crate::support::Fixture;
use session::Session;
use table::Table;

const DEFAULT_SEEDS: Range<u64> = 0..6;
const ROUNDS: usize = 2;
const STEPS_IN_ROUND: usize = 150;

fn seeds() -> Range<u64> {
    crate::support::seeds("PGBRAID_DIFFERENTIAL_SEEDS", DEFAULT_SEEDS)
}

fn pick<T: Copy>(rng: &mut Rng, choices: &[T]) -> T {
    choices[rng.usize(..choices.len())]
}

/// True once in `times`.
fn once_in(rng: &mut Rng, times: u32) -> bool {
    rng.u32(..times) == 0
}

/// The options of one start of the daemon.
fn random_flags(rng: &mut Rng, can_prepare: bool) -> Vec<&'static str> {
    let choices: [&[&str]; 5] = [
        &["--memory=1MB", "--memory=1MB", "--memory=4MB", "--memory=256MB"],
        &["--writers=1", "--writers=2", "--writers=4", "--writers=9"],
        &["--copy-workers=1", "--copy-workers=4"],
        &["--streaming=parallel", "--streaming=parallel", "--streaming=on", "--streaming=off"],
        &["--spool-limit=1GB", "--spool-limit=1GB", "--spool-limit=1GB", "--spool-limit=40kB"],
    ];
    let two_phase = (can_prepare && rng.bool()).then_some("--two-phase");
    let order = two_phase.or(rng.bool().then_some("--commit-order=relaxed"));
    choices.iter().map(|flags| pick(rng, flags)).chain(order).collect()
}

struct World {
    rng: Rng,
    tables: Vec<Table>,
    sessions: Vec<Session>,
    f: Fixture,
    is_running: bool,
    has_two_phase: bool,
}

impl World {
    fn new(seed: u64) -> Self {
        let mut rng = Rng::with_seed(seed);
        let (needs_text, via_root) = (rng.bool(), rng.bool());
        let tables: Vec<Table> =
            (0..rng.usize(1..=4)).map(|number| Table::random(&mut rng, number, needs_text)).collect();
        let mut f = Fixture::unpublished(table::PRELUDE);
        for table in &tables {
            let (source, target) = (table.source_ddl(), table.target_ddl(via_root));
            println!("source: {source}\ntarget: {target}");
            f.source.run(&format!("{source}; {}", table.fill(&mut rng)));
            f.target.run(&target);
        }
        f.publish(&format!("FOR ALL TABLES WITH (publish_via_partition_root = {via_root})"));
        f.flags.push("--exit-on-error".into());
        let sessions = (0..rng.usize(1..=4)).map(|_| Session::new(&f.source)).collect();
        let has_two_phase = f.source.supports("two-phase decoding", 15);
        Self { rng, tables, sessions, f, is_running: false, has_two_phase }
    }

    fn start(&mut self) {
        if !std::mem::replace(&mut self.is_running, true) {
            let flags = random_flags(&mut self.rng, self.has_two_phase);
            println!("starting with {flags:?}");
            self.f.start(&flags);
        }
    }

    fn step(&mut self) {
        match self.rng.u32(..600) {
            0..8 if self.is_running => {
                self.f.kill();
                self.is_running = false;
            }
            8..24 => self.start(),
            24 => self.f.crash_target(),
            25 => {
                self.f.crash_source();
                self.sessions.iter_mut().for_each(Session::reconnect);
            }
            // The sessions commit locally, so this changes only how pgbraid works.
            26..30 => {
                let names = pick(&mut self.rng, &["", "sub"]);
                self.f.source_server().configure("synchronous_standby_names", names).unwrap();
            }
            _ => {
                let session = self.rng.usize(..self.sessions.len());
                self.sessions[session].step(&mut self.rng, &self.tables);
            }
        }
    }

    /// A missing row to delete is passed over, so equal tables alone would not show a lost insert.
    fn compare(&mut self) {
        self.start();
        self.sessions.iter_mut().for_each(|session| session.finish(&mut self.rng));
        self.f.settle();
        assert_eq!(self.f.target.rows("TABLE pgbraid.conflict"), [""; 0]);
        assert_eq!(self.f.target.count("pg_prepared_xacts"), 0);
    }
}

#[test]
fn random_workloads_end_up_equal() {
    let (mut transactions, mut streams) = (0, 0);
    for seed in seeds() {
        println!("seed {seed}");
        let mut world = World::new(seed);
        // Otherwise the copy starts in the middle of the workload.
        if !once_in(&mut world.rng, 3) {
            world.compare();
        }
        for _ in 0..ROUNDS {
            (0..STEPS_IN_ROUND).for_each(|_| world.step());
            world.compare();
        }
        let counters = world.f.stop();
        println!("seed {seed} ended with {counters:?}");
        transactions += counters["transactions"];
        streams += counters["streams"];
    }
    assert!(transactions > 0 && (streams > 0 || seeds().count() < 20), "a path was never taken");
}
