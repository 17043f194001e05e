//! Gives the oldest target transaction its remaining work and its commit, and records that commit.

use std::time::Duration;

use super::local_xact::{Contents, LocalXact, Mode, Phase};
use super::recovery::Replay;
use super::{Action, Counters, Engine, Finish, Job, JobEnd, JobStart};
use crate::Lsn;
use crate::apply::batch::{Batch, Transaction};
use crate::apply::batch_size::SMALL_BATCH;
use crate::apply::change::{Change, Effect, PreparedOutcome, Step, XactEnd};
use crate::apply::progress::{Passed, ProgressUpdate, Resume};
use crate::protocol::Xid;

/// After this many batches of one transaction each, the source is taken to have only one client.
const LONE_BATCHES: u32 = 8;
/// The most memory that the changes of an inline job hold. Its statements then fit into the socket's buffer.
const INLINE_BYTES: usize = 16 * 1024;
/// One segment waits behind the one that is running, so that the writer is never idle.
pub(super) const SEGMENTS_PER_WRITER: usize = 2;

impl Engine {
    /// Gives the oldest transaction its tail, or its next segment.
    pub(super) fn continue_oldest(&mut self, now: Duration) -> Option<Action> {
        if self
            .xacts
            .front()?
            .contents
            .commits()
            .is_some_and(|commits| self.is_committing_before(*commits.end()))
        {
            return None;
        }
        let oldest = self.xacts.front_mut().filter(|oldest| !oldest.is_committing())?;
        let (unanswered, mode) = (self.writers[oldest.writer].unanswered, oldest.mode);
        let (mut job, last) = match &oldest.contents {
            Contents::Batch(batch) if unanswered == 0 => {
                let last = batch.transactions.last().cloned().unwrap_or_default();
                (Job { steps: std::mem::take(&mut oldest.tail), ..Job::default() }, Some(last))
            }
            &Contents::Large(commit) if unanswered < SEGMENTS_PER_WRITER => {
                let is_waiting = self.receiver.lookup.awaits_writer(commit);
                let segment = self.receiver.queue.segment(self.limits.batch_bytes / 2, is_waiting)?;
                oldest.counts.changes += segment.changes.len() as u64;
                let is_ddl = |change: &&Change| matches!(change.effect, Effect::Ddl(_));
                oldest.counts.ddl_commands += segment.changes.iter().filter(is_ddl).count() as u64;
                let has_all = is_waiting && !self.receiver.queue.has_changes();
                let describes = has_all.then(|| self.receiver.lookup.take_for_writer()).flatten();
                let steps = self.segment_steps(segment.changes, mode, now);
                (Job { steps, describes, ..Job::default() }, segment.last_of)
            }
            Contents::Spooled { batch, xid, .. } if unanswered < SEGMENTS_PER_WRITER => {
                let transaction = batch.transactions[0].clone();
                match self.receiver.streams.segment(*xid, true, false) {
                    Ok(segment) => {
                        let segment = segment.expect("a transaction in its turn has a writer");
                        oldest.counts.changes = segment.changes_so_far;
                        let last = segment.is_last.then_some(transaction);
                        (self.spooled_job(segment, mode, now), last)
                    }
                    Err(cause) => {
                        self.ask_for_resend(transaction.commit, cause, false);
                        return self.actions.pop_front();
                    }
                }
            }
            _ => return None,
        };
        if let Some(last) = &last {
            job.end = match last.close {
                XactEnd::Prepare(xid, _) => JobEnd::Prepare(xid),
                _ => self.commit_after(last),
            };
            if last.close == XactEnd::Commit && self.is_inline(&job.steps) {
                job.start = JobStart::BeginInline;
            }
        }
        let oldest = &mut self.xacts[0];
        job.reads_ahead = !matches!(oldest.contents, Contents::Batch(_));
        let update = if let JobEnd::Commit { update, .. } = job.end { Some(update) } else { None };
        let action = oldest.run(job, now);
        if let Some(last) = last {
            oldest.phase = Phase::Committing { last, update };
        }
        Some(action)
    }

    /// The steps for some consecutive changes of one transaction.
    pub(super) fn segment_steps(&self, changes: Vec<Change>, mode: Mode, now: Duration) -> Vec<Step> {
        if mode == Mode::Replay {
            vec![Step::InOrder(changes)]
        } else {
            self.scheduler.in_turn(&changes, now)
        }
    }

    /// The commit of the oldest transaction, whose last source transaction is `last`.
    fn commit_after(&self, last: &Transaction) -> JobEnd {
        // `last` is empty if the transaction only moves the progress row.
        let own = Some(last).filter(|last| last.end > Lsn::default());
        let finish = match last.close {
            XactEnd::Finish(xid, PreparedOutcome::Commit) => return self.commit_before_prepared(xid, last),
            XactEnd::Finish(xid, _) => Some(Finish::RollBackFirst(xid)),
            _ => None,
        };
        let is_last =
            self.xacts.len() == 1 && self.next_due().is_none() && self.committing_out_of_order.is_empty();
        let to = match own {
            // With nothing queued, the WAL that was received after this transaction has nothing for the target.
            _ if is_last => self.reachable().max(last.end),
            Some(own) => own.end,
            None => self.recordable().unwrap_or_default(),
        };
        // This commit waits for the disk if a separate flush would only cost another round trip, and overlap with nothing.
        let durable =
            self.progress.is_synchronous && is_last && (own.is_none() || self.lone_batches >= LONE_BATCHES);
        self.move_progress(to, own, finish, durable)
    }

