//! Refuses to resume a subscription from another source, or across a gap in the source's changes.

use hashbrown::HashMap;
use pgbraid_core::restart::{Gap, Resent, SourceNow, check_history, check_slot};
use pgbraid_core::tablesync::{SubscriptionRel, SyncState};
use pgbraid_core::{Lsn, Problem};
use pgbraid_pq::Interrupt;

use super::{server, slot};
use crate::catalog::publication;
use crate::pg::{Connections, Db, Error, Kind, Result, Side};
use crate::report::hints;
use crate::state::{self, Subscription};

/// Adds the hint for a subscription that cannot be resumed.
pub fn start_over(problem: Problem, name: &str) -> Problem {
    problem
        .hint("To start over, remove the subscription, empty the target's tables, and start pgbraid again. To remove it:")
        .command(format!("drop --name {name}"))
}

pub fn gap(subscription: &Subscription, gap: &Gap) -> Error {
    let (name, slot) = (&subscription.name, &subscription.slot);
    let detail =
        subscription.progress.map(|at| format!("The target is at {at}, and follows slot \"{slot}\"."));
    let problem = Problem::new(format!("cannot resume subscription \"{name}\": {gap}"))
        .detail(gap.cause())
        .detail(detail.unwrap_or_default());
    Kind::Fatal.because(match gap {
        Gap::OtherSource => problem
            .hint(format!(
                "Correct {}. If the original source is gone, remove the subscription:",
                Side::Source.flag()
            ))
            .command(format!("drop --name {name} --force")),
        _ => start_over(problem, name),
    })
}

pub fn require_source(source: &mut Db, subscription: &Subscription) -> Result<()> {
    let is_same = server::is_same(source, &subscription.source)?;
    if is_same { Ok(()) } else { Err(gap(subscription, &Gap::OtherSource)) }
}

/// Refuses a subscription that has been cut over.
pub fn require_live(subscription: &Subscription) -> Result<()> {
    if !subscription.phase.is_cut_over() {
        return Ok(());
    }
    let name = &subscription.name;
    let problem = Problem::new(format!("subscription \"{name}\" is cut over: the target has taken over"));
    let problem = problem
        .hint("If the cutover had --reverse, this starts the reverse subscription:")
        .command(hints::in_other_direction("run"))
        .hint("To remove this subscription:")
        .command(format!("drop --name {name}"));
    Err(Kind::Fatal.because(problem))
}

pub fn require_publications(source: &mut Db, subscription: &Subscription) -> Result<()> {
    let Some(problem) = publication::find_missing(source, &subscription.publications)? else { return Ok(()) };
    let detail = "Changes made while the publication was missing cannot be read from the slot, even if you create the publication again.";
    Err(Kind::Fatal.because(start_over(problem.detail(detail), &subscription.name)))
}

/// Checks that the slot has everything after `progress`, and returns its confirmed LSN.
pub fn require_slot(source: &mut Db, subscription: &Subscription, name: &str, progress: Lsn) -> Result<Lsn> {
    let slot = slot::find(source, name)?;
    check_slot(slot.as_ref(), progress).map_err(|cause| gap(subscription, &cause))?;
    Ok(slot.and_then(|slot| slot.confirmed).unwrap_or_default())
}

/// Checks that the subscription's slot can be read, whatever its confirmed LSN.
pub fn require_usable(source: &mut Db, subscription: &Subscription) -> Result<()> {
    require_slot(source, subscription, &subscription.slot, Lsn(u64::MAX)).map(drop)
}

/// Checks that the source's history includes everything that has been applied to the target.
pub fn require_same_history(
    subscription: &Subscription,
    rels: &[SubscriptionRel],
    now: &SourceNow,
) -> Result<()> {
    let Subscription { progress, tablesync_progress, out_of_order_end, .. } = *subscription;
    let reached = [progress, tablesync_progress, out_of_order_end].into_iter().flatten();
    let latest = rels.iter().map(|rel| rel.start).chain(reached).max().unwrap_or_default();
    check_history(&subscription.source, latest, now).map_err(|cause| match cause {
        Gap::SourceBehind(end) if now.is_standby => Kind::Transient.because(Problem::new(format!(
            "the source is a standby that has only reached {end}, which is behind the target"
        ))),
        cause => gap(subscription, &cause),
    })
}

/// Does [`require_same_history`] for the server that is about to send data, and records that server's timeline.
pub fn require_history(
    target: &mut Db,
    subscription: &Subscription,
    rels: &[SubscriptionRel],
    now: &SourceNow,
) -> Result<()> {
    require_same_history(subscription, rels, now)?;
    if now.identity.timeline != subscription.source.timeline {
        tracing::info!("following the source onto timeline {}", now.identity.timeline);
        state::set_timeline(target, &subscription.name, now.identity.timeline)?;
    }
    Ok(())
}

/// Checks, once after each start of the source, that its WAL still holds what it sent. The slot must be free.
///
/// `replication` is the connection that is about to stream, so the source cannot restart unnoticed after the check.
pub fn require_not_restored(
    both: &mut Connections<'_>,
    replication: &mut Db,
    subscription: &Subscription,
    rels: &[SubscriptionRel],
    interrupt: &Interrupt,
) -> Result<()> {
    let (name, started) = (&subscription.name, server::start_time(replication)?);
    let Some(recent) = state::unchecked_history(both.target, name, &started)? else { return Ok(()) };
    let slot =
        slot::find(both.source, &subscription.slot)?.ok_or_else(|| gap(subscription, &Gap::SlotMissing))?;
    let confirmed = slot.confirmed.unwrap_or_default();
    let commits = recent.start(confirmed)..state::progress(both.target, subscription)?.unwrap_or_default();
    if !commits.is_empty() {
        let resent = slot::resent(both.source, subscription, &slot, commits, interrupt)?;
        let ready = rels.iter().filter(|rel| rel.stage == SyncState::Ready);
        let starts: HashMap<u32, Lsn> = ready.map(|rel| (rel.table.oid, rel.start)).collect();
        let is_for_target = |it: &Resent| {
            !(it.has_origin && subscription.is_local_only)
                && it.tables.iter().any(|oid| starts.get(oid).is_some_and(|&start| start <= it.commit.lsn))
        };
        recent.check(confirmed, &resent, is_for_target).map_err(|cause| gap(subscription, &cause))?;
    }
    state::set_history_checked(both.target, name, &started)
}
