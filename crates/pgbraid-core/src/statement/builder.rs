//! Writes the SQL that inserts, updates or deletes rows, and checks how many it found.

use super::find::{any_key, find_rows, image_of, value};
use super::guard::guard_ctes;
use super::{Field, Resolution, Shape};
use crate::apply::Verb;
use crate::protocol::Format;
use crate::relation::{Locator, Strategy, Table};
use crate::text::{array, ident, join, literal};

/// The select list that pgbraid's own role runs for each array `r` that a statement has returned as the owner.
pub const AFTER_OWNER: &str = "CASE r[1] WHEN 'miscount' THEN pgbraid.miscount(r[2]::int8, r[3]::int8) \
                               ELSE pgbraid.record(r[2]::pg_lsn, r[3], r[4], r[5], r[6]) END";

/// A statement under construction. In the finished statement, the CTE `c` has one row for each target row that was
/// found.
pub(super) struct Builder<'a> {
    table: &'a Table,
    shape: &'a Shape,
    pub(super) ctes: Vec<String>,
    pub(super) condition: String,
}

/// The text of the statement with this shape. The statement returns a row only if it recorded a conflict.
pub fn statement(table: &Table, shape: &Shape) -> String {
    let fields: Vec<Field> = shape.fields(table).collect();
    let mut builder = Builder::new(table, shape);
    let inline = if shape.many { "" } else { "NOT MATERIALIZED " };
    builder.ctes = guard_ctes(table);
    builder.ctes.push(format!("given AS {inline}(SELECT {})", join(given(table, shape.many, &fields))));
    let query = builder.build(&format!("${}", fields.len() + 1));
    format!("WITH {}\n{query}", builder.ctes.join(",\n"))
}

/// A query that reads the index and heap pages of some rows. Its parameters are their [`keys`](super::keys).
pub fn read_ahead(table: &Table) -> String {
    let shape = Shape { many: true, ..Shape::new(Verb::Delete) };
    let mut ctes = guard_ctes(table);
    ctes.push(format!(
        "given AS (SELECT {})",
        join(given(table, true, &shape.fields(table).collect::<Vec<_>>()))
    ));
    let condition = find_rows(table, &shape, &mut ctes);
    let found = format!("SELECT t.ctid AS at FROM {} AS t WHERE {condition} OFFSET 0", table.own_rows());
    format!("WITH {}\nSELECT count(at) FROM u, LATERAL ({found}) found", ctes.join(",\n"))
}

/// A query that counts the pages of the table and its indexes that the transaction has not found in shared buffers.
pub fn pages_read(table: &Table) -> String {
    let oids = literal(&array(&table.family));
    format!(
        "SELECT (sum(pg_stat_get_xact_blocks_fetched(oid) - pg_stat_get_xact_blocks_hit(oid)) % 2000000000)::int
         FROM (SELECT unnest({oids}::oid[]) UNION ALL SELECT indexrelid FROM pg_index WHERE indrelid = ANY ({oids}::oid[])) r(oid)"
    )
}

/// The columns of `given`. For a full-row lookup, the old values become one text column, `image`. Old and new values
/// would not both fit: a select list has at most 1664 entries, and a table up to 1600 columns.
fn given(table: &Table, many: bool, fields: &[Field]) -> Vec<String> {
    let each = fields.iter().copied().zip(1..);
    let named = |(field, number)| parameter(table, many, field, &format!("${number}"));
    let probe = match &table.locator {
        // The rows of a table without columns have an image too, but no field for it.
        Locator::FullRow { probe } if table.key.is_empty() || matches!(fields, [Field::Old(_), ..]) => probe,
        _ => return each.map(named).collect(),
    };
    let number = |at| table.key.partition_point(|&other| other < at) + 1;
    let old = |at| argument(table, many, Field::Old(at), &format!("${}", number(at)));
    let is_needed = |(field, _): &(Field, usize)| !matches!(field, Field::Old(at) if probe.iter().all(|(other, _)| other != at));
    let image = format!("{} AS image", image_of(table, &table.key, old));
    [image].into_iter().chain(each.filter(is_needed).map(named)).collect()
}

/// The SQL for a field's value, or with `many` for each of its values.
fn argument(table: &Table, many: bool, field: Field, parameter: &str) -> String {
    let (sql_type, is_text) = match field {
        Field::Old(at) | Field::New(at) => (&*table.columns[at].base_type, table.format == Format::Text),
        Field::Keeps(_) => ("boolean", true),
    };
    match (many, is_text) {
        (false, _) => format!("{parameter}::{sql_type}"),
        (true, false) => format!("unnest({parameter}::{sql_type}[])"),
        // An array of arrays or of composites would be flattened, so each element is cast by itself.
        (true, true) => format!("unnest({parameter}::text[])::{sql_type}"),
    }
}

