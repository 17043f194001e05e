//! Brings tables into a subscription that is already streaming, as PostgreSQL's tablesync workers do.
//!
//! The apply slot's stream skips their changes meanwhile, so a second slot keeps them: the tablesync slot. A thread
//! copies the tables, and applies that slot until it has nearly caught up. Then, between two streams of the apply slot,
//! the tablesync slot is applied to the same LSN or beyond. From that LSN on, the apply slot takes the tables over.

use std::thread::JoinHandle;
use std::time::{Duration, Instant};

use pgbraid_core::Lsn;
use pgbraid_core::restart::check_slot;
use pgbraid_core::tablesync::{SubscriptionRel, SyncState};
use pgbraid_pq::Interrupt;

use super::{CopyOptions, CopyStart, TableCopy};
use crate::apply::{ApplyOptions, ApplySession, SharedState, StreamScope};
use crate::ddl::level;
use crate::pg::{Connections, Error, Kind, Result, Servers};
use crate::source::snapshot::Snapshot;
use crate::source::{continuity, server, slot};
use crate::state::retry::Retry;
use crate::state::{self, SlotKind, Subscription, out_of_order, ownership, rels};

/// The tablesync slot has nearly caught up when it reaches the source's current LSN within this time.
const NEARLY_CAUGHT_UP: Duration = Duration::from_secs(1);

/// What the tablesync of one subscription needs.
#[derive(Clone)]
pub struct TableSync {
    pub servers: Servers,
    pub copy: CopyOptions,
    pub apply: ApplyOptions,
    pub shared: SharedState,
    pub exit_on_error: bool,
}

/// The thread that copies and catches up. Dropping this ends the thread.
pub struct TableSyncWorker {
    thread: Option<JoinHandle<Result<()>>>,
    interrupt: Interrupt,
    /// Raised when the thread has ended. The apply slot's stream should then stop for the handover.
    pub finished: Interrupt,
}

impl TableSyncWorker {
    pub fn start(sync: TableSync, mut subscription: Subscription, stop: &Interrupt) -> Self {
        let mut worker = Self { thread: None, interrupt: stop.child(), finished: Interrupt::default() };
        let (interrupt, finished) = (worker.interrupt.clone(), worker.finished.clone());
        worker.thread = Some(std::thread::spawn(move || {
            let outcome = sync.run_with_retries(&mut subscription, &interrupt);
            finished.raise();
            outcome
        }));
        worker
    }

    /// Waits for the thread to end.
    pub fn outcome(mut self) -> Result<()> {
        self.thread.take().map_or(Ok(()), |thread| thread.join().expect("a panic ends the process"))
    }
}

impl Drop for TableSyncWorker {
    fn drop(&mut self) {
        self.interrupt.raise();
        self.thread.take().map(JoinHandle::join);
    }
}

/// One attempt, with its connections.
struct Attempt<'a> {
    sync: &'a TableSync,
    subscription: &'a mut Subscription,
    both: Connections<'a>,
    session: ApplySession<'a>,
    interrupt: &'a Interrupt,
}

impl TableSync {
    fn run_with_retries(&self, subscription: &mut Subscription, interrupt: &Interrupt) -> Result<()> {
        let mut retry = Retry::new(SlotKind::TableSync, self.exit_on_error);
        let (name, purpose) = (subscription.name.clone(), format!("tablesync {}", subscription.name));
        loop {
            let mut target = None;
            let outcome = self.servers.target.connect(&purpose, interrupt).and_then(|mut db| {
                ownership::mark_control_session(&mut db, &name)?;
                let source = &mut self.servers.source.connect(&purpose, interrupt)?;
                let mut attempt =
                    self.attempt(subscription, Connections { source, target: target.insert(db) }, interrupt);
                match attempt.copy_and_catch_up() {
                    // The cause may be a command for one of the tables, which ends this thread when it arrives.
                    Err(error) if error.kind == Kind::Blocked => attempt.await_commands().and(Err(error)),
                    outcome => outcome,
                }
            });
            match outcome {
                Ok(()) => return Ok(()),
                Err(error) => retry.after(error, target.as_mut().map(|db| (db, &*name)), interrupt)?,
            }
        }
    }

