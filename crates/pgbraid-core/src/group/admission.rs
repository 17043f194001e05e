//! How a node comes into a group. Each decides for itself, from what it can read of the others.
//!
//! A node is *born* at the position from which its slots hold its writes. Nodes that hold rows
//! *found* the group, and must be equal at their births. Empty ones *join* by copying a member at one
//! snapshot, together with how far that member has come with every other node.

use std::collections::BTreeMap;

use serde::Deserialize;

use crate::Lsn;

/// How far a node has come.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Standing {
    /// It keeps its own rows, and has yet to compare them with the other founders'.
    Founding,
    /// It takes no writes, and has yet to finish its copy.
    Joining,
    /// The others read its writes.
    Member,
}

impl Standing {
    /// The word for it in the state.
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

/// What a node's own database says of it.
#[derive(Debug, Clone, PartialEq, Eq, Deserialize)]
pub struct Record {
    /// The group's name.
    pub group: String,
    /// The node's name.
    pub name: String,
    /// How far it has come.
    pub standing: Standing,
    /// The publications that hold the group's tables.
    pub publications: Vec<String>,
    /// Its slots hold every write of its own from here on.
    pub born: Option<Lsn>,
    /// A founder's rows at its birth.
    pub contents: Option<Contents>,
    /// For a node that has joined, how far its copy has each other node's writes.
    pub inherited: BTreeMap<String, Lsn>,
    /// The nodes that it has made a slot for.
    pub readers: Vec<String>,
}

impl Record {
    /// Where its link from a member starts.
    pub fn start_for(&self, member: &Self) -> Option<Lsn> {
        self.inherited.get(&member.name).copied().or(member.born)
    }
}

/// A node, as one that is new sees it.
#[derive(Debug, Clone, Copy)]
pub struct Sight<'a> {
    /// Its name.
    pub name: &'a str,
    /// How far it has come, unless it is new too.
    pub standing: Option<Standing>,
    /// Whether its tables have no rows.
    pub is_empty: bool,
}

/// How a new node starts. If all are empty, the first by name founds the group alone.
pub fn first_standing(own: Sight<'_>, others: &[Sight<'_>]) -> Standing {
    let has_or_gets_rows = |other: &Sight<'_>| match other.standing {
        Some(standing) => standing != Standing::Joining,
        None => !other.is_empty || other.name < own.name,
    };
    if own.is_empty && others.iter().any(has_or_gets_rows) { Standing::Joining } else { Standing::Founding }
}

/// What keeps a founder from being a member.
#[derive(Debug, PartialEq, Eq)]
pub enum Objection<'a> {
    /// This node has not started, or has not described its rows yet.
    Awaits(&'a str),
    /// This founder has other rows in these tables.
    Differs(&'a str, Vec<&'a str>),
}

/// The gravest objection to a founder that is born.
pub fn objection<'a>(own: &'a Record, others: &'a [(&'a str, Option<Record>)]) -> Option<Objection<'a>> {
    let mut awaited = None;
    for &(name, ref other) in others {
        match other.as_ref().map(|other| (other.standing, &other.contents)) {
            None | Some((Standing::Founding, None)) => awaited = Some(Objection::Awaits(name)),
            Some((_, Some(theirs))) => {
                let ours = own.contents.as_ref().expect("a founder is born with its contents");
                let tables = ours.keys().chain(theirs.keys().filter(|table| !ours.contains_key(*table)));
                let differing: Vec<&str> = tables
                    .filter(|table| ours.get(*table) != theirs.get(*table))
                    .map(String::as_str)
                    .collect();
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
    use super::Standing::{Founding, Joining, Member};
    use super::*;

    /// Whichever order the nodes start in, and whatever they have seen of each other.
    #[test]
    fn nodes_with_rows_found_the_group_or_else_exactly_one_does() {
        let orders = [[0, 1, 2], [0, 2, 1], [1, 0, 2], [1, 2, 0], [2, 0, 1], [2, 1, 0]];
        for (filled, order, is_seen) in
            (0..8).flat_map(|it| orders.map(|order| [(it, order, true), (it, order, false)])).flatten()
        {
            let mut nodes = [0, 1, 2].map(|at| Sight {
                name: ["a", "b", "c"][at],
                standing: None,
                is_empty: filled >> at & 1 == 0,
            });
            let mut founders = 0;
            for at in order {
                let others: Vec<_> = nodes.into_iter().filter(|other| other.name != nodes[at].name).collect();
                let standing = first_standing(nodes[at], &others);
                founders |= usize::from(standing == Founding) << at;
                nodes[at].standing = is_seen.then_some(standing);
            }
            assert_eq!(founders, filled.max(1), "{order:?}");
        }
    }

    fn record(standing: Standing, contents: Option<&[(&str, &str)]>) -> Record {
        let contents =
            contents.map(|all| all.iter().map(|&(table, digest)| (table.into(), digest.into())).collect());
        let (group, name, publications, born, inherited, readers) = Default::default();
        Record { group, name, standing, publications, born, contents, inherited, readers }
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
