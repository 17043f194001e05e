//! Matches a Relation message with the target's catalog, or says why they do not match.
//!
//! Columns are matched by name. The key and the strategy come from the *target's* indexes and triggers, since those
//! decide what a statement will really do.

use super::access::{Access, Restriction, Runs, Use};
use super::catalog::{Coverage, Index, IndexKey, SourceDetails, TargetColumn, TargetTable};
use super::conversion::{Conversion, Leaf, ValueCheck, conversion};
use super::mismatch::SchemaMismatch;
use super::table::{Locator, OnConflict, OnMissing, Strategy, Table};
use super::types::{self, FIRST_LOCAL_OID};
use crate::Problem;
use crate::protocol::{Format, Identity, Relation, RelationColumn};
use crate::text::TableName;

/// The user's options that affect how changes are applied.
#[derive(Debug, Clone, Copy, Default)]
pub struct Policy {
    pub on_conflict: OnConflict,
    /// If this is not set, the choice depends on the publication's `publish` list.
    pub on_missing: Option<OnMissing>,
    /// Run a table's code as pgbraid's role even if its owner has fewer privileges.
    pub trust_table_owners: bool,
    /// The tables hold rows from elsewhere too, so they are never emptied.
    pub append: bool,
    /// Only changes that were made on the source itself are wanted.
    pub is_local_only: bool,
    /// The subscription links two nodes of a group, so the last write to a key wins.
    pub merges: bool,
}

/// A Relation message, and what else is known about its table.
pub struct SourceTable<'a> {
    pub relation: &'a Relation,
    /// Resolves a domain to its built-in base type; any other type is returned as it is.
    pub base_type: &'a dyn Fn(u32) -> u32,
    /// This may be empty unless [`needs_details`] is true.
    pub details: &'a SourceDetails,
    /// The table's name on the source now, which may be newer than the name in the Relation message.
    pub name: &'a TableName,
    pub coverage: Coverage,
}

impl SourceTable<'_> {
    /// The checks that these target columns need, each with its position.
    fn value_checks(&self, columns: &[TargetColumn]) -> Result<Vec<(usize, ValueCheck)>, SchemaMismatch> {
        let mut checks = Vec::new();
        for (at, ours) in columns.iter().enumerate().filter(|(_, ours)| !ours.generated) {
            let RelationColumn { type_oid, typmod, .. } = self.relation.columns[at];
            let built_in = [Leaf::built_in((self.base_type)(type_oid), typmod, "")];
            let known = self.details.types.iter().find(|it| (it.oid, it.typmod) == (type_oid, typmod));
            match conversion(known.map_or(&built_in, |known| &known.leaves), ours) {
                Conversion::Exact => {}
                Conversion::Checked(check) => checks.push((at, check)),
                Conversion::Lossy => return Err(SchemaMismatch::LossyColumn(at)),
            }
        }
        Ok(checks)
    }
}

/// Whether binding depends on what only the source's catalog says.
pub fn needs_details(relation: &Relation, target: &TargetTable) -> bool {
    target.columns.iter().any(|ours| match relation.columns.iter().find(|sent| sent.name == ours.name) {
        None => !ours.generated,
        Some(sent) => ours.generated || (sent.type_oid >= FIRST_LOCAL_OID && !ours.is_enum),
    })
}

