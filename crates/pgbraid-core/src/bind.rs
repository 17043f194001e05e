//! Joins a source layout with the target's catalog, or says why they do not fit.
//!
//! Columns are matched by name. The key and the strategy come from the *target's* indexes and
//! triggers, since those decide what a statement will really do.

use crate::Problem;
use crate::catalog::{Index, IndexKey, TargetColumn, TargetTable};
use crate::pgoutput::{Format, Identity, Relation, RelationColumn};
use crate::problem::list;
use crate::sql::{ident, join};
use crate::table::{Locator, OnConflict, OnMissing, Strategy, Table};
use crate::types;

/// The user's choices that a binding takes in.
#[derive(Debug, Clone, Copy, Default)]
pub struct Policy {
    /// For an inserted key that exists.
    pub on_conflict: OnConflict,
    /// For a missing row. Without one, it depends on the publication's `publish` list.
    pub on_missing: Option<OnMissing>,
    /// Run code attached to a table even if its owner has fewer privileges than pgbraid.
    pub trust_table_owners: bool,
    /// The tables hold rows from elsewhere too, so they are never emptied.
    pub append: bool,
    /// Only changes that were made on the source itself are wanted.
    pub is_local_only: bool,
    /// The subscription links two nodes of a group, so the last write to a key wins.
    pub merges: bool,
}

/// Why changes cannot be applied to a table.
#[derive(Debug, Clone, PartialEq, Eq)]
pub enum Misfit {
    /// The target has no such table.
    MissingTable,
    /// The name belongs to a view, a foreign table or the like.
    NotATable,
    /// A crash of the target would empty the table behind pgbraid's back.
    Unlogged,
    /// The target lacks the columns at these positions.
    MissingColumns(Vec<usize>),
    /// The target's type for the column at this position would cut long values short with no error.
    Cuts(usize),
    /// These rules would rewrite the statements.
    Rules(Vec<String>),
    /// These triggers and foreign keys need `session_replication_role`.
    NeedsReplicaRole(Vec<String>),
    /// This code would run with more privileges than its owner has.
    ForeignCode(Vec<String>),
    /// It is a group's, and the target does not stamp its writes or does not find them by the primary key.
    Unstamped,
}

impl Misfit {
    /// The error for a person. `types` holds each source column's type as SQL.
    pub fn explain(&self, relation: &Relation, types: &[String], role: &str) -> Problem {
        let name = &relation.name;
        let problem = |cause: String| Problem::new(format!("cannot apply changes to {name}: {cause}"));
        let column = |at: usize| ident(&relation.columns[at].name);
        let definition = |at: usize| format!("{} {}", column(at), types[at]);
        let all = 0..relation.columns.len();
        match self {
            Self::MissingTable => {
                let key =
                    all.clone().filter(|&at| relation.identity == Identity::Key && relation.columns[at].key);
                let key = Some(join(key.map(column))).filter(|key| !key.is_empty());
                let parts = all.map(definition).chain(key.map(|key| format!("PRIMARY KEY ({key})")));
                let problem = problem("the table is missing on the target".into()).hint(
                    "Create it on the target from pg_dump --schema-only, or with just its columns and key:",
                );
                match name.schema.as_str() {
                    "public" => problem,
                    schema => problem.run(format!("CREATE SCHEMA IF NOT EXISTS {};", ident(schema))),
                }
                .run(format!("CREATE TABLE {name} ({});", join(parts)))
            }
            Self::NotATable => problem("on the target it is not a table, or has a foreign partition".into())
                .hint("Replace it with an ordinary or partitioned table."),
            Self::Unlogged => {
                problem("it is unlogged on the target, so a crash would lose confirmed rows".into())
                    .hint("Run this on the target, for the table or its unlogged partitions:")
                    .run(format!("ALTER TABLE {name} SET LOGGED;"))
            }
            Self::MissingColumns(missing) => {
                let (noun, verb) = if missing.len() == 1 { ("column", "is") } else { ("columns", "are") };
                problem(format!(
                    "{noun} {} {verb} missing on the target",
                    list(missing.iter().map(|&at| column(at)))
                ))
                .hint("Run this on the target:")
                .run(format!(
                    "ALTER TABLE {name} {};",
                    join(missing.iter().map(|&at| format!("ADD COLUMN {}", definition(at))))
                ))
            }
            Self::Cuts(at) => {
                problem(format!("the target's type for column {} would cut long values short", column(*at)))
                    .hint("Run this on the target:")
                    .run(format!("ALTER TABLE {name} ALTER COLUMN {} TYPE {};", column(*at), types[*at]))
            }
            Self::Rules(rules) => rules.iter().fold(
                problem(format!("rules would rewrite them: {}", list(rules.iter().map(|rule| ident(rule)))))
                    .hint("Run this on the target:"),
                |problem, rule| problem.run(format!("ALTER TABLE {name} DISABLE RULE {};", ident(rule))),
            ),
            Self::NeedsReplicaRole(names) => problem(
                "pgbraid may not set session_replication_role, and the table needs it".into(),
            )
            .detail(format!("Without it these would not behave as under a subscription: {}.", list(names)))
            .hint("On PostgreSQL 14 connect as a superuser. On 15 and later, run this on the target as one:")
            .run(format!("GRANT SET ON PARAMETER session_replication_role TO {};", ident(role))),
Self::Unstamped => problem("it has not been taken into the group on the target".into())
                .hint("pgbraid group check says why. It needs the same primary key on every node, and its pgbraid triggers."),
            Self::ForeignCode(code) => {
                problem(format!("its owner would gain the privileges of {}", ident(role)))
                    .detail(format!(
                        "This code is attached to the table and would run as that role: {}.",
                        list(code)
                    ))
                    .hint("Connect to the target as the table's owner, or pass --trust-table-owners.")
            }
        }
    }
}