/// Like [`argument`], with the field's name as an alias.
pub(super) fn parameter(table: &Table, many: bool, field: Field, parameter: &str) -> String {
    let name = match field {
        Field::Old(at) => format!("o{at}"),
        Field::New(at) => format!("n{at}"),
        Field::Keeps(at) => format!("k{at}"),
    };
    format!("{} AS {name}", argument(table, many, field, parameter))
}

/// The constant that starts a key in `pgbraid.conflict`, such as `(id, kind)=`.
pub(super) fn key_prefix(table: &Table) -> String {
    literal(&format!("({})=", join(table.key.iter().map(|&at| &table.columns[at].name))))
}

impl<'a> Builder<'a> {
    pub(super) fn new(table: &'a Table, shape: &'a Shape) -> Self {
        Self { table, shape, ctes: Vec::new(), condition: String::new() }
    }

    /// A call of a function in the schema `pgbraid`. The owner may not call it, and returns an array for
    /// [`AFTER_OWNER`].
    fn call(&self, function: &str, arguments: &[&str]) -> String {
        match self.table.access.role() {
            None => format!("pgbraid.{function}({})", join(arguments)),
            Some(_) => {
                format!("ARRAY['{function}', {}]", join(arguments.iter().map(|it| format!("({it})::text"))))
            }
        }
    }

    pub(super) fn define(&mut self, name: &str, query: String) {
        self.ctes.push(format!("{name} AS ({query})"));
    }

    fn sets(&self) -> impl Iterator<Item = usize> {
        self.shape.sets.iter().map(|&at| usize::from(at))
    }

    fn name(&self, at: usize) -> String {
        ident(&self.table.columns[at].name)
    }

    /// Adds the CTEs that change the rows, and returns the final query, which checks the count or records a conflict.
    fn build(&mut self, last_parameter: &str) -> String {
        let (table, shape) = (self.table, self.shape);
        // A trigger may cancel a change, so with triggers the rows that are found are counted, and not those changed.
        let has_triggers = table.strategy == Strategy::HasTriggers;
        if shape.verb == Verb::Insert && shape.resolution.is_none() {
            let insert = self.insert_from("given");
            if has_triggers {
                self.define("c", insert);
                return "SELECT NULL::text[] WHERE false".into();
            }
            self.define("c", format!("{insert} RETURNING 1"));
        } else {
            self.condition = find_rows(table, shape, &mut self.ctes);
            let changed = match (shape.verb, shape.resolution) {
                (Verb::Absent, _) | (Verb::Insert, Some(Resolution::TargetWins)) => self.select(""),
                (Verb::Delete, _) => match any_key(table, shape) {
                    Some(condition) => {
                        format!("DELETE FROM {} AS t WHERE {condition} RETURNING 1", table.own_rows())
                    }
                    None => self.delete("", "1"),
                },
                (Verb::Rewrite, _) => self.rewrite(""),
                (Verb::Update | Verb::Insert, _) => self.update(),
            };
            if has_triggers {
                self.define("changed", changed);
                self.define("c", self.select(""));
            } else {
                self.define("c", changed);
            }
        }
        if let Some(resolution) = shape.resolution {
            return self.resolve(resolution, last_parameter);
        }
        let wanted = match (shape.many, shape.verb) {
            (true, _) => format!("{last_parameter}::int8"),
            (false, Verb::Absent) => "0".into(),
            (false, _) => "1".into(),
        };
        let miscount = self.call("miscount", &["count(*)", &wanted]);
        format!("SELECT {miscount} FROM c HAVING count(*) <> {wanted}")
    }

    fn resolve(&mut self, resolution: Resolution, commit: &str) -> String {
        if resolution != Resolution::Skip {
            self.define("added", self.insert_from("given WHERE NOT EXISTS (SELECT FROM c)"));
        }
        let (operation, conflicts) = match self.shape.verb {
            Verb::Insert => ("insert", "> 0"),
            Verb::Delete => ("delete", "= 0"),
            _ => ("update", "= 0"),
        };
        let values = match self.table.locator {
            Locator::FullRow { .. } => "image".into(),
            _ => format!("ROW({})::text", join(self.table.key.iter().map(|at| format!("o{at}")))),
        };
        let arguments = [
            format!("{commit}::pg_lsn"),
            literal(&self.table.name.to_string()),
            literal(operation),
            literal(resolution.word()),
            format!("{} || (SELECT {values} FROM given)", key_prefix(self.table)),
        ];
        let record = self.call("record", &arguments.each_ref().map(String::as_str));
        format!("SELECT {record} FROM c HAVING count(*) {conflicts}")
    }

