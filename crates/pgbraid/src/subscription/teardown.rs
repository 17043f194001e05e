//! Removes what a subscription made, and nothing else.

use pgbraid_pq::Interrupt;

use crate::ddl::capture::{self, Triggers};
use crate::pg::{Db, Result};
use crate::source::{own_publication, slot};
use crate::state::identity;
use crate::state::{self, Phase, SlotKind, Subscription, install, origin};

/// Drops the subscription's slots, its publication if pgbraid created that, and its event triggers. It puts back
/// the replica identities that pgbraid has changed.
pub fn clear_source(
    source: &mut Db,
    subscription: &Subscription,
    triggers: Triggers,
    interrupt: &Interrupt,
) -> Result<()> {
    slot::remove(source, &subscription.slot_of(SlotKind::TableSync), interrupt)?;
    slot::remove(source, &subscription.spare_slot(), interrupt)?;
    // Until creation has finished, a slot of that name is ours only if it is at the LSN that we recorded.
    let is_ours = slot::find(source, &subscription.slot)?.is_some_and(|slot| {
        slot.fits
            && (subscription.phase != Phase::Creating
                || (slot.confirmed.is_some() && slot.confirmed == subscription.progress))
    });
    if is_ours {
        slot::remove(source, &subscription.slot, interrupt)?;
    }
    if subscription.follows_schema {
        capture::unsubscribe(source, subscription, triggers)?;
    }
    if subscription.own_publication {
        own_publication::remove(source, &subscription.name, &subscription.token)?;
        identity::restore(source)?;
    }
    Ok(())
}

/// Drops the subscription's origins and state, and the schema `pgbraid` if nothing else uses it.
pub fn clear_target(target: &mut Db, name: &str) -> Result<()> {
    slot::retry_while_in_use(&Interrupt::default(), || origin::remove_all(target, name))?;
    target.transaction(|db| {
        state::remove(db, name)?;
        install::remove_if_unused(db)
    })
}
