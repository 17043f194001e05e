//! Checks that the role can publish and read the source's tables, and that the tables have a replica identity.
//!
//! The copy reads each partition by its own name, and skips those that have no pages. So a table that cannot be read is
//! an error only if there is something to copy from it.

use hashbrown::{HashMap, HashSet};
use pgbraid_core::Problem;
use pgbraid_core::protocol::Identity;
use pgbraid_core::text::{TableName, ident, list};

use super::findings::{with_full_identity, with_statements};
use super::{Case, CheckedDb, Chosen, Findings};
use crate::catalog::partitions::{self, LeafDefinition};
use crate::catalog::privileges::{self, TablePrivileges};
use crate::catalog::published::PublishedRelation;
use crate::pg::{Result, Side};

fn names<'a>(leaves: &[&'a LeafDefinition]) -> Vec<&'a TableName> {
    leaves.iter().map(|leaf| &leaf.name).collect()
}

pub fn check(
    case: &Case<'_>,
    chosen: &Chosen,
    relations: &[PublishedRelation],
    source: &mut CheckedDb<'_>,
    findings: &mut Findings,
) -> Result<Vec<LeafDefinition>> {
    let roots: HashMap<u32, &PublishedRelation> = relations.iter().map(|it| (it.relation.oid, it)).collect();
    let leaves = partitions::leaf_definitions(source.db, roots.keys().copied())?;
    // A table that is dropped meanwhile has no entry, and counts as readable.
    let privileges = privileges::on_tables(source.db, leaves.iter().map(|leaf| leaf.oid))?;
    let added: HashSet<u32> = chosen.additions.iter().map(|table| table.oid).collect();
    let those = |holds: &dyn Fn(&LeafDefinition) -> bool| {
        leaves.iter().filter(|leaf| holds(leaf)).collect::<Vec<_>>()
    };
    let with_privileges =
        |holds: fn(&TablePrivileges) -> bool| those(&|leaf| privileges.get(&leaf.oid).is_some_and(holds));

    // Reading a table's size locks it, so that is done only for the tables that the role cannot fully read.
    let restricted = with_privileges(|it| {
        !it.may_reach || it.has_row_security || it.columns.iter().any(|it| !it.may_select)
    });
    let with_pages = partitions::with_pages(source.db, restricted.iter().map(|leaf| leaf.oid))?;
    let fails_copy = |leaves: &[&LeafDefinition]| {
        leaves.iter().any(|leaf| with_pages.contains(&leaf.oid) && case.copies(leaf.root))
    };
    // A subscription that exists goes on without a table that it cannot publish.
    let fails_creation = |leaves: &[&LeafDefinition]| {
        case.existing().is_none() && leaves.iter().any(|leaf| added.contains(&leaf.oid))
    };
    let account = &source.account;

    let unowned =
        those(&|leaf| !leaf.is_owned && added.contains(&leaf.oid) && !case.options.follows_schema());
    if !unowned.is_empty() {
        let (role, tables) = (ident(&account.role), names(&unowned));
        let statements = super::ownership_statements(source.db, &tables)?;
        let problem = Problem::new(format!(
            "role {role} must own the tables that it publishes: {}",
            list(tables)
        ))
        .hint("Have their owner make a publication and pass it as --publication. Or run this on the source:");
        findings.add(fails_creation(&unowned), with_statements(problem, statements));
    }
    let unreachable = with_privileges(|it| !it.may_reach);
    findings.add(
        fails_copy(&unreachable) || fails_creation(&unreachable),
        account.lacks_on_schemas(Side::Source, "USAGE", &names(&unreachable)),
    );
    let secured = with_privileges(|it| it.has_row_security);
    findings.add(fails_copy(&secured), account.lacks_bypass(Side::Source, &names(&secured)));

    let unreadable = those(&|leaf| {
        let sent = &roots[&leaf.root].relation.columns;
        let mut columns = privileges.get(&leaf.oid).into_iter().flat_map(|table| &table.columns);
        columns.any(|column| !column.may_select && sent.iter().any(|it| it.name == column.name))
    });
    if !unreadable.is_empty() {
        let problem = account
            .lacks_on_tables(Side::Source, "SELECT", &names(&unreadable))
            .detail("pgbraid needs this privilege whenever it copies or resyncs these tables.");
        findings.add(fails_copy(&unreadable), problem);
    }

    let keyless = names(&those(&|leaf| {
        !leaf.has_identity && roots[&leaf.root].finds_rows && !added.contains(&leaf.oid)
    }));
    // This is only a warning: the tables are published already, and inserts do replicate.
    if !keyless.is_empty() {
        let problem =
            Problem::new(format!("these published tables have no replica identity: {}", list(&keyless)))
                .detail("The source refuses the application's UPDATEs and DELETEs on them.")
                .hint("Give each a primary key, publish only its inserts, or run this on the source:");
        findings.warn(with_full_identity(problem, &keyless));
    }
    let keyed_partitions = those(&|leaf| leaf.has_identity && leaf.root != leaf.oid);
    let parents: HashSet<u32> = keyed_partitions.iter().map(|leaf| leaf.root).collect();
    findings.warn(roots_without_identity(relations.iter().filter(|it| parents.contains(&it.relation.oid))));
    Ok(leaves)
}

/// The source allows updates on a partition that has a replica identity, but sends them with the root's identity.
fn roots_without_identity<'a>(roots: impl Iterator<Item = &'a PublishedRelation>) -> Option<Problem> {
    let is_keyless = |published: &&PublishedRelation| {
        let has_key = published.relation.columns.iter().any(|column| column.key);
        published.finds_rows && published.relation.identity == Identity::Key && !has_key
    };
    let roots: Vec<&TableName> = roots.filter(is_keyless).map(|published| &published.relation.name).collect();
    (!roots.is_empty()).then(|| {
        Problem::new(format!("only the partitions of these tables have a replica identity: {}", list(roots)))
            .detail(
                "Their changes are published as changes of the root table, so an UPDATE or DELETE would not identify its row.",
            )
            .hint("Give each root table a primary key, or set the root table and all its partitions to REPLICA IDENTITY FULL.")
    })
}
