//! Exact sequences of events, for decisions that depend on the time or that the seeds reach too seldom.

use std::time::Duration;

use pgbraid_core::Lsn;
use pgbraid_core::apply::{
    Action, Blocker, Engine, Event, Job, JobEnd, Limits, Lookup, ReadEnd, Start, StopReason, Wait,
};
use pgbraid_core::protocol::Cell;

use crate::schema::{self, PLAIN, relation, tuple};
use crate::spool::Memory;
use crate::wire::{self, LATE};

const MS: Duration = Duration::from_millis(1);

pub struct Script {
    engine: Engine,
    now: Duration,
    /// How long after its commit each transaction is sent.
    delay: i64,
    /// The actions that are not for a writer.
    others: Vec<Action>,
}

impl Script {
    pub fn new(limits: Limits, start: Start) -> Self {
        let engine = Engine::new(limits, start, Memory::new(limits.spool_bytes, None));
        Self { engine, now: Duration::ZERO, delay: 0, others: Vec::new() }
    }

    fn usual() -> Self {
        Self::new(
            Limits { spool_bytes: 1 << 30, ..Limits::for_apply(256 << 20, 4, true) },
            schema::start(Lsn(1)),
        )
    }

    /// Returns the jobs that follow if the engine has to ask for a description.
    pub fn receive(&mut self, frame: &[u8]) -> Vec<(usize, Job)> {
        self.engine.receive(frame.to_vec());
        if self.engine.wants_input() { Vec::new() } else { self.jobs() }
    }

    pub fn drain(&mut self) -> Vec<(usize, Job)> {
        self.engine.end_read(ReadEnd::SocketEmpty);
        self.jobs()
    }

    fn message(&mut self, message: &[u8], commit: u32) {
        let frame = wire::data(message, wire::commit_time(Lsn(commit.into())) + self.delay);
        assert!(self.receive(&frame).is_empty());
    }

    /// Sends a transaction of inserts that commits at this LSN, and returns the jobs that follow.
    fn send(&mut self, commit: u32, rows: u32) -> Vec<(usize, Job)> {
        let [at, end] = [commit, commit + 1].map(|lsn| u64::from(lsn).to_be_bytes());
        let time = wire::commit_time(Lsn(commit.into())).to_be_bytes();
        self.message(&[b"B", &at[..], &time, &[0; 4]].concat(), commit);
        self.message(&relation(PLAIN), commit);
        (0..rows).for_each(|row| self.message(&[b"I", &insert(100 * commit + row)[..]].concat(), commit));
        self.message(&[b"C\0", &at[..], &end, &time].concat(), commit);
        self.drain()
    }

    pub fn finish(&mut self, (writer, job): &(usize, Job)) -> Vec<(usize, Job)> {
        let rows: usize = job.steps.iter().map(|step| step.rows()).sum();
        let outcome = Ok(rows as u32 * Duration::from_micros(100));
        self.engine.handle(Event::Finished { writer: *writer, batch_id: job.batch_id, outcome }, self.now);
        self.jobs()
    }

    /// Rollbacks, flushes and lookups succeed at once, and the oldest batch waits for another session's lock.
    fn jobs(&mut self) -> Vec<(usize, Job)> {
        let mut jobs = Vec::new();
        while let Some(action) = self.engine.poll(self.now) {
            let answer = match &action {
                &Action::RollBack { writer, batch_id } => {
                    Some(Event::Finished { writer, batch_id, outcome: Ok(Duration::ZERO) })
                }
                &Action::FindBlockers { batch_id, .. } => {
                    Some(Event::Blockers { batch_id, blockers: vec![Blocker::OtherSession] })
                }
                &Action::Run { writer, job: Job { batch_id, end: JobEnd::Flush, .. } } => {
                    Some(Event::Finished { writer, batch_id, outcome: Ok(Duration::ZERO) })
                }
                Action::LookUp(Lookup::Relation { relation, .. }) => {
                    Some(schema::describe(relation, false, 0))
                }
                _ => None,
            };
            answer.into_iter().for_each(|event| self.engine.handle(event, self.now));
            match action {
                Action::Run { writer, job } if job.end != JobEnd::Flush => jobs.push((writer, job)),
                other => self.others.push(other),
            }
        }
        jobs
    }

    fn count(&self, is_wanted: fn(&Action) -> bool) -> usize {
        self.others.iter().filter(|action| is_wanted(action)).count()
    }

    fn has_stopped_for_shutdown_at(&mut self, now: Duration) -> bool {
        self.now = now;
        self.jobs();
        self.count(|action| matches!(action, Action::Stop(StopReason::SourceShutdown))) > 0
    }
}

fn insert(key: u32) -> Vec<u8> {
    [&(PLAIN as u32).to_be_bytes()[..], &tuple(b'N', [key, 0, 0], 3, Cell::Null)].concat()
}

#[test]
fn a_batch_does_not_commit_out_of_order_around_one_that_is_still_committing() {
    let mut script = Script::new(
        Limits { is_relaxed: true, ..Limits::for_apply(512 << 20, 6, false) },
        schema::start(Lsn(1)),
    );
    let [oldest, _, _, inner] =
        [(100, 150), (200, 1950), (300, 150), (400, 150)].map(|(at, rows)| script.send(at, rows).remove(0));
    let committing = script.finish(&inner).remove(0);
    assert_eq!(committing.1.end, JobEnd::CommitOutOfOrder(Lsn(400)..Lsn(401)));
    for seconds in [1, 3] {
        script.now = Duration::from_secs(seconds);
        assert!(script.jobs().is_empty());
    }
    assert!(script.send(500, 150).is_empty());
    // With one free writer, the two transactions around the committing one join a batch.
    script.engine.set_limits(Limits { is_relaxed: true, ..Limits::for_apply(512 << 20, 5, false) });
    let commit = script.finish(&oldest).remove(0);
    let around = script.finish(&commit).remove(1);
    assert!(script.finish(&around).is_empty());
    assert_eq!(script.finish(&committing)[0].1.end, JobEnd::CommitOutOfOrder(Lsn(300)..Lsn(501)));
}

