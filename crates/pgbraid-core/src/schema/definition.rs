//! Writes the statements that bring a target table in line with the source's. They are hints, and are never run.
//!
//! Every name, type and expression here is SQL, as the server has quoted it.

use serde::{Deserialize, Serialize};

use super::retype;
use crate::drift::SchemaChange;
use crate::relation::Misfit;
use crate::text::{TableName, ident, join, literal};

#[derive(Debug, Clone, Default, Deserialize)]
pub struct Definition {
    pub oid: u32,
    pub name: TableName,
    pub columns: Vec<ColumnDefinition>,
    /// The OID and the name of the table that it is a partition of, and its bound.
    pub parent: Option<(u32, TableName, String)>,
    /// The table on which its columns are altered: itself, or the root of its partition tree.
    pub root: TableName,
    /// What follows `PARTITION BY`.
    pub partition_key: Option<String>,
    /// The OIDs and names of its partitions at every level, each after its parent.
    pub partitions: Vec<(u32, TableName)>,
    /// The clauses of the valid constraints that it does not inherit, except for foreign keys.
    pub constraints: Vec<String>,
    /// The statements that add its own indexes, and that give it its sequences.
    pub additions: Vec<String>,
    /// The statements that give it its owner, its row security and its grants.
    pub access: Vec<String>,
    /// The roles that those name.
    pub roles: Vec<String>,
}

#[derive(Debug, Clone, Default, Deserialize)]
pub struct ColumnDefinition {
    /// The name itself, not quoted.
    pub name: String,
    /// The type, with its collation.
    pub declared: String,
    pub default: Option<String>,
    /// The clause of a generated or identity column.
    pub generation: Option<String>,
    pub not_null: bool,
    /// The value in the rows that are older than the column, as text.
    pub missing: Option<String>,
    /// The sequence that the default uses.
    pub sequence: Option<String>,
    /// The types that it is made of and that are not built in, each after those that it needs.
    pub types: Vec<TypeDefinition>,
}

#[derive(Debug, Clone, Default, PartialEq, Eq, Deserialize)]
pub struct TypeDefinition {
    pub name: String,
    pub creation: String,
    /// Its labels in their order, if it is an enum.
    pub labels: Vec<String>,
}

/// The name of an enum on the target, and its labels.
pub type Enum = (String, Vec<String>);

/// Something that a table's definition names, and that has to exist first.
#[derive(Debug, Clone, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(rename_all = "lowercase", tag = "kind", content = "name")]
pub enum Prerequisite {
    Role(String),
    Schema(String),
    Type(String),
}

/// The prerequisites that the target lacks.
type Lacking<'a> = &'a [Prerequisite];

impl ColumnDefinition {
    fn clause(&self, default: Option<&str>, not_null: bool) -> String {
        let default = default.map(|default| format!("DEFAULT {default}")).or(self.generation.clone());
        let words = [ident(&self.name), self.declared.clone()].into_iter().chain(default);
        words.chain(not_null.then(|| "NOT NULL".into())).collect::<Vec<_>>().join(" ")
    }

    /// The subcommand that adds the column so that the older rows get the source's value, where the catalog has that, and
    /// the one that then gives it its real default.
    fn addition(&self) -> (String, Option<String>) {
        let default = self.missing.as_deref().map(literal).or(self.default.clone());
        // Without a default, the source has filled the column in later, and the stream brings that.
        let not_null = self.not_null && (default.is_some() || self.generation.is_some());
        let later = match (&self.missing, &self.default) {
            (None, _) => None,
            (Some(missing), Some(default)) if missing == default => None,
            (Some(_), None) => Some("DROP DEFAULT".into()),
            (Some(_), Some(default)) => Some(format!("SET DEFAULT {default}")),
        };
        let addition = format!("ADD COLUMN {}", self.clause(default.as_deref(), not_null));
        (addition, later.map(|it| format!("ALTER COLUMN {} {it}", ident(&self.name))))
    }

    fn prerequisites(&self, lacks: Lacking<'_>) -> impl Iterator<Item = String> {
        let types = self
            .types
            .iter()
            .filter(move |it| lacks.contains(&Prerequisite::Type(it.name.clone())))
            .map(|it| it.creation.clone());
        types.chain(self.sequence.iter().map(|name| format!("CREATE SEQUENCE IF NOT EXISTS {name};")))
    }
}

