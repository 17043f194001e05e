//! Finds the rows that the statements of `group alter` have written, and makes sure that they are equal on all nodes.
//!
//! Each node runs the statements by itself, so a value such as `now()` or `random()` would make the nodes differ.

use std::collections::BTreeMap;
use std::hash::BuildHasher;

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

/// For each table that has been written, a sum over its new values.
#[derive(Default, PartialEq, Eq)]
pub struct Effects(BTreeMap<TableName, u64>);

impl Effects {
    pub fn since(before: &Leaves, db: &mut Db, publications: &[String]) -> Result<Self> {
        let (mut effects, hasher) =
            (Self::default(), std::hash::BuildHasherDefault::<std::hash::DefaultHasher>::new());
        for (name, leaf) in leaves(db, publications)?.into_values().filter(|(_, leaf)| leaf.has_pages) {
            let mut add = |bytes: &[u8]| {
                let sum = effects.0.entry(name.clone()).or_default();
                *sum = sum.wrapping_add(hasher.hash_one(bytes));
            };
            match before
                .get(&leaf.oid)
                .filter(|(_, old)| (old.root, &old.version) == (leaf.root, &leaf.version))
            {
                Some((_, old)) => {
                    let added = leaf.missing.iter().filter(|(number, _)| !old.missing.contains_key(number));
                    added.for_each(|(_, value)| add(value.as_bytes()))
                }
                // COPY plans no query, so it runs no code of the table's owner.
                None => {
                    let columns =
                        format!("{} ({})", leaf.name, join(leaf.columns.iter().map(|it| ident(it))));
                    rows::read(db, &columns, Format::Text, &mut |rows| {
                        rows.split_inclusive(|&byte| byte == b'\n').for_each(&mut add);
                        Ok(())
                    })?
                }
            }
        }
        Ok(effects)
    }

    /// `nodes` are the names of the two nodes.
    pub fn require_equal(&self, other: &Self, nodes: [&str; 2]) -> Result<()> {
        let mut names = self.0.keys().chain(other.0.keys());
        let Some(name) = names.find(|name| self.0.get(name) != other.0.get(name)) else { return Ok(()) };
        let [one, another] = nodes;
        let problem = Problem::new(format!("the rows of {name} would differ between node {one} and node {another}"))
            .detail("A default or an expression such as now() gives each node other values, or the rows differed before.")
            .hint("Add the column with a constant default or none, and give it the other default with SET DEFAULT.")
            .hint("Then fill the older rows with an ordinary UPDATE on one node, which reaches all nodes.");
        Err(Kind::Refused.because(problem))
    }
}
