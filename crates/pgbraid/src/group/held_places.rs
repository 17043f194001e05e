//! Before a node is taken out, finds the rows that wait for a write of it which no other node has.
//!
//! To end a clash, a link passes over a write and holds the key's place for the source's later one: see `apply/clash.rs`.
//! If that never comes, the nodes keep different versions of the row, and only the user knows which is wanted.

use pgbraid_core::Problem;
use pgbraid_core::group::{Keyed, NO_NODE, Stamp};
use pgbraid_core::protocol::Tuple;
use pgbraid_core::text::{TableName, excerpt, join, list, literal};

use super::session::NodeSession;
use super::{Group, Node, transfer};
use crate::load;
use crate::pg::{Kind, Result};

pub fn require_settled<'a>(
    group: &Group,
    nodes: impl Iterator<Item = &'a Node>,
    trusts_owners: bool,
) -> Result<()> {
    let mut sessions: Vec<_> =
        nodes.map(|node| NodeSession::open(group, node, trusts_owners)).collect::<Result<_>>()?;
    let mut unsettled = Vec::new();
    for place in 0..sessions.len() {
        let condition = format!("s.node = {}", literal(NO_NODE));
        for name in transfer::tables_with_stamps(&mut sessions[place], &condition)? {
            let Ok(table) = sessions[place].tables[&name].bound.clone() else { continue };
            let Some(keyed) = Keyed::of(&table) else { continue };
            for held in sessions[place].db.rows::<Stamp>(&keyed.stamps(table.oid, &condition), &[])? {
                let versions = sessions.iter_mut().map(|session| version(session, &name, &held));
                let versions: Vec<Version> =
                    versions.collect::<Result<Vec<_>>>()?.into_iter().flatten().collect();
                if !versions.iter().any(|it| it.is_later)
                    && versions.windows(2).any(|it| it[0].row != it[1].row)
                {
                    unsettled.push(format!(
                        "({})=({}) of {name}",
                        join(keyed.names()),
                        excerpt(&join(&held.key))
                    ));
                }
            }
        }
    }
    unsettled.sort();
    unsettled.dedup();
    if unsettled.is_empty() {
        return Ok(());
    }
    let problem = Problem::new(format!("the nodes that stay have different versions of these rows: {}", list(unsettled)))
        .detail("Each row had a conflict on a unique value, and only the node that leaves has the row's last write. No node was changed.")
        .hint("Write each row once more, on a node that has the row. To keep that node's version, UPDATE \
             the row; no value has to change.")
        .hint("To remove the row, DELETE it. Then run this command again.");
    Err(Kind::Refused.because(problem))
}

/// What one node has under a held key.
struct Version {
    row: Option<Tuple>,
    /// Whether it is the awaited write or a later one, which is going to reach every node.
    is_later: bool,
}

/// `None` if the table is not in the group on this node.
fn version(session: &mut NodeSession<'_>, name: &TableName, held: &Stamp) -> Result<Option<Version>> {
    let Some(Ok(table)) = session.tables.get(name).map(|it| &it.bound) else { return Ok(None) };
    let Some(keyed) = Keyed::of(table) else { return Ok(None) };
    let stamp: Option<Stamp> = session.db.row(&keyed.stamps(table.oid, &keyed.has_key(&held.key)), &[])?;
    let row = session.db.transaction(|db| {
        load::guarded(db, table, |db| {
            transfer::read_rows(db, table, &table.access, std::slice::from_ref(held))
        })
    })?;
    let is_later = stamp.is_some_and(|stamp| stamp.node != NO_NODE && stamp.time >= held.time);
    Ok(Some(Version { row: row.into_iter().flatten().next(), is_later }))
}
