//! The writers, which take their jobs one row at a time and can wait for each other's locks.

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::Duration;

use pgbraid_core::apply::{BatchId, Blocker, Event, Failure, Job, JobEnd, JobStart};

use super::{Session, World};
use crate::schema::describe;
use crate::target::{Operation, PREPARED, Snag};

#[allow(clippy::large_enum_variant)]
pub enum Command {
    Run(Job, VecDeque<Operation>),
    RollBack(BatchId),
}

#[derive(Default)]
pub struct Writer {
    pub commands: VecDeque<Command>,
    pub is_open: bool,
    pub is_refused: bool,
    has_committed: bool,
    /// Whether its transaction has used a binding from another version of the schema.
    is_outdated: bool,
    waits_for: Option<usize>,
    /// Answers that the engine has not seen yet.
    pub answers: VecDeque<Event>,
}

impl Writer {
    pub fn is_idle(&self) -> bool {
        let is_result = |event: &Event| matches!(event, Event::Finished { .. });
        !self.is_open && self.commands.is_empty() && !self.answers.iter().any(is_result)
    }
}

/// The transactions that a writer waits for, directly or not.
pub fn blockers(writers: &[Writer], writer: usize) -> Vec<Blocker> {
    let holders = std::iter::successors(writers.get(writer).and_then(|it| it.waits_for), |&holder| {
        writers.get(holder)?.waits_for
    });
    let blocker =
        |holder| if holder >= PREPARED { Blocker::PreparedTransaction } else { Blocker::Writer(holder) };
    holders.take(writers.len()).map(blocker).collect()
}

fn failure(operation: Option<&Operation>, snag: Snag) -> Result<Duration, Box<Failure>> {
    let clash =
        operation.filter(|_| matches!(snag, Snag::Clash)).map(|operation| Arc::clone(&operation.table));
    let (commit, transient) = (operation.and_then(|it| it.commit), matches!(snag, Snag::WaitsFor(_)));
    Err(Box::new(Failure { commit, clash, transient, ..Failure::default() }))
}

impl World<'_> {
    /// Lets a writer take one small step.
    pub(super) fn work(&mut self, session: &mut Session, number: usize) {
        let is_deadlocked = blockers(&session.writers, number).contains(&Blocker::Writer(number));
        let writer = &mut session.writers[number];
        let is_cancelled = writer.commands.iter().any(|command| matches!(command, Command::RollBack(_)));
        writer.waits_for = None;
        // With no end, the transaction is rolled back.
        let (batch_id, outcome, end) = match writer.commands.front_mut() {
            None => return,
            Some(Command::RollBack(batch_id)) => (*batch_id, Ok(Duration::ZERO), None),
            Some(Command::Run(job, _)) if !job.start.begins() && !writer.is_open => {
                (job.batch_id, failure(None, Snag::Missing), None)
            }
            Some(Command::Run(job, operations)) => {
                match std::mem::take(&mut job.start) {
                    JobStart::Begin | JobStart::BeginInline => {
                        assert!(!writer.is_open, "a transaction begins inside another");
                        writer.is_outdated = false;
                    }
                    JobStart::RollBackTo(savepoint) => {
                        self.target.return_to(number, savepoint);
                        self.tally.count("rollback to a savepoint", true);
                    }
                    JobStart::Continue => {}
                }
                writer.is_open = true;
                job.savepoint
                    .take()
                    .into_iter()
                    .for_each(|savepoint| self.target.set_savepoint(number, savepoint));
                match operations.front().map(|operation| (self.target.perform(number, operation), operation))
                {
                    Some((Ok(()), Operation { table, .. })) => {
                        writer.is_outdated |=
                            table.id != 0 && table.fingerprint != self.target.schema_version(Some(number));
                        return drop(operations.pop_front());
                    }
                    Some((Err(Snag::WaitsFor(holder)), _)) if !is_deadlocked && !is_cancelled => {
                        return writer.waits_for = Some(holder);
                    }
                    Some((Err(snag), operation)) => (job.batch_id, failure(Some(operation), snag), None),
                    None => (
                        job.batch_id,
                        Ok(Duration::from_micros(self.rng.u64(..100_000))),
                        Some(job.end.clone()),
                    ),
                }
            }
        };
        if let Some(Command::Run(Job { describes: Some(relation), .. }, _)) = writer.commands.pop_front()
            && end.is_some()
        {
            writer.answers.push_back(describe(&relation, false, self.target.schema_version(Some(number))));
            self.tally.count("description by a writer", true);
        }
        assert!(
            !writer.is_outdated || matches!(end, None | Some(JobEnd::StayOpen)),
            "a change was bound to another schema"
        );
        writer.answers.push_back(Event::Finished { writer: number, batch_id, outcome });
        writer.is_open = end == Some(JobEnd::StayOpen);
        match end {
            Some(JobEnd::StayOpen) => return,
            Some(JobEnd::Commit { update, records, finish, .. }) => {
                writer.has_committed = true;
                self.commit(number, update, &records, finish)
            }
            Some(JobEnd::Prepare(xid)) => self.prepare(number, xid),
            Some(JobEnd::Flush) => {
                assert!(
                    writer.has_committed,
                    "a new connection could reach a server that has crashed since the commits"
                );
                self.flush()
            }
            Some(JobEnd::CommitOutOfOrder(range)) => {
                self.commit_out_of_order(number, range, &session.writers)
            }
            None => self.target.end(number, false),
        }
        session
            .writers
            .iter_mut()
            .filter(|other| other.waits_for == Some(number))
            .for_each(|other| other.waits_for = None);
    }
}