    /// Moves the tables that have caught up to the apply slot. Neither slot may be streaming.
    pub fn hand_over(
        &self,
        subscription: &mut Subscription,
        both: &mut Connections<'_>,
        interrupt: &Interrupt,
    ) -> Result<()> {
        self.attempt(subscription, Connections { source: both.source, target: both.target }, interrupt)
            .hand_over()
    }

    fn attempt<'a>(
        &'a self,
        subscription: &'a mut Subscription,
        both: Connections<'a>,
        interrupt: &'a Interrupt,
    ) -> Attempt<'a> {
        let Self { servers, apply, shared, .. } = self;
        let session = ApplySession::new(SlotKind::TableSync, servers, apply.clone(), shared, interrupt);
        Attempt { sync: self, subscription, both, session, interrupt }
    }
}

impl Attempt<'_> {
    fn rels(&mut self) -> Result<Vec<SubscriptionRel>> {
        rels::load(self.both.target, &self.subscription.name)
    }

    fn slot_name(&self) -> String {
        self.subscription.slot_of(SlotKind::TableSync)
    }

    /// Reads the subscription again, and returns the tablesync slot's progress if there is such a slot.
    fn progress(&mut self) -> Result<Option<Lsn>> {
        self.subscription.refresh(self.both.target)?;
        Ok(self.subscription.tablesync_progress)
    }

    /// Under `--follow-schema`, nothing may be copied or applied that is newer than the target's schema.
    fn await_commands(&mut self) -> Result<()> {
        level::await_commands(&mut self.both, self.subscription, self.interrupt)
    }

    /// Like [`Self::catch_up`], to an LSN that the apply slot has reached.
    fn catch_up_with_schema(&mut self, goal: Lsn) -> Result<Lsn> {
        self.catch_up(goal, self.subscription.follows_schema.then_some(goal))
    }

    fn copy_and_catch_up(&mut self) -> Result<()> {
        self.await_commands()?;
        ownership::terminate_copy_workers(self.both.target, self.subscription)?;
        self.discard_slot_with_gap()?;
        if self.rels()?.iter().any(|rel| rel.copy.is_some()) {
            let copied = self.copy_waiting();
            let mut joining = self.rels()?;
            joining.retain(|rel| rel.stage == SyncState::Joining);
            // The tables that were copied go ahead. An error comes back when the others are tried again.
            if joining.is_empty() {
                return self.finish(&[], Lsn::default()).and(copied);
            }
            if joining.iter().any(|rel| rel.copy.is_some()) {
                return copied.and(Err(ownership::superseded()));
            }
        }
        if self.progress()?.is_none() {
            return Ok(());
        }
        self.session.load_block(self.both.target, &self.subscription.name)?;
        let mut last_time = Duration::MAX;
        loop {
            let (started, goal) = (Instant::now(), server::mark(self.both.source)?);
            level::await_apply(self.both.target, self.subscription, goal, self.interrupt)?;
            let (reached, slot_name) = (self.catch_up_with_schema(goal)?, self.slot_name());
            slot::advance(self.both.source, &slot_name, reached, self.interrupt)?;
            // If the rounds get no shorter, more of them would not bring the slot closer.
            let time = started.elapsed();
            if time < NEARLY_CAUGHT_UP || time >= last_time {
                return Ok(());
            }
            last_time = time;
        }
    }

    /// If the tablesync slot has lost changes, its tables are copied again. Nothing else depends on that slot.
    fn discard_slot_with_gap(&mut self) -> Result<()> {
        let (Some(progress), slot_name) = (self.progress()?, self.slot_name()) else { return Ok(()) };
        if let Err(gap) = check_slot(slot::find(self.both.source, &slot_name)?.as_ref(), progress) {
            tracing::warn!("the tablesync starts over: {gap}");
            let (joining, subscription) =
                (rels::oids_in_state(&self.rels()?, SyncState::Joining), &*self.subscription);
            self.both.target.transaction(|db| {
                ownership::assert_owner(db, subscription)?;
                rels::mark_outdated(db, &subscription.name, &joining)?;
                state::delete_progress(db, &subscription.name, SlotKind::TableSync)
            })?;
        }
        self.subscription.refresh(self.both.target)
    }

    fn copy_waiting(&mut self) -> Result<()> {
        let (sync, subscription) = (self.sync, &self.subscription.clone());
        let (copy, name) = (TableCopy::new(&sync.servers, subscription, sync.copy), &subscription.name);
        let waiting = super::prepare_copy(&copy, &mut self.both, self.interrupt)?;
        let snapshot = Snapshot::take(&sync.servers.source, self.interrupt)?;
        self.await_commands()?;
        let (rels, slot_name) = (self.rels()?, self.slot_name());
        continuity::require_history(self.both.target, subscription, &rels, &snapshot.source)?;
        if subscription.tablesync_progress.is_none() {
            slot::remove(self.both.source, &slot_name, self.interrupt)?;
            slot::copy(self.both.source, &snapshot.slot, &slot_name)?;
            self.both.target.transaction(|db| {
                ownership::assert_owner(db, subscription)?;
                state::insert_progress(db, name, SlotKind::TableSync, snapshot.lsn)
            })?;
        }
        // A table that awaits a merge still receives changes, so exactly those before the snapshot are applied first.
        if rels.iter().any(|rel| rel.stage == SyncState::Joining && rel.copy.is_some()) {
            server::mark(self.both.source)?;
            self.session.load_block(self.both.target, name)?;
            self.catch_up(snapshot.lsn, Some(snapshot.lsn))?;
        }
        state::unblock(self.both.target, name, SlotKind::TableSync)?;
        super::copy(
            &copy,
            &mut self.both,
            &CopyStart::at(snapshot),
            &waiting,
            SyncState::Joining,
            self.interrupt,
        )
    }

    /// Applies the tablesync slot at least up to `goal`, and returns the LSN where it has stopped. It applies no
    /// transaction that commits at `stop_before` or later.
    fn catch_up(&mut self, goal: Lsn, stop_before: Option<Lsn>) -> Result<Lsn> {
        let rels = self.rels()?;
        let scope = StreamScope {
            rels: &rels,
            refreshed_at: Lsn(u64::MAX),
            stop_at: Some(goal),
            stop_before,
            ..StreamScope::default()
        };
        loop {
            self.subscription.refresh(self.both.target)?;
            match self.session.stream(self.subscription, &mut self.both, &scope) {
                Ok(reached) if reached >= goal => return Ok(reached),
                Ok(_) => {}
                // The next attempt finds a gap in the tablesync slot. The apply slot's stream finds any other gap.
                Err(error) if error.kind == Kind::Fatal => {
                    return Err(Error { kind: Kind::Transient, ..error });
                }
                Err(error) => return Err(error),
            }
        }
    }

    fn hand_over(&mut self) -> Result<()> {
        if self.progress()?.is_none() {
            return Ok(());
        }
        // The apply slot resumes at its confirmed LSN, which an allowance may have taken past its progress row. It also
        // skips what it has committed out of order.
        let name = self.subscription.name.clone();
        let epoch = ownership::claim(self.both.target, self.subscription, SlotKind::Apply)?;
        let resumes_at = epoch.allowed.min(server::current_lsn(self.both.source)?).max(epoch.lsn);
        let goal = resumes_at.max(out_of_order::end(&out_of_order::load(self.both.target, &name)?));

        let joined = rels::oids_in_state(&self.rels()?, SyncState::Joining);
        self.session.load_block(self.both.target, &name)?;
        let reached = self.catch_up_with_schema(goal)?;
        self.finish(&joined, reached)?;
        tracing::info!("{} table(s) joined the stream at {reached}", joined.len());
        Ok(())
    }

    /// Marks the tables as ready from `lsn` on, and drops the tablesync slot.
    fn finish(&mut self, joined: &[u32], lsn: Lsn) -> Result<()> {
        let (subscription, slot_name) = (&*self.subscription, self.slot_name());
        self.both.target.transaction(|db| {
            ownership::assert_owner(db, subscription)?;
            rels::advance(db, &subscription.name, joined, SyncState::Ready, lsn)?;
            state::delete_progress(db, &subscription.name, SlotKind::TableSync)
        })?;
        slot::remove(self.both.source, &slot_name, self.interrupt)
    }
}
