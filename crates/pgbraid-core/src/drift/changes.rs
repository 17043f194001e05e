//! Compares two shapes of a table, and lists the changes that may have altered its rows without sending them.

use std::fmt;

use hashbrown::HashMap;
use serde::{Deserialize, Serialize};

use super::shape::{Column, Partition, Shape};
use crate::relation::types::{TEXT, VARCHAR};
use crate::text::{ident, literal};

/// The state stores these, so their names and fields change only through a migration.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum SchemaChange {
    /// The older rows have the value `missing` in the new column.
    ColumnAdded {
        name: String,
        missing: Option<String>,
    },
    ColumnDropped(String),
    ColumnRenamed {
        from: String,
        to: String,
    },
    /// The name now belongs to another column.
    ColumnReplaced(String),
    ColumnRewritten(String),
    /// Columns were altered in place. One may have a new type, or two may have traded names and traded them back.
    ColumnsAltered,
    /// `columns` are those that may be of this type.
    LabelRenamed {
        type_name: String,
        from: String,
        to: String,
        columns: Vec<String>,
    },
    TypeAltered,
    /// The table has a new file, for a reason that the catalog does not tell.
    Rewritten,
    PartitionAttached(String),
    PartitionRemoved(String),
    PartitionRewritten(String),
    PartitionIdentity(String),
    /// The stream had rows from a partition that no look has seen.
    PartitionUnseen,
    PublicationAltered,
    /// The table may have left the schema or the parent through which it is published, and come back.
    Moved,
    /// The table joined the stream with no copy, so the target lacks its earlier rows.
    Joined,
    /// On the target, `pgbraid accept --undo` was run.
    NoLongerAccepted,
}

impl SchemaChange {
    /// Whether the change is known to be one that the stream does not carry. The others are often harmless.
    pub fn is_certain(&self) -> bool {
        !matches!(
            self,
            Self::ColumnAdded { .. }
                | Self::ColumnDropped(_)
                | Self::ColumnsAltered
                | Self::TypeAltered
                | Self::Rewritten
                | Self::PartitionRewritten(_)
                | Self::PublicationAltered
                | Self::Moved
                | Self::NoLongerAccepted
        )
    }

    /// The name of the column that the change may have added.
    pub fn may_add_column(&self) -> Option<&str> {
        match self {
            Self::ColumnAdded { name, .. } | Self::ColumnReplaced(name) | Self::ColumnRewritten(name) => {
                Some(name)
            }
            _ => None,
        }
    }

    /// The columns whose values the change may have altered, if it has neither added nor removed a row.
    pub(super) fn columns(&self) -> Option<&[String]> {
        match self {
            Self::ColumnAdded { name, .. }
            | Self::ColumnRenamed { to: name, .. }
            | Self::ColumnReplaced(name)
            | Self::ColumnRewritten(name) => Some(std::slice::from_ref(name)),
            Self::LabelRenamed { columns, .. } => Some(columns),
            Self::ColumnDropped(_) | Self::ColumnsAltered | Self::TypeAltered => Some(&[]),
            _ => None,
        }
    }
}

impl fmt::Display for SchemaChange {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::ColumnAdded { name, .. } => write!(f, "column {} was added", ident(name)),
            Self::ColumnDropped(name) => write!(f, "column {} was dropped", ident(name)),
            Self::ColumnRenamed { from, to } => {
                write!(f, "column {} was renamed to {}", ident(from), ident(to))
            }
            Self::ColumnReplaced(name) => write!(
                f,
                "column {} was dropped and added again, or replaced by a renamed column",
                ident(name)
            ),
            Self::ColumnRewritten(name) => write!(f, "column {} was rewritten or added", ident(name)),
            Self::ColumnsAltered => f.write_str("columns were altered"),
            Self::LabelRenamed { type_name, from, to, .. } => {
                write!(f, "label {} of {type_name} was renamed to {}", literal(from), literal(to))
            }
            Self::TypeAltered => f.write_str("the type of a column was altered"),
            Self::Rewritten => f.write_str("the table was rewritten, or was unlogged for a while"),
            Self::PartitionAttached(name) => write!(f, "partition {name} was attached"),
            Self::PartitionRemoved(name) => write!(f, "partition {name} was detached or dropped"),
            Self::PartitionRewritten(name) => write!(f, "partition {name} was truncated or rewritten"),
            Self::PartitionIdentity(name) => {
                write!(f, "partition {name} got another replica identity than the table")
            }
            Self::PartitionUnseen => f.write_str("a partition came and went"),
            Self::PublicationAltered => f.write_str("a publication was altered"),
            Self::Moved => f.write_str("the table may have been unpublished for a while"),
            Self::Joined => f.write_str("the table was newly published"),
            Self::NoLongerAccepted => f.write_str("its differences are no longer accepted"),
        }
    }
}

