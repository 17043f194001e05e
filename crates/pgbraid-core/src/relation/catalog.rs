//! What the two catalogs say about a table.

use serde::Deserialize;

use super::access::Exposure;
use super::conversion::Leaf;
use crate::text::TableName;

/// What the source's catalog says about a table, and the stream does not.
#[derive(Debug, Clone, Default, PartialEq, Eq, Deserialize)]
pub struct SourceDetails {
    /// The names of its generated columns.
    pub generated: Vec<String>,
    /// Whether a publication names the columns that it sends.
    pub has_column_list: bool,
    /// Its columns' types that are not built in.
    pub types: Vec<SourceType>,
}

/// A type that is not built in, as a column of the source has it.
#[derive(Debug, Clone, PartialEq, Eq, Deserialize)]
pub struct SourceType {
    /// Its OID.
    pub oid: u32,
    /// The column's length or precision, or -1.
    pub typmod: i32,
    /// What it is made of.
    pub leaves: Vec<Leaf>,
}

/// A table on the target, together with its partitions.
#[derive(Debug, Clone, Default, PartialEq, Eq, Deserialize)]
pub struct TargetTable {
    /// Its OID on the target.
    pub oid: u32,
    /// Its name.
    pub name: TableName,
    /// `pg_class.relkind`.
    pub kind: String,
    /// Whether a crash of the target empties it or one of its partitions.
    pub unlogged: bool,
    /// Its columns.
    pub columns: Vec<TargetColumn>,
    /// Its indexes, and those that exist only on partitions.
    pub indexes: Vec<Index>,
    /// Triggers that fire under pgbraid's `session_replication_role`.
    pub triggers: Vec<Trigger>,
    /// Whether a group's triggers stamp every write to it.
    pub stamped: bool,
    /// Rules that would rewrite pgbraid's statements.
    pub rules: Vec<String>,
    /// Foreign keys and triggers that behave differently because the role `replica` cannot be set.
    pub needs_replica_role: Vec<String>,
    /// The OIDs of the other tables with a foreign key to it.
    pub referenced_by: Vec<u32>,
    /// Whether pgbraid's role has its owner's privileges.
    pub owned: bool,
    /// Its owner, and the code that is attached to it.
    pub exposure: Exposure,
}

impl TargetTable {
    /// Whether its rows live in partitions.
    pub fn is_partitioned(&self) -> bool {
        self.kind == "p"
    }
}

/// A column on the target.
#[derive(Debug, Clone, Default, PartialEq, Eq, Deserialize)]
pub struct TargetColumn {
    /// Its name.
    pub name: String,
    /// The OID of its declared type.
    pub type_oid: u32,
    /// The OID of that type with domains resolved.
    pub base_oid: u32,
    /// The length or precision of the base type, or -1.
    pub typmod: i32,
    /// The base type as SQL, with no length: a cast to it never truncates.
    pub base_type: String,
    /// The base type as SQL, with its length: a cast to it gives the value as stored.
    pub stored_type: String,
    /// Whether the base type is an enum.
    pub is_enum: bool,
    /// Whether `ARRAY[value]` is a one-element array of the base type.
    pub scalar: bool,
    /// Whether it refuses NULL.
    pub not_null: bool,
    /// Whether the target computes it.
    pub generated: bool,
    /// Whether it is `GENERATED ALWAYS AS IDENTITY`, which no UPDATE may set.
    pub always_identity: bool,
    /// What the base type is made of, unless it is built in.
    pub leaves: Vec<Leaf>,
}

/// An index on the target.
#[derive(Debug, Clone, Default, PartialEq, Eq, Deserialize)]
pub struct Index {
    /// Whether it can refuse a row because of another row: a unique or exclusion index.
    pub constrains: bool,
    /// Whether `keys` identifies at most one row of the whole table at every moment.
    pub identifies: bool,
    /// Whether it is the primary key.
    pub primary: bool,
    /// The leading plain columns by which it finds any row. Empty if it is partial or invalid.
    pub keys: Vec<IndexKey>,
}

/// A column of an index.
#[derive(Debug, Clone, Default, PartialEq, Eq, Deserialize)]
pub struct IndexKey {
    /// The column's name.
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
    /// Whether it can be put off until COMMIT.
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
