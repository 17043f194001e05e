//! Takes a new table into the stream with no copy, while pgbraid is a synchronous standby.
//!
//! A copy needs a snapshot, which waits for the source's open transactions, and those wait for pgbraid. So commits to
//! the table could not be held until it is copied. Instead its changes are applied at once, and the drift monitor adds
//! its earlier rows.

use pgbraid_core::drift::SchemaChange;
use pgbraid_core::tablesync::{Published, SubscriptionRel};
use pgbraid_core::text::TableName;

use crate::catalog::{definition, target};
use crate::pg::{Db, Result};
use crate::state::{Phase, Subscription, rels, suspicions};

/// Whether the table can join in this way. The target has to have an empty table of its name.
pub fn is_possible(
    db: &mut Db,
    subscription: &Subscription,
    rels: &[SubscriptionRel],
    name: &TableName,
) -> Result<bool> {
    // Rows cannot be repaired under `--origin none`.
    if subscription.phase != Phase::Following || subscription.is_local_only {
        return Ok(false);
    }
    let is_free = |&(oid, _): &(u32, bool)| rels.iter().all(|rel| rel.target != Some(oid));
    let Some((oid, is_partitioned)) = definition::find(db, &[name])?[0].filter(is_free) else {
        return Ok(false);
    };
    Ok(!target::may_have_rows(db, oid, name, is_partitioned)?)
}

/// Call it in a transaction, while no stream is running.
pub fn admit(db: &mut Db, subscription: &Subscription, tables: &[Published]) -> Result<()> {
    if tables.is_empty() {
        return Ok(());
    }
    rels::admit_copied(db, &subscription.name, tables, subscription.progress.unwrap_or_default())?;
    let oids: Vec<u32> = tables.iter().map(|table| table.oid).collect();
    suspicions::add(db, &subscription.name, &oids, &SchemaChange::Joined)
}