pub fn source_changes(before: &Shape, now: &Shape) -> Vec<SchemaChange> {
    let mut changes = value_changes(before, now);
    let is_explained = changes.iter().any(|it| matches!(it, SchemaChange::ColumnRewritten(_)));
    let is_listed = now.listings.iter().any(|row| before.listings.contains(row));
    if !is_explained && !is_listed && now.file.may_be_rewritten(before.file) {
        changes.push(SchemaChange::Rewritten);
    }
    let is_altered = |column: &&Column| {
        before
            .column(&column.name)
            .is_some_and(|old| old.number == column.number && old.version != column.version)
    };
    if !is_explained && now.columns.iter().filter(is_altered).count() > 1 {
        changes.push(SchemaChange::ColumnsAltered);
    }
    for (old, partition) in paired_partitions(before, now) {
        let name = || partition.name.clone();
        match old {
            None if !partition.is_native => changes.push(SchemaChange::PartitionAttached(name())),
            // The source sends no TRUNCATE of a single partition.
            Some(old) if old.file != partition.file && !is_explained => {
                changes.push(SchemaChange::PartitionRewritten(name()))
            }
            _ => {}
        }
        if partition.has_other_identity && old.is_none_or(|old| !old.has_other_identity) {
            changes.push(SchemaChange::PartitionIdentity(name()));
        }
    }
    changes.extend(removed_partitions(before, now));
    let has_new_version =
        |&(oid, version): &(u32, u32)| before.publications.iter().any(|old| old.0 == oid && old.1 != version);
    if now.publications.iter().any(has_new_version) {
        changes.push(SchemaChange::PublicationAltered);
    }
    if !is_listed && before.membership.is_some() && now.membership != before.membership {
        changes.push(SchemaChange::Moved);
    }
    changes
}

/// The target's new files are left alone, because apply makes them too. So are its own columns, until one is sent.
pub fn target_changes(before: &Shape, now: &Shape) -> Vec<SchemaChange> {
    let is_new = |name: &String| before.column(name).is_none() && !before.former_columns.contains(name);
    let mut changes = value_changes(before, now);
    changes.retain(|change| match change {
        SchemaChange::ColumnAdded { name, .. } | SchemaChange::ColumnRewritten(name) => !is_new(name),
        _ => true,
    });
    let dropped = before.columns.iter().filter(|old| now.columns.iter().all(|it| it.number != old.number));
    changes.extend(dropped.map(|old| SchemaChange::ColumnDropped(old.name.clone())));
    let attached =
        paired_partitions(before, now).filter(|(old, partition)| old.is_none() && !partition.is_native);
    changes.extend(attached.map(|(_, partition)| SchemaChange::PartitionAttached(partition.name.clone())));
    changes.extend(removed_partitions(before, now));
    changes
}

/// The changes to columns and to their types.
fn value_changes(before: &Shape, now: &Shape) -> Vec<SchemaChange> {
    let mut changes = Vec::new();
    let is_rewritten = now.file.may_be_rewritten(before.file)
        || paired_partitions(before, now)
            .any(|(old, it)| old.is_some_and(|old| it.file.may_be_rewritten(old.file)));
    for Column { number, name, version, type_oid, missing, .. } in &now.columns {
        let old = before.columns.iter().find(|old| old.number == *number);
        let was_taken = before.column(name).is_some_and(|it| it.number != *number)
            || before.former_columns.contains(name);
        if let Some(old) = old.filter(|old| old.name != *name) {
            changes.push(SchemaChange::ColumnRenamed { from: old.name.clone(), to: name.clone() });
        }
        let is_text = |oid| matches!(oid, TEXT | VARCHAR);
        changes.extend(match old {
            _ if was_taken => Some(SchemaChange::ColumnReplaced(name.clone())),
            // Any new file stores the value that was missing, so the catalog no longer has it.
            None if now.file != before.file || is_rewritten => {
                Some(SchemaChange::ColumnRewritten(name.clone()))
            }
            None => Some(SchemaChange::ColumnAdded { name: name.clone(), missing: missing.clone() }),
            Some(old) if old.version == *version => None,
            // VACUUM FULL also gives the column a new version, when it clears the missing value.
            Some(old)
                if is_rewritten
                    && old.missing.is_some()
                    && now.file.toast == 0
                    && old.type_oid == *type_oid =>
            {
                Some(SchemaChange::ColumnsAltered)
            }
            Some(_) if is_rewritten => Some(SchemaChange::ColumnRewritten(name.clone())),
            Some(old) if old.type_oid != *type_oid && !(is_text(old.type_oid) && is_text(*type_oid)) => {
                Some(SchemaChange::ColumnsAltered)
            }
            Some(_) => None,
        });
    }
    let labels: HashMap<u32, _> = before.labels.iter().map(|label| (label.oid, label)).collect();
    for (old, now_label) in now.labels.iter().filter_map(|label| Some((labels.get(&label.oid)?, label))) {
        if old.label != now_label.label {
            let own_types = now.columns.iter().filter(|column| column.type_oid >= FIRST_USER_OID);
            changes.push(SchemaChange::LabelRenamed {
                type_name: now_label.type_name.clone(),
                from: old.label.clone(),
                to: now_label.label.clone(),
                columns: own_types.map(|column| column.name.clone()).collect(),
            });
        } else if old.version != now_label.version {
            changes.push(SchemaChange::TypeAltered);
        }
    }
    if now
        .composites
        .iter()
        .any(|(oid, parts)| before.composites.iter().any(|old| old.0 == *oid && old.1 != *parts))
    {
        changes.push(SchemaChange::TypeAltered);
    }
    changes
}

