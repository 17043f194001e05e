//! Copies tables into a running subscription.
//!
//! The main lane passes over their changes meanwhile, so a helper slot keeps them. A thread copies
//! the tables and follows that slot until it has nearly caught up. Then, between two streams of the
//! main lane, the helper goes on to the main lane's position or beyond, and hands the tables over
//! with that position as their start.

use std::thread::JoinHandle;
use std::time::{Duration, Instant};

use pgbraid_core::Lsn;
use pgbraid_core::continuity::check_slot;
use pgbraid_core::membership::{Member, Stage};
use pgbraid_pq::Interrupt;

use super::continuity;
use super::lane::{Course, Pursuit};
use super::retry::Retry;
use crate::context::{Both, Context};
use crate::copy;
use crate::error::{Error, Kind, Result};
use crate::source::snapshot::Snapshot;
use crate::source::{server, slot};
use crate::target::state::{self, Lane};
use crate::target::{members, overtaken, ownership};

/// The helper has nearly caught up when it reaches a new mark within this time.
const NEARLY: Duration = Duration::from_secs(1);

/// Dropping it ends the thread.
pub struct Joiner {
    thread: Option<JoinHandle<Result<()>>>,
    interrupt: Interrupt,
    /// Raised when the thread has ended, so that the main lane should pause for the handover.
    pub finished: Interrupt,
}

impl Joiner {
    pub fn start(mut context: Context, stop: &Interrupt) -> Self {
        let (interrupt, finished) = (stop.child(), Interrupt::default());
        let flags = (interrupt.clone(), finished.clone());
        let thread = std::thread::spawn(move || {
            let outcome = persist(&mut context, &flags.0);
            flags.1.raise();
            outcome
        });
        Self { thread: Some(thread), interrupt, finished }
    }

    /// Waits for the thread to end.
    pub fn outcome(mut self) -> Result<()> {
        self.thread.take().map_or(Ok(()), |thread| thread.join().expect("a panic ends the process"))
    }
}

impl Drop for Joiner {
    fn drop(&mut self) {
        self.interrupt.raise();
        self.thread.take().map(JoinHandle::join);
    }
}

fn persist(context: &mut Context, interrupt: &Interrupt) -> Result<()> {
    let mut retry = Retry::new(Lane::Helper, context.options.exit_on_error);
    let (name, purpose) = (context.name().to_owned(), format!("join {}", context.name()));
    loop {
        let mut target = None;
        let outcome = context.target.connect(&purpose, interrupt).and_then(|mut db| {
            ownership::join_staff(&mut db, &name)?;
            let source = &mut context.options.source.connect(&purpose, interrupt)?;
            attempt(context, &mut Both { source, target: target.insert(db) }, interrupt)
        });
        match outcome {
            Ok(()) => return Ok(()),
            Err(error) => retry.after(error, target.as_mut().map(|db| (db, &*name)), interrupt)?,
        }
    }
}

fn attempt(context: &mut Context, both: &mut Both<'_>, interrupt: &Interrupt) -> Result<()> {
    ownership::settle_copies(both.target, &context.subscription)?;
    discard_broken_helper(context, both)?;
    if members::load(both.target, context.name())?.iter().any(|member| member.copy.is_some()) {
        let copied = copy_waiting(context, both, interrupt);
        let mut joining = members::load(both.target, context.name())?;
        joining.retain(|member| member.stage == Stage::Joining);
        // Tables that were copied go ahead. The error comes back when the others are tried again.
        if joining.is_empty() {
            return close(context, both, &[], Lsn::default(), interrupt).and(copied);
        }
        if joining.iter().any(|member| member.copy.is_some()) {
            return copied.and(Err(ownership::superseded()));
        }
    }
    context.refresh(both.target)?;
    if context.subscription.helper_progress.is_none() {
        return Ok(());
    }
    let mut pursuit = Pursuit::new(Lane::Helper, context.name(), both.target)?;
    let mut previous = Duration::MAX;
    loop {
        let (started, mark) = (Instant::now(), server::mark(both.source)?);
        let (reached, _) = catch_up(context, both, &mut pursuit, Goal::AtLeast(mark), interrupt)?;
        slot::advance(both.source, &context.subscription.slot_of(Lane::Helper), reached, interrupt)?;
        let took = started.elapsed();
        if took < NEARLY || took >= std::mem::replace(&mut previous, took) {
            return Ok(());
        }
    }
}

/// The tables of a helper slot that has a gap are copied again. Nothing else depends on it.
fn discard_broken_helper(context: &mut Context, both: &mut Both<'_>) -> Result<()> {
    context.refresh(both.target)?;
    let Some(progress) = context.subscription.helper_progress else { return Ok(()) };
    if let Err(gap) =
        check_slot(slot::find(both.source, &context.subscription.slot_of(Lane::Helper))?.as_ref(), progress)
    {
        tracing::warn!("the helper for joining tables starts over: {gap}");
        let joining = members::at_stage(&members::load(both.target, context.name())?, Stage::Joining);
        both.target.transaction(|db| {
            ownership::assert_owner(db, &context.subscription)?;
            members::mark_outdated(db, context.name(), &joining)?;
            state::close_lane(db, context.name(), Lane::Helper)
        })?;
    }
    context.refresh(both.target)
}

