//! Decides how a node enters a group. Each node decides for itself, from what it can read of the others.
//!
//! Nodes that hold rows are *founders*. Their rows must be equal at the LSNs at which their slots start. An empty node
//! *joins*: it copies a member under one snapshot, together with that member's progress on each of its links.

use std::collections::BTreeMap;

use serde::Deserialize;

use crate::Lsn;

#[derive(Debug, Clone, Copy, PartialEq, Eq, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum NodeState {
    /// The node keeps its own rows, and has not yet compared them with those of the other founders.
    Founding,
    /// The node refuses writes, and has not yet finished its copy.
    Joining,
    /// The other nodes apply this node's writes.
    Member,
}

impl NodeState {
    /// The value in `pgbraid.node`.
    pub fn word(self) -> &'static str {
        match self {
            Self::Founding => "founding",
            Self::Joining => "joining",
            Self::Member => "member",
        }
    }
}

/// A digest of each table's rows, by the table's name.
pub type Contents = BTreeMap<String, String>;

/// The row of `pgbraid.node`.
#[derive(Debug, Clone, PartialEq, Eq, Deserialize)]
pub struct NodeRecord {
    pub group: String,
    pub name: String,
    pub standing: NodeState,
    pub publications: Vec<String>,
    /// The LSN from which the node's slots hold all its own writes, once the slots are created.
    pub born: Option<Lsn>,
    /// For a founder, its rows at that LSN.
    pub contents: Option<Contents>,
    /// For a node that has joined, the LSN of each other node up to which the copy holds that node's writes.
    pub inherited: BTreeMap<String, Lsn>,
    /// The nodes that this node has created a slot for.
    pub readers: Vec<String>,
}

impl NodeRecord {
    /// The LSN at which the link from `member` to this node starts.
    pub fn start_for(&self, member: &Self) -> Option<Lsn> {
        self.inherited.get(&member.name).copied().or(member.born)
    }
}

/// What a new node needs to know about itself and about each other node.
#[derive(Debug, Clone, Copy)]
pub struct NodeSummary<'a> {
    pub name: &'a str,
    /// `None` if the node is new.
    pub standing: Option<NodeState>,
    pub is_empty: bool,
}

/// Whether a new node founds the group or joins it. If all nodes are empty, the first by name is the only founder.
pub fn initial_state(own: NodeSummary<'_>, others: &[NodeSummary<'_>]) -> NodeState {
    let has_or_gets_rows = |other: &NodeSummary<'_>| match other.standing {
        Some(standing) => standing != NodeState::Joining,
        None => !other.is_empty || other.name < own.name,
    };
    if own.is_empty && others.iter().any(has_or_gets_rows) { NodeState::Joining } else { NodeState::Founding }
}

/// Why a founder cannot become a member.
#[derive(Debug, PartialEq, Eq)]
pub enum Objection<'a> {
    /// This node has not started, or has not stored the digests of its rows yet.
    Awaits(&'a str),
    /// This founder has other rows in these tables.
    Differs(&'a str, Vec<&'a str>),
}

/// The most serious objection to a founder that has stored its digests.
pub fn objection<'a>(
    own: &'a NodeRecord,
    others: &'a [(&'a str, Option<NodeRecord>)],
) -> Option<Objection<'a>> {
    let mut awaited = None;
    for &(name, ref other) in others {
        match other.as_ref().map(|other| (other.standing, &other.contents)) {
            None | Some((NodeState::Founding, None)) => awaited = Some(Objection::Awaits(name)),
            Some((_, Some(theirs))) => {
                let ours = own.contents.as_ref().expect("the founder has stored its digests");
                let tables = ours.keys().chain(theirs.keys().filter(|table| !ours.contains_key(*table)));
                let differs = |table: &&str| ours.get(*table) != theirs.get(*table);
                let differing: Vec<&str> = tables.map(String::as_str).filter(differs).collect();
                if !differing.is_empty() {
                    return Some(Objection::Differs(name, differing));
                }
            }
            Some((_, None)) => {}
        }
    }
    awaited
}

#[cfg(test)]
mod tests {
    use super::NodeState::{Founding, Joining, Member};
    use super::*;

    /// This holds in whichever order the nodes start, and whatever they have seen of each other.
    #[test]
    fn nodes_with_rows_found_the_group_or_else_exactly_one_does() {
        let orders = [[0, 1, 2], [0, 2, 1], [1, 0, 2], [1, 2, 0], [2, 0, 1], [2, 1, 0]];
        for (filled, order, is_seen) in
            (0..8).flat_map(|it| orders.map(|order| [(it, order, true), (it, order, false)])).flatten()
        {
            let mut nodes = [0, 1, 2].map(|at| NodeSummary {
                name: ["a", "b", "c"][at],
                standing: None,
                is_empty: filled >> at & 1 == 0,
            });
            let mut founders = 0;
            for at in order {
                let others: Vec<_> = nodes.into_iter().filter(|other| other.name != nodes[at].name).collect();
                let standing = initial_state(nodes[at], &others);
                founders |= usize::from(standing == Founding) << at;
                nodes[at].standing = is_seen.then_some(standing);
            }
            assert_eq!(founders, filled.max(1), "{order:?}");
        }
    }

    fn record(standing: NodeState, contents: Option<&[(&str, &str)]>) -> NodeRecord {
        let contents =
            contents.map(|all| all.iter().map(|&(table, digest)| (table.into(), digest.into())).collect());
        let (group, name, publications, born, inherited, readers) = Default::default();
        NodeRecord { group, name, standing, publications, born, contents, inherited, readers }
    }

    #[test]
    fn a_founder_waits_for_the_undecided_and_is_refused_by_one_that_differs() {
        let own = record(Founding, Some(&[("t", "1"), ("u", "2")]));
        let differing = record(Member, Some(&[("t", "1"), ("u", "3"), ("v", "0")]));
        let content = [("b", Some(own.clone())), ("c", Some(record(Joining, None)))];
        assert_eq!(objection(&own, &content), None);
        assert_eq!(objection(&own, &[("b", Some(record(Founding, None)))]), Some(Objection::Awaits("b")));
        let others = [("b", None), ("c", Some(differing))];
        assert_eq!(objection(&own, &others), Some(Objection::Differs("c", vec!["u", "v"])));
    }
}