/// Binds a source table to its target table, in the fastest format that is safe for it.
pub fn bind(
    id: u32,
    source: &SourceTable<'_>,
    target: Option<&TargetTable>,
    policy: Policy,
) -> Result<Table, SchemaMismatch> {
    let relation = source.relation;
    let target = target.ok_or(SchemaMismatch::MissingTable)?;
    require_usable(source, target)?;
    let found = |column: &RelationColumn| target.columns.iter().find(|ours| ours.name == column.name);
    let missing: Vec<usize> =
        (0..relation.columns.len()).filter(|&at| found(&relation.columns[at]).is_none()).collect();
    if !missing.is_empty() {
        return Err(SchemaMismatch::MissingColumns(missing));
    }
    let columns: Vec<TargetColumn> = relation.columns.iter().filter_map(found).cloned().collect();
    let source_type = |at: usize| (source.base_type)(relation.columns[at].type_oid);
    require_same_generation(source, target, &columns)?;
    let checks = source.value_checks(&columns)?;
    let (key, locator, key_index) = locate(relation, &columns, &target.indexes);
    let access = access(target, &columns, &key, policy)?;
    let is_binary_safe = |(at, ours): (usize, &TargetColumn)| {
        ours.base_oid == source_type(at) && types::has_portable_binary(ours.base_oid)
    };
    let binary =
        checks.is_empty() && access.role().is_none() && columns.iter().enumerate().all(is_binary_safe);
    let compares_as_bytes = |(&at, index_key): (&usize, &IndexKey)| {
        let (ours, typmod) = (&columns[at], relation.columns[at].typmod);
        index_key.plain && (ours.is_enum || types::compares_as_bytes(source_type(at), typmod, ours))
    };
    let strategy = match &locator {
        _ if !target.triggers.is_empty() => Strategy::HasTriggers,
        Locator::Unique(index) if !key.iter().zip(index).all(compares_as_bytes) => Strategy::Ordered,
        _ => Strategy::SetBased,
    };
    let is_own = |ours: &&TargetColumn| !ours.generated && !columns.iter().any(|sent| sent.name == ours.name);
    let is_hidden =
        |index: &Index| index.constrains && !key_index.is_some_and(|key| std::ptr::eq(key, index));
    let stamps = match key_index.filter(|index| index.primary && target.stamped) {
        _ if !policy.merges => None,
        Some(index) => Some(index.keys.iter().filter_map(|key| position(&columns, key)).collect()),
        None => return Err(SchemaMismatch::Unstamped),
    };
    let mut own_columns: Vec<String> =
        target.columns.iter().filter(is_own).map(|ours| ours.name.clone()).collect();
    let later = own_columns.extract_if(.., |_| policy.merges).map(|name| {
        let theirs = source.details.columns.iter().find(|theirs| theirs.name == name);
        theirs.cloned().ok_or(SchemaMismatch::OnlyOnTarget(name))
    });
    let later_columns = later.collect::<Result<_, _>>()?;
    let default_on_missing =
        if source.coverage == Coverage::Whole { OnMissing::Stop } else { OnMissing::Skip };
    Ok(Table {
        id,
        stamps,
        oid: target.oid,
        name: target.name.clone(),
        checks,
        access,
        owner: target.exposure.owner.oid,
        family: target.exposure.family.clone(),
        fingerprint: target.exposure.fingerprint,
        partitioned: target.is_partitioned(),
        format: if binary { Format::Binary } else { Format::Text },
        own_columns,
        later_columns,
        columns,
        key,
        full: relation.identity == Identity::Full,
        locator,
        strategy,
        hidden_dependencies: target.indexes.iter().any(is_hidden),
        commits_alone: target.triggers.iter().any(|trigger| trigger.deferrable),
        referenced_by: target.referenced_by.clone(),
        owned: target.owned,
        on_conflict: match (policy.on_conflict, source.coverage) {
            (OnConflict::Stop, Coverage::UnevenFilters) => OnConflict::SourceWins,
            (chosen, _) => chosen,
        },
        on_missing: policy.on_missing.unwrap_or(default_on_missing),
    })
}

/// Binds a target table for rows in text format that have these of its columns, in its own types.
pub fn bind_alike<'a>(
    target: &TargetTable,
    names: impl Iterator<Item = &'a str>,
    policy: Policy,
) -> Result<Table, Problem> {
    let column = |name: &str| {
        let ours = target.columns.iter().find(|ours| ours.name == name);
        let (type_oid, typmod) = ours.map_or((0, -1), |ours| (ours.base_oid, ours.typmod));
        RelationColumn { name: name.into(), key: false, type_oid, typmod }
    };
    let (name, columns) = (&target.name, names.map(column).collect());
    let relation = &Relation { oid: 0, name: name.clone(), identity: Identity::Key, columns };
    let details = &SourceDetails::mirroring(relation, target);
    let source = SourceTable { relation, base_type: &|oid| oid, details, name, coverage: Coverage::Whole };
    let table = bind(0, &source, Some(target), policy).map_err(|mismatch| Problem {
        hint: Vec::new(),
        ..mismatch.explain(relation, &vec![String::new(); relation.columns.len()], "pgbraid's role")
    })?;
    Ok(Table { format: Format::Text, ..table })
}

fn require_usable(source: &SourceTable<'_>, target: &TargetTable) -> Result<(), SchemaMismatch> {
    let TargetTable { name, needs_replica_role, rules, .. } = target;
    match target.kind.as_str() {
        _ if name != source.name && *name != source.relation.name => {
            Err(SchemaMismatch::Renamed(name.clone()))
        }
        kind if kind != "r" && kind != "p" => Err(SchemaMismatch::NotATable),
        _ if target.unlogged => Err(SchemaMismatch::Unlogged),
        _ if !needs_replica_role.is_empty() => {
            Err(SchemaMismatch::NeedsReplicaRole(needs_replica_role.clone()))
        }
        _ if !rules.is_empty() => Err(SchemaMismatch::Rules(rules.clone())),
        _ => Ok(()),
    }
}

