//! Checks that the role can create and write the target's tables, and that they are empty for a copy.

use hashbrown::HashSet;
use pgbraid_core::Problem;
use pgbraid_core::protocol::Format;
use pgbraid_core::text::{TableName, ident, join, list};

use super::findings::{grouped, with_fix};
use super::mismatches::{Matched, Pair};
use super::{Account, Case, CheckedDb, Findings};
use crate::catalog::partitions::LeafDefinition;
use crate::catalog::privileges::{self, ColumnPrivileges, TablePrivileges};
use crate::catalog::published::PublishedRelation;

use crate::catalog::target;
use crate::pg::{Connections, Db, Result, Side};
use crate::schema::roles;
use crate::tablesync::matching::occupied_problem;

/// The privileges that the role lacks, and whether replication fails for certain, even if the table gets only inserts.
fn lacking(case: &Case<'_>, pair: &Pair<'_>, access: &TablePrivileges) -> (Vec<&'static str>, bool) {
    let (published, table) = (pair.published, &pair.table);
    let lacks = |may: fn(&ColumnPrivileges) -> bool| {
        let written = table.columns.iter().filter(|column| !column.generated);
        written.filter_map(|column| access.column(&column.name)).any(|column| !may(column))
    };
    let (select, insert) = (lacks(|column| column.may_select), lacks(|column| column.may_insert));
    let privileges = [
        ("SELECT", select),
        ("INSERT", insert),
        ("UPDATE", published.finds_rows && lacks(|column| column.may_update)),
        ("DELETE", published.finds_rows && !access.may_delete),
        ("TRUNCATE", !access.may_truncate),
    ];
    let is_copied = case.copies(published.relation.oid);
    // A binary copy reads the columns' types back.
    let is_certain = (insert && (is_copied || published.sends_inserts))
        || (select && is_copied && table.format == Format::Binary);
    (privileges.into_iter().filter_map(|(name, is_lacking)| is_lacking.then_some(name)).collect(), is_certain)
}

pub fn check_privileges(case: &Case<'_>, matched: &Matched<'_>, account: &Account, findings: &mut Findings) {
    let known = || matched.with_privileges();
    let those = |holds: fn(&TablePrivileges) -> bool| -> Vec<&TableName> {
        known().filter(|(_, access)| holds(access)).map(|(pair, _)| &pair.table.name).collect()
    };
    findings.refuse(account.lacks_on_schemas(Side::Target, "USAGE", &those(|access| !access.may_reach)));
    findings.refuse(account.lacks_bypass(Side::Target, &those(|access| access.has_row_security)));

    let lacks = known().map(|(pair, access)| (lacking(case, pair, access), &pair.table.name));
    let lacks = lacks.filter(|((privileges, _), _)| !privileges.is_empty());
    for ((privileges, is_certain), tables) in grouped(lacks) {
        let detail =
            if is_certain { "" } else { "Replication blocks at the first change that needs this privilege." };
        let problem = account.lacks_on_tables(Side::Target, &join(privileges), &tables);
        findings.add(is_certain, problem.detail(detail));
    }
}

/// Checks what `--copy-schema` needs to create these tables.
pub fn check_creation(
    case: &Case<'_>,
    tables: &[&PublishedRelation],
    leaves: &[LeafDefinition],
    target: &mut CheckedDb<'_>,
    findings: &mut Findings,
) -> Result<()> {
    if tables.is_empty() {
        return Ok(());
    }
    let (account, names) = (&target.account, || tables.iter().map(|table| &table.relation.name));
    let wanted: HashSet<&String> = names().map(|name| &name.schema).collect();
    let found = privileges::on_schemas(target.db, &wanted)?;
    if found.len() < wanted.len() && !account.may_create {
        let problem = Problem::new(format!(
            "--copy-schema has schemas to create, and role {} lacks CREATE on the target's database",
            ident(&account.role)
        ));
        findings.refuse(with_fix(problem, Side::Target, [account.grant_create()]));
    }
    let in_closed: Vec<&TableName> = names().filter(|name| found.get(&name.schema) == Some(&false)).collect();
    let problem = account.lacks_on_schemas(Side::Target, "USAGE, CREATE", &in_closed);
    findings.refuse(problem.map(|problem| problem.detail("--copy-schema has tables to create there.")));

    let with_triggers: HashSet<u32> =
        leaves.iter().filter(|leaf| leaf.has_triggers).map(|leaf| leaf.root).collect();
    let relations = tables.iter().map(|table| &table.relation);
    let affected: Vec<&TableName> =
        relations.filter(|table| with_triggers.contains(&table.oid)).map(|table| &table.name).collect();
    warn_of_triggers(case, &affected, target.db, findings)
}

/// `tables` are going to get foreign keys or triggers on the target.
pub fn warn_of_triggers(
    case: &Case<'_>,
    tables: &[&TableName],
    target: &mut Db,
    findings: &mut Findings,
) -> Result<()> {
    if !case.is_replica && !tables.is_empty() {
        let problem =
            Problem::new("pgbraid may not set session_replication_role on the target").detail(format!(
                "These tables will block once they have their foreign keys and triggers: {}.",
                list(tables)
            ));
        findings.warn(super::allowing_replica_role(problem, target, Side::Target)?);
    }
    Ok(())
}

/// Checks that `--copy-schema` can create the roles that `tables` need, and give the tables in `to_create` to their
/// owners.
pub fn check_roles(
    case: &Case<'_>,
    tables: &[u32],
    to_create: &[&PublishedRelation],
    both: &mut Connections<'_>,
    findings: &mut Findings,
) {
    let plan = match case.options.is_clone && case.is_new() {
        true => roles::plan_for_clone(both, tables).map(|(plan, _)| plan),
        false => roles::plan(both, tables),
    };
    let plan = findings.record_error(plan).unwrap_or_default();
    if !plan.created.is_empty() && !case.options.is_clone {
        findings.warn(
            Problem::new(format!("--copy-schema creates role {} on the target", roles::names(&plan)))
                .detail("Each new role gets the memberships that it has on the source, and is NOLOGIN with no password.")
                .hint("Before a cutover, set LOGIN and a password for each role that applications connect as."),
        );
    }
    if !case.options.trusts_owners {
        let oids: Vec<u32> = to_create.iter().map(|table| table.relation.oid).collect();
        findings.record_error(roles::require_owners(both, &oids));
    }
}

/// Skips the tables that the role cannot read, which have been reported already.
pub fn check_empty(matched: &Matched<'_>, target: &mut Db, findings: &mut Findings) -> Result<()> {
    let is_readable = |access: &TablePrivileges| {
        access.may_reach
            && !access.has_row_security
            && (access.columns.is_empty() || access.columns.iter().any(|column| column.may_select))
    };
    let mut tables: Vec<_> = matched.pairs.iter().map(|pair| &pair.table).collect();
    tables.retain(|table| matched.privileges.get(&table.oid).is_none_or(is_readable));
    let occupied = target::occupied(target, &tables)?;
    let names: Vec<TableName> =
        tables.iter().filter(|table| occupied.contains(&table.oid)).map(|table| table.name.clone()).collect();
    findings.refuse((!names.is_empty()).then(|| occupied_problem(&names)));
    Ok(())
}
