//! The links into one node, which are the subscriptions that apply the other nodes' writes.

use std::collections::BTreeMap;

use pgbraid_core::Lsn;
use pgbraid_core::restart::SourceIdentity;

use super::Node;
use crate::check::origins;
use crate::options::Options;
use crate::pg::{Db, Kind, Result};
use crate::state::settings::Settings;
use crate::state::{self, SlotKind, Subscription, control};
use crate::subscription::create::blank;
use crate::subscription::requests;

/// The applied LSN of each link into the node, by the name of the link's source.
pub fn progress(db: &mut Db) -> Result<BTreeMap<String, Lsn>> {
    let sql = "SELECT coalesce(json_object_agg(peer, lsn), '{}') FROM pgbraid.subscription JOIN pgbraid.progress ON subscription = name
               WHERE peer IS NOT NULL AND lane = 'main' AND phase = 'following'";
    db.value(sql, &[])
}

/// Like [`progress`], with the peers whose writes the node has only through its copy, because it has no link from them yet.
pub(super) fn applied(db: &mut Db) -> Result<BTreeMap<String, Lsn>> {
    let inherited: BTreeMap<String, Lsn> = db.value("SELECT inherited FROM pgbraid.node", &[])?;
    Ok(inherited.into_iter().chain(progress(db)?).collect())
}

/// Moves the link from `peer` to `lsn`, unless it is further on, or notes that it is to start there. The node must have all that peer's writes before it.
pub(super) fn advance(db: &mut Db, peer: &str, lsn: Lsn) -> Result<()> {
    let sql = "WITH unlinked AS (
                   UPDATE pgbraid.node SET inherited = inherited || jsonb_build_object($1::text, $2::pg_lsn)
                   WHERE $1 = ANY (readers) AND NOT EXISTS (SELECT FROM pgbraid.subscription WHERE peer = $1)
                     AND coalesce((inherited ->> $1::text)::pg_lsn, '0/0') < $2)
               UPDATE pgbraid.progress SET lsn = $2, quiet_from = $2 FROM pgbraid.subscription
               WHERE name = subscription AND peer = $1 AND lane = 'main' AND lsn < $2";
    db.query(sql, &[peer, &lsn.to_string()]).map(drop)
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

/// Returns the node's links, or fails if one of them cannot take these settings.
pub fn check_settings(db: &mut Db, settings: &Settings) -> Result<Vec<Subscription>> {
    let (links, mut writers) = (all(db)?, None);
    for link in &links {
        writers = requests::check_writers(db, &link.name, settings)?;
    }
    if let Some(count) = writers
        && let Some(problem) = origins::shortfalls(db, count * links.len(), origins::NODE)?.pop()
    {
        return Err(Kind::Refused.because(problem));
    }
    Ok(links)
}
