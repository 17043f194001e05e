//! The queries that read one table on one side.

use super::diff::Entry;
use super::hash::{Dialect, Term, combine, output};
use super::repair::{Query, text_array};
use super::verdict::Expectation;
use crate::relation::{Index, Locator, Table, TargetColumn, TargetTable};
use crate::text::{array, ident, join};

/// A row that has no key is shown by this many characters of its text.
const LABEL_CHARS: usize = 200;

/// How a table is compared.
#[derive(Debug)]
pub struct Comparison {
    /// The names of the columns by which rows are paired. Without any, the table is a multiset.
    pub key: Vec<String>,
    /// The source's queries.
    pub source: Reading,
    /// The target's queries.
    pub target: Reading,
}

/// One side of a [`Comparison`].
#[derive(Debug)]
pub struct Reading {
    /// The table as the subject of a statement.
    rows: String,
    filter: String,
    /// Every column that is sent.
    columns: Vec<String>,
    key: Vec<String>,
    key_hash: String,
    row_hash: String,
    /// Finds the row of the key `k` through an index, if there is one.
    probe: Option<String>,
}

impl Comparison {
    /// `None` if a side lacks a column of `table`. Columns that both sides generate count, also if they are not sent.
    pub fn new(
        table: &Table,
        (source, target): (&TargetTable, &TargetTable),
        filter: Option<&str>,
        promise: Expectation,
        dialect: Dialect,
    ) -> Option<Self> {
        // Where the target may hold other rows with the same key, the key does not say which one is meant.
        let key: &[usize] = match table.locator {
            Locator::Unique(_) => &table.key,
            Locator::FullRow { .. } if !table.full && promise == Expectation::Equal => &table.key,
            _ => &[],
        };
        let find = |ours: &TargetColumn| source.columns.iter().find(|it| it.name == ours.name).cloned();
        let sent: Vec<TargetColumn> = table.columns.iter().map(find).collect::<Option<_>>()?;
        let check = |at| table.checks.iter().find(|(checked, _)| *checked == at).map(|(_, check)| check);
        let is_unsent = |ours: &&TargetColumn| ours.generated && sent.iter().all(|it| it.name != ours.name);
        let generated = target
            .columns
            .iter()
            .filter(is_unsent)
            .filter_map(|ours| Some((find(ours).filter(|it| it.generated)?, ours)));
        let pairs = sent.iter().cloned().zip(&table.columns).chain(generated).enumerate();
        let terms: Vec<Term> =
            pairs.map(|(at, (theirs, ours))| dialect.term(at, &theirs, ours, check(at))).collect();
        let reading = |side: &TargetTable, columns: &[TargetColumn], term: fn(&Term) -> &String| {
            let row_hash = combine(terms.iter().map(term));
            let key_columns: Vec<&TargetColumn> = key.iter().map(|&at| &columns[at]).collect();
            Reading {
                rows: side.name.own_rows(side.is_partitioned()),
                filter: "true".into(),
                columns: columns.iter().map(|column| ident(&column.name)).collect(),
                key: key_columns.iter().map(|column| ident(&column.name)).collect(),
                key_hash: match key {
                    [] => row_hash.clone(),
                    _ => combine(key.iter().map(|&at| term(&terms[at]))),
                },
                row_hash,
                probe: side.indexes.iter().find_map(|index| probe(index, &key_columns)),
            }
        };
        Some(Self {
            key: key.iter().map(|&at| sent[at].name.clone()).collect(),
            source: Reading {
                filter: filter.unwrap_or("true").into(),
                ..reading(source, &sent, |term| &term.source)
            },
            target: reading(target, &table.columns, |term| &term.target),
        })
    }
}

/// The condition for an index that leads from a key to its rows and to no others.
fn probe(index: &Index, key: &[&TargetColumn]) -> Option<String> {
    let conditions: Vec<String> = (index.keys.iter())
        .map_while(|part| {
            let at = key.iter().position(|column| column.name == part.column)?;
            let TargetColumn { name, base_type, stored_type, .. } = key[at];
            let collate = part.collation.as_ref().map(|name| format!(" COLLATE {name}")).unwrap_or_default();
            Some(format!("{}::{base_type} {} k.k{at}::{stored_type}{collate}", ident(name), part.operator))
        })
        .collect();
    let is_whole =
        conditions.len() >= key.len() || (index.identifies && conditions.len() == index.keys.len());
    (is_whole && !conditions.is_empty()).then(|| conditions.join(" AND "))
}

