//! Starts a subscription from a slot that someone else made.

use hashbrown::HashMap;
use pgbraid_core::Lsn;
use pgbraid_core::membership::Stage;

use crate::check::Adoption;
use crate::context::{Both, Context};
use crate::error::Result;
use crate::source::publication;
use crate::target::members;
use crate::target::state::{self, Lane, Phase};

pub fn adopt(context: &Context, both: &mut Both<'_>, Adoption { start, builtin }: Adoption) -> Result<()> {
    let subscription = &context.subscription;
    // A table that the built-in subscription never copied is left out here, and so joins with a copy.
    let synced: Option<HashMap<_, Option<Lsn>>> =
        builtin.map(|builtin| builtin.tables.into_iter().map(|table| (table.name, table.synced)).collect());
    let mut tables = publication::tables(both.source, &subscription.publications)?;
    tables.retain(|table| synced.as_ref().is_none_or(|synced| synced.contains_key(&table.name)));
    both.target.transaction(|db| {
        let name = &subscription.name;
        state::insert(db, subscription)?;
        state::open_lane(db, name, Lane::Main, start)?;
        members::admit_copied(db, name, &tables, Lsn::default())?;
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