const FIRST_USER_OID: u32 = 16_384;

/// Each partition, with its earlier self if it has stayed attached since `before`.
fn paired_partitions<'a>(
    before: &'a Shape,
    now: &'a Shape,
) -> impl Iterator<Item = (Option<&'a Partition>, &'a Partition)> {
    let earlier: HashMap<_, _> = before.partitions.iter().map(|it| ((it.oid, it.attachment), it)).collect();
    now.partitions.iter().map(move |it| (earlier.get(&(it.oid, it.attachment)).copied(), it))
}

fn removed_partitions<'a>(before: &'a Shape, now: &'a Shape) -> impl Iterator<Item = SchemaChange> {
    let removed = paired_partitions(now, before).filter(|(later, _)| later.is_none());
    removed.map(|(_, partition)| SchemaChange::PartitionRemoved(partition.name.clone()))
}

#[cfg(test)]
mod tests {
    use super::super::shape::File;
    use super::*;

    fn table(toast: u32, listings: &[u32]) -> Shape {
        let column = |number, name: &str| Column {
            number,
            name: name.into(),
            version: 1,
            type_oid: 23,
            ..Column::default()
        };
        let columns = vec![column(1, "id"), column(2, "v")];
        Shape { file: File { node: 1, toast }, columns, listings: listings.into(), ..Shape::default() }
    }

    fn after(before: &Shape, change: impl FnOnce(&mut Shape)) -> Vec<SchemaChange> {
        let mut now = before.clone();
        change(&mut now);
        source_changes(before, &now)
    }

    #[test]
    fn a_new_file_is_in_doubt_only_if_the_table_could_have_been_unlogged() {
        let new_file = |shape: &mut Shape| shape.file.node = 2;
        assert_eq!(after(&table(0, &[7]), new_file), []);
        assert_eq!(after(&table(5, &[]), new_file), []);
        assert_eq!(after(&table(0, &[]), new_file), [SchemaChange::Rewritten]);
        assert_eq!(
            after(&table(5, &[]), |it| it.file = File { node: 2, toast: 6 }),
            [SchemaChange::Rewritten]
        );
    }

    #[test]
    fn a_column_with_a_new_version_is_rewritten_only_with_a_new_file() {
        assert_eq!(after(&table(0, &[7]), |it| it.columns[1].version = 2), []);
        let rewrite = |it: &mut Shape| (it.columns[1].version, it.file.node) = (2, 2);
        assert_eq!(after(&table(0, &[7]), rewrite), [SchemaChange::ColumnRewritten("v".into())]);
    }

    #[test]
    fn a_name_that_comes_back_after_a_look_is_another_column() {
        let first = table(0, &[7]);
        let without = Shape { columns: first.columns[..1].into(), ..first.clone() }.following(&first);
        assert_eq!(source_changes(&first, &without), []);
        let again = after(&without, |it| it.columns.push(Column { number: 3, ..first.columns[1].clone() }));
        assert_eq!(again, [SchemaChange::ColumnReplaced("v".into())]);
    }

    #[test]
    fn a_partition_is_harmless_only_if_it_was_created_as_one() {
        let partition = |is_native| Partition { oid: 9, name: "p".into(), is_native, ..Partition::default() };
        assert_eq!(after(&table(0, &[7]), |it| it.partitions.push(partition(true))), []);
        let attached = after(&table(0, &[7]), |it| it.partitions.push(partition(false)));
        assert_eq!(attached, [SchemaChange::PartitionAttached("p".into())]);
    }
}
