//! Writes the hints that need the definitions of tables. Without those, as when a table is locked, a problem keeps the
//! plainer hint that it has.

use hashbrown::HashMap;
use pgbraid_core::Problem;
use pgbraid_core::drift::SchemaChange;
use pgbraid_core::protocol::Relation;
use pgbraid_core::relation::{Misfit, SchemaMismatch};
use pgbraid_core::schema::Definition;
use pgbraid_core::tablesync::SubscriptionRel;
use pgbraid_core::text::{TableName, list, with_tables};

use crate::catalog::definition;
use crate::pg::{Connections, Db, Result};

const CREATION_NOTE: &str = "This SQL leaves out foreign keys, triggers, policies and functions. pg_dump --schema-only and \
     --copy-schema include them.";

/// A source table that does not match its target table.
#[derive(Debug, Clone)]
pub struct Mismatched {
    pub mismatch: SchemaMismatch,
    pub relation: Relation,
    /// The type of each of the relation's columns as SQL.
    pub types: Vec<String>,
}

/// Replaces the problem's hints with these statements, if there are any.
pub fn with_statements(problem: Problem, statements: Vec<String>) -> Problem {
    if statements.is_empty() {
        return problem;
    }
    statements
        .into_iter()
        .fold(Problem { hint: Vec::new(), ..problem }.hint("Run this on the target:"), Problem::run)
}

/// `rel` is the table's state, if it is subscribed.
pub fn for_mismatch(
    both: &mut Connections<'_>,
    problem: Problem,
    table: &Mismatched,
    rel: Option<&SubscriptionRel>,
) -> Problem {
    match table.mismatch {
        SchemaMismatch::MissingTable => for_missing_table(both, problem, table.relation.oid),
        SchemaMismatch::MissingColumns(_) => {
            with_statements(problem, column_additions(both, table, rel).unwrap_or_default())
        }
        _ => problem,
    }
}

/// Offers to replicate into the target's table of this name, if there is one that no subscribed table is paired with.
pub fn for_namesake(
    target: &mut Db,
    problem: Problem,
    name: &TableName,
    rels: &[SubscriptionRel],
) -> Result<Problem> {
    Ok(match definition::find(target, &[name])?[0] {
        Some((oid, _)) if rels.iter().all(|rel| rel.target != Some(oid)) => problem
            .hint(format!("Or, to empty the target's table {name} and replicate into it instead:"))
            .command(with_tables("resync", [name])),
        _ => problem,
    })
}

pub fn for_missing_table(both: &mut Connections<'_>, problem: Problem, source_oid: u32) -> Problem {
    match creation(both, source_oid).unwrap_or_default() {
        statements if statements.is_empty() => problem,
        statements => with_statements(problem, statements)
            .hint(overlap_note(both, source_oid).ok().flatten().unwrap_or_default())
            .hint(CREATION_NOTE),
    }
}

/// A partition that the source has removed may cover the bounds of a new one.
fn overlap_note(both: &mut Connections<'_>, source_oid: u32) -> Result<Option<String>> {
    let parent = definition::of(both.source, &[source_oid])?.pop().and_then(|table| table.parent);
    let Some((oid, name, _)) = parent else { return Ok(None) };
    let on_target = definition::find(both.target, &[&name])?[0].map(|(oid, _)| oid);
    let Some((source, target)) = definitions(both, oid, on_target)? else { return Ok(None) };
    let names = target.partitions.iter().map(|(_, name)| name);
    let kept = list(names.filter(|&name| source.partitions.iter().all(|(_, it)| it != name)));
    Ok((!kept.is_empty()).then(|| {
        format!(
            "If the new partition overlaps a partition that only the target has, first run ALTER TABLE \
             {name} DETACH PARTITION for the overlapping one. Only the target has: {kept}."
        )
    }))
}

