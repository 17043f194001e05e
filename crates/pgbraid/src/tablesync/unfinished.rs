//! Lets the schema be finished while some tables still wait for their first copy.
//!
//! Under `--follow-schema` the stream's commands need the whole schema, and the rest of the copy needs those commands.

use hashbrown::HashSet;
use pgbraid_core::schema::Section;
use pgbraid_core::tablesync::{SubscriptionRel, SyncState};
use pgbraid_core::text::array;

use super::TableCopy;
use crate::ddl::empty_for_copy;
use crate::pg::{Connections, Db, Result};
use crate::schema::steps;
use crate::state::{ownership, rels};

/// Deletes the rows of the copies that were cut short.
pub fn undo_loads(copy: &TableCopy<'_>, target: &mut Db) -> Result<()> {
    if !copy.subscription.follows_schema {
        return Ok(());
    }
    ownership::terminate_copy_workers(target, copy.subscription)?;
    let rels = rels::load(target, copy.name())?;
    restart(copy, target, rels.iter().filter(|rel| !rel.loads.is_empty()))
}

/// Empties the copied tables that refer to a waiting one, if their foreign keys are still to be created.
pub fn allow_foreign_keys(
    copy: &TableCopy<'_>,
    both: &mut Connections<'_>,
    rels: &[SubscriptionRel],
) -> Result<()> {
    let waiting: Vec<u32> =
        rels.iter().filter(|rel| rel.stage != SyncState::Ready).map(|rel| rel.table.oid).collect();
    if waiting.is_empty()
        || steps::pending(both.target, copy.name())?.iter().all(|step| step.section != Section::ForeignKeys)
    {
        return Ok(());
    }
    // A partition takes the foreign keys of its parents, and those that refer to them.
    let sql = "WITH RECURSIVE referring(oid) AS (
                 SELECT unnest($1::oid[])
                 UNION
                 SELECT coalesce(below.relid, conrelid) FROM referring JOIN pg_constraint ON confrelid = referring.oid
                 LEFT JOIN LATERAL pg_partition_tree(conrelid) below ON true)
               SELECT oid::int8 FROM referring";
    let referring: HashSet<u32> = both.source.column(sql, &[&array(waiting)])?.into_iter().collect();
    // A key that the source has dropped since is not in its catalog, and its step then says so.
    let is_copied =
        |rel: &&SubscriptionRel| rel.stage == SyncState::Ready && referring.contains(&rel.table.oid);
    restart(copy, both.target, rels.iter().filter(is_copied))
}

fn restart<'a>(
    copy: &TableCopy<'_>,
    target: &mut Db,
    mut rels: impl Iterator<Item = &'a SubscriptionRel>,
) -> Result<()> {
    rels.try_for_each(|rel| {
        target.transaction(|db| {
            ownership::assert_owner(db, copy.subscription)?;
            empty_for_copy(db, copy.subscription, copy.policy, rel, false)
        })
    })
}
