//! The links into one node, which are the subscriptions that apply the other nodes' writes.

use std::collections::BTreeMap;

use pgbraid_core::Lsn;
use pgbraid_core::restart::SourceIdentity;
use pgbraid_pq::Interrupt;

use super::Node;
use crate::check::origins;
use crate::options::Options;
use crate::pg::{Db, Kind, Result};
use crate::source::server;
use crate::state::settings::{Setting, Settings};
use crate::state::{self, Phase, SlotKind, Subscription, control};
use crate::subscription::create::blank;
use crate::subscription::requests;

/// The applied LSN of each link into the node, by the name of the link's source.
pub fn progress(db: &mut Db) -> Result<BTreeMap<String, Lsn>> {
    let sql = "SELECT coalesce(json_object_agg(peer, lsn), '{}') FROM pgbraid.subscription JOIN pgbraid.progress ON subscription = name
               WHERE peer IS NOT NULL AND lane = 'main' AND phase = 'following'";
    db.value(sql, &[])
}

pub fn all(db: &mut Db) -> Result<Vec<Subscription>> {
    let names: Vec<String> =
        db.column("SELECT name FROM pgbraid.subscription WHERE peer IS NOT NULL ORDER BY 1", &[])?;
    names.iter().map(|name| state::require(db, name)).collect()
}

/// Stores a link that has no tables yet and starts at `start`. Call it in a transaction on `target`.
///
/// The link inherits the settings that `group set` has stored for the links into its source.
pub(super) fn insert(
    options: &Options,
    from: &Node,
    source: &mut Db,
    target: &mut Db,
    identity: SourceIdentity,
    start: Lsn,
) -> Result<()> {
    let link =
        Subscription { peer: Some(from.name.clone()), is_local_only: true, ..blank(options, identity) };
    let settings: Settings = all(source)?.into_iter().flat_map(|other| other.settings).collect();
    state::insert(target, &link)?;
    control::set(target, &link.name, &settings)?;
    state::insert_progress(target, &link.name, SlotKind::Apply, start)
}

/// Stores a link that needs no copy. Its daemon adds the tables.
pub(super) fn create(
    options: &Options,
    from: &Node,
    source: &mut Db,
    target: &mut Db,
    start: Lsn,
    interrupt: &Interrupt,
) -> Result<()> {
    let replication = &mut options.source.connect_for_replication("pgbraid group", interrupt)?;
    let identity = server::identify(replication)?.identity;
    target.transaction(|db| {
        insert(options, from, source, db, identity, start)?;
        state::set_phase(db, &options.name, Phase::Following)
    })
}

/// Returns the node's links, or fails if one of them cannot take these settings.
pub fn check_settings(db: &mut Db, settings: &Settings) -> Result<Vec<Subscription>> {
    let links = all(db)?;
    links.iter().try_for_each(|link| requests::check_settings(db, &link.name, settings))?;
    if let Some(Ok(Setting::Writers(count))) =
        settings.get("writers").map(|count| Setting::parse("writers", count))
        && let Some(problem) = origins::shortfalls(db, count * links.len())?.pop()
    {
        return Err(Kind::Refused.because(problem));
    }
    Ok(links)
}