/// Refuses a column that one side generates and the other does not, unless its values are sent and stored.
fn require_same_generation(
    source: &SourceTable<'_>,
    target: &TargetTable,
    sent: &[TargetColumn],
) -> Result<(), SchemaMismatch> {
    let SourceDetails { generated, has_column_list, .. } = source.details;
    if let Some(at) = sent.iter().position(|ours| ours.generated && !generated.contains(&ours.name)) {
        return Err(SchemaMismatch::TargetGenerates(at));
    }
    // If the publication's column list leaves the column out, it counts as a column that only the target has.
    let is_unfilled = |ours: &&TargetColumn| {
        !has_column_list
            && !ours.generated
            && generated.contains(&ours.name)
            && sent.iter().all(|it| it.name != ours.name)
    };
    let unfilled = target.columns.iter().find(is_unfilled);
    unfilled.map_or(Ok(()), |ours| Err(SchemaMismatch::SourceGenerates(ours.name.clone())))
}

fn access(
    target: &TargetTable,
    columns: &[TargetColumn],
    key: &[usize],
    policy: Policy,
) -> Result<Access, SchemaMismatch> {
    let sent: Vec<&str> = columns.iter().map(|column| &*column.name).collect();
    let (exposure, usage) = (&target.exposure, Use::Write(&sent));
    let access = exposure.access(usage, policy.trust_table_owners).map_err(SchemaMismatch::ForeignCode)?;
    let reads_own_type = policy.merges && key.iter().any(|&at| columns[at].base_oid >= FIRST_LOCAL_OID);
    if access.role().is_some() && reads_own_type && exposure.code.iter().any(|code| code.runs == Runs::Type) {
        return Err(SchemaMismatch::ForeignCode(exposure.denial(usage, Restriction::KeyType)));
    }
    Ok(access)
}

fn position(columns: &[TargetColumn], key: &IndexKey) -> Option<usize> {
    columns.iter().position(|column| column.name == key.column)
}

/// Chooses the key columns, the way to find them, and the unique index if one is used.
fn locate<'a>(
    relation: &Relation,
    columns: &[TargetColumn],
    indexes: &'a [Index],
) -> (Vec<usize>, Locator, Option<&'a Index>) {
    let full = relation.identity == Identity::Full;
    let identity: Vec<usize> = (0..columns.len())
        .filter(|&at| if full { !columns[at].generated } else { relation.columns[at].key })
        .collect();
    // The index's leading columns that are allowed, each with its position.
    let leading = |index: &Index, allowed: &dyn Fn(usize) -> bool| -> Vec<(usize, IndexKey)> {
        let allowed_position = |key| position(columns, key).filter(|&at| allowed(at));
        index.keys.iter().map_while(|key| Some((allowed_position(key)?, key.clone()))).collect()
    };

    // A source key needs an index on exactly its columns. If the source has no key, any unique index on NOT NULL
    // columns can be used.
    let by_source_key = !full && !identity.is_empty();
    let allowed = |at: usize| match by_source_key {
        true => identity.contains(&at),
        false => columns[at].not_null && !columns[at].generated,
    };
    let unique = indexes.iter().filter(|index| index.identifies).filter_map(|index| {
        let mut found = leading(index, &allowed);
        let whole = found.len() == index.keys.len();
        found.sort_by_key(|(at, _)| *at);
        found.dedup_by_key(|(at, _)| *at);
        (whole && (!by_source_key || found.len() == identity.len())).then_some((index, found))
    });
    if let Some((index, found)) = unique.min_by_key(|(index, found)| (!index.primary, found.len())) {
        let (key, found) = found.into_iter().unzip();
        return (key, Locator::Unique(found), Some(index));
    }
    if !full && identity.is_empty() {
        return (identity, Locator::Nothing, None);
    }
    let probes = indexes.iter().map(|index| (index, leading(index, &|at| identity.contains(&at))));
    let best = probes.filter(|(_, probe)| !probe.is_empty()).max_by_key(|(index, probe)| {
        let is_unique = index.constrains && probe.len() == index.keys.len();
        (is_unique, probe.iter().all(|(at, _)| columns[*at].not_null), probe.len())
    });
    let probe = best.map(|(_, probe)| probe).unwrap_or_default();
    (identity, Locator::FullRow { probe }, None)
}