fn copy_waiting(context: &mut Context, both: &mut Both<'_>, interrupt: &Interrupt) -> Result<()> {
    let subscription = &context.subscription;
    let waiting = copy::vet(context, both, interrupt)?;
    let snapshot = Snapshot::take(&context.options.source, interrupt)?;
    let members = members::load(both.target, context.name())?;
    continuity::require_history(both.target, subscription, &members, &snapshot.source)?;
    if subscription.helper_progress.is_none() {
        let helper = subscription.slot_of(Lane::Helper);
        slot::remove(both.source, &helper, interrupt)?;
        slot::keep(both.source, &snapshot.slot, &helper)?;
        both.target.transaction(|db| {
            ownership::assert_owner(db, subscription)?;
            state::open_lane(db, context.name(), Lane::Helper, snapshot.position)
        })?;
    }
    // A table that has followed the helper so far must hold exactly what the snapshot does, or more.
    if members.iter().any(|member| member.stage == Stage::Joining && member.copy.is_some()) {
        server::mark(both.source)?;
        let mut pursuit = Pursuit::new(Lane::Helper, context.name(), both.target)?;
        catch_up(context, both, &mut pursuit, Goal::Exactly(snapshot.position), interrupt)?;
    }
    state::unblock(both.target, context.name(), Lane::Helper)?;
    copy::copy(context, both, (&snapshot, &waiting), Stage::Joining, interrupt)
}

/// Where the helper is to stop.
#[derive(Clone, Copy)]
enum Goal {
    AtLeast(Lsn),
    /// With no transaction that commits there or later.
    Exactly(Lsn),
}

/// Follows the helper slot to its goal, and returns where it stopped and with which tables.
fn catch_up(
    context: &mut Context,
    both: &mut Both<'_>,
    pursuit: &mut Pursuit,
    goal: Goal,
    interrupt: &Interrupt,
) -> Result<(Lsn, Vec<Member>)> {
    let members = members::load(both.target, context.name())?;
    let (goal, limit) = match goal {
        Goal::AtLeast(position) => (position, None),
        Goal::Exactly(position) => (position, Some(position)),
    };
    let course = Course {
        limit,
        members: &members,
        unfit: &[],
        deferred: &[],
        surveyed: Lsn(u64::MAX),
        until: Some(goal),
        wind_down: &Interrupt::default(),
    };
    loop {
        context.refresh(both.target)?;
        match pursuit.stream(context, both, &course, interrupt) {
            Ok(reached) if reached >= goal => return Ok((reached, members)),
            Ok(_) => {}
            // The next attempt finds the gap in the helper slot, and the main lane any other.
            Err(error) if error.kind == Kind::Unmendable => {
                return Err(Error { kind: Kind::Transient, ..error });
            }
            Err(error) => return Err(error),
        }
    }
}

/// Moves the joining tables to the main lane. Neither lane may be streaming.
pub fn hand_over(context: &mut Context, both: &mut Both<'_>, interrupt: &Interrupt) -> Result<()> {
    context.refresh(both.target)?;
    if context.subscription.helper_progress.is_none() {
        return Ok(());
    }
    // The main lane resumes where its slot is, which under an allowance may be past its row.
    let claim = ownership::claim(both.target, &context.subscription, Lane::Main)?;
    let main = claim.allowed.min(server::position(both.source)?).max(claim.lsn);
    // Nor does it read again what it has committed out of turn.
    let main = main.max(overtaken::end(&overtaken::load(both.target, context.name())?));
    let mut pursuit = Pursuit::new(Lane::Helper, context.name(), both.target)?;
    let (reached, members) = catch_up(context, both, &mut pursuit, Goal::AtLeast(main), interrupt)?;
    let joined = members::at_stage(&members, Stage::Joining);
    close(context, both, &joined, reached, interrupt)?;
    tracing::info!("{} table(s) joined the stream at {reached}", joined.len());
    Ok(())
}

fn close(
    context: &Context,
    both: &mut Both<'_>,
    joined: &[u32],
    position: Lsn,
    interrupt: &Interrupt,
) -> Result<()> {
    both.target.transaction(|db| {
        ownership::assert_owner(db, &context.subscription)?;
        members::advance(db, context.name(), joined, Stage::Ready, position)?;
        state::close_lane(db, context.name(), Lane::Helper)
    })?;
    slot::remove(both.source, &context.subscription.slot_of(Lane::Helper), interrupt)
}
