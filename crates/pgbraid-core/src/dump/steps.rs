//! When each object of a schema is created.

use serde::{Deserialize, Serialize};

use super::Entry;
use crate::cutover::FENCE_PREFIX;
use crate::sql::{ident, literal};

/// Entries that describe the dump or the database, and no object in it.
const NOT_OBJECTS: [&str; 5] = ["ENCODING", "STDSTRINGS", "SEARCHPATH", "DATABASE", "DATABASE PROPERTIES"];
/// Entries that only annotate an object, and may name a role or provider that the target lacks.
const ANNOTATIONS: [&str; 4] = ["COMMENT", "ACL", "DEFAULT ACL", "SECURITY LABEL"];
/// Kinds for which `DROP kind name` has a matching `ALTER kind name OWNER TO`.
const OWNED: [&str; 21] = [
    "AGGREGATE",
    "COLLATION",
    "CONVERSION",
    "DOMAIN",
    "EVENT TRIGGER",
    "FOREIGN DATA WRAPPER",
    "FOREIGN TABLE",
    "FUNCTION",
    "MATERIALIZED VIEW",
    "OPERATOR",
    "OPERATOR CLASS",
    "OPERATOR FAMILY",
    "PROCEDURE",
    "SCHEMA",
    "SEQUENCE",
    "SERVER",
    "TABLE",
    "TEXT SEARCH CONFIGURATION",
    "TEXT SEARCH DICTIONARY",
    "TYPE",
    "VIEW",
];

/// A group of steps. Each group is complete before the next starts.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Wave {
    /// Tables and what they need, before the rows.
    Tables,
    /// The target's own indexes, which were dropped so that the rows load faster.
    SetAside,
    /// Indexes and the constraints within one table, after the rows.
    Indexes,
    /// Makes the indexes of partitioned tables valid. Changes can be applied after it.
    Attachments,
    /// Needs every table to be at the same point of the source's history.
    ForeignKeys,
    /// Triggers, rules, policies, comments and privileges.
    Rest,
    /// Statistics.
    Analyze,
}

impl Wave {
    /// Whether its steps can run in any order.
    pub fn is_parallel(self) -> bool {
        matches!(self, Self::SetAside | Self::Indexes | Self::ForeignKeys | Self::Analyze)
    }
}

/// Statements that run in one transaction.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct SchemaStep {
    /// Its place in the order.
    pub id: u32,
    /// When it runs.
    pub wave: Wave,
    /// What it creates, for people.
    pub object: String,
    /// The statements.
    pub sql: String,
    /// Gives the object its owner, or is empty.
    pub owner_sql: String,
    /// Whether the copy is sound without it.
    pub optional: bool,
}

/// The steps for a dump's entries, and one to analyze each of `tables`, which are given as SQL.
pub fn steps(entries: Vec<Entry>, tables: impl IntoIterator<Item = String>) -> Vec<SchemaStep> {
    let is_of_database =
        |entry: &Entry| ANNOTATIONS.contains(&&*entry.kind) && entry.name.starts_with("DATABASE ");
    let fence = format!(" EXECUTE FUNCTION pgbraid.{FENCE_PREFIX}");
    let is_fence = |entry: &Entry| entry.kind == "TRIGGER" && entry.create.contains(&fence);
    let objects = entries
        .into_iter()
        .filter(|entry| !NOT_OBJECTS.contains(&&*entry.kind) && !is_of_database(entry) && !is_fence(entry));
    let analyses = tables.into_iter().map(|table| SchemaStep {
        id: 0,
        wave: Wave::Analyze,
        object: format!("statistics of {table}"),
        sql: format!("ANALYZE {table};"),
        owner_sql: String::new(),
        optional: true,
    });
    objects.map(step).chain(analyses).zip(1..).map(|(step, id)| SchemaStep { id, ..step }).collect()
}

fn step(entry: Entry) -> SchemaStep {
    let optional = ANNOTATIONS.contains(&&*entry.kind);
    let wave = match &*entry.kind {
        _ if optional => Wave::Rest,
        _ if !entry.follows_rows => Wave::Tables,
        "INDEX" | "CONSTRAINT" => Wave::Indexes,
        "INDEX ATTACH" => Wave::Attachments,
        "FK CONSTRAINT" => Wave::ForeignKeys,
        _ => Wave::Rest,
    };
    let owned = entry.drop.strip_prefix("DROP ").map(|name| name.trim_end().trim_end_matches(';'));
    let owner_sql = match owned.map(|name| name.strip_suffix(" CASCADE").unwrap_or(name)) {
        Some(name) if OWNED.contains(&&*entry.kind) && !entry.owner.is_empty() => {
            format!("ALTER {name} OWNER TO {};", ident(&entry.owner))
        }
        _ => String::new(),
    };
    let sql = match &*entry.access_method {
        "" => entry.create,
        method => format!("SET LOCAL default_table_access_method = {};\n{}", literal(method), entry.create),
    };
    SchemaStep {
        id: 0,
        wave,
        object: format!("{} {}", entry.kind.to_lowercase(), entry.name),
        sql,
        owner_sql,
        optional,
    }
}
