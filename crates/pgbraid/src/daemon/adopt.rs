//! Starts a subscription from a slot that someone else made.

use hashbrown::HashMap;
use pgbraid_core::continuity::{Slot, SourceNow, check_slot};
use pgbraid_core::membership::Stage;
use pgbraid_core::{Lsn, Problem};

use crate::context::{Both, Context};
use crate::error::{Kind, Result};
use crate::source::publication;
use crate::target::state::{self, Lane, Phase};
use crate::target::{builtin, members};

/// A slot is adopted only if the user named it and asked for no copy.
pub fn require_choice(context: &Context, exists: bool) -> Result<()> {
    let (options, slot) = (&context.options, &context.subscription.slot);
    let wants_adoption = options.slot.is_some() && options.no_copy;
    let problem = match (exists, wants_adoption) {
        (true, false) => Problem::new(format!("the source already has a replication slot \"{slot}\", which this target knows nothing of"))
            .detail("It may serve another subscriber, or this target may be restored from before the subscription was made.")
            .hint("Choose another --name, or drop the slot if nothing needs it.")
            .hint(format!("To go on from where it is, pass --slot {slot} --no-copy and its --publication.")),
        (true, true) if options.publications.is_empty() => Problem::new(format!("adopting slot \"{slot}\" needs --publication"))
            .detail("A publication made now would not cover the changes that the slot holds.")
            .hint("Name the publications that the slot was read with."),
        (true, true) if options.copy_schema => Problem::new(format!("adopting slot \"{slot}\" does not go with --copy-schema"))
            .hint("The target must already hold the tables as they were at the slot's position."),
        (false, true) => Problem::new(format!("the source has no replication slot \"{slot}\" to adopt"))
            .detail("A new slot would start now, and skip all earlier changes.")
            .hint("Correct --slot. To start now with a new slot, leave --slot out: it takes the subscription's --name."),
        (true, true) | (false, false) => return Ok(()),
    };
    Err(Kind::Refused.because(problem))
}

pub fn adopt(context: &Context, both: &mut Both<'_>, slot: &Slot, now: &SourceNow) -> Result<()> {
    let subscription = &context.subscription;
    let refusal =
        |cause: String| Problem::new(format!("cannot adopt slot \"{}\": {cause}", subscription.slot));
    let builtin = builtin::find(both.target, &subscription.slot)?;
    if let Some(pid) = slot.active_pid {
        return Err(Kind::Refused
            .because(refusal(format!("process {pid} is reading it")).hint("Stop its client first.")));
    }
    let start = match (context.options.start_lsn, &builtin) {
        (Some(start), _) => start,
        (None, Some(builtin)) => builtin.applied(both.target)?.max(slot.confirmed).unwrap_or_default(),
        (None, None) => slot.confirmed.unwrap_or_default(),
    };
    check_slot(Some(slot), start).map_err(|gap| {
        Kind::Unmendable.because(
            refusal(gap.to_string()).detail(gap.cause()).hint("Start a new subscription, with a copy."),
        )
    })?;
    if start > now.wal_end {
        let problem = refusal(format!("{start} is past the end of the source's WAL, {}", now.wal_end));
        return Err(Kind::Refused.because(problem.hint("Correct --start-lsn or --source.")));
    }
    // A table that the built-in subscription never copied is left out here, and so joins with a copy.
    let synced: Option<HashMap<_, Option<Lsn>>> =
        builtin.map(|builtin| builtin.tables.into_iter().map(|table| (table.name, table.synced)).collect());
    let mut tables = publication::tables(both.source, &subscription.publications)?;
    tables.retain(|table| synced.as_ref().is_none_or(|synced| synced.contains_key(&table.name)));
    both.target.transaction(|db| {
        let name = &subscription.name;
        state::insert(db, subscription)?;
        state::open_lane(db, name, Lane::Main, start)?;
        members::admit(db, name, &tables, Stage::Ready, false)?;
        for table in &tables {
            if let Some(copied) =
                synced.as_ref().and_then(|synced| synced[&table.name]).filter(|&copied| copied > start)
            {
                members::advance(db, name, &[table.oid], Stage::Ready, copied)?;
            }
        }
        state::set_phase(db, name, Phase::Following)
    })?;
    tracing::info!("adopted slot \"{}\" with {} table(s) at {start}", subscription.slot, tables.len());
    Ok(())
}