/// What is known about a source table beyond its layout.
pub struct Origin<'a> {
    /// The layout.
    pub relation: &'a Relation,
    /// Resolves a domain to its built-in base type; any other type is returned as it is.
    pub base_type: &'a dyn Fn(u32) -> u32,
    /// Whether the publication leaves out some kinds of change, so that missing rows are to be expected.
    pub partial: bool,
}

/// Binds a layout to the target table of the same name, in the fastest format that is safe for it.
pub fn bind(
    id: u32,
    origin: &Origin<'_>,
    target: Option<&TargetTable>,
    policy: Policy,
) -> Result<Table, Misfit> {
    let relation = origin.relation;
    let target = usable(relation, target, policy)?;
    let found = |column: &RelationColumn| target.columns.iter().find(|ours| ours.name == column.name);
    let missing: Vec<usize> =
        (0..relation.columns.len()).filter(|&at| found(&relation.columns[at]).is_none()).collect();
    if !missing.is_empty() {
        return Err(Misfit::MissingColumns(missing));
    }
    let columns: Vec<TargetColumn> = relation.columns.iter().filter_map(found).cloned().collect();
    let source_type = |at: usize| (origin.base_type)(relation.columns[at].type_oid);
    let cuts =
        |&at: &usize| !columns[at].generated && types::cuts_in_silence(source_type(at), columns[at].base_oid);
    if let Some(at) = (0..columns.len()).find(cuts) {
        return Err(Misfit::Cuts(at));
    }
    let binary = columns
        .iter()
        .enumerate()
        .all(|(at, ours)| ours.base_oid == source_type(at) && types::travels_in_binary(ours.base_oid));

    let (key, locator, key_index) = locate(relation, &columns, &target.indexes);
    let compares_as_bytes = |(&at, part): (&usize, &IndexKey)| {
        let (source, ours) = ((source_type(at), relation.columns[at].typmod), &columns[at]);
        part.plain && (ours.is_enum || types::keys_compare_as_bytes(source, (ours.base_oid, ours.typmod)))
    };
    let strategy = match &locator {
        _ if !target.triggers.is_empty() => Strategy::Observed,
        Locator::Unique(parts) if !key.iter().zip(parts).all(compares_as_bytes) => Strategy::Ordered,
        _ => Strategy::SetBased,
    };
    let is_own = |ours: &&TargetColumn| !ours.generated && !columns.iter().any(|sent| sent.name == ours.name);
    let is_hidden =
        |index: &Index| index.constrains && !key_index.is_some_and(|key| std::ptr::eq(key, index));
    let position = |part: &IndexKey| columns.iter().position(|column| column.name == part.column);
    let stamps = match key_index.filter(|index| index.primary && target.stamped) {
        _ if !policy.merges => None,
        Some(index) => Some(index.keys.iter().filter_map(position).collect()),
        None => return Err(Misfit::Unstamped),
    };
    Ok(Table {
        id,
        stamps,
        oid: target.oid,
        name: relation.name.clone(),
        partitioned: target.is_partitioned(),
        format: if binary { Format::Binary } else { Format::Text },
        own_columns: target.columns.iter().filter(is_own).map(|ours| ours.name.clone()).collect(),
        columns,
        key,
        full: relation.identity == Identity::Full,
        locator,
        strategy,
        hidden_dependencies: target.indexes.iter().any(is_hidden),
        commits_alone: target.triggers.iter().any(|trigger| trigger.deferrable),
        referenced_by: target.referenced_by.clone(),
        owned: target.owned,
        on_conflict: policy.on_conflict,
        on_missing: policy.on_missing.unwrap_or(if origin.partial {
            OnMissing::Skip
        } else {
            OnMissing::Stop
        }),
    })
}