#[test]
fn the_leader_naps_only_while_nobody_waits_for_the_next_message() {
    let mut script = Script::usual();
    let job = script.send(100, 1).remove(0);
    assert_eq!(script.engine.wait(script.now), Wait { timeout: MS, watches_socket: false });
    script.finish(&job);
    assert!(script.engine.wait(script.now).watches_socket);

    script.delay = LATE;
    assert!(script.send(200, 1).is_empty(), "a late source has more to send, so the batch can grow");
    assert_eq!(script.engine.wait(script.now), Wait { timeout: 20 * MS, watches_socket: false });
    assert_eq!(script.drain().len(), 1, "after a read that found nothing, the batch goes");
}

#[test]
fn bulk_decoding_starts_in_a_long_backlog_and_is_cancelled_when_the_stream_catches_up() {
    let mut script = Script::usual();
    let starts = |script: &Script| script.count(|action| matches!(action, Action::StartBulk { .. }));
    script.delay = LATE;
    for commit in 1..200 {
        script.send(10 * commit, 0);
    }
    assert_eq!(starts(&script), 0);
    script.send(10_000, 0);
    assert_eq!(starts(&script), 1);
    script.delay = 0;
    script.send(10_010, 0);
    assert_eq!(script.count(|action| matches!(action, Action::CancelBulk)), 1);
}

#[test]
fn a_source_that_shuts_down_is_let_go_when_the_target_stalls() {
    let mut script = Script::usual();
    script.send(100, 1);
    script.engine.set_source_shutting_down(true, Duration::ZERO);
    assert!(!script.has_stopped_for_shutdown_at(1900 * MS));
    assert!(script.has_stopped_for_shutdown_at(2100 * MS));
}

#[test]
fn only_a_synchronous_standby_stays_through_a_long_shutdown() {
    for is_synchronous in [false, true] {
        let mut script = Script::usual();
        script.engine.set_synchronous(is_synchronous);
        script.engine.set_source_shutting_down(true, Duration::ZERO);
        assert!(!script.has_stopped_for_shutdown_at(9000 * MS));
        assert_eq!(script.has_stopped_for_shutdown_at(11_000 * MS), !is_synchronous);
        assert_eq!(
            script.count(|action| matches!(action, Action::CloseSourceConnections)),
            usize::from(is_synchronous)
        );
    }
}

#[test]
fn an_invalidated_table_is_described_again_and_the_stream_goes_on() {
    let mut script = Script::usual();
    for (commit, invalidates, lookups) in [(100, false, 1), (200, true, 1), (300, false, 2)] {
        let job = script.send(commit, 1).remove(0);
        script.finish(&job);
        assert_eq!(script.count(|action| matches!(action, Action::LookUp(_))), lookups);
        if invalidates {
            script.engine.handle(Event::Invalidated(PLAIN as u32), script.now);
        }
    }
    script.now += 200 * MS;
    script.jobs();
    assert_eq!(
        (script.engine.flushed(), script.count(|action| matches!(action, Action::Stop(_)))),
        (Lsn(301), 0)
    );
}

#[test]
fn a_running_transaction_is_sent_again_if_one_of_its_tables_is_invalidated() {
    let (mut script, xid) = (Script::usual(), 7u32.to_be_bytes());
    for message in [
        &[b"S", &xid[..], &[1]][..],
        &[b"R", &xid, &relation(PLAIN)[1..]],
        &[b"I", &xid, &insert(1)],
        &[b"E"],
    ] {
        script.message(&message.concat(), 0);
    }
    script.engine.handle(Event::Invalidated(PLAIN as u32 + 1), script.now);
    assert!(script.engine.wants_input());
    script.engine.handle(Event::Invalidated(PLAIN as u32), script.now);
    script.jobs();
    assert_eq!(script.count(|action| matches!(action, Action::Stop(StopReason::Reached))), 1);
}

#[test]
fn what_came_before_a_failed_query_is_still_applied() {
    let mut script = Script::usual();
    script.delay = LATE;
    assert!(script.send(100, 1).is_empty());
    script.engine.handle(Event::QueryFailed, script.now);
    let job = script.jobs().remove(0);
    script.finish(&job);
    assert_eq!(
        (script.engine.flushed(), script.count(|action| matches!(action, Action::Stop(_)))),
        (Lsn(101), 1)
    );
}

#[test]
fn commits_that_only_look_late_are_applied_at_once() {
    let mut script = Script::usual();
    (script.delay, script.now) = (LATE, 60 * MS);
    let job = script.send(100, 1).remove(0);
    script.finish(&job);
    assert!(script.engine.wait(script.now).watches_socket);
}

#[test]
fn a_batch_that_fills_slowly_goes_when_it_is_old() {
    let mut script = Script::usual();
    script.delay = LATE;
    script.engine.end_read(ReadEnd::Paused);
    assert!(script.send(100, 1).is_empty());
    // Transactions with nothing for the target keep the input busy.
    let mut jobs = Vec::new();
    for commit in 101..1100 {
        script.now += MS / 10;
        jobs.extend(script.send(2 * commit, 0).into_iter().map(|_| script.now));
    }
    assert_eq!(jobs, [50 * MS]);
}
