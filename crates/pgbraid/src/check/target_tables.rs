//! Whether the role can create and write the target's tables, and whether they are empty for a copy.

use hashbrown::HashSet;
use pgbraid_core::Problem;
use pgbraid_core::protocol::Format;
use pgbraid_core::text::{TableName, array, ident, join, list};
use serde::Deserialize;

use super::access::{Access, Accesses, Column};
use super::findings::{grouped, with_fix};
use super::fit::Pair;
use super::peer::Account;
use super::source_tables::Leaf;
use super::{Case, Findings, Peer};
use crate::catalog::published::Layout;
use crate::catalog::target;
use crate::pg::{Db, Result, Side};
use crate::tablesync::matching::occupied_problem;

/// The privileges that the role lacks, and whether that matters to a table that only ever gains rows.
fn lacking(pair: &Pair<'_>, access: &Access, is_copied: bool) -> (Vec<&'static str>, bool) {
    let (layout, table) = (pair.layout, &pair.table);
    let lacks = |may: fn(&Column) -> bool| {
        let written = table.columns.iter().filter(|column| !column.generated);
        written.filter_map(|column| access.column(&column.name)).any(|column| !may(column))
    };
    let (select, insert) = (lacks(|column| column.may_select), lacks(|column| column.may_insert));
    let privileges = [
        ("SELECT", select),
        ("INSERT", insert),
        ("UPDATE", layout.finds_rows && lacks(|column| column.may_update)),
        ("DELETE", layout.finds_rows && !access.may_delete),
        ("TRUNCATE", !access.may_truncate),
    ];
    // A binary copy reads the columns' types back.
    let is_certain = (insert && (is_copied || layout.sends_inserts))
        || (select && is_copied && table.format == Format::Binary);
    (privileges.into_iter().filter_map(|(name, is_lacking)| is_lacking.then_some(name)).collect(), is_certain)
}

pub fn check_privileges(
    case: &Case<'_>,
    pairs: &[Pair<'_>],
    accesses: &Accesses,
    account: &Account,
    findings: &mut Findings,
) {
    let known = || pairs.iter().filter_map(|pair| Some((pair, accesses.get(&pair.table.oid)?)));
    let those = |holds: fn(&Access) -> bool| -> Vec<&TableName> {
        known().filter(|(_, access)| holds(access)).map(|(pair, _)| &pair.table.name).collect()
    };
    findings.refuse(account.lacks_on_schemas(Side::Target, "USAGE", &those(|access| !access.may_reach)));
    findings.refuse(account.lacks_bypass(Side::Target, &those(|access| access.has_row_security)));

    let lacks = known()
        .map(|(pair, access)| {
            (&pair.table.name, lacking(pair, access, case.copies(pair.layout.relation.oid)))
        })
        .filter(|(_, (privileges, _))| !privileges.is_empty());
    for ((privileges, is_certain), tables) in grouped(lacks, |(_, lack)| lack.clone()) {
        let tables: Vec<&TableName> = tables.into_iter().map(|(name, _)| name).collect();
        let detail = if is_certain { "" } else { "Replication blocks at the first change that needs it." };
        findings.add(
            is_certain,
            account.lacks_on_tables(Side::Target, &join(privileges), &tables).detail(detail),
        );
    }
}

/// What `--copy-schema` needs for these tables.
pub fn check_creation(
    case: &Case<'_>,
    tables: &[&Layout],
    leaves: &[Leaf],
    target: &mut Peer<'_>,
    findings: &mut Findings,
) -> Result<()> {
    #[derive(Deserialize)]
    struct Schema {
        name: String,
        is_open: bool,
    }
    if tables.is_empty() {
        return Ok(());
    }
    let (account, names) = (&target.account, || tables.iter().map(|table| &table.relation.name));
    let wanted: HashSet<&String> = names().map(|name| &name.schema).collect();
    let sql = "SELECT nspname AS name, has_schema_privilege(oid, 'USAGE') AND has_schema_privilege(oid, 'CREATE') AS is_open
               FROM pg_namespace WHERE nspname = ANY ($1::name[])";
    let found: Vec<Schema> = target.db.rows(sql, &[&array(&wanted)])?;
    if found.len() < wanted.len() && !account.may_create {
        let problem = Problem::new(format!(
            "--copy-schema has schemas to create, and role {} lacks CREATE on the target's database",
            ident(&account.role)
        ));
        findings.refuse(with_fix(problem, Side::Target, [account.grant_create()]));
    }
    let closed: HashSet<&String> =
        found.iter().filter(|schema| !schema.is_open).map(|schema| &schema.name).collect();
    let in_closed: Vec<&TableName> = names().filter(|name| closed.contains(&name.schema)).collect();
    let problem = account.lacks_on_schemas(Side::Target, "USAGE, CREATE", &in_closed);
    findings.refuse(problem.map(|problem| problem.detail("--copy-schema has tables to create there.")));

    let with_triggers: HashSet<u32> =
        leaves.iter().filter(|leaf| leaf.has_triggers).map(|leaf| leaf.root).collect();
    let relations = tables.iter().map(|table| &table.relation);
    let affected: Vec<&TableName> =
        relations.filter(|table| with_triggers.contains(&table.oid)).map(|table| &table.name).collect();
    if !case.is_replica && !affected.is_empty() {
        findings.warn(
            Problem::new("pgbraid may not set session_replication_role on the target")
                .detail(format!("These tables will block once they have their foreign keys and triggers: {}.", list(affected)))
                .hint("On PostgreSQL 14 connect as a superuser. On 15 and later, run this on the target as one:")
                .run(account.grant("SET", "PARAMETER session_replication_role")),
        );
    }
    Ok(())
}

/// It passes over the tables that the role cannot read, which have a finding already.
pub fn check_empty(
    pairs: &[Pair<'_>],
    accesses: &Accesses,
    target: &mut Db,
    findings: &mut Findings,
) -> Result<()> {
    let is_readable = |access: &Access| {
        access.may_reach
            && !access.has_row_security
            && (access.columns.is_empty() || access.columns.iter().any(|column| column.may_select))
    };
    let tables = pairs.iter().map(|pair| &pair.table);
    let tables: Vec<_> = tables.filter(|table| accesses.get(&table.oid).is_none_or(is_readable)).collect();
    let occupied: HashSet<u32> = target::occupied(target, &tables)?.into_iter().collect();
    let names: Vec<TableName> =
        tables.iter().filter(|table| occupied.contains(&table.oid)).map(|table| table.name.clone()).collect();
    findings.refuse((!names.is_empty()).then(|| occupied_problem(&names)));
    Ok(())
}
