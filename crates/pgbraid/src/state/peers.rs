//! What a link needs to know about the other nodes of its group, from `pgbraid.node` and the other links' progress.

use pgbraid_core::Lsn;
use pgbraid_core::apply::{DEPENDENCY_PREFIX, PeerKey, PeerProgress};
use serde::Deserialize;

use super::ownership;
use crate::pg::{Db, Result};

/// A link, as its target's node sees it. Adding a node ends every stream, so this holds for as long as one runs.
#[derive(Debug, Clone, Copy)]
pub enum Link {
    /// Only the source reads this node's writes, and only its writes arrive.
    InPair,
    /// A third node has to learn what the link has applied. The key names the source.
    AmongMore(PeerKey),
}

/// Call it after [`ownership::claim`].
pub fn link(target: &mut Db, peer: &str) -> Result<Link> {
    #[derive(Deserialize)]
    struct Node {
        is_pair: bool,
        key: Option<String>,
    }
    let sql = "SELECT readers <@ ARRAY[$1::text] AS is_pair, peer_keys ->> $1::text AS key FROM pgbraid.node";
    match target.row(sql, &[peer])?.ok_or_else(ownership::superseded)? {
        Node { is_pair: true, .. } => Ok(Link::InPair),
        Node { key, .. } => {
            key.as_deref().and_then(PeerKey::parse).map(Link::AmongMore).ok_or_else(ownership::superseded)
        }
    }
}

/// The node that `source` names by this key.
pub fn name(source: &mut Db, key: PeerKey) -> Result<Option<String>> {
    let sql = "SELECT key FROM pgbraid.node, jsonb_each_text(peer_keys) WHERE value = $1";
    Ok(source.column(sql, &[&key.to_string()])?.pop())
}

/// How far `target` has applied a node's writes. `None` if that node is not one of its peers.
pub fn progress(target: &mut Db, peer: &str) -> Result<Option<PeerProgress>> {
    let sql = "SELECT $1::text AS name, coalesce(
                   (SELECT lsn FROM pgbraid.subscription s JOIN pgbraid.progress ON subscription = s.name
                    WHERE peer = $1 AND lane = 'main'), (inherited ->> $1::text)::pg_lsn, '0/0') AS applied
               FROM pgbraid.node WHERE $1 = ANY (readers)";
    target.row(sql, &[peer])
}

/// Tells the node's readers that it has these peers' writes up to these LSNs. Call it in a session with no origin, in the
/// transaction that makes those writes visible.
pub fn announce<'a>(db: &mut Db, applied: impl IntoIterator<Item = (&'a String, &'a Lsn)>) -> Result<()> {
    let sql = "SELECT pg_logical_emit_message(true, $1, value || ' ' || $3)
               FROM pgbraid.node, jsonb_each_text(peer_keys) WHERE key = $2";
    applied
        .into_iter()
        .try_for_each(|(peer, lsn)| db.query(sql, &[DEPENDENCY_PREFIX, peer, &lsn.to_string()]).map(drop))
}
