//! The subscriptions that link other nodes to this one.

use std::collections::BTreeMap;

use pgbraid_core::Lsn;
use pgbraid_core::restart::SourceIdentity;
use pgbraid_pq::Interrupt;

use super::{GroupOptions, Node};
use crate::pg::{Db, Result};
use crate::source::server;
use crate::state::settings::Settings;
use crate::state::{self, Phase, SlotKind, Subscription, control};
use crate::subscription::create::blank;

/// How far each link into the node has come, by the name of its source.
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

/// Records a link with no tables, which starts at a position. Call it in a transaction.
///
/// It takes over what `group set` has stored for the links into its source.
pub(super) fn insert(
    mesh: &GroupOptions,
    (from, source): (&Node, &mut Db),
    (to, target): (&Node, &mut Db),
    (identity, start): (SourceIdentity, Lsn),
) -> Result<()> {
    let link = Subscription {
        peer: Some(from.name.clone()),
        is_local_only: true,
        ..blank(&mesh.options(from, to), identity)
    };
    let settings: Settings = all(source)?.into_iter().flat_map(|other| other.settings).collect();
    state::insert(target, &link)?;
    control::set(target, &link.name, &settings)?;
    state::insert_progress(target, &link.name, SlotKind::Apply, start)
}

/// Records a link that follows at once. Its daemon finds the tables.
pub(super) fn create(
    mesh: &GroupOptions,
    from: (&Node, &mut Db),
    (to, target): (&Node, &mut Db),
    start: Lsn,
    interrupt: &Interrupt,
) -> Result<()> {
    let options = mesh.options(from.0, to);
    let replication = &mut options.source.connect_for_replication("pgbraid group", interrupt)?;
    let identity = server::identify(replication)?.identity;
    target.transaction(|db| {
        insert(mesh, from, (to, db), (identity, start))?;
        state::set_phase(db, &options.name, Phase::Following)
    })
}