/// The statements that make the target table take the kind of row that it has refused.
pub fn for_misfit(both: &mut Connections<'_>, rel: &SubscriptionRel, misfit: &Misfit) -> Vec<String> {
    let statements = definitions(both, rel.table.oid, rel.target).and_then(|pair| match (pair, misfit) {
        (None, _) => Ok(Vec::new()),
        (Some((source, target)), Misfit::NoPartition) => {
            let absent = missing_partitions(both, &source)?;
            Ok([reattachments(both, source, target)?, absent].concat())
        }
        (Some((source, target)), Misfit::Null) => Ok(source.column_fixes(&target, misfit)),
        (Some((source, target)), Misfit::Value) => {
            Ok([label_fixes(both.target, &source, Some(rel))?, source.column_fixes(&target, misfit)].concat())
        }
    });
    statements.unwrap_or_default()
}

/// What the target's definition lacks although the stream fits it: a renamed enum label, or a new generated column, which
/// the source does not send.
pub fn unsent_difference(both: &mut Connections<'_>, rel: &SubscriptionRel) -> Result<Option<Problem>> {
    let changes = changes(Some(rel));
    let has_renames = changes.iter().any(|change| matches!(change, SchemaChange::LabelRenamed { .. }));
    if !has_renames && changes.iter().all(|change| change.may_add_column().is_none()) {
        return Ok(None);
    }
    let Some((source, target)) = definitions(both, rel.table.oid, rel.target)? else { return Ok(None) };
    let labels = label_fixes(both.target, &source, Some(rel))?;
    if has_renames && !labels.is_empty() {
        return Ok(Some(with_statements(Problem::new("the target's type has the old label"), labels)));
    }
    let columns = source.new_generated(&target, changes);
    let is_meant = rel.table.has_column_list() || rel.suspicion.as_ref().is_some_and(|it| it.is_accepted);
    if columns.is_empty() || is_meant {
        return Ok(None);
    }
    let lacking = definition::lacking(both.target, std::slice::from_ref(&source))?;
    let statements = [labels, source.column_additions(&target, &columns, changes, &lacking)].concat();
    Ok(Some(with_statements(Problem::new("a generated column is missing on the target"), statements)))
}

fn label_fixes(target: &mut Db, table: &Definition, rel: Option<&SubscriptionRel>) -> Result<Vec<String>> {
    Ok(table.label_fixes(&definition::enums(target, table)?, changes(rel)))
}

/// The statement that makes the target's table a partition, as the source's table is.
pub fn attachment(source: &mut Db, source_oid: u32, table: &TableName) -> Option<String> {
    let (_, parent, bound) = definition::of(source, &[source_oid]).ok()?.pop()?.parent?;
    Some(format!("ALTER TABLE {parent} ATTACH PARTITION {table} {bound};"))
}

fn changes(rel: Option<&SubscriptionRel>) -> &[SchemaChange] {
    rel.and_then(|rel| rel.suspicion.as_ref()).map_or(&[], |suspicion| &suspicion.source)
}

fn definitions(
    both: &mut Connections<'_>,
    source: u32,
    target: Option<u32>,
) -> Result<Option<(Definition, Definition)>> {
    Ok(definition::of(both.source, &[source])?
        .pop()
        .zip(definition::of(both.target, target.as_slice())?.pop()))
}

fn column_additions(
    both: &mut Connections<'_>,
    table: &Mismatched,
    rel: Option<&SubscriptionRel>,
) -> Result<Vec<String>> {
    let Mismatched { relation, types, .. } = table;
    let by_name = definition::find(both.target, &[&relation.name])?[0].map(|(oid, _)| oid);
    let Some((source, target)) = definitions(both, relation.oid, rel.and_then(|rel| rel.target).or(by_name))?
    else {
        return Ok(Vec::new());
    };
    let sent: Vec<(&str, &str)> =
        relation.columns.iter().zip(types).map(|(it, sql)| (&*it.name, &**sql)).collect();
    let lacking = definition::lacking(both.target, std::slice::from_ref(&source))?;
    let additions = source.column_additions(&target, &sent, changes(rel), &lacking);
    Ok([label_fixes(both.target, &source, rel)?, additions].concat())
}

