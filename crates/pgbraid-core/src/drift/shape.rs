//! What a server's catalog says about the storage of a table. A *version* is the `xmin` of a catalog row.

use serde::{Deserialize, Serialize};

use crate::ddl::{ColumnFacts, TableFacts};

/// The query catalog/shapes.sql gives each of these structs as an array of its fields, in this order.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Shape {
    pub oid: u32,
    pub(super) file: File,
    pub(super) columns: Vec<Column>,
    /// The partitions at every level below the table.
    pub(super) partitions: Vec<Partition>,
    /// The labels of the enums that the columns are made of.
    pub(super) labels: Vec<Label>,
    /// The OID and the attribute numbers of each composite type that the columns are made of.
    pub(super) composites: Vec<(u32, Vec<i16>)>,
    /// The OID and version of each publication that may hold the table.
    pub(super) publications: Vec<(u32, u32)>,
    /// The rows of `pg_publication_rel` that name the table. While one exists, the table cannot be set unlogged.
    pub(super) listings: Vec<u32>,
    /// The versions of the rows that put the table into its schema and under its parents, if it is published only
    /// through those.
    pub(super) membership: Option<String>,
    /// The names that columns have had and no longer have. The target may still hold their old values.
    #[serde(default)]
    pub(super) former_columns: Vec<String>,
}

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize)]
pub(super) struct File {
    pub(super) node: u32,
    /// The OID of the TOAST table, or 0.
    pub(super) toast: u32,
}

#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
pub(super) struct Column {
    pub(super) number: i16,
    pub(super) name: String,
    pub(super) version: u32,
    pub(super) type_oid: u32,
    /// `attmissingval`: the value in the rows that are older than the column.
    pub(super) missing: Option<String>,
    /// Whether a default of its own, or of its type, may have filled those rows in.
    pub(super) may_have_default: bool,
}

#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
pub(super) struct Partition {
    pub(super) oid: u32,
    pub(super) name: String,
    pub(super) file: File,
    /// The version of its row in `pg_inherits`.
    pub(super) attachment: u32,
    /// Whether it was created as a partition and has its first file, so that all its rows came through its parent.
    pub(super) is_native: bool,
    /// Whether its changes would lack columns of the table's replica identity.
    pub(super) has_other_identity: bool,
}

#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
pub(super) struct Label {
    pub(super) oid: u32,
    /// The enum's name as SQL.
    pub(super) type_name: String,
    pub(super) label: String,
    pub(super) version: u32,
}

impl File {
    /// Whether `ALTER TABLE` may have rewritten the rows since `before`. That makes a new TOAST table, which `TRUNCATE`,
    /// `VACUUM FULL` and `CLUSTER` do not.
    pub(super) fn may_be_rewritten(self, before: Self) -> bool {
        self.node != before.node && (self.toast == 0 || self.toast != before.toast)
    }
}

impl Shape {
    pub fn partition_oids(&self) -> impl Iterator<Item = u32> {
        self.partitions.iter().map(|partition| partition.oid)
    }

    /// Adds what only the earlier shapes of the table could tell.
    #[must_use]
    pub fn following(mut self, before: &Self) -> Self {
        let earlier = before.former_columns.iter().chain(before.columns.iter().map(|column| &column.name));
        self.former_columns = earlier.filter(|name| self.column(name).is_none()).cloned().collect();
        self
    }

    /// The shape after a command that the target has followed. A look then finds only what no command explains.
    #[must_use]
    pub fn after_ddl(self, table: &TableFacts) -> Self {
        let file = File { node: table.file.0, toast: table.file.1 };
        let is_explained =
            table.is_created || table.rewrite_reason.is_some() || !file.may_be_rewritten(self.file);
        let column = |it: &ColumnFacts| Column {
            number: it.number,
            name: it.name.clone(),
            version: it.version,
            type_oid: it.type_oid,
            missing: it.missing.clone(),
            may_have_default: true,
        };
        Self {
            oid: table.oid,
            file: if is_explained { file } else { self.file },
            columns: table.columns.iter().map(column).collect(),
            publications: self.publications,
            ..Self::default()
        }
    }

    /// Whether the table has a column of this name, with this value in the rows that are older than the column.
    pub fn fills_in(&self, name: &str, missing: Option<&str>) -> bool {
        let agrees =
            |it: &Column| it.missing.as_deref() == missing && (missing.is_some() || !it.may_have_default);
        self.partitions.is_empty() && self.column(name).is_some_and(agrees)
    }

    pub(super) fn column(&self, name: &str) -> Option<&Column> {
        self.columns.iter().find(|column| column.name == name)
    }
}
