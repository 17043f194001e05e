//! The queries that read a group's rows and stamps by key, outside the stream. All values are in text format.

use crate::Lsn;
use crate::apply::{Row, Write};
use crate::protocol::{Cell, Format, Tuple};
use crate::relation::{IndexKey, Locator, Table};
use crate::statement::{STAMP_TIME, same_key, stamp_table};
use crate::text::{Charset, array, ident, join, literal};
use crate::verify::output;

/// The `node` of a stamp that only holds a key's place until a later write arrives. It loses every tie.
pub const NO_NODE: &str = "";

/// The stamp `s` has this time, in microseconds since 2000.
fn micros() -> String {
    format!("(extract(epoch FROM {STAMP_TIME} - timestamptz '2000-01-01 00:00+00') * 1000000)::int8")
}

/// An expression for a time that is given in microseconds since 2000.
pub fn time_literal(micros: i64) -> String {
    format!("(timestamptz '2000-01-01 00:00+00' + interval '{micros} us')")
}

/// The last write to a key.
#[derive(Debug, Clone, PartialEq, Eq, serde::Deserialize)]
pub struct Stamp {
    /// The values in the order of the primary key.
    pub key: Vec<String>,
    /// In microseconds since 2000.
    pub time: i64,
    pub node: String,
}

/// One column or expression of a unique or exclusion index.
#[derive(Debug, serde::Deserialize)]
pub struct IndexPart {
    pub expression: String,
    /// The operator under which two values clash, as `OPERATOR(schema.name)`.
    pub operator: String,
    /// A `COLLATE` clause, or nothing.
    pub collate: String,
}

#[derive(Debug, serde::Deserialize)]
pub struct ClashingIndex {
    /// The table or partition, as SQL.
    pub table: String,
    pub parts: Vec<IndexPart>,
    pub predicate: String,
    pub nulls_clash: bool,
}

/// A binding of a group's table.
#[derive(Clone, Copy)]
pub struct Keyed<'a> {
    table: &'a Table,
    /// The positions of the primary key's columns, in the key's order.
    order: &'a [usize],
    index_keys: &'a [IndexKey],
}

impl<'a> Keyed<'a> {
    pub fn of(table: &'a Table) -> Option<Self> {
        let Locator::Unique(index_keys) = &table.locator else { return None };
        Some(Self { table, order: table.stamps.as_ref()?, index_keys })
    }

    pub fn key_of(&self, row: &Tuple, charset: Charset) -> Vec<String> {
        let value = |&at: &usize| match row.cells().nth(at) {
            Some(Cell::Value(bytes)) => charset.decode(bytes),
            _ => String::new(),
        };
        self.order.iter().map(value).collect()
    }