/// Creates a table with its partitions, and with those of its parents that the target lacks.
fn creation(both: &mut Connections<'_>, oid: u32) -> Result<Vec<String>> {
    let mut tables = definition::of(both.source, &[oid])?;
    let below: Vec<u32> = tables.iter().flat_map(|table| &table.partitions).map(|(oid, _)| *oid).collect();
    tables.extend(definition::of(both.source, &below)?);
    let mut is_attached = false;
    while let Some((parent, name, _)) = tables.first().and_then(|first| first.parent.clone()) {
        if let Some((_, is_partitioned)) = definition::find(both.target, &[&name])?[0] {
            is_attached = is_partitioned;
            break;
        }
        let Some(parent) = definition::of(both.source, &[parent])?.pop() else { break };
        // A target that has the other partitions, and not their parent, keeps them as separate tables.
        if absent_partitions(both.target, &parent)?.len() < parent.partitions.len() {
            break;
        }
        tables.insert(0, parent);
    }
    create_all(both.target, &tables, is_attached)
}

/// Gives the source's bounds to the table, to its partitions and to its parents.
fn reattachments(both: &mut Connections<'_>, source: Definition, target: Definition) -> Result<Vec<String>> {
    let oids = |table: &Definition| table.partitions.iter().map(|(oid, _)| *oid).collect::<Vec<_>>();
    let (theirs, ours) =
        (definition::of(both.source, &oids(&source))?, definition::of(both.target, &oids(&target))?);
    let by_name: HashMap<&TableName, &Definition> = ours.iter().map(|table| (&table.name, table)).collect();
    let below = theirs.iter().filter_map(|table| table.reattachment(by_name.get(&table.name)?));
    let mut pairs: Vec<_> = below.filter(|(_, attach)| attach.is_some()).collect();
    let mut level = Some((source, target));
    while let Some((source, target)) = level {
        pairs.extend(source.reattachment(&target));
        level = match (source.parent, target.parent) {
            (Some((theirs, name, _)), Some((ours, same, _))) if name == same => {
                definitions(both, theirs, Some(ours))?
            }
            _ => None,
        };
    }
    // A new bound may overlap another partition's old one.
    let (detaches, attaches): (Vec<_>, Vec<_>) = pairs.into_iter().unzip();
    Ok(detaches.into_iter().chain(attaches.into_iter().flatten()).collect())
}

fn missing_partitions(both: &mut Connections<'_>, root: &Definition) -> Result<Vec<String>> {
    let absent = absent_partitions(both.target, root)?;
    // If the target has none of several partitions, it is partitioned in its own way.
    if absent.len() == root.partitions.len() && absent.len() > 1 {
        return Ok(Vec::new());
    }
    create_all(both.target, &definition::of(both.source, &absent)?, true)
}

/// The OIDs of the source table's partitions whose names the target lacks.
fn absent_partitions(target: &mut Db, table: &Definition) -> Result<Vec<u32>> {
    let found = definition::find(target, &table.partitions.iter().map(|(_, name)| name).collect::<Vec<_>>())?;
    Ok(table
        .partitions
        .iter()
        .zip(found)
        .filter(|(_, found)| found.is_none())
        .map(|((oid, _), _)| *oid)
        .collect())
}

/// Every table but the first is a partition. So is the first, with `is_attached`.
fn create_all(target: &mut Db, tables: &[Definition], is_attached: bool) -> Result<Vec<String>> {
    let lacking = definition::lacking(target, tables)?;
    // A default, a check or a bound may name a new label.
    let mut statements = tables.first().map_or(Ok(Vec::new()), |first| label_fixes(target, first, None))?;
    for statement in
        tables.iter().enumerate().flat_map(|(at, table)| table.creation(is_attached || at > 0, &lacking))
    {
        if !statements.contains(&statement) {
            statements.push(statement);
        }
    }
    Ok(statements)
}
