//! Whether the role can publish and read the source's tables, and whether their rows can be identified.
//!
//! The copy reads each partition by its own name, and passes over those that have no pages. So a
//! table that cannot be read is an error only if there is something to copy from it.

use hashbrown::{HashMap, HashSet};
use pgbraid_core::Problem;
use pgbraid_core::protocol::Identity;
use pgbraid_core::text::{TableName, array, ident, list};
use serde::Deserialize;

use super::findings::with_statements;
use super::peer::Account;
use super::{Case, Chosen, Findings, Peer};
use crate::catalog::published::Layout;
use crate::pg::{Result, Side};

/// A table or partition that holds rows.
#[derive(Deserialize)]
pub struct Leaf {
    /// The published table that it belongs to.
    pub root: u32,
    oid: u32,
    name: TableName,
    /// Whether the role has USAGE on its schema.
    may_reach: bool,
    hidden_columns: Vec<String>,
    has_row_security: bool,
    is_owned: bool,
    pub has_triggers: bool,
    has_identity: bool,
    /// Whether it has pages, of which the role cannot read everything.
    withholds_rows: bool,
}

fn names<'a>(leaves: &[&'a Leaf]) -> Vec<&'a TableName> {
    leaves.iter().map(|leaf| &leaf.name).collect()
}

pub fn check(
    case: &Case<'_>,
    chosen: &Chosen,
    layouts: &[Layout],
    source: &mut Peer<'_>,
    findings: &mut Findings,
) -> Result<Vec<Leaf>> {
    let layout_of: HashMap<u32, &Layout> =
        layouts.iter().map(|layout| (layout.relation.oid, layout)).collect();
    let leaves: Vec<Leaf> = source.db.rows(include_str!("source_tables.sql"), &[&array(layout_of.keys())])?;
    let added: HashSet<u32> = chosen.additions.iter().map(|table| table.oid).collect();
    let those = |holds: &dyn Fn(&Leaf) -> bool| leaves.iter().filter(|leaf| holds(leaf)).collect::<Vec<_>>();
    let fails_copy =
        |leaves: &[&Leaf]| leaves.iter().any(|leaf| leaf.withholds_rows && case.copies(leaf.root));
    // A subscription that exists goes on without a table that it cannot publish.
    let fails_creation =
        |leaves: &[&Leaf]| case.existing().is_none() && leaves.iter().any(|leaf| added.contains(&leaf.oid));
    let account = &source.account;

    let unowned = those(&|leaf| !leaf.is_owned && added.contains(&leaf.oid));
    let statements = super::ownership_statements(source.db, &names(&unowned))?;
    findings.add(fails_creation(&unowned), not_the_owner(account, &names(&unowned), statements));
    let unreachable = those(&|leaf| !leaf.may_reach);
    findings.add(
        fails_copy(&unreachable) || fails_creation(&unreachable),
        account.lacks_on_schemas(Side::Source, "USAGE", &names(&unreachable)),
    );
    let secured = those(&|leaf| leaf.has_row_security);
    findings.add(fails_copy(&secured), account.lacks_bypass(Side::Source, &names(&secured)));

    let sent = |leaf: &Leaf| layout_of[&leaf.root].relation.columns.iter().map(|column| &column.name);
    let unreadable = those(&|leaf| sent(leaf).any(|column| leaf.hidden_columns.contains(column)));
    if !unreadable.is_empty() {
        let problem = account
            .lacks_on_tables(Side::Source, "SELECT", &names(&unreadable))
            .detail("Every copy or resync of their rows needs it.");
        findings.add(fails_copy(&unreadable), problem);
    }

    let keyless =
        those(&|leaf| !leaf.has_identity && layout_of[&leaf.root].finds_rows && !added.contains(&leaf.oid));
    findings.warn(published_without_identity(&names(&keyless)));
    let with_keyed_partition = those(&|leaf| leaf.has_identity && leaf.root != leaf.oid);
    let roots: HashSet<u32> = with_keyed_partition.iter().map(|leaf| leaf.root).collect();
    findings
        .warn(roots_without_identity(layouts.iter().filter(|layout| roots.contains(&layout.relation.oid))));
    Ok(leaves)
}

fn not_the_owner(account: &Account, tables: &[&TableName], statements: Vec<String>) -> Option<Problem> {
    let role = ident(&account.role);
    (!tables.is_empty()).then(|| {
        with_statements(
            Problem::new(format!("role {role} must own the tables that it publishes: {}", list(tables)))
                .hint("Have their owner make a publication and pass it as --publication. Or run this on the source:"),
            statements,
        )
    })
}

/// It is no error, since the harm is done already and inserts replicate.
fn published_without_identity(tables: &[&TableName]) -> Option<Problem> {
    (!tables.is_empty()).then(|| {
        with_statements(
            Problem::new(format!("these published tables have no replica identity: {}", list(tables)))
                .detail("The source refuses the application's UPDATEs and DELETEs on them.")
                .hint("Give each a primary key, publish only its inserts, or run this on the source:"),
            tables.iter().map(|table| format!("ALTER TABLE {table} REPLICA IDENTITY FULL;")),
        )
    })
}

/// The source lets a partition with an identity be updated, and then describes the row by its root's.
fn roots_without_identity<'a>(roots: impl Iterator<Item = &'a Layout>) -> Option<Problem> {
    let is_keyless = |layout: &&Layout| {
        let relation = &layout.relation;
        layout.finds_rows
            && relation.identity == Identity::Key
            && !relation.columns.iter().any(|column| column.key)
    };
    let roots: Vec<&TableName> = roots.filter(is_keyless).map(|layout| &layout.relation.name).collect();
    (!roots.is_empty()).then(|| {
        Problem::new(format!("only the partitions of these tables have a replica identity: {}", list(roots)))
            .detail(
                "They are published as their root, so an UPDATE or DELETE would not say which row it means.",
            )
            .hint("Give each root a primary key, or set it and all its partitions to REPLICA IDENTITY FULL.")
    })
}
