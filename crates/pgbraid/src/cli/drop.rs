//! The arguments and output of `pgbraid drop`, which removes a subscription and leaves the data.

use pgbraid_core::Problem;
use pgbraid_core::cutover::Gate;
use pgbraid_core::text::list;
use pgbraid_pq::Interrupt;

use super::common::{Common, Consent, say, suggest};
use crate::catalog::fences;
use crate::cutover::reverse;
use crate::ddl::capture::Triggers;
use crate::ddl::sequences;
use crate::pg::{Connections, Db, Kind, Result, Side};
use crate::report::hints;
use crate::source::{server, slot};
use crate::state::{self, Phase, Subscription};
use crate::subscription::{drop, leftovers, teardown};

#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    common: Common,
    /// Keep the slot and the publication, so that another subscriber can continue from the LSN that the
    /// target has reached
    #[arg(long, conflicts_with = "force")]
    keep_slot: bool,
    /// Remove the subscription's state from the target even if the source cannot be reached
    #[arg(long)]
    force: bool,
    #[command(flatten)]
    consent: Consent,
}

pub fn run(args: &Args) -> Result<()> {
    let (name, interrupt) = (&args.common.name, &Interrupt::default());
    let target = &mut args.common.open_target("drop")?;
    state::require(target, name)?.require_not_group_link("drop")?;
    drop::lock(target, name)?;
    let mut subscription = state::require(target, name)?;
    if subscription.phase == Phase::Retired {
        return drop_after_cutover(args, target, &subscription);
    }
    let mut source =
        drop::check_source(args.common.connect(Side::Source, "drop"), &subscription, args.force)?;
    let slot = if args.keep_slot || source.is_none() { "" } else { " and its slot" };
    let gids = list(drop::uncommitted_gids(target, name)?);
    let rollback =
        if gids.is_empty() { "" } else { ", and roll back on the target the prepared transactions " };
    args.consent.obtain(&format!(
        "remove subscription \"{name}\"{slot}, so that it cannot be resumed{rollback}{gids}"
    ))?;

    drop::begin(source.as_mut(), target, &mut subscription)?;
    // A cutover that was killed before the target took over may have left a fence and a reverse subscription.
    if let Some(source) = &mut source
        && let Some(mut fence) = fences::find(source, name, &subscription.token)?
    {
        fence.open(source)?;
        fence.remove(source, interrupt)?;
    }
    reverse::discard(target, &subscription, interrupt)?;
    match &mut source {
        Some(source) if args.keep_slot => {
            let lsn = drop::keep_slot(&mut Connections { source, target }, &mut subscription, interrupt)?;
            let slot = &subscription.slot;
            say(format!("Slot \"{slot}\" is at {lsn}, and keeps WAL until something reads or drops it."));
        }
        Some(source) => teardown::clear_source(source, &subscription, Triggers::Remove, interrupt)?,
        None if subscription.follows_schema => sequences::pass_rows(target, &subscription, false)?,
        None => {}
    }
    let mut left = leftovers::of_subscription(target, &subscription)?;
    drop::finish(target, &subscription)?;
    if !gids.is_empty() {
        say(format!("The source's prepared transactions {gids} are rolled back on the target."));
    }
    say(format!("Subscription \"{name}\" is removed."));
    left.extend(leftovers::on_servers(source.as_mut(), target, &subscription)?);
    left.iter().for_each(say);
    if let Some(source) = &mut source
        && server::waits_for(source, name)?
    {
        let problem =
            Problem::new(format!("synchronous_standby_names on the source still matches \"{name}\""))
                .detail("Commits there hang, unless another standby confirms them.")
                .hint(
                    "Take the name out of that setting. If it has no other standby, run this on the source:",
                )
                .run("ALTER SYSTEM SET synchronous_standby_names = '';")
                .run("SELECT pg_reload_conf();");
        tracing::warn!("{problem}");
    }
    Ok(())
}

/// After a cutover only the state is left to remove. The fence stays, so that no client writes to the old source.
fn drop_after_cutover(args: &Args, target: &mut Db, subscription: &Subscription) -> Result<()> {
    let name = &subscription.name;
    if args.keep_slot {
        let problem = Problem::new(format!("subscription \"{name}\" is cut over, and has no slot"));
        return Err(Kind::Refused.because(problem.hint("Leave --keep-slot out.")));
    }
    args.consent.obtain(&format!("remove what is left of subscription \"{name}\", which is cut over"))?;
    teardown::clear_target(target, name)?;
    say(format!("Subscription \"{name}\" is removed."));
    match is_source_fenced(&args.common, subscription) {
        Ok(false) => {}
        Ok(true) => suggest("The source still refuses writes. To let it accept them:", "cutover --abort"),
        Err(_) => suggest(
            format!(
                "If the source still refuses writes, this lets it accept them. It needs {}:",
                Side::Source.flag()
            ),
            "cutover --abort",
        ),
    }
    let slot = reverse::slot_name(subscription);
    if slot::find(target, &slot)?.is_some() {
        say("The reverse subscription stays.");
        suggest(
            "To remove it, stop its daemon and run this. It needs both servers:",
            &hints::in_other_direction("drop"),
        );
        say(format!("If the source is gone, drop slot \"{slot}\" and publication \"{name}\" on the target."));
    }
    Ok(())
}

fn is_source_fenced(common: &Common, subscription: &Subscription) -> Result<bool> {
    let source = &mut common.connect(Side::Source, "drop")?;
    server::require_same(source, &subscription.source, &subscription.name)?;
    let fence = fences::find(source, &subscription.name, &subscription.token)?;
    Ok(fence.is_some_and(|fence| fence.gate != Gate::Open))
}
