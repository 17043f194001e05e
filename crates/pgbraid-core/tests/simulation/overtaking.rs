//! An order of events that is too rare for the seeds.

use std::time::Duration;

use pgbraid_core::Lsn;
use pgbraid_core::apply::{Action, Blocker, Engine, Event, Job, Limits};
use pgbraid_core::protocol::Cell;

use crate::schema::{PLAIN, Schema, relation, rules, tuple};
use crate::spool::Memory;

struct Script {
    engine: Engine,
    now: Duration,
}

impl Script {
    /// Sends a transaction of inserts that commits at this position, and returns the jobs that follow.
    fn send(&mut self, commit: u32, rows: u32) -> Vec<(usize, Job)> {
        let [at, end] = [commit, commit + 1].map(|lsn| u64::from(lsn).to_be_bytes());
        let insert = |key| {
            [b"I", &(PLAIN as u32).to_be_bytes()[..], &tuple(b'N', [key, 0, 0], 3, Cell::Null)].concat()
        };
        let mut messages = vec![[b"B", &at[..], &[0; 12]].concat(), relation(PLAIN)];
        messages.extend((0..rows).map(|row| insert(100 * commit + row)));
        messages.push([b"C\0", &at[..], &end, &[0; 8]].concat());
        for message in messages {
            self.engine.receive(&[b"w", &[0; 24][..], &message].concat(), &mut Schema::default());
        }
        self.engine.input_ran_dry();
        self.jobs()
    }

    fn finish(&mut self, (writer, job): &(usize, Job)) -> Vec<(usize, Job)> {
        let rows: usize = job.steps.iter().map(|step| step.rows()).sum();
        let outcome = Ok(rows as u32 * Duration::from_micros(100));
        self.engine.handle(Event::Finished { writer: *writer, serial: job.serial, outcome }, self.now);
        self.jobs()
    }

    /// Rollbacks succeed at once, and the oldest batch waits for a stranger's lock.
    fn jobs(&mut self) -> Vec<(usize, Job)> {
        let mut jobs = Vec::new();
        while let Some(action) = self.engine.poll(self.now) {
            match action {
                Action::Run { writer, job } => jobs.push((writer, job)),
                Action::RollBack { writer, serial } => self
                    .engine
                    .handle(Event::Finished { writer, serial, outcome: Ok(Duration::ZERO) }, self.now),
                Action::Probe { serial, .. } => {
                    self.engine.handle(Event::Probed { serial, blockers: vec![Blocker::Stranger] }, self.now)
                }
                _ => {}
            }
        }
        jobs
    }
}

#[test]
fn a_batch_does_not_overtake_around_one_that_is_still_committing() {
    let limits = Limits { is_relaxed: true, ..Limits::within(256 << 20, 6) };
    let engine = Engine::new(limits, rules(), Lsn(1), Memory::new(0, None));
    let mut script = Script { engine, now: Duration::ZERO };
    let [oldest, _, _, inner] =
        [(100, 150), (200, 1000), (300, 150), (400, 150)].map(|(at, rows)| script.send(at, rows).remove(0));
    let committing = script.finish(&inner).remove(0);
    assert_eq!(committing.1.overtakes, Some(Lsn(400)..Lsn(401)));

    for seconds in [1, 3] {
        script.now = Duration::from_secs(seconds);
        assert!(script.jobs().is_empty());
    }
    assert!(script.send(500, 150).is_empty());
    let commit = script.finish(&oldest).remove(0);
    let around = script.finish(&commit).remove(1);
    assert!(script.finish(&around).is_empty());
    assert_eq!(script.finish(&committing)[0].1.overtakes, Some(Lsn(300)..Lsn(501)));
}
