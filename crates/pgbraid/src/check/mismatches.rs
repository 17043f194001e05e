//! Finds every mismatch between the published tables and the target's tables.

use std::borrow::Cow;
use std::mem::discriminant;

use hashbrown::HashMap;
use pgbraid_core::relation::{Policy, SchemaMismatch, Table, TargetColumn, TargetTable};

use super::findings::{grouped, merged};
use super::{Case, CheckedDb, Findings};
use crate::catalog::privileges::{self, TablePrivileges};
use crate::catalog::published::PublishedRelation;
use crate::catalog::target::{self, Wanted};
use crate::pg::{Db, Result};

/// A placeholder type OID, for a column that is missing or would truncate values and has been reported already.
pub const REPORTED: u32 = 0;

/// A source table, and its target table as that will be once the mismatches are fixed.
pub struct Pair<'a> {
    pub published: &'a PublishedRelation,
    pub table: Table,
}

#[derive(Default)]
pub struct Matched<'a> {
    pub pairs: Vec<Pair<'a>>,
    /// The missing tables that `--copy-schema` will create.
    pub to_create: Vec<&'a PublishedRelation>,
    /// By the OID of the target table.
    pub privileges: HashMap<u32, TablePrivileges>,
}

impl Matched<'_> {
    pub fn read_privileges(&mut self, target: &mut Db) -> Result<()> {
        self.privileges = privileges::on_tables(target, self.pairs.iter().map(|pair| pair.table.oid))?;
        Ok(())
    }

    /// The pairs whose privileges have been read.
    pub fn with_privileges(&self) -> impl Iterator<Item = (&Pair<'_>, &TablePrivileges)> {
        self.pairs.iter().filter_map(|pair| Some((pair, self.privileges.get(&pair.table.oid)?)))
    }
}

/// Reports the faults of the source's tables that no target table could make up for.
pub fn check_source_faults(relations: &[PublishedRelation], findings: &mut Findings) {
    let faults = relations.iter().filter_map(PublishedRelation::fault);
    for (_, faults) in grouped(faults.map(|fault| (fault.hint.first().cloned(), fault))) {
        findings.refuse(merged(faults));
    }
}

pub fn check<'a>(
    case: &Case<'_>,
    relations: &'a [PublishedRelation],
    target: &mut CheckedDb<'_>,
    findings: &mut Findings,
) -> Result<Matched<'a>> {
    let bound = |oid| case.existing().and_then(|existing| existing.targets.get(&oid).copied());
    let wanted = relations
        .iter()
        .map(|PublishedRelation { relation, .. }| Wanted { oid: bound(relation.oid), name: &relation.name });
    let described = target::describe(target.db, &wanted.collect::<Vec<_>>())?;
    let is_pending = case.existing().is_some_and(|existing| existing.subscription.schema_pending);
    let (mut matched, mut faults) = (Matched::default(), Vec::new());
    for (published, description) in relations.iter().zip(described) {
        if description.is_none() && (case.options.copy_schema || is_pending) {
            matched.to_create.push(published);
            continue;
        }
        let (mismatches, table) = find_all(published, description.as_ref(), case.options.policy());
        for mismatch in mismatches {
            let problem = mismatch.explain(&published.relation, &published.types, &target.account.role);
            faults.push((discriminant(&mismatch), problem));
        }
        matched.pairs.extend(table.map(|table| Pair { published, table }));
    }
    for (kind, problems) in grouped(faults) {
        let is_missing = kind == discriminant(&SchemaMismatch::MissingTable);
        let hint = if is_missing { "Or pass --copy-schema to have all missing tables created." } else { "" };
        findings.refuse(merged(problems).map(|problem| problem.hint(hint)));
    }
    Ok(matched)
}

/// Binding stops at the first mismatch. To find the next one, this fixes each in a copy of the table's description.
fn find_all(
    published: &PublishedRelation,
    target: Option<&TargetTable>,
    policy: Policy,
) -> (Vec<SchemaMismatch>, Option<Table>) {
    let relation = &published.relation;
    let (mut mismatches, mut target) = (Vec::new(), target.map(Cow::Borrowed));
    loop {
        let mismatch = match published.bind(target.as_deref(), policy) {
            Ok(table) => return (mismatches, Some(table)),
            Err(mismatch) => mismatch,
        };
        mismatches.push(mismatch.clone());
        let Some(fixed) = target.as_mut().map(Cow::to_mut) else { return (mismatches, None) };
        let placeholder = |at: usize| TargetColumn {
            name: relation.columns[at].name.clone(),
            base_oid: REPORTED,
            ..TargetColumn::default()
        };
        match mismatch {
            SchemaMismatch::MissingTable
            | SchemaMismatch::NotATable
            | SchemaMismatch::Unstamped
            | SchemaMismatch::Renamed(_) => return (mismatches, None),
            SchemaMismatch::Unlogged => fixed.unlogged = false,
            SchemaMismatch::MissingColumns(missing) => {
                fixed.columns.extend(missing.into_iter().map(placeholder))
            }
            SchemaMismatch::SourceGenerates(name) => fixed.columns.retain(|column| column.name != name),
            SchemaMismatch::LossyColumn(at) | SchemaMismatch::TargetGenerates(at) => {
                fixed.columns.retain(|column| column.name != relation.columns[at].name);
                fixed.columns.push(placeholder(at));
            }
            SchemaMismatch::Rules(_) => fixed.rules.clear(),
            SchemaMismatch::NeedsReplicaRole(_) => fixed.needs_replica_role.clear(),
            SchemaMismatch::ForeignCode(_) => fixed.exposure.is_trusted = true,
        }
    }
}