impl Definition {
    /// If the target's table is a partition in another way than this one, the statement that detaches it. With it comes
    /// the one that attaches it again, if only its bound differs.
    pub fn reattachment(&self, target: &Self) -> Option<(String, Option<String>)> {
        let (name, (_, parent, bound)) = (&target.name, target.parent.as_ref()?);
        let wanted = self.parent.as_ref().filter(|(_, it, _)| it == parent).map(|(_, _, bound)| bound);
        let attach = wanted.map(|bound| format!("ALTER TABLE {parent} ATTACH PARTITION {name} {bound};"));
        (wanted != Some(bound)).then(|| (format!("ALTER TABLE {parent} DETACH PARTITION {name};"), attach))
    }

    fn column(&self, name: &str) -> Option<&ColumnDefinition> {
        self.columns.iter().find(|column| column.name == name)
    }

    pub fn types(&self) -> impl Iterator<Item = &TypeDefinition> {
        self.columns.iter().flat_map(|column| &column.types)
    }

    pub fn prerequisites(&self) -> impl Iterator<Item = Prerequisite> {
        let types = self.types().map(|it| Prerequisite::Type(it.name.clone()));
        let roles = self.roles.iter().cloned().map(Prerequisite::Role);
        types.chain(roles).chain([Prerequisite::Schema(ident(&self.name.schema))])
    }

    /// Creates the table. With `is_partition`, the target has its parent.
    pub fn creation(&self, is_partition: bool, lacks: Lacking<'_>) -> Vec<String> {
        let (name, schema) = (&self.name, ident(&self.name.schema));
        let roles = self.roles.iter().filter(|&role| lacks.contains(&Prerequisite::Role(role.clone())));
        let mut statements: Vec<String> = roles.map(|role| format!("CREATE ROLE {role};")).collect();
        statements.extend(
            lacks.contains(&Prerequisite::Schema(schema.clone())).then(|| format!("CREATE SCHEMA {schema};")),
        );
        let body = match self.parent.as_ref().filter(|_| is_partition) {
            Some((_, parent, bound)) if self.constraints.is_empty() => {
                format!("PARTITION OF {parent} {bound}")
            }
            Some((_, parent, bound)) => {
                format!("PARTITION OF {parent} ({}) {bound}", join(&self.constraints))
            }
            None => {
                statements.extend(self.columns.iter().flat_map(|column| column.prerequisites(lacks)));
                let columns = self.columns.iter().map(|it| it.clause(it.default.as_deref(), it.not_null));
                format!("({})", join(columns.chain(self.constraints.iter().cloned())))
            }
        };
        let key = self.partition_key.iter().map(|key| format!(" PARTITION BY {key}")).collect::<String>();
        statements.push(format!("CREATE TABLE {name} {body}{key};"));
        statements.extend(self.additions.iter().chain(&self.access).cloned());
        statements
    }

    /// The name and the type of each generated column that `changes` have added, and that `target` lacks.
    pub fn new_generated(&self, target: &Self, changes: &[SchemaChange]) -> Vec<(&str, &str)> {
        let is_new = |name: &str| changes.iter().any(|change| change.may_add_column() == Some(name));
        let generated = self.columns.iter().filter(|it| it.generation.is_some());
        let lacking = generated.filter(|it| is_new(&it.name) && target.column(&it.name).is_none());
        lacking.map(|it| (&*it.name, &*it.declared)).collect()
    }

    /// Gives `target` the columns that are `sent`, each of which is a name and a type. This is the source's table now,
    /// and may no longer have some of them. `changes` are those that it has had.
    pub fn column_additions(
        &self,
        target: &Self,
        sent: &[(&str, &str)],
        changes: &[SchemaChange],
        lacks: Lacking<'_>,
    ) -> Vec<String> {
        let (table, mut statements) = (&target.root, Vec::new());
        let mut names: Vec<&str> = target.columns.iter().map(|column| &*column.name).collect();
        let is_sent = |name: &str| sent.iter().any(|(sent, _)| *sent == name);
        for &(wanted, _) in sent {
            let spare = |name: &&str| !is_sent(name) && is_same_column(name, wanted, changes);
            if !names.contains(&wanted)
                && let Some(name) = names.iter_mut().find(|name| spare(name))
            {
                statements.push(format!(
                    "ALTER TABLE {table} RENAME COLUMN {} TO {};",
                    ident(name),
                    ident(wanted)
                ));
                *name = wanted;
            }
        }
        let (mut additions, mut defaults) = (Vec::new(), Vec::new());
        for &(name, declared) in sent.iter().filter(|(name, _)| !names.contains(name)) {
            let gone =
                ColumnDefinition { name: name.into(), declared: declared.into(), ..Default::default() };
            let column = self.column(name).unwrap_or(&gone);
            statements.extend(column.prerequisites(lacks));
            let (addition, default) = column.addition();
            additions.push(addition);
            defaults.extend(default);
        }
        let commands = [additions, defaults].into_iter().filter(|commands| !commands.is_empty());
        statements.extend(commands.map(|commands| format!("ALTER TABLE {table} {};", join(commands))));
        statements
    }

