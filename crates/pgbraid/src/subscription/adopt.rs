//! Starts a subscription from an existing slot, such as that of a built-in subscription.

use hashbrown::HashMap;
use pgbraid_core::Lsn;
use pgbraid_core::tablesync::SyncState;

use crate::catalog::publication;
use crate::check::Adoption;
use crate::drift::Baseline;
use crate::pg::{Connections, Result};
use crate::state::{self, Phase, SlotKind, Subscription, rels};

pub fn adopt(subscription: &Subscription, both: &mut Connections<'_>, adoption: Adoption) -> Result<()> {
    let Adoption { start, builtin } = adoption;
    // A table that the built-in subscription never copied is left out here, so that the tablesync copies it later.
    let synced: Option<HashMap<_, Option<Lsn>>> =
        builtin.map(|builtin| builtin.tables.into_iter().map(|table| (table.name, table.synced)).collect());
    let mut tables = publication::tables(both.source, &subscription.publications)?;
    tables.retain(|table| synced.as_ref().is_none_or(|synced| synced.contains_key(&table.name)));
    let baseline = Baseline::read(both.source, subscription, &tables)?;
    both.target.transaction(|db| {
        let name = &subscription.name;
        state::insert(db, subscription)?;
        state::insert_progress(db, name, SlotKind::Apply, start)?;
        rels::admit_copied(db, name, &tables, Lsn::default())?;
        for table in &tables {
            if let Some(copied) = synced.as_ref().and_then(|synced| synced[&table.name])
                && copied > start
            {
                rels::advance(db, name, &[table.oid], SyncState::Ready, copied)?;
            }
        }
        baseline.store(db, name)?;
        state::set_phase(db, name, Phase::Following)
    })?;
    tracing::info!("adopted slot \"{}\" with {} table(s) at {start}", subscription.slot, tables.len());
    Ok(())
}
