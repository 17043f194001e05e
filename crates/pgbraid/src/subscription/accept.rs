//! `pgbraid accept`: records that some tables are meant to differ from the source's.

use pgbraid_core::drift::{SchemaChange, Suspicion};
use pgbraid_core::text::{Pattern, TableName};

use super::resync::matching_names;
use crate::catalog::places;
use crate::pg::{Connections, Result};
use crate::state::{self, rels, suspicions};

/// Accepts the differences of the matching tables of either side, or takes that back. Returns their names.
pub fn set(
    both: &mut Connections<'_>,
    name: &str,
    patterns: &[Pattern],
    is_accepted: bool,
) -> Result<Vec<TableName>> {
    state::require(both.target, name)?.require_not_group_link("accept differences in")?;
    let places = places::all(both.source)?.into_iter().chain(places::all(both.target)?);
    let mut names: Vec<TableName> = places.map(|place| place.name).collect();
    names.sort();
    names.dedup();
    let chosen: Vec<TableName> =
        matching_names(&names, |name| name, patterns, "of either side")?.into_iter().cloned().collect();
    let subscribed =
        rels::load(both.target, name)?.into_iter().filter(|rel| chosen.contains(&rel.table.name));
    let oids: Vec<u32> = subscribed.map(|rel| rel.table.oid).collect();
    both.target.transaction(|db| {
        state::set_accepted(db, name, &chosen, is_accepted)?;
        suspicions::update(db, name, &oids, |_, known| {
            let (known, changes) = match is_accepted {
                true => (known?, Vec::new()),
                false => (known.unwrap_or_default(), vec![SchemaChange::NoLongerAccepted]),
            };
            Some(Suspicion { is_accepted, ..known.with(Vec::new(), changes) })
        })
    })?;
    Ok(chosen)
}