fn usable<'a>(
    relation: &Relation,
    target: Option<&'a TargetTable>,
    policy: Policy,
) -> Result<&'a TargetTable, Misfit> {
    match target {
        None => Err(Misfit::MissingTable),
        Some(table) if !matches!(table.kind.as_str(), "r" | "p") => Err(Misfit::NotATable),
        Some(table) if table.unlogged => Err(Misfit::Unlogged),
        Some(table) if !table.needs_replica_role.is_empty() => {
            Err(Misfit::NeedsReplicaRole(table.needs_replica_role.clone()))
        }
        Some(table) if !table.rules.is_empty() => Err(Misfit::Rules(table.rules.clone())),
        Some(table) => {
            let is_sent = |name: &String| relation.columns.iter().any(|column| column.name == *name);
            let runs =
                table.foreign_code.iter().filter(|code| !code.default_of.as_ref().is_some_and(is_sent));
            let code: Vec<String> = runs.map(|code| code.what.clone()).collect();
            if code.is_empty() || policy.trust_table_owners {
                Ok(table)
            } else {
                Err(Misfit::ForeignCode(code))
            }
        }
    }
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
    let leading = |index: &Index, allowed: &dyn Fn(usize) -> bool| -> Vec<(usize, IndexKey)> {
        let position = |part: &IndexKey| columns.iter().position(|column| column.name == part.column);
        index
            .keys
            .iter()
            .map_while(|part| Some((position(part).filter(|&at| allowed(at))?, part.clone())))
            .collect()
    };

    // A source key needs an index on exactly its columns. Without one, any index that cannot hold NULL will do.
    let by_source_key = !full && !identity.is_empty();
    let allowed = |at: usize| match by_source_key {
        true => identity.contains(&at),
        false => columns[at].not_null && !columns[at].generated,
    };
    let unique = indexes.iter().filter(|index| index.identifies).filter_map(|index| {
        let mut parts = leading(index, &allowed);
        let whole = parts.len() == index.keys.len();
        parts.sort_by_key(|(at, _)| *at);
        parts.dedup_by_key(|(at, _)| *at);
        (whole && (!by_source_key || parts.len() == identity.len())).then_some((index, parts))
    });
    if let Some((index, parts)) = unique.min_by_key(|(index, parts)| (!index.primary, parts.len())) {
        let (key, parts) = parts.into_iter().unzip();
        return (key, Locator::Unique(parts), Some(index));
    }
    if !full && identity.is_empty() {
        return (identity, Locator::Nothing, None);
    }
    let probes = indexes.iter().map(|index| (index, leading(index, &|at| identity.contains(&at))));
    let best = probes.filter(|(_, probe)| !probe.is_empty()).max_by_key(|(index, probe)| {
        (
            index.constrains && probe.len() == index.keys.len(),
            probe.iter().all(|(at, _)| columns[*at].not_null),
            probe.len(),
        )
    });
    let probe = best.map(|(_, probe)| probe).unwrap_or_default();
    (identity, Locator::Image { probe }, None)
}
