//! Why a source table does not match the target's table, and what to do about it.

use super::access::Denial;
use crate::Problem;
use crate::protocol::{Identity, Relation};
use crate::text::{TableName, ident, join, list, with_tables};

#[derive(Debug, Clone, PartialEq, Eq)]
pub enum SchemaMismatch {
    MissingTable,
    /// The name belongs to something else, such as a view or a foreign table.
    NotATable,
    /// A crash of the target would empty the table, and pgbraid would not notice.
    Unlogged,
    /// The target lacks the columns at these positions.
    MissingColumns(Vec<usize>),
    /// The target's type for the column at this position would round or cut values, and no check can tell which.
    LossyColumn(usize),
    /// The source stores the column at this position, and the target generates it.
    TargetGenerates(usize),
    /// The target stores this column, and the source generates it and does not send it.
    SourceGenerates(String),
    /// The source's table or the target's was renamed, and the other was not. This is the target's name.
    Renamed(TableName),
    Rules(Vec<String>),
    /// These triggers and foreign keys need `session_replication_role`.
    NeedsReplicaRole(Vec<String>),
    /// This code would run with more privileges than its owner has.
    ForeignCode(Denial),
    /// The table belongs to a group, but the target does not stamp its writes, or does not find rows by the primary
    /// key.
    Unstamped,
    /// The table belongs to a group, where a write is a whole row, and the source lacks this column.
    OnlyOnTarget(String),
}

/// Why a table that matches has refused a row.
#[derive(Debug, Clone, PartialEq, Eq)]
pub enum Misfit {
    /// A column's type does not take the value.
    Value,
    /// A column is NOT NULL.
    Null,
    NoPartition,
}

impl SchemaMismatch {
    /// The error message. `types` holds each source column's type as SQL.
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
                let names = list(missing.iter().map(|&at| column(at)));
                let additions = join(missing.iter().map(|&at| format!("ADD COLUMN {}", definition(at))));
                problem(format!("{noun} {names} {verb} missing on the target"))
                    .hint("Run this on the target:")
                    .run(format!("ALTER TABLE {name} {additions};"))
            }
            Self::LossyColumn(at) => problem(format!(
                "the target's type for column {} would round values or cut them short",
                column(*at)
            ))
            .hint("If it is a composite type or a range, give its parts the source's types.")
            .hint("Otherwise run this on the target:")
            .run(format!("ALTER TABLE {name} ALTER COLUMN {} TYPE {};", column(*at), types[*at])),
            Self::TargetGenerates(at) => problem(format!(
                "only the target generates column {}, so it would not hold the source's values",
                column(*at)
            ))
            .hint("Leave the column out of the publication's column list, or run this on the target:")
            .run(format!("ALTER TABLE {name} ALTER COLUMN {} DROP EXPRESSION;", column(*at))),
            Self::SourceGenerates(generated) => problem(format!(
                "only the source generates column {}, and it does not send its values",
                ident(generated)
            ))
            .hint("Make the column a generated column on the target too, or rename the column on the target.")
            .hint("From PostgreSQL 18 on, a publication with publish_generated_columns = stored sends it.")
            .hint("If you set that for a subscription that exists already, then run:")
            .command(with_tables("resync --keep", [name])),
            Self::Renamed(ours) => {
                let moved = TableName::new(&name.schema, &ours.table);
                let problem = problem(format!("its table on the target is named {ours}"))
                    .detail("When a table is renamed on either side, pgbraid keeps the same two tables paired, and writes to no other table.")
                    .hint("Give both tables the same name. To use the source's name, run this on the target:");
                let set_schema = format!("ALTER TABLE {ours} SET SCHEMA {};", ident(&name.schema));
                let rename = format!("ALTER TABLE {moved} RENAME TO {};", ident(&name.table));
                let problem = if *ours == moved { problem } else { problem.run(set_schema) };
                if moved == *name { problem } else { problem.run(rename) }
            }
            Self::Rules(rules) => rules.iter().fold(
                problem(format!("these rules would rewrite the changes: {}", list(rules.iter().map(|rule| ident(rule)))))
                    .hint("Run this on the target:"),
                |problem, rule| problem.run(format!("ALTER TABLE {name} DISABLE RULE {};", ident(rule))),
            ),
            Self::NeedsReplicaRole(names) => problem(
                "pgbraid may not set session_replication_role, and the table needs it".into(),
            )
            .detail(format!("Without that setting, these would not behave as they do under a built-in subscription: {}.", list(names)))
            .hint("On PostgreSQL 14, use ALTER ROLE … SET session_replication_role = replica. On 15 and later, run this on the target:")
            .run(format!("GRANT SET ON PARAMETER session_replication_role TO {};", ident(role))),
            Self::Unstamped => problem("the table has not been added to the group on the target".into())
                .hint("The table needs the same primary key on every node, and its pgbraid triggers. To see what it lacks:")
                .command("group check"),
            Self::OnlyOnTarget(ours) => problem(format!("the node that made the changes has no column {}", ident(ours)))
                .hint("Add the column on every node that lacks it, or drop it on every node that has it."),
            Self::ForeignCode(denial) => denial.explain(format!("cannot apply changes to {name}"), "target", role),
        }
    }
}