    /// The commit that precedes a COMMIT PREPARED. The progress row stops just short of that command.
    fn commit_before_prepared(&self, xid: Xid, last: &Transaction) -> JobEnd {
        self.move_progress(last.commit, None, Some(Finish::CommitAfter { xid, end: last.end }), false)
    }

    /// Moves the progress row to `to`, past the source transaction `own` and the two-phase commands before it.
    fn move_progress(
        &self,
        to: Lsn,
        own: Option<&Transaction>,
        finish: Option<Finish>,
        durable: bool,
    ) -> JobEnd {
        let to = to.max(self.progress.applied());
        let transactions = || self.prepared.unrecorded_before(to).iter().chain(own);
        let records =
            transactions().map(|it| it.close.clone()).filter(|end| *end != XactEnd::Commit).collect();
        let passes_out_of_order = self.out_of_order_ends.iter().any(|&end| end <= to);
        let has_other_changes = passes_out_of_order || matches!(finish, Some(Finish::CommitAfter { .. }));
        let marker = self.receiver.last_marker.filter(|marker| marker.lsn < to);
        let passed = Passed {
            changes_before: if has_other_changes { Some(to) } else { transactions().map(|it| it.end).max() },
            last_commit: transactions().filter_map(Transaction::certain_commit).max().max(marker),
        };
        let update = self.progress.advance(to, passed, Resume::at(to, self.receiver.folded.iter()));
        JobEnd::Commit { update: ProgressUpdate { durable, ..update }, passes_out_of_order, records, finish }
    }

    /// The end of the last two-phase command that is not recorded, and that comes before all the waiting work.
    pub(super) fn recordable(&self) -> Option<Lsn> {
        let open =
            self.xacts.iter().chain(&self.committing_out_of_order).filter_map(|xact| xact.contents.commits());
        let queued = self.receiver.queue.first().map(|first| first.commit);
        let limit = open.map(|commits| *commits.start()).chain(queued).fold(self.reachable(), Lsn::min);
        self.prepared.unrecorded_before(limit).last().map(|it| it.end)
    }

    /// Whether these steps are all of the oldest transaction, and are small and need one round trip.
    fn is_inline(&self, steps: &[Step]) -> bool {
        let oldest = &self.xacts[0];
        let is_small = |batch: &Batch| batch.changes.len() < SMALL_BATCH && batch.bytes <= INLINE_BYTES;
        let is_plain =
            |step: &Step| !step.needs_stamps() && step.tables().all(|it| it.access.role().is_none());
        !steps.is_empty()
            && !oldest.has_begun()
            && oldest.mode < Mode::Exclusive
            && oldest.contents.batch().is_some_and(is_small)
            && steps.iter().all(is_plain)
    }

    /// A job of the queued transaction at `at` has succeeded, and has taken `time`.
    pub(super) fn on_success(&mut self, at: usize, time: Duration, now: Duration) {
        let xact = &self.xacts[at];
        if xact.is_committing() {
            assert_eq!(at, 0, "only the oldest transaction may move the progress row");
            if self.writers[xact.writer].unanswered == 0 {
                self.on_commit(now);
            }
        } else if let Contents::Batch(batch) = &xact.contents {
            self.sizer.observe(batch.changes.len(), time, self.batch_goal());
            self.counters.order_waits += u64::from(at > 0);
        }
    }

    fn on_commit(&mut self, now: Duration) {
        let Some(LocalXact {
            writer,
            contents,
            mode,
            counts,
            keys,
            phase: Phase::Committing { last, update },
            ..
        }) = self.xacts.pop_front()
        else {
            unreachable!("the oldest transaction is committing");
        };
        let transactions = contents.batch().map_or(1, |batch| batch.transactions.len() as u64);
        let is_commit = matches!(last.close, XactEnd::Commit | XactEnd::Finish(_, PreparedOutcome::Commit));
        let committed = if is_commit { transactions } else { 0 };
        self.counters += Counters {
            transactions: committed,
            batches: committed.min(1),
            large: u64::from(!matches!(contents, Contents::Batch(_)) && !last.has_ddl),
            prepared: u64::from(matches!(last.close, XactEnd::Prepare(..))),
            idle_writes: u64::from(transactions == 0),
            flushes: u64::from(update.is_some_and(|update| update.durable)),
            ..counts
        };
        // A TRUNCATE is a barrier, so most batches need not be searched.
        let batch = contents.batch().filter(|_| is_commit && mode >= Mode::Exclusive);
        for change in batch.into_iter().flat_map(|batch| &batch.changes) {
            if let Effect::Truncate(truncate) = &change.effect {
                self.truncated.extend(truncate.tables.iter().map(|table| (table.oid, change.commit)));
            }
        }
        self.actions.extend(last.has_ddl.then_some(Action::ForgetSchema));
        self.prepared.acknowledge(last, keys);
        if let Contents::Spooled { xid, .. } = contents {
            self.receiver.streams.release(xid);
            self.receiver.streams.remove(xid);
        }
        self.pool.count_changes(counts.changes);
        let Some(update) = update else { return };
        self.progress.acknowledge(update, now);
        self.flusher.writer = writer;
        self.out_of_order_ends.retain(|&end| end > update.to);
        self.prepared.forget_recorded(update.to);
        self.receiver.forget_prepares_before(update.to);
        if self.replay.through < Some(update.to) {
            self.replay = Replay::default();
        }
    }
}
