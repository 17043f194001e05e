//! Finds the rows that the statements of `group alter` have written, and makes sure that they are equal on all nodes.
//!
//! Each node runs the statements by itself, so a value such as `now()` or `random()` would make the nodes differ.

use std::collections::{BTreeMap, BTreeSet};
use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher};

use pgbraid_core::Problem;
use pgbraid_core::protocol::Format;
use pgbraid_core::text::{TableName, array, ident, join};
use serde::Deserialize;

use crate::catalog::{expand, publication};
use crate::pg::{Db, Kind, Result};
use crate::source::rows;

/// A published table, or one of its partitions, as the open transaction has left it.
#[derive(Deserialize)]
pub struct Leaf {
    root: u32,
    oid: u32,
    /// The table's name as SQL.
    name: String,
    /// A text that changes when the transaction writes or rewrites rows.
    version: String,
    /// The stored columns, in the order of their names.
    columns: Vec<String>,
    /// By the column's number, its name and the value that it has in older rows.
    missing: BTreeMap<i16, String>,
    has_pages: bool,
}

/// The leaves of the published tables by their OID, each with its table's name.
pub type Leaves = BTreeMap<u32, (TableName, Leaf)>;

pub fn leaves(db: &mut Db, publications: &[String]) -> Result<Leaves> {
    let names: BTreeMap<u32, TableName> =
        publication::tables(db, publications)?.into_iter().map(|table| (table.oid, table.name)).collect();
    let leaves: Vec<Leaf> = db.rows(&expand(include_str!("leaves.sql"), db), &[&array(names.keys())])?;
    Ok(leaves.into_iter().map(|leaf| (leaf.oid, (names[&leaf.root].clone(), leaf))).collect())
}

/// What the statements have done to one table on one node.
#[derive(Default)]
struct Effect {
    leaves: Vec<Leaf>,
    /// The names of the leaves that were written, emptied or created.
    written: BTreeSet<String>,
    /// Each new column of the other leaves, with the value that it has in their rows.
    added: BTreeSet<String>,
}

pub struct Effects(BTreeMap<TableName, Effect>);

/// For each table, a sum over its new values.
pub struct Sums(BTreeMap<TableName, u64>);

impl Effects {
    pub fn since(before: &Leaves, db: &mut Db, publications: &[String]) -> Result<Self> {
        let mut effects = BTreeMap::<TableName, Effect>::new();
        for (name, leaf) in leaves(db, publications)?.into_values() {
            let effect = effects.entry(name).or_default();
            match before
                .get(&leaf.oid)
                .filter(|(_, old)| (old.root, &old.version) == (leaf.root, &leaf.version))
            {
                Some((_, old)) => {
                    let added = leaf.missing.iter().filter(|(number, _)| !old.missing.contains_key(number));
                    effect.added.extend(added.map(|(_, value)| value.clone()));
                }
                None => drop(effect.written.insert(leaf.name.clone())),
            }
            effect.leaves.push(leaf);
        }
        Ok(Self(effects))
    }

    /// `all` has the effects on every node. A table whose nodes have not written the same leaves is read whole.
    pub fn sums(&self, db: &mut Db, all: &[Self]) -> Result<Sums> {
        let (mut sums, hasher) = (BTreeMap::new(), BuildHasherDefault::<DefaultHasher>::new());
        for (name, effect) in &self.0 {
            let everywhere = || all.iter().filter_map(|effects| effects.0.get(name));
            let is_whole = everywhere().any(|other| other.written != effect.written);
            let mut sum = 0_u64;
            let mut add = |bytes: &[u8]| sum = sum.wrapping_add(hasher.hash_one(bytes));
            if !is_whole && everywhere().flat_map(|other| &other.leaves).any(|leaf| leaf.has_pages) {
                effect.added.iter().for_each(|value| add(value.as_bytes()));
            }
            let is_read = |leaf: &&Leaf| leaf.has_pages && (is_whole || effect.written.contains(&leaf.name));
            for leaf in effect.leaves.iter().filter(is_read) {
                let columns = format!("{} ({})", leaf.name, join(leaf.columns.iter().map(|it| ident(it))));
                // COPY plans no query, so it runs no code of the table's owner.
                rows::read(db, &columns, Format::Text, &mut |rows| {
                    rows.split_inclusive(|&byte| byte == b'\n').for_each(&mut add);
                    Ok(())
                })?;
            }
            sums.insert(name.clone(), sum);
        }
        Ok(Sums(sums))
    }
}

impl Sums {
    /// `nodes` are the names of the two nodes.
    pub fn require_equal(&self, other: &Self, nodes: [&str; 2]) -> Result<()> {
        let mut names = self.0.keys().chain(other.0.keys());
        let Some(name) = names.find(|name| self.0.get(name) != other.0.get(name)) else { return Ok(()) };
        let [one, another] = nodes;
        let problem = Problem::new(format!("the rows of {name} would differ between node {one} and node {another}"))
            .detail("Possible causes: a default or an expression such as now() gives different values on each \
                 node, a statement depends on something")
            .detail("that differs between the nodes, or the rows differed before.")
            .hint("Add the column with a constant default or with no default. Then set the default that you want with SET DEFAULT.")
            .hint("Then fill the older rows with an ordinary UPDATE on one node, which reaches all nodes.");
        Err(Kind::Refused.because(problem))
    }
}