    /// The key's column names, in its order.
    pub fn names(&self) -> impl Iterator<Item = &'a str> {
        self.order.iter().map(|&at| &*self.table.columns[at].name)
    }

    fn values(&self, key: &[String]) -> Vec<String> {
        let typed = |(value, &at): (&String, &usize)| {
            format!("{}::{}", literal(value), self.table.columns[at].base_type)
        };
        key.iter().zip(self.order).map(typed).collect()
    }

    /// A query for the [`Stamp`]s `s` that meet a condition. `oid` is the table's on the node that runs it.
    pub fn stamps(&self, oid: u32, condition: &str) -> String {
        let key = join((0..self.order.len()).map(|place| output(&format!("s.k{place}"))));
        format!(
            "SELECT ARRAY[{key}] AS key, {} AS time, node FROM {} s WHERE {condition}",
            micros(),
            stamp_table(oid)
        )
    }

    /// The condition that the stamp `s` has this key.
    pub fn has_key(&self, key: &[String]) -> String {
        let each = |(place, (value, at)): (usize, (String, &usize))| {
            let index_key = &self.index_keys[self.table.key.partition_point(|other| other < at)];
            format!("s.k{place} {} {value}", index_key.operator)
        };
        self.values(key).into_iter().zip(self.order).enumerate().map(each).collect::<Vec<_>>().join(" AND ")
    }

    /// Makes every write to the key lose that is older than `later`, which has yet to arrive.
    pub fn hold_place(&self, later: &Stamp) -> String {
        format!(
            "INSERT INTO {} AS s VALUES ({}, {}, '{NO_NODE}', false) ON CONFLICT ({})
             DO UPDATE SET at = excluded.at, node = excluded.node, is_local = false WHERE excluded.at > {STAMP_TIME}",
            stamp_table(self.table.oid),
            join(self.values(&later.key)),
            time_literal(later.time),
            join((0..self.order.len()).map(|place| format!("k{place}"))),
        )
    }

    /// Deletes the row that has this key.
    pub fn delete(&self, key: &[String]) -> String {
        let values =
            self.values(key).into_iter().zip(self.order).map(|(value, at)| format!("{value} AS o{at}"));
        let (table, same) = (self.table.own_rows(), same_key(self.table, self.index_keys, false));
        format!("DELETE FROM {table} AS t USING (SELECT {}) u WHERE {same}", join(values))
    }

    /// A query for the rows that have these keys: the place of the key, counted from 1, and then every column.
    pub fn rows(&self, stamps: &[Stamp]) -> String {
        let Self { table, index_keys, .. } = *self;
        let keys = self.order.iter().enumerate().map(|(place, &at)| {
            let values = literal(&array(stamps.iter().map(|stamp| &stamp.key[place])));
            format!("unnest({values}::text[])::{} AS o{at}", table.columns[at].base_type)
        });
        let columns = join(table.columns.iter().map(|column| output(&format!("t.{}", ident(&column.name)))));
        format!(
            "SELECT u.place, found.* FROM (SELECT {}, generate_series(1, {}) AS place) u,
                 LATERAL (SELECT {columns} FROM {} AS t WHERE {} OFFSET 0) found",
            join(keys),
            stamps.len(),
            table.own_rows(),
            same_key(table, index_keys, false),
        )
    }

    /// The write that leaves this row, or no row, under a stamp's key.
    pub fn write(&self, stamp: &Stamp, row: Option<Tuple>, commit: Lsn, charset: Charset) -> Write {
        let values: Vec<_> = stamp.key.iter().map(|value| charset.encode(value)).collect();
        let cell = |at| {
            self.order
                .iter()
                .position(|&key| key == at)
                .map_or(Cell::Null, |place| Cell::Value(&values[place]))
        };
        let key = Tuple::new((0..self.table.columns.len()).map(cell), Format::Text);
        Write { row: Row { old: Some(key), new: row }, replaces: true, time: stamp.time, commit }
    }

    /// A query for the key of a row that keeps `new` out of the index. It may also return the key of `new` itself.
    pub fn rows_in_the_way(&self, index: &ClashingIndex, new: &Tuple, charset: Charset) -> String {
        let given = self.table.columns.iter().zip(new.cells()).map(|(column, cell)| {
            let value =
                if let Cell::Value(bytes) = cell { literal(&charset.decode(bytes)) } else { "NULL".into() };
            format!("{value}::{} AS {}", column.stored_type, ident(&column.name))
        });
        let given = format!("(SELECT {}) given", join(given));
        let clashes = index.parts.iter().map(|IndexPart { expression, operator, collate }| {
            let theirs = format!("(SELECT {expression} FROM {given})");
            let nulls = format!("{} AND num_nulls({expression}, {theirs}) = 2", index.nulls_clash);
            format!(" AND (({expression}) {collate} {operator} {theirs} OR {nulls})")
        });
        let key = join(self.names().map(|name| output(&ident(name))));
        format!(
            "SELECT {key} FROM ONLY {} WHERE ({}){} LIMIT 2",
            index.table,
            index.predicate,
            clashes.collect::<String>()
        )
    }
}
