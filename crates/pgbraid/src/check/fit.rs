//! Every reason why the published tables do not fit the target's.

use std::borrow::Cow;
use std::mem::discriminant;

use pgbraid_core::relation::{Policy, SchemaMismatch, Table, TargetColumn, TargetTable};

use super::findings::{grouped, merged};
use super::{Case, Findings, Peer};
use crate::catalog::published::Layout;
use crate::catalog::target::{self, Wanted};
use crate::pg::Result;

/// The type of a column that is missing or would cut values, and has a finding already.
pub const REPORTED: u32 = 0;

/// A source table, and the target's as it will be once its misfits are mended.
pub struct Pair<'a> {
    pub layout: &'a Layout,
    pub table: Table,
}

#[derive(Default)]
pub struct Matched<'a> {
    pub pairs: Vec<Pair<'a>>,
    /// The missing tables that `--copy-schema` will create.
    pub to_create: Vec<&'a Layout>,
}

/// The faults that no target could make up for.
pub fn check_layouts(layouts: &[Layout], findings: &mut Findings) {
    for (_, faults) in grouped(layouts.iter().filter_map(Layout::fault), |fault| fault.hint.first().cloned())
    {
        findings.refuse(merged(faults));
    }
}

pub fn check<'a>(
    case: &Case<'_>,
    layouts: &'a [Layout],
    target: &mut Peer<'_>,
    findings: &mut Findings,
) -> Result<Matched<'a>> {
    let bound = |oid| case.existing().and_then(|existing| existing.targets.get(&oid).copied());
    let wanted = layouts
        .iter()
        .map(|Layout { relation, .. }| Wanted { oid: bound(relation.oid), name: &relation.name });
    let described = target::describe(target.db, &wanted.collect::<Vec<_>>())?;
    let is_pending = case.existing().is_some_and(|existing| existing.subscription.schema_pending);
    let (mut matched, mut faults) = (Matched::default(), Vec::new());
    for (layout, description) in layouts.iter().zip(described) {
        if description.is_none() && (case.options.copy_schema || is_pending) {
            matched.to_create.push(layout);
            continue;
        }
        let (mismatches, table) = bind_mended(layout, description.as_ref(), case.options.policy());
        faults.extend(mismatches.into_iter().map(|mismatch| (mismatch, layout)));
        matched.pairs.extend(table.map(|table| Pair { layout, table }));
    }
    for (kind, faults) in grouped(faults, |(mismatch, _)| discriminant(mismatch)) {
        let explained = faults.iter().map(|(mismatch, layout)| {
            mismatch.explain(&layout.relation, &layout.types, &target.account.role)
        });
        let is_missing = kind == discriminant(&SchemaMismatch::MissingTable);
        let hint = if is_missing { "Or pass --copy-schema to have all missing tables created." } else { "" };
        findings.refuse(merged(explained).map(|problem| problem.hint(hint)));
    }
    Ok(matched)
}

/// Binding stops at the first misfit, so each is taken as mended to find the next.
fn bind_mended(
    layout: &Layout,
    target: Option<&TargetTable>,
    policy: Policy,
) -> (Vec<SchemaMismatch>, Option<Table>) {
    let relation = &layout.relation;

    let (mut mismatches, mut target) = (Vec::new(), target.map(Cow::Borrowed));
    loop {
        let mismatch = match layout.bind(target.as_deref(), policy) {
            Ok(table) => return (mismatches, Some(table)),
            Err(mismatch) => mismatch,
        };
        mismatches.push(mismatch.clone());
        let Some(mended) = target.as_mut().map(Cow::to_mut) else { return (mismatches, None) };
        let stand_in = |at: usize| TargetColumn {
            name: relation.columns[at].name.clone(),
            base_oid: REPORTED,
            ..TargetColumn::default()
        };
        match mismatch {
            SchemaMismatch::MissingTable
            | SchemaMismatch::NotATable
            | SchemaMismatch::Unstamped
            | SchemaMismatch::Renamed(_) => {
                return (mismatches, None);
            }
            SchemaMismatch::Unlogged => mended.unlogged = false,
            SchemaMismatch::MissingColumns(missing) => {
                mended.columns.extend(missing.into_iter().map(stand_in))
            }
            SchemaMismatch::SourceGenerates(name) => mended.columns.retain(|column| column.name != name),
            SchemaMismatch::Cuts(at) | SchemaMismatch::TargetGenerates(at) => {
                mended.columns.retain(|column| column.name != relation.columns[at].name);
                mended.columns.push(stand_in(at));
            }
            SchemaMismatch::Rules(_) => mended.rules.clear(),
            SchemaMismatch::NeedsReplicaRole(_) => mended.needs_replica_role.clear(),
            SchemaMismatch::ForeignCode(_) => mended.exposure.is_trusted = true,
        }
    }
}
