//! Finds every mismatch between the published tables and the target's tables.

use std::mem::discriminant;

use hashbrown::HashMap;
use pgbraid_core::Problem;
use pgbraid_core::protocol::Relation;
use pgbraid_core::relation::{SchemaMismatch, Table, TargetColumn, TargetTable};

use pgbraid_core::text::list;

use super::findings::{SHOWN, grouped, merged};
use super::{Case, CheckedDb, Findings, allowing_replica_role};
use crate::catalog::privileges::{self, TablePrivileges};
use crate::catalog::published::PublishedRelation;
use crate::catalog::target::{self, Wanted};
use crate::pg::{Connections, Db, Result, Side};
use crate::schema::hints::{self, Mismatched};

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

/// Whether the remedy is a privilege for pgbraid's role, and no change of the table.
fn is_about_role(mismatch: &SchemaMismatch) -> bool {
    matches!(mismatch, SchemaMismatch::NeedsReplicaRole(_) | SchemaMismatch::ForeignCode(_))
}

pub fn check<'a>(
    case: &Case<'_>,
    relations: &'a [PublishedRelation],
    source: &mut Db,
    target: &mut CheckedDb<'_>,
    findings: &mut Findings,
) -> Result<Matched<'a>> {
    let bound = |oid| *case.existing()?.copied.get(&oid)?;
    let wanted = relations
        .iter()
        .map(|PublishedRelation { relation, .. }| Wanted { oid: bound(relation.oid), name: &relation.name });
    let described = target::describe(target.db, &wanted.collect::<Vec<_>>())?;
    let is_pending = case.existing().is_some_and(|existing| existing.subscription.schema_pending);
    let (mut matched, mut faults, mut needing_replica_role) = (Matched::default(), Vec::new(), Vec::new());
    let mut unsettled = Vec::new();
    for (published, mut description) in relations.iter().zip(described) {
        if description.is_none() && (case.options.copy_schema || is_pending) {
            matched.to_create.push(published);
            continue;
        }
        // Binding stops at the first mismatch. To find the next one, fix each in the table's description.
        loop {
            let mismatch = match published.bind(description.as_ref(), case.options.policy()) {
                Ok(table) => break matched.pairs.push(Pair { published, table }),
                // A remedy that the user runs by hand would make the command fail when it arrives.
                Err(mismatch) if case.awaits_ddl && !is_about_role(&mismatch) => {
                    break unsettled.push(&published.relation.name);
                }
                Err(mismatch) => mismatch,
            };
            let mut problem = mismatch.explain(&published.relation, &published.types, &target.account.role);
            if !matches!(mismatch, SchemaMismatch::NeedsReplicaRole(_))
                && faults.iter().filter(|(kind, _)| *kind == discriminant(&mismatch)).nth(SHOWN).is_none()
            {
                let rel = case
                    .existing()
                    .and_then(|it| it.rels.iter().find(|rel| rel.table.oid == published.relation.oid));
                let table = Mismatched {
                    mismatch: mismatch.clone(),
                    relation: published.relation.clone(),
                    types: published.types.clone(),
                };
                problem =
                    hints::for_mismatch(&mut Connections { source, target: target.db }, problem, &table, rel);
            }
            match mismatch {
                SchemaMismatch::NeedsReplicaRole(_) => {
                    needing_replica_role.push((&published.relation.name, problem))
                }
                _ => faults.push((discriminant(&mismatch), problem)),
            }
            if !description.as_mut().is_some_and(|it| assume_fixed(mismatch, &published.relation, it)) {
                break;
            }
        }
    }
    findings.warn((!unsettled.is_empty()).then(|| {
        Problem::new(format!("these tables do not match the target's yet: {}", list(&unsettled)))
            .detail("The subscription follows the schema, so the commands may still be in the stream.")
            .hint("Do not change the target by hand. While the daemon runs, this waits for them, and reports what still differs:")
            .command("wait")
    }));
    // One setting is the cause for all of them.
    let others = list(needing_replica_role.iter().skip(1).map(|(name, _)| name));
    let also = if others.is_empty() { others } else { format!("These tables need it too: {others}.") };
    if let Some((_, problem)) = needing_replica_role.into_iter().next() {
        findings.refuse(allowing_replica_role(problem.detail(also), target.db, Side::Target)?);
    }
    for (kind, problems) in grouped(faults) {
        let is_missing = kind == discriminant(&SchemaMismatch::MissingTable);
        let hint = if is_missing { "Or pass --copy-schema to have all missing tables created." } else { "" };
        findings.refuse(merged(problems).map(|problem| problem.hint(hint)));
    }
    Ok(matched)
}

/// Changes the target's description as if the mismatch were fixed. Returns false if it cannot be.
fn assume_fixed(mismatch: SchemaMismatch, relation: &Relation, fixed: &mut TargetTable) -> bool {
    let placeholder = |at: usize| TargetColumn {
        name: relation.columns[at].name.clone(),
        base_oid: REPORTED,
        ..TargetColumn::default()
    };
    match mismatch {
        SchemaMismatch::MissingTable
        | SchemaMismatch::NotATable
        | SchemaMismatch::Unstamped
        | SchemaMismatch::OnlyOnTarget(_)
        | SchemaMismatch::Renamed(_) => return false,
        SchemaMismatch::Unlogged => fixed.unlogged = false,
        SchemaMismatch::MissingColumns(missing) => fixed.columns.extend(missing.into_iter().map(placeholder)),
        SchemaMismatch::SourceGenerates(name) => fixed.columns.retain(|column| column.name != name),
        SchemaMismatch::LossyColumn(at) | SchemaMismatch::TargetGenerates(at) => {
            fixed.columns.retain(|column| column.name != relation.columns[at].name);
            fixed.columns.push(placeholder(at));
        }
        SchemaMismatch::Rules(_) => fixed.rules.clear(),
        SchemaMismatch::NeedsReplicaRole(_) => fixed.needs_replica_role.clear(),
        SchemaMismatch::ForeignCode(_) => fixed.exposure.is_trusted = true,
    }
    true
}
