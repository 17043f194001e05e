//! `pgbraid drop`.

use std::time::{Duration, Instant};

use pgbraid_core::Problem;
use pgbraid_core::restart::check_slot;
use pgbraid_core::tablesync::SyncState;
use pgbraid_core::text::list;
use pgbraid_pq::Interrupt;

use super::common::{Common, Consent, require_source, say};
use crate::apply::two_phase;
use crate::catalog::fences;
use crate::cutover::{self, reverse};
use crate::pg::{Connections, Db, Kind, Result, Side, Target, is_one_cluster};
use crate::source::slot;
use crate::state::ownership::{self, ProgressEpoch};
use crate::state::{self, Phase, SlotKind, Subscription, out_of_order, prepared, rels};
use crate::subscription::teardown;
use crate::tablesync::indexes;

/// How long the lock of a daemon that has just ended may take to go.
const LOCK_WAIT: Duration = Duration::from_secs(2);

#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    common: Common,
    /// Keep the slot, at the target's position, and the publication, for another subscriber
    #[arg(long, conflicts_with = "force")]
    keep_slot: bool,
    /// Remove the state even if the source is gone
    #[arg(long)]
    force: bool,
    #[command(flatten)]
    consent: Consent,
}

pub fn run(args: &Args) -> Result<()> {
    let (name, interrupt) = (&args.common.name, Interrupt::default());
    let (_, mut target) =
        Target::open(&args.common.server(Side::Target)?, None, &format!("drop {name}"), &interrupt)?;
    state::require(&mut target, name)?.require_unlinked("drop")?;
    lock(&mut target, name)?;
    let mut subscription = state::require(&mut target, name)?;
    if subscription.phase == Phase::Retired {
        return forget(args, &mut target, &subscription);
    }
    let source = args
        .common
        .connect(Side::Source, "drop")
        .and_then(|mut db| require_source(&mut db, &subscription).map(|()| db));
    let mut source = match source {
        Ok(source) => Some(source),
        Err(error) if args.force => {
            let left = format!(
                "If the source comes back, drop slot \"{}\" there: it keeps WAL for ever.",
                subscription.slot
            );
            tracing::warn!("{}", Problem::new(error.problem.message).hint(left));
            None
        }
        Err(error) => {
            return Err(error.map(|problem| problem.hint("If the source is gone for good, pass --force.")));
        }
    };
    if subscription.phase == Phase::Switched && source.is_some() {
        let problem = Problem::new(format!("the cutover of subscription \"{name}\" is not finished"));
        return Err(Kind::Refused.because(problem.hint("Run pgbraid cutover again first.")));
    }
    let slot = if args.keep_slot || source.is_none() { "" } else { " and its slot" };
    let undecided = prepared::records(&mut target, name)?;
    let undecided =
        list(undecided.iter().filter(|it| !it.is_committed).map(|it| format!("'{}'", it.source_gid)));
    let rollback =
        if undecided.is_empty() { "" } else { ", and roll back on the target the prepared transactions " };
    args.consent.obtain(&format!(
        "remove subscription \"{name}\"{slot}, so that it cannot be resumed{rollback}{undecided}"
    ))?;
    if let Some(source) = &mut source
        && is_one_cluster(source, &mut target)?
    {
        // In one cluster, the synchronous standby that a commit would wait for may be this subscription.
        target.set(&[("synchronous_commit", "local")])?;
    }
    subscription.epoch = ownership::take_over(&mut target, name)?;
    indexes::restore(&mut target, &subscription)?;
    // What a cutover has left that was killed before the target took over.
    if let Some(source) = &mut source
        && let Some(mut fence) = fences::find(source, name, &subscription.token)?
    {
        fence.open(source)?;
        fence.remove(source, &interrupt)?;
    }
    reverse::discard(&mut target, &subscription, &interrupt)?;
    match &mut source {
        Some(source) if args.keep_slot => hand_over(source, &mut target, &subscription, &interrupt)?,
        Some(source) => teardown::clear_source(source, &subscription, &interrupt)?,
        None => {}
    }
    if subscription.two_phase_at.is_some() {
        ownership::wait_for_writers_to_exit(&mut target, name)?;
        prepared::abandon(&mut target, &subscription)?;
    }
    teardown::clear_target(&mut target, name)?;
    if !undecided.is_empty() {
        say(format!("The source's prepared transactions {undecided} are rolled back on the target."));
    }
    say(format!("Subscription \"{name}\" is removed. The tables on the target are as they were."));
    Ok(())
}

