//! What the two catalogs say about a table.

use serde::Deserialize;

use super::access::Exposure;
use super::conversion::Leaf;
use super::types::FIRST_LOCAL_OID;
use crate::protocol::{Relation, RelationColumn};
use crate::text::TableName;

#[derive(Debug, Clone, Default, PartialEq, Eq, Deserialize)]
pub struct SourceColumn {
    pub name: String,
    /// The value that it has in the rows that are older than the column, unless that is NULL. Only a link of a
    /// group reads it.
    pub older_value: Option<String>,
}

/// What the source's catalog says about a table, and the stream does not.
#[derive(Debug, Clone, Default, PartialEq, Eq, Deserialize)]
pub struct SourceDetails {
    /// The columns that the table has now.
    pub columns: Vec<SourceColumn>,
    pub generated: Vec<String>,
    pub has_column_list: bool,
    pub types: Vec<SourceType>,
}

impl SourceDetails {
    /// The details under `--follow-schema`. The source's catalog may be ahead of the stream, and the target's is not.
    pub fn mirroring(relation: &Relation, target: &TargetTable) -> Self {
        let of = |sent: &RelationColumn| {
            let ours = target
                .columns
                .iter()
                .find(|ours| ours.name == sent.name && sent.type_oid >= FIRST_LOCAL_OID)?;
            let built_in = || vec![Leaf::built_in(ours.base_oid, ours.typmod, &ours.stored_type)];
            let leaves = if ours.leaves.is_empty() { built_in() } else { ours.leaves.clone() };
            Some(SourceType { oid: sent.type_oid, typmod: sent.typmod, leaves })
        };
        let generated = target.columns.iter().filter(|ours| ours.generated).map(|ours| ours.name.clone());
        Self {
            columns: target
                .columns
                .iter()
                .map(|ours| SourceColumn { name: ours.name.clone(), older_value: None })
                .collect(),
            generated: generated.collect(),
            has_column_list: false,
            types: relation.columns.iter().filter_map(of).collect(),
        }
    }
}

/// A type that is not built in, as a column of the source has it.
#[derive(Debug, Clone, PartialEq, Eq, Deserialize)]
pub struct SourceType {
    pub oid: u32,
    /// The column's length or precision, or -1.
    pub typmod: i32,
    pub leaves: Vec<Leaf>,
}

/// A table on the target, together with its partitions. It counts as unlogged if any of them is.
#[derive(Debug, Clone, Default, PartialEq, Eq, Deserialize)]
pub struct TargetTable {
    pub oid: u32,
    pub name: TableName,
    /// `pg_class.relkind`.
    pub kind: String,
    pub unlogged: bool,
    pub columns: Vec<TargetColumn>,
    /// The table's indexes, and those that exist only on partitions.
    pub indexes: Vec<Index>,
    /// Triggers that fire under pgbraid's `session_replication_role`.
    pub triggers: Vec<Trigger>,
    /// Whether a group's triggers stamp every write to the table.
    pub stamped: bool,
    /// Rules that would rewrite pgbraid's statements.
    pub rules: Vec<String>,
    /// Foreign keys and triggers that behave differently because pgbraid may not set `session_replication_role`.
    pub needs_replica_role: Vec<String>,
    /// The OIDs of the other tables with a foreign key to this one.
    pub referenced_by: Vec<u32>,
    /// Whether pgbraid's role has the privileges of the table's owner.
    pub owned: bool,
    pub exposure: Exposure,
}

impl TargetTable {
    pub fn is_partitioned(&self) -> bool {
        self.kind == "p"
    }
}

#[derive(Debug, Clone, Default, PartialEq, Eq, Deserialize)]
pub struct TargetColumn {
    pub name: String,
    pub type_oid: u32,
    /// The declared type, with domains resolved.
    pub base_oid: u32,
    /// The length or precision of the base type, or -1.
    pub typmod: i32,
    /// The base type as SQL, with no length: a cast to it never truncates.
    pub base_type: String,
    /// The base type as SQL, with its length: a cast to it gives the value as stored.
    pub stored_type: String,
    pub is_enum: bool,
    /// Whether `ARRAY[value]` is a one-element array of the base type.
    pub scalar: bool,
    pub not_null: bool,
    pub generated: bool,
    /// Whether the column is `GENERATED ALWAYS AS IDENTITY`, which no UPDATE may set.
    pub always_identity: bool,
    /// The simple types inside the base type. It is empty for a built-in type.
    pub leaves: Vec<Leaf>,
}

#[derive(Debug, Clone, Default, PartialEq, Eq, Deserialize)]
pub struct Index {
    /// Whether this is a unique or exclusion index, which can refuse a row because of another row.
    pub constrains: bool,
    /// Whether `keys` identifies at most one row of the whole table at every moment.
    pub identifies: bool,
    pub primary: bool,
    /// The leading columns that are not expressions. It is empty if the index is partial or invalid, and so may lack
    /// rows.
    pub keys: Vec<IndexKey>,
}

#[derive(Debug, Clone, Default, PartialEq, Eq, Deserialize)]
pub struct IndexKey {
    pub column: String,
    /// The index's equality as SQL, such as `OPERATOR(public.=)`.
    pub operator: String,
    /// The index's collation as SQL, if it has one.
    pub collation: Option<String>,
    /// Whether the operator class is the type's default and the collation is deterministic.
    pub plain: bool,
}

/// A trigger that fires for pgbraid.
#[derive(Debug, Clone, Default, PartialEq, Eq, Deserialize)]
pub struct Trigger {
    pub deferrable: bool,
}

/// How many of a table's changes the publications send.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Coverage {
    /// Every change to the rows that they send.
    #[default]
    Whole,
    /// Some kind of change is left out, so a row to update may be missing.
    Partial,
    /// The row filters differ by the kind of change, so a row to insert may also be there already.
    UnevenFilters,
}
