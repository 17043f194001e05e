//! The steps of `pgbraid drop`, in the order in which they run.

use std::time::Duration;

use pgbraid_core::restart::check_slot;
use pgbraid_core::tablesync::SyncState;
use pgbraid_core::{Lsn, Problem};
use pgbraid_pq::Interrupt;

use super::teardown;
use crate::apply::two_phase;
use crate::ddl::switch;
use crate::pg::{Connections, Db, Error, Kind, Lock, Result, is_one_cluster, wait};
use crate::source::{server, slot};
use crate::state::{Phase, SlotKind, StartHint, Subscription, out_of_order, ownership, prepared, rels};
use crate::tablesync::indexes;

/// The server needs a moment to release the locks of a process that has just ended. Together these allow 2 s.
const LOCK_PAUSE: Duration = Duration::from_millis(20);
const LOCK_RETRIES: usize = 100;

/// Keeps daemons and cutovers away from the subscription until this session ends. Fails if one is running.
pub fn lock(target: &mut Db, name: &str) -> Result<()> {
    let pauses = std::iter::repeat_n(LOCK_PAUSE, LOCK_RETRIES);
    let is_in_use = |error: &Error| error.kind == Kind::Refused;
    wait::retry(&Interrupt::default(), pauses, is_in_use, || {
        let problem = if !Lock::Owner(name).try_take(target)? {
            Problem::new(format!("subscription \"{name}\" is running")).hint("Stop its pgbraid run first.")
        } else if !Lock::Cutover(name).try_take(target)? {
            Problem::new(format!("a cutover of subscription \"{name}\" is running")).hint("Let it end first.")
        } else {
            return Ok(());
        };
        Err(Kind::Refused.because(problem))
    })
}

/// Checks an attempt to connect to the source. Returns `None` if it failed and `force` allows going on without it.
pub fn check_source(attempt: Result<Db>, subscription: &Subscription, force: bool) -> Result<Option<Db>> {
    let Subscription { name, slot, .. } = subscription;
    match attempt.and_then(|mut db| server::require_same(&mut db, &subscription.source, name).map(|()| db)) {
        Ok(_) if subscription.phase == Phase::Switched => {
            let problem = Problem::new(format!("the cutover of subscription \"{name}\" is not finished"));
            Err(Kind::Refused.because(problem.hint("Finish it first:").command("cutover")))
        }
        Ok(source) => Ok(Some(source)),
        Err(error) if force => {
            let hint = format!(
                "If the source comes back, drop slot \"{slot}\" there. Otherwise the slot keeps WAL forever."
            );
            tracing::warn!("{}", Problem::new(error.problem.message).hint(hint));
            Ok(None)
        }
        Err(error) => {
            Err(error.map(|problem| problem.hint("If the source is permanently lost, pass --force.")))
        }
    }
}

/// The source's GIDs, in quotes, of the prepared transactions that [`finish`] will roll back on the target.
pub fn uncommitted_gids(target: &mut Db, name: &str) -> Result<Vec<String>> {
    let uncommitted = prepared::records(target, name)?.into_iter().filter(|record| !record.is_committed);
    Ok(uncommitted.map(|record| format!("'{}'", record.source_gid)).collect())
}

/// Takes the subscription over from its last daemon, and rebuilds the indexes that an unfinished copy has dropped.
pub fn begin(source: Option<&mut Db>, target: &mut Db, subscription: &mut Subscription) -> Result<()> {
    if let Some(source) = source
        && is_one_cluster(source, target)?
    {
        // In one cluster, the synchronous standby that a commit would wait for may be this subscription.
        target.set(&[("synchronous_commit", "local")])?;
    }
    subscription.epoch = ownership::take_over(target, &subscription.name)?;
    indexes::restore(target, subscription)
}

/// Moves the slot to the target's LSN for another subscriber, and returns that LSN.
///
/// One LSN describes the target only if every table has been applied up to it, and none beyond it.
pub fn keep_slot(
    both: &mut Connections<'_>,
    subscription: &mut Subscription,
    stop: &Interrupt,
) -> Result<Lsn> {
    let refusal =
        |cause: String| Problem::new(format!("cannot hand slot \"{}\" over: {cause}", subscription.slot));
    let start = StartHint::read(both.target, &subscription.name, Some("--until-caught-up"))?;
    let not_ready = || {
        let problem = refusal("not every table has been copied and caught up".into());
        let problem = start.add_to(problem);
        Kind::Refused.because(problem.hint("Then run this command again. Or leave --keep-slot out."))
    };
    if subscription.phase != Phase::Following {
        return Err(not_ready());
    }
    let progress = ownership::claim(both.target, subscription, SlotKind::Apply)?;
    if !out_of_order::load(both.target, &subscription.name)?.is_empty()
        || rels::load(both.target, &subscription.name)?
            .iter()
            .any(|rel| rel.stage != SyncState::Ready || rel.start > progress.lsn)
    {
        return Err(not_ready());
    }
    // The next subscriber must receive in full the transactions that are prepared now.
    two_phase::end(both, subscription, None, stop)?;
    let slot = slot::find(both.source, &subscription.slot)?;
    check_slot(slot.as_ref(), progress.allowed)
        .map_err(|gap| Kind::Fatal.because(refusal(gap.to_string()).hint("Leave --keep-slot out.")))?;
    let lsn = slot.and_then(|slot| slot.confirmed).unwrap_or_default().max(progress.lsn);
    slot::remove(both.source, &subscription.slot_of(SlotKind::TableSync), stop)?;
    slot::advance(both.source, &subscription.slot, lsn, stop)?;
    if subscription.follows_schema {
        switch::off(both, subscription)?;
    }
    Ok(lsn)
}

/// Rolls back the subscription's prepared transactions on the target, and removes its state.
pub fn finish(target: &mut Db, subscription: &Subscription) -> Result<()> {
    if subscription.two_phase_at.is_some() {
        ownership::wait_for_writers_to_exit(target, &subscription.name)?;
        prepared::roll_back_all(target, subscription)?;
    }
    teardown::clear_target(target, &subscription.name)
}