/// After a cutover only the state is left. The fence stays, so that no stray client writes to the old side.
fn forget(args: &Args, target: &mut Db, subscription: &Subscription) -> Result<()> {
    let name = &subscription.name;
    if args.keep_slot {
        let problem = Problem::new(format!("subscription \"{name}\" is cut over, and has no slot"));
        return Err(Kind::Refused.because(problem.hint("Leave --keep-slot out.")));
    }
    args.consent.obtain(&format!("remove what is left of subscription \"{name}\", which is cut over"))?;
    teardown::clear_target(target, name)?;
    say(format!(
        "Subscription \"{name}\" is removed. A fence on the source stays until pgbraid cutover --abort."
    ));
    let slot = reverse::slot_name(subscription);
    if slot::find(target, &slot)?.is_some() {
        say("The way back stays too. To remove it, run pgbraid drop with --source and --target exchanged.");
        say(format!("If the source is gone, drop slot \"{slot}\" and publication \"{name}\" on the target."));
    }
    Ok(())
}

pub(super) fn lock(target: &mut Db, name: &str) -> Result<()> {
    let started = Instant::now();
    loop {
        let problem = if !ownership::try_lock(target, name)? {
            Problem::new(format!("subscription \"{name}\" is running")).hint("Stop its pgbraid run first.")
        } else if !cutover::try_turn(target, name)? {
            Problem::new(format!("a cutover of subscription \"{name}\" is running")).hint("Let it end first.")
        } else {
            return Ok(());
        };
        if started.elapsed() > LOCK_WAIT {
            return Err(Kind::Refused.because(problem));
        }
        std::thread::sleep(Duration::from_millis(20));
    }
}

/// Leaves the slot exactly where the target is. One position can describe the target only if every table is there.
fn hand_over(
    source: &mut Db,
    target: &mut Db,
    subscription: &Subscription,
    interrupt: &Interrupt,
) -> Result<()> {
    let refusal =
        |cause: String| Problem::new(format!("cannot hand slot \"{}\" over: {cause}", subscription.slot));
    let unready = || {
        let hint = "Run pgbraid run --until-caught-up first, or leave --keep-slot out.";
        Kind::Refused.because(refusal("not every table has been copied and caught up".into()).hint(hint))
    };
    if subscription.phase != Phase::Following {
        return Err(unready());
    }
    let ProgressEpoch { lsn: position, allowed, .. } =
        ownership::claim(target, subscription, SlotKind::Apply)?;
    if !out_of_order::load(target, &subscription.name)?.is_empty()
        || rels::load(target, &subscription.name)?
            .iter()
            .any(|member| member.stage != SyncState::Ready || member.start > position)
    {
        return Err(unready());
    }
    // The next subscriber must get whole the transactions that are prepared now.
    two_phase::end(&mut Connections { source, target }, subscription, None, interrupt)?;
    let slot = slot::find(source, &subscription.slot)?;
    check_slot(slot.as_ref(), allowed)
        .map_err(|gap| Kind::Fatal.because(refusal(gap.to_string()).hint("Leave --keep-slot out.")))?;
    let position = slot.and_then(|slot| slot.confirmed).unwrap_or_default().max(position);
    slot::remove(source, &subscription.slot_of(SlotKind::TableSync), interrupt)?;
    slot::advance(source, &subscription.slot, position, interrupt)?;
    say(format!(
        "Slot \"{}\" is at {position}, and keeps WAL until something reads or drops it.",
        subscription.slot
    ));
    Ok(())
}