    fn insert_into(&self, columns: Vec<String>) -> String {
        match columns[..] {
            [] => format!("INSERT INTO {}", self.table.name),
            _ => format!("INSERT INTO {} ({}) OVERRIDING SYSTEM VALUE", self.table.name, join(columns)),
        }
    }

    /// The name and the value of each of [`Table::later_columns`].
    fn later(&self) -> impl Iterator<Item = (String, String)> {
        let columns = self.table.later_columns.iter();
        columns
            .map(|column| (ident(&column.name), column.older_value.as_deref().map_or("NULL".into(), literal)))
    }

    pub(super) fn insert_from(&self, rows: &str) -> String {
        let given = self.sets().map(|at| (self.name(at), format!("n{at}")));
        let (columns, values): (Vec<String>, Vec<String>) = given.chain(self.later()).unzip();
        format!("{} SELECT {} FROM {rows}", self.insert_into(columns), join(values))
    }

    fn select(&self, also: &str) -> String {
        let (table, condition) = (self.table.own_rows(), &self.condition);
        format!("SELECT 1 FROM u, LATERAL (SELECT FROM {table} AS t WHERE {condition}{also} OFFSET 0) found")
    }

    fn delete(&self, also: &str, returning: &str) -> String {
        let (table, condition) = (self.table.own_rows(), &self.condition);
        format!("DELETE FROM {table} AS t USING u WHERE {condition}{also} RETURNING {returning}")
    }

    /// No UPDATE may set a `GENERATED ALWAYS` identity, so rows in which one changes are rewritten.
    pub(super) fn update(&mut self) -> String {
        let (identities, plain): (Vec<usize>, Vec<usize>) =
            self.sets().partition(|&at| self.table.columns[at].always_identity);
        let same: Vec<String> =
            identities.iter().map(|&at| format!("t.{} = u.n{at}", self.name(at))).collect();
        let also: String = same.iter().map(|same| format!(" AND {same}")).collect();
        let given = plain.iter().map(|&at| (self.name(at), format!("u.n{at}")));
        let assignments: Vec<String> =
            given.chain(self.later()).map(|(name, value)| format!("{name} = {value}")).collect();
        let update = match assignments[..] {
            [] => self.select(&also),
            _ => format!(
                "UPDATE {} AS t SET {} FROM u WHERE {}{also} RETURNING 1",
                self.table.own_rows(),
                join(assignments),
                self.condition,
            ),
        };
        if identities.is_empty() {
            return update;
        }
        self.define("updated", update);
        let rewrite = self.rewrite(&format!(" AND ({}) IS NOT TRUE", same.join(" AND ")));
        self.define("rewritten", rewrite);
        "SELECT FROM updated UNION ALL SELECT FROM rewritten".into()
    }

    /// Deletes the rows and inserts them again. A value that the change does not give is taken from the deleted row.
    /// That includes the columns that only the target has.
    fn rewrite(&mut self, also: &str) -> String {
        let (table, shape) = (self.table, self.shape);
        let stored = table.columns.iter().enumerate().filter(|(_, column)| !column.generated);
        let sent = stored.map(|(at, column)| {
            let position = at as u16;
            let new = match (shape.sets.contains(&position), shape.keeps.contains(&position)) {
                (true, true) => format!("CASE WHEN u.k{at} THEN {} ELSE u.n{at} END", value(column)),
                (true, false) => format!("u.n{at}"),
                (false, _) => value(column),
            };
            (ident(&column.name), new)
        });
        let own = table.own_columns.iter().map(|name| (ident(name), format!("t.{}", ident(name))));
        let (columns, values): (Vec<String>, Vec<String>) = sent.chain(own).unzip();
        let returning = join(values.iter().enumerate().map(|(index, value)| format!("{value} AS v{index}")));
        self.define("removed", self.delete(also, &returning));
        let insert =
            self.insert_into(columns.into_iter().chain(self.later().map(|(name, _)| name)).collect());
        let later: String = self.later().map(|(_, value)| format!(", {value}")).collect();
        // Counting the removed rows makes every delete happen before the first insert.
        format!("{insert} SELECT *{later} FROM removed WHERE (SELECT count(*) FROM removed) > 0 RETURNING 1")
    }
}