    /// Makes `target` take the kind of row that it has refused, as far as its columns differ from this table's.
    pub fn column_fixes(&self, target: &Self, misfit: &Misfit) -> Vec<String> {
        let alter = |column: &ColumnDefinition, how: &str| {
            format!("ALTER TABLE {} ALTER COLUMN {} {how};", target.root, ident(&column.name))
        };
        let pairs = target.columns.iter().map(|ours| (ours, self.column(&ours.name)));
        match misfit {
            Misfit::Null => {
                let is_filled = |ours: &ColumnDefinition| ours.default.is_some() || ours.generation.is_some();
                let refusing = pairs.filter(|(ours, theirs)| {
                    ours.not_null && !theirs.map_or(is_filled(ours), |it| it.not_null)
                });
                refusing.map(|(ours, _)| alter(ours, "DROP NOT NULL")).collect()
            }
            Misfit::Value => {
                let both = pairs.filter_map(|(ours, theirs)| Some((ours, theirs?)));
                both.filter(|(ours, theirs)| ours.declared != theirs.declared && theirs.types.is_empty())
                    .map(|(ours, theirs)| retype(&ours.name, &ours.declared, &theirs.declared))
                    .map(|subcommand| format!("ALTER TABLE {} {subcommand};", target.root))
                    .collect()
            }
            Misfit::NoPartition => Vec::new(),
        }
    }

    /// Gives the `target`'s enums the labels that this table's have.
    pub fn label_fixes(&self, target: &[Enum], changes: &[SchemaChange]) -> Vec<String> {
        let mut statements = Vec::new();
        let mut enums: Vec<&TypeDefinition> = self.types().collect();
        enums.sort_by_key(|it| &it.name);
        enums.dedup();
        for TypeDefinition { name, labels, .. } in enums {
            let Some((_, ours)) = target.iter().find(|it| it.0 == *name) else { continue };
            let renames = changes.iter().filter_map(|change| match change {
                SchemaChange::LabelRenamed { type_name, from, to, .. } if type_name == name => {
                    Some((&**from, &**to))
                }
                _ => None,
            });
            // Going backwards, each label can be put before the one that follows it.
            for (at, label) in labels.iter().enumerate().rev().filter(|(_, label)| !ours.contains(label)) {
                let mut former = ours.iter().filter(|old| !labels.contains(old));
                let place =
                    labels.get(at + 1).map(|next| format!(" BEFORE {}", literal(next))).unwrap_or_default();
                statements.push(match former.find(|old| newest_name(old, renames.clone()) == label) {
                    Some(old) => {
                        format!("ALTER TYPE {name} RENAME VALUE {} TO {};", literal(old), literal(label))
                    }
                    None => format!("ALTER TYPE {name} ADD VALUE {}{place};", literal(label)),
                });
            }
        }
        statements
    }
}

fn newest_name<'a, 'b: 'a>(name: &'a str, renames: impl Iterator<Item = (&'b str, &'b str)>) -> &'a str {
    renames.fold(name, |name, (from, to)| if name == from { to } else { name })
}

/// Whether the source's column has had both names. The target can be behind the stream, or ahead of it.
fn is_same_column(one: &str, other: &str, changes: &[SchemaChange]) -> bool {
    let renames = changes.iter().filter_map(|change| match change {
        SchemaChange::ColumnRenamed { from, to } => Some((&**from, &**to)),
        _ => None,
    });
    newest_name(one, renames.clone()) == newest_name(other, renames)
}