impl Reading {
    /// The types of the columns of [`Self::entries`].
    pub fn entry_types(&self) -> Vec<&'static str> {
        [&["int8", "int8", "int8", "text", "int8"][..], &vec!["text"; self.key.len().max(1)]].concat()
    }

    /// The number of columns that [`Self::look_up`] returns.
    pub fn look_up_width(&self, whole: bool) -> usize {
        2 + if whole { self.columns.len() } else { 0 }
    }

    /// The publication's row filter, or `true`.
    pub fn filter(&self) -> &str {
        &self.filter
    }

    fn bucket(&self, buckets: usize) -> String {
        format!("({} & {})::int4", self.key_hash, buckets - 1)
    }

    /// The columns of a query for each bucket's number, rows and sum, and what has to follow it.
    pub fn sums(&self, buckets: usize) -> (String, &'static str) {
        let (bucket, tail) =
            if buckets == 1 { ("0".into(), "") } else { (self.bucket(buckets), " GROUP BY 1") };
        (format!("{bucket}, count(*), coalesce(sum({}), 0)", self.row_hash), tail)
    }

    /// The condition that a row is in one of the chosen buckets.
    pub fn is_in(&self, chosen: &[bool]) -> String {
        if chosen.iter().all(|&is_chosen| is_chosen) {
            return "true".into();
        }
        let byte = |bits: &[bool]| bits.iter().rev().fold(0, |byte, &bit| byte << 1 | u8::from(bit));
        let map: String = chosen.chunks(8).map(|bits| format!("{:02x}", byte(bits))).collect();
        format!("get_bit('\\x{map}'::bytea, {}) = 1", self.bucket(chosen.len()))
    }

    /// Tells one version of one row from any other, even from an equal row that has taken its place.
    fn version(&self) -> String {
        format!("hashtextextended(concat(tableoid, ctid, xmin) COLLATE \"C\", {})", self.row_hash)
    }

    /// The columns of a query for the fields of an [`Entry`], in their order.
    ///
    /// Those that only a repair needs are blank without `for_repair`. Each value passes through `wrap`.
    pub fn entries(&self, for_repair: bool, wrap: impl Fn(String) -> String) -> String {
        let text = format!("ROW({})::text", join(&self.columns));
        let whereabouts = match for_repair {
            true => format!("{}, ctid::text, octet_length({text})", self.version()),
            false => "0, '', 0".into(),
        };
        let values = match self.key[..] {
            [] => vec![format!("left({text}, {LABEL_CHARS})")],
            _ => self.key.iter().map(|column| output(column)).collect(),
        };
        format!("{}, {}, {whereabouts}, {}", self.key_hash, self.row_hash, join(values.into_iter().map(wrap)))
    }

    /// Finds the rows that the source's entries stand for now: by key, or else the very versions that were listed.
    ///
    /// It returns each one's key hash and row hash, and with `whole` every column as text.
    pub fn look_up(&self, entries: &[Entry], whole: bool) -> Query {
        let values = self.columns.iter().filter(|_| whole).map(|column| output(column));
        let columns = join([self.key_hash.clone(), self.row_hash.clone()].into_iter().chain(values));
        let select = format!("SELECT {columns} FROM {} AS t WHERE ({})", self.rows, self.filter);
        if self.key.is_empty() {
            return self.at_places(&select, entries);
        }
        let mut values = vec![array(entries.iter().map(|entry| entry.key))];
        // An index's equality may be looser than the hash, so it only narrows the search.
        let Some(probe) = &self.probe else {
            return Query { sql: format!("{select} AND {} = ANY ($1::int8[])", self.key_hash), values };
        };
        let parts = 0..self.key.len();
        values.extend(parts.clone().map(|at| text_array(entries.iter().map(|entry| &entry.values[at]))));
        let sql = format!(
            "SELECT found.* FROM unnest($1::int8[], {}) k(hash, {}), LATERAL ({select} AND {probe} AND {} = k.hash OFFSET 0) found",
            join(parts.clone().map(|at| format!("${}::text[]", at + 2))),
            join(parts.map(|at| format!("k{at}"))),
            self.key_hash,
        );
        Query { sql, values }
    }

    /// Deletes the listed versions of rows, and returns an empty array for each. One that has been written to since then stays.
    pub fn delete(&self, entries: &[Entry]) -> Query {
        let query = self.at_places(&format!("DELETE FROM {} AS t WHERE true", self.rows), entries);
        Query { sql: format!("{} RETURNING '{{}}'::text[]", query.sql), ..query }
    }

    fn at_places(&self, head: &str, entries: &[Entry]) -> Query {
        Query {
            sql: format!("{head} AND ctid = ANY ($1::tid[]) AND {} = ANY ($2::int8[])", self.version()),
            values: vec![
                array(entries.iter().map(|entry| &entry.place)),
                array(entries.iter().map(|entry| entry.version)),
            ],
        }
    }
}
